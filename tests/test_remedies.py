"""A checked remedy is written into the source, and judged there without jfuzz."""

import re
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfuzz
from jfuzz import domains, objectives
from jfuzz._findings.rewrites import trying
from jfuzz._findings.rewrites.applying import edits_for
from jfuzz._findings.rewrites.graph import Graph
from jfuzz._findings.rewrites.patterns import PATTERNS
from jfuzz._findings.rewrites.source import in_words
from jfuzz._jaxpr.reading.tracing import trace

BIG, ZERO, ORDINARY = (
    [[200, -200, 1], [1, 2, 3]],
    [[0, 0, 0], [1, 2, 3]],
    [[0.3, 0.2, 0.6], [0.5, 0.1, 0.9]],
)
# The body of a function, an input on which it fails, and a part of the code to write.
CASES = {
    "softplus": ("return jnp.log1p(jnp.exp(2 * x))", BIG, "jax.nn.softplus(2 * x)"),
    "sigmoid": ("return 1 / (1 + jnp.exp(-x))", BIG, "jax.nn.sigmoid(x)"),
    "softmax": ("e = jnp.exp(x); return e / e.sum(0, keepdims=True)", BIG, "softmax(x, axis=0)"),
    "log of a softmax": (
        "p = jax.nn.softmax(x)\n    return jnp.log(p)",
        BIG,
        "log_softmax(x, axis=-1)",
    ),
    "log-sum-exp": (
        "return jnp.log(jnp.mean(jnp.exp(x), -1))",
        BIG,
        "logsumexp(x, axis=-1) - jnp.log(3)",
    ),
    "cross-entropy": (
        "p = jax.nn.sigmoid(x)\n    return jnp.log(p) + 2 * jnp.log(1 - p)",
        BIG,
        "log_sigmoid(-x)",
    ),
    "norm": (
        "return x / jnp.linalg.norm(x, axis=1, keepdims=True)",
        ZERO,
        "keepdims=True) + 1e-12)",
    ),
    "variance": ("return jnp.sqrt((x * x).mean(1) - x.mean(1) ** 2)", ZERO, "jnp.var(x, axis=-1)"),
    "where": (
        "y = jnp.log(x)\n    return jnp.where(x > 0, y, 0)",
        ZERO,
        "jnp.where(x > 0, x, 1.0)",
    ),
    "arccos": ("return jnp.arccos(x)", [[1, 0, 0.5]] * 2, "jnp.clip(x, -1 + 1e-6"),
    "masked row": ("return jax.nn.softmax(jnp.where(x > 0, x, -jnp.inf))", ZERO, "x, -1e9)"),
    "half precision": (
        "h = jnp.float16(x)\n    return h / (h.sum(1, keepdims=True) + 1e-8)",
        ZERO,
        "0 in float16",
    ),
    "shift": ("e = jnp.exp(x)\n    return e[:, 0] / e.sum(1)", BIG, "x - jnp.max(x, axis=-1"),
    "tanh": (
        "up, down = jnp.exp(x), jnp.exp(-x)\n    return (up - down) / (down + up)",
        BIG,
        "jnp.tanh(x)",
    ),
    "tanh of a half": ("e = jnp.exp(x)\n    return (e - 1) / (1 + e)", BIG, "jnp.tanh(x / 2)"),
    "complex tanh": (
        "z = x * (1 + 1j)\n    return (jnp.sinh(z) / jnp.cosh(z)).real",
        BIG,
        "jnp.tanh(z)",
    ),
    "sinc": ("return jnp.sin(x) / x", ZERO, "jnp.where(x == 0, 1.0"),
}
SEARCHED = "softplus", "cross-entropy"  # The others are slow for the default suite.


def defined(path, body):
    path.write_text(f"import jax\nimport jax.numpy as jnp\ndef fn(x):\n    {body}\n")
    return runpy.run_path(str(path))["fn"]


def is_sound(fn, x):
    return all(np.isfinite(a).all() for a in jax.jit(jax.value_and_grad(lambda x: fn(x).sum()))(x))


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in SEARCHED)) for n in CASES]
)
def test_a_checked_remedy_holds_in_the_source(name, tmp_path):
    body, x, expected = CASES[name]
    fn, x, ordinary = defined(tmp_path / "before.py", body), np.float32(x), np.float32(ORDINARY)
    site = jfuzz.explain(fn, x).findings[0].site
    assert expected in site.remedy and site.remedy_checked
    for old, new in re.findall(r"replace\n    (.*)\nwith\n    (.*)", site.remedy):
        assert old in body
        body = body.replace(old, new)
    cured = defined(tmp_path / "after.py", body)
    assert not is_sound(fn, x) and is_sound(cured, x)
    np.testing.assert_allclose(cured(ordinary), fn(ordinary), rtol=2e-3)


def spread(x):
    return jnp.sqrt(jnp.mean(x**2) - jnp.mean(x) ** 2)


def test_a_remedy_is_tried_once_when_it_is_read_and_is_saved(tmp_path, monkeypatch):
    tries, remedy = [], trying.Clinic.remedy
    monkeypatch.setattr(trying.Clinic, "remedy", lambda self: tries.append(1) or remedy(self))
    options = {"domain": domains.box(0, 100), "max_findings": 1}
    seeds = np.linspace(0, 100, 64).reshape(2, 32)
    site = jfuzz.run(spread, seeds, **options).findings[0].site
    assert not tries
    assert "jnp.var(x)" in site.remedy and site.remedy_checked and len(tries) == 1
    jfuzz.run(spread, seeds, save_to=tmp_path / "saved", **options)
    assert jfuzz.load(tmp_path / "saved").findings[0].site == site


def test_a_remedy_that_changes_ordinary_results_is_left_out():
    tiny = lambda x: jnp.sqrt(1e-20 * x)
    result = jfuzz.run(tiny, np.float32([1, 2]), domain=domains.box(-1, 2), max_findings=1)
    assert result.findings[0].site.remedy == ""


def test_a_function_that_was_edited_since_gets_no_checked_remedy():
    shift = [0.0]
    site = jfuzz.explain(lambda x: jnp.log(x + shift[0]), np.float32([0, 1])).findings[0].site
    shift[0] = 5.0
    assert site.remedy and not site.remedy_checked


def test_a_name_that_was_reassigned_is_not_used():
    def fn(x):
        x = jax.nn.softmax(x)
        return jnp.log(x)

    x = np.float32([200, 0])
    site = jfuzz.explain(fn, x, objective=objectives.non_finite()).findings[0].site
    text = in_words(edits_for(trace(fn, x, merge=False, rules=True)[0], site)[0][0], __file__)
    assert "jnp.log(jax.nn.softmax(x))" in text


def test_a_remedy_leaves_no_line_of_its_own_in_jaxs_caches():
    def first(x):
        y = jnp.log(x)
        return jnp.where(x > 0, y, 0)

    def second(x):
        return jax.nn.softmax(jnp.where(x > 0, x, -jnp.inf))

    x = np.float32([[0] * 7, range(1, 8)])  # A shape that nothing else has traced.
    assert "jnp.where(x > 0, x, 1.0)" in jfuzz.explain(first, x).findings[0].site.remedy
    assert "softmax" in jfuzz.explain(second, x).findings[0].site.source


def test_advice_needs_its_evidence():
    out_of_range = jfuzz.explain(lambda i: jnp.take(jnp.ones(3), i), np.int32(5)).findings[0]
    assert "out of bounds" in str(out_of_range) and "(Not checked.)" in str(out_of_range)
    no_where = lambda x: jax.nn.sigmoid(jnp.reciprocal(x) + jax.scipy.special.logit(x))
    assert "outer where" not in str(jfuzz.explain(no_where, np.float32([1])))


def test_a_custom_function_is_not_taken_for_the_softmax_that_it_ends_in():
    def suggested(inner):
        ending = jax.custom_jvp(inner)
        ending.defjvp(lambda x, dx: jax.jvp(inner, x, dx))
        program = trace(lambda x: jnp.log(ending(x)), np.float32([200, 0]), rules=True)[0]
        rewrites = (r for p in PATTERNS["log"] for r in p(Graph(program), program.nodes[-1]))
        return [rewrite.new for rewrite in rewrites]

    # Not in the assertion, where older versions of pytest lose the columns of a call.
    plain, scaled = lambda x: jax.nn.softmax(x), lambda x: jax.nn.softmax(2 * x)
    assert suggested(plain) == ["jax.nn.log_softmax(x)"]
    assert suggested(scaled) == []


@pytest.mark.slow
def test_a_clamp_on_a_mixture_says_that_it_stops_the_gradient():
    def nll(y):
        return -jnp.log((0.5 * jnp.exp(-0.5 * (y - jnp.arange(2.0)) ** 2)).sum())

    result = jfuzz.run(nll, np.float32([0.5]), domain=domains.box(0, 30), max_findings=1)
    report = " ".join(str(result).split())
    assert "stops the gradient" in report and "logsumexp" in report

"""A checked fix is written into the source, and judged there by mpmath."""

import runpy
import threading

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jfuzz
from benchmarks.remedies import judge
from jfuzz import domains, references

SEEDS = np.float32(np.random.default_rng(0).uniform(0.1, 0.9, (4, 2, 3)))
IMPORTS = "import jax\nimport jax.numpy as jnp\nfrom jax.scipy.special import ndtr"
# The body of a function, an element that makes it fail, and a part of the code to write.
EXACT = {
    "picked softmax": (
        "e = jnp.exp(x[0]); p = e / e.sum(); return jnp.log(p.reshape(3, 1)[1])",
        200,
        "jax.nn.log_softmax(x[0]).reshape(3, 1)[1]",
    ),
    "limit": ("return jnp.expm1(2 * x) / x", 0, "t := 2 * x"),
    "cross-entropy": (
        "p = jax.nn.sigmoid(x); return jnp.log(p) + 2 * jnp.log(1 - p)",
        60,
        "log_sigmoid(-x)",
    ),
    "tail beyond float64": ("return jnp.log(ndtr(x + 1) - ndtr(x))", 20, "log_ndtr"),
    "stopped gradient": (
        "old = jax.lax.stop_gradient(jax.nn.softmax(x)); return x * jnp.log(old)",
        200,
        "stop_gradient(jax.nn.log_softmax(x))",
    ),
    "mixture": ("return jnp.log(jnp.exp(-x) @ jnp.array([0.2, 0.3, 0.5]))", -200, "axis=-1, b="),
    "power": ("return (3.0**x - 1) / x", 0, "expm1"),
    "in place": ("e = jnp.exp(x); e /= e.sum(0); return e", 200, "e = jax.nn.softmax(x, axis=0)"),
    "second where": ("y = jnp.sqrt(x); return jnp.where(x > 0, y, 0)", -1, "where(x > 0, x, 1)"),
    "jitted loop": (
        "return jax.lax.map(jax.jit(lambda a: jnp.log(1 + jnp.exp(a))), x)",
        200,
        "jax.nn.softplus(a)",
    ),
}
QUICK = "picked softmax", "limit"


def defined(path, body, imports=IMPORTS):
    path.write_text(f"{imports}\ndef fn(x):\n    {body}\n")
    return runpy.run_path(str(path))["fn"]


def site_in(fn, element):
    x = SEEDS[0].copy()
    x[0, 0] = element
    return jfuzz.explain(fn, x).findings[0].site, x


def written(path, site):
    text = judge.with_fix(path.read_text(), site.remedy)
    (fixed := path.with_name("fixed.py")).write_text(text)
    return runpy.run_path(str(fixed))["fn"]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK else [pytest.mark.slow]) for n in EXACT]
)
def test_an_exact_fix_has_the_true_value_and_slope(name, tmp_path):
    body, element, expected = EXACT[name]
    fn = defined(tmp_path / "f.py", body)
    site, x = site_in(fn, element)
    assert site.remedy_checked and expected in site.remedy and "guard" not in site.remedy
    inputs, referee = [x, -x, *SEEDS, *(25 * SEEDS - 12)], judge.Judge(fn, SEEDS)
    assert referee.wrong_inputs(fn, [x])
    assert not referee.wrong_inputs(written(tmp_path / "f.py", site), inputs)


@pytest.mark.slow
def test_the_same_table_cures_a_loss_of_precision(tmp_path):
    fn = defined(tmp_path / "f.py", "return 1 - jnp.exp(-x)")
    options = {"domain": domains.box(1e-8, 1), "measure": "relative", "max_executions": 512}
    site = jfuzz.worst_error(fn, SEEDS, **options).findings[0].site
    assert site.remedy_checked and "falls from" in site.remedy
    assert written(tmp_path / "f.py", site)(np.float32(1e-8)) == pytest.approx(1e-8, rel=1e-6)


@pytest.mark.slow
def test_a_comparison_gets_the_fix_for_its_rounding():
    def naive(x):
        return jnp.log(1 + x)

    tiny = np.float32([[1e-6, 3e-7]])
    finding = jfuzz.compare(naive, jnp.log1p, tiny, atol=0, rtol=1e-3).findings[0]
    assert finding.site.remedy_checked and "jnp.log1p(x)" in finding.site.remedy


def test_a_singular_function_gets_a_guard_as_a_choice(tmp_path):
    fn = defined(tmp_path / "f.py", "return x[1] / x[0]")
    site, x = site_in(fn, 0)
    assert site.remedy_checked and "singular" in site.remedy and "a choice" in site.remedy
    guarded = written(tmp_path / "f.py", site)
    assert np.isfinite(guarded(x)).all() and (guarded(SEEDS[1]) == fn(SEEDS[1])).all()


@pytest.mark.slow
def test_a_cast_to_float8_saturates(tmp_path):
    fn = defined(tmp_path / "f.py", "return jnp.float32(x.astype(jnp.float8_e4m3fn))")
    site, x = site_in(fn, 500)
    assert site.remedy_checked and written(tmp_path / "f.py", site)(x)[0, 0] == 448


@pytest.mark.parametrize(
    "body, element, fact",
    [
        ("return jnp.log(jnp.exp(-x) @ jnp.eye(3))", 200, "true result is finite"),
        ("return jnp.log(jnp.cumsum(jnp.exp(-x), 1))", 1e6, ""),  # Beyond any arithmetic.
        ("return jnp.mean(jnp.exp(x))", 200, "too large for its dtype"),
        ("x = jax.nn.softmax(x); return jnp.log(x)", 200, "true result is finite"),
    ],
)
def test_a_clamp_never_stands_in_for_a_true_value(body, element, fact, tmp_path):
    site, _ = site_in(defined(tmp_path / "f.py", body), element)
    assert not site.remedy_checked and fact in site.remedy
    assert "maximum" not in site.remedy and "Exact" not in site.remedy


def test_a_guard_that_changes_ordinary_results_is_left_out():
    tiny = lambda x: jnp.sqrt(1e-30 * x)
    result = jfuzz.run(tiny, np.float32([1, 2]), domain=domains.box(-1, 2), max_findings=1)
    assert result.findings[0].site.remedy == "Exact arithmetic fails here too."


def test_a_name_that_misleads_gets_no_fix(tmp_path):
    imports = f"{IMPORTS}\nsigmoid = lambda x: jax.nn.sigmoid(1.0001 * x)"
    site, _ = site_in(defined(tmp_path / "f.py", "return jnp.log(sigmoid(x))", imports), -200)
    assert not site.remedy_checked


def test_a_value_that_depends_on_a_branch_is_not_inlined(tmp_path):
    body = "p = x\n    if x.ndim == 2:\n        p = jax.nn.softmax(x)\n    return jnp.log(p)"
    assert not site_in(defined(tmp_path / "f.py", body), 200)[0].remedy_checked


@pytest.mark.slow
def test_a_fix_uses_the_files_own_imports(tmp_path):
    fn = defined(tmp_path / "f.py", "return xp.log(1 + xp.exp(x))", "import jax.numpy as xp")
    site, _ = site_in(fn, 200)
    assert site.remedy_checked and "Add `import jax`" in site.remedy
    fn = defined(tmp_path / "g.py", "return xp.log(x)", "import jax.numpy as xp")
    assert "xp.log(xp.maximum(x, 1e-24))" in site_in(fn, 0)[0].remedy


def test_checking_leaves_the_function_as_it_was_in_every_thread():
    elsewhere, x = [], np.float32([200, 1])

    def softplus(x):
        return jnp.log(1 + jnp.exp(x))

    def watched(traced):
        thread = threading.Thread(target=lambda: elsewhere.append(float(softplus(x)[0])))
        thread.start()
        thread.join()
        return jitted(traced)

    jitted, code = jax.jit(softplus), softplus.__code__
    assert jfuzz.explain(watched, x).findings[0].site.remedy_checked
    assert set(elsewhere) == {np.inf} and jitted(x)[0] == np.inf and softplus.__code__ is code


def test_a_fix_is_tried_when_it_is_read_and_is_saved(tmp_path):
    traces = []

    def fn(x):
        traces.append(x)
        return jnp.log(x)

    options = {"domain": domains.box(-1, 1), "max_findings": 1}
    site, before = jfuzz.run(fn, SEEDS, **options).findings[0].site, len(traces)
    assert site.remedy_checked and len(traces) > before
    jfuzz.run(fn, SEEDS, save_to=tmp_path / "saved", **options)
    assert jfuzz.load(tmp_path / "saved").findings[0].site == site


def test_a_function_that_was_edited_since_gets_no_checked_fix():
    shift = [0.0]
    site = jfuzz.explain(lambda x: jnp.log(x + shift[0]), np.float32([0, 1])).findings[0].site
    shift[0] = 5.0
    assert not site.remedy_checked


def test_the_report_says_why_no_fix_could_be_tried():
    settings = {"shift": 0.0}
    result = jfuzz.explain(lambda x: jnp.log(x + settings["shift"]), np.float32([0, 1]))
    settings.clear()
    with pytest.warns(RuntimeWarning, match="KeyError"):
        assert "No fix could be tried (KeyError: 'shift')" in str(result)


@pytest.mark.slow
def test_a_large_function_gets_its_fix_unchecked():
    def fn(x):
        return jnp.log(jax.nn.sigmoid(x + jnp.zeros((3000, 3000))))[0, 0]

    site = jfuzz.explain(fn, np.float32(-200)).findings[0].site
    assert "log_sigmoid" in site.remedy and not site.remedy_checked


def test_advice_needs_its_evidence():
    out_of_range = jfuzz.explain(lambda i: jnp.take(jnp.ones(3), i), np.int32(5)).findings[0]
    assert "out of bounds" in str(out_of_range) and "(Not checked.)" in str(out_of_range)
    assert "Rounding" not in jfuzz.explain(jnp.arccos, np.float32([3])).findings[0].site.remedy


@pytest.mark.slow
def test_a_fix_is_checked_in_a_train_step_that_writes_into_its_model():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))

    def step(model, x):
        slopes = nnx.grad(lambda model: -jnp.log(jax.nn.softmax(model(x))).sum())(model)
        model.bias[...] -= 0.1 * slopes["bias"][...]

    site = jfuzz.explain(step, np.float32([900, -900]), params=model).findings[0].site
    assert site.remedy_checked and "log_softmax(model(x))" in site.remedy
    assert not model.bias[...].any()


class Norm(nn.Module):
    def __call__(self, x):
        return x * jax.lax.rsqrt(jnp.square(x).mean() + 1e-5)


def test_the_lines_that_must_stay_in_float32_are_named_with_their_module():
    model = nn.Sequential([nn.Dense(8), Norm(), nn.Dense(8)])
    seeds = np.float32([[1600, *range(7)]])
    params = model.init(jax.random.key(0), seeds[0])
    half = references.in_dtype(model.apply, "float16")
    site = jfuzz.explain(half, seeds[0], params=params).findings[0].site
    assert site.remedy_checked and "layers_1" in site.remedy
    assert ["jnp.square" in frame.source for frame in site.needs_float32] == [True]


def test_a_nan_in_half_precision_gets_those_lines_too():
    def scores(x):
        half = jnp.float16(x)
        products = half[:, None] * half
        return jax.nn.softmax(jnp.float32(products) / 1000)

    site = jfuzz.explain(scores, np.float32([300, 1])).findings[0].site
    assert site.remedy_checked and "products = " in site.needs_float32[0].source


@pytest.mark.parametrize("domain", [domains.fixed(), domains.box(0, 1)], ids=["alone", "with x"])
def test_a_fix_is_checked_over_the_params_that_moved(tmp_path, domain):
    path = tmp_path / "head.py"
    body = "z = w * x\n    return jnp.log(1 + jnp.exp(z)) + jnp.log(1 + jnp.exp(-w - 20))"
    path.write_text(f"{IMPORTS}\ndef fn(w, x):\n    {body}\n")
    options = {"domain": domain, "params_domain": domains.box(-200, 200), "max_findings": 1}
    w, x = np.ones(3, np.float32), np.full((1, 3), 0.9, np.float32)
    site = jfuzz.run(runpy.run_path(str(path))["fn"], x, params=w, **options).findings[0].site
    assert site.remedy_checked
    fixed = written(path, site)
    for w in np.float32([200, -200]):  # Each sign breaks one of the two terms.
        true = np.logaddexp(0, w * 0.9) + np.logaddexp(0, -w - 20)
        np.testing.assert_allclose(fixed(w, x), true, rtol=1e-5)


def test_a_fix_is_not_called_checked_if_no_other_input_could_be_tried():
    def fn(w, is_training):
        return jnp.log(1 + jnp.exp(w)) * is_training

    site = jfuzz.explain(fn, np.True_, params=np.float32([1, 200])).findings[0].site
    assert "softplus(w)" in site.remedy and not site.remedy_checked


@pytest.mark.parametrize(
    "fn, x, words",
    [
        (lambda x: x / (x.sum() + 1e-9), np.zeros(3, np.float16), "is 0 in float16"),
        (lambda x: jnp.sqrt(jnp.abs(x - 57) * 1.0), np.int8([-71, 3]), "doesn't fit int8"),
    ],
    ids=["a constant that vanishes", "an integer that wraps"],
)
def test_a_fault_of_the_dtype_is_no_singularity_to_guard(fn, x, words):
    site = jfuzz.explain(fn, x).findings[0].site
    assert words in site.remedy and "singular" not in site.remedy and not site.remedy_checked


def test_a_fix_is_not_right_only_because_an_axis_has_one_element(tmp_path):
    fn = defined(path := tmp_path / "total.py", "e = jnp.exp(x); return e / e.sum()")
    site = jfuzz.explain(fn, np.float32([[100, 99]])).findings[0].site
    assert site.remedy_checked
    np.testing.assert_allclose(written(path, site)(SEEDS[0]), fn(SEEDS[0]), rtol=1e-5)


def test_float32_lines_say_if_the_result_outgrows_its_dtype():
    site = jfuzz.explain(lambda x: 2 * jnp.exp(x), np.float16([15])).findings[0].site
    assert "too large for its dtype" in site.remedy

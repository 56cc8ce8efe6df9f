import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import jfuzz
from jfuzz import domains, objectives
from jfuzz._findings.confirm import Confirmer
from jfuzz._findings.locate import Locator
from jfuzz._frontends.target import Target

TABLE = jnp.arange(1.0, 6.0)


def cause(fn, x, objective=None):
    """The cause in words, or None if `x` passes."""
    target, checks = Target.of(fn, None, False), [objective or objectives.runtime_error()]
    trial = Confirmer(target, checks).trial(0, [], x, x)
    return trial and Locator(target, checks).site(0, [], trial, x).chain[0].result


def checked(i):
    checkify.check(i < 5, "got {}", i)
    return i


ERRORS = {
    "index 7 is out of bounds for shape [5], and is clamped": lambda i: TABLE[i],
    "index 7 is out of bounds for shape [5], and is filled in": lambda i: jnp.take(TABLE, i[None]),
    "and is dropped": lambda i: jax.ops.segment_sum(TABLE[:1], i[None], 3),
    "a slice of size [3] at [4]": lambda i: lax.dynamic_slice(TABLE, (i - 3,), (3,)),
    "140 doesn't fit int8, and becomes -116": lambda i: i.astype(jnp.int8) * 20,
    "-1 doesn't fit uint32": lambda i: i.astype(jnp.uint32) - 8,
    "700 doesn't fit uint8": lambda i: (100.0 * i).astype(jnp.uint8),
    "divisor is 0": lambda i: 3 % (i - 7),
    "the integer divisor": lambda i: lax.scan(
        lambda c, d: (c + 9 // d, None), 0, i - TABLE.astype(int) - 4
    )[0],
    "got 7": checked,
    "got 7 (": checkify.checkify(checked),
}


@pytest.mark.parametrize("words", ERRORS)
def test_each_error_is_found_and_explained(words):
    assert words in cause(ERRORS[words], np.int32(7))


def harmless(i):
    ids, key = jnp.stack([i, -1, i - 7]), jax.random.key(i)
    return (
        TABLE[ids[1:]],
        jnp.where(i < 5, TABLE[i], 0)
        + (i < 5) * TABLE[i]
        + lax.cond(i < 5, lambda: TABLE[i], TABLE.sum),
        jnp.where(i == 7, 0, 3 // (i - 7)),
        TABLE.at[i].set(0, mode="drop") + TABLE.at[i].add(0.0),
        jnp.take(TABLE, ids, mode="fill") + TABLE.at[ids].get(mode="clip"),
        jax.ops.segment_sum(TABLE[:2], ids[1:], 3),
        (i * 1_000_000_007) & 255,
        i.astype(jnp.uint32) * np.uint32(2654435761),
        jnp.nonzero(ids, size=1),
        jnp.unique(ids, size=2),
        jnp.repeat(TABLE[:3], abs(ids), total_repeat_length=4),
        jnp.histogram(ids, 2, (0, 1))[0],
        jnp.interp(i, TABLE, TABLE) + jnp.searchsorted(TABLE, i) + jnp.roll(TABLE, i),
        i ** ids[2] + jnp.gcd(i, ids),
        jax.random.randint(key, (), 0, 2**30),
    )


def test_what_is_masked_or_meant_is_no_error():
    assert cause(harmless, np.int32(7)) is None
    ignoring = objectives.runtime_error(ignore=["index", "check"])
    assert cause(lambda i: TABLE[checked(i)], np.int32(7), ignoring) is None


def binned(x, fixed=False):
    masked = jnp.where(x[0] > 9, TABLE[7 + jnp.int32(x[0])], 0)  # Out of bounds on every input.
    checkify.check(x[:8].sum() > -7.5, "too low")
    index = jnp.int32(jnp.abs(x.sum()) / 3)
    return masked + TABLE[jnp.minimum(index, 4) if fixed else index]


def test_rare_errors_are_found_behind_a_harmless_one(tmp_path):
    seeds = np.float32(np.random.default_rng(0).uniform(-0.5, 0.5, (4, 16)))
    options = dict(objective=objectives.runtime_error(), domain=domains.box(-1, 1))
    result = jfuzz.run(binned, seeds, max_findings=2, save_to=tmp_path / "run", **options)
    found = {finding.site.source.split("(")[0].split()[0]: finding for finding in result.findings}
    assert abs(found["return"].input.sum()) >= 15 and not result.warnings
    assert found["checkify.check"].input[:8].sum() <= -7.5
    left = jfuzz.replay(lambda x: binned(x, True), tmp_path / "run")
    assert [finding.site.primitive for finding in left.findings] == ["check"]


def fixed_point(x):
    rate = 0.99 * jax.nn.sigmoid(x.sum() / 2 - 2)
    step = lambda state: (1 + rate * state[0], state[0])
    return lax.while_loop(lambda state: state[0] - state[1] > 1e-3, step, (1.0, 0.0))[0]


def test_a_solver_is_driven_past_its_limit(tmp_path):
    seeds = np.float32(np.random.default_rng(0).uniform(-0.5, 0.5, (4, 16)))
    options = dict(objective=objectives.too_many_iterations(400), domain=domains.box(-1, 1))
    result = jfuzz.run(fixed_point, seeds, max_findings=1, save_to=tmp_path / "run", **options)
    (finding,) = jfuzz.replay(fixed_point, tmp_path / "run").findings
    rate = 0.99 / (1 + np.exp(2 - np.float64(finding.input.sum()) / 2))
    iterations = finding.expected["iterations"].sum()
    assert 400 < iterations == pytest.approx(np.log(1e-3) / np.log(rate), abs=2)
    assert finding.site.primitive == "while" and "the limit is 400" in str(result)


def test_an_endless_loop_is_a_finding():
    def halve(x):
        return lax.while_loop(lambda v: v > 1, lambda v: jnp.where(v > 99, v, v / 2), x)

    options = dict(objective=objectives.too_many_iterations(50), domain=domains.box(0, 100))
    result = jfuzz.run(halve, np.float32([3, 5]), max_findings=1, **options)
    assert result.findings[0].input > 99 and "still going" in str(jfuzz.replay(halve, result))


def test_loops_inside_solvers_and_under_vmap_count():
    def solve(b):
        return jax.scipy.sparse.linalg.cg(lambda v: TABLE * v, b)[0]

    count_down = jax.vmap(lambda n: lax.while_loop(lambda n: n > 0, lambda n: n - 1, n))
    assert cause(solve, np.ones(5, np.float32), objectives.too_many_iterations(4)) == "5 iterations"
    assert cause(solve, np.ones(5, np.float32), objectives.too_many_iterations(5)) is None
    assert cause(count_down, np.int32([2, 6]), objectives.too_many_iterations(5)) == "6 iterations"


def test_bad_input():
    with pytest.raises(jfuzz.InputError, match="has no while_loop"):
        jfuzz.run(jnp.sin, np.eye(2), objective=objectives.too_many_iterations(5))
    with pytest.raises(jfuzz.InputError, match="ignore takes"):
        objectives.runtime_error(ignore="nan")

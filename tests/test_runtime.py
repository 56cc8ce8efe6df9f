import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import jfuzz
from jfuzz import domains, objectives
from jfuzz._frontends.target import Target
from jfuzz._jaxpr.analyses import errors
from jfuzz._locate.errors import checked_program

TABLE = jnp.arange(1.0, 6.0)


def cause(fn, x, objective=None):
    """The cause in words, or None if `x` passes."""
    findings = jfuzz.explain(fn, x, objective=objective or objectives.runtime_error()).findings
    return findings[0].site.chain[0].result if findings else None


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
    "exponent 70 is outside 0 to 63, and becomes 6": lambda i: 2 ** (10 * i),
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


def happened(fn, x):
    """The kinds of error that happen on `x` and reach an output."""
    program = checked_program(Target.of(fn, None, False), [], x, errors.KINDS)
    risks = errors.risks_of(program, errors.KINDS)
    if not risks:
        return set()
    watch = jax.jit(lambda x: errors.watch(program, [x], risks, np.ones(len(risks), bool)))
    runs = watch(x)
    return {risk.kind for risk, is_seen in zip(risks, runs.happened) if is_seen and runs.changed}


def lines_at_fault(functions, x):
    """Where an error happens on `x`, with one compilation for all the functions."""
    together = lambda x: [fn(x) for fn in functions]
    program = checked_program(Target.of(together, None, False), [], x, errors.KINDS)
    risks = errors.risks_of(program, errors.KINDS)
    none = np.zeros(len(risks), bool)
    seen = jax.jit(lambda x: errors.watch(program, [x], risks, none).happened)(x)
    return {risk.node.origin.location[1] for risk, is_seen in zip(risks, seen) if is_seen}


def lines_of(functions):
    return {fn.__code__.co_firstlineno for fn in functions}


WRAPS = [  # On [-128, 100, 100, -1] in int8, but not on [1, 2, 3, 2].
    lambda a: a << 1,
    lambda a: a[3] << a,
    lambda a: -a,
    lambda a: abs(a),
    lambda a: a**3,
    lambda a: a // a[3],
    lambda a: a.at[1].add(a[2]),
    lambda a: a.at[0].subtract(a[2]),
    lambda a: a.at[1].multiply(a[2]),
    lambda a: lax.cumsum(a[1:]),
    lambda a: lax.cumprod(a),
    lambda a: lax.reduce_window(a, np.int8(0), lax.add, (2,), (1,), "VALID"),
    lambda a: lax.reduce_window(a, np.int8(1), lax.mul, (2,), (1,), "VALID"),
    lambda a: lax.reduce(a[1:], np.int8(0), lambda p, q: p + q, (0,)),
    lambda a: a @ a,
    lambda a: lax.conv(a[None, None], a[None, None, :2], (1,), "VALID"),
    lambda a: a.astype(jnp.uint32),
    lambda a: (abs(a[1]).astype(jnp.uint32) + 50).astype(jnp.int8),
    lambda a: -(a[1] // 50).astype(jnp.uint32),
]


def test_every_integer_operation_that_wraps_is_seen():
    assert lines_at_fault(WRAPS, np.int8([-128, 100, 100, -1])) == lines_of(WRAPS)
    assert lines_at_fault(WRAPS, np.int8([1, 2, 3, 2])) == set()


def test_a_power_wraps_only_if_its_result_does():
    power = lambda a: a[0] ** a[1]
    program = checked_program(Target.of(power, None, False), [], np.int8([0, 0]), errors.KINDS)
    risks = errors.risks_of(program, errors.KINDS)
    changed = lambda a: errors.watch(program, [a], risks, np.ones(len(risks), bool)).changed
    pairs = [(a, n) for a in (-3, -2, -1, 0, 1, 2, 4, 5) for n in (0, 1, 3, 4, 63, 64, 65, 66, 127)]
    found = jax.jit(jax.vmap(changed))(np.int8(pairs))
    assert found.tolist() == [not -128 <= a**n < 128 for a, n in pairs]


@pytest.mark.slow
def test_the_check_of_a_scatter_is_not_blamed_for_a_missing_gradient():
    products = lambda x: jnp.ones(3, jnp.int32).at[np.array([0, 0, 1])].multiply(x)
    options = dict(objective=objectives.runtime_error(), domain=domains.box(0, 5))
    assert not jfuzz.run(products, np.ones((2, 3), np.int32), max_executions=64, **options).warnings


PADDED = functools.partial(jnp.take, mode="fill")
DROP = {"mode": "drop"}
put = jax.jit(lambda i, mode: TABLE.at[i].set(0, mode=mode), static_argnums=1)
UNSTATED = [
    lambda i: jax.vmap(lambda n: TABLE[n])(i),
    lambda i: jax.vmap(jax.jit(lambda n: lax.dynamic_slice(TABLE, (n,), (2,))))(i),
    lambda i: jax.vmap(lambda n: lax.dynamic_update_slice(TABLE, TABLE[:2], (n,)))(i),
    lambda i: jax.vmap(jax.vmap(lambda n: lax.dynamic_index_in_dim(TABLE, n)))(i[None]),
    lambda i: jax.vmap(lambda n: TABLE.at[n].add(1))(i),
    lambda i: jax.vmap(lambda n: jnp.take(TABLE, n))(i),
    lambda i: jax.grad(lambda t: jax.vmap(lambda n: t[n])(i).sum())(TABLE),
    lambda i: jnp.take(TABLE, i, mode=None),
    lambda i: jnp.take_along_axis(TABLE, i, 0),
]
STATED = [
    lambda i: PADDED(TABLE, i),
    lambda i: jnp.take(TABLE, i, None, None, "fill"),
    lambda i: jnp.take(TABLE, i, fill_value=jnp.nan),
    lambda i: jnp.take_along_axis(TABLE, i, 0, "fill"),
    lambda i: TABLE.at[i].set(0, **DROP),
    lambda i: put(i, "drop"),
    lambda i: TABLE.at[i[1]].get(mode="clip"),
    lambda i: jax.vmap(lambda n: TABLE.at[n].get(mode="clip"))(i),
    lambda i: jax.vmap(lambda n: TABLE.at[n].set(0, mode="clip"))(i),
    lambda i: jax.grad(lambda t: PADDED(t, i, fill_value=0).sum())(TABLE),
    lambda i: lax.map(lambda n: TABLE.at[n].add(1, mode="drop"), i),
    lambda i: jax.ops.segment_sum(TABLE[:2], i, 3, mode="drop"),
]


def test_an_index_counts_under_vmap_and_not_with_a_mode_however_it_is_passed():
    i = np.int32([1, 7])
    put(i, "drop")  # JAX now has a trace of it.
    assert lines_at_fault(UNSTATED + STATED, i) == lines_of(UNSTATED)
    assert happened(lambda i: put(i, None), i) == {"index"}
    handed_on = lambda i, fill_value: jnp.take(TABLE, i) + fill_value
    assert happened(lambda i: jax.vmap(handed_on)(i, fill_value=i), i) == {"index"}
    assert happened(UNSTATED[6], i) == {"index"}


def test_a_lane_that_is_masked_out_is_no_error():
    def write(n):
        return jnp.where(n < 5, lax.dynamic_update_slice(TABLE, TABLE[:1], (n,)) + TABLE[n], 0)

    assert happened(jax.vmap(write), np.int32([1, 7])) == set()


@pytest.mark.slow
def test_where_jax_is_installed_changes_nothing(tmp_path):
    folder = tmp_path / "sparse-autoencoder"
    folder.mkdir()
    (folder / "jax").symlink_to(os.path.dirname(jax.__file__))
    (folder / "model.py").write_text(
        "import jax, jfuzz\n"
        "fn = lambda i: jax.numpy.arange(3.0)[i]\n"
        "objective = jfuzz.objectives.runtime_error()\n"
        "site = jfuzz.run(fn, [1, 7], objective=objective, max_findings=1).findings[0].site\n"
        "print(jax.__file__, site.file, site.line, sep='\\n')"
    )
    env = os.environ | {"PYTHONPATH": os.path.dirname(jfuzz.__path__[0])}
    said = subprocess.check_output([sys.executable, folder / "model.py"], env=env, text=True)
    assert said.splitlines() == [str(folder / "jax/__init__.py"), str(folder / "model.py"), "2"]


def binned(x, fixed=False):
    masked = jnp.where(x[0] > 9, TABLE[7 + jnp.int32(x[0])], 0)  # Out of bounds on every input.
    checkify.check(x[:8].sum() > -7.5, "too low")
    index = jnp.int32(jnp.abs(x.sum()) / 3)
    return masked + TABLE[jnp.minimum(index, 4) if fixed else index]


@pytest.mark.slow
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

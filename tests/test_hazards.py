"""Each row of the table: its margin is positive on a safe input and crossed on a bad one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special

from jfuzz._core import compiling
from jfuzz._jaxpr.analyses.ranges import Range
from jfuzz._jaxpr.analyses.shadows import Dual
from jfuzz._jaxpr.analyses.survey import Survey
from jfuzz._jaxpr.analyses.taps import Tapper
from jfuzz._jaxpr.primitives.hazards import HAZARDS
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._jaxpr.running.evaluator import evaluate

f16, f32, c64, i32 = np.float16, np.float32, np.complex64, np.int32
FULL, FLAT, TIED = f32([[2, 0], [0, 1]]), f32([[1, 0], [0, 0]]), np.eye(2, dtype=f32)

ROWS = [
    ("exp overflows", jnp.exp, f32(88), f32(89)),
    ("exp overflows", jnp.exp, f16(11), f16(11.2)),
    ("exp2 overflows", lax.exp2, f32(127), f32(129)),
    ("cosh overflows", lax.cosh, f32(-89), f32(-90)),
    ("reduce_prod overflows", jnp.prod, f32([1e19, 1e19]), f32([1e20, 1e19])),
    ("dot_general overflows", lambda x: x @ x, f16([100, 200]), f16([200, 200])),
    ("convert_element_type overflows", jnp.float16, f32(65000), f32(66000)),
    ("add overflows", lambda x: x + x, f16(30000), f16(40000)),
    ("exp underflows", jnp.exp, f32(-87), f32(-88)),
    ("convert_element_type underflows", jnp.float16, f32(1e-6), f32(1e-9)),
    ("mul wraps around", lambda x: x * x, i32(46340), i32(46341)),
    ("sub wraps below zero", lambda x: x - 5, np.uint8(5), np.uint8(4)),
    ("div divides by zero", lambda x: 1 / x, f32(-1e-9), f32(0)),
    ("atan2 meets 0 / 0", lambda x: jnp.arctan2(*x), f32([0, 1]), f32([0, 0])),
    ("sqrt reaches zero or less", jnp.sqrt, f32(1e-9), f32(-1)),
    ("cbrt reaches zero", jnp.cbrt, f32(-1), f32(0)),
    ("integer_pow divides by zero", lambda x: x**-2, f32(-1), f32(0)),
    ("log1p reaches -1 or less", jnp.log1p, f32(-0.99), f32(-1)),
    ("acos leaves (-1, 1)", jnp.arccos, f32(-0.99), f32(-1.01)),
    ("acosh reaches 1 or less", jnp.arccosh, f32(1.1), f32(0.9)),
    ("tan meets a pole", jnp.tan, f32(1.5), f32(np.pi / 2)),
    ("lgamma meets a pole", special.gammaln, f32(-2.5), f32(-2)),
    ("igamma meets an edge", lambda x: lax.igamma(f32(2), x), f32(1), f32(-1)),
    ("log reaches zero", jnp.log, c64(-1), c64(0)),
    ("log1p reaches -1", jnp.log1p, c64(-2), c64(-1)),
    ("exp overflows", jnp.exp, c64(88 + 100j), c64(89)),
    ("cos overflows", jnp.cos, c64(100 - 88j), c64(-90j)),
    ("sqrt meets its cut", jnp.sqrt, c64(1), c64(-1)),
    ("abs reaches zero", jnp.abs, c64(1j), c64(0)),
    ("logistic saturates", jax.nn.sigmoid, f32(16), f32(17)),
    ("tanh saturates", jnp.tanh, f32(-7), f32(-10)),
    ("erf saturates", lax.erf, f32(3), f32(4.5)),
    ("erfc underflows", lax.erfc, f32(9), f32(10)),
    ("cholesky meets a zero pivot", jnp.linalg.cholesky, FULL, -FULL),
    ("lu meets a zero pivot", lax.linalg.lu, FULL, FLAT),
    (
        "triangular_solve meets a zero pivot",
        lambda a: lax.linalg.triangular_solve(a, TIED),
        FULL,
        FLAT,
    ),
    ("qr loses rank", jnp.linalg.qr, FULL, FLAT),
    ("eigh has equal eigenvalues", jnp.linalg.eigh, FULL, TIED),
    ("svd has equal singular values", jnp.linalg.svd, FULL, TIED),
    ("svd loses rank", jnp.linalg.svd, FULL, FLAT),
    ("gather indexes out of bounds", lambda i: jnp.ones(5)[i], i32([4, -5]), i32([5, 0])),
    ("scatter indexes out of bounds", lambda i: jnp.ones((3, 9)).at[i].set(0), i32(2), i32(3)),
    (
        "dynamic_slice indexes out of bounds",
        lambda i: lax.dynamic_slice(jnp.ones(5), [i], [2]),
        i32(3),
        i32(4),
    ),
    ("select_n flips", lambda x: jnp.where((x > 1) & (x < 2), 0, x), f32(3), f32(1.5)),
    (
        "cond takes another branch",
        lambda i: lax.switch(i, [lambda: 1, lambda: 2, lambda: 3]),
        i32(0),
        i32(2),
    ),
    ("max switches sides", jax.nn.relu, f32(1), f32(-1)),
    ("clamp clips", lambda x: lax.clamp(f32(0), x, f32(1)), f32(0.5), f32(2)),
    ("abs meets zero", jnp.abs, f32(1), f32(-1)),
    ("argmax picks another", jnp.argmax, f32([2, 1]), f32([1, 2])),
    ("argmin ties", jnp.argmin, f32([1, 2, 2]), f32([1, 1, 2])),
    ("top_k ties", lambda x: lax.top_k(x, 2), f32([3, 3, 1]), f32([3, 1, 1])),
    ("sort ties", jnp.sort, f32([2, 1, 3]), f32([2, 1, 2])),
    ("floor meets a step", jnp.floor, f32(1.5), f32(2)),
    ("convert_element_type meets a step", jnp.int32, f32(1.5), f32(2)),
    ("round meets a step", jnp.round, f32(2), f32(1.5)),
    ("rem meets a step", lambda x: lax.rem(x, f32(2)), f32(3), f32(4)),
]


def survey(fn, x, low=-np.inf, high=np.inf):
    program, _ = trace(fn, x)
    return program, Survey(program, [Range(low, high, True)], program.walk())


def name(watch):
    return f"{watch.node.name} {watch.hazard.event}"


def margins(fn, like, event):
    program, found = survey(fn, like)

    def read(x):
        tapper = Tapper(found, np.int32(1000), jnp.float32(1))
        tapper.run(program, [Dual(x)])
        tables = [t.ravel() for n, t in tapper.taps.items() if name(found.watches[n]) == event]
        return jnp.concatenate(tables)

    return read


@pytest.mark.parametrize("event, fn, safe, bad", ROWS, ids=[row[0] for row in ROWS])
def test_margin(event, fn, safe, bad):
    before, after = map(
        np.asarray, map(compiling.jit(margins(fn, safe, event), compiling.HASTY), (safe, bad))
    )
    assert ((before > 0) & (after <= (1e-7 if "tan " in event else 0))).any()


def test_every_row_has_a_case():
    tested = {
        w.hazard for event, fn, x, _ in ROWS for w in survey(fn, x)[1].watches if name(w) == event
    }
    assert [h.primitives for h in HAZARDS if h not in tested] == []


def test_unreachable_hazards_are_dropped():
    def harmful(fn, *ends):
        return [name(w) for w in survey(fn, np.ones(4, f32), *ends)[1].watches if w.hazard.harmful]

    assert harmful(jax.nn.log_softmax) == harmful(jax.nn.softmax) == []
    assert harmful(lambda x: lax.rsqrt(jnp.mean(x * x) + 1e-5)) == []
    assert harmful(lambda x: jnp.log(jnp.exp(x) - 1), 1, 80) == []
    assert harmful(lambda x: jnp.log(jnp.exp(x) - 1), 0, 80) == ["log reaches zero or less"]


def centred(x, axis):
    return x - x.max(axis, keepdims=True)


def half(x):
    return x.astype(jnp.float16)


# A function, its box, and an input in it on which the function is not finite.
REACHABLE = {
    "absorbed by exp": (lambda x: jnp.log(1 - jnp.exp(-(x * x + 1e-8))), -1, 1, 0),
    "absorbed by a sum": (lambda x: jnp.log((1 + (x * x + 1e-9)) - 1), -1, 1, 0),
    "too small for float16": (lambda x: 1 / (half(x) ** 2 + 1e-8), -1, 1, 0),
    "cast away": (lambda x: jnp.log(half(x * x + 1e-9)), -1, 1, 0),
    "cut to 5 bits": (lambda x: jnp.log(lax.reduce_precision(x * x + 1e-9, 5, 10)), -1, 1, 0),
    "a square underflows": (lambda x: jnp.log(x * x), 1e-25, 1, 1e-25),
    "a dot underflows": (lambda x: jnp.log(jnp.vdot(x, x)), 6e-20, 1, 6e-20),
    "exp underflows": (lambda x: jnp.log(jnp.exp(x)) + jnp.log(2 * jnp.exp(x)), -120, 0, -120),
    "exp overflows": (lambda x: jnp.log(1 / (1 + jnp.exp(x))), 0, 100, 100),
    "sigmoid saturates": (lambda x: jnp.log(1 - jax.nn.sigmoid(x)), 0, 20, 20),
    "a fill": (lambda x: jnp.log(x.at[np.array([5])].get(mode="fill", fill_value=0)), 1, 2, 1),
    "a sum over other axes": (
        lambda x: jnp.log(jnp.exp(centred(x, 0)).sum(1)),
        *(-99, 99, [[-99, -99], [99, 99]]),
    ),
    "a maximum of all": (
        lambda x: jnp.log(jnp.exp(x - x.max()).sum(1)),
        *(-99, 99, [[-99, -99], [99, 99]]),
    ),
    "a maximum across": (
        lambda x: jnp.sqrt(-(x - x.max(1))),
        *(-9, 9, [[1, 9], [0, 0]]),
    ),
    "a raised maximum": (
        lambda x: jnp.log(jnp.exp(x - jnp.maximum(x.max(), 0)).sum()),
        *(-200, 1, -200),
    ),
    "a replaced maximum": (
        lambda x: jnp.sqrt(-(x - jnp.where(x[0, 0] > 0, x.max(), 0))),
        *(-1, 1, [[-1, 1], [1, 1]]),
    ),
}


@pytest.mark.parametrize("fn, low, high, witness", REACHABLE.values(), ids=REACHABLE)
def test_a_hazard_stays_if_rounding_or_other_axes_reach_it(fn, low, high, witness):
    witness = np.broadcast_to(f32(witness), (2, 2))
    assert not np.isfinite(jax.jit(fn)(witness)).all()
    events = {watch.hazard.event for watch in survey(fn, witness, low, high)[1].watches}
    assert events & {"reaches zero or less", "divides by zero"}


def test_a_hazard_stays_if_xla_may_merge_its_guard_away():
    """That of JAX 0.10 computes `(1 + 1e-8) - x`."""
    watches = survey(lambda x: jnp.log(1 - x + 1e-8), np.ones(2, f32), 0, 1)[1].watches
    assert "reaches zero or less" in {watch.hazard.event for watch in watches}


def test_a_softmax_is_cleared_along_any_axis():
    for axis in (0, 1, (0, 2), None):
        for fn in (jax.nn.softmax, jax.nn.log_softmax, jax.nn.logsumexp):
            watches = survey(lambda x, f=fn, a=axis: f(x, a), np.ones((2, 3, 2), f32))[1].watches
            assert [name(w) for w in watches if w.hazard.harmful] == []


@jax.custom_vjp
def custom(x):
    return jnp.log(x)


custom.defvjp(lambda x: (custom(x), x), lambda x, g: (g / x,))

WRAPPED = {
    "jit": jax.jit(jnp.log),
    "remat": jax.checkpoint(jnp.log),
    "custom": custom,
    "scan": lambda x: lax.scan(lambda c, _: (c, jnp.log(c)), x, length=3)[1],
    "cond": lambda x: lax.cond(x > 0, jnp.log, jnp.sin, x),
    "while": lambda x: lax.while_loop(
        lambda s: s[0] < 30, lambda s: (s[0] + x, jnp.log(x)), (x, x)
    ),
    "round": lambda x: jnp.log(jnp.round(lax.stop_gradient(x))),
    "integers": lambda x: jnp.log(jnp.float32(jnp.int32(x) * 3 - 4) / 3 + 4 / 3),
    "beside a singularity": lambda x: jnp.log(x) + jnp.sqrt(x - x) * jnp.exp(x * 100),
}


@pytest.mark.parametrize("wrapper", WRAPPED)
def test_margins_and_their_slopes_are_seen_through(wrapper):
    read = margins(WRAPPED[wrapper], f32(2), "log reaches zero or less")
    both = compiling.jit(jax.value_and_grad(lambda x: read(x)[0]), compiling.HASTY)
    np.testing.assert_allclose(both(f32(2)), (2, 1), rtol=1e-6)


@pytest.mark.parametrize("wrapper", ["scan", "cond", "while"])
def test_the_interpreter_computes_what_jax_does(wrapper):
    program, _ = trace(WRAPPED[wrapper], f32(2))
    expected = jax.tree.leaves(WRAPPED[wrapper](f32(2)))
    np.testing.assert_allclose(evaluate(program, [f32(2)])[0], expected, rtol=1e-6)


def test_convolutions_are_the_same_in_the_fast_layout():
    rng = np.random.default_rng(0)
    image, kernel = f32(rng.normal(size=(2, 4, 7, 6))), f32(rng.normal(size=(6, 2, 3, 2)))

    def loss(x, k):
        return jnp.sum(lax.conv_general_dilated(x, k, (2, 1), "SAME", feature_group_count=2) ** 2)

    gradient = jax.grad(loss, (0, 1))
    program, _ = trace(gradient, image, kernel)
    ours = jax.jit(lambda *args: evaluate(program, args)[0])(image, kernel)
    for a, b in zip(ours, jax.jit(gradient)(image, kernel)):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4)

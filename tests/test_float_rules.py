"""Every floating-point interval rule, against what XLA computes at sampled points."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jfuzz._bounds.floats import executable, hlo, ranges
from jfuzz._bounds.floats.analysis import Analysis
from jfuzz._bounds.floats.arithmetic import ELEMENTWISE
from jfuzz._bounds.floats.arrays import ARRAYS
from jfuzz._jaxpr.reading.tracing import trace

UNARY = """neg abs square exp exp2 expm1 log log1p sqrt rsqrt cbrt logistic tanh erf erfc erf_inv
atan asin acos sinh cosh asinh acosh atanh sin cos lgamma digamma floor ceil round sign
is_finite"""
NEWER = "log2 exp2m1 log2p1 asinpi acospi atanpi".split()  # From JAX 0.12.
BINARY = "add sub mul div rem pow max min atan2 gt lt ge le eq ne"
ORDER = np.array([3, 0, 0, 2])


def elementwise(x, y):
    yield from (getattr(lax, name)(x) for name in UNARY.split())
    yield from (getattr(lax, name)(x) for name in NEWER if hasattr(lax, name))
    yield from (getattr(lax, name)(x, y) for name in BINARY.split())
    yield from (x**3, x**-2, x**0.5, x * x, lax.clamp(x, y, x + 1), lax.reduce_precision(x, 4, 3))
    yield from (x.astype(dtype) for dtype in (jnp.float16, jnp.bfloat16, jnp.int8, bool))


def integers(x, y):
    i, j = jnp.int32(x), jnp.int32(y)
    yield from (i + j, i * j, -i, lax.div(i, j), lax.rem(i, j), i**2, jnp.uint8(i) - 1)
    yield from (jnp.abs(i) & 7, jnp.uint32(i) | 8, ~(x > 0) & (y > 0) | (x == y))
    bits = lax.shift_right_logical(jnp.uint32(i), jnp.uint32(9)) | 0x3F800000
    yield lax.bitcast_convert_type(bits, jnp.float32)


def arrays(x, y):
    square, index, window = x.reshape(2, 2), jnp.int32(y), ((2,), (1,), "SAME")
    yield from (square.T, x[::-1], x[1:3], jnp.pad(x, 1), jnp.split(x, 2), jnp.unstack(x))
    yield from (jnp.stack([x, y]), jnp.append(x, y), jnp.tile(x, 2), x[None, 0], x[ORDER], x[index])
    yield lax.broadcast_in_dim(square, (2, 3, 2), (2, 0))
    yield from (jnp.take(x, index), x[index[0]], lax.dynamic_update_slice(x, y[:2], [index[0]]))
    for at in (x.at[ORDER], x.at[index]):
        yield from (at.set(y), at.add(y), at.min(y), at.max(y))
    yield from (
        x.at[1].set(y[0]),
        x.sum(),
        x.prod(),
        x.max(),
        x.min(),
        (x > 0).any(),
        (x > 0).all(),
    )
    yield from (f(x) for f in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, jnp.sort))
    yield from (x.argmax(), x.argmin(), lax.top_k(x, 2), x @ y, x @ x, square @ y.reshape(2, 2))
    for start, fn in ((0.0, lax.add), (-np.inf, lax.max), (np.inf, lax.min)):
        yield lax.reduce_window(x, start, fn, *window)
    yield jax.vjp(lambda x: lax.reduce_window(x, -np.inf, lax.max, *window), x)[1](y)
    yield lax.conv_general_dilated(x[None, None], y[None, None, :2], (1,), "SAME")


def idioms(x, y):
    """What XLA rewrites, and what the rules on relations, guards and loops are for."""
    yield from (1 - x + 1e-8, (x + 1e4) - 1e4, x * 1e30 * 1e-30, x * 1e-25 / 1e25, x / y / y)
    yield from (x / (y / x), x * x - y * y, jnp.maximum(x, y) - jnp.minimum(x, y))
    yield from (jax.nn.softmax(x * y), jax.nn.log_softmax(x), jax.nn.softplus(x))
    yield from (jax.grad(lambda x: jax.nn.softplus(x).sum() + x.max())(x), jax.nn.logsumexp(x))
    yield from (x * lax.rsqrt(jnp.mean(x * x) + 1e-5), x / jnp.sqrt(jnp.sum(x**2) + 1e-3))
    yield from (jnp.where(x > 0, jnp.log(x), 0), jnp.where(x <= y, 0, jnp.sqrt(x - y)))
    yield from (jnp.where(x != 0, jnp.log(jnp.abs(x)), 1), jnp.nan_to_num(x / y))
    yield jnp.where((x > 1) & ~(y >= 2), x * y, jnp.where(jnp.isfinite(x * y), x * y, 0))
    yield lax.cond(x[0] < 1, jnp.negative, jnp.log, x[0])
    yield lax.scan(lambda h, row: (h * row + 1, h), y[0], x, reverse=True)
    yield lax.scan(lambda h, _: (jnp.tanh(h) + y, None), x, length=400)[0]
    yield jnp.signbit(x * 0)
    # The two carries are one value in the first iteration only.
    parting = lambda c: (jnp.sqrt(c[0] * c[1]) / 2, -c[1] / 2)
    start = (jnp.clip(x[0], -1, 1) * jnp.sign(y[0]),) * 2
    yield lax.while_loop(lambda c: jnp.abs(c[1]) > 0.2, parting, start)
    yield lax.scan(lambda c, _: (parting(c), None), start, length=400)[0]
    yield lax.while_loop(
        lambda s: (s[0] < 5) & (s[1] < 9), lambda s: (s[0] + 1, s[1] * y[0]), (0, x[0])
    )


@functools.cache
def prepared(group, dtype, compiled=False):
    fn = lambda x, y: list(group(x, y))
    like = jax.ShapeDtypeStruct((4,), dtype)
    if not compiled:
        return trace(fn, like, like)[0], jax.jit(jax.vmap(fn))
    alone = jax.jit(fn)

    def one_by_one(xs, ys):
        rows = (jax.tree.leaves(alone(x, y)) for x, y in zip(xs[:40], ys))
        return [*map(np.stack, zip(*rows))]

    return executable.read(fn, like, like).program, one_by_one


ENDS = [0.0, 1.0, -1.0, 2.0, 1e-38, 1e-20, -1e-7, 11.0, 88.5, -104.0, 250.0, -6e4, 2e19, -3e38]
WIDTHS = [0.0, 0.0, 1e-6, 0.01, 1.0, 3.0, 1e3, 1e30]
CASES = [(group, np.float32) for group in (elementwise, integers, arrays, idioms)]


def boxes():
    """The lower ends and the widths of x and y. In every other box, their elements are alike."""
    yield np.repeat([[[1e-38], [-1e-38]], [[0], [1e-6]]], 4, 2)
    rng = np.random.default_rng(0)
    for shape in [(2, 4), (2, 1)] * 4:
        special, ordinary = rng.choice(ENDS, shape), rng.uniform(-4, 4, shape)
        low = np.where(rng.random(shape) < 0.5, special, ordinary)
        yield np.broadcast_to([low, rng.choice(WIDTHS, shape)], (2, 2, 4))


@pytest.mark.parametrize(
    "group, dtype, compiled",
    [
        *((*case, False) for case in [*CASES[:3], (elementwise, np.float16)]),
        *((*case, True) for case in CASES[1:3]),
        (idioms, jnp.bfloat16, True),
        pytest.param(idioms, np.float32, True, marks=pytest.mark.slow),
        pytest.param(arrays, jnp.bfloat16, True, marks=pytest.mark.slow),
        pytest.param(elementwise, np.float16, True, marks=pytest.mark.slow),
    ],
)
def test_ranges_hold_at_sampled_points(group, dtype, compiled):
    for low, width in boxes():
        check_box(group, dtype, compiled, low, width)


def check_box(group, dtype, compiled, low, width):
    program, fn = prepared(group, dtype, compiled)
    most = float(jnp.finfo(dtype).max)
    low, high = (np.float64(np.clip(end, -most, most).astype(dtype)) for end in (low, low + width))
    rng = np.random.default_rng(0)
    share = np.clip(rng.uniform(-0.3, 1.3, (400, 2, 4)), 0, 1) ** rng.choice([1, 9], (400, 1, 1))
    points = np.where(rng.random(share.shape) < 0.1, share.round(), low + (high - low) * share)
    points = np.clip(points, low, high).astype(dtype)
    found = Analysis(compiled=compiled).run(
        program, [ranges.enclosing(*ends, np.dtype(dtype)) for ends in zip(low, high)]
    )
    for number, (bounds, values) in enumerate(
        zip(found, jax.tree.leaves(fn(*points.swapaxes(0, 1))))
    ):
        values = np.asarray(values).astype(np.float64)
        # The CPU reads a subnormal as 0, so `min` may return one in place of 0.
        read = np.where(np.abs(values) < np.finfo(np.float32).tiny, 0, values)
        inside = np.any([(bounds.low <= a) & (a <= bounds.high) for a in (values, read)], 0)
        inside = np.where(np.isnan(values), bounds.nan, inside)
        where = np.argwhere(~inside)[:1]
        assert inside.all(), (
            number,
            bounds.node and bounds.node.name,
            values[~inside][0],
            points[where[0, 0]],
        )


def test_only_picks_and_orders_are_unread_in_ordinary_programs():
    for group in (integers, arrays):
        program, _ = prepared(group, np.float32, True)
        unread = [node.outputs[0].aval for node in program.walk() if node.name == hlo.UNREAD]
        assert {aval.dtype.name for aval in unread} <= {"uint32"}


# XLA shows the others as formulas, or has them from a version on.
LIBRARY = """exp exp2 expm1 log log2 log1p sqrt rsqrt cbrt tanh erf atan asin acos sinh cosh sin cos
pow atan2 rem div"""


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_library_functions_keep_to_their_error_at_every_size(dtype):
    rng, limits, count = np.random.default_rng(0), np.finfo(dtype), 3000
    low, high = np.log(np.float64([limits.tiny, limits.max]))
    scales = [(low, high), (low - 2, low + 4), (high - 2, high), (-3, min(7, high))]
    sizes = np.exp(np.concatenate([rng.uniform(*ends, count // 4) for ends in scales]))
    x = (sizes * rng.choice([-1, 1, 1], count)).astype(dtype)
    y = rng.permutation(x)

    def fn(x, y):
        functions = ((name, getattr(lax, name)) for name in LIBRARY.split() if hasattr(lax, name))
        return {name: f(x, y) if name in BINARY.split() else f(x) for name, f in functions}

    with jax.enable_x64(dtype == "float64"), np.errstate(all="ignore"):
        given = [ranges.enclosing(np.float64(a), np.float64(a), a.dtype) for a in (x, y)]
        found = Analysis(compiled=True).run(executable.read(fn, x, y).program, given)
        results = jax.jit(fn)(x, y)
    wrong = {}
    for bounds, (name, values) in zip(found, sorted(results.items())):
        values = np.asarray(values).astype(np.float64)
        inside = (bounds.low <= values) & (values <= bounds.high)
        for n in np.flatnonzero(~np.where(np.isnan(values), bounds.nan, inside))[:3]:
            wrong[name, x[n], y[n]] = float(values[n]), float(bounds.low[n]), float(bounds.high[n])
    assert wrong == {}


def test_every_rule_is_sampled():
    used = {node.name for case in CASES for node in prepared(*case)[0].walk()}
    assert {*ELEMENTWISE, *ARRAYS} <= used | set(NEWER) - set(dir(lax))

"""Every bound rule over the reals, against the function's values at sampled points."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from proving import property_of

from jfuzz._bounds.reals import lowering
from jfuzz._bounds.reals.crown import Relaxation
from jfuzz._bounds.reals.problem import wide

WEIGHTS = np.float32(np.random.default_rng(0).standard_normal((4, 4)))
KERNEL = np.float32(np.random.default_rng(1).standard_normal((4, 1, 2, 2)))
MASK, ORDER = np.array([True, False, False, True]), np.array([3, 0, 0, 2])


def pooled(x, start, fn):
    return lax.reduce_window(x, start, fn, (2,), (1,), ((1, 0),), window_dilation=(2,))


def convolved(x):
    image = jnp.stack([x, -x]).reshape(1, 2, 2, 2)
    options = {"lhs_dilation": (2, 1), "rhs_dilation": (1, 2), "feature_group_count": 2}
    return lax.conv_general_dilated(image, KERNEL, (2, 1), ((1, 0), (1, 1)), **options)


def recurrent(x):
    return lax.scan(lambda h, row: (h / 2 + row, h), x[0], x[:3], reverse=True)


GROUPS = {
    "affine": lambda x: [
        x @ WEIGHTS - 3,
        WEIGHTS @ x / 7,
        jnp.cumsum(-x[::-1]),
        x.reshape(2, 2).T.sum(0),
        jnp.tile(jnp.pad(x, 1, constant_values=2.0), 2),
        jnp.concatenate([*jnp.split(x, 2), jnp.stack(jnp.unstack(x))]),
        x[ORDER],
        lax.pad(WEIGHTS[0], x[0], [(1, -1, 1)]),
        x[ORDER + 2],
        x.at[ORDER + 2].add(x, mode="promise_in_bounds"),
        x.at[np.array([5, 0])].set(-x[:2], mode="clip"),
        jnp.take(x, ORDER + 2, fill_value=7),
        x.at[ORDER].add(x),
        x.at[1].set(x[3]),
        x.at[2:].set(x[1:3]),
        lax.dynamic_update_slice(x, lax.dynamic_slice(x, [jnp.int32(1)], [2]), [jnp.int32(2)]),
        jnp.where(MASK, x, 1.5),
        lax.optimization_barrier(lax.stop_gradient(jnp.copy(x))),
        jax.grad(lambda x: jnp.sum(x * x[::-1]))(x),
        pooled(x, 0.0, lax.add),
        convolved(x),
        recurrent(x),
        x.astype(jnp.bfloat16) * 3,
    ],
    "kinks": lambda x: [
        jax.nn.relu(x),
        jax.nn.leaky_relu(x, 0.2),
        jnp.where(x < 0, 3 * x, 0),
        jnp.abs(x),
        lax.clamp(-1.0, x, 0.5),
        jnp.minimum(x, x[::-1]),
        x[:3].max(),
        jnp.where(MASK, x, jnp.inf).min(),
        pooled(x, -np.inf, lax.max),
        pooled(x, np.inf, lax.min),
    ],
    "curves": lambda x: [
        *(f(x) for f in (jnp.exp, jnp.expm1, jnp.log, jnp.log1p, jnp.sqrt, lax.rsqrt, jnp.square)),
        *(
            f(x)
            for f in (jax.nn.sigmoid, jnp.tanh, jnp.arctan, lax.erf, lax.erfc, jnp.sin, jnp.cos)
        ),
        jnp.exp2(x),
        jnp.log2(x),
        x**3,
        x**-2,
        x**1.5,
        x / x[::-1],
        x @ x[::-1],
    ],
    "steps": lambda x: [
        *(f(x) for f in (jnp.floor, jnp.ceil, jnp.round, jnp.sign, jnp.argmax, jnp.argmin)),
        *(f(x, x[::-1]) for f in (lax.gt, lax.ge, lax.lt, lax.le, lax.eq, lax.ne)),
        ((x > 1) & ~jnp.isnan(x) | ~jnp.isfinite(x)).any(),
        x.astype(bool).all(),
        x.astype(jnp.int8) * 50,
        jnp.where(x > 1, x, 5 - x),
        lax.cond(x[0] > 1, lambda: x, lambda: -x),
    ],
}


def flat(group):
    leaves = lambda x: jax.tree.leaves(GROUPS[group](x))
    return lambda x: jnp.concatenate([jnp.ravel(y).astype(jnp.float32) for y in leaves(x)])


@functools.cache
def claim_of(group):
    return property_of(flat(group), np.zeros(4, np.float32))


@functools.cache
def prepared(group):
    return claim_of(group).problem(), jax.jit(jax.vmap(flat(group)))


ENDS = [0.0, 1.0, -1.0, 0.5, 2.0, 1e-20, 6.5e-20, 1.1e-19, -1e-7, 80.0, -3e4, 1e19]
WIDTHS = [0.0, 1e-6, 0.01, 0.3, 1.0, 5.0, 1e4]


@pytest.mark.parametrize("group", GROUPS)
def test_intervals_and_planes_hold_at_sampled_points(group):
    rng = np.random.default_rng(0)
    check_boxes(group, np.float32(np.resize(ENDS, (4, 4))), np.zeros((4, 4), np.float32))
    for _ in range(15):
        special, ordinary = rng.choice(ENDS, (4, 4)), rng.uniform(-8, 8, (4, 4))
        low = np.where(rng.random((4, 4)) < 0.5, special, ordinary)
        check_boxes(group, np.float32(low), np.float32(rng.choice(WIDTHS, (4, 4))))


def check_boxes(group, low, width):
    problem, fn = prepared(group)
    low, high = np.float64(low), np.float64(low + width)
    share = np.clip(np.random.default_rng(0).uniform(-0.2, 1.2, (4, 300, 4)), 0, 1)
    points = np.float32(low[:, None] + (high - low)[:, None] * share)
    values = np.float64(fn(points.reshape(-1, 4))).reshape(4, 300, -1).transpose(0, 2, 1)
    result = len(problem.plan.graph.ops) - 1
    with wide():
        relaxed = Relaxation(problem, problem.roots(np.zeros(4, int), low, high))
        least, most = (end[:4] for end in relaxed.flat(result)[:2])
        box, atom = np.nonzero(~np.isnan(least + most))
        planes = relaxed.planes(result, box, atom)
        heights = planes.slopes @ points[box].transpose(0, 2, 1) + planes.offset[..., None]
    values, flushed = values[box, atom], 1e-37
    inside = (least[box, atom, None] - flushed <= values) & (
        values <= most[box, atom, None] + flushed
    )
    assert inside.all(), f"outputs {set(atom[~inside.all(1)])} leave their intervals"
    crosses = (heights > np.stack([values, -values], 1) + flushed).any((1, 2))
    assert not crosses.any(), f"outputs {set(atom[crosses])} cross their planes"


CURVES = """exp exp2 expm1 log log1p sqrt rsqrt square reciprocal logistic tanh atan erf erfc
sin cos"""


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.slow
def test_curves_keep_to_their_bounds_at_every_size(dtype):
    """A step inside a function may overflow or underflow, though its result would fit."""
    functions = {name: getattr(lax, name) for name in CURVES.split()}
    functions |= {f"**{n}": lambda x, n=n: x**n for n in (-5, -3, -2, 3, 7, -2.0, -1.5, 2.5)}
    functions["3 / x"] = lambda x: 3 / x
    fn = lambda x: jnp.stack([f(x[0]) for f in functions.values()]).astype(jnp.float32)
    limits, problem = jnp.finfo(dtype), property_of(fn, np.zeros(1, dtype)).problem()
    count = problem.plan.batch
    sizes = np.geomspace(float(limits.tiny), float(limits.max) / 1.01, 2 * count)
    sizes = np.append(sizes, np.linspace(0, 110, count))
    for x in np.append(sizes, -sizes).astype(dtype).reshape(-1, count, 1):
        with wide():
            relaxed = Relaxation(problem, problem.roots(np.zeros(count, int), *np.float64([x, x])))
            least, most = relaxed.flat(len(problem.plan.graph.ops) - 1)[:2]
        values = np.float64(jax.jit(jax.vmap(fn))(x))
        wrong = np.argwhere(~((least <= values) & (values <= most) | np.isnan(least)))
        assert {[*functions][n]: (x[at, 0], values[at, n], least[at, n]) for at, n in wrong} == {}


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.slow
def test_bounds_close_in_on_a_small_box(group):
    problem, fn = prepared(group)
    point = np.float64([[0.3, 1.2, 0.7, 1.9]])
    with wide():
        relaxed = Relaxation(problem, problem.roots(np.zeros(1, int), point - 1e-4, point + 1e-4))
        least, most = (end[0] for end in relaxed.flat(len(problem.plan.graph.ops) - 1)[:2])
    for end in (least, most):
        np.testing.assert_allclose(end, fn(np.float32(point))[0], rtol=0.03, atol=0.01)


def test_every_rule_is_sampled():
    used = {node.name for group in GROUPS for node in claim_of(group).program.walk()}
    only_named_or_placed = {"name", "reshard", "sharding_constraint", "device_put"}
    assert set(lowering.RULES) - used <= only_named_or_placed | {"log2"} - set(dir(lax))

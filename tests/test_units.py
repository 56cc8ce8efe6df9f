"""The bounds that networks need: the hull, curve splits, sparse layers, forms and turns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from proving import property_of
from scipy.optimize import linprog

import jfuzz
from benchmarks.soundness import networks, planted
from jfuzz import domains, objectives
from jfuzz._bounds.reals import linear
from jfuzz._bounds.reals.crown import Relaxation
from jfuzz._bounds.reals.graph import Precision, Span
from jfuzz._bounds.reals.nonlinear import Product
from jfuzz._bounds.reals.problem import wide
from jfuzz._bounds.reals.units import passes
from jfuzz._bounds.reals.units.condensing import Condensed, Hull, Level
from jfuzz._bounds.reals.units.passes import Parts, dials_of, lines_of
from jfuzz._verify import verification

POSITIVE = objectives.violates(lambda x, y: y)


@pytest.fixture(autouse=True)
def no_fuzzer(monkeypatch):
    """It would hide a false proof behind its own finding."""
    monkeypatch.setattr(verification._Attempt, "_fuzz", lambda *args: None)


def problem_of(fn, size):
    seeds = np.zeros((1, size), np.float32)
    return property_of(fn, seeds[0]).problem()


def verdicts_around(least, fn, size):
    """For a limit just above the `least` of `fn` from -1 to 1, and for one just below."""
    return jfuzz.verify(
        lambda a: fn(a["x"]) - a["limit"],
        {"x": np.zeros((2, size), np.float32), "limit": np.float32([least + 2e-3, least - 2e-3])},
        objective=POSITIVE,
        domain={"x": domains.box(-1, 1), "limit": domains.fixed()},
    ).statuses


@pytest.mark.parametrize("scale", [1, 1e-299])
@pytest.mark.parametrize("size", [5, 120], ids=["dense", "sparse"])
def test_tilted_lines_stay_above_their_relu(size, scale):
    """A ReLU is convex, so a line that is above it at the corners is above it everywhere."""
    rng, count = np.random.default_rng(0), 200
    weights, bias = np.zeros((1, size)), scale * np.array([0.7])
    weights[0, :5] = scale * rng.normal(size=5)
    hull, matrix = Hull.of(weights, bias, np.zeros(1)), np.zeros((2, size + 1))
    matrix[0, :size], matrix[1, size] = weights, -1
    low, high = (np.append(hull.middle + side * hull.reach, side * 9 * scale) for side in (-1, 1))
    rows = matrix, np.append(bias, 0), np.zeros(2), hull, (Level(slice(0, 1)),), low, high
    net = Condensed(*rows, np.zeros(size), np.ones(size))
    parts = Parts.whole(net, count)
    dials_of(net, parts.dials)[0][:, 1:] = rng.uniform(-2, 2, (size, count - 1))
    bound = passes.certain(net, lines_of(net, parts), parts, np.tile([[0.0], [1.0]], count))

    corners = 2 * np.indices([2] * 5).reshape(5, -1).T - 1
    lines = -(corners @ bound.slopes[:5] + bound.offset) / scale
    room = lines - np.maximum(corners @ weights[:, :5].T + bias, 0) / scale
    assert room.min() > -1e-12
    assert (room[:, 1:].min(1) < room[:, 0] - 0.05).any(), "no tilt gains on the chord"


def test_turned_planes_hold_and_end_at_those_of_mccormick():
    rng = np.random.default_rng(0)
    (a_low, a_high), (b_low, b_high) = np.sort(rng.normal(0, 3, (2, 2, 50)), 1)
    a, b = rng.uniform(a_low, a_high, (300, 50)), rng.uniform(b_low, b_high, (300, 50))
    product = Product((0, 1), (50,), Precision())

    def planes(*spans):
        return product.lines(product.span(*spans), *spans), product.turns(*spans)

    with wide():
        spans = Span(a_low, a_high, 0, 0), Span(b_low, b_high, 0, 0)
        lines, turns = jax.device_get(jax.jit(planes)(*spans))
    at = lambda line: line.slopes[0] * a + line.slopes[1] * b + line.offset
    times = np.linspace(-1, 1, 9)[:, None, None]
    below, above = (at(line) + times * at(turn) for line, turn in zip(lines, turns))
    assert ((below <= a * b) & (a * b <= above)).all()
    through = lambda x, y: x * b + y * a - x * y
    floor = np.maximum(through(a_low, b_low), through(a_high, b_high))
    ceiling = np.minimum(through(a_low, b_high), through(a_high, b_low))
    np.testing.assert_allclose([below.max(0), above.min(0)], [floor, ceiling], atol=1e-8)


@pytest.mark.slow
def test_forms_alone_hold_at_sampled_points_and_see_what_cancels():
    rng = np.random.default_rng(0)
    weights = np.float32(rng.normal(size=(3, 4)))

    def fn(x):
        h = x @ weights + 0.5
        bent = jnp.maximum(h, h[::-1]) * jnp.tanh(h) - jax.nn.relu(h - 1)
        return jnp.concatenate([(jax.nn.relu(h + 20) - h).sum(keepdims=True), bent @ weights.T])

    problem = problem_of(fn, 3)
    low = np.float64(np.float32(rng.uniform(-1, 0.5, (16, 3))))
    high = low + rng.choice([0, 2**-7, 0.5], low.shape)
    shares = np.clip(rng.uniform(-0.3, 1.3, (500, *low.shape)), 0, 1)
    values = jax.jit(jax.vmap(jax.vmap(fn)))(np.float32(low + shares * (high - low)))
    boxes = problem.roots(np.zeros(16, int), low, high)._replace(allowance=np.zeros(16, int))
    with wide():
        span = Relaxation(problem, boxes).flat(len(problem.plan.graph.ops) - 1)
    least, most = span.low[:16], span.high[:16]
    assert ((least <= values) & (values <= most)).all()
    np.testing.assert_allclose([least[:, 0], most[:, 0]], 80, atol=1e-3)


@pytest.mark.slow
def test_curves_are_split_until_the_verdict_turns_at_the_minimum():
    """All 24 inputs act through one sum, so a fine grid of that sum gives the minimum."""
    weights = np.float32(np.random.default_rng(0).normal(size=24) / 8)
    sums = np.abs(weights).sum() * np.linspace(-1, 1, 100_001)
    least = np.min(np.sin(3 * sums) + np.tanh(sums) ** 2)
    fn = lambda x: jnp.sin(3 * (x @ weights)) + jnp.tanh(x @ weights) ** 2
    assert verdicts_around(least, fn, 24) == ["refuted", "proved"]


def thin_matrix():
    """Three weights in each row, and none at all on the first input."""
    rng = np.random.default_rng(0)
    places = np.add.outer(rng.permutation(128), rng.permutation(96)) % 96 < 3
    return np.float32(rng.normal(size=places.shape) * places * (np.arange(128) > 0)[:, None])


def is_sparse(fn):
    return any(type(op) is linear.Sparse for op in problem_of(fn, 128).plan.graph.ops)


@pytest.mark.parametrize("swapped", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_sparse_layer_turns_at_the_minimum_of_a_linear_program(swapped):
    """Three ReLUs with positive weights are convex, and the rest is linear."""
    matrix, bias = thin_matrix(), np.float32(0.5)

    def fn(x):
        h = matrix.T @ x if swapped else x @ matrix
        return (3 * jax.nn.relu(h[:3] + bias).sum() - h.sum()) / 8

    costs = np.append(-np.float64(matrix).sum(1), [3] * 3) / 8
    above = np.hstack([matrix.T[:3], -np.eye(3)]), np.full(3, -bias)
    least = linprog(costs, *above, bounds=[(-1, 1)] * 128 + [(0, None)] * 3).fun
    assert is_sparse(fn)
    assert verdicts_around(least, fn, 128) == ["refuted", "proved"]


def test_an_infinity_times_a_zero_weight_of_a_sparse_layer_is_undefined():
    matrix = thin_matrix()
    fn = lambda x: 1000 + (jnp.exp(x) @ matrix)[0]
    problem, high = problem_of(fn, 128), np.ones((2, 128))
    high[1, 0] = 100
    with wide():
        boxes = problem.roots(np.zeros(2, int), 0 * high, high)
        defined = Relaxation(problem, boxes).atoms()[0]
    assert is_sparse(fn)
    assert defined.tolist() == np.isfinite(jax.jit(jax.vmap(fn))(high)).tolist() == [True, False]


@pytest.mark.slow
def test_the_networks_of_the_benchmark_show_a_lost_side_of_a_split():
    count = planted.first_catch("kink-splits", 10)
    assert count
    assert not any("false" in networks.trial(n * len(networks.KINDS)) for n in range(count))

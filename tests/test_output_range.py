"""`jfuzz.output_range` against calculus, brute force and MILP."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfuzz
from benchmarks.soundness import milp
from jfuzz import domains
from jfuzz._verify.ranges import closing

ZERO = np.zeros(1, np.float32)


def ordered(ranges):
    trees = ranges.low, ranges.reached_low, ranges.reached_high, ranges.high
    for ends in zip(*map(jax.tree.leaves, trees)):
        assert all(
            np.all(np.asarray(a, float) <= np.asarray(b, float))
            for a, b in itertools.pairwise(ends)
        )
    return ranges


def parabola(x):
    return x * x - x


def test_a_parabola_around_each_seed():
    ranges = ordered(jfuzz.output_range(parabola, np.float32([0, 5, 0]), domain=domains.ball(2)))
    low, high = np.array([-0.25, 6, -0.25]), np.array([6, 42, 6])
    assert (ranges.low <= low).all() and (high <= ranges.high).all()
    found = ranges.low, ranges.reached_low, ranges.reached_high, ranges.high
    np.testing.assert_allclose(found, [low, low, high, high], atol=5e-4)
    assert ranges.reasons == [""] * 3
    for seed, centre in enumerate([0, 5, 0]):
        x, z = ranges.low_inputs[seed], ranges.high_inputs[seed]
        assert abs(x - centre) <= 2 and abs(z - centre) <= 2
        assert jax.jit(parabola)(x) == ranges.reached_low[seed]
        assert jax.jit(parabola)(z) == ranges.reached_high[seed]
    assert "3 seeds; every gap is closed" in repr(ranges)
    assert "seed 1, y" in str(ranges) and "reaches [6, 42]" in ranges._repr_html_()


def test_ctrl_c_returns_true_bounds_that_more_work_tightens(monkeypatch):
    branch, gaps = closing.Closer._branch, []
    for rounds in range(3):
        calls = itertools.count()

        def interrupted(*args, calls=calls, rounds=rounds):
            if next(calls) == rounds:
                raise KeyboardInterrupt
            branch(*args)

        monkeypatch.setattr(closing.Closer, "_branch", interrupted)
        ranges = ordered(jfuzz.output_range(parabola, ZERO, domain=domains.ball(2)))
        assert ranges.reasons == ["it was interrupted"]
        gaps.append(-0.25 - ranges.low[0])
    assert gaps[0] > gaps[1] > gaps[2] >= 0


def test_without_time_only_the_seeds_are_known():
    ranges = jfuzz.output_range(parabola, ZERO + 3, domain=domains.ball(2), max_seconds=1e-9)
    assert (ranges.low, ranges.reached_low, ranges.high) == (-np.inf, 6, np.inf)
    assert ranges.reasons == ["the time ran out"]


def test_integers_and_bools_on_a_grid_are_exact():
    def fn(x):
        n = x[0] * x[1] - x[0]
        return {"n": n, "flags": jnp.stack([n > 14, n > 99]), "none": x[:0], "one": 1}

    ranges = ordered(jfuzz.output_range(fn, np.int32([[0, 0]]), domain=domains.box(-3, 4)))
    every = jax.vmap(fn)(np.int32([*itertools.product(range(-3, 5), repeat=2)]))
    for name, y in jax.device_get(every).items():
        assert ranges.reached_low[name].dtype == y.dtype
        for found in ranges.low, ranges.reached_low:
            np.testing.assert_array_equal(found[name], y.min(0)[None])
        for found in ranges.high, ranges.reached_high:
            np.testing.assert_array_equal(found[name], y.max(0)[None])
    assert ranges.reasons == [""]


def test_another_domain_is_only_sampled():
    seeds = np.float32([[0.5, 0.5]])
    ranges = jfuzz.output_range(lambda x: 2 * x[0], seeds, domain=domains.simplex())
    assert (ranges.low, ranges.high) == (-np.inf, np.inf) and "boxes" in ranges.reasons[0]
    assert 0 <= ranges.reached_low < 0.2 and 1.8 < ranges.reached_high <= 2


def test_a_value_beyond_a_bound_voids_it(monkeypatch):
    def overstated(self, seeds, *boxes):
        yield closing.Pairs(
            np.array([0, 1]), np.zeros(2, int), np.array([[6 - 1e-5, -42], [9, -42]])
        )

    monkeypatch.setattr(closing.Questions, "bounds", overstated)
    monkeypatch.setattr(closing.Closer, "open_rows", lambda self: np.zeros(0, int))
    ranges = ordered(jfuzz.output_range(parabola, np.float32([5, -4]), domain=domains.ball(2)))
    assert 5.999 < ranges.low[0] < 6 and (ranges.low[1], ranges.high[1]) == (-np.inf, np.inf)
    assert ranges.reasons[0] == "" and "outside its bounds" in ranges.reasons[1]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"domain": None}, "no default domain"),
        ({"max_seconds": 0}, "positive number"),
        ({"seeds": ZERO + 9}, "outside"),
        ({"fn": lambda x: {"z": x * 1j}}, r"y\['z'\] as complex64"),
        ({"fn": lambda x: x if x > 0 else -x}, "traced"),
        ({"fn": jfuzz.on_host(np.sin)}, "never traced"),
        (
            {"seeds": None, "domain": domains.arrays((domains.size(1, 3),), domains.box(0, 1))},
            "one shape",
        ),
    ],
)
def test_bad_input_is_refused(changes, said):
    with pytest.raises(jfuzz.InputError, match=said):
        jfuzz.output_range(**{"fn": parabola, "seeds": ZERO, "domain": domains.box(0, 1)} | changes)


@pytest.mark.slow
def test_what_cannot_be_bounded_spares_the_other_outputs():
    def fn(x):
        return jnp.log(jnp.stack([x * x - x + 1, x])), jnp.sort(jnp.stack([x, -x]))

    ranges = ordered(jfuzz.output_range(fn, ZERO + 1, domain=domains.box(-2, 2)))
    np.testing.assert_allclose(ranges.low[0], [[np.log(0.75), -np.inf]], atol=1e-4)
    np.testing.assert_allclose(ranges.high[0], [[np.log(7), np.inf]], atol=1e-4)
    assert np.isinf([ranges.low[1], ranges.high[1]]).all()
    np.testing.assert_array_equal(ranges.reached_high[1], [[0, 2]])
    assert "no bound rule for sort" in ranges.reasons[0] and "NaN" in ranges.reasons[0]
    assert "time" not in ranges.reasons[0]


@pytest.mark.slow
def test_a_relu_network_agrees_with_milp():
    layers, _ = milp.random_layers(np.random.default_rng(0), [3, 12, 2])
    seeds = np.float32([[0, 0, 0], [1, -1, 2]])
    options = {"params": layers, "batched": True, "domain": domains.ball(1)}
    ranges = ordered(jfuzz.output_range(milp.network, seeds, **options))
    for (n, seed), (k, row) in itertools.product(enumerate(seeds), enumerate(np.eye(2))):
        low, high = (s * milp.least(layers, s * row[None], seed - 1, seed + 1) for s in (1, -1))
        assert -1e-6 <= low - ranges.low[n, k] <= 1e-4 * (high - low)
        assert -1e-6 <= ranges.high[n, k] - high <= 1e-4 * (high - low)
    assert ranges.reasons == ["", ""]

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jfuzz import domains
from jfuzz._core import examples
from jfuzz._core.codes import region_of
from jfuzz._core.types import take
from jfuzz.domains._space import Space


def extremes(domain, seeds):
    """What the least and the greatest code of each seed decode to, and what its home does."""
    seeds = examples.as_seeds(seeds)
    space = Space(domain, examples.one_example(seeds))
    space.check(seeds)

    @jax.jit
    def decode_all(seeds):
        regions = space.regions(seeds)

        def decode(index):
            region = region_of(regions, index)
            return [space.decode(space.project(c, region), take(seeds, index)) for c in region]

        return jax.vmap(decode)(jnp.arange(examples.count(seeds)))

    return jax.tree.map(lambda a: np.asarray(a).astype(np.float64), decode_all(seeds))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_a_ball_is_rounded_inward_and_wastes_no_more_than_the_last_bit(dtype):
    seeds = np.random.default_rng(0).uniform(-2, 2, (50, 40)).astype(dtype)
    low, high, home = extremes(domains.ball(8 / 255), seeds)
    exact = seeds.astype(np.float64)
    assert (home == exact).all()
    for reach in (exact - low, high - exact):
        assert reach.max() <= 8 / 255
        assert reach.min() >= 8 / 255 - 2 * float(jnp.finfo(dtype).eps)


def test_exact_edges_stay_reachable():
    assert extremes(domains.ball(0.5), [[0.5]])[0] == 0
    assert extremes(domains.relative(1.0), [[0.3]])[0] == 0


def test_relative_noise_respects_sign_and_within():
    seeds = np.float32(np.random.default_rng(0).uniform(-3, 3, (30, 20)))
    low, high, _ = extremes(domains.relative(0.1, within=domains.box(-3, 3)), seeds)
    reach = 0.1 * np.abs(np.float64(seeds))
    assert (low >= seeds - reach).all() and (high <= seeds + reach).all()
    np.testing.assert_allclose(high, np.minimum(seeds + reach, 3), atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int32])
def test_an_l2_ball_spans_the_leaves(dtype):
    rng = np.random.default_rng(0)
    seeds = {k: rng.uniform(-50, 50, (20, n)).astype(dtype) for k, n in (("a", 3), ("b", 5))}
    corner = extremes(domains.ball(7.3, norm=2), seeds)[1]
    norms = np.sqrt(sum(((corner[k] - seeds[k].astype(float)) ** 2).sum(1) for k in seeds))
    assert 5 < norms.min() and norms.max() <= 7.3


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint32])
def test_an_integer_ball_stops_at_the_ends_of_its_type(dtype):
    info = np.iinfo(dtype)
    low, high, _ = extremes(domains.ball(3), np.array([info.min + 1, info.max - 1], dtype))
    assert low.tolist() == [info.min, info.max - 4] and high.tolist() == [info.min + 4, info.max]


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("low, width", [(0, 2), (-1e6, 2.5), (-0.3, 1e6), (987654.321, 40.7)])
def test_samples_fill_the_box_and_stay_inside(low, width, dtype):
    box = domains.box(low, low + width)
    drawn = np.float64(domains.sample(box, jax.ShapeDtypeStruct((5,), dtype), 200))
    assert low <= drawn.min() <= low + 0.02 * width + 1
    assert low + 0.98 * width - 1 <= drawn.max() <= low + width


def test_a_stepped_box_has_exactly_its_grid():
    drawn = domains.sample(domains.box(0, 0.29, step=0.01), np.zeros(8), 300)
    last_bits = 0 if jax.default_backend() == "cpu" else 2  # A GPU's division is less exact.
    np.testing.assert_array_max_ulp(np.unique(drawn), np.float32(np.arange(30) / 100), last_bits)


def test_steps_around_a_seed():
    low, high, _ = extremes(domains.relative(0.29, step=0.01), [[100.0, -200.0]])
    np.testing.assert_allclose([low[0], high[0]], [[71, -142], [129, -258]], rtol=1e-6)
    low, high, _ = extremes(domains.ball(7, step=2, within=domains.box(0, 100)), [[3, 50]])
    assert (low.tolist(), high.tolist()) == ([[1, 44]], [[9, 56]])


def test_a_pytree_of_domains_with_masks_and_fixed_leaves():
    seeds = {"a": [[1.0, 2.0], [3.0, 0.0]], "b": [5, 6], "c": [False, False], "d": [[1, 9], [4, 2]]}
    domain = {
        "a": domains.masked(domains.box(-9, 9), [True, False]),
        "b": domains.fixed(),
        "c": domains.box(False, True),
        "d": domains.from_seeds(per_element=True),
    }
    high = jax.tree.map(np.ndarray.tolist, extremes(domain, seeds)[1])
    assert high == {"a": [[9, 2], [9, 0]], "b": [5, 6], "c": [1, 1], "d": [[4, 9], [4, 9]]}

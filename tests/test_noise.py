import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from jfuzz._core.noise import Noise


def lanes(draw, step=0, count=256):
    noise = jax.vmap(Noise(jnp.uint32(0), jnp.uint32(0)).fold(jnp.int32(step)).fold)(
        jnp.arange(count)
    )
    return np.float64(jax.jit(jax.vmap(draw))(noise))


def test_normal_noise_has_the_right_shape_and_tails():
    drawn = lanes(lambda noise: noise.normal("n", (4096,))).ravel()
    assert abs(drawn.mean()) < 0.005 and abs(drawn.std() - 1) < 0.005
    assert abs(stats.kurtosis(drawn)) < 0.03
    assert stats.kstest(drawn, "norm").statistic < 0.002
    assert 40 < np.sum(np.abs(drawn) > 4) < 100  # 66 are expected.


def test_lanes_steps_names_and_neighbours_are_uncorrelated():
    drawn = lanes(lambda noise: noise.uniform("a", (4096,)))
    assert np.abs(np.corrcoef(drawn) - np.eye(256)).max() < 5 / 64
    others = (
        lanes(lambda noise: noise.uniform("a", (4096,)), step=1),
        lanes(lambda noise: noise.uniform("b", (4096,))),
        np.roll(drawn, 1, 1),
    )
    for other in others:
        assert abs(np.corrcoef(drawn.ravel(), other.ravel())[0, 1]) < 0.005


def test_weighted_draws_follow_their_weights():
    drawn = lanes(lambda noise: noise.weighted("w", jnp.float32([1, 0, 3, 0])), count=8000)
    np.testing.assert_allclose(np.bincount(np.int64(drawn)) / 8000, [0.25, 0, 0.75], atol=0.02)

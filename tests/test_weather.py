"""Fog, rain and glare: what they do to an image, and that the search finds and names them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

import jfuzz
from jfuzz import domains, objectives
from jfuzz.domains._space import Space

ALL = {"fog": 1, "rain": 1, "glare": 1}
MIXED = np.float32([0.3, 0.2, 0.8, 0.4, -0.3, 0.5, -0.4, 0.6])
IMAGE = np.random.default_rng(0).random((20, 28), np.float32)


def decoder(like, within=(0, 1), **options):
    (chart,) = Space(domains.image_transforms(**options, within=within), like).charts
    return jax.jit(chart.decode)


def test_each_kind_does_what_its_name_says():
    black = np.zeros((128, 128), np.float32)
    decode = decoder(black, **ALL)

    def under(image, start, *knobs):
        return np.asarray(decode(np.float32([0] * start + [*knobs] + [0] * 8)[:8], image))

    seen = under(black + 1, 0, 0.4) - under(black, 0, 0.4)  # The contrast that the fog leaves.
    assert np.median(seen) == pytest.approx(0.6, abs=0.07) and seen[:32].mean() < seen[-32:].mean()
    assert np.ptp(under(np.eye(128, dtype=np.float32), 0, 1)) < 1e-6

    for slant, degrees in ((0, 0), (0.5, 15), (-1, -30)):
        rain, angles = under(black, 2, 1, slant), range(-45, 46, 5)
        upright = [ndimage.rotate(rain, -a, reshape=False, order=1)[32:96, 32:96] for a in angles]
        assert angles[np.mean(upright, 1).std(1).argmax()] == degrees

    glare = under(black, 5, 0.5, -0.5, 0.25)
    assert np.unravel_index(glare.argmax(), glare.shape) == pytest.approx((31.5, 79.5), abs=1)
    assert glare.max() > 0.99 and 0 < glare[-1, 0] < 0.2


def test_every_layout_and_range_gets_the_same_weather():
    grey, colour = decoder(IMAGE, **ALL)(MIXED, IMAGE), np.stack([IMAGE] * 3)
    low, high = np.float32([-2, 0, 1]), np.float32([2, 1, 9])
    scaled = low + (high - low) * colour.transpose(1, 2, 0)
    flat = np.uint8(255 * colour).ravel()
    as_bytes = decoder(flat, (0, 255), **ALL, shape=colour.shape)(MIXED, flat)
    normalized = (decoder(scaled, (low, high), **ALL)(MIXED, scaled) - low) / (high - low)
    np.testing.assert_allclose(normalized, np.stack([grey] * 3, -1), atol=1e-5)
    np.testing.assert_allclose(as_bytes.reshape(colour.shape) / 255, [grey] * 3, atol=1.5 / 255)
    assert as_bytes.dtype == np.uint8 and np.abs(grey - IMAGE).mean() > 0.1


def test_no_strength_is_the_seed_and_every_knob_has_the_right_slope():
    decode, calm = decoder(IMAGE, **ALL), MIXED * np.float32([0, 1, 0, 1, 1, 0, 1, 1])
    assert (decode(calm, IMAGE) == IMAGE).all()
    slopes = jax.jit(jax.jacfwd(decode))
    assert (np.abs(slopes(calm, IMAGE)).max((0, 1)) > 0).tolist() == (calm == 0).tolist()
    assert np.isfinite(slopes(np.ones(8, np.float32), IMAGE)).all()
    for step, slope in zip(1e-3 * np.eye(8, dtype=np.float32), slopes(MIXED, IMAGE).T):
        difference = (decode(MIXED + step, IMAGE) - decode(MIXED - step, IMAGE)) / 2e-3
        assert np.linalg.norm(difference - slope.T) < 0.05 * np.linalg.norm(slope)


@pytest.mark.slow
def test_a_finding_keeps_only_the_weather_that_it_needs():
    result = jfuzz.run(
        lambda image: jnp.mean(image[2:5, 20:23]),
        np.full((1, *IMAGE.shape), 0.9, np.float32),  # Fog and the sky of rain are darker.
        objective=objectives.violates(lambda x, y: 0.999 - y),
        domain=domains.image_transforms(fog=0.3, rain=0.3, glare=0.8, within=(0, 1)),
        max_findings=1,
    )
    (finding,) = result.findings
    assert finding.transforms.startswith("glare") and "seed 0 with glare" in str(result)
    down, across = (int(word[:-1]) for word in finding.transforms.split()[3::3])
    assert down < 40 and across > 60 and 0 <= finding.input.min() <= finding.input.max() <= 1


def test_weather_applies_only_when_named():
    assert not set(ALL) & set(domains.image_transforms().limits)
    assert repr(domains.image_transforms(rain=0.5)) == "image_transforms(rain=0.5)"


def test_weather_needs_to_know_black_and_white():
    with pytest.raises(ValueError, match="finite range"):
        decoder(IMAGE, (0, np.inf), glare=0.5)


@pytest.mark.parametrize("limit", [1.5, -0.1, np.nan, "heavy", (0, 1)])
def test_a_bad_strength_is_refused(limit):
    with pytest.raises(ValueError, match="fog must be one number.*from 0 to 1"):
        domains.image_transforms(fog=limit)

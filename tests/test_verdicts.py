"""Whole verdicts and counts on random networks, against a MILP and brute force.

Networks of one shape share their compiled bounds, so each test keeps to one shape.
JFUZZ_EFFORT=10 tries ten times as many networks.
"""

import itertools
import os

import jax.numpy as jnp
import numpy as np
import pytest

import jfuzz
from benchmarks.soundness import milp
from jfuzz import domains, objectives
from jfuzz._verify import verification

FEW, MANY = (3, 6, 6, 3), (20, 6, 6, 3)  # Inputs are split in the first, and ReLUs in the second.


def random_cases(count):
    count *= int(os.environ.get("JFUZZ_EFFORT", 1))
    return pytest.mark.parametrize("rng", range(count), indirect=True)


@pytest.fixture
def rng(request):
    return np.random.default_rng(request.param)


@pytest.fixture(autouse=True, scope="module")
def no_fuzzer():
    """It would hide a false proof behind its own finding."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(verification._Attempt, "_fuzz", lambda *args: None)
        yield


def random_box(rng, size):
    """On a grid of quarters, so that ties are exact. Some widths are 0, and at times all."""
    low = rng.integers(-4, 4, size) / 4
    widths = rng.choice([0, 0.25, 1, 2], size) * (rng.random() < 0.9)
    if size > 3:  # The same number of inputs must move, for the code to be shared.
        widths = rng.permutation([0, 0, *rng.choice([0.25, 1], size - 2)])
    return low, low + widths


@pytest.mark.parametrize(
    "kind", ["ties", *(pytest.param(k, marks=pytest.mark.slow) for k in ("normal", "scaled"))]
)
@pytest.mark.parametrize("widths", [FEW, MANY], ids=["few", "many"])
@random_cases(3)
def test_verdicts_turn_at_the_minimum_that_a_milp_finds(widths, kind, rng):
    layers, plain = milp.random_layers(rng, widths, kind)
    low, high = random_box(rng, widths[0])
    weights = np.float32(rng.integers(-2, 3, (2, 3)))
    least = milp.least(plain, weights, low, high)
    gap = 2e-3 * (1 + abs(least))
    proof = jfuzz.verify(
        lambda layers, example: milp.network(layers, example["x"]),
        {"x": np.float32([low, low]), "threshold": np.float32([least - gap, least + gap])},
        params=layers,
        objective=objectives.violates(lambda x, y: jnp.max(weights @ y) - x["threshold"]),
        domain={"x": domains.box(low, high), "threshold": domains.fixed()},
    )
    assert proof.statuses == ["proved", "refuted"]
    x = np.asarray(proof.findings[0].input["x"])
    assert ((low <= x) & (x <= high)).all()
    assert (weights @ milp.in_float64(plain, x)).max() <= least + 1.1 * gap


def noisy_labels(layers, x, most):
    """Every noise vector up to `most` steps of 1/8, and the class that it gives."""
    noise = np.array(list(itertools.product(range(-most, most + 1), repeat=len(x))))
    return noise, milp.in_float64(layers, x * (1 + noise / 8)).argmax(1)


@pytest.mark.parametrize("kind", ["ties", "scaled"])
@random_cases(2)
def test_noise_reports_equal_brute_force(kind, rng):
    layers, plain = milp.random_layers(rng, FEW, kind)
    inputs, most = np.float32(rng.integers(-4, 5, (4, 3)) / 2), 12
    labels = milp.in_float64(plain, inputs).argmax(1)
    options = {"params": layers, "step": 1 / 8, "max_noise": most / 8}
    report = jfuzz.analyze_noise(milp.network, inputs, labels, **options)
    noise, classes = zip(*(noisy_labels(plain, x, most) for x in inputs))
    noise, flips = noise[0], np.array(classes) != labels[:, None]
    sizes = np.abs(noise).max(1) / 8

    assert report.complete
    first = np.where(flips, sizes, np.inf).min(1)
    np.testing.assert_array_equal(report.first_flip, first)
    assert report.tolerance == min(first.min() - 1 / 8, most / 8)
    assert report.count(0.5) == np.sum(flips & (sizes <= 0.5))

    found, times = report.sensitivity(most / 8), flips.sum(0)
    assert found.complete and found.count == times.sum()
    assert found.positive == (times @ (noise > 0)).tolist()
    assert found.negative == (times @ (noise < 0)).tolist()
    alone = (noise != 0) & ((noise != 0).sum(1) == 1)[:, None] & (times > 0)[:, None]
    np.testing.assert_array_equal(found.alone, np.where(alone, sizes[:, None], np.inf).min(0))

    expected = np.full((3, 3), np.inf)
    for label, reached, flipped in zip(labels, classes, flips):
        np.minimum.at(expected[label], reached[flipped], sizes[flipped])
    bias = report.bias(most / 8)
    assert bias.complete
    np.testing.assert_array_equal(bias.first_flip, expected)


@random_cases(5)
def test_stepped_verdicts_equal_brute_force_where_classes_tie(rng):
    layers, _ = milp.random_layers(rng, FEW, "ties")
    seeds, most = np.float32(rng.integers(-4, 5, (4, 3)) / 2), int(rng.integers(0, 5))
    domain = domains.relative(most / 8, step=1 / 8)
    options = {"params": layers, "objective": objectives.label_changes(), "domain": domain}
    proof = jfuzz.verify(milp.network, seeds, **options)
    flips = [len(set(noisy_labels(layers, x, most)[1])) > 1 for x in seeds]
    assert proof.statuses == ["refuted" if flip else "proved" for flip in flips]

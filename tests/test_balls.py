"""Proofs over L2 balls, against closed forms, SciPy and brute force."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import minimize

import jfuzz
from jfuzz import domains, objectives
from jfuzz._bounds.reals.balls import Balls
from jfuzz._verify import verification

POSITIVE = objectives.violates(lambda x, y: y)


@pytest.fixture(autouse=True)
def no_fuzzer(monkeypatch):
    """It would hide a false proof behind its own finding."""
    monkeypatch.setattr(verification._Attempt, "_fuzz", lambda *args: None)


def test_finiteness_covers_the_axes_of_a_ball():
    """The corners of the box, moved into the ball, reach only 0.71 along an axis."""
    seeds, ball = np.float32([[0.9, 0], [1.1, 0]]), domains.ball(1, norm=2)
    proof = jfuzz.verify(
        lambda x: jnp.log(x[0]), seeds, objective=objectives.non_finite(), domain=ball
    )
    assert proof.statuses[0] != "proved"
    assert proof.statuses[1] == "proved"


def test_integers_on_the_sphere_count_beside_a_float_leaf():
    seeds = {"n": np.int32([[0, 0], [-1, 0]]), "x": np.zeros((2, 1), np.float32)}
    ball = domains.masked(domains.ball(5, norm=2), {"n": True, "x": False})
    proof = jfuzz.verify(
        lambda a: 24.5 - a["n"] @ np.float32([3, 4]), seeds, objective=POSITIVE, domain=ball
    )
    assert proof.statuses == ["refuted", "proved"]
    assert proof.findings[0].input["n"].tolist() == [3, 4]


def test_the_least_of_a_plane_in_a_cut_ball_is_the_one_that_scipy_finds():
    rng = np.random.default_rng(0)
    for _ in range(10):
        slopes, centre = rng.normal(size=(2, 6))
        low, high = centre - rng.choice([0, 0.2, 2], 6), centre + rng.choice([0.3, 2], 6)
        scales = np.array([[1, 2, 1, 0, 0, 0], [0, 0, 0, 3, 0.5, 0]])
        room = lambda x, c=centre, s=scales: 1 - (x - c) ** 2 @ s.T**2
        options = {"bounds": [*zip(low, high)], "constraints": {"type": "ineq", "fun": room}}
        least = minimize(slopes.dot, centre, tol=1e-10, **options).fun
        gain, point = Balls(centre, scales).lowest(slopes, low, high)
        bound = np.minimum(slopes * low, slopes * high).sum() + gain
        assert least - 1e-3 < bound < least + 1e-6
        assert slopes @ point == pytest.approx(least, abs=1e-2)


@pytest.mark.parametrize("size", [pytest.param(4, marks=pytest.mark.slow), 24])
def test_verdicts_turn_at_the_true_radius(size):
    """The weights have orthonormal columns, so the sum of the k ReLUs reaches `sqrt(k)` at most."""
    rng = np.random.default_rng(size)
    weights = np.float32(np.linalg.qr(rng.normal(size=(size, 4)))[0])
    centres = np.float32(rng.normal(size=(4, size)))
    limits = np.float32(0.5 * np.sqrt(4) * np.array([0.9, 0.995, 1.02, 1.1]))
    proof = jfuzz.verify(
        lambda a: a["limit"] - jnp.maximum((a["x"] - a["centre"]) @ weights, 0).sum(),
        {"x": centres, "centre": centres, "limit": limits},
        objective=POSITIVE,
        domain={
            "x": domains.ball(0.5, norm=2),
            "centre": domains.fixed(),
            "limit": domains.fixed(),
        },
    )
    assert proof.statuses == ["refuted", "refuted", "proved", "proved"]
    for finding, centre in zip(proof.findings, centres):
        assert np.linalg.norm(np.float64(finding.input["x"]) - centre) <= 0.5


@pytest.mark.slow
def test_a_stepped_ball_within_a_box_agrees_with_brute_force():
    rng = np.random.default_rng(0)
    first, last = np.float32(rng.normal(size=(3, 6))), np.float32(rng.normal(size=6))
    centres = np.float32(rng.integers(0, 5, (6, 3)) / 4).repeat(2, 0)
    steps = np.array([*itertools.product(range(-3, 4), repeat=3)])
    points = centres[:, None] + steps[(steps**2).sum(1) <= 9] / 4
    is_inside = ((points >= 0) & (points <= 1)).all(2)
    most = np.where(is_inside, np.maximum(points @ first - 0.5, 0) @ last, -np.inf).max(1)
    ball = domains.ball(0.75, norm=2, within=(0, 1), step=0.25)
    proof = jfuzz.verify(
        lambda a: a["limit"] - jnp.maximum(a["x"] @ first - 0.5, 0) @ last,
        {"x": centres, "limit": np.float32(most + np.tile([-1e-3, 1e-3], 6))},
        objective=POSITIVE,
        domain={"x": ball, "limit": domains.fixed()},
    )
    assert proof.statuses == ["refuted", "proved"] * 6
    for finding in proof.findings:
        valid = points[finding.seed_index][is_inside[finding.seed_index]]
        assert finding.input["x"].tolist() in valid.tolist()


@pytest.mark.slow
def test_the_range_over_two_balls_has_a_closed_form():
    rng = np.random.default_rng(0)
    a, b = np.float32(rng.normal(size=(2, 12, 2)))
    seeds = tuple(np.float32(rng.normal(size=(2, 3, 12))))
    balls = domains.ball(0.5, norm=2), domains.ball(2, norm=2)
    ranges = jfuzz.output_range(lambda x: x[0] @ a + x[1] @ b, seeds, domain=balls)
    middle = np.float64(seeds[0]) @ a + np.float64(seeds[1]) @ b
    reach = 0.5 * np.linalg.norm(a, axis=0) + 2 * np.linalg.norm(b, axis=0)
    for excess in (ranges.high - (middle + reach), middle - reach - ranges.low):
        assert ((excess >= 0) & (excess < 1e-3)).all()


@pytest.mark.slow
def test_weights_in_a_ball_turn_at_the_true_radius():
    seeds = np.float32([[3, 4], [3, 4.1], [3, 3.9]]) / 5.01
    proof = jfuzz.verify(
        lambda weights, x: 0.5 + weights @ x,
        seeds,
        params=np.zeros(2, np.float32),
        objective=POSITIVE,
        domain=domains.fixed(),
        params_domain=domains.ball(0.5, norm=2),
    )
    assert proof.statuses == ["proved", "refuted", "proved"]
    assert np.linalg.norm(np.float64(proof.findings[0].params)) <= 0.5

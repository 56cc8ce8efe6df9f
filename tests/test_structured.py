"""Spheres, rotations, sorted vectors and positive definite matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mutating import mutants
from scipy import stats

import jfuzz
from jfuzz import domains, objectives

slow = pytest.mark.slow
RNG = np.random.default_rng(0)


def first(fn, seeds, domain, **options):
    return jfuzz.run(fn, seeds, domain=domain, max_findings=1, **options).findings[0]


def epsilon(dtype):
    return float(jnp.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["float32", "complex64", pytest.param("bfloat16", marks=slow)])
def test_a_sphere_holds_unit_vectors_and_reaches_its_poles(dtype):
    seeds = RNG.normal(size=(4, 2, 3)) + (1j * RNG.normal(size=3) if dtype == "complex64" else 0)
    seeds = (seeds / np.linalg.norm(seeds, axis=-1, keepdims=True)).astype(jnp.dtype(dtype))
    found = mutants(domains.sphere(), seeds)[0].astype(complex)
    assert abs(np.linalg.norm(found, axis=-1) - 1).max() < 2 * epsilon(dtype)
    assert np.isin(found, [1, 1j]).any() and np.isin(found, [-1, -1j]).any()


@pytest.mark.parametrize("n", [3, 4, pytest.param(2, marks=slow)])
def test_rotations_reach_the_identity_and_half_turns(n):
    seeds = np.float32(stats.special_ortho_group.rvs(n, 4, random_state=0))
    found = np.float64(mutants(domains.rotations(), seeds)[0])
    assert abs(found.mT @ found - np.eye(n)).max() < 2e-6
    assert np.allclose(np.linalg.det(found), 1)
    assert (found == np.eye(n)).all((1, 2)).any()
    assert (abs(np.linalg.eigvals(found) + 1) < 1e-7).any()


@pytest.mark.parametrize(
    "dtype, n, low, high",
    [
        ("float32", 3, 1e-9, 1.0),
        pytest.param("float32", 2, 0.5, 2.0, marks=slow),
        pytest.param("float32", 16, 1e-3, 1e3, marks=slow),
        pytest.param("complex64", 3, 1e-3, 1e3, marks=slow),
        pytest.param("float16", 3, 1e-2, 1e2, marks=slow),
    ],
)
def test_eigenvalues_stay_in_range_after_rounding(dtype, n, low, high):
    noise = RNG.normal(size=(4, n, n)) + (1j * RNG.normal(size=n) if dtype == "complex64" else 0)
    seeds = (0.8 * np.eye(n) + 0.01 * (noise + noise.mT.conj())).astype(dtype)
    found = mutants(domains.positive_definite(eigenvalues=(low, high)), seeds)[0].astype(complex)
    values = np.linalg.eigvalsh(found)
    assert (found == found.mT.conj()).all()
    assert low <= values.min() < 1.05 * low and 0.95 * high < values.max() <= high


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "int8", pytest.param("float16", marks=slow)])
def test_increasing_vectors_tie_unless_strict(dtype, strict):
    high = np.array([3, 9, 5, 9])
    seeds = np.array([[-2, 1, 2, 7], [-3, 0, 4, 5]], dtype)
    found, _ = mutants(domains.increasing(domains.box(-3, high), strict=strict), seeds)
    gaps = np.diff(np.float64(found))
    assert gaps.min() > 0 if strict else gaps.min() == 0
    assert found.min() == -3 and (found <= high).all() and found.max() == 9


def test_a_half_turn_breaks_the_logarithm_of_a_rotation():
    def axis(r):
        skew = jnp.array([r[2, 1] - r[1, 2], r[0, 2] - r[2, 0], r[1, 0] - r[0, 1]])
        return jnp.where(jnp.trace(r) > 2, 0, skew / jnp.linalg.norm(skew))

    seeds = np.float32(stats.special_ortho_group.rvs(3, 4, random_state=0))
    r = np.float64(first(axis, seeds, domains.rotations()).input)
    assert np.allclose(r @ r, np.eye(3), atol=1e-5) and np.isclose(np.trace(r), -1, atol=1e-5)


@slow
def test_the_gradient_leads_to_a_small_cap_of_a_sphere():
    target = np.float32(RNG.normal(size=32))
    target /= np.linalg.norm(target)
    seeds = np.eye(32, dtype=np.float32)[:4]
    finding = first(lambda v: jnp.log(0.999 - v @ target), seeds, domains.sphere())
    assert finding.input @ target > 0.998 and np.isclose(np.linalg.norm(finding.input), 1)


@slow
def test_a_repeated_eigenvalue_breaks_the_gradient_of_eigh():
    def root(a):
        values, vectors = jnp.linalg.eigh(a)
        return (vectors * jnp.sqrt(values)) @ vectors.T

    domain = domains.positive_definite(eigenvalues=(0.1, 10))
    seeds = domains.sample(domain, jnp.zeros((3, 3)), 4)
    a = first(root, seeds, domain, objective=objectives.non_finite_grad()).input
    assert np.diff(np.linalg.eigvalsh(np.float64(a))).min() < 1e-5
    cholesky = jfuzz.run(jnp.linalg.cholesky, seeds, domain=domain, max_executions=4096)
    assert not cholesky.findings


@slow
def test_samples_of_a_sphere_and_of_rotations_are_uniform():
    like = {"v": jnp.zeros(3), "r": jax.ShapeDtypeStruct((3, 3), "float32")}
    drawn = domains.sample({"v": domains.sphere(), "r": domains.rotations()}, like, 4000)
    for heights in (drawn["v"][:, 0], drawn["r"][:, 1, 2]):  # By Archimedes's hat-box theorem.
        assert stats.kstest(heights, stats.uniform(-1, 2).cdf).pvalue > 0.01


BAD = [
    ("has length 2", domains.sphere, [[2.0, 0]]),
    ("needs vectors of floats", domains.sphere, [[1, 0]]),
    ("needs square matrices", domains.rotations, [[1.0, 0, 0, 0]]),
    ("has determinant -1", domains.rotations, [[[0.0, 1], [1, 0]]]),
    ("off orthogonal", domains.rotations, [[[1.0, 1], [0, 1]]]),
    ("has the eigenvalue -1", domains.positive_definite, [[[0.0, 1], [1, 0]]]),
    ("its transpose", domains.positive_definite, [[[1.0, 1], [0, 1]]]),
    ("0 < low <= high", lambda: domains.positive_definite(eigenvalues=(0, 1)), [[[1.0]]]),
    ("must increase", domains.increasing, [[1.0, 0]]),
    ("must strictly increase", lambda: domains.increasing((0, 2), strict=True), [[1.0, 1]]),
    ("without a step", lambda: domains.increasing(domains.box(0, 2, step=1)), [[0.0, 1]]),
    ("masked.. can't", lambda: domains.masked(domains.sphere(), True), [[1.0, 0]]),
]


@pytest.mark.parametrize("message, make, seeds", BAD)
def test_bad_input(message, make, seeds):
    with pytest.raises(jfuzz.InputError, match=message):
        jfuzz.run(lambda x: x * 1.0, seeds, domain=make())

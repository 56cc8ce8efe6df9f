"""Complex leaves, from the domain to the saved finding."""

import jax.numpy as jnp
import numpy as np
import pytest
from mutating import mutants

import jfuzz
from jfuzz import domains, objectives
from jfuzz.references import in_dtype

SEEDS = np.complex64([[1 + 1j, 2 - 0.5j], [0.5 + 2j, 1.5 + 0j]])


def test_bounds_hold_for_each_part():
    domain = {
        "seen": domains.from_seeds(),
        "corners": domains.box(-1j, 3 + 2j),
        "grid": domains.masked(domains.box(-2, 2, step=0.5), np.array([True, False])),
        "disc": domains.ball(0.25),
        "circle": domains.custom(lambda z: z / abs(z), within=(-1, 1)),
    }
    x, seed = mutants(domain, dict.fromkeys(domain, SEEDS) | {"circle": np.complex64([1, 1j])})

    def corners(z):
        return [complex(end(z.real), end(z.imag)) for end in (np.min, np.max)]

    assert corners(x["seen"]) == [0.5 - 0.5j, 2 + 2j] and corners(x["corners"]) == [-1j, 3 + 2j]
    assert len(set(x["grid"][:, 0])) == 81 and (x["grid"] == seed["grid"])[:, 1].all()
    assert 0.2499 < abs(x["disc"] - seed["disc"]).max() <= 0.25
    assert np.allclose(abs(x["circle"]), 1) and len(set(x["circle"])) > 100


def pole(z):
    return 1 / (z[0] * z[1] - (0.75 - 1.25j))


def test_a_pole_is_found_located_saved_and_made_a_test(tmp_path):
    options = dict(domain=domains.box(-2, 2), max_findings=1, save_to=tmp_path / "run")
    result = jfuzz.run(pole, SEEDS, **options)
    finding = jfuzz.load(tmp_path / "run").findings[0]
    assert finding.input.dtype == np.complex64 and np.isclose(finding.input.prod(), 0.75 - 1.25j)
    assert finding.site.primitive == "div" and "j" in str(result)
    assert jfuzz.replay(pole, result).findings
    scope = {}
    exec(result.findings[0].as_test(), scope)
    with pytest.raises(AssertionError):
        next(test for name, test in scope.items() if name.startswith("test_"))()


@pytest.mark.slow
def test_asinh_cancels_in_the_left_half_plane():
    def asinh(z):
        return jnp.log(z + jnp.sqrt(z * z + 1))

    objective = objectives.differs_from(in_dtype(asinh, "float64"), rtol=1e-3, atol=1e-3)
    options = dict(objective=objective, domain=domains.box(-1e6, 1e6), max_findings=1)
    z = jfuzz.run(asinh, SEEDS[:, 0], **options).findings[0].input
    assert z.real <= 0 and not np.isclose(asinh(z), np.arcsinh(complex(z)), rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_the_phase_of_an_empty_frequency_has_no_gradient():
    options = dict(objective=objectives.non_finite_grad(), domain=domains.box(-2, 2))
    proof = jfuzz.verify(lambda z: jnp.angle(jnp.fft.fft(z)), SEEDS, **options)
    assert proof.status == "refuted" and abs(np.fft.fft(proof.findings[0].input)).min() < 1e-6


def test_bad_input():
    with pytest.raises(jfuzz.InputError, match="is 2.0, not in"):
        jfuzz.run(pole, SEEDS, domain=domains.box(-1, 1.5))
    with pytest.raises(jfuzz.InputError, match="must be real"):
        jfuzz.run(pole, SEEDS.real, domain=domains.box(0, 3 + 3j))
    with pytest.raises(jfuzz.InputError, match="NaN"):
        jfuzz.run(pole, SEEDS + complex(0, np.nan))

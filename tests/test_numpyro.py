"""NumPyro's constraints as domains. NumPyro itself judges what they give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mutating import mutants

import jfuzz
from jfuzz import domains, objectives

pytestmark = pytest.mark.slow


@pytest.fixture
def c():
    return pytest.importorskip("numpyro.distributions.constraints")


def test_every_supported_constraint_gives_only_what_it_allows(c):
    vectors = "real nonnegative positive unit_interval circular real_vector boolean simplex sphere"
    vectors += " l1_ball ordered_vector positive_ordered_vector positive_integer"
    matrices = "lower_cholesky corr_cholesky corr_matrix positive_definite positive_semidefinite"
    cases = [(getattr(c, name), np.zeros(3, np.float32)) for name in vectors.split()]
    cases += [(getattr(c, name), np.zeros((3, 3), np.float32)) for name in matrices.split()]
    cases += [
        (c.greater_than(np.float32([-1, 0, 5])), np.zeros(3, np.float32)),
        (c.less_than(0.1), np.zeros(3, np.float32)),
        (c.open_interval(0.0, 1.0), np.zeros(3, np.float16)),
        (c.zero_sum(2), np.zeros((2, 3), np.float32)),
        (c.complex, np.zeros(3, np.complex64)),
        (c.nonnegative_integer, np.zeros(3, np.int32)),
        (c.integer_interval(2, 7), np.zeros(3, np.int32)),
        (c.multinomial(10), np.zeros(3, np.int32)),
    ]
    supports = tuple(support for support, _ in cases)
    seeds = tuple(np.asarray(s.feasible_like(like), like.dtype)[None] for s, like in cases)
    for support, found in zip(supports, mutants(supports, seeds, rounds=24)[0]):
        assert np.all(support(jnp.asarray(found))) and np.isfinite(found).all(), support
        assert len(np.unique(found, axis=0)) >= (8 if support.is_discrete else 500), support


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
def test_an_unbounded_one_spans_the_dtype_on_a_log_scale(c, dtype):
    drawn = np.float64(domains.sample(c.positive, jax.ShapeDtypeStruct((), dtype), 4000))
    least, most = {"float32": (-38, 38.5), "float16": (-7.2, 4.8), "int32": (0, 9.3)}[dtype]
    shares = np.histogram(np.log10(drawn), 6, (least, most))[0] / len(drawn)
    assert drawn.min() > 0 and shares.min() > 0.12


def test_faults_at_both_ends_and_in_between(c):
    def first(fn, support):
        return jfuzz.run(fn, np.float32([1, 2]), domain=support, max_findings=1).findings[0].input

    x = first(lambda x: jnp.log(x * x), c.positive)
    assert 0 < x < 1.1e-19 or 1.8e19 < x < np.inf
    assert abs(first(lambda x: jnp.sqrt(abs(x + 731e3) - 10), c.real) + 731e3) < 10


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("given_as", [float, np.float32])
def test_the_last_value_that_a_closed_end_allows_is_tried(c, dtype, given_as):
    low, high = given_as(0.7), given_as(1.1)
    supports = c.interval(low, high), c.greater_than_eq(low), c.less_than_eq(high), c.circular
    seeds = (np.ones((1, 1), jnp.dtype(dtype)),) * len(supports)
    for support, found in zip(supports, mutants(supports, seeds, rounds=24)[0]):
        found = jnp.asarray(found)
        assert np.all(support(found))
        for end, side in (found.min(), "lower_bound"), (found.max(), "upper_bound"):
            beyond = jnp.nextafter(end, np.inf if side == "upper_bound" else -np.inf)
            assert not (hasattr(support, side) and support(beyond)), (support, side)


def test_a_support_that_is_a_box_can_be_proved(c):
    def status(support):
        options = dict(objective=objectives.non_finite(), domain=support)
        return jfuzz.verify(jnp.log, np.float32([0.5]), **options).status

    assert (status(c.positive), status(c.unit_interval)) == ("proved", "refuted")


def test_bad_input(c):
    class Even(c.integer_interval):
        pass

    cases = [
        ("Dependent is not supported", c.dependent),
        ("Cat is not supported", c.cat([c.real, c.positive])),
        ("Even is not supported", Even(0, 4)),
        ("Seed 0 is outside", c.less_than(2.0)),
        ("doesn't satisfy Simplex", c.simplex),
        ("last 2 axes", c.corr_matrix),
    ]
    for message, support in cases:
        with pytest.raises(jfuzz.InputError, match=message):
            jfuzz.run(jnp.log, np.float32([[1, 2]]), domain=support)

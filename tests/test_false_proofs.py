"""Functions that look safe as they are written, and are not."""

import math
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jfuzz
from jfuzz import domains, objectives
from jfuzz._core import compiling
from jfuzz._frontends.target import Target
from jfuzz._verify import verification
from jfuzz._verify.finiteness import Finiteness
from jfuzz._verify.floats import ranges
from jfuzz._verify.reals.problem import wide
from jfuzz._verify.subject import Subject

half, single = np.float16, np.float32
SMALL = np.full((2, 2), 1e-3, single)


def doubt(fn, like, low, high, objective=None):
    """Of the intervals alone: nothing is run, so nothing can hide a false proof."""
    subject = Subject(
        Target.of(fn, None, False), [], like[None], objective or objectives.non_finite()
    )
    ends = (np.full(like.shape, end, like.dtype).astype(np.float64) for end in (low, high))
    return Finiteness(subject, None, math.inf).doubt([ranges.enclosing(*ends, like.dtype)])


def skip_if_finite(fn, witness):
    if np.isfinite(jax.jit(fn)(witness)).all():
        pytest.skip("this version of XLA gives a finite value")


# A function, its box, and an input on which it is not finite under jit on JAX 0.10.
NOT_FINITE = {
    "constants leave a product": (lambda x: (x[0] / 255) * (x[1] / 255), 0, 1e3, half([300, 300])),
    "a sum is factored": (lambda x: 0.5 * x[0] + 0.5 * x[1], 0, 6e4, half([5e4, 5e4])),
    "constants fold": (lambda p: jnp.log((1 - p) * 1.0 + 1e-8), 0, 1, single([1])),
    "a square fuses": (lambda x: jax.nn.softmax(x**2.0), 0, 1e6, single([0, 0, 0, 1e6])),
    "a guard sees the rounded product": (
        lambda x: jnp.where(x[0] * x[1] >= 1, jnp.sqrt(x[0] * x[1] - 1), 0),
        *(0, 9, single([1 + 2**-13, 1 - 2**-13])),
    ),
    "a dot casts": (
        lambda x: jnp.dot(x, SMALL, precision="F16_F16_F16"),
        *(0, 1e5, np.full((2, 2), 1e5, single)),
    ),
    "e8m0 has no zero": (
        lambda x: jnp.abs(x).max().astype(jnp.float8_e8m0fnu).astype(single),
        *(-1, 1, np.zeros(4, single)),
    ),
    "a sort moves its indices": (lambda x: jnp.log(1.0 - jnp.argsort(x)[0]), 0, 1, half([1, 0])),
    "asin underflows early": (lambda x: jnp.log(jnp.arcsin(x)), 1.3e-38, 1, single([1.6e-38])),
}


@pytest.mark.parametrize("fn, low, high, witness", NOT_FINITE.values(), ids=NOT_FINITE)
def test_intervals_doubt_what_fails_under_jit(fn, low, high, witness):
    skip_if_finite(fn, witness)
    assert "can't rule out" in doubt(fn, witness, low, high)


@pytest.mark.parametrize(
    "factor, edge",
    [(lambda x: x * 0.5 + x * 0.5, 11.5), (lambda x: x * 0.01, 100), (lambda x: -(x / 64), 100)],
)
def test_a_product_may_be_regrouped_with_the_factors_of_its_terms(factor, edge):
    """The constants can be multiplied last, after the other factors have overflowed."""
    fn = lambda x: jnp.prod(factor(x), dtype=half)
    assert "can't rule out" in doubt(fn, np.ones(4, half), 1, edge)
    assert doubt(fn, np.ones(4, half), 1, 4) == ""


def test_a_rewrite_is_named_with_its_line():
    fn, low, high, witness = NOT_FINITE["constants fold"]
    skip_if_finite(fn, witness)
    reason = doubt(fn, witness, low, high)
    assert f"log at tests/test_false_proofs.py:{fn.__code__.co_firstlineno}" in reason.replace(
        "\\", "/"
    )
    assert "XLA has rewritten" in reason


def recurrent(x):
    return lax.scan(lambda h, row: (jnp.tanh(h + row), h), x[0], x)


@pytest.mark.parametrize(
    "fn, like, objective",
    [
        (jax.nn.softmax, np.ones((3, 2000), single), None),  # XLA reduces it in stages.
        (jax.nn.log_softmax, np.ones((1, 5), jnp.bfloat16), objectives.non_finite_grad()),
        (jnp.tanh, np.ones(4, single), objectives.non_finite_grad()),
        (lambda x: lax.cond(x[0] < 1, jnp.negative, jnp.log, x[0]), np.ones(2, single), None),
        (lambda x: x * jax.random.normal(jax.random.key(0), (2,)), np.ones(2, single), None),
        (lambda x: jnp.exp(x @ np.full((2, 999), 1e-3, single)), np.ones(2, single), None),
        (lambda x: jnp.log(jnp.arccos(jnp.clip(x, -0.9, 0.9))), np.ones(2, single), None),
        (recurrent, np.ones((9, 2), single), None),
    ],
)
def test_the_usual_repairs_are_still_seen_once_compiled(fn, like, objective):
    assert doubt(fn, like, -1e4, 1e4, objective) == ""


@pytest.mark.parametrize(
    "fn, what",
    [
        (lambda x: x.astype(jnp.float8_e4m3fnuz).astype(single), "of float8_e4m3fnuz"),
        (lambda x: jnp.dot(x, SMALL, precision="BF16_BF16_F32_X3"), "BF16_BF16_F32_X3"),
        (lambda x: lax.exp(x, accuracy=lax.Tolerance(rtol=0.5)), "with accuracy"),
    ],
)
def test_an_unknown_dtype_parameter_or_algorithm_proves_nothing(fn, what):
    assert what in doubt(fn, np.ones(2, single), 0, 1)


@pytest.mark.parametrize(
    "fn, high, limit",
    [
        (lambda x: jnp.dot(x, np.eye(2, dtype=single), precision="F16_F16_F16")[0], 2051.5, 2051.9),
        (lambda x: x[0].astype(half).astype(single), 1e-7, 1.1e-7),  # Subnormals round coarsely.
    ],
)
def test_casts_count_over_the_reals(fn, high, limit, monkeypatch):
    monkeypatch.setattr(verification._Attempt, "_refute", lambda *args: False)
    monkeypatch.setattr(verification._Attempt, "_fuzz", lambda *args: None)
    monkeypatch.setattr(
        verification.Search, "_last_resort", lambda s, box, _: s.stuck.update([0] * 2000)
    )
    assert jax.jit(fn)(single([high, 0])) > limit
    below = objectives.violates(lambda x, y: limit - y)
    proof = jfuzz.verify(
        fn, np.zeros((1, 2), single), objective=below, domain=domains.box(0, high), max_seconds=4
    )
    assert proof.status == "unknown"


def test_the_function_itself_has_the_last_word(monkeypatch):
    monkeypatch.setattr(Finiteness, "doubt", lambda *args: "")
    options = {"objective": objectives.non_finite(), "domain": domains.box(-1, 1)}
    proof = jfuzz.verify(lambda x: 1 / x, single([[0.5]]), **options)
    assert proof.status == "refuted" and proof.findings[0].input == 0


def test_a_proof_says_that_nothing_could_move():
    options = {"objective": objectives.non_finite(), "domain": domains.ball(8 / 255)}
    assert "nothing can move" in str(jfuzz.verify(jnp.tanh, np.ones((2, 3), np.uint8), **options))
    assert "move" not in str(jfuzz.verify(jnp.tanh, np.ones((2, 3), single), **options))


def test_an_empty_property_is_not_proved():
    empty = objectives.violates(lambda x, y: y[4:] > 5)
    options = {"objective": empty, "domain": domains.ball(1), "max_seconds": 1e-3}
    assert "empty" in jfuzz.verify(jnp.tanh, np.ones((1, 4), single), **options).reasons[0]


def test_bounds_leave_a_device_that_lacks_float64(monkeypatch):
    monkeypatch.setattr(compiling, "default_device", lambda: types.SimpleNamespace(platform="tpu"))
    with wide():
        assert jax.config.jax_default_device.platform == "cpu"

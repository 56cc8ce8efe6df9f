"""Functions that look safe as they are written, and are not."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from proving import property_of

import jfuzz
from jfuzz import domains, objectives
from jfuzz._bounds.finiteness import Finiteness, quick_proof
from jfuzz._bounds.floats import executable, ranges
from jfuzz._bounds.floats.analysis import Analysis
from jfuzz._bounds.reals.crown import Relaxation
from jfuzz._bounds.reals.graph import Unsupported
from jfuzz._bounds.reals.problem import wide
from jfuzz._bounds.subject import Subject
from jfuzz._core import compiling
from jfuzz._frontends.target import Target

half, single = np.float16, np.float32
SMALL = np.full((2, 2), 1e-3, single)


def doubt(fn, like, low, high, objective=None):
    """Of the intervals alone: nothing is run, so nothing can hide a false proof."""
    claim = property_of(fn, like, objective or objectives.non_finite())
    ends = (np.full(like.shape, end, like.dtype).astype(np.float64) for end in (low, high))
    return Finiteness(claim).doubt([ranges.enclosing(*ends, like.dtype)])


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
    "squares underflow upstream": (
        lambda x: jnp.sqrt(
            3 - single(1) * x / jnp.sqrt(jnp.square(x).astype(single).sum() + 1e-12)
        ),
        *(-1, 1, np.full(4, 1e-4, half)),
    ),
    "a mean of squares underflows": (
        lambda x: jnp.sqrt(5 - x * lax.rsqrt((x * x).astype(single).mean() + 1e-12)),
        *(-1, 1, np.full(4, 1e-4, half)),
    ),
    "asin underflows early": (lambda x: jnp.log(jnp.arcsin(x)), 1.3e-38, 1, single([1.6e-38])),
}


@pytest.mark.parametrize("fn, low, high, witness", NOT_FINITE.values(), ids=NOT_FINITE)
def test_intervals_doubt_what_fails_under_jit(fn, low, high, witness):
    skip_if_finite(fn, witness)
    assert "can't rule out" in doubt(fn, witness, low, high)


@pytest.mark.parametrize(
    "nothing",
    [
        lambda y: lax.reduce_precision(y, 8, 23),
        lambda y: y.view(np.uint32).view(single),
        lambda y: y.astype(np.float64).astype(single),
        lambda y: lax.clamp(single(-np.inf), y, single(np.inf)),
        lambda y: lax.complex(y, y).real,
        jnp.abs,
    ],
)
def test_a_product_fuses_through_an_operation_that_does_nothing(nothing):
    def fn(x):
        y = nothing(x * x)
        return jnp.sqrt(y.max() - y)

    with jax.enable_x64(True):
        assert "can't rule out" in doubt(fn, np.ones(8, single), 0, 1)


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
        (lambda x: jnp.sqrt(9 - x * lax.rsqrt(jnp.mean(x * x) + 1e-6)), np.ones(4, single), None),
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


def stalls(x):
    return jax.ops.segment_sum(jnp.tile(x, 1024), np.zeros(1024, int), 1)[0]


def drifts(x):
    terms = jnp.append(x, np.full(4095, 5e-8, single))
    return jnp.zeros(1).at[np.zeros(4096, int)].add(terms)[0]


def falls_below(rare, usual):
    return lambda x: jnp.where(jnp.where(x[0] > 0.5, rare, usual) < usual, -1.0, 1.0)


FAR, BRAIN = np.finfo(np.float64).min, jnp.bfloat16
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
# Over the reals a function is above 0 around this input, but not at it under jit on JAX 0.10.
NOT_POSITIVE = [
    pytest.param(lambda x: stalls(x).astype(single) - 900, np.full(1, 2, BRAIN), id="long sum"),
    slow(lambda x: drifts(x) - x[0] - 1e-4, single([1.5]), id="long sum in float32"),
    pytest.param(falls_below(-np.inf, FAR), np.ones(1), id="huge constants"),
    slow(falls_below(-1e200, -1e150), np.ones(1), id="large constants"),
    slow(falls_below(2**60, 2**60 + 1), np.ones(1), id="large integers"),
    slow(lambda x: jnp.where(x[0] < 1e200, -1.0, 1.0), np.full(1, 1e150), id="large inputs"),
    slow(lambda x: x[0] * 1e30, single([1e-39]), id="a subnormal input"),
    slow(lambda x: x[0] * single(1e-39), single([1e30]), id="a subnormal weight"),
    slow(lambda x: x[0] / 2e38, single([1e30]), id="a subnormal inverse"),
    slow(lambda x: x[0] * 1e-25 * 1e-25, single([1e30]), id="constants merge"),
    pytest.param(lambda x: 9 - (x[0] / 255) * (x[1] / 255), half([300, 300]), id="regrouped"),
    slow(lambda x: (x[0] * 100) * (x[1] * 100), half([1e-4, 1e-4]), id="regrouped to underflow"),
    slow(lambda x: x[0] / x[1] / x[2], half([1e3, 300, 300]), id="divisors multiply"),
    slow(lambda x: 6e4 - single(1) * (x[0] / 4 + x[1] / 4), half([5e4, 5e4]), id="factored"),
    slow(lambda x: 1.1e-7 - x[0].astype(half).astype(single), single([1e-7]), id="coarse cast"),
    slow(
        lambda x: 2051.9 - jnp.dot(x, np.eye(2, dtype=single), precision="F16_F16_F16")[0],
        single([2051.5, 1]),
        id="a dot casts",
    ),
]


@pytest.mark.parametrize("fn, witness", NOT_POSITIVE)
def test_bounds_over_the_reals_hold_what_the_function_gives(fn, witness):
    with jax.enable_x64(witness.dtype == np.float64):
        if jax.jit(fn)(witness) > 0:
            pytest.skip("this version of XLA gives a positive value")
        ends = np.array(witness, float) * [[1], [1 + 1e-4]]
        assert not least_over_the_reals(fn, witness, *ends) > 0


@pytest.mark.parametrize(
    "fn, x",
    [
        (lambda x: drifts(x) - 1.49, single([1.5])),
        slow(lambda x: (x[0] / 255) * (x[1] / 255) - 1.3, single([300, 300])),
        slow(lambda x: jnp.where(np.array([True, False]), x, FAR).max(), np.ones(2)),
        slow(falls_below(FAR, -np.inf), np.ones(1)),
    ],
)
def test_their_likes_with_room_are_still_bounded(fn, x):
    with jax.enable_x64(x.dtype == np.float64):
        assert least_over_the_reals(fn, x, np.array(x, float), np.array(x, float) * 1.001) > 0


def least_over_the_reals(fn, like, low, high):
    """By the bounds alone. NaN if they can't tell."""
    try:
        problem = property_of(fn, like, domain=domains.relative(0.1)).problem()
    except Unsupported:
        return np.nan
    with wide(), np.errstate(all="ignore"):
        relaxed = Relaxation(problem, problem.roots(np.zeros(1, int), low[None], high[None]))
        return relaxed.flat(len(problem.plan.graph.ops) - 1).low[0, 0]


def test_products_on_an_accelerator_keep_fewer_bits(monkeypatch):
    monkeypatch.setattr(compiling, "on_cpu", lambda: False)
    x, weights = single([1 + 2**-9]), single([[1]])  # In bfloat16, x is 1.
    for precision, is_proved in (("default", False), ("highest", True)):
        fn = lambda x, p=precision: jnp.dot(x, weights, precision=p)[0] - 1.001
        assert (least_over_the_reals(fn, x, *np.float64([x, x])) > 0) == is_proved


def test_large_constants_keep_their_places_in_the_compiled_program():
    """JAX 0.12 passes them as arguments, in an order that it doesn't promise."""
    a, b, c, d = (np.full(1000, n, single) for n in (2, 3, 5, 7))

    def fn(x):
        inner = jax.jit(lambda x: x * a)(x)
        return inner, x * b, lax.cond(x[0] > 0, lambda: x * c, lambda: x * d)

    ones = ranges.enclosing(np.ones(1000), np.ones(1000), np.dtype(single))
    found = Analysis(compiled=True).run(executable.read(fn, a).program, [ones])
    assert [(r.low.min(), r.high.max()) for r in found] == [(2, 2), (3, 3), (5, 5)]


def test_the_quick_proof_holds_or_gives_up():
    def quick(fn, domain, objective=None, seconds=60):
        subject = Subject(Target.of(fn, None, False), [], np.full((2, 2), 0.5, single), domain)
        return quick_proof(subject, [objective or objectives.non_finite()], seconds)

    assert quick(jnp.log, domains.box(0.1, 1)) == "float32"
    assert quick(jnp.log, domains.box(0, 1)) == ""
    guarded = lambda p: jnp.log((1 - p) * 1.0 + 1e-8)  # Some versions of XLA merge the constants.
    assert (
        bool(quick(guarded, domains.box(0, 1))) == np.isfinite(jax.jit(guarded)(np.ones(2))).all()
    )
    assert quick(jnp.sqrt, domains.box(0, 1), objectives.non_finite_grad()) == ""
    assert quick(jnp.exp, domains.box(0, 1), objectives.label_changes()) == ""
    assert quick(jnp.exp, domains.simplex()) == ""
    assert quick(jnp.exp, domains.box(0, 1), seconds=0) == ""


def test_the_function_itself_has_the_last_word(monkeypatch):
    monkeypatch.setattr(Finiteness, "doubt", lambda *args: "")
    options = {"objective": objectives.non_finite(), "domain": domains.box(-1, 1)}
    proof = jfuzz.verify(lambda x: 1 / x, single([[0.5]]), **options)
    assert proof.status == "refuted" and proof.findings[0].input == 0


def test_a_domain_in_which_nothing_can_move_proves_nothing():
    options = {"objective": objectives.non_finite(), "domain": domains.ball(8 / 255)}
    proof = jfuzz.verify(jnp.tanh, np.ones((2, 3), np.uint8), **options)
    assert proof.status == "unknown" and "nothing can move" in str(proof)
    assert jfuzz.verify(jnp.tanh, np.ones((2, 3), single), **options).status == "proved"


def test_an_empty_property_is_not_proved():
    empty = objectives.violates(lambda x, y: y[4:] > 5)
    options = {"objective": empty, "domain": domains.ball(1), "max_seconds": 1e-3}
    assert "empty" in jfuzz.verify(jnp.tanh, np.ones((1, 4), single), **options).reasons[0]


def test_bounds_leave_a_device_that_lacks_float64(monkeypatch):
    monkeypatch.setattr(compiling, "default_device", lambda: types.SimpleNamespace(platform="tpu"))
    with wide():
        assert jax.config.jax_default_device.platform == "cpu"

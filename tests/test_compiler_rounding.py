"""The tolerance excuses rounding and little else."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._jaxtest import checks, inputs, rounding
from jfuzz._jaxtest.programs import SMALL, Block, Case, Statement, Variable


def is_excused(fn, x, got):
    x = np.float32(x)
    program, _ = trace(lambda x: [fn(x)], x, merge=False)
    (want,) = rounding.in_numpy(program, [x])
    sample = lambda rng: rounding.shaken(program, [x], rng)[0]
    return rounding.unexplained(np.asarray(got, want.dtype), want, sample) is None


@pytest.mark.parametrize(
    ("fn", "x", "honest", "wrong"),
    [
        (lambda x: x * x + 1, 3, 10.000001, 10.0001),
        (lambda x: x * x + 1, 3, 9.999999, np.nan),
        (lambda x: (x + 1e6) - 1e6, 0.01, 0.01, 2),  # Reassociated.
        (lambda x: x.astype("bfloat16").astype("float32"), 1.003, 1.003, 1.2),  # Extra precision.
        (lambda x: jnp.floor(x / 3 * 3), 7, 6, 5),
        (lambda x: x * 1e-30 * 1e30, 1e-10, 0, 1e-5),  # Flushed.
        (lambda x: -x, 1.5, -1.5, -1.5000001),
    ],
)
def test_honest_results_are_excused_and_wrong_ones_are_not(fn, x, honest, wrong):
    assert is_excused(fn, x, honest)
    assert not is_excused(fn, x, wrong)


def test_a_comparison_may_flip_only_at_its_edge():
    above = lambda x: x * 0.1 > 1
    assert is_excused(above, 10, True) and is_excused(above, 10, False)
    assert not is_excused(above, 10.01, False)


@pytest.mark.parametrize(("error", "is_reported"), [(1e-7, False), (1e-4, True)])
def test_a_second_back_end_is_compared_with_the_cpu(error, is_reported, monkeypatch):
    def call(on_cpu, fn, args, backend):
        return [y * np.float32(1 + error * (backend != "cpu")) for y in on_cpu(fn, args, "cpu")]

    monkeypatch.setattr(checks, "call", functools.partial(call, checks.call))
    x, y = Variable("x", "float32", "N"), Variable("y", "float32", "N")
    program = Block("program", (x,), (Statement(y, "tanh", "jnp.tanh({0})", (x,)),), (y,))
    case = inputs.first_guess(Case(program, SMALL, {"x": 0}, 0, {}))
    assert ("backend", "gpu") in checks.plan(case, ["cpu", "gpu"])
    assert bool(checks.Checker(case).check("backend", "gpu")) == is_reported

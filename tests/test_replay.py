import dataclasses

import handmade
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfuzz
from jfuzz import objectives
from jfuzz._results.result import Failures
from jfuzz._results.storage import Store

SEED = jnp.array([1.0, 1.0])
BAD_LOG, BAD_EXP = jnp.array([0.0, 1.0]), jnp.array([1.0, 100.0])


def two_faults(x):
    return jnp.log(x[0]) + jnp.exp(x[1])


def one_fault(x):
    growth = jnp.exp(x[1])
    return jnp.log1p(x[0]) + growth


def found(fn, objective, *inputs, **options):
    return handmade.result(
        *(handmade.finding_of(fn, objective, x, SEED, **options) for x in inputs)
    )


def test_it_keeps_what_still_fails_and_locates_it_again(tmp_path):
    Store.create(tmp_path, found(two_faults, objectives.non_finite(), BAD_LOG, BAD_EXP)).close()
    again = jfuzz.replay(one_fault, tmp_path)
    (finding,) = again.findings
    assert (finding.input.tolist(), float(finding.output)) == ([1, 100], np.inf)
    assert finding.site.source == "growth = jnp.exp(x[1])"
    assert again.failures.inputs.tolist() == [[1, 100]]
    assert str(again).startswith("one_fault still fails on 1 of 2 saved inputs")

    mended = jfuzz.replay(jnp.tanh, again)
    assert (mended.findings, mended.failed_seeds.any()) == ([], False)
    assert mended.failures.inputs.shape == (0, 2)
    assert str(mended) == "tanh fails on none of 1 saved input"


def test_a_fix_for_the_shrunk_input_alone_is_caught_by_the_other_failures():
    result = dataclasses.replace(
        found(two_faults, objectives.non_finite(), BAD_LOG),
        failures=Failures(
            jnp.array([[0.0, 1.0], [-5.0, 1.0]]), np.array([1, 3]), np.zeros(2, bool)
        ),
        seeds_of_failures=jnp.array([[1.0, 1.0], [2.0, 2.0]]),
    )
    (finding,) = jfuzz.replay(one_fault, result).findings
    assert (finding.input.tolist(), finding.seed.tolist(), finding.seed_index) == (
        [-5, 1],
        [2, 2],
        3,
    )


def test_options_of_the_objective_are_rebuilt():
    def fn(w, rows):  # At w = 0, only the derivative for w is infinite.
        return jnp.sqrt(w) + rows

    call = {"params": jnp.zeros(2), "batched": True}
    for wrt, count in ("params", 1), ("input", 0):
        result = found(fn, objectives.non_finite_grad(wrt=wrt), SEED, **call)
        assert len(jfuzz.replay(fn, result, **call).findings) == count
    with pytest.raises(jfuzz.InputError, match="Pass params= and batched="):
        jfuzz.replay(fn, result)


def test_an_objective_that_holds_code_must_be_given():
    small = objectives.violates(lambda x, y: y < 50, name="non_finite")  # A misleading name.
    for objective in (small, objectives.non_finite_grad(of=jnp.sum), objectives.differs_from(abs)):
        with pytest.raises(jfuzz.InputError, match="Pass it as objective="):
            jfuzz.replay(jnp.sum, found(jnp.sum, objective, BAD_EXP))
    result = found(jnp.sum, small, BAD_EXP)
    assert len(jfuzz.replay(jnp.sum, result, objective=small).findings) == 1
    (warning,) = jfuzz.replay(jnp.sum, result, objective=objectives.differs_from(sum)).warnings
    assert warning.startswith("other_objective: ")


def test_giving_some_of_the_objectives_does_not_excuse_the_others():
    low, high = (objectives.violates(lambda x, y: y < 50, name=name) for name in ("low", "high"))
    result = handmade.result(*(handmade.finding_of(jnp.sum, o, BAD_EXP) for o in (low, high)))
    with pytest.raises(jfuzz.InputError, match="'high' can't be rebuilt"):
        jfuzz.replay(jnp.sum, result, objective=low)


def test_swapped_arguments_are_explained():
    with pytest.raises(jfuzz.InputError, match=r"replay\(fn, result\)"):
        jfuzz.replay(handmade.result(), two_faults)


def test_rounding_or_an_endless_loop_does_not_count_as_a_fix():
    wide = handmade.result(handmade.finding(np.array([1 + 2.0**-40])))
    with pytest.raises(jfuzz.InputError, match="64-bit"):
        jfuzz.replay(jnp.arccos, wide)

    def endless(x):
        return jax.lax.while_loop(lambda v: v < 1, lambda v: 2 * v, x[0])

    with pytest.raises(jfuzz.InputError, match="never returns"):
        jfuzz.replay(endless, found(two_faults, objectives.non_finite(), BAD_LOG))

"""Functions of several arguments need no wrapper."""

import collections
import functools
import sys
import types
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jfuzz
from jfuzz import domains, objectives, references
from jfuzz._frontends.target import Target, arrays_of

A, B = np.float32([1, 2]), np.float32([4, 16])
Pair = collections.namedtuple("Pair", "a b")
BOX = domains.box(-16, 16)


def divide(a, b):
    return a / b


def wrapped(*args, **kwargs):
    return divide(*args, **kwargs)


class Divider(nn.Module):
    def __call__(self, a, b):
        return a / b


@pytest.mark.parametrize(
    "fn, x, params",
    [
        (divide, (A, B), None),
        (divide, {"b": B, "a": A}, None),
        (divide, Pair(A, B), None),
        (lambda b, *, a: a / b, {"a": A, "b": B}, None),
        (lambda a, b=1.0: a / b, (A, B), None),
        (lambda a: a / B, {"a": A}, None),
        (wrapped, (A, B), None),
        (wrapped, {"a": A, "b": B}, None),
        (jax.jit(divide), (A, B), None),
        (jnp.divide, (A, B), None),
        (references.in_dtype(divide, "float16"), (A, B), None),
        (functools.partial(lambda k, a, b: k * a / b, 1), (A, B), None),
        (lambda p, a, b: p * a / b, (A, B), np.float32(1)),
        (Divider().apply, (A, B), {}),
        (lambda p, q, x: p * x / q, A, (np.float32(1), B)),
        (lambda p, q, a, b: p * a / b / q, (A, B), (np.float32(2), 2)),
        (lambda p, q, x: p * x[0] / x[1] / q, (A, B), (np.float32(2), 2)),
        (lambda p, a, b: p[0] * a / b / p[1], (A, B), (np.float32(2), 2)),
        (jax.jit(lambda p, q, x: p * x / q), A, (np.float32(1), B)),
        # These take one example, and so get it.
        (lambda x, scale=1.0: scale * x[0] / x[1], (A, B), None),
        (lambda *args: args[0][0] / args[0][1], (A, B), None),
        (lambda a: a["a"] / B, {"a": A}, None),
        (lambda p, x: p * x[0] / x[1], (A, B), np.float32(1)),
    ],
)
def test_an_example_is_unpacked_only_where_it_must_be(fn, x, params):
    np.testing.assert_array_equal(Target.of(fn, params, False)(arrays_of(params), x), A / B)


def test_a_train_step_gets_its_model_and_its_optimizer():
    @nnx.jit
    def step(model, optimizer, rows, targets):
        loss, grads = nnx.value_and_grad(lambda m: jnp.mean((m(rows) - targets) ** 2))(model)
        optimizer.update(model, grads)
        return loss

    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    params = model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    loss = jax.jit(Target.of(step, params, False).__call__)(arrays_of(params), (A, B))
    np.testing.assert_allclose(loss, np.mean((A @ np.asarray(model.kernel[...]) - B) ** 2), 1e-5)


def test_a_batched_function_gets_a_batch_of_each_argument():
    target = Target.of(lambda a, b: a[:, ::-1] / b[:, ::-1], None, True)
    np.testing.assert_array_equal(target([], (A, B)), (A / B)[::-1])


@pytest.mark.parametrize(
    "fn, seeds, message",
    [
        (divide, [A, B], "a tuple of them all"),
        (divide, {"a": A, "c": B}, "keys are their names"),
        (lambda *args: divide(*args).reshape(7), (A, B), "cannot reshape"),
        (lambda x, y=None: x[0].oops, (A, B), "oops"),
    ],
)
def test_a_call_that_fails_shows_its_own_error(fn, seeds, message):
    with pytest.raises(jfuzz.InputError, match=message):
        jfuzz.run(fn, seeds)


@pytest.mark.slow
def test_a_search_a_proof_and_a_replay_unpack_alike(tmp_path):
    result = jfuzz.run(divide, (A, B), domain=BOX, max_findings=1, save_to=tmp_path)
    assert result.findings[0].input[1] == 0 and "a / b" in result.findings[0].site.source
    assert jfuzz.replay(divide, tmp_path).findings
    assert not jfuzz.replay(lambda a, b: a / (1 + b * b), tmp_path).findings
    claim = {"objective": objectives.non_finite(), "domain": (BOX, domains.box(1, 16))}
    assert jfuzz.verify(divide, (A, B), **claim).status == "proved"


MODEL = """
MENDED = False
def minus(a, b): return a - b * (not MENDED)
def whole(x): return x[0] if isinstance(x, tuple) else x["a"]
def keeps_a(a, b, y): return y == a
def keeps_a_by_name(b, a, y): return y == a
"""


@pytest.mark.parametrize(
    "seeds, objective",
    [
        ((A, B), lambda model: objectives.differs_from(model.whole)),
        ((A, B), lambda model: objectives.violates(model.keeps_a)),
        ({"a": A, "b": B}, lambda model: objectives.violates(model.keeps_a_by_name)),
    ],
)
def test_references_properties_and_exported_tests_unpack(seeds, objective, monkeypatch):
    model = types.ModuleType("two_arguments")
    exec(MODEL, vars(model))
    monkeypatch.setitem(sys.modules, model.__name__, model)
    with warnings.catch_warnings(action="ignore"):
        result = jfuzz.run(model.minus, seeds, objective=objective(model), max_findings=1)

    def exported_test():
        exec(result.findings[0].as_test(), scope := {})
        scope[f"test_minus_{result.objectives[0]}"]()

    with pytest.raises(AssertionError):
        exported_test()
    exec(MODEL.replace("False", "True"), vars(model))
    exported_test()

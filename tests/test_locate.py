"""Each function marks the line at fault with a comment."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jfuzz
from jfuzz import objectives


def locate(fn, x, objective=None, params=None):
    x = np.asarray(x, np.float32) if isinstance(x, list) else x
    result = jfuzz.explain(fn, x, params=params, objective=objective or objectives.non_finite())
    return result.findings[0].site if result.findings else None


def after_a_harmless_nan(x):
    ignored = jnp.where(x > 0, jnp.log(x), 0)
    return ignored + jnp.sqrt(x)  # here


def beside_a_mask(x):
    masked = jnp.where(jnp.arange(3) > 0, x, -jnp.inf)
    logits = masked + jnp.exp(x * 100)  # here
    return jax.nn.softmax(logits)


def in_a_row_that_is_kept(x):
    dropped = jnp.log(x[:1])
    kept = 1 / (x[1:2] - 1)  # here
    return (jnp.concatenate([dropped, kept])[:, None] @ jnp.ones((1, 2)))[1]


def in_a_branch(x):
    def taken():
        return jnp.arccos(x * 5)  # here

    return lax.cond(x[0] < 0, taken, lambda: jnp.log(x))


def in_the_second_call(x):
    spare = jnp.linalg.cholesky(jnp.diag(x * x + 1))
    return spare + jnp.linalg.cholesky(jnp.diag(x))  # here


@pytest.mark.parametrize(
    "fn",
    [after_a_harmless_nan, beside_a_mask, in_a_row_that_is_kept, in_a_branch, in_the_second_call],
)
def test_the_site_is_the_value_that_reaches_the_output(fn):
    site = locate(fn, [-1, 1, 0.5])
    assert site.file == __file__ and site.source.endswith("# here") and not site.backward


def test_the_chain_has_operands_and_a_remedy():
    site = locate(lambda x: jnp.exp(x) / jnp.exp(x).sum(), [100, 0])
    assert [(op.primitive, op.operands, op.result) for op in site.chain] == [
        ("exp", ("100",), "inf"),
        ("div", ("inf", "inf"), "nan"),
    ]
    assert "jax.nn.softmax(x)" in site.remedy


def test_an_operand_just_past_a_limit_is_not_rounded_to_it():
    assert locate(jnp.arcsin, [1 + 2**-23]).chain[0].operands == ("1.0000001",)


def test_loops_give_their_iteration():
    def nested(x):
        def inner(level):
            step = lambda s: (s[0] + 1, s[1] - 1 + 0 * jnp.sqrt(s[1]))
            return lax.while_loop(lambda s: s[0] < 4, step, (0, level))[1]

        return lax.scan(lambda level, _: (inner(level), None), x[0], length=5)[0]

    site = locate(nested, [9.5])  # The level is first negative after 10 steps.
    assert (site.primitive, site.iteration) == ("sqrt", (2, 2))


def test_a_bad_derivative_is_named_for_its_operation():
    def norm(x):
        doubled = 2 * x
        return jnp.linalg.norm(doubled)  # here

    site = locate(norm, [0, 0], objectives.non_finite_grad())
    assert (site.primitive, site.backward) == ("sqrt", True) and site.source.endswith("# here")


def test_linen_and_nnx_give_module_paths():
    class Head(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.LayerNorm(epsilon=0.0, name="norm")(x)

    class Linen(nn.Module):
        @nn.compact
        def __call__(self, x):
            return Head(name="head")(x)

    class Nnx(nnx.Module):
        def __init__(self):
            self.layers = nnx.List(
                [nnx.LayerNorm(2, epsilon=e, rngs=nnx.Rngs(0)) for e in (1.0, 0.0)]
            )

        def __call__(self, x):
            return self.layers[1](self.layers[0](x))

    variables = Linen().init(jax.random.key(0), jnp.ones(2))
    linen, graph = (
        locate(Linen().apply, [1, 1], params=variables),
        locate(Nnx.__call__, [1, 1], params=Nnx()),
    )
    assert (linen.module_path, graph.module_path) == ("Linen/head/norm", "Nnx/layers/1")
    assert linen.file == graph.file == __file__


def test_two_precisions_part_at_the_cancellation():
    def model(x, dtype):
        x = x.astype(dtype) * 2
        shifted = (x[0] + x[1]) - x[2]  # here
        return shifted * 3

    objective = objectives.differs_from(lambda x: model(x, jnp.float32), atol=1e-2, rtol=1e-2)
    site = locate(lambda x: model(x, jnp.float16), [0.3, 1024, 1024], objective)
    assert site.primitive == "sub" and site.source.endswith("# here")


def test_a_silent_error_is_named_before_a_plain_disagreement():
    zero = objectives.differs_from(lambda i: jnp.zeros(1))
    assert locate(lambda i: jnp.arange(4.0)[i], np.int32([7]), zero).primitive == "gather"
    assert locate(lambda x: x + 1, [2], zero).primitive == "add"


@pytest.mark.parametrize(
    "fn, primitive",
    [(jnp.log, "log"), (lambda x: 1e-30 / (x * x), "div"), (lambda x: x / (x + 0.0), "div")],
)
def test_a_transposed_operation_is_named_for_the_one_it_differentiates(fn, primitive):
    guarded = lambda x: jnp.where(x > 0, fn(x), 0)
    assert locate(guarded, [0, 1], objectives.non_finite_grad()).primitive == primitive

"""The table of primitives, against what this version of JAX traces and computes."""

import contextlib
import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import linalg, signal, special, stats

from jfuzz import references
from jfuzz._bounds.floats.arithmetic import ELEMENTWISE
from jfuzz._bounds.floats.arrays import ARRAYS
from jfuzz._bounds.reals.lowering import RULES
from jfuzz._jaxpr.primitives.facts import FACTS, beyond_rules, is_known_dtype
from jfuzz._jaxpr.primitives.hazards import BY_PRIMITIVE
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._jaxpr.running.evaluator import evaluate

NO_ARRAY_FUNCTION = ("load", "save", "from", "set_", "print", "get_")
BY_HAND = [
    lambda x: jnp.nonzero(x, size=2),
    lambda x: jnp.unique(x, size=2),
    lambda x: jnp.ldexp(x, 3),
    lambda x: jnp.polyval(x[0], x),
    lambda x: jnp.searchsorted(x[0], x),
    lambda x: x.at[jnp.int32(x[0])].add(1).at[0].mul(x[1]).at[1].max(0).at[2].set(0),
    lambda x: lax.custom_root(lambda y: y - x, x, lambda f, y: y, lambda g, y: y),
    lambda x: lax.reduce_window(x, -np.inf, lax.max, (2, 2), (1, 1), "SAME"),
    lambda x: lax.top_k(x, 2),
    lambda x: x * jax.random.normal(jax.random.split(jax.random.key(0))[1]),
]


def catalogue(*modules):
    """Every public function that takes one, two or three arrays."""
    for module in modules:
        for name, fn in sorted(vars(module).items()):
            if callable(fn) and not name.startswith(("_", *NO_ARRAY_FUNCTION)):
                with contextlib.suppress(ValueError, TypeError):
                    needed = inspect.signature(fn).parameters.values()
                    count = sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in needed)
                    count = getattr(fn, "nin", count)
                    if not isinstance(fn, type) and 1 <= count <= 3:
                        yield lambda x, fn=fn, count=count: fn(*[x] * count)


def nodes_of(fn):
    """With its gradient if it has one, and none if it refuses a float matrix or a vector."""

    def total(x):
        return sum(jnp.abs(y).sum().astype(float) for y in jax.tree.leaves(fn(x)))

    for shape in ((3, 3), (3,)):
        for variant in (lambda x: (fn(x), jax.grad(total)(x)), fn):
            like = jax.ShapeDtypeStruct(shape, np.float32)
            try:
                jax.eval_shape(variant, like)
            except Exception:
                continue
            return list(trace(variant, like)[0].walk())
    return []


@pytest.mark.parametrize(
    "functions, least",
    [
        (BY_HAND, len(BY_HAND)),
        (list(catalogue(jax.nn)), 25),
        pytest.param(list(catalogue(jnp, jnp.linalg, jnp.fft)), 250, marks=pytest.mark.slow),
        pytest.param(
            list(catalogue(special, linalg, signal, stats.norm, stats.gamma, stats.t)),
            60,
            marks=pytest.mark.slow,
        ),
    ],
    ids=["by hand", "jax.nn", "jax.numpy", "jax.scipy"],
)
def test_every_traced_primitive_has_an_entry(functions, least):
    with warnings.catch_warnings(action="ignore"):
        traced = [*filter(None, map(nodes_of, functions))]
    assert len(traced) >= least
    nodes = [node for each in traced for node in each]
    assert {node.name for node in nodes} - set(FACTS) == set()
    bounded = [
        node
        for node in nodes
        if node.name in {*ELEMENTWISE, *ARRAYS, *RULES}
        and all(is_known_dtype(v.aval) for v in (*node.inputs, *node.outputs))
    ]
    assert {(node.name, beyond_rules(node)) for node in bounded if beyond_rules(node)} == set()


def test_every_rule_and_hazard_has_an_entry():
    assert {*ELEMENTWISE, *ARRAYS, *RULES, *BY_PRIMITIVE} <= set(FACTS)


@pytest.mark.parametrize("fn", [*BY_HAND[:5], jnp.frexp, jax.grad(lambda x: jnp.tanh(x).sum())])
def test_spelled_out_primitives_keep_their_values(fn):
    x = np.float32([[0, 0.5, 3], [-2, 1, 0.25]])
    program, _ = trace(fn, x)
    got = jax.jit(lambda x: evaluate(program, [x])[0])(x)
    for a, b in zip(got, jax.tree.leaves(jax.jit(fn)(x)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-6)


def test_in_dtype_reaches_into_custom_root_and_keeps_its_derivative():
    def lossy(a):
        return lax.custom_root(
            lambda x: x - 3 * a, a, lambda f, x: (x * x + 1) - x * x, lambda g, y: y / g(1.0)
        )

    assert references.in_dtype(lossy, "float64")(jnp.float32(4097.5)) == 1
    assert jax.grad(references.in_dtype(lossy, "float16"))(jnp.float32(2)) == 3

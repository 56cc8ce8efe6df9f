"""Primitives that are short for other ones. A trace spells them out, so no pass needs a rule."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jfuzz._core.types import Array

HIGH_LEVEL = "call_hi_primitive"  # From JAX 0.12: `custom_root`, `searchsorted`, `frexp` and more.


def _one_minus_square(x: Array) -> Array:
    return (1 + x) * (1 - x)


def _polynomial(x: Array, *coefficients: Array) -> Array:
    shape = lax.broadcast_shapes(x.shape, *(c.shape for c in coefficients))
    total = jax.numpy.broadcast_to(coefficients[-1], shape)
    for coefficient in coefficients[-2::-1]:
        total = lax.add(lax.mul(total, x), coefficient)
    return total


# Each is what JAX itself lowers the primitive to.
_FORMULAS: dict[str, Callable[..., Array]] = {
    "one_minus_square": _one_minus_square,
    "polynomial": _polynomial,
}
# Equinox's and Lineax's, which are lowered to their `impl`. Several of them reach across `vmap`, so
# as they are, they would let one lane decide for all, or refuse to be batched.
_IMPLEMENTED = frozenset(
    """unvmap_all unvmap_any unvmap_max select_if_vmap maybe_set nonbatchable nontraceable
    nondifferentiable_backward vprim linear_solve""".split()
)
SPELLED = frozenset({*_FORMULAS, *_IMPLEMENTED, HIGH_LEVEL})


def spelled(primitive: Any, params: dict[str, Any], avals: list[Any]) -> Any:
    """The jaxpr that a primitive in `SPELLED` is short for."""
    if formula := _FORMULAS.get(primitive.name):
        return jax.make_jaxpr(formula)(*avals)
    expand = primitive.impl if primitive.name in _IMPLEMENTED else primitive.to_lojax
    return jax.make_jaxpr(lambda *args: expand(*args, **params))(*avals)

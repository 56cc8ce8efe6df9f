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
SPELLED = frozenset({*_FORMULAS, HIGH_LEVEL})


def spelled(primitive: Any, params: dict[str, Any], avals: list[Any]) -> Any:
    """The jaxpr that a primitive in `SPELLED` is short for."""
    formula = _FORMULAS.get(primitive.name) or (lambda *args: primitive.to_lojax(*args, **params))
    return jax.make_jaxpr(formula)(*avals)

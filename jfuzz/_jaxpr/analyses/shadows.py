"""Gradients through steps. Integers and bools carry a float shadow that has a slope.

An integer's shadow has its value. A bool's is its signed distance from flipping, so that `and`,
`or` and `not` combine into one distance, as branch distances do in search-based testing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.types import Array, is_bool, is_complex, is_float, is_integer
from jfuzz._jaxpr.primitives.facts import MOVES, Role, with_role
from jfuzz._jaxpr.program import Node
from jfuzz._jaxpr.running.tangents import follow

_TIED_INTEGERS = 0.01  # The distance of equal integers from flipping: small, but more than none.


class Dual(NamedTuple):
    value: Any
    shadow: Any = None
    place: Array | None = None  # For token ids, as in `lookups`.


def as_float(dual: Dual) -> Array:
    """The shadow; for a float, its value. A bool with no shadow is infinitely far from flipping."""
    if dual.shadow is not None:
        return dual.shadow
    value = jnp.asarray(dual.value)
    if is_bool(value):
        return jnp.where(value, np.float32(np.inf), np.float32(-np.inf))
    return value if value.dtype == np.float64 or is_complex(value) else value.astype(jnp.float32)


def with_shadow(dual: Dual) -> Dual:
    """Loops and branches need the same structure every time."""
    value = jnp.asarray(dual.value)
    return Dual(value, _narrow(dual) if is_bool(value) or is_integer(value) else None)


def _narrow(dual: Dual) -> Array:
    return as_float(dual).astype(jnp.float32)


_STEPS = with_role(Role.STEPS) | {"stop_gradient"}
_ARRANGES, _COMPARISONS = with_role(Role.JOINS), with_role(Role.COMPARES)
_ARITHMETIC = {
    *"add sub mul neg abs max min clamp rem div integer_pow square".split(),
    *"reduce_sum reduce_max reduce_min reduce_prod cumsum cumprod cummax cummin".split(),
    *"dot_general conv_general_dilated".split(),
}


def is_step(node: Node) -> bool:
    return node.name in _STEPS and is_float(node.outputs[0].aval)


def _rearranged(node: Node, args: list[Dual]) -> list[Array]:
    data = len(args) if node.name in _ARRANGES else 1
    return node.bind(
        *map(_narrow, args[:data]), *(a.value for a in args[data:]), **untyped_params(node)
    )


def untyped_params(node: Node) -> dict[str, Any]:
    """Parameters that name the integer dtype, reset for the float shadow."""
    typed = ("preferred_element_type", "out_dtype", "fill_value")
    return {name: None for name in typed if name in node.params}


def _compared(node: Node, a: Dual, b: Dual, holds: Array) -> Array:
    if is_bool(node.inputs[0].aval):
        gap = jnp.minimum(jnp.abs(_narrow(a)), jnp.abs(_narrow(b)))
    else:
        gap = jnp.abs(as_float(a) - as_float(b)).astype(jnp.float32)
    if is_integer(node.inputs[0].aval):
        x, y = (jnp.asarray(side.value) for side in (a, b))
        if jnp.iinfo(x.dtype).bits < 8:
            x, y = x.astype(jnp.int8), y.astype(jnp.int8)
        exact = lax.max(x, y) - lax.min(x, y)
        exact = lax.bitcast_convert_type(exact, np.dtype(f"u{exact.dtype.itemsize}"))
        gap = follow(exact.astype(jnp.float32), gap) + _TIED_INTEGERS
    return jnp.where(holds, gap + 1e-30, -gap - 1e-30)


def _all(distances: Array, axes: Any) -> Array:
    """While false, everything that is false must flip; while true, the weakest part."""
    missing = jnp.sum(jnp.where(distances < 0, distances, 0), axes)
    return jnp.where(missing < 0, missing, jnp.min(distances, axes, initial=np.inf))


def _both(a: Array, b: Array) -> Array:
    return jnp.where((a < 0) & (b < 0), a + b, jnp.where(a < b, a, b))


_LOGIC: dict[str, Callable[..., Array]] = {
    "not": lambda node, a: -a,
    "and": lambda node, a, b: _both(a, b),
    "or": lambda node, a, b: -_both(-a, -b),
    "xor": lambda node, a, b: -jnp.sign(a) * jnp.sign(b) * jnp.minimum(abs(a), abs(b)),
    "reduce_and": lambda node, a: _all(a, node.params["axes"]),
    "reduce_or": lambda node, a: -_all(-a, node.params["axes"]),
}


def soft_count(distance: Array) -> Array:
    """A bool as a number between 0 and 1, soft at the scale of its neighbours' distances."""
    distance = jnp.where(jnp.isfinite(distance), distance, 0)
    scale = lax.stop_gradient(jnp.mean(jnp.abs(distance))) / 2 + 1e-20
    return jax.nn.sigmoid(distance / scale)


def shadows_of(node: Node, args: list[Dual], results: list[Array]) -> list[Any]:
    """For each integer or bool result its shadow, before any wrapping; None if there is none."""
    out, name = node.outputs[0].aval, node.name
    if not (is_bool(out) or is_integer(out)):
        return [None] * len(results)
    if not all(is_float(v.aval) or is_integer(v.aval) or is_bool(v.aval) for v in node.inputs):
        return [None] * len(results)
    if name in MOVES - {"stop_gradient"} or name in _ARRANGES:
        return _rearranged(node, args)
    if name == "stop_gradient":
        return [args[0].shadow]
    if name == "select_n":
        return node.bind(args[0].value, *map(_narrow, args[1:]))
    if name in _COMPARISONS:
        return [_compared(node, args[0], args[1], results[0])]
    if name == "convert_element_type":
        if is_bool(node.inputs[0].aval):
            counted = follow(results[0].astype(jnp.float32), soft_count(_narrow(args[0])))
            return [_narrow(args[0]) if is_bool(out) else counted]
        if is_integer(out):
            return [_narrow(args[0])]
    if is_bool(out) and name in _LOGIC:
        return [_LOGIC[name](node, *map(_narrow, args))]
    if is_integer(out) and name in _ARITHMETIC:
        return node.bind(*map(_narrow, args), **untyped_params(node))
    return [unit_shadow(result) for result in results]


def unit_shadow(value: Array) -> Any:
    """For a bool that can flip at an unknown distance."""
    return jnp.where(value, np.float32(1), np.float32(-1)) if is_bool(value) else None

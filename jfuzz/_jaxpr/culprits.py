"""For one operation: which bad operand elements are behind its bad results."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core import compiling
from jfuzz._core.types import is_inexact
from jfuzz._jaxpr.program import Node

_ELEMENTWISE_CHOICE = {"max", "min", "reduce_max", "reduce_min"}
_SPREADS = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "concatenate", "stack"}
_LINEAR = {
    *_SPREADS,
    *"""conv_general_dilated cumsum dot_general dynamic_slice dynamic_update_slice gather pad
    reduce_window_sum slice split tile unstack""".split(),
}

_NOT_ELEMENTWISE = {
    *"""rev transpose reshape broadcast_in_dim sort gather pad cholesky lu qr eigh svd fft
    dot_general conv_general_dilated triangular_solve custom_linear_solve top_k slice
    dynamic_slice dynamic_update_slice concatenate stack split tile""".split()
}


def non_finite(a: Any) -> np.ndarray:
    return ~np.isfinite(a) if is_inexact(a) else np.zeros(np.shape(a), bool)


def lines_up(shape: tuple[int, ...], result: tuple[int, ...]) -> bool:
    return not shape or (
        len(shape) == len(result) and all(a in (1, b) for a, b in zip(shape, result))
    )


def culprits(
    node: Node, operands: list[Any], result: Any, mask: np.ndarray, number: int
) -> list[np.ndarray]:
    """For each operand, its bad elements that the masked results depend on."""
    bad = [non_finite(a) for a in operands]
    if not any(b.any() for b in bad):
        return bad
    if node.name == "select_n":
        reached = [mask & (operands[0] == n - 1) for n in range(len(operands))]
    elif _is_elementwise(node):
        reached = [mask] * len(operands)
    elif node.name in _SPREADS and (mask == non_finite(result)).all():
        reached = bad
    else:
        reached = _dependencies(node, operands, mask, number) or bad
    bad = [b & _summed_to(r, b.shape) for b, r in zip(bad, reached)]
    # A NaN explains a NaN better than a harmless infinity beside it, and max picks its equal.
    wanted = result[mask]
    if np.isnan(wanted).all():
        likelier = [b & np.isnan(a) if b.any() else b for a, b in zip(operands, bad)]
    elif node.name in _ELEMENTWISE_CHOICE:
        likelier = [b & ((a == wanted[0]) | np.isnan(a)) for a, b in zip(operands, bad)]
    else:
        return bad
    return likelier if any(b.any() for b in likelier) else bad


def _is_elementwise(node: Node) -> bool:
    structured = node.name in _NOT_ELEMENTWISE or node.name.startswith(
        ("cum", "scatter", "reduce_w")
    )
    shape = node.outputs[0].aval.shape
    return not structured and all(lines_up(v.aval.shape, shape) for v in node.inputs)


def _summed_to(mask: np.ndarray, shape: tuple[int, ...]) -> Any:
    if not shape:
        return np.asarray(mask.any())
    return mask.any(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def _dependencies(
    node: Node, operands: list[Any], mask: np.ndarray, number: int
) -> list[Any] | None:
    """Which operand elements feed the masked results: the derivative's support at all ones."""
    if node.name.startswith("reduce_") and "axes" in node.params:
        return [
            np.broadcast_to(np.expand_dims(mask, tuple(node.params["axes"])), operands[0].shape)
        ]
    if node.name not in _LINEAR and not node.name.startswith("scatter"):
        return None

    try:
        return [np.asarray(a) for a in _support(node, number)(operands, mask)]
    except NotImplementedError:
        return None


@functools.lru_cache(64)
def _support(node: Node, number: int) -> Any:
    def support(operands: list[Any], mask: Any) -> list[Any]:
        ones = [jnp.ones_like(a) if is_inexact(a) else a for a in operands]
        out, backward = jax.vjp(lambda args: node.bind(*args)[number], ones)
        slopes = backward(mask.astype(out.dtype))[0]
        return [g != 0 if is_inexact(a) else jnp.zeros(a.shape, bool) for g, a in zip(slopes, ones)]

    return compiling.jit(support, compiling.HASTY)

"""For one operation: which bad operand elements are behind its bad results."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core import compiling
from jfuzz._core.types import Array, is_inexact
from jfuzz._jaxpr.compact import any_of, core, each, first, nans, non_finite, summed_to
from jfuzz._jaxpr.element_maps import is_elementwise
from jfuzz._jaxpr.program import Node

_ELEMENTWISE_CHOICE = {"max", "min", "reduce_max", "reduce_min"}
# Each bad element of an operand shows in the result.
_SPREADS = {*"broadcast_in_dim reshape squeeze transpose rev concatenate stack dot_general".split()}
_LINEAR = {
    *_SPREADS,
    *"""conv_general_dilated cumsum dynamic_slice dynamic_update_slice gather pad
    reduce_window_sum slice split tile unstack""".split(),
}


def culprits(
    node: Node, operands: list[Array], result: Any, mask: np.ndarray, number: int
) -> list[np.ndarray]:
    """For each operand, its bad elements that the masked results depend on."""
    bad = [non_finite(a) for a in operands]
    if not any(map(any_of, bad)):
        return bad
    if node.name == "select_n":
        chosen = (each(lambda which, n=n: which == n - 1, operands[0]) for n in range(len(bad)))
        reached = [each(np.logical_and, mask, flags) for flags in chosen]
    elif is_elementwise(node):
        reached = [mask] * len(operands)
    elif node.name in _SPREADS and not any_of(each(np.not_equal, mask, non_finite(result))):
        reached = bad
    else:
        reached = _dependencies(node, operands, mask, number) or bad
    bad = [each(np.logical_and, b, summed_to(r, b.shape)) for b, r in zip(bad, reached)]
    # A NaN explains a NaN better than a harmless infinity beside it, and max picks its equal.
    if not any_of(each(np.greater, mask, nans(result))):
        likelier = [each(np.logical_and, b, nans(a)) for a, b in zip(operands, bad)]
    elif node.name in _ELEMENTWISE_CHOICE:
        wanted = result[first(mask)]
        equal = (each(lambda a: (a == wanted) | np.isnan(a), a) for a in operands)
        likelier = [each(np.logical_and, b, e) for b, e in zip(bad, equal)]
    else:
        return bad
    return likelier if any(map(any_of, likelier)) else bad


def _dependencies(
    node: Node, operands: list[Array], mask: np.ndarray, number: int
) -> list[Any] | None:
    """Which operand elements feed the masked results: the derivative's support at all ones."""
    if node.name.startswith("reduce_") and "axes" in node.params:
        kept = np.expand_dims(core(mask), tuple(node.params["axes"]))
        return [np.broadcast_to(kept, operands[0].shape)]
    if node.name not in _LINEAR and not node.name.startswith("scatter"):
        return None

    try:
        return [np.asarray(a) for a in _support(node, number)(operands, mask)]
    except NotImplementedError:
        return None


@functools.lru_cache(64)
def _support(node: Node, number: int) -> Any:
    def support(operands: list[Array], mask: Any) -> list[Any]:
        ones = [jnp.ones_like(a) if is_inexact(a) else a for a in operands]
        out, backward = jax.vjp(lambda args: node.bind(*args)[number], ones)
        slopes = backward(mask.astype(out.dtype))[0]
        return [g != 0 if is_inexact(a) else jnp.zeros(a.shape, bool) for g, a in zip(slopes, ones)]

    return compiling.jit(support, compiling.HASTY)

"""The common primitives that only move elements, on NumPy arrays of any dtype."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jfuzz._jaxpr.program import Node


def _broadcast(node: Node, a: np.ndarray) -> np.ndarray:
    shape, places = node.params["shape"], node.params["broadcast_dimensions"]
    sizes = dict(zip(places, a.shape))
    a = a.transpose(sorted(range(a.ndim), key=places.__getitem__))
    return np.broadcast_to(a.reshape([sizes.get(n, 1) for n in range(len(shape))]), shape)


def keeps_order(node: Node) -> bool:
    """Whether a reshape, squeeze, slice or broadcast doesn't also transpose."""
    order = node.params.get("dimensions" if node.name == "reshape" else "broadcast_dimensions")
    return not order or list(order) == sorted(order)


def _slice(node: Node, a: np.ndarray) -> np.ndarray:
    start, limit, strides = (node.params[k] for k in ("start_indices", "limit_indices", "strides"))
    window: Any = (*map(slice, start, limit, strides or [1] * a.ndim), ...)
    return a[window]


def _reshape(node: Node, a: np.ndarray) -> np.ndarray:
    order = node.params.get("dimensions") if node.name == "reshape" else None
    return a.transpose(order or range(a.ndim)).reshape(node.outputs[0].aval.shape)


def _transpose(node: Node, a: np.ndarray) -> np.ndarray:
    return a.transpose(node.params["permutation"])


def _join(node: Node, *parts: np.ndarray) -> np.ndarray:
    if node.name == "stack":
        return np.stack(parts, node.params["axis"])
    return np.concatenate(parts, node.params["dimension"])


NUMPY_MOVES: dict[str, Callable[..., np.ndarray]] = {
    "reshape": _reshape,
    "squeeze": _reshape,
    "transpose": _transpose,
    "concatenate": _join,
    "stack": _join,
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
}

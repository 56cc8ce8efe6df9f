"""The common primitives that only move elements, on NumPy arrays of any dtype."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from jfuzz.tracing.program import Node

UNCHANGED = ("stop_gradient", "copy", "name", "sharding_constraint", "reshard")


def _broadcast(node: Node, a: np.ndarray) -> np.ndarray:
    shape, sizes = node.params["shape"], dict(zip(node.params["broadcast_dimensions"], a.shape))
    return np.broadcast_to(a.reshape([sizes.get(n, 1) for n in range(len(shape))]), shape)


def _slice(node: Node, a: np.ndarray) -> np.ndarray:
    start, limit, strides = (node.params[k] for k in ("start_indices", "limit_indices", "strides"))
    return a[(*map(slice, start, limit, strides or [1] * a.ndim), ...)]


NUMPY_MOVES: dict[str, Callable[..., np.ndarray]] = {
    "reshape": lambda node, a: a.transpose(node.params["dimensions"] or range(a.ndim)).reshape(
        node.outputs[0].aval.shape
    ),
    "squeeze": lambda node, a: a.reshape(node.outputs[0].aval.shape),
    "transpose": lambda node, a: a.transpose(node.params["permutation"]),
    "concatenate": lambda node, *parts: np.concatenate(parts, node.params["dimension"]),
    "stack": lambda node, *parts: np.stack(parts, node.params["axis"]),
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
}

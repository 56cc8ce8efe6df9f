"""Marks the elements of a value that a kernel had no right to, so that passes can name the line."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jfuzz._core.types import Array, is_inexact, is_integer
from jfuzz._jaxpr.program import Node

FLAWED = Primitive("flawed")
UNWRITTEN_OUTPUT = "some elements of this kernel's output were never written"
_WORDS = {
    "memory": "this reads memory that was never written, or that lies past the end of its array",
    "output": UNWRITTEN_OUTPUT,
    "order": 'the result changes with the order of the blocks on an axis that is "parallel"',
    "revisit": "the grid comes back to a block of the output, which a TPU doesn't load again",
}
Kind = Literal["memory", "output", "order", "revisit"]
UNWRITTEN = "memory", "output"  # The other kinds depend on the order of the blocks.


def flawed(a: Array, bad: Array, kind: Kind) -> Array:
    """`a`, but unwritten memory reads as it does in Pallas's interpret mode."""
    return FLAWED.bind(a, jnp.broadcast_to(bad, jnp.shape(a)), kind=kind)


def _value(a: Array, bad: Array, kind: str) -> Array:
    if kind not in UNWRITTEN or not (is_inexact(a) or is_integer(a)):
        return a
    return jnp.where(bad, np.array(np.nan if is_inexact(a) else jnp.iinfo(a.dtype).min, a.dtype), a)


def _batch(args: Sequence[Array], axes: Sequence[int | None], kind: str) -> tuple[Array, int]:
    size = next(a.shape[axis] for a, axis in zip(args, axes) if axis is not None)
    rows = (
        jnp.broadcast_to(a, (size, *a.shape)) if axis is None else jnp.moveaxis(a, axis, 0)
        for a, axis in zip(args, axes)
    )
    return FLAWED.bind(*rows, kind=kind), 0


FLAWED.def_impl(_value)
FLAWED.def_abstract_eval(lambda a, bad, kind: a)
mlir.register_lowering(FLAWED, mlir.lower_fun(_value, multiple_results=False))
batching.primitive_batchers[FLAWED] = _batch
ad.defjvp(FLAWED, lambda tangent, a, bad, kind: tangent, None)


def flaw_in_words(node: Node) -> str:
    return _WORDS[node.params["kind"]]

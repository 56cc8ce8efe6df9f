"""Codes: what is searched, stored and shrunk. A domain decodes one into an input."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.types import Array, is_float


class Code(NamedTuple):
    """All float elements in one vector and all others in another; None if there are none.

    Two vectors keep compile time independent of the number of leaves, and integers exact.
    """

    floats: Any
    ints: Any


class Region(NamedTuple):
    """Inclusive bounds, and the code that decodes to the seed itself."""

    low: Any
    high: Any
    home: Any


class Points(NamedTuple):
    """Codes, each with its seed and the number of the corpus entry that it comes from."""

    code: Code
    seed_index: Array
    ancestor: Array


class Grid(NamedTuple):
    """For each element of a vector, the leaf that it belongs to."""

    leaf_start: Any
    leaf_size: Any
    row_size: Any


def int_dtype() -> np.dtype:
    return jax.dtypes.canonicalize_dtype(np.int64)


def to_ordered(a: Array) -> Array:
    """Integers or bools as the widest signed type, in the same order."""
    if a.dtype.kind == "u" and a.dtype.itemsize == int_dtype().itemsize:
        return lax.bitcast_convert_type(a, int_dtype()) ^ np.iinfo(int_dtype()).min
    return a.astype(int_dtype())


def from_ordered(a: Array, dtype: Any) -> Array:
    if dtype.kind == "u" and dtype.itemsize == a.dtype.itemsize:
        return lax.bitcast_convert_type(a ^ np.iinfo(a.dtype).min, dtype)
    return a.astype(dtype)


def unsigned(a: Array) -> Array:
    return lax.bitcast_convert_type(a, np.dtype(f"u{a.dtype.itemsize}"))


def span(low: Array, high: Array) -> Array:
    """`high - low` as a float, without overflow. Needs `low <= high`."""
    if is_float(low):
        return jnp.minimum(high - low, jnp.finfo(low.dtype).max)
    return unsigned(high - low).astype(jnp.float32)


def shift(a: Array, amount: Array, low: Array, high: Array) -> Array:
    """Integers moved by a whole float `amount`, stopping at the bounds."""
    up = amount > 0
    room = unsigned(jnp.where(up, high - a, a - low))
    size = jnp.minimum(jnp.abs(amount).astype(room.dtype), room)
    signed = lax.bitcast_convert_type(size, a.dtype)
    return jnp.where(up, a + signed, a - signed)


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each leaf's code sits in a `Code`. A leaf that is None has no code."""

    leaves: tuple[jax.ShapeDtypeStruct | None, ...]
    texts: tuple[int, ...] = ()  # The numbers of the leaves that hold tokens.

    @functools.cached_property
    def members(self) -> Code:
        """The (number, shape) of the leaves in each vector."""
        coded = [(n, leaf) for n, leaf in enumerate(self.leaves) if getattr(leaf, "size", 0)]
        return Code(
            [(n, leaf) for n, leaf in coded if is_float(leaf)],
            [(n, leaf) for n, leaf in coded if not is_float(leaf)],
        )

    @property
    def sizes(self) -> Code:
        return Code(*(sum(math.prod(leaf.shape) for _, leaf in part) for part in self.members))

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def float_dtype(self) -> np.dtype:
        wide = any(leaf.dtype == np.float64 for _, leaf in self.members.floats)
        return np.dtype(np.float64 if wide else np.float32)

    @property
    def dtypes(self) -> Code:
        return Code(self.float_dtype, int_dtype())

    @property
    def nbytes(self) -> int:
        return (
            self.sizes.floats * self.float_dtype.itemsize + self.sizes.ints * int_dtype().itemsize
        )

    def pack(self, leaves: Sequence[Any]) -> Code:
        floats = [leaves[n].astype(self.float_dtype).ravel() for n, _ in self.members.floats]
        ints = [to_ordered(leaves[n]).ravel() for n, _ in self.members.ints]
        return Code(*(jnp.concatenate(part) if part else None for part in (floats, ints)))

    def split(self, code: Code) -> list[Any]:
        """The slices of `code` in the leaves' shapes, dtypes unchanged."""
        leaves: list[Any] = [None] * len(self.leaves)
        for vector, part in zip(code, self.members):
            start = 0
            for n, leaf in part:
                leaves[n] = vector[start : start + math.prod(leaf.shape)].reshape(leaf.shape)
                start += math.prod(leaf.shape)
        return leaves

    def unpack(self, code: Code) -> list[Any]:
        def restore(a: Any, leaf: Any) -> Any:
            if a is None:
                return None
            return a.astype(leaf.dtype) if is_float(leaf) else from_ordered(a, leaf.dtype)

        return [restore(a, leaf) for a, leaf in zip(self.split(code), self.leaves)]

    @property
    def text_rows(self) -> np.ndarray:
        """For each integer, where its sequence of tokens starts; -1 if it is not a token."""
        rows = np.full(self.sizes.ints, -1, np.int32)
        start = 0
        for n, leaf in self.members.ints:
            if n in self.texts:
                length = leaf.shape[-1] if leaf.shape else 1
                rows[start : start + leaf.size] = start + np.arange(leaf.size) // length * length
            start += leaf.size
        return rows

    def grids(self) -> Code:
        """Per vector, a `Grid` with one entry for each of its leaves."""

        def grid(part: list[Any]) -> Grid | None:
            sizes = np.array([math.prod(leaf.shape) for _, leaf in part], np.int32)
            rows = [[d for d in leaf.shape if d > 1] for _, leaf in part]
            row_sizes = np.array([shape[-1] if len(shape) > 1 else 1 for shape in rows], np.int32)
            return Grid(np.int32(np.cumsum(sizes) - sizes), sizes, row_sizes) if part else None

        return Code(*map(grid, self.members))

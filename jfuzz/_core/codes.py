"""Codes: what is searched, stored and shrunk. A domain decodes one into an input."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core import log_scale
from jfuzz._core.arrays import bitcast
from jfuzz._core.noise import Draws
from jfuzz._core.types import Array, is_float, namespace, take

PADDING_NUMBERS = 2  # The length and the side, which follow the tokens in a padded text's code.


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
    """Where each leaf lies in a vector, and each element's place in its row."""

    leaf_start: np.ndarray
    leaf_size: np.ndarray
    row_size: np.ndarray
    columns: np.ndarray
    log_floor: np.ndarray | None  # As in `log_scale`; None if every element is on a linear scale.


class Texts(NamedTuple):
    """For each integer of a code. An index is -1 where it doesn't apply."""

    row: np.ndarray  # The index of the first token of its text.
    is_token: np.ndarray  # The other integers of a text are its length and its side.
    length_at: np.ndarray  # The index of its text's length.


def int_dtype() -> np.dtype:
    return jax.dtypes.canonicalize_dtype(np.int64)


def to_ordered(a: Array) -> Array:
    """Integers or bools as the widest signed type, in the same order."""
    if a.dtype.kind == "u" and a.dtype.itemsize == int_dtype().itemsize:
        return lax.bitcast_convert_type(a, int_dtype()) ^ np.iinfo(int_dtype()).min
    return a.astype(int_dtype())


def from_ordered(a: Array, dtype: np.dtype) -> Array:
    if dtype.kind == "u" and dtype.itemsize == a.dtype.itemsize:
        return lax.bitcast_convert_type(a ^ np.iinfo(a.dtype).min, dtype)
    return a.astype(dtype)


def unsigned(a: Array) -> Array:
    return bitcast(a, np.dtype(f"u{a.dtype.itemsize}"))


def span(low: Array, high: Array) -> Array:
    """`high - low` as a float, without overflow. Needs `low <= high`."""
    if is_float(low):
        return namespace(low, high).minimum(high - low, jnp.finfo(low.dtype).max)
    return unsigned(high - low).astype(np.float32)


def shift(a: Array, amount: Array, low: Array, high: Array) -> Array:
    """Integers moved by a whole float `amount`, stopping at the bounds."""
    xp, up = namespace(a, amount, low, high), amount > 0
    room = unsigned(xp.where(up, high - a, a - low))
    # NumPy's cast of a float beyond the dtype is undefined, where XLA's saturates.
    fits = abs(amount) < 2.0 ** (8 * room.dtype.itemsize)
    size = xp.where(fits, xp.minimum(abs(amount).astype(room.dtype), room), room)
    signed = bitcast(size, a.dtype)
    return xp.where(up, a + signed, a - signed)


def draw_between(
    noise: Draws, low: Array, high: Array, log_floor: np.ndarray | None = None
) -> Array:
    """Uniform between two vectors, for floats and for integers of any range."""
    if log_floor is None:
        return _draw_linearly(noise, low, high)
    xp, share = noise.xp, noise.uniform("logs", low.shape[-1:])
    logs = log_scale.to_log(low, log_floor) + share * log_scale.width(low, high, log_floor)
    value, least = log_scale.from_log(logs, log_floor), xp.minimum(xp.maximum(low, 0), high)
    if is_float(low):
        value = xp.minimum(xp.maximum(value, low), high)
    else:
        value = shift(least, xp.round(value - least.astype(value.dtype)), low, high)
    return xp.where(log_floor > 0, value, _draw_linearly(noise, low, high))


def _draw_linearly(noise: Draws, low: Array, high: Array) -> Array:
    xp, shape = noise.xp, low.shape[-1:]
    if is_float(low):
        share = noise.uniform("each", shape).astype(low.dtype)
        return low * (1 - share) + high * share
    count = unsigned(high - low) + 1
    if count.dtype.itemsize > 4:
        amount = xp.floor(noise.uniform("ints", shape) * (span(low, high) + 1))
        coarse = shift(low, amount, low, high)
        exact = low + (noise.bits("fine", shape).astype(count.dtype) % count).astype(low.dtype)
        return xp.where(count - 1 < 2**32, exact, coarse)
    bits = noise.bits("ints", shape)
    return low + xp.where(count == 0, bits, bits % count).astype(low.dtype)


def clipped(code: Code, region: Region) -> Code:
    """`code` inside the bounds, whatever a mutator made of it. NaN goes to a bound."""

    def clip(a: Array, low: Array, high: Array) -> Array:
        a = a.astype(low.dtype)
        if namespace(a, low) is np:
            return np.fmin(np.fmax(a, low), high)
        a = jnp.where(a > low, a, low)  # For XLA, comparisons cost less than `fmax`.
        return jnp.where(a < high, a, high)

    return jax.tree.map(clip, code, region.low, region.high)


def region_of(regions: Region, seed_index: Array) -> Region:
    """The region of one seed, or of each of several. A row that all seeds share stays single."""
    shared = slice(1) if np.ndim(seed_index) else 0
    return jax.tree.map(
        lambda rows: rows[shared] if len(rows) == 1 else take(rows, seed_index), regions
    )


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each leaf's code sits in a `Code`. A leaf that is None has no code."""

    leaves: tuple[jax.ShapeDtypeStruct | None, ...]
    texts: tuple[int, ...] = ()  # The numbers of the leaves that hold tokens.
    padded: tuple[int, ...] = ()  # Those of them whose length moves.
    log_floors: Mapping[int, np.ndarray] = dataclasses.field(default_factory=dict, compare=False)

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
    def shapes(self) -> Code:
        vectors = zip(self.sizes, self.dtypes)
        return Code(*(jax.ShapeDtypeStruct((n,), dtype) if n else None for n, dtype in vectors))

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
            # The derivative of one split is one join. That of many slices is as many sums.
            ends = np.cumsum([math.prod(leaf.shape) for _, leaf in part])
            pieces = namespace(vector).split(vector, ends[:-1]) if len(part) > 1 else [vector]
            for (n, leaf), piece in zip(part, pieces):
                leaves[n] = piece.reshape(leaf.shape)
        return leaves

    def unpack(self, code: Code) -> list[Any]:
        def restore(a: Any, leaf: Any) -> Any:
            if a is None:
                return None
            return a.astype(leaf.dtype) if is_float(leaf) else from_ordered(a, leaf.dtype)

        return [restore(a, leaf) for a, leaf in zip(self.split(code), self.leaves)]

    @functools.cached_property
    def text_places(self) -> Texts:
        row, length_at = np.full((2, self.sizes.ints), -1, np.int32)
        is_token, start = np.zeros(self.sizes.ints, bool), 0
        for n, leaf in self.members.ints:
            if n in self.texts:
                own, size = slice(start, start + leaf.size), leaf.shape[-1] if leaf.shape else 1
                room = size - PADDING_NUMBERS * (n in self.padded)
                row[own] = start + np.arange(leaf.size) // size * size
                is_token[own] = np.arange(leaf.size) % size < room
                length_at[own] = row[own] + room if n in self.padded else -1
            start += leaf.size
        return Texts(row, is_token, length_at)

    @property
    def is_mostly_text(self) -> bool:
        return 2 * sum(leaf.size for n, leaf in self.members.ints if n in self.texts) > self.size

    def draw(self, noise: Draws, low: Code, high: Code) -> Code:
        """Uniform between the bounds, each element on its own scale."""
        vectors = zip(low, high, self.grids)
        return Code(*(grid and draw_between(noise, a, b, grid.log_floor) for a, b, grid in vectors))

    @functools.cached_property
    def grids(self) -> Code:
        """A `Grid` for each vector."""

        def grid(part: list[Any]) -> Grid:
            sizes = np.array([math.prod(leaf.shape) for _, leaf in part], np.int32)
            rows = [[d for d in leaf.shape if d > 1] for _, leaf in part]
            row_sizes = np.array([shape[-1] if len(shape) > 1 else 1 for shape in rows], np.int32)
            columns = [np.arange(size, dtype=np.int32) % row for size, row in zip(sizes, row_sizes)]
            starts = np.cumsum(sizes, dtype=np.int32) - sizes
            floor = None
            if any(n in self.log_floors for n, _ in part):
                floors = [np.broadcast_to(self.log_floors.get(n, 0), a.shape) for n, a in part]
                floor = np.concatenate([a.ravel() for a in floors]).astype(self.float_dtype)
            return Grid(starts, sizes, row_sizes, np.concatenate(columns), floor)

        return Code(*(grid(part) if part else None for part in self.members))

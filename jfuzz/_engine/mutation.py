"""What a mutator gets, and the pieces that the built-in ones share.

A user's mutator sees one lane. The built-in ones also take a batch of lanes on a leading axis.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jfuzz._core import log_scale
from jfuzz._core.codes import Code, Grid, Layout, draw_between, shift, span
from jfuzz._core.noise import Draws, Noise
from jfuzz._core.types import Array, is_float
from jfuzz._engine.walkers import Walker

# The shares of blocks that are one element, a run of rows, a column and a leaf, as running totals.
# The rest are sprinklings. Single elements and runs are the likeliest shapes of a fault.
_SINGLE, _RUN, _COLUMN, _LEAF = 0.25, 0.55, 0.62, 0.7
_DENSEST = 4.0  # A rate above 1, so that some sprinklings cover everything.
_FLOATS_BELOW, _INTS_ABOVE = 0.7, 0.5  # Where there are both, one block in five has both.


@dataclasses.dataclass(frozen=True, eq=False)
class Mutation:
    """What a mutator gets for one lane. It returns a new code, which is put inside the domain.

    Attributes:
        code: The parent: `code.floats` and `code.ints` are flat vectors, or None.
        low, high: The bounds, laid out like `code`.
        home: The seed's code.
        mate: The code of another lane.
        key: A JAX key for this lane and step.
    """

    code: Code
    low: Code
    high: Code
    home: Code
    mate: Code
    noise: Draws
    layout: Layout
    walker: Walker | None = None
    unusual: Array | None = None

    @property
    def key(self) -> Array:
        assert isinstance(self.noise, Noise)
        return self.noise.key

    @functools.cached_property
    def vectors(self) -> list[Vector | None]:
        fields = zip(self.code, self.low, self.high, self.mate, self.layout.grids)
        return [
            None if parts[0] is None else Vector(*parts, self.noise.within(name))
            for name, parts in zip(Code._fields, fields)
        ]

    @functools.cached_property
    def blocks(self) -> list[Block | None]:
        """A random part of each vector. All mutators share it, as a lane keeps only one mutant."""
        blocks = [_block(vector) if vector else None for vector in self.vectors]
        if not all(blocks):
            return blocks
        side = self.noise.uniform("side")[..., None]
        joins = side < _FLOATS_BELOW, side > _INTS_ABOVE
        return [b and b._replace(chosen=b.chosen & join) for b, join in zip(blocks, joins)]

    def everywhere(self, change: Callable[[Vector], Array]) -> Code:
        return Code(*(vector and change(vector) for vector in self.vectors))

    def in_block(self, change: Callable[[Vector, Block], Array]) -> Code:
        where, pairs = self.noise.xp.where, zip(self.vectors, self.blocks)
        return Code(*(v and b and where(b.chosen, change(v, b), v.code) for v, b in pairs))


Mutator = Callable[[Mutation], Code]


@dataclasses.dataclass(frozen=True)
class BuiltInMutator:
    """A mutator that takes a batch of lanes, in NumPy or in JAX."""

    mutate: Mutator
    follows_gradient: bool = False

    def __call__(self, mutation: Mutation) -> Code:
        return self.mutate(mutation)


@dataclasses.dataclass(frozen=True, eq=False)
class Vector:
    """The floats or the integers of a `Mutation`."""

    code: Array
    low: Array
    high: Array
    mate: Array
    grid: Grid
    noise: Draws

    @property
    def shape(self) -> tuple[int]:
        """Of one lane."""
        return (self.code.shape[-1],)

    @functools.cached_property
    def span(self) -> Array:
        return span(self.low, self.high)

    @property
    def places(self) -> Array:
        return self.for_all(np.arange(*self.shape, dtype=np.int32))

    def for_all(self, row: np.ndarray) -> np.ndarray:
        return row.reshape((1,) * (self.code.ndim - 1) + row.shape)

    def each(self) -> Array:
        """A uniform draw for each element. Mutators share it too, so it is hashed only once."""
        return self.noise.uniform("each", self.shape)

    def drawn(self) -> Array:
        """A fresh draw of each element."""
        return draw_between(self.noise, self.low, self.high, self.grid.log_floor)

    def widths(self) -> Array:
        """Each element's range as it looks from the code: what `moved` scales a short step by."""
        linear, floor = self.span, self.grid.log_floor
        if floor is None:
            return linear
        logs = log_scale.slope(self.code, floor) * log_scale.width(self.low, self.high, floor)
        return self.noise.xp.where(floor > 0, logs, linear)

    def moved(self, widths: Array) -> Array:
        """The code moved by a share of each element's range. Integers round at random."""
        amount, floor = widths * self.span, self.grid.log_floor
        if floor is not None:
            step = widths * log_scale.width(self.low, self.high, floor)
            value = log_scale.moved(self.code, step, floor)
            if is_float(self.code):
                return self.noise.xp.where(floor > 0, value, self.code + amount)
            amount = self.noise.xp.where(floor > 0, value - self.code.astype(value.dtype), amount)
        if is_float(self.code):
            return self.code + amount
        whole = self.noise.xp.floor(amount + self.noise.uniform("rounding", self.shape))
        return shift(self.code, whole, self.low, self.high)


class Block(NamedTuple):
    chosen: Array
    leaf_start: Array
    leaf_size: Array
    row_size: Array


def _block(vector: Vector) -> Block:
    """One element, a run of rows, a column, a leaf, a sprinkling of elements, or everything."""
    noise, xp, (size,) = vector.noise, vector.noise.xp, vector.shape
    leaf = noise.below("leaf", len(vector.grid.leaf_size))
    start, leaf_size, row_size = (xp.asarray(field)[leaf] for field in vector.grid[:3])
    offset, kind = noise.below("pivot", leaf_size), noise.uniform("kind")

    rows = noise.log_uniform("rows", 1.0, leaf_size // row_size + 1).astype(np.int32)
    first = (offset // row_size - noise.below("lead", rows)) * row_size
    begin = xp.where(kind < _RUN, xp.maximum(first, 0), 0)
    end = xp.where(kind < _RUN, xp.minimum(first + rows * row_size, leaf_size), leaf_size)
    spans = (kind >= _SINGLE) & (kind < _LEAF)
    begin, end = start + xp.where(spans, begin, offset), start + xp.where(spans, end, offset + 1)
    column = xp.where((kind >= _RUN) & (kind < _COLUMN), offset % row_size, -1)[..., None]
    rate = noise.log_uniform("rate", 0.5 / size, _DENSEST) * (kind >= _LEAF)

    chosen = (vector.places >= begin[..., None]) & (vector.places < end[..., None])
    if vector.grid.columns.any():
        chosen &= (column < 0) | (vector.for_all(vector.grid.columns) == column)
    return Block(chosen | noise.chance("sprinkled", rate, (size,)), start, leaf_size, row_size)

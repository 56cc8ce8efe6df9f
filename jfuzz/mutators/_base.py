"""What a mutator gets, and the pieces that mutators share."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jfuzz._core.codes import Code, Grid, Layout, shift, span
from jfuzz._core.noise import Noise
from jfuzz._core.types import Array, is_float


@dataclasses.dataclass(frozen=True, eq=False)
class Mutation:
    """One lane's parent. A mutator returns a new `Code`, which is then put inside the domain.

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
    noise: Noise
    layout: Layout
    walker: Any = None

    @property
    def key(self) -> Array:
        return self.noise.key

    @functools.cached_property
    def vectors(self) -> list[Vector | None]:
        fields = zip(self.code, self.low, self.high, self.mate, self.layout.grids())
        return [
            None if parts[0] is None else Vector(*parts, self.noise.within(name))
            for name, parts in zip(Code._fields, fields)
        ]

    @functools.cached_property
    def blocks(self) -> list[Block | None]:
        """A random part of each vector. All mutators share it, as a lane keeps only one mutant."""
        blocks = [vector and _block(vector) for vector in self.vectors]
        if None in self.vectors:
            return blocks
        side = self.noise.uniform("side")
        joins = side < 0.7, side > 0.5
        return [b and b._replace(chosen=b.chosen & join) for b, join in zip(blocks, joins)]

    def everywhere(self, change: Callable[[Vector], Array]) -> Code:
        return Code(*(vector and change(vector) for vector in self.vectors))

    def in_block(self, change: Callable[[Vector, Block], Array]) -> Code:
        def changed(vector: Any, block: Any) -> Array:
            return jnp.where(block.chosen, change(vector, block), vector.code)

        return Code(*(v and changed(v, block) for v, block in zip(self.vectors, self.blocks)))


Mutator = Callable[[Mutation], Code]


class Vector(NamedTuple):
    """The floats or the integers of a `Mutation`."""

    code: Array
    low: Array
    high: Array
    mate: Array
    grid: Grid
    noise: Noise

    @property
    def columns(self) -> np.ndarray:
        leaves = zip(self.grid.leaf_size, self.grid.row_size)
        return np.concatenate([np.arange(size, dtype=np.int32) % row for size, row in leaves])

    def moved(self, widths: Array) -> Array:
        """The code moved by a share of each element's range. Integers round at random."""
        amount = widths.astype(span(self.low, self.high).dtype) * span(self.low, self.high)
        if is_float(self.code):
            return self.code + amount
        whole = jnp.floor(amount + self.noise.uniform("rounding", amount.shape))
        return shift(self.code, whole, self.low, self.high)


class Block(NamedTuple):
    chosen: Array
    leaf_start: Array
    leaf_size: Array
    row_size: Array


def _block(vector: Vector) -> Block:
    """One element, a run of rows, a column, a leaf, a sprinkling of elements, or everything."""
    noise, size = vector.noise, len(vector.code)
    leaf = noise.below("leaf", len(vector.grid.leaf_size))
    start, leaf_size, row_size = (jnp.asarray(field)[leaf] for field in vector.grid)
    offset = noise.below("pivot", leaf_size)
    kind = noise.uniform("kind")
    single, run, column, whole_leaf = kind < 0.25, kind < 0.55, kind < 0.62, kind < 0.7

    rows = noise.log_uniform("rows", 1.0, leaf_size / row_size + 1.0).astype(jnp.int32)
    first = (offset // row_size - noise.below("lead", rows)) * row_size
    begin = jnp.where(run, jnp.maximum(first, 0), 0)
    end = jnp.where(run, jnp.minimum(first + rows * row_size, leaf_size), leaf_size)
    position = np.arange(size, dtype=np.int32) - start
    in_leaf = (position >= begin) & (position < end)
    in_leaf &= run | ~column | (vector.columns == offset % row_size)
    sprinkled = noise.chance("sprinkled", noise.log_uniform("rate", 0.5 / size, 4.0), (size,))
    chosen = (position == offset) | (~single & jnp.where(whole_leaf, in_leaf, sprinkled))
    return Block(chosen, start, leaf_size, row_size)

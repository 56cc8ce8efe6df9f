"""Mutators that need no gradient."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from jfuzz._core.arrays import along, bitcast, either
from jfuzz._core.codes import Code, shift
from jfuzz._core.types import Array, InputError, is_float
from jfuzz._engine.mutation import Block, BuiltInMutator, Mutation, Mutator, Vector
from jfuzz.mutators._edits import with_text_edited, with_unusual_tokens

_FINEST = 1e-4  # Of the range. Finer steps are left to the gradient.
_COARSENESS = 0.7  # A power that leans the scales toward the larger ones.
_REDRAWN_FLOATS, _REDRAWN_INTS = 0.3, 0.8  # Integers are often labels, which have no neighbours.
_TEXT_EDITS = 0.8  # Of a block's mutants, those in which a text gets one edit in its place.
_PAIRS = 0.3  # Of those edits. A second token leads on from a text that no single one improves.

_SPECIAL = np.array([0, 0, 0, 0, 1, 1, -1, 2, 0.5], np.float32)  # Zero breaks the most code.
_LISTED, _POWERS = 0.6, 0.75  # Running shares of floats. The rest become tiny.
_LISTED_INTS, _POSITIVE = 0.7, 0.7
_UNUSUAL_TOKENS = 0.8  # The other special ids, such as 0 and 1, are often special tokens.
_WIDEST_POWER = 20  # Of two, which passes both ends of float16.

_ELEMENTS, _ROWS = 0.3, 0.6  # Running shares of copies. The rest come from another leaf.
_MIRRORED = 0.15  # Opposite values cancel as equal ones tie.

_LAST_PLACES = 1.5, 200.0
_FARTHEST_INT = 1.3  # So that about one integer in four moves by two.


def _in_block(change: Callable[[Vector, Block], Array]) -> Mutator:
    return BuiltInMutator(lambda m: with_text_edited(m, m.in_block(change), _TEXT_EDITS, _PAIRS))


def gaussian(*, sigma: float = 0.1) -> Mutator:
    """Adds Gaussian noise to every element. `sigma` is a share of the element's range.

    The default is TensorFuzz's 0.2 on [-1, 1]. Narrow integer ranges move now and then.
    Tokens get one substitution, insertion or deletion.
    """
    if not 0 < sigma < np.inf:
        raise InputError(f"sigma must be positive, not {sigma!r}.")

    def change(v: Vector) -> Array:
        return v.moved(float(sigma) * v.noise.normal("normal", v.shape))

    return BuiltInMutator(lambda mutation: with_text_edited(mutation, mutation.everywhere(change)))


def uniform() -> Mutator:
    """Draws a fresh input from the whole domain."""
    return BuiltInMutator(lambda m: m.everywhere(Vector.drawn))


def block_noise() -> Mutator:
    """Adds noise of any scale to a random block, or draws that block afresh.

    Tokens mostly get a substitution, an insertion or a deletion, or two.
    """

    def change(v: Vector, block: Block) -> Array:
        scale = v.noise.log_uniform("scale", _FINEST**_COARSENESS, 1.0)[..., None]
        nudged = v.moved(scale * (2 * v.each() - 1))
        share = _REDRAWN_FLOATS if is_float(v.code) else _REDRAWN_INTS
        redraws = v.noise.chance("redraw", share, (1,))
        return v.noise.xp.where(redraws, v.drawn(), nudged)

    return _in_block(change)


def bounds() -> Mutator:
    """Moves a random block to its bounds: all to the low one, all to the high one, or mixed."""

    def change(v: Vector, block: Block) -> Array:
        share = 3 * v.noise.uniform("high share", (1,)) - 1
        return v.noise.xp.where(v.each() < share, v.high, v.low)

    return _in_block(change)


def special_values() -> Mutator:
    """Sets a random block to 0, ±1, a half, a power of two, a tiny value or an unusual token."""

    def change(mutation: Mutation, v: Vector, block: Block) -> Array:
        noise, xp, kind = v.noise, v.noise.xp, v.noise.uniform("special kind")
        listed = xp.asarray(_SPECIAL)[noise.below("special", len(_SPECIAL))]
        sign = either(noise.chance("sign", _POSITIVE), 1, -1)
        if not is_float(v.code):
            power = (1 << noise.below("power", 31)) - noise.below("less", 2)
            power = power * sign.astype(np.int32)
            value = xp.where(kind < _LISTED_INTS, listed.astype(np.int32), power)
            value = value.astype(v.code.dtype)[..., None]
            return with_unusual_tokens(mutation, value, _UNUSUAL_TOKENS)
        power = xp.exp2(xp.floor((2 * noise.uniform("power") - 1) * _WIDEST_POWER))
        value = xp.where(kind < _LISTED, listed, sign * power).astype(v.code.dtype)
        tiny = v.code * noise.log_uniform("tiny", 1e-37, 1.0)[..., None]
        return xp.where((kind < _POWERS)[..., None], value[..., None], tiny)

    def mutate(mutation: Mutation) -> Code:
        mutant = mutation.in_block(functools.partial(change, mutation))
        return with_text_edited(mutation, mutant, _TEXT_EDITS / 2, _PAIRS)

    return BuiltInMutator(mutate)


def copies() -> Mutator:
    """Fills a random block with copies of one element, one row, or that place in another leaf."""

    def change(v: Vector, block: Block) -> Array:
        noise, xp, kind = v.noise, v.noise.xp, v.noise.uniform("copy kind", (1,))
        start, offset = block.leaf_start[..., None], noise.below("source", block.leaf_size, (1,))
        source = start + offset
        if v.grid.columns.any():
            row = source - offset % block.row_size[..., None] + v.for_all(v.grid.columns)
            source = xp.where(kind < _ELEMENTS, source, row)
        if len(v.grid.leaf_start) > 1:
            other = xp.asarray(v.grid.leaf_start)[noise.below("to", len(v.grid.leaf_start), (1,))]
            source = xp.where((kind < _ROWS) | (other == start), source, v.places + other - start)
        # A product, as the CPU's compiler can't vectorise a choice between two stored arrays.
        sign = either(noise.chance("mirror", _MIRRORED, (1,)), -1, 1).astype(v.code.dtype)
        return along(v.code, source) * sign

    return _in_block(change)


def crossover() -> Mutator:
    """Takes a random block from the input of another lane."""
    return _in_block(lambda v, block: v.mate)


def jitter() -> Mutator:
    """Moves a random block a little: floats by a few last bits, and integers by one or two.

    Tokens get an edit.
    """

    def change(v: Vector, block: Block) -> Array:
        xp, spread = v.noise.xp, 2 * v.each() - 1
        if not is_float(v.code):
            amount = xp.sign(spread) * xp.ceil(_FARTHEST_INT * abs(spread))
            return shift(v.code, amount, v.low, v.high)
        whole = np.dtype(f"i{v.code.dtype.itemsize}")
        places = xp.round(spread * v.noise.log_uniform("places", *_LAST_PLACES)[..., None])
        moved = bitcast(bitcast(v.code, whole) + places.astype(whole), v.code.dtype)
        return xp.where(v.code == 0, v.code, moved)

    return BuiltInMutator(lambda mutation: with_text_edited(mutation, mutation.in_block(change)))

"""Mutators that need no gradient."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.codes import shift
from jfuzz._core.types import Array, InputError, is_float
from jfuzz.domains._space import draw_between
from jfuzz.mutators._base import Block, Mutator, Vector
from jfuzz.mutators._edits import with_text_edited

_SPECIAL = np.array([0, 0, 0, 0, 1, 1, -1, 2, 0.5], np.float32)


def gaussian(*, sigma: float = 0.1) -> Mutator:
    """Gaussian noise on every element; `sigma` is a share of the element's range.

    The default is TensorFuzz's 0.2 on [-1, 1]. Narrow integer ranges move now and then.
    Tokens get one substitution, insertion or deletion.
    """
    if not 0 < sigma < np.inf:
        raise InputError(f"sigma must be positive, not {sigma!r}.")

    def change(v: Vector) -> Array:
        return v.moved(sigma * v.noise.normal("normal", v.code.shape))

    return lambda mutation: with_text_edited(mutation, mutation.everywhere(change))


def uniform() -> Mutator:
    """A fresh draw from the whole domain."""
    return lambda mutation: mutation.everywhere(lambda v: draw_between(v.noise, v.low, v.high))


def block_noise() -> Mutator:
    """Noise on a random block, at any scale, or a fresh draw of that block."""

    def change(v: Vector, block: Block) -> Array:
        scale = v.noise.log_uniform("scale", 1e-4, 1.0) ** 0.7
        nudged = v.moved(scale * (2 * v.noise.uniform("nudge", v.code.shape) - 1))
        redraws = v.noise.chance("redraw", 0.3 if is_float(v.code) else 0.8)
        return jnp.where(redraws, draw_between(v.noise, v.low, v.high), nudged)

    return lambda mutation: mutation.in_block(change)


def bounds() -> Mutator:
    """A random block goes to its bounds: all low, all high, or each its own way."""

    def change(v: Vector, block: Block) -> Array:
        share = jnp.clip(3 * v.noise.uniform("high share") - 1, 0, 1)
        return jnp.where(v.noise.chance("high", share, v.code.shape), v.high, v.low)

    return lambda mutation: mutation.in_block(change)


def special_values() -> Mutator:
    """A random block becomes 0, ±1, a half, a power of two, or tiny."""

    def change(v: Vector, block: Block) -> Array:
        noise, kind = v.noise, v.noise.uniform("special kind")
        value = jnp.asarray(_SPECIAL)[noise.below("special", len(_SPECIAL))]
        sign = jnp.where(noise.chance("sign", 0.7), 1.0, -1.0)
        if not is_float(v.code):
            power = jnp.left_shift(1, noise.below("power", 31)) - noise.below("less", 2)
            value = jnp.where(kind < 0.7, value.astype(jnp.int32), power * sign.astype(jnp.int32))
            return value.astype(v.code.dtype)
        power = jnp.exp2(jnp.floor(noise.uniform("power") * 40 - 20))
        value = jnp.where(kind < 0.6, value, sign * power).astype(v.code.dtype)
        return jnp.where(kind < 0.75, value, v.code * noise.log_uniform("tiny", 1e-38, 1.0))

    return lambda mutation: mutation.in_block(change)


def copies() -> Mutator:
    """A random block repeats one element, one row, or the same place in another leaf."""

    def change(v: Vector, block: Block) -> Array:
        noise, kind = v.noise, v.noise.uniform("copy kind")
        element = block.leaf_start + noise.below("source", block.leaf_size)
        row = element - (element - block.leaf_start) % block.row_size + v.columns
        other = jnp.asarray(v.grid.leaf_start)[noise.below("other", len(v.grid.leaf_start))]
        across = np.arange(len(v.code), dtype=np.int32) + other - block.leaf_start
        source = jnp.where(
            kind < 0.3, element, jnp.where((kind < 0.6) | (other == block.leaf_start), row, across)
        )
        copied = v.code.at[source].get(mode="clip")
        return jnp.where(noise.chance("mirror", 0.15), -copied, copied)

    return lambda mutation: mutation.in_block(change)


def crossover() -> Mutator:
    """A random block comes from another lane."""
    return lambda mutation: mutation.in_block(lambda v, block: v.mate)


def jitter() -> Mutator:
    """A random block moves by a few last bits; integers, by one or two; tokens, by an edit."""

    def change(v: Vector, block: Block) -> Array:
        spread = 2 * v.noise.uniform("nudge", v.code.shape) - 1
        if not is_float(v.code):
            return shift(v.code, jnp.sign(spread) * jnp.ceil(1.3 * abs(spread)), v.low, v.high)
        whole = np.dtype(f"i{v.code.dtype.itemsize}")
        places = jnp.round(spread * v.noise.log_uniform("places", 1.5, 200.0)).astype(whole)
        moved = lax.bitcast_convert_type(
            lax.bitcast_convert_type(v.code, whole) + places, v.code.dtype
        )
        return jnp.where(v.code == 0, v.code, moved)

    return lambda mutation: with_text_edited(mutation, mutation.in_block(change))

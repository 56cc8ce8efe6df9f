"""Mutators that follow a walker's gradient. They need the schedule of `guided()`."""

from __future__ import annotations

from collections.abc import Callable

import jax

from jfuzz._core.codes import Code
from jfuzz._core.types import Array, InputError
from jfuzz._engine.mutation import BuiltInMutator, Mutation, Mutator, Vector
from jfuzz._engine.walkers import TINY, Walker, dot, largest
from jfuzz.mutators._edits import with_tokens_swapped

_MOST_GAIN = 10.0  # Elements with a tenth of the steepest slope may take a whole step.
_SIGNS_ONLY = 1e6  # The gain of an attack, for which only the slope's signs count.
_OVERSHOOT = 1e-3, 1.5  # From only just across a linear margin to well beyond a curved one.
_LONGEST_NEWTON = 8  # In step sizes: a flat margin would throw the walker to a corner.


def _against(uphill: Callable[[Mutation, Walker], tuple[Code, Array]]) -> Mutator:
    """`uphill` gives a direction and a length, which make a share of each element's range."""

    def mutate(mutation: Mutation) -> Code:
        if mutation.walker is None:
            raise InputError("descent() and newton() need guided() with its own schedule.")
        direction, length = uphill(mutation, mutation.walker)
        moves = zip(mutation.vectors, direction)
        moved = Code(*(v and v.moved(-length[..., None] * move) for v, move in moves))
        return with_tokens_swapped(mutation, moved)

    return BuiltInMutator(mutate, follows_gradient=True)


def _unit(mutation: Mutation, slope: Code) -> tuple[Code, Array]:
    """The slope per width of each range, over its largest element; and that element.

    Elements that a bound stops are left out.
    """

    def free(g: Array, v: Vector) -> Array:
        moves = ((g > 0) & (v.code > v.low)) | ((g < 0) & (v.code < v.high))
        # Momentum adds up to several units, which mustn't overflow in the widest range.
        widths = mutation.noise.xp.minimum(v.widths(), 1 / TINY)
        return g * moves * widths.astype(g.dtype, copy=False)

    scaled = Code(*(v and free(g, v) for g, v in zip(slope, mutation.vectors)))
    steepest = mutation.noise.xp.maximum(largest(scaled), TINY)
    return jax.tree.map(lambda g: g * (1 / steepest)[..., None], scaled), steepest


def descent() -> Mutator:
    """Steps down the gradient of a margin, with momentum. It works only in `guided()`.

    The direction lies anywhere between that of the momentum and that of its signs.
    """

    def uphill(mutation: Mutation, walker: Walker) -> tuple[Code, Array]:
        xp, (unit, _) = mutation.noise.xp, _unit(mutation, walker.momentum)
        gain = mutation.noise.log_uniform("gain", 1.0, _MOST_GAIN)
        gain = xp.where(walker.attacks, _SIGNS_ONLY, gain)[..., None]
        return jax.tree.map(lambda u: xp.clip(gain * u, -1, 1), unit), walker.step_size

    return _against(uphill)


def newton() -> Mutator:
    """Steps to where the margin would be 0 if it were linear, or a little beyond.

    It works only in `guided()`.
    """

    def uphill(mutation: Mutation, walker: Walker) -> tuple[Code, Array]:
        xp, (unit, steepest) = mutation.noise.xp, _unit(mutation, walker.gradient)
        overshoot = 1 + mutation.noise.log_uniform("overshoot", *_OVERSHOOT)
        length = overshoot / (steepest * walker.steepness * xp.maximum(dot(unit, unit), 1))
        return unit, xp.minimum(length, _LONGEST_NEWTON * walker.step_size)

    return _against(uphill)

"""Walkers: one lane's descent toward an aim, while it holds the aims it has already reached."""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import numpy as np

from jfuzz._core.arrays import either
from jfuzz._core.codes import Code, Points
from jfuzz._core.types import Array, choose, namespace
from jfuzz._engine.goals import PROGRESS, Aim
from jfuzz._engine.tokens import no_swaps

AIMS = 3  # The last is the walker's own; the others are held.
TINY = 1e-30  # Keeps a division finite.
_TOLERANCE = 2.0  # A gradient step may lengthen the distance this much, to get past kinks.
_MOMENTUM = 0.8  # Attacks have none, as it made them weaker.
_GROWTH, _SHRINKAGE = 1.25, 0.55  # Of the step size, which so holds while 3 steps in 4 succeed.
_TURNED_BACK = -0.7  # The cosine between two gradients. Ordinary zigzags stay above it.
_STEP_SIZES = 1e-9, 1.0  # From below float32's precision to the whole range.


class Walker(NamedTuple):
    """`level` is the first of `aims` not met; `distance` and `gradient` belong to that one."""

    point: Points
    aims: Aim
    level: (
        Array  # -1 until its point has run. The gradient and the momentum mean nothing till then.
    )
    distance: Array
    gradient: Code  # Of the log distance, over its largest element.
    steepness: Array  # That element.
    momentum: Code
    step_size: Array
    mark: Array  # The own aim's distance at the last progress.
    stalled: Array  # Steps since then.
    patience: Array  # The walk ends when `stalled` passes this.
    through: Array  # Whether its gradient looks through rounding.
    attacks: Array  # Then `stalled` counts every step, and `patience` is the length of the walk.
    blur: Array  # Of kinks in an attack's gradient. Without any, it takes Newton's steps.
    swaps: Array | None = None  # For texts, as in `tokens.no_swaps`. They go with the gradient.


class Slope(NamedTuple):
    """What one execution says to its walker."""

    level: Array
    distance: Array
    gradient: Code
    steepness: Array
    swaps: Array | None


def no_aims(lanes: int) -> Aim:
    none = np.full((lanes, AIMS), -1, np.int32)
    return Aim(none, none, none, np.zeros((lanes, AIMS), bool))


def idle(points: Points, has_texts: bool = False) -> Walker:
    """Walkers that the schedule will restart."""
    xp, lanes = namespace(points.seed_index), len(points.seed_index)
    still = jax.tree.map(lambda a: xp.zeros(a.shape, np.float32), points.code)
    zero, unread = xp.zeros(lanes, np.float32), xp.full(lanes, -1, np.int32)
    return Walker(
        point=points,
        aims=jax.tree.map(xp.asarray, no_aims(lanes)),
        level=unread,
        distance=zero + np.inf,
        gradient=still,
        steepness=zero,
        momentum=still,
        step_size=zero,
        mark=zero + np.inf,
        stalled=unread + 1,
        patience=unread,
        through=zero == 0,
        attacks=zero != 0,
        blur=zero,
        swaps=no_swaps(zero) if has_texts else None,
    )


def restarted(walker: Walker, restarts: Array, **habits: Array | Aim | Points) -> Walker:
    """A new walk with these `habits`, in the lanes that `restarts` marks."""
    far, zero = np.float32(np.inf), np.float32(0)
    blank = {"level": np.int32(-1), "distance": far, "steepness": zero, "mark": far}
    new = {**blank, "stalled": np.int32(0), **habits}
    return walker._replace(**choose(restarts, new, {name: getattr(walker, name) for name in new}))


def arrived(walker: Walker) -> Array:
    return (walker.level == AIMS - 1) & (walker.distance == 0)


def has_swaps(walker: Walker) -> Array:
    return (
        np.False_ if walker.swaps is None else (walker.level >= 0) & (walker.swaps[..., 0, 0] >= 0)
    )


def largest(code: Code) -> Array:
    vectors = jax.tree.leaves(code)
    return functools.reduce(namespace(*vectors).maximum, [abs(a).max(-1) for a in vectors])


def dot(first: Code, second: Code) -> Array:
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second))
    return sum(namespace(a, b).einsum("...i,...i", a, b) for a, b in pairs)


def _turns_back(old: Code, new: Code) -> Array:
    return dot(old, new) < _TURNED_BACK * (dot(old, old) * dot(new, new)) ** 0.5


def advance(
    walker: Walker, candidate: Points, slope: Slope, by_gradient: Array, usable: Array
) -> Walker:
    """The walkers after trying their candidates."""
    xp, same = namespace(usable), slope.level == walker.level
    better = usable & xp.where(same, slope.distance < walker.distance, slope.level > walker.level)
    leeway = either(by_gradient & ~has_swaps(walker), _TOLERANCE, 1)
    tolerated = xp.where(same, slope.distance <= leeway * walker.distance, by_gradient)
    accepted = better | (usable & (tolerated | (walker.attacks & by_gradient)))

    # A rejected gradient step still tells which way the slope turns beyond the kink.
    learns = usable & (by_gradient | accepted)
    fade = xp.where(learns, either(walker.attacks, 0, _MOMENTUM), 1)
    kept, added = (fade * (walker.level >= 0))[:, None], learns.astype(np.float32)[:, None]
    momentum = jax.tree.map(
        lambda old, new: kept * old + added * new, walker.momentum, slope.gradient
    )
    flat = same & (slope.distance == walker.distance)
    growth = xp.where(by_gradient, either(better | flat, _GROWTH, _SHRINKAGE), 1)
    step_size = xp.minimum(xp.maximum(walker.step_size * growth, _STEP_SIZES[0]), _STEP_SIZES[1])
    left = 1 - walker.stalled.astype(np.float32) / (walker.patience + 1).astype(np.float32)
    step_size, blur = xp.where(walker.attacks, left, step_size), walker.blur
    if xp is not np or walker.attacks.any():
        # One that has jumped across a thin band goes on with Newton's steps, which are shorter.
        blur = xp.where(same & by_gradient & _turns_back(walker.gradient, slope.gradient), 0, blur)
        blur = xp.where(slope.steepness > 0, blur, 1)  # Only a blur can give it a slope again.

    own = xp.where(accepted & (slope.level == AIMS - 1), slope.distance, np.inf)
    progressed = (own < PROGRESS * walker.mark) & ~walker.attacks
    read = {"point": candidate, **slope._asdict()}
    return walker._replace(
        **choose(accepted, read, {name: getattr(walker, name) for name in read}),
        momentum=momentum,
        step_size=step_size,
        blur=blur,
        mark=xp.where(progressed, own, walker.mark),
        stalled=xp.where(progressed, 0, walker.stalled + 1),
    )

"""Walkers: one lane's descent toward an aim, while it holds the aims it has already reached."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.codes import Code, Points
from jfuzz._core.types import Array, choose
from jfuzz._engine.goals import PROGRESS, Aim

AIMS = 3  # The last is the walker's own; the others are held.
_TOLERANCE = 2.0  # A gradient step may lengthen the distance this much, to get past kinks.
_MOMENTUM = 0.8


class Walker(NamedTuple):
    """`level` is the first of `aims` not met; `distance` and `gradient` belong to that one."""

    point: Points
    aims: Aim
    level: Array
    distance: Array
    gradient: Code  # Of the log distance, per width of each element's range.
    momentum: Code
    step_size: Array
    mark: Array  # The own aim's distance at the last progress.
    stalled: Array  # Steps since then.
    patience: Array  # The walk ends when `stalled` passes this.
    through: Array  # Whether its gradient looks through rounding.
    charges: Array  # Whether it heads straight for a corner of the domain, as PGD does.


class Reading(NamedTuple):
    """What one execution says to its walker."""

    level: Array
    distance: Array
    gradient: Code


def begin(
    point: Points, aims: Aim, step_size: Any, patience: Any, through: Any, charges: Any
) -> Walker:
    still = jax.tree.map(lambda a: jnp.zeros(a.shape, jnp.float32), point.code)
    far, unread = jnp.float32(np.inf), jnp.int32(-1)
    size, limit = jnp.float32(step_size), jnp.int32(patience)
    habits = limit, through, charges
    return Walker(point, aims, unread, far, still, still, size, far, jnp.int32(0), *habits)


def idle(point: Points) -> Walker:
    """A walker that the schedule will restart."""
    none = jnp.full(AIMS, -1, jnp.int32)
    return begin(
        point,
        Aim(none, none, none, jnp.zeros(AIMS, bool)),
        0,
        -1,
        jnp.bool_(True),
        jnp.bool_(False),
    )


def arrived(walker: Walker) -> Array:
    return (walker.level == AIMS - 1) & (walker.distance == 0)


def largest(code: Code) -> Array:
    return jnp.stack([jnp.abs(a).max() for a in jax.tree.leaves(code)]).max()


def advance(
    walker: Walker, candidate: Points, reading: Reading, by_gradient: Array, usable: Array
) -> tuple[Walker, Array]:
    """The walker after trying `candidate`, and the reward for the mutator (NaN on a first step)."""
    same = reading.level == walker.level
    better = usable & jnp.where(
        same, reading.distance < walker.distance, reading.level > walker.level
    )
    leeway = jnp.where(by_gradient, _TOLERANCE, 1.0)
    tolerated = jnp.where(same, reading.distance <= leeway * walker.distance, by_gradient)
    accepted = better | (usable & tolerated)

    # A rejected gradient step still tells which way the slope turns beyond the kink.
    length = jnp.maximum(largest(reading.gradient), 1e-30)
    learns = usable & (by_gradient | accepted)
    momentum = jax.tree.map(
        lambda old, new: jnp.where(
            learns, jnp.where(walker.charges, 0.3, _MOMENTUM) * old + new / length, old
        ),
        walker.momentum,
        reading.gradient,
    )
    flat = same & (reading.distance == walker.distance)
    growth = jnp.where(better | flat, 1.25, 0.55)
    step_size = jnp.where(
        by_gradient, jnp.clip(walker.step_size * growth, 1e-9, 1), walker.step_size
    )

    own = jnp.where(accepted & (reading.level == AIMS - 1), reading.distance, np.inf)
    progressed = own < PROGRESS * walker.mark
    gain = jnp.where(accepted & same, jnp.log(walker.distance) - jnp.log(reading.distance), 0)
    reward = jnp.where(better, jnp.where(same, jnp.clip(10 * gain, 0, 1), 0.5), 0)
    old = walker.point, walker.level, walker.distance, walker.gradient
    point, level, distance, gradient = choose(accepted, (candidate, *reading), old)
    moved = walker._replace(
        point=point,
        level=level,
        distance=distance,
        gradient=gradient,
        momentum=momentum,
        step_size=step_size,
        mark=jnp.where(progressed, own, walker.mark),
        stalled=jnp.where(progressed, 0, walker.stalled + 1),
    )
    return moved, jnp.where(walker.level < 0, np.nan, reward)

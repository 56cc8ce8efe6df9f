"""The schedule of `worst_error`: each lane keeps its worst input, and the worst ones breed.

A rounding error is noise under a smooth envelope. Fresh draws find where the envelope is high, and
small moves draw the noise again there. Moving a few elements keeps the others' unlucky roundings.
The remaining lanes do guided search, whose gradients matter more the larger the input is.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from jfuzz._core.codes import Code
from jfuzz._core.types import Array, choose, is_float, take
from jfuzz._engine import walkers
from jfuzz._engine.goals import Aim
from jfuzz._engine.lane import ANYWHERE, Lane, Plan
from jfuzz._engine.mutation import Block, BuiltInMutator, Mutation, Mutator, Vector
from jfuzz._engine.strategy import Strategy
from jfuzz.schedules._guided import guided

_SMALL_CODE = 16  # Elements.
_GUIDED_EVERY = {True: 8, False: 2}  # One lane in so many, for a small code and for a larger one.
_FRESH = {True: 0.45, False: 0.1}  # Of the other lanes' steps.
# A parent is the best of a few lanes nearby. Rivals from all lanes would leave one hill too soon.
_CONTESTANTS, _REACH = 4, 2
_FROM_CHAMPION = 0.25  # Of the lanes, those whose parent is the best input yet.
_SCALES = 1e-6, 0.5  # Of a move: from a few last bits to much of the range.
_NEAR_POWERS = 0.1  # Moves to about a power of two, where the size of a last place doubles.
_BY_MAGNITUDE = 0.3  # Moves that scale with the element, which reach small values in a wide range.


def climbing(mutators: Sequence[Mutator]) -> Strategy:
    """`mutators` are those of guided search."""
    plan = functools.partial(_plan, len(mutators))
    schedule = dataclasses.replace(guided(uses_corpus=False), plan=plan)
    return Strategy(
        "climbing", [*mutators, BuiltInMutator(_nearby)], schedule, needs_last_bits=True
    )


def _nearby(mutation: Mutation) -> Code:
    def change(v: Vector, block: Block) -> Array:
        step = v.noise.log_uniform("reach", *_SCALES)[..., None] * (2 * v.each() - 1)
        if not is_float(v.code):
            return v.moved(v.noise.xp.sign(step) * v.noise.xp.sqrt(abs(step)))
        xp, kind = v.noise.xp, v.noise.uniform("move", (1,))
        exponent = xp.log2(xp.maximum(abs(v.code), walkers.TINY)) + 2 * kind / _NEAR_POWERS - 1
        power = xp.sign(v.code) * xp.exp2(xp.round(exponent))
        scaled = xp.where(kind < _NEAR_POWERS, power, v.code) * (1 + 2 * step)
        return xp.where(kind < _NEAR_POWERS + _BY_MAGNITUDE, scaled, v.moved(step))

    return mutation.in_block(change)


def _plan(nearby: int, lane: Lane) -> Plan:
    assert lane.guidance
    noise, xp, (old, goals, table, *_) = lane.noise.within("climb"), lane.noise.xp, lane.guidance
    is_small, goal = lane.layout.size <= _SMALL_CODE, int(table.own.argmax())
    climbs = (old.aims.goal[:, -1] == goal) & (old.level == walkers.AIMS - 1)
    distance = xp.where(climbs, old.distance, np.inf)

    offsets = noise.below("rivals", 2 * _REACH + 1, (_CONTESTANTS,)) - _REACH
    rivals = (lane.number[:, None] + offsets) % lane.batch_size
    count = noise.log_uniform("contestants", 1.0, _CONTESTANTS + 1.0)[:, None]
    marks = xp.where(np.arange(1, _CONTESTANTS + 1)[None] <= count, distance[rivals], np.inf)
    winner = xp.take_along_axis(rivals, marks.argmin(1)[:, None], 1)[:, 0]
    follows = (lane.number < _FROM_CHAMPION * lane.batch_size) & (goals.distance[goal] < np.inf)
    champion = take(goals.champion, xp.full(lane.batch_size, goal, np.int32))
    parent = choose(follows, champion, take(old.point, winner))
    is_fresh = noise.chance("fresh", _FRESH[is_small])
    parent = choose(is_fresh, lane.seed(), parent)

    none = walkers.no_aims(lane.batch_size)
    aims = Aim(np.where(np.arange(walkers.AIMS) == walkers.AIMS - 1, goal, none.goal), *none[1:])
    own = Plan(
        parent,
        xp.where(is_fresh, np.int32(ANYWHERE), np.int32(nearby)),
        walkers.restarted(old, ~climbs, aims=aims),
    )
    is_guided = lane.number % _GUIDED_EVERY[is_small] == 0
    return choose(is_guided, guided(uses_corpus=False)(lane), own)

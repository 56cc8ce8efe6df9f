"""Guided search for a host function, which has no gradient and allows few executions.

A lane either mutates a goal's champion or explores: it draws uniformly, or mutates a seed or an
input whose output was novel. A champion that stalls is retired, so the search starts afresh.
"""

from __future__ import annotations

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.codes import Code
from jfuzz._core.types import Array, PyTree, choose, is_float, take
from jfuzz._engine import walkers
from jfuzz._engine.coverage import Observation
from jfuzz._engine.goals import Aim, Goals
from jfuzz._engine.lane import ANYWHERE, BuiltInSchedule, Lane, Plan, Standing
from jfuzz._engine.mutation import Block, BuiltInMutator, Mutation, Vector
from jfuzz._engine.strategy import Strategy
from jfuzz.coverage._base import by_margins
from jfuzz.mutators._edits import with_text_edited

_EXPLORERS = {True: 0.25, False: 0.9}  # Of the lanes, with a margin to follow and without.
_FIRST_EXPLORERS, _FIRST_STEPS = 0.8, 8  # A few draws choose a better basin than the seed's.
_DRAWS, _FROM_CORPUS = 0.4, 0.75  # Of the explorers; and of the other explorers.
_NEARBY = 0.6, 0.4  # Of the champions' mutants, and of others'. All mutators share the rest.
_REACH = 0.003, 0.4  # Of each element's range.
_EVERYWHERE = 0.3  # Of the nearby moves, those of all elements, as a slanted valley needs.
_SHARPNESS = 2  # The power by which closeness ranks the goals.


# A champion is given up after so many idle executions for each element, up to a most, and so many
# more for each step.
_RETIREMENT = 4.0, 200.0, 0.5


def without_gradients(strategy: Strategy, has_margins: bool) -> Strategy:
    """What stands for `guided()`, with its options. Other strategies need no gradient anyway."""
    if not strategy.is_guided:
        return strategy
    plain = strategy.plain_mutators
    plan = functools.partial(_plan, _EXPLORERS[has_margins])
    is_default = any(strategy.follows_gradient)
    return dataclasses.replace(
        strategy,
        mutators=[BuiltInMutator(_nearby), *plain] if is_default else plain,
        schedule=BuiltInSchedule(plan, is_guided=True, stale=_stale),
        coverage=_output if strategy.coverage is by_margins else strategy.coverage,
    )


def _stale(goals: Goals, standing: Standing) -> Array:
    per_element, most, per_step = _RETIREMENT
    limit = min(per_element * standing.layout.size, most) + per_step * standing.step
    return ~standing.seeds.is_open[goals.champion.seed_index] | (goals.idle > limit)


def _output(seen: Observation) -> PyTree:
    """On a log scale, or huge values would be all that is novel. Without any, the input."""
    leaves = [a for a in jax.tree.leaves(seen.output) if a.size]
    parts = [jnp.abs(a) if jnp.iscomplexobj(a) else a.astype(float) for a in leaves]
    return [jnp.arcsinh(a) for a in parts] or seen.input


def _nearby(mutation: Mutation) -> Code:
    def moved(v: Vector) -> Array:
        reach = v.noise.log_uniform("reach", *_REACH)[..., None]
        return v.moved(reach * v.noise.normal("normal", v.shape))

    def in_block(v: Vector, block: Block) -> Array:
        return moved(v) if is_float(v.code) else v.drawn()

    everywhere = mutation.noise.chance("everywhere", _EVERYWHERE)
    mutant = choose(everywhere, mutation.everywhere(moved), mutation.in_block(in_block))
    return with_text_edited(mutation, mutant)


def _plan(explorers: float, lane: Lane) -> Plan:
    assert lane.guidance
    noise, xp, (old, goals, table, mutators, _) = lane.noise, lane.noise.xp, lane.guidance
    distance = xp.clip(goals.distance, walkers.TINY, 1 / walkers.TINY)
    distance = xp.where(goals.distance > 0, distance, 1 / walkers.TINY)
    closeness = (distance.min() / distance) ** _SHARPNESS
    goal = noise.weighted("goal", table.weights * (closeness + 1 / table.size))

    share = xp.where(lane.step < _FIRST_STEPS, max(_FIRST_EXPLORERS, explorers), explorers)
    follows = (noise.uniform("explores") >= share) & (goals.distance[goal] < np.inf)
    # Ages are drawn on a log scale, since the newest entries have got the furthest.
    age = noise.log_uniform("age", 1.0, lane.corpus_size + 1.0).astype(np.int32) - 1
    entry = lane.entry(xp.where(noise.chance("corpus", _FROM_CORPUS), age, lane.corpus_size))
    draws = ~follows & noise.chance("draws", _DRAWS)
    parent = choose(follows, lane.or_seed(take(goals.champion, goal)), entry)
    parent = choose(draws, lane.seed(), parent)

    mutator = noise.below("mutator", len(mutators))
    mutator = xp.where(noise.uniform("nearby") < xp.where(follows, *_NEARBY), 0, mutator)
    none = walkers.no_aims(lane.batch_size)
    is_own = np.arange(walkers.AIMS) == walkers.AIMS - 1
    aims = Aim(xp.where(is_own[None], goal[:, None], none.goal), *none[1:])
    # The corpus holds the retired champions, whose mutants would undo every fresh start.
    competes = follows | draws | lane.layout.is_mostly_text
    aims = aims._replace(goal=xp.where(competes[:, None], aims.goal, -1))
    walker = walkers.restarted(old, xp.ones(lane.batch_size, bool), aims=aims)
    return Plan(parent, xp.where(draws, np.int32(ANYWHERE), mutator), walker)

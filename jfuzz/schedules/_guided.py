"""The schedule of guided search. Each lane is a follower, an explorer or a walker.

A follower mutates a goal's champion once, an explorer a seed or a corpus entry, unless it draws
uniformly. A walker descends one margin until it stalls. If it crosses the margin without a
failure, it holds it and takes on another, which is how conjunctions are found.

Where every seed is to fail, what one seed teaches is of little use to the next. Most lanes then
start as chargers: walkers that take the seeds in turn, and descend the objective's own margin.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.codes import Points
from jfuzz._core.types import Array, choose, take
from jfuzz._engine import walkers
from jfuzz._engine.goals import Aim
from jfuzz.schedules._base import Lane, Plan, scattered

_FOLLOWERS = 0.25
_EXPLORERS, _LATE_EXPLORERS = 0.15, 0.5  # A fault that is still unfound may have no margin at all.
_LATE_STEP = 16_000
_IDLE_SCALE = 200.0  # Executions without progress that halve a goal's share.
_CHARGERS, _LATE_CHARGERS = 0.9, 0.4
_CHARGE = 100.0  # Executions per open seed, over which the share of chargers falls by half.


@dataclasses.dataclass(frozen=True)
class Guided:
    """The switches, which may be traced, exist to measure what each part contributes."""

    adapts: Any = True
    holds: Any = True
    follows: Any = True
    mutators: Any = True  # One for all, or one each.

    def __call__(self, lane: Lane) -> Plan:
        noise, goals, old = lane.noise, lane.goals, lane.walker
        place = (lane.number + 0.5) / lane.batch_size
        chargers = _chargers(lane)
        charger, place = place > 1 - chargers, place / (1 - chargers)
        follower = place < _FOLLOWERS * self.follows
        lateness = jnp.minimum(lane.step / _LATE_STEP, 1)
        explorers = _EXPLORERS + lateness * (_LATE_EXPLORERS - _EXPLORERS)
        explorer = ~follower & (place < _FOLLOWERS * self.follows + explorers)
        walks = ~follower & ~explorer

        goal = noise.weighted("goal", self._goal_weights(lane))
        if lane.per_seed:
            own = noise.weighted("own goal", self._goal_weights(lane) * lane.goal_table.own)
            goal = jnp.where(charger, jnp.asarray(lane.goal_table.hazard_of)[own], goal)
        rarity = jnp.where(goals.hits > 0, lane.goal_table.weights / jnp.sqrt(goals.hits + 10), 0)
        crossed = noise.weighted("crossed", rarity)
        source = jnp.where(charger, 0.5, noise.uniform("source"))
        from_crossed = walks & (source < 0.25) & (goals.hits[crossed] > 0) & self.holds
        from_champion = (follower | (walks & (source > 0.9))) & (goals.distance[goal] < np.inf)
        champion = take(goals.champion, jnp.where(from_crossed, crossed, goal))
        explored = lane.entry(noise.below("age", 2 * lane.corpus_size))
        samples = explorer & (source < 0.2 + 0.6 * lateness)
        explored = choose(samples, lane.anywhere(), explored)
        start = lane.or_seed(choose(from_crossed | from_champion, champion, explored))
        aim = _aim(lane, goal)
        if lane.per_seed:
            start, aim = choose(charger, _charge(lane, aim), (start, aim))

        alive = walks & (old.patience >= 0) & lane.seeds.is_open[old.point.seed_index]
        chains = alive & walkers.arrived(old) & noise.chance("chain", 0.8 * self.holds)
        goes_on = alive & ~walkers.arrived(old) & (old.stalled <= old.patience)
        nothing = walkers.idle(start).aims
        held = nothing._replace(goal=nothing.goal.at[-1].set(jnp.where(from_crossed, crossed, -1)))
        held = choose(chains, old.aims._replace(edge=nothing.edge), held)
        aims = jax.tree.map(lambda a, new: jnp.append(a[1:], new), held, aim)
        patience = noise.log_uniform("patience", 8.0, 16 + 4 * jnp.sqrt(lane.step))
        new = walkers.begin(
            choose(chains, old.point, start),
            aims,
            step_size=noise.log_uniform("step size", jnp.where(charger, 0.2, 0.03), 0.7),
            patience=jnp.where(charger, patience / 6, patience),
            through=noise.chance("through", 0.85),
            charges=charger,
        )
        walker = choose(goes_on, old, new)
        stays = samples | walks & ~goes_on & (
            chains | from_crossed | charger | noise.chance("stay", 0.5)
        )
        return Plan(
            walker.point, jnp.where(stays, -1, self._mutator(lane, walker, goes_on)), walker
        )

    def _goal_weights(self, lane: Lane) -> Array:
        weights, goals = jnp.asarray(lane.goal_table.weights), lane.goals
        adapted = weights * jnp.where(goals.hits > 0, 0.3, 1.0) / (1 + goals.idle / _IDLE_SCALE)
        return jnp.where(self.adapts, adapted, weights)

    def _mutator(self, lane: Lane, walker: walkers.Walker, goes_on: Array) -> Array:
        by_gradient = np.array(lane.follows_gradient)
        hope = np.where(by_gradient, 3.0, 0.1).astype(np.float32)
        goal = walker.aims.goal[-1]
        rates = (lane.goals.reward[goal] + hope) / (lane.goals.tries[goal] + 5) + hope / 30
        rates = jnp.where(goes_on & self.adapts, rates, hope) * self.mutators
        rates = jnp.where(walker.charges & by_gradient & (walker.stalled == 0), 30 * rates, rates)
        sloped = walkers.largest(walker.gradient) > 0
        return lane.noise.weighted("mutator", jnp.where(by_gradient & ~sloped, 0, rates))


def _chargers(lane: Lane) -> Array:
    if not (lane.per_seed and lane.goal_table.own.any() and any(lane.follows_gradient)):
        return jnp.float32(0)
    return _CHARGERS + (_LATE_CHARGERS - _CHARGERS) * _experience(lane)


def _experience(lane: Lane) -> Array:
    """Grows from 0 to 1 with the executions that each seed has had."""
    spent = jnp.float32(lane.step) * lane.batch_size / len(lane.seeds.order)
    return spent / (spent + _CHARGE)


def _charge(lane: Lane, aim: Aim) -> tuple[Points, Aim]:
    """At first from the seed to the nearest failure. Hard seeds get other starts and aims."""
    seed, experience = _next_seed(lane), _experience(lane)
    nearest = aim._replace(row=jnp.int32(-1), column=jnp.int32(-1))
    return (
        choose(lane.noise.chance("afresh", 0.8 * experience), scattered(lane, seed), seed),
        choose(lane.noise.chance("narrow", experience), aim, nearest),
    )


def _next_seed(lane: Lane) -> Points:
    """Lanes take different seeds, where a random pick would leave a third of them out."""
    turn = (lane.step // 4 * lane.batch_size + lane.number) % lane.seeds.size
    index = lane.seeds.order[turn]
    return Points(take(lane.regions.home, index), index, index)


def _aim(lane: Lane, goal: Array) -> Aim:
    """The whole goal, or the part of it around an element that was seldom crossed."""
    noise, table = lane.noise, lane.goal_table
    start, rows, columns = (
        jnp.asarray(a[table.hazard_of])[goal] for a in (table.starts, table.rows, table.columns)
    )
    elements = noise.below("elements", rows * columns, (3,))
    crossings = lane.goals.crossings[start + elements]
    row, column = jnp.divmod(elements[crossings.argmin()], columns)
    kind, every = noise.uniform("focus"), goal >= table.hazards
    one = kind < jnp.where(lane.goals.hits[goal] > 0, 0.8, 0.4)
    return Aim(
        goal,
        jnp.where(jnp.where(every, kind < 0.3, one), row, -1),
        jnp.where(jnp.where(every, kind > 0.7, one), column, -1),
        ~every & (lane.goals.hits[goal] > 0) & noise.chance("edge", 0.25),
    )

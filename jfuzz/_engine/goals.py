"""Goals: the margins that walkers descend, and what the search has learnt about each.

A hazard is a table of margins. It gives the goal "cross any element" and, if it has several,
"cross them all". An `Aim` narrows a goal to a row, a column or one element.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.arrays import add_at, put
from jfuzz._core.codes import Points
from jfuzz._core.types import Array, choose, namespace

PROGRESS = 0.99  # A distance must fall to this share of its last mark to count as progress.
HISTORY = 64  # Records are kept at each half power of two steps.
_ALL_SHARE = 0.4  # Of a hazard's weight, for crossing all its elements: fewer faults need that.
_WIDTHS = (1, 16, 32, 64, 256)  # Tables are padded to these, so that a few reductions serve all.


class Aim(NamedTuple):
    """A `row` or `column` of -1 means all. With `edge`, the aim is a margin of exactly 0."""

    goal: Array
    row: Array
    column: Array
    edge: Array


class GoalTable:
    """The fixed layout of all margins in one vector. Goal `h` is hazard `h`'s "any"."""

    def __init__(
        self,
        shapes: Sequence[tuple[int, ...]],
        weights: Sequence[float],
        own: Sequence[bool],
        harmful: Sequence[bool],
    ) -> None:
        """`own` marks the margins of objectives, where the others are the function's hazards."""
        self.harmful = np.array(harmful, bool)
        self.rows, self.columns = np.array(shapes, np.int32).T
        sizes = self.rows * self.columns
        self.widths = np.array([next(w for w in _WIDTHS if w >= size) for size in sizes], np.int32)
        self.order = np.argsort(self.widths, kind="stable")
        self.starts = np.zeros(len(sizes), np.int32)
        self.starts[self.order] = np.cumsum(self.widths[self.order]) - self.widths[self.order]
        self.hazard_at = np.repeat(self.order, self.widths[self.order]).astype(np.int32)
        within = np.arange(len(self.hazard_at), dtype=np.int32) - self.starts[self.hazard_at]
        self.row_at, self.column_at = np.divmod(within, self.columns[self.hazard_at])
        self.hazards = len(sizes)
        self.hazard_of = np.r_[: self.hazards, np.flatnonzero(sizes > 1)].astype(np.int32)
        self.size = len(self.hazard_of)
        all_goal = np.where(sizes > 1, self.hazards - 1 + np.cumsum(sizes > 1), self.size)
        self.all_goal_at = all_goal[self.hazard_at].astype(np.int32)
        share = np.where(np.arange(self.size) < self.hazards, 1, _ALL_SHARE)
        self.weights = np.float32(np.asarray(weights)[self.hazard_of] * share)
        self.own = np.isin(np.arange(self.size), np.flatnonzero(own))

    def pack(self, tables: Sequence[Array]) -> Array:
        parts = []
        for hazard in self.order:
            padding = np.full(self.widths[hazard] - tables[hazard].size, np.inf, np.float32)
            parts += [tables[hazard].ravel(), *([padding] if len(padding) else [])]
        return jnp.concatenate(parts)

    def distances(self, margins: Array) -> Array:
        """Each goal's distance, which is 0 once it is crossed."""
        least, totals, start = [], [], 0
        for width, count in zip(*np.unique(self.widths, return_counts=True)):
            block = jnp.maximum(margins[start : start + width * count], 0).reshape(count, width)
            least.append(block.min(1))
            totals.append(jnp.where(block < np.inf, block, 0).sum(1))
            start += width * count
        place = np.argsort(self.order)[self.hazard_of]
        place[self.hazards :] += self.hazards
        return jnp.concatenate([*least, *totals])[place]

    def distance(self, margins: Array, aim: Aim) -> Array:
        """To one aim. No goal (-1) is at 0."""
        chosen, lengths = self._within(margins, aim)
        least = jnp.where(chosen, lengths, np.inf).min()
        every = (aim.goal >= self.hazards) & (least < np.inf)
        distance = jnp.where(every, jnp.where(chosen, lengths, 0).sum(), least)
        return jnp.where(aim.goal < 0, 0, distance)

    def slope(self, margins: Array, aim: Aim, distance: Array) -> Array:
        """The derivative of that distance for each margin."""
        chosen, lengths = self._within(margins, aim)
        counts = chosen & (lengths > 0) & ((aim.goal >= self.hazards) | (lengths == distance))
        return jnp.where(counts, jnp.sign(margins), 0)

    def _within(self, margins: Array, aim: Aim) -> tuple[Array, Array]:
        """Which margins belong to an aim, and how far each is from it."""
        chosen = (self.hazard_at == aim.goal) | (self.all_goal_at == aim.goal)
        chosen &= (aim.row < 0) | (self.row_at == aim.row)
        chosen &= (aim.column < 0) | (self.column_at == aim.column)
        lengths = jnp.where(aim.edge, jnp.abs(margins), jnp.maximum(margins, 0))
        return chosen & (margins < np.inf), lengths


class Goals(NamedTuple):
    """Per goal, unless noted."""

    champion: Points  # The passing input that came closest.
    distance: Array  # The champion's.
    mark: Array  # The distance at the last progress.
    idle: Array  # Executions spent on it since then.
    hits: Array  # Passing inputs that crossed it.
    crossings: Array  # Per margin.
    times_crossed: Array  # Per hazard, by any input.
    history: Array  # Per half power of two steps and hazard, the least distance yet.
    record: Array  # Per hazard.


def start(table: GoalTable, seed: Points) -> Goals:
    xp = namespace(seed.seed_index)

    def full(value: float, *shape: int) -> Array:
        return xp.full(shape, value, np.float32)

    return Goals(
        champion=jax.tree.map(lambda a: xp.broadcast_to(a, (table.size, *a.shape)), seed),
        distance=full(np.inf, table.size),
        mark=full(np.inf, table.size),
        idle=full(0, table.size),
        hits=full(0, table.size),
        crossings=full(0, len(table.hazard_at)),
        times_crossed=full(0, table.hazards),
        history=full(np.inf, HISTORY, table.hazards),
        record=full(np.inf, table.hazards),
    )


def _history_row(steps: Array) -> Array:
    """The row of `Goals.history` that is written once `steps` steps are done."""
    xp = namespace(steps)
    return xp.ceil(2 * xp.log2(steps.astype(np.float32)) - 1e-4).astype(np.int32)


def crown(
    goals: Goals,
    pick: Callable[[Array], Points],
    distances: Array,
    crossed: Array,
    passed: Array,
    step: Array,
) -> Goals:
    """Takes in the batch that `pick` indexes.

    A tie replaces the champion, which so drifts across plateaus.
    """
    xp = namespace(distances)
    eligible = xp.where(passed[:, None], distances, np.inf)
    best = eligible.min(0)
    wins = (best <= goals.distance) & (best < np.inf)
    progressed = best < PROGRESS * goals.mark
    to_hazards = distances[:, : len(goals.record)]
    record = xp.minimum(goals.record, to_hazards.min(0))
    return Goals(
        champion=choose(wins, pick(eligible.argmin(0)), goals.champion),
        distance=xp.minimum(best, goals.distance),
        mark=xp.where(progressed, best, goals.mark),
        idle=xp.where(progressed, goals.idle / 2, goals.idle),
        hits=goals.hits + (eligible == 0).sum(0, dtype=np.float32),
        crossings=goals.crossings + crossed.sum(0, dtype=np.float32),
        times_crossed=goals.times_crossed + (to_hazards == 0).sum(0, dtype=np.float32),
        history=put(goals.history, _history_row(step + 1), record),
        record=record,
    )


def charge(goals: Goals, goal: Array, spent: Array) -> Goals:
    """Books what each lane has `spent` to its goal."""
    return goals._replace(idle=namespace(spent).maximum(add_at(goals.idle, goal, spent), 0))


def retire(goals: Goals, stale: Array) -> Goals:
    """Forgets the champions of those goals, so that the next inputs start afresh."""
    xp = namespace(stale)
    distance, mark = (xp.where(stale, np.inf, a) for a in (goals.distance, goals.mark))
    return goals._replace(distance=distance, mark=mark, idle=xp.where(stale, 0, goals.idle))


def signatures(goals: Goals, table: GoalTable, distances: Array) -> Array:
    """Tells faults apart: for each lane, the rarest harmful hazard crossed, and how many were."""
    crossed = (distances[:, : table.hazards] == 0) & table.harmful[None]
    rarest = namespace(crossed).where(crossed, goals.times_crossed[None], np.inf).argmin(1)
    return (rarest + table.hazards * crossed.sum(1)).astype(np.uint32)


def hazard_in(table: GoalTable, signature: int) -> int | None:
    crossed, rarest = divmod(signature, table.hazards)
    return rarest if crossed else None

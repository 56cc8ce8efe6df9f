"""Sweeps: many mutants of a guided search's lanes, run with no margins and no gradient.

Once no goal has come closer for a long time, a fault that is left probably has no margin that leads
to it. Only more inputs can find that, and a sweep tries about ten for the price of a guided one.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from jfuzz._core.codes import Points
from jfuzz._core.types import Array
from jfuzz._engine.engine import Engine, origins_of
from jfuzz._engine.execute import Executor
from jfuzz._engine.lane import BuiltInSchedule
from jfuzz._engine.propose import propose
from jfuzz._engine.state import State
from jfuzz._engine.strategy import Strategy

PER_GUIDED_EXECUTION = 31  # The guided steps between sweeps then keep about a fifth of the time.
# Idle executions for each unit of the goals' weight, which the fault suite's slowest findings stay
# within; and the fewest.
_PATIENCE, _LEAST_PATIENCE = 4096, 2048
_USUAL_LANES = 64  # That those numbers are for. A descent takes as many steps with more.


class Swept(NamedTuple):
    """The last batch of a sweep, and what came before it."""

    batches: Array  # The number of the next one.
    points: Points
    failed: Array  # Per lane and objective.
    cut_off: Array  # In all of them.


class Sweeper:
    def __init__(self, engine: Engine, first_lanes: int) -> None:
        self.engine, self._executor = engine, Executor(engine.probe, engine.space, None, None)
        strategy, self._width = engine.strategy, max(first_lanes / _USUAL_LANES, 1)
        self._mutators = strategy.plain_mutators
        # The others have a use for every gradient: to break each seed, or to climb an error.
        seeks_faults = not (engine.per_seed or strategy.needs_last_bits)
        self.is_wanted = bool(engine.guide and self._mutators and seeks_faults)

    @property
    def patience(self) -> float:
        assert self.engine.guide
        weight = float(self.engine.guide.table.weights.sum())
        return max(_PATIENCE * weight, _LEAST_PATIENCE) * self._width

    def is_due(self, state: State) -> bool:
        return bool(state.goals and np.asarray(state.goals.idle).sum() >= self.patience)

    def parents(self, state: State, lanes: int) -> State:
        """The little of the state that `sweep` reads."""
        unread = dict.fromkeys(["goals", "corpus", "suspects", "totals"])
        return state._replace(lanes=state.points, **unread).with_width(lanes)  # type: ignore[arg-type]

    def sweep(self, arrays: list[Array], parents: State, first: Array, end: Array) -> Swept:
        """The batches from `first` to `end`, or to the first in which an input fails."""
        strategy = Strategy("sweep", self._mutators, BuiltInSchedule(lambda lane: lane.previous))
        setup = self.engine.setup._replace(strategy=strategy, table=None)

        def goes_on(swept: Swept) -> Array:
            return (swept.batches < end) & ~swept.failed.any()

        def run(swept: Swept) -> Swept:
            # Another key, so that a batch doesn't draw the numbers of the step with its number.
            points = propose(setup, parents._replace(key=~parents.key, step=swept.batches)).points
            batch = self._executor.batch(origins_of(parents), points)
            reading = self._executor.execute(arrays, parents.fuel, batch)
            cut_off = swept.cut_off + (reading.fuel <= 0).sum(dtype=np.float32)
            points = points._replace(code=reading.code or points.code)
            return Swept(swept.batches + 1, points, reading.failed, cut_off)

        passed = jax.numpy.zeros((parents.width, len(self.engine.objectives)), bool)
        return lax.while_loop(goes_on, run, Swept(first, parents.points, passed, np.float32(0)))

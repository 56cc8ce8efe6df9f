"""The three parts put together: a first state, a step, and steps until the host has work.

Each function takes `execute`, and works in the library of the arrays that it is given. With NumPy
arrays and a compiled `execute` it runs at once, and with traced ones it makes a single program.
"""

from __future__ import annotations

import functools

import jax
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jfuzz._core import compiling, examples
from jfuzz._core.arrays import loop
from jfuzz._core.codes import Points, Region
from jfuzz._core.sharding import Placement, host_copy
from jfuzz._core.types import Array, PyTree, namespace, take
from jfuzz._engine import attacks, corpus, goals, suspects, walkers
from jfuzz._engine.execute import Batch, Execute, Executor, Origins, Reading
from jfuzz._engine.lane import open_seeds
from jfuzz._engine.propose import Proposal, propose
from jfuzz._engine.state import Info, Setup, State, Totals
from jfuzz._engine.strategy import Strategy
from jfuzz._engine.update import update
from jfuzz._jaxpr.running.evaluator import MOST_ITERATIONS

_SEED_ITERATIONS = MOST_ITERATIONS // 10
_LOOP_ALLOWANCE = 100  # A mutant may loop this many times as long as the slowest seed.
_DISPATCH_ITERATIONS = 100_000  # After so many of the function's own, the host reads its clock.
# From each step on, the host looks at the suspects this often. Timing so can't change a search.
_VISIT_INTERVALS = (65, 4), (257, 16), (1025, 64)


class Engine:
    """Pure functions on a `State`, for one function and one shape of example."""

    def __init__(
        self, executor: Executor, strategy: Strategy, per_seed: int | None, placement: Placement
    ) -> None:
        self.executor, self.strategy = executor, strategy
        self.per_seed, self.placement = per_seed, placement
        self.probe, self.guide, self.space = executor.probe, executor.guide, executor.space
        self.target, self.objectives = self.probe.target, self.probe.objectives

    @functools.cached_property
    def setup(self) -> Setup:
        table = self.guide.table if self.guide else None
        return Setup(self.strategy, self.space.layout, table, self.per_seed, self.placement)

    def start(
        self,
        execute: Execute,
        key: Array,
        seeds: PyTree,
        regions: Region,
        width: int,
        capacity: int,
        known: tuple[np.ndarray, PyTree] | None = None,
    ) -> State:
        """Nothing runs if it is `known` which objectives each seed fails, and its baselines."""
        if known is None:
            baselines, reading, fuel = self._read_seeds(execute, seeds, regions, width)
        else:
            (failed, baselines), fuel = known, np.int32(MOST_ITERATIONS)
            reading = Reading(None, failed, failed, fuel, failed, baselines, None, None)
        xp, homes, passes = namespace(fuel), _homes(regions), ~reading.failed.any(1)
        first, lanes = take(homes, 0), take(homes, np.arange(width) % len(passes))
        strategy, kept = self.strategy, None
        if reading.coverage:
            habits = strategy.threshold, strategy.counts_mutants
            kept = corpus.start(homes, reading.coverage, capacity, *habits)
        wanted, zero = passes.astype(np.int32) * (self.per_seed or 1), xp.float32(0)
        state = State(
            key=key,
            step=xp.int32(0),
            inputs=seeds,
            regions=regions,
            baselines=baselines,
            failed_at_start=reading.failed,
            seeds=open_seeds(passes),
            fuel=fuel,
            lanes=walkers.idle(lanes, self.setup.guides_tokens) if self.guide else lanes,
            goals=goals.start(self.guide.table, first) if self.guide else None,
            attacks=attacks.start(homes.seed_index) if self.guide and self.guide.attacks else None,
            corpus=kept,
            suspects=suspects.start(first.code, wanted, self.per_seed or 1),
            totals=Totals(zero, zero, zero, zero, xp.zeros(len(self.objectives), np.float32)),
            unusual=take(reading.unusual, 0),
        )
        return self.placed(state)

    def _read_seeds(
        self, execute: Execute, seeds: PyTree, regions: Region, width: int
    ) -> tuple[PyTree, Reading, Array]:
        """Their baselines, how they fare against those, and the fuel that their mutants get."""
        homes, fuel = _homes(regions), np.int32(_SEED_ITERATIONS)
        xp, count = namespace(homes.seed_index), len(homes.seed_index)
        baselines = jax.tree.map(
            lambda a: xp.zeros((count, *a.shape), a.dtype), self.probe.baseline_shapes
        )
        read = functools.partial(self._read, execute, fuel, homes, width)
        reading = read(Origins(seeds, regions, baselines))
        baselines = reading.baselines
        # Any other baseline only excuses, so a seed that passed without it needn't run again.
        compares = any(objective.compares_with_seed for objective in self.objectives)
        if compares or (jax.tree.leaves(baselines) and (xp is not np or reading.failed.any())):
            reading = read(Origins(seeds, regions, baselines))
        usual = xp.where(reading.fuel > 0, fuel - reading.fuel, 0).max()
        allowed = xp.clip(_LOOP_ALLOWANCE * usual, self.probe.least_fuel, MOST_ITERATIONS)
        return baselines, reading, allowed.astype(np.int32)

    def _read(
        self, execute: Execute, fuel: Array, points: Points, width: int, origins: Origins
    ) -> Reading:
        """Any number of points, `width` at a time, without their slopes."""

        def read(rows: Array) -> Reading:
            batch = self.executor.batch(origins, take(points, rows))
            request = batch.request and batch.request._replace(reads_tables=rows == 0)
            reading = self._execute(execute, fuel, batch._replace(request=request))
            sensed = reading.sensed and reading.sensed._replace(crossed=None, slope=None)  # type: ignore[arg-type]
            return reading._replace(code=None, sensed=sensed)

        count = len(points.seed_index)
        if namespace(points.seed_index) is np:
            parts = [read(np.arange(n, min(n + width, count))) for n in range(0, count, width)]
            return jax.tree.map(lambda *a: np.concatenate(a), *parts)
        index = np.arange(-(-count // width) * width, dtype=np.int32).reshape(-1, width) % count
        parts = lax.map(read, index)
        return jax.tree.map(lambda a: a.reshape(index.size, *a.shape[2:])[:count], parts)

    def _execute(self, execute: Execute, fuel: Array, batch: Batch) -> Reading:
        return self.placement.by_lane(execute(fuel, self.placement.by_lane(batch)))

    @functools.cached_property
    def _compiled_propose(self) -> compiling.Jitted:
        return compiling.jit(functools.partial(propose, self.setup), compiling.HASTY)

    def _propose(self, state: State) -> Proposal:
        """The user's own mutators and schedules need JAX, even in a search that can't be fused."""
        if self.strategy.needs_jax and namespace(state.step) is np:
            return host_copy(self._compiled_propose(state._replace(inputs=None, baselines=None)))
        return propose(self.setup, state)

    def step(self, execute: Execute, state: State) -> tuple[State, Info]:
        return self._step(execute, state)[:2]

    def _step(self, execute: Execute, state: State) -> tuple[State, Info, Array]:
        """Also returns the most iterations that the function's loops took."""
        proposal = self._propose(state)
        batch = self.executor.batch(origins_of(state), proposal.points, proposal.walker)
        reading = self._execute(execute, state.fuel, batch)
        after, info = update(self.setup, state, proposal, reading)
        return self.placed(after), info, state.fuel - reading.fuel.min()

    def advance(self, execute: Execute, state: State, until: Array, admitted_limit: Array) -> State:
        """Steps up to `until`, or until the host has work, or long loops make it late."""

        def goes_on(carry: tuple[State, Array]) -> Array:
            state, iterations = carry
            due = has_suspects_due(state.suspects, state.step)
            if state.corpus:
                due |= state.corpus.admitted >= admitted_limit
            late = iterations >= _DISPATCH_ITERATIONS
            return (state.step < until) & ~late & ((iterations < 0) | ~due)

        def step(carry: tuple[State, Array]) -> tuple[State, Array]:
            state, _, iterations = self._step(execute, carry[0])
            return state, namespace(iterations).maximum(carry[1], 0) + iterations

        return loop(goes_on, step, (state, np.int32(-1)))[0]

    def refresh(self, execute: Execute, state: State) -> State:
        """Evaluates the seeds, the corpus and the champions again. Walkers start over."""
        xp, rows = namespace(state.step), slice(len(state.failed_at_start))
        seeds, regions = take((state.inputs, state.regions), rows)
        baselines, of_seeds, fuel = self._read_seeds(execute, seeds, regions, state.width)
        failed, passes = of_seeds.failed, ~of_seeds.failed.any(1)
        state = state._replace(baselines=baselines, failed_at_start=failed, fuel=fuel)
        state = state._replace(seeds=open_seeds(passes), unusual=take(of_seeds.unusual, 0))

        label = state.suspects.label
        stored = [Points(take(state.suspects.code, slice(len(label))), label[:, 0], label[:, 0])]
        stored += [state.corpus.points] if state.corpus else []
        stored += [state.goals.champion] if state.goals else []
        points = jax.tree.map(lambda *a: xp.concatenate(a), *stored)
        reading = self._read(execute, fuel, points, state.width, origins_of(state))
        still = xp.take_along_axis(reading.failed[: len(label)], label[:, 1:2], 1)[:, 0]
        state = state._replace(suspects=suspects.keep_only(state.suspects, still, passes))
        if state.corpus and of_seeds.coverage:
            entries = take(reading.coverage, slice(len(label), len(label) + state.corpus.capacity))
            state = state._replace(
                corpus=corpus.remeasured(state.corpus, entries, of_seeds.coverage)
            )
        if self.guide and state.goals and reading.sensed:
            table, champion = self.guide.table, state.goals.champion
            own = xp.diagonal(reading.sensed.distances[-table.size :])
            fresh = goals.start(table, take(champion, 0))
            learnt = fresh._replace(champion=champion, distance=own, mark=own)
            lanes = walkers.idle(state.points, self.setup.guides_tokens)
            state = state._replace(goals=learnt, lanes=lanes)
        return self.placed(state)

    def placed(self, state: State) -> State:
        """Lanes are divided between the devices, and so are the seeds once they outnumber them."""
        placement = self.placement
        if not placement.mesh or namespace(state.step) is np:
            return state
        are_many = len(state.failed_at_start) > state.width
        by_seed = placement.by_row if are_many else placement.everywhere
        *origins, code = by_seed((*origins_of(state), state.suspects.code))
        shared = placement.everywhere(state)
        return shared._replace(
            **dict(zip(Origins._fields, origins)),
            lanes=placement.by_lane(state.lanes),
            suspects=shared.suspects._replace(code=code),
        )

    @property
    def specs(self) -> State:
        """The state's sharding, for a caller whose mesh has explicit axes."""
        whole, divided = PartitionSpec(), PartitionSpec(self.placement.axes or None)
        return State(*[whole] * len(State._fields))._replace(lanes=divided)  # type: ignore[arg-type]


def origins_of(state: State) -> Origins:
    return Origins(state.inputs, state.regions, state.baselines)


def _homes(regions: Region) -> Points:
    numbers = namespace(*jax.tree.leaves(regions)).arange(
        examples.count(regions.home), dtype=np.int32
    )
    return Points(regions.home, numbers, numbers)


def visit_interval(step: Array) -> Array:
    interval = 1
    for first, steps in _VISIT_INTERVALS:
        interval = namespace(step).where(step >= first, steps, interval)
    return interval


def has_suspects_due(slots: suspects.Suspects, step: Array) -> Array:
    return suspects.any_waiting(slots) & (step % visit_interval(step) == 0)

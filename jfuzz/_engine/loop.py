"""The one loop: schedule, mutate, decode, run, and keep what failed, came closer or is novel."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jfuzz._core import examples
from jfuzz._core.codes import Code, Points, Region
from jfuzz._core.noise import Noise
from jfuzz._core.sharding import Placement
from jfuzz._core.types import Array, InputError, PyTree, is_key, shapes_of, take
from jfuzz._engine import corpus, goals, sizing, suspects, walkers
from jfuzz._engine.guide import Guide, Sensed
from jfuzz._engine.probe import Outcome, Probe
from jfuzz._frontends.target import Target
from jfuzz._jaxpr.activations import Network
from jfuzz._jaxpr.evaluate import MOST_ITERATIONS, with_fast_convolutions
from jfuzz.coverage._base import Measured, Observation
from jfuzz.domains._space import Space, region_of
from jfuzz.mutators._base import Mutation
from jfuzz.objectives._base import Objective, any_of
from jfuzz.schedules._base import Lane, Plan, Seeds
from jfuzz.strategies import Strategy

_SEED_ITERATIONS = MOST_ITERATIONS // 10
_KNOWN_FAULT_COST = 100.0  # In idle executions: this takes lanes away from solved goals.


class Info(NamedTuple):
    """Counts of lanes. In `State.totals` they are floats, which can't overflow."""

    failed: Array
    novel: Array
    cut_off: Array
    varied: Array  # Whether any two outputs differed.


class State(NamedTuple):
    key: Array
    step: Array
    streams: tuple[Array, Array]  # Stored, or the compiler repeats their hash in every draw.
    inputs: PyTree  # The seeds.
    regions: Region
    baselines: PyTree
    failed_at_start: Array  # Per seed and objective.
    seeds: Seeds
    fuel: Array  # The `while` iterations that one execution may take.
    lanes: Any  # Walkers if guided, else the last mutants.
    goals: Any
    corpus: Any
    suspects: suspects.Suspects
    totals: Info


class Engine:
    """Pure functions on a `State`, for one function and one shape of seeds."""

    def __init__(
        self,
        target: Target,
        objectives: Sequence[Objective],
        space: Space,
        strategy: Strategy,
        arrays: list[Any],
        seeds: PyTree,
        wishes: sizing.Wishes,
        placement: Placement,
    ) -> None:
        self.target, self.objectives, self.space = target, objectives, space
        self.strategy, self.per_seed, self.placement = strategy, wishes.per_seed, placement
        like, self.n_seeds = examples.one_example(seeds), examples.count(seeds)
        self.probe = Probe(target, objectives, arrays, like)
        needs = self.probe.lane_bytes, space.layout.nbytes, self.n_seeds, placement.shares
        param_bytes = sum(a.size * a.dtype.itemsize for a in arrays)
        self.sizes = sizing.sizes(wishes, strategy, *needs, param_bytes)
        self.batch_size, self.capacity = self.sizes.batch, self.sizes.corpus
        self._network: Network | None = None
        self.guide = None
        if strategy.is_guided:
            self.guide = Guide(self.probe, space, arrays, like, any(strategy.follows_gradient))

    def init(self, key: Array, seeds: PyTree, arrays: list[Any]) -> State:
        regions = self.space.regions(seeds)
        numbers = jnp.arange(self.n_seeds, dtype=jnp.int32)
        homes = Points(regions.home, numbers, numbers)
        first = take(homes, 0)
        baselines, failed, fuel, coverage = self._read_seeds(seeds, arrays)
        lanes: Any = take(homes, np.arange(self.batch_size) % self.n_seeds)
        learnt = kept = None
        if self.guide:
            lanes = jax.vmap(walkers.idle)(lanes)
            learnt = goals.start(self.guide.table, first, len(self.strategy.mutators))
        if coverage is not None:
            kept = corpus.start(
                homes, coverage, not self.guide, self.capacity, self.strategy.threshold
            )
            if self.strategy.counts_fuzzing:
                kept = kept._replace(fuzzed=jnp.zeros(self.capacity, jnp.float32))
        wanted = jnp.where(failed.any(1), 0, self.per_seed or 1).astype(jnp.int32)
        state = State(
            key=key,
            step=jnp.int32(0),
            streams=streams(key, jnp.int32(0), self.batch_size),
            inputs=seeds,
            regions=regions,
            baselines=baselines,
            failed_at_start=failed,
            seeds=open_seeds(~failed.any(1)),
            fuel=fuel,
            lanes=lanes,
            goals=learnt,
            corpus=kept,
            suspects=suspects.start(first.code, wanted, self.per_seed or 1),
            totals=Info(*jnp.zeros(len(Info._fields), jnp.float32)),
        )
        return self._placed(state)

    def _placed(self, state: State) -> State:
        """Lanes are divided between the devices, and so are the seeds once they outnumber them."""
        placement = self.placement
        if not placement.mesh:
            return state
        by_seed = placement.by_row if self.n_seeds > self.batch_size else placement.everywhere
        of_seeds = by_seed((state.inputs, state.regions, state.baselines, state.suspects.code))
        own_streams, lanes = placement.by_lane((state.streams, state.lanes))
        shared = placement.everywhere(state)
        return shared._replace(
            **dict(zip(("inputs", "regions", "baselines"), of_seeds)),
            streams=own_streams,
            lanes=lanes,
            suspects=shared.suspects._replace(code=of_seeds[-1]),
        )

    @property
    def specs(self) -> State:
        """The state's sharding, for a caller whose mesh has explicit axes."""
        whole, divided = PartitionSpec(), PartitionSpec(self.placement.axes or None)
        return State(*[whole] * len(State._fields))._replace(streams=divided, lanes=divided)  # type: ignore[arg-type]

    def _in_batches(self, fn: Callable[[PyTree], PyTree], rows: PyTree) -> PyTree:
        """`fn` of a batch, over any number of rows in bounded memory."""
        count = examples.count(rows)
        if count <= self.batch_size:
            return fn(rows)
        batches = -(-count // self.batch_size)
        index = np.arange(batches * self.batch_size, dtype=np.int32).reshape(batches, -1) % count
        out = lax.map(lambda part: fn(self.placement.by_lane(take(rows, part))), index)
        return jax.tree.map(lambda a: a.reshape(index.size, *a.shape[2:])[:count], out)

    def _read_seeds(self, seeds: PyTree, arrays: list[Any]) -> tuple[PyTree, Array, Array, Any]:
        probe, fuel = self.probe, np.int32(_SEED_ITERATIONS)

        def read(seed: PyTree) -> Any:
            baselines = probe.baselines(arrays, seed, fuel)
            outcome = probe.run(arrays, seed, baselines, fuel)
            # Margins would cost another compilation, so a guided corpus starts empty.
            margins = jnp.ones(self.guide.table.hazards, jnp.float32) if self.guide else None
            return baselines, outcome, self._coverage(arrays, seed, outcome, margins, fuel)

        def read_batch(seeds: PyTree) -> Any:
            baselines, outcomes, coverage = probe.over_lanes(read, seeds)
            return (
                baselines,
                probe.with_screens(arrays, seeds, outcomes).failed,
                outcomes.fuel,
                coverage,
            )

        baselines, failed, left, coverage = self._in_batches(read_batch, seeds)
        usual = jnp.where(left > 0, fuel - left, 0).max()
        return baselines, failed, jnp.clip(100 * usual, probe.least_fuel, MOST_ITERATIONS), coverage

    def _coverage(
        self, arrays: list[Any], x: PyTree, outcome: Outcome, margins: Any, fuel: Any
    ) -> Measured | None:
        def activations() -> dict[str, Array]:
            # The compiler merges this second forward pass with the first.
            self._network = self._network or Network(self.target, *shapes_of((arrays, x)))
            return dict(zip(self._network.names, self._network.read(arrays, x, fuel)[0]))

        measure, seen = self.strategy.coverage, Observation(x, outcome.output, margins, activations)
        return Measured.of(measure, seen) if measure else None

    def step(self, state: State, arrays: list[Any]) -> tuple[State, Info]:
        state, info, _ = self._step(state, arrays)
        return state, info

    def _step(self, state: State, arrays: list[Any]) -> tuple[State, Info, Array]:
        numbers = self.placement.by_lane(jnp.arange(self.batch_size, dtype=jnp.int32))
        pick, share = self.placement.pick, self.batch_size // self.placement.shares
        noise = Noise(*state.streams)
        plans = jax.vmap(functools.partial(self._plan, state))(numbers, noise, state.lanes)
        previous = state.lanes.point if self.guide else state.lanes
        mates = self.placement.take_nearby(
            previous.code, jax.vmap(lambda n: n.below("mate", share))(noise)
        )
        points = jax.vmap(functools.partial(self._mutate, state.regions))(plans, mates, noise)
        points = self.placement.by_lane(points)
        outcomes, sensed, coverage = self.placement.by_lane(
            self._execute(state, arrays, points, plans.walker)
        )

        failed, finished = outcomes.failed.any(1), outcomes.fuel > 0
        signature = jnp.zeros(self.batch_size, jnp.uint32)
        if self.guide and sensed:
            signature = jax.vmap(self.guide.signature, (0, None))(
                sensed.distances, state.goals.times_crossed
            )
        filed = suspects.report(
            state.suspects, pick, points, outcomes.failed, signature, state.step
        )
        lanes, learnt = (
            self._learn(state, plans, points, sensed, failed, finished)
            if sensed
            else (points, None)
        )
        kept, novel = None, jnp.int32(0)
        if coverage is not None:
            steer = self.strategy.threshold is None
            kept = corpus.count_mutants(state.corpus, points.ancestor)
            kept, novel = corpus.admit(
                kept, points, coverage, finished & ~failed, state.step, steer, pick
            )
        outputs = [a for a in jax.tree.leaves(outcomes.output) if not is_key(a)]
        varied = any_of(a != a[:1] for a in outputs) | (self.batch_size == 1)
        info = Info(failed.sum(dtype=jnp.int32), novel, (~finished).sum(dtype=jnp.int32), varied)
        totals = jax.tree.map(lambda total, n: total + n.astype(total.dtype), state.totals, info)
        iterations = state.fuel - outcomes.fuel.min()
        step = state.step + 1
        state = state._replace(step=step, streams=streams(state.key, step, self.batch_size))
        state = state._replace(
            lanes=lanes, goals=learnt, corpus=kept, suspects=filed, totals=totals
        )
        return self._placed(state), info, iterations

    def _plan(self, state: State, number: Array, noise: Noise, own: Any) -> Plan:
        lane = Lane(
            number,
            self.batch_size,
            state.step,
            noise,
            own,
            state.regions,
            state.seeds,
            state.corpus,
        )
        if self.guide:
            learnt: Any = {"goals": state.goals, "goal_table": self.guide.table}
            learnt["per_seed"] = self.per_seed is not None
            flags = self.strategy.follows_gradient
            lane = dataclasses.replace(
                lane, previous=own.point, walker=own, follows_gradient=flags, **learnt
            )
        plan = self.strategy.schedule(lane)
        if isinstance(plan, Plan):
            return plan
        if not isinstance(plan, Points):
            raise InputError(
                "A schedule must return lane.seed(), lane.entry(age) or lane.previous."
            )
        return Plan(plan, noise.below("mutator", len(self.strategy.mutators)))

    def _mutate(self, regions: Region, plan: Plan, mate: Code, noise: Noise) -> Points:
        parent, region = plan.parent.code, region_of(regions, plan.parent.seed_index)
        stream = noise.within("mutation")
        mutation = Mutation(parent, *region, mate, stream, self.space.layout, plan.walker)
        mutants = [_like(mutator(mutation), parent) for mutator in self.strategy.mutators]
        code = mutants[0]
        if self.guide or len(mutants) > 1:
            code = jax.tree.map(lambda *all: lax.select_n(plan.mutator + 1, *all), parent, *mutants)
        return plan.parent._replace(code=self.space.project(code, region))

    def _execute(
        self, state: State, arrays: list[Any], points: Points, walker: Any
    ) -> tuple[Outcome, Sensed | None, Any]:
        def run(point: Points, walker: Any) -> Any:
            seed, baselines = take((state.inputs, state.baselines), point.seed_index)
            x = self.space.decode(point.code, seed)
            if not self.guide:
                outcome = self.probe.run(arrays, x, baselines, state.fuel)
                return x, outcome, None, self._coverage(arrays, x, outcome, None, state.fuel)
            region = region_of(state.regions, point.seed_index)
            operands = arrays, point.code, region, seed, baselines, walker, state.fuel
            if self.probe.program.uses("conv_general_dilated"):
                outcome, sensed = with_fast_convolutions(self.guide.sense, *operands)
            else:
                outcome, sensed = self.guide.sense(*operands)
            margins = sensed.distances[: self.guide.table.hazards]
            return x, outcome, sensed, self._coverage(arrays, x, outcome, margins, state.fuel)

        xs, outcomes, sensed, coverage = self.probe.over_lanes(run, points, walker)
        return self.probe.with_screens(arrays, xs, outcomes), sensed, coverage

    def _learn(
        self,
        state: State,
        plans: Plan,
        points: Points,
        sensed: Sensed,
        failed: Array,
        finished: Array,
    ) -> tuple[walkers.Walker, goals.Goals]:
        by_gradient = jnp.asarray([False, *self.strategy.follows_gradient])[plans.mutator + 1]
        usable = finished & (by_gradient | ~failed)
        lanes, reward = jax.vmap(walkers.advance)(
            plans.walker, points, sensed.reading, by_gradient, usable
        )
        done = failed & walkers.arrived(lanes)
        lanes = lanes._replace(patience=jnp.where(done, -1, lanes.patience))
        # With `per_seed`, a goal that leads to failures is wanted again for the other seeds.
        spent = jnp.where(done, _KNOWN_FAULT_COST * (-1 if self.per_seed else 1), 1.0)
        learnt = goals.credit(
            state.goals, lanes.aims.goal[:, -1], plans.mutator, reward, spent.astype(jnp.float32)
        )
        distances = jnp.where(finished[:, None], sensed.distances, np.inf)
        pick = functools.partial(self.placement.pick, points)
        return lanes, goals.crown(learnt, pick, distances, sensed.margins, ~failed, state.step)

    def try_codes(
        self, arrays: list[Any], codes: Code, region: Region, seed: PyTree
    ) -> tuple[Code, Array]:
        """Codes of one seed put inside the domain, and per objective whether they fail."""
        fuel = np.int32(_SEED_ITERATIONS // 10)
        baselines = self.probe.baselines(arrays, seed, fuel)

        def run(code: Code) -> Any:
            code = self.space.project(code, region)
            x = self.space.decode(code, seed)
            return code, x, self.probe.run(arrays, x, baselines, fuel)

        codes, xs, outcomes = self.probe.over_lanes(run, codes)
        return codes, self.probe.with_screens(arrays, xs, outcomes).failed

    def advance(
        self, state: State, arrays: list[Any], until: Array, admitted_limit: Array
    ) -> State:
        """Steps up to `until`, or until the host has work, or long loops make it late."""

        def goes_on(carry: tuple[State, Array]) -> Array:
            state, iterations = carry
            due = has_suspects_due(state)
            if state.corpus is not None:
                due |= state.corpus.admitted >= admitted_limit
            return (state.step < until) & (iterations < 100_000) & ((iterations < 0) | ~due)

        def step(carry: tuple[State, Array]) -> tuple[State, Array]:
            state, _, iterations = self._step(carry[0], arrays)
            return state, jnp.maximum(carry[1], 0) + iterations

        return lax.while_loop(goes_on, step, (state, jnp.int32(-1)))[0]

    def refresh(self, state: State, arrays: list[Any]) -> State:
        """Evaluates the seeds, the corpus and the champions again. Walkers start over."""
        baselines, failed, fuel, of_seeds = self._read_seeds(
            take(state.inputs, slice(self.n_seeds)), arrays
        )
        seeds = open_seeds(~failed.any(1))
        state = state._replace(baselines=baselines, failed_at_start=failed, seeds=seeds, fuel=fuel)

        def read(points: Points) -> Any:
            walker = jax.vmap(walkers.idle)(points) if self.guide else None
            outcomes, sensed, coverage = self._execute(state, arrays, points, walker)
            return outcomes.failed, sensed and sensed.distances, coverage

        label = state.suspects.label
        stored = [Points(take(state.suspects.code, slice(len(label))), label[:, 0], label[:, 0])]
        stored += [state.corpus.points] if state.corpus else []
        stored += [state.goals.champion] if state.goals else []
        fails, distances, coverage = self._in_batches(
            read, jax.tree.map(lambda *a: jnp.concatenate(a), *stored)
        )
        still = jnp.take_along_axis(fails[: len(label)], label[:, 1:2], 1)[:, 0]
        state = state._replace(suspects=suspects.keep_only(state.suspects, still, ~failed.any(1)))
        if state.corpus:
            rows = take(coverage, slice(len(label), len(label) + self.capacity))
            state = state._replace(corpus=corpus.remeasured(state.corpus, rows, of_seeds))
        if self.guide:
            size = self.guide.table.size
            fresh = goals.start(
                self.guide.table, take(state.goals.champion, 0), len(self.strategy.mutators)
            )
            own = jnp.diagonal(distances[-size:])
            learnt = fresh._replace(champion=state.goals.champion, distance=own, mark=own)
            state = state._replace(goals=learnt, lanes=jax.vmap(walkers.idle)(state.lanes.point))
        return self._placed(state)


def streams(key: Array, step: Array, lanes: int) -> tuple[Array, Array]:
    noise = jax.vmap(Noise(*jnp.asarray(key)).fold(step).fold)(jnp.arange(lanes))
    return noise.start, noise.stride


def open_seeds(is_open: Array) -> Seeds:
    """If no seed is left, all stay in use: other faults may lie near them."""
    is_open = is_open | ~is_open.any()
    (order,) = jnp.nonzero(is_open, size=len(is_open))
    return Seeds(is_open, order.astype(jnp.int32), is_open.sum(dtype=jnp.int32))


def visit_interval(step: Any) -> Any:
    """The host looks at suspects only at fixed steps, so timing can't change the search."""
    return 1 + 3 * (step > 64) + 12 * (step > 256) + 48 * (step > 1024)


def has_suspects_due(state: State) -> Array:
    return suspects.any_waiting(state.suspects) & (state.step % visit_interval(state.step) == 0)


def _like(mutant: Any, parent: Code) -> Code:
    shapes = [jax.tree.map(jnp.shape, code) for code in (mutant, parent)]
    if not isinstance(mutant, Code) or shapes[0] != shapes[1]:
        raise InputError(
            f"A mutator must return a code shaped like mutation.code, {shapes[1]}, not "
            f"{shapes[0]}. Use mutation.code._replace(floats=...)."
        )
    return jax.tree.map(lambda new, old: new.astype(old.dtype), mutant, parent)

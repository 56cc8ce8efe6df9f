"""The second part of a step, and the only one that depends on the function: it runs a batch.

It runs the seeds and the shrinker's candidates too, so one compilation serves them all.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.codes import Code, Points, Region, region_of
from jfuzz._core.types import Array, PyTree, choose, is_key, namespace, shapes_of, take
from jfuzz._engine import walkers
from jfuzz._engine.coverage import Coverage, Measured, Observation
from jfuzz._engine.guide import GradientRequest, Guide, Sensed, no_request
from jfuzz._engine.probe import Outcome, Probe
from jfuzz._engine.tokens import no_unusual
from jfuzz._jaxpr.analyses.activations import Network
from jfuzz._jaxpr.running import lapack
from jfuzz._jaxpr.running.evaluator import reevaluated
from jfuzz._jaxpr.running.raising import caught
from jfuzz.domains._space import Space
from jfuzz.objectives._base import any_of


class Origins(NamedTuple):
    """What codes are relative to, with a row for each seed."""

    inputs: PyTree
    regions: Region
    baselines: PyTree


class Batch(NamedTuple):
    """A row for each lane. What the execution doesn't need is None."""

    code: Code
    seed: list[Array | None]  # The leaves of the lane's seed.
    region: Region | None
    baselines: PyTree
    request: GradientRequest | None
    answers: list[Array] | None = None  # Of host functions. They take the place of the params.


class Reading(NamedTuple):
    """A row for each lane."""

    code: Code | None  # If the domain asks more than its bounds, the valid code that really ran.
    failed: Array  # Per objective.
    tested: Array  # Per objective.
    fuel: Array  # Loop iterations left. At 0 the execution was cut off and says nothing.
    varied: Array  # Whether the output differs from the first lane's.
    baselines: PyTree  # Those that this input would have as a seed.
    coverage: Measured | None
    sensed: Sensed | None
    unusual: Array | None = None  # Token ids, if some lane's request asked for them.
    signatures: Array | None = None  # What tells faults apart, if not the hazards; 0 for nothing.
    sizes: Array = None  # Per objective, as in `Verdict`.


Execute = Callable[[Array, Batch], Reading]  # `Executor.execute` for given parameters.


class Executor:
    def __init__(
        self, probe: Probe, space: Space, measure: Coverage | None, guide: Guide | None
    ) -> None:
        self.probe, self.space, self.measure, self.guide = probe, space, measure, guide
        self._network: Network | None = None

    def batch(
        self, origins: Origins, points: Points, walker: walkers.Walker | None = None
    ) -> Batch:
        index, leaves = points.seed_index, zip(self.space.charts, jax.tree.leaves(origins.inputs))
        seed = [leaf[index] if chart.reads_seed else None for chart, leaf in leaves]
        region = request = None
        if self.space.constraints:
            whole = namespace(index).broadcast_to
            rows = region_of(origins.regions, index)
            region = jax.tree.map(lambda a: whole(a, (len(index), a.shape[1])), rows)
        if walker:
            blur, never = walker.blur * walker.step_size, walker.attacks & False
            request = GradientRequest(walker.aims, walker.through, blur, walker.step_size, never)
        elif self.guide:
            request = no_request(len(index))
        return Batch(points.code, seed, region, take(origins.baselines, index), request)

    def batch_shapes(self, seeds: PyTree, lanes: int) -> Batch:
        def rows(tree: PyTree, skipped: int = 0) -> PyTree:
            return jax.tree.map(
                lambda a: jax.ShapeDtypeStruct((lanes, *a.shape[skipped:]), a.dtype), tree
            )

        code, leaves = rows(self.space.layout.shapes), jax.tree.leaves(rows(seeds, 1))
        seed = [a if chart.reads_seed else None for chart, a in zip(self.space.charts, leaves)]
        region = Region(code, code, code) if self.space.constraints else None
        request = rows(no_request(1), 1) if self.guide else None
        return Batch(code, seed, region, rows(self.probe.baseline_shapes), request)

    def execute(self, arrays: list[Array], fuel: Array, batch: Batch) -> Reading:
        probe = self.probe
        run = functools.partial(self._run, arrays, fuel)
        codes, xs, outcomes, sensed, coverage = (
            lax.map(run, batch)
            if probe.unbatchable
            else lapack.over_rows(run, self._lapack_work(batch), batch)
        )
        outcomes = probe.with_screens(arrays, xs, outcomes)
        outputs = [a for a in jax.tree.leaves(outcomes.output) if not is_key(a)]
        varied = jax.vmap(lambda *rows: any_of(a != b[0] for a, b in zip(rows, outputs)))
        return Reading(
            codes if batch.region else None,
            outcomes.failed,
            outcomes.tested,
            outcomes.fuel,
            varied(*outputs) if outputs else outcomes.fuel > 0,
            outcomes.baselines,
            coverage,
            sensed,
            self._unusual(arrays, batch.request),
            sizes=outcomes.sizes if any(o.kept_share for o in probe.objectives) else None,
        )

    def _lapack_work(self, batch: Batch) -> int:
        work = lapack.work_of(self.probe.full_program)
        if batch.region or jax.tree.leaves(batch.seed):  # Other domains only unpack their codes.
            lane = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), batch)
            work = max(work, lapack.work_in(self.decoded, lane))
        return work

    def decoded(self, lane: Batch) -> tuple[Code, list[Array], PyTree]:
        space, code = self.space, lane.code
        if lane.region:
            at_home = ~any_of(jax.tree.leaves(jax.tree.map(jnp.not_equal, code, lane.region.home)))
            code = choose(at_home, code, space.project(code, lane.region))
        given = zip(lane.seed, space.leaves)
        seed = [np.zeros((), leaf.dtype) if a is None else a for a, leaf in given]
        return code, seed, space.decode(code, seed)

    def _unusual(self, arrays: list[Array], request: GradientRequest | None) -> Array | None:
        if not (request and self.guide and self.guide.swapper):
            return None
        read = functools.partial(self.guide.unusual, arrays)
        ids = lax.cond(request.reads_tables.any(), read, lambda: no_unusual(request.salt))
        return jnp.broadcast_to(ids, (len(request.salt), len(ids)))

    def _run(
        self, arrays: list[Array], fuel: Array, lane: Batch
    ) -> tuple[Code, PyTree, Outcome, Sensed | None, Measured | None]:
        (code, seed, x), sensed = self.decoded(lane), None
        arrays = lane.answers or arrays
        if self.guide and lane.request:
            operands = arrays, code, lane.region, seed, lane.baselines, lane.request, fuel
            if self.probe.program.uses("conv_general_dilated"):
                outcome, sensed = reevaluated(self.guide.sense, *operands)
            else:
                outcome, sensed = self.guide.sense(*operands)
        else:
            outcome = self.probe.run(arrays, x, lane.baselines, fuel)

        def activations() -> dict[str, Array]:
            # The compiler merges this second forward pass with the first.
            self._network = self._network or Network(self.probe.target, *shapes_of((arrays, x)))
            read = self._network.read
            layers = (
                caught(read, arrays, x, fuel) if self.probe.may_raise else read(arrays, x, fuel)
            )
            return dict(zip(self._network.names, layers[0]))

        margins = sensed.distances[: self.guide.table.hazards] if self.guide and sensed else None
        seen = Observation(x, outcome.output, margins, activations)
        return code, x, outcome, sensed, self.measure and Measured.of(self.measure, seen)

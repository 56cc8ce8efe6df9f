"""Runs a lane for its margins, and for the gradient of the one that its walker descends."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.codes import Code, Region, span
from jfuzz._core.types import Array, PyTree, is_bool, is_float, is_integer, is_key, shapes_of
from jfuzz._engine.goals import GoalTable
from jfuzz._engine.probe import Outcome, Probe
from jfuzz._engine.walkers import AIMS, Reading, Walker
from jfuzz._jaxpr.ranges import Range, within_dtype
from jfuzz._jaxpr.shadows import Dual, as_float, follow, unit_shadow
from jfuzz._jaxpr.survey import Survey, Watch
from jfuzz._jaxpr.taps import Tapper, as_table
from jfuzz.domains._space import Space

_FAVOUR = 3.0
_CROWD = 16.0  # Beyond this weight of hazards, as in a deep model, an objective keeps its share.


class Sensed(NamedTuple):
    margins: Array
    distances: Array  # Per goal.
    reading: Reading


class Guide:
    def __init__(self, probe: Probe, space: Space, arrays: list[Any], like: PyTree, slopes: bool):
        self.probe, self.space, self.slopes = probe, space, slopes
        own = [(o, v) for o, values in zip(probe.objectives, probe.margin_values) for v in values]
        own = [(objective, value) for objective, value in own if value.aval.size]
        self.program = probe.full_program.keeping([*probe.program.outputs, *(v for _, v in own)])
        inputs = [Range() for _ in self.program.inputs]
        for number, (chart, leaf) in enumerate(zip(space.charts, space.leaves)):
            inputs[len(arrays) + number] = within_dtype(Range(*chart.hull, chart.moves), leaf)
        observed = [v for o, v in zip(probe.objectives, probe.observed_values) if not o.reruns]
        users = probe.full_program.keeping(jax.tree.leaves((probe.output_values, observed)))
        self.survey = Survey(self.program, inputs, users.walk())
        sloped = self.program.keeping([*users.outputs, *(value for _, value in own)])
        for node in {*self.program.nodes} - {*sloped.nodes}:
            if node.bodies:  # Only the verdict needs it, so it can run without margins.
                self.survey.varying.discard(node)
        self.has_half = any(
            v.aval.dtype == np.float16 for n in users.walk() for v in n.outputs if is_float(v.aval)
        )

        code = Code(
            *(
                jnp.zeros(size, dtype) if size else None
                for size, dtype in zip(space.layout.sizes, space.layout.dtypes)
            )
        )
        operands = arrays, shapes_of(code), like, probe.baseline_shapes
        tables, _ = jax.eval_shape(
            functools.partial(self._tables, nudge=None, fuel=np.int32(1), through=np.float32(1)),
            *operands,
        )
        self.keys = sorted(tables)
        self.watches: list[Watch | None] = [*self.survey.watches, *[None] * (len(own) + 1)]
        self.names = [f"{w.node.name} {w.hazard.event}" for w in self.survey.watches]
        self.names += [f"{objective.name} fails" for objective, _ in own] + [""]
        favoured = {event for objective in probe.objectives for event in objective.favours}
        weights = [
            w.hazard.weight * (_FAVOUR if w.hazard.event in favoured else 1)
            for w in self.survey.watches
        ]
        crowding = max(sum(weights) / _CROWD, 1)
        weights += [o.weight * (crowding if o.weight > 1 else 1) for o, _ in own] + [1e-6]
        direct = [False] * len(self.survey.watches) + [o.weight > 1 for o, _ in own] + [False]
        self.watches, self.names, weights, direct = (
            [items[k] for k in self.keys] for items in (self.watches, self.names, weights, direct)
        )
        self.table = GoalTable([tables[key].shape for key in self.keys], weights, direct)
        self.harmful = np.array(
            [watch is not None and watch.hazard.harmful for watch in self.watches]
        )

    def _tables(
        self,
        arrays: list[Any],
        code: Code,
        seed: PyTree,
        baselines: PyTree,
        nudge: Any,
        fuel: Any,
        through: Any,
    ) -> tuple[dict[int, Array], Outcome]:
        """`nudge` is all zeros, laid out like the code. The gradient is taken for it."""
        tapper = Tapper(self.survey, fuel, jnp.asarray(through))
        inputs = [
            *map(Dual, arrays),
            *self._inputs(code, seed, nudge),
            *map(Dual, jax.tree.leaves(baselines)),
        ]
        out = tapper.run(self.program, inputs)
        plain = len(self.probe.program.outputs)
        own = [as_table(as_float(margin)) for margin in out[plain:]]
        tables = tapper.taps | dict(enumerate(own, len(self.survey.watches)))
        if not tables:  # Something to aim at, so that every function has the same machinery.
            tables = {len(self.survey.watches) + len(own): jnp.ones((1, 1), jnp.float32)}
        return tables, self.probe.outcome([d.value for d in out[:plain]], tapper.fuel)

    def _inputs(self, code: Code, seed: PyTree, nudge: Any) -> list[Dual]:
        layout, seeds = self.space.layout, jax.tree.leaves(seed)
        nudges = layout.split(nudge) if nudge else [None] * len(seeds)
        inputs = []
        for chart, part, home, push in zip(self.space.charts, layout.unpack(code), seeds, nudges):
            if push is not None and is_float(part):
                part, push = follow(part, push.astype(part.dtype)), None
            value = chart.decode(part, home)
            if is_float(part) and is_integer(value):
                smooth = chart.unrounded(part, home).astype(jnp.float32)
                inputs.append(Dual(value, follow(value.astype(jnp.float32), smooth)))
                continue
            if push is None or is_key(value):
                inputs.append(Dual(value, unit_shadow(value) if chart.moves else None))
                continue
            push = push * chart.slope(home)
            if is_float(value):
                inputs.append(Dual(follow(value, push.astype(value.dtype))))
            else:
                level = value.astype(jnp.float32) - 0.5 * is_bool(value)
                inputs.append(Dual(value, follow(level, push.astype(jnp.float32))))
        return inputs

    def margins(
        self, arrays: list[Any], code: Code, seed: PyTree, baselines: PyTree, fuel: Any
    ) -> tuple[Array, Outcome]:
        tables, outcome = self._tables(arrays, code, seed, baselines, None, fuel, np.float32(1))
        return self.table.pack([tables[key] for key in self.keys]), outcome

    def sense(
        self,
        arrays: list[Any],
        code: Code,
        region: Region,
        seed: PyTree,
        baselines: PyTree,
        walker: Walker,
        fuel: Any,
    ) -> tuple[Outcome, Sensed]:
        def packed(nudge: Any) -> tuple[Array, Outcome]:
            through = walker.through.astype(jnp.float32)
            tables, outcome = self._tables(arrays, code, seed, baselines, nudge, fuel, through)
            return self.table.pack([tables[key] for key in self.keys]), outcome

        still = jax.tree.map(jnp.zeros_like, walker.gradient)
        if self.slopes:
            margins, backward, outcome = jax.vjp(packed, still, has_aux=True)
        else:
            margins, outcome = packed(None)
        to_aims, slopes = jax.vmap(self.table.distance, (None, 0))(margins, walker.aims)
        level = jnp.where(to_aims > 0, jnp.arange(AIMS, dtype=jnp.int32), AIMS - 1).min()
        gradient = still
        if self.slopes:
            # The log distance: its gradient stays in range while the distance falls by 1e30.
            lift = 256.0 if self.has_half else 1.0
            (gradient,) = backward(slopes[level] * lift / jnp.maximum(to_aims[level], 1e-30))
            gradient = jax.tree.map(
                lambda g, *ends: _per_width(g / lift, *ends), gradient, region.low, region.high
            )
        distances = self.table.distances(margins)
        return outcome, Sensed(margins, distances, Reading(level, to_aims[level], gradient))

    def signature(self, distances: Array, times_crossed: Array) -> Array:
        """Tells faults apart: the rarest harmful hazard crossed, and how many were."""
        crossed = (distances[: self.table.hazards] == 0) & self.harmful
        rarest = jnp.where(crossed, times_crossed, np.inf).argmin()
        return (rarest + self.table.hazards * crossed.sum()).astype(jnp.uint32)


def _per_width(gradient: Array, low: Array, high: Array) -> Array:
    scaled = gradient * span(low, high).astype(jnp.float32)
    return jnp.where(jnp.isnan(scaled), 0, jnp.clip(scaled, -1e30, 1e30))

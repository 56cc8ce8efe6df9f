"""Runs a lane for its margins, and for the gradient of the one that its walker descends."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.codes import Code, Region
from jfuzz._core.types import Array, PyTree, is_bool, is_float, is_inexact, is_integer, is_key, take
from jfuzz._engine.goals import Aim, GoalTable
from jfuzz._engine.probe import Outcome, Probe
from jfuzz._engine.tokens import Swapper, no_swaps
from jfuzz._engine.walkers import AIMS, TINY, Slope, largest, no_aims
from jfuzz._jaxpr.analyses.lookups import Lookups, Table, read_tables
from jfuzz._jaxpr.analyses.ranges import Range, within_dtype
from jfuzz._jaxpr.analyses.shadows import Dual, as_float, unit_shadow
from jfuzz._jaxpr.analyses.survey import Survey, Watch
from jfuzz._jaxpr.analyses.taps import SLIGHT, Tapper, as_table, without_nan
from jfuzz._jaxpr.running.tangents import follow, stored
from jfuzz.domains._base import MOVING_SCOPE
from jfuzz.domains._space import Space
from jfuzz.objectives._base import Objective

_RAISES = "a callback raises"
_FAVOUR = 3.0  # For the hazards that lead straight to the objective's failure.
_HALF_LIFT = 256.0  # Keeps cotangents above float16's least value, as loss scaling does.
_FEW_HAZARDS = 8  # With more, XLA would compute the aim again for the slope of each.
_FEW_MARGINS = 16  # For a text, each of so many gets a goal, and so a champion, of its own.
_CROWD = 16.0  # Beyond this weight of hazards, as in a deep model, an objective keeps its share.


class GradientRequest(NamedTuple):
    """Which gradient a lane wants."""

    aims: Aim
    through: Array
    blur: Array
    salt: Array  # A float that differs between walkers.
    reads_tables: Array  # Whether the execution is to find their unusual rows, which takes time.


def no_request(lanes: int) -> GradientRequest:
    zero = np.zeros(lanes, np.float32)
    return GradientRequest(no_aims(lanes), zero == 0, zero, zero, zero != 0)


class Sensed(NamedTuple):
    crossed: Array  # Per margin.
    distances: Array  # Per goal.
    slope: Slope


class Hazards(NamedTuple):
    """The rows of a goal table. An objective's own margin has no watch."""

    table: GoalTable
    names: list[str]
    watches: list[Watch | None]


class Guide:
    def __init__(
        self,
        probe: Probe,
        space: Space,
        arrays: list[Array],
        like: PyTree,
        slopes: bool,
        per_seed: bool,
        are_answers: bool = False,
    ) -> None:
        """If the `arrays` are a host function's answers, they vary with the input."""
        self.probe, self.space, self.slopes = probe, space, slopes
        own = [(o, v) for o, values in zip(probe.objectives, probe.values.margins) for v in values]
        own = [(objective, value) for objective, value in own if value.aval.size]
        suits_attacks = any(o.weight > 1 for o, _ in own)
        self.attacks = per_seed and slopes and suits_attacks
        self.program = probe.full_program.keeping([*probe.program.outputs, *(v for _, v in own)])
        inputs = [Range() for _ in self.program.inputs]
        if are_answers:
            inputs[: len(arrays)] = [within_dtype(Range(varies=True), a) for a in arrays]
        for number, (chart, leaf) in enumerate(zip(space.charts, space.leaves)):
            inputs[len(arrays) + number] = within_dtype(Range(*chart.hull, chart.varies), leaf)
        observed = [v for o, v in zip(probe.objectives, probe.values.observed) if not o.reruns]
        users = probe.full_program.keeping(jax.tree.leaves((probe.values.output, observed)))
        # Attacks blur the kinks that the slightest guards watch, and leave few lanes for those.
        least = SLIGHT if self.attacks else 0
        nodes = (node for node in users.walk() if MOVING_SCOPE not in node.origin.scope)
        # A text's lanes climb its objectives' own margins. Saturation would cost more than those.
        climbs = space.layout.is_mostly_text and own and all(o.weight > 1 for o in probe.objectives)
        self.survey = Survey(
            self.program,
            inputs,
            nodes,
            lambda hazard: hazard.weight > least and not (climbs and hazard.event == "saturates"),
        )
        sloped = self.program.keeping([*users.outputs, *(value for _, value in own)])
        self.survey.unwatched |= {*self.program.nodes} - {*sloped.nodes}  # Only the verdict's.
        self.has_half = any(
            v.aval.dtype == np.float16 for n in users.walk() for v in n.outputs if is_float(v.aval)
        )

        self.swapper = Swapper(space, probe.cost.work) if space.layout.texts else None
        splits = (space.layout.is_mostly_text or are_answers) and not self.attacks
        self._parts = [
            v.aval.size if splits and o.weight > 1 and v.aval.size <= _FEW_MARGINS else 1
            for o, v in own
        ]
        errors = probe.error_margins
        self._own = [
            (o, _RAISES if v in errors else _margin_name(o, n, parts))
            for (o, v), parts in zip(own, self._parts)
            for n in range(parts)
        ]
        self._shapes = arrays, like
        self._hazards: Hazards | None = None
        self._tables: list[Table] = []

    @property
    def hazards(self) -> Hazards:
        """They are known once the margins were traced, which `sense` has usually done by now."""
        if self._hazards is None:
            code, (arrays, like) = self.space.layout.shapes, self._shapes
            margins = functools.partial(
                self._margins, nudge=None, fuel=np.int32(1), request=take(no_request(1), 0)
            )
            jax.eval_shape(margins, arrays, code, like, self.probe.baseline_shapes)
        assert self._hazards
        return self._hazards

    @property
    def table(self) -> GoalTable:
        return self.hazards.table

    def _list_hazards(self, tables: dict[int, Array]) -> Hazards:
        favoured = {event for objective in self.probe.objectives for event in objective.favours}
        watched = [
            (
                f"{w.node.name} {w.hazard.event}",
                w,
                w.hazard.weight * _FAVOUR ** (w.hazard.event in favoured),
                False,
            )
            for w in self.survey.watches
        ]
        crowding = max(sum(weight for _, _, weight, _ in watched) / _CROWD, 1)
        own = [
            (name, None, o.weight * crowding ** (o.weight > 1), o.weight > 1)
            for o, name in self._own
        ]
        rows = [*watched, *own, ("", None, 1.0, False)]
        names, watches, weights, direct = zip(*(rows[key] for key in sorted(tables)))
        shapes = [tables[key].shape for key in sorted(tables)]
        # An error is a fault of its own, which the objective's easier ones mustn't crowd out.
        harmful = [w.hazard.harmful if w else name == _RAISES for name, w in zip(names, watches)]
        return Hazards(GoalTable(shapes, weights, direct, harmful), list(names), list(watches))

    def _margins(
        self,
        arrays: list[Any],
        code: Code,
        seed: PyTree,
        baselines: PyTree,
        nudge: Any,
        fuel: Any,
        request: GradientRequest,
        lookups: Lookups | None = None,
    ) -> tuple[Array, Outcome]:
        """`nudge` is all zeros, laid out like the code. The gradient is taken for it."""
        through, blur = jnp.float32(request.through), request.blur if self.attacks else None
        tapper = Tapper(self.survey, fuel, through, blur=blur, lookups=lookups)
        x = self._inputs(code, seed, nudge)
        if lookups and self.swapper:
            places = self.swapper.places(code, jax.tree.leaves(seed))
            x = [dual._replace(place=place) for dual, place in zip(x, places)]
        inputs = [*map(Dual, arrays), *x, *map(Dual, jax.tree.leaves(baselines))]
        out = tapper.run(self.program, inputs)
        self._tables = lookups.tables if lookups else self._tables
        plain = len(self.probe.program.outputs)
        own = [
            as_table(part)
            for margin, parts in zip(map(as_float, out[plain:]), self._parts)
            for part in (margin.ravel() if parts > 1 else [margin])
        ]
        tables = tapper.taps | dict(enumerate(own, len(self.survey.watches)))
        if not tables:  # Something to aim at, so that every function has the same machinery.
            tables = {len(self.survey.watches) + len(own): jnp.ones((1, 1), jnp.float32)}
        self._hazards = self._hazards or self._list_hazards(tables)
        margins = without_nan(self.table.pack([tables[key] for key in sorted(tables)]))
        if self.table.hazards > _FEW_HAZARDS:
            margins = stored(margins, fuel)
        return margins, self.probe.outcome([d.value for d in out[:plain]], tapper.fuel)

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
            push = chart.pushed(push, part, home)
            if is_inexact(value):
                inputs.append(Dual(follow(value, push.astype(value.dtype))))
            else:
                level = value.astype(jnp.float32) - 0.5 * is_bool(value)
                inputs.append(Dual(value, follow(level, push.astype(jnp.float32))))
        if self.space.derived:
            values = jax.tree.leaves(self.space.with_derived([dual.value for dual in inputs]))
            for n, chart in enumerate(self.space.charts):
                if chart in self.space.derived:
                    inputs[n] = Dual(values[n], unit_shadow(values[n]))
        return inputs

    def unusual(self, arrays: list[Array]) -> Array:
        """The ids with unusual rows, in the tables that `sense` has met."""
        assert self.swapper
        return self.swapper.unusual(read_tables(self.program, self._tables, arrays))

    def sense(
        self,
        arrays: list[Array],
        code: Code,
        region: Region | None,
        seed: PyTree,
        baselines: PyTree,
        request: GradientRequest,
        fuel: Array,
    ) -> tuple[Outcome, Sensed]:
        swapper, mixture, swaps = self.swapper, None, None
        if swapper:
            candidates, swaps = swapper.candidates(code, request.salt), no_swaps(np.zeros(1))[0]
            mixture = jnp.zeros((len(swapper.at), len(candidates) + 1), jnp.float32)

        def margins_at(nudge: Code | None, mixture: Array | None) -> tuple[Array, Outcome]:
            lookups = Lookups(candidates, mixture, self.survey.varying_values) if swapper else None
            return self._margins(arrays, code, seed, baselines, nudge, fuel, request, lookups)

        gradient = jax.tree.map(lambda a: jnp.zeros(a.shape, jnp.float32), code)
        if self.slopes:
            margins, backward, outcome = jax.vjp(margins_at, gradient, mixture, has_aux=True)
        else:
            margins, outcome = margins_at(None, mixture)
        to_aims = jax.vmap(self.table.distance, (None, 0))(margins, request.aims)
        level = sum(
            functools.reduce(jnp.logical_and, to_aims[: n + 1] <= 0).astype(np.int32)
            for n in range(AIMS - 1)
        )

        def at_level(values: Array) -> Array:
            return lax.select_n(level, *values)

        distance, steepness = at_level(to_aims), jnp.float32(0)
        if self.slopes:
            # The log distance: its gradient stays in range while the distance falls by 1e30.
            lift = _HALF_LIFT if self.has_half else 1.0
            slope = self.table.slope(margins, jax.tree.map(at_level, request.aims), distance)
            slopes = backward(slope * lift / jnp.maximum(distance, TINY))
            gradient, mixture = jax.tree.map(_finite, slopes)
            if swapper and region:
                swaps = swapper.best(mixture / lift, candidates, code, region)
            steepness = largest(gradient)
            gradient = jax.tree.map(lambda g: g * (1 / jnp.maximum(steepness, TINY)), gradient)
            steepness /= lift
        slope = Slope(level, distance, gradient, steepness, swaps)
        return outcome, Sensed(margins <= 0, self.table.distances(margins), slope)


def _margin_name(objective: Objective, part: int, parts: int) -> str:
    """For reports."""
    name = f"a failure of {objective.name}" + (f" at element {part}" if parts > 1 else "")
    return name if objective.reports_margin else ""


def _finite(gradient: Array) -> Array:
    return jnp.where(jnp.isnan(gradient), 0, jnp.clip(gradient, -1 / TINY, 1 / TINY))

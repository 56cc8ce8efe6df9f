"""Bounds the clauses of a batch of boxes, and tunes each bound by gradient ascent.

The slopes below the ReLUs are tuned as in α-CROWN (Xu et al., ICLR 2021), and the multipliers of
split ReLUs as in β-CROWN (Wang et al., NeurIPS 2021). Any values of them give a valid bound.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._verify.reals import nonlinear
from jfuzz._verify.reals.crown import Plane, Relaxation
from jfuzz._verify.reals.graph import check_time
from jfuzz._verify.reals.problem import Dials
from jfuzz._verify.reals.segments import Tuned


class Bounds(NamedTuple):
    """Per box and clause slot."""

    least: Any
    planes: Plane
    dials: Dials
    costs: Any  # Per unit: about how much its lines cost the bound.


class Effort(NamedTuple):
    steps: int
    slope_rate: float
    multiplier_rate: float
    blend_rate: float


def bound(relaxed: Relaxation, effort: Effort, wanted: np.ndarray) -> Bounds:
    """It stops early once the `wanted` slots are all above 0."""
    ascent, boxes = _Ascent(relaxed), relaxed.boxes
    untuned, dials = (relaxed.unit_high > -relaxed.unit_low)[:, None], boxes.dials
    dials = dials._replace(slopes=np.where(dials.slopes < 0, untuned, dials.slopes))
    best = None
    moments = [Dials(*(np.zeros(a.shape) for a in dials))] * 2
    for step in range(effort.steps + 1):
        planes, met = ascent.backward(dials)
        found = planes.least(boxes.low[:, None], boxes.high[:, None]), planes, dials
        best = found if best is None else _better(found, best)
        gradient, costs = ascent.follow(planes, met)
        closed = np.asarray(best[0])[: relaxed.count] > 0
        if step == effort.steps or (closed | ~wanted).all():
            break
        decay = 0.25 ** (step / effort.steps) / (1 - 0.5 ** (step + 1))
        rates = Dials(*(decay * rate for rate in effort[1:]))
        dials, moments = _adam(dials, gradient, moments, rates, step)
    assert best is not None
    bounds = Bounds(*best, np.nan_to_num(ascent.by_unit(costs)))
    return jax.tree.map(lambda a: np.asarray(a)[: relaxed.count], bounds)


class _Ascent:
    """The two passes of one step, on [boxes, slots] rows."""

    def __init__(self, relaxed: Relaxation) -> None:
        self.relaxed, self.plan = relaxed, relaxed.plan
        self.result = len(self.plan.graph.ops) - 1
        self.atoms = relaxed.problem.claim.clauses[relaxed.boxes.clauses]
        self.rows = self.atoms.shape[:2]
        self.grid = np.indices(self.atoms.shape, sparse=True)[:2]
        starts = {position: np.int32(place.start) for position, place in self.plan.places.items()}
        self.stages = [
            (stage, known, sides, stage.inward(starts))
            for stage, known, sides in zip(self.plan.stages, relaxed.known, relaxed.sides)
        ]
        self.atom_floors = relaxed.floors(self.result)[0]
        self.split = np.nonzero(relaxed.boxes.sides)  # Boxes and units. There is one slot.
        self.signs = relaxed.boxes.sides[self.split].astype(float)
        self.scale: Any = None
        if len(self.signs):
            floors = np.concatenate([relaxed.floors(n) for n in self.plan.places], 2)
            self.split_floors = floors[((self.signs > 0).astype(int), *self.split)]

    def by_unit(self, parts: dict[int, Any]) -> np.ndarray:
        flat = np.zeros((*self.rows, self.plan.units))
        for position, part in parts.items():
            if position in self.plan.places:
                flat[..., self.plan.places[position]] = np.reshape(part, (*self.rows, -1))
        return flat

    def backward(self, dials: Dials) -> tuple[Plane, list[Any]]:
        if len(self.signs) and self.scale is None:
            self.scale = 0.0
            self.scale = self._weights_at_splits(self.backward(dials)[1])
        blend = np.zeros((*self.rows, self.atom_floors.shape[1]))
        np.add.at(blend, (*self.grid, self.atoms), dials.blend)
        offset = np.sum(blend * self.atom_floors[:, None], 2, where=blend != 0)
        pull = None if self.plan.few_inputs else np.zeros((*self.rows, self.plan.units))
        if pull is not None and len(self.signs):
            box, unit = self.split
            multipliers = np.asarray(dials.multipliers)[box, 0, unit] * self.scale
            pull[box, 0, unit] = -self.signs * multipliers
            np.add.at(offset[:, 0], box, multipliers * self.split_floors)
        weights, met = {self.result: blend}, []
        slopes, pull = jax.device_put((dials.slopes, pull))
        for stage, known, sides, starts in reversed(self.stages):
            check_time(self.relaxed.deadline)
            tuned = Tuned(slopes, None if stage.end == self.result else pull)
            row = stage.take(weights), offset
            (inner, offset), lines = stage.passes.tuned_backward(*known, sides, row, tuned, starts)
            weights |= stage.outward(inner)
            met.append(lines)
        slopes = np.asarray(weights.get(0, np.zeros((*self.rows, self.plan.graph.dimensions))))
        if pull is not None and 0 in self.plan.places:
            slopes = slopes + np.asarray(pull)[..., self.plan.places[0]]
        return Plane(slopes, np.asarray(offset)), met[::-1]

    def _weights_at_splits(self, met: list[Any]) -> np.ndarray:
        """Multipliers count in units of the weights that reach their layer.

        The mean is over weights times ranges, so that rescaling a unit changes nothing.
        """
        sizes, relaxed = {}, self.relaxed
        reach = np.nan_to_num(np.maximum(-relaxed.unit_low, relaxed.unit_high))[:, None] + 1e-200
        for (stage, *_), lines in zip(self.stages, met):
            for n, (weight, _) in lines.items():
                if isinstance(op := stage.passes.ops[n], nonlinear.Max):
                    size = np.abs(np.reshape(weight, (*self.rows, -1)))
                    own = reach[..., self.plan.places[position := stage.outer[op.inputs[0]]]]
                    sizes[position] = size + (size * own).mean(2, keepdims=True) / own
        return self.by_unit(sizes)[self.split[0], 0, self.split[1]]

    def follow(self, planes: Plane, met: list[Any]) -> tuple[Dials, dict[int, Any]]:
        """The gradient of the bound, from the values where the planes are lowest."""
        boxes = self.relaxed.boxes
        values = {0: np.where(planes.slopes > 0, boxes.low[:, None], boxes.high[:, None])}
        slopes: dict[int, Any] = {}
        costs: dict[int, Any] = {}
        for (stage, known, sides, _), lines in zip(self.stages, met):
            check_time(self.relaxed.deadline)
            imports = stage.inward(values, stage.imports)
            reached, *sums = stage.passes.follow(*known, sides, lines, imports)
            values |= stage.outward(reached)
            for total, parts in zip((slopes, costs), sums):
                for n, part in stage.outward(parts).items():
                    total[n] = np.add(total[n], part) if n in total else part
        blend = np.take_along_axis(np.asarray(values[self.result]), self.atoms, 2)
        multipliers = np.zeros(boxes.dials.multipliers.shape)
        if len(self.signs):
            multipliers = -boxes.sides[:, None] * self.by_unit(values)
        return Dials(self.by_unit(slopes), multipliers, blend), costs


def _better(found: Any, best: Any) -> Any:
    wins = found[0] > best[0]
    return jax.tree.map(
        lambda a, b: np.where(wins[(..., *[None] * (a.ndim - 2))], a, b), found, best
    )


@jax.jit
def _adam(dials: Dials, gradient: Dials, moments: Any, rates: Dials, step: Any) -> Any:
    """One step, back into the dials' ranges."""
    blend = gradient.blend - jnp.sum(gradient.blend * dials.blend, 2, keepdims=True)
    gradient = jax.tree.map(jnp.nan_to_num, gradient._replace(blend=blend))
    mean = jax.tree.map(lambda m, g: (m + g) / 2, moments[0], gradient)
    square = jax.tree.map(lambda m, g: m + (g * g - m) / (step + 1), moments[1], gradient)
    moved = jax.tree.map(
        lambda at, rate, m, s: jnp.maximum(at + rate * jnp.nan_to_num(m / jnp.sqrt(s + 1e-300)), 0),
        *(dials, rates, mean, square),
    )
    blend = (moved.blend + 1e-9) / jnp.sum(moved.blend + 1e-9, 2, keepdims=True)
    return Dials(jnp.minimum(moved.slopes, 1), moved.multipliers, blend), [mean, square]

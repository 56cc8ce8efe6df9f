"""Bounds the clauses of a batch of boxes, and tunes each bound by gradient ascent.

The slopes below the ReLUs are tuned as in α-CROWN (Xu et al., ICLR 2021). Any values of them give
a valid bound.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._bounds import clock
from jfuzz._bounds.reals.crown import Plane, Relaxation, floors
from jfuzz._bounds.reals.problem import Dials
from jfuzz._bounds.reals.segments import Arrays, Met
from jfuzz._core.types import Array, PyTree


class Bounds(NamedTuple):
    """Per box and clause slot."""

    least: np.ndarray
    planes: Plane
    dials: Dials
    costs: np.ndarray  # Per unit: about how much its lines cost the bound.


class Effort(NamedTuple):
    steps: int
    slope_rate: float
    blend_rate: float


def bound(relaxed: Relaxation, effort: Effort, wanted: np.ndarray) -> Bounds:
    """It stops early once the `wanted` slots are all above 0."""
    ascent, boxes = _Ascent(relaxed), relaxed.boxes
    untuned = np.where(relaxed.plan.signs_only, relaxed.unit_high > -relaxed.unit_low, 0.5)
    untuned, dials = untuned[:, None], boxes.dials
    dials = dials._replace(slopes=np.where(dials.slopes < 0, untuned, dials.slopes))
    best = None
    moments = [Dials(*(np.zeros(a.shape) for a in dials))] * 2
    for step in range(effort.steps + 1):
        planes, met = ascent.backward(dials)
        found = relaxed.least(planes, np.arange(len(boxes.seed))), planes, dials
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
        self.relaxed, self.plan, self.run = relaxed, relaxed.plan, relaxed.problem.run
        self.result = len(self.plan.graph.ops) - 1
        self.atoms = relaxed.problem.claim.clauses[relaxed.boxes.clauses]
        self.rows = self.atoms.shape[:2]
        self.grid = np.indices(self.atoms.shape, sparse=True)[:2]
        starts = {position: np.int32(place.start) for position, place in self.plan.places.items()}
        self.stages = [
            (stage, known, sides, stage.inward(starts))
            for stage, known, sides in zip(self.plan.stages, relaxed.known, relaxed.sides)
        ]
        self.atom_floors = floors(relaxed.flat(self.result))[0]

    def by_unit(self, parts: Arrays) -> np.ndarray:
        flat = np.zeros((*self.rows, self.plan.units))
        for position, part in parts.items():
            if position in self.plan.places:
                flat[..., self.plan.places[position]] = np.asarray(part).reshape(*self.rows, -1)
        return flat

    def backward(self, dials: Dials) -> tuple[Plane, list[Met]]:
        blend = np.zeros((*self.rows, self.atom_floors.shape[1]))
        np.add.at(blend, (*self.grid, self.atoms), np.asarray(dials.blend))
        offset = np.sum(blend * self.atom_floors[:, None], 2, where=blend != 0)
        weights, met, slopes = {self.result: blend}, [], jax.device_put(dials.slopes)
        for stage, known, sides, starts in reversed(self.stages):
            clock.check_time()
            lines = {}
            if own := stage.take(weights, self.rows):
                args = *known, sides, (own, offset), slopes, starts
                (pulled, offset), lines = self.run(stage, stage.passes.tuned_backward, *args)
                stage.give(weights, pulled)
            met.append(lines)
        slopes = np.asarray(weights.get(0, np.zeros((*self.rows, self.plan.graph.dimensions))))
        return Plane(slopes, np.asarray(offset)), met[::-1]

    def follow(self, planes: Plane, met: list[Met]) -> tuple[Dials, Arrays]:
        """The gradient of the bound, from the values where the planes are lowest."""
        boxes = self.relaxed.boxes
        values = {0: np.where(planes.slopes > 0, boxes.low[:, None], boxes.high[:, None])}
        slopes: Arrays = {}
        costs: Arrays = {}
        for (stage, known, sides, _), lines in zip(self.stages, met):
            clock.check_time()
            imports = stage.inward(values, stage.imports)
            reached, *sums = self.run(stage, stage.passes.follow, *known, sides, lines, imports)
            values |= stage.outward(reached)
            for total, parts in zip((slopes, costs), sums):
                for n, part in stage.outward(parts).items():
                    total[n] = np.add(total[n], part) if n in total else part
        blend = np.take_along_axis(np.asarray(values[self.result]), self.atoms, 2)
        return Dials(self.by_unit(slopes), blend), costs


def _better(found: PyTree, best: PyTree) -> PyTree:
    wins = found[0] > best[0]
    return jax.tree.map(
        lambda a, b: np.where(wins[(..., *[None] * (a.ndim - 2))], a, b), found, best
    )


@jax.jit
def _adam(
    dials: Dials, gradient: Dials, moments: list[Dials], rates: Dials, step: Array
) -> tuple[Dials, list[Dials]]:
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
    return Dials(jnp.minimum(moved.slopes, 1), blend), [mean, square]

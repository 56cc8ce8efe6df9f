"""Interval and CROWN bounds over a batch of boxes (Zhang et al., NeurIPS 2018).

A box hands the bounds of its units down to its parts, so only the units that are still loose
cost a backward pass. Those of all boxes are packed together.
"""

from __future__ import annotations

import copy
from typing import NamedTuple

import jax
import numpy as np

from jfuzz._bounds import clock
from jfuzz._bounds.reals.balls import Balls
from jfuzz._bounds.reals.graph import LARGEST, OWN_ROUNDING, Span
from jfuzz._bounds.reals.problem import Boxes, Problem, rows_of
from jfuzz._bounds.reals.segments import Form, Sides
from jfuzz._core.types import Array

# Of a unit's width. A smaller rest of its form isn't worth a backward pass.
_KINK_REST, _CURVE_REST = 0.01, 0.1


class Plane(NamedTuple):
    """`slopes @ input + offset`, which is nowhere in the box above what it bounds."""

    slopes: Array
    offset: Array

    def least(self, low: np.ndarray, high: np.ndarray, balls: Balls | None = None) -> np.ndarray:
        terms = self.slopes * np.where(self.slopes > 0, low, high)
        gain = balls.lowest(self.slopes, low, high)[0] if balls else 0
        return self.offset + (terms - OWN_ROUNDING * abs(terms)).sum(-1) + gain


class Relaxation:
    """The spans and lines of a graph over at most `plan.batch` boxes. Use it under `wide()`.

    Once the time is over it raises `OutOfTime`, at the next stage, since each may have to compile.

    Attributes:
        boxes: The boxes, with copies after the first `count` to fill the batch.
        unit_low, unit_high: [boxes, units]; NaN where a unit may be undefined.
        blame: [boxes, units, inputs], each input's share in the width of a unit.
            It is kept only where inputs are few.
    """

    def __init__(self, problem: Problem, boxes: Boxes) -> None:
        self.problem, self.plan, self.count = problem, problem.plan, len(boxes.seed)
        if self.count < self.plan.batch:
            boxes = rows_of(boxes, np.arange(self.plan.batch) % self.count)
        self.boxes = boxes
        own = jax.device_put(rows_of(problem.knowns.per_seed, boxes.seed))
        self.known = [(s.inward(problem.shared), s.inward(own)) for s in self.plan.stages]
        self.unit_low, self.unit_high = boxes.unit_low.copy(), boxes.unit_high.copy()
        inputs = self.plan.graph.dimensions * self.plan.few_inputs
        self.blame = np.zeros((*self.unit_low.shape, inputs), np.float32)
        zeros = np.zeros_like(boxes.low)
        self.spans = {0: Span(boxes.low, boxes.high, zeros, zeros)}
        self._forms = {0: Form.of_boxes(boxes.low, boxes.high)} if inputs else {}
        self.sides: list[dict[int, Sides]] = []
        self._columns: dict[int, np.ndarray] = {}
        if not problem.has_run:  # Each stage compiles while the next one is traced.
            for stage, known in zip(self.plan.stages, self.known):
                clock.check_time()
                stage.passes.prepare(*known, self.plan.batch, inputs and 1 + inputs)
        self._narrow((0,) * (0 in self.plan.places))
        for stage, known in zip(self.plan.stages, self.known):
            clock.check_time()
            imports = (stage.inward(own, stage.imports) for own in (self.spans, self._forms))
            spans, sides, forms = problem.run(stage, stage.passes.forward, *known, *imports)
            self._forms |= stage.outward(forms)
            self.spans |= stage.outward(spans)
            self.sides.append(sides)
            self._narrow(stage.watched)

    def with_lines(
        self, sides: list[dict[int, Sides]], columns: dict[int, np.ndarray]
    ) -> Relaxation:
        """Its planes use these lines, and also have slopes for these elements of operations."""
        other = copy.copy(self)
        other.sides, other._columns = jax.device_put(sides), columns
        return other

    def flat(self, position: int) -> Span:
        """On the host, as [boxes, elements]."""
        return Span(*(np.asarray(a).reshape(len(a), -1) for a in self.spans[position]))

    def _joined(self, positions: tuple[int, ...]) -> Span:
        return Span(*(np.concatenate(parts, 1) for parts in zip(*map(self.flat, positions))))

    def _narrow(self, positions: tuple[int, ...]) -> None:
        """Tightens the units of one stage, which lie side by side."""
        if not positions:
            return
        span, places = self._joined(positions), [self.plan.places[n] for n in positions]
        place = slice(places[0].start, places[-1].stop)
        low, high = self.unit_low[:, place], self.unit_high[:, place]
        # NaN in an inherited or a tightened bound says nothing, and NaN in an interval stays.
        low[:] = np.where(low > span.low, low, span.low)
        high[:] = np.where(high < span.high, high, span.high)
        signs_only = self.plan.signs_only[place]
        looseness = np.where(signs_only, np.minimum(-low, high), high - low)
        looseness *= self.plan.refined[place]
        if self._forms:
            terms, rest = self._joined_forms(positions)
            self.blame[:, place] = _shares(abs(terms[:, 1:]).transpose(0, 2, 1))
            # A backward pass can take off no more than the rest.
            is_near = rest < np.where(signs_only, _KINK_REST, _CURVE_REST) * (high - low)
            looseness *= ~is_near | (self.problem.balls is not None)
        box, unit = self._loosest(looseness[: self.count])
        planes = self._planes(positions, span, box, unit)
        least = self.least(planes, box)
        low[box, unit] = np.fmax(low[box, unit], least[:, 0])
        high[box, unit] = np.fmin(high[box, unit], -least[:, 1])
        if self.blame.size:
            spread = np.abs(planes.slopes).sum(1) * (self.boxes.high - self.boxes.low)[box]
            self.blame[box, place.start + unit] = _shares(spread)
        for position, own in zip(positions, places):
            shape = self.spans[position].low.shape
            least, most = (end[:, own].reshape(shape) for end in (self.unit_low, self.unit_high))
            self.spans[position] = self.spans[position]._replace(low=least, high=most)

    def _joined_forms(self, positions: tuple[int, ...]) -> Form:
        forms = [Form(*map(np.asarray, self._forms[n])) for n in positions]
        terms = [form.terms.reshape(*form.terms.shape[:2], -1) for form in forms]
        rests = [form.rest.reshape(len(form.rest), -1) for form in forms]
        return Form(np.concatenate(terms, 2), np.concatenate(rests, 1))

    def _loosest(self, looseness: np.ndarray) -> tuple[np.ndarray, ...]:
        """The boxes and units to tighten, up to the allowance of each box."""
        loose = looseness > 0
        allowance = self.boxes.allowance[: self.count, None]
        if (loose.sum(1, keepdims=True) > allowance).any():
            loose &= np.argsort(np.argsort(np.where(loose, -looseness, 0), 1), 1) < allowance
        return np.nonzero(loose)

    def planes(self, position: int, box: np.ndarray, element: np.ndarray) -> Plane:
        """[pairs, 2]: planes below each element of a value and its negative. `box` is sorted."""
        return self._planes((position,), self.flat(position), box, element)

    def _planes(
        self, positions: tuple[int, ...], span: Span, box: np.ndarray, element: np.ndarray
    ) -> Plane:
        """The elements of the values are numbered through, as in their joined `span`."""
        ops = [self.plan.graph.ops[position] for position in positions]
        ends = np.cumsum([op.size for op in ops])
        tile, tiles = self.plan.tile, self.plan.tiles
        counts = np.bincount(box, minlength=1)
        needed = -(-counts // tile)
        slot = (
            np.arange(len(box))
            + (tile * (np.cumsum(needed) - needed) - np.cumsum(counts) + counts)[box]
        )
        owners = np.repeat(np.arange(len(counts)), needed)
        width = self.plan.graph.dimensions + sum(map(len, self._columns.values()))
        parts = [Plane(np.zeros((0, 2, width)), np.zeros((0, 2)))]
        launched = []
        for first in range(0, len(owners), tiles):
            here = slice(*np.searchsorted(slot, [first * tile, (first + tiles) * tile]))
            rows, local = np.zeros((tiles * tile, 2, ends[-1])), slot[here] - first * tile
            rows[local, :, element[here]] = 1, -1
            split = zip(positions, ops, np.split(rows, ends[:-1], 2))
            weights = {n: own.reshape(tiles, 2 * tile, *op.shape) for n, op, own in split}
            launched.append((self._pull_back(weights, np.resize(owners[first:], tiles)), local))
            if len(launched) > 1:  # One pass runs while the one before it is read.
                parts.append(_pairs(*launched.pop(0)))
        slopes, offset = map(np.concatenate, zip(*parts, *(_pairs(*last) for last in launched)))
        return Plane(slopes, offset + floors(rows_of(span, (box, element))).T)

    def least(self, planes: Plane, box: np.ndarray) -> np.ndarray:
        """[len(box), planes]: the least of each box's planes in it."""
        seed, low, high = (a[box, None] for a in self.boxes[:3])
        return planes.least(low, high, self.problem.balls_at(seed))

    def _pull_back(self, weights: dict[int, np.ndarray], owners: np.ndarray) -> Plane:
        offset = np.zeros((self.plan.tiles, 2 * self.plan.tile))
        met: dict[int, Array] = {}
        for stage, known, sides in reversed(list(zip(self.plan.stages, self.known, self.sides))):
            if own := stage.take(weights, offset.shape):
                clock.check_time()
                args = *known, sides, owners, own, offset
                if self.plan.few_inputs:
                    pulled, offset = self.problem.run(stage, stage.passes.backward, *args)
                else:
                    meeting = stage.passes.backward_meeting
                    (pulled, offset), reached = self.problem.run(stage, meeting, *args)
                    met |= stage.outward(reached)
                stage.give(weights, pulled)
        slopes = [weights.get(0, np.zeros((*offset.shape, self.plan.graph.dimensions)))]
        for n, elements in self._columns.items():
            slopes.append(
                np.asarray(met[n]).reshape(*offset.shape, -1).take(elements, 2)
                if n in met
                else np.zeros((*offset.shape, len(elements)))
            )
        return Plane(np.concatenate(slopes, 2) if self._columns else slopes[0], offset)

    def atoms(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Per box, whether all is defined; per atom, whether intervals show it true, and false."""
        claim, ops = self.problem.claim, self.plan.graph.ops
        terms = Span(*(np.asarray(a)[: self.count] for a in self.spans[ops[-1].inputs[0]]))
        atoms = rows_of(self.flat(len(ops) - 1), slice(self.count))
        cancels = (terms.high > LARGEST).any(2) & (terms.low < -LARGEST).any(2)
        sizes = np.maximum(-terms.low, terms.high)
        overflows = sizes.sum(2, where=sizes <= LARGEST) > claim.most
        defined = ~(np.isnan(atoms.low) | np.isnan(atoms.high) | cancels | overflows).any(1)
        low, high = (np.where(claim.exact, terms[end].sum(2), atoms[end]) for end in (0, 1))
        holds = np.where(claim.strict, low > 0, low >= 0)
        return defined, holds, np.where(claim.strict, high <= 0, high < 0)


def _shares(sizes: np.ndarray) -> np.ndarray:
    return np.nan_to_num(sizes / (sizes.sum(-1, keepdims=True) + 1e-300))


def floors(span: Span) -> np.ndarray:
    """On a new first axis, the least that a value and its negative add to their linear parts."""
    error = span.slack + OWN_ROUNDING * np.maximum(-span.low, span.high)
    return np.stack([span.shift - error, -span.shift - error])


def _pairs(plane: Plane, slots: np.ndarray) -> Plane:
    slopes, offset = map(np.asarray, plane)
    return Plane(slopes.reshape(-1, 2, slopes.shape[-1])[slots], offset.reshape(-1, 2)[slots])

"""Counts the failing points in boxes of integers.

A box that fails whole counts by its volume, and a small one is run point by point.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np

from jfuzz._bounds import clock
from jfuzz._bounds.reals.crown import Relaxation
from jfuzz._bounds.reals.problem import Boxes, Problem, halve, rows_of, stacked, wide

SMALL_BOX = 1024


@dataclasses.dataclass
class Tally:
    """Failing points, and per input those where it is above 0 and below. All are Python ints."""

    total: int
    positive: np.ndarray
    negative: np.ndarray

    @classmethod
    def empty(cls, inputs: int) -> Tally:
        return cls(0, np.zeros(inputs, object), np.zeros(inputs, object))

    def add(self, totals: np.ndarray, positive: np.ndarray, negative: np.ndarray) -> None:
        """Each argument has a row for each box."""
        self.total += sum(totals.tolist())
        self.positive += positive.astype(object).sum(0)
        self.negative += negative.astype(object).sum(0)

    def add_whole(self, low: np.ndarray, high: np.ndarray) -> None:
        widths, above, below = (
            np.clip(size, 0, high - low + 1).astype(np.int64).astype(object)
            for size in (high - low + 1, high, -low)
        )
        volumes = widths.prod(1)
        self.add(volumes, volumes[:, None] // widths * above, volumes[:, None] // widths * below)


def count(
    problem: Problem,
    root: Boxes,
    run_boxes: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, ...]],
) -> tuple[Tally, bool]:
    """The tally of one seed's box, and whether it is complete.

    `run_boxes(low, high)` tallies boxes of at most `SMALL_BOX` points by running the function.
    """
    tally, stack, batch = Tally.empty(len(problem.whole)), [root], problem.plan.batch
    while stack:
        boxes = stack.pop()
        while len(boxes.seed) < batch and stack:
            boxes = stacked([stack.pop(), boxes])
        if len(boxes.seed) > batch:
            stack.append(rows_of(boxes, slice(-batch)))
            boxes = rows_of(boxes, slice(-batch, None))
        with wide():
            try:
                boxes, scores = _sift(problem, boxes, tally)
            except clock.OutOfTime:
                return tally, False
            boxes = _halved(boxes, scores, problem.whole)
            small = np.prod(boxes.high - boxes.low + 1, 1) <= SMALL_BOX
        if small.any():
            tally.add(*run_boxes(boxes.low[small], boxes.high[small]))
        if not small.all():
            stack.append(rows_of(boxes, ~small))
    return tally, True


def _sift(problem: Problem, boxes: Boxes, tally: Tally) -> tuple[Boxes, np.ndarray]:
    """Tallies the boxes that fail whole. Returns the undecided, and how much each input matters."""
    relaxed, clauses = Relaxation(problem, boxes), problem.claim.clauses
    defined, holds, fails = relaxed.atoms()
    box, atom = np.nonzero(~(holds | fails) & defined[:, None])
    planes = relaxed.planes(len(problem.plan.graph.ops) - 1, box, atom)
    least = planes.least(boxes.low[box, None], boxes.high[box, None])
    holds[box, atom], fails[box, atom] = (np.isfinite(least) & (least > 0)).T
    failing = np.any(np.all(fails[:, clauses], 2), 1) & defined
    passing = np.all(np.any(holds[:, clauses], 2), 1) & defined
    tally.add_whole(boxes.low[failing], boxes.high[failing])

    widths, scores = boxes.high - boxes.low, np.zeros(boxes.low.shape)
    spread = np.nan_to_num(np.abs(planes.slopes).sum(1) * widths[box]) * ~holds[box, atom, None]
    np.add.at(scores, box, spread)
    scores /= scores.sum(1, keepdims=True) + 1e-300
    scores += 0.05 * widths / (widths.max(1, keepdims=True) + 1)
    boxes = boxes._replace(
        unit_low=relaxed.unit_low[: relaxed.count], unit_high=relaxed.unit_high[: relaxed.count]
    )
    return rows_of((boxes, scores), ~failing & ~passing)


def _halved(boxes: Boxes, scores: np.ndarray, whole: np.ndarray) -> Boxes:
    """A single point stays as it is."""
    can_cut = boxes.high > boxes.low
    inputs, cut = np.where(can_cut, scores, -1).argmax(1), can_cut.any(1)
    return stacked([rows_of(boxes, ~cut), halve(rows_of(boxes, cut), inputs[cut], whole)])

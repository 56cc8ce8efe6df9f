"""How a box that stays open shrinks and is cut in two. All of it is NumPy, on the host."""

from __future__ import annotations

import numpy as np

from jfuzz._verify.reals.problem import Boxes, Problem, stacked
from jfuzz._verify.reals.tuning import Bounds

_SLOPE_VOTES = 0.2


def clip(boxes: Boxes, bounds: Bounds, defined: np.ndarray, whole: np.ndarray) -> Boxes:
    """Drops the part of each box where the planes of all its open clauses are above 0."""
    slopes, low, high = bounds.planes.slopes, boxes.low[:, None], boxes.high[:, None]
    reach = -bounds.planes.least(low, high)[..., None] / np.abs(slopes) * (1 + 1e-9)
    usable = defined[:, None, None] & (reach >= 0)
    upper = np.where(usable & (slopes > 0), np.nextafter(low + reach, np.inf), high)
    lower = np.where(usable & (slopes < 0), np.nextafter(high - reach, -np.inf), low)
    open_ = boxes.clauses[..., None] >= 0
    low = np.maximum(boxes.low, np.where(open_, lower, np.inf).min(1))
    high = np.minimum(boxes.high, np.where(open_, upper, -np.inf).max(1))
    return boxes._replace(
        low=np.where(whole, np.ceil(low), low), high=np.where(whole, np.floor(high), high)
    )


def input_scores(
    boxes: Boxes,
    bounds: Bounds,
    blame: np.ndarray,
    widths: np.ndarray,
    full: np.ndarray,
    kinks: np.ndarray,
) -> np.ndarray:
    """The gain from halving each input. `widths` were bounded, and `full` are the domain's."""
    now = boxes.high - boxes.low
    per_clause = np.abs(bounds.planes.slopes) * widths[:, None]
    if blame.size:
        # Loose kinks share their cost evenly: their own costs overrate the last layers.
        loose = bounds.costs > 0
        even = (bounds.costs @ kinks / (loose & kinks).sum(2))[..., None]
        votes = np.nan_to_num(np.where(loose & kinks, even, bounds.costs))
        vote = votes.sum(2, keepdims=True) / (loose.sum(2, keepdims=True) + 1e-300) + 1e-100
        per_clause *= _SLOPE_VOTES / (per_clause.sum(2, keepdims=True) + 1e-300)
        per_clause += votes / vote @ blame
    per_clause = np.nan_to_num(per_clause / per_clause.sum(2, keepdims=True))
    scores = np.sum(per_clause * (boxes.clauses[..., None] >= 0), 1) * np.nan_to_num(now / widths)
    # An input that the planes don't see is still split in the end, so the search is complete.
    share = np.nan_to_num(now / full)
    return scores + 0.002 * share / (share.max(1, keepdims=True) + 1e-300) * share


def divisible(problem: Problem, boxes: Boxes, full: np.ndarray) -> np.ndarray:
    """Per box and input, whether a cut would tell two values apart."""
    spacing = float(np.finfo(problem.dtype).eps) / 4 * np.maximum(-boxes.low, boxes.high)
    finest = np.where(problem.whole, 0, np.maximum(spacing, full * 2.0**-40))
    return boxes.high - boxes.low > finest


def halve(boxes: Boxes, inputs: np.ndarray, whole: np.ndarray) -> Boxes:
    """The lower halves of the boxes along `inputs`, then the upper ones."""
    cut = np.arange(len(whole)) == inputs[:, None]
    middle = boxes.low / 2 + boxes.high / 2
    below = np.where(whole, np.floor(middle), middle)
    lower = boxes._replace(high=np.where(cut, below, boxes.high))
    return stacked([lower, boxes._replace(low=np.where(cut, below + whole, boxes.low))])

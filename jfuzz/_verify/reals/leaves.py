"""Decides a box whose ReLUs are all split, by linear programming.

The solver only suggests multipliers and a point. The multipliers are checked here, so its
tolerances can't make a false proof.
"""

from __future__ import annotations

import numpy as np

from jfuzz._verify.reals.crown import Plane, Relaxation
from jfuzz._verify.reals.graph import OWN_ROUNDING


def decide(relaxed: Relaxation, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For the `chosen` boxes: whether the clause is proved, and the point closest to failing."""
    boxes, plan = relaxed.boxes, relaxed.plan
    atoms = relaxed.problem.claim.clauses[boxes.clauses[chosen, 0]]
    owners = [np.repeat(chosen, atoms.shape[1])]
    both = relaxed.planes(len(plan.graph.ops) - 1, owners[0], atoms.ravel())
    parts = [(both.slopes[:, 0], both.offset[:, 0])]
    for position, place in plan.places.items():
        row, unit = np.nonzero(sides := boxes.sides[chosen, place])
        both = relaxed.planes(position, chosen[row], unit)
        against = np.arange(len(row)), (sides[row, unit] > 0).astype(int)
        owners.append(chosen[row])
        parts.append((both.slopes[against], both.offset[against]))
    owner, (slopes, offset) = np.concatenate(owners), map(np.concatenate, zip(*parts))
    answers = [
        separate(Plane(slopes[owner == n], offset[owner == n]), boxes.low[n], boxes.high[n])
        for n in chosen
    ]
    return np.array([proved for proved, _ in answers]), np.stack([point for _, point in answers])


def separate(planes: Plane, low: np.ndarray, high: np.ndarray) -> tuple[bool, np.ndarray]:
    """Whether everywhere in the box some plane is above 0, and where the highest is lowest."""
    from scipy.optimize import linprog

    middle, reach = low / 2 + high / 2, high / 2 - low / 2
    usable = np.isfinite(planes.slopes).all(1) & np.isfinite(planes.offset)
    slopes, offset = planes.slopes[usable], planes.offset[usable]
    heights = slopes @ middle + offset
    scale = np.abs(slopes) @ reach + np.abs(heights) + 1e-300
    if not (usable.any() and np.isfinite(scale).all()):
        return False, middle
    solution = linprog(
        np.append(np.zeros(len(low)), 1),
        np.column_stack([slopes * reach / scale[:, None], -np.ones(len(scale))]),
        -heights / scale,
        bounds=[(-1, 1)] * len(low) + [(None, None)],
    )
    if not solution.success:
        return False, middle
    weights = np.maximum(-solution.ineqlin.marginals, 0) * scale.min() / scale
    combined = weights @ slopes
    least = weights @ offset + combined @ np.where(combined > 0, low, high)
    size = weights @ (np.abs(offset) + np.abs(slopes) @ np.maximum(-low, high))
    point = np.clip(middle + reach * solution.x[:-1], low, high)
    return bool(least > OWN_ROUNDING * size), point

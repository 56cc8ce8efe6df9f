"""Decides a part whose ReLUs are all split, by linear programming.

The solver only suggests multipliers and a point. The multipliers are checked here, so its
tolerances can't make a false proof.
"""

from __future__ import annotations

import numpy as np

from jfuzz._verify.reals.graph import OWN_ROUNDING
from jfuzz._verify.reals.units import passes
from jfuzz._verify.reals.units.condensing import Condensed
from jfuzz._verify.reals.units.parts import Parts, dials_of, lines_of


def decide(net: Condensed, part: Parts) -> tuple[bool, np.ndarray]:
    """Whether the part's assumptions contradict each other, and where they come closest to hold."""
    # Tightening leaves units on one side of 0, which is then assumed too.
    sides = np.where(net.kinks[:, None], np.where(part.low >= 0, 1, -1), part.sides)
    rows = np.flatnonzero(sides)
    each = part._replace(sides=sides, dials=np.repeat(part.dials, len(rows), 1))
    dials_of(net, each.dials)[2][:] = np.arange(len(sides))[:, None] == rows
    bound = passes.certain(net, lines_of(net, part), each)
    return separate(bound.slopes.T, bound.offset)


def separate(slopes: np.ndarray, offset: np.ndarray) -> tuple[bool, np.ndarray]:
    """Whether some plane is above 0 everywhere from -1 to 1, and where the highest is lowest."""
    from scipy.optimize import linprog

    sources = slopes.shape[1]
    scale = np.abs(slopes).sum(1) + np.abs(offset) + 1e-300
    if not np.isfinite(scale).all():
        return False, np.zeros(sources)
    solution = linprog(
        np.append(np.zeros(sources), 1),
        np.column_stack([slopes / scale[:, None], -np.ones(len(scale))]),
        -offset / scale,
        bounds=[(-1, 1)] * sources + [(None, None)],
    )
    if not solution.success:
        return False, np.zeros(sources)
    weights = np.maximum(-solution.ineqlin.marginals, 0) * scale.min() / scale
    least = weights @ offset - np.abs(weights @ slopes).sum()
    return bool(least > OWN_ROUNDING * (weights @ scale)), np.clip(solution.x[:-1], -1, 1)

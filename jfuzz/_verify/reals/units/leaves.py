"""Decides a part whose units are as good as linear, by linear programming.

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
    # Tightening leaves ReLUs on one side of 0, which is then assumed too. A curve has two ends.
    numbers, low, high = np.arange(len(part.low)), part.low[:, 0], part.high[:, 0]
    is_curve = ~net.kinks & (numbers < net.units)
    has_low = np.where(net.kinks, low >= 0, is_curve | (part.sides[:, 0] > 0))
    has_high = np.where(net.kinks, (high <= 0) & ~has_low, is_curve | (part.sides[:, 0] < 0))
    unit = np.eye(len(numbers), dtype=np.int8)
    sides = np.hstack([unit[:, has_low], -unit[:, has_high]])
    each = part._replace(sides=sides, dials=np.repeat(part.dials, sides.shape[1], 1))
    dials_of(net, each.dials)[2][:] = abs(sides)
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

"""Narrows the units of a part, each by a tuned bound of its own."""

from __future__ import annotations

from collections.abc import Generator

import numpy as np

from jfuzz._verify.reals.units import ascent, passes
from jfuzz._verify.reals.units.ascent import Effort, Goals
from jfuzz._verify.reals.units.condensing import Condensed
from jfuzz._verify.reals.units.parts import Parts, lines_of

_EFFORT = Effort(steps=15, tilt_rate=0.5, slope_rate=0.3, multiplier_rate=0.1)


def loose_units(net: Condensed, part: Parts, level: int) -> np.ndarray:
    rows, curve = net.levels[level]
    is_loose = (part.low[rows, 0] < 0) & (part.high[rows, 0] > 0) | (curve is not None)
    return rows.start + np.flatnonzero(is_loose)


def tighten(
    net: Condensed, fast: Condensed, part: Parts, level: int, spread: float | None = None
) -> Generator[None]:
    """Narrows one level of a single part in place, and yields between batches.

    With `spread`, which is about the range of the part's clause, only the inputs count where the
    part's assumptions hold. That narrows a unit to where the clause may fail, as in INVPROP
    (Kotha et al., NeurIPS 2023).
    """
    units, curve = loose_units(net, part, level), net.levels[level].curve
    if spread is None:
        net, fast = net.before(level), fast.before(level)
    own = Parts(*(a[: len(net.matrix)] for a in part))._replace(dials=Parts.whole(net).dials)
    lines, half = lines_of(net, own), net.batch // 2
    for some in np.split(units, range(half, len(units), half)) if len(units) else ():
        count, both = len(some), np.tile(some, 2)
        weights = np.zeros((len(net.matrix), 2 * count))
        weights[both, np.arange(2 * count)] = np.repeat([1, -1], count)
        goals = Goals(weights, (part.high - part.low)[both, 0] / (spread or np.inf))
        copies = own._replace(dials=np.repeat(own.dials, 2 * count, 1))
        tuned = ascent.tune(fast, lines, copies, _EFFORT, goals, 0 if curve is None else np.inf)
        least = passes.certain(net, lines, tuned, weights).least
        part.low[some, 0] = np.fmax(part.low[some, 0], least[:count])
        part.high[some, 0] = np.fmin(part.high[some, 0], -least[count:])
        yield

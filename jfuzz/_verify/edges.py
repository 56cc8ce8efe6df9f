"""The inputs on a domain's edge, as its user would write them.

A search rounds bounds inward, so that each finding is valid: `box(0.7, 1)` starts one float32
above `float32(0.7)`. A proof must cover that value too.
"""

from __future__ import annotations

import numpy as np

from jfuzz._core.types import Array
from jfuzz.domains import _intervals as intervals
from jfuzz.domains._base import Chart
from jfuzz.domains._rounding import nearest


def ends(chart: Chart, seeds: np.ndarray, rounded: bool = False) -> np.ndarray:
    """[2, *seeds.shape]: a float leaf's bounds in float64, or `rounded` to its nearest values."""
    wide = seeds.astype(np.float64)
    found: Array
    if isinstance(chart, intervals.Masked):
        found = np.where(chart.where, ends(chart.inner, seeds, rounded), wide)
    elif isinstance(chart, intervals.Stepped):
        found = ends(chart.interval, seeds, rounded)
    elif isinstance(chart, intervals.Around):
        reach = chart.reach.astype(np.float64)
        if rounded and not chart.relative:
            reach = np.maximum(reach, np.float64(nearest(chart.reach, seeds.dtype)))
        reach = reach * (np.abs(wide) if chart.relative else 1)
        found = [wide - reach, wide + reach]
        if chart.within is not None:
            found = np.clip(found, *ends(chart.within, seeds, rounded))
    elif isinstance(chart, intervals.Bounded):
        found = chart.given
    else:
        assert isinstance(chart, intervals.SeedRange)
        found = chart.bounds(seeds)  # type: ignore[arg-type]
    both = np.stack([np.broadcast_to(end, seeds.shape) for end in found]).astype(np.float64)
    return nearest(both, seeds.dtype).astype(np.float64) if rounded else both


def in_steps(chart: intervals.Stepped, seed: np.ndarray, code: np.ndarray) -> np.ndarray:
    """`code` steps from the seed, in float64."""
    wide = seed.astype(np.float64)
    if isinstance(chart.interval, intervals.Bounded):
        low = np.float64(chart.interval.given[0])
        moved = low + (np.round((wide - low) / chart.step) + code) * chart.step
    else:
        moved = wide + code * chart.step * (wide if chart.relative else 1)
    return np.where(code == 0, wide, moved)

"""The scale of codes that span a whole dtype: logarithmic in size, and linear below a floor.

The code stays the value itself, so that 0, 1 and a copy mean what they do in a box. Only draws and
steps are taken on this scale. A floor of 0 marks an element that is not on it.
"""

from __future__ import annotations

import numpy as np

from jfuzz._core.types import Array, namespace

_SHORT = 0.5  # Steps below this are taken from the value, as its logarithm has fewer digits.
_ORDINARY = 2  # How far an ordinary value lies from zero, or from a bound that excludes zero.


def _usable(floor: np.ndarray) -> np.ndarray:
    return np.where(floor > 0, floor, 1).astype(floor.dtype)


def to_log(a: Array, floor: np.ndarray) -> Array:
    xp, a, floor = namespace(a), a.astype(floor.dtype), _usable(floor)
    return xp.sign(a) * (xp.log(abs(a) + floor) - np.log(floor))


def from_log(logs: Array, floor: np.ndarray) -> Array:
    xp, floor = namespace(logs), _usable(floor)
    size = xp.minimum(xp.exp(abs(logs) + np.log(floor)), np.finfo(floor.dtype).max)
    return xp.sign(logs) * (size - floor)


def width(low: Array, high: Array, floor: np.ndarray) -> Array:
    return to_log(high, floor) - to_log(low, floor)


def slope(a: Array, floor: np.ndarray) -> Array:
    """Of the value, per unit on the scale."""
    return abs(a.astype(floor.dtype)) + floor


def moved(a: Array, step: Array, floor: np.ndarray) -> Array:
    xp, start = namespace(a, step), to_log(a, floor)
    sign = xp.where(a < 0, -1, 1).astype(floor.dtype)
    near = a.astype(floor.dtype) + sign * slope(a, floor) * xp.expm1(sign * step)
    return xp.where(abs(step) < _SHORT, near, from_log(start + step, floor)).astype(floor.dtype)


def ordinary(low: Array, high: Array, floor: np.ndarray) -> tuple[Array, Array]:
    """Bounds that leave out the extremes."""
    xp = namespace(low, high)
    centre = xp.clip(0, low, high)
    reach = xp.maximum(abs(centre), _ORDINARY)
    return (
        xp.where((floor > 0) & (low < centre), xp.maximum(centre - reach, low), low),
        xp.where((floor > 0) & (high > centre), xp.minimum(centre + reach, high), high),
    )

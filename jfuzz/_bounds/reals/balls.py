"""L2 balls, which cut the corners off a box. All of it is NumPy, on the host."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from jfuzz._bounds.reals.graph import OWN_ROUNDING

_NEWTON_STEPS = 6  # Each is exact until another input meets its bound.


class Balls(NamedTuple):
    """For each ball, the squares of `scales[ball] * (input - centre)` add up to at most 1.

    No two balls share an input. `centre` has the leading axes of the boxes that it goes with.
    """

    centre: np.ndarray
    scales: np.ndarray

    def of(self, seeds: np.ndarray | int) -> Balls:
        return self._replace(centre=self.centre[seeds])

    def misses(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Per box, whether it lies outside a ball."""
        nearest = np.clip(self.centre, low, high) - self.centre
        return (nearest**2 @ self.scales.T**2 > 1 + OWN_ROUNDING).any(-1)

    def lowest(
        self, slopes: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """How much higher `slopes @ input` is in the balls than its least in the box, and where."""
        corner = np.where(slopes > 0, low, high)
        gain, point = np.zeros(corner.shape[:-1]), corner.copy()
        for scales in self.scales:
            own = np.flatnonzero(scales)
            ends = ((a - self.centre)[..., own] * scales[own] for a in (low, high, corner))
            more, move = _in_unit_ball(slopes[..., own] / scales[own], *ends)
            gain += more
            point[..., own] = self.centre[..., own] + move / scales[own]
        return gain, point


@np.errstate(all="ignore")
def _in_unit_ball(
    slopes: np.ndarray, low: np.ndarray, high: np.ndarray, corner: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """By a Lagrange multiplier of `1 / (2 * stride)`. Any stride gives a valid bound."""

    def total(terms: np.ndarray) -> np.ndarray:
        return terms.sum(-1, keepdims=True)

    stride = total(slopes**2) ** -0.5
    for _ in range(_NEWTON_STEPS):
        move = np.clip(-stride * slopes, low, high)
        is_free = (low < move) & (move < high)
        exact = np.sqrt((1 - total(move**2 * ~is_free)) / total(slopes**2 * is_free))
        stride = np.where((exact > 0) & (exact < np.inf), exact, stride)
    move = np.clip(-stride * slopes, low, high)
    gain = total(slopes * (move - corner)) + (total(move**2) - 1) / (2 * stride)
    gain -= OWN_ROUNDING * (total(abs(slopes) * (abs(low) + abs(high))) + 1 / stride)
    return np.where(gain > 0, gain, 0)[..., 0], np.where(gain > 0, move, corner)

"""Parts of a box, and the lines that bound their units.

Arrays here have a column for each part, which keeps a level together in memory.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core import compiling
from jfuzz._core.types import Array
from jfuzz._verify.reals.graph import Span
from jfuzz._verify.reals.nonlinear import Curve
from jfuzz._verify.reals.problem import wide
from jfuzz._verify.reals.units.condensing import Condensed

Columns = TypeVar("Columns")
_LEAST_FLOAT = 5e-324  # Any more would flatten the chord of a tiny unit.
_CURVE_BATCH = 4096  # Lines of a curve are drawn so many at once, so that they compile once.


class Parts(NamedTuple):
    """The first three are per row. They may have one column that stands for all.

    Attributes:
        sides: 1 where a row is assumed to be at least `low`, and -1 at most `high`. A part
            assumes that the atoms of its clause are at most 0, and is closed if that can't be.
        dials: What is tuned for its bound; see `dials_of`. A part starts from its parent's.
    """

    low: np.ndarray
    high: np.ndarray
    sides: np.ndarray
    dials: np.ndarray

    @classmethod
    def whole(cls, net: Condensed, count: int = 1) -> Parts:
        low, high = (np.repeat(end[:, None], count, 1) for end in (net.low, net.high))
        dials = np.zeros((net.sources + net.units + len(low), count), np.float32)
        dials_of(net, dials)[1][:] = (high > -low)[: net.units]
        return cls(low, high, np.zeros(low.shape, np.int8), dials)

    @property
    def width(self) -> int:
        return self.dials.shape[1]

    @property
    def assumed(self) -> np.ndarray:
        """The bound that each side is about, and 0 where there is none."""
        return self.low * (self.sides > 0) + self.high * (self.sides < 0)


class Lines(NamedTuple):
    """Per unit, a line below with a slope from `flattest` to `steepest`, and a line above."""

    flattest: np.ndarray
    steepest: np.ndarray
    floor: np.ndarray
    chord: np.ndarray
    ceiling: np.ndarray
    tiltable: np.ndarray  # Of the first level.


def dials_of(net: Condensed, dials: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Views of the sources' tilts, the units' lower slopes, and the rows' multipliers."""
    middle = net.sources + net.units
    return dials[: net.sources], dials[net.sources : middle], dials[middle:]


def columns(arrays: Columns, chosen: np.ndarray | Sequence[int]) -> Columns:
    """Copies, by number."""
    return jax.tree.map(lambda a: a.take(chosen, -1), arrays)


def lines_of(net: Condensed, parts: Parts) -> Lines:
    low, high = parts.low[: net.units], parts.high[: net.units]
    below, above = np.clip(low, -np.inf, 0), np.clip(high, 0, np.inf)
    chord = (above / (above - below).clip(_LEAST_FLOAT, np.inf)).clip(low >= 0, 1)
    tiltable = net.hull.spans(low, high) & (net.levels[0].curve is None)
    flattest, steepest = ((low >= 0).astype(float), np.ceil(chord))
    lines = Lines(flattest, steepest, 0 * chord, chord, -chord * below, tiltable)
    for rows, curve in net.levels:
        if curve is not None:
            under, *others = _curve_lines(curve, low[rows], high[rows])
            for array, values in zip(lines, (under, under, *others)):
                array[rows] = values
    return lines


def _curve_lines(curve: Curve, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The slope and the offset of the line below, and then of the one above."""
    draw, shape = _drawing(curve), (-(-low.size // _CURVE_BATCH), _CURVE_BATCH)
    with wide():
        drawn = np.concatenate([*map(draw, np.resize(low, shape), np.resize(high, shape))], 1)
    return drawn[:, : low.size].reshape(4, *low.shape)


@functools.lru_cache(maxsize=64)
def _drawing(curve: Curve) -> Callable[[Array, Array], Array]:
    def draw(low: Array, high: Array) -> Array:
        operand = Span.between(low, high)
        lines = curve.lines(curve.span(operand), operand)
        return jnp.stack([part for line in lines for part in (*line.slopes, line.offset)])

    return compiling.Warming(draw)

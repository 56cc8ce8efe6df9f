"""Parts of a box, the lines that bound their units, and the two passes along those lines.

One goes back to a bound, and the other forward to its gradient. Arrays here have a column for each
part, which keeps a level together in memory.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._bounds.reals.graph import OWN_ROUNDING, Span
from jfuzz._bounds.reals.nonlinear import Curve
from jfuzz._bounds.reals.problem import wide
from jfuzz._bounds.reals.units.condensing import Condensed, Tilted
from jfuzz._core import compiling
from jfuzz._core.types import Array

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


class Bound(NamedTuple):
    """The `least` of the plane `slopes @ sources + offset`, which it takes at `point`.

    Attributes:
        weights: Those that reached the outputs of the units.
        gains: Per source, what a tilt of 1 adds to its slope.
    """

    least: np.ndarray
    slopes: np.ndarray
    offset: np.ndarray
    point: np.ndarray
    weights: np.ndarray
    tilted: Tilted
    gains: np.ndarray


def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Column by column."""
    return b[:, 0] @ a if b.shape[1] == 1 else np.einsum("ij,ij->j", a, b)


def clip_dials(net: Condensed, lines: Lines, dials: np.ndarray) -> None:
    """Within these ranges, any dials give a valid bound."""
    tilts, slopes, multipliers = dials_of(net, dials)
    tilts.clip(-1, 1, out=tilts)
    slopes.clip(lines.flattest, lines.steepest, out=slopes)
    multipliers.clip(0, np.inf, out=multipliers)


def certain(net: Condensed, lines: Lines, parts: Parts, goals: np.ndarray | float = 0.0) -> Bound:
    """Bounds `goals * rows` where the parts' assumptions hold, rounding included."""
    dials = parts.dials.astype(np.float64)
    clip_dials(net, lines, dials)
    pulls = dials_of(net, dials)[2] * parts.sides
    bound = backward(net, lines, dials, goals - pulls)
    sizes = np.maximum(-net.low, net.high)
    rest = dot(pulls, parts.assumed) - OWN_ROUNDING * (sizes @ (abs(pulls) + abs(goals)))
    least = np.where(np.isfinite(bound.least), bound.least + rest, np.nan)
    return bound._replace(least=least, offset=bound.offset + rest)


def backward(net: Condensed, lines: Lines, dials: np.ndarray, pulls: np.ndarray) -> Bound:
    """Bounds the sum of `pulls * rows`. It overwrites `pulls`."""
    tilts, slopes, _ = dials_of(net, dials)
    weights, offset = np.empty_like(pulls[: net.units]), np.zeros_like(pulls[0])
    for rows, curve in reversed(net.levels):
        weight = np.matmul(net.reading(rows).T, pulls[rows.stop :], out=weights[rows])
        falling = weight.clip(-np.inf, 0)  # Much faster than `minimum` or `where`.
        rising = weight - falling
        offset += dot(falling, lines.ceiling[rows])
        if curve is not None:
            offset += dot(rising, lines.floor[rows])
        rising *= slopes[rows]
        pulls[rows] += rising
        pulls[rows] += falling * lines.chord[rows]
    tilted = net.hull.tilted(tilts, lines.chord[rows], lines.tiltable)
    falling *= tilted.amount
    gains = net.hull.sizes.T @ falling
    falling *= tilted.lean
    pulls[rows] -= falling
    offset += dot(falling, net.hull.middle) + net.constant @ pulls - net.error @ abs(pulls)
    plane = net.matrix[rows.stop :, : net.sources].T @ pulls[rows.stop :]
    plane += net.hull.weights.T @ pulls[rows]
    plane += gains * tilts
    point = -np.sign(plane)
    least = offset + dot(plane, point)
    if net.balls is not None:
        gain, inside = net.balls.lowest(plane.T, np.array(-1.0), np.array(1.0))
        least += gain
        point[:] = inside.T
    return Bound(least, plane, offset, point, weights, tilted, gains)


def follow(
    net: Condensed, lines: Lines, dials: np.ndarray, bound: Bound
) -> tuple[np.ndarray, np.ndarray]:
    """The rows at the bound's point, along the lines that it met, and its gradient in the tilts."""
    (tilts, slopes, _), first = dials_of(net, dials), net.levels[0].rows
    from_sources = net.hull.weights, net.matrix[first.stop :, : net.sources]
    values = np.concatenate([block @ bound.point for block in from_sources])
    values += net.constant[:, None]
    falling = bound.weights[first].clip(-np.inf, 0)
    rise, gradient = net.hull.follow(bound.tilted, tilts * bound.point, values[first], falling)
    gradient += bound.gains * bound.point
    for rows, curve in net.levels:
        over = values[rows] * lines.chord[rows] + lines.ceiling[rows]
        if rows == first:
            over += rise
        met = values[rows] * slopes[rows]
        if curve is not None:
            met += lines.floor[rows]
        met -= over
        met *= bound.weights[rows] >= 0
        met += over
        values[rows.stop :] += net.reading(rows) @ met
    return values, gradient

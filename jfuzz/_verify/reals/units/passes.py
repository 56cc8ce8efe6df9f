"""The two passes over a condensed network: back to a bound, and forward to its gradient."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from jfuzz._verify.reals.graph import OWN_ROUNDING
from jfuzz._verify.reals.units.condensing import Condensed
from jfuzz._verify.reals.units.hull import Tilted
from jfuzz._verify.reals.units.parts import Lines, Parts, dials_of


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

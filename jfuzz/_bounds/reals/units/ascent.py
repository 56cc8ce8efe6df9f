"""Tunes the bounds of a condensed network by gradient ascent.

The slopes below the ReLUs are tuned as in α-CROWN (Xu et al., ICLR 2021), and the multipliers of
what is assumed as in β-CROWN (Wang et al., NeurIPS 2021). Any values of them give a valid bound,
so they are tuned in float32, and only `passes.certain` is trusted.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import numpy as np

from jfuzz._bounds.reals.units import passes
from jfuzz._bounds.reals.units.condensing import Condensed
from jfuzz._bounds.reals.units.passes import Bound, Lines, Parts, columns, dials_of, dot

_MOMENTUM = 0.5  # Low, since an ascent has only a few steps.
_LAST_PACE = 0.25  # Of the first.
_KEPT_STEPS = 3  # Earlier steps seldom end best, and are not worth a copy.
_SHED_SHARE = 0.2  # With fewer columns done, copying the others costs more than it saves.


class Effort(NamedTuple):
    steps: int
    tilt_rate: float
    slope_rate: float
    multiplier_rate: float


class Goals(NamedTuple):
    """Per column, the weights of a sum of rows to bound, and its size beside that of the atoms."""

    weights: np.ndarray
    scales: np.ndarray


class _Open(NamedTuple):
    """What the ascent holds for the columns that are still open."""

    numbers: np.ndarray
    against: np.ndarray
    assumed: np.ndarray
    goals: np.ndarray
    dials: np.ndarray
    rates: np.ndarray  # Of the multipliers.
    mean: np.ndarray
    square: np.ndarray


def tune(
    net: Condensed,
    lines: Lines,
    parts: Parts,
    effort: Effort,
    goals: Goals | None = None,
    enough: float = 0.0,
) -> Parts:
    """With dials that raise each bound, until it is above `enough`. `net` is in float32.

    Without `goals`, the multipliers of the atoms keep a sum of 1.
    """
    lines, count = jax.tree.map(np.float32, lines), parts.width
    zeros, best = functools.partial(np.zeros, dtype=np.float32), parts.dials.copy()
    passes.clip_dials(net, lines, best)
    at = _Open(
        np.arange(count),
        -parts.sides.astype(np.float32),
        parts.assumed.astype(np.float32),
        goals.weights.astype(np.float32) if goals else zeros((1, 1)),
        best.copy(),
        zeros((len(net.matrix), count)),
        zeros(best.shape),
        np.full_like(best, 1e-30),
    )
    for step in range(effort.steps + 1):
        pulls = dials_of(net, at.dials)[2] * at.against
        rest = dot(pulls, at.assumed)
        bound = passes.backward(net, lines, at.dials, np.add(pulls, at.goals, out=pulls))
        least = bound.least - rest
        is_done = least > enough
        if step == 0:
            highest = least
            at.rates[:] = effort.multiplier_rate * _scales(net, bound, goals)
        is_due = is_done | (step + _KEPT_STEPS > effort.steps)
        better = np.flatnonzero(is_due & (least > highest[at.numbers]))
        best[:, at.numbers[better]], highest[at.numbers[better]] = (
            at.dials[:, better],
            least[better],
        )
        if step == effort.steps or is_done.all():
            break
        if is_done.mean() > _SHED_SHARE:
            at, bound, lines = _shed((at, bound, lines), np.flatnonzero(~is_done))
        _climb(net, lines, at, bound, effort, step, blends=goals is None)
    return parts._replace(dials=best)


def _shed(arrays: tuple[_Open, Bound, Lines], kept: np.ndarray) -> tuple[_Open, Bound, Lines]:
    return jax.tree.map(lambda a: a if a.shape[-1] == 1 else columns(a, kept), arrays)


def _climb(
    net: Condensed, lines: Lines, at: _Open, bound: Bound, effort: Effort, step: int, blends: bool
) -> None:
    """One step of Adam, in place."""
    units, (dials, _, mean, square) = net.units, at[4:]
    values, by_tilts = passes.follow(net, lines, dials, bound)
    by_slopes = bound.weights.clip(0, np.inf) * values[:units]
    by_multipliers = (values - at.assumed) * at.against
    blend = dials_of(net, dials)[2][units:]
    if blends:
        by_multipliers[units:] -= dot(by_multipliers[units:], blend) * at.against[units:]
    change = np.concatenate([by_tilts, by_slopes, by_multipliers])
    mean *= np.float32(_MOMENTUM)
    mean += change
    square += np.square(change, out=change)
    np.divide(mean, np.sqrt(square, out=change), out=change)
    unbiased = (step + 1) ** 0.5 * (1 - _MOMENTUM) / (1 - _MOMENTUM ** (step + 1))
    pace = np.float32(unbiased * _LAST_PACE ** (step / effort.steps))
    rates = effort.tilt_rate * pace, effort.slope_rate * pace, at.rates * pace
    for part, rate in zip(dials_of(net, change), rates):
        part *= rate
    dials += change
    passes.clip_dials(net, lines, dials)
    if blends:
        blend += 1e-9 * at.against[units:]
        blend /= blend.sum(0)


def _scales(net: Condensed, bound: Bound, goals: Goals | None) -> np.ndarray:
    """Multipliers count in units of the weights that reach their level.

    The mean is over weights times ranges, so that rescaling a unit changes nothing.
    """
    ranges = (net.high - net.low)[:, None] + 1e-30
    sizes = abs(bound.weights) * ranges[: net.units]
    scales = np.ones((len(ranges), len(bound.least))) * (goals.scales if goals else 1)
    for rows, _ in net.levels:
        scales[rows] = (sizes[rows] + sizes[rows].mean(0) + sizes.mean(0) / 8) / ranges[rows]
    return scales

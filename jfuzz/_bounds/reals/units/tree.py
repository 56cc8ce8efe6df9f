"""Proves the clauses of one box by tightening and splitting its units."""

from __future__ import annotations

from collections.abc import Generator
from typing import NamedTuple

import jax
import numpy as np

from jfuzz._bounds.reals.graph import OWN_ROUNDING
from jfuzz._bounds.reals.units import ascent, passes
from jfuzz._bounds.reals.units.ascent import Effort, Goals
from jfuzz._bounds.reals.units.condensing import Condensed
from jfuzz._bounds.reals.units.passes import Bound, Lines, Parts, columns, dials_of, lines_of

Points = np.ndarray | None
_ROOT = Effort(steps=40, tilt_rate=0.4, slope_rate=0.25, multiplier_rate=0.1)
_PART = Effort(steps=8, tilt_rate=0.3, slope_rate=0.2, multiplier_rate=0.2)
_FIRST_PARTS, _GROWTH = 128, 4  # A try may bound so many parts, and each next try more.
_CHEAP_TIGHTENING = 5e8  # Multiplications in one pass of all its bounds: a second or so in all.
_ROUNDS = 3  # Of tightening in one try. The third still gains a little.
_WORTHWHILE = 0.1  # Of the gap. Once tightening gains less, the tree has no more limit.
_FINEST = 1e-5  # Of a curve's range. Below it, its lines are off by rounding alone.
_SLIGHT = 0.1  # Of the gap. If lines cost less, it is the multipliers that are off.
_PROBED = 4  # Of each batch, the parts whose points are tried on the function.
_UNIT = Effort(steps=15, tilt_rate=0.5, slope_rate=0.3, multiplier_rate=0.1)


class Stuck(Exception):
    """Splitting units can't close a part. Halving inputs may."""


class _Root(NamedTuple):
    atoms: np.ndarray
    part: Parts
    bound: Bound


def prove(net: Condensed, clauses: np.ndarray) -> Generator[Points]:
    """Works a batch at a time, and yields inputs that may fail. It ends once all is proved.

    `clauses` has numbers of the atoms of `net`.
    """
    fast = net.in_float32()
    roots = yield from _open_roots(net, fast, clauses)
    # Tightening all units for all clauses is vital in deep, narrow networks. Where it is dear, as
    # with convolutions, trees get as much work first.
    bounds = 2 * (net.units - net.levels[0].rows.stop)
    if bounds * net.matrix.size > _CHEAP_TIGHTENING:
        while roots and (yield from _Clause(net, fast, roots[0]).prove(2 * bounds)):
            del roots[0]
    if roots and bounds:
        whole = Parts.whole(net)
        for level in range(1, len(net.levels)):
            yield from _tighten_level(net, fast, whole, level)
        net, fast = (n._replace(low=whole.low[:, 0], high=whole.high[:, 0]) for n in (net, fast))
        roots = yield from _open_roots(net, fast, np.stack([root.atoms for root in roots]))
    for root in roots:
        yield from _Clause(net, fast, root).prove(np.inf)


def _bounded(net: Condensed, fast: Condensed, parts: Parts) -> tuple[Parts, Bound]:
    lines = lines_of(net, parts)
    parts = ascent.tune(fast, lines, parts, _ROOT)
    return parts, passes.certain(net, lines, parts)


def _open_roots(
    net: Condensed, fast: Condensed, clauses: np.ndarray
) -> Generator[Points, None, list[_Root]]:
    """A part for each clause that one bound doesn't prove, the weakest first."""
    found = []
    for some in np.split(clauses, range(net.batch, len(clauses), net.batch)):
        roots = Parts.whole(net, len(some))
        atoms = net.units + some, np.arange(len(some))[:, None]
        roots.sides[atoms], roots.high[atoms] = -1, 0
        dials_of(net, roots.dials)[2][:] = roots.sides / roots.sides.sum(0)
        roots, bound = _bounded(net, fast, roots)
        open_ = np.flatnonzero(~(bound.least > 0))
        found += [_Root(some[n], *columns((roots, bound), [n])) for n in open_.tolist()]
        yield net.inputs_at(bound.point[:, open_])
    return sorted(found, key=lambda root: root.bound.least[0])


class _Clause:
    """Tries a tree, and if that grows too large, tightens the root and starts a larger one.

    Which of the two gains more varies widely between networks, so they get about equal work.
    """

    def __init__(self, net: Condensed, fast: Condensed, root: _Root) -> None:
        self.net, self.fast, self.root, self.least = net, fast, root.part, root.bound.least[0]
        self.spread = 2 * abs(root.bound.slopes).sum() - self.least

    def prove(self, most_room: float) -> Generator[Points, None, bool]:
        """False if it would take a try with more than `most_room` parts."""
        room, is_last = _FIRST_PARTS, len(self.net.levels) == 1
        while not (self.least > 0 or (yield from self._grow(most_room if is_last else room))):
            if is_last or (room := room * _GROWTH) > most_room:
                return False
            is_last = yield from self._tighten(room)
        return True

    def _tighten(self, room: int) -> Generator[Points, None, bool]:
        """The last levels that fit, since they gain the most. True if no more is to be had."""
        net, before = self.net, self.least
        levels = range(1, len(net.levels))  # The first keeps its hull.
        counts = [2 * len(_loose_units(net, self.root, level)) for level in levels]
        chosen = [n for n in levels if sum(counts[n - 1 :]) * _ROUNDS <= room]
        for _ in range(_ROUNDS * bool(chosen)):
            last = self.least
            for level in chosen:
                yield from _tighten_level(net, self.fast, self.root, level, self.spread)
            self.root, bound = _bounded(net, self.fast, self.root)
            self.least = np.inf if (self.root.low > self.root.high).any() else bound.least[0]
            if self.least > 0 or not _gains(last, self.least):
                break
        return len(chosen) == len(levels) and not _gains(before, self.least)

    def _grow(self, room: float) -> Generator[Points, None, bool]:
        """Depth first, which keeps memory small. False if it needs more parts than `room`."""
        net, stack = self.net, [self.root]
        while stack and room > 0:
            parts = _popped(stack, net.batch)
            room -= parts.width
            lines = lines_of(net, parts)
            parts = ascent.tune(self.fast, lines, parts, _PART)
            bound = passes.certain(net, lines, parts)
            open_ = np.flatnonzero(~(bound.least > 0))
            open_ = open_[np.argsort(-bound.least[open_])]
            parts, lines, bound = columns((parts, lines, bound), open_)
            yield net.inputs_at(bound.point[:, -_PROBED:])
            costs = _costs(net, parts, lines, bound)
            is_leaf = ~(costs.max(0) >= 0)
            # Where mostly products are loose, only smaller inputs help.
            loose = abs(bound.slopes[len(net.middle) :]).sum(0)
            if (loose > 4 * costs.clip(0, np.inf).sum(0))[~is_leaf].any():
                raise Stuck
            is_open = np.ones_like(is_leaf)
            for n in np.flatnonzero(is_leaf | _is_nearly_linear(net, costs, bound)).tolist():
                is_closed, point = _solve_leaf(net, columns(parts, [n]))
                yield net.inputs_at(point[:, None])
                if is_leaf[n] and not is_closed:
                    raise Stuck
                is_open[n] = not is_closed
            if len(inner := np.flatnonzero(is_open)):
                stack.append(_split(net, parts, inner, costs.argmax(0)[inner], bound.weights))
        return not stack


def _gains(before: float, after: float) -> bool:
    return after > before * (1 - _WORTHWHILE)


def _popped(stack: list[Parts], room: int) -> Parts:
    taken = []
    while stack and room:
        top = stack.pop()
        if top.width > room:
            stack.append(Parts(*(a[:, :-room] for a in top)))
            top = Parts(*(a[:, -room:] for a in top))
        taken.append(top)
        room -= top.width
    return jax.tree.map(lambda *arrays: np.concatenate(arrays, 1), *taken)


def _costs(net: Condensed, parts: Parts, lines: Lines, bound: Bound) -> np.ndarray:
    """Per unit, about what its lines cost the bound, or -1 if it can't be split.

    The line below a ReLU is tuned, so it is the chord that costs (Bunel et al., JMLR 2020).
    """
    low, high, sizes = parts.low[: net.units], parts.high[: net.units], abs(bound.weights)
    # A kink that no weight reaches yet may still matter once others are split.
    sizes += 1e-6 * sizes.mean(0) + 1e-100
    costs = (1e-3 * sizes - bound.weights.clip(-np.inf, 0)) * lines.ceiling
    can_split = (low < 0) & (high > 0)
    for rows, curve in net.levels:
        if curve is not None:
            between = (lines.chord - lines.flattest)[rows] * (low + high)[rows] / 2
            costs[rows] = sizes[rows] * abs(between + (lines.ceiling - lines.floor)[rows]) / 2
            can_split[rows] = (high - low)[rows] > _FINEST * (net.high - net.low)[rows, None]
    return np.where(can_split, costs, -1)


def _is_nearly_linear(net: Condensed, costs: np.ndarray, bound: Bound) -> np.ndarray:
    """Curves can be split without end, so a part is solved as a leaf once that gains little."""
    has_curves = any(level.curve is not None for level in net.levels)
    return has_curves & (costs.clip(0, np.inf).sum(0) < -_SLIGHT * bound.least)


def _split(
    net: Condensed, parts: Parts, chosen: np.ndarray, units: np.ndarray, weights: np.ndarray
) -> Parts:
    """Both sides of each chosen part, side by side. A kink is cut at 0, and a curve halfway."""
    both, is_kink = columns(parts, np.repeat(chosen, 2)), net.kinks[units]
    lower, upper = ((units, np.arange(n, both.width, 2)) for n in (0, 1))
    cuts = np.where(is_kink, 0, both.low[lower] / 2 + both.high[lower] / 2)
    both.high[lower], both.sides[lower], both.low[upper], both.sides[upper] = cuts, -1, cuts, 1
    # These multipliers give a side its parent's plane, where that met the line below.
    _, slopes, multipliers = dials_of(net, both.dials)
    rising = weights[units, chosen].clip(0, np.inf) * is_kink
    multipliers[lower], multipliers[upper] = rising * slopes[lower], rising * (1 - slopes[upper])
    return both


def _loose_units(net: Condensed, part: Parts, level: int) -> np.ndarray:
    rows, curve = net.levels[level]
    is_loose = (part.low[rows, 0] < 0) & (part.high[rows, 0] > 0) | (curve is not None)
    return rows.start + np.flatnonzero(is_loose)


def _tighten_level(
    net: Condensed, fast: Condensed, part: Parts, level: int, spread: float | None = None
) -> Generator[None]:
    """Narrows one level of a single part in place, and yields between batches.

    With `spread`, which is about the range of the part's clause, only the inputs count where the
    part's assumptions hold. That narrows a unit to where the clause may fail, as in INVPROP
    (Kotha et al., NeurIPS 2023).
    """
    units, curve = _loose_units(net, part, level), net.levels[level].curve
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
        tuned = ascent.tune(fast, lines, copies, _UNIT, goals, 0 if curve is None else np.inf)
        least = passes.certain(net, lines, tuned, weights).least
        part.low[some, 0] = np.fmax(part.low[some, 0], least[:count])
        part.high[some, 0] = np.fmin(part.high[some, 0], -least[count:])
        yield


def _solve_leaf(net: Condensed, part: Parts) -> tuple[bool, np.ndarray]:
    """Whether the part's assumptions contradict each other, and where they come closest to hold.

    Its units are as good as linear, so it is a linear program. The solver only suggests
    multipliers, which are checked here, so its tolerances can't make a false proof.
    """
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
    return _separate(bound.slopes.T, bound.offset)


def _separate(slopes: np.ndarray, offset: np.ndarray) -> tuple[bool, np.ndarray]:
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

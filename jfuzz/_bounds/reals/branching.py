"""Branch and bound over the boxes of many seeds at once."""

from __future__ import annotations

import collections
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jfuzz._bounds import clock
from jfuzz._bounds.reals import tuning
from jfuzz._bounds.reals.crown import Relaxation
from jfuzz._bounds.reals.problem import Boxes, Problem, halve, repeated, rows_of, stacked, wide
from jfuzz._bounds.reals.tuning import Bounds, Effort
from jfuzz._bounds.reals.units import tree
from jfuzz._bounds.reals.units.condensing import MOST_ENTRIES, condense
from jfuzz._core.arrays import one_blas_thread

_FEW_INPUTS = Effort(steps=5, slope_rate=0.35, blend_rate=0.2)
_MANY_INPUTS = Effort(steps=15, slope_rate=0.25, blend_rate=0.1)
_PART_WORK = 2e7  # Multiplications that a part may spend on tightening its units.
_MOST_STUCK = 2000
_TRIES_PER_STEP = 3
_LANES_PER_SEED, _ATTACK_STEPS = 16, 20
# In the choice of an input to halve, beside one vote for each loose unit.
_SLOPE_VOTES, _WIDTH_VOTES = 0.2, 0.002


class _Tree(NamedTuple):
    """A whole box whose units are being split."""

    box: Boxes
    clauses: np.ndarray
    work: Iterator[tree.Points] | None = None  # None until there is memory for it.
    entries: int = 0


class Search:
    """Decides the box from `low` to `high` of each of `seeds`.

    `fails(seed, point)` runs the user's function; nothing else refutes. With few inputs, boxes
    are halved. With many, units are split, and boxes halved only if that gets stuck.

    Attributes:
        witnesses: A failing point for each refuted seed.
        proved: The seeds whose boxes are all closed.
        stuck: Per seed, how many boxes could be neither bounded nor split.
        closest: Per seed, the least margin seen and its point.
    """

    def __init__(
        self,
        problem: Problem,
        seeds: np.ndarray,
        box: tuple[np.ndarray, np.ndarray],
        fails: Callable[[int, np.ndarray], bool],
    ) -> None:
        """`box` has a row for every seed of the problem."""
        self.problem, (self.low, self.high), self.fails = problem, box, fails
        self.witnesses: dict[int, np.ndarray] = {}
        self.proved: set[int] = set()
        self.stuck: collections.Counter[int] = collections.Counter()
        self.undefined: set[int] = set()
        self.closest: dict[int, tuple[float, np.ndarray]] = {}
        self.steps = 0
        self._stacks: dict[int, list[Boxes]] = {int(seed): [] for seed in seeds}
        self._unstarted = set(self._stacks)
        self._trees: dict[int, _Tree] = {}
        self._rng = np.random.default_rng(0)

    @property
    def open_seeds(self) -> list[int]:
        return list(self._stacks)

    def attack(self, starts: np.ndarray | None = None) -> None:
        """Descends from random points, and from each open seed's row of `starts`."""
        problem, seeds = self.problem, np.array(self.open_seeds, int)
        lanes = min(_LANES_PER_SEED, problem.plan.lanes)
        group, steps = problem.plan.lanes // lanes, min(_ATTACK_STEPS, problem.plan.most_steps)
        for start in range(0, len(seeds), group):
            if clock.is_over():
                return
            seed = np.resize(seeds[start : start + group], problem.plan.lanes)
            box = self.low[seed], self.high[seed]
            goal = self._rng.integers(-1, len(problem.claim.clauses), len(seed))
            goal = np.where(self._rng.random(len(seed)) < 0.3, -1, goal)
            stride = 10 ** self._rng.uniform(-2 if problem.plan.few_inputs else -0.7, 0, len(seed))
            points = _scattered(self._rng, *box)
            if starts is not None:
                first = np.unique(seed, return_index=True)[1]
                points[first], goal[first] = starts[seed[first]], -1
            for _ in range(-(-_ATTACK_STEPS // steps)):
                margins, points = problem.descend(seed, points, box, steps, goal, stride)
                self._try(seed, margins, points)
                if clock.is_over() or self._stacks.keys().isdisjoint(seed.tolist()):
                    break

    def drop(self, seeds: Iterable[int]) -> None:
        """Leaves them unproved."""
        for seed in seeds:
            self._stacks.pop(seed, None)
            self._trees.pop(seed, None)
            self._unstarted.discard(seed)

    def renew(self, seeds: Iterable[int]) -> None:
        """For seeds whose claims have been eased, since a tree holds on to the old ones."""
        for seed in self._trees.keys() & set(seeds):
            self._trees[seed] = _Tree(*self._trees[seed][:2])

    @np.errstate(all="ignore")
    def run(self, most_steps: float = np.inf, seconds: float = np.inf) -> None:
        """It can go on after `most_steps` or `seconds`, but not once the time is over."""
        last, pause = self.steps + most_steps, time.monotonic() + seconds
        while (
            self._stacks and self.steps < last and time.monotonic() < pause and not clock.is_over()
        ):
            # Whole boxes come first, since one bound settles most of them.
            grows = self._trees and not self._unstarted
            try:
                if grows and (self.steps % 2 or not any(self._stacks.values())):
                    seeds = [self._next_tree()]
                    self._grow(seeds[0])
                else:
                    boxes, roots = self._next_boxes()
                    seeds = np.unique(boxes.seed).tolist()
                    self._step(boxes, roots)
            except clock.OutOfTime:
                return self.drop(seeds)
            self._settle(seeds)
            self.steps += 1
            if self.steps % max(32, len(self._stacks)) == 0:
                self.attack()

    def _next_tree(self) -> int:
        """In turn, as many as fit in memory."""
        has_room = sum(one.entries for one in self._trees.values()) < MOST_ENTRIES
        seed = next(seed for seed, one in self._trees.items() if one.work or has_room)
        self._trees[seed] = self._trees.pop(seed)
        return seed

    def _grow(self, seed: int) -> None:
        box, clauses, work, _ = self._trees[seed]
        try:
            if work is None:
                atoms, numbers = np.unique(self.problem.claim.clauses[clauses], return_inverse=True)
                with wide():
                    net = condense(Relaxation(self.problem, box), 0, atoms)
                if net is None:
                    raise tree.Stuck
                work = tree.prove(net, numbers)
                self._trees[seed] = _Tree(box, clauses, work, net.matrix.size)
            with one_blas_thread():
                points = next(work)
        except StopIteration:
            del self._trees[seed]
        except tree.Stuck:
            del self._trees[seed]
            self._queue(box, clauses)
        else:
            if points is not None and len(points):
                self._probe(np.full(len(points), seed), points, np.full(len(points), 0.25))

    def _next_boxes(self) -> tuple[Boxes, np.ndarray]:
        """Takes from the top of each seed's stack in turn. Depth first keeps memory small."""
        room, taken, roots = self.problem.plan.batch, [], []
        while room and (
            ready := [s for s in self._stacks if self._stacks[s] or s in self._unstarted]
        ):
            for seed in ready[:room]:
                share = max(1, min(room, self.problem.plan.batch // len(ready)))
                stack = self._stacks[seed] = self._stacks.pop(seed)  # To the back of the queue.
                if root := seed in self._unstarted:
                    self._unstarted.remove(seed)
                    index = np.array([seed])
                    stack.append(self.problem.roots(index, self.low[index], self.high[index]))
                top = stack.pop()
                if len(top.seed) > share:
                    stack.append(rows_of(top, slice(-share)))
                    top = rows_of(top, slice(-share, None))
                taken.append(top)
                roots += [root] * len(top.seed)
                room -= len(top.seed)
                if not room:
                    break
        return stacked(taken), np.array(roots)

    def _step(self, boxes: Boxes, roots: np.ndarray) -> None:
        problem, count = self.problem, len(roots)
        with wide():
            relaxed = Relaxation(problem, boxes)
            defined, holds, _ = relaxed.atoms()
            if not problem.plan.few_inputs:
                holds |= _held_by_planes(relaxed, ~holds & (roots & defined)[:, None])
            evident = holds[:, problem.claim.clauses].any(2) & defined[:, None]
            if balls := problem.balls_at(boxes.seed):
                evident |= balls.misses(boxes.low, boxes.high)[:, None]
            low, high = relaxed.unit_low[:count], relaxed.unit_high[:count]
            boxes = boxes._replace(unit_low=low, unit_high=high, allowance=np.zeros(count, int))
            open_ = (boxes.clauses >= 0) & ~np.take_along_axis(evident, boxes.clauses, 1)
            for n in np.flatnonzero(roots & ~evident.all(1)):
                box, clauses = rows_of(boxes, [n]), np.flatnonzero(~evident[n])
                if defined[n] and not problem.plan.few_inputs:
                    self._trees[int(boxes.seed[n])], open_[n] = _Tree(box, clauses), False
                else:
                    self._queue(box, clauses[clauses >= problem.slots])
            if not open_.any():
                return
            effort = _FEW_INPUTS if problem.plan.few_inputs else _MANY_INPUTS
            bounds = tuning.bound(relaxed, effort, open_ & defined[:, None])
        open_ &= ~(np.isfinite(bounds.least) & (bounds.least > 0) & defined[:, None])
        boxes = boxes._replace(
            clauses=np.where(open_, boxes.clauses, -1),
            dials=bounds.dials,
            allowance=np.full(count, problem.units_within(_PART_WORK)),
        )
        if len(rows := np.flatnonzero(open_.any(1))):
            self._divide(relaxed, rows, *rows_of((boxes, bounds, defined), rows))

    def _queue(self, box: Boxes, clauses: np.ndarray) -> None:
        """Copies of one box, which has been bounded, with these clauses in their slots."""
        slots = self.problem.slots
        groups = np.append(clauses, np.full(-len(clauses) % slots, -1)).reshape(-1, slots)
        if len(groups):
            copies = repeated(box, 0, len(groups))._replace(clauses=groups)
            self._stacks[int(box.seed[0])].append(copies)

    def _divide(
        self,
        relaxed: Relaxation,
        rows: np.ndarray,
        boxes: Boxes,
        bounds: Bounds,
        defined: np.ndarray,
    ) -> None:
        """Splits the `rows` of the relaxation that stay open."""
        problem, whole = self.problem, self.problem.whole
        least = np.where(boxes.clauses >= 0, np.nan_to_num(bounds.least, nan=-1e300), np.inf)
        weakest = np.arange(len(rows)), least.argmin(1)
        widths, full = boxes.high - boxes.low, (self.high - self.low)[boxes.seed]
        corners = np.where(bounds.planes.slopes[weakest] > 0, boxes.low, boxes.high)
        middles, shares = boxes.low / 2 + boxes.high / 2, np.nan_to_num(widths / full)
        strides = np.tile(shares.mean(1) / 4, 2)
        self._probe(np.tile(boxes.seed, 2), np.concatenate([corners, middles]), strides)

        can_cut = _divisible(problem, boxes, full)
        is_cut = can_cut.any(1)
        for n in np.flatnonzero(~is_cut):
            self._last_resort(rows_of(boxes, n), defined[n])
        scores = _input_scores(boxes, bounds, relaxed.blame[rows], shares, problem.plan.signs_only)
        inputs = np.where(can_cut, scores, -1).argmax(1)
        children = halve(rows_of(boxes, is_cut), inputs[is_cut], whole)
        order = np.argsort(-np.tile(least.min(1)[is_cut], 2), kind="stable")
        for seed in set(children.seed.tolist()) & self._stacks.keys():
            self._stacks[seed].append(rows_of(children, order[children.seed[order] == seed]))

    def _probe(self, seed: np.ndarray, points: np.ndarray, strides: np.ndarray) -> None:
        """Tries the points where bounds are lowest, and now and then descends from them."""
        steps = min(10 * (self.steps % 8 == 0), self.problem.plan.most_steps)
        box = self.low[seed], self.high[seed]
        self._try(seed, *self.problem.descend(seed, points, box, steps, -1, strides))

    def _last_resort(self, box: Boxes, defined: bool) -> None:
        """A box too small to cut. The function itself decides a single point."""
        seed = int(box.seed)
        if seed in self.witnesses or self.stuck[seed] >= _MOST_STUCK:
            return
        if self.fails(seed, box.low):
            self.witnesses[seed] = box.low
        elif (box.low < box.high).any():
            self.stuck[seed] += 1
            self.undefined.update([] if defined else [seed])

    def _try(self, seeds: np.ndarray, margins: np.ndarray, points: np.ndarray) -> None:
        tries: collections.Counter[int] = collections.Counter()
        for n in np.argsort(margins, kind="stable"):
            seed = int(seeds[n])
            tries[seed] += 1
            if tries[seed] > _TRIES_PER_STEP or seed in self.witnesses:
                continue
            if seed not in self.closest or margins[n] < self.closest[seed][0]:
                self.closest[seed] = float(margins[n]), points[n]
            if margins[n] <= 0 and self.fails(seed, points[n]):
                self.witnesses[seed] = points[n]
                self.drop([seed])

    def _settle(self, seeds: list[int]) -> None:
        for seed in seeds:
            if seed in self.witnesses or self.stuck[seed] >= _MOST_STUCK:
                self.drop([seed])
            elif not (self._stacks[seed] or seed in self._trees):
                del self._stacks[seed]
                self.proved.update([] if self.stuck[seed] else [seed])


def _held_by_planes(relaxed: Relaxation, wanted: np.ndarray) -> np.ndarray:
    """Per box and atom, whether a plane shows a `wanted` one to be above 0."""
    box, atom = np.nonzero(wanted)
    least = relaxed.least(relaxed.planes(len(relaxed.plan.graph.ops) - 1, box, atom), box)[:, 0]
    held = np.zeros_like(wanted)
    held[box, atom] = np.isfinite(least) & (least > 0)
    return held


def _input_scores(
    boxes: Boxes, bounds: Bounds, blame: np.ndarray, shares: np.ndarray, kinks: np.ndarray
) -> np.ndarray:
    """The gain from halving each input. `shares` are the boxes' widths over the domain's."""
    per_clause = np.abs(bounds.planes.slopes) * (boxes.high - boxes.low)[:, None]
    if blame.size:
        # Loose kinks share their cost evenly: their own costs overrate the last layers.
        loose = bounds.costs > 0
        even = (bounds.costs @ kinks / (loose & kinks).sum(2))[..., None]
        votes = np.nan_to_num(np.where(loose & kinks, even, bounds.costs))
        vote = votes.sum(2, keepdims=True) / (loose.sum(2, keepdims=True) + 1e-300) + 1e-100
        per_clause *= _SLOPE_VOTES / (per_clause.sum(2, keepdims=True) + 1e-300)
        per_clause += votes / vote @ blame
    per_clause = np.nan_to_num(per_clause / per_clause.sum(2, keepdims=True))
    scores = np.sum(per_clause * (boxes.clauses[..., None] >= 0), 1)
    # An input that the planes don't see is still split in the end, so the search is complete.
    return scores + _WIDTH_VOTES * shares**2 / (shares.max(1, keepdims=True) + 1e-300)


def _divisible(problem: Problem, boxes: Boxes, full: np.ndarray) -> np.ndarray:
    """Per box and input, whether a cut would tell two values apart."""
    spacing = float(np.finfo(problem.dtype).eps) / 4 * np.maximum(-boxes.low, boxes.high)
    finest = np.where(problem.whole, 0, np.maximum(spacing, full * 2.0**-40))
    return boxes.high - boxes.low > finest


def _scattered(rng: np.random.Generator, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """A point in each box. Many are on faces and corners, where rare failures often are."""
    share = rng.random(low.shape)
    snapped = rng.random(low.shape) < rng.choice([0, 0.5, 0.8], (len(low), 1))
    share = np.where(snapped, share.round(), share)
    return np.clip(low * (1 - share) + high * share, low, high)

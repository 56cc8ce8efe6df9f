"""Closes the gaps between proved bounds and attained values, by claims that lie between them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jfuzz._bounds import clock
from jfuzz._bounds.reals.branching import Search
from jfuzz._bounds.reals.builder import EXACT, Builder, Fixed, Term
from jfuzz._bounds.reals.clauses import Claim
from jfuzz._bounds.reals.crown import Relaxation
from jfuzz._bounds.reals.graph import LARGEST, Graph, Knowns, Unsupported
from jfuzz._bounds.reals.lowering import Lowering
from jfuzz._bounds.reals.problem import Plan, Problem, rows_of, wide
from jfuzz._bounds.subject import Subject
from jfuzz._jaxpr.program import Program
from jfuzz._verify.ranges.attained import Attained

_MOST_SLOPES = 1 << 22  # In the planes that are held at once: 64 MB.
At = tuple[np.ndarray, ...]  # The seed, the side and the element of each of some rows.
TOLERANCE = 1e-5  # Of an element's width. It is about what rounding costs a small float32 network.
_ULPS = 4  # No bound comes closer than the rounding of the last few operations.
_DESCENT_STEPS, _STRIDE = 20, 0.5  # The first step goes from the middle of a box to a corner.
_FIRST_SHARE = 0.25  # Of a gap, what the first claim leaves open.
_MOST_SHARE = 0.9  # A claim that leaves more open isn't worth a search.
_FIRST_PATIENCE = 24  # Steps before a claim is eased: enough to halve an input down to rounding.
_EASINGS = 4  # Then a claim that has halved the gap at first leaves 96 % of it.
_FEWEST_ROWS = 4  # In one search, where a batch holds few boxes.
_FAR = 1e30  # An endless gap counts as so many times the element's size.


class Pairs(NamedTuple):
    """Proved least values of `y[element]` and of its negative, in some of the boxes."""

    box: np.ndarray
    element: np.ndarray
    least: np.ndarray  # [pairs, 2]; -inf where the element may be undefined.


class Questions:
    """Two graphs that differ only at their ends, and so share most of their compiled code.

    One bounds all elements at once. The other claims a limit for one element, and reads both
    the element and the limit as known values, so that a new claim compiles nothing.

    Attributes:
        refusals: By its number, why a leaf of the output has no bounds. It counts as zeros.
    """

    def __init__(self, subject: Subject, program: Program) -> None:
        self.grid = grid = subject.grid
        self._dtype = subject.attack_dtype(program)
        self.refusals: dict[int, str] = {}
        b, operands = subject.operands()
        y = b.flat(*self._lowered(b, program, operands))
        self._all = self._problem(*b.finish(_atoms(b, y, y.shape[0])), np.arange(grid.count))
        # Their lack of rows tells these two from the function's own known values.
        index, limit = Fixed(np.zeros((0, 1)), True), Fixed(np.zeros(0), True)
        terms = b.flat(b.take(b.flat(y, b.negate(y)), index), b.negate(b.flat(limit)))
        self._graph, self._knowns = b.finish(_atoms(b, terms, 1))

    def _lowered(
        self, b: Builder, program: Program, args: list[Fixed | Term]
    ) -> list[Fixed | Term]:
        """Leaf by leaf if need be, so that one without a rule costs the others nothing."""
        try:
            return Lowering(b).run(program, args)
        except Unsupported:
            if len(program.outputs) == 1:
                raise
        leaves = []
        for number, output in enumerate(program.outputs):
            try:
                leaves += Lowering(b).run(program.keeping([output]), args)
            except Unsupported as error:
                self.refusals[number] = str(error)
                leaves.append(Fixed(np.zeros(output.aval.shape)))
        if len(self.refusals) == len(leaves):
            raise Unsupported(self.refusals[0])
        return leaves

    def _problem(self, graph: Graph, knowns: Knowns, seeds: np.ndarray) -> Problem:
        atoms = graph.ops[-1].size
        claim = Claim(np.zeros((1, 1), int), np.zeros(atoms, bool), np.ones(atoms, bool))
        balls = self.grid.balls and self.grid.balls.of(seeds)
        return Problem(graph, knowns, claim, self.grid.whole, self._dtype, balls)

    def claims(self, seeds: np.ndarray, index: np.ndarray, limits: np.ndarray) -> Problem:
        """Its seed `n` claims that `[*y, *-y][index[n]] >= limits[n]` for our seed `seeds[n]`.

        It reads `limits` in place. What a search has proved stays true if they are lowered.
        """
        asked = {2: index[:, None].astype(np.float64), 1: limits}
        known = self._knowns.per_seed.items()
        own = {position: a[seeds] if len(a) else asked[a.ndim] for position, a in known}
        return self._problem(self._graph, self._knowns._replace(per_seed=own), seeds)

    def bounds(
        self, seeds: np.ndarray, low: np.ndarray, high: np.ndarray, only: np.ndarray | None = None
    ) -> Iterator[Pairs]:
        """Without branching: by intervals, then by planes. `only` has one element for each box."""
        problem = self._all
        ops, batch = problem.plan.graph.ops, problem.plan.batch
        for start in range(0, len(seeds), batch):
            boxes = problem.roots(*rows_of((seeds, low, high), slice(start, start + batch)))
            if only is None:
                box, element = np.indices((len(boxes.seed), ops[-1].size)).reshape(2, -1)
            else:
                box, element = np.arange(len(boxes.seed)), only[start : start + batch]
            with wide():
                relaxed = Relaxation(problem, boxes)
                span = relaxed.flat(ops[-1].inputs[0])
            ends = np.stack([span.low[box, element], -span.high[box, element]], 1)
            defined = ~np.isnan(ends).any(1, keepdims=True)
            yield Pairs(start + box, element, _usable(ends, defined))
            most = max(_MOST_SLOPES // len(self.grid.whole), 1)
            for first in range(0, len(box), most):
                own, which, known = rows_of((box, element, defined), slice(first, first + most))
                with wide():
                    planes = relaxed.planes(len(ops) - 1, own, which)
                    least = relaxed.least(planes, own)
                yield Pairs(start + own, which, _usable(least, known & np.isfinite(least)))


def _atoms(b: Builder, terms: Term, count: int) -> Term:
    return b.total(b.rearrange(terms, [0], (count, terms.shape[0] // count)), 1, EXACT)


def _usable(least: np.ndarray, defined: np.ndarray) -> np.ndarray:
    """Beyond `LARGEST`, a number only stands for an infinity."""
    return np.where(defined & (least >= -LARGEST), np.minimum(least, LARGEST), -np.inf)


class Closer:
    """`seeds` are the numbers in the grid of the seeds that `attained` holds.

    `proved` has the least values as [seeds, 2, elements]. They hold whenever it is interrupted.
    """

    def __init__(self, questions: Questions, attained: Attained, seeds: np.ndarray) -> None:
        self.questions, self.attained, self.seeds = questions, attained, seeds
        self.grid, shape = questions.grid, attained.least.shape
        self.proved = np.full(shape, -np.inf)
        self._hopeless = np.zeros(shape, bool)  # No branching shows the element to be defined.
        self._has_rules = np.ones(shape[2], bool)
        for number in questions.refusals:
            self._has_rules[attained.places[number]] = False
        self._ceiling = np.full(shape, np.inf)  # Rounding or a jump keeps proofs below it.
        self._measured = np.full(shape, np.nan)  # The value whose rounding is in the ceiling.
        self._share = np.full(shape, _FIRST_SHARE)
        self._patience = np.full(shape, float(_FIRST_PATIENCE))

    def run(self) -> None:
        """Returns when no gap is open, and raises `OutOfTime` if the time is over first."""
        ends = self.grid.low[self.seeds], self.grid.high[self.seeds]
        for box, element, least in self.questions.bounds(self.seeds, *ends):
            least = np.where(self._has_rules[element, None], least, -np.inf)
            for side in (0, 1):
                self._prove((box, np.full(len(box), side), element), least[:, side])
        for seed, corners in enumerate(zip(*ends)):
            clock.check_time()
            for corner in corners:
                self.visit(seed, corner)
        if not len(rows := self.open_rows()):
            return
        plan = self._claims(rows[:1], np.zeros(1)).plan
        self._descend(rows, plan)
        while len(rows := self.open_rows()[: max(plan.batch // 2, _FEWEST_ROWS)]):
            clock.check_time()
            self._measure_rounding(rows)
            if len(rows := rows[self._is_open(self._at(rows))]):
                self._branch(rows)

    def visit(self, seed: int, point: np.ndarray) -> None:
        for x, is_valid in self.grid.readings(int(self.seeds[seed]), point):
            self.attained.visit(seed, x, point, is_valid)

    def open_rows(self) -> np.ndarray:
        """The widest gaps first. One that has been hard to narrow waits for the others."""
        rows = np.arange(self.proved.size)
        at = self._at(rows := rows[self._is_open(self._at(rows))])
        gaps = self._aims(at) - self.proved[at]
        widest = gaps.max(where=np.isfinite(gaps), initial=0) or 1
        return rows[np.argsort(-np.minimum(gaps, widest) / self._patience[at] ** 2, kind="stable")]

    def _at(self, rows: np.ndarray) -> At:
        return np.unravel_index(rows, self.proved.shape)

    def _aims(self, at: At) -> np.ndarray:
        """The most that can be proved, for all that is known."""
        return np.minimum(self.attained.seen[at], self._ceiling[at])

    def _tolerances(self, at: At) -> np.ndarray:
        seen, eps = self.attained.seen[at], self.attained.eps[at[2]]
        # Bounds near a point round as much again as those at it.
        rounding = _ULPS * eps * np.abs(seen) + seen - self._aims(at)
        return np.where(eps > 0, TOLERANCE * self.attained.widths(at[0], at[2]) + rounding, 0)

    def _is_open(self, at: At) -> np.ndarray:
        aims, given_up = self._aims(at), self._hopeless[at] | self.attained.undefined[at[0], at[2]]
        # An overflow or a pole on either side keeps bounds from showing that all is defined.
        is_infinite = np.isinf(self.attained.seen[at[0], :, at[2]]).any(1)
        given_up |= is_infinite & (self.proved[at] == -np.inf)
        is_wide = aims - self.proved[at] > self._tolerances(at)
        return is_wide & self._has_rules[at[2]] & ~given_up & (np.abs(aims) < LARGEST / 2)

    def _prove(self, at: At, least: np.ndarray) -> None:
        least = np.where(self.attained.eps[at[2]] > 0, least, np.ceil(least))
        self.proved[at] = np.maximum(self.proved[at], least)

    def _claims(self, rows: np.ndarray, limits: np.ndarray) -> Problem:
        seed, index = np.divmod(rows, self.proved[0].size)
        return self.questions.claims(self.seeds[seed], index, limits)

    def _descend(self, rows: np.ndarray, plan: Plan) -> None:
        """Once from the seed for each row, in at most half of the time."""
        kept, steps = clock.seconds_left() / 2, min(_DESCENT_STEPS, plan.most_steps)
        for some in np.split(rows, range(plan.lanes, len(rows), plan.lanes)):
            at = self._at(some)
            own, problem = self.seeds[at[0]], self._claims(some, self.attained.seen[at])
            starts, box = self.grid.home[own], (self.grid.low[own], self.grid.high[own])
            margins, points = problem.descend(np.arange(len(some)), starts, box, steps, -1, _STRIDE)
            for n in np.flatnonzero(margins < 0):
                self.visit(at[0][n], points[n])
                clock.check_time()
            if clock.seconds_left() < kept:
                return

    def _measure_rounding(self, rows: np.ndarray) -> None:
        """No proof gets above the bound over the single point that attains a value."""
        at = self._at(rows)
        # The function itself decides the single points of a stepped domain, with no rounding.
        wanted = (self.attained.eps[at[2]] > 0) & ~self.grid.whole.all()
        wanted &= np.isfinite(self.attained.least[at])
        rows = rows[wanted & (self._measured[at] != self.attained.least[at])]
        if not len(rows):
            return
        at = self._at(rows)
        own, best = self.seeds[at[0]], np.full(len(rows), -np.inf)
        visits = zip(self.attained.visits[at], self.grid.home[own])
        points = np.stack([home if v.point is None else v.point for v, home in visits])
        for box, _, least in self.questions.bounds(own, points, points, at[2]):
            best[box] = np.maximum(best[box], least[np.arange(len(box)), at[1][box]])
        self._ceiling[at] = np.minimum(self._ceiling[at], np.where(best > -np.inf, best, np.inf))
        self._hopeless[at] |= (best == -np.inf) & (self.proved[at] == -np.inf)
        self._measured[at] = self.attained.least[at]

    def _limits(self, at: At, shares: np.ndarray) -> np.ndarray:
        """Those that leave `shares` of the gaps open. An integer's lies between two integers."""
        aims = self._aims(at)
        limits = aims - np.maximum(shares * self._gaps(at), self._tolerances(at) / 2)
        limits = np.where(self.attained.eps[at[2]] > 0, limits, np.ceil(limits) - 0.5)
        return np.fmax(limits, -LARGEST)

    def _sizes(self, at: At) -> np.ndarray:
        sizes = self.attained.widths(at[0], at[2]) + np.abs(self._aims(at))
        return np.where(sizes > 0, sizes, 1)

    def _gaps(self, at: At) -> np.ndarray:
        gaps = self._aims(at) - self.proved[at]
        return np.where(gaps < np.inf, gaps, _FAR * self._sizes(at))

    def _branch(self, rows: np.ndarray) -> None:
        """One search, with a claim for each row.

        A claim is never refuted, but lowered below the value that was found, and also eased when
        it takes too long. The parts that are proved stay proved, so no work is lost.
        """
        at, numbers = self._at(rows), range(len(rows))
        shares = np.minimum(self._share[at], self._sizes(at) / self._gaps(at))
        limits, (is_eased, is_stuck) = self._limits(at, shares), np.zeros((2, len(rows)), bool)

        def lower() -> None:
            wanted = self._limits(at, shares)
            search.renew(np.flatnonzero(wanted < limits).tolist())
            np.minimum(limits, wanted, out=limits)

        def fails(number: int, point: np.ndarray) -> bool:
            self.visit(at[0][number], point)
            lower()
            return bool(self.attained.undefined[at[0][number], at[2][number]])

        problem, own = self._claims(rows, limits), self.seeds[at[0]]
        search = Search(
            problem, np.array(numbers), (self.grid.low[own], self.grid.high[own]), fails
        )
        patience = np.median(self._patience[at]) * max(len(rows) / problem.plan.batch, 1)
        search.attack()
        self._visit_closest(search, at)
        lower()
        for easings_left in reversed(range(_EASINGS + 1)):
            # Near the end a claim is eased sooner, since an unfinished proof gains nothing.
            kept = clock.seconds_left() * 2 / 3
            for _ in range(int(patience)):
                tried = limits.copy()
                search.run(most_steps=1)
                self._prove(at, np.where([n in search.proved for n in numbers], limits, -np.inf))
                is_new = np.array([search.stuck[n] > 0 for n in numbers]) & ~is_stuck
                self._give_up(rows[is_new], tried[is_new])
                is_stuck |= is_new
                search.drop(np.flatnonzero(is_stuck | ~self._is_open(at)).tolist())
                clock.check_time()
                if not search.open_seeds or clock.seconds_left() < kept:
                    break
            if not ((left := search.open_seeds) and easings_left):
                break
            shares[left], is_eased[left] = np.sqrt(shares[left]), True
            lower()
        self._visit_closest(search, at)
        is_hard = is_eased & ((shares > 0.5) | ~np.isin(numbers, [*search.proved]))
        self._patience[at] *= 1 + is_hard
        modest = np.clip(shares, _FIRST_SHARE, _MOST_SHARE)
        self._share[at] = np.where(is_eased | is_stuck, modest, self._share[at] ** 2)

    def _give_up(self, rows: np.ndarray, limits: np.ndarray) -> None:
        """For claims that met a box which can be neither bounded nor split."""
        at = self._at(rows)
        limits = np.where(self.attained.eps[at[2]] > 0, limits, np.floor(limits))
        self._ceiling[at] = np.minimum(self._ceiling[at], limits)
        self._hopeless[at] |= self.proved[at] == -np.inf

    def _visit_closest(self, search: Search, at: At) -> None:
        for number, (_, point) in search.closest.items():
            self.visit(at[0][number], point)
        search.closest.clear()

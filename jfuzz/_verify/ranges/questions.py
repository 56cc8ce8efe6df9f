"""What the prover is asked about a function's outputs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jfuzz._core.types import Array
from jfuzz._jaxpr.program import Program
from jfuzz._verify.grid import Grid
from jfuzz._verify.reals.builder import EXACT, Builder, Fixed, Term
from jfuzz._verify.reals.clauses import Claim
from jfuzz._verify.reals.crown import Relaxation
from jfuzz._verify.reals.graph import LARGEST, Graph, Knowns, Unsupported
from jfuzz._verify.reals.lowering import Lowering
from jfuzz._verify.reals.problem import Problem, rows_of, wide
from jfuzz._verify.subject import attack_dtype

_MOST_SLOPES = 1 << 22  # In the planes that are held at once: 64 MB.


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

    def __init__(self, program: Program, arrays: list[Array], grid: Grid, deadline: float) -> None:
        self.grid, self.deadline, self._dtype = grid, deadline, attack_dtype(program, grid)
        self.refusals: dict[int, str] = {}
        b = Builder(len(grid.whole))
        y = b.flat(*self._lowered(b, program, [*map(Fixed, arrays), *grid.operands(b)]))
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
            return Lowering(b, self.deadline).run(program, args)
        except Unsupported:
            if len(program.outputs) == 1:
                raise
        leaves = []
        for number, output in enumerate(program.outputs):
            try:
                leaves += Lowering(b, self.deadline).run(program.keeping([output]), args)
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
                relaxed = Relaxation(problem, boxes, self.deadline)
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

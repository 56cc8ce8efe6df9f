"""An evaluator that knows which iteration of each loop it is in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jfuzz._core.types import Array, PyTree
from jfuzz._jaxpr.evaluate import Evaluator
from jfuzz._jaxpr.program import Node, Program


class _Notes(NamedTuple):
    counts: tuple[Array, ...]  # For each enclosing loop, the iterations before this one.
    kept: PyTree


class Iterating(Evaluator):
    """A subclass overrides `operate`, and keeps in `kept` what is to be carried through loops."""

    def __init__(self, fuel: Array, kept: PyTree) -> None:
        super().__init__(fuel)
        self.notes = _Notes((), kept)
        self.loops: tuple[Node, ...] = ()

    @property
    def kept(self) -> PyTree:
        return self.notes.kept

    @kept.setter
    def kept(self, kept: PyTree) -> None:
        self.notes = self.notes._replace(kept=kept)

    def iteration(self, depth: int) -> list[Array]:
        """Of each enclosing loop, outermost first, then -1 up to `depth` loops."""
        rows = [
            loop.params["length"] - 1 - count if loop.params.get("reverse") else count
            for loop, count in zip(self.loops, self.notes.counts)
        ]
        return rows + [np.int32(-1)] * (depth - len(rows))

    def operate(self, node: Node, args: list[PyTree]) -> list[PyTree]:
        """Runs an operation that has no body."""
        return super().apply(node, args)

    def apply(self, node: Node, args: list[PyTree]) -> list[PyTree]:
        if not node.bodies:
            return self.operate(node, args)
        if node.name == "cond":
            return super().apply(node, args)
        outer, counts = self.loops, self.notes.counts
        self.loops, self.notes = (*outer, node), _Notes((*counts, np.int32(0)), self.kept)
        results = super().apply(node, args)
        self.loops, self.notes = outer, _Notes(counts, self.kept)
        return results

    def inside(self, body: Program, args: Sequence[PyTree], fuel: Array, notes: PyTree) -> PyTree:
        results, fuel, notes = super().inside(body, args, fuel, notes)
        if self.loops and body is self.loops[-1].bodies[-1]:
            notes = notes._replace(counts=(*notes.counts[:-1], notes.counts[-1] + 1))
        return results, fuel, notes


def loop_depth(program: Program) -> int:
    """How deeply its loops nest."""
    inner = ((node, body) for node in program.nodes for body in node.bodies)
    return max((loop_depth(body) + (node.name != "cond") for node, body in inner), default=0)


def as_iteration(rows: Sequence[float]) -> tuple[int, ...]:
    return tuple(int(row) for row in rows if row >= 0)

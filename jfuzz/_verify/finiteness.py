"""Proves that no NaN or infinity can occur, or names the lines that intervals can't clear."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import numpy as np

from jfuzz._core.types import take
from jfuzz._jaxpr.program import Node
from jfuzz._results.report.outline import place
from jfuzz._verify.floats import ranges
from jfuzz._verify.floats.analysis import Analysis
from jfuzz._verify.floats.ranges import Range
from jfuzz._verify.grid import Grid
from jfuzz._verify.reals.graph import OutOfTime
from jfuzz._verify.reals.plan import FEW_DIMENSIONS
from jfuzz._verify.subject import Subject

_MOST_BOXES, _MOST_CUTS = 400, 30
_MOST_LINES = 5


class Finiteness:
    """Both methods return "" for a proof, and else the reason why there is none."""

    def __init__(self, subject: Subject, grid: Grid, deadline: float) -> None:
        self.subject, self.grid, self.deadline = subject, grid, deadline
        self.program = subject.program.keeping(subject.program.outputs[:1])
        with np.errstate(all="ignore"):
            self.params = [
                *map(ranges.exactly, subject.arrays, (v.aval for v in self.program.inputs))
            ]
        for known in self.params:
            known.constant = False

    def all_seeds(self) -> str:
        """One pass over a box that holds those of all seeds."""
        grid = self.grid
        each = [self._leaves(n, grid.low[n], grid.high[n]) for n in range(grid.count)]
        return self._reason([ranges.union(*parts) for parts in zip(*each)])

    def one_seed(self, seed: int) -> str:
        """Halves the box while that may help, which is only where inputs are few."""
        grid, subject, first = self.grid, self.subject, ""
        full = grid.high[seed] - grid.low[seed]
        stack = [(grid.low[seed], grid.high[seed], 0)]
        for _ in range(_MOST_BOXES):
            low, high, cuts = stack.pop()
            inputs = [x for x, _ in grid.readings(seed, low)] if (low == high).all() else []
            if inputs and all(subject.confirmer.ends(subject.arrays, x) for x in inputs):
                fails = any(subject.trial(seed, x) for x in inputs)
                reason = "the function fails at a point on the domain's edge" * fails
            else:
                reason = self._reason(self._leaves(seed, low, high))
            if reason:
                first = first or reason
                if cuts == _MOST_CUTS or not 0 < (high > low).sum() <= FEW_DIMENSIONS:
                    break
                cut = np.arange(len(low)) == np.argmax((high - low) / np.where(full, full, 1))
                middle = np.where(grid.whole, np.floor(low / 2 + high / 2), low / 2 + high / 2)
                stack.append((low, np.where(cut, middle, high), cuts + 1))
                stack.append((np.where(cut, middle + grid.whole, low), high, cuts + 1))
            if not stack:
                return ""
        return first

    def _leaves(self, seed: int, low: np.ndarray, high: np.ndarray) -> list[Range]:
        """Decoding is monotonic, so the ends of a box give those of the input."""
        ends = [jax.tree.leaves(x) for end in (low, high) for x, _ in self.grid.readings(seed, end)]
        baselines = jax.tree.leaves(take(self.subject.baselines, seed))
        avals = [value.aval for value in self.program.inputs[len(self.params) :]]
        with np.errstate(all="ignore"):
            return [*map(_spanning, avals, *(leaves + baselines for leaves in ends))]

    def _reason(self, leaves: list[Range]) -> str:
        analysis = Analysis(self.deadline)
        try:
            (failed,) = analysis.run(self.program, [*self.params, *leaves])
        except OutOfTime:
            return "the time ran out"
        if not failed.high.any():
            return ""
        lines = sorted({_in_words(node, node in analysis.without_rule) for node in failed.causes})
        shown = [words for *_, words in lines[:_MOST_LINES]]
        shown += [f"{len(lines) - _MOST_LINES} more"] * (len(lines) > _MOST_LINES)
        return "intervals can't clear " + (
            "; ".join(shown) or "a value that is not finite as given"
        )


def _spanning(aval: Any, *values: Any) -> Range:
    each = [ranges.exactly(value, aval) for value in values]
    return dataclasses.replace(ranges.union(*each), raw=each[0].raw)


def _in_words(node: Node, lacks_rule: bool) -> tuple[str, int, str]:
    file, line = node.origin.location
    what = node.name + " in the derivative" * node.origin.transposed
    return file, line, f"{what} at {place(file, line)}" + " (it has no bound rule)" * lacks_rule

"""Proves that no NaN or infinity can occur, or names the lines that stay in doubt."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray

from jfuzz._core.types import is_inexact, is_key, take
from jfuzz._jaxpr.primitives.facts import is_known_dtype
from jfuzz._jaxpr.program import Node
from jfuzz._results.report.outline import place
from jfuzz._verify.budget import TIME_RAN_OUT
from jfuzz._verify.floats import executable, ranges
from jfuzz._verify.floats.analysis import Analysis
from jfuzz._verify.floats.executable import Executable
from jfuzz._verify.floats.ranges import Range
from jfuzz._verify.grid import Grid
from jfuzz._verify.reals.graph import OutOfTime
from jfuzz._verify.reals.plan import FEW_DIMENSIONS
from jfuzz._verify.subject import Subject

_MOST_BOXES, _MOST_CUTS = 400, 30
_MOST_LINES = 5


class Finiteness:
    """Its methods return "" for a proof, and else the reason why there is none.

    Intervals must clear the function as it is written, and then the program that XLA makes of it.
    """

    def __init__(self, subject: Subject, grid: Grid, deadline: float) -> None:
        self.subject, self.grid, self.deadline = subject, grid, deadline
        self.program = subject.program.keeping(subject.program.outputs[:1])
        with np.errstate(all="ignore"):
            self.params = [
                *map(ranges.exactly, subject.arrays, (v.aval for v in self.program.inputs))
            ]
        for known in self.params:
            known.constant = False

    @functools.cached_property
    def _executable(self) -> Executable:
        """What a finding would be confirmed on."""
        subject, target = self.subject, self.subject.target
        fn = functools.partial(subject.objective.must_be_finite, target)
        example = take(subject.seeds, 0)
        return executable.read(
            lambda *args: fn(*args), subject.arrays, example, deadline=self.deadline
        )

    def all_seeds(self) -> str:
        """One pass over a box that holds those of all seeds."""
        avals = [value.aval for value in self.program.inputs[len(self.params) :]]
        with np.errstate(all="ignore"):
            return self.doubt([*map(_hull, avals, self.grid.extremes())])

    def one_seed(self, seed: int) -> str:
        """Halves the box while that may help, which is only where inputs are few."""
        grid, subject, first = self.grid, self.subject, ""
        full = grid.high[seed] - grid.low[seed]
        stack = [(grid.low[seed], grid.high[seed], 0)]
        for _ in range(_MOST_BOXES):
            low, high, cuts = stack.pop()
            inputs = [x for x, _ in grid.readings(seed, low)] if (low == high).all() else []
            if time.monotonic() > self.deadline:
                return first or TIME_RAN_OUT
            if grid.balls and grid.balls.of(seed).misses(low, high):
                reason = ""
            elif inputs and all(subject.confirmer.ends(subject.arrays, x) for x in inputs):
                fails = any(subject.trial(seed, x) for x in inputs)
                reason = "the function fails at a point on the domain's edge" * fails
            else:
                reason = self.doubt(self._leaves(seed, low, high))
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
        ends = map(jax.tree.leaves, self.grid.hull(seed, low, high))
        avals = [value.aval for value in self.program.inputs[len(self.params) :]]
        with np.errstate(all="ignore"):
            return [*map(_spanning, avals, *ends)]

    def doubt(self, leaves: list[Range]) -> str:
        """Of the inputs whose leaves are in these ranges."""
        args = [*self.params, *leaves]
        try:
            return self._as_written(args) or self._as_compiled(args)
        except OutOfTime:
            return TIME_RAN_OUT

    def _as_written(self, args: list[Range]) -> str:
        analysis = Analysis(self.deadline)
        (failed,) = analysis.run(self.program, args)
        if not failed.high.any():
            return ""
        return _doubts(failed.causes, analysis, lambda node: node.origin.location)

    def _as_compiled(self, args: list[Range]) -> str:
        analysis, compiled = Analysis(self.deadline, compiled=True), self._executable
        stored = map(_as_stored, args, (value.aval for value in compiled.program.inputs))
        outputs = analysis.run(compiled.program, [*stored])
        doubted = [a for a in outputs if is_inexact(a) and not a.is_finite]
        if not doubted:
            return ""
        causes = frozenset().union(*(a.causes for a in doubted))
        return _doubts(causes, analysis, compiled.line_of) + ", once XLA has rewritten the function"


def _doubts(
    causes: frozenset[Node], analysis: Analysis, line_of: Callable[[Node], tuple[str, int]]
) -> str:
    lines = sorted({_in_words(node, *line_of(node), analysis.without_rule) for node in causes})
    shown = [words for *_, words in lines[:_MOST_LINES]]
    shown += [f"{len(lines) - _MOST_LINES} more"] * (len(lines) > _MOST_LINES)
    sources = "; ".join(shown) or "a value that is not finite as given"
    return f"intervals can't rule out a NaN or an infinity from {sources}"


def _as_stored(a: Range, aval: ShapedArray) -> Range:
    if not is_key(a):
        return a
    return (
        ranges.anything(aval) if a.raw is None else ranges.exactly(jax.random.key_data(a.raw), aval)
    )


def _hull(aval: ShapedArray, rows: Any) -> Range:
    if not is_known_dtype(aval):
        return ranges.anything(aval)
    wide = np.asarray(rows).astype(np.float64)
    return ranges.enclosing(wide.min(0), wide.max(0), aval.dtype)


def _spanning(aval: ShapedArray, *values: Any) -> Range:
    each = [ranges.exactly(value, aval) for value in values]
    return dataclasses.replace(ranges.union(*each), raw=each[0].raw)


def _in_words(node: Node, file: str, line: int, gaps: dict[Node, str]) -> tuple[str, int, str]:
    what = (
        f"{node.name} {gaps.get(node, '')}".strip() + " in the derivative" * node.origin.transposed
    )
    return file, line, f"{what} at {place(file, line)}" + " (it has no bound rule)" * (node in gaps)

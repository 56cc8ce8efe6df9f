"""Proves that no NaN or infinity can occur, or names the lines that stay in doubt."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.core import ShapedArray

from jfuzz._bounds import clock
from jfuzz._bounds.clock import TIME_RAN_OUT
from jfuzz._bounds.floats import executable, ranges
from jfuzz._bounds.floats.analysis import Analysis
from jfuzz._bounds.floats.executable import Executable
from jfuzz._bounds.floats.ranges import Range
from jfuzz._bounds.reals.graph import Unsupported
from jfuzz._bounds.reals.problem import FEW_DIMENSIONS
from jfuzz._bounds.subject import Property, Subject, float_names
from jfuzz._core.settings import own_settings
from jfuzz._core.types import Array, is_inexact, is_key
from jfuzz._jaxpr.origins import place
from jfuzz._jaxpr.primitives.facts import is_known_dtype
from jfuzz._jaxpr.program import Node
from jfuzz.objectives._base import Objective

_MOST_BOXES, _MOST_CUTS = 400, 30
_MOST_LINES = 5


def quick_proof(subject: Subject, objectives: Sequence[Objective], seconds: float) -> str:
    """The dtypes in which no input can fail the objectives, in words; or "" if that isn't shown.

    It takes one pass over a box that holds the domains of all seeds, and never runs the function.
    Only if that clears the function as it is written, is the function compiled. It stands in for a
    search, so it also requires that no loop may be endless, and that no overflow may be hidden.
    """
    if any(objective.proved_in != "floats" for objective in objectives):
        return ""
    programs = []
    with own_settings(), clock.limit(seconds):
        for objective in objectives:
            claim = Property(subject, objective.for_proofs())
            if claim.program.uses("while"):
                return ""
            try:
                if claim.is_empty or subject.grid.is_too_narrow.any():
                    return ""
                if Finiteness(claim, allows_overflow=not objective.follow_ups()).all_seeds():
                    return ""
            except Unsupported:
                return ""
            programs.append(claim.program)
    return ", ".join(float_names(*programs))


class Finiteness:
    """Its methods return "" for a proof, and else the reason why there is none.

    Intervals must clear the function as it is written, and then the program that XLA makes of it.
    """

    def __init__(self, claim: Property, allows_overflow: bool = True) -> None:
        self.allows_overflow = allows_overflow
        self.claim, self.subject, subject = claim, claim.subject, claim.subject
        self.program = claim.program.keeping(claim.program.outputs[:1])
        self.avals = [value.aval for value in self.program.inputs[len(subject.arrays) :]]
        with np.errstate(all="ignore"):
            self.params = [
                *map(ranges.exactly, subject.arrays, (v.aval for v in self.program.inputs))
            ]
        for known in self.params:
            known.constant = False

    @functools.cached_property
    def _executable(self) -> Executable:
        """What a finding would be confirmed on."""
        fn = functools.partial(self.claim.objective.must_be_finite, self.subject.target)
        return executable.read(lambda *args: fn(*args), self.subject.arrays, self.subject.seed(0))

    def all_seeds(self) -> str:
        """One pass over a box that holds those of all seeds."""
        with np.errstate(all="ignore"):
            return self.doubt([*map(_hull, self.avals, self.subject.grid.extremes())])

    def one_seed(self, seed: int) -> str:
        """Halves the box while that may help, which is only where inputs are few."""
        grid, claim, first = self.subject.grid, self.claim, ""
        full = grid.high[seed] - grid.low[seed]
        stack = [(grid.low[seed], grid.high[seed], 0)]
        for _ in range(_MOST_BOXES):
            low, high, cuts = stack.pop()
            inputs = [x for x, _ in grid.readings(seed, low)] if (low == high).all() else []
            if clock.is_over():
                return first or TIME_RAN_OUT
            if grid.balls and grid.balls.of(seed).misses(low, high):
                reason = ""
            elif inputs and all(claim.confirmer.ends(self.subject.arrays, x) for x in inputs):
                fails = any(claim.trial(seed, x) for x in inputs)
                reason = "the function fails at a point on the domain's edge" if fails else ""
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
        ends = map(jax.tree.leaves, self.subject.grid.hull(seed, low, high))
        with np.errstate(all="ignore"):
            return [*map(_spanning, self.avals, *ends)]

    def doubt(self, leaves: list[Range]) -> str:
        """Of the inputs whose leaves are in these ranges."""
        args = [*self.params, *leaves]
        try:
            return self._as_written(args) or self._as_compiled(args)
        except clock.OutOfTime:
            return TIME_RAN_OUT

    def _as_written(self, args: list[Range]) -> str:
        analysis = Analysis()
        (failed,) = analysis.run(self.program, args)
        if not failed.high.any():
            is_sound = self.allows_overflow or not analysis.may_overflow
            return "" if is_sound else "a value may overflow on the way to a finite result"
        return _doubts(failed.causes, analysis, lambda node: node.origin.location)

    def _as_compiled(self, args: list[Range]) -> str:
        analysis, compiled = Analysis(compiled=True), self._executable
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


def _hull(aval: ShapedArray, rows: Array) -> Range:
    if not is_known_dtype(aval):
        return ranges.anything(aval)
    wide = np.asarray(rows).astype(np.float64)
    return ranges.enclosing(wide.min(0), wide.max(0), aval.dtype)


def _spanning(aval: ShapedArray, *values: Array) -> Range:
    each = [ranges.exactly(value, aval) for value in values]
    return dataclasses.replace(ranges.union(*each), raw=each[0].raw)


def _in_words(node: Node, file: str, line: int, gaps: dict[Node, str]) -> tuple[str, int, str]:
    what = (
        f"{node.name} {gaps.get(node, '')}".strip() + " in the derivative" * node.origin.transposed
    )
    return file, line, f"{what} at {place(file, line)}" + " (it has no bound rule)" * (node in gaps)

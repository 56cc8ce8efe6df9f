"""Finds the fewest lines that, in a wider dtype, cure a loss of precision.

The program is compiled once in the wider dtype, with a switch for each line that rounds its
operands and results as the narrow dtypes would.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import os
from collections.abc import Collection
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jfuzz._core import compiling
from jfuzz._core.clock import later
from jfuzz._core.types import Array, Frame, Site, is_float, is_inexact
from jfuzz._core.values import widened
from jfuzz._jaxpr.analyses.differences import distance
from jfuzz._jaxpr.analyses.errors import may_overflow
from jfuzz._jaxpr.program import Node, Program, Value
from jfuzz._jaxpr.running import float64
from jfuzz._jaxpr.running.compact import any_of, non_finite
from jfuzz._jaxpr.running.evaluator import MOST_ITERATIONS, Step, evaluate
from jfuzz._jaxpr.running.precision import cast, may_round, rounded, run_in
from jfuzz._jaxpr.running.tape import Tape, executed, is_large
from jfuzz._locate.case import Case, site_of

_ORDINARY_ULPS = 8  # Of the largest output: an error that no choice of lines is worth curing.
_NARROWED = 8  # How many times a cure must cut the error.
_MOST_LINES = 8  # More would be no advice to keep some lines wide, but to widen everything.
Line = tuple[str, int]


class _Switches:
    def __init__(self, case: Case, program: Program) -> None:
        self.program = program
        floats = [
            n
            for n in program.walk()
            if n.outputs and not n.bodies and is_inexact(n.outputs[0].aval)
        ]
        self.narrowest = min(
            (jnp.finfo(n.outputs[0].aval.dtype) for n in floats), key=lambda info: info.nmant
        )
        self.dtype = np.dtype(np.float32 if self.narrowest.bits < 32 else np.float64)
        self.by_line: dict[Line, list[Node]] = {}
        for node in floats:
            if jnp.finfo(node.outputs[0].aval.dtype).bits < jnp.finfo(
                self.dtype
            ).bits and may_round(node):
                self.by_line.setdefault(node.origin.location, []).append(node)
        self._run = compiling.jit(
            self._outputs, compiling.BRISK if is_large(program) else compiling.HASTY
        )

    def _outputs(self, args: list[Array], are_wide: Array) -> list[Array]:
        numbers = {line: n for n, line in enumerate(self.by_line)}

        def visit(step: Step) -> list[Array]:
            node = step.node
            if node.origin.location not in numbers or not may_round(node):
                return run_in(self.dtype, node, step.args)
            is_wide = are_wide[numbers[node.origin.location]]

            def held(a: Array, value: Value) -> Array:
                is_narrow = is_float(value.aval) and value.constant is None
                return jnp.where(is_wide, a, rounded(a, value.aval.dtype)) if is_narrow else a

            results = run_in(self.dtype, node, [*map(held, step.args, node.inputs)])
            return [*map(held, results, node.outputs)]

        lift = functools.partial(cast, dtype=self.dtype)
        return evaluate(
            self.program, [*map(lift, args)], MOST_ITERATIONS, visit=visit, lift=lift
        ).outputs

    def run(self, args: list[Array], wide: Collection[Line]) -> list[np.ndarray]:
        with float64.in_float64() if self.dtype == np.float64 else contextlib.nullcontext():
            return widened(self._run(args, np.array([line in wide for line in self.by_line])))


class Cure(NamedTuple):
    lines: list[Line]  # In the order of execution.
    before: float  # The largest error in an output.
    after: float


class Widening:
    """For one failing input."""

    def __init__(self, case: Case, program: Program) -> None:
        self.case, self.program = case, program
        self.switches = case.cached(_Switches, program)

    @functools.cached_property
    def cure(self) -> Cure | None:
        """It narrows whole functions again first, and then single lines, while the cure holds."""
        switches, args = self.switches, self.case.args
        wide = list(switches.by_line)
        truth = switches.run(args, wide)

        def error(lines: Collection[Line]) -> float:
            gaps = map(distance, switches.run(args, lines), truth)
            return max(float(gap.max(initial=0)) for gap in gaps)

        size = max(np.abs(a[np.isfinite(a)]).max(initial=0) for a in truth)
        before, ordinary = error([]), _ORDINARY_ULPS * float(switches.narrowest.eps) * size
        if not before > 2 * ordinary:
            return None
        allowed = max(min(before / _NARROWED, _NARROWED * ordinary), ordinary)
        functions = collections.defaultdict(list)
        for line, (node, *_) in switches.by_line.items():
            functions[node.origin.span and node.origin.span.code].append(line)
        for group in (*functions.values(), *([line] for line in reversed(wide))):
            fewer = [line for line in wide if line not in group]
            if len(fewer) < len(wide) and error(fewer) <= allowed:
                wide = fewer
        return Cure(wide, before, error(wide)) if 0 < len(wide) <= _MOST_LINES else None

    def overflow_site(self) -> Site | None:
        """The first operation that overflows, if its line is among those that must be wider."""
        overflows = overflows_in(self.case, self.program)
        if not (overflows and self.cure):
            return None
        for tape, node in overflows:
            if node.origin.location in self.cure.lines:
                dtype = node.outputs[0].aval.dtype
                cause = f"{node.name} overflows: {dtype} ends at {float(jnp.finfo(dtype).max):,.5g}"
                evidence = (
                    f"With {self._lines_in_words()} in {self.switches.dtype}, {self._gain()}."
                )
                site = site_of(node, cause, "", iteration=tape.iteration, evidence=evidence)
                return self.with_lines(site)
        return None

    def first_site(self) -> Site | None:
        """For a program that is too large to follow operation by operation."""
        if not self.cure:
            return None
        node = self.switches.by_line[self.cure.lines[0]][0]
        cause = f"this line loses precision in {node.outputs[0].aval.dtype}"
        evidence = f"With {self._lines_in_words()} in {self.switches.dtype}, {self._gain()}."
        return self.with_lines(site_of(node, cause, "", evidence=evidence))

    def _lines_in_words(self) -> str:
        assert self.cure
        more = len(self.cure.lines) - 1
        return f"this line and {more} more" if more else "this line"

    def _gain(self) -> str:
        assert self.cure
        return f"the largest error falls from {self.cure.before:.3g} to {self.cure.after:.3g}"

    def with_lines(self, site: Site) -> Site:
        """With `needs_float32` and its remedy, which are worked out when they are first read."""
        if self.switches.dtype != np.float32:
            return site
        lines = later(lambda: self.cure.lines if self.cure else [], lambda error: [])

        def frames() -> tuple[Frame, ...]:
            return tuple(Frame.at(*line) for line in lines())

        def remedy() -> str:
            if not lines():
                return site.remedy
            listed = [f"    {os.path.basename(f.file)}:{f.line}  {f.source}" for f in frames()]
            head = "Compute this in float32, and cast the result back:"
            return "\n".join([head, *listed, f"Then {self._gain()}."])

        fields = {
            "needs_float32": frames,
            "remedy": remedy,
            "remedy_checked": lambda: bool(lines()),
        }
        return dataclasses.replace(site, **fields)  # type: ignore[arg-type]


def overflows_in(case: Case, program: Program) -> list[tuple[Tape, Node]]:
    """The operations that make an infinity of finite operands by leaving their dtype's range."""

    found = []
    for tape, node in executed(case.recorder(False), case.record(program), may_overflow):
        made, given = (
            sum(any_of(non_finite(tape.summary(v))) for v in some)
            for some in (node.outputs, node.inputs)
        )
        if made and not given and not (node.name == "div" and (tape[node.inputs[1]] == 0).any()):
            found.append((tape, node))
    return found

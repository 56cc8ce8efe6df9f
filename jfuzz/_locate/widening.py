"""Finds the fewest lines that, in a wider dtype, cure a loss of precision.

The program is compiled once in the wider dtype, with a switch for each line of each kind of module.
It rounds that line's operands and results as the narrow dtypes would.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import re
from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core import compiling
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
from jfuzz._locate import advice
from jfuzz._locate.case import Case, site_of

_ORDINARY_ULPS = 8  # Of the outputs: an error that no choice of lines is worth curing.
_NARROWED = 8  # How many times a cure must cut the error.

_OUTLYING = 8  # Times the median of the outputs.
_MOST_LINES = 8  # More would be no advice to keep some lines wide, but to widen everything.
Line = tuple[str, int]


class _Part(NamedTuple):
    """What one switch is for."""

    module: str  # With a star for each number, since the layers of a model share their code.
    line: Line

    @classmethod
    def of(cls, node: Node) -> _Part:
        return cls(re.sub(r"(?<=[./])\d+\b", "*", node.origin.scope), node.origin.location)


class _Switches:
    def __init__(self, case: Case, program: Program) -> None:
        self.program = program
        infos = {
            node: jnp.finfo(node.outputs[0].aval.dtype)
            for node in program.walk()
            if node.outputs and not node.bodies and is_inexact(node.outputs[0].aval)
        }
        self.narrowest = min(infos.values(), key=lambda info: info.nmant)
        self.dtype = np.dtype(np.float32 if self.narrowest.bits < 32 else np.float64)
        self.parts: dict[_Part, Node] = {}  # Each with its first operation.
        for node, info in infos.items():
            if info.bits < jnp.finfo(self.dtype).bits and may_round(node):
                self.parts.setdefault(_Part.of(node), node)
        options = compiling.BRISK if is_large(program) else compiling.HASTY
        self._run = compiling.jit(self._outputs, options)

    def _outputs(self, args: list[Array], are_wide: Array) -> list[Array]:
        numbers = {part: n for n, part in enumerate(self.parts)}

        def visit(step: Step) -> list[Array]:
            node = step.node
            if not may_round(node) or _Part.of(node) not in numbers:
                return run_in(self.dtype, node, step.args)
            is_wide = are_wide[numbers[_Part.of(node)]]

            def held(a: Array, value: Value) -> Array:
                is_narrow = is_float(value.aval) and value.constant is None
                return jnp.where(is_wide, a, rounded(a, value.aval.dtype)) if is_narrow else a

            results = run_in(self.dtype, node, [*map(held, step.args, node.inputs)])
            return [*map(held, results, node.outputs)]

        lift = functools.partial(cast, dtype=self.dtype)
        return evaluate(
            self.program, [*map(lift, args)], MOST_ITERATIONS, visit=visit, lift=lift
        ).outputs

    def run(self, args: list[Array], wide: Collection[_Part]) -> list[np.ndarray]:
        with float64.in_float64() if self.dtype == np.float64 else contextlib.nullcontext():
            return widened(self._run(args, np.array([part in wide for part in self.parts])))


class Cure(NamedTuple):
    parts: list[_Part]  # In the order of execution.
    before: float  # The largest error in an output.
    after: float
    outgrows: bool  # Whether the true result is too large for the dtype that the function returns.

    @property
    def lines(self) -> list[Line]:
        return [*dict.fromkeys(part.line for part in self.parts)]

    @property
    def gain(self) -> str:
        return f"the largest error falls from {self.before:.3g} to {self.after:.3g}"

    def in_words(self) -> str:
        listed = []
        for frame in (Frame.at(*line) for line in self.lines):
            modules = [
                p.module for p in self.parts if p.module and p.line == (frame.file, frame.line)
            ]
            inside = f", in {', '.join(modules)}" if modules else ""
            listed += [
                f"    {os.path.basename(frame.file)}:{frame.line}{inside}",
                f"        {frame.source}",
            ]
        if self.outgrows:
            listed.append("Return float32 too, as the result is too large for its dtype.")
        return "\n".join(["Compute this in float32:", *listed, f"Then {self.gain}."])


class Widening:
    """For one failing input."""

    def __init__(self, case: Case, program: Program) -> None:
        self.case, self.program = case, program
        self.switches = case.cached(_Switches, program)

    @functools.cached_property
    def cure(self) -> Cure | None:
        """It narrows modules or functions again, and then single lines, while the cure holds."""
        switches, args = self.switches, self.case.args
        wide = list(switches.parts)
        truth = switches.run(args, wide)

        def error_in(outputs: list[np.ndarray]) -> float:
            return max(float(gap.max(initial=0)) for gap in map(distance, outputs, truth))

        def error(parts: Collection[_Part]) -> float:
            return error_in(switches.run(args, parts))

        # One huge element, as in a residual stream, must not excuse the errors of the others.
        sizes = [np.nan_to_num(np.abs(a), posinf=0) for a in truth]
        usual = max((float(np.median(a)) for a in sizes if a.size), default=0)
        largest = max(a.max(initial=0) for a in sizes)
        size = min(largest, _OUTLYING * usual or largest)
        last_place = float(switches.narrowest.eps) * largest
        before = error([])
        ordinary = max(_ORDINARY_ULPS * float(switches.narrowest.eps) * size, last_place)
        if not before > 2 * ordinary:
            return None
        allowed = max(min(before / _NARROWED, _NARROWED * ordinary), ordinary)
        modules = collections.defaultdict(list)
        for part, node in switches.parts.items():
            modules[part.module or (node.origin.span and node.origin.span.code)].append(part)
        for group in (*modules.values(), *([part] for part in reversed(wide))):
            fewer = [part for part in wide if part not in group]
            if len(fewer) < len(wide) and error(fewer) <= allowed:
                wide = fewer
        as_run = widened(jax.tree.leaves(self.case.output))  # XLA rounds its sums in its own way.
        if [a.shape for a in as_run] == [a.shape for a in truth]:
            before = max(before, error_in(as_run))
        returned = zip(sizes, (value.aval for value in self.program.outputs))
        outgrows = any(
            is_float(like) and (a > jnp.finfo(like.dtype).max).any() for a, like in returned
        )
        cure = Cure(wide, before, error(wide), outgrows)
        return cure if 0 < len(cure.lines) <= _MOST_LINES else None

    def overflow_site(self) -> Site | None:
        """The first operation that overflows, if its line is among those that must be wider."""
        overflows = overflows_in(self.case, self.program)
        if not (overflows and self.cure):
            return None
        for tape, node in overflows:
            if node.origin.location in self.cure.lines:
                dtype = node.outputs[0].aval.dtype
                cause = f"{node.name} overflows: {dtype} ends at {float(jnp.finfo(dtype).max):,.5g}"
                return self._site(node, cause, self.cure, tape.iteration)
        return None

    def first_site(self) -> Site | None:
        """For a program that is too large to follow operation by operation."""
        if not self.cure:
            return None
        node = self.switches.parts[self.cure.parts[0]]
        cause = f"this line loses precision in {node.outputs[0].aval.dtype}"
        return self._site(node, cause, self.cure, ())

    def _site(self, node: Node, cause: str, cure: Cure, iteration: tuple[int, ...]) -> Site:
        more = f" and {len(cure.lines) - 1} more" if len(cure.lines) > 1 else ""
        evidence = f"With this line{more} in {self.switches.dtype}, {cure.gain}."
        return self.with_lines(site_of(node, cause, "", iteration=iteration, evidence=evidence))

    def with_lines(self, site: Site) -> Site:
        """With `needs_float32` and its remedy, which are worked out when they are first read."""
        if self.switches.dtype != np.float32:
            return site

        def cured() -> Site:
            if not (cure := self.cure):
                return site
            frames = tuple(Frame.at(*line) for line in cure.lines)
            return site.replaced(needs_float32=frames, remedy=cure.in_words(), remedy_checked=True)

        return advice.remedied_later(site, cured)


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

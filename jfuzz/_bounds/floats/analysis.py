"""Runs the interval rules over a program, through its loops and branches."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
from jax.core import ShapedArray

from jfuzz._bounds import clock
from jfuzz._bounds.floats import fusing, ranges, relations
from jfuzz._bounds.floats.arithmetic import ELEMENTWISE
from jfuzz._bounds.floats.arrays import ARRAYS
from jfuzz._bounds.floats.ranges import Range
from jfuzz._bounds.reals.problem import wide
from jfuzz._core.types import is_float, is_inexact
from jfuzz._jaxpr.analyses.errors import may_overflow
from jfuzz._jaxpr.primitives.facts import FACTS, UNCHANGED, beyond_rules, is_known_dtype, with_casts
from jfuzz._jaxpr.program import Node, Program, interpret

_MOST_UNROLLED = 300  # Steps of a loop, before ranges are sought that hold after any number.
_PATIENT_TRIES, _HASTY_TRIES = 30, 5  # Each doubles the ranges that grew.


class Analysis:
    """`without_rule` collects the operations whose results were taken to be anything, and why.

    In a `compiled` program, equal operations are copies that may round differently.
    """

    def __init__(self, compiled: bool = False) -> None:
        self.compiled = compiled
        self.without_rule: dict[Node, str] = {}
        self.may_overflow = False  # Whether any value may, even one that reaches no output.
        self._with_casts = functools.cache(with_casts)

    def run(self, program: Program, args: Sequence[Range]) -> list[Range]:
        values = [*program.outputs, *(value for node in program.nodes for value in node.inputs)]
        constants = dict.fromkeys(v for v in values if v.constant is not None)
        program = dataclasses.replace(program, inputs=[*program.inputs, *constants])
        with np.errstate(all="ignore"):
            known = [ranges.exactly(value.constant, value.aval) for value in constants]
            return interpret(program, [*args, *known], self._apply)

    def _apply(self, node: Node, args: list[Range]) -> list[Range]:
        clock.check_time()
        if node.bodies:
            return {"scan": self._scan, "while": self._while, "cond": self._cond}[node.name](
                node, args
            )
        if node.name in UNCHANGED:
            return args
        if beyond_rules(node):
            outputs = self._without_rule(node, args)
        elif same := relations.same_as_operand(node, args):
            return [same]
        elif casting := self._with_casts(node):
            return self.run(casting, args)
        else:
            outputs = self._by_rule(node, args) or self._without_rule(node, args)
            if not outputs[0].is_point and not is_float(outputs[0]):
                outputs = _run_exactly(node, args) or outputs
        return [
            self._finished(node, args, out, v.aval.shape) for out, v in zip(outputs, node.outputs)
        ]

    def _by_rule(self, node: Node, args: list[Range]) -> list[Range] | None:
        if node.name == "select_n" and len(args) == 3:
            args = [args[0], *(self._assuming(args[0], bool(n), a) for n, a in enumerate(args[1:]))]
        if node.name not in ELEMENTWISE and not all(a.low.size for a in args):
            return None
        rule = ELEMENTWISE.get(node.name) or ARRAYS.get(node.name)
        out = rule(node, *args) if rule else None
        if not isinstance(out, Range):
            return out
        out = self._filled(out, node.outputs[0].aval.shape)
        return [relations.narrowed(node, args, out)]

    def _assuming(self, test: Range, truth: bool, value: Range) -> Range:
        def redo(node: Node, args: list[Range]) -> Range | None:
            return self._apply(node, args)[0] if node.name in ELEMENTWISE else None

        return relations.assuming(test, truth, value, redo)

    def _without_rule(self, node: Node, args: list[Range]) -> list[Range]:
        if known := _run_exactly(node, args):
            return known
        if any(value.aval.size for value in node.outputs):
            self.without_rule[node] = beyond_rules(node)
        return [ranges.anything(value.aval) for value in node.outputs]

    @staticmethod
    def _filled(a: Range, shape: tuple[int, ...]) -> Range:
        if a.low.shape == a.high.shape == a.nan.shape == shape:
            return a
        a.low, a.high, a.nan = (np.broadcast_to(part, shape) for part in (a.low, a.high, a.nan))
        return a

    def _finished(self, node: Node, args: list[Range], out: Range, shape: tuple[int, ...]) -> Range:
        out = self._filled(out, shape)
        out.node, out.operands = node, args
        out.constant = all(a.constant for a in args)
        out.repeated = self.compiled and node.copies > 1
        out.wobble, out.shaky = fusing.wobble(node, args, out)
        inherited = frozenset().union(*(a.causes for a in args))
        if not out.is_finite:
            self.may_overflow |= may_overflow(node) and bool(out.infinite.any())
            out.causes = inherited or frozenset([node] * (not out.constant or bool(out.nan.any())))
        elif not is_float(out):
            out.causes = inherited  # So that the verdict knows why it may be a failure.
        else:
            out.causes = frozenset()
        return out

    def _cond(self, node: Node, args: list[Range]) -> list[Range]:
        index, last, results = args[0], len(node.bodies) - 1, []
        anywhere = bool(node.params.get("branches_platforms"))
        for n, body in enumerate(node.bodies):
            if anywhere or np.clip(index.low, 0, last) <= n <= np.clip(index.high, 0, last):
                given = [self._assuming(index, bool(n), a) if last == 1 else a for a in args[1:]]
                results.append(self.run(body, given))
        return (
            results[0] if len(results) == 1 else [ranges.union(*parts) for parts in zip(*results)]
        )

    def _scan(self, node: Node, args: list[Range]) -> list[Range]:
        constants, carry, scanned = node.scan_operands(args)
        length, stacked = node.params["length"], [v.aval for v in node.outputs[len(carry) :]]
        order = list(range(length))[:: -1 if node.params["reverse"] else 1]
        rows = {}
        if length > _MOST_UNROLLED:
            any_row = [_any_row(a) for a in scanned]
            step = lambda now: self.run(node.bodies[0], [*constants, *now, *any_row])  # noqa: E731
            settled = self._invariant(step, [*map(_cut_off, carry)], _PATIENT_TRIES, widen=False)
            if settled:
                rows, order, carry = dict.fromkeys(order, step(settled)[len(carry) :]), [], settled
        for index in order:
            out = self.run(node.bodies[0], [*constants, *carry, *(_row(a, index) for a in scanned)])
            carry, rows[index] = (
                [*map(_cut_off, out[: len(carry)])],
                [*map(_cut_off, out[len(carry) :])],
            )
        columns = ([rows[index][n] for index in range(length)] for n in range(len(stacked)))
        return [*carry, *map(_stack, columns, stacked)]

    def _while(self, node: Node, args: list[Range]) -> list[Range]:
        test_constants, body_constants, carry = node.while_operands(args)

        def step(now: list[Range]) -> list[Range]:
            return [*map(_cut_off, self.run(node.bodies[1], [*body_constants, *now]))]

        exits: list[list[Range]] = []
        settled: list[Range] = []
        carry = [*map(_cut_off, carry)]
        for count in itertools.count():
            (goes_on,) = self.run(node.bodies[0], [*test_constants, *carry])
            left = _steps_left(goes_on) if self.compiled else 0
            if count == 0 and left > _MOST_UNROLLED:  # A long scan.
                settled = self._invariant(step, carry, _PATIENT_TRIES, widen=False)
            elif count >= _MOST_UNROLLED and not left and goes_on.high.any():
                settled = self._invariant(step, carry, _HASTY_TRIES, widen=True)
            if settled:
                for a in settled:
                    a.causes = a.causes or frozenset([node] * (not a.is_finite))
                exits.append(settled)
                break
            if not goes_on.low.all():
                exits = [[ranges.union(*parts) for parts in zip(*exits, carry)]]
            if not goes_on.high.any() or all(map(ranges.contains, carry, after := step(carry))):
                exits.append(carry)
                break
            carry = after
        return [ranges.union(*parts) for parts in zip(*exits)]

    def _invariant(
        self, step: Callable[..., list[Range]], carry: list[Range], tries: int, widen: bool
    ) -> list[Range]:
        """Ranges that hold the carry after any number of steps; none if `tries` don't find them."""
        while tries > 0 or widen:
            after = step(carry)[: len(carry)]
            if all(map(ranges.contains, carry, after)):
                return carry
            tries -= 1
            carry = [_grown(old, new, fully=tries <= 0) for old, new in zip(carry, after)]
        return []


def _steps_left(goes_on: Range) -> float:
    """Of a loop that counts up to a limit, as a compiled scan does; else 0."""
    ends = goes_on.made_by("lt")
    if not (ends and all(a.is_point and not is_float(a) and not a.shape for a in ends)):
        return 0
    return max(float(ends[1].low - ends[0].low), 0)


def _run_exactly(node: Node, args: list[Range]) -> list[Range] | None:
    """Runs an operation that can't round, if its operands are known."""
    avals = [value.aval for value in node.outputs]
    exact = not any(map(is_inexact, avals)) or node.name == "iota"
    pure = node.name in FACTS and not node.has_effects and "call" not in node.name
    # A range doesn't know the sign of a zero, which the bits would show.
    known = all(a.is_point and not (is_float(a) and a.holds_zero.any()) for a in args)
    whole = all(a.raw is not None or is_float(a) or not a.infinite.any() for a in args)
    if not (exact and pure and known and whole):
        return None
    with wide():
        given = [a.low.astype(a.dtype) if a.raw is None else a.raw for a in args]
        return [*map(ranges.exactly, node.bind(*given), avals)]


def _grown(old: Range, new: Range, fully: bool) -> Range:
    joined, fully = ranges.union(old, new), fully or not is_float(old)  # A counter never settles.
    stride = np.inf if fully else joined.high - joined.low
    low = np.where(new.low < old.low, joined.low - stride, joined.low)
    high = np.where(new.high > old.high, joined.high + stride, joined.high)
    if fully:  # All at once, or a long array could take a step for each element.
        low, high = (
            np.where((a != b).any(), s * np.inf, a)
            for a, b, s in ((low, old.low, -1), (high, old.high, 1))
        )
        joined.nan = joined.nan | joined.nan.any()
    grown = ranges.rounded(low, high, joined.nan, old.dtype, 0) if is_known_dtype(old) else joined
    return dataclasses.replace(grown, causes=joined.causes)


def _cut_off(a: Range) -> Range:
    """Without its history: how values are related in one iteration says nothing of the next."""
    return Range(a.low, a.high, a.nan, a.dtype, causes=a.causes, raw=a.raw)


def _row(a: Range, index: int) -> Range:
    row = ranges.between(a.low[index], a.high[index], a.nan[index], a.dtype)
    row.raw = None if a.raw is None else a.raw[index]
    return dataclasses.replace(row, causes=frozenset() if row.is_finite else a.causes)


def _any_row(a: Range) -> Range:
    row = ranges.between(a.low.min(0), a.high.max(0), a.nan.any(0), a.dtype)
    return dataclasses.replace(row, causes=a.causes)


def _stack(rows: list[Range], aval: ShapedArray) -> Range:
    low, high, nan = (
        np.reshape([getattr(a, part) for a in rows], aval.shape) for part in ("low", "high", "nan")
    )
    whole = ranges.between(low, high, nan, aval.dtype)
    return dataclasses.replace(whole, causes=frozenset().union(*(a.causes for a in rows)))

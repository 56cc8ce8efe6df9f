"""Names the decision whose reversal cures a wrong result.

This is predicate switching (Zhang, Gupta and Gupta, ICSE 2006). Almost any change cures a result
that only just fails, so a cure counts only with a second sign that it is no accident: the decision
was a tie, or the seed's result doesn't depend on it, or the result becomes the reference's exactly.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jfuzz._core import compiling
from jfuzz._core.clock import must_hurry
from jfuzz._core.types import Array, Site
from jfuzz._findings.steps import brief, site_of
from jfuzz._findings.symptom import Symptom, widened
from jfuzz._jaxpr.cost import cost_of
from jfuzz._jaxpr.evaluate import MOST_ITERATIONS
from jfuzz._jaxpr.iterating import as_iteration
from jfuzz._jaxpr.program import Node, Program
from jfuzz._jaxpr.reversals import (
    COMPARISONS,
    EXTREMES,
    MOST_LISTED,
    PICKS,
    Reversal,
    Reversed,
    Reverser,
    Rule,
    Witness,
    decisions_of,
    sums_of,
)

_WORK = 5e8  # For all runs together, in the units of `Cost`: about a second.
_RUNS = 30, 1500  # The fewest and the most.
_SPARE = 0.6  # Of a finding's time, what is left for shrinking.
_MOST_SUMS = 200  # Each costs compile time.
_LONGER, _LEAST_FUEL = 20, 2000  # A reversal may make loops so many times longer, or this long.
_MOST_LINES = 2  # If more lines have a cure, none of them stands out.

_CLOSER, _EXACT = 4, 1000  # How many times a cure narrows the gap to the reference.
_ROUNDING = 1e-6  # Of the largest result: a gap below it is no gap.
_LEAST_MOVE = 0.1  # Without a reference, a cure's least effect, as a share of the input's.

_IS_EXACT = "the result is then the reference's"
_TIE = "Check which way a tie should go: < or <=, a limit off by one, or a rule that breaks ties."
_SIGN = "Check the sign of this term."
_OTHER = "Check this test, and what is computed when it goes this way."


class _Cure(NamedTuple):
    node: Node
    reversal: Reversal
    sign: str  # That it is no accident.


class DecisionSites:
    def __init__(self, program: Program) -> None:
        self.program, self.decisions = program, decisions_of(program)
        self.nodes = [*self.decisions, *sums_of(program)[-_MOST_SUMS:]]
        self.run = compiling.jit(self._run, compiling.HASTY)
        work = cost_of(program, program.inputs).work + sum(v.aval.size for v in program.inputs)
        self.most_runs = int(np.clip(_WORK / max(work, 1), *_RUNS))
        self._witnesses: dict[Node, compiling.Jitted] = {}

    def _run(self, args: list[Array], reversal: Reversal, fuel: Array) -> tuple[Array, ...]:
        reverser = Reverser(self.nodes, reversal, fuel)
        return reverser.run(self.program, args), reverser.kept, reverser.fuel

    def _witness(self, node: Node, args: list[Array], reversal: Reversal, fuel: Array) -> Reversed:
        witness = Witness(self.program, node, reversal, fuel)
        witness.run(self.program, args)
        return witness.first

    def site(self, symptom: Symptom) -> tuple[Node, Site] | None:
        if not self.decisions:
            return None
        trials = _Trials(self, symptom)
        cures = trials.cures()
        lines = dict.fromkeys(cure.node.origin.location for cure in reversed(cures))
        if not 0 < len(lines) <= _MOST_LINES:
            return None
        node, reversal, sign = cures[-1]  # The nearest to the output.
        if node not in self._witnesses:
            describe = functools.partial(self._witness, node)
            self._witnesses[node] = compiling.jit(describe, compiling.HASTY)
        first = self._witnesses[node](symptom.args, reversal, trials.fuel)
        cause, change = _in_words(node, first)
        evidence = f"The failure goes away {change}, and {sign}."
        for file, line in list(lines)[1:]:
            where = f"line {line}" if file == node.origin.location[0] else f"{file}:{line}"
            evidence += f" Reversing a decision on {where} cures it too."
        remedy = _TIE if reversal.rule == Rule.TIES else _OTHER if node in self.decisions else _SIGN
        iteration = as_iteration(first.iteration)
        return node, site_of(node, cause, remedy, iteration=iteration, evidence=evidence)


def _in_words(node: Node, first: Reversed) -> tuple[str, str]:
    """What the operation did, and what was changed."""
    call = f"{node.name}({', '.join(map(brief, first.operands))}) = {brief(first.result)}"
    if node.name in PICKS:
        call = f"{node.name} = {brief(first.result)}, the first of several {brief(*first.operands)}"
    others = f" (and likewise in {int(first.total) - 1:,} more)" * int(first.total > 1)
    if node.name in ("add", "sub"):
        return call, f"if this {'subtracts' if node.name == 'add' else 'adds'} instead"
    return call, f"if this gives {brief(first.instead)} instead{others}"


class _Trials:
    """The reversals tried for one failure, the most telling first."""

    def __init__(self, sites: DecisionSites, symptom: Symptom) -> None:
        self.sites, self.symptom, self.runs = sites, symptom, 0
        self.args, self.seed_args = jax.device_put((symptom.args, symptom.seed_args))
        self.fuel, none = np.int32(MOST_ITERATIONS), Reversal.of(-1, Rule.ALL)
        self._execute = sites.run.executable(self.args, none, self.fuel)
        plain, _, left = self._execute(self.args, none, self.fuel)
        spent = MOST_ITERATIONS - int(left)
        self.fuel = np.int32(min(_LONGER * spent + _LEAST_FUEL, MOST_ITERATIONS))
        self.plain, self.made = widened(plain), dict.fromkeys(range(len(sites.nodes)), 0)
        self.of_seed = None if symptom.is_at_seed else self._result(none, self.seed_args)
        self.gap = symptom.widest(self.plain) if symptom.expected else 0.0
        self.numbers = range(len(sites.decisions))[::-1]

    def cures(self) -> list[_Cure]:
        """Those of the strongest kind, in the program's order."""
        if self.symptom.passes(self.plain):  # It fails only as `jit` rounds it.
            return []
        cures = list(self._ties())[::-1]
        if cures:
            return cures
        cures = list(self._rules())[::-1] or list(self._singles())[::-1]
        # If the other branch is right, the fault may lie inside the branch that was taken.
        signs = list(self._signs()) if cures else []
        return signs if len(signs) == 1 else cures

    def _result(self, reversal: Reversal, args: list[Array]) -> list[np.ndarray] | None:
        """None if the run didn't end, or if there is no time for it."""
        self.runs += 1
        if self.runs > self.sites.most_runs or must_hurry(_SPARE):
            return None
        try:
            result, made, fuel = self._execute(args, reversal, self.fuel)
            self.made[int(reversal.number)] = int(made)
            return widened(result) if int(fuel) > 0 else None
        except (jax.errors.JaxRuntimeError, ValueError):  # A callback refused the changed values.
            return None

    def _changed(self, reversal: Reversal) -> list[np.ndarray] | None:
        result = self._result(reversal, self.args)
        return None if result is None or _all_close(result, self.plain) else result

    def _is_cure(self, result: list[np.ndarray] | None) -> bool:
        if result is None:
            return False
        if self.symptom.expected:
            is_marked = self.symptom.widest(result) <= self.gap / _CLOSER
        else:
            leaves = zip(result, self.plain, self.of_seed or self.plain)
            is_marked = any(_size(a - b) > _LEAST_MOVE * _size(b - seed) for a, b, seed in leaves)
        return is_marked and self.symptom.passes(result)

    def _is_exact(self, result: list[np.ndarray] | None) -> bool:
        """Counts and labels don't qualify, since any change may well hit the right one."""
        expected = self.symptom.expected
        if result is None or not expected or not self._has_fractions:
            return False
        is_near = self.symptom.widest(result) <= self.gap / _EXACT or _all_close(result, expected)
        return is_near and self._is_cure(result)

    @functools.cached_property
    def _has_fractions(self) -> bool:
        return any((a != np.round(a)).any() for a in (*self.plain, *(self.symptom.expected or ())))

    def _spares_seed(self, reversal: Reversal) -> bool:
        result = self.of_seed and self._result(reversal, self.seed_args)
        return bool(result and self.of_seed and _all_close(result, self.of_seed))

    def _ties(self) -> Iterator[_Cure]:
        """All of an operation's ties, or else all from some place on, as when k are to be kept."""
        tied = []
        for number in self.numbers:
            node, reversal = self.sites.nodes[number], Reversal.of(number, Rule.TIES)
            if node.name not in EXTREMES and (result := self._changed(reversal)):
                tied.append((number, reversal, result))
        for number, reversal, result in tied:
            count = self.made[number] * (self.made[number] <= MOST_LISTED)
            ends = (Reversal.of(number, Rule.TIES, range(n, count)) for n in range(1, count))
            cure = reversal if self._is_cure(result) else self._first_cure(ends)
            if cure:
                yield _Cure(self.sites.nodes[number], cure, "the decision was a tie")

    def _first_cure(self, reversals: Iterator[Reversal]) -> Reversal | None:
        limit = self.runs + self.sites.most_runs // 4
        for reversal in reversals:
            if self._is_cure(self._changed(reversal)):
                return reversal
            if self.runs >= limit:
                break
        return None

    def _rules(self) -> Iterator[_Cure]:
        """Makes an operation always decide one way."""
        for number in self.numbers:
            node = self.sites.nodes[number]
            for rule in _sides(node):
                reversal = Reversal.of(number, rule)
                result = self._changed(reversal)
                if self._is_cure(result) and (sign := self._sign(node, reversal, result)):
                    yield _Cure(node, reversal, sign)
                    break

    def _sign(self, node: Node, reversal: Reversal, result: list[np.ndarray] | None) -> str:
        if self._is_exact(result):
            return _IS_EXACT
        if self._spares_seed(reversal):
            return "the seed's result stays the same under that rule"
        is_branch = node.name in COMPARISONS and node.outputs[0].aval.size == 1
        return "it is a branch of the program" * (is_branch and self.symptom.is_at_seed)

    def _singles(self) -> Iterator[_Cure]:
        """Reverses each decision alone, and then together all that narrowed the gap."""
        if not (self.symptom.expected and self._has_fractions):
            return
        counts = {n: self.made[n] for n in self.numbers if 1 < self.made[n] <= MOST_LISTED}
        total, cures = self._total_gap(self.plain), {}
        for number in sorted(counts, key=counts.__getitem__):
            node = self.sites.nodes[number]
            if node.name in PICKS or self.runs + counts[number] > self.sites.most_runs * 0.8:
                continue
            gaps = np.array([self._gap_with(number, [n]) for n in range(counts[number])])
            helpful = np.flatnonzero(gaps < total * (1 - 1 / _EXACT)).tolist()
            for places in ([int(gaps.argmin())], helpful) if helpful else ():
                reversal = Reversal.of(number, Rule.ALL, places)
                if self._is_exact(self._changed(reversal)):
                    cures[number] = _Cure(node, reversal, _IS_EXACT)
                    break
        yield from (cures[number] for number in self.numbers if number in cures)

    def _gap_with(self, number: int, places: Sequence[int]) -> float:
        result = self._result(Reversal.of(number, Rule.ALL, places), self.args)
        return self._total_gap(result) if result else np.inf

    def _total_gap(self, result: list[np.ndarray]) -> float:
        return sum(float(gap.sum()) for gap in self.symptom.gaps(result))

    def _signs(self) -> Iterator[_Cure]:
        """Of sums that the seed never uses. An iteration may converge whatever their sign."""
        for number in range(len(self.sites.decisions), len(self.sites.nodes)):
            reversal = Reversal.of(number, Rule.ALL)
            if self._is_exact(self._changed(reversal)):
                usual = self.of_seed and self._result(reversal, self.seed_args)
                if not self.of_seed or (usual and all(map(np.array_equal, usual, self.of_seed))):
                    yield _Cure(self.sites.nodes[number], reversal, _IS_EXACT)


def _sides(node: Node) -> list[Rule]:
    """A limit may be lifted, but a result that is always the limit would cure anything."""
    if node.name in EXTREMES:
        rules, size = zip((Rule.TRUE, Rule.FALSE), node.inputs), node.outputs[0].aval.size
        return [rule for rule, v in rules if v.aval.size == size and v.constant is None]
    return [] if node.name in PICKS else [Rule.TRUE, Rule.FALSE]


def _size(a: np.ndarray) -> float:
    return float(np.abs(a[np.isfinite(a)]).max(initial=0))


def _all_close(result: list[np.ndarray], other: list[np.ndarray]) -> bool:
    with np.errstate(all="ignore"):
        return all(
            ((a == b) | (np.abs(a - b) <= _ROUNDING * _size(b)) | ((a != a) & (b != b))).all()
            for a, b in zip(result, other)
        )

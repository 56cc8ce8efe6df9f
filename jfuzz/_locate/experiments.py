"""Changes one operation of a program, and sees whether that cures a wrong result.

An experiment is a row of `EXPERIMENTS`. One runner compiles the program once with all their
changes in it, and tries each in turn. Reversing a decision is predicate switching (Zhang, Gupta
and Gupta, ICSE 2006).

A cure is not a cause: almost any change cures a result that only just fails. So a cure counts only
if the result then is the reference's exactly, or if an input that passes supports it.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import dis
import functools
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core import compiling
from jfuzz._core.clock import must_hurry
from jfuzz._core.types import (
    Array,
    Frame,
    PyTree,
    Site,
    choose,
    is_bool,
    is_float,
    is_inexact,
    is_integer,
    is_key,
)
from jfuzz._core.values import brief, widened
from jfuzz._jaxpr import internals
from jfuzz._jaxpr.analyses.cost import cost_of
from jfuzz._jaxpr.analyses.differences import distance
from jfuzz._jaxpr.primitives.facts import Role, with_role
from jfuzz._jaxpr.program import Node, Program, Value
from jfuzz._jaxpr.running import float64
from jfuzz._jaxpr.running.evaluator import Step, evaluate, loops_around
from jfuzz._jaxpr.running.precision import cast, draws_randomly, is_opaque, run_in
from jfuzz._jaxpr.running.tape import is_large
from jfuzz._locate import advice, raised
from jfuzz._locate.case import Case, Element, site_of, wide_if_inexact

_WORK = 2e9  # For all runs together, in the units of `Cost`: about a second.
_RUNS = 160, 1500  # The fewest and the most.
_SPARE = 0.6  # Of a finding's time, what is left for shrinking.
_MOST_CHANGED = 300  # Changes of single operations. Each costs compile time.

_SAME_LITERAL = 2.0**-8  # A constant may have been rounded to bfloat16.
_COMMON = 10  # Whole numbers below this are axes and indices all over a function.
_MOST_PLACES = 256  # Of one operation's decisions, that are tried singly.
_FUEL = 100_000
_LONGER, _LEAST_FUEL = 8, 64  # A change may keep a loop from ending, so it gets only so much more.
_MOST_LINES = 2  # If more lines have a cure that is not exact, none of them stands out.
_SECANT_STEPS = 8
_SOLVED_TO = 1e-6  # Of the old constant. A new one that is smaller still is 0.
# What a softmax or a maximum, a minimum, a sum and a product ignore. An infinity would give NaN
# where it meets a weight of 0.
_NEUTRAL = -1e9, 1e9, 0.0, 1.0
_LEAST_BIAS, _STRONGEST_BIAS = 50, 1e30  # Masks for a softmax add -100 or less.
_COMPARISONS = with_role(Role.COMPARES)
_STEPS, _PICKS = {"floor", "ceil", "round"}, {"argmax", "argmin"}
_OPPOSITES = {
    "add": ("subtracts", lax.sub),
    "sub": ("adds", lax.add),
    "mul": ("divides", lax.div),
    "div": ("multiplies", lax.mul),
    "max": ("takes the lesser", lax.min),
    "min": ("takes the greater", lax.max),
}


class Change(NamedTuple):
    """What an experiment does to one execution of an operation."""

    node: Node
    args: list[Array]
    result: Array
    places: Array  # The number of each element of the result, counted through all executions.
    amount: Array  # The experiment's one setting.
    rerun: Callable[[Sequence[Array]], Array]  # The result for other operands.


class Experiment(NamedTuple):
    """A kind of slip.

    Attributes:
        applies: Whether an operation is a candidate, given the values that depend on the input.
        changed: The operation's result under the change. It is traced for every candidate.
        amounts: The settings to try, the likeliest first.
        words: The change, to complete "The failure goes away ...".
        advice: What the report tells the user to check.
        is_decision: Whether a cure that isn't exact may count, with a passing input's support.
    """

    applies: Callable[[Node, set[Value]], bool]
    changed: Callable[[Change], Array]
    amounts: Callable[[Candidate], Iterable[float]]
    words: Callable[[Node, float], str]
    advice: str
    is_decision: bool = False


def _decides(node: Node, varying: set[Value]) -> bool:
    operand = node.inputs[0].aval
    if node.name == "convert_element_type":
        return is_float(operand) and is_integer(node.outputs[0].aval)
    is_number = is_float(operand) or is_integer(operand)
    return is_number and node.name in (*_COMPARISONS, *_PICKS, *_STEPS)


def _compares(node: Node, varying: set[Value]) -> bool:
    return node.name in _COMPARISONS and _decides(node, varying)


def _other_way(change: Change) -> tuple[Array, Array]:
    """For each element the other result, and whether the decision was a tie."""
    node, (x, *others), result = change[:3]
    if node.name in _COMPARISONS:
        return ~result, x == others[0]
    if node.name in _PICKS:
        (axis,) = node.params["axes"]
        last = x.shape[axis] - 1 - change.rerun([jnp.flip(x, axis)])
        return last, last != result
    rest = x - result.astype(x.dtype)
    # At a whole number, the result is that of the numbers on one side of it. Try the other side.
    up = jnp.where(rest == 0, node.name == "ceil" if node.name in _STEPS else x < 0, rest > 0)
    return jnp.where(up, result + 1, result - 1), jnp.abs(rest) == (
        0.5 if node.name == "round" else 0
    )


def _ties_reversed(change: Change) -> Array:
    """From some place on, as when only k of the tied elements are to be kept."""
    other, is_tie = _other_way(change)
    return jnp.where(is_tie & (change.places >= change.amount), other, change.result)


def _one_reversed(change: Change) -> Array:
    return jnp.where(change.places == change.amount, _other_way(change)[0], change.result)


def _turned_round(change: Change) -> Array:
    """`<` becomes `>`, and `==` becomes `!=`."""
    keeps_ties = change.node.name not in ("eq", "ne")
    return ~change.result ^ (_other_way(change)[1] & keeps_ties)


def _limits(node: Node, varying: set[Value]) -> bool:
    return node.name in ("max", "min") and bool(_unlimited(node, varying))


def _unlimited(node: Node, varying: set[Value]) -> list[int]:
    """A limit may be lifted, but a result that is always the limit would cure anything."""
    size = node.outputs[0].aval.size
    return [
        n for n, value in enumerate(node.inputs) if value in varying and value.aval.size == size
    ]


def constant_of(node: Node) -> tuple[int, float] | None:
    """The place and the value of an operand that is one number, or a table of that and 0."""
    for place, value in reversed(list(enumerate(node.inputs))):
        is_number = is_float(value.aval) or is_integer(value.aval)
        if value.constant is not None and is_number and 0 < value.aval.size <= 1 << 16:
            numbers = np.asarray(value.constant).astype(np.float64).ravel()
            others = numbers[numbers != 0]
            if (others == others[:1]).all():
                return place, float(others[0]) if others.size else 0.0
    return None


def _with_constant(change: Change) -> Array:
    place, number = constant_of(change.node) or (0, 0.0)
    old = jnp.asarray(change.args[place])
    limits = jnp.finfo(old.dtype) if is_float(old) else jnp.iinfo(old.dtype)
    new = jnp.clip(change.amount, float(limits.min), min(float(limits.max), 1e38)).astype(old.dtype)
    new = jnp.where((old != 0) | (number == 0), new, old)
    return change.rerun([*change.args[:place], new, *change.args[place + 1 :]])


def _has_constant(is_kind: Callable[[Array], bool], node: Node, varying: set[Value]) -> bool:
    found = constant_of(node)
    return found is not None and is_kind(node.inputs[found[0]].aval)


def _other_integers(candidate: Candidate) -> Iterable[float]:
    node = candidate.nodes[0]
    place, number = constant_of(node) or (0, 0.0)
    if node.name == "select_n" and place == 0:  # As for the axis of a kernel's `program_id`.
        return (case for case in range(len(node.inputs) - 1) if case != number)
    return number + 1, number - 1


def _other_floats(candidate: Candidate) -> Iterator[float]:
    _, number = constant_of(candidate.nodes[0]) or (0, 0.0)
    if math.isfinite(number):
        yield candidate.solve(number)
    yield from (neutral for neutral in _NEUTRAL if neutral != number)


def _constant_in_words(node: Node, amount: float) -> str:
    place, number = constant_of(node) or (0, 0.0)
    if (exact := node.inputs[place].exact) is not None and exact.size == 1:
        number = exact.item()
    else:  # The fewest digits that round to it, as someone would have typed them.
        held = node.inputs[place].aval.dtype.type
        typed = (float(f"{number:.{digits}g}") for digits in range(1, 7))
        number = next(
            (a for a in typed if is_float(node.inputs[place].aval) and held(a) == number), number
        )
    is_zero = abs(amount) < _SOLVED_TO * abs(number) < math.inf
    return f"with {0 if is_zero else amount:.6g} in place of {number:.6g}"


def _offsets(node: Node, varying: set[Value]) -> bool:
    """Whether it adds one integer that is computed, such as a block's number, to many."""
    is_sum = node.name == "add" and is_integer(node.outputs[0].aval) and not constant_of(node)
    return is_sum and min(v.aval.size for v in node.inputs) == 1 < node.outputs[0].aval.size


def _offset_in_blocks(change: Change) -> Array:
    offset, places = sorted(change.args, key=np.size)
    return places + offset * change.amount.astype(offset.dtype)


_TIE = Experiment(
    _decides,
    _ties_reversed,
    lambda candidate: [0],
    lambda node, amount: "if a tie here goes the other way",
    "Check which way a tie should go: < or <=, a limit off by one, or a rule that breaks ties.",
    is_decision=True,
)
_LATER_TIES = _TIE._replace(
    amounts=lambda candidate: range(1, candidate.places) if candidate.changes_result(0) else ()
)
_TEST = "Check this test, and what is computed when it goes this way."
_CONSTANT = Experiment(
    functools.partial(_has_constant, is_float),
    _with_constant,
    _other_floats,
    _constant_in_words,
    "Check this constant.",
)
# The earlier ones tell more, if several cure.
EXPERIMENTS = (
    _TIE,
    Experiment(
        lambda node, varying: node.name in _OPPOSITES and not is_bool(node.outputs[0].aval),
        lambda change: _OPPOSITES[change.node.name][1](*change.args),
        lambda candidate: [0],
        lambda node, amount: f"if this {_OPPOSITES[node.name][0]} instead",
        "Check this operator.",
    ),
    Experiment(
        _compares,
        lambda change: jnp.broadcast_to(change.amount > 0, change.result.shape),
        lambda candidate: [0, 1],
        lambda node, amount: f"if this always gives {bool(amount)}",
        _TEST,
        is_decision=True,
    ),
    Experiment(
        _limits,
        lambda change: jnp.where(change.amount == 0, *change.args),
        lambda candidate: _unlimited(candidate.nodes[0], candidate.runner.varying),
        lambda node, amount: "without this limit",
        "Check this limit.",
        is_decision=True,
    ),
    Experiment(
        _compares,
        _turned_round,
        lambda candidate: [0],
        lambda node, amount: "if this compares the other way round",
        _TEST,
    ),
    # These two take fewer runs than solving for a float does.
    _CONSTANT._replace(
        applies=functools.partial(_has_constant, is_integer), amounts=_other_integers
    ),
    Experiment(
        _offsets,
        _offset_in_blocks,
        lambda candidate: sorted({*candidate.nodes[0].outputs[0].aval.shape} - {1}),
        lambda node, amount: f"if this offset is multiplied by {amount:g}",
        "Check whether this offset counts blocks or elements.",
    ),
    _CONSTANT,
    _LATER_TIES,
    Experiment(
        _compares,
        _one_reversed,
        lambda candidate: range(candidate.places),
        lambda node, amount: "if one element of this test is reversed",
        _TEST,
    ),
)

DECISIONS = tuple(experiment for experiment in EXPERIMENTS if experiment.is_decision)


class Runner:
    """A program with the changes of some experiments compiled in, each behind a switch.

    `nodes` are the operations to try, the likeliest first. Those that one expression makes, as in
    every layer of a model, change together.
    """

    def __init__(
        self,
        case: Case,
        program: Program,
        nodes: Sequence[Node],
        widens: bool,
        experiments: Sequence[Experiment] = EXPERIMENTS,
    ) -> None:
        self.program, self.widens, self._arrays = program, widens, len(case.arrays)
        self.varying: set[Value] = program.depending_on(program.inputs[len(case.arrays) :])
        alike: dict[Hashable, list[Node]] = {expression_of(node): [] for node in nodes}
        for node in filter(_can_change, program.walk()):
            alike.get(expression_of(node), []).append(node)
        self.changes: list[tuple[Experiment, list[Node]]] = []
        for same in filter(None, alike.values()):
            if sum(len(some) for _, some in self.changes) < _MOST_CHANGED:
                self.changes += [(e, same) for e in experiments if e.applies(same[0], self.varying)]
        work = cost_of(program, program.inputs).work + sum(v.aval.size for v in program.inputs)
        self._iterations = 0  # Of `while` loops, in the longest unchanged run.
        self.most_runs = int(np.clip(_WORK / max(work, 1), *_RUNS))
        self._run = compiling.jit(
            self._changed, compiling.BRISK if is_large(program) else compiling.HASTY
        )

    def _changed(self, args: list[Array], chosen: Array, amount: Array, fuel: Array) -> PyTree:
        at = collections.defaultdict(list)
        for number, (experiment, nodes) in enumerate(self.changes):
            for node in nodes:
                at[node].append((number, experiment))

        def visit(step: Step) -> list[Array]:
            def rerun(args: Sequence[Array]) -> list[Array]:
                return run_in(np.float64, step.node, args) if self.widens else step.run(args)

            results = rerun(step.args)
            if step.node not in at:
                return results
            usual, (seen, altered, iteration) = jnp.asarray(results[0]), step.recorded
            places = seen + lax.iota(np.int32, usual.size).reshape(usual.shape)
            args = [jnp.asarray(lift(a)) for a in step.args]
            change = Change(step.node, args, usual, places, amount, lambda a: rerun(a)[0])
            result = usual
            for number, experiment in at[step.node]:
                result = jnp.where(
                    chosen == number, experiment.changed(change).astype(usual.dtype), result
                )
            count = ((result != usual) & (usual == usual)).sum(dtype=np.int32)
            iteration = choose(altered == 0, step.iteration, iteration)
            step.record((seen + usual.size, altered + count, iteration))
            return [result]

        loops, zero = loops_around(self.program), np.int32(0)
        records = {node: (zero, zero, [zero] * len(loops[node])) for node in at}
        lift = functools.partial(cast, dtype=np.float64) if self.widens else lambda a: a
        run = evaluate(
            self.program, args, fuel, visit=visit, records=records, lift=lift, exact=self.widens
        )
        return run.outputs, run.fuel, [run.records[nodes[0]] for _, nodes in self.changes]

    def run(self, args: list[Array], number: int = -1, amount: float = 0.0) -> Outcome | None:
        """With change `number`, or none. None if a loop didn't end, or a callback raised."""
        allowed = _FUEL if number < 0 else min(_LONGER * self._iterations + _LEAST_FUEL, _FUEL)
        with float64.in_float64() if self.widens else contextlib.nullcontext():
            if self.widens:  # One dtype for every input, so that one executable serves.
                args = [*args[: self._arrays], *map(wide_if_inexact, args[self._arrays :])]
            given = np.int32(number), (np.float64 if self.widens else np.float32)(amount)
            try:
                with raised.unlogged():
                    ran = self._run(args, *given, np.int32(allowed))
                    outputs, fuel, records = jax.block_until_ready(ran)
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                if not raised.is_from_callback(error):
                    raise
                return None
        if number < 0:
            self._iterations = max(self._iterations, allowed - int(fuel))
        seen, altered, iteration = records[number] if number >= 0 else (0, 0, ())
        outcome = Outcome(widened(outputs), int(seen), int(altered), tuple(map(int, iteration)))
        return outcome if int(fuel) > 0 else None


class Outcome(NamedTuple):
    outputs: list[np.ndarray]
    places: int  # The elements that the changed operation made.
    altered: int  # Those of them that the change altered.
    iteration: tuple[int, ...]  # In which it first did.


def expression_of(node: Node) -> Hashable:
    """Equal for the operations that one piece of source makes in the same way."""
    origin = node.origin
    inside = origin.frames[: len(origin.library_calls)]
    is_derived = origin.transposed and not origin.in_kernel  # A kernel runs as it is written.
    return node.name, origin.span, inside, is_derived, constant_of(node)


def _can_change(node: Node) -> bool:
    if node.bodies or not node.inputs or len(node.outputs) != 1 or is_opaque(node):
        return False
    result = node.outputs[0].aval
    if not result.size or is_key(result) or draws_randomly(node):
        return False
    if node.origin.in_kernel and not node.origin.has_own_line:  # It only goes through the grid.
        return False
    return is_inexact(result) or not any(
        map(internals.BOOKKEEPING.search, node.origin.library_calls)
    )


class Wanted(Protocol):
    """What a cure must bring about on the failing input, whose arguments are `args`."""

    @property
    def args(self) -> list[Array]: ...

    def residual(self, outputs: list[np.ndarray]) -> float | None:
        """The signed gap in the most wrong element. None without a reference."""

    def is_exact(self, run: Callable[[list[Array]], Outcome | None], outcome: Outcome) -> bool:
        """Whether the result has become the reference's, and not by luck."""

    def is_cure(self, outputs: list[np.ndarray]) -> bool:
        """Whether the failure has plainly gone."""


class Candidate:
    """One experiment on one expression."""

    def __init__(self, trials: _Trials, number: int) -> None:
        self.trials, self.number = trials, number
        self.runner: Runner = trials.runner
        self.experiment: Experiment = self.runner.changes[number][0]
        self.nodes: list[Node] = self.runner.changes[number][1]
        self.outcome = functools.cache(functools.partial(trials.run, trials.wanted.args, number))

    @property
    def places(self) -> int:
        """How many of its decisions are worth trying one by one."""
        count = outcome.places if (outcome := self.outcome(0)) else 0
        return count if count <= min(_MOST_PLACES, self.runner.most_runs // 4) else 1

    def changes_result(self, amount: float) -> bool:
        outcome = self.outcome(amount)
        return bool(outcome) and not are_close(outcome.outputs, self.trials.plain)  # type: ignore[union-attr]

    def solve(self, start: float) -> float:
        """The amount at which the most wrong element is right, by the secant method."""

        def residual(amount: float) -> float:
            outcome = self.outcome(amount)
            gap = outcome and self.trials.wanted.residual(outcome.outputs)
            return math.nan if gap is None else gap

        a, b = start, start * 1.01 or 1e-3
        at_a = first = self.trials.wanted.residual(self.trials.plain) or 0.0
        for _ in range(_SECANT_STEPS):
            at_b = residual(b)
            if not math.isfinite(at_b - at_a) or at_b == at_a or abs(at_b) < 1e-9 * abs(first):
                break
            a, b, at_a = b, b - at_b * (b - a) / (at_b - at_a), at_b
        return b


class _Cure(NamedTuple):
    candidate: Candidate
    amount: float
    outcome: Outcome
    support: str  # The sign that it is no accident.


_IS_EXACT = "the result is then the reference's"


class _Trials:
    """The experiments on one failure, within the runner's budget."""

    def __init__(
        self, runner: Runner, wanted: Wanted, passing: list[Array] | None, cleared: Collection[Node]
    ) -> None:
        self.cleared = cleared
        self.runner, self.wanted, self.passing, self.runs = runner, wanted, passing, 0
        self.plain = plain.outputs if (plain := runner.run(wanted.args)) else []
        self.usual = runner.run(passing) if passing else None

    def run(self, args: list[Array], number: int, amount: float) -> Outcome | None:
        self.runs += 1
        is_over = self.runs > self.runner.most_runs or must_hurry(_SPARE)
        return None if is_over else self.runner.run(args, number, amount)

    def cures(self) -> list[_Cure]:
        """Those of the first experiment that has any. Exact ones come before all others."""
        if not self.plain or self.wanted.is_cure(self.plain):  # It fails only as `jit` rounds it.
            return []
        candidates = [Candidate(self, number) for number in range(len(self.runner.changes))]
        inexact: list[_Cure] = []
        for experiment in EXPERIMENTS:
            cures: list[_Cure] = []
            for cure in filter(
                None, (self._cure(c) for c in candidates if c.experiment is experiment)
            ):
                cures.append(cure)
                if cure.support == _IS_EXACT and self.runner.most_runs == _RUNS[0]:
                    break  # Runs are dear, and another cure would only be a remark.
            if exact := [cure for cure in cures if cure.support == _IS_EXACT]:
                return exact
            if cures and experiment in (_TIE, _LATER_TIES):
                return cures
            inexact += cures
        return inexact

    def _cure(self, candidate: Candidate) -> _Cure | None:
        for amount in candidate.experiment.amounts(candidate):
            if (outcome := candidate.outcome(amount)) and outcome.altered:
                if support := self._support(candidate, amount, outcome):
                    return _Cure(candidate, amount, outcome, support)
        return None

    def _support(self, candidate: Candidate, amount: float, outcome: Outcome) -> str:
        def run(args: list[Array]) -> Outcome | None:
            return self.run(args, candidate.number, amount)

        is_exact = self.wanted.is_exact(run, outcome)
        if not (
            is_exact or candidate.experiment.is_decision and self.wanted.is_cure(outcome.outputs)
        ):
            return ""
        if is_exact and candidate.nodes[0] in self.cleared:
            return _IS_EXACT
        if not (self.passing and self.usual):
            return _IS_EXACT if is_exact else ""
        if not (seed := run(self.passing)):
            return ""
        is_spared = are_close(seed.outputs, self.usual.outputs)
        if candidate.experiment in (_TIE, _LATER_TIES):
            ties = (self.run(a, candidate.number, 0) for a in (self.passing, self.wanted.args))
            before, now = (found.altered if found else 0 for found in ties)
            return "the seed has no such tie" if is_spared or before < now else ""
        if not is_spared:
            return ""
        return _IS_EXACT if is_exact else "the seed's result stays the same under that rule"


def cured_site(
    case: Case, runner: Runner, wanted: Wanted, cleared: Collection[Node] = ()
) -> tuple[Node, Site] | None:
    """The operation whose change cures the failure, if one stands out.

    `cleared` are decisions whose branches are known to be right, so that an exact cure is enough.
    """
    if not runner.changes:
        return None
    cures = _Trials(runner, wanted, case.passing.args if case.passing else None, cleared).cures()
    lines = list(dict.fromkeys(cure.candidate.nodes[0].origin.location for cure in cures))
    if not cures or (len(lines) > _MOST_LINES and cures[0].support != _IS_EXACT):
        return None
    candidate, amount, outcome, support = cures[0]
    node, experiment = candidate.nodes[0], candidate.experiment
    evidence = f"The failure goes away {experiment.words(node, amount)}, and {support}."
    for file, line in lines[1:_MOST_LINES]:
        where = f"line {line}" if file == lines[0][0] else f"{file}:{line}"
        evidence += f" A change on {where} cures it too."
    site = node.origin.site(node.name)
    if experiment.changed is _with_constant and (written := _where_written(node, site)):
        evidence += f" It is used on line {site.line}."
        site = site.replaced(line=written.line, source=written.source)
    return node, dataclasses.replace(
        site, remedy=experiment.advice, evidence=evidence, iteration=outcome.iteration
    )


def _where_written(node: Node, site: Site) -> Frame | None:
    """The one earlier line of its function that holds the operation's constant, if any."""
    span, number = node.origin.span, (constant_of(node) or (0, 0.0))[1]
    if not span or span.code.co_filename != site.file or number in (0, 1, -1):
        return None
    is_common = number in range(_COMMON)  # It may stand there by chance, unless it gets a name.
    lines = {
        step.positions.lineno
        for step, after in itertools.pairwise(dis.get_instructions(span.code))
        if step.opname.startswith("LOAD_") and step.positions and step.positions.lineno
        if after.opname.startswith("STORE_") or not is_common
        for literal in (step.argval if isinstance(step.argval, tuple) else [step.argval])
        if isinstance(literal, int | float) and math.isclose(literal, number, rel_tol=_SAME_LITERAL)
    }
    return Frame.at(site.file, min(lines)) if len(lines) == 1 and min(lines) < site.line else None


def are_close(outputs: list[np.ndarray], others: list[np.ndarray], share: float = 1e-6) -> bool:
    """Within that `share` of each output's largest element."""
    sizes = (np.abs(b[np.isfinite(b)]).max(initial=0) for b in others)
    return all((distance(a, b) <= share * size).all() for a, b, size in zip(outputs, others, sizes))


def weak_mask_site(
    case: Case, program: Program, element: Element, usual: list[Array], changed: list[Array]
) -> Site | None:
    """For a leak by which `element` differs between two lists of arguments."""
    runner = case.cached(_mask_runner, program)

    def leak(number: int, amount: float) -> float:
        first, second = (runner.run(args, number, amount) for args in (usual, changed))
        return (
            abs(element.of(first.outputs) - element.of(second.outputs))
            if first and second
            else math.inf
        )

    before = leak(-1, 0) if runner.changes else 0
    for number, (_, (node, *_)) in enumerate(runner.changes):
        bias = (constant_of(node) or (0, 0.0))[1]
        if not must_hurry() and leak(number, math.copysign(_STRONGEST_BIAS, bias)) <= before / 1000:
            cause = f"this masks with {brief(bias)}, which is too little for these scores"
            evidence = "The leak closes if this constant is far larger in size."
            return site_of(node, cause, advice.STRENGTHEN_MASK, evidence=evidence)
    return None


def _mask_runner(case: Case, program: Program) -> Runner:
    return Runner(case, program, [*filter(_may_mask, program.walk())], False, [_CONSTANT])


def _may_mask(node: Node) -> bool:
    """A number that is added to all elements alike masks none of them."""
    if not (node.outputs and is_float(node.outputs[0].aval) and (found := constant_of(node))):
        return False
    is_shift = node.name in ("add", "sub") and node.inputs[found[0]].aval.size == 1
    return _LEAST_BIAS <= abs(found[1]) < math.inf and node.name != "div" and not is_shift

"""The site of a NaN or an infinity, and the parts of the input that it came from."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jfuzz._core import compiling
from jfuzz._core.types import Array, Operation, PyTree, Site, is_inexact
from jfuzz._core.values import brief, leaf_names
from jfuzz._jaxpr import internals
from jfuzz._jaxpr.analyses import decisions
from jfuzz._jaxpr.origins import is_in
from jfuzz._jaxpr.program import Node, Program, Value
from jfuzz._jaxpr.reading.flaws import flaw_in_words
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._jaxpr.running.compact import any_of, core, each, nans, non_finite
from jfuzz._jaxpr.running.tape import Tape, is_large
from jfuzz._locate import advice
from jfuzz._locate.blame import BadStep, Blame, Trail, chain_from
from jfuzz._locate.case import Case, array_names, site_of
from jfuzz._locate.dependence import Dependence

_OUTLANDISH = 1e3  # Times the largest weight of a usual leaf. Trained leaves differ by far less.
_MOST_ROWS = 256  # With more bad rows than this, the leaf is named.


class _Names(NamedTuple):
    """Of a program's inputs, of which the params come first."""

    params: list[str]
    example: list[str]


def _names(case: Case) -> _Names:
    return _Names(array_names(case.target, case.arrays), leaf_names(case.x, "x"))


class _Given(NamedTuple):
    """An input whose own bad elements reach the failure."""

    name: str
    value: Value
    trail: Trail
    word: str


def non_finite_site(
    case: Case, fn: Callable[..., PyTree] | None, confirmed: PyTree, is_gradient: bool = False
) -> Site | None:
    """For the bad values of `fn(arrays, x)`, or of the function. It returned `confirmed`."""
    program, leaves = case.program(fn), jax.tree.leaves(confirmed)
    attempts = [(False, program), (True, program)]
    if is_large(program) and not any(map(is_bad, case.args)) and any(map(is_bad, leaves)):
        # One bad output leads to the source, and most of a train step is then left out.
        bad = list(itertools.compress(program.outputs, map(is_bad, leaves)))
        attempts.insert(0, (False, case.cached(_part, program, _cheapest(program, bad))))
    for fused, part in attempts:
        tape = case.record(part, fused)
        masks = [non_finite(a) for a in tape.outputs]
        if any(map(any_of, masks)):
            values_fine = is_gradient and _has_finite_values(case, fused)
            site = site_of_bad_values(case, tape, masks, fused, values_fine)
            return site and dataclasses.replace(site, jit_only=fused)
    return None


def _part(case: Case, program: Program, output: Value) -> Program:
    return program.keeping([output])


def _has_finite_values(case: Case, fused: bool) -> bool:
    outputs = jax.tree.leaves(case.output) or case.record(case.program(), fused).outputs
    return not any(map(is_bad, outputs))


def is_bad(a: Array) -> bool:
    return any_of(non_finite(a))


def _cheapest(program: Program, outputs: list[Value]) -> Value:
    """The one that needs the fewest operations."""
    needs: dict[Value, int] = {}  # With a bit for each operation.
    for number, node in enumerate(program.nodes):
        before = functools.reduce(operator.or_, (needs.get(v, 0) for v in node.inputs), 1 << number)
        needs.update(dict.fromkeys(node.outputs, before))
    return min(outputs, key=lambda value: needs.get(value, 0).bit_count())


def nan_site(case: Case) -> Site | None:
    """For a NaN in the output, which explains whatever else is wrong with it."""
    if not any(any_of(nans(a)) for a in jax.tree.leaves(case.output)):
        return None
    tape = case.record(case.program())
    return site_of_bad_values(case, tape, [nans(a) for a in tape.outputs])


def one_sided_site(case: Case, own: Program, reference: Program) -> Site | None:
    """For a NaN or an infinity that only one of two programs returns."""
    tapes = case.record(own), case.record(reference)
    for tape, other in (tapes, tapes[::-1]):
        masks = [non_finite(a) & ~non_finite(b) for a, b in zip(tape.outputs, other.outputs)]
        if site := site_of_bad_values(case, tape, masks):
            return site
    return None


def site_of_bad_values(
    case: Case,
    tape: Tape,
    masks: Sequence[np.ndarray],
    fused: bool = False,
    values_fine: bool = False,
) -> Site | None:
    """`masks` mark the outputs' bad elements. With `values_fine`, those are of a gradient."""
    blame = Blame(case.recorder(fused))
    trails = blame.follow(tape, [Trail(np.asarray(mask), ()) for mask in masks])
    inputs = zip(
        [*case.cached(_names).params, *case.cached(_names).example], tape.program.inputs, trails
    )
    given = [_Given(n, v, trail, _word(tape[v], trail.mask)) for n, v, trail in inputs if trail]
    # An input of -inf is usually a mask, and so meant.
    unmeant = [flaw for flaw in given if flaw.word != "-inf"]
    if flaws := unmeant or (given if not blame.chain else []):
        return _site_of_given(tape, flaws, case, values_fine)
    if not blame.chain:
        return None
    source = blame.chain[0]
    if _takes_bad_weights(source):
        said = "an array that the function closes over holds NaN already"
        return dataclasses.replace(_site(blame.chain, case, values_fine), already=said)
    site = _site(blame.chain, case, values_fine)
    remedy = advice.remedy(site.primitive, source, is_derivative(source.node), tape.program)
    return dataclasses.replace(site, remedy=remedy, culprits=_culprits(tape, source, case))


def is_derivative(node: Node) -> bool:
    origin = node.origin
    return origin.transposed or (origin.differentiated and origin.primal != node.name)


def _site(chain: tuple[BadStep, ...], case: Case, values_fine: bool) -> Site:
    node = chain[0].node
    if node.name == "flawed":  # A rule's forward kernel runs under `jvp` too.
        site = node.origin.site(node.name)
        return site.replaced(iteration=chain[0].iteration, chain=tuple(map(_operation, chain)))
    derivative = is_derivative(node)
    return dataclasses.replace(
        node.origin.site(_primal(node, case) if derivative else node.name),
        backward=derivative or values_fine,
        iteration=chain[0].iteration,
        chain=tuple(map(_operation, chain)),
    )


def _primal(derivative: Node, case: Case) -> str:
    """A transposed operation has a traceback of its own, so its primal is found by its place."""
    origin = derivative.origin
    if not origin.transposed:
        return origin.primal
    promotions = "convert_element_type", "broadcast_in_dim"
    nodes = (n for n in case.program().walk() if n.name not in promotions and not n.bodies)
    alike = (n for n in nodes if n.origin.span == origin.span and not is_derivative(n))
    names = {node.name for node in alike if _in_jax(node) == _in_jax(derivative)}
    return names.pop() if len(names) == 1 else origin.primal


def _in_jax(node: Node) -> set[tuple[str, int]]:
    """The lines of JAX's own functions that it comes from, as a norm has several operations."""
    parts = internals.COMPOSITE_FUNCTIONS
    frames = (f for f in node.origin.frames if any(is_in(part, f[0]) for part in parts))
    return {frame for frame in frames if not is_in(internals.ARRAY_METHODS, frame[0])}


def _operation(step: BadStep) -> Operation:
    file, line = step.node.origin.location
    if step.node.name == "flawed":
        return Operation("read", file, line, False, (), flaw_in_words(step.node))
    operands = tuple(map(brief, step.operands))
    result = brief(step.result) if operands else f"{step.node.name} gives {brief(step.result)}"
    return Operation(step.node.name, file, line, is_derivative(step.node), operands, result)


def _word(a: np.ndarray, mask: np.ndarray) -> str:
    bad = a[mask]
    return "NaN" if np.isnan(bad).any() else "-inf" if (bad == -np.inf).all() else "inf"


def _takes_bad_weights(source: BadStep) -> bool:
    pairs = zip(source.node.inputs, source.bad_operands)
    arrays = [(v.constant, bad) for v, bad in pairs if v.constant is not None and bad.size > 1]
    return any(any_of(each(np.logical_and, nans(a), bad)) for a, bad in arrays)


def _site_of_given(tape: Tape, flaws: list[_Given], case: Case, values_fine: bool) -> Site:
    """It is the first operation that takes one of them."""
    order = {node: n for n, node in enumerate(tape.program.nodes)}

    def rank(flaw: _Given) -> tuple[bool, float]:
        step = flaw.trail.reader
        node = step and (step.within[0][1] if step.within else step.node)
        return flaw.word != "NaN", order[node] if node else np.inf

    flaws = sorted(flaws, key=rank)
    culprits: list[str] = []
    for name, _, trail, _ in flaws:
        culprits += _parts(name, trail.mask) if name in case.cached(_names).example else [name]
    first, chain = flaws[0], chain_from(flaws[0].trail)
    count, size = int(non_finite(tape[first.value]).sum()), first.value.aval.size
    share = f", in {count:,} of {size:,} elements" * (size > 1)
    return dataclasses.replace(
        _site(chain, case, values_fine) if chain else Site("input", "", 0),
        already=f"{first.name} holds {first.word} already{share}",
        remedy=advice.for_given(first.word, is_example=first.name in case.cached(_names).example),
        culprits=tuple(culprits),
    )


def _culprits(tape: Tape, source: BadStep, case: Case) -> tuple[str, ...]:
    """Rows that stand out come first, then params of outlandish size, then the nearest leaves."""
    params = dict(zip(tape.program.inputs, case.cached(_names).params))
    example = dict(zip(tape.program.inputs[len(params) :], case.cached(_names).example))
    operands = _responsible(source)
    reached = Dependence().of_step(source, operands)
    # Batch statistics tie each row to all others, but don't explain why only some rows are bad.
    row_counts = {value.aval.shape[0] for value in example if value.aval.ndim}
    own = Dependence(row_counts).of_step(source, operands)
    parts = {}
    for value, name in example.items():
        if value in reached:
            rows = _parts(name, reached[value])
            parts[value] = _parts(name, own[value]) if rows == [name] and value in own else rows
    singled_out = [value for value in parts if parts[value] != [example[value]]]
    weights = [value for value in reached if value in params and is_inexact(value.aval)]
    huge = _outlandish(tape, weights)
    parts |= {v: [params[v]] for v in weights if v in own or v in huge or not singled_out}
    order = dict.fromkeys([*singled_out, *huge, *(value for value in reached if value in parts)])
    return tuple(part for value in order for part in parts[value])


def _outlandish(tape: Tape, weights: list[Value]) -> list[Value]:
    peaks = {value: float(np.abs(tape[value]).max(initial=0)) for value in weights}
    usual = max(statistics.median_low([1.0, *peaks.values()]), 1.0)
    return [value for value in weights if peaks[value] > _OUTLANDISH * usual]


def _responsible(source: BadStep) -> Sequence[int]:
    node = source.node
    if node.name == "div" and np.size(source.operands[1]) == 1 and source.operands[1] == 0:
        return [1]
    if node.name in ("select_n", "gather"):  # The choice let a constant through.
        return [int(node.name == "gather")]
    return range(len(node.inputs))


def _parts(name: str, mask: np.ndarray) -> list[str]:
    if not mask.ndim:
        return [name]
    flags = np.broadcast_to(core(mask).any(tuple(range(1, mask.ndim))), len(mask))
    rows = np.flatnonzero(flags)
    return [name] if flags.all() or len(rows) > _MOST_ROWS else [f"{name}[{row}]" for row in rows]


class _Decisions:
    """The comparisons and choices of a function that a NaN might decide."""

    def __init__(self, case: Case) -> None:
        self.program = program = case.with_writes
        self.risks = risks = decisions.decisions_of(program)
        self.hidden = compiling.jit(
            lambda args, chosen: decisions.hidden(program, args, risks, chosen), compiling.HASTY
        )

    def by_nan(self, args: list[Array]) -> Node | None:
        """The one that a hidden NaN decided, if any: the first that matters by itself."""
        numbers = np.arange(len(self.risks))
        happened, is_hidden = self.hidden(args, numbers >= 0) if self.risks else ([], False)
        if not is_hidden:
            return None
        met = np.flatnonzero(happened)
        alone = (n for n in met if self.hidden(args, numbers == n)[1])
        return self.risks[next(alone, met[0])].node


def hidden_nan_site(case: Case) -> Site | None:
    """Where a NaN began that decides something and vanishes, if the input has one."""
    known = case.cached(_Decisions)
    if (node := known.by_nan(case.args)) is None:
        return None
    tests = [loop.bodies[0] for loop in known.program.walk() if loop.name == "while"]
    decided = node.name if node.name.startswith(("arg", "top")) else f"the comparison {node.name}"
    if any(node in test.nodes for test in tests):
        decided = "whether the loop goes on"
    cause = f"the NaN decides {decided}, and vanishes"
    tape = case.record(case.cached(_witness, node))
    if (source := site_of_bad_values(case, tape, [nans(a) for a in tape.outputs])) is None:
        return site_of(node, cause, advice.NOTICE_NAN)
    last = Operation(node.name, *node.origin.location, False, (), cause)
    remedy = f"{advice.NOTICE_NAN} {source.remedy}".strip()
    return dataclasses.replace(source, chain=(*source.chain, last), remedy=remedy)


def _witness(case: Case, decision: Node) -> Program:
    program = case.program(opens=True)
    return trace(lambda args: decisions.witness(program, args, decision), case.args, merge=False)[0]


def is_bad_anywhere(tree: PyTree) -> bool:
    return any(map(is_bad, jax.tree.leaves(tree)))

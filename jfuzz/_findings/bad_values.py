"""The site of a NaN or an infinity, and the parts of the input that it came from."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jfuzz._core.types import Operation, Site, is_inexact
from jfuzz._findings import remedies
from jfuzz._findings.steps import brief
from jfuzz._jaxpr.blame import Blame, Step, Trail, chain_from
from jfuzz._jaxpr.compact import any_of, core, each, nans, non_finite
from jfuzz._jaxpr.dependence import Dependence
from jfuzz._jaxpr.libraries import is_in
from jfuzz._jaxpr.program import Node, Program, Value
from jfuzz._jaxpr.tape import Recorder, Tape

_OUTLANDISH = 1e3  # Times the largest weight of a usual leaf. Trained leaves differ by far less.
_MOST_ROWS = 256  # With more bad rows than this, the leaf is named.


class Function(NamedTuple):
    """The names of its inputs, of which the params come first; and its own program, on demand."""

    params: list[str]
    example: list[str]
    forward: Callable[[], Program]


class _Given(NamedTuple):
    """An input whose own bad elements reach the failure."""

    name: str
    value: Value
    trail: Trail
    word: str


def site_of_bad_values(
    recorder: Recorder,
    tape: Tape,
    masks: Sequence[np.ndarray],
    function: Function,
    values_fine: bool = False,
) -> Site | None:
    """`masks` mark the outputs' bad elements. With `values_fine`, those are of a gradient."""
    blame = Blame(recorder)
    trails = blame.follow(tape, [Trail(np.asarray(mask), ()) for mask in masks])
    inputs = zip([*function.params, *function.example], tape.program.inputs, trails)
    given = [_Given(n, v, trail, _word(tape[v], trail.mask)) for n, v, trail in inputs if trail]
    # An input of -inf is usually a mask, and so meant.
    unmeant = [flaw for flaw in given if flaw.word != "-inf"]
    if flaws := unmeant or (given if not blame.chain else []):
        return _site_of_given(tape, flaws, function, values_fine)
    if not blame.chain:
        return None
    source = blame.chain[0]
    if _takes_bad_weights(source):
        said = "an array that the function closes over holds NaN already"
        return dataclasses.replace(_site(blame.chain, function, values_fine), already=said)
    site = _site(blame.chain, function, values_fine)
    remedy = remedies.remedy(site.primitive, source, is_derivative(source.node))
    return dataclasses.replace(site, remedy=remedy, culprits=_culprits(tape, source, function))


def is_derivative(node: Node) -> bool:
    origin = node.origin
    return origin.transposed or (origin.differentiated and origin.primal != node.name)


def _site(chain: tuple[Step, ...], function: Function, values_fine: bool) -> Site:
    node = chain[0].node
    derivative = is_derivative(node)
    return dataclasses.replace(
        node.origin.site(_primal(node, function) if derivative else node.name),
        backward=derivative or values_fine,
        iteration=chain[0].iteration,
        chain=tuple(map(_operation, chain)),
    )


def _primal(derivative: Node, function: Function) -> str:
    """A transposed operation has a traceback of its own, so its primal is found by its place."""
    origin = derivative.origin
    if not origin.transposed:
        return origin.primal
    promotions = "convert_element_type", "broadcast_in_dim"
    nodes = (n for n in function.forward().walk() if n.name not in promotions and not n.bodies)
    alike = (n for n in nodes if n.origin.span == origin.span and not is_derivative(n))
    names = {node.name for node in alike if _in_jax(node) == _in_jax(derivative)}
    return names.pop() if len(names) == 1 else origin.primal


def _in_jax(node: Node) -> set[tuple[str, int]]:
    """The lines of JAX's own functions that it comes from, as a norm has several operations."""
    parts = "jax._src.numpy", "jax._src.nn", "jax._src.scipy"
    frames = (f for f in node.origin.frames if any(is_in(part, f[0]) for part in parts))
    return {frame for frame in frames if not is_in("jax._src.numpy.array_methods", frame[0])}


def _operation(step: Step) -> Operation:
    file, line = step.node.origin.location
    operands = tuple(map(brief, step.operands))
    result = brief(step.result) if operands else f"{step.node.name} gives {brief(step.result)}"
    return Operation(step.node.name, file, line, is_derivative(step.node), operands, result)


def _word(a: np.ndarray, mask: np.ndarray) -> str:
    bad = a[mask]
    return "NaN" if np.isnan(bad).any() else "-inf" if (bad == -np.inf).all() else "inf"


def _takes_bad_weights(source: Step) -> bool:
    pairs = zip(source.node.inputs, source.bad_operands)
    arrays = [(v.constant, bad) for v, bad in pairs if v.constant is not None and bad.size > 1]
    return any(any_of(each(np.logical_and, nans(a), bad)) for a, bad in arrays)


def _site_of_given(tape: Tape, flaws: list[_Given], function: Function, values_fine: bool) -> Site:
    """It is the first operation that takes one of them."""
    order = {node: n for n, node in enumerate(tape.program.nodes)}

    def rank(flaw: _Given) -> tuple[bool, float]:
        step = flaw.trail.reader
        node = step and (step.within[0][1] if step.within else step.node)
        return flaw.word != "NaN", order[node] if node else np.inf

    flaws = sorted(flaws, key=rank)
    culprits: list[str] = []
    for name, _, trail, _ in flaws:
        culprits += _parts(name, trail.mask) if name in function.example else [name]
    first, chain = flaws[0], chain_from(flaws[0].trail)
    count, size = int(non_finite(tape[first.value]).sum()), first.value.aval.size
    share = f", in {count:,} of {size:,} elements" * (size > 1)
    return dataclasses.replace(
        _site(chain, function, values_fine) if chain else Site("input", "", 0),
        already=f"{first.name} holds {first.word} already{share}",
        remedy=remedies.for_given(first.word, is_example=first.name in function.example),
        culprits=tuple(culprits),
    )


def _culprits(tape: Tape, source: Step, function: Function) -> tuple[str, ...]:
    """Rows that stand out come first, then params of outlandish size, then the nearest leaves."""
    params = dict(zip(tape.program.inputs, function.params))
    example = dict(zip(tape.program.inputs[len(params) :], function.example))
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


def _responsible(source: Step) -> Sequence[int]:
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

"""Finds where a function departs from its reference, however differently the two are written.

Both run in float64 on an input with no round numbers in it. There, an element that equals any
element of any of the reference's values to ten digits is the same quantity. That sees through
tiling, transposing, sharding and loops. From the wrong elements of the output, a walk goes back
through the function, and stops at each element that the reference has too.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jfuzz._core.types import Array, Curve, Readings, Site, is_inexact
from jfuzz._jaxpr import internals
from jfuzz._jaxpr.analyses.element_maps import TAKES_A_PART
from jfuzz._jaxpr.primitives.facts import MOVES, Role, with_role
from jfuzz._jaxpr.program import Node, Program, Value
from jfuzz._jaxpr.running import compact
from jfuzz._jaxpr.running.compact import any_of, core, each, filled
from jfuzz._jaxpr.running.precision import widenable
from jfuzz._jaxpr.running.tape import MOST_REPLAYED, Recorder, Tape, body_operands, executed
from jfuzz._locate.dependence import Dependence

_MOST_ELEMENTS = 1 << 22  # Of either run. Beyond it, both keep the same sample of their values.
_KEPT_WHOLE = 1 << 10  # Elements of a value that is never sampled.
_ROUND_BITS = np.uint64((1 << 40) - 1)  # A number that leaves these clear matches by chance.
_CANCELLED = 1e-3  # Of a value's size: the least that an element's tolerance is taken from.
_NEARLY_ALL = 0.99  # Of a sample.
_FILLER = 1e8
_SUMS = "reduce_sum", "dot_general"
_CHOOSING = {
    *MOVES,
    *with_role(Role.JOINS),
    *"select_n max min clamp reduce_max reduce_min convert_element_type reduce_precision".split(),
    *"dynamic_update_slice scatter sort top_k cummax cummin reduce_window_max flawed".split(),
}


def computes(node: Node) -> bool:
    """Whether it makes new numbers, where others only move or choose among their operands."""
    is_number = bool(node.outputs) and is_inexact(node.outputs[0].aval)
    return is_number and not node.bodies and node.name not in _CHOOSING


class Sampler:
    """Keeps one number in `stride`, chosen by its leading digits, so that two runs choose alike."""

    def __init__(self, programs: Sequence[Program]) -> None:
        self.stride = np.uint32(max(map(_elements_made, programs)) // _MOST_ELEMENTS + 1)

    def __call__(self, a: Array) -> Array:
        if not is_inexact(a):
            return compact.flaws(a)
        if self.stride == 1 or a.size <= _KEPT_WHOLE:
            return a
        return self.among(_reals(compact.core(a)).ravel())

    def among(self, numbers: np.ndarray) -> np.ndarray:
        return numbers[numbers.view(np.uint32)[1::2] % self.stride == 0]


def _elements_made(program: Program) -> int:
    total = 0
    for node in program.nodes:
        total += node.outputs[0].aval.size if computes(node) else 0
        total += node.params.get("length", 1) * sum(map(_elements_made, node.bodies))
    return total


def _reals(a: Array) -> np.ndarray:
    return np.ascontiguousarray(
        np.real(a) + np.imag(a) if np.iscomplexobj(a) else a, np.float64
    ).reshape(np.shape(a))


def _is_telling(numbers: np.ndarray) -> np.ndarray:
    return (numbers.view(np.uint64) & _ROUND_BITS != 0) & (np.abs(numbers) < np.inf)


class Computed(NamedTuple):
    """One value of a run."""

    site: Callable[[], Site]
    primitive: str
    size: int
    numbers: np.ndarray  # Those of its sample that are telling.


def computed_values(recorder: Recorder, sampler: Sampler, tape: Tape) -> Iterator[Computed]:
    """In the order of execution."""

    def telling(a: Array) -> np.ndarray:
        numbers = _reals(sampler(a)).ravel()
        return numbers[_is_telling(numbers)]

    for body, node in executed(recorder, tape, computes):
        if call := widenable(node):
            for site, a in call.intermediates([body[value] for value in node.inputs]):
                yield Computed(lambda site=site: site, site.primitive, a.size, telling(a))  # type: ignore[misc]
            continue
        for value in filter(lambda value: is_inexact(value.aval), node.outputs):
            site_of_node = functools.partial(_site, node, body.iteration)
            yield Computed(site_of_node, node.name, value.aval.size, telling(body.summary(value)))


def _site(node: Node, iteration: tuple[int, ...]) -> Site:
    return dataclasses.replace(node.origin.site(node.name), iteration=iteration)


class Index:
    """All the numbers of one run."""

    def __init__(self, values: Iterable[Computed], tolerance: float) -> None:
        self.values, self.tolerance = [v for v in values if len(v.numbers)], tolerance
        numbers = np.concatenate([[-np.inf, np.inf], *(v.numbers for v in self.values)])
        self.sorted = np.sort(numbers)

    def has(self, numbers: np.ndarray) -> np.ndarray:
        """For finite numbers."""
        sizes = np.abs(numbers)
        usual = np.median(sizes[sizes < _FILLER][:_KEPT_WHOLE]) if (sizes < _FILLER).any() else 0
        above = np.searchsorted(self.sorted, numbers)
        gaps = np.minimum(self.sorted[above] - numbers, numbers - self.sorted[above - 1])
        return gaps <= self.tolerance * np.maximum(sizes, _CANCELLED * usual)

    def gap_to_nearest(self, value: Computed) -> float | None:
        """The relative gap in size to the most similar value with as many elements, if any."""
        others = self._profiles.get(value.size)
        if others is None or not len(value.numbers):
            return None
        own = _profile(value.numbers)
        return float((np.abs(others - own).max(1) / own.max()).min())

    @functools.cached_property
    def _profiles(self) -> dict[int, np.ndarray]:
        by_size = collections.defaultdict(list)
        for value in self.values:
            by_size[value.size].append(_profile(value.numbers))
        return {size: np.array(profiles) for size, profiles in by_size.items()}


def _profile(numbers: np.ndarray) -> np.ndarray:
    """What no transposition changes."""
    return np.array([numbers.mean(), np.abs(numbers).mean(), np.sqrt(np.square(numbers).mean())])


@dataclasses.dataclass(eq=False)
class Visit:
    """One execution of an operation that the wrong elements come from."""

    node: Node
    tape: Tape
    departs: bool  # Whether it computed some of them, and the reference has no such numbers.
    agrees: bool  # Whether the reference has all that it gave to them.
    rejoins: bool  # Whether something that was computed from it is the reference's all the same.
    sources: tuple[int, ...] = ()  # The places of the operands that they come from.

    @property
    def site(self) -> Site:
        return _site(self.node, self.tape.iteration)


class Walk:
    """Goes back from the wrong elements. Afterwards `visits` are in the order of execution.

    Attributes:
        matched: The executions, as a node and its iteration, whose whole result the reference has.
        in_parts: The operations whose rows only together give a value of the reference's.
    """

    def __init__(self, recorder: Recorder, sampler: Sampler, reference: Index) -> None:
        self.recorder, self.sampler, self.reference = recorder, sampler, reference
        self.visits: list[Visit] = []
        self.matched: set[tuple[Node, tuple[int, ...]]] = set()
        self.in_parts: set[Node] = set()

    def back_from(self, tape: Tape, wrong: Sequence[np.ndarray | None]) -> Walk:
        self._wrong = wrong
        self._through(tape, [_Flow(mask) for mask in wrong])
        self.visits.reverse()
        return self

    def of_single_elements(self, tape: Tape) -> Iterator[Walk]:
        """The walks from the first, a middle and the last of the wrong elements."""
        leaf, mask = next((n, mask) for n, mask in enumerate(self._wrong) if mask is not None)
        places = np.flatnonzero(mask)
        for place in {places[0], places[len(places) // 2], places[-1]}:
            only = np.arange(mask.size).reshape(mask.shape) == place
            yield Walk(self.recorder, self.sampler, self.reference).back_from(
                tape, [*[None] * leaf, only]
            )

    def _through(self, tape: Tape, ends: Sequence[_Flow]) -> list[_Flow]:
        flows: dict[Value, _Flow] = {}
        _join(flows, tape.program.outputs, ends)
        for node in reversed(tape.program.nodes):
            after = [flows.pop(value, _Flow()) for value in node.outputs]
            before = (self._through_bodies if node.bodies else self._operation)(tape, node, after)
            _join(flows, node.inputs, before)
        return [flows.get(value, _Flow()) for value in tape.program.inputs]

    def _operation(self, tape: Tape, node: Node, after: list[_Flow]) -> list[_Flow]:
        rejoins, masks = any(flow.all_rejoin for flow in after), [flow.wrong for flow in after]
        is_reached, departs = any(mask is not None for mask in masks), False
        for n, value in enumerate(
            node.outputs if computes(node) and not _hands_on(tape, node) else ()
        ):
            if is_inexact(value.aval):
                telling, shared = self._shared(tape, value)
                if not any_of(shared) and self._holds_parts(tape, node):
                    shared = telling
                    self.in_parts.add(node)
                if any_of(telling) and not any_of(each(np.greater, telling, shared)):
                    self.matched.add((node, tape.iteration))
                    rejoins = True
                if (mask := masks[n]) is not None:
                    masks[n] = left = each(np.greater, mask, shared)
                    departs |= any_of(each(np.logical_and, left, telling))
        reached = {n: mask for n, mask in enumerate(masks) if mask is not None and any_of(mask)}
        before = [_Flow(None, filled(True, v.aval.shape) if rejoins else None) for v in node.inputs]
        if node.name in _TAKING_PARTS or not rejoins:
            before = _parts_that_rejoin(tape, node, after)
        rejoins |= is_reached and all(flow.wrong_ones_rejoin for flow in after)
        for number, mask in reached.items():
            for n, operand in _operand_masks(tape, node, number, mask).items():
                before[n] = before[n].joined(_Flow(operand))
        if is_reached:
            sources = tuple(n for n, flow in enumerate(before) if flow.wrong is not None)
            self.visits.append(Visit(node, tape, departs, not reached, rejoins, sources))
        return before

    def _shared(self, tape: Tape, value: Value) -> tuple[np.ndarray, np.ndarray]:
        """Which elements are telling, and which of those the reference has too."""
        numbers = _reals(self.sampler(tape.summary(value)))
        telling = _is_telling(numbers)
        if self.sampler.stride == 1:
            shared = np.zeros(numbers.shape, bool)
            shared[telling] = self.reference.has(numbers[telling])
            return telling, shared
        sample = self.sampler.among(numbers[telling])
        found = self.reference.has(sample if len(sample) else numbers[telling])
        is_shared = bool(found.size and found.mean() >= _NEARLY_ALL)
        return filled(bool(found.size), value.aval.shape), filled(is_shared, value.aval.shape)

    def _holds_parts(self, tape: Tape, node: Node) -> bool:
        """Whether the sum or the mean of its rows is the reference's, as it is for shards."""
        parts = _reals(tape.summary(node.outputs[0])) if node.name in _SUMS else np.zeros(())
        if not parts.ndim or parts.shape != node.outputs[0].aval.shape:
            return False
        axes: list[tuple[int, ...]] = [(0,)]
        if node.origin.is_under(internals.SHARD_MAP):  # The mesh's axes are among the array's.
            pairs = itertools.combinations(range(parts.ndim), 2)
            axes = [*zip(range(parts.ndim)), *pairs]
        wholes = (join(parts, some).ravel() for some in axes for join in (np.sum, np.mean))
        return any(_is_telling(a).all() and self.reference.has(a).all() for a in wholes)

    def _through_bodies(self, tape: Tape, node: Node, after: list[_Flow]) -> list[_Flow]:
        is_reached = any(flow.wrong is not None for flow in after)
        if node.name == "cond":
            choice = _Flow(filled(True, ()) if is_reached else None)
            return [choice, *self._through(self.recorder.branch(tape, node), after)]
        constants, starts, scanned = body_operands(node, node.inputs)
        carry, rows, outside = after[: len(starts)], after[len(starts) :], dict[Value, _Flow]()
        bodies = list(itertools.islice(self.recorder.iterations(tape, node), MOST_REPLAYED))
        for body in reversed(bodies):
            row = body.iteration[-1]
            before = self._through(body, [*carry, *(flow.of_row(row) for flow in rows)])
            carry = before[len(constants) :][: len(starts)]
            _join(outside, constants, before)
            for value, flow in zip(scanned, before[len(constants) + len(starts) :]):
                _join(outside, [value], [flow.as_row(row, value.aval.shape)])
        _join(outside, starts, carry)
        if node.name == "while" and is_reached:  # It may have stopped at the wrong time.
            self.visits += [Visit(n, tape, False, False, False) for n in node.bodies[0].nodes]
        return [outside.get(value, _Flow()) for value in node.inputs]


_TAKING_PARTS = {*TAKES_A_PART, "dynamic_slice", "gather"}


def _hands_on(tape: Tape, node: Node) -> bool:
    """A product with 1, a sum with 0 or a reciprocal makes nothing new to agree or disagree on."""
    if node.name not in ("mul", "div", "add", "add_any", "sub"):
        return False
    if (
        node.name == "div"
        and node.inputs[0].constant is not None
        and np.all(tape[node.inputs[0]] == 1)
    ):
        return True
    result = tape.summary(node.outputs[0])
    return any(np.array_equal(tape.summary(value), result) for value in node.inputs)


class _Flow(NamedTuple):
    """What the walk knows of a value, as masks of its elements.

    Attributes:
        wrong: Those that the wrong ones come from.
        rejoining: Those from which something is computed that the reference has too.
    """

    wrong: np.ndarray | None = None
    rejoining: np.ndarray | None = None

    @property
    def all_rejoin(self) -> bool:
        return self.rejoining is not None and bool(core(self.rejoining).all())

    @property
    def wrong_ones_rejoin(self) -> bool:
        """A kernel may keep copies of a value that nothing reads, and which so never rejoin."""
        if self.wrong is None or self.rejoining is None:
            return self.wrong is None
        return not any_of(each(np.greater, self.wrong, self.rejoining))

    def joined(self, other: _Flow) -> _Flow:
        return _Flow(*map(_either, self, other))

    def of_row(self, row: int) -> _Flow:
        return _Flow(*(a[row] if a is not None and any_of(a[row]) else None for a in self))

    def as_row(self, row: int, shape: tuple[int, ...]) -> _Flow:
        def placed(mask: np.ndarray) -> np.ndarray:
            return np.broadcast_to(np.multiply.outer(np.arange(shape[0]) == row, core(mask)), shape)

        return _Flow(*(None if mask is None else placed(mask) for mask in self))


def _either(a: np.ndarray | None, b: np.ndarray | None) -> np.ndarray | None:
    return b if a is None else a if b is None else each(np.logical_or, a, b)


def _parts_that_rejoin(tape: Tape, node: Node, after: list[_Flow]) -> list[_Flow]:
    """What is computed from a part of a value says nothing of its other parts."""
    before = [_Flow()] * len(node.inputs)
    for number, flow in enumerate(after):
        if flow.rejoining is not None:
            for n, mask in _operand_masks(tape, node, number, flow.rejoining).items():
                before[n] = before[n].joined(_Flow(rejoining=mask))
    return before


def _join(flows: dict[Value, _Flow], values: Sequence[Value], new: Sequence[_Flow]) -> None:
    for value, flow in zip(values, new):
        flows[value] = flows.get(value, _Flow()).joined(flow)


def _operand_masks(tape: Tape, node: Node, number: int, mask: np.ndarray) -> dict[int, np.ndarray]:
    masks = Dependence().operands(node, number, mask, tape)
    if node.name == "select_n":
        for n in range(1, len(node.inputs)):
            is_taken = each(lambda which, n=n: which == n - 1, tape.summary(node.inputs[0]))
            masks[n] = each(np.logical_and, masks[n], is_taken)
    return {n: operand for n, operand in masks.items() if any_of(operand)}


def counterpart(departure: Visit, own: Index, reference: Index) -> Site | None:
    """The reference's first operation that the function lacks, after those that the two share.

    Of the next few, it prefers one that does the same as the function's.
    """
    operands = [v for v in departure.node.inputs if is_inexact(v.aval) and v.constant is None]
    read = [_reals(departure.tape.summary(value)).ravel()[:_KEPT_WHOLE] for value in operands]
    given = Index(
        [Computed(lambda: departure.site, "", 0, a[_is_telling(a)]) for a in read], own.tolerance
    )
    shared = [n for n, value in enumerate(reference.values) if given.has(value.numbers).any()]
    later = reference.values[shared[0] + 1 if shared else 0 :]
    lacking = (value for value in later if own.has(value.numbers).mean() < _NEARLY_ALL)
    few = list(itertools.islice(lacking, 4))
    alike = [value for value in few if value.primitive == departure.node.name]
    return next((value.site() for value in (*alike, *few)), None)


def gaps_by_layer(own: Index, reference: Index) -> Readings | None:
    """For each module, or each line outside any, how near its last value is to the reference's."""
    gaps = {}
    for value in own.values:
        if (gap := reference.gap_to_nearest(value)) is not None:
            site = value.site()
            name = site.module_path or f"line {site.line}"
            gaps[name + "".join(f" [{n}]" for n in site.iteration)] = max(gap, np.finfo(float).eps)
    curve = Curve("gap to the reference", tuple(gaps.values()), tuple(range(len(gaps))))
    return Readings((curve,), layers=tuple(gaps)) if gaps else None

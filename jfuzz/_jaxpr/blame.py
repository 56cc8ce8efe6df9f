"""Traces a NaN or an infinity back through a tape to where it began."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from jfuzz._core.clock import must_hurry
from jfuzz._core.types import Array, is_key
from jfuzz._jaxpr import compact
from jfuzz._jaxpr.compact import any_of, each, nans, non_finite
from jfuzz._jaxpr.culprits import culprits
from jfuzz._jaxpr.element_maps import lines_up
from jfuzz._jaxpr.evaluate import MOST_ITERATIONS
from jfuzz._jaxpr.program import Node, Value
from jfuzz._jaxpr.skipping import skip
from jfuzz._jaxpr.tape import Recorder, Tape, body_operands, is_large

Key = TypeVar("Key")
# Iterations. Recording a short loop whole is quicker than compiling the code that skips ahead.
_SHORT_LOOP = 64
_WINDOW = 8  # Recorded at a time, in a longer one. Enough for a NaN to pass from carry to carry.


@dataclasses.dataclass(frozen=True)
class Step:
    """A node as it ran, and the elements of one of its results that reach the failure."""

    tape: Tape
    node: Node
    number: int
    mask: np.ndarray
    bad_operands: Sequence[np.ndarray] = ()  # Empty for a loop or a branch that is blamed whole.
    within: tuple[tuple[Tape, Node], ...] = ()  # The loops and branches around it, outermost first.

    @property
    def iteration(self) -> tuple[int, ...]:
        return self.tape.iteration

    @property
    def result(self) -> Array:
        """One of the bad elements."""
        return self.tape.flaws(self.node.outputs[self.number])[compact.first(self.mask)]

    @functools.cached_property
    def operands(self) -> tuple[Array, ...]:
        """For each operand, the element behind `result`, or else all of it."""
        if self.node.bodies:
            return ()
        shape, at = self.mask.shape, compact.first(self.mask)
        self.tape[self.node.outputs[0]]  # A large tape then has all of the operands at hand.

        def sample(operand: Array, bad: np.ndarray) -> Array:
            if lines_up(np.shape(operand), shape) and not is_key(operand):
                return np.broadcast_to(operand, shape)[at]
            return operand[compact.first(bad)] if any_of(bad) else operand

        return tuple(map(sample, (self.tape[v] for v in self.node.inputs), self.bad_operands))


class Trail(NamedTuple):
    """Bad elements that reach the failure, and the later steps that turn them into NaN."""

    mask: np.ndarray
    chain: tuple[Step, ...]
    reader: Step | None = None  # The first operation that takes them.


Trails = list[Trail | None]


class Blame:
    """Walks a tape backward. Afterwards `chain` starts at the earliest source that it met."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.chain: tuple[Step, ...] = ()
        self._within: tuple[tuple[Tape, Node], ...] = ()

    def follow(self, tape: Tape, ends: Sequence[Trail | None]) -> Trails:
        """From trails on the tape's outputs to those on its inputs."""
        trails: dict[Value, Trail] = {}
        for value, end in zip(tape.program.outputs, ends):
            if end:  # Iterations that were skipped may leave a mask that is too wide.
                mask = each(np.logical_and, end.mask, non_finite(tape.flaws(value)))
                _extend(trails, [value], [end._replace(mask=mask)])
        for node in reversed(tape.program.nodes):
            after = [trails.pop(value, None) for value in node.outputs]
            if any(after):
                before = (self._through_bodies if node.bodies else self._through)(tape, node, after)
                _extend(trails, node.inputs, before)
        return [trails.get(value) for value in tape.program.inputs]

    def _through(self, tape: Tape, node: Node, after: Trails) -> Trails:
        number, trail = next((n, t) for n, t in enumerate(after) if t)
        operands, result = [tape.flaws(v) for v in node.inputs], tape.flaws(node.outputs[number])
        masks = culprits(node, operands, result, trail.mask, number)
        step = Step(tape, node, number, trail.mask, masks, self._within)
        followed = [any_of(m) and _is_followed(tape, v) for m, v in zip(masks, node.inputs)]
        if not any(followed):
            self.chain = (step, *trail.chain)
            return [None] * len(masks)
        makes_nan = np.isnan(step.result) and not any(
            any_of(each(np.logical_and, nans(a), mask))
            for a, mask in itertools.compress(zip(operands, masks), followed)
        )
        chain = (step, *trail.chain[:3]) if makes_nan else trail.chain
        return [Trail(mask, chain, step) if on else None for mask, on in zip(masks, followed)]

    def _through_bodies(self, tape: Tape, node: Node, after: Trails) -> Trails:
        earlier, outside = self.chain, self._within
        self._within = (*outside, (tape, node))
        if node.name == "cond":
            before = [None, *self.follow(self.recorder.branch(tape, node), after)]
        else:
            before = self._loop(tape, node, after)
        self._within = outside
        if must_hurry() and node.name != "cond":  # The loop is then blamed as a whole.
            self.chain, before = earlier, [None] * len(before)
        if self.chain is earlier:
            # A constant may be bad from the start: then the first operation to take it is named.
            lost = [t for t, v in zip(before, node.inputs) if t and not _is_followed(tape, v)]
            if reader := next((t for t in lost if t.reader), None):
                self.chain = chain_from(reader)
            elif lost or not any(before):
                number, trail = next((n, t) for n, t in enumerate(after) if t)
                self.chain = (Step(tape, node, number, trail.mask, (), outside), *trail.chain)
        return [t if _is_followed(tape, v) else None for t, v in zip(before, node.inputs)]

    def _loop(self, tape: Tape, node: Node, after: Trails) -> Trails:
        """Walks the iterations backward, and skips those that only hand bad values on."""
        starts = body_operands(node, node.inputs)[1]
        carry, rows = after[: len(starts)], after[len(starts) :]
        outside: dict[Value, Trail] = {}
        bodies, end = self._short(tape, node)
        first_row = min((_first_count(node, t.mask) for t in rows if t), default=MOST_ITERATIONS)
        if not any(carry):
            end = min(end, first_row + 1)
        while end > 0 and not must_hurry():
            start = 0 if bodies else max(end - _WINDOW, 0)
            met: dict[int, Trail] = {}
            for body in reversed(bodies[:end] or self._window(tape, node, start, end)):
                carry = self._iteration(body, node, carry, rows, outside)
                _extend(met, range(len(starts)), carry)
            end = first_row + 1 if first_row < start else 0
            if start and any(carry):
                carry = [met.get(n) for n in range(len(starts))]
                sound = skip(self.recorder, tape, node, start, [t and t.mask for t in carry])
                end = max(end, min(sound.last_sound + _WINDOW // 2, start))
        _extend(outside, starts, carry)
        return [outside.get(value) for value in node.inputs]

    def _short(self, tape: Tape, node: Node) -> tuple[list[Tape], int]:
        """All iterations if they are few, and how many there are."""
        most = _WINDOW if is_large(node.bodies[-1]) else _SHORT_LOOP
        if node.params.get("length", 0) > most:
            return [], node.params["length"]
        bodies = list(itertools.islice(self.recorder.iterations(tape, node), most + 1))
        if len(bodies) <= most:
            return bodies, len(bodies)
        return [], skip(self.recorder, tape, node, MOST_ITERATIONS).iterations

    def _window(self, tape: Tape, node: Node, start: int, end: int) -> list[Tape]:
        carry = skip(self.recorder, tape, node, start).carry if start else None
        return [*itertools.islice(self.recorder.iterations(tape, node, start, carry), end - start)]

    def _iteration(
        self, body: Tape, node: Node, carry: Trails, rows: Trails, outside: dict[Value, Trail]
    ) -> Trails:
        """The trails on the carry before it. Those that leave the loop are added to `outside`."""
        constants, _, scanned = body_operands(node, node.inputs)
        row, split = body.iteration[-1], len(constants) + len(carry)
        before = self.follow(body, [*carry, *(t and t._replace(mask=t.mask[row]) for t in rows)])
        _extend(outside, constants, before)
        for value, trail in zip(scanned, before[split:]):
            if trail:
                mask = np.zeros((value.aval.shape[0], *compact.core(trail.mask).shape), bool)
                mask[row] = compact.core(trail.mask)
                _extend(
                    outside, [value], [trail._replace(mask=np.broadcast_to(mask, value.aval.shape))]
                )
        return before[len(constants) : split]


def chain_from(trail: Trail) -> tuple[Step, ...]:
    """The chain of a value that was bad from the start."""
    is_new = trail.reader and not (trail.chain and trail.chain[0] is trail.reader)
    return (trail.reader, *trail.chain) if trail.reader and is_new else trail.chain


def _is_followed(tape: Tape, value: Value) -> bool:
    """A constant -inf is not a fault until some operation lets it through."""
    return value in tape.live and value.constant is None


def _first_count(scan: Node, mask: np.ndarray) -> int:
    """How many iterations came before the first masked row of a stacked output."""
    return compact.first(mask[::-1] if scan.params["reverse"] else mask)[0]


def _extend(trails: dict[Key, Trail], keys: Sequence[Key], new: Sequence[Trail | None]) -> None:
    for key, trail in zip(keys, new):
        if trail and any_of(trail.mask):
            if old := trails.get(key):
                mask = each(np.logical_or, old.mask, trail.mask)
                trail = Trail(mask, trail.chain or old.chain, trail.reader or old.reader)
            trails[key] = trail

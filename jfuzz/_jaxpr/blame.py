"""Traces a NaN or an infinity back through a tape to where it began."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jfuzz._core.clock import must_hurry
from jfuzz._core.types import is_key
from jfuzz._jaxpr.culprits import culprits, lines_up
from jfuzz._jaxpr.program import Node, Value
from jfuzz._jaxpr.tape import MOST_RECORDED, Recorder, Tape


class Step(NamedTuple):
    """A node as it ran, with one sample of its operands and result."""

    node: Node
    iteration: tuple[int, ...]
    operands: tuple[Any, ...]
    result: Any


class Trail(NamedTuple):
    """Bad elements that reach the failure, and the later steps that turn them into NaN."""

    mask: np.ndarray
    chain: tuple[Step, ...]


class Blame:
    """Walks a tape backward. Afterwards `chain` starts at the earliest source that it met."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.chain: tuple[Step, ...] = ()

    def follow(self, tape: Tape, ends: Sequence[Trail | None]) -> list[Trail | None]:
        """From trails on the tape's outputs to those on its inputs."""
        trails: dict[Value, Trail] = {}
        _extend(trails, tape.program.outputs, ends)
        for node in reversed(tape.program.nodes):
            after = [trails.get(value) for value in node.outputs]
            if any(after):
                before = (self._through_bodies if node.bodies else self._through)(tape, node, after)
                _extend(trails, node.inputs, before)
        return [trails.get(value) for value in tape.program.inputs]

    def _through(self, tape: Tape, node: Node, after: list[Trail | None]) -> list[Trail | None]:
        number, trail = next((n, t) for n, t in enumerate(after) if t)
        operands, result = [tape[v] for v in node.inputs], tape[node.outputs[number]]
        masks = culprits(node, operands, result, trail.mask, number)
        at = tuple(np.argwhere(trail.mask)[0])
        samples = tuple(_sample(a, mask, result.shape, at) for a, mask in zip(operands, masks))
        step = Step(node, tape.iteration, samples, result[at])
        # A constant -inf is not a fault until some operation lets it through.
        masks = [mask & (value in tape.varying) for mask, value in zip(masks, node.inputs)]
        if not any(mask.any() for mask in masks):
            self.chain = (step, *trail.chain)
            return [None] * len(masks)
        makes_nan = np.isnan(result[at]) and not any(
            np.isnan(a[m]).any() for a, m in zip(operands, masks) if m.any()
        )
        chain = (step, *trail.chain[:3]) if makes_nan else trail.chain
        return [Trail(mask, chain) if mask.any() else None for mask in masks]

    def _through_bodies(
        self, tape: Tape, node: Node, after: list[Trail | None]
    ) -> list[Trail | None]:
        earlier = self.chain
        before = (
            self._branch(tape, node, after)
            if node.name == "cond"
            else self._loop(tape, node, after)
        )
        before = [t if v in tape.varying else None for t, v in zip(before, node.inputs)]
        if self.chain is earlier and not any(before):
            chain = next(trail.chain for trail in after if trail)
            self.chain = (Step(node, tape.iteration, (), np.float32(np.nan)), *chain)
        return before

    def _branch(self, tape: Tape, node: Node, after: list[Trail | None]) -> list[Trail | None]:
        return [None, *self.follow(self.recorder.branch(tape, node), after)]

    def _loop(self, tape: Tape, node: Node, after: list[Trail | None]) -> list[Trail | None]:
        if node.params.get("length", 0) > MOST_RECORDED or must_hurry():
            return [None] * len(node.inputs)
        is_scan = node.name == "scan"
        split = node.scan_operands if is_scan else node.while_operands
        first, second, third = split(node.inputs)
        constants, n_carry, scanned = (
            (first, len(second), third) if is_scan else (second, len(third), [])
        )
        carried, outside = after[:n_carry], {}  # type: ignore[var-annotated]
        earlier = self.chain
        for body in reversed(list(self.recorder.iterations(tape, node))):
            if must_hurry():  # The loop is then blamed as a whole.
                self.chain = earlier
                return [None] * len(node.inputs)
            row = body.iteration[-1]
            rows = [t and Trail(t.mask[row], t.chain) for t in after[n_carry:]]
            before = self.follow(body, [*carried, *rows])
            carried = before[len(constants) : len(constants) + n_carry]
            _extend(outside, constants, before)
            for value, trail in zip(scanned, before[len(constants) + n_carry :]):
                if trail:
                    mask = np.zeros(value.aval.shape, bool)
                    mask[row] = trail.mask
                    _extend(outside, [value], [Trail(mask, trail.chain)])
        _extend(outside, second if is_scan else third, carried)
        return [outside.get(value) for value in node.inputs]


def _extend(
    trails: dict[Value, Trail], values: Sequence[Value], new: Sequence[Trail | None]
) -> None:
    for value, trail in zip(values, new):
        if trail and trail.mask.any():
            old = trails.get(value, trail)
            trails[value] = Trail(old.mask | trail.mask, trail.chain or old.chain)


def _sample(operand: Any, mask: np.ndarray, shape: tuple[int, ...], at: tuple[int, ...]) -> Any:
    """The element behind the result's element `at`, or else the whole operand."""
    if lines_up(np.shape(operand), shape) and not is_key(operand):
        return np.broadcast_to(operand, shape)[at]
    return operand[mask][0] if mask.any() else operand

"""Which elements of a program's inputs a step of its execution depends on.

Where an operation has no rule, each of its results is taken to depend on everything.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from jfuzz._jaxpr.analyses.element_maps import (
    MOVED_BACK,
    TAKES_A_PART,
    axes_in_step,
    looked_up,
    windowed,
)
from jfuzz._jaxpr.program import Node, Program, Value
from jfuzz._jaxpr.running.compact import any_of, compacted, core, each, filled
from jfuzz._jaxpr.running.tape import Tape, body_operands
from jfuzz._locate.blame import BadStep

Masks = dict[Value, np.ndarray]


class Dependence:
    """With `row_counts`, it leaves out what the masked rows share with others, such as a mean."""

    def __init__(self, row_counts: Collection[int] = ()) -> None:
        self.row_counts = row_counts

    def of_step(self, step: BadStep, operands: Sequence[int]) -> Masks:
        """Through the chosen operands. The nearest inputs come first."""
        node, tape = step.node, step.tape
        before = self.operands(node, step.number, step.mask, tape)
        ends = _paired([node.inputs[n] for n in operands], [before.get(n) for n in operands])
        masks = self._walk(tape.program, ends, tape)
        for outer, node in reversed(step.within):
            inner = [masks.get(value) for value in tape.program.inputs]
            if node.name == "cond":
                ends = _paired(node.inputs[1:], inner)
            else:
                ends = self._leave_loop(node, inner, tape.iteration[-1])
            masks, tape = self._walk(outer.program, ends, outer), outer
        return masks

    def _walk(self, program: Program, ends: Masks, tape: Tape | None) -> Masks:
        masks = dict(ends)
        for node in reversed(program.nodes):
            after = [masks.pop(value, None) for value in node.outputs]
            if node.bodies and any(mask is not None for mask in after):
                _merge(masks, self._through_bodies(node, after))
                continue
            for number, mask in enumerate(after):
                if mask is not None:
                    for n, reached in self.operands(node, number, mask, tape).items():
                        _merge(masks, {node.inputs[n]: reached})
        return masks

    def _inside(self, body: Program, after: Sequence[np.ndarray | None]) -> list[np.ndarray | None]:
        masks = self._walk(body, _paired(body.outputs, after), None)
        return [masks.get(value) for value in body.inputs]

    def _through_bodies(self, node: Node, after: list[np.ndarray | None]) -> Masks:
        if node.name == "cond":
            masks = {node.inputs[0]: filled(True, ())}
            for body in node.bodies:
                _merge(masks, _paired(node.inputs[1:], self._inside(body, after)))
            return masks
        n_carry = node.n_carry if node.name == "scan" else len(after)
        rows = [None if m is None else _any_row(m) for m in after[n_carry:]]
        inner = self._inside(node.bodies[-1], [*after[:n_carry], *rows])
        return self._leave_loop(node, inner, None)

    def _leave_loop(self, node: Node, inner: list[np.ndarray | None], row: int | None) -> Masks:
        """From masks on the body's inputs in iteration `row`, or in any, to those on the loop's."""
        body = node.bodies[-1]
        constants, carry, _ = body_operands(node, node.inputs)
        carried = body.inputs[len(constants) : len(constants) + len(carry)]
        now = _paired(body.inputs, inner)
        earlier: Masks = {}
        is_first = row == (node.params["length"] - 1 if node.params.get("reverse") else 0)
        ends = {value: now[value] for value in carried if value in now and not is_first}
        while ends:
            found = _paired(body.inputs, self._inside(body, [ends.get(v) for v in carried]))
            ends = {v: found[v] for v in carried if v in found and _adds(found[v], earlier.get(v))}
            _merge(earlier, found)
        masks: Masks = {}
        for value, inside in zip(node.inputs[-len(body.inputs) :], body.inputs):
            for some in (now, earlier):
                if (mask := some.get(inside)) is not None:
                    if value.aval.ndim > mask.ndim:
                        mask = _in_rows(node, value, mask, row, some is now)
                    _merge(masks, {value: mask})
        return masks

    def operands(
        self, node: Node, number: int, mask: np.ndarray, tape: Tape | None
    ) -> dict[int, np.ndarray]:
        if node.name in TAKES_A_PART or (node.name in MOVED_BACK and not core(mask).all()):
            return dict(enumerate(map(compacted, MOVED_BACK[node.name](node, number, mask))))
        reached = {}
        for n, value in enumerate(node.inputs):
            axes = axes_in_step(node, n, mask.shape)
            others = tuple(axis for axis in range(mask.ndim) if axis not in axes.values())
            if not any(self._is_shared(mask, axis) for axis in others):
                kept = np.asarray(core(mask).any(others, keepdims=True))
                order = [*(axes[axis] for axis in sorted(axes)), *others]
                shape = [kept.shape[axes[a]] if a in axes else 1 for a in range(value.aval.ndim)]
                reached[n] = np.broadcast_to(kept.transpose(order).reshape(shape), value.aval.shape)
        if node.name == "gather" and tape and reached.keys() == {0, 1}:
            reached[0] = looked_up(node, reached[0], tape.summary(node.inputs[1]), reached[1])
        if node.name in ("dynamic_slice", "dynamic_update_slice") and tape and mask.ndim:
            starts = [int(tape.summary(value)) for value in node.inputs[-mask.ndim :]]
            reached.update(enumerate(map(compacted, windowed(node, mask, starts))))
        return reached

    def _is_shared(self, mask: np.ndarray, axis: int) -> bool:
        stored = core(mask)
        return mask.shape[axis] in self.row_counts and any_of(stored.any(axis) > stored.all(axis))


def _paired(values: Sequence[Value], masks: Sequence[np.ndarray | None]) -> Masks:
    paired: Masks = {}
    for value, mask in zip(values, masks):
        if mask is not None:
            _merge(paired, {value: mask})
    return paired


def _merge(masks: Masks, new: Masks) -> None:
    for value, mask in new.items():
        if any_of(mask):
            masks[value] = each(np.logical_or, masks[value], mask) if value in masks else mask


def _adds(mask: np.ndarray, known: np.ndarray | None) -> bool:
    return known is None or any_of(each(np.greater, mask, known))


def _any_row(mask: np.ndarray) -> np.ndarray:
    return np.broadcast_to(core(mask).any(0), mask.shape[1:])


def _in_rows(
    scan: Node, value: Value, mask: np.ndarray, row: int | None, is_now: bool
) -> np.ndarray:
    """The mask of one row of a scanned value: in that row, or else in those that ran before it."""
    if row is None:
        return np.broadcast_to(mask, value.aval.shape)
    rows = np.arange(value.aval.shape[0])
    chosen = rows == row if is_now else rows > row if scan.params["reverse"] else rows < row
    return np.broadcast_to(np.multiply.outer(chosen, core(mask)), value.aval.shape)

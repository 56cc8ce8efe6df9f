"""Makes a failing program smaller for as long as it fails in the same way."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jfuzz._core.types import Array
from jfuzz._jaxtest import inputs
from jfuzz._jaxtest.programs import SMALL, Block, Case, Statement, Variable
from jfuzz._jaxtest.worker import OP_BY_OP, Fault, Worker

_MOST_TRIES = 80
_MOST_HANGS = 6  # Each costs a whole timeout.


def reduce(fault: Fault, worker: Worker) -> Fault:
    seen: set[tuple[str, tuple[int, int]]] = set()
    hangs, values = 0, _values(fault, worker)
    while True:
        for case in _smaller(fault.case, values):
            identity = case.program.source(), case.sizes
            if identity in seen:
                continue
            if len(seen) == _MOST_TRIES or hangs == _MOST_HANGS:
                return fault
            seen.add(identity)
            outcome = worker.run(case, (fault.check, fault.backend), values=True)
            hangs += outcome.fault is not None and outcome.fault.kind == "hang"
            if outcome.fault and fault.is_like(outcome.fault):
                fault, values = outcome.fault, outcome.values
                break
        else:
            return fault


def _values(fault: Fault, worker: Worker) -> list[dict[str, Array]] | None:
    if (fault.check, fault.backend) == OP_BY_OP:
        return None
    return worker.run(fault.case, OP_BY_OP, values=True).values


def _smaller(case: Case, values: list[dict[str, Array]] | None) -> Iterator[Case]:
    """Simpler cases, the boldest first."""
    program = case.program

    def running(block: Block) -> Case:
        return _with_program(case, block, values)

    def alone(statement: Statement) -> Block:
        outer = (*program.inputs, *(s.result for s in program.statements if s is not statement))
        return Block(program.name, outer, (statement,), (statement.result,))

    if case.sizes != SMALL:
        yield replace(case, sizes=SMALL)
    if len(program.statements) > 1:
        yield from (running(alone(statement)) for statement in program.statements)
    for statement in program.statements:
        if program.outputs != (statement.result,):
            yield running(replace(program, outputs=(statement.result,)))
    if len(program.outputs) > 2:
        for output in program.outputs:
            yield running(
                replace(program, outputs=tuple(v for v in program.outputs if v != output))
            )
    for statement in reversed(program.statements):
        if statement.result not in program.outputs:
            rest = tuple(s for s in program.statements if s is not statement)
            yield running(
                replace(program, inputs=(*program.inputs, statement.result), statements=rest)
            )
    yield from (running(block) for block in _rewritten(program) if block.statements)


def _rewritten(block: Block) -> Iterator[Block]:
    """The block with one statement, at any depth, replaced by its body or by an operand."""
    for at, statement in enumerate(block.statements):
        before, after = block.statements[:at], block.statements[at + 1 :]
        shortcuts = [
            (inlined.statements, inlined.outputs[0])
            for body in statement.bodies
            for inlined in [_renamed(body, body.inputs[0], statement.args[0])]
        ]
        for added, result in [*shortcuts, *(((), arg) for arg in statement.args)]:
            if result.type == statement.result.type or (not after and block.name == "program"):
                changed = replace(block, statements=(*before, *added, *after))
                yield _renamed(changed, statement.result, result)
        for body in statement.bodies:
            for simpler in _rewritten(body):
                bodies = tuple(simpler if other is body else other for other in statement.bodies)
                yield replace(
                    block, statements=(*before, replace(statement, bodies=bodies), *after)
                )


def _renamed(block: Block, old: Variable, new: Variable) -> Block:
    def swap(variables: tuple[Variable, ...]) -> tuple[Variable, ...]:
        return tuple(new if v == old else v for v in variables)

    statements = tuple(
        replace(s, args=swap(s.args), bodies=tuple(_renamed(body, old, new) for body in s.bodies))
        for s in block.statements
    )
    return replace(block, statements=statements, outputs=swap(block.outputs))


def _pruned(block: Block) -> Block:
    needed, kept = {*block.outputs}, []
    for statement in reversed(block.statements):
        if statement.result in needed:
            kept.append(replace(statement, bodies=tuple(map(_pruned, statement.bodies))))
            needed |= kept[-1].reads()
    return replace(block, statements=tuple(reversed(kept)))


def _with_program(case: Case, block: Block, values: list[dict[str, Array]] | None) -> Case:
    """A statement that has become an input keeps the values it had, if they are known."""
    block = _pruned(block)
    read = replace(block, inputs=()).free()
    block = replace(block, inputs=tuple(v for v in block.inputs if v in read))
    mapped = {v for v in case.program.inputs if case.axes[v.name] is not None}
    for statement in case.program.statements:
        if not mapped.isdisjoint(statement.reads()):
            mapped.add(statement.result)
    axes = {v.name: case.axes.get(v.name, 0 if v in mapped else None) for v in block.inputs}
    if all(axis is None for axis in axes.values()):
        axes[block.inputs[0].name] = 0
    case = replace(case, program=block, axes=axes)
    patterns = inputs.first_guess(case).patterns
    for v in block.inputs:
        if v.name in case.patterns:
            patterns[v.name] = case.patterns[v.name]
        elif values:
            lanes = [lane[v.name].ravel()[: case.pattern_length(v)] for lane in values]
            patterns[v.name] = np.stack(lanes)
    return replace(case, patterns=patterns)

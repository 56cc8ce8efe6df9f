"""Records every value of one execution."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jfuzz._core import compiling
from jfuzz._core.clock import must_hurry
from jfuzz._core.trees import needs_x64
from jfuzz._core.types import choose, is_key
from jfuzz._jaxpr.evaluate import MOST_ITERATIONS, Evaluator
from jfuzz._jaxpr.program import Node, Program, Value, interpret

MOST_RECORDED = 20_000  # Of one loop. A longer one is blamed as a whole.


@dataclasses.dataclass
class Tape:
    program: Program
    values: dict[Value, Any]
    varying: set[Value]
    iteration: tuple[int, ...]

    def __getitem__(self, value: Value) -> Any:
        return self.values[value] if value.constant is None else _on_host(value.constant)

    @property
    def outputs(self) -> list[Any]:
        return [self[value] for value in self.program.outputs]


def _on_host(a: Any) -> Any:
    return a if is_key(a) else np.asarray(a)


class Recorder:
    """With `fused`, operations may fuse as under `jit`. Otherwise each runs by itself."""

    def __init__(self, fused: bool) -> None:
        self.fused = fused
        self._compiled: dict[Program, Any] = {}

    def record(
        self,
        program: Program,
        args: Sequence[Any],
        varies: Sequence[bool],
        iteration: tuple[int, ...] = (),
    ) -> Tape:
        if program not in self._compiled:
            options = {} if self.fused else compiling.UNFUSED
            self._compiled[program] = compiling.jit(lambda a: self._all_values(program, a), options)
        made = [value for node in program.nodes for value in node.outputs]
        wide = needs_x64([v.aval for v in (*program.inputs, *made)])  # As in a float64 reference.
        with jax.enable_x64(wide or jax.enable_x64.value):
            values = zip([*program.inputs, *made], [*args, *self._compiled[program](list(args))])
        varying = {value for value, moves in zip(program.inputs, varies) if moves}
        for node in program.nodes:
            if not varying.isdisjoint(node.inputs):
                varying.update(node.outputs)
        return Tape(program, {v: _on_host(a) for v, a in values}, varying, iteration)

    def _all_values(self, program: Program, args: list[Any]) -> list[Any]:
        evaluator = Evaluator(np.int32(MOST_ITERATIONS))
        values: list[Any] = []

        def apply(node: Node, operands: list[Any]) -> list[Any]:
            results = evaluator.apply(node, operands)
            values.extend(results if self.fused else lax.optimization_barrier(results))
            return values[len(values) - len(results) :]

        interpret(program, args, apply)
        return values

    def branch(self, tape: Tape, node: Node) -> Tape:
        """The branch of a `cond` that ran."""
        index, *args = (tape[value] for value in node.inputs)
        varies = [value in tape.varying for value in node.inputs[1:]]
        return self.record(node.bodies[int(index)], args, varies, tape.iteration)

    def iterations(self, tape: Tape, node: Node) -> Iterator[Tape]:
        """The body of a loop, for each iteration in the order they ran, while there is time."""
        args, varies = [tape[v] for v in node.inputs], [v in tape.varying for v in node.inputs]
        if node.name == "scan":
            constants, carry, scanned = node.scan_operands(args)
            moving, _, moving_rows = node.scan_operands(varies)
            rows = range(node.params["length"])[:: -1 if node.params["reverse"] else 1]
            for row in rows:
                if must_hurry():
                    return
                operands = [*constants, *carry, *(a[row] for a in scanned)]
                flags = [*moving, *[True] * len(carry), *moving_rows]
                body = self.record(node.bodies[0], operands, flags, (*tape.iteration, row))
                carry = body.outputs[: len(carry)]
                yield body
            return
        test_constants, constants, carry = node.while_operands(args)
        flags = [*node.while_operands(varies)[1], *[True] * len(carry)]
        for count in range(MOST_RECORDED + 1):
            (wanted,) = self.record(node.bodies[0], [*test_constants, *carry], ()).outputs
            if not wanted.any() or must_hurry():
                return
            body = self.record(
                node.bodies[1], [*constants, *carry], flags, (*tape.iteration, count)
            )
            carry = choose(wanted, body.outputs, carry) if wanted.ndim else body.outputs
            yield body

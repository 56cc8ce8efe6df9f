"""Runs a large program one operation at a time, keeping only the values that are still needed.

The layers of a model repeat the same few operations, so this compiles far less than the whole.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence

import jax
import numpy as np

from jfuzz._core import compiling
from jfuzz._core.clock import compiling_time
from jfuzz._core.types import Array
from jfuzz._jaxpr.program import Node, Program, Value
from jfuzz._jaxpr.running.evaluator import evaluate_node
from jfuzz._jaxpr.running.precision import draws_randomly, evaluate_in

_WORTH_OPTIMISING = 1 << 18  # Elements. Below this, unoptimised code is done before LLVM would be.


class Operations:
    """Compiles each distinct operation once."""

    def __init__(self, widens: bool) -> None:
        self._widens = widens
        self._by_node: dict[Node, Callable[..., list[Array]]] = {}
        self._by_kind: dict[Hashable, Callable[..., list[Array]]] = {}

    def run(self, node: Node, operands: list[Array]) -> list[Array]:
        if node not in self._by_node:
            kind = _kind(node)
            if kind not in self._by_kind:
                self._by_kind[kind] = self._by_node[node] = _jitted(node, self._widens)
                with compiling_time():
                    return self._by_node[node](*operands)
            self._by_node[node] = self._by_kind[kind]
        return self._by_node[node](*operands)


def _kind(node: Node) -> Hashable:
    exact = (v.exact.tobytes() for v in node.inputs if v.exact is not None)
    kind = (
        node.primitive,
        draws_randomly(node),
        *(v.aval for v in node.inputs),
        *sorted(node.params.items()),
        *exact,
    )
    try:
        hash(kind)
    except TypeError:
        return node
    return kind


def _jitted(node: Node, widens: bool) -> Callable[..., list[Array]]:
    largest = max((getattr(v.aval, "size", 0) for v in (*node.inputs, *node.outputs)), default=0)
    options = compiling.BRISK if largest > _WORTH_OPTIMISING or node.bodies else compiling.HASTY
    return jax.jit(
        lambda *operands: run_whole(node, operands, widens),
        compiler_options=compiling.usable(options),
    )


class Stepper:
    """One execution, which starts again when it is asked for a value that it has dropped."""

    def __init__(
        self, operations: Operations, program: Program, args: Sequence[Array], wide: bool
    ) -> None:
        self.operations, self.program, self.wide = operations, program, wide
        self._given = dict(zip(program.inputs, args, strict=True))
        self._made_at = {v: n for n, node in enumerate(program.nodes) for v in node.outputs}
        last_read = {v: n for n, node in enumerate(program.nodes) for v in node.inputs}
        self._dead_after: list[list[Value]] = [[] for _ in program.nodes]
        for value, made in self._made_at.items():
            self._dead_after[last_read.get(value, made)].append(value)
        self._live: dict[Value, Array] = {}
        self._done = 0

    def all_values(self) -> Iterator[tuple[Value, Array]]:
        for node in self.program.nodes:
            yield from ((value, self[value]) for value in node.outputs)
        self._live, self._done = {}, 0

    def __getitem__(self, value: Value) -> Array:
        if value not in self._made_at:
            return self._given.get(value, value.constant)
        if value not in self._live and self._made_at[value] < self._done:
            self._live, self._done = {}, 0
        while value not in self._live:
            self._step()
        return self._live[value]

    def _step(self) -> None:
        for value in self._dead_after[self._done - 1] if self._done else ():
            del self._live[value]
        node = self.program.nodes[self._done]
        with jax.enable_x64(self.wide):
            results = self.operations.run(node, [self[value] for value in node.inputs])
        # Operations that ran ahead of this loop would all hold their memory at once.
        self._live.update(zip(node.outputs, jax.block_until_ready(results)))
        self._done += 1


def run_whole(node: Node, operands: Sequence[Array], widens: bool) -> list[Array]:
    """One node, which may have bodies: as it is written, or in float64."""
    if not widens:
        return evaluate_node(node, operands).outputs
    operands = [a if v.exact is None else v.exact for a, v in zip(operands, node.inputs)]
    inputs = [Value(value.aval) for value in node.inputs]
    alone = Program(inputs, [dataclasses.replace(node, inputs=inputs)], node.outputs)
    return evaluate_in(np.float64, alone, operands)

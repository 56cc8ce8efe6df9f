"""Constants that stand in for padded or masked elements, and runs with others in their place."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jfuzz._core.types import Array, is_float
from jfuzz._jaxpr.evaluate import MOST_ITERATIONS, Evaluator
from jfuzz._jaxpr.program import Node, Program, Value

_SPREADS = "broadcast_in_dim", "convert_element_type", "reshape"
_FILLS = "pad", "concatenate", "select_n"
_LEAST_BIAS = 50  # Masks for a softmax add -100 or less. A scale or an offset is seldom as large.


class Filler(NamedTuple):
    """`number` is the constant in operand `place` of `node`."""

    node: Node
    place: int
    number: float

    @property
    def is_bias(self) -> bool:
        """Whether it is there to take a softmax's weight to 0."""
        return _LEAST_BIAS <= abs(self.number) < np.inf


def fillers_of(program: Program) -> list[list[Filler]]:
    """Those of one line and value are together, as a line may run in every layer."""
    makers = {value: node for node in program.walk() for value in node.outputs}
    lines = collections.defaultdict(list)
    for node in program.walk():
        for filler in _in_node(node, makers):
            lines[node.origin.location, filler.number].append(filler)
    return list(lines.values())


def _in_node(node: Node, makers: dict[Value, Node]) -> Iterator[Filler]:
    if node.name not in (*_FILLS, "add", "sub", "mul") or node.origin.transposed:
        return
    for place, value in enumerate(node.inputs):
        while value in makers and makers[value].name in _SPREADS:
            value = makers[value].inputs[0]
        if value.constant is None or not is_float(node.inputs[place].aval):
            continue
        constant = np.asarray(value.constant).astype(node.inputs[place].aval.dtype)
        others = constant[constant != 0]
        if (others != others[:1]).any():
            continue
        filler = Filler(node, place, float(others[0]) if others.size else 0.0)
        has_zeros = others.size < constant.size
        if node.name in _FILLS:
            is_filler = not (has_zeros and others.size) and (node.name, place) != ("pad", 0)
        else:  # A mask times the constant, or a table of it and 0 that is added.
            is_filler = filler.is_bias and (has_zeros or node.name == "mul")
        if is_filler:
            yield filler


def refilled(
    program: Program,
    lines: Sequence[Sequence[Filler]],
    args: Sequence[Array],
    chosen: Array,
    number: Array,
) -> list[Array]:
    """The outputs with `number` in place of the fillers of line `chosen`."""
    return _Refiller(lines, chosen, number).run(program, args)


class _Refiller(Evaluator):
    def __init__(self, lines: Sequence[Sequence[Filler]], chosen: Array, number: Array) -> None:
        super().__init__(np.int32(MOST_ITERATIONS // 100))  # A strange filler may stall a loop.
        self.chosen, self.number = chosen, number
        self.fillers: dict[Node, list[tuple[int, Filler]]] = collections.defaultdict(list)
        for n, line in enumerate(lines):
            for filler in line:
                self.fillers[filler.node].append((n, filler))

    def apply(self, node: Node, args: list[Array]) -> list[Array]:
        args = list(args)
        for n, (_, place, usual) in self.fillers.get(node, ()):
            operand = jnp.asarray(args[place], node.inputs[place].aval.dtype)
            is_changed = (self.chosen == n) & (operand == usual)
            if node.name == "mul":  # Otherwise the constant is a scale.
                mask = args[1 - place]
                is_changed &= jnp.all((mask == 0) | (mask == 1))
            most = float(min(jnp.finfo(operand.dtype).max, np.finfo(np.float32).max))
            number = jnp.clip(self.number, -most, most).astype(operand.dtype)
            args[place] = jnp.where(is_changed, number, operand)
        return super().apply(node, args)

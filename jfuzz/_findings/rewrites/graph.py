"""What a rewrite is, and the questions that patterns ask of a program."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jfuzz._core.types import is_float
from jfuzz._jaxpr.program import Node, Program, Value

_PASSIVE = ("broadcast_in_dim", "convert_element_type", "copy", "stop_gradient")
_DEEPEST = 6  # Operations. No pattern is deeper.


class Operand(NamedTuple):
    node: Node
    place: int = 0

    @property
    def value(self) -> Value:
        return self.node.inputs[self.place]


@dataclasses.dataclass(frozen=True, eq=False)
class Rewrite:
    """`new` takes the place of `root`'s result. Both texts are code in the names of `operands`.

    Attributes:
        helps_readers: Whether it may also cure the next few operations.
        keeps_slope: Whether derivatives that were traced before the rewrite stay right.
        sentence: Said in place of the code, where the rewrite changes an argument of a library.
    """

    root: Node
    old: str
    new: str
    operands: dict[str, Operand]
    note: str = ""
    helps_readers: bool = False
    keeps_slope: bool = False
    sentence: str = ""

    @property
    def is_exact(self) -> bool:
        """Whether it is the same function over the reals."""
        return not (self.note or "1e-" in self.new)


class Graph:
    """One body of a program. It looks through operations that only reshape or cast a value."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._maker = {value: node for node in program.nodes for value in node.outputs}
        self._readers: dict[Value, list[Node]] = collections.defaultdict(list)
        for node in program.nodes:
            for value in node.inputs:
                self._readers[value].append(node)

    def plain(self, value: Value) -> Value:
        while (node := self._maker.get(value)) and node.name in _PASSIVE:
            value = node.inputs[0]
        return value

    def maker(self, value: Value, *names: str) -> Node | None:
        node = self._maker.get(self.plain(value))
        return node if node and (not names or node.name in names) else None

    def number(self, value: Value) -> float | None:
        """A constant that is the same in all its elements, as the value's dtype holds it."""
        constant = self.plain(value).constant
        if constant is None or np.size(constant) != 1 or not is_float(value.aval):
            return None
        return float(np.asarray(constant).astype(value.aval.dtype).item())

    def beside(self, node: Node | None, number: float) -> Operand | None:
        """The other operand, if one of the two is this number."""
        places = (n for n in (0, 1) if node and self.number(node.inputs[1 - n]) == number)
        return next((Operand(node, n) for n in places if node), None)

    def squared(self, value: Value) -> Operand | None:
        node = self.maker(value, "integer_pow", "square", "mul", "pow")
        is_square = node and (
            node.name == "square"
            or node.params.get("y") == 2
            or (node.name == "pow" and self.number(node.inputs[1]) == 2)
            or (node.name == "mul" and self.same(node.inputs[0], node.inputs[1]))
        )
        return Operand(node) if node and is_square else None

    def mean(self, value: Value) -> Node | None:
        """The sum that `value` is the mean of."""
        quotient = self.maker(value, "div")
        total = quotient and self.maker(quotient.inputs[0], "reduce_sum")
        if not (quotient and total):
            return None
        count = total.inputs[0].aval.size / max(total.outputs[0].aval.size, 1)
        return total if self.number(quotient.inputs[1]) == count else None

    def same(self, a: Value, b: Value, depth: int = _DEEPEST) -> bool:
        """Whether the two are computed alike from the same values."""
        first, second = self._maker.get(a), self._maker.get(b)
        if a is b or not (first and second and depth):
            return a is b
        return (
            (first.name, first.outputs.index(a)) == (second.name, second.outputs.index(b))
            and not first.bodies
            and first.params == second.params
            and all(self.same(*pair, depth - 1) for pair in zip(first.inputs, second.inputs))
        )

    def is_never_negative(self, value: Value, depth: int = _DEEPEST) -> bool:
        if (number := self.number(value)) is not None:
            return number >= 0
        node = self.maker(value)
        if self.plain(value).aval.dtype == jnp.bool_ or self.squared(value):
            return True
        if not (node and depth):
            return False
        signs = (self.is_never_negative(v, depth - 1) for v in node.inputs)
        if node.name in ("add", "mul", "div", "reduce_sum", "dot_general"):
            return all(signs)
        return any(signs) if node.name == "max" else node.name in ("abs", "exp", "logistic", "sqrt")

    def after(self, node: Node, steps: int) -> Iterator[Node]:
        """The operations that read its result, directly or within some steps."""
        for value in node.outputs if steps else ():
            for reader in self._readers[value]:
                yield reader
                yield from self.after(reader, steps - (reader.name not in _PASSIVE))

    def before(self, node: Node, steps: int) -> Iterator[Node]:
        for value in node.inputs if steps else ():
            if maker := self.maker(value):
                yield maker
                yield from self.before(maker, steps - 1)

    def replaced_by(self, rewrite: Rewrite) -> set[Node]:
        kept = {operand.value for operand in rewrite.operands.values()}
        found = edge = {rewrite.root}
        for _ in range(_DEEPEST):
            edge = {
                self._maker[v] for n in edge for v in n.inputs if v in self._maker and v not in kept
            }
            found = found | edge
        return found


def axis_arguments(total: Node, result: Value) -> str:
    """The text that makes a reduction like `total`, with the rank of `result`."""
    rank, axes = total.inputs[0].aval.ndim, tuple(map(int, total.params["axes"]))
    axis = axes if len(axes) != 1 else -1 if axes[0] == rank - 1 else axes[0]
    return f", axis={axis}" * (len(axes) < rank) + ", keepdims=True" * (
        0 < rank == result.aval.ndim
    )


def tiny(value: Value) -> str:
    """Far below ordinary values, yet large enough for the slope of a quotient by it."""
    return "1e-12" if jnp.finfo(value.aval.dtype).maxexp >= 128 else "1e-4"

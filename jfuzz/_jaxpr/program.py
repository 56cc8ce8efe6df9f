"""A jaxpr as a flat list of nodes. Only `scan`, `while` and `cond` have bodies."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.extend.core import Primitive

from jfuzz._core.types import Array
from jfuzz._jaxpr.origins import Origin

# Returns its other operands, and raises if the first is the number in the parameter `branch`.
RAISE_IF = Primitive("raise_if")


@dataclasses.dataclass(eq=False)
class Value:
    aval: Any
    constant: Any = None
    exact: np.ndarray | None = None  # The constant before the trace rounded it, if that is known.


@dataclasses.dataclass(eq=False)
class Node:
    """One operation. `bodies` is (body,) for scan, (cond, body) for while, or the branches."""

    primitive: Any
    params: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value]
    origin: Origin
    context: Any
    has_effects: bool
    bodies: tuple[Program, ...]
    copies: int = 1  # How many equal operations were merged into it.

    @property
    def name(self) -> str:
        return self.primitive.name

    def bind(self, *args: Any, **changed_params: Any) -> list[Any]:
        """Runs the operation as it is."""
        params = self.primitive.get_bind_params({**self.params, **changed_params})
        with self.context.manager:
            out = self.primitive.bind(*args, **params)
        return list(out) if self.primitive.multiple_results else [out]

    def with_params(self, params: dict[str, Any]) -> Node:
        return dataclasses.replace(self, params=params)

    @property
    def n_carry(self) -> int:
        """How many outputs of a scan are carried; the others gain an axis."""
        pairs = zip(self.outputs, self.bodies[0].outputs)
        return sum(outer.aval.ndim == inner.aval.ndim for outer, inner in pairs)

    def given_to(self, body: Program) -> dict[Value, Value]:
        """For each input of a body but the carries, the operand that it is, or is a row of."""
        if self.name == "cond":
            return dict(zip(body.inputs, self.inputs[1:]))
        if self.name == "while":
            return dict(zip(body.inputs, self.while_operands(self.inputs)[self.bodies.index(body)]))
        carried = self.scan_operands(body.inputs)[1]
        return {
            inner: outer for inner, outer in zip(body.inputs, self.inputs) if inner not in carried
        }

    def scan_operands(self, args: Sequence[Array]) -> tuple[list[Any], list[Any], list[Any]]:
        """`args` as (constants, carry, scanned)."""
        pairs = zip(self.inputs, self.bodies[0].inputs)
        whole = sum(outer.aval.ndim == inner.aval.ndim for outer, inner in pairs)
        constants = whole - self.n_carry
        return list(args[:constants]), list(args[constants:whole]), list(args[whole:])

    def while_operands(self, args: Sequence[Array]) -> tuple[list[Any], list[Any], list[Any]]:
        """`args` as (constants of the condition, constants of the body, carry)."""
        first, second = (len(body.inputs) - len(self.outputs) for body in self.bodies)
        return list(args[:first]), list(args[first : first + second]), list(args[first + second :])


class Callback(NamedTuple):
    origin: Origin
    kind: Literal["prints", "logs", "unknown"]


@dataclasses.dataclass(eq=False)
class Program:
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    may_raise: bool = False  # Set by `trace`, also for callbacks that it left out.
    runs_alone: bool = False  # It uses a mesh or a kernel, so it is not for jfuzz to `vmap`.
    left_out: tuple[Callback, ...] = ()  # The prints and callbacks that no search runs.

    def depending_on(self, sources: Iterable[Value]) -> set[Value]:
        """`sources`, and every value that follows from them, those in bodies too."""
        reached = set(sources)
        for node in self.nodes:
            is_reached = not reached.isdisjoint(node.inputs)
            for body in node.bodies:
                given = node.given_to(body)
                # What a loop carries may come to depend on any of its operands.
                inputs = [
                    v for v in body.inputs if (given[v] in reached if v in given else is_reached)
                ]
                reached |= body.depending_on(inputs)
            if is_reached:
                reached.update(node.outputs)
        return reached

    def walk(self) -> Iterator[Node]:
        """Every node, those in bodies too."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    def uses(self, name: str) -> bool:
        return any(node.name == name for node in self.walk())

    def constants(self) -> Iterator[Any]:
        values = [*self.outputs]
        for node in self.walk():
            values += [*node.inputs, *(v for body in node.bodies for v in body.outputs)]
        return (v.constant for v in dict.fromkeys(values) if v.constant is not None)

    def without_tracers(self) -> tuple[Program, list[Any]]:
        """The program with more inputs, for the traced arrays that it closed over; and those."""
        read = dict.fromkeys([*(v for node in self.nodes for v in node.inputs), *self.outputs])
        captured = [v for v in read if isinstance(v.constant, jax.core.Tracer)]
        arrays = [value.constant for value in captured]
        for value in captured:
            value.constant = None
        return Program([*self.inputs, *captured], self.nodes, self.outputs), arrays

    def keeping(self, outputs: Sequence[Value]) -> Program:
        """The part of the program that `outputs` need."""
        needed, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if node.has_effects or not needed.isdisjoint(node.outputs):
                nodes.append(node)
                needed.update(node.inputs)
        return Program(self.inputs, nodes[::-1], list(outputs))


def interpret(
    program: Program,
    args: Sequence[Array],
    rule: Callable[[Node, list[Any]], Sequence[Any]],
    lift: Callable[[Any], Any] = lambda constant: constant,
    exact: bool = False,
) -> list[Any]:
    """Runs `rule(node, operands)` on each node; `lift` turns a constant into an operand.

    With `exact`, constants have the digits that are known of them.
    """
    values = dict(zip(program.inputs, args, strict=True))

    def read(value: Value) -> Any:
        if value not in values:
            values[value] = lift(
                value.exact if exact and value.exact is not None else value.constant
            )
        return values[value]

    for node in program.nodes:
        values.update(zip(node.outputs, rule(node, [read(v) for v in node.inputs]), strict=True))
    return [read(value) for value in program.outputs]

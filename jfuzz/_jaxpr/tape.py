"""Records every value of one execution."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax import lax

from jfuzz._core import compiling
from jfuzz._core.clock import must_hurry
from jfuzz._core.trees import needs_x64
from jfuzz._core.types import Array, choose, is_inexact, is_key
from jfuzz._jaxpr import compact
from jfuzz._jaxpr.evaluate import MOST_ITERATIONS, Evaluator
from jfuzz._jaxpr.program import Node, Program, Value, interpret
from jfuzz._jaxpr.stepping import Operations, Stepper

T = TypeVar("T")
MOST_RECORDED = 20_000  # Iterations of a `while`, which may never end.
_MOST_BYTES = 32 << 20  # Of the values that a tape holds. It computes the others when asked.
_MOST_COMPILED_TOGETHER = 1000  # Operations. More compile sooner one by one, as they repeat.
# An infinity that one of these makes from constants is a fault, where a literal one is a mask.
_CAN_FAIL = frozenset("div exp integer_pow log pow rsqrt sqrt".split())


@dataclasses.dataclass
class Tape:
    """`varying` values depend on the example. `live` ones depend on it or on any weights."""

    program: Program
    values: dict[Value, Array]
    varying: frozenset[Value]
    live: frozenset[Value]
    iteration: tuple[int, ...]
    stepper: Stepper | None = None
    sketches: dict[Value, Array] = dataclasses.field(default_factory=dict)

    def __getitem__(self, value: Value) -> Array:
        if value.constant is not None:
            return _on_host(value.constant)
        if self.stepper and value not in self.values:
            return _on_host(self.stepper[value])
        return self.values[value]

    def flaws(self, value: Value) -> Array:
        """The value, except that its finite floats may be 0. This never computes it again."""
        return self.sketches[value] if value in self.sketches else self[value]

    @property
    def outputs(self) -> list[Array]:
        return [self[value] for value in self.program.outputs]


def _on_host(a: Array) -> Array:
    return a if is_key(a) else np.asarray(a)


def bytes_made(program: Program) -> int:
    avals = (value.aval for node in program.nodes for value in node.outputs)
    return sum(aval.size * aval.dtype.itemsize for aval in avals if hasattr(aval, "dtype"))


def is_large(program: Program) -> bool:
    return len(program.nodes) > _MOST_COMPILED_TOGETHER or bytes_made(program) > _MOST_BYTES


class _Plan:
    """What is worked out once for each program."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.made = [value for node in program.nodes for value in node.outputs]
        # As in a float64 reference.
        self.wide = needs_x64([value.aval for value in (*program.inputs, *self.made)])
        self.fits = bytes_made(program) <= _MOST_BYTES
        read = {value for node in program.nodes for value in node.inputs}
        computed = (v for node in program.nodes if node.name in _CAN_FAIL for v in node.outputs)
        self.also_live = frozenset([*filter(_is_weights, read), *computed])
        self.after = functools.cache(self._after)

    def _after(self, flags: tuple[bool, ...], others: frozenset[Value]) -> frozenset[Value]:
        reached = {*itertools.compress(self.program.inputs, flags), *others}
        for node in self.program.nodes:
            if not reached.isdisjoint(node.inputs):
                reached.update(node.outputs)
        return frozenset(reached)


def _is_weights(value: Value) -> bool:
    """Whether it is an array of floats that the function closes over, other than a mask of -inf."""
    is_array = value.constant is not None and is_inexact(value.aval) and value.aval.size > 1
    return is_array and not (np.asarray(value.constant) == -np.inf).any()


class Recorder:
    """With `fused`, operations may fuse as under `jit`. Otherwise each runs by itself."""

    def __init__(self, fused: bool) -> None:
        self.fused = fused
        self.options = compiling.USUAL if fused else compiling.UNFUSED
        self._plan = functools.cache(_Plan)
        self._compiled: dict[Program, compiling.Jitted] = {}
        self._operations = Operations()

    def record(
        self,
        program: Program,
        args: Sequence[Array],
        varies: Sequence[bool],
        iteration: tuple[int, ...] = (),
        lives: Sequence[bool] | None = None,
    ) -> Tape:
        plan = self._plan(program)
        varying = plan.after(tuple(varies), frozenset())
        live = plan.after(tuple([True] * len(args) if lives is None else lives), plan.also_live)
        values = dict(zip(program.inputs, map(_on_host, args)))
        tape, wide = Tape(program, values, varying, live, iteration), self.is_wide(program)
        if plan.fits and (self.fused or len(program.nodes) <= _MOST_COMPILED_TOGETHER):
            if program not in self._compiled:
                all_values = functools.partial(_all_values, program, self.fused)
                self._compiled[program] = compiling.jit(all_values, self.options)
            with jax.enable_x64(wide):
                values.update(zip(plan.made, map(_on_host, self._compiled[program](list(args)))))
            return tape
        tape.stepper, outputs = Stepper(self._operations, program, args, wide), {*program.outputs}
        for value, a in tape.stepper.all_values():
            if plan.fits or value in outputs:
                values[value] = _on_host(a)
            if not plan.fits:
                tape.sketches[value] = compact.flaws(_on_host(a))
        return tape

    def is_wide(self, program: Program) -> bool:
        return self._plan(program).wide or bool(jax.enable_x64.value)

    def branch(self, tape: Tape, node: Node) -> Tape:
        """The branch of a `cond` that ran."""
        index, *args = (tape[value] for value in node.inputs)
        varies, lives = ([v in some for v in node.inputs[1:]] for some in (tape.varying, tape.live))
        return self.record(node.bodies[int(index)], args, varies, tape.iteration, lives)

    def iterations(
        self, tape: Tape, node: Node, start: int = 0, carry: list[Array] | None = None
    ) -> Iterator[Tape]:
        """The body of a loop, for each iteration in the order they ran, while there is time.

        It may begin after `start` iterations, with the `carry` that they left.
        """
        args = [tape[value] for value in node.inputs]
        varies, lives = (_in_body(node, some) for some in (tape.varying, tape.live))
        if node.name == "scan":
            constants, first, scanned = node.scan_operands(args)
            carry = first if carry is None else carry
            for row in range(node.params["length"])[:: -1 if node.params["reverse"] else 1][start:]:
                if must_hurry():
                    return
                operands = [*constants, *carry, *(a[row] for a in scanned)]
                body = self.record(node.bodies[0], operands, varies, (*tape.iteration, row), lives)
                carry = body.outputs[: len(carry)]
                yield body
            return
        test_constants, constants, first = node.while_operands(args)
        carry = first if carry is None else carry
        for count in range(start, start + MOST_RECORDED + 1):
            (wanted,) = self.record(node.bodies[0], [*test_constants, *carry], ()).outputs
            if not wanted.any() or must_hurry():
                return
            where = (*tape.iteration, count)
            body = self.record(node.bodies[1], [*constants, *carry], varies, where, lives)
            carry = choose(wanted, body.outputs, carry) if wanted.ndim else body.outputs
            yield body


def body_operands(loop: Node, args: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
    """What the body of either kind of loop takes of `args`: (constants, carry, scanned)."""
    return loop.scan_operands(args) if loop.name == "scan" else (*loop.while_operands(args)[1:], [])


def _in_body(loop: Node, marked: frozenset[Value]) -> list[bool]:
    """Which inputs of the body are marked. What is carried always is."""
    constants, carry, scanned = body_operands(loop, [value in marked for value in loop.inputs])
    return [*constants, *[True] * len(carry), *scanned]


def _all_values(program: Program, fused: bool, args: list[Array]) -> list[Array]:
    evaluator = Evaluator(np.int32(MOST_ITERATIONS))
    values: list[Array] = []

    def apply(node: Node, operands: list[Array]) -> list[Array]:
        results = evaluator.apply(node, operands)
        values.extend(results if fused else lax.optimization_barrier(results))
        return values[len(values) - len(results) :]

    interpret(program, args, apply)
    return values

"""Records every value of one execution. It enters loops on request, and can skip ahead in them."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core import compiling
from jfuzz._core.clock import must_hurry
from jfuzz._core.trees import needs_x64
from jfuzz._core.types import Array, choose, is_inexact, is_key
from jfuzz._jaxpr.program import Node, Program, Value, interpret
from jfuzz._jaxpr.running import compact
from jfuzz._jaxpr.running.evaluator import MOST_ITERATIONS, evaluate
from jfuzz._jaxpr.running.stepping import Operations, Stepper, run_whole

T = TypeVar("T")
MOST_RECORDED = 20_000  # Iterations of a `while`, which may never end.
_MOST_BYTES = 32 << 20  # Of the values that a tape holds. It computes the others when asked.
_MOST_COMPILED_TOGETHER = 1000  # Operations. More compile sooner one by one, as they repeat.
# An infinity that one of these makes from constants is a fault, where a literal one is a mask.
_CAN_FAIL = frozenset("div exp integer_pow log pow rsqrt sqrt flawed".split())


@dataclasses.dataclass(eq=False)
class Tape:
    """`varying` values depend on the example. `live` ones depend on it or on any weights."""

    program: Program
    values: dict[Value, Array]
    varying: frozenset[Value]
    live: frozenset[Value]
    iteration: tuple[int, ...]
    stepper: Stepper | None = None
    summaries: dict[Value, Array] = dataclasses.field(default_factory=dict)

    def __getitem__(self, value: Value) -> Array:
        if value.constant is not None:
            return _on_host(value.constant)
        if self.stepper and value not in self.values:
            return _on_host(self.stepper[value])
        return self.values[value]

    def summary(self, value: Value) -> Array:
        """The value, or what the recorder kept of it. This never computes it again."""
        return self.summaries[value] if value in self.summaries else self[value]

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
    """Makes tapes.

    Args:
        fused: Whether operations may fuse as under `jit`. Otherwise each runs by itself.
        widens: Whether the program runs in float64.
        summarize: What to keep of each value where there are too many to keep whole.
    """

    def __init__(
        self, fused: bool, widens: bool = False, summarize: Callable[[Array], Array] = compact.flaws
    ) -> None:
        self.fused, self.widens, self.summarize = fused, widens, summarize
        self.options = compiling.USUAL if fused else compiling.UNFUSED
        self._plan = functools.cache(_Plan)
        self._compiled: dict[Program, compiling.Jitted] = {}
        self._operations = Operations(widens)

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
                all_values = functools.partial(_all_values, program, self.fused, self.widens)
                self._compiled[program] = compiling.jit(all_values, self.options)
            with jax.enable_x64(wide):
                values.update(zip(plan.made, map(_on_host, self._compiled[program](list(args)))))
            return tape
        tape.stepper, outputs = Stepper(self._operations, program, args, wide), {*program.outputs}
        for value, a in tape.stepper.all_values():
            if plan.fits or value in outputs:
                values[value] = _on_host(a)
            if not plan.fits:
                tape.summaries[value] = self.summarize(_on_host(a))
        return tape

    def is_wide(self, program: Program) -> bool:
        return self.widens or self._plan(program).wide or bool(jax.enable_x64.value)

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


def _all_values(program: Program, fused: bool, widens: bool, args: list[Array]) -> list[Array]:
    values: list[Array] = []

    def apply(node: Node, operands: list[Array]) -> list[Array]:
        results = run_whole(node, operands, widens)
        values.extend(results if fused else lax.optimization_barrier(results))
        return values[len(values) - len(results) :]

    interpret(program, args, apply)
    return values


class Reached(NamedTuple):
    iterations: int
    carry: list[Array]
    last_sound: int  # The last count at which the watched elements were all finite, or -1.


def skip(
    recorder: Recorder, tape: Tape, loop: Node, most: int, watched: Sequence[Array | None] = ()
) -> Reached:
    """Runs at most `most` iterations. `watched` has a mask, or None, for each carried value."""
    shapes = [value.aval.shape for value in body_operands(loop, loop.inputs)[1]]
    masks = [np.zeros(shape, bool) for shape in shapes]
    masks[: len(watched)] = [none if mask is None else mask for mask, none in zip(watched, masks)]
    with jax.enable_x64(recorder.is_wide(loop.bodies[-1])):
        args = [tape[value] for value in loop.inputs]
        count, carry, last_sound = _compiled(recorder, loop)(args, np.int32(most), masks)
    return Reached(int(count), carry, int(last_sound))


def iteration(recorder: Recorder, tape: Tape, loop: Node, number: int) -> Tape | None:
    """The one that `Tape.iteration` gives this number; None if the loop ends before it."""
    count = loop.params["length"] - 1 - number if loop.params.get("reverse") else number
    if count == 0:
        return next(recorder.iterations(tape, loop), None)
    reached = skip(recorder, tape, loop, count)
    return next(recorder.iterations(tape, loop, reached.iterations, reached.carry), None)


@functools.lru_cache(4)  # A few, for loops inside loops.
def _compiled(recorder: Recorder, loop: Node) -> compiling.Jitted:
    return compiling.jit(functools.partial(_run, loop), recorder.options)


def _run(loop: Node, args: list[Array], most: Array, masks: list[Array]) -> tuple[Array, ...]:
    fuel, is_scan = MOST_ITERATIONS, loop.name == "scan"
    constants, start, scanned = body_operands(loop, args)

    def wanted(count: Array, carry: list[Array]) -> Array:
        if is_scan:
            return count < loop.params["length"]
        return evaluate(loop.bodies[0], [*loop.while_operands(args)[0], *carry], fuel)[0][0]

    def step(state: tuple[Array, list[Array], Array]) -> tuple[Array, list[Array], Array]:
        count, carry, last_sound = state
        bad = [(~jnp.isfinite(a) & mask).any() for a, mask in zip(carry, masks) if is_inexact(a)]
        row = loop.params["length"] - 1 - count if loop.params.get("reverse") else count
        rows = [lax.dynamic_index_in_dim(a, row, keepdims=False) for a in scanned]
        new = evaluate(loop.bodies[-1], [*constants, *carry, *rows], fuel)[0][: len(carry)]
        if not is_scan and loop.bodies[0].outputs[0].aval.ndim:
            new = choose(wanted(count, carry), new, carry)
        return count + 1, new, jnp.where(jnp.any(jnp.array(bad, bool)), last_sound, count)

    def goes_on(state: tuple[Array, list[Array], Array]) -> Array:
        return jnp.any(wanted(*state[:2])) & (state[0] < most)

    return lax.while_loop(goes_on, step, (np.int32(0), start, np.int32(-1)))


MOST_REPLAYED = 2000  # Iterations of one loop. Each is run again from the host.


def executed(
    recorder: Recorder, tape: Tape, wanted: Callable[[Node], bool]
) -> Iterator[tuple[Tape, Node]]:
    """Each wanted operation in the order of execution, with the tape that holds its values."""
    for node in tape.program.nodes:
        if wanted(node):
            yield tape, node
        if not any(wanted(inner) for body in node.bodies for inner in body.walk()):
            continue
        if node.name == "cond":
            bodies: Iterable[Tape] = [recorder.branch(tape, node)]
        else:
            bodies = itertools.islice(recorder.iterations(tape, node), MOST_REPLAYED)
        for body in bodies:
            yield from executed(recorder, body, wanted)

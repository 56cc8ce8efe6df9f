"""The one evaluator. It runs a program as it is, or lets a pass record and change each operation.

Control flow is written here once, with loops that always end. A pass is a function of a `Step`:

    def watch_logs(step):
        results = step.run()                      # To change the run, return something else.
        if step.node.name == "log":
            step.record(step.recorded | jnp.isnan(results[0]).any())
        return results

    evaluate(program, args, visit=watch_logs, records={node: False for node in logs}).records
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.types import Array, PyTree, choose
from jfuzz._jaxpr.program import RAISE_IF, Node, Program, interpret
from jfuzz._jaxpr.reading.tracing import branch_for_this_platform, trace

UNLIMITED = np.int32(2**31 - 1)
MOST_ITERATIONS = np.int32(10_000_000)  # An execution that needs more counts as endless.
Visit = Callable[["Step"], Sequence[PyTree]]


class Run(NamedTuple):
    outputs: list[PyTree]
    fuel: Array  # The `while` iterations that are left. At 0, the outputs mean nothing.
    records: dict[Node, PyTree]


def evaluate(
    program: Program,
    args: Sequence[PyTree],
    fuel: Array = UNLIMITED,
    *,
    visit: Visit | None = None,
    records: Mapping[Node, PyTree] | None = None,
    lift: Callable[[PyTree], PyTree] = lambda value: value,
    exact: bool = False,
    keeps_lines: bool = False,
) -> Run:
    """Runs the program. Each `while` iteration spends one unit of `fuel`.

    Args:
        visit: Gives the results of each operation that has no body.
        records: For each node that records something, what it starts from. A record is carried
            through loops and branches. A `while` counts its iterations there, and a `cond`
            how often it took each branch.
        lift: Brings a value to the form that `visit` works on, such as another dtype or a pair.
            It is applied to constants and to all that enters or leaves a body, so it must leave
            a lifted value as it is. Where values are pytrees, their first leaves steer the run.
        exact: Whether constants have their `exact` values, for a run in float64.
        keeps_lines: Whether a trace of this run gives each operation the line that it had.
    """
    evaluator = _Evaluator(visit, lift, exact, keeps_lines, fuel, dict(records or {}))
    outputs = evaluator.run(program, args)
    return Run(outputs, evaluator.fuel, evaluator.records)


def evaluate_node(node: Node, args: Sequence[Array], fuel: Array = MOST_ITERATIONS) -> Run:
    """`evaluate` for one node, which may have bodies."""
    evaluator = _Evaluator(None, lambda value: value, False, False, fuel, {})
    return Run(evaluator.apply(node, list(args)), evaluator.fuel, {})


@dataclasses.dataclass
class Step:
    """An operation that is about to run."""

    node: Node
    args: list[PyTree]
    _evaluator: _Evaluator

    def run(self, args: Sequence[Array] | None = None) -> list[Array]:
        """Its results as it is written, for its own operands or for others."""
        return run_node(self.node, self.args if args is None else args)

    @property
    def recorded(self) -> PyTree:
        """What the node has recorded so far."""
        return self._evaluator.records[self.node]

    def record(self, value: PyTree) -> None:
        self._evaluator.records[self.node] = value

    @property
    def iteration(self) -> list[Array]:
        """Of each loop around it, outermost first."""
        return list(self._evaluator.iteration)

    @property
    def is_live(self) -> Array:
        """False after `halt`, and in a branch that only another lane takes."""
        return self._evaluator.fuel > 0

    def halt(self, where: Array) -> None:
        """Uses up the fuel, so that no loop runs after this."""
        self._evaluator.fuel = jnp.where(where, 0, self._evaluator.fuel)


def loops_around(program: Program, outer: tuple[Node, ...] = ()) -> dict[Node, tuple[Node, ...]]:
    """For every node, the loops that `Step.iteration` counts."""
    found = {}
    for node in program.nodes:
        found[node] = outer
        for body in node.bodies:
            found |= loops_around(body, outer if node.name == "cond" else (*outer, node))
    return found


class _State(NamedTuple):
    """What goes through a loop or a branch beside the program's own values."""

    fuel: Array
    records: list[PyTree]


@dataclasses.dataclass
class _Evaluator:
    visit: Visit | None
    lift: Callable[[PyTree], PyTree]
    exact: bool
    keeps_lines: bool
    fuel: Array
    records: dict[Node, PyTree]
    iteration: tuple[Array, ...] = ()

    def run(self, program: Program, args: Sequence[PyTree]) -> list[PyTree]:
        return [*map(self.lift, interpret(program, args, self.apply, self.lift, self.exact))]

    def apply(self, node: Node, args: list[PyTree]) -> list[PyTree]:
        with node.origin.as_source() if self.keeps_lines else contextlib.nullcontext():
            if not node.bodies:
                return (
                    list(self.visit(Step(node, args, self))) if self.visit else run_node(node, args)
                )
            if node.params.get("branches_platforms"):
                if not self.visit:  # So that the program still lowers for any platform.
                    return node.bind(*args)
                return self.run(node.bodies[branch_for_this_platform(node.params)], args[1:])
            inside = (inner for body in node.bodies for inner in body.walk())
            recording = [n for n in (node, *inside) if n in self.records] if self.records else []
            flow = _ControlFlow(self, node, recording)
            through = {"scan": flow.scan, "while": flow.loop, "cond": flow.branch}[node.name]
            start = _State(self.fuel, [self.records[n] for n in recording])
            results, (self.fuel, records) = through([*map(self.lift, args)], start)
            self.records.update(zip(recording, records))
            return results


@dataclasses.dataclass
class _ControlFlow:
    outer: _Evaluator
    node: Node
    recording: list[Node]  # Those that `_State.records` belong to.

    def enter(
        self, body: int, args: Sequence[PyTree], state: _State, *iteration: Array
    ) -> tuple[list[PyTree], _State]:
        inner = dataclasses.replace(
            self.outer,
            fuel=state.fuel,
            records=dict(zip(self.recording, state.records)),
            iteration=(*self.outer.iteration, *iteration),
        )
        return inner.run(self.node.bodies[body], args), _State(
            inner.fuel, [*inner.records.values()]
        )

    def scan(self, args: list[PyTree], start: _State) -> tuple[list[PyTree], _State]:
        constants, carry, scanned = self.node.scan_operands(args)
        numbers = [jnp.arange(self.node.params["length"], dtype=np.int32)] if self.recording else []

        def step(now: PyTree, row: PyTree) -> PyTree:
            out, state = self.enter(0, [*constants, *now[0], *row[0]], now[1], *row[1])
            return (out[: len(carry)], state), out[len(carry) :]

        (last, state), rows = scan_like(self.node, step, (carry, start), (scanned, numbers))
        return [*last, *rows], state

    def loop(self, args: list[PyTree], start: _State) -> tuple[list[PyTree], _State]:
        test_constants, constants, first = self.node.while_operands(args)
        is_batched = self.node.bodies[0].outputs[0].aval.ndim > 0

        def test(carry: list[PyTree], state: _State, count: list[Array]) -> tuple[Array, _State]:
            (wanted,), state = self.enter(0, [*test_constants, *carry], state, *count)
            return jax.tree.leaves(wanted)[0], state

        def goes_on(now: PyTree) -> Array:
            return jnp.any(test(*now)[0]) & (now[1].fuel > 0)

        def step(now: PyTree) -> PyTree:
            old, state, count = now
            # `goes_on` can return nothing but its answer, so the test runs again for the records.
            if self.recording or is_batched:
                wanted, (_, records) = test(*now)
                if self.node in self.recording:
                    # Adding the test, and not 1, gives the search a slope toward more iterations.
                    records[0] = records[0] + jnp.any(wanted).astype(np.float32)
                state = state._replace(records=records)
            new, state = self.enter(
                1, [*constants, *old], state._replace(fuel=state.fuel - 1), *count
            )
            if is_batched:  # Under vmap, rows that are done stand still.
                new = choose(wanted, new, old)
            return new, state, [n + 1 for n in count]

        end = lax.while_loop(goes_on, step, (first, start, [np.int32(0)] if self.recording else []))
        return end[0], end[1]._replace(records=test(*end)[1].records if self.recording else [])

    def branch(self, args: list[PyTree], start: _State) -> tuple[list[PyTree], _State]:
        index = jax.tree.leaves(args[0])[0]

        def take_branch(number: int) -> tuple[list[PyTree], _State]:
            # Under vmap every lane runs every branch, but needn't run the loops of the others.
            fuel = jnp.where(index == number, start.fuel, 0)
            return self.enter(number, args[1:], start._replace(fuel=fuel))

        numbers = range(len(self.node.bodies))
        if self.node in self.recording:
            start.records[0] = start.records[0] + (index == np.array(numbers, np.int32))
        return lax.switch(index, [functools.partial(take_branch, n) for n in numbers])


def scan_like(node: Node, step: Callable[..., PyTree], carry: PyTree, scanned: PyTree) -> Any:
    return lax.scan(step, carry, scanned, node.params["length"], node.params["reverse"])


def run_node(node: Node, args: Sequence[Array]) -> list[Array]:
    """Runs an operation that has no body. Errors and checks are for a pass to notice."""
    if node.name == "check":
        return []
    if node.primitive is RAISE_IF:
        return list(args[1:])
    return _convolve(node, *args) if node.name == "conv_general_dilated" else node.bind(*args)


def reevaluated(fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`fn(*args)` as the evaluator runs it: with fast convolutions, and with nothing logged."""
    program, shapes = trace(fn, *args)
    outputs = evaluate(program, jax.tree.leaves(args)).outputs
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _convolve(node: Node, image: Array, kernel: Array) -> list[Array]:
    """Inside a loop, the CPU has fast convolutions only for NHWC images and HWIO kernels."""
    image_axes, kernel_axes, out_axes = node.params["dimension_numbers"]
    last = len(image_axes) - 1
    channels_last = (0, last, *range(1, last))
    layout = lax.ConvDimensionNumbers(
        channels_last, (last, last - 1, *range(last - 1)), channels_last
    )
    image = lax.transpose(image, (image_axes[0], *image_axes[2:], image_axes[1]))
    kernel = lax.transpose(kernel, (*kernel_axes[2:], kernel_axes[1], kernel_axes[0]))
    (out,) = node.bind(image, kernel, dimension_numbers=layout)
    return [lax.transpose(out, np.argsort((out_axes[0], *out_axes[2:], out_axes[1])).tolist())]

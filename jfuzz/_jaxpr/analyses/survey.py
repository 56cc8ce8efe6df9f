"""Decides, before anything runs, which hazards of a program are worth watching."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jfuzz._core.types import Array, PyTree, is_bool, is_complex, is_float, is_inexact, is_integer
from jfuzz._jaxpr.analyses.ranges import INF, Range, RangePass
from jfuzz._jaxpr.primitives.facts import ORDINARY
from jfuzz._jaxpr.primitives.hazards import BY_PRIMITIVE, Hazard, Op, margins_of
from jfuzz._jaxpr.program import Node, Program, Value
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._jaxpr.running.precision import widenable

LONGEST_CHAIN = 12  # Shorter pieces make more loops to compile, and longer ones more copies.
_STORED = {"dot_general", "conv_general_dilated", "reduce_sum", "reduce_max", "reduce_min"}
MOST_HARMFUL, MOST_GUARDS = 160, 48  # Each costs compile time.
# A `while` with a gradient is compiled three times, and one inside it nine times. With more
# operations than this in nested loops, as in an ODE solver, that takes longer than it gains.
_MOST_NESTED = 100


@dataclasses.dataclass(frozen=True, eq=False)
class Watch:
    """One array of margins: result `part` of `hazard.margin` at `node`."""

    node: Node
    hazard: Hazard
    part: int


class Survey:
    """`watches` lists the reachable hazards among `nodes`, in program order."""

    def __init__(
        self,
        program: Program,
        inputs: Sequence[Range],
        nodes: Iterable[Node],
        wanted: Callable[[Hazard], bool] = lambda hazard: True,
    ) -> None:
        self.wanted = wanted
        self.ranges = RangePass()
        self.outputs = self.ranges.run(program, inputs)
        self.varying = {
            n for n, args in self.ranges.operands.items() if any(a.varies for a in args)
        }
        self.blocking = {n for n in self.varying if not n.bodies and not _differentiable(n)}
        self.solvers = {node for node in program.walk() if is_solver(node)}
        # Inside a solver only the user's own lines are watched, and with no slopes.
        self.in_solvers = {
            n for solver in self.solvers for body in solver.bodies for n in body.walk()
        }
        nodes = (n for n in nodes if n not in self.in_solvers or not _is_solvers_own(n))
        self.watches = _fewer(list(self._reachable(n for n in nodes if n in self.varying)))
        self.unwatched: set[Node] = set()  # No margin depends on these, so they need no slope.
        self.chain_ends = set(_chain_ends(program, self.varying))
        self.at: dict[Node, list[tuple[int, Watch]]] = {}
        for number, watch in enumerate(self.watches):
            self.at.setdefault(watch.node, []).append((number, watch))

    @functools.cached_property
    def varying_values(self) -> set[Value]:
        """The operands that depend on the input."""
        operands = self.ranges.operands.items()
        return {v for node, args in operands for v, known in zip(node.inputs, args) if known.varies}

    def hiding_slopes(self) -> set[Node]:
        """The `blocking` nodes that need a slope."""
        inner = {n for node in self.unwatched for body in node.bodies for n in body.walk()}
        return {node for node in self.blocking - self.unwatched - inner if not widenable(node)}

    def _reachable(self, nodes: Iterable[Node]) -> Iterable[Watch]:
        seen = set()
        for node in nodes:
            values = [*node.inputs, *node.outputs][: 1 if node.bodies else None]
            if not all(is_inexact(v.aval) or is_integer(v.aval) or is_bool(v.aval) for v in values):
                continue
            for hazard in filter(
                lambda h: self.wanted(h) and h.applies(node), BY_PRIMITIVE.get(node.name, ())
            ):
                known = [*self.ranges.operands[node], *self.ranges.results[node]]
                known = [_as_distance(r) if is_bool(v.aval) else r for r, v in zip(known, values)]
                program = _margin_program(hazard, node, values)
                for part, margin in enumerate(RangePass().run(program, known)):
                    out = program.outputs[part]
                    read = {v for n in program.keeping([out]).nodes for v in n.inputs} | {out}
                    used = [v for v, inner in zip(values, program.inputs) if inner in read]
                    identity = (hazard, part, *used)
                    if margin.varies and margin.low <= 0 < margin.high and out.aval.size:
                        if identity not in seen:
                            yield Watch(node, hazard, part)
                        seen.add(identity)


def is_solver(node: Node) -> bool:
    inner = [n.name for body in node.bodies for n in body.walk()] if node.name == "while" else []
    return len(inner) > _MOST_NESTED and "while" in inner


def _is_solvers_own(node: Node) -> bool:
    return any(map(node.origin.is_inside, ("diffrax", "optimistix", "lineax", "equinox")))


def _chain_ends(program: Program, varying: set[Node]) -> Iterator[Node]:
    """Where to cut long chains of elementwise operations.

    XLA computes a chain again in each loop that reads it. Margins and gradients read every link,
    so the time to compile an uncut one grows with the square of its length.
    """
    lengths: dict[Value, int] = {}
    for node in filter(varying.__contains__, program.walk()):
        length = 1 + max((lengths.get(value, 0) for value in node.inputs), default=0)
        if node.bodies or node.name in _STORED or len(node.outputs) != 1:
            continue
        if length >= LONGEST_CHAIN and is_float(node.outputs[0].aval):
            yield node
        else:
            lengths[node.outputs[0]] = length


def _margin_program(hazard: Hazard, node: Node, values: list[Value]) -> Program:
    def margins(floats: list[Array]) -> list[Array]:
        split = len(node.inputs)
        return margins_of(hazard, Op(node, floats[:split], floats[split:]))

    dtypes = [v.aval.dtype if is_complex(v.aval) else jnp.float32 for v in values]
    return trace(margins, [*map(jax.ShapeDtypeStruct, [v.aval.shape for v in values], dtypes)])[0]


def _as_distance(truth: Range) -> Range:
    return Range(1.0 if truth.low else -INF, INF if truth.high else -1.0, truth.varies)


def _fewer(watches: list[Watch]) -> list[Watch]:
    """The weightiest of each kind; among equals, those nearest the output."""
    kept = set()
    for harmful, most in ((True, MOST_HARMFUL), (False, MOST_GUARDS)):
        kind = [watch for watch in watches if watch.hazard.harmful == harmful]
        kept.update(sorted(kind, key=lambda watch: watch.hazard.weight)[-most:])
    return [watch for watch in watches if watch in kept]


def _traces(transform: Callable[..., PyTree], node: Node) -> bool:
    try:
        jax.eval_shape(
            transform, [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in node.inputs]
        )
    except Exception:  # Each primitive refuses with an error type of its own.
        return False
    return True


def _differentiable(node: Node) -> bool:
    if node.name in ORDINARY or not any(is_inexact(v.aval) for v in node.inputs):
        return True

    def total(args: list[Array]) -> Any:
        return sum(
            (jnp.abs(out).sum().astype(jnp.float32) for out in node.bind(*args) if is_inexact(out)),
            0.0,
        )

    return _traces(jax.grad(total, allow_int=True), node)


def unbatchable(program: Program, n_arrays: int) -> Node | None:
    """The first operation that `vmap` refuses, if any. The first `n_arrays` inputs are shared."""
    varying = program.depending_on(program.inputs[n_arrays:])
    for node in program.walk():
        if node.name in ORDINARY or node.bodies or not node.inputs:
            continue

        def batched(args: list[Array], node: Node = node) -> Any:
            axes = [0 if value in varying else None for value in node.inputs]
            rows = (a if axis is None else jnp.stack([a, a]) for a, axis in zip(args, axes))
            return jax.vmap(node.bind, axes, axis_size=2)(*rows)

        if node.has_effects or not _traces(batched, node):
            return node
    return None

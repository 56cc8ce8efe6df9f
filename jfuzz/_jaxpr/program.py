"""A jaxpr as a flat list of nodes, and the one interpreter over it.

Calls (`jit`, `remat`, custom derivatives) are inlined, so only `scan`, `while` and `cond` have
bodies. Inlining drops custom derivative rules: to study a gradient, trace the gradient. Refs
become arrays, and what is spread over a mesh runs on one device. A branch that only raises is left
out, so a pass that must know of errors asks for them: see `raising.py`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jfuzz._core.types import Array, PyTree, is_inexact, is_key
from jfuzz._jaxpr.callbacks import always_raises, may_raise
from jfuzz._jaxpr.plain.refs import without_refs
from jfuzz._jaxpr.plain.retracing import CALLS, opened
from jfuzz._jaxpr.plain.shards import on_one_device
from jfuzz._jaxpr.sites import Origin
from jfuzz._jaxpr.spellings import HIGH_LEVEL, SPELLED, spelled

RULES = {"custom_jvp_call", "custom_vjp_call", HIGH_LEVEL}
_PRINTS = {"debug_callback", "debug_print"}  # A million executions must not print a million lines.
# They come before the operation that a line asks for, under the same traceback.
_PROMOTIONS = "convert_element_type", "broadcast_in_dim"
_LARGEST_COMPARED_CONSTANT = 1 << 18


@dataclasses.dataclass(eq=False)
class Value:
    aval: Any
    constant: Any = None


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


@dataclasses.dataclass(eq=False)
class Program:
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    may_raise: bool = False  # Set by `trace`, also for callbacks that it left out.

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
) -> list[Any]:
    """Runs `rule(node, operands)` on each node; `lift` turns a constant into an operand."""
    values = dict(zip(program.inputs, args, strict=True))

    def read(value: Value) -> Any:
        if value not in values:
            values[value] = lift(value.constant)
        return values[value]

    for node in program.nodes:
        values.update(zip(node.outputs, rule(node, [read(v) for v in node.inputs]), strict=True))
    return [read(value) for value in program.outputs]


class _Options(NamedTuple):
    merge: bool = True  # Equal operations on equal operands become one, under the first one's line.
    rules: bool = False  # Calls with a custom derivative stay whole.
    opens: bool = False  # Linear solves and choices by platform are inlined too.
    checks: bool = False  # Each `checkify.check` stays, though it can't be run as it is.
    raises: bool = False  # Each callback that may raise stays.


def trace(fn: Callable[..., PyTree], *args: PyTree, **options: bool) -> tuple[Program, PyTree]:
    """The program of `fn` over the leaves of `args`, and the shapes of its result."""
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    shared = _Shared()
    program = _Flattener(_Options(**options), shared).program(on_one_device(closed), None)
    program.may_raise = shared.may_raise
    return program, shapes


def body_of(rule: Node) -> Program:
    """What a call with a custom derivative computes."""
    flattener = _Flattener(_Options(merge=False, opens=True), _Shared())
    if rule.name == HIGH_LEVEL:
        avals = [value.aval for value in rule.inputs]
        return flattener.program(spelled(rule.primitive, rule.params, avals), rule.origin)
    return flattener.program(rule.params["call_jaxpr"], rule.origin)


@dataclasses.dataclass
class _Shared:
    """Between a program and the bodies in it."""

    primals: dict[int, tuple[str, Any]] = dataclasses.field(default_factory=dict)
    may_raise: bool = False


class _Flattener:
    def __init__(self, options: _Options, shared: _Shared) -> None:
        self.options, self.shared = options, shared
        self.nodes: list[Node] = []
        self.seen: dict[Any, Any] = {}

    def program(self, closed: Any, parent: Origin | None) -> Program:
        inputs = [Value(v.aval) for v in getattr(closed, "jaxpr", closed).invars]
        outputs = self.inline(closed, inputs, parent)
        return Program(inputs, self.nodes, outputs).keeping(outputs)

    def inline(self, closed: Any, args: list[Value], parent: Origin | None) -> list[Value]:
        closed = without_refs(closed)
        jaxpr = getattr(closed, "jaxpr", closed)
        values = dict(zip(jaxpr.invars, args, strict=True))
        for var, constant in zip(jaxpr.constvars, getattr(closed, "consts", ())):
            values[var] = self.constant(var.aval, constant)

        def read(var: Any) -> Value:
            return self.constant(var.aval, var.val) if isinstance(var, Literal) else values[var]

        for eqn in jaxpr.eqns:
            name, inputs = eqn.primitive.name, [read(var) for var in eqn.invars]
            # Derivatives inherit the traceback of the operation that they differentiate.
            traceback = eqn.source_info.traceback  # Kept, so that its id stays its own.
            primal, _ = self.shared.primals.setdefault(id(traceback), (name, traceback))
            origin = Origin(eqn.source_info, parent, primal)
            if primal in _PROMOTIONS and name != primal and not origin.transposed:
                self.shared.primals[id(traceback)] = name, traceback
                origin = Origin(eqn.source_info, parent, name)
            if call := self.call(eqn, inputs):
                values.update(zip(eqn.outvars, self.inline(*call, origin)))
            elif self.keeps(eqn):
                values.update(zip(eqn.outvars, self.node(eqn, inputs, origin).outputs))
        return [read(var) for var in jaxpr.outvars]

    def keeps(self, eqn: JaxprEqn) -> bool:
        name = eqn.primitive.name
        raises = may_raise(name, eqn.params)
        self.shared.may_raise |= raises
        if name in _PRINTS:
            return raises and self.options.raises
        return name != "check" or self.options.checks

    def call(self, eqn: JaxprEqn, inputs: list[Value]) -> tuple[Any, list[Value]] | None:
        """The jaxpr to put in the equation's place, and its operands."""
        name, params = eqn.primitive.name, eqn.params
        has_slope = name != HIGH_LEVEL or any(is_inexact(var.aval) for var in eqn.outvars)
        if self.options.rules and name in RULES and has_slope:
            return None
        if CALLS.get(name) in params:
            return params[CALLS[name]], inputs
        if name in SPELLED:
            return spelled(eqn.primitive, params, [var.aval for var in eqn.invars]), inputs
        if name == "cond" and not self.options.raises:
            sound = [branch for branch in params["branches"] if not _only_raises(branch)]
            if len(sound) == 1 < len(params["branches"]):
                self.shared.may_raise = True
                return sound[0], inputs[1:]
        if self.options.opens and name == "custom_linear_solve":
            lengths = params["const_lengths"]
            start = lengths.matvec + lengths.vecmat
            constants = inputs[start : start + lengths.solve]
            return params["jaxprs"].solve, [*constants, *inputs[sum(lengths) :]]
        if self.options.opens and params.get("branches_platforms"):
            here = {"gpu": "cuda"}.get(jax.default_backend(), jax.default_backend())
            fits = [on is None or here in on for on in params["branches_platforms"]]
            return params["branches"][int(np.argmax(fits))], inputs[1:]
        return None

    def constant(self, aval: Any, constant: Any) -> Value:
        readable = not (isinstance(constant, jax.core.Tracer) or is_key(aval))
        small = readable and hasattr(aval, "size") and aval.size <= _LARGEST_COMPARED_CONSTANT
        key = aval, np.asarray(constant).tobytes() if small else id(constant)
        return self.seen.setdefault(key, Value(aval, constant))

    def node(self, eqn: JaxprEqn, inputs: list[Value], origin: Origin) -> Node:
        key = None
        if self.options.merge and not eqn.effects:
            try:
                key = (eqn.primitive, *inputs, *sorted(eqn.params.items()))
                if key in self.seen:
                    self.seen[key].copies += 1
                    return self.seen[key]
            except TypeError:  # A parameter that can't be hashed.
                key = None
        bodies = tuple(
            _Flattener(self.options, self.shared).program(body, origin) for body in _bodies(eqn)
        )
        outputs = [Value(var.aval) for var in eqn.outvars]
        inner_effects = any(node.has_effects for body in bodies for node in body.nodes)
        effects = inner_effects if bodies else bool(eqn.effects)
        node = Node(eqn.primitive, eqn.params, inputs, outputs, origin, eqn.ctx, effects, bodies)
        self.nodes.append(node)
        if key is not None:
            self.seen[key] = node
        return node


def _only_raises(closed: Any) -> bool:
    return any(always_raises(eqn.primitive.name, eqn.params) for eqn in opened(closed).eqns)


def _bodies(eqn: JaxprEqn) -> Sequence[Any]:
    match eqn.primitive.name:
        case "scan":
            return [eqn.params["jaxpr"]]
        case "while":
            return [eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]]
        case "cond":
            return eqn.params["branches"]
    return []

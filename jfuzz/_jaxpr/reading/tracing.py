"""Traces a function as a `Program`.

Calls (`jit`, `remat`, custom derivatives) are inlined. That drops custom derivative rules: to study
a gradient, trace the gradient. Refs become arrays, and what is spread over a mesh runs on one
device. What only raises or logs is left out, so a pass that must know of errors asks for them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jfuzz._core.types import PyTree, is_inexact, is_key
from jfuzz._jaxpr.internals import CALLS, HIGH_LEVEL, RULES, SPELLED, opened, spelled
from jfuzz._jaxpr.origins import Origin
from jfuzz._jaxpr.program import RAISE_IF, Callback, Node, Program, Value
from jfuzz._jaxpr.reading import callbacks
from jfuzz._jaxpr.reading.kernels import opened_kernel
from jfuzz._jaxpr.reading.refs import without_refs
from jfuzz._jaxpr.reading.shards import on_one_device

# They come before the operation that a line asks for, under the same traceback.
_PROMOTIONS = "convert_element_type", "broadcast_in_dim"
_LARGEST_COMPARED_CONSTANT = 1 << 18


class _Options(NamedTuple):
    merge: bool = True  # Equal operations on equal operands become one, under the first one's line.
    rules: bool = False  # Calls with a custom derivative stay whole.
    opens: bool = False  # Linear solves and choices by platform are inlined too.
    checks: bool = False  # Each `checkify.check` stays, though it can't be run as it is.
    raises: bool = False  # Each callback that may raise stays.
    reorders: bool = False  # What changes with the order of a kernel's parallel axes is `flawed`.


def trace(fn: Callable[..., PyTree], *args: PyTree, **options: bool) -> tuple[Program, PyTree]:
    """The program of `fn` over the leaves of `args`, and the shapes of its result."""
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    shared, plain = _Shared(), on_one_device(closed)
    program = _Flattener(_Options(**options), shared).program(plain, None)
    program.runs_alone = plain is not closed or shared.has_kernel
    program.may_raise, program.left_out = shared.may_raise, tuple(shared.left_out)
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
    has_kernel: bool = False
    left_out: list[Callback] = dataclasses.field(default_factory=list)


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
            is_promoted = primal in _PROMOTIONS and name != primal
            if is_promoted and not Origin(eqn.source_info, parent, primal).transposed:
                self.shared.primals[id(traceback)] = name, traceback
                primal = name
            origin = Origin(eqn.source_info, parent, primal, is_kernel=name == "pallas_call")
            if call := self.call(eqn, inputs):
                values.update(zip(eqn.outvars, self.inline(*call, origin)))
            elif name == "cond" and (branch := _branch_that_raises(eqn)) is not None:
                values.update(zip(eqn.outvars, self.guarded(eqn, branch, inputs, origin)))
            elif self.keeps(eqn, origin):
                values.update(zip(eqn.outvars, self.node(eqn, inputs, origin).outputs))
        return [read(var) for var in jaxpr.outvars]

    def keeps(self, eqn: JaxprEqn, origin: Origin) -> bool:
        if eqn.primitive.name == "check":
            raises = self.options.checks and self.options.raises and not eqn.params["debug"]
            self.shared.may_raise |= raises
            return raises if self.options.raises else self.options.checks
        kind = callbacks.kind_of(eqn)
        if kind is None:
            return True
        if kind != "runs":
            self.shared.left_out.append(Callback(origin, kind))
            return False
        self.shared.may_raise = True
        return bool(eqn.outvars) or self.options.raises

    def guarded(
        self, cond: JaxprEqn, raising: int, inputs: list[Value], origin: Origin
    ) -> list[Value]:
        """The results of the other branch. With `raises`, they pass through a `RAISE_IF`."""
        self.shared.may_raise = True
        branches = cond.params["branches"]
        results = self.inline(branches[1 - raising], inputs[1:], origin)
        if not self.options.raises:
            return results
        call = next(filter(_always_raises, opened(branches[raising]).eqns))
        outputs = [Value(value.aval) for value in results]
        self.nodes.append(
            Node(
                RAISE_IF,
                {"branch": raising, "callback": call.primitive.name},
                [inputs[0], *results],
                outputs,
                Origin(call.source_info, origin, call.primitive.name),
                cond.ctx,
                has_effects=bool(cond.effects),
                bodies=(),
            )
        )
        return outputs

    def call(self, eqn: JaxprEqn, inputs: list[Value]) -> tuple[Any, list[Value]] | None:
        """The jaxpr to put in the equation's place, and its operands."""
        name, params = eqn.primitive.name, eqn.params
        has_slope = name != HIGH_LEVEL or any(is_inexact(var.aval) for var in eqn.outvars)
        if self.options.rules and name in RULES and has_slope:
            return None
        if CALLS.get(name) in params:
            return params[CALLS[name]], inputs
        self.shared.has_kernel |= name == "pallas_call"
        if name == "pallas_call" and (kernel := opened_kernel(eqn, self.options.reorders)):
            return on_one_device(kernel, is_kernel=True), inputs
        if name in SPELLED and all(isinstance(axis, int) for axis in params.get("axes", ())):
            return spelled(eqn.primitive, params, [var.aval for var in eqn.invars]), inputs
        if self.options.opens and name == "custom_linear_solve":
            lengths = params["const_lengths"]
            start = lengths.matvec + lengths.vecmat
            constants = inputs[start : start + lengths.solve]
            return params["jaxprs"].solve, [*constants, *inputs[sum(lengths) :]]
        if self.options.opens and params.get("branches_platforms"):
            return params["branches"][branch_for_this_platform(params)], inputs[1:]
        return None

    def constant(self, aval: Any, constant: Any) -> Value:
        if isinstance(constant, int):  # Otherwise it would widen with 64-bit types switched on.
            constant = np.asarray(constant, aval.dtype)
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


def _always_raises(eqn: JaxprEqn) -> bool:
    return callbacks.always_raises(eqn.primitive.name, eqn.params)


def _branch_that_raises(cond: JaxprEqn) -> int | None:
    """Its number, if one of two branches can only raise."""
    raises = [any(map(_always_raises, opened(b).eqns)) for b in cond.params["branches"]]
    return raises.index(True) if sorted(raises) == [False, True] else None


def _bodies(eqn: JaxprEqn) -> Sequence[Any]:
    match eqn.primitive.name:
        case "scan":
            return [eqn.params["jaxpr"]]
        case "while":
            return [eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]]
        case "cond":
            return eqn.params["branches"]
    return []


def branch_for_this_platform(params: Mapping[str, PyTree]) -> int:
    """Of the `cond` that `lax.platform_dependent` makes."""
    here = {"gpu": "cuda"}.get(jax.default_backend(), jax.default_backend())
    return [on is None or here in on for on in params["branches_platforms"]].index(True)

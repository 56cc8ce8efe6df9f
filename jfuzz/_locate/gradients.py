"""The site of a wrong gradient, and of a vanishing one."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core import compiling
from jfuzz._core.types import Array, PyTree, Site, is_float
from jfuzz._core.values import brief
from jfuzz._frontends.target import Target
from jfuzz._jaxpr.analyses.slopes import SlopeCheck, definition_of, is_users_rule
from jfuzz._jaxpr.internals import RULES
from jfuzz._jaxpr.program import Node, Program, Value, interpret
from jfuzz._jaxpr.reading.annotating import annotated
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._jaxpr.running.evaluator import evaluate_node
from jfuzz._jaxpr.running.tape import Tape, executed
from jfuzz._locate import advice
from jfuzz._locate.case import Case, site_of

_MOST_LIBRARY_RULES = 6  # Each costs a compilation, and they are seldom wrong.
# A function over flat arguments, those, and the numbers of the ones to differentiate.
Flat = tuple[Callable[..., PyTree], list[Array], tuple[int, ...]]
Flatten = Callable[[Target, list[Array], PyTree], Flat]
_CHOICES = ("eq", "ne", "lt", "le", "gt", "ge", "max", "min", "abs")


class RuleSites:
    """Checks each custom rule by itself, on the operands that it got."""

    def __init__(self, case: Case, flatten: Flatten, rtol: float) -> None:
        fn, args, self.moving = flatten(case.target, case.arrays, case.x)
        with annotated():
            self.program, _ = trace(fn, *args, merge=False, rules=True)
        self.rtol, self.recorder = rtol, case.recorder(fused=True)
        self._checks: dict[Node, compiling.Jitted] = {}

    def site(self, args: list[Array]) -> Site | None:
        tape = self.recorder.record(
            self.program, args, [n in self.moving for n in range(len(args))]
        )
        built_in = [n for n in self.program.walk() if n.name in RULES and not is_users_rule(n)]
        suspects = [
            (is_users_rule, self._wrong_rule),
            (_is_users_stop, _stopped),
            (lambda node: node.name in _CHOICES[:2], _tied),
            (lambda node: node.name in _CHOICES[2:], _tied),
            (built_in[-_MOST_LIBRARY_RULES:].__contains__, self._wrong_rule),
        ]
        for wanted, examine in suspects:
            for body, node in executed(self.recorder, tape, wanted):
                if _moving(body, node) and (site := examine(body, node)):
                    return site
        return None

    def _wrong_rule(self, tape: Tape, node: Node) -> Site | None:
        if not any(is_float(value.aval) for value in node.outputs):
            return None
        if node not in self._checks:
            shares = dict.fromkeys(_moving(tape, node), 1.0)
            self._checks[node] = compiling.jit(
                lambda args: SlopeCheck(node.bind, args, shares).compare(1e-6, self.rtol / 4, True),
                compiling.HASTY,
            )
        operands = [tape[value] for value in node.inputs]
        found = self._checks[node](operands)
        if found["excess"] <= 1:
            return None
        name, place = definition_of(node)
        at = ", ".join(brief(operands[n]) for n in _moving(tape, node))
        cause = (
            f"the rule of {name}({at}) gives a slope of {float(found['gradient']):.4g}, "
            f"but it is {float(found['differences']):.4g}"
        )
        place = _backward_rule_of(node, operands) or place
        remedy = advice.WRONG_RULE.format(f"{name} ({os.path.basename(place)})" if place else name)
        return site_of(node, cause, remedy, backward=True, iteration=tape.iteration)


def _moving(tape: Tape, node: Node) -> list[int]:
    return [n for n, v in enumerate(node.inputs) if v in tape.varying and is_float(v.aval)]


def _is_users_stop(node: Node) -> bool:
    """Not the one inside a stable softmax, which changes no slope."""
    return node.name == "stop_gradient" and node.origin.called == "stop_gradient"


def _stopped(tape: Tape, node: Node) -> Site | None:
    cause = "stop_gradient hides a slope that the output has"
    return site_of(node, cause, advice.STOPPED, backward=True, iteration=tape.iteration)


def _tied(tape: Tape, node: Node) -> Site | None:
    first, second = np.broadcast_arrays(*(*(tape[v] for v in node.inputs), np.float32(0))[:2])
    tied = (first == second) & np.isfinite(first)
    if not tied.any() or node.inputs[:1] == node.inputs[1:]:
        return None
    cause = f"{node.name} meets an exact tie at {brief(first[tied][0])}"
    return site_of(node, cause, advice.TIE, backward=True, iteration=tape.iteration)


class StallSites:
    """Finds the operation across which the gradient falls the most."""

    def __init__(self, case: Case, flatten: Flatten, max_norm: float) -> None:
        loss, args, moving = flatten(case.target, case.arrays, case.x)
        with annotated():
            self.program, _ = trace(loss, *args, merge=False, rules=True)
        self.values = _floats_after(self.program, [self.program.inputs[n] for n in moving])
        self.max_norm = max_norm
        self._measure = compiling.jit(self._norms_and_values, compiling.HASTY)

    def _norms_and_values(self, args: list[Array]) -> tuple[list[Array], list[Array]]:
        def loss(nudges: list[Array]) -> tuple[Array, list[Array]]:
            pending = dict(zip(self.values, nudges))
            seen: dict[Value, Array] = {}

            def nudged(values: Sequence[Value], arrays: Sequence[Array]) -> list[Array]:
                seen.update((v, a + pending[v]) for v, a in zip(values, arrays) if v in pending)
                return [seen.get(v, a) for v, a in zip(values, arrays)]

            def apply(node: Node, operands: list[Array]) -> list[Array]:
                return nudged(node.outputs, evaluate_node(node, operands).outputs)

            (total,) = interpret(self.program, nudged(self.program.inputs, args), apply)
            return total, [seen[value] for value in self.values]

        zeros = [jnp.zeros(value.aval.shape, value.aval.dtype) for value in self.values]
        gradients, values = jax.grad(loss, has_aux=True)(zeros)
        return list(map(norm_of, gradients)), values

    def site(self, args: list[Array]) -> Site | None:
        norms, values = (dict(zip(self.values, a)) for a in jax.device_get(self._measure(args)))

        def across(node: Node) -> tuple[float, float]:
            sides = node.outputs, node.inputs
            after, before = ([float(norms[v]) for v in side if v in norms] for side in sides)
            return max(after, default=0.0), max(before, default=np.inf)

        def fall(node: Node) -> float:
            after, before = across(node)
            return after / (before + 1e-45) if after > self.max_norm and before >= 0 else 0.0

        node = max(self.program.nodes, key=fall, default=None)
        if node is None or fall(node) < 100:  # It fades gradually, or parts of it cancel.
            return None
        name = definition_of(node)[0] if node.name in RULES else node.name
        at = ", ".join(brief(values.get(v, v.constant)) for v in node.inputs if _known(v, values))
        after, before = across(node)
        cause = f"across {name}({at}), the gradient falls from {after:.3g} to {before:.3g}"
        return site_of(node, cause, advice.stall(name), backward=True)


def _known(value: Value, values: dict[Value, Any]) -> bool:
    return value in values or value.constant is not None


def _floats_after(program: Program, inputs: list[Value]) -> list[Value]:
    """The float values that depend on `inputs`, those too."""
    found = dict.fromkeys(inputs)
    for node in program.nodes:
        if any(value in found for value in node.inputs):
            found.update(dict.fromkeys(node.outputs))
    return [value for value in found if is_float(value.aval)]


def _backward_rule_of(node: Node, operands: list[Array]) -> str:
    """The file and line at which its `custom_vjp` rule first uses a cotangent, if it has one."""

    def backward(*args: Array) -> PyTree:
        results, pull_back = jax.vjp(node.bind, *args)
        return pull_back(results)

    if node.name != "custom_vjp_call" or not all(is_float(v.aval) for v in node.outputs):
        return ""
    with annotated():
        program, _ = trace(backward, *operands, merge=False)
    own = (n.origin for n in program.walk() if n.origin.transposed and n.origin.user_frames)
    return next(("{}:{}".format(*origin.location) for origin in own), "")


def norm_of(gradient: PyTree) -> Array:
    """Scaled first: the square of 1e-20 is 0 in float32."""
    leaves = [a.astype(jnp.float32) for a in jax.tree.leaves(gradient)]
    scale = jnp.stack([jnp.abs(a).max(initial=0) for a in leaves]).max() + 1e-30
    return scale * jnp.sqrt(sum(jnp.sum((a / scale) ** 2) for a in leaves))

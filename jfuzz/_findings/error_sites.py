"""The site of a silent error, and of a slow loop."""

from __future__ import annotations

import dataclasses
import types
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core import compiling
from jfuzz._core.types import Array, PyTree, Site
from jfuzz._findings import remedies
from jfuzz._findings.steps import brief, executed, site_of
from jfuzz._frontends.target import Target
from jfuzz._jaxpr import errors
from jfuzz._jaxpr.iterations import loops_of
from jfuzz._jaxpr.nnx_scopes import module_scopes
from jfuzz._jaxpr.program import Node
from jfuzz._jaxpr.sites import Origin
from jfuzz._jaxpr.tape import Recorder
from jfuzz.objectives._base import Objective
from jfuzz.objectives._runtime import checked_program, looping_program


class ErrorSites:
    def __init__(
        self, target: Target, objective: Objective, arrays: list[Array], x: PyTree
    ) -> None:
        kinds = [k for k in errors.KINDS if k not in objective.options["ignore"].split()]
        with module_scopes():
            self.program = checked_program(target, arrays, x, "check" in kinds)
        self.risks = errors.risks_of(self.program, kinds)
        silent = self.silent = [risk for risk in self.risks if risk.kind != "check"]
        self.watch = compiling.jit(
            lambda args, chosen: errors.watch(self.program, args, silent, chosen), compiling.HASTY
        )
        self.recorder = Recorder(fused=True)

    def __call__(self, args: list[Array], varies: list[bool], observed: PyTree) -> Site | None:
        """The first error that matters by itself; failing that, the first that happened."""
        went_wrong, held = observed
        checks = [risk for risk in self.risks if risk.kind == "check"]
        culprits = [risk for risk, holds in zip(checks, held) if not holds]
        if went_wrong:
            numbers = np.arange(len(self.silent))
            happened = np.flatnonzero(self.watch(args, numbers < 0).happened)
            alone = (n for n in happened if self.watch(args, numbers == n).changed)
            culprits += [self.silent[n] for n in [next(alone, None), *happened] if n is not None][
                :1
            ]
        if not culprits:
            return None
        kinds = {risk.node: risk.kind for risk in culprits}
        tape = self.recorder.record(self.program, args, varies)
        for body, node in executed(self.recorder, tape, kinds.__contains__):
            operands = [body[value] for value in node.inputs]
            results = [body[value] for value in node.outputs]
            if cause := _CAUSES[kinds[node]](node, operands, *results):
                return _site(node, kinds[node], cause, operands, iteration=body.iteration)
        return _site(*culprits[0], "", [])


def _site(node: Node, kind: str, cause: str, operands: list[Array], **fields: Any) -> Site:
    if kind == "check" and operands and not node.origin.frames:  # The function returned it.
        raised = getattr(_error_of(node, operands).get_exception(), "traceback_info", None)
        info = types.SimpleNamespace(traceback=raised, name_stack="")
        node = dataclasses.replace(node, origin=Origin(info, None, node.name))
    primitive = "pow" if errors.halves_exponent(node) else "rem" if node.name == "eq" else node.name
    return site_of(node, cause or f"{kind} error", remedies.BY_KIND[kind], primitive, **fields)


def _error_of(node: Node, operands: list[Array]) -> Any:
    return jax.tree.unflatten(node.params["err_tree"], operands)


def _failed_check(node: Node, operands: list[Array]) -> str:
    if not errors.failed_check(node, operands):
        return ""
    return str(_error_of(node, operands).get()).strip().partition("\n")[0]


def _bad_index(node: Node, operands: list[Array], result: Array) -> str:
    bad = np.asarray(errors.out_of_bounds(node, operands))
    if not bad.any():
        return ""
    shape = list(operands[0].shape)
    if node.name.startswith("dynamic"):
        start = [int(i) for i in operands[len(operands) - len(shape) :]]
        size = list((result if node.name == "dynamic_slice" else operands[1]).shape)
        if max(size) > 1:
            return f"a slice of size {size} at {start} doesn't fit shape {shape}, and is moved"
        index, fate = start, "clamped"
    else:
        index = operands[1][bad][0].tolist()
        mode, modes = node.params["mode"], jax.lax.GatherScatterMode
        if node.name == "gather":
            fate = "filled in" if mode is modes.FILL_OR_DROP else "clamped"
        else:
            fate = "clamped" if mode is modes.CLIP else "dropped"
    shown = index[0] if len(index) == 1 else index
    return f"index {shown} is out of bounds for shape {shape}, and is {fate}"


def _overflow(node: Node, operands: list[Array], result: Array) -> str:
    if errors.halves_exponent(node):
        return _bad_exponent(np.asarray(operands[0]))
    bad = np.asarray(errors.overflows(node, operands, jnp.asarray(result)))
    if not bad.any():
        return ""
    exact = np.asarray(errors.unwrapped(node, operands))[bad][0]
    return f"{brief(exact)} doesn't fit {result.dtype}, and becomes {result[bad][0]}"


def _bad_exponent(exponents: np.ndarray) -> str:
    if not (bad := errors.is_cut_short(exponents)).any():
        return ""
    given, count = int(exponents[bad][0]), 2**errors.EXPONENT_BITS
    return f"the integer exponent {given} is outside 0 to {count - 1}, and becomes {given % count}"


def _division(node: Node, operands: list[Array], result: Array) -> str:
    divisor = operands[0 if node.name == "eq" else 1]
    return "the integer divisor is 0" if (divisor == 0).any() else ""


_CAUSES: dict[str, Any] = {
    "check": _failed_check,
    "index": _bad_index,
    "overflow": _overflow,
    "division": _division,
}


class LoopSites:
    def __init__(
        self, target: Target, objective: Objective, arrays: list[Array], x: PyTree
    ) -> None:
        with module_scopes():
            self.loops = loops_of(looping_program(target, arrays, x))

    def __call__(self, args: list[Array], varies: list[bool], observed: PyTree) -> Site | None:
        """The loop that took the most iterations."""
        counts = np.asarray(observed["iterations"])
        cause = f"{counts.max():,.0f} iterations" + ", and still going" * (not observed["ended"])
        return site_of(self.loops[counts.argmax()], cause, remedies.SLOW_LOOP)

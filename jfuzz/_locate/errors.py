"""The site of a silent error, and of a slow loop."""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
import types
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core import compiling
from jfuzz._core.types import Array, PyTree, Site
from jfuzz._core.values import brief
from jfuzz._frontends.target import Target
from jfuzz._jaxpr.analyses import errors
from jfuzz._jaxpr.analyses.keys import reused_keys
from jfuzz._jaxpr.internals import EXPONENT_BITS
from jfuzz._jaxpr.origins import Origin
from jfuzz._jaxpr.program import Node, Program
from jfuzz._jaxpr.reading.annotating import annotated
from jfuzz._jaxpr.reading.flaws import flaw_in_words
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._jaxpr.running.tape import executed
from jfuzz._locate import advice
from jfuzz._locate.case import Case, site_of


def checked_program(
    target: Target, arrays: list[Array], x: PyTree, kinds: Sequence[str], annotates: bool = False
) -> Program:
    """An error that the function returns from `checkify` is one more check."""
    target = target.with_fn(functools.partial(target.fn))  # A kept trace would have no marks.

    def fn(arrays: list[Array], x: PyTree) -> PyTree:
        y = target.effects(arrays, x)
        if not (checkify := sys.modules.get("jax.experimental.checkify")):
            return y
        parts = jax.tree.leaves(y, is_leaf=lambda node: isinstance(node, checkify.Error))
        for part in parts:
            if isinstance(part, checkify.Error):
                checkify.check_error(part)
        return [part for part in parts if not isinstance(part, checkify.Error)]

    options = {
        "merge": False,
        "opens": True,
        "checks": "check" in kinds,
        "reorders": "order" in kinds,
    }
    program, _ = trace(fn, arrays, x, **options)
    if annotates or errors.risks_of(program, ["index"]):  # That makes tracing slower.
        with annotated(modes=True):
            program, _ = trace(fn, arrays, x, **options)
    return program


class _Watch:
    """The errors of some `kinds` that a function risks."""

    def __init__(self, case: Case, kinds: tuple[str, ...]) -> None:
        program = checked_program(case.target, case.arrays, case.x, kinds, True)
        self.program, self.risks = program, errors.risks_of(program, kinds)
        silent = self.silent = [risk for risk in self.risks if risk.kind in errors.SILENT]
        self._run = compiling.jit(
            lambda args, chosen: errors.watch(program, args, silent, chosen), compiling.HASTY
        )

    def happened(self, case: Case) -> list[int]:
        none = np.zeros(len(self.silent), bool)
        return np.flatnonzero(self._run(case.args, none).happened).tolist() if self.silent else []

    def matters(self, case: Case, number: int) -> bool:
        return bool(self._run(case.args, np.arange(len(self.silent)) == number).changed)

    def site(self, case: Case, culprits: Sequence[errors.Risk]) -> Site:
        """Of the first of them to go wrong."""
        kinds = {risk.node: risk.kind for risk in culprits}
        if culprits[0].kind == "key":
            first = reused_keys(self.program)[culprits[0].node].origin.site("")
            cause = f"this key was used before, at {os.path.basename(first.file)}:{first.line}"
            return _site(*culprits[0], cause, [])
        kinds = {node: kind for node, kind in kinds.items() if kind != "key"}
        tape = case.record(self.program, fused=True)
        for body, node in executed(case.recorder(True), tape, kinds.__contains__):
            operands = [body[value] for value in node.inputs]
            results = [body[value] for value in node.outputs]
            if cause := _CAUSES[kinds[node]](node, operands, *results):
                return _site(node, kinds[node], cause, operands, iteration=body.iteration)
        return _site(*culprits[0], "", [])


def error_site(
    case: Case, kinds: tuple[str, ...], went_wrong: bool, held: Sequence[bool]
) -> Site | None:
    """The first error that matters by itself; failing that, the first that happened."""
    watch = case.cached(_Watch, kinds)
    checks = [risk for risk in watch.risks if risk.kind in errors.ALWAYS]
    culprits = [risk for risk, holds in zip(checks, held) if not holds]
    if went_wrong and (happened := watch.happened(case)):
        alone = (number for number in happened if watch.matters(case, number))
        culprits.append(watch.silent[next(alone, happened[0])])
    return watch.site(case, culprits) if culprits else None


def error_behind_wrong_result(case: Case) -> Site | None:
    """The first index out of bounds or integer overflow that matters, and that the seed lacks."""
    watch = case.cached(_Watch, ("index", "overflow"))
    happened = watch.happened(case)
    usual = watch.happened(case.passing) if happened and case.passing else []
    for number in happened:
        if number not in usual and watch.matters(case, number):
            node, kind = risk = watch.silent[number]
            event = "indexes out of bounds" if kind == "index" else "wraps around"
            evidence = f"{node.name} {event} {case.only_here}."
            if not case.passing:  # Nothing then shows that the steps before it are sound.
                evidence += f" {advice.OR_EARLIER}"
            return dataclasses.replace(watch.site(case, [risk]), evidence=evidence)
    return None


def _site(node: Node, kind: str, cause: str, operands: list[Array], **fields: Any) -> Site:
    if kind == "check" and operands and not node.origin.frames:  # The function returned it.
        raised = getattr(_error_of(node, operands).get_exception(), "traceback_info", None)
        info = types.SimpleNamespace(traceback=raised, name_stack="")
        node = dataclasses.replace(node, origin=Origin(info, None, node.name))
    primitive = "pow" if errors.halves_exponent(node) else "rem" if node.name == "eq" else node.name
    remedy = advice.BY_KIND[kind]
    if node.origin.in_kernel:
        remedy = advice.IN_A_KERNEL.get(node.params.get("kind", kind), remedy)
    return site_of(node, cause or f"{kind} error", remedy, primitive, **fields)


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
    given, count = int(exponents[bad][0]), 2**EXPONENT_BITS
    return f"the integer exponent {given} is outside 0 to {count - 1}, and becomes {given % count}"


def _division(node: Node, operands: list[Array], result: Array) -> str:
    divisor = operands[0 if node.name == "eq" else 1]
    return "the integer divisor is 0" if (divisor == 0).any() else ""


def _flaw(node: Node, operands: list[Array], result: Array) -> str:
    return flaw_in_words(node) if operands[1].any() else ""


_CAUSES: dict[str, Any] = {
    "check": _failed_check,
    "index": _bad_index,
    "overflow": _overflow,
    "division": _division,
    "memory": _flaw,
    "order": _flaw,
}

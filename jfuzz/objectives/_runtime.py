"""Failures of the execution itself: crashes, silent errors, hidden NaNs, and long loops."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jfuzz._core.types import InputError, PyTree, require_count
from jfuzz._frontends.target import Target
from jfuzz._jaxpr import decisions, errors, stated_modes
from jfuzz._jaxpr.evaluate import MOST_ITERATIONS
from jfuzz._jaxpr.iterations import count_iterations, loops_of
from jfuzz._jaxpr.program import Program, trace
from jfuzz.objectives._base import Objective, Trial, Verdict, any_of

_EVENTS = {
    "index": ("indexes out of bounds",),
    "overflow": ("wraps around", "wraps below zero"),
    "division": ("divides by zero",),
}


def crashes() -> Objective:
    """Fails where a function of `jfuzz.on_host` raises, kills its worker or outlasts its timeout.

    Each kind of fault at each line is a finding, and `finding.site.traceback` tells how it came
    about. The function needn't return anything.
    """

    def judge(trial: Trial) -> Verdict:
        raise InputError(
            "crashes() is for a function that is called and not traced: wrap it in "
            "jfuzz.on_host(fn). For a traced one, runtime_error() finds what JAX passes over in "
            "silence, and an error in a callback fails any objective."
        )

    return Objective("crashes", judge).made_by("crashes")


def runtime_error(*, ignore: str | Iterable[str] = ()) -> Objective:
    """Fails where NumPy or Python would raise, and JAX goes on in silence.

    The kinds are `"index"` (out of bounds, so clamped, filled or dropped), `"overflow"` of an
    integer, integer `"division"` by zero, and a failed `"check"` of `checkify`.

    A bad value that reaches no output doesn't count. Neither does indexing that states its `mode`,
    nor a sum, product or shift of uint32 or uint64, which hashes wrap around on purpose.

    Args:
        ignore: The kinds that don't count.
    """
    ignored = ignore.split() if isinstance(ignore, str) else ignore
    if not isinstance(ignored, Iterable) or not set(ignored := list(ignored)) < set(errors.KINDS):
        raise InputError(f"ignore takes some of {', '.join(errors.KINDS)}, not {ignore!r}.")
    kinds = [kind for kind in errors.KINDS if kind not in ignored]

    def observe(target: Target, arrays: list[Any], x: PyTree) -> PyTree:
        program = checked_program(target, arrays, x, "check" in kinds)
        args, risks = jax.tree.leaves((arrays, x)), errors.risks_of(program, kinds)
        silent = [risk for risk in risks if risk.kind != "check"]
        checks = errors.CheckWatcher([risk.node for risk in risks if risk.kind == "check"])
        if checks.notes:
            checks.run(program, args)
        if not silent:
            return jnp.bool_(False), checks.notes
        runs = errors.watch(program, args, silent, jnp.ones(len(silent), bool))
        return runs.changed, checks.notes

    def judge(trial: Trial) -> Verdict:
        went_wrong, held = trial.observed
        return Verdict(went_wrong | any_of(~check for check in held), tuple(held))

    events = tuple(event for kind in kinds for event in _EVENTS.get(kind, ()))
    objective = Objective(
        "runtime_error", judge, observe, blame="error", reruns=True, favours=events, weight=3.0
    )
    return objective.made_by("runtime_error", ignore=" ".join(ignored))


def checked_program(target: Target, arrays: list[Any], x: PyTree, checks: bool) -> Program:
    """With `checks`, an error that the function returns from `checkify` is one more check."""
    target = target.with_fn(functools.partial(target.fn))  # A kept trace would have no marks.

    def fn(arrays: list[Any], x: PyTree) -> PyTree:
        y = target(arrays, x)
        if not (checkify := sys.modules.get("jax.experimental.checkify")):
            return y
        parts = jax.tree.leaves(y, is_leaf=lambda node: isinstance(node, checkify.Error))
        for part in parts:
            if isinstance(part, checkify.Error):
                checkify.check_error(part)
        return [part for part in parts if not isinstance(part, checkify.Error)]

    options = {"merge": False, "opens": True, "checks": checks}
    program, _ = trace(fn, arrays, x, **options)
    if errors.risks_of(program, ["index"]):  # Marking makes tracing slower.
        with stated_modes.marking():
            program, _ = trace(fn, arrays, x, **options)
    return program


def too_many_iterations(limit: int) -> Objective:
    """Fails where the function's while loops take more than `limit` iterations in all.

    Loops inside JAX's solvers count, and so does one that never ends. A `scan`, or a `fori_loop`
    with fixed bounds, takes as long on every input and doesn't count.
    """
    limit = require_count("limit", limit, 0)
    if limit > MOST_ITERATIONS // 10:
        raise InputError(f"limit can be {MOST_ITERATIONS // 10:,} at most, not {limit:,}.")

    def observe(target: Target, arrays: list[Any], x: PyTree, most: int) -> PyTree:
        program = looping_program(target, arrays, x)
        counts = count_iterations(program, jax.tree.leaves((arrays, x)), most)
        return {"iterations": counts, "ended": counts.sum() < most}

    def judge(trial: Trial) -> Verdict:
        total = trial.observed["iterations"].sum()
        # Progress is measured in shares of the margin, so a far limit would hide it.
        return Verdict(total > limit, (jnp.log((limit + 2) / (total + 1)),))

    objective = Objective(
        "too_many_iterations",
        judge,
        functools.partial(observe, most=max(10 * limit, 10_000)),
        sketch=functools.partial(observe, most=limit + 1),
        blame="loop",
        reruns=True,
        shows_observed=True,
        iteration_limit=limit,
    )
    return objective.made_by("too_many_iterations", limit=limit)


def hidden_nan() -> Objective:
    """Fails where a NaN decides a loop's or a branch's condition, or an argmax, and vanishes.

    `jnp.where` counts as a branch. A NaN that is masked out doesn't count, nor one that `isnan`
    or `isfinite` looks for. One that reaches an output is left to `non_finite`.
    """

    def observe(target: Target, arrays: list[Any], x: PyTree) -> PyTree:
        program = opened_program(target, arrays, x)
        if not (risks := decisions.decisions_of(program)):
            return jnp.bool_(False)
        args = jax.tree.leaves((arrays, x))
        return decisions.hidden(program, args, risks, jnp.ones(len(risks), bool))[1]

    def judge(trial: Trial) -> Verdict:
        return Verdict(trial.observed)

    objective = Objective("hidden_nan", judge, observe, blame="decision", reruns=True)
    return objective.made_by("hidden_nan")


def opened_program(target: Target, arrays: list[Any], x: PyTree) -> Program:
    """With the loops inside JAX's solvers, and with each operation at its own line."""
    return trace(lambda *args: target(*args), arrays, x, merge=False, opens=True)[0]


def looping_program(target: Target, arrays: list[Any], x: PyTree) -> Program:
    program = opened_program(target, arrays, x)
    if not loops_of(program):
        raise InputError(
            f"{target.name} has no while_loop that its output depends on, so too_many_iterations() "
            "can never fail. If it counts its own steps, return the count and use violates(prop)."
        )
    return program

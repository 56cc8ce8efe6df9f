"""Failures of the execution itself: crashes, silent errors, hidden NaNs, and long loops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.types import Array, InputError, PyTree, Site, require_count
from jfuzz._frontends.host.function import HostFunction, needs_tracing
from jfuzz._frontends.target import Target
from jfuzz._jaxpr.analyses import decisions, errors
from jfuzz._jaxpr.primitives.hazards import Hazard
from jfuzz._jaxpr.program import Node, Program
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._jaxpr.running.evaluator import MOST_ITERATIONS, evaluate
from jfuzz._locate import advice
from jfuzz._locate.case import Case, site_of
from jfuzz._locate.errors import checked_program, error_site
from jfuzz._locate.non_finite import hidden_nan_site
from jfuzz.objectives._base import Objective, Options, Shown, Trial, Verdict, any_of, output_lines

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
    return Crashes()


class Crashes(Objective):
    """A host function's faults never reach a judge: whoever calls it files them here."""

    factory = "crashes"

    def judge(self, trial: Trial) -> Verdict:
        raise InputError(
            "crashes() is for a function that is called and not traced: wrap it in "
            "jfuzz.on_host(fn). For a traced one, runtime_error() finds what JAX passes over in "
            "silence, and an error in a callback fails any objective."
        )


def with_crashes(fn: Callable[..., PyTree], checks: Sequence[Objective]) -> tuple[Objective, ...]:
    """The objectives as they judge `fn`. A host function's crashes always count."""
    if not (host := host_function_in(fn, checks)):
        return tuple(checks)
    on_host = []
    for check in checks:
        if not (own := check.on_host()):
            raise needs_tracing(check.name, host)
        on_host.append(own)
    is_lacking = isinstance(fn, HostFunction) and not any(map(takes_crashes, checks))
    return (*on_host, Crashes()) if is_lacking else tuple(on_host)


def takes_crashes(objective: Objective) -> bool:
    return isinstance(objective, Crashes)


def host_function_in(fn: Callable[..., PyTree], checks: Sequence[Objective]) -> HostFunction | None:
    called = fn, *(check.reference for check in checks)
    return next((f for f in called if isinstance(f, HostFunction)), None)


def runtime_error(*, ignore: str | Iterable[str] = ()) -> Objective:
    """Fails where NumPy or Python would raise, and JAX goes on in silence.

    The kinds are `"index"` (out of bounds, so clamped, filled or dropped), `"overflow"` of an
    integer, integer `"division"` by zero, a failed `"check"` of `checkify`, and a random `"key"`
    that is used twice. In a Pallas kernel there are also `"memory"` that was never written, and
    the `"order"` of blocks: on a parallel axis, or where the grid comes back to an output's block.

    A bad value that reaches no output doesn't count. Neither does indexing that states its `mode`,
    nor a sum, product or shift of uint32 or uint64, which hashes wrap around on purpose.

    Args:
        ignore: The kinds that don't count.
    """
    ignored = ignore.split() if isinstance(ignore, str) else ignore
    if not isinstance(ignored, Iterable) or not set(ignored := list(ignored)) < set(errors.KINDS):
        raise InputError(f"ignore takes some of {', '.join(errors.KINDS)}, not {ignore!r}.")
    return RuntimeErrors(" ".join(ignored))


class RuntimeErrors(Objective):
    factory = "runtime_error"
    weight = 3.0
    reruns = judges_checks = True
    test = None

    def __init__(self, ignore: str) -> None:
        super().__init__(ignore=ignore)
        self.kinds = tuple(kind for kind in errors.KINDS if kind not in ignore.split())
        self.favours = tuple(event for kind in self.kinds for event in _EVENTS.get(kind, ()))

    def observe(self, target: Target, arrays: list[Array], x: PyTree, y: PyTree) -> PyTree:
        program = checked_program(target, arrays, x, self.kinds)
        args, risks = jax.tree.leaves((arrays, x)), errors.risks_of(program, self.kinds)
        silent = [risk for risk in risks if risk.kind in errors.SILENT]
        checks = [risk.node for risk in risks if risk.kind in errors.ALWAYS]
        held = errors.checks_held(program, args, checks) if checks else []
        if not silent:
            return jnp.bool_(False), held
        return errors.watch(program, args, silent, jnp.ones(len(silent), bool)).changed, held

    def judge(self, trial: Trial) -> Verdict:
        went_wrong, held = trial.observed
        return Verdict(went_wrong | any_of(~check for check in held), tuple(held))

    def locate(self, case: Case) -> Site | None:
        return error_site(case, self.kinds, *case.observed)


class KernelErrors(RuntimeErrors):
    """What a kernel gets away with on the CPU, and not on its own device."""

    judges_checks = False

    def __init__(self) -> None:
        super().__init__(" ".join(kind for kind in errors.KINDS if kind not in ("memory", "order")))
        self.name, self.kinds = "kernel_error", (*self.kinds, errors.KERNEL_INDEX)

    def leads_to(self, hazard: Hazard) -> bool:
        return hazard.event in _EVENTS["index"]

    def concerns(self, program: Program, reach: float) -> bool:
        return any(node.origin.in_kernel for node in program.walk())


def too_many_iterations(limit: int) -> Objective:
    """Fails where the function's while loops take more than `limit` iterations in all.

    Loops inside JAX's solvers count, and so does one that never ends. A `scan`, or a `fori_loop`
    with fixed bounds, takes as long on every input and doesn't count.
    """
    limit = require_count("limit", limit, 0)
    if limit > MOST_ITERATIONS // 10:
        raise InputError(f"limit can be {MOST_ITERATIONS // 10:,} at most, not {limit:,}.")
    return TooManyIterations(limit)


class TooManyIterations(Objective):
    factory = "too_many_iterations"
    reruns = is_sketched = True
    iteration_limit: int
    test = None

    def __init__(self, limit: int) -> None:
        super().__init__(limit=limit)
        self.iteration_limit = limit

    def _counted(self, target: Target, arrays: list[Array], x: PyTree, most: int) -> PyTree:
        """The iterations of each loop. All stop after `most` in total."""
        program = _opened_program(target, arrays, x)
        if not (none := dict.fromkeys(_loops_of(program), np.float32(0))):
            raise InputError(
                f"{target.name} has no while_loop that its output depends on, so "
                "too_many_iterations() can never fail. If it counts its own steps, return the "
                "count and use violates(prop)."
            )
        run = evaluate(program, jax.tree.leaves((arrays, x)), np.int32(most), records=none)
        counts = jnp.stack([*run.records.values()])
        return {"iterations": counts, "ended": counts.sum() < most}

    def observe(self, target: Target, arrays: list[Array], x: PyTree, y: PyTree) -> PyTree:
        return self._counted(target, arrays, x, max(10 * self.iteration_limit, 10_000))

    def sketch(self, target: Target, arrays: list[Array], x: PyTree, y: PyTree) -> PyTree:
        return self._counted(target, arrays, x, self.iteration_limit + 1)

    def judge(self, trial: Trial) -> Verdict:
        total, limit = trial.observed["iterations"].sum(), self.iteration_limit
        # Progress is measured in shares of the margin, so a far limit would hide it.
        return Verdict(total > limit, (jnp.log((limit + 2) / (total + 1)),))

    def locate(self, case: Case) -> Site | None:
        """The loop that took the most iterations."""
        counts = np.asarray(case.observed["iterations"])
        cause = f"{counts.max():,.0f} iterations" + (
            "" if case.observed["ended"] else ", and still going"
        )
        return site_of(_loops_of(case.with_writes)[counts.argmax()], cause, advice.SLOW_LOOP)

    def expected(self, trial: Trial) -> PyTree:
        return trial.observed

    @classmethod
    def describe(cls, finding: Shown, options: Options) -> list[str]:
        total = f"{np.sum(finding.expected['iterations']):,.0f} iterations"
        outcome = f"after {total}" if finding.expected["ended"] else f"none after {total}"
        return [f"{outcome}, and the limit is {options['limit']:,}", *output_lines(finding.output)]


def _loops_of(program: Program) -> list[Node]:
    return [node for node in program.walk() if node.name == "while"]


def hidden_nan() -> Objective:
    """Fails where a NaN decides a loop's or a branch's condition, or an argmax, and vanishes.

    `jnp.where` counts as a branch. A NaN that is masked out doesn't count, nor one that `isnan`
    or `isfinite` looks for. One that reaches an output is left to `non_finite`.
    """
    return HiddenNan()


class HiddenNan(Objective):
    factory = "hidden_nan"
    reruns = True

    def observe(self, target: Target, arrays: list[Array], x: PyTree, y: PyTree) -> PyTree:
        program = _opened_program(target, arrays, x)
        if not (risks := decisions.decisions_of(program)):
            return jnp.bool_(False)
        args = jax.tree.leaves((arrays, x))
        return decisions.hidden(program, args, risks, jnp.ones(len(risks), bool))[1]

    def judge(self, trial: Trial) -> Verdict:
        return Verdict(trial.observed)

    def locate(self, case: Case) -> Site | None:
        return hidden_nan_site(case)


def _opened_program(target: Target, arrays: list[Array], x: PyTree) -> Program:
    """With the loops inside JAX's solvers, and with each operation at its own line."""
    return trace(lambda *args: target.effects(*args), arrays, x, merge=False, opens=True)[0]

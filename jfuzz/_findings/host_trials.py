"""Runs and judges single inputs where the function or a reference is called on the host."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax
import numpy as np

from jfuzz import objectives
from jfuzz._core import compiling
from jfuzz._core.trees import needs_x64
from jfuzz._core.types import Array, InputError, PyTree, Site, is_bool, take
from jfuzz._findings.confirm import Confirmer
from jfuzz._findings.host_sites import site_of_fault
from jfuzz._findings.locate import Locator
from jfuzz._frontends.arguments import call_property
from jfuzz._frontends.host.calling import Stops, caller_of, unread_types
from jfuzz._frontends.host.function import Function, HostFunction, needs_tracing, without_jax
from jfuzz._frontends.host.outputs import as_returned, is_numeric, numbers_of
from jfuzz._frontends.target import Target
from jfuzz._results.result import Result
from jfuzz.objectives._base import Objective, Trial, Verdict

CRASHES = "crashes"
_WITH_REFERENCE = "differs_from", "label_differs_from"
_RETURNS = Objective("returns", lambda trial: Verdict(np.True_))
_MARGINS = objectives.violates(lambda x, margins: margins)


class Reply(NamedTuple):
    output: PyTree
    fault: Site | None = None


def host_function_in(fn: Function, checks: Sequence[Objective]) -> HostFunction | None:
    called = fn, *(check.reference for check in checks)
    return next((f for f in called if isinstance(f, HostFunction)), None)


def with_crashes(fn: Function, checks: Sequence[Objective]) -> tuple[Objective, ...]:
    """A host function's crashes are findings, whatever else is sought. The checks must suit it."""
    if host := host_function_in(fn, checks):
        target = Target.of(fn, None, False)
        for check in checks:
            if check.observes(target) and check.factory not in _WITH_REFERENCE:
                raise needs_tracing(check.name, host)
    is_lacking = isinstance(fn, HostFunction) and all(c.factory != CRASHES for c in checks)
    return *checks, *[objectives.crashes()] * is_lacking


def judges_for(
    target: Target, checks: Sequence[Objective], has_loops: bool = True
) -> tuple[Confirmer, Locator]:
    if host_function_in(target.fn, checks):
        return HostConfirmer(target, checks), HostLocator(target, checks)
    return Confirmer(target, checks, has_loops), Locator(target, checks)


def output_unread(checks: Sequence[Objective]) -> list[str]:
    """A warning if numbers may have escaped the checks. A property gets the objects themselves."""
    types = unread_types()
    if not types or all(check.factory in (CRASHES, "violates") for check in checks):
        return []
    return [
        f"output_unread: the output holds a {', a '.join(types)}, whose numbers can't be read or "
        "sent back from a worker, so they were not judged. Return those numbers as arrays."
    ]


def with_usable_examples(result: Result) -> Result:
    """With its 64-bit examples as NumPy arrays, if JAX would narrow them at their next use."""
    if jax.enable_x64.value:
        return result

    def usable(tree: PyTree) -> PyTree:
        return without_jax(tree) if needs_x64(tree) else tree

    findings = [
        dataclasses.replace(f, input=usable(f.input), seed=usable(f.seed))
        if needs_x64(f.input)
        else f
        for f in result.findings
    ]
    failures, seeds = usable((result.failures, result.seeds_of_failures))
    return dataclasses.replace(
        result, findings=findings, failures=failures, seeds_of_failures=seeds
    )


def never() -> bool:
    return False


def in_64_bits() -> AbstractContextManager[object]:
    """For judging, so that float64 outputs neither overflow nor lose their differences."""
    return jax.enable_x64(True)


class HostConfirmer(Confirmer):
    """The function and each reference answer on their own, and only the verdict is compiled."""

    def __init__(self, target: Target, checks: Sequence[Objective]) -> None:
        self.target, self.objectives = target, checks
        factories = [check.factory for check in checks]
        self.crashes = factories.index(CRASHES) if CRASHES in factories else 0
        self._traced: dict[int, Confirmer | None] = {}
        self._verdicts = [compiling.jit(functools.partial(_failed, check)) for check in checks]
        self._needs_host: dict[int, bool] = {}

    def replies(
        self,
        fn: Function,
        arrays: list[Array],
        xs: Sequence[PyTree],
        stops: Stops = never,
        afresh: bool = False,
    ) -> list[Reply | None]:
        """None for an input that wasn't run to its end."""
        if xs and (traced := self._traced_side(fn, arrays, xs[0])):
            trials = (None if stops() else traced.trial(0, arrays, x, x) for x in xs)
            return [trial and Reply(without_jax(trial.output), trial.raised) for trial in trials]
        answers = caller_of(self.target.with_fn(fn)).answers(xs, stops, afresh) if xs else []
        return [a and Reply(a.output, a.fault and site_of_fault(a.fault, fn)) for a in answers]

    def _traced_side(self, fn: Function, arrays: list[Array], x: PyTree) -> Confirmer | None:
        """A host function's reference needn't be marked: it is traced only if it can be."""
        if id(fn) not in self._traced and not isinstance(fn, HostFunction):
            target, self._traced[id(fn)] = self.target.with_fn(fn), None
            try:
                target.output_shapes(arrays, take(x, None))
                self._traced[id(fn)] = Confirmer(target, [_RETURNS])
            except InputError:
                if not isinstance(self.target.fn, HostFunction):
                    raise
        return self._traced.get(id(fn))

    def trial(
        self,
        number: int,
        arrays: list[Array],
        x: PyTree,
        seed: PyTree,
        seed_arrays: list[Array] | None = None,
        afresh: bool = True,
    ) -> Trial | None:
        """A fault of the function fails `crashes` alone, and a reference's fails its objective."""
        check, baseline = self.objectives[number], None

        def reply(fn: Function, x: PyTree, afresh: bool) -> Reply | None:
            return self.replies(fn, arrays, [x], never, afresh)[0]

        if not (own := reply(self.target.fn, x, afresh)):
            return None
        if own.fault:
            return Trial(x, None, None, None, own.fault) if number == self.crashes else None
        other = reply(check.reference, x, afresh) if check.reference else Reply(None)
        if not other or other.fault:
            return other and Trial(x, None, None, None, other.fault)
        if check.of_seed:
            if not (usual := reply(self.target.fn, seed, False)) or usual.fault:
                return None
            with in_64_bits():
                baseline = without_jax(check.of_seed(self.numbers(usual.output)))
        if not self.fails(number, Trial(x, own.output, other.output, baseline)):
            return None
        return Trial(x, numbers_of(own.output), numbers_of(other.output), baseline)

    def fails(self, number: int, trial: Trial) -> bool:
        check = self.objectives[number]
        if check.factory == CRASHES:
            return False
        if self.needs_host(number, trial.input, trial.output):
            return not (margins_of(check, trial.input, trial.output) > 0).all()
        known = trial._replace(
            output=self.numbers(trial.output), observed=numbers_of(trial.observed)
        )
        with in_64_bits():
            return bool(self._verdicts[number](known))

    def numbers(self, output: PyTree) -> PyTree:
        """For an objective that needs some."""
        if not jax.tree.leaves(numbers := numbers_of(output)):
            raise InputError(
                f"{self.target.name} returns no arrays. Return the values to be checked; or, to "
                "look only for crashes, pass objective=objectives.crashes()."
            )
        return numbers

    def needs_host(self, number: int, x: PyTree, output: PyTree) -> bool:
        """Whether it is a property that must be called too: it uses NumPy, `if`, or text."""
        check, leaves = self.objectives[number], jax.tree.leaves(output)
        if check.factory != "violates":
            return False
        if not (leaves and all(map(is_numeric, leaves))):
            return True
        if number not in self._needs_host:
            try:
                with in_64_bits():
                    jax.eval_shape(lambda x, y: check.judge(Trial(x, y, None, None)), x, output)
                self._needs_host[number] = False
            except Exception:  # If the fault is the property's own, calling it raises that too.
                self._needs_host[number] = True
        return self._needs_host[number]

    def output(self, arrays: list[Array], x: PyTree) -> PyTree:
        (reply,) = self.replies(self.target.fn, arrays, [x])
        return reply and numbers_of(reply.output)

    def ends(self, arrays: list[Array], x: PyTree) -> bool:
        return True


class HostLocator(Locator):
    """Only a traceback names a line of a host function."""

    def site(self, number: int, arrays: list[Array], trial: Trial, seed: PyTree) -> Site | None:
        if trial.raised or host_function_in(self.target.fn, [self.objectives[number]]):
            return trial.raised
        return super().site(number, arrays, trial, seed)


def margins_of(check: Objective, x: PyTree, output: PyTree) -> np.ndarray:
    """What a property says when it is called, as one vector. Bools are infinitely far from 0."""
    returned = as_returned(output)
    said = jax.tree.leaves(call_property(check.options["prop"], without_jax(x), returned))
    if not said:
        raise InputError("prop(x, y) returned nothing. Return a bool or margins; don't assert.")
    parts = [np.ravel(part) for part in said]
    parts = [np.where(a, np.inf, -np.inf) if is_bool(a) else a for a in parts]
    return np.concatenate(parts, dtype=np.float64)


def judging_margins(check: Objective) -> Objective:
    """For a property that `needs_host`, whose `margins_of` are observed."""

    def judge(trial: Trial) -> Verdict:
        return _MARGINS.judge(Trial(trial.input, trial.observed, None, None))

    return dataclasses.replace(check, judge=judge)


def _failed(check: Objective, trial: Trial) -> Array:
    return check.judge(trial).failed

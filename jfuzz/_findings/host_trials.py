"""Runs and judges single inputs where the function or a reference is called on the host."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax
import numpy as np

from jfuzz._core.trees import needs_x64
from jfuzz._core.types import Array, InputError, PyTree, Site, is_bool, take
from jfuzz._findings.confirm import Confirmer, Judged
from jfuzz._frontends.host.calling import Stops, caller_of, unread_types
from jfuzz._frontends.host.function import Function, HostFunction, without_jax
from jfuzz._frontends.host.outputs import as_returned, is_numeric, numbers_of
from jfuzz._frontends.target import Target
from jfuzz._locate.raised import site_of_fault
from jfuzz._results.result import Result
from jfuzz.objectives._base import Objective, Trial, Verdict, verdict_of
from jfuzz.objectives._runtime import takes_crashes


class _Returns(Objective):
    """Fails on everything, so that each trial has an output, or the site that raised."""

    def __init__(self) -> None:
        self.name, self.options = "returns", {}

    def judge(self, trial: Trial) -> Verdict:
        return Verdict(np.True_)


class Reply(NamedTuple):
    output: PyTree
    fault: Site | None = None


def output_unread(checks: Sequence[Objective]) -> list[str]:
    """A warning if numbers may have escaped the checks. A property gets the objects themselves."""
    types = unread_types()
    if not types or all(takes_crashes(check) or check.called for check in checks):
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

    def __init__(self, target: Target, checks: Sequence[Objective], *_: object) -> None:
        super().__init__(target, checks)
        self.crashes = next((n for n, check in enumerate(checks) if takes_crashes(check)), 0)
        self._traced: dict[int, Confirmer | None] = {}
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
                self._traced[id(fn)] = Confirmer(target, [_Returns()])
            except InputError:
                if not isinstance(self.target.fn, HostFunction):
                    raise
        return self._traced.get(id(fn))

    def judge(
        self,
        number: int,
        arrays: list[Array],
        x: PyTree,
        seed: PyTree,
        seed_arrays: list[Array] | None = None,
        batch: int = 0,
    ) -> Judged | None:
        """A fault of the function fails `crashes` alone, and a reference's fails its objective."""
        check, baseline = self.objectives[number], None

        def reply(fn: Function, x: PyTree, afresh: bool = True) -> Reply | None:
            return self.replies(fn, arrays, [x], never, afresh)[0]

        if not (own := reply(self.target.fn, x)):
            return None
        if own.fault:
            return Judged(Trial(x, None, None, None, own.fault), number == self.crashes, True)
        other = reply(check.reference, x) if check.reference else Reply(None)
        if not other or other.fault:
            return other and Judged(Trial(x, None, None, None, other.fault), True, True)
        if check.compares_with_seed:
            if not (usual := reply(self.target.fn, seed, afresh=False)) or usual.fault:
                return None
            with in_64_bits():
                baseline = without_jax(check.of_seed(self.numbers(usual.output)))
        verdict = self.verdict(number, Trial(x, own.output, other.output, baseline))
        return Judged(
            Trial(x, numbers_of(own.output), numbers_of(other.output), baseline), *verdict
        )

    def verdict(self, number: int, trial: Trial) -> tuple[bool, bool]:
        """Whether it failed, and whether that means anything."""
        check = self.objectives[number]
        if takes_crashes(check):
            return False, True
        if self.needs_host(number, trial.input, trial.output):
            return not (margins_of(check, trial.input, trial.output) > 0).all(), True
        known = trial._replace(
            output=self.numbers(trial.output), observed=numbers_of(trial.observed)
        )
        with in_64_bits():
            failed, tested, _ = self._jitted(verdict_of, check)(known)
        return bool(failed), bool(tested)

    def returns(self, arrays: list[Array], x: PyTree) -> bool:
        return self.output(arrays, x) is not None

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
        if not check.called:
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


def margins_of(check: Objective, x: PyTree, output: PyTree) -> np.ndarray:
    """What a property says when it is called, as one vector. Bools are infinitely far from 0."""
    assert check.called
    said = jax.tree.leaves(check.called(without_jax(x), as_returned(output)))
    if not said:
        raise InputError("prop(x, y) returned nothing. Return a bool or margins; don't assert.")
    parts = [np.ravel(part) for part in said]
    parts = [np.where(a, np.inf, -np.inf) if is_bool(a) else a for a in parts]
    return np.concatenate(parts, dtype=np.float64)

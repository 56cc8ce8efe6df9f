"""Names the line behind a result that is finite but wrong, if a trial points to one."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from jfuzz._core import compiling
from jfuzz._core.clock import compiling_time, must_hurry
from jfuzz._core.types import Array, PyTree, Site
from jfuzz._findings.decision_sites import DecisionSites
from jfuzz._findings.rounding_sites import RoundingSites
from jfuzz._findings.symptom import Symptom
from jfuzz._frontends.target import Target
from jfuzz._jaxpr import wide
from jfuzz._jaxpr.copies import dtype_of_copy
from jfuzz._jaxpr.nnx_scopes import module_scopes
from jfuzz._jaxpr.program import Program, trace
from jfuzz.objectives._base import Objective, Trial

# Any rounding or decision can tip a close call of labels, so the others get no such line.
_EXPLAINED = "differs_from", "violates", "worst_error"
_NARROWED = 2  # How many times float64 must narrow the gap to the reference.
_LAST_BITS = 1e-6  # A relative error below this is no line's fault, but the tolerance's.
_LEAST_SHARE = 0.3  # Of the error, for a line that amplifies nothing.


class FiniteSites:
    def __init__(self, target: Target, objective: Objective) -> None:
        self.target, self.objective = target, objective
        self._passes = compiling.jit(self._judge, compiling.HASTY)
        self._decisions: DecisionSites | None = None
        self._roundings: dict[bool, RoundingSites] = {}

    def _judge(self, trial: Trial) -> Array:
        verdict = self.objective.judge(trial)
        return ~verdict.failed & verdict.tested

    def site(
        self, arrays: list[Array], trial: Trial, seed: PyTree, record: object = None
    ) -> Site | None:
        if self.objective.factory not in _EXPLAINED:
            return None
        symptom = Symptom(self.objective, self._passes, arrays, trial, seed)
        copy = dtype_of_copy(self.objective.reference)
        # A function and its own copy differ by nothing but rounding.
        steps = [self._by_decision] * (copy is None) + [functools.partial(self._by_rounding, False)]
        if self.objective.reference and copy != np.float64:
            steps.append(functools.partial(self._by_rounding, True))
        sites = (step(arrays, symptom) for step in steps if not must_hurry())
        return next(filter(None, sites), None)

    def _program(self, fn: Callable[..., PyTree], arrays: list[Array], x: PyTree) -> Program:
        with compiling_time(), module_scopes(), wide.opened():
            return trace(lambda *args: fn(*args), arrays, x, merge=False, opens=True)[0]

    def _rounding(self, of_reference: bool, arrays: list[Array], x: PyTree) -> RoundingSites:
        if of_reference not in self._roundings:
            reference = self.objective.reference
            target = self.target.with_fn(reference) if reference and of_reference else self.target
            self._roundings[of_reference] = RoundingSites(
                self._program(target, arrays, x), len(arrays)
            )
        return self._roundings[of_reference]

    def _by_decision(self, arrays: list[Array], symptom: Symptom) -> Site | None:
        if self._decisions is None:
            program = self._rounding(False, arrays, symptom.trial.input).program
            self._decisions = DecisionSites(program)
        return self._decisions.site(symptom)

    def _by_rounding(
        self, of_reference: bool, arrays: list[Array], symptom: Symptom
    ) -> Site | None:
        """Either side of a comparison may be the one that rounds badly."""
        sites = self._rounding(of_reference, arrays, symptom.trial.input)
        if not sites.can_round:
            return None
        exact, (own, other) = sites.exact(symptom.args), (symptom.output, symptom.expected)
        if of_reference and other:
            own, other = other, own
        if other is None:
            is_cure = symptom.passes(exact)
        else:
            is_cure = symptom.widest(exact, other) * _NARROWED < symptom.widest(own, other)
        if not is_cure:
            return None
        element = symptom.worst_element(own, other or exact)
        if self.objective.factory == "worst_error":  # Here the last bits are what was asked for.
            return sites.site(symptom.args, element, element.of(own), 0.0)
        is_slight = abs(element.of(own) - element.of(exact)) <= _LAST_BITS * abs(element.of(exact))
        return (
            None if is_slight else sites.site(symptom.args, element, element.of(own), _LEAST_SHARE)
        )

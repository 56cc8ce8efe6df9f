"""Names the line behind a result that is finite but wrong, if some evidence points to one."""

from __future__ import annotations

import dataclasses
import functools
import linecache
from collections.abc import Callable, Iterator

import numpy as np

from jfuzz._core import compiling
from jfuzz._core.clock import compiling_time, must_hurry
from jfuzz._core.types import Array, Frame, PyTree, Site, shapes_of
from jfuzz._findings.block_sites import BlockSites
from jfuzz._findings.decision_sites import DecisionSites
from jfuzz._findings.filler_sites import FillerSites
from jfuzz._findings.rounding_sites import RoundingSites
from jfuzz._findings.silent_sites import SilentSites
from jfuzz._findings.symptom import Symptom
from jfuzz._frontends.target import Target
from jfuzz._jaxpr import rule_lines, wide
from jfuzz._jaxpr.copies import dtype_of_copy
from jfuzz._jaxpr.nnx_scopes import module_scopes
from jfuzz._jaxpr.program import Node, Program, trace
from jfuzz.objectives._base import Objective, Trial

# Any rounding or decision can tip a close call of labels, so the others get no such line.
_TRIED = "differs_from", "violates", "worst_error"
_NARROWED = 2  # How many times float64 must narrow the gap to the reference.
_LAST_BITS = 1e-6  # A relative error below this is no line's fault, but the tolerance's.
_LEAST_SHARE = 0.3  # Of the error, for a line that amplifies nothing.
_NEIGHBOURS = 8  # On which float64 must cure a loop too, as it cures a chaotic one by luck.

HiddenNan = Callable[[list[Array], PyTree], Site | None]


class FiniteSites:
    def __init__(self, target: Target, objective: Objective, hidden_nan: HiddenNan) -> None:
        self.target, self.objective, self._hidden_nan = target, objective, hidden_nan
        self._passes = compiling.jit(self._judge, compiling.HASTY)
        self._like: tuple[list[Array], PyTree] = [], None

    def _judge(self, trial: Trial) -> Array:
        verdict = self.objective.judge(trial)
        return ~verdict.failed & verdict.tested

    def site(self, arrays: list[Array], trial: Trial, seed: PyTree) -> Site | None:
        if not (self.objective.reference or self.objective.factory in _TRIED):
            return None
        self._like = arrays, shapes_of(trial.input)
        symptom = Symptom(self.objective, self._passes, arrays, trial, seed)
        sites = (step(symptom) for step in self._steps(trial) if not must_hurry())
        return next(filter(None, sites), None)

    def _steps(self, trial: Trial) -> Iterator[Callable[[Symptom], Site | None]]:
        """The most direct evidence first."""
        reference, copy = self.objective.reference, dtype_of_copy(self.objective.reference)
        if copy is None:  # A function and its own copy differ by nothing but rounding.
            yield self._silent.site
        # The steps of a rollout are judged as they run, so there is no result to change.
        if self.objective.factory not in _TRIED or (trial.observed is not None and not reference):
            return
        if copy is None:
            yield from (self._by_hidden_nan, self._by_decision, self._by_filler)
        yield functools.partial(self._by_rounding, False)
        if reference and copy != np.float64:
            yield functools.partial(self._by_rounding, True)
        if reference and copy is None:
            yield self._by_block

    def _traced(self, target: Target) -> Program:
        with compiling_time(), module_scopes(), wide.opened():
            return trace(lambda *args: target(*args), *self._like, merge=False, opens=True)[0]

    @functools.cached_property
    def _program(self) -> Program:
        return self._traced(self.target)

    @functools.cached_property
    def _silent(self) -> SilentSites:
        return SilentSites(self._program, len(self._like[0]))

    @functools.cached_property
    def _decisions(self) -> DecisionSites:
        return DecisionSites(self._program)

    @functools.cached_property
    def _fillers(self) -> FillerSites:
        return FillerSites(self._program)

    @functools.cached_property
    def _rounding(self) -> RoundingSites:
        return RoundingSites(self._program)

    @functools.cached_property
    def _reference(self) -> Program:
        assert self.objective.reference
        return self._traced(self.target.with_fn(self.objective.reference))

    @functools.cached_property
    def _rounding_of_reference(self) -> RoundingSites:
        return RoundingSites(self._reference)

    @functools.cached_property
    def _blocks(self) -> BlockSites:
        return BlockSites(self._program, self._reference)

    @functools.cached_property
    def _running_lines(self) -> dict[Node, rule_lines.Place | None]:
        lines = rule_lines.lines_of(functools.partial(self._traced, self.target))
        nodes = list(self._program.walk())
        return dict(zip(nodes, lines)) if len(nodes) == len(lines) else {}

    def _by_hidden_nan(self, symptom: Symptom) -> Site | None:
        site = self._hidden_nan(symptom.arrays, symptom.trial.input)
        if not site or (not symptom.is_at_seed and self._hidden_nan(symptom.arrays, symptom.seed)):
            return None
        evidence = f"A NaN from this line decides the result {symptom.only_here}."
        return dataclasses.replace(site, evidence=evidence)

    def _by_decision(self, symptom: Symptom) -> Site | None:
        if not (found := self._decisions.site(symptom)):
            return None
        node, site = found
        place = self._running_lines.get(node) if node.origin.transposed else None
        if place in (None, node.origin.location):
            return site
        rule = Frame(*place, linecache.getline(*place).strip())
        chain = (dataclasses.replace(site.chain[0], file=rule.file, line=rule.line),)
        site = dataclasses.replace(site, file=rule.file, line=rule.line, source=rule.source)
        return dataclasses.replace(site, chain=chain, stack=(*site.stack, rule))

    def _by_filler(self, symptom: Symptom) -> Site | None:
        return self._fillers.site(symptom)

    def _by_block(self, symptom: Symptom) -> Site | None:
        return self._blocks.site(symptom)

    def _by_rounding(self, of_reference: bool, symptom: Symptom) -> Site | None:
        """Either side of a comparison may be the one that rounds badly."""
        sites = self._rounding_of_reference if of_reference else self._rounding
        if not sites.can_round:
            return None
        exact, (own, other) = sites.exact(symptom.args), (symptom.output, symptom.expected)
        if of_reference and other:
            own, other = other, own
        gap = symptom.widest(own, other) / _NARROWED if other else None
        is_cure = symptom.passes(exact) if gap is None else symptom.widest(exact, other) < gap
        if not is_cure or not self._is_right_nearby(symptom, gap):
            return None
        element = symptom.worst_element(own, other or exact)
        result, truth = element.of(own), element.of(exact)
        if self.objective.factory == "worst_error":  # Here the last bits are what was asked for.
            return sites.site(symptom, element, result, 0.0)
        is_slight = abs(result - truth) <= _LAST_BITS * abs(truth)
        return None if is_slight else sites.site(symptom, element, result, _LEAST_SHARE)

    def _is_right_nearby(self, symptom: Symptom, gap: float | None) -> bool:
        has_loops = self._program.uses("while") or self._program.uses("scan")
        if not has_loops or dtype_of_copy(self.objective.reference) is not None:
            return True

        def is_right(args: list[Array]) -> bool:
            exact = self._rounding.exact(args)
            if gap is None:
                return symptom.passes(exact)
            return symptom.widest(exact, self._rounding_of_reference.exact(args)) < gap

        return all(is_right(symptom.nearby(attempt)) for attempt in range(_NEIGHBOURS))

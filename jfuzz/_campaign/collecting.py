"""Reads a state on the host: hands its suspects to a casebook, and sums it up as a `Result`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jfuzz._campaign import health
from jfuzz._core.sharding import host_copy, host_view
from jfuzz._core.types import take
from jfuzz._engine import goals, suspects
from jfuzz._engine.loop import State
from jfuzz._findings.casebook import Casebook, Suspect
from jfuzz._results.result import Approach, Lineage, Result
from jfuzz.domains._space import region_of

_LOCATED_SEEDS = 16  # Locating costs far more than confirming.
_APPROACHES = 8


class Collector:
    def __init__(
        self, casebook: Casebook, state: State, domain: Any, most_findings: float = math.inf
    ) -> None:
        self.casebook, self.engine, self.most_findings = (
            casebook,
            casebook.examiner.engine,
            most_findings,
        )
        self.domain = domain
        self.seeds, self.regions = take(
            host_copy((state.inputs, state.regions)), slice(self.engine.n_seeds)
        )
        self.failed_at_start = np.zeros(self.engine.n_seeds, bool)
        self.earlier_executions = 0  # Of a campaign that went on with another state.

    @property
    def has_enough(self) -> bool:
        return len(self.casebook.findings) >= self.most_findings

    def executions(self, state: State) -> int:
        return self.earlier_executions + int(state.step) * self.engine.batch_size

    def _suspect(self, code: Any, seed: int, objective: int, execution: int) -> Suspect:
        region = region_of(self.regions, seed)
        return Suspect(code, region, take(self.seeds, seed), seed, objective, execution)

    def examine_seeds(self, state: State) -> None:
        """A seed that fails as given is a finding too."""
        located = np.zeros(len(self.engine.objectives), int)
        for seed, objective in np.argwhere(np.asarray(state.failed_at_start)).tolist():
            suspect = self._suspect(take(self.regions.home, seed), seed, objective, 0)
            locate = located[objective] < _LOCATED_SEEDS and not self.has_enough
            if self.casebook.examine(suspect, locate, is_failure=False):
                self.failed_at_start[seed] = True
                located[objective] += 1

    def examine_suspects(self, state: State) -> suspects.Suspects:
        """Returns the suspects with the examined slots freed."""
        status, waiting, labels = host_copy(
            (state.suspects.status, state.suspects.waiting, state.suspects.label)
        )
        per_seed = self.engine.per_seed or 1
        rows = np.flatnonzero(status == suspects.WAITING).tolist()
        rows.sort(key=lambda row: labels[row, 2:].tolist())
        for seed in np.flatnonzero(waiting):
            first = suspects.FAULT_SLOTS + seed * per_seed
            rows += range(first, first + waiting[seed])
        codes = take(host_view(state.suspects.code), rows)
        confirmed: dict[tuple[int, ...], bool] = {}
        for place, row in enumerate(rows):
            seed, objective, step, lane = label = tuple(labels[row].tolist())
            is_fault = row < suspects.FAULT_SLOTS
            if is_fault and self.has_enough:
                continue
            if label not in confirmed:
                execution = self.earlier_executions + step * self.engine.batch_size + lane + 1
                suspect = self._suspect(take(codes, place), seed, objective, execution)
                # Without margins there are no signatures, and only the seeds tell faults apart.
                few = len(self.casebook.failures) < _LOCATED_SEEDS and not self.engine.guide
                locate = (is_fault or few) and not self.has_enough
                confirmed[label] = self.casebook.examine(
                    suspect, locate, not self.failed_at_start[seed]
                )
            if is_fault:
                status[row] = suspects.KNOWN if confirmed[label] else suspects.EMPTY
        return state.suspects._replace(
            status=status, waiting=np.zeros_like(waiting), wanted=self.wanted()
        )

    def wanted(self) -> np.ndarray:
        wanted = np.where(self.failed_at_start, 0, self.engine.per_seed or 1).astype(np.int32)
        for seed, examples in self.casebook.failures.items():
            wanted[seed] = max(wanted[seed] - len(examples), 0)
        return wanted

    def result(self, state: State, stop_reason: str) -> Result:
        casebook, engine = self.casebook, self.engine
        failures = casebook.stacked_failures(self.seeds)
        warnings = health.check(
            engine, state, self.seeds, self.failed_at_start, casebook.unconfirmed
        )
        return Result(
            findings=list(casebook.findings),
            failures=failures,
            failed_seeds=np.isin(np.arange(engine.n_seeds), failures.seed_index),
            failed_at_start=self.failed_at_start.copy(),
            executions=self.executions(state),
            seconds=0.0,
            compile_seconds=0.0,
            warnings=warnings,
            unconfirmed=casebook.unconfirmed,
            stop_reason=stop_reason,
            function=engine.target.name,
            objectives=tuple(objective.name for objective in engine.objectives),
            domain=repr(self.domain),
            strategy=engine.strategy.name,
            corpus=state.corpus and self._lineage(state.corpus),
            corpus_size=int(state.corpus.admitted) if state.corpus else 0,
            approaches=self._approaches(state),
            seeds_of_failures=take(self.seeds, failures.seed_index),
        )

    def _lineage(self, corpus: Any) -> Lineage:
        fields = (
            corpus.coverage,
            corpus.points.ancestor,
            corpus.parent,
            corpus.points.seed_index,
            corpus.step,
        )
        coverage, number, parent, seed, step = take(host_copy(fields), slice(int(corpus.size)))
        rows = np.unique(number, return_index=True)[1]
        return take(
            Lineage(coverage, number, parent, seed, step.astype(np.int64) * self.engine.batch_size),
            rows,
        )

    def _approaches(self, state: State) -> tuple[Approach, ...]:
        """The hazards whose margin fell the most, the harmful ones before the others."""
        guide, steps = self.engine.guide, int(state.step)
        if not guide or not steps:
            return ()
        history = np.array(state.goals.history)
        ends = np.minimum(np.floor(2 ** (np.arange(goals.HISTORY) / 2) + 1e-6), steps)
        written = np.isfinite(history).any(1)
        executions = (
            self.earlier_executions + ends[written].astype(np.int64) * self.engine.batch_size
        )
        ranked = []
        for watch, name, margins in zip(guide.watches, guide.names, history[written].T):
            known = margins < 1e30
            if (
                name
                and known.any()
                and (watch is None or watch.hazard.harmful or margins[known][0] > 0)
            ):
                site = watch.node.origin.site(watch.node.name) if watch else None
                rank = (
                    bool(watch and not watch.hazard.harmful),
                    margins[-1] / max(margins[known][0], 1e-30),
                )
                ranked.append((rank, Approach(name, site, executions[known], margins[known])))
        return tuple(
            approach for _, approach in sorted(ranked, key=lambda pair: pair[0])[:_APPROACHES]
        )

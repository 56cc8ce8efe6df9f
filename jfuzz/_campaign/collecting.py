"""Reads a state on the host: hands its suspects to a log, and sums it up as a `Result`."""

from __future__ import annotations

import itertools
import math

import numpy as np

from jfuzz._campaign import checks
from jfuzz._campaign.compiled import CompiledEngine
from jfuzz._campaign.finding_log import FindingLog, Suspect
from jfuzz._campaign.timeline import Timeline
from jfuzz._core.clock import Clock
from jfuzz._core.codes import Points, region_of
from jfuzz._core.examples import shape_in_words
from jfuzz._core.sharding import host_copy, host_view
from jfuzz._core.types import Array, take
from jfuzz._engine import goals, suspects
from jfuzz._engine.corpus import Corpus
from jfuzz._engine.engine import origins_of
from jfuzz._engine.execute import Origins
from jfuzz._engine.state import State
from jfuzz._results import health
from jfuzz._results.result import Approach, Lineage, Result, Tried

_LOCATED_SEEDS = 16  # Locating costs far more than confirming.
_APPROACHES = 8


class Collector:
    def __init__(
        self,
        compiled: CompiledEngine,
        state: State,
        arrays: list[Array],
        clock: Clock,
        most_findings: float = math.inf,
    ) -> None:
        self.compiled, self.engine, self.most_findings = compiled, compiled.engine, most_findings
        self.log = FindingLog(compiled, arrays, clock)
        self.domain = self.engine.space.domain
        self.failed_at_start = np.zeros(len(state.failed_at_start), bool)
        self.origins = take(host_view(origins_of(state)), slice(len(self.failed_at_start)))
        self.seeds, self.regions = self.origins.inputs, self.origins.regions
        self.examples = compiled.motion.example(self.seeds)  # The seeds without moving params.
        self.are_given = np.ones_like(self.failed_at_start)  # The others were drawn or resized.
        self.one_seed_suffices = False  # Whether only the first seed that fails is located.
        self.timeline = Timeline([[0, 0, state.width]])
        self.warnings: dict[str, list[str]] = {}  # By the check that gave them.
        self._unexamined = {"seeds": 0, "suspects": 0}

    @property
    def has_enough(self) -> bool:
        return len(self.log.findings) >= self.most_findings

    def origin(self, seed: int) -> Origins:
        inputs, baselines = take((self.seeds, self.origins.baselines), slice(seed, seed + 1))
        return Origins(inputs, region_of(self.regions, np.array([seed])), baselines)

    def suspect(self, point: Points, objective: int, execution: int) -> Suspect:
        seed = int(point.seed_index)
        return Suspect(point.code, self.origin(seed), seed, objective, execution)

    @property
    def is_over(self) -> bool:
        """Never before a first finding, so that a search which failed can't seem clean."""
        findings = self.log.findings
        return bool(findings) and self.log.clock.is_over(len(findings))

    def examine_seeds(self, state: State) -> None:
        """A seed that fails as given is a finding too."""
        located = np.zeros(len(self.engine.objectives), int)
        failing = np.argwhere(np.asarray(state.failed_at_start)).tolist()
        for place, (seed, objective) in enumerate(failing):
            if self.is_over:
                self._unexamined["seeds"] = len(failing) - place
                return
            suspect = Suspect(take(self.regions.home, seed), self.origin(seed), seed, objective, 0)
            most = 1 if self.one_seed_suffices else _LOCATED_SEEDS
            locate = located[objective] < most and not self.has_enough
            if self.log.examine(suspect, locate, is_failure=not self.are_given[seed]):
                self.failed_at_start[seed] = True
                located[objective] += 1

    def examine_suspects(self, state: State) -> suspects.Suspects:
        """Returns the suspects with the examined slots freed."""
        _, labels, signatures, status, waiting, _ = host_copy(state.suspects._replace(code=None))  # type: ignore[arg-type]
        per_seed = self.engine.per_seed or 1
        rows = np.flatnonzero(status == suspects.WAITING).tolist()
        rows.sort(key=lambda row: labels[row, 2:].tolist())
        for seed in np.flatnonzero(waiting):
            first = suspects.FAULT_SLOTS + seed * per_seed
            rows += range(first, first + waiting[seed])
        codes = take(host_view(state.suspects.code), rows)
        confirmed: dict[tuple[int, ...], bool] = {}
        left: list[int] = []
        for place, row in enumerate(rows):
            if self.is_over:
                left = rows[place:]
                break
            seed, objective, step, lane = label = tuple(labels[row].tolist())
            is_fault = row < suspects.FAULT_SLOTS
            if is_fault and self.has_enough:
                continue
            if label not in confirmed:
                when = self.timeline.executions(step) + lane + 1
                kind = objective, when, self._hazard(signatures[row], objective) if is_fault else ""
                suspect = Suspect(take(codes, place), self.origin(seed), seed, *kind)
                # Without margins there are no signatures, and only the seeds tell faults apart.
                few = len(self.log.failures) < _LOCATED_SEEDS and not self.engine.guide
                name = self.engine.objectives[objective].name
                is_first = all(finding.objective != name for finding in self.log.findings)
                locate = (is_fault or few or is_first) and not self.has_enough
                confirmed[label] = self.log.examine(suspect, locate, not self.failed_at_start[seed])
            if is_fault:
                status[row] = suspects.KNOWN if confirmed[label] else suspects.EMPTY
        wanted = self.wanted()
        left = [row for row in left if row < suspects.FAULT_SLOTS or wanted[labels[row, 0]]]
        self._unexamined["suspects"] = len({*map(tuple, labels[left].tolist())})
        seeds_left = labels[[row for row in left if row >= suspects.FAULT_SLOTS], 0]
        waiting = np.where(np.isin(np.arange(len(waiting)), seeds_left), waiting, 0)
        return state.suspects._replace(status=status, waiting=waiting, wanted=wanted)

    def _hazard(self, filed_as: np.uint32, objective: int) -> str:
        guide = self.engine.guide
        number = guide and goals.hazard_in(guide.table, suspects.signature_in(filed_as, objective))
        watch = guide.hazards.watches[number] if guide and isinstance(number, int) else None
        return "{}:{}".format(*watch.node.origin.location) if watch else ""

    def wanted(self) -> np.ndarray:
        wanted = np.where(self.failed_at_start, 0, self.engine.per_seed or 1).astype(np.int32)
        for seed, examples in self.log.failures.items():
            wanted[seed] = max(wanted[seed] - len(examples), 0)
        return wanted

    def result(self, state: State, stop_reason: str) -> Result:
        log, engine = self.log, self.engine
        failures, their_params = log.stacked_failures(self.examples)
        failed_as_given = self.failed_at_start & self.are_given
        executions = self.timeline.executions(int(state.step)) - self.compiled.unrun(state)
        own_executions = executions - self.timeline.stages[0][1]
        warnings = [
            *checks.tested_nothing(
                engine, state, own_executions, {f.objective for f in log.findings}
            ),
            *checks.of_setup(engine, self.seeds),
            *checks.of_search(engine, state, own_executions),
            *checks.endless_loop(engine, state, self.compiled.unrun(state)),
            *health.seeds_fail(
                failed_as_given & any(o.expects_passing_seeds for o in engine.objectives)
            ),
            *([health.unconfirmed(log.unconfirmed)] if log.has_open_doubts else []),
            *health.unexamined(sum(self._unexamined.values())),
            *log.examiner.unchecked(log.arrays, take(self.examples, 0)),
            *itertools.chain(*self.warnings.values()),
        ]
        return Result(
            findings=list(log.findings),
            failures=failures,
            failed_seeds=np.isin(np.arange(len(self.failed_at_start)), list(log.failures)),
            failed_at_start=failed_as_given,
            executions=executions,
            seconds=0.0,
            compile_seconds=0.0,
            warnings=warnings,
            unconfirmed=log.unconfirmed,
            stop_reason=stop_reason,
            function=engine.target.name,
            objectives=tuple(objective.name for objective in engine.objectives),
            domain=repr(self.domain),
            strategy=engine.strategy.name,
            corpus=state.corpus and self._lineage(state.corpus),
            corpus_size=int(state.corpus.admitted) if state.corpus else 0,
            approaches=self._approaches(state),
            seeds_of_failures=take(self.examples, failures.seed_index),
            params_of_failures=their_params,
            shapes=(Tried(shape_in_words(take(self.examples, 0)), executions, len(log.failures)),),
        )

    def _lineage(self, corpus: Corpus) -> Lineage:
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
            Lineage(coverage, number, parent, seed, self.timeline.of_steps(step)),
            rows,
        )

    def _approaches(self, state: State) -> tuple[Approach, ...]:
        """The hazards whose margin fell the most, the harmful ones before the others."""
        guide, steps = self.engine.guide, int(state.step)
        if not (guide and state.goals and steps):
            return ()
        history = np.array(state.goals.history)
        ends = np.minimum(np.floor(2 ** (np.arange(goals.HISTORY) / 2) + 1e-6), steps)
        written = np.isfinite(history).any(1)
        executions = self.timeline.of_steps(ends[written])
        ranked = []
        for watch, name, margins in zip(
            guide.hazards.watches, guide.hazards.names, history[written].T
        ):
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

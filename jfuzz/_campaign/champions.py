"""Makes a finding of the largest error that a search for `worst_error` has reached."""

from __future__ import annotations

import copy
from collections.abc import Iterator

import numpy as np

from jfuzz._campaign.collecting import Collector
from jfuzz._core import compiling
from jfuzz._core.clock import must_hurry
from jfuzz._core.codes import Points
from jfuzz._core.sharding import host_view
from jfuzz._core.types import take
from jfuzz._engine.state import State
from jfuzz._findings.confirm import Confirmer
from jfuzz._findings.examiner import Examiner, Suspect
from jfuzz._findings.locate import Locator
from jfuzz.objectives._accuracy import Accuracy

_MOST_SEEDS = _MOST_WALKERS = 64  # That are measured alone.
_BATCH_SLACK = 1 - 1e-6  # The last bits of an error may differ between a batch and one example.


def examine_champions(collector: Collector, state: State) -> None:
    """A batch may round otherwise than one example does, so the finalists are measured alone."""
    casebook, objective = collector.casebook, collector.compiled.motion.objectives[0]
    if not isinstance(objective, Accuracy):
        return
    usual, measure = casebook.examiner, compiling.jit(objective.rough_error)
    measuring, best = _judging(usual, objective.at_least(0)), None
    # A search may go on with an earlier one's finding.
    bar = max((finding.error or 0.0 for finding in casebook.findings), default=-1.0)
    with casebook.clock.allowance():
        for suspect in _finalists(collector, state):
            if trial := measuring.confirm(casebook.arrays, suspect):
                error = np.inf if trial.raised else float(measure(trial))
                best, bar = (suspect, error) if error > bar else (best, bar)
            if best and must_hurry():
                break
    if best is None:
        return
    casebook.findings, casebook.failures = [], {}
    origin = best.origin._replace(baselines=[np.full(1, bar * _BATCH_SLACK, np.float32)])
    casebook.examiner = _judging(usual, objective.at_least(bar))
    try:
        casebook.examine(best._replace(origin=origin), locate=True)
    finally:
        casebook.examiner = usual


def _judging(examiner: Examiner, objective: Accuracy) -> Examiner:
    other, target = copy.copy(examiner), examiner.motion.target
    has_loops = examiner.engine.probe.full_program.uses("while")
    other.confirmer = Confirmer(target, [objective], has_loops)
    other.locator = Locator(target, [objective])
    return other


def _finalists(collector: Collector, state: State) -> Iterator[Suspect]:
    """The champion first, then the others' and the seeds, which no lane need have run as given."""
    assert state.goals and collector.engine.guide
    executions = collector.timeline.executions(int(state.step))

    def suspects(points: Points, rows: np.ndarray, when: int) -> Iterator[Suspect]:
        for row in rows.tolist():
            code, seed, _ = take(points, row)
            yield Suspect(code, collector.origin(int(seed)), int(seed), 0, when)

    goals, numbers = host_view(state.goals), np.arange(len(collector.failed_at_start))
    order = np.argsort(~collector.engine.guide.table.own, kind="stable")
    crowned = order[np.isfinite(goals.distance[order])]
    yield from suspects(goals.champion, crowned[:1], executions)
    yield from suspects(Points(collector.regions.home, numbers, numbers), numbers[:_MOST_SEEDS], 0)
    yield from suspects(goals.champion, crowned[1:_MOST_WALKERS], executions)
    if executions:
        lanes = host_view(state.lanes)
        yield from suspects(lanes.point, np.argsort(lanes.distance)[:_MOST_WALKERS], executions)

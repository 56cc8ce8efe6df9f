"""A last look at some of a search's inputs, for what the search itself can't see.

The search runs the function with its margins tapped, and at first unoptimised, so it rounds
otherwise than the user's own `jit` does. And some checks are too dear to make at every step.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from jfuzz._campaign.collecting import Collector
from jfuzz._campaign.compiled import CompiledEngine
from jfuzz._campaign.finding_log import Suspect
from jfuzz._core.clock import must_hurry
from jfuzz._core.codes import Points
from jfuzz._core.examples import stacked
from jfuzz._core.sharding import host_copy, host_view
from jfuzz._core.types import is_float, take
from jfuzz._engine.state import State
from jfuzz._engine.walkers import Walker
from jfuzz._findings.examine import Examiner, identity
from jfuzz._jaxpr.analyses.decisions import decides_after
from jfuzz._jaxpr.analyses.survey import Watch
from jfuzz._jaxpr.primitives.hazards import BY_PRIMITIVE
from jfuzz._jaxpr.program import Node
from jfuzz._locate.non_finite import hidden_nan_site

_BATCH = 32  # Inputs under the user's own `vmap`.
_MOST_BATCHES = 8
_AUDITED_SHARE = 1 / 16  # Of the executions, but at least one batch.
_MOST_TRIED = 32  # For a hidden NaN: of the champions, and again of the last step's lanes.
_MOST_FOLLOWED_UP = 8
_ROW_PARTNERS = 4
_MOST_FINALISTS = 64  # Of the seeds, and of the walkers.


class Audit(enum.Enum):
    """How some inputs of a search are to run again, as the user runs them."""

    NONE = enum.auto()
    ALONE = enum.auto()
    IN_BATCHES_TOO = enum.auto()


def applies(compiled: CompiledEngine) -> bool:
    """A host function always runs as it is, and the largest error is measured alone anyway."""
    is_climbed = compiled.motion.objectives[0].with_any_size()
    counts_loops = compiled.engine.probe.counts_loops.any()
    return not (compiled.examiner.is_hosted or counts_loops or is_climbed)


def _is_batchable(compiled: CompiledEngine) -> bool:
    probe = compiled.engine.probe
    is_special = probe.as_traced.may_raise or probe.as_traced.runs_alone
    return not (probe.unbatchable or is_special or compiled.motion.moves)


def prepare(collector: Collector, in_batches: bool) -> None:
    """Compiles in another thread what `as_the_user_runs_it` will need."""
    if not _is_batchable(collector.compiled):
        return
    log, size, x = collector.log, _size(collector), take(collector.examples, 0)
    confirmer = log.examiner.confirmer(x)
    xs, ys, baselines = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct((size, *a.shape), a.dtype),
        (x, collector.engine.probe.shapes.output, collector.engine.probe.baseline_shapes),
    )
    if in_batches:
        confirmer.prepare_batch(log.arrays, x, xs)
    for number, baseline in enumerate(baselines):
        confirmer.prepare_judge(number, log.arrays, x, xs, ys, baseline)


def _size(collector: Collector) -> int:
    return min(_BATCH, collector.compiled.sizes.chunk)


def as_the_user_runs_it(collector: Collector, state: State, in_batches: bool) -> None:
    """Runs every seed and the most promising inputs alone under `jit`, and under `jit(vmap)`."""
    log, engine = collector.log, collector.engine
    executions = collector.timeline.executions(int(state.step))
    size = _size(collector)
    batches = int(np.clip(executions * _AUDITED_SHARE // size, 1, _MOST_BATCHES))
    seeds = [collector.suspect(point, 0, 0) for point in _rows(_homes(collector))]
    mutants = itertools.islice(
        _promising(state), max(batches * size - len(seeds) % size, 0) if executions else 0
    )
    doubted = [s for kind, own in log.doubted.items() if kind not in log.confirmed for s in own]
    pool = [*seeds, *doubted, *(collector.suspect(point, 0, executions) for point in mutants)]
    pool = [
        s
        for s in pool
        if not collector.failed_at_start[s.seed_index] and s.seed_index not in log.failures
    ]
    for start in range(0, len(pool), size):
        if collector.has_enough or collector.is_over or log.clock.interrupted:
            return
        if _is_batchable(collector.compiled):
            _audit_batch(
                collector, pool[start : start + size], size, in_batches or log.has_open_doubts
            )
        else:
            for suspect, number in itertools.product(
                pool[start : start + size], range(len(engine.objectives))
            ):
                _examine(collector, suspect._replace(objective=number))


def _audit_batch(
    collector: Collector, suspects: list[Suspect], size: int, in_batches: bool
) -> None:
    """All outputs are judged in one call, and only those that fail are confirmed."""
    log = collector.log
    confirmer = log.examiner.confirmer(take(collector.examples, 0))
    known = [(suspect, log.operands(suspect)[1]) for suspect in suspects]
    known = [pair for pair in known if confirmer.ends(log.arrays, pair[1])]
    if not known:
        return
    padded = [known[min(n, len(known) - 1)] for n in range(size)]
    xs = stacked([x for _, x in padded])
    baselines = take(collector.origins.baselines, np.array([s.seed_index for s, _ in padded]))
    alone = [confirmer.output(log.arrays, x) for _, x in known]
    outputs = {0: stacked([alone[min(n, len(known) - 1)] for n in range(size)])}
    if in_batches:
        outputs[size] = host_copy(confirmer.outputs_in_batch(log.arrays, xs))
    for (batch, ys), number in itertools.product(
        outputs.items(), range(len(collector.engine.objectives))
    ):
        _, (failed, _, _) = confirmer.judge_rows(number, log.arrays, xs, ys, baselines[number])
        for suspect, _ in itertools.compress(known, failed):
            suspect = suspect._replace(objective=number)
            # What is observed, such as a gradient, ran in a batch even beside outputs that didn't.
            if not _examine(collector, suspect) and (batch or not in_batches):
                _examine(collector, suspect._replace(batch=size))


def _examine(collector: Collector, suspect: Suspect) -> bool:
    log, seed = collector.log, suspect.seed_index
    if collector.has_enough or collector.is_over:
        return True
    if seed in log.failures or collector.failed_at_start[seed]:
        return True
    if failure := log.confirm(suspect):
        log.confirmed |= {(suspect.objective, suspect.hazard), (suspect.objective, "")}
        collector.failed_at_start[seed] = not suspect.execution
        is_given = not suspect.execution and collector.are_given[seed]
        log.take_in(suspect, failure, locate=True, is_failure=not is_given)
    return failure is not None


def _homes(collector: Collector) -> Points:
    numbers = np.arange(len(collector.failed_at_start))
    return Points(collector.regions.home, numbers, numbers)


def _rows(points: Points, rows: Iterable[int] | None = None) -> Iterator[Points]:
    return (take(points, int(n)) for n in (range(len(points.seed_index)) if rows is None else rows))


def _promising(state: State) -> Iterator[Points]:
    """The champions, and then the lanes, those that are nearest to their aims first."""
    lanes = host_view(state.lanes)
    if state.goals:
        goals = host_view(state.goals)
        crowned = np.flatnonzero(goals.distance < np.inf)
        yield from _rows(goals.champion, crowned[np.argsort(goals.distance[crowned])][:_BATCH])
    yield from (
        _rows(lanes.point, np.argsort(lanes.distance))
        if isinstance(lanes, Walker)
        else _rows(lanes)
    )


def _crossed(collector: Collector, state: State) -> Iterator[tuple[Watch, Points]]:
    """Each harmful hazard that a passing input crossed, with such an input."""
    if (guide := collector.engine.guide) and state.goals:
        goals = host_view(state.goals)
        for number, watch in enumerate(guide.hazards.watches):
            if watch and watch.hazard.harmful and goals.distance[number] == 0:
                yield watch, take(goals.champion, number)


def _largest(state: State) -> Iterator[Points]:
    """A few lanes, those with the largest floats first."""
    points = host_view(state.points)
    if points.code.floats is not None:
        sizes = np.abs(np.asarray(points.code.floats)).max(1, initial=0)
        yield from _rows(points, np.argsort(-sizes)[: _MOST_FOLLOWED_UP // 2])


def follow_up(collector: Collector, state: State) -> None:
    log, searched = collector.log, len(collector.engine.objectives)
    executions = collector.timeline.executions(int(state.step))
    ends = jax.tree.leaves((collector.regions.low.floats, collector.regions.high.floats))
    reach = max((float(np.abs(a).max(initial=0)) for a in ends), default=0.0)
    for number, objective in list(enumerate(log.examiner.objectives))[searched:]:
        points = [p for watch, p in _crossed(collector, state) if objective.leads_to(watch.hazard)]
        if objective.concerns(collector.engine.probe.as_traced, reach):
            points += [take(_homes(collector), 0), *_largest(state)]
        for point in points[:_MOST_FOLLOWED_UP]:
            if all(finding.objective != objective.name for finding in log.findings):
                home = collector.suspect(take(_homes(collector), int(point.seed_index)), number, 0)
                _ = _examine(collector, home) or _examine(
                    collector, collector.suspect(point, number, executions)
                )


def hidden_nans(collector: Collector, state: State) -> list[str]:
    """Tries the inputs that came closest to making a NaN, and some of the latest."""
    log, probe = collector.log, collector.engine.probe
    program = probe.full_program.keeping(jax.tree.leaves(probe.values.output))
    sources = {node for node in program.walk() if _may_make_nan(node)}
    lanes = np.unique(np.linspace(0, state.width - 1, _MOST_TRIED).astype(int))
    champions = []
    if (guide := collector.engine.guide) and state.goals:
        goals = host_view(state.goals)
        crossed = {
            w.node: n
            for n, w in enumerate(guide.hazards.watches)
            if w and w.hazard.harmful and goals.times_crossed[n]
        }
        sources &= crossed.keys()
        champions = [n for node, n in crossed.items() if node in sources][:_MOST_TRIED]
    if not decides_after(program, sources):
        return []
    champion_points = _rows(goals.champion, champions) if champions else ()
    for point in itertools.chain(champion_points, _rows(host_view(state.points), lanes)):
        arrays, x, _ = log.operands(collector.suspect(point, 0, 1))
        site = hidden_nan_site(log.examiner.case(arrays, x))
        if site and site.identity not in [identity(finding.site) for finding in log.findings]:
            return [
                f"hidden_nan: on some inputs {site} makes a NaN that reaches no output: "
                f"{site.chain[-1].result}. The result is finite, and may be wrong. "
                "objectives.hidden_nan() finds such an input."
            ]
    return []


def _may_make_nan(node: Node) -> bool:
    if not (node.outputs and is_float(node.outputs[0].aval)):
        return False
    return any(h.harmful and h.applies(node) for h in BY_PRIMITIVE.get(node.name, ()))


def mixed_rows(collector: Collector, state: State) -> list[str]:
    """For `batched=True`: pairs the first seed with the last, and with a few mutants."""
    log = collector.log
    if not collector.engine.target.batched or log.clock.interrupted:
        return []
    lanes = np.linspace(0, state.width - 1, _ROW_PARTNERS).astype(int)
    mutants = [
        log.operands(collector.suspect(p, 0, 1))[1] for p in _rows(host_view(state.points), lanes)
    ]
    examples = [take(collector.examples, 0), take(collector.examples, -1), *mutants]
    examples = [x for x in examples if log.examiner.confirmer(x).returns(log.arrays, x)]
    return collector.compiled.row_check.warnings(log.arrays, examples) if examples else []


def crown_the_largest(collector: Collector, state: State) -> None:
    """Makes a finding of the largest error, for an objective that climbs.

    A batch may round otherwise than one example does, so the finalists are measured alone.
    """
    log, executions = collector.log, collector.timeline.executions(int(state.step))
    if not (measuring := log.motion.objectives[0].with_any_size()):
        return
    usual, best = log.examiner, None
    log.examiner = Examiner(log.motion.target, [measuring], collector.engine.probe.as_traced, True)
    # The champion comes first, and then the seeds, which no lane need have run as given.
    mutants = [
        collector.suspect(p, 0, executions)
        for p in itertools.islice(_promising(state), _MOST_FINALISTS if executions else 0)
    ]
    seeds = [
        collector.suspect(p, 0, 0)
        for p in itertools.islice(_rows(_homes(collector)), _MOST_FINALISTS)
    ]
    # A search may go on with an earlier one's finding.
    bar = max((finding.error or 0.0 for finding in log.findings), default=-1.0)
    try:
        with log.clock.allowance():
            for suspect in (*mutants[:1], *seeds, *mutants[1 : max(executions // 8, 1)]):
                if (failure := log.confirm(suspect)) and (
                    size := np.inf if failure.trial.raised else failure.size
                ) > bar:
                    best, bar = (suspect, failure), size
                if best and must_hurry():
                    break
        if best:
            log.findings, log.failures = [], {}
            log.take_in(*best, locate=True, is_failure=True)
    finally:
        log.examiner = usual

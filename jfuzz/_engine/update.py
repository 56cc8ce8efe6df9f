"""The third part of a step: keeps what failed, what came closer and what is novel."""

from __future__ import annotations

import functools

import numpy as np

from jfuzz._core.arrays import either, when
from jfuzz._core.codes import Points
from jfuzz._core.types import Array, namespace
from jfuzz._engine import attacks, corpus, goals, suspects, walkers
from jfuzz._engine.execute import Reading
from jfuzz._engine.lane import BuiltInSchedule, Standing
from jfuzz._engine.propose import Proposal
from jfuzz._engine.state import Info, Setup, State, Totals

_SAMPLED_LANES = 64  # Of a step, for a corpus that takes only a sample.
_KNOWN_FAULT_COST = 100.0  # In idle executions: this takes lanes away from solved goals.


def update(setup: Setup, state: State, proposal: Proposal, reading: Reading) -> tuple[State, Info]:
    points = proposal.points._replace(code=reading.code) if reading.code else proposal.points
    failed, finished = reading.failed.any(1), reading.fuel > 0
    file = functools.partial(_filed, setup, state, points, reading)
    filed = when(failed.any(), file, state.suspects)
    kept, novel = _admitted(setup, state, points, reading, finished & ~failed)
    lanes: Points | walkers.Walker = points
    learnt, attacked = None, state.attacks
    if reading.sensed and proposal.walker:
        lanes, learnt = _learnt(setup, state, proposal._replace(points=points), reading)
        if attacked:
            walker, slope = proposal.walker, reading.sensed.slope
            counts = walker.attacks & finished & (slope.level == walkers.AIMS - 1)
            distance = namespace(failed).where(counts, slope.distance, np.inf)
            begins = walker.attacks & (walker.stalled == 0)
            attacked = attacks.record(attacked, points.seed_index, begins, distance)

    varied = reading.varied.any() | (state.width == 1)
    info = Info(failed.sum(dtype=np.int32), novel, (~finished).sum(dtype=np.int32), varied)
    counts = zip(state.totals, (*info, reading.tested.sum(0)))
    totals = Totals(*(total + count.astype(np.float32) for total, count in counts))
    changed = {
        "lanes": lanes,
        "goals": learnt,
        "attacks": attacked,
        "corpus": kept,
        "suspects": filed,
    }
    return state._replace(step=state.step + 1, totals=totals, **changed), info  # type: ignore[arg-type]


def _filed(
    setup: Setup, state: State, points: Points, reading: Reading, filed: suspects.Suspects
) -> suspects.Suspects:
    signature = namespace(state.step).zeros(state.width, np.uint32)
    if state.goals and setup.table and reading.sensed:
        signature = goals.signatures(state.goals, setup.table, reading.sensed.distances)
    if reading.signatures is not None:
        signature = np.where(reading.signatures, reading.signatures, signature)
    pick = setup.placement.pick
    return suspects.report(filed, pick, points, reading.failed, signature, state.step)


def _admitted(
    setup: Setup, state: State, points: Points, reading: Reading, usable: Array
) -> tuple[corpus.Corpus | None, Array]:
    """The corpus, and how many mutants were novel."""
    none, measured = namespace(usable).int32(0), reading.coverage
    if not (state.corpus and measured):
        return None, none
    steer, pick = setup.strategy.threshold is None, setup.placement.pick
    if setup.strategy.admits_every == 1:
        counted = corpus.count_mutants(state.corpus, points.ancestor)
        return corpus.admit(counted, points, measured, usable, state.step, steer, pick)

    def admit(carry: tuple[corpus.Corpus, Array]) -> tuple[corpus.Corpus, Array]:
        lanes = np.arange(0, state.width, max(state.width // _SAMPLED_LANES, 1), dtype=np.int32)
        *sample, is_usable = pick((points, measured, usable.astype(np.uint8)), lanes)
        return corpus.admit(carry[0], sample[0], sample[1], is_usable > 0, state.step, steer)

    return when(state.step % setup.strategy.admits_every == 0, admit, (state.corpus, none))


def _learnt(
    setup: Setup, state: State, proposal: Proposal, reading: Reading
) -> tuple[walkers.Walker, goals.Goals]:
    assert reading.sensed and proposal.walker and state.goals
    xp, sensed, points = namespace(state.step), reading.sensed, proposal.points
    failed, finished = reading.failed.any(1), reading.fuel > 0
    # The last two stand for the mutators with negative numbers.
    by_gradient = xp.asarray([*setup.strategy.follows_gradient, False, False])[proposal.mutator]
    usable = finished & (by_gradient | ~failed)
    lanes = walkers.advance(proposal.walker, points, sensed.slope, by_gradient, usable)
    done = failed & walkers.arrived(lanes)
    lanes = lanes._replace(patience=xp.where(done, -1, lanes.patience))
    # With `per_seed`, a goal that leads to failures is wanted again for the other seeds.
    spent = either(done, _KNOWN_FAULT_COST * (-1 if setup.per_seed else 1), 1)
    learnt = goals.charge(state.goals, lanes.aims.goal[:, -1], spent)
    finished &= lanes.aims.goal[:, -1] >= 0  # A lane without an aim makes no champion.
    distances = xp.where(finished[:, None], sensed.distances, np.inf)
    pick = functools.partial(setup.placement.pick, points)
    learnt = goals.crown(learnt, pick, distances, sensed.crossed, ~failed, state.step)
    assert isinstance(setup.strategy.schedule, BuiltInSchedule) and setup.table
    standing = Standing(state.step, state.width, state.seeds, setup.layout, setup.table)
    stale = setup.strategy.schedule.stale(learnt, standing)
    return lanes, learnt if stale is None else goals.retire(learnt, stale)

"""The one host loop: it dispatches steps, and visits the state between them.

The host changes the state only at steps that the state itself decides, so timing can cut a search
short but never change it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NamedTuple

import numpy as np

from jfuzz._campaign import audit, resuming
from jfuzz._campaign.archive import Archive
from jfuzz._campaign.audit import Audit
from jfuzz._campaign.collecting import Collector
from jfuzz._campaign.compiled import CompiledEngine
from jfuzz._campaign.processes import Processes
from jfuzz._campaign.progress import Progress
from jfuzz._campaign.saving import Checkpoint, Saver
from jfuzz._campaign.timeline import Timeline
from jfuzz._core.clock import Clock
from jfuzz._core.sharding import host_copy
from jfuzz._core.types import Array, InputError, PyTree, namespace, take
from jfuzz._engine import suspects, sweeps
from jfuzz._engine.engine import has_suspects_due, visit_interval
from jfuzz._engine.lane import open_seeds
from jfuzz._engine.state import State
from jfuzz._results import storage
from jfuzz._results.result import Finding, Result

_DISPATCH_SECONDS = 0.2  # So that the bar moves, and Ctrl-C is answered.
_FIRST_SECOND_LOOK = 16  # The step. Later ones are at each power of two.
_HEAD_START = 0.5  # Of the executions before some code is needed. It is compiled from then on.
_SWEPT_PER_STEP = 4  # Executions of a sweep that take no longer than one of a step does.
_LIKELY_CLEAN = 2048  # Executions. Most faults show well before, and need no audit.
_MOST_STEPS = 2**31 - 1
_LEADERS_FIELDS = "seconds", "compile_seconds", "warnings"


Preparation = Callable[[State, list[Array]], None]


class Budget(NamedTuple):
    """The limit of time is the clock's."""

    executions: float = math.inf
    findings: float = math.inf
    ends_at_failing_seed: bool = False
    spare: float = 0.0  # The clock's seconds that it leaves for other campaigns.
    audit: Audit = Audit.NONE


class Pace(NamedTuple):
    """What clocks and signals decide. Each field is the greatest of any process's."""

    stride: int
    interrupted: bool
    out_of_time: bool
    saves: bool
    checkpoint_due: bool


class Campaign:
    """Making one runs the seeds. `arrays` are the parameters, already on their devices."""

    def __init__(
        self,
        compiled: CompiledEngine,
        key: Array,
        seeds: PyTree,
        arrays: list[Array],
        budget: Budget,
        clock: Clock,
        progress: Progress,
    ) -> None:
        self.compiled, self.engine, self.arrays = compiled, compiled.engine, arrays
        self.budget, self.clock, self.progress = budget, clock, progress
        self.processes = Processes(self.engine.placement)
        own_arrays = self.engine.placement.for_this_process(arrays)
        self._audits = budget.audit is not Audit.NONE and audit.applies(compiled)
        self._audits_batches = budget.audit is Audit.IN_BATCHES_TOO
        state = budget.ends_at_failing_seed and compiled.start_at_failure(key, seeds, own_arrays)
        if not state:
            compiled.prepare_start(seeds, own_arrays)
            if self._audits:  # A finding needs this too.
                compiled.examiner.confirmer(x := take(seeds, 0)).prepare(own_arrays, x)
            state = compiled.start(key, compiled.motion.joined(seeds), own_arrays)
        self.state = state
        self.collector = Collector(compiled, state, own_arrays, clock, budget.findings)
        self.collector.one_seed_suffices = budget.ends_at_failing_seed
        self.log = self.collector.log
        self.log.on_finding = self._on_finding
        self.archive: Archive | None = None
        is_wanted = self.engine.strategy.archive is not False
        if state.corpus and state.corpus.covered is None and is_wanted:
            self.archive = Archive(state.corpus)
        self.saver = Saver()
        # What is saved of its result. Only a campaign that is all of a search saves its state too.
        self.whole: Callable[[Result], Result] | None = None
        self.proved_in, self.stop_reason = "", "interrupted"
        self.announces = True  # Whether findings are shown as they come.
        self.notes: dict[str, str] = {}
        self.earlier_seconds = self.earlier_compile_seconds = 0.0
        self._has_started = self._is_ending = False
        self._prepared: set[Preparation] = set()

    @property
    def executions(self) -> int:
        return self.collector.timeline.executions(int(self.state.step))

    @property
    def _stepped(self) -> int:
        """The executions but for those of sweeps. The stages follow these."""
        return self.executions - self.collector.timeline.swept

    @property
    def _seconds_left(self) -> float:
        return self.clock.seconds_left - self.budget.spare

    def identity(self) -> dict[str, object]:
        return resuming.identity(self.collector)

    def run(self) -> Result:
        self.search()
        return self.finish()

    def search(self) -> str:
        """Until the budget is used up. With a larger one it can go on. Returns why it stopped."""
        try:
            self.stop_reason = self._search()
        except BaseException:
            self._close()  # Python would wait for the archive's process when it exits.
            raise
        return self.stop_reason

    def _close(self) -> None:
        if self.archive:
            self.archive.neighbours.close()

    def _search(self) -> str:
        with catching_interrupts(self.clock):
            if not self._has_started:
                self.collector.examine_seeds(self.state)
                self._reopen_seeds()
            self._has_started, self._is_ending = True, False
            pace = self._agreed_pace(1)
            while not (reason := self._stop_reason(pace)):
                if self._is_sweeping:
                    self._sweep(stride := pace.stride)
                else:
                    stride = self._advance(pace.stride)
                    self._visit()
                self.progress.update(self.executions, len(self.log.findings))
                pace = self._agreed_pace(stride)
                if pace.checkpoint_due:
                    self._save_checkpoint()
            if pace.saves and not self.proved_in:
                # Before the last look at the suspects, which a resumed search repeats on time.
                self._save_checkpoint()
            self.state = self.state._replace(suspects=self.collector.examine_suspects(self.state))
        return reason

    def finish(self) -> Result:
        collector, state = self.collector, self.state
        self._close()
        with catching_interrupts(self.clock):
            audit.crown_the_largest(collector, state)
            is_settled = self.proved_in or collector.has_enough or self._has_bad_seed
            if not (self.clock.interrupted or is_settled):
                if self._audits:
                    audit.as_the_user_runs_it(collector, state, self._audits_batches)
                audit.follow_up(collector, state)
                collector.warnings["nans"] = audit.hidden_nans(collector, state)
            collector.warnings["rows"] = audit.mixed_rows(collector, state)
        self._save(self.stop_reason)
        result = self.result(self.stop_reason)
        own = {name: getattr(result, name) for name in _LEADERS_FIELDS}
        return dataclasses.replace(result, **self.processes.exchange(own)[0])

    @property
    def _has_bad_seed(self) -> bool:
        return self.budget.ends_at_failing_seed and bool(self.collector.failed_at_start.any())

    def _agreed_pace(self, stride: int) -> Pace:
        saves, late, due = bool(self.saver.store), self._seconds_left <= 0, self.saver.is_due
        verdicts = len(self.log.findings), self.log.unconfirmed
        own = Pace(stride, self.clock.interrupted, late, saves, due)
        rows = self.processes.gather([*verdicts, *own])
        if (rows[:, :2] != verdicts).any():
            raise RuntimeError(
                "The processes disagree on whether an input fails, so their hardware or versions "
                "differ, or the function isn't deterministic. A saved campaign can be resumed."
            )
        return Pace(*rows[:, 2:].max(0).tolist())

    def _stop_reason(self, pace: Pace) -> str | None:
        if self.proved_in:
            return "proved"
        if self.collector.has_enough or self._has_bad_seed:
            return "max_findings"
        if self.engine.per_seed and not np.asarray(self.state.suspects.wanted).any():
            return "seeds_done"
        if pace.interrupted:
            return "interrupted"
        least = 1 if self._is_sweeping else self._stage()[0]
        if self.executions + least > self.budget.executions or int(self.state.step) >= _MOST_STEPS:
            return "max_executions"
        return "max_seconds" if pace.out_of_time else None

    def _stage(self) -> tuple[int, bool, float]:
        """The lanes for the next step, whether they are fused, and until how many executions."""
        sizes, left = self.compiled.sizes, self.budget.executions - self.executions
        lanes, is_fused, end = sizes.stage(self._stepped)
        if lanes <= left:
            return lanes, is_fused, end
        # The budget ends within a step. On the host, narrower ones use up the rest.
        if not self._is_on_host:
            return self.state.width, True, math.inf
        if sizes.starts_fused:
            return sizes.first, True, math.inf
        rest = min(int(left), sizes.widest_on_host)
        return max(rest // sizes.first, 1) * sizes.first, False, math.inf

    @property
    def _is_on_host(self) -> bool:
        return namespace(self.state.step) is np

    def _enter_stage(self) -> float:
        """Widens or fuses the search if that is due. Returns the executions at the next change."""
        (lanes, is_fused, end), sizes = self._stage(), self.compiled.sizes
        self.compiled.ripen(self._stepped)
        if is_fused and (self._is_on_host or lanes != self.state.width):
            self.progress.doing("compiling")
            try:
                self.state = self.compiled.fused(self.state, self.arrays, lanes)
            except InputError:  # It doesn't fit in memory, where the host's smaller batches do.
                if sizes.starts_fused or not self._is_on_host:
                    raise
                self.compiled.sizes = sizes._replace(last_from=math.inf)
                return self._enter_stage()
        elif not is_fused:
            self._note_last_whole_step(lanes)
            self.state = self.state if lanes == self.state.width else self.state.with_width(lanes)
        self.progress.doing("")
        self.collector.timeline.change_width(int(self.state.step), self.state.width)
        return min(end, self._compile_ahead())

    def _compile_ahead(self) -> float:
        """Compiles beside the search what it will need. Returns when to be asked again."""
        compiled, stepped = self.compiled, self._stepped
        needed_at: dict[Preparation, float] = {
            compiled.prepare_optimised: compiled.sizes.hasty_until,
            compiled.prepare_sweeps: self._sweeps_from,
        }
        if self._is_on_host and self._sweeps_from > compiled.sizes.last_from:
            needed_at[compiled.prepare_last_stage] = compiled.sizes.last_from
        if self._audits:
            needed_at[self._prepare_audit] = min(_LIKELY_CLEAN, self.budget.executions - 1)
        changes = [math.inf]
        for prepare, executions in needed_at.items():
            begins = _HEAD_START * executions
            if begins <= stepped < executions < self.budget.executions:
                if prepare not in self._prepared:
                    prepare(self.state, self.arrays)
                self._prepared.add(prepare)
            changes += [begins, executions]
        return min(change for change in changes if change > stepped)

    def _prepare_audit(self, state: State, arrays: list[Array]) -> None:
        audit.prepare(self.collector, self._audits_batches)

    def _note_last_whole_step(self, next_lanes: int) -> None:
        """A resumed search goes on from here, so that it takes the path of an unbroken one."""
        if self.saver.store and next_lanes != self.compiled.sizes.stage(self._stepped)[0]:
            self._save_checkpoint()
            self._is_ending = True

    def _advance(self, stride: int) -> int:
        """One dispatch. Returns how many steps the next should take."""
        narrow, end, step = self.state.width, self._enter_stage(), int(self.state.step)
        stride = max(stride * narrow // self.state.width, 1)
        steps = min(stride, (self.budget.executions - self.executions) / self.state.width)
        steps = math.ceil(min(int(steps), (end - self._stepped) / self.state.width))
        until = min(step + steps, 1 << step.bit_length(), _MOST_STEPS)
        if self._sweeps_from <= self._stepped:
            interval = int(visit_interval(np.int32(step + 1)))
            until = min(until, (step // interval + 1) * interval)
        started = self.clock.seconds
        limit = self.archive.due_at if self.archive else math.inf
        self.state = self.compiled.advance(self.state, self.arrays, until, limit)
        done = int(self.state.step) - step  # This waits for the device, so it comes first.
        step_seconds = max(self.clock.seconds - started, 1e-9) / done
        seconds = min(_DISPATCH_SECONDS, self._seconds_left)
        return min(max(int(seconds / step_seconds), 1), _MOST_STEPS)

    def _visit(self) -> None:
        state, step = self.state, int(self.state.step)
        slots = state.suspects._replace(code=None, label=None, signature=None)  # type: ignore[arg-type]
        if has_suspects_due(host_copy(slots), np.int32(step)):
            self.state = state._replace(suspects=self.collector.examine_suspects(state))
            self._reopen_seeds()
        if step >= _FIRST_SECOND_LOOK and step.bit_count() == 1:
            audit.follow_up(self.collector, state)
            # Two faults can share a signature, so the known ones get another look now and then.
            status = np.array(self.state.suspects.status)
            status[status == suspects.KNOWN] = suspects.EMPTY
            self.state = self.state._replace(suspects=self.state.suspects._replace(status=status))
        if self.archive and state.corpus and int(state.corpus.admitted) >= self.archive.due_at:
            corpus = self.archive.exchange(
                host_copy(state.corpus), lambda known: self.processes.gather(known)[0] > 0
            )
            self.state = self.state._replace(corpus=corpus)
        interval = int(visit_interval(np.int32(step)))
        if self._sweeps_from <= self._stepped and step % interval == 0:
            if self.compiled.sweeper.is_due(state):
                swept = sweeps.PER_GUIDED_EXECUTION * interval * state.width
                self.collector.timeline.sweeps_until = self.executions + swept

    @property
    def _sweeps_from(self) -> float:
        """The fewest executions in steps. A sweep can't tell faults apart, so the first ends it."""
        has_failed = self.log.findings or self.log.unconfirmed or self.state.totals.failed
        if has_failed or not self.compiled.may_sweep:
            return math.inf
        return self.compiled.sweeper.patience

    @property
    def _is_sweeping(self) -> bool:
        return self.executions < self.collector.timeline.sweeps_until

    def _sweep(self, stride: int) -> None:
        """One dispatch. An execution's number decides its batch and lane, wherever a run stops."""
        timeline, start = self.collector.timeline, self.executions
        lanes = self.compiled.swept_lanes(self.state)
        end, first = int(min(timeline.sweeps_until, self.budget.executions)), start // lanes
        most = math.ceil(_SWEPT_PER_STEP * stride * self.state.width / lanes)
        batches = min(math.ceil(end / lanes) - first, most)
        swept = self.compiled.sweep(self.state, self.arrays, first, batches)
        before_last = (first + swept.batches - 1) * lanes
        end = min(end, before_last + lanes)
        timeline.add_swept(int(self.state.step), end - start)
        totals = self.state.totals
        totals = totals._replace(cut_off=totals.cut_off + np.asarray(swept.cut_off))
        self.state = self.state._replace(totals=totals)
        if failures := np.argwhere(np.asarray(swept.failed)[: end - before_last]).tolist():
            lane, objective = failures[0]
            point = take(host_copy(swept.points), lane)
            suspect = self.collector.suspect(point, objective, before_last + lane + 1)
            self.log.examine(suspect, locate=True, is_failure=True)
            timeline.sweeps_until = 0
            self._reopen_seeds()

    def _reopen_seeds(self) -> None:
        """Takes lanes away from seeds that fail as given, or that gave their `per_seed`."""
        wanted = self.collector.wanted()
        is_open = wanted > 0 if self.engine.per_seed else ~self.collector.failed_at_start
        self.state = self.state._replace(
            seeds=open_seeds(is_open), suspects=self.state.suspects._replace(wanted=wanted)
        )

    def result(self, reason: str) -> Result:
        result = self.collector.result(self.state, reason)
        return dataclasses.replace(
            result,
            seconds=self.earlier_seconds + self.clock.seconds,
            compile_seconds=self.earlier_compile_seconds + self.clock.compile_seconds,
            warnings=[*result.warnings, *self.notes.values(), *self.saver.warnings],
            proved_in=self.proved_in,
            corpus_size=result.corpus_size - (self.archive.dropped if self.archive else 0),
        )

    def _on_finding(self, finding: Finding, is_shrunk: bool) -> None:
        self._save("interrupted")
        if self.announces and not is_shrunk:
            self.progress.found(finding)
        self.progress.doing("" if is_shrunk else "shrinking")

    def _save(self, reason: str, checkpoint: Callable[[], Checkpoint] | None = None) -> None:
        whole = self.whole or (lambda result: result)
        self.saver.save(lambda: whole(self.result(reason)), checkpoint)

    def _save_checkpoint(self) -> None:
        """All processes call it, though only one has a store: they gather the state together."""
        if self.whole:
            self._save("interrupted")
        elif not self._is_ending:
            state = host_copy(resuming.changing(self.state))
            archived = self.archive.to_arrays if self.archive else list
            self._save(
                "interrupted", lambda: resuming.checkpoint(self.collector, state, archived())
            )

    def resume(self, path: str | os.PathLike[str]) -> None:
        """Takes over the findings in `path`, and its state if that fits."""
        resuming.require_same(storage.load_identity(path), self.identity(), path)
        saved = storage.load(path, like=take(self.collector.examples, 0))
        self.log.take_over(saved)
        self.earlier_seconds, self.earlier_compile_seconds = saved.seconds, saved.compile_seconds
        try:
            checkpoint = storage.load_checkpoint(path)
        except InputError:  # The result is whole, and it holds all that the user needs.
            return self._restart(saved, "the checkpoint can't be read")
        if not checkpoint:
            return
        if not (restored := resuming.restored(self.collector, self.state, *checkpoint)):
            reason = "the strategy, corpus size or version differs from the saved one"
            return self._restart(saved, reason)
        self.state, archived = restored
        if self.archive and archived:
            self.archive.restore(archived)

    def _restart(self, saved: Result, reason: str) -> None:
        self.collector.timeline = Timeline([[0, saved.executions, self.state.width]])
        self.log.unconfirmed = saved.unconfirmed
        self.state = self.state._replace(key=self.state.key + np.uint32(saved.executions % 2**32))
        self.notes["search_restarted"] = (
            f"search_restarted: {reason}. The findings and counts carry over, and the search "
            "starts again from the seeds."
        )


@contextlib.contextmanager
def catching_interrupts(clock: Clock) -> Iterator[None]:
    """The first Ctrl-C waits for the dispatch, whose donated state would be lost."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return

    def handle(number: int, frame: FrameType | None) -> None:
        if clock.interrupted:
            previous(number, frame)
        clock.interrupt()

    signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)

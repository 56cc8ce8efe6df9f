"""The host loop of `run`: dispatches steps, and visits the state between them.

The host changes the state only at steps that the state itself decides, so timing can cut a search
short but never change it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jfuzz._campaign import resuming
from jfuzz._campaign.archive import Archive
from jfuzz._campaign.collecting import Collector
from jfuzz._campaign.dispatch import Dispatcher
from jfuzz._campaign.processes import Processes
from jfuzz._campaign.progress import Progress
from jfuzz._core.sharding import host_copy
from jfuzz._core.types import PyTree, take
from jfuzz._engine import suspects
from jfuzz._engine.loop import State, visit_interval
from jfuzz._findings.casebook import Casebook
from jfuzz._results import storage
from jfuzz._results.result import Finding, Result
from jfuzz.schedules._base import Seeds

_DISPATCH_SECONDS = 0.2
_CHECKPOINT_SECONDS = 2.0
_MOST_STEPS = 2**31 - 1
_LEADERS_FIELDS = "seconds", "compile_seconds", "warnings"


class Budget(NamedTuple):
    executions: float
    seconds: float
    findings: float


class Pace(NamedTuple):
    """What clocks and signals decide. Each field is the greatest of any process's."""

    stride: int
    interrupted: bool
    out_of_time: bool
    saves: bool
    checkpoint_due: bool


class Campaign:
    def __init__(
        self,
        dispatcher: Dispatcher,
        state: State,
        arrays: list[Any],
        domain: PyTree,
        budget: Budget,
        progress: Progress,
        feature_names: tuple[str, ...] | None = None,
    ) -> None:
        self.dispatcher, self.engine, self.state = dispatcher, dispatcher.engine, state
        self.arrays, self.budget, self.progress = arrays, budget, progress
        self.processes = Processes(self.engine.placement)
        own_arrays = self.engine.placement.for_this_process(arrays)
        self.casebook = Casebook(dispatcher.examiner, own_arrays, feature_names, self._on_finding)
        self.collector = Collector(self.casebook, self.state, domain, budget.findings)
        self.archive: Archive | None = None
        by_distance = self.state.corpus and self.state.corpus.covered is None
        if by_distance and self.engine.strategy.archive is not False:
            self.archive = Archive(
                self.state.corpus, bool(self.engine.strategy.archive), progress.doing
            )
        self.store: storage.Store | None = None
        self.notes: dict[str, str] = {}
        self.earlier_seconds = self.earlier_compile_seconds = 0.0
        self.interrupted = False
        self.started = self.next_checkpoint = time.perf_counter()
        self.compiled_before = self._compile_seconds()

    def run(self) -> Result:
        with self._catching_interrupts():
            self.collector.examine_seeds(self.state)
            self._reopen_seeds()
            pace = self._agreed_pace(1)
            while not (reason := self._stop_reason(pace)):
                stride = self._advance(pace.stride)
                self._visit()
                self.progress.update(
                    self.collector.executions(self.state), len(self.casebook.findings)
                )
                pace = self._agreed_pace(stride)
                if pace.checkpoint_due:
                    self._save_checkpoint()
            if pace.saves:
                # Before the last look at the suspects, which a resumed search repeats on time.
                self._save_checkpoint()
            self.collector.examine_suspects(self.state)
            self._save(reason=reason)
            result = self.result(reason)
            own = {name: getattr(result, name) for name in _LEADERS_FIELDS}
            return dataclasses.replace(result, **self.processes.exchange(own)[0])

    def _agreed_pace(self, stride: int) -> Pace:
        saves, late = bool(self.store), self._seconds() >= self.budget.seconds
        due = saves and time.perf_counter() >= self.next_checkpoint
        verdicts = len(self.casebook.findings), self.casebook.unconfirmed
        rows = self.processes.gather([*verdicts, *Pace(stride, self.interrupted, late, saves, due)])
        if (rows[:, :2] != verdicts).any():
            raise RuntimeError(
                "The processes disagree on whether an input fails, so their hardware or versions "
                "differ, or the function isn't deterministic. A saved campaign can be resumed."
            )
        return Pace(*rows[:, 2:].max(0).tolist())

    def _stop_reason(self, pace: Pace) -> str | None:
        if self.collector.has_enough:
            return "max_findings"
        if self.engine.per_seed and not np.any(self.state.suspects.wanted):
            return "seeds_done"
        if pace.interrupted:
            return "interrupted"
        if int(self.state.step) >= self._last_step():
            return "max_executions"
        return "max_seconds" if pace.out_of_time else None

    def _last_step(self) -> int:
        executions = self.budget.executions - self.collector.earlier_executions
        return int(min(executions / self.engine.batch_size, _MOST_STEPS))

    def _advance(self, stride: int) -> int:
        """One dispatch. Returns how many steps the next should take."""
        step = int(self.state.step)
        if not self.dispatcher.is_ready(step):
            self.progress.doing("compiling")
            self.dispatcher.prepare(step)
        self.progress.doing("")
        until = min(step + stride, 1 << step.bit_length(), self._last_step())
        limit = self.archive.due_at if self.archive else _MOST_STEPS
        started = time.perf_counter()
        self.state = self.dispatcher.advance(self.state, self.arrays, step, until, limit)
        per_step = (int(self.state.step) - step) / (time.perf_counter() - started)
        seconds = min(_DISPATCH_SECONDS, self.budget.seconds - self._seconds())
        return min(max(int(per_step * seconds), 1), _MOST_STEPS)

    def _visit(self) -> None:
        step = int(self.state.step)
        if step % visit_interval(step) == 0:
            status = np.array(self.state.suspects.status)
            if (status == suspects.WAITING).any() or np.any(
                np.asarray(self.state.suspects.waiting)
            ):
                self.state = self.state._replace(
                    suspects=self.collector.examine_suspects(self.state)
                )
                self._reopen_seeds()
        if step >= 16 and step & (step - 1) == 0:
            # Two faults can share a signature, so the known ones get another look now and then.
            status = np.array(self.state.suspects.status)
            status[status == suspects.KNOWN] = suspects.EMPTY
            self.state = self.state._replace(suspects=self.state.suspects._replace(status=status))
        if self.archive and int(self.state.corpus.admitted) >= self.archive.due_at:
            corpus = self.archive.exchange(
                host_copy(self.state.corpus), lambda known: self.processes.gather(known)[0] > 0
            )
            self.state = self.dispatcher.placed(self.state._replace(corpus=corpus))

    def _reopen_seeds(self) -> None:
        """Takes lanes away from seeds that fail as given, or that gave their `per_seed`."""
        wanted = self.collector.wanted()
        is_open = wanted > 0 if self.engine.per_seed else ~self.collector.failed_at_start
        is_open |= ~is_open.any()
        order = np.int32(np.argsort(~is_open, kind="stable"))
        self.state = self.state._replace(
            seeds=Seeds(*jax.device_put((is_open, order, np.int32(is_open.sum())))),
            suspects=self.state.suspects._replace(wanted=wanted),
        )

    def _compile_seconds(self) -> float:
        warm_up = self.archive.neighbours.warm_up_seconds if self.archive else 0.0
        return self.dispatcher.compile_seconds + warm_up

    def _seconds(self) -> float:
        return time.perf_counter() - self.started - (self._compile_seconds() - self.compiled_before)

    def result(self, reason: str) -> Result:
        result = self.collector.result(self.state, reason)
        return dataclasses.replace(
            result,
            seconds=self.earlier_seconds + self._seconds(),
            compile_seconds=self.earlier_compile_seconds + self._compile_seconds(),
            warnings=[*result.warnings, *(f"{name}: {text}" for name, text in self.notes.items())],
            corpus_size=result.corpus_size - (self.archive.dropped if self.archive else 0),
        )

    def _on_finding(self, finding: Finding, is_shrunk: bool) -> None:
        from jfuzz._results.report.outline import title_of  # Not needed at `import jfuzz`.

        self._save()
        if not is_shrunk:
            self.progress.say(f"found {title_of(finding)}")
        self.progress.doing("" if is_shrunk else "shrinking")

    def _save(self, reason: str = "interrupted", state: State | None = None) -> None:
        if not self.store:
            return
        try:
            self.notes.pop("not_saved", None)
            self.store.save_result(self.result(reason))
            if state:
                self.store.save_checkpoint(*self._checkpoint(state))
        except OSError as error:
            self.note_not_saved(self.store.path, error)

    def _save_checkpoint(self) -> None:
        started = time.perf_counter()
        self._save(state=host_copy(resuming.changing(self.state)))
        now = time.perf_counter()
        self.next_checkpoint = now + max(_CHECKPOINT_SECONDS, 20 * (now - started))

    def note_not_saved(self, path: Any, error: OSError) -> None:
        self.notes["not_saved"] = (
            f"writing to {path} failed ({error.strerror or error}), so it lacks the latest "
            "results. The returned result is whole: keep its findings some other way."
        )

    def _checkpoint(self, state: State) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        parts = {
            "state": jax.tree.leaves(state),
            "archive": self.archive.to_arrays() if self.archive else [],
        }
        meta = {
            "layout": resuming.layout(self.collector, self.state),
            "earlier_executions": self.collector.earlier_executions,
            "unconfirmed": self.casebook.unconfirmed,
            "counts": {name: len(arrays) for name, arrays in parts.items()},
        }
        return meta, {
            f"{name}.{n}": a for name, arrays in parts.items() for n, a in enumerate(arrays)
        }

    def resume(self, path: Any) -> None:
        """Takes over the findings in `path`, and its state if that fits."""
        resuming.require_same(storage.load_identity(path), resuming.identity(self.collector), path)
        saved = storage.load(path, like=take(self.collector.seeds, 0))
        self.casebook.findings = list(saved.findings)
        inputs = host_copy(saved.failures.inputs)
        for row, seed in enumerate(saved.failures.seed_index.tolist()):
            self.casebook.failures.setdefault(seed, []).append(take(inputs, row))
        self.earlier_seconds, self.earlier_compile_seconds = saved.seconds, saved.compile_seconds
        checkpoint = storage.load_checkpoint(path)
        layout = resuming.layout(self.collector, self.state)
        if checkpoint and resuming.fits(checkpoint[0]["layout"], layout):
            meta, arrays = checkpoint
            parts = {
                name: [arrays[f"{name}.{n}"] for n in range(count)]
                for name, count in meta["counts"].items()
            }
            state, left_over = resuming.restored(self.state, parts["state"])
            self.state = self.dispatcher.placed(state)
            self.collector.earlier_executions = meta["earlier_executions"] + left_over
            self.casebook.unconfirmed = meta["unconfirmed"]
            if self.archive and parts["archive"]:
                self.archive.restore(parts["archive"])
        elif checkpoint:
            self.collector.earlier_executions = saved.executions
            self.casebook.unconfirmed = saved.unconfirmed
            self.state = self.state._replace(
                key=np.array(self.state.key) + np.uint32(saved.executions % 2**32)
            )
            self.notes["search_restarted"] = (
                "the strategy, corpus size or version differs from the saved one. The findings "
                "and counts carry over, and the search starts again from the seeds."
            )

    @contextlib.contextmanager
    def _catching_interrupts(self) -> Iterator[None]:
        """The first Ctrl-C waits for the dispatch, whose donated state would be lost."""
        previous = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or not callable(previous):
            yield
            return

        def handle(number: int, frame: Any) -> None:
            if self.interrupted:
                previous(number, frame)
            self.interrupted = True

        signal.signal(signal.SIGINT, handle)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)

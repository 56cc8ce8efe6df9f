"""Hands programs to workers, and reduces and confirms what they find."""

from __future__ import annotations

import argparse
import concurrent.futures
import dataclasses
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from tqdm import tqdm

from jfuzz._core.types import InputError
from jfuzz._jaxtest import inputs, scripts
from jfuzz._jaxtest.generate import generate, vocabulary
from jfuzz._jaxtest.programs import Case
from jfuzz._jaxtest.reduce import reduce
from jfuzz._jaxtest.summary import Record, Report, Summary
from jfuzz._jaxtest.worker import Fault, Worker


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags of `jfuzz compiler` that decide what is run."""

    programs: int
    first: int
    key: int
    workers: int
    timeout: float
    max_seconds: float | None
    operations: Sequence[str]
    preload: Sequence[str]


def command(args: argparse.Namespace) -> Summary:
    """Runs the campaign that the shell's flags ask for."""
    for name in ("programs", "workers", "timeout", "max_seconds"):
        if (value := getattr(args, name)) is not None and not 0 < value <= 1e6:
            flag = name.replace("_", "-")
            raise InputError(f"--{flag} must be above 0 and at most a million, not {value}.")
    if args.first < 0:
        raise InputError(f"Programs are numbered from 0, so --first can't be {args.first}.")
    vocabulary(args.operations)  # A wrong name is refused before a directory is made.
    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(Settings)}
    summary = Summary(given, args.save_to)
    hidden = None if args.progress is None else not args.progress
    with tqdm(
        desc="jfuzz", total=args.programs, unit=" programs", leave=False, disable=hidden
    ) as bar:

        def show(record: Record) -> None:
            if record.report and not bar.disable:
                bar.write(f"jfuzz: program {record.program}: {record.report.summary}", bar.fp)
            bar.update()

        _run(Settings(**given), summary, show)
    summary.save()
    return summary


def _run(settings: Settings, summary: Summary, on_record: Callable[[Record], None]) -> None:
    """Fills `summary`. On Ctrl-C it returns with what is done."""
    operations = vocabulary(settings.operations)
    numbers = iter(range(settings.first, settings.first + settings.programs))
    count = min(settings.workers, settings.programs)
    cache = tempfile.TemporaryDirectory(prefix="jfuzz-kernels-")
    workers = [Worker(settings.preload, settings.timeout, cache.name) for _ in range(count)]
    lock, start = threading.Lock(), time.monotonic()

    def work(worker: Worker, numbers: Iterator[int]) -> None:
        try:
            for number in numbers:
                if time.monotonic() - start > (settings.max_seconds or math.inf):
                    summary.stop_reason = "max_seconds"
                    return
                case = inputs.first_guess(generate(settings.key, number, operations))
                record = _examine(number, case, worker, settings)
                with lock:
                    summary.backends, summary.seconds = worker.backends, time.monotonic() - start
                    summary.add(record)
                    on_record(record)
        finally:
            worker.stop()

    with cache, concurrent.futures.ThreadPoolExecutor(count) as pool:
        try:
            jobs = [pool.submit(work, worker, numbers) for worker in workers]
            for job in concurrent.futures.as_completed(jobs):
                job.result()
            summary.stop_reason = summary.stop_reason or "programs"
        except KeyboardInterrupt:
            summary.stop_reason = "interrupted"
        finally:
            for worker in workers:
                worker.close()


def _examine(number: int, case: Case, worker: Worker, settings: Settings) -> Record:
    start = time.monotonic()
    outcome = worker.run(case)
    report = _report(number, outcome.fault, worker, settings) if outcome.fault else None
    checks = [f"{check} ({backend})" for check, backend in outcome.stages[1:]]
    return Record(number, outcome.finite, checks, round(time.monotonic() - start, 3), report)


def _report(number: int, found: Fault, worker: Worker, settings: Settings) -> Report:
    # A busy machine can look like a hang, and a full one like a crash: those must happen twice.
    repeats = found.kind == "mismatch" or found.is_like(worker.run(found.case).fault)
    fault = reduce(found, worker) if repeats else found
    script, original = (
        scripts.script(f, settings.preload, settings.timeout) for f in (fault, found)
    )
    return Report(
        program=number,
        kind=fault.kind,
        check=fault.check,
        backend=fault.backend,
        summary=scripts.summary(fault),
        operations=fault.case.program.operations(),
        operations_before=len(found.case.program.operations()),
        source=fault.case.program.source(),
        tolerance=fault.mismatch.tolerance if fault.mismatch else None,
        confirmed=repeats and _fails_alone(script, fault, settings.timeout),
        log=fault.log,
        script=script,
        original=original,
    )


def _fails_alone(script: str, fault: Fault, timeout: float) -> bool:
    """Whether the script, in a new interpreter, fails in the way that the worker did."""
    environment = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    try:
        done = subprocess.run(
            [sys.executable, "-c", script],
            env=environment, capture_output=True, text=True, errors="replace",
            timeout=timeout + 120,
        )  # fmt: skip
    except subprocess.TimeoutExpired:
        return fault.kind == "hang"
    if fault.kind == "crash":
        return done.returncode != 0 and "Traceback" not in done.stderr
    sign = {"mismatch": "AssertionError: (", "hang": "Timeout ("}.get(fault.kind)
    return done.returncode != 0 and (sign or fault.message.partition(":")[0]) in done.stderr

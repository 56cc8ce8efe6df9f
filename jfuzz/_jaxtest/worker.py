"""The process in which programs run, so that the campaign outlives a crash or a hang."""

from __future__ import annotations

import dataclasses
import faulthandler
import multiprocessing
import os
import pathlib
import signal
import tempfile
import traceback
from collections.abc import Sequence
from typing import Any

import jax

from jfuzz._core.types import InputError
from jfuzz._frontends.imports import import_module
from jfuzz._jaxtest import checks, inputs
from jfuzz._jaxtest.programs import LANES, Case, Mismatch

OP_BY_OP = ("op_by_op", "cpu")  # The stage before the checks, in which inputs are found.
_SECONDS_TO_START = 300
_LOG_TAIL = 6000  # Characters that a report keeps.
# Compiled kernels stay in memory, about 12 MB for each program.
_REQUESTS_PER_PROCESS = 150


@dataclasses.dataclass(frozen=True)
class Fault:
    kind: str  # "mismatch", "error", "crash" or "hang"
    check: str
    backend: str
    case: Case
    mismatch: Mismatch | None = None
    message: str = ""  # One line.
    log: str = ""

    def is_like(self, other: Fault | None) -> bool:
        """Whether reducing has kept to the same fault. An error must keep its type."""
        return other is not None and self._identity() == other._identity()

    def _identity(self) -> tuple[str, ...]:
        return self.kind, self.check, self.backend, self.message.partition(":")[0]


@dataclasses.dataclass
class Outcome:
    finite: bool = False
    stages: list[tuple[str, str]] = dataclasses.field(default_factory=list)  # Those begun.
    fault: Fault | None = None
    values: list[dict[str, Any]] | None = None  # Of each statement in each lane, if asked for.


class Worker:
    """Starts its process when needed, and again after that has died."""

    def __init__(self, preload: Sequence[str], timeout: float, cache: str) -> None:
        self.preload, self.timeout, self.cache = preload, timeout, cache
        self.process: Any = None
        self.backends: list[str] = []
        self.closed = False

    def start(self) -> None:
        if self.closed:
            raise KeyboardInterrupt
        context: Any = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
        context.set_forkserver_preload([__name__])  # A restart needn't import JAX again.
        self.connection, theirs = context.Pipe()
        descriptor, self.log_path = tempfile.mkstemp(prefix="jfuzz-worker-")
        os.close(descriptor)
        given = theirs, self.log_path, self.preload, self.timeout, self.cache
        process = context.Process(target=_serve, args=given, daemon=True)
        process.start()
        self.process, self.requests = process, 0
        theirs.close()
        match self._receive(_SECONDS_TO_START):
            case "ready", backends:
                self.backends = backends
            case "refused", message:
                self.stop()
                raise InputError(message)
            case _:
                raise InputError(f"A worker process couldn't start:\n{self.stop()}")

    def stop(self) -> str:
        """Ends the process, and returns the last of what it printed."""
        if self.process is None:
            return ""
        self.process.kill()
        self.process.join()
        self.connection.close()
        self.process, log = None, pathlib.Path(self.log_path)
        text = log.read_text(errors="replace")
        log.unlink()
        return text[-_LOG_TAIL:]

    def close(self) -> None:
        """May be called from another thread, whose `run` then raises KeyboardInterrupt."""
        self.closed = True
        if process := self.process:
            process.kill()

    def run(self, case: Case, only: tuple[str, str] | None = None, values: bool = False) -> Outcome:
        """Finds inputs and runs every check; or runs `only` one, on the case's own inputs."""
        if self.process is not None and self.requests >= _REQUESTS_PER_PROCESS:
            self.stop()
        if self.process is None:
            self.start()
        self.requests += 1
        outcome, stage = Outcome(), OP_BY_OP
        try:
            self.connection.send((case, only, values))
        except OSError:
            pass  # It has died, which the next read shows.
        while True:
            match self._receive(self.timeout):
                case "finite", (case, computed):
                    outcome.finite, outcome.values = True, computed
                case "begin", stage:
                    outcome.stages.append(stage)
                case "end", None:
                    return outcome
                case "end", (kind, details):
                    outcome.fault = Fault(kind, *stage, case, **details)
                    return outcome
                case kind, message:
                    outcome.fault = Fault(kind, *stage, case, message=message, log=self.stop())
                    return outcome

    def _receive(self, seconds: float) -> tuple[str, Any]:
        try:
            if self.connection.poll(seconds):
                return self.connection.recv()
        except (EOFError, OSError):
            if self.closed:
                raise KeyboardInterrupt from None
            self.process.join(5)
            code = self.process.exitcode or 0
            return "crash", signal.strsignal(-code) if code < 0 else f"Exit code {code}"
        return "hang", f"No answer in {seconds:g} s"


def _serve(
    connection: Any, log_path: str, preload: Sequence[str], timeout: float, cache: str
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The campaign ends its workers itself.
    with open(log_path, "ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    faulthandler.enable()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Workers share an accelerator.
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_default_matmul_precision", "highest")
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", cache)
    try:
        for module in preload:
            import_module(module)
    except InputError as error:
        connection.send(("refused", str(error)))
        return
    backends = [*dict.fromkeys(["cpu", jax.default_backend()])]
    jax.config.update("jax_default_device", jax.devices("cpu")[0])
    connection.send(("ready", backends))

    def say(*message: Any) -> None:
        # If the campaign is killed, nobody else will end a worker that hangs.
        faulthandler.dump_traceback_later(3 * timeout + 600, exit=True)
        connection.send(message)

    while True:
        faulthandler.cancel_dump_traceback_later()
        try:
            request = connection.recv()
        except EOFError:
            return
        say("begin", OP_BY_OP)
        try:
            mismatch = _examine(say, backends, *request)
            say("end", mismatch and ("mismatch", {"mismatch": mismatch}))
        except Exception as error:
            message = f"{type(error).__name__}: {error}".splitlines()[0][:300]
            say("end", ("error", {"message": message, "log": traceback.format_exc()[-_LOG_TAIL:]}))


def _examine(
    say: Any, backends: list[str], given: Case, only: tuple[str, str] | None, values: bool
) -> Mismatch | None:
    # The workers share the kernels of single primitives. Whole programs won't come again.
    usual = jax.config.values["jax_persistent_cache_min_compile_time_secs"]
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    try:
        case = (given if inputs.is_finite(given) else None) if only else inputs.search(given)
    finally:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", usual)
    if case is None:
        return None
    say("finite", (case, [inputs.values(case, lane) for lane in range(LANES)] if values else None))
    checker = checks.Checker(case)
    for stage in checks.plan(case, backends):
        if only in (None, stage):
            say("begin", stage)
            if mismatch := checker.check(*stage):
                return mismatch
    return None

"""Calls a function in other processes. Each has a pool to itself, so its death is one input's."""

from __future__ import annotations

import collections
import contextlib
import inspect
import os
import pathlib
import pickle
import signal
import sys
import sysconfig
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from types import ModuleType

import cloudpickle
import jax
from joblib.externals import loky

from jfuzz._core.clock import compiling_time
from jfuzz._core.types import InputError
from jfuzz._frontends.host import callee, faults
from jfuzz._frontends.host.function import HostFunction

Ending = tuple[object, faults.Fault | None]
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 10.0  # After the timeout, for a worker whose own timer has failed to end it.
_SERVER = "jfuzz_server"  # Where a worker keeps it, in `sys`.

# Lambdas are pickled by value, so a worker needn't import this module.
_install = lambda server: setattr(sys, _SERVER, pickle.loads(server))  # noqa: E731
_ask = lambda request: getattr(sys, _SERVER)(request)  # noqa: E731


class Workers:
    def __init__(self, function: HostFunction, called: callee.Callee) -> None:
        self.function, pickled = function, _packed(called, function.__name__)
        self._folder = tempfile.TemporaryDirectory(prefix="jfuzz-", ignore_cleanup_errors=True)
        logs = (pathlib.Path(self._folder.name, str(n)) for n in range(function.workers))
        self._workers = [_Worker(function, pickled, log) for log in logs]
        self._have_started = False

    def endings(
        self, requests: Sequence[callee.Request], stops: Callable[[], bool]
    ) -> list[Ending | None]:
        """None for those that were given up, or never begun, because `stops()`."""
        if not self._have_started:
            with compiling_time():  # Imports take seconds, which a short time limit can't spare.
                self._start(self._workers[: len(requests)])
        endings: list[Ending | None] = [None] * len(requests)
        waiting, jobs = collections.deque(enumerate(requests)), dict[_Worker, int]()
        while (waiting or jobs) and not stops():
            for worker in self._workers:
                if worker in jobs and (ending := worker.ending()):
                    endings[jobs.pop(worker)] = ending
                if worker not in jobs and waiting and worker.is_ready():
                    jobs[worker], request = waiting.popleft()
                    worker.begin(request)
            if waiting or jobs:
                busy = [w.task for w in self._workers if w.task and (waiting or w in jobs)]
                futures.wait(busy, _POLL_SECONDS, futures.FIRST_COMPLETED)
        for worker, number in jobs.items():
            if not (ending := worker.ending()):
                worker.stop()
            endings[number] = ending
        return endings

    def _start(self, workers: list[_Worker]) -> None:
        while not all([worker.is_ready() for worker in workers]):
            futures.wait([worker.task for worker in workers if worker.task], _POLL_SECONDS)
        self._have_started = True

    def close(self) -> None:
        with contextlib.ExitStack() as stack:  # All of them, though Ctrl-C may come again.
            stack.callback(self._folder.cleanup)
            for worker in self._workers:
                stack.callback(worker.stop)


class _Worker:
    """Its `task` is a call, or else the start of its process."""

    def __init__(self, function: HostFunction, pickled: bytes, log: pathlib.Path) -> None:
        self.function, self.log = function, log
        server = callee.Server(pickled, function.timeout, str(log), os.getpid())
        with _by_value([callee]):
            self._server = callee.pickled(server)
        self.task: futures.Future[tuple[bytes | str, callee.Raised | None]] | None = None
        self._pool: loky.ProcessPoolExecutor | None = None
        self._pid, self._began = 0, 0.0

    def is_ready(self) -> bool:
        """Starts the process if there is none."""
        if not self._pool:
            settings = {"JAX_ENABLE_X64": str(int(jax.enable_x64.value))}
            self._pool = loky.ProcessPoolExecutor(
                1, initializer=_install, initargs=(self._server,), env=settings
            )
            self.task = self._pool.submit(_ask, None)
        if self.task and self.task.done():
            task, self.task = self.task, None
            if error := task.exception():
                cause = str(error).partition("\n")[0]
                raise InputError(
                    f"A worker can't load {self.function.__name__} or its params "
                    f"({type(error).__name__}: {cause}). They must unpickle "
                    "in a new process: import what they need inside the function, or use workers=0."
                ) from error
            self._pid = int(task.result()[0])
        return not self.task

    def begin(self, request: callee.Request) -> None:
        assert self._pool
        try:
            self.task, self._began = self._pool.submit(_ask, request), time.perf_counter()
        except futures.BrokenExecutor:  # It died between calls, which is no fault of this input.
            self.stop()
            while not self.is_ready():
                time.sleep(_POLL_SECONDS)
            self.begin(request)

    def ending(self) -> Ending | None:
        """None while the call goes on."""
        assert self.task
        timeout = self.function.timeout
        if not self.task.done():
            if not timeout or time.perf_counter() < self._began + timeout + _GRACE_SECONDS:
                return None
            self.stop()
            return None, faults.of_hang("", timeout)
        task, self.task = self.task, None
        try:
            output, raised = task.result()
        except futures.BrokenExecutor as error:
            self.stop()
            return None, faults.of_death(self.log.read_text(errors="replace"), str(error), timeout)
        value = pickle.loads(output) if isinstance(output, bytes) else callee.Unsent(output)
        return value, raised and faults.of_exception(raised)

    def stop(self) -> None:
        pool, pid, self._pool, self._pid, self.task = self._pool, self._pid, None, 0, None
        if pool:
            pool.shutdown(kill_workers=True)
        if pid and sys.platform != "win32":
            with contextlib.suppress(OSError):  # Usually nothing else is in its group.
                os.killpg(pid, signal.SIGKILL)


@contextlib.contextmanager
def _by_value(modules: Iterable[ModuleType]) -> Iterator[None]:
    """In this block, a pickle holds what it needs from these modules, and doesn't import them."""
    with contextlib.ExitStack() as stack:
        for module in modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _packed(called: callee.Callee, name: str) -> bytes:
    """The function, and the globals of the user's modules that it can reach, as they are now."""
    own = _users_modules()
    importable = {name: module for name, module in own.items() if _can_be_imported(name)}
    with _by_value(module for name, module in own.items() if name not in importable):
        reached: set[str] = set()
        try:
            function = callee.pickled(tuple(called), reached)
        except Exception as error:
            raise InputError(
                f"{name} or its params can't be sent to a worker ({error}). Open libraries, files "
                "and connections inside the function or in a module that it imports, or use "
                "workers=0."
            ) from error
        # A script isn't run again, but it may import a module only for what that registers.
        for script in reached & (own.keys() - importable.keys() | {"__main__"}):
            held = vars(sys.modules[script]).values()
            reached |= {value.__name__ for value in held if isinstance(value, ModuleType)}
        modules: callee.Globals = {}
        while waiting := [n for n in importable if n in reached and n not in modules]:
            modules |= {n: _globals_of(importable[n], reached) for n in waiting}
    return pickle.dumps((modules, function))


def _globals_of(module: ModuleType, reached: set[str]) -> dict[str, bytes]:
    """One that can't be pickled stays as the worker's own import makes it."""
    public = {name: value for name, value in vars(module).items() if not name.startswith("__")}
    packs = {name: callee.pickled_if_possible(value, reached) for name, value in public.items()}
    return {name: pack for name, pack in packs.items() if pack}


def _users_modules() -> dict[str, ModuleType]:
    """Those that are neither Python's, nor installed, nor jfuzz's."""
    found, pythons = {}, sysconfig.get_path("stdlib")
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if isinstance(file, str) and file.endswith(".py") and module.__name__ == name:
            is_installed = "-packages" in file or file.startswith(pythons)
            if not is_installed and name.partition(".")[0] not in ("jfuzz", "__main__"):
                found[name] = module
    return found


def _can_be_imported(name: str) -> bool:
    """Not if it was loaded from a path, nor if importing it is what started this search."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == name:
            return False
    package = name.partition(".")[0]
    return any(finder.find_spec(package, None) for finder in sys.meta_path)

"""Makes one call, and tells how it ended.

Workers get this module by value. It imports neither jfuzz nor JAX, so that they restart quickly.
"""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import io
import itertools
import marshal
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

import cloudpickle
import numpy as np

Frames = tuple[tuple[str, int, str], ...]  # File, line and function, outermost first.
Raised = tuple[str, str, Frames, str]  # The exception's type, its message, frames and traceback.
Request = tuple[bool, tuple[object, ...], Mapping[str, object]]  # Whether params are spread, and x.
Globals = dict[str, dict[str, bytes]]  # By module and name, each pickled.
_WATCH_SECONDS = 0.5
_MOST_YIELDED = 100_000  # A generator may never end.


class Callee(NamedTuple):
    """The user's function, and the settings that they call it under."""

    fn: Callable[..., object]
    first: tuple[object, ...]  # The params, if there are any.
    errstate: Mapping[str, object]  # The arguments of `np.errstate`.


class Unsent:
    """Stands for an output that a worker could not pickle."""

    def __init__(self, name: str) -> None:
        self.name = name


def attempt(callee: Callee, request: Request) -> tuple[object, Raised | None]:
    """An interrupt or an exit is meant for the whole program, and so is not caught."""
    spreads, args, kwargs = request
    try:
        first: tuple[object, ...] = callee.first[0] if spreads else callee.first  # type: ignore[assignment]
        with np.errstate(**callee.errstate):  # type: ignore[arg-type]
            output = callee.fn(*first, *args, **kwargs)
            if isinstance(output, Iterator):  # A generator does its work only when it is read.
                items = list(itertools.islice(output, _MOST_YIELDED))
                output = items if len(items) < _MOST_YIELDED else (items, output)
        return output, None
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        return None, _described(error)


def _described(error: BaseException) -> Raised:
    """Its traceback starts at the user's function."""
    inner = error.__traceback__
    while inner and inner.tb_frame.f_code.co_filename == __file__:
        inner = inner.tb_next
    frames = tuple((f.filename, f.lineno or 0, f.name) for f in traceback.extract_tb(inner))
    report = traceback.TracebackException(type(error), error, inner)
    return type(error).__name__, str(report), frames, "".join(report.format())


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, modules: set[str]) -> None:
        super().__init__(file)
        self.modules = modules

    def reducer_override(self, thing: object) -> object:
        if isinstance(thing, CodeType):  # Cloudpickle would drop the name of its file.
            return marshal.loads, (marshal.dumps(thing),)
        if isinstance(thing, ModuleType):
            self.modules.add(thing.__name__)
        elif isinstance(thing, FunctionType | type):
            self.modules.add(thing.__module__)
        return super().reducer_override(thing)


def pickled(thing: object, modules: set[str] | None = None) -> bytes:
    """The names of the modules that it refers to are added to `modules`."""
    with io.BytesIO() as file:
        _Pickler(file, set() if modules is None else modules).dump(thing)
        return file.getvalue()


def pickled_if_possible(thing: object, modules: set[str] | None = None) -> bytes | None:
    try:
        return pickled(thing, modules)
    except Exception:  # A lock, a library or any `__reduce__` refuses in its own way.
        return None


class Server:
    """Answers requests in a worker. A fatal one leaves its frames in the file `log`."""

    def __init__(self, packed: bytes, timeout: float | None, log: str, parent: int) -> None:
        self.packed, self.timeout, self.log, self.parent = packed, timeout, log, parent

    def __call__(self, request: Request | None) -> tuple[bytes | str, Raised | None]:
        """The output, pickled; or the name of its type, if it can't be.

        Without a request it only gets ready, and gives its process's id.
        """
        if self.packed:
            detach(self.parent)
            (modules, callee), self.packed = pickle.loads(self.packed), b""
            _import_like_parent(modules)
            self.callee = Callee(*pickle.loads(callee))
            self.dump = os.open(self.log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        if request is None:
            return str(os.getpid()), None
        faulthandler.enable(self.dump, all_threads=False)
        if self.timeout:  # Its timer needs no GIL, so it also ends a hang in C.
            faulthandler.dump_traceback_later(self.timeout, exit=True, file=self.dump)
        try:
            output, raised = attempt(self.callee, request)
        except SystemExit as error:  # It would end only the worker, so it is one input's fault.
            output, raised = None, _described(error)
        finally:
            faulthandler.cancel_dump_traceback_later()
        return pickled_if_possible(output) or type(output).__name__, raised


def _import_like_parent(modules: Globals) -> None:
    """Imports the user's modules, and then sets the globals that differ in the user's process.

    The others stay the objects that the import made, which other code may hold too.
    """
    imported = [importlib.import_module(name) for name in modules]
    for module, values in zip(imported, modules.values()):
        own = vars(module)
        for name, value in values.items():
            if name not in own or pickled_if_possible(own[name]) != value:
                own[name] = pickle.loads(value)


def detach(parent: int) -> None:
    """Keeps a worker from Ctrl-C and from dumping cores, and ends it if its parent is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "win32":
        return
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.setpgrp()  # What the function starts can then be ended with it.

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_WATCH_SECONDS)
        with contextlib.suppress(OSError):
            os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()

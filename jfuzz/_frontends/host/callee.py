"""Makes one call, and tells how it ended.

Workers get this module by value. It imports neither jfuzz nor JAX, so that they restart quickly.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping

import cloudpickle
import numpy as np

Frames = tuple[tuple[str, int, str], ...]  # File, line and function, outermost first.
Raised = tuple[str, str, Frames, str]  # The exception's type, its message, frames and traceback.
Request = tuple[bool, tuple[object, ...], Mapping[str, object]]  # Whether params are spread, and x.
_WATCH_SECONDS = 0.5


def attempt(
    fn: Callable[..., object], first: tuple[object, ...], request: Request
) -> tuple[object, Raised | None]:
    """`first` holds the params, if there are any."""
    spreads, args, kwargs = request
    try:
        return fn(*(first[0] if spreads else first), *args, **kwargs), None  # type: ignore[misc]
    except (Exception, SystemExit) as error:
        inner = error.__traceback__ and error.__traceback__.tb_next
        frames = tuple((f.filename, f.lineno or 0, f.name) for f in traceback.extract_tb(inner))
        text = "".join(traceback.format_exception(type(error), error, inner))
        return None, (type(error).__name__, str(error), frames, text)


class Server:
    """Answers requests in a worker. A fatal one leaves its frames in the file `log`."""

    def __init__(self, pickled: bytes, timeout: float | None, log: str, parent: int) -> None:
        self.pickled, self.timeout, self.log, self.parent = pickled, timeout, log, parent

    def __call__(self, request: Request | None) -> tuple[bytes, Raised | None]:
        """The output, pickled. Without a request it only gets ready, and gives its process's id."""
        if self.pickled:
            _detach(self.parent)
            (self.fn, self.first), self.pickled = cloudpickle.loads(self.pickled), b""
            self.dump = os.open(self.log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        if request is None:
            return cloudpickle.dumps(os.getpid()), None
        faulthandler.enable(self.dump, all_threads=False)
        if self.timeout:  # Its timer needs no GIL, so it also ends a hang in C.
            faulthandler.dump_traceback_later(self.timeout, exit=True, file=self.dump)
        try:
            with np.errstate(all="ignore"):  # As in the search's own process.
                output, raised = attempt(self.fn, self.first, request)
        finally:
            faulthandler.cancel_dump_traceback_later()
        try:
            return cloudpickle.dumps(output), raised
        except Exception:  # Such as a generator, which holds no numbers to judge.
            return cloudpickle.dumps(None), raised


def _detach(parent: int) -> None:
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

"""How a call went wrong, from its exception or from what `faulthandler` wrote as it died."""

from __future__ import annotations

import re
import traceback
from typing import NamedTuple

from jfuzz._core.types import Site
from jfuzz._frontends.host import callee

TIMEOUT = "timeout"
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_EXIT_CODE = re.compile(r"exit codes of the workers are \{(\w+)\((-?\d+)\)")


class Fault(NamedTuple):
    kind: str  # The type of an exception, the name of a signal, "exit" or `TIMEOUT`.
    cause: str
    frames: callee.Frames
    traceback: str


def is_fatal(site: Site) -> bool:
    """Whether it is the site of a fault that took its process with it."""
    return bool(site.traceback) and not site.chain[0].result.startswith("raises ")


def of_exception(raised: callee.Raised) -> Fault:
    kind, message, frames, text = raised
    cause = f"raises {kind}: {message}" if message else f"raises {kind}"
    return Fault(kind, cause, frames, text)


def of_hang(dump: str, timeout: float) -> Fault:
    return _fatal(TIMEOUT, f"doesn't return within {timeout:g} s", dump)


def of_death(dump: str, report: str, timeout: float | None) -> Fault:
    """`report` is the pool's, which names the exit code."""
    if timeout and dump.startswith("Timeout"):
        return of_hang(dump, timeout)
    name, code = found.groups() if (found := _EXIT_CODE.search(report)) else ("", "unknown")
    if name.startswith("SIG"):
        return _fatal(name, f"kills its process with {name}", dump)
    return _fatal("exit", f"ends its process with exit code {code}", dump)


def _fatal(kind: str, cause: str, dump: str) -> Fault:
    frames: callee.Frames = ()
    for thread in dump.split("\n\n"):
        # The dump escapes what isn't ASCII, and lists the innermost frame first.
        own = [(_unescaped(file), int(line), name) for file, line, name in _FRAME.findall(thread)]
        files = [file for file, _, _ in own]
        if callee.__file__ in files and callee.attempt.__name__ in thread:
            frames = tuple(reversed(own[: files.index(callee.__file__)]))
    lines = traceback.format_list([(*frame, None) for frame in frames])
    text = "Traceback (most recent call last):\n" + "".join(lines) if lines else ""
    return Fault(kind, cause, frames, f"{text}The call {cause}.\n")


def _unescaped(name: str) -> str:
    escape = r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))"
    return re.sub(escape, lambda found: chr(int(found[found.lastindex or 0], 16)), name)

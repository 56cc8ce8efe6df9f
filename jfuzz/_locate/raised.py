"""The site of an error that a callback raised, and of a crash or a hang in a host function."""

from __future__ import annotations

import ast
import contextlib
import linecache
import logging
import re
import textwrap
from collections.abc import Iterator

from jfuzz._core.types import Frame, Operation, Site
from jfuzz._frontends.host.faults import TIMEOUT, Fault
from jfuzz._frontends.host.function import Function
from jfuzz._jaxpr import internals
from jfuzz._jaxpr.origins import installed_package, is_library
from jfuzz._jaxpr.program import RAISE_IF, Node
from jfuzz._locate.case import site_of

_FRAME = re.compile(r'^  File "(.*)", line (\d+), in .*\n', re.MULTILINE)
_EQUINOX = re.compile(r"_?EquinoxRuntimeError: (.*?)(?:\n+-{10,}.*)?", re.DOTALL)
LONGEST_MESSAGE = 600


def is_from_callback(error: Exception) -> bool:
    """The runtime puts the callback's traceback into an error of its own."""
    return "callback" in str(error).partition("\n")[0].lower() and bool(_FRAME.search(str(error)))


@contextlib.contextmanager
def unlogged() -> Iterator[None]:
    """JAX logs a traceback for each error in a callback. Here the report tells of it."""

    def keeps(record: logging.LogRecord) -> bool:
        return not record.exc_info

    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, internals.CALLBACK_LOGGERS):
            logger.addFilter(keeps)
            stack.callback(logger.removeFilter, keeps)
        yield


def site_of_error(error: Exception, raiser: Node | None, iteration: tuple[int, ...]) -> Site:
    """Without a `raiser`, it is the line in the callback."""
    if raiser and raiser.name == "check":
        message = textwrap.shorten(str(error), LONGEST_MESSAGE, placeholder=" ...")
        return site_of(raiser, f"raises the error: {message}", "", iteration=iteration)
    *_, file, line, message = _FRAME.split(str(error))
    equinox = _EQUINOX.fullmatch(message)
    message = textwrap.shorten(
        equinox[1] if equinox else message, LONGEST_MESSAGE, placeholder=" ..."
    )
    cause = f"raises the error: {message}" if equinox else f"raises {message}"
    if raiser is None:
        step = Operation("callback", file, int(line), False, (), cause)
        source = Frame.at(file, step.line).source
        return Site(step.primitive, file, step.line, source=source, chain=(step,))
    if equinox:  # Its own line is the same for every error.
        return site_of(raiser, cause, "", "error_if", iteration=iteration, library=None)
    name = raiser.params["callback"] if raiser.primitive is RAISE_IF else raiser.name
    return site_of(raiser, cause, "", name, iteration=iteration)


def site_of_fault(fault: Fault, fn: Function) -> Site:
    """The innermost line of the user's; or with none, the innermost line; or else `fn`'s first."""
    code = getattr(getattr(fn, "__wrapped__", fn), "__code__", None)
    start = Frame.at(code.co_filename, code.co_firstlineno) if code else Frame("<built-in>", 0, "")
    frames = [Frame.at(file, line) for file, line, _ in fault.frames] or [start]
    own = [f for f in frames if not (is_library(f.file) or installed_package(f.file))]
    named = own or frames
    at = (_loop_around(named) if fault.kind == TIMEOUT else None) or named[-1]
    cause = textwrap.shorten(fault.cause, LONGEST_MESSAGE, placeholder=" ...")
    return Site(
        fault.kind,
        at.file,
        at.line,
        source=at.source,
        chain=(Operation(fault.kind, at.file, at.line, False, (), cause),),
        stack=tuple(own),
        library=frames[-1] if own and frames[-1] not in own else None,
        traceback=fault.traceback,
    )


def _loop_around(frames: list[Frame]) -> Frame | None:
    """A loop is stopped at any of its lines, so only its head tells one hang from another."""
    for kind in (ast.While, ast.For):
        for frame in frames:
            if lines := _loops(kind, frame):
                return Frame.at(frame.file, min(lines))
    return None


def _loops(kind: type[ast.While | ast.For], frame: Frame) -> list[int]:
    """The first lines of those around the frame's, in its own function."""
    try:
        nodes = list(ast.walk(ast.parse("".join(linecache.getlines(frame.file)))))
    except SyntaxError:
        return []

    def around(*kinds: type[ast.stmt | ast.expr]) -> list[int]:
        spans = ((n.lineno, n.end_lineno or n.lineno) for n in nodes if isinstance(n, kinds))
        return [first for first, last in spans if first <= frame.line <= last]

    inside = max(around(ast.FunctionDef), default=0)
    return [line for line in around(kind) if line > inside]

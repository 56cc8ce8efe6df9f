"""The site of an error that a callback raised."""

from __future__ import annotations

import contextlib
import linecache
import logging
import re
import textwrap
from collections.abc import Iterator, Sequence

from jfuzz._core.types import Operation, Site
from jfuzz._findings.steps import site_of
from jfuzz._jaxpr.raising import Raiser

_LOGGERS = "jax._src.callback", "jax._src.debugging"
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
        for logger in map(logging.getLogger, _LOGGERS):
            logger.addFilter(keeps)
            stack.callback(logger.removeFilter, keeps)
        yield


def site_of_error(error: Exception, raiser: Raiser | None, iterations: Sequence[int]) -> Site:
    """Without a `raiser`, it is the line in the callback. `iterations` are those of its loops."""
    *_, file, line, message = _FRAME.split(str(error))
    if equinox := _EQUINOX.fullmatch(message):
        message = equinox[1]
    cause = "raises " + ("the error: " if equinox else "")
    cause += textwrap.shorten(message, LONGEST_MESSAGE, placeholder=" ...")
    if raiser is None:
        step = Operation("callback", file, int(line), False, (), cause)
        source = linecache.getline(file, step.line).strip()
        return Site(step.primitive, file, step.line, source=source, chain=(step,))
    rows = tuple(
        loop.params["length"] - 1 - count if loop.params.get("reverse") else count
        for loop, count in zip(raiser.loops, iterations)
    )
    if equinox:  # Its own line is the same for every error.
        return site_of(raiser.node, cause, "", "error_if", iteration=rows, library=None)
    return site_of(raiser.node, cause, "", iteration=rows)

"""The site of an exception, a death or a hang in a host function."""

from __future__ import annotations

import ast
import linecache
import textwrap

from jfuzz._core.types import Frame, Operation, Site
from jfuzz._findings.raised import LONGEST_MESSAGE
from jfuzz._frontends.host.faults import TIMEOUT, Fault
from jfuzz._frontends.host.function import Function
from jfuzz._jaxpr.libraries import installed_package, is_library


def site_of_fault(fault: Fault, fn: Function) -> Site:
    """The innermost line of the user's; or with none, the innermost line; or else `fn`'s first."""
    code = getattr(getattr(fn, "__wrapped__", fn), "__code__", None)
    start = _frame(code.co_filename, code.co_firstlineno) if code else Frame("<built-in>", 0, "")
    frames = [_frame(file, line) for file, line, _ in fault.frames] or [start]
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


def _frame(file: str, line: int) -> Frame:
    return Frame(file, line, linecache.getline(file, line).strip())


def _loop_around(frames: list[Frame]) -> Frame | None:
    """A loop is stopped at any of its lines, so only its head tells one hang from another."""
    for kind in (ast.While, ast.For):
        for frame in frames:
            if lines := _loops(kind, frame):
                return _frame(frame.file, min(lines))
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

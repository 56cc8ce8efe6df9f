"""Finds the lines inside a `custom_vjp` rule, whose operations JAX gives the line of the call."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable
from types import FrameType

import jax

from jfuzz._jaxpr.libraries import is_library
from jfuzz._jaxpr.program import Program

_SCOPE = "jfuzz_line_"
Place = tuple[str, int]
Hook = Callable[[FrameType, str, object], object]


def lines_of(traced: Callable[[], Program]) -> list[Place | None]:
    """For each operation that `walk` yields: the innermost line of the user's that was running.

    Each line runs in a named scope, which JAX leaves alone.
    """
    places: list[Place] = []

    def on_call(frame: FrameType, *_: object) -> Hook | None:
        is_own = frame.f_globals.get("__name__", "").partition(".")[0] == "jfuzz"
        if is_own or is_library(frame.f_code.co_filename):
            return None
        scope = contextlib.ExitStack()

        def on_event(frame: FrameType, event: str, _: object) -> Hook:
            if event in ("line", "return"):
                scope.close()
            if event == "line":
                places.append((frame.f_code.co_filename, frame.f_lineno))
                scope.enter_context(jax.named_scope(f"{_SCOPE}{len(places) - 1}"))
            return on_event

        return on_event

    before = sys.gettrace()
    sys.settrace(on_call)  # type: ignore[arg-type]
    try:
        program = traced()
    finally:
        sys.settrace(before)
    marks = (re.findall(rf"{_SCOPE}(\d+)", node.origin.scope) for node in program.walk())
    return [places[max(map(int, found))] if found else None for found in marks]

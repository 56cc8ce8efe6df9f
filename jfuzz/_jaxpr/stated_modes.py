"""Marks the indexing whose caller asked to clip, fill in or drop what is out of bounds.

Those are also JAX's defaults, and leave the same jaxpr. So the arguments are read as they enter
JAX, however they were passed, and the call runs in a named scope.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import jax

from jfuzz._jaxpr.libraries import is_in

SCOPE = "jfuzz_mode_stated_on_line_"
_Mode = jax.lax.GatherScatterMode
_MODES = "clip", "fill", "drop", _Mode.CLIP, _Mode.FILL_OR_DROP
_is_jax = functools.partial(is_in, "jax")


@contextlib.contextmanager
def marking() -> Iterator[None]:
    """For tracing. Jitted functions are traced again, since their earlier traces have no marks."""
    with _retracing()(True):
        before = sys.gettrace()
        sys.settrace(_on_call)
        try:
            yield
        finally:
            sys.settrace(before)


@functools.cache
def _retracing() -> Any:
    return jax.make_user_context(False)


def _on_call(frame: FrameType, *_: Any) -> Any:
    caller = frame.f_back
    if not caller or _is_jax(caller.f_code.co_filename) or not _is_jax(frame.f_code.co_filename):
        return None
    if frame.f_code.co_flags & inspect.CO_GENERATOR or not _states_mode(frame):
        return None
    scope = jax.named_scope(f"{SCOPE}{caller.f_lineno}")
    scope.__enter__()

    def on_event(frame: FrameType, event: str, _: Any) -> Any:
        if event == "return":  # Also when it raises.
            scope.__exit__(None, None, None)
        return on_event

    return on_event


def _states_mode(frame: FrameType) -> bool:
    """The function may be a wrapper, such as `jit`'s, that takes `*args` and `**kwargs`."""
    names, rest, keywords, values = inspect.getargvalues(frame)
    named = {name: values.get(name) for name in names} | values.get(keywords or "", {})
    return named.get("fill_value") is not None or any(
        isinstance(value, str | _Mode) and value in _MODES
        for value in (*named.values(), *values.get(rest or "", ()))
    )

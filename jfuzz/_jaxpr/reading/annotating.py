"""Adds to a trace what JAX leaves out of it, by watching the Python calls that are made.

- NNX modules get the named scopes that Linen modules make by themselves.
- Operations in a `custom_vjp` rule get their own lines, where JAX gives them that of the call.
- Indexing whose caller asked to clip, fill in or drop is marked. Those are also JAX's defaults,
  and leave the same jaxpr.

A hook sees these calls wherever the code came from, and changes no class.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType, ModuleType

import jax
from jax.extend import source_info_util

from jfuzz._jaxpr import internals
from jfuzz._jaxpr.origins import STATED_MODE_SCOPE, is_in, is_jfuzzs, is_library

Scope = contextlib.AbstractContextManager[object]
_Mode = jax.lax.GatherScatterMode
_STATED_MODES = "clip", "fill", "drop", _Mode.CLIP, _Mode.FILL_OR_DROP
# Part of the key of JAX's cache of traces, so that a jitted function doesn't answer from a trace
# that lacks the annotations.
_annotations = jax.make_user_context(())


@contextlib.contextmanager
def annotated(*, modes: bool = False) -> Iterator[None]:
    """For tracing. Watching makes that slower, so `modes` are marked only on request."""
    watchers: list[Callable[[FrameType], Scope | None]] = [_rule_scope]
    if nnx := sys.modules.get("flax.nnx"):
        watchers.append(_ModuleScopes(nnx))
    if modes:
        watchers.append(_mode_scope)
    with _annotations((bool(nnx), modes)), _watching(watchers):
        yield


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For long work inside `annotated` that calls none of the user's code."""
    hook = sys.getprofile()
    is_own = getattr(hook, "__module__", None) == __name__
    if is_own:
        sys.setprofile(None)
    try:
        yield
    finally:
        if is_own:
            sys.setprofile(hook)


@contextlib.contextmanager
def _watching(watchers: Sequence[Callable[[FrameType], Scope | None]]) -> Iterator[None]:
    """Runs each Python call inside the scopes that the watchers give for its frame.

    Python has two hooks. Debuggers and coverage use the trace hook, so this takes the profile hook.
    If a profiler has that, it borrows the trace hook, and gives it back afterwards.
    """
    entered: list[tuple[FrameType, Scope]] = []
    borrows = sys.getprofile() is not None

    def hook(frame: FrameType, event: str, _: object) -> Callable[..., object] | None:
        if event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            for watcher in watchers:
                if (scope := watcher(frame)) is not None:
                    scope.__enter__()
                    entered.append((frame, scope))
        while event == "return" and entered and entered[-1][0] is frame:  # Also when it raises.
            entered.pop()[1].__exit__(None, None, None)
        return hook if entered and entered[-1][0] is frame else None

    install, before = (sys.settrace, sys.gettrace()) if borrows else (sys.setprofile, None)
    install(hook)  # type: ignore[arg-type]
    try:
        yield
    finally:
        install(before)  # type: ignore[arg-type]


class _ModuleScopes:
    """Gives each method of an NNX module a scope that is named for its attribute path."""

    def __init__(self, nnx: ModuleType) -> None:
        self.nnx = nnx
        self.active: list[object] = []

    def __call__(self, frame: FrameType) -> Scope | None:
        code = frame.f_code
        if code.co_varnames[:1] != ("self",):
            return None
        is_internal = code.co_name.startswith("_") or is_in("flax", code.co_filename)
        if is_internal and code.co_name != "__call__":
            return None
        module = frame.f_locals.get("self")
        is_running = self.active and self.active[-1] is module
        return (
            self._scope(module) if isinstance(module, self.nnx.Module) and not is_running else None
        )

    @contextlib.contextmanager
    def _scope(self, module: object) -> Iterator[None]:
        parts = self.nnx.iter_graph(self.active[-1]) if self.active else ()
        path = next((path for path, part in parts if part is module), ())
        self.active.append(module)
        with jax.named_scope("/".join(map(str, path)) or type(module).__name__):
            yield
        self.active.pop()


def _rule_scope(frame: FrameType) -> Scope | None:
    """While JAX transforms a jaxpr, it gives one line to all. The user's code then is a rule."""
    if is_library(frame.f_code.co_filename) or is_jfuzzs(frame.f_code.co_filename):
        return None
    is_fixed = source_info_util.current().traceback is source_info_util.current().traceback
    return internals.own_lines() if is_fixed else None


def _mode_scope(frame: FrameType) -> Scope | None:
    """The arguments are read as they enter JAX, perhaps through a wrapper's `*args`."""
    caller = frame.f_back
    if not caller or is_in("jax", caller.f_code.co_filename):
        return None
    if not is_in("jax", frame.f_code.co_filename):
        return None
    names, rest, keywords, values = inspect.getargvalues(frame)
    named = {name: values.get(name) for name in names} | values.get(keywords or "", {})
    states_mode = named.get("fill_value") is not None or any(
        isinstance(value, str | _Mode) and value in _STATED_MODES
        for value in (*named.values(), *values.get(rest or "", ()))
    )
    return jax.named_scope(f"{STATED_MODE_SCOPE}{caller.f_lineno}") if states_mode else None

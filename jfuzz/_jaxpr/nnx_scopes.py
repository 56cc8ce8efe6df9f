"""Gives NNX modules the named scopes that Linen modules make by themselves."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import jax

from jfuzz._jaxpr.libraries import is_in

_afresh = jax.make_user_context(False)


def traced_afresh() -> contextlib.AbstractContextManager[None]:
    """Inside it, a jitted step doesn't answer from the user's own trace, which has no scopes."""
    return _afresh("flax.nnx" in sys.modules)


@contextlib.contextmanager
def module_scopes() -> Iterator[None]:
    """While active, each method of an NNX module runs in a scope named for its attribute path.

    A profile hook sees the calls wherever the model came from, and changes no class.
    """
    nnx = sys.modules.get("flax.nnx")
    if nnx is None or sys.getprofile() is not None:
        yield
        return
    active: list[tuple[FrameType, Any, Any]] = []

    def hook(frame: FrameType, event: str, _: Any) -> None:
        if event == "return" and active and active[-1][0] is frame:
            active.pop()[2].__exit__(None, None, None)
        elif event == "call" and frame.f_code.co_varnames[:1] == ("self",):
            name, file = frame.f_code.co_name, frame.f_code.co_filename
            if name != "__call__" and (name.startswith("_") or is_in("flax", file)):
                return
            module = frame.f_locals.get("self")
            if isinstance(module, nnx.Module) and not (active and active[-1][1] is module):
                path = _path(nnx, active[-1][1], module) if active else None
                scope = jax.named_scope(path or type(module).__name__)
                scope.__enter__()
                active.append((frame, module, scope))

    sys.setprofile(hook)
    try:
        yield
    finally:
        sys.setprofile(None)


def _path(nnx: Any, parent: Any, child: Any) -> str | None:
    found = (path for path, node in nnx.iter_graph(parent) if node is child)
    return "/".join(map(str, next(found, ()))) or None

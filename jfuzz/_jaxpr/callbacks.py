"""What can be told of a callback from its bytecode, without calling it."""

from __future__ import annotations

import contextlib
import dis
import inspect
import re
import types
from collections.abc import Iterator, Mapping

from jfuzz._jaxpr.libraries import is_library

CALLBACKS = frozenset({"pure_callback", "io_callback", "debug_callback"})
_CHECKING = re.compile("assert|check|validat|raise|require|ensure", re.IGNORECASE)
_DEEPEST_CALL = 3  # Of the helpers that a callback calls.


def always_raises(name: str, params: Mapping[str, object]) -> bool:
    """Whether the operation calls a function that has no way to return, as `error_if` does."""
    function = _function_of(params["callback"]) if name in CALLBACKS else None
    if not isinstance(function, types.FunctionType):
        return False
    return not any(op.opname.startswith("RETURN") for op in dis.get_instructions(function))


def may_raise(name: str, params: Mapping[str, object]) -> bool:
    """Most debug callbacks only log, and a search mustn't log each of its executions."""
    if name == "debug_callback":
        return _checks(_function_of(params["callback"]), _DEEPEST_CALL)
    return name in CALLBACKS


def _function_of(callback: object) -> object:
    """The user's own, out of JAX's wrappers, partials and methods."""
    if getattr(callback, "__name__", "") == "_flat_callback":
        callback = inspect.getclosurevars(callback).nonlocals["callback"]  # type: ignore[arg-type]
    for wrapped in ("callback_func", "func", "__func__"):
        callback = getattr(callback, wrapped, callback)
    return callback


def _checks(function: object, depth: int) -> bool:
    if not isinstance(function, types.FunctionType):
        function = inspect.getattr_static(function, "__call__", None)
    if not isinstance(function, types.FunctionType):
        return False
    names = {name for code in _codes(function.__code__) for name in code.co_names}
    if is_library(function.__code__.co_filename):
        return bool(_CHECKING.search(function.__name__))
    steps = {op.opname for code in _codes(function.__code__) for op in dis.get_instructions(code)}
    if "RAISE_VARARGS" in steps or any(map(_CHECKING.search, names)):
        return True
    helpers = [*map(function.__globals__.get, names), *_enclosed(function)]
    helpers = [helper for helper in helpers if inspect.isroutine(helper)]
    return depth > 0 and any(_checks(_function_of(helper), depth - 1) for helper in helpers)


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _enclosed(function: types.FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable is not set yet.
            yield cell.cell_contents

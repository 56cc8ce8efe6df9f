"""What can be told of a callback from its bytecode, without calling it."""

from __future__ import annotations

import contextlib
import dis
import inspect
import re
import types
from collections.abc import Iterator, Mapping
from typing import Literal

from jax.extend.core import JaxprEqn

from jfuzz._jaxpr.internals import users_callback
from jfuzz._jaxpr.origins import is_library

CALLBACKS = frozenset({"pure_callback", "io_callback", "debug_callback"})
Kind = Literal["runs", "prints", "logs", "unknown"]
_DEEPEST_CALL = 3  # Of the helpers that a callback calls.
# Names are split into words, so that `save_checkpoint` saves and doesn't check.
_WORD = re.compile("[A-Z]?[a-z]+")
_CHECKING = {"assert", "check", "validate", "raise", "require", "ensure"}
_KEEPING = {
    *"save savez savetxt write dump open tofile append extend put".split(),
    *"logging logger info warning wandb mlflow writer summary tqdm".split(),
}
_LOGGING = {"print", "log", *_KEEPING}


def always_raises(name: str, params: Mapping[str, object]) -> bool:
    """Whether the operation calls a function that has no way to return, as `error_if` does."""
    function = users_callback(params["callback"]) if name in CALLBACKS else None
    if not isinstance(function, types.FunctionType):
        return False
    return not any(op.opname.startswith("RETURN") for op in dis.get_instructions(function))


def kind_of(eqn: JaxprEqn) -> Kind | None:
    """Whether a search runs the callback, and if not, why. None for any other operation.

    One that returns nothing is there for its effect. It runs only if that effect is an error, since
    a search mustn't log or save each of its inputs.
    """
    name = eqn.primitive.name
    if name not in CALLBACKS:
        return "prints" if name == "debug_print" else None
    if eqn.outvars or always_raises(name, eqn.params):
        return "runs"
    words = _words_in(users_callback(eqn.params["callback"]), _DEEPEST_CALL)
    if words & _CHECKING:
        return "unknown" if words & _KEEPING else "runs"
    return "logs" if words & _LOGGING else "unknown"


def _words_in(function: object, depth: int) -> set[str]:
    """Those of the names that it and its helpers use. A `raise` statement counts as a word."""
    if inspect.isbuiltin(function):
        return _words(function.__name__)
    if not isinstance(function, types.FunctionType):
        function = inspect.getattr_static(function, "__call__", None)
    if not isinstance(function, types.FunctionType):
        return set()
    if is_library(function.__code__.co_filename):
        return _words(function.__name__)
    codes = list(_codes(function.__code__))
    names = {name for code in codes for name in code.co_names}
    words = _words(" ".join(names))
    if any(op.opname == "RAISE_VARARGS" for code in codes for op in dis.get_instructions(code)):
        words.add("raise")
    helpers = [*map(function.__globals__.get, names), *_enclosed(function)] if depth else []
    for helper in filter(inspect.isroutine, helpers):
        words |= _words_in(users_callback(helper), depth - 1)
    return words


def _words(names: str) -> set[str]:
    return {word.lower() for word in _WORD.findall(names)}


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _enclosed(function: types.FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable is not set yet.
            yield cell.cell_contents

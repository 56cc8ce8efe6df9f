"""Hands an example to a function: whole, or item by item if it can't take it whole."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping

import jax

from jfuzz._core.types import PyTree

Function = Callable[..., PyTree]


def call(fn: Function, first: tuple[PyTree, ...], x: PyTree, unpacks: bool) -> PyTree:
    """`first` holds the params, if there are any."""
    if not unpacks:
        return fn(*first, x)
    return fn(*first, **x) if isinstance(x, Mapping) else fn(*first, *x)


def needs_items(fn: Function, first: Callable[[], tuple[PyTree, ...]], x: PyTree) -> bool:
    """Whether `fn` can't take `x` but can take its items. `first()` makes fresh params.

    Where a signature allows both, through defaults or a wrapper's `*args`, a trace decides.
    """
    if not isinstance(x, tuple | Mapping):
        return False
    blanks = (None,) * len(first())
    if not _binds(fn, lambda bind: call(bind, blanks, x, True)):
        return False
    if not _binds(fn, lambda bind: bind(*blanks, x)):
        return True

    def error_of(unpacks: bool) -> Exception | None:
        try:
            jax.eval_shape(lambda: (call(fn, first(), x, unpacks), None)[1])
        except Exception as error:
            return error
        return None

    if (whole := error_of(False)) is None:
        return False
    # If both calls fail, the user is to see the error of the one that got past the arguments.
    itemwise = error_of(True)
    return itemwise is None or (is_about_arguments(whole) and not is_about_arguments(itemwise))


def is_about_arguments(error: Exception) -> bool:
    return isinstance(error, TypeError) and "argument" in str(error)


def judges_items(prop: Function) -> bool:
    """Whether a property is `prop(a, b, y)`, where the usual one is `prop(x, y)`."""
    return not _binds(prop, lambda bind: bind(None, None))


def call_property(prop: Function, x: PyTree, y: PyTree) -> PyTree:
    """The output comes last, after the example or its items. A dict's go by their names."""
    if isinstance(x, tuple | Mapping) and judges_items(prop):
        if isinstance(x, tuple):
            return prop(*x, y)
        if set(names := list(inspect.signature(prop).parameters)[: len(x)]) == set(x):
            return prop(*(x[name] for name in names), y)
    return prop(x, y)


def _binds(fn: Function, attempt: Callable[[Function], object]) -> bool:
    try:
        signature = inspect.signature(fn)
    except (TypeError, ValueError):  # Some compiled functions have none, so any call may do.
        return True
    try:
        attempt(signature.bind)
    except TypeError:
        return False
    return True

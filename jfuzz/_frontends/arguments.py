"""Hands an example and params to a function: whole, or item by item where it needs that."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax

from jfuzz._core.types import PyTree

Function = Callable[..., PyTree]


class Unpacking(NamedTuple):
    """Which of the two a function takes item by item."""

    params: bool = False
    example: bool = False

    def call(self, first: tuple[PyTree, ...], x: PyTree, fn: Function) -> PyTree:
        """`first` holds the params, if there are any."""
        first = first[0] if self.params else first
        if not self.example:
            return fn(*first, x)
        return fn(*first, **x) if isinstance(x, Mapping) else fn(*first, *x)


def ways_to_call(fn: Function, first: tuple[PyTree, ...], x: PyTree) -> list[Unpacking]:
    """Those that its signature allows, the least unpacking first."""
    ways = [
        Unpacking(params, example)
        for params in {False, bool(first) and isinstance(first[0], tuple)}
        for example in {False, isinstance(x, tuple | Mapping)}
    ]
    return [way for way in sorted(ways) if _binds(fn, functools.partial(way.call, first, x))]


def unpacking_for(fn: Function, first: Callable[[], tuple[PyTree, ...]], x: PyTree) -> Unpacking:
    """The call with the least unpacking that `fn` can take. `first()` makes fresh params.

    Where a signature allows several, through defaults or a wrapper's `*args`, a trace decides.
    """
    ways = ways_to_call(fn, first(), x)
    if len(ways) < 2:
        return ways[0] if ways else Unpacking()

    def attempt(way: Unpacking) -> None:
        way.call(first(), x, fn)

    got_past_arguments = []
    for way in ways:
        try:
            jax.eval_shape(functools.partial(attempt, way))
        except Exception as error:
            got_past_arguments += [way] * (not is_about_arguments(error))
        else:
            return way
    return (got_past_arguments or ways)[0]  # Its error is the one that the user needs to see.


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


def parameter_names(fn: Function) -> list[str]:
    try:
        return list(inspect.signature(fn).parameters)
    except (TypeError, ValueError):  # Some compiled functions have no signature.
        return []

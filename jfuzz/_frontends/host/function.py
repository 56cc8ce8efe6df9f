"""`jfuzz.on_host`: marks a callable as one to call, and never to trace."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable

import jax
import numpy as np

from jfuzz._core.types import InputError, PyTree, is_key, is_traced, require_count

Function = Callable[..., PyTree]


class HostFunction:
    """Called directly, it calls the function in this process."""

    def __init__(self, fn: Function, workers: int = 0, timeout: float | None = None) -> None:
        self.__wrapped__, self.workers, self.timeout = fn, workers, timeout
        named = getattr(fn, "func", fn)
        self.__name__ = str(getattr(named, "__name__", type(named).__name__))
        self.__qualname__ = getattr(fn, "__qualname__", self.__name__)
        self.__module__ = getattr(fn, "__module__", "")

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        if is_traced((args, kwargs)):
            raise needs_tracing("This", self)
        args, kwargs = without_jax((args, kwargs))
        return self.__wrapped__(*args, **kwargs)

    def __repr__(self) -> str:
        given = {"workers": self.workers, "timeout": self.timeout}
        options = "".join(f", {name}={value}" for name, value in given.items() if value)
        return f"on_host({self.__name__}{options})"


def on_host(callable: Function, *, workers: int = 0, timeout: float | None = None) -> HostFunction:
    """Lets `run`, `replay` and `explain` take any Python callable, as the function or a reference.

    It gets NumPy arrays in the dtypes of the seeds, and is never traced. The search follows its
    objective's margin and the novelty of its output. Whatever the objective, an exception is a
    finding of `crashes()`.

    Args:
        callable: Called as a traced function would be, with its own copy of each example.
        workers: How many processes call it. With 0 it runs in this one. With more, it is pickled,
            and an input that kills its process is a finding too.
        timeout: With `workers`, the seconds after which a call is stopped, and is a finding.

    >>> on_host(np.linalg.cholesky, workers=2, timeout=5)
    on_host(cholesky, workers=2, timeout=5.0)
    """
    fn = callable.__wrapped__ if isinstance(callable, HostFunction) else callable
    if not hasattr(fn, "__call__"):  # noqa: B004 The built-in's name is taken.
        raise InputError(f"on_host needs a function, not a {type(fn).__name__}.")
    workers = require_count("workers", workers, 0)
    if timeout is None:
        return HostFunction(fn, workers)
    is_number = isinstance(timeout, numbers.Real) and not isinstance(timeout, bool)
    if not (is_number and 0 < timeout < math.inf):
        raise InputError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if not workers:
        raise InputError(
            "A timeout needs workers, since only a call in another process can be stopped. "
            "Pass workers=1."
        )
    return HostFunction(fn, workers, float(timeout))


def needs_tracing(what: str, fn: HostFunction) -> InputError:
    return InputError(
        f"{what} needs a function that JAX can trace, and {fn!r} is never traced. Give it to "
        "jfuzz.run, replay or explain as the function itself or as a reference, with an objective "
        "that reads only outputs; or write it with jax.numpy."
    )


def without_jax(tree: PyTree) -> PyTree:
    """With NumPy arrays in place of JAX's. A tree that has none stays the same object."""

    def is_jax(leaf: object) -> bool:
        return isinstance(leaf, jax.Array) and not is_key(leaf)

    if not any(map(is_jax, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(lambda a: np.array(a) if is_jax(a) else a, tree)

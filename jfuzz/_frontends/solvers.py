"""Programs that hold one of the solvers built on Equinox, which take seconds to trace."""

from __future__ import annotations

import sys
from collections.abc import Callable

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params

from jfuzz._core.types import PyTree


def traced_once(
    fn: Callable[..., PyTree], *args: PyTree
) -> tuple[PyTree, Callable[..., PyTree] | None]:
    """The shapes of `fn(*args)`; and if it holds a solver, a `fn` that reuses this trace.

    Any other function is traced anew by each pass, since some add names or marks as they do.
    """
    if "equinox" not in sys.modules:
        return jax.eval_shape(fn, *args), None
    jitted = jax.jit(lambda *args: fn(*args))
    traced = jitted.trace(*args)
    return jax.eval_shape(jitted, *args), jitted if _has_solver(traced.jaxpr, set()) else None


def _has_solver(closed: Jaxpr, seen: set[int]) -> bool:
    for eqn in getattr(closed, "jaxpr", closed).eqns:
        inner = [j for j in jaxprs_in_params(eqn.params) if id(j) not in seen]
        seen.update(map(id, inner))
        # Equinox's `while_loop` passes its condition through this.
        if eqn.primitive.name == "nonbatchable" or any(_has_solver(j, seen) for j in inner):
            return True
    return False

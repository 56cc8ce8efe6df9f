"""Replaces each `jax.Ref` with arrays that are passed along, which `vmap` can batch too."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jfuzz._core.types import Array, InputError
from jfuzz._jaxpr import internals
from jfuzz._jaxpr.internals import opened
from jfuzz._jaxpr.reading import retracing
from jfuzz._jaxpr.reading.retracing import Stays

_MAKERS = "new_ref", "empty_ref"


@dataclasses.dataclass(eq=False)
class _Cell:
    array: Array


def without_refs(closed: Any) -> Any:
    """A Ref that the function closes over counts as a constant, with its present value."""
    jaxpr, consts = opened(closed), getattr(closed, "consts", ())
    outer = [isinstance(var.aval, jax.ref.AbstractRef) for var in jaxpr.constvars]
    if not (any(outer) or any(eqn.primitive.name in _MAKERS for eqn in jaxpr.eqns)):
        return closed
    if any(isinstance(var.aval, jax.ref.AbstractRef) for var in jaxpr.invars):
        return closed
    if any(outer) and internals.writes_outer_ref(jaxpr):
        raise InputError(
            "The function writes to a jax.Ref from outside it, so each call would change the next "
            "one, and no result would reproduce. Make the Ref inside the function, from an array."
        )
    with jax.ensure_compile_time_eval():
        consts = [_Cell(a[...]) if is_ref else a for a, is_ref in zip(consts, outer)]
    try:
        return jax.make_jaxpr(lambda *args: retracing.run(closed, args, _apply, consts))(
            *(var.aval for var in jaxpr.invars)
        )
    except Stays:
        return closed


def _apply(eqn: Any, args: list[Array]) -> Sequence[Array]:
    name = eqn.primitive.name
    if name in _MAKERS:
        aval = eqn.outvars[0].aval
        return [_Cell(jnp.asarray(args[0]) if args else jnp.zeros(aval.shape, aval.dtype))]
    cells = [a for a in args if isinstance(a, _Cell)]
    if not cells:
        with eqn.ctx.manager:
            return retracing.bind(eqn, args)
    if name in ("freeze", "free_ref"):
        return [cells[0].array]
    if name in ("get", "swap", "addupdate"):
        views = eqn.params["tree"].unflatten(args[1 if name == "get" else 2 :])
        old = _read(cells[0].array, views)
        if name != "get":
            new = jnp.asarray(args[1], old.dtype)
            cells[0].array = _write(cells[0].array, views, new if name == "swap" else old + new)
        return [old]
    if (
        not retracing.has_body(eqn)
        or name == "while"
        and internals.writes_outer_ref(eqn.params["cond_jaxpr"])
    ):
        raise Stays

    def fill(arrays: list[Array]) -> None:
        for cell, array in zip(cells, arrays):
            cell.array = array

    def enter(body: Any, args: list[Array], arrays: list[Array]) -> tuple[list[Array], list[Array]]:
        fill(arrays)
        return retracing.run(body, args, _apply), [cell.array for cell in cells]

    out, arrays = retracing.through(eqn, args, enter, [cell.array for cell in cells])
    fill(arrays)
    return out


def _window(array: Array, view: Any) -> tuple[list[Any], list[int], tuple[Any, ...]]:
    """An index as the starts and sizes of a dynamic slice, and a NumPy index into that."""
    if not hasattr(view, "indices"):
        raise Stays
    gathers = any(not hasattr(i, "stride") and jnp.ndim(i) for i in view.indices)
    axes: list[tuple[Any, int, Any]] = []
    for i, length in zip(view.indices, array.shape, strict=True):
        if not hasattr(i, "stride"):
            axes.append((0, length, i) if gathers else (i, 1, 0))
        elif isinstance(i.size, int) and i.stride > 0:
            axes.append((i.start, max((i.size - 1) * i.stride + 1, 0), slice(None, None, i.stride)))
        else:
            raise Stays
    starts = [jnp.asarray(start, jnp.int32) for start, _, _ in axes]
    return starts, [size for _, size, _ in axes], tuple(index for *_, index in axes)


def _read(array: Array, views: Sequence[Any]) -> Array:
    for view in views:
        starts, sizes, index = _window(array, view)
        array = lax.dynamic_slice(array, starts, sizes)[index]
    return array


def _write(array: Array, views: Sequence[Any], new: Array) -> Array:
    if not views:
        return new
    starts, sizes, index = _window(array, views[0])
    window = lax.dynamic_slice(array, starts, sizes)
    window = window.at[index].set(_write(window[index], views[1:], new))
    return lax.dynamic_update_slice(array, window, starts)

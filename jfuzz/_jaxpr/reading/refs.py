"""Replaces each `jax.Ref` with arrays that are passed along, which `vmap` can batch too."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jfuzz._core.types import Array, InputError, PyTree, is_traced
from jfuzz._jaxpr import internals
from jfuzz._jaxpr.internals import opened
from jfuzz._jaxpr.reading import retracing
from jfuzz._jaxpr.reading.flaws import flawed
from jfuzz._jaxpr.reading.retracing import Stays

_MAKERS = "new_ref", "empty_ref"
ACCESSES = "get", "swap", "addupdate"
_PLAIN = 0, slice(None, None, 1)
Rule = Callable[[JaxprEqn, list[PyTree]], Sequence[PyTree]]


@dataclasses.dataclass(eq=False)
class Cell:
    """What a Ref holds. `written` marks the elements that have a value, unless all do."""

    array: Array
    written: Array | None = None

    @classmethod
    def blank(cls, like: PyTree) -> Cell:
        is_number = jnp.issubdtype(like.dtype, jnp.number) or like.dtype == np.bool_
        return cls(
            jnp.zeros(like.shape, like.dtype if is_number else np.int32),
            jnp.zeros(like.shape, bool),
        )

    @property
    def state(self) -> tuple[Array, Array | None]:
        return self.array, self.written

    @state.setter
    def state(self, state: tuple[Array, Array | None]) -> None:
        self.array, self.written = state

    def read(self, views: Sequence[PyTree] = (), mask: Array = True) -> Array:
        """`mask` marks the elements that are really read."""
        part = _read(self.array, views, mask is not True)
        if self.written is None:
            return part
        unwritten = lax.bitwise_not(_read(self.written, views, mask is not True))
        return flawed(part, unwritten if mask is True else unwritten & mask, "memory")

    def write(self, views: Sequence[PyTree], new: Array, mask: Array = True) -> None:
        self.array = _write(self.array, views, new, mask)
        self.written = None if self.written is None else _write(self.written, views, True, mask)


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
        consts = [Cell(a[...]) if is_ref else a for a, is_ref in zip(consts, outer)]
    try:
        return jax.make_jaxpr(lambda *args: run_on_cells(closed, args, {}, consts))(
            *(var.aval for var in jaxpr.invars)
        )
    except Stays:
        return closed


def run_on_cells(
    closed: Any, args: Sequence[PyTree], rules: Mapping[str, Rule], consts: PyTree = None
) -> list[PyTree]:
    """Runs a jaxpr with a `Cell` for each Ref, and with `rules` in place of some primitives."""
    return retracing.run(closed, args, functools.partial(_apply, rules), consts)


def _apply(rules: Mapping[str, Rule], eqn: Any, args: list[PyTree]) -> Sequence[PyTree]:
    name, cells = eqn.primitive.name, [a for a in args if isinstance(a, Cell)]
    if name in rules:
        return rules[name](eqn, args)
    if name in _MAKERS:
        aval = eqn.outvars[0].aval
        return [Cell(jnp.asarray(args[0]) if args else jnp.zeros(aval.shape, aval.dtype))]
    if not (cells or (rules and retracing.has_body(eqn))):
        with eqn.ctx.manager:
            return retracing.bind(eqn, args)
    if name in ("freeze", "free_ref"):
        return [cells[0].array]
    if name in ACCESSES:
        views = eqn.params["tree"].unflatten(args[1 if name == "get" else 2 :])
        old = cells[0].read(views)
        if name != "get":
            cells[0].write(views, args[1] if name == "swap" else old + args[1])
        return [old]
    writes_in_test = name == "while" and internals.writes_outer_ref(eqn.params["cond_jaxpr"])
    if writes_in_test or not retracing.has_body(eqn):
        raise Stays

    def fill(states: list[PyTree]) -> None:
        for cell, state in zip(cells, states):
            cell.state = state

    def enter(
        body: Any, args: list[Array], states: list[PyTree]
    ) -> tuple[list[Array], list[PyTree]]:
        fill(states)
        return run_on_cells(body, args, rules), [cell.state for cell in cells]

    out, states = retracing.through(eqn, args, enter, [cell.state for cell in cells])
    fill(states)
    return out


class _Window(NamedTuple):
    """An index, as a dynamic slice and a NumPy index into that."""

    starts: list[Array]
    sizes: list[int]
    within: tuple[PyTree, ...]

    @classmethod
    def of(cls, array: Array, view: PyTree) -> _Window:
        if not hasattr(view, "indices"):
            raise Stays
        gathers = any(not hasattr(i, "stride") and jnp.ndim(i) for i in view.indices)
        axes: list[tuple[Array, int, PyTree]] = []
        for i, length in zip(view.indices, array.shape, strict=True):
            if not hasattr(i, "stride"):
                axes.append((0, length, i) if gathers else (i, 1, 0))
            elif isinstance(i.size, int) and i.stride > 0:
                axes.append(
                    (i.start, max((i.size - 1) * i.stride + 1, 0), slice(None, None, i.stride))
                )
            else:
                raise Stays
        # A start that is known stays a number, which JAX needs no operations to check.
        starts = [a.astype(np.int32) if is_traced(a) else np.int32(a) for a, _, _ in axes]
        return cls(starts, [size for _, size, _ in axes], tuple(index for *_, index in axes))

    def covers(self, array: Array) -> bool:
        at_zero = not is_traced(self.starts) and not any(self.starts)
        return at_zero and tuple(self.sizes) == array.shape

    def with_room(self, array: Array, is_masked: bool) -> Array:
        """Under a mask a window may hang over the end, where a dynamic slice would move it back."""
        if is_masked and not self.covers(array):
            return jnp.pad(array, [(0, size) for size in self.sizes])
        return array

    def cut(self, array: Array) -> Array:
        return array if self.covers(array) else lax.dynamic_slice(array, self.starts, self.sizes)

    @property
    def is_plain(self) -> bool:
        """Whether `within` takes every element, and only drops axes."""
        return all(isinstance(index, int | slice) and index in _PLAIN for index in self.within)

    def picked(self, part: Array) -> Array:
        if not self.is_plain:
            return part[self.within]
        return lax.squeeze(part, [axis for axis, index in enumerate(self.within) if index == 0])


def _read(array: Array, views: Sequence[PyTree], is_masked: bool) -> Array:
    for view in views:
        if internals.is_reshape(view):
            array = array.reshape(view.shape)
            continue
        window = _Window.of(array, view)
        array = window.picked(window.cut(window.with_room(array, is_masked)))
    return array


def _write(array: Array, views: Sequence[PyTree], new: Array, mask: Array) -> Array:
    if not views:
        new = jnp.broadcast_to(jnp.asarray(new, array.dtype), array.shape)
        return new if mask is True else jnp.where(mask, new, array)
    if internals.is_reshape(views[0]):
        return _write(array.reshape(views[0].shape), views[1:], new, mask).reshape(array.shape)
    window = _Window.of(array, views[0])
    roomy = window.with_room(array, mask is not True)
    part = window.cut(roomy)
    new = _write(window.picked(part), views[1:], new, mask)
    part = lax.reshape(new, part.shape) if window.is_plain else part.at[window.within].set(new)
    if window.covers(roomy):
        return part
    roomy = lax.dynamic_update_slice(roomy, part, window.starts)
    return roomy if mask is True else lax.slice(roomy, [0] * array.ndim, array.shape)

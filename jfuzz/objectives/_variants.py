"""The changes to an input that shouldn't matter, for each kind of leak."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.types import Array, InputError, PyTree, is_bool, is_inexact, is_key
from jfuzz._frontends import arguments
from jfuzz._frontends.target import Target
from jfuzz._jaxpr.reading.tracing import trace


class Variant(NamedTuple):
    """Masks broadcast against their leaves. None stands for one that marks nothing."""

    leaves: list[Array]  # Of the changed input.
    marked: list[Array | None]  # For each of them, the elements that were replaced.
    guarded: list[Array | None]  # For each output, the elements that must stay as they are.


class Variants(NamedTuple):
    total: int
    make: Callable[[Array], Variant]
    held: tuple[bool, ...]  # For each leaf, whether its marks follow from its own values.


def other_rows(axis: int, target: Target, x: PyTree, outputs: Sequence[Array]) -> Variants:
    """Each bit of the row numbers parts the rows in two, so any two rows are parted once."""
    if target.batched and axis == 0:
        raise InputError(
            "With batched=True one example is one row, and rows_mix() has no other row to change. "
            "Drop batched=True, and give seeds of shape [n, batch, ...]."
        )
    rows = np.arange(_length("rows_mix", axis, x, outputs), dtype=np.int32)

    def make(number: Array) -> Variant:
        kept = (rows >> (number // 2)) & 1 == number % 2
        return _copying(axis, x, outputs, kept, kept.argmax())

    return Variants(2 * (len(rows) - 1).bit_length(), make, _none_held(x))


def later_positions(axis: int, target: Target, x: PyTree, outputs: Sequence[Array]) -> Variants:
    """After each position in turn, the sequence stands still."""
    positions = np.arange(_length("sees_future", axis, x, outputs), dtype=np.int32)

    def make(last: Array) -> Variant:
        return _copying(axis, x, outputs, positions <= last, last)

    return Variants(len(positions) - 1, make, _none_held(x))


def _none_held(x: PyTree) -> tuple[bool, ...]:
    return (False,) * len(jax.tree.leaves(x))


def _size(a: Array, axis: int) -> int:
    return a.shape[axis] if -len(a.shape) <= axis < len(a.shape) else 0


def _length(name: str, axis: int, x: PyTree, outputs: Sequence[Array]) -> int:
    """The size that the most leaves have on `axis`, of those that input and output share."""
    given, made = ([_size(a, axis) for a in jax.tree.leaves(tree)] for tree in (x, outputs))
    shared = [size for size in made if size and size in given]
    if not shared:
        shapes = [[list(a.shape) for a in jax.tree.leaves(tree)] for tree in (x, outputs)]
        raise InputError(
            f"{name}(axis={axis}) needs an axis {axis} of one size in the input and the output, "
            f"but one example has shapes {shapes[0]} and gives {shapes[1]}. Choose another axis, "
            "or return a value for each place on it."
        )
    return max(shared, key=[*given, *made].count)


def _copying(axis: int, x: PyTree, outputs: Sequence[Array], kept: Array, source: Array) -> Variant:
    """The places that aren't `kept` become copies of place `source`."""

    def along(a: Array, mask: Array) -> Array | None:
        if _size(a, axis) != len(mask):
            return None
        return mask.reshape(-1, *[1] * (len(a.shape) - 1 - axis % len(a.shape)))

    leaves = jax.tree.leaves(x)
    marked = [along(a, ~kept) for a in leaves]
    changed = [
        a
        if mask is None
        else jnp.where(mask, lax.dynamic_index_in_dim(a, source, axis % a.ndim), a)
        for a, mask in zip(leaves, marked)
    ]
    return Variant(changed, marked, [along(a, kept) for a in outputs])


def marked_elements(
    where: Callable[..., PyTree], target: Target, x: PyTree, outputs: Sequence[Array]
) -> Variants:
    """The marked elements become the greatest value of their leaf, and then the least."""
    unpacking = arguments.unpacking_for(where, lambda: (), x)
    program, _ = trace(lambda x: unpacking.call((), x, where), x)
    read = {*program.outputs, *(value for node in program.nodes for value in node.inputs)}
    is_read, leaves = [value in read for value in program.inputs], jax.tree.leaves(x)
    marked = _marks_by_leaf(unpacking.call((), x, where), x, is_read)

    def make(number: Array) -> Variant:
        changed = [
            a if mask is None else jnp.where(mask, _other_value(a, number), a)
            for a, mask in zip(leaves, marked)
        ]
        return Variant(changed, marked, [np.True_] * len(outputs))

    return Variants(2, make, tuple(r and mask is not None for r, mask in zip(is_read, marked)))


def _other_value(a: Array, least: Array) -> Array:
    if is_bool(a):
        return least == 0
    if not a.size:
        return a
    values = jnp.real(a)
    usable = jnp.isfinite(values)
    values = jnp.where(usable, values, jnp.where(usable, values, 0).max())
    low, high = values.min(), values.max()
    halved = jnp.where(high == 0, 1, high / 2 if is_inexact(a) else high // 2)
    return jnp.where(low == high, halved, jnp.where(least, low, high)).astype(a.dtype)


def _marks_by_leaf(marks: PyTree, x: PyTree, is_read: list[bool]) -> list[Array | None]:
    paths, leaves = zip(*jax.tree.leaves_with_path(x))
    names = [f"x{jax.tree_util.keystr(path)}" for path in paths]
    if (
        len(leaves) > 1
        and not isinstance(marks, Mapping | tuple | list)
        and hasattr(marks, "shape")
    ):
        meant = _meant_leaves(marks, leaves, is_read, names)
        given = {paths[n]: marks for n in meant}
    else:
        given = dict(jax.tree.leaves_with_path(marks))
    starts = {path[:n] for path in paths for n in range(len(path) + 1)}
    if strays := [jax.tree_util.keystr(path) for path in given if path not in starts]:
        raise InputError(f"where(x) marks x{strays[0]}, but an example has {', '.join(names)}.")
    found = [next((m for at, m in given.items() if p[: len(at)] == at), False) for p in paths]
    masks = [None if m is False else _fitted(m, a, n) for m, a, n in zip(found, leaves, names)]
    if all(mask is None for mask in masks):
        raise InputError("where(x) marks no leaf of the example. Return bools for at least one.")
    return masks


def _meant_leaves(
    marks: Array, leaves: Sequence[Array], is_read: list[bool], names: list[str]
) -> list[int]:
    """For one array of marks: the floats that it fits, or else the only leaf that can be meant."""
    fitting = [n for n, a in enumerate(leaves) if _aligned(marks.shape, a) and not is_bool(a)]
    floats = [n for n in fitting if is_inexact(leaves[n]) and not is_read[n]]
    if floats or len(fitting) == 1:
        return floats or fitting
    raise InputError(
        f"where(x) returns one array, and it is unclear which of {', '.join(names)} that marks. "
        'Return it in the structure of the example, as in {"ids": x["mask"] == 0}.'
    )


def _aligned(shape: tuple[int, ...], a: Array) -> tuple[int, ...] | None:
    """`shape`, with axes added so that it broadcasts against `a`: at its end, or else its start."""
    ones = (1,) * (a.ndim - len(shape))
    for padded in (shape + ones, ones + shape):
        if len(padded) == a.ndim and all(n in (1, size) for n, size in zip(padded, a.shape)):
            return padded or (1,)
    return None


def _fitted(marks: Array, a: Array, name: str) -> Array:
    marks = jnp.asarray(marks)
    if not is_bool(marks) or is_key(a) or not (shape := _aligned(marks.shape, a)):
        raise InputError(
            f"where(x) gives {marks.dtype}{list(marks.shape)} for {name}, which is "
            f"{a.dtype}{list(a.shape)}. It must give bools for the leading axes of an array of "
            "numbers."
        )
    return marks.reshape(shape[: a.ndim])

"""Arrays that store each constant axis once, as NumPy's broadcast views do.

A NaN spreads by whole rows, so masks of even a large model are tiny in this form.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from jfuzz._core.types import Array, is_inexact, is_key


def core(a: Array) -> np.ndarray:
    """What is stored: each axis that only repeats has one element."""
    a = np.asarray(a)
    return a[(*(slice(None if stride else 1) for stride in a.strides), ...)]


def each(fn: Callable[..., Array], *arrays: Array) -> np.ndarray:
    """An elementwise function, computed on what is stored."""
    return np.broadcast_to(fn(*map(core, arrays)), np.broadcast_shapes(*map(np.shape, arrays)))


def any_of(mask: Array) -> bool:
    return bool(core(mask).any())


def filled(flag: bool, shape: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(flag, shape)


def first(mask: np.ndarray) -> tuple[int, ...]:
    stored = core(mask)
    return tuple(map(int, np.unravel_index(stored.argmax(), stored.shape)))


def compacted(a: Array) -> np.ndarray:
    """Of integers or bools."""
    stored = core(a)
    for axis, size in enumerate(stored.shape):
        if size > 1 and (stored == (one := stored.take([0], axis))).all():
            stored = one
    return np.broadcast_to(stored, np.shape(a))


def summed_to(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The elements of an operand of this shape that are broadcast to the masked ones."""
    if not shape:
        return np.asarray(any_of(mask))
    ones = tuple(axis for axis, size in enumerate(shape) if size == 1)
    return np.broadcast_to(core(mask).any(ones, keepdims=True), shape)


def non_finite(a: Array) -> np.ndarray:
    return each(lambda a: ~np.isfinite(a), a) if is_inexact(a) else filled(False, np.shape(a))


def nans(a: Array) -> np.ndarray:
    return each(np.isnan, a) if is_inexact(a) else filled(False, np.shape(a))


def flaws(a: Array) -> Array:
    """The array with 0 for each finite float, which is all that following a NaN needs."""
    if not is_inexact(a):
        return a if is_key(a) else compacted(a)
    stored = core(a)
    if (finite := np.isfinite(stored)).all():
        return np.broadcast_to(np.zeros((), a.dtype), a.shape)
    is_nan = np.isnan(stored)
    if is_nan.all():
        return np.broadcast_to(np.full((), np.nan, a.dtype), a.shape)
    kinds = (~finite).view(np.int8) + is_nan.view(np.int8) * np.int8(2)
    kinds += (stored.real == -np.inf).view(np.int8)
    with np.errstate(invalid="ignore"):  # Some floats of 8 bits have no infinity.
        values = np.array([0, np.inf, -np.inf, np.nan]).astype(a.dtype)
    return np.broadcast_to(values[core(compacted(kinds))], a.shape)

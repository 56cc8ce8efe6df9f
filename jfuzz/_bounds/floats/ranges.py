"""The values that each element of an array may take."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from jfuzz._core.types import Array, is_bool, is_float, is_integer
from jfuzz._jaxpr.primitives.facts import is_known_dtype
from jfuzz._jaxpr.program import Node

_OWN_ROUNDING = 2.0**-50  # Of the float64 in which the bounds are computed, with a margin.
_LARGEST_WHOLE = 2.0**53  # Beyond it, float64 skips integers.


class Peak(NamedTuple):
    """Along `axes`, some element is at least `least`."""

    axes: tuple[int, ...]
    least: float


@dataclasses.dataclass(eq=False)
class Range:
    """Each element is from `low` to `high`, which may be infinite, or where `nan` says so, NaN.

    Bools are 0 and 1. Integers that float64 can't tell apart have infinite bounds.

    Attributes:
        node, operands: What made it, for rules that know how two values are related.
        causes: The operations that may have made it NaN or infinite.
        constant: Whether the input doesn't change it.
        wobble: How far two copies of its computation may differ, if only one fuses a multiply-add.
        shaky: Whether that may be more than a few roundings of the value itself.
        repeated: Whether the compiled program has several copies.
        raw: The value itself, for keys and complex numbers that are known.
    """

    low: np.ndarray
    high: np.ndarray
    nan: np.ndarray
    dtype: np.dtype
    node: Node | None = None
    operands: Sequence[Range] = ()
    causes: frozenset[Node] = frozenset()
    constant: bool = False
    wobble: float = 0.0
    shaky: bool = False
    repeated: bool = False
    peak: Peak | None = None
    raw: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    @property
    def magnitude(self) -> np.ndarray:
        return np.maximum(np.abs(self.low), np.abs(self.high))

    @property
    def infinite(self) -> np.ndarray:
        return np.isinf(self.low) | np.isinf(self.high)

    @property
    def holds_zero(self) -> np.ndarray:
        return (self.low <= 0) & (self.high >= 0)

    @property
    def is_point(self) -> bool:
        return self.raw is not None or bool(np.all((self.low == self.high) & ~self.nan))

    @property
    def is_finite(self) -> bool:
        return not self.nan.any() and not (is_float(self) and self.infinite.any())

    def made_by(self, *names: str) -> Sequence[Range]:
        return self.operands if self.node and self.node.name in names else ()


def between(low: Array, high: Array, nan: Array, dtype: np.dtype) -> Range:
    """Bounds as they are. One that is NaN says nothing."""
    low, high = np.fmax(low, -np.inf, dtype=np.float64), np.fmin(high, np.inf, dtype=np.float64)
    low, high, nan = np.asarray(low), np.asarray(high), np.asarray(nan, bool)
    if not low.shape == high.shape == nan.shape:
        shape = np.broadcast_shapes(low.shape, high.shape, nan.shape)
        low, high, nan = (a if a.shape == shape else np.full(shape, a) for a in (low, high, nan))
    return Range(low, high, nan, dtype)


def anything(aval: ShapedArray) -> Range:
    ends = np.full(aval.shape, np.inf)
    if is_integer(aval) or is_bool(aval):
        return rounded(-ends, ends, False, aval.dtype)
    return between(-ends, ends, True, aval.dtype)


def exactly(value: Any, aval: ShapedArray) -> Range:
    """A value that is known."""
    if not is_known_dtype(aval):
        return dataclasses.replace(anything(aval), raw=value, constant=True)
    values = np.asarray(value).astype(aval.dtype).astype(np.float64)
    return dataclasses.replace(enclosing(values, values, aval.dtype), constant=True)


def enclosing(low: np.ndarray, high: np.ndarray, dtype: np.dtype) -> Range:
    """Stored values, of which the subnormal ones may be read as zero."""
    return rounded(low, high, np.isnan(low), dtype, ulps=0)


@functools.cache
def eps_of(dtype: np.dtype) -> float:
    return max(float(jnp.finfo(dtype).eps), _OWN_ROUNDING)


def rounded(low: Array, high: Array, nan: Array, dtype: np.dtype, ulps: float = 1) -> Range:
    """What an exact result from `low` to `high` may be once it is computed in `dtype`.

    One `ulp` stands for an operation that is correctly rounded.
    """
    a = between(low, high, nan, dtype)
    if not is_float(a):
        least, most = (0, 1) if is_bool(a) else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
        wraps = (a.low < least) | (a.high > most) | (a.magnitude >= _LARGEST_WHOLE)
        ends = (-np.inf, np.inf) if most >= _LARGEST_WHOLE else (least, most)
        return between(np.where(wraps, ends[0], a.low), np.where(wraps, ends[1], a.high), 0, dtype)
    info, eps = jnp.finfo(dtype), ulps * eps_of(dtype)
    largest, tiny = float(info.max), float(info.tiny)

    def down(end: np.ndarray) -> np.ndarray:
        if ulps:
            moved = end * np.where(end > 0, max(1 - eps, 0), 1 + eps)
            if ulps == 1 and info.bits < 64:  # One rounding never passes a value that dtype holds.
                moved = np.where(end.astype(dtype).astype(np.float64) == end, end, moved)
            # Kept wider, or cancelled by a rewrite, an overflow may be finite after all.
            end = np.minimum(moved, largest)
        end = np.where(np.abs(end) < tiny, np.where(end < 0, -tiny, 0), end)
        return np.where(end < -largest, -np.inf, end)

    low, high = down(a.low), -down(-a.high)
    overflows = (
        a.nan if np.isinf(np.array(np.inf).astype(dtype)) else np.isinf(low) | np.isinf(high)
    )
    return between(low, high, a.nan | overflows, dtype)


def union(*parts: Range) -> Range:
    low = functools.reduce(np.minimum, (a.low for a in parts))
    high = functools.reduce(np.maximum, (a.high for a in parts))
    nan = functools.reduce(np.logical_or, (a.nan for a in parts))
    joined = between(low, high, nan, parts[0].dtype)
    joined.causes = frozenset().union(*(a.causes for a in parts))
    return joined


def contains(outer: Range, inner: Range) -> bool:
    inside = (outer.low <= inner.low) & (inner.high <= outer.high) & (outer.nan | ~inner.nan)
    return bool(inside.all()) and (outer.raw is None or outer.raw is inner.raw)

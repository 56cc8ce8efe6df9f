"""Narrows a range by what plain intervals forget: how an operation's operands are related.

These are the facts that the usual repairs rest on, such as `x - max(x) <= 0`.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jfuzz._bounds.floats import fusing
from jfuzz._bounds.floats.ranges import Peak, Range, between, eps_of, rounded
from jfuzz._core.types import Array, is_float
from jfuzz._jaxpr.primitives.facts import function_ulps
from jfuzz._jaxpr.primitives.moves import NUMPY_MOVES
from jfuzz._jaxpr.program import Node

_DEEPEST_ASSUMPTION = 12  # Operations between a test and the value that it guards.


def same_as_operand(node: Node, args: list[Range]) -> Range | None:
    """The operand that the result always is, so that its relations carry over."""
    found = None
    if node.name == "select_n" and args[0].low.size and args[0].low.min() == args[0].high.max():
        found = args[1 + int(np.clip(args[0].low.min(), 0, len(args) - 2))]
    elif node.name == "convert_element_type":
        found = args[0]
    elif node.name == "max":
        floors = [np.all((a.high == -np.inf) & ~a.nan) for a in args]
        found = args[1] if floors[0] else args[0] if floors[1] else None
    out = node.outputs[0].aval
    return found if found and found.shape == out.shape and found.dtype == out.dtype else None


def narrowed(node: Node, args: list[Range], out: Range) -> Range:
    if node.name == "sub" and is_float(out):
        return _difference(*args, out=out)
    if node.name in ("mul", "div") and is_float(out):
        return _normalised(node, *args, out=out)
    if node.name == "dot_general" and args[0] is args[1] and is_float(out):
        sums, batches = node.params["dimension_numbers"]
        if sums[0] == sums[1] and batches[0] == batches[1] and len(out.shape) == len(batches[0]):
            out.low = np.maximum(out.low, 0)
    if node.name == "eq":
        axes = _maximum_along(args[0], args[1])
        if axes is not None and not (args[0].wobble or args[1].wobble or args[0].nan.any()):
            out.peak = Peak(axes, 1)
    if not (args and (peak := args[0].peak)):
        return out
    if node.name == "exp":
        error = (function_ulps(out.dtype) + 2 * abs(peak.least)) * eps_of(out.dtype)
        least = math.exp(min(peak.least, 0)) * max(1 - error, 0)
        out.peak = Peak(peak.axes, float(rounded(least, least, False, out.dtype).low))
    elif node.name == "convert_element_type" and is_float(out):
        out.peak = Peak(peak.axes, float(rounded(peak.least, peak.least, False, out.dtype).low))
    elif node.name == "reduce_sum" and set(peak.axes) <= set(node.params["axes"]):
        if (args[0].low >= 0).all() and peak.least > 4 * float(jnp.finfo(out.dtype).tiny):
            floor = rounded(peak.least, peak.least, False, out.dtype).low
            out.low = np.minimum(np.maximum(out.low, floor), out.high)
    return out


def _difference(a: Range, b: Range, *, out: Range) -> Range:
    error = 2 * (fusing.as_term(a) + fusing.as_term(b))
    error = float(rounded(error, error, False, out.dtype, 0).high)
    if _at_least(b, a):
        out.high = np.maximum(np.minimum(out.high, error), out.low)
    elif _at_least(a, b):
        out.low = np.minimum(np.maximum(out.low, -error), out.high)
    if (axes := _maximum_along(a, b)) is not None and not out.nan.any():
        out.peak = Peak(axes, -error)
    return out


def _at_least(b: Range, a: Range, depth: int = 4) -> bool:
    """Whether `b >= a` wherever neither is NaN, by the way `b` is made."""
    a, b = _uncast(a), _uncast(b)
    if b is a or _maximum_along(a, b) is not None:
        return True
    if not depth or b.shape != a.shape:
        return False
    if any(_at_least(side, a, depth - 1) for side in b.made_by("max")):
        return True
    if any(_at_least(b, side, depth - 1) for side in a.made_by("min")):
        return True
    terms = b.made_by("add")
    return any(
        (other.low >= 0).all() and not other.constant and _at_least(side, a, depth - 1)
        for side, other in zip(terms, terms[::-1])
    )


def _fits_in(a: Range, dtype: np.dtype, depth: int = 8) -> bool:
    """Whether `dtype` holds each value of `a` exactly."""
    own, other = jnp.finfo(a.dtype), jnp.finfo(dtype)
    if own.nmant <= other.nmant and own.minexp >= other.minexp and own.maxexp <= other.maxexp:
        return True
    if a.is_point:
        return bool(np.all(a.low.astype(dtype).astype(np.float64) == a.low))
    sources = a.made_by(*NUMPY_MOVES, "convert_element_type", "reduce_max", "max", "min")
    sources = sources or a.made_by("select_n")[1:]
    return bool(depth and sources) and all(
        is_float(source) and _fits_in(source, dtype, depth - 1) for source in sources
    )


def _uncast(a: Range) -> Range:
    """What `a` is a lossless cast of. The CPU computes bfloat16 in float32, with many of those."""
    for source in a.made_by("convert_element_type"):
        if is_float(a) and is_float(source) and _fits_in(source, a.dtype):
            return _uncast(source)
    return a


def _unmoved(a: Range, shape: tuple[int, ...]) -> tuple[Range, np.ndarray]:
    """What `a` is a rearrangement of, and the element that lands in each place of `shape`."""
    a = _uncast(a)
    if len(operands := a.made_by(*NUMPY_MOVES)) == 1 and a.node:
        source, places = _unmoved(operands[0], operands[0].shape)
        return source, np.broadcast_to(NUMPY_MOVES[a.node.name](a.node, places), shape)
    return a, np.broadcast_to(np.arange(a.low.size).reshape(a.shape), shape)


def _reduced_along(x: Range, reduced: Range, places: np.ndarray) -> tuple[int, ...] | None:
    """The axes of a reduction of an array like `x`, if `places` puts each result on its terms."""
    assert reduced.node
    axes = tuple(reduced.node.params["axes"])
    own = np.expand_dims(np.arange(reduced.low.size).reshape(reduced.shape), axes)
    return axes if np.array_equal(places, np.broadcast_to(own, x.shape)) else None


def _fits(a: Range, shape: tuple[int, ...]) -> bool:
    return np.broadcast_shapes(a.shape, shape) == shape


def _maximum_along(x: Range, m: Range) -> tuple[int, ...] | None:
    if not _fits(m, x.shape):
        return None
    source, places = _unmoved(m, x.shape)
    terms = [_uncast(a) for a in source.made_by("reduce_max")]
    return _reduced_along(x, source, places) if _uncast(x) in terms else None


def _normalised(node: Node, a: Range, b: Range, *, out: Range) -> Range:
    """`x / sqrt(mean(x * x) + eps)` is at most the root of the count, however large `x` is."""
    for x, scale in [(a, b), (b, a)][: 2 if node.name == "mul" else 1]:
        if not _fits(scale, x.shape) or out.nan.any() or not scale.is_finite:
            continue
        root, places = _unmoved(scale, x.shape)
        for total in root.made_by("rsqrt" if node.name == "mul" else "sqrt"):
            squares, floor = _squares_in(x, total, places), total.low.min()
            if squares and squares.share > 0 and total.is_finite and floor > 0:
                ratio = math.sqrt((1 + squares.lost / floor) / squares.share)
                most = 2 * (ratio + x.wobble / math.sqrt(floor))  # Copies may differ.
                low, high = np.clip([out.low, out.high], -most, most)
                return rounded(low, high, False, out.dtype, 0)
    return out


class _Squares(NamedTuple):
    """A value is at least `share * x * x - lost`, where `lost` is what may have underflowed."""

    share: float
    lost: float

    def times(self, factor: float, dtype: np.dtype) -> _Squares:
        """After one operation in `dtype`."""
        kept = factor * (1 - 2 * eps_of(dtype))
        return _Squares(self.share * kept, self.lost * kept + float(jnp.finfo(dtype).tiny))


def _squares_in(x: Range, total: Range, places: np.ndarray) -> _Squares | None:
    """How much of `x * x` the elements of `total` at `places` hold."""
    total, moved = _unmoved(total, total.shape)
    places = moved.ravel()[places]
    scaled = []  # The operands that the total is at least a multiple of.
    for side, other in zip(terms := total.made_by("add"), terms[::-1]):
        if (other.low >= 0).all():
            scaled.append((side, 1.0))
    for side, other in zip(factors := total.made_by("mul"), factors[::-1]):
        if other.constant and (other.low > 0).all():
            scaled.append((side, other.low.min()))
    if (pair := total.made_by("div")) and (pair[1].low > 0).all():
        scaled.append((pair[0], 1 / pair[1].high.max()))
    for side, factor in scaled:
        if side.shape == total.shape and (found := _squares_in(x, side, places)):
            return found.times(factor, total.dtype)
    for squares in map(_uncast, total.made_by("reduce_sum")):
        factors = squares.made_by("mul", "square", "integer_pow")
        if factors and squares.node and squares.node.params.get("y", 2) == 2:
            is_square = all(_uncast(factor) is _uncast(x) for factor in factors)
            if is_square and _reduced_along(x, total, places) is not None:
                return _Squares(1, 0).times(1, squares.dtype)
    return None


def assuming(test: Range, truth: bool, value: Range, redo: Callable[..., Range | None]) -> Range:
    """`value` where the bool `test` is `truth`. `redo(node, args)` runs a rule again, or not."""
    known = _facts(test, truth)
    if not known:
        return value

    def again(a: Range, depth: int) -> Range:
        if a not in known and depth and a.node and a.shape == test.shape:
            args = [again(operand, depth - 1) for operand in a.operands]
            changed = any(new is not old for new, old in zip(args, a.operands))
            known[a] = (redo(a.node, args) if changed else None) or a
        return known.get(a, a)

    return again(value, _DEEPEST_ASSUMPTION)


def _facts(test: Range, truth: bool) -> dict[Range, Range]:
    """Narrower ranges for the values that a test compares."""
    if not (test.node and test.operands):
        return {}
    name, args = test.node.name, test.operands
    if name in ("not", "convert_element_type") and args[0].dtype == np.bool_:
        return _facts(args[0], truth != (name == "not"))
    if name == "ne" and args[1].is_point and not args[1].low.any():  # A bool as a branch's number.
        if [a.dtype for a in args[0].made_by("convert_element_type")] == [np.bool_]:
            return _facts(args[0], truth)
    if name == ("and" if truth else "or") and test.dtype == np.bool_:
        return {k: v for a in args if a.shape == test.shape for k, v in _facts(a, truth).items()}
    if name == "is_finite" and truth:
        most = float(jnp.finfo(args[0].dtype).max)
        return {args[0]: _within(args[0], -most, most, False)}
    if name in ("eq", "ne") and args[0] is args[1] and truth == (name == "eq"):
        return {args[0]: _within(args[0], -np.inf, np.inf, False)}
    if name not in ("gt", "ge", "lt", "le", "eq", "ne") or args[0] is args[1]:
        return {}
    facts = {}
    for a, b, flipped in ((args[0], args[1], False), (args[1], args[0], True)):
        if a.shape != test.shape or a.constant:
            continue
        low, high, nan = a.low, a.high, a.nan & (truth == (name == "ne"))
        if name in ("eq", "ne"):
            if truth == (name == "ne"):
                point = (b.low == b.high) & ~b.nan
                low = np.where(point & (low == b.low), _next(low, a.dtype), low)
                high = np.where(point & (high == b.low), -_next(-high, a.dtype), high)
        elif truth or not b.nan.any():
            strict = (name in ("gt", "lt")) == truth
            if (name in ("gt", "ge")) ^ flipped == truth:
                low = _next(b.low, a.dtype) if strict else b.low
            else:
                high = -_next(-b.high, a.dtype) if strict else b.high
        # Where `a` is used, it may not be just what the test saw.
        facts[a] = _within(a, *fusing.loosened(a, low, high), nan)
        for source in a.made_by("reshape") if a.low.size == 1 else ():  # XLA passes it to a branch.
            parts = facts[a].low, facts[a].high, facts[a].nan
            facts[source] = _within(source, *(part.reshape(source.shape) for part in parts))
    return facts


def _next(bound: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The least value above `bound`, as far as that matters: for integers and at zero."""
    if not jnp.issubdtype(dtype, jnp.floating):
        return bound + 1
    return np.where(bound == 0, float(jnp.finfo(dtype).smallest_subnormal), bound)


def _within(a: Range, low: Array, high: Array, nan: Array) -> Range:
    """Where no value is left the branch isn't taken, so any one value will do."""
    low = np.maximum(a.low, low)
    out = between(low, np.maximum(np.minimum(a.high, high), low), nan, a.dtype)
    causes = frozenset() if out.is_finite else a.causes
    return dataclasses.replace(a, low=out.low, high=out.high, nan=out.nan, causes=causes, peak=None)

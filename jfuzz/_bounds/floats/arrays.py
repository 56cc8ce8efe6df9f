"""Interval rules for operations that move, index or reduce elements."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._bounds.floats.fusing import largest_regrouping
from jfuzz._bounds.floats.ranges import Range, between, eps_of, rounded, union
from jfuzz._bounds.reals.problem import wide
from jfuzz._core import compiling
from jfuzz._core.types import Array, is_bool, is_float
from jfuzz._jaxpr.primitives.moves import NUMPY_MOVES
from jfuzz._jaxpr.program import Node

Rule = Callable[..., Range | list[Range] | None]  # None where the rule doesn't apply.
ARRAYS: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(fn: Rule) -> Rule:
        ARRAYS.update(dict.fromkeys(names, fn))
        return fn

    return register


def _spread(node: Node, a: Range, axis: Any = None) -> Range:
    """Any element along `axis` may land in any place."""
    low, high, nan = (
        np.broadcast_to(reduce(part, axis, keepdims=axis is not None), node.outputs[0].aval.shape)
        for reduce, part in ((np.min, a.low), (np.max, a.high), (np.any, a.nan))
    )
    return between(low, high, nan, a.dtype)


def _bind(node: Node, *args: Any, **changed: Any) -> list[np.ndarray]:
    with wide():
        return [np.asarray(out) for out in node.bind(*args, **changed)]


@rule(*NUMPY_MOVES)
def _move(node: Node, *args: Range) -> Range:
    move = NUMPY_MOVES[node.name]
    low, high, nan = (move(node, *(getattr(a, p) for a in args)) for p in ("low", "high", "nan"))
    return between(low, high, nan, args[0].dtype)


@rule("rev", "pad", "split", "unstack", "tile")
def _other_move(node: Node, *args: Range) -> list[Range]:
    return _moved(args, lambda *parts: _bind(node, *parts))


def _moved(args: Any, move: Callable[..., list[np.ndarray]]) -> list[Range]:
    """Moves the elements' numbers, since a device may flush the bounds. 0 is a fill value."""
    starts = np.cumsum([1, *(a.low.size for a in args)])
    numbers = [start + np.arange(a.low.size).reshape(a.shape) for start, a in zip(starts, args)]
    pools = [
        np.concatenate([[fill], *(getattr(a, part).ravel() for a in args)])
        for part, fill in (("low", -np.inf), ("high", np.inf), ("nan", True))
    ]
    return [rounded(*(pool[at] for pool in pools), args[0].dtype, 0) for at in move(*numbers)]  # type: ignore[call-arg]


def _indices(args: Any) -> list[np.ndarray]:
    return [a.low.astype(a.dtype) for a in args]


@rule("dynamic_slice")
def _dynamic_slice(node: Node, a: Range, *starts: Range) -> list[Range] | Range:
    if all(start.is_point for start in starts):
        return _moved([a], lambda part: _bind(node, part, *_indices(starts)))
    return _spread(node, a)


@rule("dynamic_update_slice")
def _update_slice(node: Node, a: Range, update: Range, *starts: Range) -> list[Range] | Range:
    if all(start.is_point for start in starts):
        return _moved([a, update], lambda *parts: _bind(node, *parts, *_indices(starts)))
    return union(a, _spread(node, update))


@rule("gather")
def _gather(node: Node, a: Range, index: Range) -> Range:
    fills = node.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    if index.is_point:
        (out,) = _moved([a], lambda part: _bind(node, part, *_indices([index]), fill_value=0))
        return out
    out, axes = _spread(node, a), node.params["dimension_numbers"].start_index_map
    last = [a.shape[axis] - node.params["slice_sizes"][axis] for axis in axes]
    if not fills or ((index.low >= 0) & (index.high <= last)).all():
        return out
    fill = np.float64(np.nan if node.params["fill_value"] is None else node.params["fill_value"])
    return union(out, rounded(fill, fill, np.isnan(fill), a.dtype, 0))


@rule("scatter", "scatter-min", "scatter-max")
def _scatter(node: Node, a: Range, index: Range, updates: Range) -> Range | list[Range] | None:
    if node.name == "scatter" and node.params["update_jaxpr"] is not None:
        return None
    if node.name == "scatter" and index.is_point and node.params["unique_indices"]:
        return _moved([a, updates], lambda x, y: _bind(node, x, *_indices([index]), y))
    return union(a, _spread(node, updates))


def _summed(node: Node, terms: int, nan: Array, total: Callable[[str, int], Any]) -> Range:
    """Sums of at most `terms` terms, in any order.

    A partial sum may overflow though the whole doesn't, so `total(end, sign)` sums the sizes of
    the terms' `"low"` or `"high"` ends that have one sign.
    """
    dtype = node.outputs[0].aval.dtype
    sums = [total(end, sign) for end in ("low", "high") for sign in (1, -1)]
    low_plus, low_minus, high_plus, high_minus = sums
    if not jnp.issubdtype(dtype, jnp.floating):
        inexact = np.maximum(low_minus, high_plus) >= 2.0**52
        return rounded(
            np.where(inexact, -np.inf, low_plus - low_minus), high_plus - high_minus, 0, dtype
        )
    # Each addition errs by eps / 2, here with a margin. The cap keeps `expm1` from overflowing.
    error = math.expm1(min(terms * eps_of(dtype) * 0.6, 700))
    flushed = terms * float(jnp.finfo(dtype).tiny)
    partial = rounded(-low_minus * (1 + error), high_plus * (1 + error), False, dtype)

    def down(plus: Array, minus: Array, overflows: Array) -> np.ndarray:
        kept = np.maximum(np.minimum(plus, np.finfo(float).max) * (1 - error) - flushed, 0)
        return np.where(overflows, -np.inf, kept - minus * (1 + error) - flushed * (minus > 0))

    falls, rises = np.isinf(partial.low), np.isinf(partial.high)
    ends = down(low_plus, low_minus, falls), -down(high_minus, high_plus, rises)
    return rounded(*ends, nan | falls & rises, dtype)


def _part(values: np.ndarray, sign: int) -> np.ndarray:
    return np.maximum(sign * values, 0)


def _sum_rule(node: Node, terms: int, args: Any, add: Callable[..., np.ndarray]) -> Range:
    def total(end: str, sign: int) -> np.ndarray:
        return add(*(_part(getattr(a, end), sign) for a in args))

    nan = add(*(a.nan.astype(float) for a in args)) > 0
    return _summed(node, terms, nan, total)


@rule("reduce_sum")
def _reduce_sum(node: Node, a: Range) -> Range:
    axes = tuple(node.params["axes"])
    return _sum_rule(node, math.prod(a.shape[n] for n in axes), [a], lambda part: part.sum(axes))


def _running(node: Node, ufunc: np.ufunc, values: np.ndarray) -> np.ndarray:
    axis = node.params["axis"]
    flip = (axis,) if node.params["reverse"] else ()
    return np.flip(ufunc.accumulate(np.flip(values, flip), axis), flip)


@rule("cumsum")
def _cumsum(node: Node, a: Range) -> Range:
    return _sum_rule(node, a.shape[node.params["axis"]], [a], lambda p: _running(node, np.add, p))


@rule("reduce_window_sum")
def _window_sum(node: Node, a: Range) -> Range:
    terms = math.prod(node.params["window_dimensions"])
    return _sum_rule(node, terms, [a], lambda part: _bind(node, part)[0])


@rule("scatter-add")
def _scatter_add(node: Node, a: Range, index: Range, updates: Range) -> Range:
    def add(into: np.ndarray, more: np.ndarray) -> np.ndarray:
        options = {name: node.params[name] for name in ("dimension_numbers", "mode")}
        with wide():
            return np.asarray(lax.scatter_add(into, _indices([index])[0], more, **options))

    if index.is_point:
        return _sum_rule(node, math.prod(index.shape[:-1]) + 1, [a, updates], add)
    maybe = union(updates, between(0, 0, False, a.dtype))
    return _sum_rule(node, updates.low.size + 1, [a, maybe], lambda into, more: into + more.sum())


@rule("select_and_scatter_add")
def _pooling_gradient(node: Node, source: Range, a: Range) -> Range:
    terms = math.prod(node.params["window_dimensions"])
    maybe = union(source, between(0, 0, False, a.dtype))
    return _sum_rule(node, terms, [maybe], lambda part: np.full(a.shape, terms * part.max()))


def _dot(node: Node, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    (a_sum, b_sum), (a_batch, b_batch) = node.params["dimension_numbers"]

    def matrices(x: np.ndarray, batch: Any, summed: Any) -> np.ndarray:
        free = [n for n in range(x.ndim) if n not in (*batch, *summed)]
        sizes = (math.prod(x.shape[n] for n in axes) for axes in (batch, free, summed))
        return x.transpose(*batch, *free, *summed).reshape(*sizes)

    product = matrices(a, a_batch, a_sum) @ matrices(b, b_batch, b_sum).mT
    return product.reshape(node.outputs[0].aval.shape)


@rule("dot_general", "conv_general_dilated")
def _products(node: Node, a: Range, b: Range) -> Range | None:
    if node.name == "dot_general":
        terms = math.prod(a.shape[n] for n in node.params["dimension_numbers"][0][0])
        product = lambda x, y: _dot(node, x, y)  # noqa: E731
    else:
        terms = b.low.size // b.shape[node.params["dimension_numbers"].rhs_spec[0]]
        product = lambda x, y: _bind(node, x, y, preferred_element_type=None, precision=None)[0]  # noqa: E731
    if is_bool(a):
        return None
    if is_float(a) and not compiling.on_cpu():  # There, operands may lose their low bits.
        ulps = max(2.0**-7 / eps_of(a.dtype), 1)
        a, b = (rounded(x.low, x.high, x.nan, x.dtype, ulps) for x in (a, b))
    # One infinity or NaN may spoil every sum that it is in.
    bad = [x.nan | x.infinite for x in (a, b)]
    nan: Any = False
    if bad[0].any() or bad[1].any():
        nan = product(bad[0] * 1.0, np.ones(b.shape)) + product(np.ones(a.shape), bad[1] * 1.0) > 0
        nan |= node.name != "dot_general" and bad[1].any()  # Padding meets it too.
    a, b = (
        between(np.where(m, 0, x.low), np.where(m, 0, x.high), 0, x.dtype)
        for m, x in zip(bad, (a, b))
    )

    def total(end: str, sign: int) -> np.ndarray:
        """The positive or negative parts of the products' lower or upper ends."""
        outer = (end == "high") == (sign > 0)  # The largest of that sign, not the least.
        size = [
            {s: _part(x.high if outer == (s > 0) else x.low, s) for s in (1, -1)} for x in (a, b)
        ]
        return sum(product(size[0][s], size[1][s * sign]) for s in (1, -1))  # type: ignore[return-value]

    out = _summed(node, terms + 1, nan, total)
    return rounded(
        np.where(nan, -np.inf, out.low), np.where(nan, np.inf, out.high), out.nan, out.dtype, 0
    )


@rule("reduce_max", "reduce_min", "reduce_or", "reduce_and")
def _reduce_extreme(node: Node, a: Range) -> Range | None:
    if node.name in ("reduce_or", "reduce_and") and not is_bool(a):
        return None
    axes, top = tuple(node.params["axes"]), node.name in ("reduce_max", "reduce_or")
    pick, start = (np.max, -np.inf) if top else (np.min, np.inf)
    start = float(not top) if is_bool(a) else start
    low, high = (pick(end, axes, initial=start) for end in (a.low, a.high))
    return rounded(low, high, a.nan.any(axes), a.dtype, 0)


@rule("cummax", "cummin")
def _running_extreme(node: Node, a: Range) -> Range:
    pick = np.maximum if node.name == "cummax" else np.minimum
    low, high = (_running(node, pick, end) for end in (a.low, a.high))
    return between(low, high, _running(node, np.logical_or, a.nan), a.dtype)


@rule("reduce_window_max", "reduce_window_min")
def _window_extreme(node: Node, a: Range) -> Range:
    low, high, nan = (_bind(node, part)[0] for part in (a.low, a.high, a.nan * 1.0))
    return rounded(low, high, nan > 0 if node.name.endswith("max") else a.nan.any(), a.dtype, 0)


@rule("reduce_prod", "cumprod")
def _reduce_prod(node: Node, a: Range) -> Range:
    """In any order, a partial product is between those of the small and of the large factors."""
    axes = tuple(node.params["axes"]) if node.name == "reduce_prod" else (node.params["axis"],)
    keep = node.name == "cumprod"
    most = np.maximum(a.magnitude, 1).prod(axes, keepdims=keep)
    least = np.clip(a.low, 0, 1).prod(axes, keepdims=keep)
    terms = math.prod(a.shape[n] for n in axes)
    if factor := largest_regrouping(a):
        least, most = 0 * least, np.maximum(most, np.float64(factor) ** terms)
    low = np.where((a.low >= 0).all(axes, keepdims=keep), least, -most)
    out = rounded(low, most, a.nan.any(axes, keepdims=keep), a.dtype, terms)
    out.nan = out.nan | out.infinite & is_float(a)
    return _spread(node, out, ()) if keep else out


@rule("argmax", "argmin")
def _argmax(node: Node, a: Range) -> Range:
    last, out = a.shape[node.params["axes"][0]] - 1, node.outputs[0].aval
    return between(np.zeros(out.shape), last, False, out.dtype)


@rule("sort")
def _sort(node: Node, *args: Range) -> list[Range]:
    return [_spread(node, a, node.params["dimension"]) for a in args]


@rule("top_k")
def _top_k(node: Node, a: Range) -> list[Range]:
    axis, places = node.params.get("axis", -1), node.outputs[1].aval
    return [
        _spread(node, a, axis),
        between(np.zeros(places.shape), a.shape[axis] - 1, 0, places.dtype),
    ]

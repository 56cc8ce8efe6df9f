"""Interval rules for operations that work element by element."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jfuzz._bounds.floats.ranges import Range, between, eps_of, rounded
from jfuzz._core.types import Array, is_bool, is_float
from jfuzz._jaxpr.primitives.curves import CURVES
from jfuzz._jaxpr.primitives.facts import function_ulps
from jfuzz._jaxpr.program import Node

Rule = Callable[..., Range | None]  # None where the rule doesn't apply.
ELEMENTWISE: dict[str, Rule] = {}

_INF = math.inf
_POW_ERROR = 1e-3  # Relative. As exp(b * log(a)), its error grows with the logarithm.
_FAR_ANGLE = 1e4  # Beyond it, a sine's reduction of its argument isn't trusted.


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(fn: Rule) -> Rule:
        ELEMENTWISE.update(dict.fromkeys(names, fn))
        return fn

    return register


def _dtype(node: Node) -> Any:
    return node.outputs[0].aval.dtype


def _extremes(values: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    return functools.reduce(np.fmin, values), functools.reduce(np.fmax, values)


def _approximated(low: Array, high: Array, nan: Array, dtype: np.dtype) -> Range:
    return rounded(low, high, nan, dtype, function_ulps(dtype))


def _clipped(a: Range, least: Array, most: Array) -> Range:
    return between(np.clip(a.low, least, most), np.clip(a.high, least, most), a.nan, a.dtype)


def negative(a: Range) -> Range:
    return between(-a.high, -a.low, a.nan, a.dtype)


def plus(a: Range, b: Range, dtype: np.dtype) -> Range:
    cancels = (a.high == _INF) & (b.low == -_INF) | (a.low == -_INF) & (b.high == _INF)
    return rounded(a.low + b.low, a.high + b.high, a.nan | b.nan | cancels, dtype)


def times(a: Range, b: Range, dtype: np.dtype) -> Range:
    corners = [
        np.where((x == 0) | (y == 0), 0, x * y) for x in (a.low, a.high) for y in (b.low, b.high)
    ]
    invalid = a.holds_zero & b.infinite | b.holds_zero & a.infinite
    return rounded(*_extremes(corners), a.nan | b.nan | invalid, dtype)


def over(a: Range, b: Range, dtype: np.dtype) -> Range:
    """A zero may have either sign."""
    low, high = _extremes([x / y for x in (a.low, a.high) for y in (b.low, b.high)])
    invalid = a.holds_zero & b.holds_zero | a.infinite & b.infinite
    low, high = np.where(b.holds_zero, -_INF, low), np.where(b.holds_zero, _INF, high)
    exact = np.all((b.low == b.high) & (np.abs(np.frexp(b.low)[0]) == 0.5))  # Powers of two.
    return rounded(low, high, a.nan | b.nan | invalid, dtype, 1 if exact else 2)


def absolute(a: Range) -> Range:
    return between(np.maximum(np.maximum(a.low, -a.high), 0), a.magnitude, a.nan, a.dtype)


def power(a: Range, exponent: int, dtype: np.dtype) -> Range:
    base, size = absolute(a) if exponent % 2 == 0 else a, abs(exponent)
    out = rounded(base.low**size, base.high**size, a.nan & (size > 0), dtype, max(size - 1, 1))
    return over(between(1, 1, False, dtype), out, dtype) if exponent < 0 else out


@rule("neg", "abs")
def _sign_change(node: Node, a: Range) -> Range:
    out = negative(a) if node.name == "neg" else absolute(a)
    return rounded(out.low, out.high, out.nan, a.dtype, 0)


@rule("add", "add_any", "sub")
def _add(node: Node, a: Range, b: Range) -> Range:
    return plus(a, negative(b) if node.name == "sub" else b, _dtype(node))


@rule("mul")
def _mul(node: Node, a: Range, b: Range) -> Range:
    return power(a, 2, _dtype(node)) if a is b else times(a, b, _dtype(node))


@rule("div")
def _div(node: Node, a: Range, b: Range) -> Range:
    if is_float(a):
        return over(a, b, a.dtype)
    ratio = over(a, b, np.dtype(np.float64))
    if a.is_point and b.is_point and not b.holds_zero.any():
        ratio.low = ratio.high = np.sign(a.low * b.low) * (np.abs(a.low) // np.abs(b.low))
    return rounded(np.trunc(ratio.low), np.trunc(ratio.high), False, a.dtype)


@rule("rem")
def _rem(node: Node, a: Range, b: Range) -> Range:
    most = np.minimum(a.magnitude, np.where(b.holds_zero, _INF, b.magnitude - (not is_float(a))))
    low, high = np.where(a.low < 0, -most, 0), np.where(a.high > 0, most, 0)
    if not is_float(a) and a.is_point and b.is_point and not b.holds_zero.any():
        low = high = np.fmod(a.low, b.low)
    return rounded(low, high, a.nan | b.nan | a.infinite | b.holds_zero, a.dtype, 0)


@rule("integer_pow", "square")
def _integer_pow(node: Node, a: Range) -> Range | None:
    exponent = node.params.get("y", 2)
    return power(a, exponent, a.dtype) if is_float(a) or exponent >= 0 else None


@rule("pow")
def _pow(node: Node, a: Range, b: Range) -> Range | None:
    if not is_float(a):
        return None
    whole, size = (b.low == b.high) & (b.low % 1 == 0), absolute(a)
    low, high = _extremes([x**y for x in (size.low, size.high) for y in (b.low, b.high)])
    signed = (a.low < 0) & ~(whole & (b.low % 2 == 0)) | (a.low == 0) & (b.low < 0)
    low = np.where(signed, -high, low * (1 - _POW_ERROR))
    out = _approximated(low, high, a.nan | b.nan, a.dtype)
    return rounded(
        out.low * np.where(signed, 1 + _POW_ERROR, 1),
        out.high * (1 + _POW_ERROR),
        out.nan | (a.low < 0) & ~whole,
        a.dtype,
    )


@rule("max", "min")
def _max(node: Node, a: Range, b: Range) -> Range:
    pick = np.maximum if node.name == "max" else np.minimum
    return between(pick(a.low, b.low), pick(a.high, b.high), a.nan | b.nan, a.dtype)


@rule("clamp")
def _clamp(node: Node, least: Range, a: Range, most: Range) -> Range:
    low = np.minimum(np.maximum(a.low, least.low), most.low)
    high = np.minimum(np.maximum(a.high, least.high), most.high)
    return between(low, high, least.nan | a.nan | most.nan, a.dtype)


@rule(*(name for name, curve in CURVES.items() if curve.monotonic))
def _monotonic(node: Node, a: Range) -> Range:
    curve = CURVES[node.name]
    fn, (start, stop), (least, most) = curve.exact, curve.domain, curve.image
    if curve.scales:
        a = rounded(a.low, a.high, a.nan, a.dtype, 2)
    inside, invalid = _clipped(a, start, stop), (a.low < start) | (a.high > stop)
    low, high = _extremes([fn(inside.low), fn(inside.high)])
    if node.name == "rsqrt":
        low = np.where(a.holds_zero, -_INF, low)
    if node.name == "cbrt":  # Of a subnormal, the CPU's is tiny but may have either sign.
        tiny = float(np.finfo(np.float64 if a.dtype == np.float64 else np.float32).tiny)
        near, size = (a.low < tiny) & (a.high > -tiny) & (a.magnitude > 0), 2 * np.cbrt(tiny)
        low = np.where(near, np.minimum(low, -size), low)
        high = np.where(near, np.maximum(high, size), high)
    if node.name == "logistic":  # As 1 / (1 + exp(-x)), it is 0 once the exp overflows.
        low = np.where(low < 4 / float(jnp.finfo(a.dtype).max), 0, low)
    out = _approximated(low, high, a.nan | invalid, a.dtype)
    if node.name in ("exp", "exp2", "log"):  # Exact at 0 and 1, where signs are decided.
        pivot, there = (1, 0) if node.name == "log" else (0, 1)
        out = _clipped(
            out, np.where(a.low >= pivot, there, -_INF), np.where(a.high <= pivot, there, _INF)
        )
    return _clipped(out, least, most)


@rule("cosh")
def _cosh(node: Node, a: Range) -> Range:
    size = absolute(rounded(a.low, a.high, a.nan, a.dtype, 4))
    return _approximated(np.cosh(size.low), np.cosh(size.high), a.nan, a.dtype)


@rule("sin", "cos")
def _wave(node: Node, a: Range) -> Range:
    turns = [end / (2 * math.pi) - (node.name == "sin") / 4 for end in (a.low, a.high)]
    low, high = _extremes([getattr(np, node.name)(end) for end in (a.low, a.high)])
    far = a.magnitude > _FAR_ANGLE
    error = function_ulps(a.dtype) * eps_of(a.dtype) * (1 + a.magnitude)
    high = np.where(far | (np.floor(turns[1]) >= turns[0]), 1, high + error)
    low = np.where(far | (np.floor(turns[1] - 0.5) >= turns[0] - 0.5), -1, low - error)
    return _clipped(between(low, high, a.nan | a.infinite, a.dtype), -1, 1)


@rule("atan2")
def _atan2(node: Node, a: Range, b: Range) -> Range:
    """The CPU gives NaN for two subnormals, though it flushes those that arithmetic makes."""
    small = a.holds_zero & b.holds_zero & (a.magnitude > 0) & (b.magnitude > 0)
    flushed = any(x.made_by("sqrt", "add", "sub", "mul", "div") for x in (a, b))
    invalid = small & (not flushed and a.dtype != np.float16)
    low, high = _extremes([np.arctan2(y, x) for y in (a.low, a.high) for x in (b.low, b.high)])
    jumps = a.holds_zero & (b.low <= 0)  # Elsewhere the extremes are at the corners.
    low, high = np.where(jumps, -math.pi, low), np.where(jumps, math.pi, high)
    return _approximated(low, high, a.nan | b.nan | invalid, a.dtype)


@rule("lgamma", "digamma")
def _gamma(node: Node, a: Range) -> Range:
    """Coarse bounds, for operands away from the poles."""
    usable = (a.low > 1e-30) & (a.high < 1e30)
    size = 2 + 1 / a.low + a.high * (np.abs(np.log(a.high)) if node.name == "lgamma" else 1)
    return _approximated(
        np.where(usable, -size, -_INF), np.where(usable, size, _INF), a.nan | ~usable, a.dtype
    )


@rule("floor", "ceil", "round", "sign")
def _stairs(node: Node, a: Range) -> Range:
    if node.name == "round":  # Whichever way ties go.
        return between(np.ceil(a.low - 0.5), np.floor(a.high + 0.5), a.nan, a.dtype)
    fn = getattr(np, node.name)
    return between(fn(a.low), fn(a.high), a.nan, a.dtype)


def _truth(always: Array, maybe: Array) -> Range:
    return between(always, maybe, False, np.dtype(bool))


@rule("gt", "lt", "ge", "le")
def _compare(node: Node, a: Range, b: Range) -> Range:
    a, b = (a, b) if node.name in ("gt", "ge") else (b, a)
    holds = np.greater if node.name in ("gt", "lt") else np.greater_equal
    return _truth(holds(a.low, b.high) & ~(a.nan | b.nan), holds(a.high, b.low))


@rule("eq", "ne")
def _equal(node: Node, a: Range, b: Range) -> Range:
    same = (a is b) | (a.low == b.high) & (a.high == b.low)
    always, maybe = same & ~(a.nan | b.nan), (a.low <= b.high) & (b.low <= a.high)
    return _truth(always, maybe) if node.name == "eq" else _truth(~maybe, ~always)


@rule("is_finite")
def _is_finite(node: Node, a: Range) -> Range:
    return _truth(~(a.nan | a.infinite), (a.low < _INF) & (a.high > -_INF))


@rule("not")
def _not(node: Node, a: Range) -> Range | None:
    return _truth(1 - a.high, 1 - a.low) if is_bool(a) else None


@rule("and", "or")
def _bits(node: Node, a: Range, b: Range) -> Range | None:
    if is_bool(a):
        pick = np.minimum if node.name == "and" else np.maximum
        return _truth(pick(a.low, b.low), pick(a.high, b.high))
    if (a.low < 0).any() or (b.low < 0).any():
        return None
    if node.name == "and":
        return rounded(0, np.minimum(a.high, b.high), False, a.dtype)
    most = np.minimum(a.high + b.high, jnp.iinfo(a.dtype).max)
    return rounded(np.maximum(a.low, b.low), most, False, a.dtype)


@rule("shift_right_logical")
def _shift_right(node: Node, a: Range, by: Range) -> Range | None:
    if (a.low < 0).any() or (by.low < 0).any():
        return None
    return rounded(np.floor(a.low / 2**by.high), np.floor(a.high / 2**by.low), False, a.dtype)


@rule("bitcast_convert_type")
def _bitcast(node: Node, a: Range) -> Range | None:
    """Positive floats are in the order of their bits."""
    new = _dtype(node)
    if (
        a.dtype.kind != "u"
        or a.dtype.itemsize != new.itemsize
        or not is_float(node.outputs[0].aval)
    ):
        return None
    if (a.high > np.array(jnp.finfo(new).max, new).view(a.dtype)).any():
        return None
    low, high = (end.astype(a.dtype).view(new).astype(np.float64) for end in (a.low, a.high))
    return rounded(low, high, False, new, 0)


@rule("convert_element_type")
def _convert(node: Node, a: Range) -> Range:
    new = node.outputs[0].aval
    if is_bool(new):
        return _truth(~a.holds_zero, (a.magnitude > 0) | a.nan)
    if not is_float(new):
        low, high = (
            np.where(a.nan, side * _INF, np.trunc(end)) for side, end in ((-1, a.low), (1, a.high))
        )
        return rounded(low, high, False, new.dtype)
    if not is_float(a):
        a = _clipped(a, -(2.0**64), 2.0**64)
    return rounded(a.low, a.high, a.nan, new.dtype)


@rule("reduce_precision")
def _reduce_precision(node: Node, a: Range) -> Range:
    eps, top = 2.0 ** -node.params["mantissa_bits"], 2 ** (node.params["exponent_bits"] - 1) - 1

    def down(end: np.ndarray) -> np.ndarray:
        end = np.minimum(end * np.where(end > 0, 1 - eps, 1 + eps), 2.0**top)
        end = np.where(end < -(2.0**top) * (2 - eps), -_INF, end)
        return np.where((end > 0) & (end < 2.0 ** (1 - top)), 0, end)

    return rounded(down(a.low), -down(-a.high), a.nan, a.dtype, 0)


@rule("select_n")
def _select(node: Node, which: Range, *cases: Range) -> Range:
    index = _clipped(which, 0, len(cases) - 1)
    taken = [(index.low <= n) & (n <= index.high) for n in range(len(cases))]
    low = functools.reduce(np.minimum, (np.where(t, a.low, _INF) for t, a in zip(taken, cases)))
    high = functools.reduce(np.maximum, (np.where(t, a.high, -_INF) for t, a in zip(taken, cases)))
    nan = functools.reduce(np.logical_or, (t & a.nan for t, a in zip(taken, cases)))
    return between(low, high, nan, cases[0].dtype)

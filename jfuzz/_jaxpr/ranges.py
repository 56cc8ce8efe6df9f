"""A cheap interval pass: one range per array, to drop hazards that no input can reach.

It ignores rounding, so it only guides the search and proves nothing.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jfuzz._core.types import is_bool, is_float, is_integer, is_traced
from jfuzz._jaxpr.primitives.curves import CURVES, Curve, Ends
from jfuzz._jaxpr.primitives.facts import MOVES, Role, with_role
from jfuzz._jaxpr.program import Node, Program, interpret

INF = math.inf


@dataclasses.dataclass(frozen=True, eq=False)
class Range:
    low: float = -INF
    high: float = INF
    varies: bool = False  # Whether it depends on the input.
    maximum_of: Range | None = None
    peak: float = -INF  # Each row holds an element this large, as in `x - max(x)`.


def range_of(constant: Any) -> Range:
    if is_traced(constant) or getattr(constant, "size", 1) == 0:
        return Range()
    if not isinstance(constant, int | float) and not _is_real(constant):
        return Range()
    values = np.asarray(constant)
    with np.errstate(invalid="ignore"):
        return Range(*_hull([float(values.min()), float(values.max())]))


def _is_real(a: Any) -> bool:
    return is_float(a) or is_integer(a) or is_bool(a)


def _hull(values: Sequence[float]) -> Ends:
    return (-INF, INF) if any(map(math.isnan, values)) else (min(values), max(values))


def _union(*ranges: Range) -> Ends:
    return min(r.low for r in ranges), max(r.high for r in ranges)


def _rising(f: Callable[[float], Any]) -> Callable[..., Ends]:
    return lambda node, x: _hull([float(f(x.low)), float(f(x.high))])


def _along(curve: Curve) -> Callable[..., Ends]:
    if not curve.monotonic:
        return lambda node, x: curve.image
    return lambda node, x: _hull(curve.exact(np.clip([x.low, x.high], *curve.domain)).tolist())


def _product(a: Range, b: Range) -> Ends:
    if a is b:
        return _power(a, 2)
    return _hull([p * q if p and q else 0.0 for p in (a.low, a.high) for q in (b.low, b.high)])


def _magnitude(x: Range) -> Ends:
    return max(x.low, -x.high, 0.0), max(-x.low, x.high)


def _reciprocal(x: Range) -> Range:
    if x.low < 0 <= x.high:
        return Range()
    return Range(*_hull([1 / end if end else INF for end in (x.low, x.high)]))


def _power(x: Range, exponent: int) -> Ends:
    ends = _magnitude(x) if exponent % 2 == 0 else (x.low, x.high)
    power = Range(*_hull([float(np.float64(end) ** abs(exponent)) for end in ends]))
    return _union(power if exponent >= 0 else _reciprocal(power))


def _divide(node: Node, a: Range, b: Range) -> Ends:
    low, high = _product(a, _reciprocal(b))
    return (np.trunc(low), np.trunc(high)) if is_integer(node.outputs[0].aval) else (low, high)


def _remainder(node: Node, a: Range, b: Range) -> Ends:
    most = _magnitude(b)[1] - is_integer(node.outputs[0].aval)
    return min(max(a.low, -most), 0.0), max(min(a.high, most), 0.0)


def _sum(node: Node, x: Range) -> Ends:
    terms = max(node.inputs[0].aval.size // max(node.outputs[0].aval.size, 1), 1)
    return max(terms * x.low, x.peak if x.low >= 0 else -INF), terms * x.high


def _cumsum(node: Node, x: Range) -> Ends:
    terms = node.inputs[0].aval.shape[node.params["axis"]]
    return _product(x, Range(1, terms))


def _dot(node: Node, a: Range, b: Range) -> Ends:
    axes = node.params["dimension_numbers"][0][0]
    terms = math.prod(node.inputs[0].aval.shape[axis] for axis in axes)
    squares = a is b and node.outputs[0].aval.size == 1
    return _product(
        Range(*_product(a, b if squares else Range(b.low, b.high))), Range(terms, terms)
    )


def _less(a: Range, b: Range, strict: bool) -> Ends:
    if strict:
        return float(a.high < b.low), float(a.low < b.high)
    return float(a.high <= b.low), float(a.low <= b.high)


def _equal(a: Range, b: Range) -> Ends:
    return float(a.low == a.high == b.low == b.high), float(a.low <= b.high and b.low <= a.high)


def _negated(ends: Ends) -> Ends:
    return 1 - ends[1], 1 - ends[0]


def _logic(combine: Callable[..., float]) -> Callable[..., Ends]:
    def rule(node: Node, a: Range, b: Range) -> Ends:
        known = is_bool(node.outputs[0].aval)
        return (combine(a.low, b.low), combine(a.high, b.high)) if known else (-INF, INF)

    return rule


def _convert(node: Node, x: Range) -> Ends:
    out = node.outputs[0].aval
    if is_bool(out):
        return _negated(_equal(x, Range(0, 0)))
    return (np.trunc(x.low), np.trunc(x.high)) if is_integer(out) else (x.low, x.high)


def _select(node: Node, which: Range, *cases: Range) -> Ends:
    return _union(*([c for n, c in enumerate(cases) if which.low <= n <= which.high] or cases))


def _index(node: Node, x: Range) -> Ends:
    return 0, node.inputs[0].aval.shape[node.params["axes"][0]] - 1


_RULES: dict[str, Callable[..., Ends]] = {
    **dict.fromkeys(
        [*MOVES, "reduce_max", "reduce_min", "reduce_and", "reduce_or", "reduce_precision"],
        lambda node, x, *indices: (x.low, x.high),
    ),
    **dict.fromkeys(with_role(Role.JOINS), lambda node, *parts: _union(*parts)),
    **dict.fromkeys(["add", "add_any"], lambda _, a, b: _hull([a.low + b.low, a.high + b.high])),
    **{name: _along(curve) for name, curve in CURVES.items()},
    **dict.fromkeys(["argmax", "argmin"], _index),
    "sub": lambda node, a, b: _hull([a.low - b.high, a.high - b.low]),
    "neg": lambda node, x: (-x.high, -x.low),
    "mul": lambda node, a, b: _product(a, b),
    "div": _divide,
    "rem": _remainder,
    "abs": lambda node, x: _magnitude(x),
    "square": lambda node, x: _power(x, 2),
    "integer_pow": lambda node, x: _power(x, node.params["y"]),
    "max": lambda node, a, b: (max(a.low, b.low), max(a.high, b.high)),
    "min": lambda node, a, b: (min(a.low, b.low), min(a.high, b.high)),
    "clamp": lambda node, a, x, b: (
        min(max(x.low, a.low), b.low),
        min(max(x.high, a.high), b.high),
    ),
    "floor": _rising(np.floor),
    "ceil": _rising(np.ceil),
    "round": lambda node, x: (np.ceil(x.low - 0.5), np.floor(x.high + 0.5)),
    "sign": _rising(np.sign),
    "iota": lambda node: (0, node.outputs[0].aval.shape[node.params["dimension"]] - 1),
    "reduce_sum": _sum,
    "cumsum": _cumsum,
    "dot_general": _dot,
    "convert_element_type": _convert,
    "select_n": _select,
    "lt": lambda node, a, b: _less(a, b, True),
    "le": lambda node, a, b: _less(a, b, False),
    "gt": lambda node, a, b: _less(b, a, True),
    "ge": lambda node, a, b: _less(b, a, False),
    "eq": lambda node, a, b: _equal(a, b),
    "ne": lambda node, a, b: _negated(_equal(a, b)),
    "and": _logic(min),
    "or": _logic(max),
}


class RangePass:
    """After `run`, `operands[node]` and `results[node]` hold ranges, the latter before overflow."""

    def __init__(self) -> None:
        self.operands: dict[Node, list[Range]] = {}
        self.results: dict[Node, list[Range]] = {}

    def run(self, program: Program, args: Sequence[Range]) -> list[Range]:
        with np.errstate(all="ignore"):
            return interpret(program, args, self._apply, range_of)

    def _apply(self, node: Node, args: list[Range]) -> list[Range]:
        if node.bodies:
            results = self._control_flow(node, args)
        else:
            readable = node.name in _RULES and all(_is_real(v.aval) for v in node.inputs)
            ends = _RULES[node.name](node, *args) if readable else (-INF, INF)
            result = Range(float(ends[0]), float(ends[1]), any(a.varies for a in args))
            results = [_related(node, args, result) for _ in node.outputs]
        self.operands[node], self.results[node] = args, results
        return [within_dtype(r, v.aval) for r, v in zip(results, node.outputs)]

    def _control_flow(self, node: Node, args: list[Range]) -> list[Range]:
        if node.name == "cond":
            branches = [self.run(body, args[1:]) for body in node.bodies]
            varies = any(a.varies for a in args)
            return [Range(*_union(*outs), varies) for outs in zip(*branches)]
        if node.name == "scan":
            constants, carry, scanned = node.scan_operands(args)
            carry, out = self._widen(node.bodies[0], constants, carry, scanned)
            return [*carry, *out[len(carry) :]]
        test_constants, constants, carry = node.while_operands(args)
        carry, _ = self._widen(node.bodies[1], constants, carry, [])
        (test,) = self.run(node.bodies[0], [*test_constants, *carry])
        return [Range(c.low, c.high, c.varies or test.varies) for c in carry]

    def _widen(
        self, body: Program, constants: list[Range], carry: list[Range], scanned: list[Range]
    ) -> tuple[list[Range], list[Range]]:
        while True:
            carry = [Range(c.low, c.high, c.varies) for c in carry]
            out = self.run(body, [*constants, *carry, *scanned])
            wider = [_widened(old, new) for old, new in zip(carry, out)]
            if all(vars(a) == vars(b) for a, b in zip(carry, wider)):
                return carry, out
            carry = wider


def _widened(old: Range, new: Range) -> Range:
    low = old.low if new.low >= old.low else 0.0 if new.low >= 0 else -INF
    return Range(low, old.high if new.high <= old.high else INF, old.varies or new.varies)


def _related(node: Node, args: list[Range], result: Range) -> Range:
    """Adds what clears a stable softmax: `x - max(x) <= 0`, and the sum of its `exp` is >= 1."""
    known: dict[str, Any] = {}
    if node.name == "reduce_max":
        known = {"maximum_of": args[0]}
    elif node.name in ("broadcast_in_dim", "reshape", "stop_gradient", "max", "select_n"):
        known = {"maximum_of": next((a.maximum_of for a in args if a.maximum_of), None)}
    elif node.name == "sub" and args[1].maximum_of is args[0]:
        known = {"high": 0.0, "peak": 0.0}
    elif node.name == "exp" and args[0].peak == 0:
        known = {"peak": 1.0}
    return dataclasses.replace(result, **known)


def within_dtype(r: Range, aval: Any) -> Range:
    if not (is_bool(aval) or is_integer(aval)):
        return r
    least, most = (
        (0, 1) if is_bool(aval) else (jnp.iinfo(aval.dtype).min, jnp.iinfo(aval.dtype).max)
    )
    return r if least <= r.low and r.high <= most else Range(least, most, r.varies)

"""A cheap interval pass: one range per array, to drop hazards that no input can reach.

Each range holds the exact result and what its dtype rounds that to, so an epsilon that a sum
absorbs clears no hazard. It doesn't track NaN, so it only guides the search and proves nothing.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.types import Array, is_bool, is_float, is_integer, is_traced
from jfuzz._jaxpr.primitives.curves import CURVES, Curve, Ends
from jfuzz._jaxpr.primitives.facts import (
    FACTS,
    MOVES,
    UNCHANGED,
    Role,
    Rounding,
    beyond_rules,
    function_ulps,
    is_known_dtype,
    with_casts,
    with_role,
)
from jfuzz._jaxpr.program import Node, Program, interpret

INF = math.inf


class Maximum(NamedTuple):
    """The maxima of `source` over `axes`. `places` has the axis of `source` behind each own one."""

    source: Range
    axes: frozenset[int]
    places: tuple[int | None, ...]


class Peak(NamedTuple):
    """Along `axes`, some element equals `value`, as 0 does in `x - max(x)`."""

    axes: frozenset[int]
    value: float


@dataclasses.dataclass(frozen=True, eq=False)
class Range:
    low: float = -INF
    high: float = INF
    varies: bool = False  # Whether it depends on the input.
    maximum: Maximum | None = None
    peak: Peak | None = None
    offset: float = 0.0  # The size of the constants that were added to it.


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
    return _hull([p * q if p and q else 0.0 for p in (a.low, a.high) for q in (b.low, b.high)])


def _multiply(node: Node, a: Range, b: Range) -> Ends:
    return _power(a, 2) if node.inputs[0] is node.inputs[1] else _product(a, b)


def _magnitude(x: Range) -> Ends:
    return max(x.low, -x.high, 0.0), max(-x.low, x.high)


def _reciprocal(x: Range) -> Range:
    if x.low < 0 <= x.high:
        return Range()
    return Range(*_hull([1 / end if end else INF for end in (x.low, x.high)]))


def _power(x: Range, exponent: int) -> Ends:
    ends = _magnitude(x) if exponent % 2 == 0 else (x.low, x.high)
    return _hull([float(np.float64(end) ** exponent) for end in ends])


def _integer_power(node: Node, x: Range) -> Ends:
    exponent = node.params["y"]
    power = Range(*_power(x, abs(exponent)))
    return _union(power if exponent >= 0 else _reciprocal(within_dtype(power, node.inputs[0].aval)))


def _divide(node: Node, a: Range, b: Range) -> Ends:
    low, high = _product(a, _reciprocal(b))
    return (np.trunc(low), np.trunc(high)) if is_integer(node.outputs[0].aval) else (low, high)


def _remainder(node: Node, a: Range, b: Range) -> Ends:
    most = _magnitude(b)[1] - is_integer(node.outputs[0].aval)
    return min(max(a.low, -most), 0.0), max(min(a.high, most), 0.0)


def _total(node: Node, term: Range, count: int) -> Ends:
    """Of `count` terms. Rounding builds up, but a sum of one sign is never below a term."""
    out = node.outputs[0].aval
    error = count * float(jnp.finfo(out.dtype).eps) / 2 if is_float(out) else 0.0
    return _product(term, Range(max(count * (1 - error), min(count, 1)), count * (1 + error)))


def _sum(node: Node, x: Range) -> Ends:
    axes = frozenset(node.params["axes"])
    low, high = _total(node, x, math.prod(node.inputs[0].aval.shape[axis] for axis in axes))
    if x.peak and x.peak.axes <= axes and x.low >= 0:
        low = max(low, x.peak.value)
    return low, high


def _cumsum(node: Node, x: Range) -> Ends:
    return _union(x, Range(*_total(node, x, node.inputs[0].aval.shape[node.params["axis"]])))


def _dot(node: Node, a: Range, b: Range) -> Ends:
    (first, second), out = node.inputs, node.outputs[0].aval
    sums, batches = node.params["dimension_numbers"]
    same_axes = sums[0] == sums[1] and batches[0] == batches[1]
    count = math.prod(first.aval.shape[axis] for axis in sums[0])
    is_square = first is second and same_axes and out.size * count == first.aval.size
    term = Range(*_power(a, 2)) if is_square else Range(*_product(a, b))
    return _total(node, within_dtype(term, out), count)


def _gather(node: Node, x: Range, indices: Range) -> Ends:
    fills = node.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    fill = node.params["fill_value"]
    if not fills or fill is None or math.isnan(fill):
        return x.low, x.high
    axes, sizes = node.params["dimension_numbers"].start_index_map, node.params["slice_sizes"]
    last = min((node.inputs[0].aval.shape[axis] - sizes[axis] for axis in axes), default=INF)
    is_inside = indices.low >= 0 and indices.high <= last
    return _union(x) if is_inside else _union(x, Range(fill, fill))


def _reduce_precision(node: Node, x: Range) -> Ends:
    eps, top = 2.0 ** -node.params["mantissa_bits"], 2 ** (node.params["exponent_bits"] - 1) - 1
    ends = _product(x, Range(1 - eps, 1 + eps))
    return _within_limits(*ends, tiny=2.0 ** (1 - top), most=2.0**top * (2 - eps))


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
        [*MOVES, "reduce_max", "reduce_min", "reduce_and", "reduce_or"],
        lambda node, x, *indices: (x.low, x.high),
    ),
    **dict.fromkeys(with_role(Role.JOINS), lambda node, *parts: _union(*parts)),
    **dict.fromkeys(["add", "add_any"], lambda _, a, b: _hull([a.low + b.low, a.high + b.high])),
    **{name: _along(curve) for name, curve in CURVES.items()},
    **dict.fromkeys(["argmax", "argmin"], _index),
    "sub": lambda node, a, b: _hull([a.low - b.high, a.high - b.low]),
    "neg": lambda node, x: (-x.high, -x.low),
    "mul": _multiply,
    "div": _divide,
    "rem": _remainder,
    "abs": lambda node, x: _magnitude(x),
    "square": lambda node, x: _power(x, 2),
    "integer_pow": _integer_power,
    "gather": _gather,
    "reduce_precision": _reduce_precision,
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
    "is_finite": lambda node, x: (0, 1),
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
        args = [
            a if value.constant is None else within_dtype(a, value.aval)  # A literal is unrounded.
            for a, value in zip(args, node.inputs)
        ]
        varies = any(a.varies for a in args)
        if node.bodies:
            results = [*map(_unrelated, self._control_flow(node, [*map(_unrelated, args)]))]
        elif node.name not in _RULES or beyond_rules(node):
            results = [Range(varies=varies) for _ in node.outputs]
        elif casting := with_casts(node):
            results = RangePass().run(casting, args)
        else:
            low, high = _approximated(node, _RULES[node.name](node, *args))
            result = Range(float(low), float(high), varies)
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
            carry = [*map(_unrelated, carry)]
            out = self.run(body, [*constants, *carry, *scanned])
            wider = [_widened(old, new) for old, new in zip(carry, out)]
            if all(vars(a) == vars(b) for a, b in zip(carry, wider)):
                return carry, out
            carry = wider


def _widened(old: Range, new: Range) -> Range:
    low = old.low if new.low >= old.low else 0.0 if new.low >= 0 else -INF
    return Range(low, old.high if new.high <= old.high else INF, old.varies or new.varies)


def _unrelated(r: Range) -> Range:
    return Range(r.low, r.high, r.varies)


def _approximated(node: Node, ends: Ends) -> Ends:
    """With the error of a library function, which may give `exp(-1e-7)` as 1."""
    out = node.outputs[0].aval
    if FACTS[node.name].rounding is not Rounding.APPROXIMATES or not is_float(out):
        return ends
    error = min(function_ulps(out.dtype) * float(jnp.finfo(out.dtype).eps), 1)
    low, high = _product(Range(*ends), Range(1 - error, 1 + error))
    least, most = CURVES[node.name].image if node.name in CURVES else (-INF, INF)
    return max(low, least), min(high, most)


def _related(node: Node, args: list[Range], result: Range) -> Range:
    """Adds what clears a stable softmax: `x - max(x) <= 0`, and the sum of its `exp` is >= 1."""
    out = node.outputs[0].aval
    result = dataclasses.replace(result, maximum=_maximum(node, args))
    if node.name == "sub" and (axes := _subtracts_maximum(node, *args)) is not None:
        return dataclasses.replace(result, high=0.0, peak=Peak(axes, 0))
    if node.name == "exp" and (peak := args[0].peak):
        return dataclasses.replace(result, peak=None if peak.value else Peak(peak.axes, 1))
    if node.name == "convert_element_type" and is_float(out):
        return dataclasses.replace(result, peak=args[0].peak, offset=args[0].offset)
    return _with_offset(node, args, result) if is_float(out) else result


def _with_offset(node: Node, args: list[Range], result: Range) -> Range:
    """XLA adds constants first, so `1 - p + 1e-8` loses its epsilon under `jit`."""
    offset = sum(a.offset for a in args)
    sizes = [_magnitude(a)[1] for a in args if not a.varies]
    if node.name in MOVES or node.name == "neg" or node.name == "mul" and sizes == [1]:
        return dataclasses.replace(result, offset=offset)
    if node.name not in ("add", "sub") or not result.varies or INF in sizes:
        return result
    total = offset + sum(sizes)
    error = total * float(jnp.finfo(node.outputs[0].aval.dtype).eps) / 2 if offset else 0.0
    return dataclasses.replace(
        result, low=result.low - error, high=result.high + error, offset=total
    )


def _maximum(node: Node, args: list[Range]) -> Maximum | None:
    """Follows a maximum through the operations that a softmax applies to it."""
    if node.name == "reduce_max":
        axes = frozenset(node.params["axes"])
        kept = (axis for axis in range(node.inputs[0].aval.ndim) if axis not in axes)
        return Maximum(args[0], axes, tuple(kept))
    if node.name == "max" and any(a.high == -INF for a in args):
        found = args[0].maximum or args[1].maximum
        return found if found and len(found.places) == node.outputs[0].aval.ndim else None
    if node.name == "select_n":  # As in `where(isfinite(m), m, 0)`.
        test, taken = args[0].maximum, args[-1].maximum
        return taken if test == taken and is_bool(node.inputs[0].aval) else None
    if len(args) != 1 or not (found := args[0].maximum):
        return None
    if node.name in UNCHANGED or node.name == "is_finite":
        return found
    old, new = node.inputs[0].aval.shape, node.outputs[0].aval.shape
    if node.name == "broadcast_in_dim":
        targets = dict(zip(node.params["broadcast_dimensions"], found.places))
    elif node.name == "reshape" and not node.params["dimensions"] and _long(old) == _long(new):
        behind = [place for place, size in zip(found.places, old) if size != 1]
        targets = dict(zip([axis for axis, size in enumerate(new) if size != 1], behind))
    else:
        return None
    return found._replace(places=tuple(map(targets.get, range(len(new)))))


def _long(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _subtracts_maximum(node: Node, x: Range, other: Range) -> frozenset[int] | None:
    """The axes of the maximum, if each element of `x` meets that of its own row."""
    found, shape = other.maximum, node.inputs[0].aval.shape
    if not found or found.source is not x or len(shape) != node.outputs[0].aval.ndim:
        return None
    places = dict(enumerate(found.places))
    rows = [axis for axis, size in enumerate(shape) if size != 1 and axis not in found.axes]
    return found.axes if all(places.get(axis) == axis for axis in rows) else None


def within_dtype(r: Range, aval: Array) -> Range:
    """Also what the dtype may make of it. A fused operation may see a value unrounded."""
    if not is_known_dtype(aval):
        return r
    if is_float(aval):
        limits = jnp.finfo(aval.dtype)
        with np.errstate(all="ignore"):
            rounded = np.array([r.low, r.high]).astype(aval.dtype).astype(np.float64)
        low, high = float(np.fmin(r.low, rounded[0])), float(np.fmax(r.high, rounded[1]))
        tiny = float(limits.tiny) if aval.dtype != np.float16 else 0.0  # It keeps subnormals.
        low, high = _within_limits(low, high, tiny, float(limits.max))
        return r if (low, high) == (r.low, r.high) else dataclasses.replace(r, low=low, high=high)
    least, most = (
        (0, 1) if is_bool(aval) else (jnp.iinfo(aval.dtype).min, jnp.iinfo(aval.dtype).max)
    )
    return r if least <= r.low and r.high <= most else Range(least, most, r.varies)


def _within_limits(low: float, high: float, tiny: float, most: float) -> Ends:
    """With the zero that a value below `tiny` is flushed to, and the infinity beyond `most`."""
    low = 0.0 if 0 < low < tiny else -INF if low < -most else low
    high = 0.0 if -tiny < high < 0 else INF if high > most else high
    return low, high

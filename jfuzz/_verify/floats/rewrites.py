"""Widens a range to what XLA's algebraic rewrites may make of it.

Under `jit`, `1 - p + 1e-8` is computed as `(1 + 1e-8) - p`, which is 0 at `p = 1`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from jfuzz._jaxpr.primitives.moves import NUMPY_MOVES
from jfuzz._jaxpr.program import Node
from jfuzz._verify.floats.arithmetic import over, times
from jfuzz._verify.floats.ranges import Range, between, eps_of, rounded, union


def widened(node: Node, args: list[Range], out: Range) -> Range:
    if node.name in ("add", "add_any", "sub"):
        return _with_summed_constants(args, out)
    if node.name not in ("mul", "div"):
        return out
    ways = _quotients(args[0], args[1], out.dtype) if node.name == "div" else []
    return _with_multiplied_constants(args, union(out, *ways))


def _unmoved(a: Range) -> Range:
    while len(operands := a.made_by(*NUMPY_MOVES, "convert_element_type", "neg")) == 1:
        a = operands[0]
    return a


def _constants(args: Any, *names: str, depth: int = 100) -> list[np.ndarray]:
    """The sizes of the constants in a chain of such operations."""
    found: list[np.ndarray] = []
    for side, other in zip(args, args[::-1]):
        if side.constant:
            chain = _unmoved(other).made_by(*names) if depth else ()
            earlier = _constants(chain, *names, depth=depth - 1)
            in_place = _unmoved(other) is other
            found += [side.magnitude, *(a if in_place else _any_of(a, names) for a in earlier)]
    return found


def _any_of(sizes: np.ndarray, names: tuple[str, ...]) -> np.ndarray:
    """The one size that does most harm, for constants whose elements have moved."""
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    if "add" in names:
        return sizes.max(initial=0)
    return np.exp(np.abs(np.log(sizes)).max(initial=0))


def _is_chain(args: list[Range], *names: str) -> bool:
    return any(_unmoved(a).made_by(*names) for a in args)


def _with_summed_constants(args: list[Range], out: Range) -> Range:
    sizes = _constants(args, "add", "add_any", "sub")
    if len(sizes) < 2 or not _is_chain(args, "add", "add_any", "sub"):
        return out
    total = sum(np.where(np.isfinite(size), size, 0) for size in sizes)
    overflows = rounded(total, total, False, out.dtype).infinite
    error = np.where(overflows, np.inf, len(sizes) * eps_of(out.dtype) * total)
    return union(out, rounded(out.low - error, out.high + error, overflows, out.dtype, 2))


def _with_multiplied_constants(args: list[Range], out: Range) -> Range:
    """Constant factors are multiplied first, which may overflow or underflow."""
    sizes = _constants(args, "mul", "div")
    if len(sizes) < 2 or not _is_chain(args, "mul", "div"):
        return out
    reach = sum(np.abs(np.log(size[size > 0])).max(initial=0) for size in sizes)
    extreme = rounded(np.exp(-reach), np.exp(reach), False, out.dtype)
    if extreme.low > 0 and extreme.is_finite:
        return rounded(out.low, out.high, out.nan, out.dtype, len(sizes))
    return between(np.full(out.shape, -np.inf), np.inf, True, out.dtype)


def _quotients(a: Range, b: Range, dtype: Any) -> list[Range]:
    """`a * (1 / b)`, and a quotient of quotients as one quotient of products."""
    one = between(1, 1, False, dtype)
    ways = [times(a, over(one, b, dtype), dtype)]
    for top, under in [(a, one), *filter(None, [a.made_by("div")])]:
        for bottom, beneath in [(b, one), *filter(None, [b.made_by("div")])]:
            if under is not one or beneath is not one:
                ways.append(over(times(top, beneath, dtype), times(under, bottom, dtype), dtype))
    return ways

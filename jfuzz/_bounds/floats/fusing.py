"""What fused multiply-adds can do, which LLVM chooses after XLA has shown its program.

A sum may take a product unrounded. So a sum that is computed twice may differ from itself, and a
product may pass a test in its rounded form and enter a sum in its exact one.
"""

from __future__ import annotations

import functools
import math

import jax.numpy as jnp
import numpy as np

from jfuzz._bounds.floats.ranges import Range, eps_of
from jfuzz._core.types import is_bool, is_float
from jfuzz._jaxpr.primitives.facts import FACTS, MOVES, Role, Rounding, with_role
from jfuzz._jaxpr.program import Node

_SUMS = ("add", "add_any", "sub")
# LLVM turns some quotients and powers into products.
_PRODUCTS = ("mul", "div", "square", "integer_pow", "pow")
# Any exact operation may turn out to do nothing, as a cast there and back does, and be left out.
_PASSES_ON = tuple(name for name, facts in FACTS.items() if facts.rounding is Rounding.EXACT)
_DEEPEST_FACTOR = 100  # Beyond it nothing is claimed, which keeps the recursion short.
_NO_STEEPER = (
    *MOVES,
    *with_role(Role.JOINS),
    *"neg select_n convert_element_type max min abs clamp reduce_max reduce_min".split(),
)
_FEW_ROUNDINGS = 8  # By which copies differ where nothing cancels.


def _products_in(a: Range) -> list[Range]:
    """The products that `a` may be, without having been rounded."""
    found, seen, stack = [], {a}, [a]
    while stack:
        top = stack.pop()
        if is_float(top) and top.made_by(*_PRODUCTS):
            found.append(top)
        sources = {s for s in top.made_by(*_PASSES_ON) if not is_bool(s)} - seen
        seen |= sources
        stack += sources
    return found


def largest_regrouping(a: Range) -> float:
    """A bound on any product of some of the factors of `a`, or 0 if `a` is no product.

    A product over an axis may be regrouped with the multiplications that are fused into it.
    """

    @functools.cache
    def bound(part: Range, depth: int = 0) -> np.float64:
        if depth == _DEEPEST_FACTOR:
            return np.float64(np.inf)
        inner = functools.partial(bound, depth=depth + 1)
        sizes = [part.magnitude.max(initial=1)]
        if part.made_by(*_PASSES_ON):
            sizes += map(inner, _products_in(part))
        elif factors := part.made_by("mul"):
            sizes.append(inner(factors[0]) * inner(factors[1]))
        elif sides := part.made_by("div"):
            least = np.maximum(sides[1].low, -sides[1].high).clip(0).min(initial=1)
            sizes.append(inner(sides[0]) / least)
        elif part.node and (base := part.made_by("square", "integer_pow")):
            sizes.append(inner(base[0]) ** abs(part.node.params.get("y", 2)))
        return np.max(sizes)

    return float(bound(a)) if is_float(a) and _products_in(a) else 0.0


def _size(a: Range) -> float:
    """Of the finite values. A mask's `-inf` is the same in every copy."""
    return float(a.magnitude[(a.low != a.high) | np.isfinite(a.low)].max(initial=0))


def as_term(a: Range) -> float:
    """How far `a` may be, as the term of a sum, from what another operation sees."""
    if not (products := _products_in(a)):
        return a.wobble
    size = min(max(map(_size, products)), _size(a))
    underflow = float(jnp.finfo(a.dtype).smallest_subnormal)
    return a.wobble + eps_of(a.dtype) * size + underflow


def wobble(node: Node, args: list[Range], out: Range) -> tuple[float, bool]:
    """The `wobble` of a result, and whether it is `shaky`."""
    floats = [a for a in args if is_float(a)]
    inherited, shaky = max((a.wobble for a in floats), default=0.0), any(a.shaky for a in args)
    if not is_float(out):  # A test of a value that wobbles may go either way.
        return 0.0, out.repeated and bool(inherited or shaky) and not out.is_point
    own = 2 * eps_of(out.dtype) * _size(out) if inherited or node.name in _SUMS else 0.0
    if any(a.shaky and not is_float(a) for a in args):
        return (2 * _size(out), True) if out.repeated else (0.0, False)
    if node.name in _SUMS:
        terms = [as_term(a) for a in args]
        if not any(terms):
            return 0.0, False
        # A sum is never further from its exact value than its steady term is.
        own = min(own, 2 * sum(_size(a) for a, term in zip(args, terms) if term))
        return sum(terms) + own, shaky or _may_cancel(node, *args)
    if node.name in _NO_STEEPER:
        return inherited + own * (node.name == "convert_element_type"), shaky
    if inherited and node.name == "mul":
        a, b = args
        drift = a.wobble * _size(b) + b.wobble * _size(a)
        return (math.inf if math.isnan(drift) else drift + own), shaky
    # Anything else is dear, so XLA computes it once unless its program shows copies.
    if out.repeated and (inherited or node.name == "reduce_sum"):
        return 2 * _size(out), shaky or node.name != "reduce_sum" or bool((args[0].low < 0).any())
    return 0.0, False


def _may_cancel(node: Node, a: Range, b: Range) -> bool:
    below, above = (b.high > 0, b.low < 0) if node.name == "sub" else (b.low < 0, b.high > 0)
    return bool(np.any((a.high > 0) & below | (a.low < 0) & above))


def loosened(a: Range, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Bounds on `a` wherever it is used, from those on the copy that a test saw."""
    if a.repeated and a.shaky:
        error = a.wobble if is_float(a) else math.inf
        return np.fmax(low - error, -np.inf), np.fmin(high + error, np.inf)
    if not is_float(a):
        return low, high
    eps = eps_of(a.dtype) * (_FEW_ROUNDINGS if a.repeated and a.wobble else bool(_products_in(a)))
    return low * np.where(low > 0, 1 - eps, 1 + eps), high * np.where(high > 0, 1 + eps, 1 - eps)

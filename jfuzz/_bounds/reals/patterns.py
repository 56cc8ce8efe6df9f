"""Groups of operations that are bounded as a whole."""

from __future__ import annotations

import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jfuzz._bounds.reals import linear, nonlinear
from jfuzz._bounds.reals.builder import EXACT, Builder, Fixed, Operand, Term, is_zero
from jfuzz._bounds.reals.graph import Precision, call
from jfuzz._core.types import is_float
from jfuzz._jaxpr.primitives.facts import MOVES, is_known_dtype
from jfuzz._jaxpr.primitives.moves import keeps_order
from jfuzz._jaxpr.program import Node, Value

Factors = list[tuple[Operand, int]]  # Each with its power.
_KEEP_FACTORS = (*MOVES, "neg", "convert_element_type")
_LARGE_MATRIX = 1 << 13  # Smaller ones stay dense, so that networks of one shape share their code.
_GATHER_COST = 16  # In products of a dense matrix.
_SAME_ORDER = ("reshape", "squeeze", "broadcast_in_dim", "slice", "stop_gradient")


def leaky(b: Builder, test: Operand, if_true: Operand, if_false: Operand) -> Operand | None:
    """`where(x > 0, s * x, t * x)` as the maximum or the minimum of its branches."""
    if parts := b.operands(test, linear.Sum):  # A negation, 1 - test.
        test, if_true, if_false = (
            (*b.operands(parts[-1], linear.Negate), test)[0],
            if_false,
            if_true,
        )
    _, left, right = b.operands(test, nonlinear.Exceeds) or (test, test, test)
    x, side = (left, 1) if is_zero(right) else (right, -1)
    if not (is_zero(left) or is_zero(right)) or isinstance(x, Fixed):
        return None
    lead = side * (_factor(b, if_true, x) - _factor(b, if_false, x))
    if (lead > 0).all():
        return b.maximum(if_true, if_false)
    return b.minimum(if_true, if_false) if (lead < 0).all() else None


def _factor(b: Builder, a: Operand, x: Term) -> np.ndarray | np.float64:
    """`a / x` where that is known, and NaN where it isn't."""
    a = (*b.operands(a, linear.Regrouped), a)[0]
    if a == x or is_zero(a):
        return np.float64(a == x)
    scaled, by = b.operands(a, linear.Weighted) or (None, None)
    if scaled == x and isinstance(a, Term) and isinstance(by, Fixed) and not by.per_seed:
        if getattr(b.ops[a.position], "fn", None) == call(jnp.multiply):
            return by.floats
    return np.float64("nan")


class Products:
    """Follows chains of products and quotients, whose factors XLA may regroup."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self._factors: dict[Operand, Factors] = {}

    def guarded(self, node: Node, args: list[Operand], out: Operand) -> Operand:
        """The result of a node, with bounds that hold however its factors are grouped."""
        if not (is_known_dtype(aval := node.outputs[0].aval) and is_float(aval)):
            return out
        b, precision = self.builder, Precision.of(aval.dtype)
        if node.name in _KEEP_FACTORS and args[0] in self._factors:
            self._factors[out] = self._factors[args[0]]
        factors = []
        for a, power in zip(args, _powers(node, args)):
            factors += [(inner, power * own) for inner, own in self._factors.get(a, [(a, 1)])]
        is_chain = isinstance(out, Term) and any(a in self._factors for a in args)
        if (
            is_chain
            and node.name in ("add", "add_any", "sub")
            and (common := self._common_factor(*args))
        ):
            # XLA turns `a * c + b * c` into `(a + b) * c`.
            constant, power = common
            inverse = Fixed(np.abs(constant.floats).min() ** -power)
            factors = [(b.times(out, inverse, EXACT), 1), common]
        if factors and is_chain:
            operands, powers = zip(*factors)
            out = b.add(linear.Regrouped, [out, *operands], out.shape, powers, precision)
        if factors:
            self._factors[out] = factors
        return out

    def _common_factor(self, a: Operand, b: Operand) -> tuple[Fixed, int] | None:
        pairs = itertools.product(self._factors.get(a, ()), self._factors.get(b, ()))
        for (first, power), (second, other_power) in pairs:
            if isinstance(first, Fixed) and isinstance(second, Fixed) and power == other_power:
                values = np.union1d(first.floats, second.floats)
                if len(values) == 1 and 0 < abs(values[0]) < math.inf:
                    return first, power
        return None


def _powers(node: Node, args: list[Operand]) -> list[int]:
    """Those of the operands, if the node is a product of them."""
    if node.name == "pow" and isinstance(args[1], Fixed):
        exponent = args[1].floats.max()
        return [int(exponent)] if exponent % 1 == 0 else []
    known = {"mul": [1, 1], "div": [1, -1], "square": [2], "integer_pow": [node.params.get("y", 1)]}
    return known.get(node.name, [])


def sparse(b: Builder, x: Operand, matrix: Fixed, precision: Precision) -> Term | None:
    """The flat `x` times `matrix`, if it is large and has few weights in each row and column."""
    if matrix.per_seed or math.prod(matrix.shape) < _LARGE_MATRIX:
        return None
    parts, weights = [], matrix.floats
    for side in (weights, weights.T):
        most = max((side != 0).sum(0).max(), 1)
        if most * _GATHER_COST > len(side):
            return None
        places = np.argsort(side == 0, 0, kind="stable")[:most]
        parts += [Fixed(np.take_along_axis(side, places, 0)), Fixed(places)]
    options = call(linear.sparse_dot), precision, parts[0].shape[0]
    return b.add(linear.Sparse, [b.flat(x), *parts], matrix.shape[1:], *options)


def logits_behind(scores: Value, makers: dict[Value, Node]) -> Value | None:
    """`z` if the scores are one row of `softmax(z)` or `log_softmax(z)`, which keep its order."""

    def source(value: Value) -> Value:
        while node := makers.get(value):
            floor = node.inputs[0].constant if node.name == "max" else None
            if node.name not in _SAME_ORDER and (floor is None or np.any(floor != -math.inf)):
                break
            if value.aval.size != node.inputs[-1].aval.size or not keeps_order(node):
                break
            value = node.inputs[-1]
        return value

    def made_by(value: Value | None, name: str) -> list[Any]:
        node = makers.get(source(value)) if value else None
        return [*map(source, node.inputs), None][:2] if node and node.name == name else [None] * 2

    if scores.aval.size != scores.aval.shape[-1]:
        return None
    powers, total = made_by(scores, "div")
    centred, logarithm = made_by(scores, "sub")
    if centred:
        total = made_by(logarithm, "log")[0]
        powers = made_by(total, "reduce_sum")[0]
    if not (total and powers) or total.aval.size != 1:
        return None
    exponent = made_by(powers, "exp")[0]
    if made_by(total, "reduce_sum")[0] is not powers or (centred or exponent) is not exponent:
        return None
    logits, peak = made_by(exponent, "sub")
    if not peak or peak.aval.size != 1 or logits.aval.size != scores.aval.size:
        return None
    return logits if made_by(peak, "reduce_max")[0] is logits else None

"""How far honest rounding can move a result.

A compiler may fuse, reassociate, keep extra precision and flush subnormals. So the program is run
many times in NumPy, with the operands and result of each inexact primitive moved at random by a
few units in the last place. A difference within the scatter of those runs is rounding. This
follows cancellation, and comparisons or `floor`s that a last digit can flip, element by element.

The common primitives are written here in NumPy, which owes nothing to XLA and needs no compiling.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence

import jax.numpy as jnp
import numpy as np
from scipy import special

from jfuzz._core.types import Array, PyTree
from jfuzz._jaxpr.primitives.facts import FACTS, Role, Rounding, function_ulps, with_role
from jfuzz._jaxpr.program import Node, Program, Value, interpret
from jfuzz._jaxtest.programs import is_float

Axes = tuple[Sequence[int], Sequence[int]]  # Of the two operands of a product.
_SAMPLES = 200
_SUMS_OF_LARGER_TERMS = {"lgamma", "digamma"}  # Near their roots, their error stays absolute.
_COMPARISONS = with_role(Role.COMPARES)
_ELEMENTWISE: dict[str, Callable[..., Array]] = {
    "add": np.add, "add_any": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative,
    "abs": np.abs, "sign": lambda x: np.where(x == 0, x, np.sign(x)), "square": np.square,
    "max": np.maximum, "min": np.minimum, "rem": np.fmod, "floor": np.floor, "ceil": np.ceil,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal, "is_finite": np.isfinite, "not": np.invert, "and": np.bitwise_and,
    "or": np.bitwise_or, "xor": np.bitwise_xor, "shift_left": np.left_shift,
    "shift_right_arithmetic": np.right_shift, "exp": np.exp, "expm1": np.expm1, "log": np.log,
    "log1p": np.log1p, "sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x), "cbrt": np.cbrt,
    "pow": np.power, "sin": np.sin, "cos": np.cos, "tan": np.tan, "sinh": np.sinh, "cosh": np.cosh,
    "tanh": np.tanh, "asin": np.arcsin, "atan": np.arctan, "atan2": np.arctan2,
    "asinh": np.arcsinh, "logistic": special.expit, "erf": special.erf, "lgamma": special.gammaln,
    "digamma": special.digamma, "stop_gradient": np.copy, "copy": np.copy,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "div": lambda x, y: x / y if is_float(x.dtype) else (x - np.fmod(x, y)) // y,
}  # fmt: skip
_REDUCTIONS: dict[str, Callable[..., Array]] = {
    "reduce_sum": np.sum, "reduce_prod": np.prod, "reduce_max": np.max, "reduce_min": np.min,
    "reduce_and": np.bitwise_and.reduce, "reduce_or": np.bitwise_or.reduce,
}  # fmt: skip


def in_numpy(program: Program, args: Sequence[Array]) -> list[np.ndarray]:
    return _Run(None).program(program, args)


def unexplained(
    got: np.ndarray, want: np.ndarray, sample: Callable[[np.random.Generator], np.ndarray]
) -> tuple[tuple[int, ...], float] | None:
    """The index and tolerance of the worst difference beyond the scatter of `sample`."""
    got, want, floating = widen(got), widen(want), is_float(got.dtype)
    with np.errstate(all="ignore"):
        open_ = (got != want) & ~(np.isnan(got) & np.isnan(want))
        finite = np.isfinite(got) & np.isfinite(want)
        gap = np.where(finite, np.abs(got.astype(float) - want.astype(float)), np.inf)
        low = high = tolerance = np.zeros(got.shape)
        rng = np.random.default_rng(0)
        for number in range(_SAMPLES):
            if not open_.any():
                return None
            drawn = widen(sample(rng))
            usable = np.isfinite(drawn)
            if floating:
                drawn = np.where(usable, drawn, np.nan)
            low, high = (np.fmin(low, drawn), np.fmax(high, drawn)) if number else (drawn, drawn)
            if floating:
                tolerance = np.nan_to_num(1.5 * (high - low))
                open_ &= np.where(finite, gap > tolerance, usable)
            else:
                open_ &= low == high
        open_ &= ~np.isnan(low)  # Rounding always overflowed it, so nothing is known.
        if not open_.any():
            return None
        worst = np.argmax(np.where(open_, gap / np.maximum(tolerance, 1e-300), -1))
    index = tuple(int(n) for n in np.unravel_index(worst, got.shape))
    return index, float(tolerance[index])


def shaken(
    program: Program, args: Sequence[Array], rng: np.random.Generator, recomputes: bool = False
) -> list[np.ndarray]:
    """The outputs under one random choice of rounding errors.

    XLA may compute a value again for each reader, with a fused multiply-add in only one copy, so
    that `x == x.max()` holds nowhere. `recomputes` allows that. A derivative gets no such excuse,
    for it would be wholly wrong.
    """
    return _Run(rng, _rounded(program, False) if recomputes else set()).program(program, args)


def _rounded(program: Program, inputs_too: bool) -> set[Value]:
    """The values that depend on an inexact primitive."""
    found = {*program.inputs} if inputs_too else set()
    for node in program.nodes:
        reads_one = not found.isdisjoint(node.inputs)
        inner = set().union(*(_rounded(body, reads_one) for body in node.bodies))
        if reads_one or inner or _error(node):
            found |= {*node.outputs, *inner}
    return found


def nudged(args: Sequence[np.ndarray], rng: np.random.Generator) -> list[np.ndarray]:
    """The floats among `args` moved by about a unit in the last place."""
    run = _Run(rng)
    with np.errstate(all="ignore"):
        return [run.move(x, 1) for x in args]


class _Run:
    def __init__(self, rng: np.random.Generator | None, recomputed: Container[Value] = ()) -> None:
        self.rng, self.recomputed = rng, recomputed
        # Only some runs do each of these: moving a zero or an operand can leave a domain, and
        # errors that all lean one way add up where others cancel.
        coins = [bool(rng and rng.random() < 0.5) for _ in range(4)]
        self.moves_operands, self.moves_zeros, self.flushes, self.leans = coins

    def program(self, program: Program, args: Sequence[Array]) -> list[np.ndarray]:
        with np.errstate(all="ignore"):
            results = interpret(program, args, self.node)
        return [np.asarray(y, out.aval.dtype) for y, out in zip(results, program.outputs)]

    def node(self, node: Node, operands: list[Array]) -> list[np.ndarray]:
        args = [np.asarray(x, value.aval.dtype) for x, value in zip(operands, node.inputs)]
        if node.bodies:
            return self.control_flow(node, args)
        if self.rng is None:
            return _exactly(node, args)
        if node.name == "convert_element_type":
            (y,) = _exactly(node, args)
            return [np.where(widen(y) == widen(args[0]), y, self.move(y, 1))]
        if node.name in _COMPARISONS and self.moves_operands:
            args = [
                self.move(x, 1) if v in self.recomputed else x for x, v in zip(args, node.inputs)
            ]
        if not (error := _error(node)):
            return _exactly(node, args)
        if self.moves_operands:
            args = [self.move(x, error if _rounding(node) is Rounding.SUMS else 1) for x in args]
        floor = 4 if node.name in _SUMS_OF_LARGER_TERMS else 0
        return [self.move(y, error, floor) for y in _exactly(node, args)]

    def move(self, x: np.ndarray, error: float, floor: float = 0) -> np.ndarray:
        """`x` with a relative error, which for a number below `floor` is that of `floor`."""
        if self.rng is None or not is_float(x.dtype):
            return x
        limits, wide = jnp.finfo(x.dtype), x.astype(np.float64)
        # The CPU flushes subnormal numbers to zero, except those of float16.
        least = float(limits.smallest_subnormal if x.dtype == np.float16 else limits.tiny)
        step = np.maximum(np.abs(wide), floor) * float(limits.eps)
        step += least * ((wide != 0) | self.moves_zeros)
        noise = self.rng.uniform(-1.2, 1.2, () if self.leans else x.shape)
        moved = np.where(np.isfinite(wide), wide + error * noise * step, wide)
        if self.flushes:
            moved = np.where(np.abs(wide) < least, wide * 0, moved)
        return moved.astype(x.dtype)

    def control_flow(self, node: Node, args: list[np.ndarray]) -> list[np.ndarray]:
        if node.name == "cond":
            return self.program(node.bodies[int(args[0])], args[1:])
        if node.name == "while":
            test_constants, constants, carry = node.while_operands(args)
            while self.program(node.bodies[0], [*test_constants, *carry])[0]:
                carry = self.program(node.bodies[1], [*constants, *carry])
            return carry
        constants, carry, scanned = node.scan_operands(args)
        stacks = [np.zeros(out.aval.shape, out.aval.dtype) for out in node.outputs[len(carry) :]]
        for step in range(node.params["length"])[:: -1 if node.params["reverse"] else 1]:
            out = self.program(node.bodies[0], [*constants, *carry, *(x[step] for x in scanned)])
            carry = out[: len(carry)]
            for stack, row in zip(stacks, out[len(carry) :]):
                stack[step] = row
        return [*carry, *stacks]


def _rounding(node: Node) -> Rounding:
    return FACTS[node.name].rounding if node.name in FACTS else Rounding.UNKNOWN


def _error(node: Node) -> float:
    """The relative error that a primitive may have, in machine epsilons."""
    result = node.outputs[0].aval
    if not is_float(result.dtype):
        return 0
    if _rounding(node) is Rounding.SUMS:
        return 1 + math.sqrt(_terms(node)) / 2
    if _rounding(node) is Rounding.APPROXIMATES:  # The usual error, where proofs allow the worst.
        return max(function_ulps(result.dtype) / 4, 1.5)
    return _rounding(node) is Rounding.ONCE


def _terms(node: Node) -> int:
    """How many numbers may be added into one element of the result."""
    first, last = node.inputs[0].aval, node.inputs[-1].aval
    match node.name:
        case "reduce_sum" | "reduce_prod":
            return math.prod(first.shape[axis] for axis in node.params["axes"])
        case "dot_general":
            return math.prod(first.shape[axis] for axis in node.params["dimension_numbers"][0][0])
        case "cumsum" | "cumprod":
            return first.shape[node.params["axis"]]
        case "conv_general_dilated":
            return last.size
        case "scatter-add" | "scatter-sub" | "scatter-mul":
            return node.inputs[1].aval.size
    return math.prod(node.params["window_dimensions"])


def _exactly(node: Node, args: list[np.ndarray]) -> list[np.ndarray]:
    """Computes in float64 and rounds once. JAX runs the primitives that aren't written here."""
    result = _computed_in_numpy(node.name, node.params, [widen(x) for x in args])
    results = node.bind(*args) if result is None else [result]
    return [np.asarray(y).astype(out.aval.dtype) for y, out in zip(results, node.outputs)]


def widen(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float64) if is_float(x.dtype) else x


def _computed_in_numpy(name: str, params: dict[str, PyTree], args: list[np.ndarray]) -> Array:
    if name in _ELEMENTWISE:
        return _ELEMENTWISE[name](*args)
    if name in _REDUCTIONS:
        return _REDUCTIONS[name](args[0], axis=tuple(params["axes"]))
    match name, args:
        case "convert_element_type", [x]:
            return x
        case "integer_pow", [x]:
            return x ** params["y"]
        case "argmax" | "argmin", [x]:
            return getattr(np, name)(x, axis=params["axes"][0])
        case "cumsum", [x]:
            flips = (params["axis"],) if params["reverse"] else ()
            return np.flip(np.cumsum(np.flip(x, flips), params["axis"]), flips)
        case "dot_general", [x, y]:
            return _dot(x, y, *params["dimension_numbers"])
        case "broadcast_in_dim", [x]:
            sizes = dict(zip(params["broadcast_dimensions"], x.shape))
            shape = params["shape"]
            return np.broadcast_to(x.reshape([sizes.get(n, 1) for n in range(len(shape))]), shape)
        case "reshape", [x] if params["dimensions"] is None:
            return x.reshape(params["new_sizes"])
        case "squeeze", [x]:
            return x.squeeze(tuple(params["dimensions"]))
        case "transpose", [x]:
            return x.transpose(params["permutation"])
        case "rev", [x]:
            return np.flip(x, params["dimensions"])
        case "slice", [x]:
            strides = params["strides"] or [1] * x.ndim
            return x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]
        case "concatenate", _:
            return np.concatenate(args, params["dimension"])
        case "iota", []:
            return np.indices(params["shape"])[params["dimension"]]
    return None


def _dot(x: np.ndarray, y: np.ndarray, summed: Axes, batched: Axes) -> np.ndarray:
    left, right = [*range(x.ndim)], [*range(x.ndim, x.ndim + y.ndim)]
    for in_x, in_y in (*zip(*summed), *zip(*batched)):
        right[in_y] = in_x
    free = [axis for axis in left + right if (axis in left) != (axis in right)]
    return np.einsum(x, left, y, right, [*batched[0], *free])

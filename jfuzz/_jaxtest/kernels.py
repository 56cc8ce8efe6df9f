"""JAX's common primitives in NumPy: an answer that owes nothing to XLA, and needs no compiling."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from jfuzz._jaxpr.program import Node
from jfuzz._jaxtest.programs import is_float

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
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
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "reduce_sum": np.sum, "reduce_prod": np.prod, "reduce_max": np.max, "reduce_min": np.min,
    "reduce_and": np.bitwise_and.reduce, "reduce_or": np.bitwise_or.reduce,
}  # fmt: skip


def run(node: Node, args: list[np.ndarray]) -> list[np.ndarray]:
    """Computes in float64 and rounds once. JAX runs the primitives that aren't written here."""
    result = _compute(node.name, node.params, [widen(x) for x in args])
    results = node.bind(*args) if result is None else [result]
    return [np.asarray(y).astype(out.aval.dtype) for y, out in zip(results, node.outputs)]


def widen(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float64) if is_float(x.dtype) else x


def _compute(name: str, params: dict[str, Any], args: list[np.ndarray]) -> Any:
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


def _dot(x: np.ndarray, y: np.ndarray, summed: Any, batched: Any) -> np.ndarray:
    left, right = [*range(x.ndim)], [*range(x.ndim, x.ndim + y.ndim)]
    for in_x, in_y in (*zip(*summed), *zip(*batched)):
        right[in_y] = in_x
    free = [axis for axis in left + right if (axis in left) != (axis in right)]
    return np.einsum(x, left, y, right, [*batched[0], *free])

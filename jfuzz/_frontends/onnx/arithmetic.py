"""Elementwise operators, products and reductions."""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax import lax

from jfuzz._core.types import Array, InputError, is_integer
from jfuzz._frontends.onnx import narrowing
from jfuzz._frontends.onnx.calls import OPERATORS, Call, Operator, operator, widened

Function = Callable[..., Array]

# fmt: off
_PLAIN: dict[str, Function] = {
    "Abs": jnp.abs, "Acos": jnp.arccos, "Acosh": jnp.arccosh, "Add": jnp.add,
    "And": jnp.logical_and, "Asin": jnp.arcsin, "Asinh": jnp.arcsinh, "Atan": jnp.arctan,
    "Atanh": jnp.arctanh, "Ceil": jnp.ceil, "Cos": jnp.cos, "Cosh": jnp.cosh, "Equal": jnp.equal,
    "Erf": lax.erf, "Exp": jnp.exp, "Floor": jnp.floor, "Greater": jnp.greater,
    "GreaterOrEqual": jnp.greater_equal, "HardSwish": jax.nn.hard_swish, "IsNaN": jnp.isnan,
    "Less": jnp.less, "LessOrEqual": jnp.less_equal, "Log": jnp.log, "MatMul": jnp.matmul,
    "Mish": jax.nn.mish, "Mul": jnp.multiply, "Neg": jnp.negative, "Not": jnp.logical_not,
    "Or": jnp.logical_or, "Reciprocal": jnp.reciprocal, "Relu": jax.nn.relu, "Round": jnp.round,
    "Sigmoid": jax.nn.sigmoid, "Sign": jnp.sign, "Sin": jnp.sin, "Sinh": jnp.sinh,
    "Softplus": jax.nn.softplus, "Softsign": jax.nn.soft_sign, "Sqrt": jnp.sqrt,
    "Sub": jnp.subtract, "Tan": jnp.tan, "Tanh": jnp.tanh, "Where": jnp.where,
    "Xor": jnp.logical_xor, "BitwiseAnd": jnp.bitwise_and, "BitwiseNot": jnp.bitwise_not,
    "BitwiseOr": jnp.bitwise_or, "BitwiseXor": jnp.bitwise_xor,
    "Div": lambda a, b: lax.div(*jnp.broadcast_arrays(a, b)) if is_integer(a) else jnp.divide(a, b),
    "Max": lambda *parts: functools.reduce(jnp.maximum, parts),
    "Mean": lambda *parts: functools.reduce(jnp.add, parts) / len(parts),
    "Min": lambda *parts: functools.reduce(jnp.minimum, parts),
    "PRelu": lambda x, slope: jnp.where(x >= 0, x, slope * x),
    "Sum": lambda *parts: functools.reduce(jnp.add, parts),
}
# fmt: on
_REDUCTIONS: dict[str, Function] = {
    "ReduceL1": lambda x, **how: jnp.sum(jnp.abs(x), **how),
    "ReduceL2": lambda x, **how: jnp.sqrt(jnp.sum(x * x, **how)),
    "ReduceLogSum": lambda x, **how: jnp.log(jnp.sum(x, **how)),
    "ReduceLogSumExp": jax.nn.logsumexp,
    "ReduceMax": jnp.max,
    "ReduceMean": jnp.mean,
    "ReduceMin": jnp.min,
    "ReduceProd": jnp.prod,
    "ReduceSum": jnp.sum,
    "ReduceSumSquare": lambda x, **how: jnp.sum(x * x, **how),
}


def _plain(fn: Function, call: Call) -> Array:
    return fn(*call.inputs)


def _reduce(fn: Function, call: Call) -> Array:
    axes = tuple(call.known(1, "axes") or ())
    over = axes if axes or call.get("noop_with_empty_axes", 0) else None
    result = fn(widened(call[0]), axis=over, keepdims=bool(call.get("keepdims", 1)))
    return result.astype(call[0].dtype)


def _position(fn: Function, call: Call) -> Array:
    axis, keeps = call.get("axis", 0), bool(call.get("keepdims", 1))
    if call.get("select_last_index", 0):
        return call[0].shape[axis] - 1 - fn(jnp.flip(call[0], axis), axis, keepdims=keeps)
    return fn(call[0], axis, keepdims=keeps)


def _normalized(fn: Function, call: Call) -> Array:
    x, axis = widened(call[0]), call.get("axis", -1 if call.opset >= 13 else 1)
    y = fn(x, axis) if call.opset >= 13 else fn(lax.collapse(x, axis % x.ndim), -1)
    return y.reshape(x.shape).astype(call[0].dtype)


def _enter(kind: Callable[[Function, Call], Array], **functions: Function) -> None:
    OPERATORS.update({name: functools.partial(kind, fn) for name, fn in functions.items()})


_enter(_plain, **_PLAIN)
_enter(_reduce, **_REDUCTIONS)
_enter(_position, ArgMax=jnp.argmax, ArgMin=jnp.argmin)
_enter(_normalized, Softmax=jax.nn.softmax, LogSoftmax=jax.nn.log_softmax)

_WITH_ATTRIBUTES: dict[str, Operator] = {
    "CastLike": lambda c: _cast_to(c.given[1].dtype, c),
    "Celu": lambda c: jax.nn.celu(c[0], c.get("alpha", 1.0)),
    "Einsum": lambda c: jnp.einsum(c.get("equation", ""), *c.inputs),
    "Elu": lambda c: jax.nn.elu(c[0], c.get("alpha", 1.0)),
    "Gelu": lambda c: jax.nn.gelu(c[0], c.only("approximate", "none", "tanh") == "tanh"),
    "HardSigmoid": lambda c: jnp.clip(c.get("alpha", 0.2) * c[0] + c.get("beta", 0.5), 0, 1),
    "LeakyRelu": lambda c: jax.nn.leaky_relu(c[0], c.get("alpha", 0.01)),
    "LpNormalization": lambda c: _unit_length(c[0], c.only("p", 2, 1), c.get("axis", -1)),
    "Mod": lambda c: (jnp.fmod if c.get("fmod", 0) else jnp.mod)(c[0], c[1]),
    "Selu": lambda c: c.get("gamma", 1.05070102) * jax.nn.elu(c[0], c.get("alpha", 1.67326319)),
    "ThresholdedRelu": lambda c: jnp.where(c[0] > c.get("alpha", 1.0), c[0], 0),
}
OPERATORS |= _WITH_ATTRIBUTES


def _unit_length(x: Array, order: int, axis: int) -> Array:
    length = jnp.linalg.norm(widened(x), order, axis, keepdims=True)
    return (x / jnp.where(length == 0, 1, length)).astype(x.dtype)


@operator("Cast")
def _cast(call: Call) -> Array:
    return _cast_to(onnx.helper.tensor_dtype_to_np_dtype(call.get("to", 0)), call)


def _cast_to(dtype: np.dtype, call: Call) -> Array:
    x = call[0]
    if dtype == jnp.float8_e8m0fnu:
        raise InputError("a cast to float8e8m0 is not supported")
    if dtype.name.startswith("float8") and call.get("saturate", 1):
        largest = float(jnp.finfo(dtype).max)
        x = jnp.clip(x.astype(float), -largest, largest)
    return x.astype(narrowing.held_as(dtype))


@operator("Clip")
def _clip(call: Call) -> Array:
    ends = ((1, "min"), (2, "max"))
    return jnp.clip(call[0], *(call.get(n, None) if call[i] is None else call[i] for i, n in ends))


@operator("CumSum")
def _cumulative_sum(call: Call) -> Array:
    x, (axis,) = call[0], jax.tree.leaves(call.known(1))
    is_reversed, axis = bool(call.get("reverse", 0)), axis % call[0].ndim
    if call.get("exclusive", 0):
        shift = (-1, 1, 0) if is_reversed else (1, -1, 0)
        x = lax.pad(x, x.dtype.type(0), [shift if n == axis else (0, 0, 0) for n in range(x.ndim)])
    return lax.cumsum(widened(x), axis, is_reversed).astype(x.dtype)


@operator("Gemm")
def _gemm(call: Call) -> Array:
    a, b = (m.T if call.get(flag, 0) else m for m, flag in zip(call.inputs, ("transA", "transB")))

    def scaled(term: Array, name: str) -> Array:
        return term if call.get(name, 1.0) == 1 else call.get(name, 1.0) * term

    product = scaled(jnp.matmul(a, b), "alpha")
    if call[2] is not None and call.get("beta", 1.0) != 0:
        product += scaled(call[2], "beta")
    return product.astype(a.dtype)


@operator("IsInf")
def _is_infinite(call: Call) -> Array:
    above, below = (bool(call.get(f"detect_{side}", 1)) for side in ("positive", "negative"))
    return (jnp.isposinf(call[0]) & above) | (jnp.isneginf(call[0]) & below)


@operator("Pow")
def _power(call: Call) -> Array:
    base, exponent = call[0], call.given[1]
    # A fixed whole exponent has a slope everywhere, and tighter bounds in a proof.
    if call.is_known(1) and exponent.size == 1 and exponent.item() % 1 == 0:
        if not is_integer(base) and exponent.ndim <= base.ndim and abs(exponent.item()) < 2**31:
            return lax.integer_pow(base, int(exponent.item()))
    return jnp.power(base, call[1]).astype(base.dtype)

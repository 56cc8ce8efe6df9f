"""Operators on small integers that stand for floats, by a scale and a zero point."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
import onnx
from jax import lax

from jfuzz._core.types import Array, InputError
from jfuzz._frontends.onnx.calls import Call, operator
from jfuzz._frontends.onnx.layers import convolved


def _along(values: Array, like: Array, axis: int, block: int = 0) -> Array:
    """A scale or a zero point, shaped to broadcast. It is for a tensor, an axis or each block."""
    if block:
        return values.take(jnp.arange(like.shape[axis]) // block, axis)
    if values.size == 1:
        return values.reshape(())
    return (
        values if values.ndim > 1 else values.reshape(-1, *[1] * (like.ndim - 1 - axis % like.ndim))
    )


def _centred(x: Array, zero: Array, axis: int, block: int = 0) -> Array:
    wide = x.astype(np.int32) if jnp.issubdtype(x.dtype, jnp.integer) else x.astype(np.float32)
    return wide if zero is None else wide - _along(zero.astype(wide.dtype), x, axis, block)


def _divided(x: Array, by: Array) -> Array:
    """XLA would multiply by the reciprocal of a single number, which rounds ties the other way."""
    return x / lax.optimization_barrier(jnp.broadcast_to(by, x.shape).astype(x.dtype))


def _quantized(steps: Array, zero: Array, dtype: np.dtype) -> Array:
    if not jnp.issubdtype(dtype, jnp.integer):
        raise InputError(f"quantizing to {dtype} is not supported")
    limits = jnp.iinfo(dtype)
    return jnp.clip(jnp.round(steps) + zero.astype(steps.dtype), limits.min, limits.max).astype(
        dtype
    )


def _output_dtype(call: Call, usual: np.dtype) -> np.dtype:
    stated = call.get("output_dtype", 0)
    return onnx.helper.tensor_dtype_to_np_dtype(stated) if stated else usual


@operator("QuantizeLinear")
def _quantize(call: Call) -> Array:
    call.only("precision", 0)
    x, layout = call[0].astype(np.float32), (call.get("axis", 1), call.get("block_size", 0))
    zero = jnp.uint8(0) if call[2] is None else _along(call[2], x, *layout)
    return _quantized(
        _divided(x, _along(call[1], x, *layout)), zero, _output_dtype(call, zero.dtype)
    )


@operator("DequantizeLinear")
def _dequantize(call: Call) -> Array:
    layout = call.get("axis", 1), call.get("block_size", 0)
    scale = _along(call[1].astype(np.float32), call[0], *layout)
    y = _centred(call[0], call[2], *layout).astype(np.float32) * scale
    return y.astype(_output_dtype(call, call[1].dtype))


@operator("DynamicQuantizeLinear")
def _quantize_dynamically(call: Call) -> list[Array]:
    x, byte = call[0], np.dtype(np.uint8)
    low, high = jnp.minimum(x.min(), 0), jnp.maximum(x.max(), 0)
    scale = jnp.where(high == low, 1, _divided(high - low, np.iinfo(byte).max))
    zero = _quantized(-low / scale, jnp.uint8(0), byte)
    return [_quantized(_divided(x, scale), zero, byte), scale, zero]


@operator("MatMulInteger")
def _integer_product(call: Call) -> Array:
    return jnp.matmul(_centred(call[0], call[2], -2), _centred(call[1], call[3], -1))


@operator("ConvInteger")
def _integer_convolution(call: Call) -> Array:
    return convolved(call, _centred(call[0], call[2], 1), _centred(call[1], call[3], 0))

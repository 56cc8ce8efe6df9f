"""Refuses a model that would compute something else while JAX's 64-bit types are off.

Doubles are always refused. Nearly every model has int64 for its ids and indices, so that is held
in int32 wherever a bound shows that it fits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax.typing import DTypeLike

from jfuzz._core.types import Array, InputError, is_integer

_INT32 = np.iinfo(np.int32)
_ADDING = "Add", "Sub", "Sum"
_TOTALLING = "CumSum", "ReduceSum", "ReduceL1"
_UNBOUNDED = """BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Einsum Gemm MatMul Pow PRelu
    ReduceL2 ReduceLogSum ReduceLogSumExp ReduceProd ReduceSumSquare""".split()
_MIXING = "Clip Concat Max Min OneHot Pad ScatterElements ScatterND Where".split()
_GIVING_PLACES = "ArgMax", "ArgMin"


class Needs64Bits(InputError):
    """The model can be run, but only with JAX's 64-bit types on."""


def _refusal(cause: str) -> Needs64Bits:
    return Needs64Bits(
        f"{cause}, and JAX's 64-bit types are off. Turn them on with "
        'jax.config.update("jax_enable_x64", True), or set JAX_ENABLE_X64=1.'
    )


def held_as(dtype: DTypeLike, holder: str = "it") -> np.dtype:
    """The dtype in which JAX holds one of the model's."""
    narrow = jax.dtypes.canonicalize_dtype(dtype)
    if narrow != dtype and dtype != np.int64:
        raise _refusal(f"{holder} computes in {np.dtype(dtype)}")
    return narrow


def as_jax(value: Array) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    narrow = value.astype(held_as(value.dtype), copy=False)
    if narrow.dtype != value.dtype and (lost := narrow != value).any():
        raise _refusal(f"it computes with the integer {value[lost][0]}")
    return jnp.asarray(narrow)


class Integers(NamedTuple):
    """What is known of a value that holds integers or bools."""

    most: float  # No magnitude is greater.
    is_int64: bool  # In the model, whatever JAX holds it in.

    @classmethod
    def of_any(cls, dtype: np.dtype) -> Integers | None:
        """For an input, which JAX has been given already, and which therefore fits."""
        if dtype == np.bool_:
            return cls(1, False)
        if not jnp.issubdtype(dtype, jnp.integer):
            return None
        is_int64 = dtype == np.int64
        return cls(jnp.iinfo(np.int32 if is_int64 else dtype).max, is_int64)


class Watch:
    """Follows the integers that depend on the data through one run of a graph."""

    def __init__(self, inputs: dict[str, np.dtype]) -> None:
        self.known = {name: Integers.of_any(dtype) for name, dtype in inputs.items()}

    def check(self, node: onnx.NodeProto, inputs: list[Array], results: Sequence[Array]) -> None:
        if jax.enable_x64.value:
            return
        operands = [self._of(name, a) for name, a in zip(node.input, inputs)]
        for place, (name, result) in enumerate(zip(node.output, results)):
            if not is_integer(result) or not isinstance(result, jax.Array):
                continue
            if node.op_type in _GIVING_PLACES or (node.op_type, place) == ("TopK", 1):
                self.known[name] = Integers(inputs[0].size, True)
                continue
            most, is_int64 = _most(node, inputs, operands), _gives_int64(node, operands)
            if is_int64 and most > _INT32.max:
                raise _refusal("its int64 result may not fit in 32 bits")
            limits = jnp.iinfo(result.dtype)
            may_wrap = most > limits.max or limits.min == 0
            self.known[name] = Integers(limits.max if may_wrap else most, is_int64)

    def rename(self, old: Sequence[str], new: Sequence[str]) -> None:
        self.known |= {name: self.known.get(before) for before, name in zip(old, new)}

    def _of(self, name: str, value: Array) -> Integers | None:
        if isinstance(value, np.ndarray) and is_integer(value):
            most = max(int(value.max(initial=0)), -int(value.min(initial=0)))
            return Integers(most, value.dtype == np.int64)
        return None if value is None else self.known.get(name) or Integers.of_any(value.dtype)


def _most(node: onnx.NodeProto, inputs: list[Array], operands: list[Integers | None]) -> float:
    """The operators that no table names give integers that their first input holds too."""
    name, sizes = node.op_type, [one.most if one else math.inf for one in operands]
    combines = any(a.name == "reduction" and a.s in (b"add", b"mul") for a in node.attribute)
    if name in _UNBOUNDED or combines:
        return math.inf
    if name in _ADDING:
        return sum(sizes)
    if name in _TOTALLING:
        return sizes[0] * inputs[0].size
    if name == "Mul":
        return math.prod(sizes)
    if name == "Mod":
        return sizes[1]
    return max(one.most for one in operands if one) if name in _MIXING else sizes[0]


def _gives_int64(node: onnx.NodeProto, operands: list[Integers | None]) -> bool:
    if node.op_type == "Cast":
        return any(a.name == "to" and a.i == onnx.TensorProto.INT64 for a in node.attribute)
    model = operands[{"CastLike": 1, "Where": 1, "OneHot": 2}.get(node.op_type, 0)]
    return bool(model and model.is_int64)

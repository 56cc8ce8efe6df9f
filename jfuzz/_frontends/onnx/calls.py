"""One use of an operator, and the table that the operators enter themselves in."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax.numpy as jnp
import numpy as np

from jfuzz._core.types import Array, InputError, is_float

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Call:
    """An input that is left out is None. One that is known before the model runs is NumPy's."""

    inputs: Sequence[Array]
    attributes: dict[str, Array]
    opset: int
    outputs: int

    def __getitem__(self, place: int) -> Array:
        return self.inputs[place] if place < len(self.inputs) else None

    def get(self, name: str, default: object) -> Array:
        return self.attributes.get(name, default)

    def known(self, place: int, attribute: str = "") -> Array:
        """A shape, an axis or the like, as Python's. Older opsets have it as an `attribute`."""
        if (value := self[place]) is None:
            return self.attributes.get(attribute)
        if not isinstance(value, np.ndarray | np.generic):
            raise InputError(f"its input {place} depends on the data, but JAX needs fixed shapes")
        return value.tolist()

    def only(self, name: str, *supported: T) -> T:
        """An attribute whose default is the first of the supported values."""
        if (value := self.get(name, supported[0])) not in supported:
            raise InputError(f"{name}={value!r} is not supported")
        return value


Operator = Callable[[Call], Array | Sequence[Array]]
OPERATORS: dict[str, Operator] = {}


def operator(*names: str) -> Callable[[Operator], Operator]:
    def enter(fn: Operator) -> Operator:
        OPERATORS.update(dict.fromkeys(names, fn))
        return fn

    return enter


def widened(x: Array) -> Array:
    """ONNX's runtimes sum and normalise half precision in float32."""
    return jnp.asarray(x, jnp.promote_types(x.dtype, jnp.float32) if is_float(x) else None)

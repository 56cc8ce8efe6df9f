"""One use of an operator, and the table that the operators enter themselves in."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.types import Array, InputError, is_float
from jfuzz._frontends.onnx import narrowing

T = TypeVar("T")
MOST_IN_A_VALUE = 1 << 28  # Elements. That is 1 GiB of float32 for each input of a batch.


@dataclasses.dataclass(frozen=True)
class Call:
    """Of the `given` inputs, one that is left out is None, and a constant is NumPy's."""

    given: Sequence[Array]
    attributes: dict[str, Array]
    opset: int
    outputs: int

    def __getitem__(self, place: int) -> Array:
        """An input to compute with, or None."""
        value = self._given(place)
        return None if value is None else narrowing.as_jax(value)

    @property
    def inputs(self) -> list[Array]:
        return [self[place] for place in range(len(self.given))]

    def get(self, name: str, default: object) -> Array:
        return self.attributes.get(name, default)

    def is_known(self, place: int) -> bool:
        return not isinstance(self._given(place), jax.Array)

    def known(self, place: int, attribute: str = "") -> Array:
        """A shape, an axis or the like, as Python's. Older opsets have it as an `attribute`."""
        if not self.is_known(place):
            raise InputError(f"its input {place} depends on the data, but JAX needs fixed shapes")
        value = self._given(place)
        return self.attributes.get(attribute) if value is None else value.tolist()

    def only(self, name: str, *supported: T) -> T:
        """An attribute whose default is the first of the supported values."""
        if (value := self.get(name, supported[0])) not in supported:
            raise InputError(f"{name}={value!r} is not supported")
        return value

    def _given(self, place: int) -> Array:
        return self.given[place] if place < len(self.given) else None


Operator = Callable[[Call], Array | Sequence[Array]]
OPERATORS: dict[str, Operator] = {}


def operator(*names: str) -> Callable[[Operator], Operator]:
    def enter(fn: Operator) -> Operator:
        OPERATORS.update(dict.fromkeys(names, fn))
        return fn

    return enter


def widened(x: Array) -> Array:
    """ONNX's runtimes sum and normalise half precision in float32."""
    return x.astype(jnp.promote_types(x.dtype, np.float32)) if is_float(x) else x


def require_room(shape: Sequence[int], most: int = MOST_IN_A_VALUE) -> None:
    """Call it before NumPy or Python does work that grows with a shape from the file."""
    if math.prod(map(int, shape)) > most:
        raise InputError(
            f"the shape {list(map(int, shape))} has over {most:,} elements, which "
            "can't fit in memory"
        )

"""A complex leaf is searched as a real one with one more axis, for its two parts."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.codes import Region
from jfuzz._core.types import Array, is_complex, namespace
from jfuzz.domains._base import Chart, Leaf


def real_leaf(leaf: Leaf) -> Leaf:
    if not is_complex(leaf):
        return leaf
    return Leaf(f"{leaf.name} as (real, imag)", (*leaf.shape, 2), jnp.finfo(leaf.dtype).dtype)


def to_parts(a: Array) -> Array:
    return namespace(a).stack([a.real, a.imag], -1) if is_complex(a) else a


def from_parts(parts: Array) -> Array:
    return lax.complex(parts[..., 0], parts[..., 1])


def for_parts(numbers: np.ndarray, leaf: Leaf) -> np.ndarray:
    """A bound, a radius or a step, to fit `real_leaf(leaf)`. A real one holds for both parts."""
    return numbers[..., None] if is_complex(leaf) and not is_complex(numbers) else to_parts(numbers)


class Complex(Chart):
    """`inner` is a chart of the parts."""

    def __init__(self, inner: Chart) -> None:
        self.inner, self.code, self.constraint = inner, inner.code, inner.constraint
        self.is_maskable, self.log_floor = inner.is_maskable, inner.log_floor

    def stand_in(self, like: Array) -> Array:
        return from_parts(self.inner.stand_in(to_parts(like)))

    def region(self, seeds: Array) -> Region:
        return self.inner.region(to_parts(seeds))

    def decode(self, code: Array, seed: Array) -> Array:
        return from_parts(self.inner.decode(code, to_parts(seed)))

    def pushed(self, push: Array, code: Array, seed: Array) -> Array:
        return from_parts(self.inner.pushed(push, code, to_parts(seed)))

    def spread_evenly(self, code: Array) -> Array:
        return self.inner.spread_evenly(code)

    def check(self, seeds: np.ndarray) -> None:
        self.inner.check(to_parts(seeds))


def whole(chart: Chart, leaf: Leaf) -> Chart:
    """The chart of `leaf`, from one of `real_leaf(leaf)`."""
    return Complex(chart) if chart.moves and is_complex(leaf) else chart


def of_parts(chart: Chart) -> Chart:
    return chart.inner if isinstance(chart, Complex) else chart

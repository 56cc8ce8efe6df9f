"""Random numbers from a counter hash. On the CPU, `jax.random` costs more than a small model."""

from __future__ import annotations

import dataclasses
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.types import Array, InputError, is_key

_U = np.uint32


def mix(x: Array) -> Array:
    """A bijection of uint32 with good avalanche: Chris Wellons's lowbias32 constants."""
    x = (x ^ (x >> _U(16))) * _U(0x7FEB352D)
    x = (x ^ (x >> _U(15))) * _U(0x846CA68B)
    return x ^ (x >> _U(16))


def key_words(key: Any) -> Any:
    """Two uint32 from an int, a typed key or a raw one."""
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        return np.array([int(key) >> 32 & 0xFFFFFFFF, int(key) & 0xFFFFFFFF], _U)
    words = jax.random.key_data(key) if is_key(key) else key
    if getattr(words, "shape", None) in ((2,), (4,)) and words.dtype == _U:
        return words if len(words) == 2 else words[:2] + mix(words[2:])
    if getattr(words, "shape", None) == () and jnp.issubdtype(words.dtype, jnp.integer):
        return jnp.stack([_U(0), words.astype(_U)])
    raise InputError(f"key must be an int or one JAX key, not {key!r}.")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Noise:
    """A stream of random numbers. The same name always draws the same numbers from it."""

    start: Array
    stride: Array
    prefix: str = dataclasses.field(default="", metadata={"static": True})

    def within(self, name: str) -> Noise:
        """The same stream under other names, and so with other numbers."""
        return Noise(self.start, self.stride, f"{self.prefix}{name}/")

    def fold(self, number: Array) -> Noise:
        """An independent stream for each `number`."""
        start = mix(mix(self.stride + _U(0x9E3779B9)) + mix(self.start) + mix(number.astype(_U)))
        return Noise(start, mix(start ^ self.stride) + self.start)

    @property
    def key(self) -> Array:
        return jax.random.wrap_key_data(self.bits("key", (2,)), impl="threefry2x32")

    def bits(self, name: str, shape: tuple[int, ...] = ()) -> Array:
        counter: Any = _U(zlib.crc32((self.prefix + name).encode()))
        if shape:
            counter = lax.iota(_U, int(np.prod(shape))).reshape(shape) + counter
        return mix(counter * (self.stride | _U(1)) + self.start)

    def uniform(self, name: str, shape: tuple[int, ...] = ()) -> Array:
        """In [0, 1)."""
        return _as_float(self.bits(name, shape) >> _U(8)) * np.float32(2.0**-24)

    def chance(self, name: str, probability: Any, shape: tuple[int, ...] = ()) -> Array:
        return self.uniform(name, shape) < probability

    def below(self, name: str, limit: Any, shape: tuple[int, ...] = ()) -> Array:
        """An int32 in [0, limit)."""
        limit = lax.max(jnp.asarray(limit).astype(_U), _U(1))
        return lax.rem(self.bits(name, shape), limit).astype(jnp.int32)

    def log_uniform(self, name: str, low: Any, high: Any, shape: tuple[int, ...] = ()) -> Array:
        span = jnp.log(jnp.float32(high / low))
        return low * jnp.exp(self.uniform(name, shape) * span)

    def weighted(self, name: str, weights: Array) -> Array:
        """One index, drawn in proportion to `weights`."""
        totals = jnp.cumsum(weights)
        point = self.uniform(name) * totals[-1]
        method = "compare_all" if len(weights) <= 1024 else "scan"
        index = jnp.searchsorted(totals, point, side="right", method=method)
        return jnp.minimum(index, len(weights) - 1).astype(jnp.int32)

    def normal(self, name: str, shape: tuple[int, ...] = ()) -> Array:
        """Standard normal, by a polynomial inverse CDF that is within 0.005 out to 5.2 sigma."""
        bits = self.bits(name, shape)
        centred = (_one_point(bits >> _U(9)) - np.float32(1.5)) * 2 + np.float32(2.0**-23)
        # -log2(1 - u^2), from the float's own exponent and a parabola through its mantissa.
        raw = lax.bitcast_convert_type((1 - centred) * (1 + centred), _U)
        mantissa = _one_point(raw & _U(0x7FFFFF)) - 1
        depth = 383 - 256 * _one_point(raw >> _U(8))
        depth -= np.float32(0.3466) * mantissa * (1 - mantissa)
        factor: Any = np.float32(_QUANTILE[0])
        for coefficient in _QUANTILE[1:]:
            factor = factor * depth + np.float32(coefficient)
        return centred * factor


_QUANTILE = (-5.865127e-07, 3.776931e-05, -0.0008204699, 0.003484131, 0.2397331, 1.246213)


def _one_point(fraction: Array) -> Array:
    """The float in [1, 2) with these 23 bits. On a GPU, a conversion costs four times as much."""
    return lax.bitcast_convert_type(fraction | _U(0x3F800000), jnp.float32)


def _as_float(bits: Array) -> Array:
    # Signed conversion is one instruction; unsigned is several.
    return lax.bitcast_convert_type(bits, jnp.int32).astype(jnp.float32)

"""Random numbers for the search. On the CPU, `jax.random` costs more than a small model."""

from __future__ import annotations

import abc
import dataclasses
import math
import zlib
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.types import Array, InputError, is_key

Shape = tuple[int, ...]
_U = np.uint32
_MOST_COMPARED = 1024  # Weights. XLA's binary search is a loop, which pays only beyond this.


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


class Draws(abc.ABC):
    """Random numbers for a batch of lanes. A draw of `shape` has that shape for each lane.

    A limit or a probability is for all lanes, or has one entry for each.
    """

    xp: ModuleType

    @abc.abstractmethod
    def within(self, name: str) -> Draws:
        """Other numbers under the same names."""

    @abc.abstractmethod
    def bits(self, name: str, shape: Shape = ()) -> Array: ...

    @abc.abstractmethod
    def uniform(self, name: str, shape: Shape = ()) -> Array:
        """In [0, 1)."""

    @abc.abstractmethod
    def normal(self, name: str, shape: Shape = ()) -> Array: ...

    def chance(self, name: str, probability: Array, shape: Shape = ()) -> Array:
        return self.uniform(name, shape) < _per_lane(probability, shape)

    def below(self, name: str, limit: Array, shape: Shape = ()) -> Array:
        """An int32 in [0, limit), or 0."""
        limit = self.xp.maximum(self.xp.asarray(limit).astype(_U), _U(1))
        return (self.bits(name, shape) % _per_lane(limit, shape)).astype(np.int32)

    def log_uniform(self, name: str, low: Array, high: Array) -> Array:
        span = self.xp.log(self.xp.asarray(high / low, np.float32))
        return low * self.xp.exp(self.uniform(name) * span)

    def weighted(self, name: str, weights: Array) -> Array:
        """An index on the last axis, drawn in proportion to `weights`."""
        return self.at_share(self.uniform(name), weights)

    def at_share(self, share: Array, weights: Array) -> Array:
        """The index at which the running sum of `weights` passes that share of their total."""
        totals = self.xp.cumsum(weights, -1)
        point = share * totals[..., -1]
        if totals.ndim == 1 and (self.xp is np or len(totals) > _MOST_COMPARED):
            index = self.xp.searchsorted(totals, point, side="right")
        else:
            index = (totals <= point[..., None]).sum(-1)
        return self.xp.minimum(index, totals.shape[-1] - 1).astype(np.int32)


def _per_lane(a: Array, shape: Shape) -> Array:
    return a.reshape(a.shape + (1,) * len(shape)) if shape and np.ndim(a) else a


class HostNoise(Draws):
    """NumPy's generator, which on the host takes one pass where the hash would take ten."""

    xp = np

    def __init__(self, generator: np.random.Generator, lanes: int) -> None:
        self.generator, self.lanes = generator, lanes

    def within(self, name: str) -> Draws:
        return self

    def bits(self, name: str, shape: Shape = ()) -> Array:
        count = self.lanes * math.prod(shape)
        words = self.generator.bit_generator.random_raw((count + 1) // 2).view(_U)
        return words[:count].reshape(self.lanes, *shape)

    def uniform(self, name: str, shape: Shape = ()) -> Array:
        return self.generator.random((self.lanes, *shape), np.float32)

    def below(self, name: str, limit: Array, shape: Shape = ()) -> Array:
        shares = self.generator.random((self.lanes, *shape))
        return (shares * _per_lane(limit, shape)).astype(np.int32)

    def normal(self, name: str, shape: Shape = ()) -> Array:
        return self.generator.standard_normal((self.lanes, *shape), np.float32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Noise(Draws):
    """A stream for each element of `start`. The same name always draws the same numbers."""

    start: Array
    stride: Array
    prefix: str = dataclasses.field(default="", metadata={"static": True})
    xp = jnp

    def within(self, name: str) -> Noise:
        return Noise(self.start, self.stride, f"{self.prefix}{name}/")

    def fold(self, number: Array) -> Noise:
        """An independent stream for each `number`."""
        start = mix(mix(self.stride + _U(0x9E3779B9)) + mix(self.start) + mix(number.astype(_U)))
        return Noise(start, mix(start ^ self.stride) + self.start)

    @property
    def key(self) -> Array:
        return jax.random.wrap_key_data(self.bits("key", (2,)), impl="threefry2x32")

    def bits(self, name: str, shape: Shape = ()) -> Array:
        counter: Array = _U(zlib.crc32((self.prefix + name).encode()))
        if shape:
            counter = lax.iota(_U, math.prod(shape)).reshape(shape) + counter
            counter = lax.expand_dims(counter, range(np.ndim(self.start)))
        return mix(counter * _per_lane(self.stride | _U(1), shape) + _per_lane(self.start, shape))

    def uniform(self, name: str, shape: Shape = ()) -> Array:
        return _as_float(self.bits(name, shape) >> _U(8)) * np.float32(2.0**-24)

    def normal(self, name: str, shape: Shape = ()) -> Array:
        """Standard normal, by a polynomial inverse CDF that is within 0.005 out to 5.2 sigma."""
        bits = self.bits(name, shape)
        centred = (_one_point(bits >> _U(9)) - np.float32(1.5)) * 2 + np.float32(2.0**-23)
        # -log2(1 - u^2), from the float's own exponent and a parabola through its mantissa.
        raw = lax.bitcast_convert_type((1 - centred) * (1 + centred), _U)
        mantissa = _one_point(raw & _U(0x7FFFFF)) - 1
        depth = 383 - 256 * _one_point(raw >> _U(8))
        depth -= np.float32(0.3466) * mantissa * (1 - mantissa)
        factor: Array = np.float32(_QUANTILE[0])
        for coefficient in _QUANTILE[1:]:
            factor = factor * depth + np.float32(coefficient)
        return centred * factor


# The normal quantile of (1 + u) / 2, over u, as a polynomial in -log2(1 - u^2).
_QUANTILE = (-5.865127e-07, 3.776931e-05, -0.0008204699, 0.003484131, 0.2397331, 1.246213)


def _one_point(fraction: Array) -> Array:
    """The float in [1, 2) with these 23 bits. On a GPU, a conversion costs four times as much."""
    return lax.bitcast_convert_type(fraction | _U(0x3F800000), jnp.float32)


def _as_float(bits: Array) -> Array:
    # Signed conversion is one instruction; unsigned is several.
    return lax.bitcast_convert_type(bits, jnp.int32).astype(jnp.float32)

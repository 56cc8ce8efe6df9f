"""Vectors whose elements are in order."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.arrays import bitcast
from jfuzz._core.codes import Region, from_ordered, to_ordered
from jfuzz._core.types import Array, InputError, is_bool, is_complex, is_float
from jfuzz.domains._base import Chart, Leaf


@dataclasses.dataclass(frozen=True, eq=False)
class Order:
    """The constraint that one leaf increases along its last axis. Its code is its value."""

    leaf: Leaf
    strict: bool

    def __post_init__(self) -> None:
        if not self.leaf.shape or is_complex(self.leaf) or is_bool(self.leaf):
            raise InputError(
                f"increasing() needs vectors of real numbers, but {self.leaf.name} is "
                f"{self.leaf.dtype}{list(self.leaf.shape)}. Give it a domain of its own."
            )

    def project(
        self, codes: list[Array], regions: list[Region], charts: list[Chart]
    ) -> list[Array]:
        """Sorting keeps the elements between bounds that increase themselves."""
        ((code,), (region,)), axis = (codes, regions), len(self.leaf.shape) - 1
        ranks, low, high = map(_to_ranks, (code, region.low, region.high))
        # A strict order is an ordinary one once each rank has its position taken off.
        gaps = np.arange(code.shape[-1], dtype=ranks.dtype) * self.strict
        least = lax.cummax(jnp.maximum(low, np.iinfo(ranks.dtype).min + gaps) - gaps, axis)
        most = lax.cummin(high - gaps, axis, reverse=True)
        ranks = jnp.sort(jnp.clip(ranks, least + gaps, most + gaps))
        return [_from_ranks(lax.cummax(ranks - gaps, axis) + gaps, code.dtype)]

    def check(self, seeds: list[np.ndarray]) -> None:
        before, after = seeds[0][..., :-1], seeds[0][..., 1:]
        falls = after <= before if self.strict else after < before
        if falls.any():
            at = tuple(np.argwhere(falls)[0].tolist())
            raise InputError(
                f"Seed {at[0]} is outside the domain: {self.leaf.name}{list(at[1:])} is "
                f"{before[at]} and the next element is {after[at]}. The last axis must "
                f"{'strictly ' * self.strict}increase."
            )


def _subnormals(dtype: np.dtype) -> int:
    """How many positive floats count as zero. Only float16 keeps them on every back end."""
    return 0 if dtype == np.float16 else 2 ** jnp.finfo(dtype).nmant - 1


def _to_ranks(a: Array) -> Array:
    """Integers in the same order, which are neighbours where the values are."""
    if not is_float(a):
        return to_ordered(a)
    size = to_ordered(bitcast(jnp.asarray(abs(a)), np.dtype(f"i{a.dtype.itemsize}")))
    return jnp.maximum(size - _subnormals(a.dtype), 0) * jnp.where(a < 0, -1, 1)


def _from_ranks(ranks: Array, dtype: np.dtype) -> Array:
    if not jnp.issubdtype(dtype, jnp.floating):
        return from_ordered(ranks, dtype)
    bits = jnp.where(ranks == 0, 0, abs(ranks) + _subnormals(dtype))
    size = bitcast(bits.astype(f"i{dtype.itemsize}"), dtype)
    return jnp.where(ranks < 0, -size, size)

"""Bounds rounded inward, so that no value inside them is outside the domain."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jfuzz._core.types import Array


def limits(dtype: DTypeLike) -> tuple[Any, Any]:
    if dtype == np.bool_:
        return 0, 1
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    return float(jnp.finfo(dtype).min), float(jnp.finfo(dtype).max)


def nearest(bound: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    return np.asarray(np.clip(bound.astype(np.float64), *limits(dtype))).astype(dtype)


def round_toward(bound: np.ndarray, dtype: DTypeLike, direction: int) -> np.ndarray:
    """The nearest value of `dtype` at or above (direction 1) or at or below (-1) `bound`."""
    least, most = limits(dtype)
    if not jnp.issubdtype(dtype, jnp.floating):
        whole = math.ceil if direction > 0 else math.floor
        exact = [whole(min(max(b, least), most)) for b in bound.ravel().tolist()]
        return np.array(exact, dtype).reshape(bound.shape)
    rounded = nearest(bound, dtype)
    outside = direction * (rounded.astype(np.float64) - bound.astype(np.float64)) < 0
    inner = np.nextafter(rounded, np.array(most if direction > 0 else least, dtype))
    return np.where(outside, inner, rounded)


def add_inward(seed: Array, reach: Array) -> Array:
    """`seed + reach` in the seed's dtype, rounded toward the seed. `reach` is at least float32."""
    wide, keep = seed.astype(reach.dtype), lax.optimization_barrier
    # Knuth's two-sum gives the exact rounding error, if the compiler can't simplify it.
    wide, reach = keep((wide, reach))
    total = keep(wide + reach)
    taken = keep(total - wide)
    error = keep(wide - keep(total - taken)) + keep(reach - taken)
    total = jnp.where(jnp.sign(error) * jnp.sign(reach) < 0, jnp.nextafter(total, wide), total)
    narrow = keep(jnp.clip(total, *limits(seed.dtype)).astype(seed.dtype))
    beyond = jnp.sign(narrow.astype(reach.dtype) - total) * jnp.sign(reach) > 0
    return jnp.where(beyond, jnp.nextafter(narrow, seed), narrow)

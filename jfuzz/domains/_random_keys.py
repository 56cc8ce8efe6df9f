"""Random keys, for faults that only a rare draw shows."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.codes import Region
from jfuzz._core.types import Array, InputError, PyTree, is_key
from jfuzz.domains._base import Chart, Domain, Leaf, leaves_of


class Keys(Domain):
    def charts(self, like: PyTree) -> list[Chart]:
        return [KeyChart(leaf) for leaf in leaves_of(like)]

    def __repr__(self) -> str:
        return "keys()"


class KeyChart(Chart):
    """The code is the key's bits."""

    is_maskable = False

    def __init__(self, leaf: Leaf) -> None:
        if not is_key(leaf) and (leaf.dtype != np.uint32 or leaf.shape[-1:] not in ((2,), (4,))):
            raise InputError(
                f"keys() needs JAX keys, but {leaf.name} is {leaf.dtype}{list(leaf.shape)}. Make "
                "them with jax.random.split, and give the other leaves domains of their own. For "
                "an integer seed, use box(0, 2**31 - 1)."
            )
        self.code = jax.eval_shape(_bits, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))

    def region(self, seeds: Array) -> Region:
        bits = _bits(seeds)
        return Region(jnp.zeros_like(bits[:1]), ~jnp.zeros_like(bits[:1]), bits)

    def decode(self, code: Array, seed: Array) -> Array:
        if not is_key(seed):
            return code
        return jax.random.wrap_key_data(code, impl=jax.random.key_impl(seed))


def _bits(key: Array) -> Array:
    return jax.random.key_data(key) if is_key(key) else key


def keys() -> Domain:
    """Any JAX key, typed or raw. Other domains leave a typed key as it is in its seed."""
    return Keys()

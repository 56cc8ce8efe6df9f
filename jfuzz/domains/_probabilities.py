"""Probability vectors."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.codes import Region
from jfuzz._core.types import Array, InputError, PyTree, is_float
from jfuzz.domains._base import Chart, Domain, Leaf, leaves_of


class Simplex(Domain):
    def charts(self, like: PyTree) -> list[Chart]:
        return [SimplexChart(leaf) for leaf in leaves_of(like)]

    def __repr__(self) -> str:
        return "simplex()"


class SimplexChart(Chart):
    """The code holds weights, which are divided by their sum. A weight of 0 stays exactly 0."""

    hull = (0.0, 1.0)
    is_maskable = False

    def __init__(self, leaf: Leaf) -> None:
        if not is_float(leaf) or not leaf.shape or leaf.shape[-1] < 2:
            raise InputError(
                f"simplex() needs floats with at least two on the last axis, but {leaf.name} is "
                f"{leaf.dtype}{list(leaf.shape)}. Give the other leaves domains of their own."
            )
        self.leaf, self.code = leaf, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)

    def region(self, seeds: Array) -> Region:
        return Region(jnp.zeros_like(seeds[:1]), jnp.ones_like(seeds[:1]), jnp.clip(seeds, 0, 1))

    def decode(self, code: Array, seed: Array) -> Array:
        weights = code if code.dtype == np.float64 else code.astype(jnp.float32)
        total = weights.sum(-1, keepdims=True)
        empty, at_home = total < 1e-30, (code == seed).all(-1, keepdims=True)
        shares = jnp.minimum(weights / jnp.where(empty | at_home, 1, total), 1)
        return jnp.where(empty, seed, shares.astype(seed.dtype))

    def spread_evenly(self, code: Array) -> Array:
        # Exponential weights give a flat Dirichlet distribution; they stay below 17.
        wide = jnp.minimum(code.astype(jnp.float32), 1 - 2.0**-24)
        return (-jnp.log1p(-wide) / 17).astype(code.dtype)

    def check(self, seeds: np.ndarray) -> None:
        rows = seeds.astype(np.float64)
        slack = max(4 * float(jnp.finfo(seeds.dtype).eps), 1e-4)
        off = (rows.min(-1) < 0) | ~(np.abs(rows.sum(-1) - 1) <= slack)
        if off.any():
            at = tuple(np.argwhere(off)[0].tolist())
            raise InputError(
                f"Seed {at[0]} is outside the domain: {self.leaf.name}{list(at[1:]) or ''} sums to "
                f"{rows[at].sum():.6g} and its least element is {rows[at].min():.6g}. On a simplex "
                "the last axis sums to 1, and no element is negative."
            )


def simplex() -> Domain:
    """Probability vectors on the last axis: non-negative, and summing to 1 up to rounding."""
    return Simplex()

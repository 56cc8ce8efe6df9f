"""Curved sets: each chart builds a valid value from any code in a box.

The codes are chosen so that their special values, such as zeros, bounds and copies, are the
set's special points: the poles of a sphere, a half turn, a repeated eigenvalue.
"""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.arrays import product
from jfuzz._core.codes import Region
from jfuzz._core.types import Array, InputError, is_complex, is_inexact
from jfuzz._jaxpr.running.tangents import follow
from jfuzz.domains._base import Chart, Leaf
from jfuzz.domains._complex import from_parts, real_leaf, to_parts

_NEGLIGIBLE = 1e-18  # Its square is still a normal float32.
_NORMAL_REACH = 4.0  # `erf_inv` stays below this in float32.
_HOME_PLACES = 4  # Last places by which two compilations of `encode` may differ.


class Surface(Chart):
    """Codes lie between `low` and `high`. The last `rank` axes of a value belong together."""

    is_maskable = False
    rank = 1
    low: Array = -1.0
    high: Array = 1.0

    def __init__(self, leaf: Leaf, code_shape: tuple[int, ...] | None = None) -> None:
        """`code_shape` takes the place of those last axes."""
        self.leaf, self.rows = leaf, leaf.shape[: len(leaf.shape) - self.rank]
        self.wide = np.dtype(np.float64 if real_leaf(leaf).dtype == np.float64 else np.float32)
        own = real_leaf(leaf).shape[len(self.rows) :] if code_shape is None else code_shape
        self.code: jax.ShapeDtypeStruct = jax.ShapeDtypeStruct((*self.rows, *own), self.wide)

    @property
    def epsilon(self) -> float:
        return float(jnp.finfo(self.leaf.dtype).eps)

    @property
    def slack(self) -> float:
        """How far from the set rounding may have put a seed."""
        return max(4 * self.epsilon, 1e-4)

    def encode(self, values: Array) -> Array:
        return to_parts(values)

    def build(self, code: Array) -> Array:
        raise NotImplementedError

    def _home(self, seeds: Array) -> Array:
        wide = seeds if is_complex(seeds) else seeds.astype(self.wide)
        code = jnp.nan_to_num(self.encode(wide))
        return jnp.clip(code, *(np.asarray(end, self.wide) for end in (self.low, self.high)))

    def region(self, seeds: Array) -> Region:
        ends = (np.asarray(end, self.wide) for end in (self.low, self.high))
        low, high = (jnp.broadcast_to(end, (1, *self.code.shape)) for end in ends)
        return Region(low, high, self._home(seeds))

    def decode(self, code: Array, seed: Array) -> Array:
        """The seed's own code gives the seed to the last bit."""
        value, home = self.build(code).astype(seed.dtype), self._home(seed)
        near = abs(code - home) <= _HOME_PLACES * jnp.finfo(self.wide).eps * abs(home)
        at_home = near.all(range(len(self.rows), code.ndim)).reshape(self.rows + (1,) * self.rank)
        exact = jnp.where(at_home, seed, value)
        return follow(exact, value) if is_inexact(value) else exact

    def unrounded(self, code: Array, seed: Array) -> Array:
        return self.build(code)

    def refuse(self, wrong: np.ndarray, what: str, measured: np.ndarray, fix: str) -> None:
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            raise InputError(
                f"Seed {at[0]} is outside the domain: {self.leaf.name}{list(at[1:]) or ''} "
                f"{what} {measured[at]:.6g}. {fix}"
            )


def require_shape(name: str, leaf: Leaf, rank: int, takes_complex: bool = False) -> None:
    """For floats with a last axis, or at `rank` 2 square matrices on the last two."""
    last = leaf.shape[-rank:]
    is_numeric = is_inexact(leaf) and (takes_complex or not is_complex(leaf))
    if not is_numeric or len(last) < rank or len(set(last)) > 1 or 0 in leaf.shape:
        kind = "vectors" if rank == 1 else "square matrices"
        raise InputError(
            f"{name} needs {kind} of floats, but {leaf.name} is {leaf.dtype}{list(leaf.shape)}. "
            "Give the other leaves domains of their own."
        )


def _widened(seeds: np.ndarray) -> np.ndarray:
    return seeds.astype(np.complex128 if is_complex(seeds) else np.float64)


def _as_normal(code: Array) -> Array:
    """Uniform in [-1, 1] becomes Gaussian, whose direction is uniform."""
    return lax.erf_inv(jnp.clip(code, -1 + 2.0**-23, 1 - 2.0**-23)) / _NORMAL_REACH


def _peaked(vectors: Array) -> Array:
    """Scaled so that the largest element is 1. Zeros become the first axis."""
    peak = lax.stop_gradient(abs(vectors).max(-1, keepdims=True))
    first = np.arange(vectors.shape[-1]) == 0
    is_zero = peak < _NEGLIGIBLE
    scaled = vectors / jnp.where(is_zero, 1, peak)
    # XLA multiplies by the reciprocal, which may miss 1.
    scaled = follow(jnp.where(abs(vectors) == peak, jnp.sign(vectors), scaled), scaled)
    return jnp.where(is_zero, vectors * ~first + first, scaled)


def unit(vectors: Array) -> Array:
    peaked = _peaked(vectors)
    return peaked / jnp.sqrt((peaked * peaked).sum(-1, keepdims=True))


def _orthonormal(matrices: Array) -> Array:
    """Gram and Schmidt's columns. It is the identity for zeros."""
    q, r = jnp.linalg.qr(jnp.where(abs(matrices) < _NEGLIGIBLE, 0, matrices))
    return q * jnp.where(jnp.diagonal(r, axis1=-2, axis2=-1).real < 0, -1, 1)[..., None, :]


class SphereChart(Surface):
    hull = (-1.0, 1.0)

    def __init__(self, leaf: Leaf) -> None:
        require_shape("sphere()", leaf, 1, takes_complex=True)
        super().__init__(leaf)

    def build(self, code: Array) -> Array:
        direction = jnp.clip(unit(code.reshape(*self.rows, -1)), -1, 1).reshape(code.shape)
        return from_parts(direction) if is_complex(self.leaf) else direction

    def spread_evenly(self, code: Array) -> Array:
        return _as_normal(code)

    def check(self, seeds: np.ndarray) -> None:
        length = np.linalg.norm(_widened(seeds), axis=-1)
        fix = "On a sphere the last axis has length 1: divide by it."
        self.refuse(~(abs(length - 1) <= self.slack), "has length", length, fix)


class RotationChart(Surface):
    """The code is any matrix. Its columns are made orthonormal."""

    rank = 2
    hull = (-1.0, 1.0)

    def build(self, code: Array) -> Array:
        q = _orthonormal(code)
        mirrors = jnp.linalg.det(lax.stop_gradient(q))[..., None, None] < 0
        is_last = np.arange(q.shape[-1]) == q.shape[-1] - 1
        return jnp.clip(jnp.where(mirrors & is_last, -q, q), -1, 1)

    def spread_evenly(self, code: Array) -> Array:
        return _as_normal(code)

    def check(self, seeds: np.ndarray) -> None:
        wide, fix = _widened(seeds), "A rotation R has R.T @ R = I and determinant 1."
        error = abs(wide.mT @ wide - np.eye(wide.shape[-1])).max((-2, -1))
        self.refuse(~(error <= self.slack), "is off orthogonal by", error, fix)
        determinant = np.linalg.det(wide)
        self.refuse(determinant < 0, "has determinant", determinant, fix)


class QuaternionChart(RotationChart):
    """In three dimensions. A zero in the code is an exact half turn, and three are the identity."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__(leaf, (4,))

    def encode(self, values: Array) -> Array:
        """The largest row of the quaternion's outer product with itself."""
        (a, b, c), (d, e, f), (g, h, i) = jnp.moveaxis(values, (-2, -1), (0, 1))
        outer = jnp.array(
            [
                [1 + a + e + i, h - f, c - g, d - b],
                [h - f, 1 + a - e - i, b + d, c + g],
                [c - g, b + d, 1 - a + e - i, f + h],
                [d - b, c + g, f + h, 1 - a - e + i],
            ]
        )
        outer = jnp.moveaxis(outer, (0, 1), (-2, -1))
        best = jnp.diagonal(outer, axis1=-2, axis2=-1).argmax(-1)[..., None, None]
        return jnp.take_along_axis(outer, best, -2)[..., 0, :] / 4

    def build(self, code: Array) -> Array:
        w, x, y, z = jnp.moveaxis(_peaked(code), -1, 0)
        ww, xx, yy, zz = w * w, x * x, y * y, z * z
        scaled = jnp.array(
            [
                [ww + xx - yy - zz, 2 * (x * y - w * z), 2 * (x * z + w * y)],
                [2 * (x * y + w * z), ww - xx + yy - zz, 2 * (y * z - w * x)],
                [2 * (x * z - w * y), 2 * (y * z + w * x), ww - xx - yy + zz],
            ]
        )
        return jnp.clip(jnp.moveaxis(scaled / (ww + xx + yy + zz), (0, 1), (-2, -1)), -1, 1)


class SpectrumChart(Surface):
    """Symmetric or Hermitian matrices. The code is eigenvectors, then a row of eigenvalues."""

    rank = 2
    _ROUNDINGS = 2  # Epsilons by which an element may be off, at the size of its terms.
    _SKEW = 16  # Epsilons by which the eigenvectors may be off orthonormal.

    def __init__(self, leaf: Leaf, least: float, most: float) -> None:
        require_shape("positive_definite()", leaf, 2, takes_complex=True)
        n, limits = leaf.shape[-1], jnp.finfo(leaf.dtype)
        super().__init__(leaf, (n * (1 + is_complex(leaf)) + 1, n))
        self.least, self.most = least, most
        if least > float(limits.max) or most < float(limits.tiny):
            raise InputError(f"{leaf.name} is {leaf.dtype}, which can't hold those eigenvalues.")
        skew = self._SKEW * float(jnp.finfo(self.wide).eps)
        top = min(most, float(limits.max) / 2) / (1 + skew + 2 * self._ROUNDINGS * n * self.epsilon)
        # The corrections of a smaller eigenvalue would be flushed to zero.
        smallest = max(float(limits.tiny), float(jnp.finfo(self.wide).tiny) / self.epsilon)
        bottom = max(least, smallest) * (1 + skew) if least else 0.0
        if bottom > top:  # Too narrow for the margins, so it holds only up to rounding.
            bottom = top = (least + min(most, float(limits.max))) / 2
        is_value = np.arange(self.code.shape[-2])[:, None] == self.code.shape[-2] - 1
        self.low, self.high = np.where(is_value, bottom, -1), np.where(is_value, top, 1)
        self.log_floor = is_value * max(bottom / math.e, smallest)
        self.hull = -most, most

    def encode(self, values: Array) -> Array:
        eigenvalues, vectors = jnp.linalg.eigh(values)
        parts = [vectors.real, vectors.imag] if is_complex(vectors) else [vectors]
        return jnp.concatenate([*parts, eigenvalues[..., None, :]], -2)

    def build(self, code: Array) -> Array:
        n, eigenvalues = code.shape[-1], code[..., -1:, :]
        vectors = code[..., :n, :]
        q = _orthonormal(
            lax.complex(vectors, code[..., n:-1, :]) if is_complex(self.leaf) else vectors
        )
        matrix = product(q * eigenvalues, q.mT.conj())
        # Gershgorin's bound on what rounding takes from an eigenvalue is added to the diagonal.
        terms = product(abs(q) * (self._ROUNDINGS * self.epsilon * eigenvalues), abs(q).mT)
        diagonal = jnp.diagonal(matrix, axis1=-2, axis2=-1).real + terms.sum(-1)
        lower = jnp.tril(matrix, -1)
        return jnp.where(np.eye(n, dtype=bool), diagonal[..., None], lower + lower.mT.conj())

    def spread_evenly(self, code: Array) -> Array:
        return jnp.where(self.log_floor > 0, code, _as_normal(code))  # type: ignore[operator]

    def check(self, seeds: np.ndarray) -> None:
        wide = _widened(seeds)
        size, skew = (abs(a).max((-2, -1)) for a in (wide, wide - wide.mT.conj()))
        fix = "Make it symmetric, as (a + a.T) / 2."
        self.refuse(~(skew <= self.slack * size), "differs from its transpose by", skew, fix)
        values, fix = np.linalg.eigvalsh(wide), f"They run from {self.least:g} to {self.most:g}."
        least, most = values[..., 0], values[..., -1]
        rounding = 4 * wide.shape[-1] * self.epsilon * abs(most)
        too_low = (least < self.least - rounding) | ((least <= 0) & (self.least > 0))
        self.refuse(too_low, "has the eigenvalue", least, fix)
        self.refuse(most > self.most + rounding, "has the eigenvalue", most, fix)

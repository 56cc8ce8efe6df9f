"""The array functions behind a graph's operations. All their values are floats."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.typing import DTypeLike

from jfuzz._core.types import Array

Sizes = Sequence[int]


def bind(
    *args: Array,
    primitive: Primitive,
    params: Sequence[tuple[str, object]],
    casts: Sequence[DTypeLike | None],
    output: int = 0,
) -> Array:
    """A primitive, with its indices and masks cast back to their own dtypes."""
    operands = [a if dtype is None else a.astype(dtype) for a, dtype in zip(args, casts)]
    out = primitive.bind(*operands, **dict(params))
    return out[output] if primitive.multiple_results else out


def scatter(into: Array, indices: Array, updates: Array, *, add: bool, **options: Any) -> Array:
    fn = lax.scatter_add if add else lax.scatter
    return fn(into, indices.astype(jnp.int32), updates, **options)


def take(values: Array, indices: Array) -> Array:
    return jnp.take_along_axis(values, indices.astype(jnp.int32), -1, mode="promise_in_bounds")


def join(*parts: Array) -> Array:
    return jnp.concatenate([part.ravel() for part in parts])


def concatenate(*parts: Array) -> Array:
    return jnp.concatenate(parts)


def rearrange(a: Array, *, order: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    return a.transpose(order).reshape(shape)


def same(a: Array) -> Array:
    return a


def dot(x: Array, weights: Array, *, numbers: lax.DotDimensionNumbers, swapped: bool) -> Array:
    pair = (weights, x) if swapped else (x, weights)
    return lax.dot_general(*pair, numbers, precision=lax.Precision.HIGHEST)


@jax.custom_vjp
def sparse_dot(x: Array, weights: Array, places: Array, back: Array, back_places: Array) -> Array:
    """The sum of `weights * x[places]` over their first axis.

    The same two for the transposed matrix make its gradient a gather too, and not a scatter.
    """
    picked = x.at[places.astype(jnp.int32)].get(mode="promise_in_bounds")
    return jnp.sum(weights * picked, 0)


sparse_dot.defvjp(
    lambda *args: (sparse_dot(*args), args[1:]),
    lambda kept, weight: (sparse_dot(weight, *kept[2:], *kept[:2]), None, None, None, None),
)


def windows(
    a: Array,
    fill: Array,
    *,
    sizes: Sizes,
    strides: Sizes,
    padding: Sequence[tuple[int, int, int]],
    gaps: Sizes,
) -> Array:
    """The elements of every window, on a new first axis."""
    return jnp.stack(_shifted(lax.pad(a, fill, padding), sizes, strides, gaps))


def _shifted(a: Array, sizes: Sizes, strides: Sizes, gaps: Sizes) -> list[Array]:
    reach = [(size - 1) * gap for size, gap in zip(sizes, gaps)]
    starts = itertools.product(*(range(0, r + 1, gap) for r, gap in zip(reach, gaps)))
    ends = lambda start: [n - r + s for n, r, s in zip(a.shape, reach, start)]  # noqa: E731
    return [lax.slice(a, start, ends(start), strides) for start in starts]


def convolve(
    image: Array, kernel: Array, *, numbers: lax.ConvDimensionNumbers, groups: int, **window: Any
) -> Array:
    """As patches times a matrix, since the CPU has no fast float64 convolution."""
    image_axes, kernel_axes, out_axes = numbers
    image = image.transpose(image_axes[0], *image_axes[2:], image_axes[1])
    kernel = kernel.transpose(*kernel_axes[2:], kernel_axes[1], kernel_axes[0])
    pads = [(*ends, gap - 1) for ends, gap in zip(window["padding"], window["lhs_dilation"])]
    image = lax.pad(image, jnp.zeros((), image.dtype), [(0, 0, 0), *pads, (0, 0, 0)])
    steps = (kernel.shape[:-2], window["window_strides"], window["rhs_dilation"])
    patches = jnp.stack(_shifted(image, *((1, *part, 1) for part in steps)))
    patches = patches.reshape(*patches.shape[:-1], groups, -1)
    kernel = kernel.reshape(len(patches), kernel.shape[-2], groups, -1)
    out = jnp.einsum("t...gi,tigo->...go", patches, kernel, precision=lax.Precision.HIGHEST)
    out = out.reshape(*out.shape[:-2], -1)
    return jnp.moveaxis(out, range(out.ndim), (out_axes[0], *out_axes[2:], out_axes[1]))

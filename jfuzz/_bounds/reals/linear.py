"""Affine operations: their bound rules, and the array functions behind them."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.typing import DTypeLike

from jfuzz._bounds.reals.graph import LARGEST, Call, Linear, Precision, Span, spoil
from jfuzz._core.types import Array

Sizes = Sequence[int]


@dataclasses.dataclass(frozen=True)
class Move(Linear):
    """Copies elements without arithmetic. The inputs at `steering` are indices or masks."""

    fn: Call
    steering: tuple[int, ...] = ()

    @property
    def given(self) -> tuple[int, ...]:
        return self.steering

    def value(self, *args: Array) -> Array:
        return self.fn(*args)

    def _on(self, parts: Sequence[Array], args: Sequence[Span]) -> Array:
        return self.fn(*(args[n].low if n in self.steering else p for n, p in enumerate(parts)))

    def span(self, *args: Span) -> Span:
        low, high, shift, slack = (self._on(parts, args) for parts in zip(*args))
        return Span(low, high, shift, jnp.abs(slack))


@dataclasses.dataclass(frozen=True)
class Negate(Linear):
    def value(self, *args: Array) -> Array:
        return -args[0]

    def spread(self, *args: Array) -> Array:
        return args[0]

    def span(self, *args: Span) -> Span:
        (a,) = args
        return Span(-a.high, -a.low, -a.shift, a.slack)


@dataclasses.dataclass(frozen=True)
class NotNegative(Linear):
    """The input, which is known not to be below 0."""

    def value(self, *args: Array) -> Array:
        return args[0]

    def span(self, *args: Span) -> Span:
        return args[0]._replace(low=jnp.maximum(args[0].low, 0))


@dataclasses.dataclass(frozen=True)
class Blur(Linear):
    """The first input, give or take the second."""

    def value(self, *args: Array) -> Array:
        return args[0]

    def span(self, *args: Span) -> Span:
        a, by = args[0], args[1].high
        return Span(a.low - by, a.high + by, a.shift, a.slack + by)


@dataclasses.dataclass(frozen=True)
class Flushed(Linear):
    """A stored value, which is read as 0 if it is subnormal."""

    precision: Precision

    def value(self, *args: Array) -> Array:
        return args[0]

    def span(self, *args: Span) -> Span:
        (a,) = args
        return Span(*self.precision.settle(a.low, a.high), a.shift, a.slack + self.precision.tiny)


@dataclasses.dataclass(frozen=True)
class Regrouped(Linear):
    """The first input, a product of the others to their `powers`, which XLA may regroup.

    It turns `(a / 255) * (b / 255)` into `a * b / 65025`. So the product of any few factors must
    fit the dtype, and what underflows there is lost.
    """

    powers: tuple[int, ...]
    precision: Precision

    @property
    def given(self) -> tuple[int, ...]:
        return tuple(range(1, len(self.inputs)))

    def value(self, *args: Array) -> Array:
        return args[0]

    def span(self, *args: Span) -> Span:
        (product, *factors), precision = args, self.precision
        largest = divisors = jnp.ones(())
        for factor, power in zip(factors, self.powers):
            sizes = factor.magnitude
            if power < 0:
                inverses = 1 / jnp.maximum(factor.low, -factor.high)
                divisors *= _greatest(jnp.maximum(sizes, inverses)) ** -power
                sizes = inverses
            largest *= _greatest(sizes) ** abs(power)
        lost = largest * len(factors) * precision.underflow
        low, high = _widened(product.low, product.high, lost, product.low < 0, product.high > 0)
        fits = (largest * (1 + len(factors) * precision.eps) <= precision.most) & (
            divisors * precision.tiny < 1
        )
        return Span(*precision.settle(low, high, ~fits), product.shift, product.slack + lost)


def _greatest(sizes: Array) -> Array:
    """At least 1. An element that isn't finite spoils only its own result."""
    return jnp.max(sizes, where=sizes <= LARGEST, initial=1)


@dataclasses.dataclass(frozen=True)
class Sum(Move):
    """Adds up to `terms` elements for each result, in any order.

    The error of n terms is at most n - 1 roundings of the sum of their sizes (Jeannerod and Rump,
    2013), and one rounding is `eps / 2`.
    """

    precision: Precision = Precision()
    terms: int = 2

    def span(self, *args: Span) -> Span:
        ulps = max(self.terms / 2, 1)
        error = ulps * self.precision.eps
        ends = zip(*(self.precision.outward(a, ulps) for a in args))
        low, high = (self._on(parts, args) for parts in ends)
        slack = self._on([a.slack + error * a.magnitude for a in args], args)
        slack = jnp.where(slack > 0, slack + self.terms * self.precision.underflow, slack)
        shift = self._on([a.shift for a in args], args)
        return _rounded(self.precision, Span(low, high, shift, slack), error)


@dataclasses.dataclass(frozen=True)
class Weighted(Linear):
    """`fn(x, weights)`, a sum of products of the two. `terms` counts those in one element."""

    fn: Call
    precision: Precision
    terms: int = 1

    @property
    def given(self) -> tuple[int, ...]:
        return tuple(range(1, len(self.inputs)))

    def spread(self, *args: Array) -> Array:
        return self.fn(args[0], jnp.abs(args[1]), *args[2:])

    def value(self, *args: Array) -> Array:
        return self.fn(*args)

    def span(self, *args: Span) -> Span:
        x, weights, *layout = args[0], *(a.low for a in args[1:])
        precision = self.precision
        weights = spoil(weights, jnp.abs(weights) > min(precision.most, LARGEST))
        sizes = spoil(x.magnitude, x.magnitude > LARGEST)
        parts = x, jnp.abs(x.low), jnp.abs(x.high), sizes

        def weigh(by: Array) -> tuple[Span, Array, Array, Array]:
            leaves, structure = jax.tree.flatten(parts)
            if self.terms == 1:
                return jax.tree.map(lambda leaf: self.fn(leaf, by, *layout), parts)
            # One product of matrices compiles sooner than one for each part.
            stacked = jax.vmap(lambda leaf: self.fn(leaf, by, *layout))(jnp.stack(leaves))
            return jax.tree.unflatten(structure, stacked)

        plus, plus_at_low, plus_at_high, plus_sizes = weigh(jnp.maximum(weights, 0))
        minus, minus_at_low, minus_at_high, minus_sizes = weigh(jnp.minimum(weights, 0))
        low, high, total = plus.low + minus.high, plus.high + minus.low, plus_sizes - minus_sizes
        if self.terms == 1:
            count, may_fall, may_rise = total > 0, low < 0, high > 0
            at_low, at_high = jnp.abs(low), jnp.abs(high)
        else:
            count = self.fn((sizes > 0) * 1.0, (weights != 0) * 1.0, *layout)  # Zeros add exactly.
            at_low, at_high = plus_at_low - minus_at_high, plus_at_high - minus_at_low
            sizes, has_negatives = _greatest(sizes), (x.low < 0).any()
            may_fall, may_rise = has_negatives | (minus.high < 0), has_negatives | (plus.high > 0)
        # Each product may underflow, and so may a weight, such as the inverse of a divisor.
        lost = count * precision.underflow * (2 + sizes)
        error = (count + 1) * precision.eps / 2
        error *= 1 + error
        # No partial sum is beyond that of the terms of one sign.
        partial = (total + jnp.maximum(-low, high)) / 2
        slack = plus.slack - minus.slack + error * partial + lost
        low, high = _widened(low - error * at_low, high + error * at_high, lost, may_fall, may_rise)
        return _rounded(precision, Span(low, high, plus.shift + minus.shift, slack), error)


@dataclasses.dataclass(frozen=True)
class Sparse(Weighted):
    """A vector times a matrix that is mostly zeros. See `sparse_dot` for the inputs."""

    def span(self, *args: Span) -> Span:
        # The function does multiply by the zeros, so one infinity spoils every element.
        span, is_spoiled = super().span(*args), ~(args[0].magnitude <= LARGEST).all()
        return span._replace(low=spoil(span.low, is_spoiled), high=spoil(span.high, is_spoiled))


def _widened(
    low: Array, high: Array, by: Array, may_fall: Array, may_rise: Array
) -> tuple[Array, Array]:
    """Rounding takes a result across 0 only if it has terms on that side."""
    low = jnp.where(may_fall, low - by, jnp.maximum(low - by, 0))
    return low, jnp.where(may_rise, high + by, jnp.minimum(high + by, 0))


def _rounded(precision: Precision, span: Span, error: Array) -> Span:
    # The slack is at least `error` times any partial sum, so it shows an overflow that cancels.
    most = LARGEST if precision.whole else precision.most
    low, high = precision.settle(span.low, span.high, ~(span.slack <= error * most))
    return span._replace(low=low, high=high)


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
    def put(base: Array, values: Array) -> Array:
        fn = lax.scatter_add if add else lax.scatter
        return fn(base, indices.astype(jnp.int32), values, **options)

    return into + put(jnp.zeros_like(into), updates) if add else _replaced(into, updates, put)


def update_slice(into: Array, update: Array, *starts: Array) -> Array:
    at = [start.astype(jnp.int32) for start in starts]
    put = functools.partial(
        lax.dynamic_update_slice, start_indices=at, allow_negative_indices=False
    )
    return _replaced(into, update, put)


def _replaced(into: Array, updates: Array, put: Callable[[Array, Array], Array]) -> Array:
    """Not in place: XLA on the CPU may overwrite elements that the updates have yet to read."""
    blank = jnp.zeros_like(into)
    return jnp.where(put(blank, jnp.ones_like(updates)) > 0, put(blank, updates), into)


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

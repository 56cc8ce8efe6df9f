"""Bound rules for affine operations."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp

from jfuzz._core.types import Array
from jfuzz._verify.reals.graph import LARGEST, Call, Linear, Precision, Span, spoil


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
class Sum(Move):
    """Adds elements, and rounds."""

    precision: Precision = Precision()

    def span(self, *args: Span) -> Span:
        ends = zip(*map(self.precision.outward, args))
        low, high = (self._on(parts, args) for parts in ends)
        slack = self._on([a.slack + self.precision.eps * a.magnitude for a in args], args)
        slack = jnp.where(slack > 0, slack + self.precision.tiny, slack)
        return _rounded(self.precision, low, high, self._on([a.shift for a in args], args), slack)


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

        def weigh(values: Array, by: Array) -> Array:
            return self.fn(values, by, *layout)

        weights = spoil(weights, jnp.abs(weights) > LARGEST)
        plus, minus = jnp.maximum(weights, 0), jnp.minimum(weights, 0)
        low, high = self.precision.outward(x)
        error = spoil(x.slack + self.precision.eps * x.magnitude, x.magnitude > LARGEST)
        slack = weigh(error, jnp.abs(weights))
        return _rounded(
            self.precision,
            weigh(low, plus) + weigh(high, minus),
            weigh(high, plus) + weigh(low, minus),
            weigh(x.shift, weights),
            jnp.where(slack > 0, slack + self.precision.tiny, slack),
        )


@dataclasses.dataclass(frozen=True)
class Sparse(Weighted):
    """A vector times a matrix that is mostly zeros. See `kernels.sparse_dot` for the inputs."""

    def span(self, *args: Span) -> Span:
        # The function does multiply by the zeros, so one infinity spoils every element.
        span, is_spoiled = super().span(*args), ~(args[0].magnitude <= LARGEST).all()
        return span._replace(low=spoil(span.low, is_spoiled), high=spoil(span.high, is_spoiled))


def _rounded(precision: Precision, low: Array, high: Array, shift: Array, slack: Array) -> Span:
    # The slack grows with the terms, so it also shows an overflow that cancels in the result.
    most = LARGEST if precision.whole else precision.most
    return Span(*precision.settle(low, high, ~(slack <= precision.eps * most)), shift, slack)

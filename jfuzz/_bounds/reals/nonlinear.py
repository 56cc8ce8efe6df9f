"""Bound rules for nonlinear operations: an interval, and a line on either side."""

from __future__ import annotations

import dataclasses
import functools
import math

import jax.numpy as jnp

from jfuzz._bounds.reals.graph import (
    LARGEST,
    OWN_ROUNDING,
    Call,
    Line,
    Nonlinear,
    Precision,
    Span,
    spoil,
)
from jfuzz._core.types import Array
from jfuzz._jaxpr.primitives import curves

_FEW_TURNS = 1e6  # Beyond it, float64 places the peaks of a wave too coarsely.


@dataclasses.dataclass(frozen=True)
class Max(Nonlinear):
    """The inputs are `(a - b, a, b)`; for a ReLU, `a` alone."""

    @property
    def sloped(self) -> tuple[int, ...]:
        return self.inputs[1:] or self.inputs

    @property
    def watched(self) -> dict[int, bool]:
        return {self.inputs[0]: True}

    def value(self, *args: Array) -> Array:
        return jnp.maximum(*args[1:]) if args[1:] else jnp.maximum(args[0], 0)

    def span(self, *args: Span) -> Span:
        gap = args[0]
        if not args[1:]:
            return Span.between(jnp.maximum(gap.low, 0), jnp.maximum(gap.high, 0))
        a, b = args[1:]
        low, high = jnp.maximum(a.low, b.low), jnp.maximum(a.high, b.high)
        for side, least, most in ((b, gap.low, gap.high), (a, -gap.high, -gap.low)):
            error = OWN_ROUNDING * (side.magnitude + gap.magnitude)
            low = jnp.maximum(low, side.low + jnp.maximum(least, 0) - error)
            high = jnp.minimum(high, side.high + jnp.maximum(most, 0) + error)
        return Span.between(low, high)

    def lines(self, own: Span, *args: Span) -> tuple[Line, Line]:
        gap = args[0]
        open_ = (gap.low < 0) & (gap.high > 0)
        chord = jnp.where(open_, gap.high / (gap.high - gap.low), gap.low >= 0)
        above = Line(self._shares(chord), jnp.where(open_, -chord * gap.low, 0))
        return self.tuned_below(chord, jnp.where(gap.high > -gap.low, 1.0, 0.0)), above

    def tuned_below(self, chord: Array, share: Array) -> Line:
        """Any mean of `a` and `b` is below their maximum; `share` is the weight of `a`."""
        share = jnp.where((chord > 0) & (chord < 1), share, chord)
        return Line(self._shares(share), jnp.zeros_like(share))

    def _shares(self, share: Array) -> tuple[Array, ...]:
        return (share, 1 - share)[: len(self.sloped)]


@dataclasses.dataclass(frozen=True)
class Curve(Nonlinear):
    """A function in `curves.CURVES` by its name, or a power by its exponent."""

    kind: str | float
    precision: Precision

    @property
    def curve(self) -> curves.Planes:
        if not isinstance(self.kind, str):
            return curves.power(self.kind)
        planes = curves.CURVES[self.kind].planes
        assert planes
        return planes

    @property
    def image(self) -> curves.Ends:
        if isinstance(self.kind, str):
            return curves.CURVES[self.kind].image
        return -math.inf if self.kind % 2 == 1 else 0, math.inf

    @property
    def _ulps(self) -> float:
        """A whole power is repeated products."""
        if isinstance(self.kind, str) or self.kind % 1:
            return self.precision.function_ulps
        return abs(self.kind) + 1

    def _defined(self, low: Array, high: Array) -> Array:
        size = jnp.maximum(-low, high)
        if isinstance(self.kind, str):
            curve = curves.CURVES[self.kind]
            return (low > curve.domain[0]) & (size <= (LARGEST if curve.monotonic else _FEW_TURNS))
        whole = self.kind % 1 == 0
        inside = (low > 0) | (high < 0) & whole if self.kind < 0 else (low >= 0) | whole
        return inside & (size <= LARGEST)

    @property
    def sloped(self) -> tuple[int, ...]:
        return self.inputs

    def value(self, *args: Array) -> Array:
        return self.curve.f(args[0])

    def _extremes(self, x: Span, slope: Array) -> tuple[Array, Array]:
        """The least and greatest of `f(x) - slope * x`."""
        turns = (jnp.fmin(jnp.fmax(t, x.low), x.high) for t in self.curve.turns(slope, *x[:2]))
        points = jnp.stack([x.low, x.high, *turns])
        values = self.curve.f(points) - slope * points
        return functools.reduce(jnp.minimum, values), functools.reduce(jnp.maximum, values)

    def span(self, *args: Span) -> Span:
        (x,) = args
        exact = Span.between(*self._extremes(x, jnp.zeros_like(x.low)))
        ends = self.precision.outward(exact, self._ulps)
        low, high = (jnp.clip(end, *self.image) for end in ends)
        invalid = ~self._defined(*x[:2])
        if not isinstance(self.kind, str) and self.kind < 0:
            # It is one over a positive power, which may underflow though the result would fit.
            invalid |= jnp.maximum(-low, high) * self.precision.tiny > 1
        return Span.between(*self.precision.settle(low, high, invalid))

    def lines(self, own: Span, *args: Span) -> tuple[Line, Line]:
        (x,) = args
        reach = jnp.stack([(x.high - x.low) / 2, (x.high - x.low) / 64])
        slopes = (self.curve.f(x.middle + reach) - self.curve.f(x.middle - reach)) / (2 * reach)
        slopes = jnp.where(jnp.isfinite(slopes), slopes, 0)  # The chord, and nearly the tangent.
        both = Span(*(jnp.broadcast_to(part, slopes.shape) for part in x))
        error = self._ulps * self.precision.eps * own.magnitude + self.precision.tiny

        def closest(offsets: Array, side: int) -> Line:
            heights = side * (slopes * x.middle + offsets)
            first = heights[0] <= heights[1]
            return Line((jnp.where(first, *slopes),), jnp.where(first, *offsets) + side * error)

        least, most = self._extremes(both, slopes)
        return closest(least, -1), closest(most, 1)


@dataclasses.dataclass(frozen=True)
class Product(Nonlinear):
    precision: Precision

    @property
    def sloped(self) -> tuple[int, ...]:
        return self.inputs

    def value(self, *args: Array) -> Array:
        return args[0] * args[1]

    def span(self, *args: Span) -> Span:
        a, b = args
        corners = [x * y for x in a[:2] for y in b[:2]]
        exact = Span.between(*(functools.reduce(f, corners) for f in (jnp.minimum, jnp.maximum)))
        infinite = jnp.maximum(a.magnitude, b.magnitude) > LARGEST
        return Span.between(*self.precision.settle(*self.precision.outward(exact), infinite))

    def lines(self, own: Span, *args: Span) -> tuple[Line, Line]:
        a, b = args
        error = (a.high - a.low) * (b.high - b.low) / 4
        error += self.precision.eps * own.magnitude + self.precision.tiny
        slopes, offset = (b.middle, a.middle), -a.middle * b.middle
        return Line(slopes, offset - error), Line(slopes, offset + error)

    def turns(self, a: Span, b: Span) -> tuple[Line, Line]:
        """Each of `lines` holds with -1 to 1 times this added. The ends are McCormick's planes."""
        by_a, by_b = (b.high - b.low) / 2, (a.high - a.low) / 2
        below = Line((by_a, by_b), -by_a * a.middle - by_b * b.middle)
        return below, Line((by_a, -by_b), by_b * b.middle - by_a * a.middle)


@dataclasses.dataclass(frozen=True)
class Choice(Nonlinear):
    """`where(test, a, b)`. The branch that is never taken may be undefined."""

    @property
    def sloped(self) -> tuple[int, ...]:
        return self.inputs[1:]

    @property
    def watched(self) -> dict[int, bool]:
        return dict.fromkeys(self.sloped, False)

    def value(self, *args: Array) -> Array:
        return jnp.where(args[0] > 0, *args[1:])

    def span(self, *args: Span) -> Span:
        test, a, b = args

        def pick(first: Array, second: Array, either: Array) -> Array:
            picked = jnp.where(test.low > 0, first, jnp.where(test.high < 1, second, either))
            return spoil(picked, test.undefined)

        low = pick(a.low, b.low, jnp.minimum(a.low, b.low))
        return Span.between(low, pick(a.high, b.high, jnp.maximum(a.high, b.high)))

    def lines(self, own: Span, *args: Span) -> tuple[Line, Line]:
        first, second = args[0].low > 0, args[0].high < 1
        slopes = first.astype(own.low.dtype), second.astype(own.low.dtype)
        below, above = (Line(slopes, jnp.where(first | second, 0, end)) for end in own[:2])
        return below, above


@dataclasses.dataclass(frozen=True)
class Exceeds(Nonlinear):
    """`a > b` as 0 or 1, from the inputs `(a - b, a, b)`."""

    @property
    def watched(self) -> dict[int, bool]:
        return {self.inputs[0]: True}

    def value(self, *args: Array) -> Array:
        return (args[1] > args[2]).astype(args[1].dtype)

    def span(self, *args: Span) -> Span:
        gap, a, b = args
        always, maybe = (gap.low > 0) | (a.low > b.high), (gap.high > 0) & (a.high > b.low)
        return _flags(always, maybe, gap.undefined)


@dataclasses.dataclass(frozen=True)
class Within(Nonlinear):
    """1 where the magnitude is at most `most`."""

    most: float

    @property
    def watched(self) -> dict[int, bool]:
        return {}

    def value(self, *args: Array) -> Array:
        return (jnp.abs(args[0]) <= self.most).astype(args[0].dtype)

    def span(self, *args: Span) -> Span:
        (a,) = args
        return _flags(a.magnitude <= self.most, jnp.ones(self.shape, bool), a.undefined)


@dataclasses.dataclass(frozen=True)
class Rising(Nonlinear):
    """An exact function that never falls as an input grows, such as `and` or `sign`."""

    fn: Call

    @property
    def watched(self) -> dict[int, bool]:
        return {}

    def value(self, *args: Array) -> Array:
        return self.fn(*args)

    def span(self, *args: Span) -> Span:
        return Span.between(self.fn(*(a.low for a in args)), self.fn(*(a.high for a in args)))


@dataclasses.dataclass(frozen=True)
class Stairs(Rising):
    """Rounding to a whole number, which adds between `least` and `most`."""

    least: float
    most: float

    @property
    def sloped(self) -> tuple[int, ...]:
        return self.inputs

    @property
    def watched(self) -> dict[int, bool]:
        return {self.inputs[0]: False}

    def lines(self, own: Span, *args: Span) -> tuple[Line, Line]:
        flat = own.high - own.low <= 1
        slopes = (jnp.where(flat, 0.0, 1.0),)
        below = Line(slopes, jnp.where(flat, own.low, self.least))
        return below, Line(slopes, jnp.where(flat, own.high, self.most))


@dataclasses.dataclass(frozen=True)
class ArgMax(Nonlinear):
    axis: int

    def value(self, *args: Array) -> Array:
        return jnp.argmax(args[0], self.axis).astype(args[0].dtype)

    def span(self, *args: Span) -> Span:
        (a,) = args
        may_win = a.high >= a.low.max(self.axis, keepdims=True)
        first = jnp.argmax(may_win, self.axis)
        last = a.low.shape[self.axis] - 1 - jnp.argmax(jnp.flip(may_win, self.axis), self.axis)
        return _flags(first, last, a.undefined.any(self.axis))


def _flags(low: Array, high: Array, undefined: Array) -> Span:
    return Span.between(spoil(low.astype(float), undefined), high.astype(float))

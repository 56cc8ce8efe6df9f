"""The part of a program that depends on the input, as operations with bound rules.

A graph holds no array, only the slots of its known values. So it is hashable, and networks that
differ only in weights, bounds or constants share their compiled code.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jfuzz._core.types import Array
from jfuzz._jaxpr.primitives.facts import function_ulps

OWN_ROUNDING = 2.0**-40  # Covers the float64 arithmetic of the bounds themselves.
LARGEST = 1e100
# It stands for a known infinity, and numbers between the two for large constants in their order.
# They may be moved and compared, but not computed with.
INFINITY = 1e120


class Unsupported(Exception):
    """There is no bound rule for something. The message is the reason for "unknown"."""


class Span(NamedTuple):
    """What is known of a value over a box. NaN bounds mean that it may be undefined.

    The value is a linear function of the input and of the nonlinear values before it, plus
    `shift`, give or take `slack` for rounding.
    """

    low: Array
    high: Array
    shift: Array
    slack: Array

    @classmethod
    def between(cls, low: Array, high: Array) -> Span:
        undefined = jnp.isnan(low) | jnp.isnan(high)
        zeros = jnp.zeros_like(low)
        return cls(spoil(low, undefined), spoil(high, undefined), zeros, zeros)

    @property
    def magnitude(self) -> Array:
        return jnp.maximum(jnp.abs(self.low), jnp.abs(self.high))

    @property
    def middle(self) -> Array:
        return (self.low + self.high) / 2

    @property
    def undefined(self) -> Array:
        return jnp.isnan(self.low) | jnp.isnan(self.high)


class Line(NamedTuple):
    """`sum(slope * operand) + offset`, element by element."""

    slopes: tuple[Array, ...]
    offset: Array


def spoil(value: Array, where: Array) -> Array:
    return jnp.where(where, jnp.nan, value)


@dataclasses.dataclass(frozen=True)
class Precision:
    """How much an operation may round, and where it overflows.

    Below `tiny`, a result may be off by `underflow`.
    """

    eps: float = OWN_ROUNDING
    tiny: float = 0.0
    least: float = -math.inf
    most: float = math.inf
    whole: bool = False
    function_ulps: int = 1
    underflow: float = 0.0

    @classmethod
    def of(cls, dtype: np.dtype | type) -> Precision:
        if jnp.issubdtype(dtype, jnp.floating):
            info = jnp.finfo(dtype)
            most = min(float(info.max), LARGEST)
            eps = max(float(info.eps), OWN_ROUNDING)
            tiny, ulps = float(info.tiny), function_ulps(np.dtype(dtype))
            # Devices flush subnormals, except those of a dtype that they compute in float32.
            is_flushed = tiny <= float(np.finfo(np.float32).tiny)
            underflow = tiny if is_flushed else float(info.smallest_subnormal)
            return cls(eps, tiny, -most, most, function_ulps=ulps, underflow=underflow)
        if jnp.issubdtype(dtype, jnp.bool_):
            return cls(least=0, most=1, whole=True)
        if not jnp.issubdtype(dtype, jnp.integer):
            raise Unsupported(f"there is no bound rule for values of dtype {dtype}")
        ends = jnp.iinfo(dtype)
        return cls(least=max(ends.min, -(2.0**52)), most=min(ends.max, 2.0**52), whole=True)

    def outward(self, span: Span, ulps: float = 1) -> tuple[Array, Array]:
        """The bounds, each moved by its own rounding error. Their signs stay."""
        shrink, grow = max(1 - ulps * self.eps, 0), 1 + ulps * self.eps
        low = jnp.where(span.low < 0, span.low * grow - self.underflow, span.low * shrink)
        return low, jnp.where(span.high > 0, span.high * grow + self.underflow, span.high * shrink)

    def settle(self, low: Array, high: Array, overflows: Array = False) -> tuple[Array, Array]:
        """Bounds after underflow; NaN where the result may not fit."""
        if self.whole:
            low, high = jnp.ceil(low), jnp.floor(high)
        elif self.tiny:  # A subnormal may be flushed, or rounded by far more than `eps`.
            low = jnp.where(jnp.abs(low) < self.tiny, jnp.where(low < 0, -self.tiny, 0), low)
            high = jnp.where(jnp.abs(high) < self.tiny, jnp.where(high > 0, self.tiny, 0), high)
        fits = (low >= self.least) & (high <= self.most) & ~jnp.asarray(overflows)
        return spoil(low, ~fits), spoil(high, ~fits)


@dataclasses.dataclass(frozen=True)
class Call:
    """A function with options, which compares by value as `functools.partial` doesn't."""

    fn: Callable[..., Array]
    options: tuple[tuple[str, object], ...]

    def __call__(self, *args: Array) -> Array:
        return self.fn(*args, **dict(self.options))


def call(fn: Callable[..., Array], **options: object) -> Call:
    return Call(fn, tuple(sorted(options.items())))


@dataclasses.dataclass(frozen=True)
class Op:
    """One operation. `inputs` are the positions of earlier ones in the graph."""

    inputs: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def value(self, *args: Array) -> Array:
        raise NotImplementedError

    def span(self, *args: Span) -> Span:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Input(Op):
    """A value from outside. The first operation of a whole graph is the vector searched."""


@dataclasses.dataclass(frozen=True)
class Known(Op):
    """A value that the input doesn't change. It may differ between seeds."""

    per_seed: bool


@dataclasses.dataclass(frozen=True)
class Linear(Op):
    """Affine in the inputs that vary, so bounds pass back through its transpose."""

    @property
    def given(self) -> tuple[int, ...]:
        """The known inputs that are weights or indices, and not terms of the result."""
        return ()

    def spread(self, *args: Array) -> Array:
        """How far the value may move if the inputs that aren't `given` move by `args`."""
        return self.value(*args)


@dataclasses.dataclass(frozen=True)
class Nonlinear(Op):
    @property
    def sloped(self) -> tuple[int, ...]:
        """The inputs that the slopes of its lines multiply."""
        return ()

    @property
    def watched(self) -> dict[int, bool]:
        """The inputs whose bounds are worth tightening; True if only their sign matters."""
        return dict.fromkeys(self.inputs, False)

    def lines(self, own: Span, *args: Span) -> tuple[Line, Line]:
        """A line below the value and a line above it."""
        return Line((), own.low), Line((), own.high)


class Knowns(NamedTuple):
    """The arrays of a graph's `Known` operations, by position."""

    shared: dict[int, np.ndarray]
    per_seed: dict[int, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Graph:
    """The last operation is the result."""

    ops: tuple[Op, ...]

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.ops)

    @property
    def dimensions(self) -> int:
        return self.ops[0].size

    def varies(self, position: int) -> bool:
        return not isinstance(self.ops[position], Known)

    def ancestors(self, position: int) -> list[int]:
        """`position` and the varying operations that it depends on, last first."""
        needed = {position}
        for earlier in range(position, -1, -1):
            if earlier in needed:
                needed.update(filter(self.varies, self.ops[earlier].inputs))
        return sorted(needed, reverse=True)

    def evaluate(self, known: dict[int, Array], point: Array) -> Array:
        values = [point]
        for position, op in enumerate(self.ops[1:], 1):
            args = [values[n] for n in op.inputs]
            values.append(known[position] if isinstance(op, Known) else op.value(*args))
        return values[-1]


def depths_of(ops: Sequence[Op]) -> list[int]:
    """Per operation, the most operations with watched inputs on one way to it, itself included."""
    depths: list[int] = []
    for op in ops:
        watches = isinstance(op, Nonlinear) and bool(op.watched)
        depths.append(max((depths[n] for n in op.inputs), default=0) + watches)
    return depths


def pruned(ops: Sequence[Op], result: int) -> tuple[Graph, dict[int, int]]:
    """The graph that `result` needs, by depth, and the new position of each operation in it."""
    needed, depths = {0, result}, depths_of(ops)
    for position in range(result, -1, -1):
        if position in needed:
            needed.update(ops[position].inputs)
    moved = {old: new for new, old in enumerate(sorted(needed, key=lambda n: (depths[n], n)))}
    kept = (dataclasses.replace(ops[n], inputs=tuple(map(moved.get, ops[n].inputs))) for n in moved)  # type: ignore[arg-type]
    return Graph(tuple(kept)), moved

"""Assembles a graph, and keeps the arrays of its known values on the side."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._bounds.reals import linear, nonlinear
from jfuzz._bounds.reals.graph import (
    INFINITY,
    LARGEST,
    Call,
    Graph,
    Input,
    Known,
    Knowns,
    Op,
    Precision,
    Unsupported,
    call,
    pruned,
)
from jfuzz._core.types import Array, is_integer

EXACT = Precision()
_BIT = Precision.of(np.bool_)
_MOST_OPERATIONS = 4000
_LARGEST_WHOLE = 2.0**53  # From here on, float64 takes different integers for the same.


@dataclasses.dataclass(eq=False)
class Fixed:
    """A value that the input doesn't change. With `per_seed`, it has a row for each seed."""

    array: Array
    per_seed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return np.shape(self.array)[self.per_seed :]

    @property
    def floats(self) -> np.ndarray:
        given = np.asarray(self.array)
        values = given.astype(np.float64)
        if is_integer(given) and (np.abs(values) >= _LARGEST_WHOLE).any():
            raise Unsupported("the function has integers beyond 2**53")
        return values

    def map(self, fn: Callable[[np.ndarray], np.ndarray]) -> Fixed:
        with np.errstate(all="ignore"):
            return Fixed(fn(self.floats), self.per_seed)


@dataclasses.dataclass(frozen=True)
class Term:
    """A value that depends on the input."""

    position: int
    shape: tuple[int, ...]


Operand = Fixed | Term


def is_zero(a: Operand) -> bool:
    return isinstance(a, Fixed) and not a.per_seed and not a.floats.any()


def _with_stand_ins(values: np.ndarray, large_sizes: np.ndarray) -> np.ndarray:
    """Sizes beyond `LARGEST` would overflow the bounds, so they keep only their order."""
    sizes = np.abs(values)
    ranks = 2 + np.searchsorted(large_sizes, sizes)
    stand_ins = np.copysign(np.where(np.isinf(sizes), INFINITY, ranks * LARGEST), values)
    return np.where(sizes > LARGEST, stand_ins, values)


class Builder:
    def __init__(self, dimensions: int) -> None:
        self.ops: list[Op] = [Input((), (dimensions,))]
        self.input = Term(0, (dimensions,))
        self._known: dict[Fixed, int] = {}
        self._positions: dict[Op, int] = {}

    def finish(self, result: Term) -> tuple[Graph, Knowns]:
        graph, moved = pruned(self.ops, result.position)
        known = {fixed: fixed.floats for fixed, at in self._known.items() if at in moved}
        large = [np.abs(a[np.abs(a) > LARGEST]) for a in known.values()]
        large_sizes, knowns = np.unique(np.concatenate([[], *large])), Knowns({}, {})
        for fixed, values in known.items():
            own = knowns.per_seed if fixed.per_seed else knowns.shared
            own[moved[self._known[fixed]]] = _with_stand_ins(values, large_sizes)
        return graph, knowns

    def add(
        self, kind: type[Op], args: Sequence[Operand], shape: Sequence[int], *rest: object
    ) -> Term:
        op = kind(tuple(map(self._position, args)), tuple(shape), *rest)
        if op not in self._positions:
            self._positions[op] = len(self.ops)
            self.ops.append(op)
        if len(self.ops) > _MOST_OPERATIONS:
            raise Unsupported(
                f"the function has over {_MOST_OPERATIONS} operations, loops unrolled"
            )
        return Term(self._positions[op], op.shape)

    def _position(self, a: Operand) -> int:
        if isinstance(a, Term):
            return a.position
        if a not in self._known:
            self._known[a] = len(self.ops)
            self.ops.append(Known((), a.shape, a.per_seed))
        return self._known[a]

    def operands(self, a: Operand, kind: type[Op]) -> list[Operand]:
        """The inputs of the operation behind `a`, or none if it is of another kind."""
        if isinstance(a, Fixed) or type(self.ops[a.position]) is not kind:
            return []
        known = {position: fixed for fixed, position in self._known.items()}
        return [known.get(n) or Term(n, self.ops[n].shape) for n in self.ops[a.position].inputs]

    def move(
        self,
        fn: Callable[..., Array],
        args: Sequence[Operand],
        shape: Sequence[int],
        **options: object,
    ) -> Term:
        return self.add(linear.Move, args, shape, call(fn, **options))

    def broadcast(self, a: Operand, shape: tuple[int, ...]) -> Operand:
        if a.shape == shape:
            return a
        if isinstance(a, Term):
            return self.add(linear.Move, [a], shape, call(jnp.broadcast_to, shape=shape))
        rows = np.shape(a.array)[: a.per_seed]
        padded = (*rows, *(1,) * (len(shape) - len(a.shape)), *a.shape)
        return a.map(lambda values: np.broadcast_to(values.reshape(padded), (*rows, *shape)))

    def rearrange(self, a: Operand, order: Sequence[int], shape: Sequence[int]) -> Term:
        options = call(linear.rearrange, order=tuple(order), shape=tuple(shape))
        return self.add(linear.Move, [a], shape, options)

    def take(self, a: Operand, indices: Fixed) -> Term:
        """Along the last axis."""
        return self.add(linear.Move, [a, indices], indices.shape, call(linear.take), (1,))

    def negate(self, a: Operand) -> Operand:
        if isinstance(a, Fixed):
            return a.map(np.negative)
        return (self.operands(a, linear.Negate) or [self.add(linear.Negate, [a], a.shape)])[0]

    def plus(self, a: Operand, b: Operand, precision: Precision) -> Term:
        shape = np.broadcast_shapes(a.shape, b.shape)
        return self.add(linear.Sum, [a, b], shape, call(jnp.add), (), precision)

    def total(self, a: Operand, axis: int, precision: Precision) -> Term:
        shape = a.shape[:axis] + a.shape[axis + 1 :]
        fn = call(jnp.sum, axis=axis)
        return self.add(linear.Sum, [a], shape, fn, (), precision, a.shape[axis])

    def rounded(self, a: Operand, precision: Precision) -> Term:
        return self.add(linear.Sum, [a], a.shape, call(linear.same), (), precision)

    def flushed(self, a: Operand, precision: Precision) -> Operand:
        if precision.underflow < precision.tiny or precision.whole:
            return a
        return self.add(linear.Flushed, [a], a.shape, precision)

    def blur(self, a: Operand, by: Fixed) -> Term:
        return self.add(linear.Blur, [a, by], a.shape)

    def times(self, a: Operand, b: Operand, precision: Precision) -> Term:
        shape = np.broadcast_shapes(a.shape, b.shape)
        if isinstance(a, Fixed) or isinstance(b, Fixed):
            pair = [b, a] if isinstance(a, Fixed) else [a, b]
            return self.add(linear.Weighted, pair, shape, call(jnp.multiply), precision)
        if a == b:
            return self.curve(a, 2.0, precision)
        return self.add(nonlinear.Product, self._alike(a, b), shape, precision)

    def curve(self, a: Operand, kind: str | float, precision: Precision) -> Term:
        return self.add(nonlinear.Curve, [a], a.shape, kind, precision)

    def maximum(self, a: Operand, b: Operand) -> Term:
        a, b = (b, a) if isinstance(a, Fixed) else (a, b)
        shape = np.broadcast_shapes(a.shape, b.shape)
        if is_zero(b):
            return self.add(nonlinear.Max, [self.broadcast(a, shape)], shape)
        return self.add(nonlinear.Max, self._with_gap(a, b), shape)

    def minimum(self, a: Operand, b: Operand) -> Operand:
        return self.negate(self.maximum(self.negate(a), self.negate(b)))

    def largest_row(self, a: Operand) -> Operand:
        """The maximum over the first axis, as a tree of pairs."""
        rest = a.shape[1:]

        def rows(of: Operand, start: int, stop: int) -> Term:
            shape = (stop - start, *rest)
            return self.move(lax.slice_in_dim, [of], shape, start_index=start, limit_index=stop)

        while (count := a.shape[0]) > 1:
            half = count // 2
            best = self.maximum(rows(a, 0, half), rows(a, half, 2 * half))
            if count % 2:
                parts = [best, rows(a, count - 1, count)]
                best = self.move(linear.concatenate, parts, (half + 1, *rest))
            a = best
        return self.rearrange(a, range(len(a.shape)), rest)

    def exceeds(self, a: Operand, b: Operand) -> Term:
        args = self._with_gap(a, b)
        return self.add(nonlinear.Exceeds, args, args[0].shape)

    def opposite(self, bit: Operand) -> Term:
        return self.plus(Fixed(1.0), self.negate(bit), _BIT)

    def rising(self, fn: Call, *args: Operand) -> Term:
        alike = self._alike(*args)
        return self.add(nonlinear.Rising, alike, alike[0].shape, fn)

    def choose(self, test: Operand, a: Operand, b: Operand) -> Term:
        alike = self._alike(test, a, b)
        if isinstance(test, Fixed):
            return self.add(linear.Move, alike, alike[0].shape, call(jnp.where), (0,))
        return self.add(nonlinear.Choice, alike, alike[0].shape)

    def flat(self, *parts: Operand) -> Term:
        return self.move(linear.join, parts, (sum(math.prod(p.shape) for p in parts),))

    def _with_gap(self, a: Operand, b: Operand) -> list[Operand]:
        gap = a if is_zero(b) else self.plus(a, self.negate(b), EXACT)
        return self._alike(gap, a, b)

    def _alike(self, *args: Operand) -> list[Operand]:
        shape = np.broadcast_shapes(*(a.shape for a in args))
        return [self.broadcast(a, shape) for a in args]

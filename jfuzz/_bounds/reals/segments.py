"""A graph cut into segments, and the compiled passes over one segment.

A segment holds the operations of one depth, and ends in the values whose bounds are worth
tightening; typically it is one layer. Equal layers share their code, and the time to compile grows
with the depth and not with its square.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._bounds.reals import linear, nonlinear
from jfuzz._bounds.reals.graph import (
    OWN_ROUNDING,
    Graph,
    Input,
    Known,
    Line,
    Linear,
    Nonlinear,
    Op,
    Span,
    depths_of,
)
from jfuzz._core import compiling
from jfuzz._core.types import Array, PyTree

Arrays = dict[int, Array]
Met = dict[int, tuple[Array, Line]]  # Per nonlinear operation, the weight on it and its line.
Held = TypeVar("Held")


class Turn(NamedTuple):
    """A line that may be added to another, from -1 to 1 times, if `cost` is added too."""

    line: Line
    cost: Array

    @classmethod
    def of(
        cls, line: Line, shifts: tuple[Array, ...], errors: tuple[Array, ...], side: int
    ) -> Turn:
        exact = shifted(line, shifts, errors, 0)
        return cls(exact, shifted(line, shifts, errors, side).offset - exact.offset)

    def added_to(self, line: Line, times: Array) -> Line:
        turned = jax.tree.map(lambda own, added: own + times * added, line, self.line)
        return turned._replace(offset=turned.offset + self.cost)


class Sides(NamedTuple):
    """A nonlinear operation's lines, over the linear parts of its operands.

    So biases and slack cost a backward pass nothing. `shifts` and `errors` are the operands'.
    """

    below: Line
    above: Line
    shifts: tuple[Array, ...]
    errors: tuple[Array, ...]
    height: Array  # Of the upper line over the lower one, at a kink or else in the middle.
    turns: tuple[Turn, Turn] | None  # Of a product.


@dataclasses.dataclass(frozen=True)
class Segment:
    """A graph of its own, in which what it reads from earlier segments is an `Input`."""

    graph: Graph
    exports: tuple[int, ...]


class Passes:
    """The compiled passes of a segment. Varying arrays have a leading axis of boxes."""

    def __init__(self, segment: Segment) -> None:
        self.graph, self.exports = segment.graph, segment.exports
        self.ops = {
            n: op for n, op in enumerate(self.graph.ops) if not isinstance(op, Input | Known)
        }
        self.forward = compiling.Warming(jax.vmap(self._forward, (None, 0, 0, 0)))
        self.backward = compiling.Warming(lambda *args: self._backward_in_tiles(*args)[0])
        self.backward_meeting = compiling.Warming(self._backward_in_tiles)
        rows = jax.vmap(self._backward, (None, None, None, 0, 0, None))
        self.tuned_backward = compiling.Warming(jax.vmap(rows, (None, 0, 0, 0, 0, None)))
        slots = jax.vmap(self._follow, (None, None, None, 0, 0))
        self.follow = compiling.Warming(jax.vmap(slots, (None, 0, 0, 0, 0)))

    def prepare(self, shared: Arrays, own: Arrays, boxes: int, terms: int) -> None:
        """Starts compiling `forward`. `terms` is the width of its forms, or 0 if it has none."""
        spans, carried = {}, {}
        for n, op in enumerate(self.graph.ops):
            if isinstance(op, Input):
                like = jax.ShapeDtypeStruct((boxes, *op.shape), np.float64)
                spans[n] = Span(like, like, like, like)
                carried[n] = Form(like.update(shape=(boxes, terms, *op.shape)), like)
        self.forward.prepare(self.forward.options, shared, own, spans, carried if terms else {})

    def _forward(
        self, shared: Arrays, own: Arrays, imports: dict[int, Span], given: dict[int, Form]
    ) -> tuple[dict[int, Span], dict[int, Sides], dict[int, Form]]:
        """Forms are carried only if those of the imports are `given`."""
        spans = {n: Span(a, a, a, jnp.zeros_like(a)) for n, a in (shared | own).items()} | imports
        sides = {}
        for n, op in self.ops.items():
            args = [spans[position] for position in op.inputs]
            spans[n] = op.span(*args)
            if type(op) not in (linear.Move, linear.Negate):
                # Otherwise XLA repeats a whole chain of bounds for each value that reads it.
                spans[n] = Span(*lax.optimization_barrier(jnp.stack(spans[n])))
            if isinstance(op, Nonlinear):
                operands = [spans[position] for position in op.sloped]
                shifts = tuple(a.shift for a in operands)
                errors = tuple(a.slack + OWN_ROUNDING * a.magnitude for a in operands)
                below, above = op.lines(spans[n], *args)
                lines = shifted(below, shifts, errors, -1), shifted(above, shifts, errors, 1)
                height = above.offset - below.offset
                if isinstance(op, nonlinear.Curve):
                    height += (above.slopes[0] - below.slopes[0]) * operands[0].middle
                turns = None
                if isinstance(op, nonlinear.Product):
                    first, second = op.turns(*args)
                    turns = Turn.of(first, shifts, errors, -1), Turn.of(second, shifts, errors, 1)
                sides[n] = Sides(*lines, shifts, errors, height, turns)
        exported = self._carry(dict(given), spans, sides) if given else {}
        spans |= {n: form.narrowed(spans[n]) for n, form in exported.items()}
        return {n: spans[n] for n in self.exports}, sides, exported

    def _carry(
        self, carried: dict[int, Form], spans: dict[int, Span], sides: dict[int, Sides]
    ) -> dict[int, Form]:
        width = len(next(iter(carried.values())).terms)
        for n, op in self.ops.items():
            reads = op.sloped if isinstance(op, Nonlinear) else op.inputs
            args = [*map(carried.get, reads)], [spans[position] for position in reads], width
            if isinstance(op, Linear):
                carried[n] = _through_linear(op, *args)
                continue
            below, above, shifts, errors, *_ = sides[n]
            if isinstance(op, nonlinear.Max):
                below = shifted(
                    op.tuned_below(above.slopes[0], above.slopes[0]), shifts, errors, -1
                )
            carried[n] = _between_lines(below, above, *args)
        return {n: carried[n] for n in self.exports}

    def _backward_in_tiles(
        self,
        shared: Arrays,
        own: Arrays,
        sides: dict[int, Sides],
        boxes: Array,
        weights: Arrays,
        offset: Array,
    ) -> tuple[tuple[Arrays, Array], Arrays]:
        """Tile `t` holds some rows of weights for box `boxes[t]`."""
        own, sides = jax.tree.map(lambda a: a.at[boxes].get(mode="promise_in_bounds"), (own, sides))

        def tile(own: Arrays, sides: dict[int, Sides], *rows: PyTree) -> PyTree:
            pulled, met = jax.vmap(lambda *row: self._backward(shared, own, sides, row))(*rows)
            return pulled, {n: weight for n, (weight, _) in met.items()}

        return jax.vmap(tile)(own, sides, weights, offset)

    def _backward(
        self,
        shared: Arrays,
        own: Arrays,
        sides: dict[int, Sides],
        row: tuple[Arrays, Array],
        tuned: Array | None = None,
        starts: Arrays | None = None,
    ) -> tuple[tuple[Arrays, Array], Met]:
        """From a weighted sum plus an offset, one on the imports that is never larger.

        Also the weight that reached each nonlinear operation, and the line that it met.
        `tuned` has per unit the slope below its kink or the turn of its product, and `starts`
        says where the segment's units are in it.
        """
        weights, offset, met = dict(row[0]), row[1], {}

        def add(position: int, weight: Array) -> None:
            if self.graph.varies(position):
                weights[position] = weights[position] + weight if position in weights else weight

        def part(vector: Array, position: int) -> Array:
            assert starts is not None
            op = self.graph.ops[position]
            return lax.dynamic_slice(vector, [starts[position]], [op.size]).reshape(op.shape)

        for n, op in reversed(self.ops.items()):
            if n not in weights:
                continue
            weight = weights.pop(n)
            if not isinstance(op, Nonlinear):
                for position, pulled in self._transpose(op, shared | own, weight):
                    add(position, pulled)
                continue
            below, above, shifts, errors, _, turns = sides[n]
            if tuned is not None and turns:
                times = 2 * part(tuned, op.inputs[1]) - 1
                below, above = turns[0].added_to(below, times), turns[1].added_to(above, times)
            if tuned is not None and isinstance(op, nonlinear.Max):
                line = op.tuned_below(above.slopes[0], part(tuned, op.inputs[0]))
                below = shifted(line, shifts, errors, -1)
            line = jax.tree.map(functools.partial(jnp.where, weight > 0), below, above)
            offset += jnp.sum(jnp.where(weight == 0, 0, weight * line.offset))
            for position, slope in zip(op.sloped, line.slopes):
                add(position, weight * slope)
            met[n] = weight, line
        return (weights, offset), met

    def _transpose(self, op: Op, known: Arrays, weight: Array) -> list[tuple[int, Array]]:
        free = [n for n, position in enumerate(op.inputs) if self.graph.varies(position)]
        free = [n for n in free if not (isinstance(op, Linear) and n in op.given)]
        if type(op) is linear.Move:  # JAX can't transpose `pad` in its fill value alone.
            free = [n for n in range(len(op.inputs)) if n not in op.steering]
        positions = [op.inputs[n] for n in free]

        def value(*args: Array) -> Array:
            given = dict(zip(free, args))
            return op.value(*(given.get(n, known.get(at)) for n, at in enumerate(op.inputs)))  # type: ignore[arg-type]

        _, transpose = jax.vjp(value, *(jnp.zeros(self.graph.ops[n].shape) for n in positions))
        return list(zip(positions, transpose(weight)))

    def _follow(
        self, shared: Arrays, own: Arrays, sides: dict[int, Sides], met: Met, imports: Arrays
    ) -> tuple[Arrays, Arrays, Arrays]:
        """The values along the lines that a backward pass met.

        Also, for the units that it reads: the bound's gradient in their slopes, and what their
        lines cost the bound.
        """
        values = shared | own | imports
        gradients: Arrays = {}
        costs: Arrays = {}
        for n, op in self.ops.items():
            if n not in met or not isinstance(op, Nonlinear):
                values[n] = op.value(*(values[position] for position in op.inputs))
                continue
            weight, line = met[n]
            moves = [values[position] - at for position, at in zip(op.sloped, sides[n].shifts)]
            cost, values[n] = jnp.abs(weight) * sides[n].height / 2, _at(line, moves)
            if turns := sides[n].turns:
                turned = jnp.where(weight > 0, *(_at(turn.line, moves) for turn in turns))
                gradients[op.inputs[1]] = gradients.get(op.inputs[1], 0) + weight * turned
            if isinstance(op, nonlinear.Max):
                gap = op.inputs[0]
                gradients[gap] = gradients.get(gap, 0) + jnp.maximum(weight, 0) * values[gap]
                # The line above can't be tuned, so a split gains more where that one was met.
                cost = sides[n].height * jnp.maximum(-weight, weight / 2)
            for position in filter(self.graph.varies, op.watched):
                shape = self.graph.ops[position].shape
                spread = cost if cost.shape == shape else jnp.full(shape, cost.mean())
                costs[position] = costs.get(position, 0) + spread
        return {n: values[n] for n in self.exports}, gradients, costs


def _at(line: Line, operands: list[Array]) -> Array:
    return line.offset + sum(slope * operand for slope, operand in zip(line.slopes, operands))


def shifted(line: Line, shifts: Sequence[Array], errors: Sequence[Array], side: int) -> Line:
    offset = line.offset + side * OWN_ROUNDING * jnp.abs(line.offset)
    for slope, shift, error in zip(line.slopes, shifts, errors):
        offset += jnp.where(slope == 0, 0, slope * shift + side * jnp.abs(slope) * error)
    return Line(line.slopes, offset)


_passes = functools.lru_cache(maxsize=512)(Passes)


class Stage(NamedTuple):
    """A segment at its place. `outer` has the graph's position of each of its operations."""

    passes: Passes
    outer: tuple[int, ...]
    imports: tuple[int, ...]
    watched: tuple[int, ...]  # By their positions in the graph.

    def inward(self, values: dict[int, Held], only: Iterable[int] | None = None) -> dict[int, Held]:
        chosen = range(len(self.outer)) if only is None else only
        return {n: values[self.outer[n]] for n in chosen if self.outer[n] in values}

    def take(self, weights: Arrays, rows: tuple[int, ...]) -> Arrays | None:
        """Moves the weights on what the stage makes out of `weights`; None if there are none.

        The missing ones are zeros, since each set of them would compile anew.
        """
        exports, ops = self.passes.exports, self.passes.graph.ops
        if not any(self.outer[n] in weights for n in exports):
            return None
        taken = {n: weights.pop(self.outer[n], None) for n in exports}
        return {n: np.zeros(rows + ops[n].shape) if w is None else w for n, w in taken.items()}

    def give(self, weights: Arrays, pulled: Arrays) -> None:
        for position, weight in self.outward(pulled).items():
            weights[position] = np.add(weights[position], weight) if position in weights else weight

    def outward(self, values: dict[int, Held]) -> dict[int, Held]:
        return {self.outer[n]: value for n, value in values.items()}


def cut(graph: Graph, watched: Collection[int]) -> list[Stage]:
    result, depths, stages = len(graph.ops) - 1, depths_of(graph.ops), []
    last_use = {n: position for position, op in enumerate(graph.ops) for n in op.inputs}
    last_use[graph.ops[result].inputs[0]] = result + 1  # The terms of the atoms.
    varying = filter(graph.varies, range(1, result + 1))
    for _, group in itertools.groupby(varying, depths.__getitem__):
        inside = list(group)
        read = dict.fromkeys(n for position in inside for n in graph.ops[position].inputs)
        outside = [n for n in read if n not in inside]
        if not any(map(graph.varies, outside)):
            outside.append(0)  # Unread, but it gives a constant its axis of boxes.
        local = {position: n for n, position in enumerate([*outside, *inside])}
        ops = [Input((), graph.ops[n].shape) if graph.varies(n) else graph.ops[n] for n in outside]
        for op in (graph.ops[n] for n in inside):
            ops.append(dataclasses.replace(op, inputs=tuple(local[n] for n in op.inputs)))
        exports = tuple(local[n] for n in inside if last_use.get(n, result + 1) > inside[-1])
        imports = tuple(local[n] for n in outside if graph.varies(n))
        passes = _passes(Segment(Graph(tuple(ops)), exports))
        stages.append(
            Stage(passes, tuple(local), imports, tuple(n for n in inside if n in watched))
        )
    return stages


class Form(NamedTuple):
    """`terms[0]`, plus each further term times an input from -1 to 1, give or take `rest`.

    Where inputs are few, one pass carries such a form forward to all units, so that few need a
    backward pass. It is about a value's linear part, as in `Span`.
    """

    terms: Array
    rest: Array

    @classmethod
    def of_boxes(cls, low: np.ndarray, high: np.ndarray) -> Form:
        middle, reach = low / 2 + high / 2, high / 2 - low / 2
        terms = np.concatenate([middle[:, None], reach[:, None] * np.eye(low.shape[1])], 1)
        return cls(terms, OWN_ROUNDING * np.maximum(-low, high))

    def narrowed(self, span: Span) -> Span:
        reach = jnp.abs(self.terms[1:]).sum(0) + self.rest + span.slack
        reach += OWN_ROUNDING * (reach + jnp.abs(self.terms[0]) + jnp.abs(span.shift))
        low, high = (self.terms[0] + span.shift + side * reach for side in (-1, 1))
        # NaN in a form says nothing, and NaN in an interval stays.
        low, high = (
            jnp.where(low > span.low, low, span.low),
            jnp.where(high < span.high, high, span.high),
        )
        return span._replace(low=low, high=high)


def _through_linear(
    op: Linear, forms: Sequence[Form | None], spans: Sequence[Span], width: int
) -> Form:
    """A known input has no form. `width` is the number of terms."""
    fixed = [
        span.low if n in op.given else jnp.zeros_like(span.low) for n, span in enumerate(spans)
    ]
    terms = [form.terms if form else own for form, own in zip(forms, fixed)]
    axes = tuple(0 if form else None for form in forms)
    rest = op.spread(*(form.rest if form else own for form, own in zip(forms, fixed)))
    # An index that is out of bounds may bring in a constant, which the span's shift holds.
    filled = op.value(*fixed) if isinstance(op, linear.Move) and op.given else 0
    return Form(jax.vmap(op.value, axes, axis_size=width)(*terms) - filled, rest - filled)


def _between_lines(
    below: Line, above: Line, forms: Sequence[Form | None], spans: Sequence[Span], width: int
) -> Form:
    """With the slopes of the line `above`. `forms` and `spans` are those of the sloped inputs."""
    floor, terms = below.offset, jnp.zeros((width, *above.offset.shape))
    rest = jnp.zeros_like(floor)
    for slope, other, form, span in zip(above.slopes, below.slopes, forms, spans):
        if form:
            reach = span.slack + OWN_ROUNDING * span.magnitude
            ends = span.low - span.shift - reach, span.high - span.shift + reach
            floor += jnp.where(
                slope == other, 0, jnp.minimum(*((other - slope) * end for end in ends))
            )
            terms += jnp.where(slope == 0, 0, slope * form.terms)
            rest += jnp.where(slope == 0, 0, jnp.abs(slope) * form.rest)
    rest += jnp.abs(above.offset - floor) / 2
    rest += OWN_ROUNDING * (rest + jnp.abs(above.offset) + jnp.abs(terms[0]))
    return Form(terms.at[0].add(above.offset / 2 + floor / 2), rest)

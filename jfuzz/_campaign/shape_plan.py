"""Which shapes to search. Tracing a shape costs far less than compiling it, so many are traced.

The choice follows from the traces and the budget, never from a timing.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator

import jax
import numpy as np

from jfuzz._core.clock import compiling_time
from jfuzz._core.types import Array, PyTree, is_integer, shapes_of
from jfuzz._frontends.target import Target
from jfuzz._jaxpr.program import Program
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz.domains._arrays import Size
from jfuzz.domains._shapes import Point, Shapes

_USUAL_SHAPES = 16  # The sizes around every power of two up to 64. Each compiles in about 0.4 s.
_MOST_EXTRA = 6  # Shapes that the program suggests, before those take the place of others.
_FEWEST_SHAPES = 4  # Both ends, and two in between.
_COMPILED_OPERATIONS = 8000  # Over all shapes, unless the budget asks for more.
_TRACED_OPERATIONS = 6000  # Over all the sizes that are traced only to see how the program changes.
_MOST_TRACED = 128  # For each size.
_MOST_REFUSALS = 1024  # Shapes that are traced in search of one that the function takes.
# A larger budget buys one more shape for each of these, and a small one pays at least the second.
_EXECUTIONS_PER_SHAPE, _LEAST_EXECUTIONS = 1 << 14, 64
_SECONDS_PER_SHAPE, _LEAST_SECONDS = 2.0, 0.25
_MOST_BLOCKS, _MOST_CHANGES, _MOST_CORNERS = 3, 6, 8
# Their results have the shape of a block, a tile or a window.
_CUTTING = "reshape slice dynamic_slice iota pad split gather broadcast_in_dim".split()


class ShapePlan:
    """`anchor` is the first shape that the function takes: a seed's, if there are seeds."""

    def __init__(self, shapes: Shapes, target: Target, arrays: list[Array]) -> None:
        self.shapes, self._target, self._arrays = shapes, target, shapes_of(arrays)
        self.programs: dict[Point, Program] = {}
        self.refusals: dict[Point, Exception] = {}
        for seeds in shapes.own_seeds * (not shapes.are_drawn):
            target.output_shapes(self._arrays, shapes_of(seeds))
        first = itertools.islice(self._candidates([]), _MOST_REFUSALS)
        self.anchor = next(filter(self.takes, first), ()) or self._explain_refusal()
        self._operations = sum(1 for _ in self.programs[self.anchor].walk()) + 1
        self._special = [p for n in range(len(shapes.sizes)) for p in self._special_along(n)]
        self.surveyed = list(self.programs.values())  # Whatever the budget.

    def takes(self, point: Point) -> bool:
        """Whether the function accepts that shape."""
        if point not in self.programs and point not in self.refusals:
            like = self.shapes.like(point)
            try:
                with compiling_time():
                    self.programs[point], _ = trace(self._target, self._arrays, like)
            except Exception as error:  # An assertion, or an operation that the shape doesn't fit.
                self.refusals[point] = error.with_traceback(None)
        return point in self.programs

    def points(self, executions: float, seconds: float) -> list[Point]:
        """The shapes that such a budget pays for, the smallest first."""
        usual = max(_USUAL_SHAPES, 4 + 2 * int(math.log2(self.shapes.count)))
        round_points = {*itertools.islice(self._candidates([]), usual)}
        usual += min(len({*self._special} - round_points), _MOST_EXTRA)
        most: float = max(min(usual, _COMPILED_OPERATIONS // self._operations), _FEWEST_SHAPES)
        most = max(most, min(executions / _EXECUTIONS_PER_SHAPE, seconds / _SECONDS_PER_SHAPE))
        most = min(most, max(seconds / _LEAST_SECONDS, _FEWEST_SHAPES))
        count = int(max(min(most, executions / _LEAST_EXECUTIONS, self.shapes.count), 1))
        candidates = itertools.islice(self._candidates(self._special), count + _MOST_REFUSALS)
        taken = dict.fromkeys(
            filter(None, map(self._taken_near, itertools.islice(candidates, count)))
        )
        for point in candidates:
            if len(taken) >= count:
                break
            taken |= {point: None} if self.takes(point) else {}
        return sorted(taken or [self.anchor], key=self.order)

    def all_points(self) -> Iterator[Point]:
        return itertools.product(*(size.values for size in self.shapes.sizes))

    def order(self, point: Point) -> tuple[int, Point]:
        return sum(leaf.size for leaf in jax.tree.leaves(self.shapes.like(point))), point

    def _taken_near(self, point: Point) -> Point | None:
        if self.takes(point):
            return point
        return min(self.programs, key=lambda other: (math.dist(other, point), other))

    def _explain_refusal(self) -> Point:
        """Raises the error that `run` gives for any function that can't be called."""
        largest = tuple(size.high for size in self.shapes.sizes)
        self._target.output_shapes(self._arrays, shapes_of(self.shapes.seeds(largest)))
        raise self.refusals[largest]

    def _candidates(self, special: list[Point]) -> Iterator[Point]:
        """Every shape once, the likeliest to have a fault of their own first."""
        sizes, seen = self.shapes.sizes, set()
        ends = [(size.low, size.high) for size in sizes]
        corners = itertools.islice(itertools.product(*ends), _MOST_CORNERS)
        given = self.shapes.given
        for point in itertools.chain(
            given[:1], zip(*ends), corners, special, given, self._round_points(), self._any_points()
        ):
            if point not in seen:
                seen.add(point)
                yield point
            if len(seen) == self.shapes.count:
                return

    def _round_points(self) -> Iterator[Point]:
        """With several sizes, they take turns at being alike and at being far apart."""
        lists = [_round_sizes(size) for size in self.shapes.sizes]
        for rank in range(max(map(len, lists))):
            for stagger in (0, rank + 1):
                yield tuple(own[(rank + n * stagger) % len(own)] for n, own in enumerate(lists))

    def _any_points(self) -> Iterator[Point]:
        random = np.random.default_rng(0)
        while True:
            yield tuple(s.values[random.integers(len(s.values))] for s in self.shapes.sizes)

    def _special_along(self, number: int) -> list[Point]:
        """Where the program changes as one size does, and around the blocks that it uses."""
        size, anchor = self.shapes.sizes[number], self.anchor

        def at(n: int) -> Point:
            return *anchor[:number], n, *anchor[number + 1 :]

        most = _TRACED_OPERATIONS // self._operations // len(anchor)
        scanned = dict.fromkeys([*_round_sizes(size)[:_USUAL_SHAPES], *size.values[:_MOST_TRACED]])
        scanned_sizes = sorted(list(scanned)[: min(max(most, _FEWEST_SHAPES), _MOST_TRACED)])
        programs = {n: self.programs[at(n)] for n in scanned_sizes if self.takes(at(n))}

        first_of_kind: dict[frozenset[tuple[str, object]], int] = {}
        for n, program in programs.items():
            kind = frozenset((node.name, node.origin.location) for node in program.walk())
            first_of_kind.setdefault(kind, n)
        changes = list(first_of_kind.values())[1 : _MOST_CHANGES + 1]
        leaves = jax.tree.leaves((self._arrays, self.shapes.like(anchor)))
        widths = {n for leaf in leaves for n in leaf.shape} - set(anchor)
        lasting = _lasting_numbers(programs)
        blocks = [b for b in lasting if b not in widths][:_MOST_BLOCKS]
        around = [k * b + d for k, d in ((1, 1), (1, 0), (1, -1), (2, 1), (2, 0)) for b in blocks]
        # A size that equals a fixed width lets a wrong axis broadcast.
        wanted = [*changes, *around, *(n - 1 for n in changes), *sorted(widths)[:_MOST_BLOCKS]]
        return [at(m) for n in wanted for m in size.around(n)]


def _lasting_numbers(programs: dict[int, Program]) -> list[int]:
    """Those that stay in the program while the size changes, or once it has passed them."""
    sizes_with = collections.defaultdict(list)
    for n, program in programs.items():
        for number in _numbers_in(program) - {n}:
            sizes_with[number].append(n)

    def lasts(number: int) -> bool:
        passed, kept = (sum(n > number for n in ns) for ns in (programs, sizes_with[number]))
        return len(sizes_with[number]) > len(programs) / 2 or kept > max(passed / 2, 2)

    lasting = [number for number in sizes_with if number > 2 and lasts(number)]
    return sorted(lasting, key=lambda number: (-len(sizes_with[number]), number))


def _numbers_in(program: Program) -> set[int]:
    """Lengths of pieces and of loops, and integer constants."""
    numbers: set[int] = set()
    for node in program.walk():
        if node.name in _CUTTING:
            numbers.update(n for value in node.outputs for n in value.aval.shape)
        numbers.update(node.params.get("window_dimensions", ()), [node.params.get("length", 0)])
        constants: list[PyTree] = [v for v in node.inputs if v.constant is not None]
        numbers.update(
            int(v.constant) for v in constants if is_integer(v.aval) and not v.aval.shape
        )
    return numbers


def _round_sizes(size: Size) -> list[int]:
    """The ends, then one above, at and one below each power of two, large and small in turn."""
    powers = [1 << n for n in range(size.high.bit_length() + 1)]
    powers = [p for p in powers if size.low - 1 <= p <= size.high + 1]
    powers = [p for pair in zip(powers[::-1], powers) for p in pair]
    near = [size.low, size.high, size.low + 1, *(p + d for d in (1, 0, -1) for p in powers)]
    return [*dict.fromkeys(m for n in (*near, size.high - 1) for m in size.around(n))]

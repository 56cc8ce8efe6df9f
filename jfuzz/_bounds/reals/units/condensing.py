"""A graph over one box, as one matrix over its inputs and the units that bend there."""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

import jax
import numpy as np
import scipy

from jfuzz._bounds.reals import nonlinear, segments
from jfuzz._bounds.reals.balls import Balls
from jfuzz._bounds.reals.crown import Relaxation
from jfuzz._bounds.reals.graph import OWN_ROUNDING, Line, Nonlinear

_SPARSE = 0.05  # With a smaller share of weights, as in a convolution, a sparse product is faster.
_BEYOND = 1 + 1e-5  # In place of 1, it keeps the shares from 0 to 1 under rounding.
MOST_ENTRIES = 40_000_000  # Of one matrix. With its float32 copy, that is 480 MB.
_BATCH_WORK = 2e8  # Multiplications in one pass. A whole ascent then takes under a second.
_NEARLY = 0.99  # Bounds this close to the hull's give way to them, so that their chords can tilt.


class Hull(NamedTuple):
    """The first level of a condensed network. Its rows go `reach` to either side of `middle`.

    The chord of `relu(w @ x + b)` sees only the sum, but `x` is in a box. So each term of the sum
    may get its own share from 0 to 1, as long as their weighted mean stays the chord's slope. That
    family gives the convex hull (Anderson et al., Mathematical Programming 2020). Here all units
    share one *tilt* from -1 to 1 for each source, which keeps the work to products of matrices.
    """

    weights: np.ndarray | scipy.sparse.csr_array
    sizes: np.ndarray | scipy.sparse.csr_array
    middle: np.ndarray
    reach: np.ndarray

    @classmethod
    def of(cls, weights: np.ndarray, constant: np.ndarray, error: np.ndarray) -> Hull:
        reach = abs(weights).sum(1) + error + 1e-300
        if (weights != 0).mean() < _SPARSE:
            weights = scipy.sparse.csr_array(weights)
        return cls(weights, abs(weights), constant[:, None], reach[:, None])

    def spans(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Where a chord between these bounds is one over the whole box, and so can be tilted."""
        rows = len(self.middle)
        return (low[:rows] == self.middle - self.reach) & (high[:rows] == self.middle + self.reach)

    def tilted(self, tilts: np.ndarray, chord: np.ndarray, tiltable: np.ndarray) -> Tilted:
        lean = self.weights @ tilts / self.reach
        room = (1 - chord) / (_BEYOND - lean), chord / (_BEYOND + lean)
        return Tilted(np.minimum(*room) * tiltable, lean, np.less(*room))

    def follow(
        self, tilted: Tilted, aligned: np.ndarray, rows: np.ndarray, falling: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """How far the lines are above the chords where the level is `rows`, and a gradient.

        `aligned` is the tilts times the sources there. The gradient is that of `falling` times
        the heights in the tilts, by way of the leans.
        """
        moved = tilted.amount * (rows - self.middle)
        rise = tilted.amount * (self.sizes @ aligned) - tilted.lean * moved
        limit = np.where(tilted.meets_one, np.float32(_BEYOND), np.float32(-_BEYOND))
        by_lean = (rise / (limit - tilted.lean) - moved) * falling / self.reach
        return rise, self.weights.T @ by_lean


class Tilted(NamedTuple):
    """A term's share is `chord + amount * (sign(weight) * tilt - lean)`."""

    amount: np.ndarray
    lean: np.ndarray
    meets_one: np.ndarray  # Whether it is the upper limit of the shares that sets `amount`.


class Level(NamedTuple):
    """Rows that read only earlier levels. They feed `curve`, or else a ReLU."""

    rows: slice
    curve: nonlinear.Curve | None = None


class Condensed(NamedTuple):
    """Each row is `matrix @ [sources, outputs of the units] + constant`, give or take `error`.

    The rows are the units and then the atoms. A *source* goes from -1 to 1. It is an input, or
    how far an operation such as a product is from the plane that stands for it.

    Attributes:
        levels: Those of the units, in order.
        low, high: The bounds of the rows.
        middle, reach: The box of the inputs, which are the first sources.
        balls: Those of the domain, in the units of the sources.
    """

    matrix: np.ndarray
    constant: np.ndarray
    error: np.ndarray
    hull: Hull
    levels: tuple[Level, ...]
    low: np.ndarray
    high: np.ndarray
    middle: np.ndarray
    reach: np.ndarray
    balls: Balls | None = None

    @property
    def units(self) -> int:
        return self.levels[-1].rows.stop

    @property
    def sources(self) -> int:
        return self.matrix.shape[1] - self.units

    @property
    def kinks(self) -> np.ndarray:
        """Per row, whether it feeds a ReLU."""
        found = np.zeros(len(self.matrix), bool)
        for level in self.levels:
            found[level.rows] = level.curve is None
        return found

    @property
    def batch(self) -> int:
        """How many bounds are tuned at once."""
        return int(np.clip(_BATCH_WORK / self.matrix.size, 8, 128))

    def reading(self, rows: slice) -> np.ndarray:
        """The weights of all later rows on the outputs of a level."""
        return self.matrix[rows.stop :, self.sources + rows.start : self.sources + rows.stop]

    def in_float32(self) -> Condensed:
        floats = {name: getattr(self, name) for name in ("matrix", "constant", "error", "hull")}
        return self._replace(**jax.tree.map(lambda a: a.astype(np.float32), floats))

    def before(self, number: int) -> Condensed:
        """The levels before this one, with its rows in the place of the atoms."""
        rows = self.levels[number].rows
        matrix = self.matrix[: rows.stop, : self.sources + rows.start]
        own = {
            name: getattr(self, name)[: rows.stop] for name in ("constant", "error", "low", "high")
        }
        return self._replace(matrix=matrix, levels=self.levels[:number], **own)

    def inputs_at(self, sources: np.ndarray) -> np.ndarray:
        """[points, inputs], from [sources, points]."""
        return self.middle + self.reach * sources[: len(self.middle)].T


class _Kept(NamedTuple):
    """The elements of a nonlinear operation that are not folded."""

    op: Nonlinear
    elements: np.ndarray
    sizes: np.ndarray  # Bounds on their outputs, or for sources their whole distance.

    @property
    def are_units(self) -> bool:
        return isinstance(self.op, nonlinear.Max | nonlinear.Curve)


def condense(relaxed: Relaxation, box: int, atoms: np.ndarray) -> Condensed | None:
    """None if no unit matters to the `atoms`, or the matrix would be too large or not finite."""
    graph, kept, opened = relaxed.plan.graph, {}, []
    for stage, sides in zip(relaxed.plan.stages, relaxed.sides):
        opened.append(own := dict(sides))
        for n in sides:
            op = graph.ops[stage.outer[n]]
            assert isinstance(op, Nonlinear)
            kept[stage.outer[n]], own[n] = _open(relaxed, box, op, jax.device_get(sides[n]))
    kept = {n: part for n, part in sorted(kept.items(), key=_sources_first) if len(part.elements)}
    ends = np.cumsum([graph.dimensions, *(len(part.elements) for part in kept.values())])
    sources = ends[sum(not part.are_units for part in kept.values())]
    if (ends[-1] - sources + len(atoms)) * ends[-1] > MOST_ENTRIES:
        return None
    reopened = relaxed.with_lines(opened, {n: part.elements for n, part in kept.items()})

    def rows(position: int, elements: np.ndarray) -> tuple[np.ndarray, ...]:
        planes = reopened.planes(position, np.full(len(elements), box), elements)
        bounds = (end[box, elements] for end in relaxed.flat(position)[:2])
        return planes.slopes[:, 0], planes.offset[:, 0], -planes.offset[:, 1], *bounds

    # From the atoms back, so that a unit that nothing reads gets no row.
    blocks = [rows(len(graph.ops) - 1, atoms)]
    curves: list[nonlinear.Curve | None] = []
    read = (blocks[0][0] != 0).any(0) | (np.arange(ends[-1]) < graph.dimensions)
    for part, start, stop in reversed([*zip(kept.values(), ends, ends[1:])]):
        if part.are_units and read[start:stop].any():
            blocks.insert(0, rows(part.op.inputs[0], part.elements[read[start:stop]]))
            curves.insert(0, _curve_of(part.op))
            read |= (blocks[0][0] != 0).any(0)
    if not curves:
        return None
    starts = np.cumsum([0, *(len(block[0]) for block in blocks)]).tolist()
    levels = tuple(Level(slice(*starts[n : n + 2]), curve) for n, curve in enumerate(curves))
    matrix, *others = map(np.concatenate, zip(*blocks))
    sizes = np.concatenate([part.sizes for part in kept.values()])[read[graph.dimensions :]]
    own_box = relaxed.boxes.low[box], relaxed.boxes.high[box]
    net = _centred(np.compress(read, matrix, 1), *others, levels=levels, box=own_box, sizes=sizes)
    if balls := relaxed.problem.balls_at(relaxed.boxes.seed[box]):
        net = net._replace(balls=_in_sources(balls, net))
    return net if np.isfinite([net.error, net.low, net.high]).all() else None


def _curve_of(op: Nonlinear) -> nonlinear.Curve | None:
    """Without its place, so that equal curves share their code."""
    return dataclasses.replace(op, inputs=(), shape=()) if isinstance(op, nonlinear.Curve) else None


def _in_sources(balls: Balls, net: Condensed) -> Balls:
    """An input that can't move is left out, which only widens its ball."""
    centre = np.divide(balls.centre - net.middle, net.reach, out=0 * net.reach, where=net.reach > 0)
    more = (0, net.sources - len(centre))
    return Balls(np.pad(centre, more), np.pad(balls.scales * net.reach, [(0, 0), more]))


def _sources_first(item: tuple[int, _Kept]) -> tuple[bool, int]:
    return item[1].are_units, item[0]


def _open(
    relaxed: Relaxation, box: int, op: Nonlinear, sides: segments.Sides
) -> tuple[_Kept, segments.Sides]:
    """What the operation keeps in this box, and lines that leave out just that."""
    below, above = sides[:2]
    zeros = np.zeros_like(below.offset)
    if isinstance(op, nonlinear.Max):  # As its second operand, plus the ReLU of the gap.
        gap = relaxed.flat(op.inputs[0])
        keeps, sizes = (gap.low < 0) & (gap.high > 0), np.maximum(-gap.low, gap.high)
        rest = Line((zeros, zeros + 1)[: len(op.sloped)], zeros)
        lines = [segments.shifted(rest, sides.shifts, sides.errors, side) for side in (-1, 1)]
    elif isinstance(op, nonlinear.Curve):
        keeps, lines = np.ones(zeros.shape, bool), [Line((zeros,), zeros)] * 2
        operand = relaxed.flat(op.inputs[0])
        sizes = np.maximum(-operand.low, operand.high).reshape(zeros.shape)
        sizes = sum(abs(line.slopes[0]) * sizes + abs(line.offset) for line in (below, above))
    else:  # The lines of all other operations are parallel.
        middle = below.offset / 2 + above.offset / 2
        keeps, lines = sides.height > 0, [below._replace(offset=middle)] * 2
        sizes = above.offset - middle + OWN_ROUNDING * (abs(above.offset) + abs(below.offset))
    pick = functools.partial(np.where, keeps.reshape(zeros.shape))
    below, above = jax.tree.map(pick, lines, [below, above])
    elements = np.flatnonzero(keeps[box])
    kept = _Kept(op, elements, sizes[box].ravel()[elements])
    return kept, sides._replace(below=below, above=above)


def _centred(
    matrix: np.ndarray,
    least: np.ndarray,
    most: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    *,
    levels: tuple[Level, ...],
    box: tuple[np.ndarray, np.ndarray],
    sizes: np.ndarray,
) -> Condensed:
    """Scales the sources to go from -1 to 1. Each row adds from `least` to `most`."""
    middle = box[0] / 2 + box[1] / 2
    reach = np.maximum(box[1] - middle, middle - box[0])
    sizes = np.concatenate([abs(middle) + reach, sizes])
    error = abs(most - least) / 2 + OWN_ROUNDING * (abs(matrix) @ sizes + abs(least) + abs(most))
    constant = least / 2 + most / 2 + matrix[:, : len(middle)] @ middle
    sources = matrix.shape[1] - levels[-1].rows.stop
    matrix[:, :sources] *= np.concatenate([reach, sizes[len(middle) : sources]])
    first = levels[0].rows
    hull = Hull.of(matrix[first, :sources], constant[first], error[first])
    ends = (hull.middle - hull.reach)[:, 0], (hull.middle + hull.reach)[:, 0]
    as_wide = np.flatnonzero((high - low)[first] > _NEARLY * (ends[1] - ends[0]))
    low[as_wide], high[as_wide] = ends[0][as_wide], ends[1][as_wide]
    return Condensed(matrix, constant, error, hull, levels, low, high, middle, reach)

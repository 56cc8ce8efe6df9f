"""A domain as one box of numbers for each seed, and the L2 balls that cut it."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jfuzz._bounds.reals.balls import Balls
from jfuzz._bounds.reals.builder import EXACT, Builder, Fixed, Operand
from jfuzz._bounds.reals.graph import Precision, Unsupported
from jfuzz._bounds.reals.problem import FEW_DIMENSIONS
from jfuzz._core import compiling
from jfuzz._core.codes import int_dtype
from jfuzz._core.examples import count
from jfuzz._core.settings import own_settings
from jfuzz._core.types import Array, PyTree, is_float, is_key, take
from jfuzz.domains import _intervals as intervals
from jfuzz.domains._base import Chart, Constraint
from jfuzz.domains._complex import Complex
from jfuzz.domains._rounding import nearest
from jfuzz.domains._space import Space

_RANDOM_CORNERS = 5
_BALL_ROOM = 1 + 1e-6  # A proof covers what is within the radius as float32 measures it.
_ON_SPHERE = 1 - 1e-4, 1 + 1e-7  # Of the radius. Projection may move what is valid there.
_PLAIN = Chart, intervals.SeedRange, intervals.Bounded, intervals.Around


class _Part(NamedTuple):
    """One leaf's codes, flat, with a row for each seed."""

    low: np.ndarray
    high: np.ndarray
    home: np.ndarray
    free: np.ndarray  # Per element: whether it is one of the box's dimensions.
    place: slice
    valid: tuple[np.ndarray, np.ndarray]  # `low` and `high` without the edges.


def _unmasked(chart: Chart) -> Chart:
    return _unmasked(chart.inner) if isinstance(chart, intervals.Masked) else chart


def _require_box(chart: Chart) -> None:
    """By exact type, since a subclass may decode in its own way. A box may be cut to a ball."""
    is_plain = not chart.constraint or type(chart.constraint) is intervals.Euclidean
    if isinstance(chart, Complex):
        raise Unsupported("proofs take no complex inputs")
    elif type(chart) is intervals.Masked and is_plain:
        _require_box(chart.inner)
    elif type(chart) is intervals.Stepped and is_plain:
        _require_box(chart.interval)
    elif not is_plain or type(chart) not in _PLAIN:
        raise Unsupported(
            "the domain is not made of boxes: proofs take box, from_seeds, relative, masked, "
            "fixed and ball"
        )


class Grid:
    """The codes that can move, as one vector. Steps and integers are whole numbers in it."""

    def __init__(self, space: Space, seeds: PyTree) -> None:
        self.space, self.seeds, self.count = space, seeds, count(seeds)
        self.parts: dict[int, _Part] = {}
        for chart in space.charts:
            _require_box(chart)
        size, leaves, regions = 0, jax.tree.leaves(seeds), space.regions_on_host(seeds)[1]
        for n, (chart, leaf) in enumerate(zip(space.charts, leaves)):
            if chart.moves:
                low, high, home = (self._rows(a, leaf.shape) for a in regions[n])
                if not is_float(chart.code) and max(-low.min(), high.max()) > 2**52:
                    raise Unsupported("the domain has integers beyond 2**52")
                valid = low, high
                if is_float(chart.code):
                    least, most = _ends(chart, leaf, rounded=True).reshape(2, *low.shape)
                    low, high = np.minimum(low, least), np.maximum(high, most)
                # A few more dimensions cost less than compiling again for another box.
                free: Array = (low < high).any(0) | (space.layout.size <= FEW_DIMENSIONS)
                free[0] |= size == 0 and not free.any()
                place = slice(size, size := size + free.sum())
                self.parts[n] = _Part(low, high, home, free, place, valid)
        self.low, self.high, self.home = (
            np.concatenate([getattr(part, end)[:, part.free] for part in self.parts.values()], 1)
            for end in ("low", "high", "home")
        )
        kinds = [(not is_float(space.charts[n].code), p.free.sum()) for n, p in self.parts.items()]
        self.whole = np.repeat(*zip(*kinds))
        self._decode = {
            cut: own_settings()(compiling.jit(functools.partial(self._decoded, cut), {}))
            for cut in (False, True)
        }
        scales = [*map(self._scales, space.constraints.items())]
        self.balls = Balls(self.home, np.stack(scales)) if scales else None

    def _scales(self, ball: tuple[Constraint, list[int]]) -> np.ndarray:
        """The inverse of its radius in each code, and 0 for the codes of other leaves."""
        (sphere, leaves), scales = ball, np.zeros(len(self.whole))
        assert isinstance(sphere, intervals.Euclidean)
        for n in self.parts.keys() & set(leaves) if sphere.radius else ():
            chart, part = _unmasked(self.space.charts[n]), self.parts[n]
            step = chart.step if isinstance(chart, intervals.Stepped) else 1
            steps = np.broadcast_to(step, self.space.leaves[n].shape).ravel()[part.free]
            scales[part.place] = np.float64(steps) / (sphere.radius * _BALL_ROOM)
        return scales

    def _decoded(self, cut: bool, codes: list[Array | None], seed: PyTree) -> PyTree:
        space = self.space
        if cut:
            region = take(space.regions(jax.tree.map(lambda a: a[None], seed)), 0)
            codes = space.layout.unpack(space.project(space.layout.pack(codes), region))
        return space.decode_leaves(codes, seed)

    @staticmethod
    def _rows(a: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        return np.broadcast_to(a, shape).reshape(shape[0], -1).astype(np.float64)

    @functools.cached_property
    def has_room(self) -> np.ndarray:
        """Per seed, whether its domain holds more than one input."""
        return np.any([np.less(*part.valid).any(1) for part in self.parts.values()], 0)

    @functools.cached_property
    def is_too_narrow(self) -> np.ndarray:
        """Per seed, whether its domain is meant to be wide, but holds only one input."""
        is_wide, leaves = np.zeros(self.count, bool), jax.tree.leaves(self.seeds)
        for n in self.parts if not self.has_room.all() else ():
            low, high = _ends(self.space.charts[n], leaves[n])
            is_wide |= (low < high).reshape(self.count, -1).any(1)
        return is_wide & ~self.has_room

    def extremes(self) -> list[Array]:
        """Per leaf, rows between which every reading of every seed's box lies."""
        leaves = jax.tree.leaves(self.seeds)
        for n, part in self.parts.items():
            if n in self._edges:
                leaves[n] = np.concatenate([leaves[n].astype(np.float64), *self._edges[n][1]])
            else:
                chart: Any = self.space.charts[n]
                codes = (
                    end.astype(chart.code.dtype).reshape(leaves[n].shape) for end in part.valid
                )
                leaves[n] = np.concatenate([jax.vmap(chart.decode)(c, leaves[n]) for c in codes])
        return leaves

    def corners(self, seed: int) -> Iterator[np.ndarray]:
        """Points of a seed's box at which functions tend to fail."""
        low, high = self.low[seed], self.high[seed]
        yield from (high, low)[:: -1 if seed % 2 else 1]
        yield np.clip(0, low, high)
        rng = np.random.default_rng(seed)
        for _ in range(_RANDOM_CORNERS):
            yield np.where(rng.random(len(low)) < 0.5, low, high)

    def _code(self, n: int, seed: int, point: np.ndarray) -> np.ndarray:
        code = (part := self.parts[n]).low[seed].copy()
        code[part.free] = point[part.place]
        return code

    def _codes(self, seed: int, point: np.ndarray) -> list[Array]:
        codes: list[Array] = [None] * len(self.space.charts)
        for n, part in self.parts.items():
            like: Any = self.space.charts[n].code
            code = np.clip(self._code(n, seed, point), *(end[seed] for end in part.valid))
            codes[n] = code.astype(like.dtype).reshape(like.shape)
        return codes

    def decode(self, seed: int, point: np.ndarray, in_balls: bool = True) -> PyTree:
        """The input that a point stands for. It is valid if it is moved to be `in_balls`."""
        decode = self._decode[in_balls and self.balls is not None]
        return decode(self._codes(seed, point), take(self.seeds, seed))

    @functools.cached_property
    def _edges(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """Per float leaf, its exact ends and its rounded ones."""
        charts, leaves = self.space.charts, jax.tree.leaves(self.seeds)
        return {
            n: (_ends(charts[n], leaves[n]), _ends(charts[n], leaves[n], rounded=True))
            for n in self.parts
            if is_float(leaves[n])
        }

    def readings(self, seed: int, point: np.ndarray) -> list[tuple[PyTree, bool]]:
        """`decode`, and if it differs the input without inward rounding; and if each is valid."""
        return self._readings(seed, point, in_balls=True) + self._on_sphere(seed, point)

    def hull(self, seed: int, low: np.ndarray, high: np.ndarray) -> list[PyTree]:
        """Inputs between which all of a box lies. Moved into a ball, its corners would not do."""
        return [x for end in (low, high) for x, _ in self._readings(seed, end, in_balls=False)]

    def _on_sphere(self, seed: int, point: np.ndarray) -> list[tuple[PyTree, bool]]:
        """The point as it is, where projection would take a whole step off it."""
        if self.balls is None or not self.whole.any():
            return []
        codes = self._codes(seed, point)
        stored = np.concatenate(
            [codes[n].ravel()[p.free].astype(float) for n, p in self.parts.items()]
        )
        length = np.linalg.norm((stored - self.home[seed]) * self.balls.scales, axis=1).max()
        if not _ON_SPHERE[0] < length <= 1:
            return []
        return [(self.decode(seed, point, in_balls=False), length * _BALL_ROOM <= _ON_SPHERE[1])]

    def _readings(self, seed: int, point: np.ndarray, in_balls: bool) -> list[tuple[PyTree, bool]]:
        leaves, structure = jax.tree.flatten(decoded := self.decode(seed, point, in_balls))
        differs, valid = False, True
        for n, (exact, rounded) in self._edges.items():
            if in_balls and self.space.charts[n].constraint:
                continue
            own = np.asarray(leaves[n])
            value = self._code(n, seed, point).reshape(own.shape)
            if isinstance(chart := _unmasked(self.space.charts[n]), intervals.Stepped):
                value = _in_steps(chart, jax.tree.leaves(self.seeds)[n][seed], value)
            leaves[n] = np.asarray(np.clip(value, *rounded[:, seed]), own.dtype)
            value, changed = leaves[n].astype(np.float64), leaves[n] != own
            differs |= changed.any()
            valid &= not np.any(changed & ((value < exact[0, seed]) | (value > exact[1, seed])))
        return [(decoded, True), (jax.tree.unflatten(structure, leaves), valid)][: 1 + differs]

    def twins(self, baselines: PyTree) -> dict[int, list[int]]:
        """The first seed of each set of inputs, and all that have the same set and baseline."""
        own: list[Array] = [end for part in self.parts.values() for end in (part.low, part.high)]
        for chart, leaf in zip(self.space.charts, jax.tree.leaves(self.seeds)):
            if chart.constraint or not isinstance(_unmasked(chart), intervals.Interval):
                own.append(leaf)
            elif isinstance(chart, intervals.Masked):
                own.append(np.where(chart.where, 0, leaf))
        own = [jax.random.key_data(a) if is_key(a) else a for a in own + jax.tree.leaves(baselines)]
        groups: dict[bytes, list[int]] = {}
        rows = (np.ascontiguousarray(a).reshape(self.count, -1).view(np.uint8) for a in own)
        for seed, row in enumerate(np.concatenate([*rows], 1)):
            groups.setdefault(row.tobytes(), []).append(seed)
        return {group[0]: group for group in groups.values()}

    def operands(self, b: Builder) -> list[Operand]:
        """The leaves of the input, as functions of the builder's vector."""
        leaves = jax.tree.leaves(self.seeds)
        return [
            self._operand(b, n, leaf) if n in self.parts else Fixed(leaf, True)
            for n, leaf in enumerate(leaves)
        ]

    def _operand(self, b: Builder, n: int, seeds: np.ndarray) -> Operand:
        part, shape, chart = self.parts[n], seeds.shape[1:], self.space.charts[n]
        stepped = isinstance(inner := _unmasked(chart), intervals.Stepped)
        if not part.free.any() and not stepped:
            return Fixed(part.low.astype(seeds.dtype).reshape(seeds.shape), True)
        start, stop, size = int(part.place.start), int(part.place.stop), math.prod(shape)
        code: Operand = b.input
        if not part.free.all():
            index = np.where(
                part.free, start + np.cumsum(part.free) - 1, len(self.whole) + np.arange(size)
            )
            code = b.take(b.flat(code, Fixed(part.low, True)), Fixed(index))
        elif size < len(self.whole):
            code = b.move(
                jax.lax.slice_in_dim, [code], (size,), start_index=start, limit_index=stop
            )
        code = code if code.shape == shape else b.rearrange(code, [0], shape)
        if not isinstance(inner, intervals.Stepped):
            return b.flushed(code, Precision.of(seeds.dtype))
        return self._stepped(b, code, n, inner, seeds)

    def _stepped(
        self, b: Builder, code: Operand, n: int, inner: intervals.Stepped, seeds: np.ndarray
    ) -> Operand:
        """`seed + code * unit`, give or take what decoding rounds and clips."""
        wide = seeds.astype(np.float64)
        unit = np.broadcast_to(inner.step, seeds.shape) * (wide if inner.relative else 1)
        value = b.plus(b.times(code, Fixed(unit, True), EXACT), Fixed(wide, True), EXACT)
        if not is_float(seeds):
            return b.rounded(value, Precision.of(seeds.dtype))
        precision, decode = Precision.of(seeds.dtype), jax.vmap(self.space.charts[n].decode)
        error, reach = np.zeros(seeds.shape), np.abs(wide)
        for end in self.parts[n][:3]:
            steps = end.reshape(seeds.shape)
            decoded = np.asarray(decode(steps.astype(int_dtype()), seeds), np.float64)
            error = np.maximum(error, np.abs(decoded - (wide + steps * unit)))
            reach = np.maximum(reach, np.abs(decoded))
        moves = (self.parts[n].low < self.parts[n].high).reshape(seeds.shape)
        error += moves * (4 * precision.eps * reach + precision.tiny)
        return b.blur(value, Fixed(error, True))


def _ends(chart: Chart, seeds: np.ndarray, rounded: bool = False) -> np.ndarray:
    """[2, *seeds.shape]: a leaf's bounds in float64, or `rounded` to its nearest values.

    A search rounds bounds inward, so that each finding is valid: `box(0.7, 1)` starts one float32
    above `float32(0.7)`. A proof must cover that value too.
    """
    wide = seeds.astype(np.float64)
    found: Array
    if isinstance(chart, intervals.Masked):
        found = np.where(chart.where, _ends(chart.inner, seeds, rounded), wide)
    elif isinstance(chart, intervals.Stepped):
        found = _ends(chart.interval, seeds, rounded)
    elif isinstance(chart, intervals.Around):
        reach = chart.reach.astype(np.float64)
        if rounded and not chart.relative:
            reach = np.maximum(reach, np.float64(nearest(chart.reach, seeds.dtype)))
        reach = reach * (np.abs(wide) if chart.relative else 1)
        found = [wide - reach, wide + reach]
        if chart.within is not None:
            found = np.clip(found, *_ends(chart.within, seeds, rounded))
    elif isinstance(chart, intervals.Bounded):
        found = chart.given
    else:
        assert isinstance(chart, intervals.SeedRange)
        found = chart.bounds(seeds)  # type: ignore[arg-type]
    both = np.stack([np.broadcast_to(end, seeds.shape) for end in found]).astype(np.float64)
    return nearest(both, seeds.dtype).astype(np.float64) if rounded else both


def _in_steps(chart: intervals.Stepped, seed: np.ndarray, code: np.ndarray) -> np.ndarray:
    """`code` steps from the seed, in float64."""
    wide = seed.astype(np.float64)
    if isinstance(chart.interval, intervals.Bounded):
        low = np.float64(chart.interval.given[0])
        moved = low + (np.round((wide - low) / chart.step) + code) * chart.step
    else:
        moved = wide + code * chart.step * (wide if chart.relative else 1)
    return np.where(code == 0, wide, moved)

"""Charts that give each element an interval, continuous or in steps."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jfuzz._core.codes import Region, from_ordered, int_dtype, shift, span, to_ordered
from jfuzz._core.types import Array, InputError, is_bool, is_complex, is_float
from jfuzz.domains._base import Chart, Constraint, Leaf
from jfuzz.domains._complex import Complex, real_leaf
from jfuzz.domains._rounding import add_inward, limits, nearest, round_toward

MOST_STEPS = 2**24  # Beyond this, float32 can't count them.
_SLACK = 1e-6  # 0.29 / 0.01 is 28.999999999999996, and float32 steps are coarser still.


def whole_steps(length: np.ndarray, step: np.ndarray) -> np.ndarray:
    ratio = np.asarray(length, np.float64) / step
    return np.floor(ratio + np.minimum(ratio * _SLACK, 0.01))


def clip(x: Array, low: Array, high: Array) -> Array:
    return (x | low) & high if is_bool(x) else jnp.clip(x, low, high)  # XLA can't clamp bools.


class Interval(Chart):
    """The code is the value itself, between two bounds."""

    reads_seed = False

    def __init__(self, leaf: Leaf) -> None:
        self.leaf = leaf
        self.code = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)

    def bounds(self, seeds: Array) -> tuple[Array, Array]:
        """The least and greatest values, with one row or one for each seed."""
        raise NotImplementedError

    def region(self, seeds: Array) -> Region:
        low, high = (jnp.broadcast_to(b, (len(b), *self.leaf.shape)) for b in self.bounds(seeds))
        return Region(low, high, clip(seeds, low, high))

    def decode(self, code: Array, seed: Array) -> Array:
        return code

    def check(self, seeds: np.ndarray) -> None:
        if is_float(seeds) and np.isinf(seeds).any():
            raise InputError(
                f"{self.leaf.name} is infinite in seed {np.argwhere(np.isinf(seeds))[0, 0]}. Use "
                "finite seeds, or give that leaf domains.fixed()."
            )


class SeedRange(Interval):
    def __init__(self, leaf: Leaf, per_element: bool) -> None:
        """A complex leaf has a range for each of its parts."""
        super().__init__(real_leaf(leaf))
        pooled = tuple(range(len(leaf.shape) + 1)) if is_complex(leaf) else None
        self.axis = 0 if per_element else pooled

    def bounds(self, seeds: Array) -> tuple[Array, Array]:
        return seeds.min(self.axis, keepdims=True), seeds.max(self.axis, keepdims=True)


class Bounded(Interval):
    def __init__(self, leaf: Leaf, low: np.ndarray, high: np.ndarray) -> None:
        super().__init__(leaf)
        low, high = self.given = np.broadcast_arrays(low, high)
        self._refuse(low > high, "is above", "Swap them.")
        self.low, self.high = round_toward(low, leaf.dtype, 1), round_toward(high, leaf.dtype, -1)
        empty = self.low > self.high
        self.accepted = self.low, self.high
        if is_float(leaf):
            # A float64 seed on the bound may round to just outside it.
            self.accepted = nearest(low, leaf.dtype), nearest(high, leaf.dtype)
            self.low, self.high = (
                np.where(empty, self.accepted[0], b) for b in (self.low, self.high)
            )
        else:
            self._refuse(
                empty, f"has no {leaf.dtype} value up to", "Widen them, or use float seeds."
            )
        self.hull = float(self.low.min()), float(self.high.max())

    def _refuse(self, wrong: np.ndarray, relation: str, fix: str) -> None:
        if wrong.any():
            low, high = (bound[wrong][0] for bound in self.given)
            raise InputError(f"For {self.leaf.name}, low = {low} {relation} high = {high}. {fix}")

    def bounds(self, seeds: Array) -> tuple[Array, Array]:
        low, high = (jnp.broadcast_to(b, (1, *self.leaf.shape)) for b in (self.low, self.high))
        return low, high

    def check(self, seeds: np.ndarray) -> None:
        outside = (seeds < self.accepted[0]) | (seeds > self.accepted[1])
        if outside.any():
            at = tuple(np.argwhere(outside)[0].tolist())
            low, high = (np.broadcast_to(b, self.leaf.shape)[at[1:]] for b in self.given)
            raise InputError(
                f"Seed {at[0]} is outside the domain: {self.leaf.name}{list(at[1:]) or ''} is "
                f"{seeds[at]}, not in [{low}, {high}]. Widen the box, or clip or drop such seeds."
            )


class Around(Interval):
    """Within `reach` of the seed: a length, or if `relative` a fraction of its magnitude."""

    def __init__(self, leaf: Leaf, reach: np.ndarray, relative: bool, within: Interval | None):
        super().__init__(leaf)
        self.reach, self.relative, self.within = reach, relative, within
        if within is not None:
            self.hull = within.hull

    def bounds(self, seeds: Array) -> tuple[Array, Array]:
        low, high = self.ends(seeds)
        if self.within is None:
            return low, high
        least, most = self.within.bounds(seeds)
        return clip(low, least, most), clip(high, least, most)

    def ends(self, seeds: Array) -> tuple[Array, Array]:
        wide = np.float64 if seeds.dtype == np.float64 else np.float32
        rounded = round_toward(self.reach, wide, -1)
        reach = jnp.broadcast_to(rounded, seeds.shape)
        if self.relative and is_float(seeds):
            exact = np.frexp(rounded)[0] == 0.5  # A power of two.
            safe = np.where(exact, rounded, rounded * (1 - np.finfo(wide).eps)).astype(wide)
            reach = jnp.abs(seeds).astype(wide) * jnp.broadcast_to(safe, seeds.shape)
        elif self.relative:
            reach = reach * jnp.abs(seeds.astype(wide)) * (1 + np.finfo(wide).eps)
        if is_float(seeds):
            return add_inward(seeds, -reach), add_inward(seeds, reach)
        least, most = (to_ordered(jnp.asarray(b, seeds.dtype)) for b in limits(seeds.dtype))
        low, high = (shift(to_ordered(seeds), s * jnp.floor(reach), least, most) for s in (-1, 1))
        return from_ordered(low, seeds.dtype), from_ordered(high, seeds.dtype)

    def check(self, seeds: np.ndarray) -> None:
        super().check(seeds)
        if self.within is not None:
            self.within.check(seeds)


class Stepped(Chart):
    """The code counts whole steps from the seed, inside `interval`."""

    def __init__(self, interval: Bounded | Around, step: np.ndarray) -> None:
        self.interval, self.leaf, self.hull = interval, interval.leaf, interval.hull
        self.step = step.astype(np.float64)
        self.code = jax.ShapeDtypeStruct(self.leaf.shape, int_dtype())
        self.relative = isinstance(interval, Around) and interval.relative
        if not is_float(self.leaf) and (self.relative or (self.step % 1 != 0).any()):
            raise InputError(
                f"{self.leaf.name} is {self.leaf.dtype}, so its step must be a whole number and "
                "can't be relative. Convert the seeds to float."
            )
        if isinstance(interval, Around):
            self.steps = whole_steps(interval.reach, self.step)
        else:
            self.steps = whole_steps(interval.given[1] - np.float64(interval.given[0]), self.step)
        if self.steps.max() > MOST_STEPS:
            raise InputError(
                f"{self.leaf.name} would have {self.steps.max():.3g} steps, and {MOST_STEPS} is "
                "the most. Use a larger step, or none."
            )

    def _full(self, values: np.ndarray, like: Array) -> Array:
        wide = np.float64 if like.dtype == np.float64 else np.float32
        return jnp.broadcast_to(values.astype(wide), like.shape)

    def unit(self, seeds: Array) -> Array:
        """What one step adds."""
        step = self._full(self.step, seeds)
        return step * seeds.astype(step.dtype) if self.relative else step

    def stand_in(self, like: Array) -> Array:
        return self.interval.bounds(like)[0][0] if isinstance(self.interval, Bounded) else like

    def pushed(self, push: Array, code: Array, seed: Array) -> Array:
        return push * self.unit(seed)

    def region(self, seeds: Array) -> Region:
        steps, unit = self._full(self.steps, seeds), self.unit(seeds)
        box = self.interval.within if isinstance(self.interval, Around) else self.interval
        down = up = steps
        if box is not None:
            low, high = (jnp.broadcast_to(b, seeds.shape) for b in box.bounds(seeds))
            inside = clip(seeds, low, high)
            wide = (lambda a: a.astype(unit.dtype)) if is_float(seeds) else to_ordered
            below, above = span(wide(low), wide(inside)), span(wide(inside), wide(high))
            if box is self.interval:  # The seed is on the grid, so this is a whole number.
                down = jnp.round(below / unit)
                up = steps - down
            else:
                rooms = jnp.where(unit < 0, above, below), jnp.where(unit < 0, below, above)
                down, up = (jnp.minimum(steps, jnp.floor(r / abs(unit) + 1e-4)) for r in rooms)
        low, high = (jnp.where(unit == 0, 0, end).astype(int_dtype()) for end in (-down, up))
        return Region(low, high, jnp.zeros_like(low))

    def decode(self, code: Array, seed: Array) -> Array:
        if not is_float(seed):
            step = jnp.broadcast_to(self.step.astype(code.dtype), code.shape)
            return from_ordered(to_ordered(seed) + code * step, seed.dtype)
        unit = self.unit(seed)
        if isinstance(self.interval, Bounded):  # Counted from `low`, so seeds share one grid.
            start, per = self._full(self.interval.given[0] / self.step, seed), 1 / self.step
            count = jnp.round(seed.astype(unit.dtype) / unit - start) + code.astype(unit.dtype)
            # 5 / 100 is 0.05, but XLA turns a constant divisor into a product that is a bit off.
            value = (start + count) / (self._full(per, seed) + 0 * count)
            return self._inside(
                jnp.where(code == 0, seed, value.astype(seed.dtype)), seed, self.interval
            )
        value = seed.astype(unit.dtype) + code.astype(unit.dtype) * unit
        value = clip(value.astype(seed.dtype), *self.interval.ends(seed))
        within = self.interval.within
        return self._inside(value, seed, within) if isinstance(within, Bounded) else value

    def _inside(self, value: Array, seed: Array, box: Bounded) -> Array:
        low, high = box.bounds(seed[None])
        return clip(value.astype(seed.dtype), low[0], high[0])

    def check(self, seeds: np.ndarray) -> None:
        self.interval.check(seeds)
        if isinstance(self.interval, Around):
            return
        wide, low = seeds.astype(np.float64), self.interval.given[0]
        position = (wide - low) / self.step
        precision = float(jnp.finfo(seeds.dtype).eps) if is_float(seeds) else 0.0
        off = abs(position - position.round()) > 4 * precision * (abs(wide) + abs(low)) / self.step
        if off.any():
            at = tuple(np.argwhere(off)[0].tolist())
            raise InputError(
                f"Seed {at[0]} is outside the domain: {self.leaf.name} holds {seeds[at]}, which is "
                "not low plus a whole number of steps. Round the seeds to the grid, or drop step=."
            )


class Masked(Chart):
    """`inner` where the mask is true, and the seed elsewhere."""

    def __init__(self, inner: Chart, where: np.ndarray) -> None:
        self.inner, self.where = inner, where
        self.code, self.constraint, self.hull = inner.code, inner.constraint, inner.hull
        self.vocabulary, self.log_floor = inner.vocabulary, inner.log_floor
        if not inner.is_maskable:
            raise InputError(
                "masked() can't hold single elements of a domain in which they move together, such "
                "as simplex(), sphere(), keys(), image_transforms() or tokens(pad=). Make the "
                "part that moves a leaf of its own, and give the rest fixed()."
            )

    def region(self, seeds: Array) -> Region:
        low, high, home = self.inner.region(seeds)
        moves = jnp.broadcast_to(self.where, home.shape)
        return Region(jnp.where(moves, low, home), jnp.where(moves, high, home), home)

    def decode(self, code: Array, seed: Array) -> Array:
        moves = jnp.broadcast_to(self.where, seed.shape)
        return jnp.where(moves, self.inner.decode(code, seed), seed)

    def pushed(self, push: Array, code: Array, seed: Array) -> Array:
        return self.inner.pushed(push, code, seed)

    def check(self, seeds: np.ndarray) -> None:
        self.inner.check(seeds)


@dataclasses.dataclass(frozen=True, eq=False)
class Euclidean:
    """Keeps the codes of several leaves within one L2 distance of the seed.

    With `axis`, it keeps each vector along that axis within its own.
    """

    radius: float | np.ndarray
    axis: int | None = None

    def constrain(self, chart: Chart) -> Chart:
        chart = copy.copy(chart)
        constraint: Constraint = self
        chart.constraint = constraint
        return chart

    def project(self, codes: list[Array], regions: list[Region], charts: list[Any]) -> list[Array]:
        homes = [region.home for region in regions]
        wide = jnp.float64 if any(c.dtype == np.float64 for c in codes) else jnp.float32
        moves = [_difference(code, home, wide) for code, home in zip(codes, homes)]
        radius = self.radius if self.axis is None else np.where(self.radius, self.radius, 1)
        lengths = [move * _step_of(chart, move) / radius for move, chart in zip(moves, charts)]
        keeps = self.axis is not None
        norm = jnp.sqrt(sum(jnp.sum(length**2, self.axis, keepdims=keeps) for length in lengths))
        # Whole-number moves that land exactly on the sphere stay; floats keep a rounding margin.
        limit = 1 - 1e-5 if any(map(is_float, codes)) else 1 + 1e-7
        scale = (1 - 2e-5) / norm
        return [
            jnp.where(norm <= limit, code, _part_way(home, move * scale))
            for code, home, move in zip(codes, homes, moves)
        ]

    def check(self, seeds: list[np.ndarray]) -> None:
        pass


def _step_of(chart: Chart, like: Array) -> Any:
    while isinstance(chart, Masked | Complex):
        chart = chart.inner
    if isinstance(chart, Stepped):
        return jnp.broadcast_to(chart.step.astype(like.dtype), like.shape)
    return 1


def _difference(code: Array, home: Array, dtype: DTypeLike) -> Array:
    if is_float(code):
        return code.astype(dtype) - home.astype(dtype)
    code, home = to_ordered(code), to_ordered(home)
    return jnp.where(code > home, span(home, code), -span(code, home)).astype(dtype)


def _part_way(home: Array, move: Array) -> Array:
    if is_float(home):
        return add_inward(home, move)
    return from_ordered(to_ordered(home) + jnp.trunc(move).astype(int_dtype()), home.dtype)

"""Boxes, balls and the domains made from them."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jfuzz._core.types import InputError, PyTree, is_complex, is_key
from jfuzz.domains import _intervals as intervals
from jfuzz.domains._base import Chart, Domain, Leaf, leaves_of, per_leaf
from jfuzz.domains._complex import for_parts, of_parts, real_leaf, to_parts, whole
from jfuzz.domains._resolving import charts_of, is_domain


def _searchable(leaf: Leaf) -> bool:
    return not is_key(leaf) and math.prod(leaf.shape) > 0


def _per_part(what: str, values: PyTree, like: PyTree) -> list[np.ndarray]:
    return list(map(for_parts, per_leaf(what, values, like), leaves_of(like)))


def _in_steps(charts: list[Any], step: PyTree, like: PyTree) -> list[Chart]:
    if step is None:
        return charts
    steps = _per_part("step", step, like)
    if not all(((s > 0) & np.isfinite(s)).all() for s in steps):
        raise InputError(f"step must be positive, not {step!r}. Leave it out for a continuum.")
    return [intervals.Stepped(c, s) if c.moves else c for c, s in zip(charts, steps)]


def _brief(value: object) -> str:
    """A number, or the range of several."""
    if isinstance(value, complex | np.complexfloating):
        return f"{value:g}"
    try:
        numbers = np.concatenate(
            [np.ravel(to_parts(np.asarray(a))).astype(float) for a in jax.tree.leaves(value)]
        )
        return "..".join(f"{end:g}" for end in np.unique([numbers.min(), numbers.max()]))
    except (TypeError, ValueError):
        return "..."


def _options(**options: object) -> str:
    shown = {k: v if is_domain(v) else _brief(v) for k, v in options.items() if v is not None}
    return "".join(f", {name}={value}" for name, value in shown.items())


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FromSeeds(Domain):
    per_element: bool

    def charts(self, like: PyTree) -> list[Chart]:
        return [
            whole(intervals.SeedRange(leaf, self.per_element), leaf)
            if _searchable(leaf)
            else Chart()
            for leaf in leaves_of(like)
        ]

    def __repr__(self) -> str:
        return f"from_seeds({'per_element=True' * self.per_element})"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Box(Domain):
    low: PyTree
    high: PyTree
    step: PyTree

    def charts(self, like: PyTree) -> list[Chart]:
        ends = _per_part("low", self.low, like), _per_part("high", self.high, like)
        charts = [
            intervals.Bounded(real_leaf(leaf), low, high) if _searchable(leaf) else Chart()
            for leaf, low, high in zip(leaves_of(like), *ends)
        ]
        return list(map(whole, _in_steps(charts, self.step, like), leaves_of(like)))

    def __repr__(self) -> str:
        return f"box({_brief(self.low)}, {_brief(self.high)}{_options(step=self.step)})"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Neighbourhood(Domain):
    reach: PyTree
    relative: bool
    euclidean: bool
    within: PyTree
    step: PyTree

    def charts(self, like: PyTree) -> list[Chart]:
        what = "fraction" if self.relative else "radius"
        reaches = _per_part(what, self.reach, like)
        if not all(((r >= 0) & np.isfinite(r)).all() for r in reaches):
            raise InputError(f"{what} must be finite and not negative, but is {self.reach!r}.")
        charts = [
            intervals.Around(real_leaf(leaf), reach, self.relative, box)
            if _searchable(leaf)
            else Chart()
            for leaf, reach, box in zip(leaves_of(like), reaches, self._boxes(like))
        ]
        charts = list(map(whole, _in_steps(charts, self.step, like), leaves_of(like)))
        if self.euclidean:
            sphere = intervals.Euclidean(float(self.reach))
            return [sphere.constrain(chart) if chart.moves else chart for chart in charts]
        return [
            intervals.Euclidean(reach, -1).constrain(chart)  # The radius bounds the modulus.
            if chart.moves and is_complex(leaf) and not self.relative
            else chart
            for chart, leaf, reach in zip(charts, leaves_of(like), reaches)
        ]

    def _boxes(self, like: PyTree) -> list[Any]:
        if self.within is None:
            return [None] * len(leaves_of(like))
        boxes = list(map(of_parts, charts_of(self.within, like)))
        for leaf, box in zip(leaves_of(like), boxes):
            if _searchable(leaf) and not isinstance(box, intervals.Bounded | intervals.SeedRange):
                raise InputError("within must be box(low, high) without a step, or from_seeds().")
        return boxes

    def __repr__(self) -> str:
        name, norm = "relative" if self.relative else "ball", 2 if self.euclidean else None
        return (
            f"{name}({_brief(self.reach)}{_options(norm=norm, within=self.within, step=self.step)})"
        )


class Fixed(Domain):
    def charts(self, like: PyTree) -> list[Chart]:
        return [Chart() for _ in leaves_of(like)]

    def __repr__(self) -> str:
        return "fixed()"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MaskedDomain(Domain):
    domain: PyTree
    where: PyTree

    def charts(self, like: PyTree) -> list[Chart]:
        masks = per_leaf("where", self.where, like)
        if not all(np.isin(mask, (0, 1)).all() for mask in masks):
            raise InputError("where must be a bool mask like one example, not a list of indices.")
        return [
            whole(intervals.Masked(of_parts(chart), for_parts(mask.astype(bool), leaf)), leaf)
            if chart.varies
            else chart
            for chart, mask, leaf in zip(charts_of(self.domain, like), masks, leaves_of(like))
        ]

    def __repr__(self) -> str:
        return f"masked({self.domain!r}, ...)"


def from_seeds(*, per_element: bool = False) -> Domain:
    """The default domain: each leaf stays between its least and greatest value in the seeds.

    Args:
        per_element: Whether each element gets its own range, which suits tables in mixed units.
    """
    return FromSeeds(per_element)


def box(low: PyTree, high: PyTree, *, step: PyTree = None) -> Domain:
    """Inputs whose elements all lie between `low` and `high`, inclusive.

    Each argument is a scalar, an array or a pytree like one example. For a complex leaf, real
    bounds hold for both parts, and complex ones are the corners of a rectangle.

    Args:
        step: If given, only the values `low + k * step` are valid, for whole numbers `k`.
    """
    return Box(low, high, step)


def ball(
    radius: PyTree, *, norm: str | float = "inf", within: PyTree = None, step: PyTree = None
) -> Domain:
    """Inputs that lie within `radius` of a seed.

    Args:
        norm: With `"inf"`, each element may move by `radius`. With `2`, the Euclidean distance
            over all leaves together is at most `radius`.
        within: A `box` or `from_seeds()` that the inputs must lie in too, such as a pixel range.
        step: If given, only the values `seed + k * step` are valid, for whole numbers `k`.
    """
    euclidean = norm in (2, "2", "l2", "L2")
    if not euclidean and norm not in ("inf", math.inf):
        raise InputError(f'norm must be "inf" or 2, not {norm!r}.')
    if euclidean and (isinstance(radius, dict | tuple | list) or np.shape(radius)):
        raise InputError("An L2 ball has one radius. For one ball per leaf, use a pytree of balls.")
    return Neighbourhood(radius, False, euclidean, as_box(within), step)


def relative(fraction: PyTree, *, within: PyTree = None, step: PyTree = None) -> Domain:
    """Inputs whose elements are `seed * (1 + n)`, each with its own `n` of at most `fraction`.

    Args:
        fraction: The largest `abs(n)`, so 0.1 allows an error of 10 % either way.
        within: A `box` or `from_seeds()` that the inputs must lie in too.
        step: If given, `n` is a multiple of it.
    """
    return Neighbourhood(fraction, True, False, as_box(within), step)


def fixed() -> Domain:
    """Keeps a leaf as it is in its seed. Use it for labels and masks, in a pytree of domains."""
    return Fixed()


def masked(domain: PyTree, where: PyTree) -> Domain:
    """Applies `domain` where the bool mask `where` is true. The rest stays as in the seed."""
    return MaskedDomain(domain, where)


def as_box(within: PyTree) -> PyTree:
    is_pair = isinstance(within, tuple | list) and len(within) == 2
    return box(*within) if is_pair and not is_domain(within[0]) else within

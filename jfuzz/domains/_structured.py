"""Unit vectors, rotations, sorted vectors and positive definite matrices."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

from jfuzz._core.types import InputError, PyTree
from jfuzz.domains import _surfaces as surfaces
from jfuzz.domains._base import Chart, Domain, Leaf, leaves_of
from jfuzz.domains._basic import as_box, from_seeds
from jfuzz.domains._ordering import Order
from jfuzz.domains._projected import as_values
from jfuzz.domains._resolving import charts_of


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class EachLeaf(Domain):
    chart: Callable[[Leaf], Chart]
    name: str

    def charts(self, like: PyTree) -> list[Chart]:
        return list(map(self.chart, leaves_of(like)))

    def __repr__(self) -> str:
        return self.name


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Increasing(Domain):
    within: PyTree
    strict: bool

    def charts(self, like: PyTree) -> list[Chart]:
        orders = [Order(leaf, self.strict) for leaf in leaves_of(like)]
        charts = list(map(as_values, charts_of(self.within, like), leaves_of(like)))
        for chart, order in zip(charts, orders):
            chart.constraint = order
        return charts

    def __repr__(self) -> str:
        return f"increasing({self.within!r}{', strict=True' * self.strict})"


def sphere() -> Domain:
    """Real or complex vectors of length 1 on the last axis, up to rounding."""
    return EachLeaf(surfaces.SphereChart, "sphere()")


def _rotation_chart(leaf: Leaf) -> Chart:
    surfaces.require_shape("rotations()", leaf, 2)
    return (surfaces.QuaternionChart if leaf.shape[-1] == 3 else surfaces.RotationChart)(leaf)


def rotations() -> Domain:
    """Orthogonal matrices of determinant 1 on the last two axes. For quaternions, use `sphere`."""
    return EachLeaf(_rotation_chart, "rotations()")


def increasing(within: PyTree = None, *, strict: bool = False) -> Domain:
    """Vectors that are sorted along the last axis. Neighbours may be equal, unless `strict`.

    `within` is a `box`, a `ball` in the `"inf"` norm or `relative`. By default `from_seeds()`.

    >>> increasing((0, 1), strict=True)
    increasing(box(0, 1), strict=True)
    """
    return Increasing(from_seeds() if within is None else as_box(within), bool(strict))


def positive_definite(*, eigenvalues: tuple[float, float] = (1e-3, 1e3)) -> Domain:
    """Symmetric or Hermitian matrices on the last two axes, with `eigenvalues` from low to high.

    The eigenvalues are searched on a log scale. They are those of the matrix as it is rounded.
    """
    try:
        low, high = map(float, eigenvalues)
    except (TypeError, ValueError):
        low = high = math.nan
    if not 0 < low <= high:
        raise InputError(
            f"eigenvalues must be (low, high) with 0 < low <= high, not {eigenvalues!r}."
        )
    name = f"positive_definite(eigenvalues=({low:g}, {high:g}))"
    return EachLeaf(lambda leaf: surfaces.SpectrumChart(leaf, low, high), name)

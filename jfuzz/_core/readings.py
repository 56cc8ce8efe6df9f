"""The numbers behind the picture of a site."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True)
class Curve:
    """One line of a plot. `values` are None where they aren't finite."""

    name: str
    values: tuple[float | None, ...]
    places: tuple[int, ...]  # Of each value, among the stops or the layers.


@dataclasses.dataclass(frozen=True)
class Readings:
    """Values to plot: along the way from the seed, or for each of `layers`."""

    curves: tuple[Curve, ...]
    stops: int = 0  # On the way, with both ends.
    layers: tuple[str, ...] = ()
    limits: tuple[float, ...] = ()  # The largest number that each layer's dtype holds.

"""Criteria that divide activations into cells. An execution is novel if it reaches a new cell.

`neurons` is from Pei et al., "DeepXplore", SOSP 2017, and the others from Ma et al., "DeepGauge",
ASE 2018. Each takes `layers`, the names of the layers to watch; by default all.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.types import Array, InputError, require_count
from jfuzz._engine.coverage import Cells, Observation
from jfuzz.coverage._base import chosen_layers

Ranges = dict[str, tuple[np.ndarray, np.ndarray]]


@dataclasses.dataclass(frozen=True, eq=False)
class Criterion:
    """`cell(name, units)` gives each unit's cell, from 0 to `per_unit`, or -1 for none."""

    name: str
    per_unit: int
    cell: Callable[[str, Array], Array]
    layers: Sequence[str] | None

    def __call__(self, seen: Observation) -> Cells:
        watched = chosen_layers(seen.activations, self.layers)
        cells = jnp.concatenate(
            [jnp.where(jnp.isnan(a), -1, self.cell(name, a)) for name, a in watched.items()]
        ).astype(jnp.int32)
        size = len(cells) * self.per_unit
        firsts = np.arange(0, size, self.per_unit, dtype=np.int32)
        return Cells(jnp.where(cells < 0, size, firsts + cells), size)


def _reached(is_reached: Array) -> Array:
    return jnp.where(is_reached, 0, -1)


def neurons(
    *, threshold: float = 0.75, scaled: bool = True, layers: Sequence[str] | None = None
) -> Criterion:
    """Neuron coverage: whether each unit exceeds `threshold`.

    With `scaled`, each layer's activations are first stretched to [0, 1], as DeepXplore does.
    """
    if scaled and not 0 <= threshold < 1:
        raise InputError(f"A scaled threshold must be in [0, 1), not {threshold!r}.")

    def cell(name: str, units: Array) -> Array:
        return _reached(units > (units.min() + threshold * jnp.ptp(units) if scaled else threshold))

    return Criterion("neurons", 1, cell, layers)


def top_k(*, k: int = 1, layers: Sequence[str] | None = None) -> Criterion:
    """Top-k coverage: whether each unit is ever among the `k` most active of its layer."""
    k = require_count("k", k)

    def cell(name: str, units: Array) -> Array:
        leaders = lax.top_k(units, min(k, len(units)))[1]
        return _reached((np.arange(len(units))[:, None] == leaders[None]).any(1))

    return Criterion("top_k", 1, cell, layers)


def multisection(profile: Any, *, k: int = 10, layers: Sequence[str] | None = None) -> Criterion:
    """Multisection coverage: which of `k` equal sections of its range each unit reaches.

    The ranges come from `profile`, which is the report of `measure` on the training inputs.
    """
    k, ends = require_count("k", k), _ends_in(profile)

    def cell(name: str, units: Array) -> Array:
        low, high = ends(name, units)
        section = jnp.floor((units - low) / np.where(high > low, high - low, 1) * k)
        return jnp.where((low <= units) & (units <= high), jnp.minimum(section, k - 1), -1)

    return Criterion("multisection", k, cell, layers)


def boundary(profile: Any, *, layers: Sequence[str] | None = None) -> Criterion:
    """Boundary coverage: whether each unit goes below, and above, its range in `profile`."""
    ends = _ends_in(profile)

    def cell(name: str, units: Array) -> Array:
        low, high = ends(name, units)
        return jnp.where(units > high, 1, _reached(units < low))

    return Criterion("boundary", 2, cell, layers)


def strong_activation(profile: Any, *, layers: Sequence[str] | None = None) -> Criterion:
    """Strong activation coverage: whether each unit goes above its range in `profile`."""
    ends = _ends_in(profile)

    def cell(name: str, units: Array) -> Array:
        return _reached(units > ends(name, units)[1])

    return Criterion("strong_activation", 1, cell, layers)


def _ends_in(profile: Any) -> Callable[[str, Array], tuple[np.ndarray, np.ndarray]]:
    advice = "Make it with coverage.measure(fn, training_inputs), for the same function."
    ranges: Ranges | None = getattr(profile, "ranges", None)
    if ranges is None:
        raise InputError(f"profile must be a coverage report, not {type(profile)}. {advice}")

    def ends(name: str, units: Array) -> tuple[np.ndarray, np.ndarray]:
        if name not in ranges or len(ranges[name][0]) != len(units):
            raise InputError(f"The profile has no layer {name} of {len(units)} units. {advice}")
        return ranges[name]

    return ends

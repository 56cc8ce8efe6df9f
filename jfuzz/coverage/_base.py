"""Coverage measures: functions from an `Observation` to arrays. Distance there is novelty."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.types import Array, InputError, PyTree, is_key

WIDEST = 32  # Wider vectors are projected down: at 512, novelty costs 12 times a small network.
_SKETCH = 1021  # A prime, so that it doesn't line up with an image's columns.


@dataclasses.dataclass(frozen=True, eq=False)
class Observation:
    """One execution.

    Attributes:
        input, output: Those of the function.
        margins: The least margin of each hazard; None unless the search is guided.
        activations: For each layer's name, a vector of its units.
    """

    input: PyTree
    output: PyTree
    margins: Any
    read_activations: Callable[[], dict[str, Array]]

    @functools.cached_property
    def activations(self) -> dict[str, Array]:
        return self.read_activations()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cells:
    """The cells that executions reached, numbered below `size`. `size` itself stands for none."""

    index: Array
    size: int = dataclasses.field(metadata={"static": True})

    def marked(self) -> Array:
        return jnp.zeros(self.size, bool).at[self.index].set(True, mode="drop")

    def of(self, lanes: Array) -> Cells:
        return Cells(jnp.where(lanes[:, None], self.index, self.size), self.size)


class Measured(NamedTuple):
    """Novelty is a new cell if there are cells, and else the distance between vectors."""

    vector: Array
    cells: Cells | None

    @classmethod
    def of(cls, measure: Coverage, seen: Observation) -> Measured:
        found = measure(seen)
        if isinstance(found, Cells):
            return cls(as_vector(seen.output), found)
        return cls(as_vector(found), None)


Coverage = Callable[[Observation], PyTree]


def output(pick: Callable[[PyTree], PyTree] | None = None) -> Coverage:
    """The function's output, or `pick(output)`.

    >>> measure = output(lambda logits: jnp.abs(logits).sum())
    """
    return lambda seen: seen.output if pick is None else pick(seen.output)


def layers(names: Sequence[str] | None = None) -> Coverage:
    """The activations of the named layers; by default, of all. `measure` lists the names."""
    return lambda seen: list(chosen_layers(seen.activations, names).values())


def chosen_layers(activations: dict[str, Array], names: Sequence[str] | None) -> dict[str, Array]:
    wanted = list(activations if names is None else [names] if isinstance(names, str) else names)
    if not activations:
        raise InputError("The function has no layer and no float output. Use coverage.output().")
    if not wanted or not set(wanted) <= set(activations):
        raise InputError(f"Can't watch the layers {wanted}. Choose from {list(activations)}.")
    return {name: activations[name] for name in wanted}


def margins() -> Coverage:
    """Which hazards are crossed, and roughly how far off the others are. For `guided()`."""

    def measure(seen: Observation) -> Array:
        if seen.margins is None:
            raise InputError("coverage.margins() needs strategies.guided(). Use coverage.output().")
        closeness = jnp.log(jnp.clip(seen.margins, 1e-4, 1e4))
        return jnp.where(seen.margins <= 0, -15.0, closeness)

    return measure


def as_vector(measured: PyTree) -> Array:
    """What a measure returned, as one float32 vector of at most `WIDEST` elements."""
    leaves = [jnp.asarray(a) for a in jax.tree.leaves(measured) if not is_key(a)]
    parts = [p for a in leaves for p in ((a.real, a.imag) if jnp.iscomplexobj(a) else (a,))]
    if not sum(part.size for part in parts):
        raise InputError("The coverage measure returned no numbers. Return an array.")
    vector = jnp.concatenate([part.astype(jnp.float32).ravel() for part in parts])
    if len(vector) <= WIDEST:
        return vector
    rng = np.random.default_rng(0)
    if len(vector) > _SKETCH:  # A count sketch keeps distances at one product per element.
        rows = jnp.pad(vector, (0, -len(vector) % _SKETCH)).reshape(-1, _SKETCH)
        vector = jnp.sum(rows * rng.choice(np.array([-1, 1], np.float32), rows.shape), 0)
    directions = np.float32(rng.standard_normal((len(vector), WIDEST)) / WIDEST**0.5)
    return jnp.matmul(vector, directions, precision=lax.Precision.HIGHEST)

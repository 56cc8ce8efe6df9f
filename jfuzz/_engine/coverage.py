"""What a coverage measure gets, and the form in which the corpus takes what it gives."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.arrays import product, put
from jfuzz._core.types import Array, InputError, PyTree, is_key, namespace

WIDEST = 32  # Wider vectors are projected down: at 512, novelty costs 12 times a small network.
_SKETCH = 1021  # A prime, so that it doesn't line up with an image's columns.


@dataclasses.dataclass(frozen=True, eq=False)
class Observation:
    """What a coverage measure sees of one execution.

    Attributes:
        input, output: Those of the function.
        margins: The least margin of each hazard; None unless the search is guided.
        activations: For each layer's name, a vector of its units.
    """

    input: PyTree
    output: PyTree
    margins: Array | None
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
        return put(namespace(self.index).zeros(self.size + 1, bool), self.index, True)[:-1]

    def of(self, lanes: Array) -> Cells:
        return Cells(namespace(lanes).where(lanes[:, None], self.index, self.size), self.size)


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
    return product(vector, directions)

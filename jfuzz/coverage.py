"""Coverage measures: functions from an `Observation` to arrays. Distance there is novelty."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz.types import Array, InputError, PyTree, is_key

__all__ = ["Observation", "margins", "output"]

WIDEST = 32  # Wider vectors are projected down: at 512, novelty costs 12 times a small network.
_SKETCH = 1021  # A prime, so that it doesn't line up with an image's columns.


class Observation(NamedTuple):
    """One execution. `margins` has the least margin of each hazard; None unless guided."""

    input: PyTree
    output: PyTree
    margins: Any


Coverage = Callable[[Observation], PyTree]


def output(pick: Callable[[PyTree], PyTree] | None = None) -> Coverage:
    """The function's output, or `pick(output)`.

    >>> measure = output(lambda logits: jnp.abs(logits).sum())
    """
    return lambda seen: seen.output if pick is None else pick(seen.output)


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

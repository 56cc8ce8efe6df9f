"""Coverage measures: functions from an `Observation` to arrays. Distance there is novelty."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax.numpy as jnp

from jfuzz._core.types import Array, InputError, PyTree
from jfuzz._engine.coverage import Coverage, Observation

_MARGINS = 1e-4, 1e4  # Outside these, a change of a margin is nothing new.
_CROSSED = -15.0  # Well below the log of the least of them, so that a crossing is always new.


def output(pick: Callable[[PyTree], PyTree] | None = None) -> Coverage:
    """Measures novelty by the function's output, or by `pick(output)`.

    >>> measure = output(lambda logits: jnp.abs(logits).sum())
    """
    return lambda seen: seen.output if pick is None else pick(seen.output)


def layers(names: Sequence[str] | None = None) -> Coverage:
    """Measures novelty by the activations of the named layers, or by default of all layers.

    The report of `measure` lists the names.
    """
    return lambda seen: list(chosen_layers(seen.activations, names).values())


def chosen_layers(activations: dict[str, Array], names: Sequence[str] | None) -> dict[str, Array]:
    wanted = list(activations if names is None else [names] if isinstance(names, str) else names)
    if not activations:
        raise InputError("The function has no layer and no float output. Use coverage.output().")
    if not wanted or not set(wanted) <= set(activations):
        raise InputError(f"Can't watch the layers {wanted}. Choose from {list(activations)}.")
    return {name: activations[name] for name in wanted}


def margins() -> Coverage:
    """Measures novelty by which hazards are crossed and how near the rest are, for `guided()`."""
    return by_margins


def by_margins(seen: Observation) -> Array:
    if seen.margins is None:
        raise InputError("coverage.margins() needs strategies.guided(). Use coverage.output().")
    closeness = jnp.log(jnp.clip(seen.margins, *_MARGINS))
    return jnp.where(seen.margins <= 0, _CROSSED, closeness)

"""Two classifiers that disagree."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jfuzz._core.types import Array, InputError, PyTree
from jfuzz._frontends.target import Target
from jfuzz.objectives._base import Objective, Trial, Verdict
from jfuzz.objectives._changes import class_scores, has_a_class, require_picker


def label_differs_from(
    reference: Callable[..., PyTree], *, scores: Callable[[PyTree], Array] | None = None
) -> Objective:
    """Fails where the function and `reference` predict different classes.

    A quantized copy disagrees only in a thin band along the decision boundary. The margin is the
    distance to that boundary from either side, so the search walks there and then closes in.

    Args:
        reference: Called exactly as the function is, with the same `params` and `batched`.
        scores: Picks the logits or probabilities from both outputs, as for `label_changes`.
    """
    if not callable(reference):
        raise InputError(f"label_differs_from needs a reference function, not {reference!r}.")
    require_picker(scores)

    def observe(target: Target, arrays: list[Any], x: PyTree) -> PyTree:
        return target.with_fn(reference)(arrays, x)

    def judge(trial: Trial) -> Verdict:
        own, other = (class_scores(y, scores) for y in (trial.output, trial.observed))
        if own.shape != other.shape:
            raise InputError(
                f"The function's scores have shape {list(own.shape)} but the reference's have "
                f"{list(other.shape)}. They need the same classes, in the same order."
            )
        differs = jnp.any(own.argmax(-1) != other.argmax(-1))
        gaps = _to_boundary(own), _to_boundary(other)
        # A tie in one of them is not yet a disagreement, so the farther one counts a little.
        distance = jnp.minimum(*gaps) + 0.01 * jnp.maximum(*gaps)
        return Verdict(differs, (jnp.where(differs, 0, distance),), has_a_class(own))

    objective = Objective(
        "label_differs_from",
        judge,
        observe,
        blame="label",
        reference=reference,
        fails_in_a_band=True,
    )
    return objective.made_by("label_differs_from", reference=reference, scores=scores)


def _to_boundary(scores: Array) -> Array:
    """For each class, the gap between its score and the best of the others."""
    wide = scores if scores.dtype == jnp.float64 else scores.astype(jnp.float32)
    winner = jnp.expand_dims(wide.argmax(-1), -1)
    wins = winner == jax.lax.broadcasted_iota(winner.dtype, wide.shape, wide.ndim - 1)
    behind = jnp.where(wins, wide, 0).sum(-1, keepdims=True) - wide
    lead = jnp.where(wins, jnp.inf, behind).min(-1, keepdims=True)
    return jnp.where(wins, lead, behind)

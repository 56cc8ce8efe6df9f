"""Outputs that move away from those of their seed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jfuzz._core.types import Array, InputError, PyTree, is_float
from jfuzz.objectives._base import Objective, Trial, Verdict
from jfuzz.objectives._properties import compare


def label_changes(*, scores: Callable[[PyTree], Array] | None = None) -> Objective:
    """Fails where the predicted class is not the one predicted for the seed.

    The class is the `argmax` over the last axis, so the first of tied classes wins. With more
    axes, as for the tokens of a sentence, a change at any position fails.

    Args:
        scores: Picks the logits or probabilities from the output. By default they are the output.
    """
    require_picker(scores)

    def label(output: PyTree) -> Array:
        return jnp.argmax(class_scores(output, scores), -1)

    def judge(trial: Trial) -> Verdict:
        return against_label(class_scores(trial.output, scores), trial.baseline)

    objective = Objective("label_changes", judge, of_seed=label)
    return objective.made_by("label_changes", scores=scores)


def output_changes(*, atol: float = 1e-5, rtol: float = 1e-3) -> Objective:
    """Fails where the output is not close to the output for the seed.

    Use it with a domain that stays near the seed, such as `ball`.

    Args:
        atol, rtol: The tolerances of `numpy.isclose(y, seed_y, rtol, atol, equal_nan=True)`.
    """
    if not (atol >= 0 and rtol >= 0):
        raise InputError(f"atol and rtol must not be negative, but are {atol} and {rtol}.")

    def judge(trial: Trial) -> Verdict:
        return compare(trial.output, trial.baseline, atol, rtol)

    objective = Objective("output_changes", judge, of_seed=lambda y: y, tolerance=(atol, rtol))
    return objective.made_by("output_changes", atol=atol, rtol=rtol)


def require_picker(picker: Any, name: str = "scores") -> None:
    if picker is not None and not callable(picker):
        raise InputError(f"{name} must be a function of the output, not {picker!r}.")


def class_scores(output: PyTree, scores: Callable[[PyTree], Array] | None = None) -> Array:
    """The one array of scores in `output`, with the classes on its last axis."""
    leaves = jax.tree.leaves(scores(output) if scores else output)
    if len(leaves) != 1:
        raise InputError(
            f"The output has {len(leaves)} arrays, and a class needs one array of scores. "
            "Pick it, as in scores=lambda y: y[0]."
        )
    found = jnp.asarray(leaves[0])
    if found.ndim == 0 or found.shape[-1] < 2:
        raise InputError(
            f"The scores have shape {list(found.shape)}, and the argmax of a single score never "
            "changes. Give one score per class on the last axis: for one logit z, that is "
            "jnp.append(0.0, z)."
        )
    return found


def against_label(scores: Array, label: Array) -> Verdict:
    """The margins are the label's lead over each other class: the runner-up may be a dead end."""
    is_label = jnp.expand_dims(label, -1) == jax.lax.broadcasted_iota(
        label.dtype, scores.shape, scores.ndim - 1
    )
    wide = scores if is_float(scores) and scores.dtype.itemsize > 2 else scores.astype(jnp.float32)
    lead = jnp.where(is_label, jnp.inf, jnp.where(is_label, wide, 0).sum(-1, keepdims=True) - wide)
    return Verdict(jnp.any(jnp.argmax(scores, -1) != label), (lead,), has_a_class(scores))


def has_a_class(scores: Array) -> Array:
    """One NaN among the scores wins every argmax, whatever the input."""
    return jnp.any(~jnp.isnan(scores).any(-1))

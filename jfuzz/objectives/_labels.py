"""Predicted classes that change, or that two classifiers disagree on."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core import values
from jfuzz._core.types import Array, InputError, PyTree, Site, is_float
from jfuzz._core.values import widened
from jfuzz._jaxpr.running.copies import Copy
from jfuzz._locate.case import Case, called_as_target
from jfuzz._locate.errors import error_behind_wrong_result
from jfuzz._locate.non_finite import is_bad_anywhere, one_sided_site
from jfuzz.objectives._base import (
    WITH_REFERENCE,
    WITH_SEED,
    Objective,
    Options,
    Shown,
    Trial,
    Verdict,
    output_lines,
    require_domain,
    require_picker,
)

_SAME_CLASS = """\
(got,), (wanted,) = jax.tree.leaves({scores}), jax.tree.leaves({seed_scores})
np.testing.assert_array_equal(got.argmax(-1), wanted.argmax(-1))
"""


def label_changes(*, scores: Callable[[PyTree], Array] | None = None) -> Objective:
    """Fails where the predicted class is not the one predicted for the seed.

    The class is the `argmax` over the last axis, so the first of tied classes wins. With more
    axes, as for the tokens of a sentence, a change at any position fails.

    Args:
        scores: Picks the logits or probabilities from the output. By default they are the output.
    """
    require_picker(scores)
    return LabelChanges(scores=scores)


class LabelChanges(Objective):
    factory = "label_changes"
    compares_with_seed = True
    proved_in = "reals"
    test = WITH_SEED + _SAME_CLASS

    def of_seed(self, output: PyTree) -> Array:
        return jnp.argmax(class_scores(output, self.options["scores"]), -1)

    def judge(self, trial: Trial) -> Verdict:
        return against_label(class_scores(trial.output, self.options["scores"]), trial.baseline)

    def require_fit(self, domain: PyTree) -> None:
        require_domain(self, domain)

    @classmethod
    def describe(cls, finding: Shown, options: Options) -> list[str]:
        was, lines = np.asarray(finding.expected), output_lines(finding.output)
        if finding.expected is None or was.ndim:
            return lines
        if options.get("scores") is not None:  # Only that function knows the new class.
            return [f"no longer class {was}", *lines]
        return [f"class {widened(jax.tree.leaves(finding.output))[0].argmax()}, was {was}", *lines]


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
    return LabelDiffers(reference=reference, scores=scores)


class LabelDiffers(Objective):
    factory = "label_differs_from"
    proved_in = "reals"
    test = WITH_REFERENCE + _SAME_CLASS

    def __init__(self, **options: PyTree) -> None:
        super().__init__(**options)
        self.reference = options["reference"]

    def judge(self, trial: Trial) -> Verdict:
        own, other = (
            class_scores(y, self.options["scores"]) for y in (trial.output, trial.observed)
        )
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

    def locate(self, case: Case) -> Site | None:
        """Any rounding or decision can tip a close call, so neither is evidence."""
        assert self.reference
        if is_bad_anywhere((case.output, case.observed)):
            reference = case.program(case.cached(called_as_target, self.reference))
            return one_sided_site(case, case.program(), reference)
        return None if isinstance(self.reference, Copy) else error_behind_wrong_result(case)

    @classmethod
    def describe(cls, finding: Shown, options: Options) -> list[str]:
        leaves, lines = (
            values.compare(finding.expected, finding.output, "y"),
            output_lines(finding.output),
        )
        if len(leaves) != 1 or options.get("scores") is not None:
            return ["the reference predicts another class", *lines] if leaves else lines
        theirs, ours = (values.widen(a).argmax(-1) for a in (leaves[0].before, leaves[0].after))
        at = int(np.argmax(np.ravel(ours != theirs)))
        where = f" at {values.element_name('y', ours.shape, at)}" if ours.ndim else ""
        return [
            f"class {ours.flat[at]}{where}, the reference gives class {theirs.flat[at]}",
            *lines,
        ]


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


def _to_boundary(scores: Array) -> Array:
    """For each class, the gap between its score and the best of the others."""
    wide = scores if scores.dtype == jnp.float64 else scores.astype(jnp.float32)
    winner = jnp.expand_dims(wide.argmax(-1), -1)
    wins = winner == jax.lax.broadcasted_iota(winner.dtype, wide.shape, wide.ndim - 1)
    behind = jnp.where(wins, wide, 0).sum(-1, keepdims=True) - wide
    lead = jnp.where(wins, jnp.inf, behind).min(-1, keepdims=True)
    return jnp.where(wins, lead, behind)

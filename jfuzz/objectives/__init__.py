"""What counts as a failure. Pass one objective, or a list of them."""

from jfuzz.objectives.changes import label_changes, output_changes
from jfuzz.objectives.finite import non_finite, non_finite_grad
from jfuzz.objectives.properties import differs_from, violates

__all__ = [
    "differs_from",
    "label_changes",
    "non_finite",
    "non_finite_grad",
    "output_changes",
    "violates",
]

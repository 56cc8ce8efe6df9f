"""What counts as a failure. Pass one objective, or a list of them."""

from jfuzz.objectives.changes import label_changes, output_changes
from jfuzz.objectives.finite import non_finite, non_finite_grad
from jfuzz.objectives.gradients import vanishing_gradient, wrong_gradient
from jfuzz.objectives.labels import label_differs_from
from jfuzz.objectives.properties import differs_from, violates
from jfuzz.objectives.runtime import runtime_error, too_many_iterations

__all__ = [
    "differs_from",
    "label_changes",
    "label_differs_from",
    "non_finite",
    "non_finite_grad",
    "output_changes",
    "runtime_error",
    "too_many_iterations",
    "vanishing_gradient",
    "violates",
    "wrong_gradient",
]

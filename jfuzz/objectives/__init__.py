"""An objective says what counts as a failure. Pass one as `objective=`, or a list of them."""

from jfuzz.objectives._differences import differs_from
from jfuzz.objectives._finite import non_finite, non_finite_grad
from jfuzz.objectives._gradients import vanishing_gradient, wrong_gradient
from jfuzz.objectives._labels import label_changes, label_differs_from
from jfuzz.objectives._leaks import depends_on, rows_mix, sees_future
from jfuzz.objectives._properties import violates
from jfuzz.objectives._runtime import crashes, hidden_nan, runtime_error, too_many_iterations
from jfuzz.objectives._tolerances import output_changes

__all__ = [
    "crashes",
    "depends_on",
    "differs_from",
    "hidden_nan",
    "label_changes",
    "label_differs_from",
    "non_finite",
    "non_finite_grad",
    "output_changes",
    "rows_mix",
    "runtime_error",
    "sees_future",
    "too_many_iterations",
    "vanishing_gradient",
    "violates",
    "wrong_gradient",
]

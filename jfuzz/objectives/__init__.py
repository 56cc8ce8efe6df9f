"""What counts as a failure. Pass one objective, or a list of them."""

from jfuzz.objectives.finite import non_finite, non_finite_grad
from jfuzz.objectives.properties import differs_from, violates

__all__ = ["differs_from", "non_finite", "non_finite_grad", "violates"]

"""What sets a whole train step apart from a loss."""

from __future__ import annotations

from jfuzz._core.types import is_inexact
from jfuzz._jaxpr.program import Program


def is_train_step(program: Program) -> bool:
    """Whether it takes a gradient itself, and returns that or the weights that it updates.

    Nobody differentiates such a function again, and Adam's square root would fail if they did.
    """
    shapes = {v.aval.shape for v in program.inputs if is_inexact(v.aval) and v.aval.ndim}
    returns_alike = any(is_inexact(v.aval) and v.aval.shape in shapes for v in program.outputs)
    return returns_alike and any(node.origin.transposed for node in program.walk())

"""The usual advice for each well-known fault. `_findings/remedies` has the fixes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from jfuzz._core.clock import later
from jfuzz._core.types import Site
from jfuzz._jaxpr.program import Node, Program
from jfuzz._locate.blame import BadStep

_POLE = "The slope is infinite at 0: add a small constant first, or use optax.safe_norm for norms."
_CLIP = "Rounding can reach or pass ±1: clip the operand to just inside it."
_HALF = "float16 ends at 65,504: scale down first, or do this step in float32 or bfloat16."
_COMPLEX_EXP = "The real part is too large: divide by the growing exponential before you take it."
_EXP = "If only its ratio to a sum or its logarithm is needed, use jax.nn.softmax or logsumexp."
_MASK = "If this masks with -inf, a fully masked row gives NaN: use a large finite value."
_INDEFINITE = "If only rounding makes the matrix indefinite, add a small multiple of the identity."
_TIED = "The derivative divides by the gaps in the spectrum: avoid ties, or the vectors."
_LOST = "A constant that this line adds is 0 in float16, as any below 3e-8 is. Use float32."
_NEAR_ONE = 0.01  # What rounding may add to a cosine, in half precision.
_GROWS = "This overflows inside a loop: if it grows at each step, limit it or keep its logarithm."
_INDEX = "An index is out of bounds: clip it, or make the array large enough."
_UNWRITTEN = "Write all of it first, or mask it with jnp.where: 0 times garbage isn't 0."

BY_KIND = {
    "index": _INDEX + ' If that is meant, say so with mode="clip", "fill" or "drop".',
    "overflow": "Convert to float or a wider integer first, or clip before the cast.",
    "division": "Keep the divisor d from 0, as with jnp.maximum(d, 1).",
    "check": "",
    "key": "Give each draw a key of its own, from jax.random.split or fold_in.",
    "memory": _UNWRITTEN,
    "order": 'Mark an axis as "arbitrary" if one of its blocks reads what another wrote.',
}
IN_A_KERNEL = {
    "index": "Check the grid, the index maps and the indices: a device doesn't clamp them.",
    "output": "Check the grid, the output's index map, and the conditions of its stores.",
    "revisit": "Put the axes that it sums over last in the grid.",
}
_BAD_DATA = "Find where it got into the data. To mask it, use jnp.where first, as 0 * NaN is NaN."
_BAD_WEIGHTS = "Restart from a good checkpoint, and explain the first step that spoils a weight."
WRONG_RULE = "Correct the derivative rule of {} for these operands."
STOPPED = "If that is meant, check the parts around it by themselves, or pick others with of=."
TIE = "At the tie, JAX follows a branch that lacks the slope. Use one smooth formula, or a rule."
NOTICE_NAN = "Where it decides, test for NaN with jnp.isnan, and treat that as a failure."
STRENGTHEN_MASK = "Mask with jnp.where and the dtype's least value, jnp.finfo(scores.dtype).min."
OR_EARLIER = "Or the fault is in what leads up to this line."
SLOW_LOOP = "Check the stopping test and the start for this input, and give the loop a limit."

_SATURATES = "It saturates: compute the loss from the logits, with log_sigmoid or log_softmax."
_CLIPS = "Beyond a clip or a guard there is no slope: use a form that needs none."
_STALL = {
    **dict.fromkeys(["logistic", "tanh", "exp", "erf", "div"], _SATURATES),
    **dict.fromkeys(["max", "min", "clamp", "select_n"], _CLIPS),
    "relu": "Every unit is off: use leaky_relu or gelu.",
    "convert_element_type": "The gradient underflows in half precision: scale the loss up.",
}


def remedied_later(site: Site, work: Callable[[], Site]) -> Site:
    """Its remedy is that of `work()`, once someone reads it. An error there is reported with it."""
    done = later(work, lambda error: saying(site, f"No fix could be tried ({error})."))
    fields = "remedy", "remedy_checked", "needs_float32"
    return site.replaced(**{name: lambda name=name: getattr(done(), name) for name in fields})


def saying(site: Site, fact: str) -> Site:
    """With `fact` before its advice. A checked remedy needs no more."""
    return site if site.remedy_checked else site.replaced(remedy=f"{fact} {site.remedy}".strip())


def stall(name: str) -> str:
    return _STALL.get(name, "")


def for_given(word: str, is_example: bool) -> str:
    """For a NaN, an inf or a -inf that the function was given."""
    return _MASK if word == "-inf" else _BAD_DATA if is_example else _BAD_WEIGHTS


def remedy(primitive: str, source: BadStep, is_derivative: bool, program: Program) -> str:
    """Only what the operands support. A clamp is never advised: it may hide a finite answer."""
    at_zero = any(np.size(a) == 1 and a == 0 for a in source.operands)
    overflows = np.isinf(source.result) and not at_zero
    if at_zero and any(_adds_nothing(node, source.node) for node in program.walk()):
        return _LOST
    if primitive in ("gather", "cholesky"):
        return _INDEX if primitive == "gather" else _INDEFINITE
    if primitive == "select_n":
        return _MASK if source.result == -np.inf else ""
    if primitive in ("acos", "asin", "atanh", "erf_inv") and not np.iscomplexobj(source.result):
        return _CLIP if is_derivative or abs(source.operands[0]) <= 1 + _NEAR_ONE else ""
    if is_derivative and primitive in ("eigh", "svd"):
        return _TIED
    if is_derivative and at_zero and primitive in ("sqrt", "pow", "cbrt"):
        return _POLE
    if overflows and source.result.dtype == np.float16:
        return _HALF
    if primitive == "exp" and (overflows or np.iscomplexobj(source.result)):
        return _COMPLEX_EXP if np.iscomplexobj(source.result) else _EXP
    grows = overflows and any(source.iteration)
    return _GROWS if grows and primitive in ("add", "mul", "div", "dot_general") else ""


def _adds_nothing(node: Node, beside: Node) -> bool:
    """Whether it adds a float16 constant of 0, on the same line."""
    if node.name != "add" or node.outputs[0].aval.dtype != np.float16:
        return False
    constants = (v.constant for v in node.inputs if v.constant is not None)
    is_zero = any(not np.any(np.float16(constant)) for constant in constants)
    return is_zero and node.origin.location == beside.origin.location

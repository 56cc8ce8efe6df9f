"""The usual advice for each well-known fault. `rewrites` has the remedies that are tried."""

from __future__ import annotations

import numpy as np

from jfuzz._locate.blame import BadStep

_POLE = "The slope is infinite at 0: add a small constant first, or use optax.safe_norm for norms."
_CLIP = "Rounding can reach or pass ±1: clip the operand to just inside it."
_HALF = "float16 ends at 65,504: scale down first, or do this step in float32 or bfloat16."
_COMPLEX_EXP = "The real part is too large: divide by the growing exponential before you take it."
_GROWS = "This overflows inside a loop: if it grows at each step, limit it or keep its logarithm."
_INDEX = "An index is out of bounds: clip it, or make the array large enough."
_UNWRITTEN = "Write it in the first step, or mask it with jnp.where: 0 times garbage isn't 0."

_VALUE = {
    "flawed": _UNWRITTEN,
    "exp": "Use jax.nn.log_softmax, softplus or sigmoid, or subtract the maximum first.",
    "log": "Keep the operand above 0; for probabilities, use jax.nn.log_softmax or log_sigmoid.",
    "log1p": "Keep the operand above -1.",
    "sqrt": "Keep the operand above 0, where the slope is finite: jnp.maximum(x, 1e-12).",
    "rsqrt": "Add a small constant to the operand.",
    "pow": "A fractional power needs a positive base: jnp.maximum(x, tiny).",
    "div": "Keep the denominator d from 0: add a small constant, or use jnp.where(d == 0, 1, d).",
    "select_n": "If this masks with -inf, a fully masked row gives NaN: use a large finite value.",
    "cholesky": "The matrix is not positive definite: add a small multiple of the identity.",
    "gather": _INDEX,
    **dict.fromkeys(["acos", "asin", "atanh", "erf_inv"], _CLIP),
}
_SLOPE = {
    **dict.fromkeys(["sqrt", "pow", "cbrt"], _POLE),
    **dict.fromkeys(
        ["eigh", "svd"],
        "The derivative divides by the gaps in the spectrum: avoid ties, or the vectors.",
    ),
}
BY_KIND = {
    "index": _INDEX + ' If that is meant, say so with mode="clip", "fill" or "drop".',
    "overflow": "Convert to float or a wider integer first, or clip before the cast.",
    "division": "Keep the divisor d from 0, as with jnp.maximum(d, 1).",
    "check": "",
    "key": "Give each draw a key of its own, from jax.random.split or fold_in.",
    "memory": _UNWRITTEN,
    "order": 'Mark an axis as "arbitrary" if one of its blocks reads what another wrote.',
}
_BAD_DATA = "Find where it got into the data. To mask it, use jnp.where first, as 0 * NaN is NaN."
_BAD_WEIGHTS = "Restart from a good checkpoint, and explain the first step that spoils a weight."
WRONG_RULE = "Correct the derivative rule of {} for these operands."
STOPPED = "If that is meant, check the parts around it by themselves, or pick others with of=."
TIE = "At the tie, JAX follows a branch that lacks the slope. Use one smooth formula, or a rule."
NOTICE_NAN = "Where it decides, test for NaN with jnp.isnan, and treat that as a failure."
STRENGTHEN_MASK = "Mask with jnp.where and the dtype's least value, jnp.finfo(scores.dtype).min."
SLOW_LOOP = "Check the stopping test and the start for this input, and give the loop a limit."

_SATURATES = "It saturates: compute the loss from the logits, with log_sigmoid or log_softmax."
_CLIPS = "Beyond a clip or a guard there is no slope: use a form that needs none."
_STALL = {
    **dict.fromkeys(["logistic", "tanh", "exp", "erf", "div"], _SATURATES),
    **dict.fromkeys(["max", "min", "clamp", "select_n"], _CLIPS),
    "relu": "Every unit is off: use leaky_relu or gelu.",
    "convert_element_type": "The gradient underflows in half precision: scale the loss up.",
}


def stall(name: str) -> str:
    return _STALL.get(name, "")


def for_given(word: str, is_example: bool) -> str:
    """For a NaN, an inf or a -inf that the function was given."""
    return _VALUE["select_n"] if word == "-inf" else _BAD_DATA if is_example else _BAD_WEIGHTS


def remedy(primitive: str, source: BadStep, is_derivative: bool) -> str:
    overflowed = np.isinf(source.result) and source.result.dtype == np.float16
    if overflowed and primitive not in ("log", "div", "select_n"):
        return _HALF
    if is_derivative and primitive in _SLOPE:
        return _SLOPE[primitive]
    if primitive == "exp" and np.iscomplexobj(source.result):
        return _COMPLEX_EXP
    usual = "" if _contradicts(source) else _VALUE.get(primitive, "")
    grows = source.iteration and any(source.iteration) and np.isinf(source.result)
    return usual or _GROWS * bool(grows and primitive in ("add", "mul", "div", "dot_general"))


def _contradicts(source: BadStep) -> bool:
    """Whether the operands show another cause than the one that the usual advice is for."""
    if np.iscomplexobj(source.result) and source.node.name != "div":
        return True
    match source.node.name:
        case "div":
            return bool(np.all(np.abs(source.operands[1]) > 1e-6))
        case "pow":
            return bool(np.all(np.real(source.operands[0]) > 0))
        case "select_n":
            return bool(source.result != -np.inf)
    return False

"""A function whose matrix products round as those of a TPU or a GPU do."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.types import Array, PyTree, is_inexact
from jfuzz._jaxpr.internals import RULES
from jfuzz._jaxpr.program import Program
from jfuzz._jaxpr.reading.tracing import body_of, trace
from jfuzz._jaxpr.running.copies import Rewritten
from jfuzz._jaxpr.running.evaluator import Step, evaluate
from jfuzz._jaxpr.running.tangents import follow

_PRODUCTS = "dot_general", "conv_general_dilated", "ragged_dot_general"
_BFLOAT16, _TF32, _TWO_BFLOAT16 = 7, 10, 15
# The bits that are kept of a float32 operand's mantissa.
MANTISSAS = {
    "tpu": {lax.Precision.DEFAULT: _BFLOAT16, lax.Precision.HIGH: _TWO_BFLOAT16},
    "gpu": {lax.Precision.DEFAULT: _TF32, lax.Precision.HIGH: _TF32},
}


class AsOn(Rewritten):
    def __init__(self, fn: Callable[..., PyTree], device: str) -> None:
        self.fn, self.mantissas = fn, MANTISSAS[device]
        self.__name__ = f"{getattr(fn, '__name__', type(fn).__name__)}_as_on_{device}"

    def _run(self, fn: Callable[..., PyTree], arrays: list[Array]) -> PyTree:
        program, shapes = trace(fn, *arrays, merge=False, rules=True, opens=True)
        return jax.tree.unflatten(jax.tree.structure(shapes), self._outputs(program, arrays))

    def _outputs(self, program: Program, args: Sequence[Array]) -> list[Array]:
        return evaluate(program, args, visit=self._visit, keeps_lines=True).outputs

    def _visit(self, step: Step) -> list[Array]:
        node = step.node
        if node.name in RULES:  # The slope is that of the rule as it is written.
            pairs = zip(self._outputs(body_of(node), step.args), step.run())
            return [follow(value, usual) if is_inexact(value) else value for value, usual in pairs]
        precision = node.params.get("precision") or (lax.Precision.DEFAULT,) * 2
        if node.name not in _PRODUCTS or not isinstance(precision, tuple):  # It names an algorithm.
            return step.run()
        factors = map(self._rounded, step.args[:2], precision)
        return node.bind(*factors, *step.args[2:], precision=(lax.Precision.HIGHEST,) * 2)

    def _rounded(self, a: Array, precision: lax.Precision) -> Array:
        if jnp.result_type(a) != np.float32 or precision not in self.mantissas:
            return a
        return lax.reduce_precision(a, np.finfo(np.float32).nexp, self.mantissas[precision])

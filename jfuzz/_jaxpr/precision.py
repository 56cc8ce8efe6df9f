"""Runs a program with all its floats in one dtype."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jfuzz._core.types import Array, is_float, is_inexact, is_traced
from jfuzz._jaxpr.evaluate import MOST_ITERATIONS, Evaluator, run_node
from jfuzz._jaxpr.libraries import is_in
from jfuzz._jaxpr.primitives.facts import COMBINING_SCATTERS, LAPACK
from jfuzz._jaxpr.program import RULES, Node, Program, Value, body_of, interpret
from jfuzz._jaxpr.wide import tangents_of

_DTYPE_PARAMS = ("new_dtype", "dtype", "preferred_element_type", "out_dtype")
_BITWISE = {"bitcast_convert_type", "nextafter", "rng_uniform", "rng_bit_generator"}
_NO_HALF_KERNEL = LAPACK | {"fft", "complex"}


def is_opaque(node: Node) -> bool:
    """Whether the operation is tied to its dtypes, as a callback or a kernel is."""
    if node.bodies or node.name in RULES or node.name in COMBINING_SCATTERS:
        return False
    typed = any("jaxpr" in name and value is not None for name, value in node.params.items())
    return typed or "call" in node.name or node.name in _BITWISE


def draws_randomly(node: Node) -> bool:
    return any(is_in("jax._src.random", file) for file, _ in node.origin.frames)


def cast(a: Array, dtype: DTypeLike) -> Array:
    """A float in `dtype`, a complex number in its counterpart, and anything else as it is."""
    return lax.convert_element_type(a, _counterpart(a, dtype)) if is_inexact(a) else a


def _counterpart(a: Array, dtype: DTypeLike) -> DTypeLike:
    return dtype if is_float(a) else np.complex128 if dtype == np.float64 else np.complex64


class Retyper(Evaluator):
    """Random draws keep their dtype, so that they stay the same numbers."""

    def __init__(self, dtype: DTypeLike) -> None:
        super().__init__(np.int32(MOST_ITERATIONS))
        self.dtype = np.dtype(dtype)

    def run(self, program: Program, args: Sequence[Array]) -> list[Array]:
        return [cast(a, self.dtype) for a in interpret(program, args, self.apply, self._constant)]

    def _constant(self, value: Array) -> Array:
        if is_traced(value) or not is_float(value) or np.ndim(value):
            return value
        own, new = jnp.finfo(value.dtype), jnp.finfo(self.dtype)
        if float(new.max) >= float(own.max):
            return value
        # `finfo(x.dtype).max` means the limit of whichever dtype the function runs in.
        limit = {float(own.max): new.max, float(own.tiny): new.tiny}.get(abs(float(value)))
        return value if limit is None else np.copysign(limit, value).astype(value.dtype)

    def apply(self, node: Node, args: list[Array]) -> list[Array]:
        with node.origin.as_source():
            if node.name in RULES:
                return self._with_rule(node, [cast(a, self.dtype) for a in args])
            if node.bodies:
                return super().apply(node, [cast(a, self.dtype) for a in args])
            if not any(is_inexact(value.aval) for value in (*node.inputs, *node.outputs)):
                return node.bind(*args)
            if is_opaque(node) or draws_randomly(node):
                return node.bind(*_as_traced(args, node.inputs))
            if self.dtype.itemsize < 4 and _needs_single(node):
                return _retyped(node, [cast(a, self.dtype) for a in args], np.dtype(np.float32))
            return _retyped(node, args, self.dtype)

    def _with_rule(self, node: Node, args: list[Array]) -> list[Array]:
        """Keeps a custom derivative, which runs in the dtypes that it was written for."""

        def original(*args: Array) -> list[Array]:
            return [cast(a, self.dtype) for a in node.bind(*_as_traced(args, node.inputs))]

        @jax.custom_jvp
        def call(*args: Array) -> list[Array]:
            return Retyper(self.dtype).run(body_of(node), args)

        @functools.partial(call.defjvp, symbolic_zeros=True)
        def _(args: Any, tangents: Any) -> Any:
            zero = jax.custom_derivatives.SymbolicZero
            given = [None if isinstance(tangent, zero) else tangent for tangent in tangents]
            return call(*args), tangents_of(original, args, given)

        return call(*args)


def _as_traced(args: Sequence[Array], values: Sequence[Value]) -> list[Array]:
    pairs = zip(args, (value.aval for value in values))
    return [lax.convert_element_type(a, v.dtype) if is_inexact(v) else a for a, v in pairs]


def _needs_single(node: Node) -> bool:
    avals = [value.aval for value in (*node.inputs, *node.outputs)]
    return node.name in _NO_HALF_KERNEL or any(is_inexact(a) and not is_float(a) for a in avals)


def _retyped(node: Node, args: list[Array], dtype: DTypeLike) -> list[Array]:
    args, params = [cast(a, dtype) for a in args], dict(node.params)
    if node.name == "reduce_precision":
        return args
    if node.name in COMBINING_SCATTERS:
        options = {name: params[name] for name in ("indices_are_sorted", "unique_indices", "mode")}
        return [COMBINING_SCATTERS[node.name](*args, params["dimension_numbers"], **options)]
    out = node.outputs[0].aval
    for name in _DTYPE_PARAMS:
        if params.get(name) is not None and is_inexact(out):
            params[name] = np.dtype(_counterpart(out, dtype))
    if "weak_type" in params:
        params["weak_type"] = False
    if "precision" in params and not isinstance(params["precision"], tuple):
        params["precision"] = None  # An algorithm that names dtypes.
    return run_node(node.with_params(params), args)

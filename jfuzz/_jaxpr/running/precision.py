"""Runs a program with all its floats in one dtype."""

from __future__ import annotations

import functools
import itertools
import typing
from collections.abc import Iterator, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jfuzz._core.types import Array, PyTree, Site, is_float, is_inexact, is_traced
from jfuzz._jaxpr import internals
from jfuzz._jaxpr.internals import RULES, users_callback
from jfuzz._jaxpr.origins import is_in
from jfuzz._jaxpr.primitives.facts import COMBINING_SCATTERS, FACTS, LAPACK, Rounding
from jfuzz._jaxpr.program import Node, Program, Value
from jfuzz._jaxpr.reading.tracing import body_of
from jfuzz._jaxpr.running.evaluator import MOST_ITERATIONS, Step, evaluate, run_node
from jfuzz._jaxpr.running.float64 import tangents_of

_DTYPE_PARAMS = ("new_dtype", "dtype", "preferred_element_type", "out_dtype")
_BITWISE = {"bitcast_convert_type", "nextafter", "rng_uniform", "rng_bit_generator"}
_NO_HALF_KERNEL = LAPACK | {"fft", "complex"}


def is_opaque(node: Node) -> bool:
    """Whether the operation is tied to its dtypes, as a callback or a kernel is."""
    if node.bodies or node.name in RULES or node.name in COMBINING_SCATTERS:
        return False
    typed = any("jaxpr" in name and value is not None for name, value in node.params.items())
    return typed or "call" in node.name or node.name in _BITWISE


@typing.runtime_checkable
class Widenable(Protocol):
    """A callback that can run in float64 too, as one of `references.from_torch` can."""

    def in_float64(
        self, args: Sequence[Array], noise: Array, salt: Array, parts_ties: Array
    ) -> list[Array]:
        """Its traced results, with those of each operation moved by `noise` of their size.

        With `parts_ties`, equal elements move differently. That stands for the rounding inside a
        fused operation, such as that of the mean in a layer norm of equal elements.
        """

    def intermediates(self, args: Sequence[Array]) -> Iterator[tuple[Site, np.ndarray]]:
        """The result of each of its operations in float64."""


def widenable(node: Node) -> Widenable | None:
    callback = users_callback(node.params["callback"]) if node.name == "pure_callback" else None
    return callback if isinstance(callback, Widenable) else None


def may_round(node: Node) -> bool:
    rounds = node.name not in FACTS or FACTS[node.name].rounding is not Rounding.EXACT
    narrows = node.name in ("convert_element_type", "reduce_precision")
    return (rounds or narrows) and bool(node.outputs) and is_inexact(node.outputs[0].aval)


def rounded(a: Array, dtype: DTypeLike) -> Array:
    """`a` as `dtype` would hold it, in its own dtype. XLA may drop a cast there and back."""
    if not is_float(a) or jnp.finfo(dtype).nmant >= jnp.finfo(a.dtype).nmant:
        return a
    info = jnp.finfo(dtype)
    near = lax.reduce_precision(a, jnp.finfo(a.dtype).nexp, info.nmant)
    if info.nexp < np.finfo(np.float32).nexp:  # Wider types flush their subnormals to 0.
        least = float(info.smallest_subnormal)
        near = jnp.where(jnp.abs(a) < float(info.tiny), jnp.round(a / least) * least, near)
    return jnp.where(jnp.abs(near) > float(info.max), near * np.inf, near)


def draws_randomly(node: Node) -> bool:
    return any(is_in(internals.RANDOM, file) for file, _ in node.origin.frames)


def cast(a: Array, dtype: DTypeLike) -> Array:
    """A float in `dtype`, a complex number in its counterpart, and anything else as it is."""
    return lax.convert_element_type(a, _counterpart(a, dtype)) if is_inexact(a) else a


def _counterpart(a: Array, dtype: DTypeLike) -> DTypeLike:
    return dtype if is_float(a) else np.complex128 if dtype == np.float64 else np.complex64


def evaluate_in(dtype: DTypeLike, program: Program, args: Sequence[Array]) -> list[Array]:
    """The outputs with every float in `dtype`."""

    def visit(step: Step) -> list[Array]:
        # The constants of a random draw, such as its least value, must not round either.
        given = [v.constant for v in step.node.inputs] if draws_randomly(step.node) else ()
        args = [a if c is None else c for a, c in itertools.zip_longest(step.args, given)]
        return run_in(dtype, step.node, args)

    return evaluate(
        program,
        args,
        MOST_ITERATIONS,
        visit=visit,
        lift=functools.partial(_lifted, dtype),
        exact=dtype == np.float64,
        keeps_lines=True,
    ).outputs


def _lifted(dtype: DTypeLike, value: Array) -> Array:
    return cast(_with_limits_of(dtype, value), dtype)


def _with_limits_of(dtype: DTypeLike, value: Array) -> Array:
    """`finfo(x.dtype).max` means the limit of whichever dtype the function runs in."""
    if is_traced(value) or not is_float(value) or np.ndim(value):
        return value
    own, new = jnp.finfo(value.dtype), jnp.finfo(dtype)
    if float(new.max) >= float(own.max):
        return value
    limit = {float(own.max): new.max, float(own.tiny): new.tiny}.get(abs(float(value)))
    return value if limit is None else np.copysign(limit, value).astype(value.dtype)


def run_in(dtype: DTypeLike, node: Node, args: Sequence[Array]) -> list[Array]:
    """One operation in `dtype`. Random draws keep theirs, so that they stay the same numbers."""
    if node.name in RULES:
        return _with_rule(dtype, node, [cast(a, dtype) for a in args])
    if not any(is_inexact(value.aval) for value in (*node.inputs, *node.outputs)):
        return run_node(node, args)
    if dtype == np.float64 and (call := widenable(node)):
        wide = [cast(a, dtype) for a in args]
        return call.in_float64(wide, np.float64(0), np.uint64(1), np.False_)
    if is_opaque(node) or draws_randomly(node):
        return run_node(node, as_traced(args, node.inputs))
    if np.dtype(dtype).itemsize < 4 and _needs_single(node):
        return _retyped(node, [cast(a, dtype) for a in args], np.float32)
    return _retyped(node, args, dtype)


def _with_rule(dtype: DTypeLike, node: Node, args: list[Array]) -> list[Array]:
    """Keeps a custom derivative, which runs in the dtypes that it was written for."""

    def original(*args: Array) -> list[Array]:
        return [cast(a, dtype) for a in node.bind(*as_traced(args, node.inputs))]

    @jax.custom_jvp
    def call(*args: Array) -> list[Array]:
        return evaluate_in(dtype, body_of(node), args)

    @functools.partial(call.defjvp, symbolic_zeros=True)
    def _(args: Sequence[Array], tangents: Sequence[Array]) -> PyTree:
        zero = jax.custom_derivatives.SymbolicZero
        given = [None if isinstance(tangent, zero) else tangent for tangent in tangents]
        return call(*args), tangents_of(original, args, given)

    return call(*args)


def as_traced(args: Sequence[Array], values: Sequence[Value]) -> list[Array]:
    pairs = zip(args, (value.aval for value in values))
    return [lax.convert_element_type(a, v.dtype) if is_inexact(v) else a for a, v in pairs]


def _needs_single(node: Node) -> bool:
    avals = [value.aval for value in (*node.inputs, *node.outputs)]
    return node.name in _NO_HALF_KERNEL or any(is_inexact(a) and not is_float(a) for a in avals)


def _retyped(node: Node, args: Sequence[Array], dtype: DTypeLike) -> list[Array]:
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

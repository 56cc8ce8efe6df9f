"""Reads back the program that XLA has made of a function, after all its rewrites.

Under `jit`, `(a / 255) * (b / 255)` becomes `a * b * (1 / 65025)`, which overflows in float16.
No list of such rewrites could be complete, so proofs look at their result.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend import mlir
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.extend.mlir import ir
from jax.interpreters.mlir import make_ir_context

from jfuzz._bounds import clock
from jfuzz._bounds.floats import hlo
from jfuzz._bounds.floats.hlo import Unreadable, dtype_of, integers, name_of, shape_of
from jfuzz._bounds.reals.graph import Unsupported
from jfuzz._bounds.reals.problem import wide
from jfuzz._core.types import Array, PyTree, is_key
from jfuzz._jaxpr.program import Node, Program
from jfuzz._jaxpr.reading.tracing import trace

Type = tuple[tuple[int, ...], np.dtype]
_OTHER_ARRAYS = "the compiled program is spread over several devices, or reads a Ref from outside"
_FAST_MATH = re.compile(r"xla_cpu_enable_fast_math(?!=false|=0)", re.IGNORECASE)
_LINE = re.compile(r'"([^"]+)":(\d+)')
_WITHOUT_MEANING = ("result_layout", "xla_shape", "mhlo.", "sdy.")
_ON_EACH_ELEMENT = {*hlo.ELEMENTWISE, "compare", "convert"}


class Executable(NamedTuple):
    """`program` maps the leaves of the arguments to those of the result; keys are their data."""

    program: Program
    lines: list[tuple[str, int]]

    def line_of(self, node: Node) -> tuple[str, int]:
        numbers = [int(name) for name in node.origin.scope.split("/") if name.isdigit()]
        return self.lines[numbers[-1]] if numbers else ("<unknown>", 0)


def read(fn: Callable[..., PyTree], *args: PyTree) -> Executable:
    """Compiles `fn` as `jax.jit` does."""
    if _FAST_MATH.search(os.environ.get("XLA_FLAGS", "")):
        raise Unsupported("XLA_FLAGS switches on fast math, which rewrites what no proof can see")
    try:
        traced = jax.jit(fn, keep_unused=True).trace(*args)
        lowered = traced.lower()
    except ValueError as error:  # As for a `checkify.check`.
        raise Unsupported(f"jax.jit refuses the function: {str(error)[:80]}") from None
    compiled = lowered.compile()
    given, returned = ([*map(_stored, jax.tree.leaves(a))] for a in (args, lowered.out_info))
    with make_ir_context(), wide():
        try:
            (module,) = compiled.runtime_executable().hlo_modules()  # type: ignore[union-attr]
            parsed = ir.Module.parse(mlir.hlo_to_stablehlo(module.as_serialized_hlo_module_proto()))
        except (jax.errors.JaxRuntimeError, ir.MLIRError, AttributeError) as error:
            raise Unsupported(f"XLA can't show the compiled program: {str(error)[:80]}") from None
        reader = _Reader(parsed)
        hoisted = _hoisted(traced.jaxpr, reader.types[: len(reader.types) - len(given)])
        program, results = trace(lambda *args: reader.main(*hoisted, *args), *given)
    if _types(results) != _types(returned):
        raise Unsupported(_OTHER_ARRAYS)
    return Executable(program, reader.lines)


def _hoisted(jaxpr: Jaxpr, types: list[Type]) -> list[np.ndarray]:
    """The large constants, of these types, that JAX 0.12 passes as the first arguments.

    They come in the order in which the jaxpr holds them, as a test checks.
    """

    def constants(inner: Jaxpr) -> Iterator[Array]:
        yield from getattr(inner, "consts", ())
        for eqn in inner.eqns:
            for body in jaxprs_in_params(eqn.params):
                yield from constants(body)

    distinct = {id(a): a for a in constants(jaxpr)} if types else {}
    stored = (np.asarray(jax.random.key_data(a) if is_key(a) else a) for a in distinct.values())
    return [a for a in stored if (a.shape, a.dtype) in types]


def _stored(a: Array) -> jax.ShapeDtypeStruct:
    like = jax.ShapeDtypeStruct(a.shape, jax.dtypes.canonicalize_dtype(a.dtype, True))
    return jax.eval_shape(jax.random.key_data, like) if is_key(a) else like


def _types(arrays: Sequence[Array]) -> list[Type]:
    return [(tuple(a.shape), a.dtype) for a in arrays]


class _Reader:
    """Traces a module. Tuples are Python's, and tokens are None.

    It undoes two things that XLA does for speed, since they hide how values are related:
    reshapes back and forth, and reductions in stages.
    """

    def __init__(self, module: ir.Module) -> None:
        functions = (op.operation for op in module.body.operations)
        self.functions = {hlo.text_of(f, "sym_name"): f for f in functions if f.regions}
        self._parameters = self.functions["main"].regions[0].blocks[0].arguments
        arrays = [p for p in self._parameters if isinstance(p.type, ir.RankedTensorType)]
        self.types = [(shape_of(p), dtype_of(p)) for p in arrays]  # Those of the arguments.
        self.lines: list[tuple[str, int]] = []
        # By the id of a result, which each entry keeps alive.
        self._reshaped: dict[int, tuple[Array, Array]] = {}
        self._staged: dict[int, tuple[Array, Array, Any, set[int]]] = {}

    def main(self, *args: Array) -> list[Array]:
        if self.types != _types(args):
            raise Unsupported(_OTHER_ARRAYS)
        rest = iter(args)
        given = [
            next(rest) if isinstance(p.type, ir.RankedTensorType) else None
            for p in self._parameters
        ]
        return jax.tree.leaves(self._region(self.functions["main"].regions[0], given, {}))

    def _region(self, region: ir.Region, args: Sequence[Array], outer: dict[Any, Any]) -> list[Any]:
        *ops, last = (op.operation for op in region.blocks[0].operations)
        values = outer | dict(zip(region.blocks[0].arguments, args, strict=True))
        for op in ops:
            clock.check_time()
            with self._at_line(op):
                results = self._operation(op, [values[v] for v in op.operands], values)
            values.update(zip(op.results, results, strict=True))
        return [values[v] for v in last.operands]

    def _at_line(self, op: ir.Operation) -> contextlib.AbstractContextManager[Any]:
        frames = _LINE.findall(str(op.location))
        if not frames:
            return contextlib.nullcontext()
        file, line = next((frame for frame in frames if "-packages" not in frame[0]), frames[0])
        self.lines.append((file, int(line)))
        return jax.named_scope(str(len(self.lines) - 1))

    def _operation(self, op: ir.Operation, args: list[Array], values: dict[Any, Any]) -> list[Any]:
        match name_of(op):
            case "fusion":
                return self._region(op.regions[0], args, {})
            case "call":
                callee = self.functions[hlo.text_of(op, "callee")]
                return self._region(callee.regions[0], args, {})
            case "copy" | "optimization_barrier":
                return args
            case "tuple":
                return [tuple(args)]
            case "get_tuple_element":
                return [args[0][integers(op, "index")]]
            case "while":
                test, body = op.regions
                return lax.while_loop(
                    lambda carry: self._region(test, carry, values)[0],
                    lambda carry: self._region(body, carry, values),
                    args,
                )
            case "if" | "case":
                return self._branch(op, args[0], values)
        try:
            out = self._array_operation(op, args)
        except (Unreadable, TypeError):  # XLA takes some dtypes that JAX doesn't, as in bool sums.
            return [_anything(result.type) for result in op.results]
        return list(out) if isinstance(out, list | tuple) else [out]

    def _branch(self, op: ir.Operation, index: Array, values: dict[Any, Any]) -> list[Any]:
        branches = [lambda region=region: self._region(region, [], values) for region in op.regions]
        if name_of(op) == "if":
            return lax.cond(index, *branches)
        if len(branches) == 2:
            return lax.cond(index != 0, *branches[::-1])
        return lax.switch(jax.numpy.where(index < 0, len(branches), index), branches)

    def _array_operation(self, op: ir.Operation, args: list[Array]) -> Any:
        name = name_of(op)
        if any("complex<" in str(value.type) for value in (*op.operands, *op.results)):
            raise Unreadable
        if name == "reshape":
            return self._reshape(args[0], shape_of(op.result))
        if name == "bitcast":
            return self._bitcast(op, args[0])
        if name not in hlo.RULES:
            raise Unreadable
        rule, known = hlo.RULES[name]
        if any(a not in known and not a.startswith(_WITHOUT_MEANING) for a in op.attributes):
            raise Unreadable
        if name in _ON_EACH_ELEMENT and math.prod(shape := shape_of(op.result)) == 1:
            return self._reshape(rule(op, *(self._reshape(a, ()) for a in args)), shape)
        if name == "reduce":
            args = [self._before_stages(op, args), *args[1:]]
        out = rule(op, *args)
        if name == "reduce_window" and (axes := _tiled_axes(op)):
            first, kind = args[0], _kind_of(op, args)
            if id(first) in self._staged and self._staged[id(first)][2] == kind:
                _, first, _, earlier = self._staged[id(first)]
                axes |= earlier
            self._staged[id(out)] = out, first, kind, axes
        return out

    def _before_stages(self, op: ir.Operation, args: list[Array]) -> Array:
        """The operand of a reduction, or that of earlier stages of the same reduction."""
        if id(args[0]) in self._staged:
            _, first, kind, reduced = self._staged[id(args[0])]
            if kind and kind == _kind_of(op, args) and reduced <= set(integers(op, "dimensions")):
                return first
        return args[0]

    def _reshape(self, a: Array, shape: Sequence[int]) -> Array:
        source = self._reshaped.get(id(a), (a, a))[1]
        if source.shape == tuple(shape):
            return source
        out = source.reshape(shape)
        self._reshaped[id(out)] = out, source
        return out

    def _bitcast(self, op: ir.Operation, a: Array) -> Array:
        """The same memory under another shape. A layout lists the fastest axis first."""
        shape, dtype = shape_of(op.result), dtype_of(op.result)
        if dtype != a.dtype:
            if dtype.itemsize != a.dtype.itemsize or np.bool_ in (dtype, a.dtype):
                raise Unreadable
            a = lax.bitcast_convert_type(a, dtype)
        if a.size <= 1:
            return self._reshape(a, shape)
        before, after = (integers(op, f"{side}_layout")[::-1] for side in ("source", "result"))
        in_memory = self._reshape(self._transpose(a, before), [shape[axis] for axis in after])
        return self._transpose(in_memory, np.argsort(after).tolist())

    def _transpose(self, a: Array, order: list[int]) -> Array:
        long = [axis for axis in order if a.shape[axis] > 1]
        if long == sorted(long):
            return self._reshape(a, [a.shape[axis] for axis in order])
        return lax.transpose(a, order)


def _kind_of(op: ir.Operation, args: list[Array]) -> Any:
    """Equal for reductions that combine in the same way, from the same known value."""
    with contextlib.suppress(Unreadable):
        if isinstance(args[-1], np.ndarray):
            return hlo.combiner(op), args[-1].tobytes()
    return None


def _tiled_axes(op: ir.Operation) -> set[int]:
    """The axes along which windows tile the operand, if each element is in exactly one."""
    sizes, strides, padding, *dilations = hlo.window_of(op)
    lengths = zip(shape_of(op.operands[0]), shape_of(op.results[0]), sizes, padding)
    tiles = all(
        before + sum(pads) == after * size and min(pads) >= 0 and (size > 1 or before == after)
        for before, after, size, pads in lengths
    )
    plain = sizes == strides and all(gap == 1 for gaps in dilations for gap in gaps)
    return {axis for axis, size in enumerate(sizes) if size > 1} if tiles and plain else set()


def _anything(kind: ir.Type) -> Any:
    if isinstance(kind, ir.TupleType):
        return tuple(_anything(kind.get_type(n)) for n in range(kind.num_types))
    if not isinstance(kind, ir.RankedTensorType):
        return None
    return hlo.anything(kind.shape, hlo.dtype_named(str(kind.element_type)))

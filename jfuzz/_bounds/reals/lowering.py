"""The table of rules that turns a program's primitives into a graph's operations."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._bounds import clock
from jfuzz._bounds.reals import linear, nonlinear, patterns
from jfuzz._bounds.reals.builder import Builder, Fixed, Operand
from jfuzz._bounds.reals.graph import INFINITY, LARGEST, Precision, Unsupported, call
from jfuzz._core import compiling
from jfuzz._core.types import Array, is_bool, is_float
from jfuzz._jaxpr.origins import place
from jfuzz._jaxpr.primitives.curves import CURVES
from jfuzz._jaxpr.primitives.facts import UNCHANGED, Role, beyond_rules, with_casts, with_role
from jfuzz._jaxpr.primitives.moves import keeps_order
from jfuzz._jaxpr.program import Node, Program, Value, interpret
from jfuzz._jaxpr.running.evaluator import evaluate

Rule = Callable[..., Operand | list[Operand]]
RULES: dict[str, Rule] = {}

_ALL = slice(None)
_DATA_OPERANDS = {
    **dict.fromkeys(with_role(Role.MOVES), slice(1)),
    **dict.fromkeys(with_role(Role.JOINS), _ALL),
    "reduce_sum": _ALL,
    "cumsum": _ALL,
}
# Their rules allow for subnormal weights. A loop or a branch only hands its operands on.
_WEIGHING = ("mul", "div", "dot_general", "conv_general_dilated", "scan", "cond")
_ON_ACCELERATORS = Precision(eps=2.0**-7 + 2.0**-15)  # Two factors, each rounded to bfloat16.
_FUEL = np.int32(1_000_000)


class Lowering:
    """Runs what the input doesn't change, and adds the rest to the builder."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.operands: dict[Value, Operand] = {}
        self._products = patterns.Products(builder)

    def run(self, program: Program, args: Sequence[Operand]) -> list[Operand]:
        self.operands.update(zip(program.inputs, args))
        return interpret(program, args, self._apply, Fixed)

    def _apply(self, node: Node, args: list[Operand]) -> list[Operand]:
        clock.check_time()
        for value, arg in zip(node.inputs, args):
            if value.constant is not None and isinstance(arg, Fixed) and is_float(value.aval):
                arg.array = np.asarray(arg.array, value.aval.dtype)  # A literal may be unrounded.
        if node.name not in _WEIGHING and not all(isinstance(a, Fixed) for a in args):
            args = [*map(self._as_read, node.inputs, args)]
        self.operands.update(zip(node.inputs, args))
        try:
            outputs = self._outputs(node, args)
        except _NoRule as refusal:
            what, where = f"{node.name} {refusal}".strip(), place(*node.origin.location)
            raise Unsupported(f"there is no bound rule for {what}, at {where}") from None
        self.operands.update(zip(node.outputs, outputs))
        return outputs

    def _as_read(self, value: Value, a: Operand) -> Operand:
        """A constant that is subnormal may be read as 0."""
        if not (isinstance(a, Fixed) and is_float(value.aval)):
            return a
        precision, sizes = Precision.of(value.aval.dtype), np.abs(a.floats)
        is_subnormal = (sizes > 0) & (sizes < precision.tiny)
        return self.builder.flushed(a, precision) if is_subnormal.any() else a

    def _outputs(self, node: Node, args: list[Operand]) -> list[Operand]:
        if node.has_effects and not node.bodies:
            raise _NoRule("(it has side effects)")
        fixed = [a for a in args if isinstance(a, Fixed)]
        if len(fixed) == len(args):
            return [self._products.guarded(node, args, out) for out in _run_fixed(node, fixed)]
        if node.name in ("scan", "cond"):
            return self._scan(node, args) if node.name == "scan" else self._cond(node, args)
        if node.name not in RULES:
            raise _NoRule("")
        _require(not beyond_rules(node), beyond_rules(node))
        if casting := with_casts(node):
            return self.run(casting, args)
        out = RULES[node.name](self.builder, node, *args)
        outputs = out if isinstance(out, list) else [out]
        return [self._products.guarded(node, args, one) for one in outputs]

    def _scan(self, node: Node, args: list[Operand]) -> list[Operand]:
        constants, carry, scanned = node.scan_operands(args)
        order = range(node.params["length"])[:: -1 if node.params["reverse"] else 1]
        rows: dict[int, list[Operand]] = {}
        for index in order:
            row = [self._row(a, index) for a in scanned]
            out = self.run(node.bodies[0], [*constants, *carry, *row])
            carry, rows[index] = out[: len(carry)], out[len(carry) :]
        if not rows:
            raise _NoRule("of length 0")
        stacked = []
        for value, parts in zip(node.outputs[len(carry) :], zip(*map(rows.get, sorted(rows)))):  # type: ignore[misc]
            stacked.append(self.builder.rearrange(self.builder.flat(*parts), [0], value.aval.shape))
        return [*carry, *stacked]

    def _row(self, a: Operand, index: int) -> Operand:
        if isinstance(a, Fixed):
            return Fixed(a.array[:, index] if a.per_seed else a.array[index], a.per_seed)
        return self.builder.move(lax.index_in_dim, [a], a.shape[1:], index=index, keepdims=False)

    def _cond(self, node: Node, args: list[Operand]) -> list[Operand]:
        index = args[0]
        if isinstance(index, Fixed) and not index.per_seed:
            return self.run(node.bodies[int(index.array)], args[1:])
        branches = [self.run(body, args[1:]) for body in node.bodies]
        return [_switch(self.builder, index, cases) for cases in zip(*branches)]


class _NoRule(Exception):
    """The message says which use of the primitive has none."""


def _run_fixed(node: Node, args: list[Fixed]) -> list[Operand]:
    values = [Value(value.aval) for value in node.inputs]
    program = Program(values, [dataclasses.replace(node, inputs=values)], node.outputs)

    def run(*arrays: Array) -> tuple[list[Array], Array]:
        return evaluate(program, arrays, _FUEL)[:2]

    per_seed = any(a.per_seed for a in args)
    if per_seed:
        run = jax.vmap(run, tuple(0 if a.per_seed else None for a in args))
    outputs, fuel = run(*(a.array for a in args))
    if not np.all(np.asarray(fuel) > 0):
        raise _NoRule("that doesn't end")
    return [Fixed(out, per_seed) for out in outputs]


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(fn: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, fn))
        return fn

    return register


def _shape(node: Node) -> tuple[int, ...]:
    return node.outputs[0].aval.shape


def _precision(node: Node) -> Precision:
    return Precision.of(node.outputs[0].aval.dtype)


def _require(condition: object, what: str) -> None:
    if not condition:
        raise _NoRule(what)


def _unpromised(node: Node) -> dict[str, Any]:
    """The parameters, with what XLA does out of bounds spelled out for the transpose to match."""
    modes = lax.GatherScatterMode
    if node.params.get("mode") != modes.PROMISE_IN_BOUNDS:
        return node.params
    return node.params | {"mode": modes.CLIP if node.name == "gather" else modes.FILL_OR_DROP}


@rule(*UNCHANGED)
def _unchanged(b: Builder, node: Node, *args: Operand) -> list[Operand]:
    return list(args)


@rule(*_DATA_OPERANDS)
def _as_it_is(b: Builder, node: Node, *args: Operand) -> list[Operand]:
    steering = tuple(range(len(args))[len(args[_DATA_OPERANDS[node.name]]) :])
    _require(all(isinstance(args[n], Fixed) for n in steering), "with an index that varies")
    # Planes pass back through JAX's transposes, which are wrong for such a broadcast.
    _require(node.name != "broadcast_in_dim" or keeps_order(node), "that also transposes")
    if node.inputs[0].aval.shape == _shape(node) and node.name in ("slice", "broadcast_in_dim"):
        return [args[0]]
    options = {
        "primitive": node.primitive,
        "params": tuple(sorted(_unpromised(node).items())),
        "casts": tuple(v.aval.dtype if n in steering else None for n, v in enumerate(node.inputs)),
    }
    adds = node.name in ("reduce_sum", "cumsum")
    axes = node.params.get("axes", [node.params.get("axis")]) if adds else ()
    terms = math.prod(args[0].shape[axis] for axis in axes)
    kind, rest = (linear.Sum, [_precision(node), terms]) if adds else (linear.Move, [])
    return [
        b.add(kind, args, out.aval.shape, call(linear.bind, output=n, **options), steering, *rest)
        for n, out in enumerate(node.outputs)
    ]


@rule("scatter", "scatter-add")
def _scatter(b: Builder, node: Node, *args: Operand) -> Operand:
    into, indices, updates = args
    if not isinstance(indices, Fixed):
        raise _NoRule("with an index that varies")
    params = _unpromised(node)
    options = {name: params[name] for name in ("dimension_numbers", "mode", "unique_indices")}
    fn = call(linear.scatter, add=node.name == "scatter-add", **options)
    if node.name == "scatter-add":
        terms = math.prod(indices.shape[:-1])
        if not indices.per_seed:
            hits = fn(
                np.zeros(into.shape, np.int32), indices.array, np.ones(updates.shape, np.int32)
            )
            terms = int(np.max(hits, initial=0))
        return b.add(linear.Sum, args, _shape(node), fn, (1,), _precision(node), terms + 1)
    _require(node.params["update_jaxpr"] is None, "with a function to apply")
    return b.add(linear.Move, args, _shape(node), fn, (1,))


@rule("dynamic_update_slice")
def _update_slice(b: Builder, node: Node, *args: Operand) -> Operand:
    _require(all(isinstance(start, Fixed) for start in args[2:]), "with an index that varies")
    steering = tuple(range(2, len(args)))
    return b.add(linear.Move, args, _shape(node), call(linear.update_slice), steering)


@rule("neg")
def _neg(b: Builder, node: Node, a: Operand) -> Operand:
    return (
        b.negate(a) if is_float(node.inputs[0].aval) else b.rounded(b.negate(a), _precision(node))
    )


@rule("add", "add_any", "sub")
def _add(b: Builder, node: Node, x: Operand, y: Operand) -> Operand:
    return b.plus(x, b.negate(y) if node.name == "sub" else y, _precision(node))


@rule("mul")
def _mul(b: Builder, node: Node, x: Operand, y: Operand) -> Operand:
    return b.times(x, y, _precision(node))


@rule("div")
def _div(b: Builder, node: Node, x: Operand, y: Operand) -> Operand:
    _require(is_float(node.outputs[0].aval), "of integers")
    inverse = y.map(np.reciprocal) if isinstance(y, Fixed) else b.curve(y, -1.0, _precision(node))
    return b.times(x, inverse, _precision(node))


def _as_factor(b: Builder, node: Node, a: Operand) -> Operand:
    """A GPU or TPU multiplies matrices of float32 with fewer bits, unless it is asked not to."""
    is_highest = node.params["precision"] == (lax.Precision.HIGHEST,) * 2
    is_coarse = node.outputs[0].aval.dtype == np.float32 and not (is_highest or compiling.on_cpu())
    return b.rounded(a, _ON_ACCELERATORS) if is_coarse else a


@rule("dot_general")
def _dot(b: Builder, node: Node, x: Operand, y: Operand) -> Operand:
    x, y = (x, _as_factor(b, node, y)) if isinstance(x, Fixed) else (_as_factor(b, node, x), y)
    (x_sum, y_sum), (x_batch, y_batch) = numbers = node.params["dimension_numbers"]
    terms = math.prod(x.shape[n] for n in x_sum)
    if isinstance(x, Fixed) or isinstance(y, Fixed):
        swapped = isinstance(x, Fixed)
        fn = call(linear.dot, numbers=numbers, swapped=swapped)
        vector, matrix = pair = [y, x] if swapped else [x, y]
        summed = x_sum if swapped else y_sum
        if (
            len(matrix.shape) == 2
            and len(summed) == 1
            and math.prod(vector.shape) == terms
            and not x_batch
        ):
            assert isinstance(matrix, Fixed)
            rows_first = matrix.map(lambda a: np.swapaxes(a, -2, summed[0] - 2))
            if thin := patterns.sparse(b, vector, rows_first, _precision(node)):
                return b.rearrange(thin, [0], _shape(node))
        return b.add(linear.Weighted, pair, _shape(node), fn, _precision(node), terms)

    def rows(a: Operand, batch: Sequence[int], summed: Sequence[int], place: int) -> Operand:
        free = [n for n in range(len(a.shape)) if n not in (*batch, *summed)]
        shape = [math.prod(a.shape[n] for n in batch), 1, 1, terms]
        shape[place] = math.prod(a.shape[n] for n in free)
        return b.rearrange(a, (*batch, *free, *summed), shape)

    products = b.times(rows(x, x_batch, x_sum, 1), rows(y, y_batch, y_sum, 2), _precision(node))
    return b.rearrange(b.total(products, 3, _precision(node)), range(3), _shape(node))


@rule("conv_general_dilated")
def _convolution(b: Builder, node: Node, image: Operand, kernel: Operand) -> Operand:
    _require(isinstance(kernel, Fixed), "with a kernel that varies")
    _require(node.params["batch_group_count"] == 1, "with batch groups")
    names = "window_strides", "padding", "lhs_dilation", "rhs_dilation"
    numbers, groups = node.params["dimension_numbers"], node.params["feature_group_count"]
    window = {name: tuple(node.params[name]) for name in names}
    fn = call(linear.convolve, numbers=numbers, groups=groups, **window)
    terms = math.prod(kernel.shape) // kernel.shape[numbers[1][0]]
    image = _as_factor(b, node, image)
    return b.add(linear.Weighted, [image, kernel], _shape(node), fn, _precision(node), terms)


@rule("reduce_window_sum", "reduce_window_max", "reduce_window_min")
def _pool(b: Builder, node: Node, a: Operand) -> Operand:
    kind, params = node.name.rpartition("_")[2], node.params
    fill = Fixed({"sum": 0.0, "max": -INFINITY, "min": INFINITY}[kind])
    elements = b.move(
        linear.windows,
        [a, fill],
        (math.prod(params["window_dimensions"]), *_shape(node)),
        sizes=params["window_dimensions"],
        strides=params["window_strides"],
        padding=tuple((*p, d - 1) for p, d in zip(params["padding"], params["base_dilation"])),
        gaps=params["window_dilation"],
    )
    return b.total(elements, 0, _precision(node)) if kind == "sum" else _extreme(b, kind, elements)


def _extreme(b: Builder, kind: str, rows: Operand) -> Operand:
    return b.largest_row(rows) if kind == "max" else b.negate(b.largest_row(b.negate(rows)))


@rule("reduce_max", "reduce_min", "reduce_or", "reduce_and")
def _reduce_extreme(b: Builder, node: Node, a: Operand) -> Operand:
    axes, kind = tuple(node.params["axes"]), node.name.rpartition("_")[2]
    _require(math.prod(a.shape), "of an empty array")
    if kind in ("or", "and"):
        _require(is_bool(node.inputs[0].aval), "of integers")
        fn = call(jnp.max if kind == "or" else jnp.min, axis=axes)
        return b.add(nonlinear.Rising, [a], _shape(node), fn)
    order = (*axes, *(n for n in range(len(a.shape)) if n not in axes))
    shape = (math.prod(a.shape[n] for n in axes), *_shape(node))
    return _extreme(b, kind, b.rearrange(a, order, shape))


@rule("max", "min")
def _max(b: Builder, node: Node, x: Operand, y: Operand) -> Operand:
    return b.maximum(x, y) if node.name == "max" else b.minimum(x, y)


@rule("abs")
def _abs(b: Builder, node: Node, a: Operand) -> Operand:
    size = b.add(linear.NotNegative, [b.maximum(a, b.negate(a))], a.shape)
    return size if is_float(node.inputs[0].aval) else b.rounded(size, _precision(node))


@rule("clamp")
def _clamp(b: Builder, node: Node, low: Operand, a: Operand, high: Operand) -> Operand:
    return b.minimum(b.maximum(a, low), high)


@rule(*(name for name, curve in CURVES.items() if curve.planes))
def _curve(b: Builder, node: Node, a: Operand) -> Operand:
    if CURVES[node.name].scales:
        a = b.rounded(a, _precision(node))
    return b.curve(a, node.name, _precision(node))


@rule("integer_pow", "pow", "square", "sqrt", "rsqrt")
def _power(b: Builder, node: Node, a: Operand, y: Operand | None = None) -> Operand:
    if y is None:
        exponent = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}.get(node.name, node.params.get("y"))
    elif isinstance(y, Fixed) and len(np.unique(y.floats)) == 1 and np.isfinite(y.floats).all():
        exponent = y.floats.flat[0]
    else:
        raise _NoRule("with an exponent that varies")
    if exponent == 0:
        return Fixed(np.ones(_shape(node), node.outputs[0].aval.dtype))
    a = b.broadcast(a, _shape(node))
    return a if exponent == 1 else b.curve(a, float(exponent or 0), _precision(node))


@rule("gt", "lt", "ge", "le", "eq", "ne")
def _compare(b: Builder, node: Node, x: Operand, y: Operand) -> Operand:
    if node.name in ("eq", "ne"):
        if x == y:  # The test for NaN.
            equal = b.add(nonlinear.Within, [x], x.shape, math.inf)
            return equal if node.name == "eq" else b.opposite(equal)
        apart = b.rising(call(jnp.maximum), b.exceeds(x, y), b.exceeds(y, x))
        return apart if node.name == "ne" else b.opposite(apart)
    strictly = b.exceeds(x, y) if node.name in ("gt", "le") else b.exceeds(y, x)
    return strictly if node.name in ("gt", "lt") else b.opposite(strictly)


@rule("is_finite")
def _is_finite(b: Builder, node: Node, a: Operand) -> Operand:
    return b.add(nonlinear.Within, [a], a.shape, LARGEST)


@rule("and", "or", "not")
def _logic(b: Builder, node: Node, *args: Operand) -> Operand:
    _require(is_bool(node.outputs[0].aval), "of integers")
    if node.name == "not":
        return b.opposite(args[0])
    return b.rising(call(jnp.minimum if node.name == "and" else jnp.maximum), *args)


@rule("select_n")
def _select(b: Builder, node: Node, which: Operand, *cases: Operand) -> Operand:
    if is_bool(node.inputs[0].aval) and len(cases) == 2:
        return patterns.leaky(b, which, cases[1], cases[0]) or b.choose(which, cases[1], cases[0])
    return _switch(b, which, cases)


def _switch(b: Builder, index: Operand, cases: Sequence[Operand]) -> Operand:
    chosen = cases[0]
    for number, case in enumerate(cases[1:]):
        if isinstance(index, Fixed):
            chosen = b.choose(Fixed(index.floats > number, index.per_seed), case, chosen)
        else:
            chosen = b.choose(b.exceeds(index, Fixed(number + 0.5)), case, chosen)
    return chosen


@rule("sign")
def _sign(b: Builder, node: Node, a: Operand) -> Operand:
    return b.rising(call(jnp.sign), a)


@rule("floor", "ceil", "round")
def _round(b: Builder, node: Node, a: Operand) -> Operand:
    if node.name == "round":
        fn, least = call(lax.round, rounding_method=node.params["rounding_method"]), -0.5
    else:
        fn, least = (call(jnp.floor), -1.0) if node.name == "floor" else (call(jnp.ceil), 0.0)
    return b.add(nonlinear.Stairs, [a], a.shape, fn, least, least + 1)


@rule("argmax", "argmin")
def _argmax(b: Builder, node: Node, a: Operand) -> Operand:
    scores = a if node.name == "argmax" else b.negate(a)
    return b.add(nonlinear.ArgMax, [scores], _shape(node), node.params["axes"][0])


@rule("convert_element_type")
def _convert(b: Builder, node: Node, a: Operand) -> Operand:
    old, new = node.inputs[0].aval, node.outputs[0].aval
    before, after = Precision.of(old.dtype), Precision.of(new.dtype)
    if is_bool(new) and not is_bool(old):
        zero = Fixed(0.0)
        return b.rising(call(jnp.maximum), b.exceeds(a, zero), b.exceeds(zero, a))
    if after.whole and not before.whole:
        return b.rounded(b.add(nonlinear.Stairs, [a], a.shape, call(jnp.trunc), -1.0, 1.0), after)
    fits = after.least <= before.least and before.most <= after.most
    exact = after.eps * before.most <= 1 if before.whole else after.eps <= before.eps
    return a if fits and (exact or after.whole) else b.rounded(a, after)

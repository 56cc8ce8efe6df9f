"""XLA's operations as JAX's, so that the interval rules can read a compiled program.

A translation need not give the same numbers, but its intervals must hold all that the operation
may give. So a sort forgets its order, and an operation that isn't known gives any value.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.typing import DTypeLike

from jfuzz._bounds.reals.linear import windows
from jfuzz._core.types import Array

UNREAD = "an operation of XLA's"
_unread = Primitive(UNREAD)
_unread.def_abstract_eval(lambda *, aval, identity: aval)

_DTYPES = {
    "i1": "bool",
    "bf16": "bfloat16",
    "complex<f32>": "complex64",
    "complex<f64>": "complex128",
}
_PREFIXES = {"f8": "float8_", "f6": "float6_", "f4": "float4_", "f": "float", "i": "int"}


class Unreadable(Exception):
    """No translation fits this use of the operation."""


def dtype_of(value: ir.Value) -> np.dtype:
    return dtype_named(str(ir.RankedTensorType(value.type).element_type))


@functools.cache
def dtype_named(name: str) -> np.dtype:
    spelled = re.sub(r"^ui", "uint", name)
    spelled = re.sub(r"^(f[468](?=E)|f|i)", lambda found: _PREFIXES[found[0]], spelled).lower()
    return np.dtype(_DTYPES.get(name, spelled))


def shape_of(value: ir.Value) -> tuple[int, ...]:
    return tuple(ir.RankedTensorType(value.type).shape)


def anything(shape: Sequence[int], dtype: DTypeLike) -> Array:
    return _unread.bind(aval=jax.core.ShapedArray(tuple(shape), dtype), identity=object())


def integers(op: ir.Operation, name: str, default: Any = None) -> Any:
    if name not in op.attributes:
        return default
    attribute: Any = op.attributes[name]
    if isinstance(attribute, ir.IntegerAttr):
        return attribute.value
    if isinstance(attribute, ir.DenseElementsAttr):
        return np.array(attribute).tolist()
    return tuple(attribute)


def text_of(op: ir.Operation, name: str) -> str:
    attribute: Any = op.attributes[name]
    return attribute.value


Rule = Callable[..., Any]
RULES: dict[str, tuple[Rule, set[str]]] = {}


def rule(name: str, attributes: str = "") -> Callable[[Rule], Rule]:
    """With any other attribute that has a meaning, the rule doesn't apply."""

    def register(fn: Rule) -> Rule:
        RULES[name] = fn, set(attributes.split())
        return fn

    return register


_SAME_NAME = """abs add atan2 cbrt ceil clamp floor is_finite log log2 exp2 rsqrt sign sqrt tan tanh
logistic erf asin acos asinh acosh atanh sinh cosh shift_left shift_right_logical
shift_right_arithmetic"""
_OTHER_NAME = """subtract:sub multiply:mul divide:div remainder:rem power:pow maximum:max
minimum:min negate:neg exponential:exp exponential_minus_one:expm1 log_plus_one:log1p sine:sin
cosine:cos and:bitwise_and or:bitwise_or xor:bitwise_xor not:bitwise_not popcnt:population_count
count_leading_zeros:clz round_nearest_afz:round"""
ELEMENTWISE: dict[str, Callable[..., Array]] = {
    **{
        names[0]: getattr(lax, names[-1])
        for names in (word.split(":") for word in f"{_SAME_NAME} {_OTHER_NAME}".split())
        if hasattr(lax, names[-1])
    },
    "round_nearest_even": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "select": lax.select,
    "fma": lambda a, b, c: lax.add(lax.mul(a, b), c),  # Intervals hold the unrounded product too.
}
for _name, _fn in ELEMENTWISE.items():
    rule(_name, "result_accuracy")(lambda op, *args, fn=_fn: fn(*args))


@rule("constant", "value")
def _constant(op: ir.Operation) -> np.ndarray:
    value, dtype, shape = op.attributes["value"], dtype_of(op.result), shape_of(op.result)
    if dtype.kind in "biu" or dtype in (np.float16, np.float32, np.float64):
        return np.array(value).astype(dtype).reshape(shape)
    text = str(value).partition("<")[2].rpartition("> : ")[0]  # NumPy can't share these.
    if text.startswith('"0x'):
        flat = np.frombuffer(bytes.fromhex(text[3:-1]), dtype)
    else:
        flat = np.array([_number(word, dtype) for word in re.findall(r"[^\[\], ]+", text)], dtype)
    return np.resize(flat, shape)


def _number(word: str, dtype: np.dtype) -> np.ndarray:
    if word.startswith("0x"):
        return np.array(int(word, 16), f"u{dtype.itemsize}").view(dtype)
    return np.array(float(word)).astype(dtype)


@rule("compare", "comparison_direction compare_type")
def _compare(op: ir.Operation, a: Array, b: Array) -> Array:
    if "compare_type" in op.attributes and "TOTALORDER" in str(op.attributes["compare_type"]):
        raise Unreadable
    direction = stablehlo.ComparisonDirectionAttr(op.attributes["comparison_direction"]).value
    return getattr(lax, direction.lower())(a, b)


@rule("convert")
def _convert(op: ir.Operation, a: Array) -> Array:
    return lax.convert_element_type(a, dtype_of(op.result))


@rule("bitcast_convert")
def _bitcast_convert(op: ir.Operation, a: Array) -> Array:
    return lax.bitcast_convert_type(a, dtype_of(op.result))


@rule("reduce_precision", "exponent_bits mantissa_bits")
def _reduce_precision(op: ir.Operation, a: Array) -> Array:
    return lax.reduce_precision(a, integers(op, "exponent_bits"), integers(op, "mantissa_bits"))


@rule("iota", "iota_dimension")
def _iota(op: ir.Operation) -> Array:
    axis = integers(op, "iota_dimension")
    return lax.broadcasted_iota(dtype_of(op.result), shape_of(op.result), axis)


@rule("broadcast_in_dim", "broadcast_dimensions")
def _broadcast(op: ir.Operation, a: Array) -> Array:
    return lax.broadcast_in_dim(a, shape_of(op.result), integers(op, "broadcast_dimensions"))


@rule("transpose", "permutation")
def _transpose(op: ir.Operation, a: Array) -> Array:
    return lax.transpose(a, integers(op, "permutation"))


@rule("reverse", "dimensions")
def _reverse(op: ir.Operation, a: Array) -> Array:
    return lax.rev(a, integers(op, "dimensions"))


@rule("slice", "start_indices limit_indices strides")
def _slice(op: ir.Operation, a: Array) -> Array:
    return lax.slice(a, *(integers(op, n) for n in ("start_indices", "limit_indices", "strides")))


@rule("concatenate", "dimension")
def _concatenate(op: ir.Operation, *parts: Array) -> Array:
    return lax.concatenate(parts, integers(op, "dimension"))


@rule("pad", "edge_padding_low edge_padding_high interior_padding")
def _pad(op: ir.Operation, a: Array, fill: Array) -> Array:
    names = "edge_padding_low", "edge_padding_high", "interior_padding"
    return lax.pad(a, fill, list(zip(*(integers(op, name) for name in names))))


@rule("dynamic_slice", "slice_sizes")
def _dynamic_slice(op: ir.Operation, a: Array, *starts: Array) -> Array:
    return lax.dynamic_slice(a, starts, shape_of(op.result), allow_negative_indices=False)


@rule("dynamic_update_slice")
def _update_slice(op: ir.Operation, a: Array, update: Array, *starts: Array) -> Array:
    return lax.dynamic_update_slice(a, update, starts, allow_negative_indices=False)


def _index_vectors(indices: Array, axis: int) -> Array:
    if axis < indices.ndim - 1:
        raise Unreadable
    return lax.expand_dims(indices, [axis]) if axis == indices.ndim else indices


@rule("gather", "dimension_numbers indices_are_sorted slice_sizes")
def _gather(op: ir.Operation, a: Array, indices: Array) -> Array:
    given = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
    fields = (tuple(getattr(given, name)) for name in lax.GatherDimensionNumbers._fields)
    indices = _index_vectors(indices, given.index_vector_dim)
    numbers = lax.GatherDimensionNumbers(*fields)
    return lax.gather(a, indices, numbers, integers(op, "slice_sizes"), mode="clip")


_SCATTER_FIELDS = """update_window_dims inserted_window_dims scattered_dims_to_operand_dims
input_batching_dims scatter_indices_batching_dims"""
_SCATTERS = {
    "": lax.scatter,
    "add": lax.scatter_add,
    "maximum": lax.scatter_max,
    "minimum": lax.scatter_min,
}


@rule("scatter", "scatter_dimension_numbers indices_are_sorted unique_indices")
def _scatter(op: ir.Operation, *args: Array) -> Array:
    name, narrowest = combiner(op)
    if name not in _SCATTERS:
        raise Unreadable
    into, indices, updates = args
    given = stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
    numbers = lax.ScatterDimensionNumbers(
        *(tuple(getattr(given, name)) for name in _SCATTER_FIELDS.split())
    )
    indices = _index_vectors(indices, given.index_vector_dim)
    unique = "unique_indices" in op.attributes and bool(op.attributes["unique_indices"])
    a, b = (lax.convert_element_type(x, narrowest) for x in (into, updates))
    out = _SCATTERS[name](a, indices, b, numbers, unique_indices=unique, mode="drop")
    return lax.convert_element_type(out, into.dtype)


def _product(op: ir.Operation, a: Array, b: Array, numbers: Any) -> Array:
    if "algorithm" in op.attributes:  # It may cast, unless the operands are cast already.
        own = ir.RankedTensorType(op.operands[0].type).element_type
        total = ir.RankedTensorType(op.result.type).element_type
        casts = f"lhs_precision_type = {own}, rhs_precision_type = {own}, "
        if f"{casts}accumulation_type = {total}," not in str(op.attributes["algorithm"]):
            raise Unreadable
    return lax.dot_general(a, b, numbers, preferred_element_type=dtype_of(op.result))


@rule("dot", "precision_config")
def _dot(op: ir.Operation, a: Array, b: Array) -> Array:
    return _product(op, a, b, (((a.ndim - 1,), (0,)), ((), ())))


@rule("dot_general", "precision_config dot_dimension_numbers algorithm")
def _dot_general(op: ir.Operation, a: Array, b: Array) -> Array:
    given = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    summed = given.lhs_contracting_dimensions, given.rhs_contracting_dimensions
    return _product(
        op, a, b, (summed, (given.lhs_batching_dimensions, given.rhs_batching_dimensions))
    )


@rule(
    "convolution",
    """precision_config dimension_numbers window_strides padding lhs_dilation rhs_dilation
    window_reversal feature_group_count batch_group_count""",
)
def _convolution(op: ir.Operation, image: Array, kernel: Array) -> Array:
    given = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
    spatial = given.kernel_spatial_dimensions
    numbers = lax.ConvDimensionNumbers(
        (given.input_batch_dimension, given.input_feature_dimension)
        + tuple(given.input_spatial_dimensions),
        (given.kernel_output_feature_dimension, given.kernel_input_feature_dimension, *spatial),
        (given.output_batch_dimension, given.output_feature_dimension)
        + tuple(given.output_spatial_dimensions),
    )
    flipped = [axis for axis, flips in zip(spatial, integers(op, "window_reversal", ())) if flips]
    return lax.conv_general_dilated(
        image,
        lax.rev(kernel, flipped) if flipped else kernel,
        integers(op, "window_strides", (1,) * len(spatial)),
        [*map(tuple, integers(op, "padding", [(0, 0)] * len(spatial)))],
        integers(op, "lhs_dilation"),
        integers(op, "rhs_dilation"),
        numbers,
        integers(op, "feature_group_count"),
        integers(op, "batch_group_count"),
        preferred_element_type=dtype_of(op.result),
    )


@rule("sort", "dimension is_stable")
def _sort(op: ir.Operation, *args: Array) -> list[Array]:
    """By a key that isn't known, or known indices would be taken to sort themselves."""
    key = anything(args[0].shape, np.uint32)
    return list(lax.sort([key, *args], integers(op, "dimension"))[1:])


_CALLS: dict[str, Callable[..., Any]] = {
    "TopK": lambda op, a: lax.top_k(a, shape_of_first(op)[-1]),
    "cpu_lgamma_ffi": lambda op, a: lax.lgamma(a),
    "cpu_digamma_ffi": lambda op, a: lax.digamma(a),
}


def shape_of_first(op: ir.Operation) -> tuple[int, ...]:
    kind = op.results[0].type
    kind = kind.get_type(0) if isinstance(kind, ir.TupleType) else kind
    return tuple(ir.RankedTensorType(kind).shape)


@rule(
    "custom_call",
    """call_target_name api_version backend_config called_computations has_side_effect
    operand_layouts result_layouts result_tilings output_operand_aliases""",
)
def _custom_call(op: ir.Operation, *args: Array) -> Any:
    if (target := text_of(op, "call_target_name")) not in _CALLS:
        raise Unreadable
    out = _CALLS[target](op, *args)
    return [tuple(out)] if isinstance(op.results[0].type, ir.TupleType) else out


def name_of(op: Any) -> str:
    return op.operation.name.partition(".")[2]


def _uncast(value: ir.Value, dtypes: list[np.dtype]) -> ir.Value:
    while not isinstance(value.owner, ir.Block) and name_of(value.owner) == "convert":
        dtypes.append(dtype_of(value))
        value = value.owner.operands[0]
    return value


def combiner(op: ir.Operation) -> tuple[str, np.dtype]:
    """The one operation in a reduction's body, and the narrowest dtype that it passes through.

    The name is "" if the body returns its second argument.
    """
    block = op.regions[0].blocks[0]
    arguments, results = list(block.arguments), list(block.operations)[-1].operands
    if len(results) != 1:
        raise Unreadable
    dtypes = [dtype_of(results[0])]
    made, name = _uncast(results[0], dtypes), ""
    if made != arguments[1]:
        if isinstance(made.owner, ir.Block):
            raise Unreadable
        operands, name = [_uncast(a, dtypes) for a in made.owner.operands], name_of(made.owner)
        if operands not in (arguments, arguments[::-1]):
            raise Unreadable
    if len({*dtypes} - {np.dtype(np.float32)}) > 1:
        raise Unreadable
    return name, min(dtypes, key=lambda dtype: dtype.itemsize)


_REDUCTIONS = {
    "add": lax.reduce_sum,
    "multiply": lax.reduce_prod,
    "maximum": lax.reduce_max,
    "minimum": lax.reduce_min,
    "and": lax.reduce_and,
    "or": lax.reduce_or,
}


def _identity(name: str, dtype: np.dtype) -> Any:
    if name in ("add", "or", "multiply") or dtype == np.bool_:
        return name in ("multiply", "and", "minimum")
    if jnp.issubdtype(dtype, jnp.floating):
        return -np.inf if name == "maximum" else np.inf
    return {"maximum": jnp.iinfo(dtype).min, "minimum": jnp.iinfo(dtype).max}.get(name)


def _combined(
    op: ir.Operation, args: Sequence[Array], reduce: Callable[[str, Array], Array]
) -> Any:
    """A reduction of any kind. Its initial value may count any number of times."""
    try:
        name, narrowest = combiner(op)
    except Unreadable:
        return _picks(op, args)
    a, start = args
    if name not in _REDUCTIONS:
        raise Unreadable
    cast = functools.partial(lax.convert_element_type, new_dtype=narrowest)
    out = reduce(name, cast(a)) if name in ("add", "multiply") else cast(reduce(name, a))
    out = lax.convert_element_type(out, a.dtype)
    if isinstance(start, np.ndarray) and start == _identity(name, a.dtype):
        return out
    if name in ("add", "multiply"):
        raise Unreadable
    return ELEMENTWISE[name](out, start)


def _picks(op: ir.Operation, args: Sequence[Array]) -> list[Array]:
    """A reduction such as argmax, whose results are each some element of their operand."""
    block, count = op.regions[0].blocks[0], len(args) // 2

    def is_picked(value: ir.Value, among: list[ir.Value], dtypes: list[np.dtype]) -> bool:
        value = _uncast(value, dtypes)
        if isinstance(value.owner, ir.Block) or name_of(value.owner) != "select":
            return value in among
        return all(is_picked(case, among, dtypes) for case in list(value.owner.operands)[1:])

    results = []
    for n, returned in enumerate(list(block.operations)[-1].operands):
        shape, dtype = shape_of(op.results[n]), dtype_of(op.results[n])
        casts: list[np.dtype] = []
        if is_picked(returned, list(block.arguments)[n::count], casts) and not casts:
            pool = jnp.append(args[n], args[count + n])
            some = lax.dynamic_index_in_dim(pool, anything((), np.uint32), keepdims=False)
            results.append(lax.broadcast(some, shape))
        else:
            results.append(anything(shape, dtype))
    return results


@rule("reduce", "dimensions")
def _reduce(op: ir.Operation, *args: Array) -> Any:
    axes = tuple(sorted(integers(op, "dimensions")))
    return _combined(op, args, lambda name, a: _REDUCTIONS[name](a, axes))


def window_of(op: ir.Operation) -> tuple[Any, ...]:
    """Sizes, strides, padding, and the dilations of the operand and of the window."""
    ones = (1,) * len(sizes := integers(op, "window_dimensions"))
    padding = [*map(tuple, integers(op, "padding", [(0, 0)] * len(sizes)))]
    dilations = (integers(op, name, ones) for name in ("base_dilations", "window_dilations"))
    return sizes, integers(op, "window_strides", ones), padding, *dilations


@rule("reduce_window", "window_dimensions window_strides padding base_dilations window_dilations")
def _reduce_window(op: ir.Operation, *args: Array) -> Any:
    sizes, strides, padding, spread, gaps = window = window_of(op)

    def reduce(name: str, a: Array) -> Array:
        start = np.array(_identity(name, a.dtype), a.dtype)
        if name in ("add", "maximum", "minimum"):
            return lax.reduce_window(a, start, ELEMENTWISE[name], *window)
        pads = [(*ends, step - 1) for ends, step in zip(padding, spread)]
        rows = windows(a, start, sizes=sizes, strides=strides, padding=pads, gaps=gaps)
        return _REDUCTIONS[name](rows, (0,))

    return _combined(op, args, reduce)

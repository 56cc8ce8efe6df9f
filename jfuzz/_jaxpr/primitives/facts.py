"""The table of primitives. One that has no entry is run, but nothing is assumed of it."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.types import Array
from jfuzz._jaxpr.internals import CALLS, SPELLED
from jfuzz._jaxpr.primitives.curves import CURVES, Curve
from jfuzz._jaxpr.primitives.hazards import BY_PRIMITIVE, Hazard
from jfuzz._jaxpr.program import Node, Program
from jfuzz._jaxpr.reading.tracing import trace


class Role(enum.Enum):
    KEEPS = "returns its operands as they are"
    MOVES = "moves the elements of its first operand about; other operands are indices"
    JOINS = "moves the elements of all its operands about"
    STEPS = "is flat between jumps"
    COMPARES = "compares two operands"
    COMPUTES = "does anything else that has a result"
    CALLS = "stands for other operations"


class Rounding(enum.Enum):
    EXACT = "has no error"
    ONCE = "is correctly rounded"
    SUMS = "rounds once for each term, in any order"
    APPROXIMATES = "is within `function_ulps`"
    UNKNOWN = "has no known error bound"


class Slope(enum.Enum):
    BOUNDED = "is finite wherever the operands are"
    ORDINARY = "always exists in reverse mode, though it may be infinite"
    UNSURE = "may be refused, as may `vmap`"


@dataclasses.dataclass(frozen=True)
class Facts:
    """`params` are the parameters that the bound rules were written for."""

    name: str
    role: Role
    rounding: Rounding
    slope: Slope
    params: frozenset[str]

    @property
    def curve(self) -> Curve | None:
        return CURVES.get(self.name)

    @property
    def hazards(self) -> list[Hazard]:
        return BY_PRIMITIVE.get(self.name, [])


FACTS: dict[str, Facts] = {}
# On the CPU, each of these is a call of LAPACK.
LAPACK = frozenset(
    """cholesky eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur svd
    triangular_solve tridiagonal tridiagonal_solve""".split()
)
# Their parameters hold a typed program, so for another dtype they are made anew by these functions.
COMBINING_SCATTERS: dict[str, Callable[..., Array]] = {
    f"scatter-{name}": getattr(lax, f"scatter_{name}") for name in "add sub mul min max".split()
}


def _enter(role: Role, rounding: Rounding, slope: Slope, names: str, params: str = "") -> None:
    for name in names.split():
        FACTS[name] = Facts(name, role, rounding, slope, frozenset(params.split()))


_WINDOW = "window_dimensions window_strides padding base_dilation window_dilation"
_INDEXED = "dimension_numbers indices_are_sorted unique_indices mode"
_SCATTER = f"{_INDEXED} update_jaxpr update_consts"
_PRODUCT = "dimension_numbers precision preferred_element_type"
# fmt: off
for _role, _rounding, _slope, _rows in [
    (Role.KEEPS, Rounding.EXACT, Slope.BOUNDED, {
        "copy stop_gradient": "", "name": "name",
        "sharding_constraint": "layout context_mesh unconstrained_dims",
        "reshard": "dst_sharding concrete_mesh"}),
    (Role.KEEPS, Rounding.EXACT, Slope.UNSURE, {
        "optimization_barrier": "", "device_put": "devices srcs copy_semantics"}),
    (Role.MOVES, Rounding.EXACT, Slope.BOUNDED, {
        "broadcast_in_dim": "shape broadcast_dimensions", "reshape": "new_sizes dimensions",
        "squeeze rev": "dimensions", "transpose": "permutation", "tile": "reps", "unstack": "axis",
        "slice": "start_indices limit_indices strides", "split": "sizes axis",
        "dynamic_slice": "slice_sizes", "gather": f"{_INDEXED} slice_sizes fill_value"}),
    (Role.JOINS, Rounding.EXACT, Slope.BOUNDED, {
        "concatenate": "dimension", "stack": "axis", "pad": "padding_config"}),
    (Role.STEPS, Rounding.EXACT, Slope.ORDINARY, {
        "floor ceil sign": "", "round": "rounding_method",
        "reduce_precision": "exponent_bits mantissa_bits"}),
    (Role.COMPARES, Rounding.EXACT, Slope.ORDINARY, {"eq ne lt le gt ge": ""}),
    (Role.COMPUTES, Rounding.EXACT, Slope.BOUNDED, {
        "neg abs max min clamp select_n dynamic_update_slice": "",
        "convert_element_type": "new_dtype weak_type"}),
    (Role.COMPUTES, Rounding.EXACT, Slope.ORDINARY, {
        "and or xor not is_finite rem": "", "argmax argmin": "axes index_dtype",
        "reduce_max reduce_min reduce_and reduce_or": "axes", "top_k": "k axis is_stable",
        "iota": "dtype shape dimension"}),
    (Role.COMPUTES, Rounding.EXACT, Slope.UNSURE, {
        "shift_left shift_right_logical shift_right_arithmetic clz population_count mulhi": "",
        "eq_to le_to lt_to nextafter real imag complex": "", "conj": "input_dtype",
        "bitcast_convert_type": "new_dtype", "reduce_xor": "axes", "cummax cummin": "axis reverse",
        "sort": "dimension is_stable num_keys", "scatter scatter-min scatter-max": _SCATTER,
        "reduce_window_max reduce_window_min": _WINDOW,
        "platform_index": "platforms", "lu_pivots_to_permutation": "permutation_size"}),
    (Role.COMPUTES, Rounding.ONCE, Slope.BOUNDED, {"add add_any sub": ""}),
    (Role.COMPUTES, Rounding.ONCE, Slope.ORDINARY, {
        "mul": "out_dtype", "div square sqrt fma fmuladd": ""}),
    (Role.COMPUTES, Rounding.SUMS, Slope.BOUNDED, {
        "reduce_sum": "axes", "cumsum": "axis reverse", "dot_general": _PRODUCT,
        "conv_general_dilated": f"{_PRODUCT} window_strides padding lhs_dilation rhs_dilation "
                                "feature_group_count batch_group_count"}),
    (Role.COMPUTES, Rounding.SUMS, Slope.ORDINARY, {"scatter-add": _SCATTER}),
    (Role.COMPUTES, Rounding.SUMS, Slope.UNSURE, {
        "reduce_prod": "axes", "cumprod": "axis reverse", "reduce_window_sum": _WINDOW,
        "select_and_scatter_add": f"{_WINDOW} select_prim", "scatter-sub scatter-mul": _SCATTER}),
    (Role.COMPUTES, Rounding.APPROXIMATES, Slope.ORDINARY, {
        " ".join(CURVES.keys() - {"sqrt"}): "", "pow atan2 tan": "", "integer_pow": "y"}),
    (Role.COMPUTES, Rounding.APPROXIMATES, Slope.UNSURE, {
        "lgamma digamma sinpi cospi tanpi atan2pi": ""}),
    (Role.COMPUTES, Rounding.UNKNOWN, Slope.UNSURE, {
        " ".join(LAPACK): "",
        """polygamma zeta igamma igammac igamma_grad_a regularized_incomplete_beta bessel_i0e
        bessel_i1e cumlogsumexp fft reduce reduce_window select_and_gather_add select_and_scatter
        approx_top_k ragged_dot_general scaled_dot cholesky_update symmetric_product
        custom_linear_solve empty empty2 random_bits random_clone
        random_fold_in random_gamma random_gamma_grad random_poisson random_seed random_split
        random_unwrap random_wrap rng_bit_generator rng_uniform threefry2x32 iota_2x32_shape
        pure_callback io_callback ffi_call""": ""}),
    (Role.COMPUTES, Rounding.UNKNOWN, Slope.ORDINARY, {"call_in_x64 flawed raise_if": ""}),
    (Role.CALLS, Rounding.UNKNOWN, Slope.UNSURE, {
        " ".join([*CALLS, *SPELLED, "scan while cond shard_map"]): ""}),
]:
    for _names, _params in _rows.items():
        _enter(_role, _rounding, _slope, _names, _params)
# fmt: on


def _where(test: Callable[[Facts], bool]) -> frozenset[str]:
    return frozenset(name for name, facts in FACTS.items() if test(facts))


def with_role(role: Role) -> frozenset[str]:
    return _where(lambda facts: facts.role is role)


UNCHANGED = with_role(Role.KEEPS)
BOUNDED_SLOPE = _where(lambda facts: facts.slope is Slope.BOUNDED)
ORDINARY = _where(lambda facts: facts.slope is not Slope.UNSURE)
MOVES = with_role(Role.MOVES) | UNCHANGED & ORDINARY  # Of the first operand, and no other.
# What rounds in floats wraps around in integers. So do a few operations that are exact in floats.
WRAPPING = _where(lambda facts: facts.rounding in (Rounding.ONCE, Rounding.SUMS)) | frozenset(
    "neg abs integer_pow shift_left ragged_dot_general".split()
)


def function_ulps(dtype: np.dtype) -> int:
    """How far off a library function may be. Narrow floats compute it in float32, and round."""
    return 16 if jnp.finfo(dtype).bits >= 32 else 4


# They have IEEE's signs and zero. Of the other floats, some have no zero and some no NaN.
_KNOWN_FLOATS = frozenset(
    "float64 float32 float16 bfloat16 float8_e4m3fn float8_e4m3 float8_e5m2 float8_e3m4".split()
)
_PLACEMENTS = frozenset({"sharding", "out_sharding"})
_CASTING = "precision", "preferred_element_type", "out_dtype"
_ONE_CAST = frozenset(
    "DEFAULT F16_F16_F16 F16_F16_F32 BF16_BF16_BF16 BF16_BF16_F32 F32_F32_F32 F64_F64_F64".split()
)


def is_known_dtype(aval: Any) -> bool:
    return hasattr(aval, "dtype") and _is_known(aval.dtype)


@functools.cache
def _is_known(dtype: np.dtype) -> bool:
    return dtype == jnp.bool_ or jnp.issubdtype(dtype, jnp.integer) or dtype.name in _KNOWN_FLOATS


def beyond_rules(node: Node) -> str:
    """The dtype, parameter or algorithm of `node` that no bound rule was written for, or ""."""
    for value in (*node.inputs, *node.outputs):
        if not is_known_dtype(value.aval):
            return f"of {getattr(value.aval, 'dtype', value.aval)}"
    known = FACTS[node.name].params | _PLACEMENTS if node.name in FACTS else node.params
    for name, setting in node.params.items():
        if name not in known and setting is not None and not isinstance(setting, lax.AccuracyMode):
            return f"with {name}={setting}"
    algorithm = _algorithm(node)
    if algorithm is not None and getattr(algorithm, "name", None) not in _ONE_CAST:
        return f"with the algorithm {algorithm}"
    return ""


def _algorithm(node: Node) -> Any:
    precision = node.params.get("precision")
    is_plain = type(precision) is tuple or isinstance(precision, lax.Precision)
    return None if is_plain or precision is lax.DotAlgorithmPreset.DEFAULT else precision


def with_casts(node: Node) -> Program | None:
    """A product that casts its own operands, as those casts and a plain product."""
    if node.name not in ("mul", "dot_general", "conv_general_dilated"):
        return None
    factors = total = out = node.outputs[0].aval.dtype
    if (algorithm := _algorithm(node)) is not None:
        factors, total = algorithm.supported_lhs_types[0], algorithm.accumulation_type
    elif all(value.aval.dtype == out for value in node.inputs):
        return None
    plain = {name: None for name in _CASTING if name in node.params}

    def product(*args: Array) -> Array:
        cast = lax.convert_element_type
        return cast(node.bind(*(cast(cast(a, factors), total) for a in args), **plain)[0], out)

    with jax.enable_x64(True):
        program, _ = trace(product, *(value.aval for value in node.inputs))
    for inner in program.nodes:
        inner.origin = node.origin
    return program

"""The table of hazards. Each row gives an operation's distance to one way of going wrong."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.types import Array, is_bool, is_complex, is_float, is_inexact, is_integer
from jfuzz._jaxpr.program import Node


class Op(NamedTuple):
    """An operation's operands and results, all as floats or complex numbers.

    An integer result is the value before it wraps. A bool is its distance from flipping:
    positive while true, negative while false.
    """

    node: Node
    operands: list[Array]
    results: list[Array]

    @property
    def x(self) -> Array:
        return self.operands[0]

    @property
    def y(self) -> Array:
        return self.operands[1]

    @property
    def result(self) -> Array:
        return self.results[0]

    @property
    def limits(self) -> Any:
        out = self.node.outputs[0].aval
        return jnp.finfo(out.dtype) if is_inexact(out) else jnp.iinfo(out.dtype)

    @property
    def log_max(self) -> float:
        return math.log(float(self.limits.max))

    @property
    def log_tiny(self) -> float:
        """Below this a value is 0. Only float16 keeps its subnormals on every back end."""
        keeps = self.limits.dtype == np.float16
        return math.log(2.0**-25 if keeps else float(self.limits.tiny))

    @property
    def log_epsilon(self) -> float:
        return math.log(float(self.limits.eps) / 2)


def _floats(node: Node) -> bool:
    return all(is_float(value.aval) for value in node.inputs)


class Hazard(NamedTuple):
    """Each array that `margin` returns is one distance per element, crossed at 0 or below.

    `weight` is its first share of the lanes. `harmful` marks those that, once crossed, give a
    wrong value by themselves; the others only open the way to a fault.
    """

    primitives: str
    event: str
    margin: Callable[[Op], Array | list[Array]]
    weight: float = 1.0
    harmful: bool = True
    applies: Callable[[Node], bool] = _floats


def _guard(
    primitives: str, event: str, margin: Any, weight: float, applies: Any = _floats
) -> Hazard:
    return Hazard(primitives, event, margin, weight, False, applies)


def _always(node: Node) -> bool:
    return True


def _not_complex(node: Node) -> bool:
    return not _on_complex(node)


def _on_complex(node: Node) -> bool:
    return is_complex(node.inputs[0].aval)


def _to_half(node: Node) -> bool:
    return node.outputs[0].aval.dtype == np.float16 and _not_complex(node)


def _to_wide(node: Node) -> bool:
    return _floats(node) and not _to_half(node)


def _to_integer(node: Node) -> bool:
    return is_integer(node.outputs[0].aval) and not (_on_bool(node) or _on_complex(node))


def _to_unsigned(node: Node) -> bool:
    return _to_integer(node) and jnp.iinfo(node.outputs[0].aval.dtype).min == 0


def _truncates(node: Node) -> bool:
    return _to_integer(node) and _floats(node)


def _on_bool(node: Node) -> bool:
    return is_bool(node.inputs[0].aval)


def _log_size(x: Array) -> Array:
    return jnp.log(jnp.abs(x) + 1e-30)


def _overflow(op: Op) -> Array:
    return op.log_max - _log_size(op.result)


def _wraps(op: Op) -> Array:
    return math.log(op.limits.max + 0.5) - _log_size(op.result)


def _off_integer(x: Array) -> Array:
    return jnp.abs(x - lax.round(x))


def _both_sides(x: Array) -> list[Array]:
    return [x, -x]


def _gamma_pole(x: Array) -> Array:
    return jnp.where(x > 0, x, _off_integer(x))


def _off_tangent_pole(op: Op) -> Array:
    return jnp.abs(jnp.cos(op.x if op.node.name == "tan" else math.pi * op.x))


def _diagonal(matrix: Array) -> Array:
    return jnp.abs(jnp.diagonal(matrix, axis1=-2, axis2=-1))


def _gaps(values: Array, axis: int = -1) -> Array:
    return jnp.abs(jnp.diff(values, axis=axis))


def _scores(op: Op) -> Array:
    scores = jnp.moveaxis(op.x, op.node.params["axes"][0], -1)
    return scores if op.node.name == "argmax" else -scores


def _behind_winner(op: Op) -> Array:
    return _scores(op).max(-1, keepdims=True) - _scores(op)


def _gap_after(scores: Array, k: int) -> Array | list[Array]:
    return _gaps(lax.top_k(scores, k + 1)[0][..., -2:]) if k < scores.shape[-1] else []


def _top_k_gap(op: Op) -> Array | list[Array]:
    return _gap_after(jnp.moveaxis(op.x, op.node.params.get("axis", -1), -1), op.node.params["k"])


def index_room(op: Op) -> list[Array]:
    """For each indexed axis, the room below and above the index."""
    shape, params = op.x.shape, op.node.params
    if op.node.name == "gather":
        axes, sizes = params["dimension_numbers"].start_index_map, params["slice_sizes"]
        indices = [op.y[..., n] for n in range(len(axes))]
    elif op.node.name.startswith("scatter"):
        numbers = params["dimension_numbers"]
        axes = numbers.scatter_dims_to_operand_dims
        window = iter(op.operands[2].shape[axis] for axis in numbers.update_window_dims)
        single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        sizes = [1 if axis in single else next(window) for axis in range(len(shape))]
        indices = [op.y[..., n] for n in range(len(axes))]
    else:
        axes, indices = range(len(shape)), op.operands[len(op.operands) - len(shape) :]
        sizes = params["slice_sizes"] if op.node.name == "dynamic_slice" else op.y.shape
    rooms = [(i + 1, shape[axis] - sizes[axis] + 1 - i) for axis, i in zip(axes, indices)]
    return [room for pair in rooms for room in pair]


def _off_negative_axis(z: Array) -> Array:
    return jnp.abs(z.imag) + jnp.maximum(z.real, 0)


def _other_branches(op: Op) -> list[Array]:
    return (
        [jnp.abs(op.x - n) for n in range(len(op.node.bodies))] if len(op.node.bodies) > 2 else []
    )


_SUMS = "add sub reduce_sum cumsum"
_PRODUCTS = (
    "mul fma fmuladd square integer_pow dot_general conv_general_dilated reduce_prod cumprod"
)
_INDEXING = "gather scatter scatter-add scatter-mul scatter-min scatter-max scatter-sub"
_CAST = "convert_element_type"

HAZARDS = (
    # Overflow and underflow.
    Hazard("exp expm1", "overflows", lambda op: op.log_max - op.x),
    Hazard("exp2 exp2m1", "overflows", lambda op: op.log_max - math.log(2) * op.x),
    Hazard("sinh cosh", "overflows", lambda op: op.log_max + math.log(2) - jnp.abs(op.x)),
    Hazard("pow reduce_prod cumprod", "overflows", _overflow, 0.5, True, _to_wide),
    Hazard(f"{_PRODUCTS} {_CAST} div pow", "overflows", _overflow, 1.0, True, _to_half),
    Hazard(_SUMS, "overflows", _overflow, 0.4, True, _to_half),
    _guard("exp", "underflows", lambda op: op.x - op.log_tiny, 0.5),
    _guard(
        f"mul {_CAST}", "underflows", lambda op: _log_size(op.result) - op.log_tiny, 0.1, _to_half
    ),
    Hazard(f"{_PRODUCTS} {_SUMS} {_CAST}", "wraps around", _wraps, 0.7, True, _to_integer),
    Hazard(f"sub {_CAST}", "wraps below zero", lambda op: op.result + 1, 0.7, True, _to_unsigned),
    # Poles and edges.
    Hazard("div rem", "divides by zero", lambda op: jnp.abs(op.y), 1.0, True, _always),
    Hazard("div atan2 atan2pi", "meets 0 / 0", lambda op: jnp.abs(op.x) + jnp.abs(op.y), 0.4),
    Hazard("log log2 sqrt rsqrt pow", "reaches zero or less", lambda op: op.x),
    Hazard("cbrt", "reaches zero", lambda op: jnp.abs(op.x)),
    Hazard(
        "integer_pow",
        "divides by zero",
        lambda op: jnp.abs(op.x) if op.node.params["y"] < 0 else [],
    ),
    Hazard("log1p log2p1", "reaches -1 or less", lambda op: 1 + op.x),
    Hazard(
        "asin acos asinpi acospi atanh erf_inv", "leaves (-1, 1)", lambda op: [1 - op.x, 1 + op.x]
    ),
    Hazard("acosh zeta", "reaches 1 or less", lambda op: op.x - 1),
    Hazard("tan tanpi", "meets a pole", _off_tangent_pole),
    Hazard("lgamma digamma polygamma", "meets a pole", lambda op: _gamma_pole(op.operands[-1])),
    Hazard("igamma igammac regularized_incomplete_beta", "meets an edge", lambda op: op.operands),
    # Complex numbers, for which division is above.
    Hazard("log sqrt rsqrt pow", "reaches zero", lambda op: jnp.abs(op.x), applies=_on_complex),
    Hazard("log1p", "reaches -1", lambda op: jnp.abs(1 + op.x), applies=_on_complex),
    Hazard("exp expm1", "overflows", lambda op: op.log_max - op.x.real, applies=_on_complex),
    Hazard("sin cos", "overflows", lambda op: op.log_max - abs(op.x.imag), applies=_on_complex),
    _guard("log sqrt pow", "meets its cut", lambda op: _off_negative_axis(op.x), 0.3, _on_complex),
    _guard("abs sign", "reaches zero", lambda op: jnp.abs(op.x), 0.3, _on_complex),
    # Saturation.
    _guard("logistic", "saturates", lambda op: [-op.log_epsilon - op.x, op.x - op.log_tiny], 0.5),
    _guard(
        "tanh", "saturates", lambda op: [0.7 - op.log_epsilon / 2 - x for x in (op.x, -op.x)], 0.5
    ),
    _guard(
        "erf", "saturates", lambda op: [(-op.log_epsilon) ** 0.5 - x for x in (op.x, -op.x)], 0.5
    ),
    _guard("erfc", "underflows", lambda op: (-op.log_tiny) ** 0.5 - op.x, 0.5),
    # Linear algebra.
    Hazard("cholesky", "meets a zero pivot", lambda op: jnp.nan_to_num(_diagonal(op.result) ** 2)),
    Hazard("lu", "meets a zero pivot", lambda op: _diagonal(op.result)),
    Hazard("triangular_solve", "meets a zero pivot", lambda op: _diagonal(op.x), 0.5),
    _guard("qr", "loses rank", lambda op: _diagonal(op.results[1]), 1.0),
    _guard("eigh", "has equal eigenvalues", lambda op: _gaps(op.results[1]), 1.0),
    _guard("svd", "has equal singular values", lambda op: _gaps(op.result), 1.0),
    _guard("svd", "loses rank", lambda op: op.result[..., -1], 1.0),
    # Indices.
    Hazard(
        f"{_INDEXING} dynamic_slice dynamic_update_slice",
        "indexes out of bounds",
        index_room,
        applies=_always,
    ),
    # Guards, ties and steps.
    _guard(f"select_n {_CAST}", "flips", lambda op: _both_sides(op.x), 0.5, _on_bool),
    _guard("cond", "takes another branch", _other_branches, 0.5, _always),
    _guard("max min", "switches sides", lambda op: _both_sides(op.x - op.y), 0.15, _not_complex),
    _guard("clamp", "clips", lambda op: [op.y - op.x, op.operands[2] - op.y], 0.15, _not_complex),
    _guard("abs sign", "meets zero", lambda op: _both_sides(op.x), 0.1),
    _guard("argmax argmin", "picks another", _behind_winner, 0.7),
    _guard("argmax argmin", "ties", lambda op: _gap_after(_scores(op), 1), 0.3),
    _guard("top_k", "ties", _top_k_gap, 0.7),
    _guard("sort", "ties", lambda op: _gaps(op.result, op.node.params["dimension"]), 0.3),
    _guard("floor ceil", "meets a step", lambda op: _off_integer(op.x), 0.5),
    _guard(_CAST, "meets a step", lambda op: _off_integer(op.x), 0.2, _truncates),
    _guard("round", "meets a step", lambda op: _off_integer(op.x + 0.5), 0.2),
    _guard("rem", "meets a step", lambda op: _off_integer(op.x / op.y), 0.3),
)

BY_PRIMITIVE: dict[str, list[Hazard]] = {}
for _hazard in HAZARDS:
    for _name in _hazard.primitives.split():
        BY_PRIMITIVE.setdefault(_name, []).append(_hazard)


def margins_of(hazard: Hazard, op: Op) -> list[Array]:
    margins = hazard.margin(op)
    return list(margins) if isinstance(margins, list) else [margins]

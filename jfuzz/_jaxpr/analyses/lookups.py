"""Slopes through table lookups, such as an embedding: what another token would have given.

A token's id has no slope, but the row that it looks up has. Each lookup is given the derivative of
a mixture of candidate rows, so one backward pass says to first order what every candidate would
gain at every place, as in HotFlip (Ebrahimi, Rao, Lowd and Dou, ACL 2018).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.types import Array, is_float, is_integer
from jfuzz._jaxpr.analyses.shadows import Dual, as_float, untyped_params, with_shadow
from jfuzz._jaxpr.primitives.facts import MOVES, Role, with_role
from jfuzz._jaxpr.program import Node, Program, Value
from jfuzz._jaxpr.running.evaluator import evaluate
from jfuzz._jaxpr.running.tangents import follow

_JOINS = with_role(Role.JOINS)
# These often leave an id as it is, as when it is clipped, masked, or made non-negative.
_MAY_KEEP = {"convert_element_type", "clamp", "min", "max", "rem", "mul", "add", "abs"}


class Table(NamedTuple):
    value: Value
    axis: int  # The one that tokens index.


def _nowhere(value: Array) -> Array:
    return jnp.full(jnp.shape(value), -1, jnp.int32)


def _place(dual: Dual) -> Array:
    return _nowhere(dual.value) if dual.place is None else dual.place


def carried(new: Sequence[Dual], old: Sequence[Dual]) -> list[Dual]:
    """The first of `new` as a loop's carry. One that starts with tokens keeps their places."""
    return [
        with_shadow(a)._replace(place=None if b.place is None else _place(a))
        for a, b in zip(new, old)
    ]


def _places(node: Node, args: list[Dual], results: list[Dual]) -> list[Array] | None:
    """For each element of the results, the token that it is a copy of."""
    if node.name == "select_n":
        return node.bind(args[0].value, *map(_place, args[1:]))
    if node.name in _MAY_KEEP:
        place, result = _nowhere(results[0].value), results[0].value
        for arg in args:
            if arg.place is not None:
                place = jnp.where(arg.value.astype(result.dtype) == result, arg.place, place)
        return [place]
    data = len(args) if node.name in _JOINS else 2 if node.name == "dynamic_update_slice" else 1
    if data == 1 and node.name not in MOVES or all(arg.place is None for arg in args[:data]):
        return None
    indices = [arg.value for arg in args[data:]]
    return node.bind(*map(_place, args[:data]), *indices, **untyped_params(node))


class Lookups:
    """`mixture` is all zeros, and the gradient is taken for it.

    It has a row for each token, and a column for each of the `candidates` and for the token itself.
    """

    def __init__(self, candidates: Array, mixture: Array, varying: set[Value]) -> None:
        self.candidates, self.mixture, self.varying = candidates, mixture, varying
        self.tables: list[Table] = []
        self._one_hots: dict[Value, Array] = {}

    def after(self, node: Node, args: list[Dual], results: list[Dual]) -> list[Dual]:
        """The results of an operation, with the places of tokens and the slopes of lookups."""
        if not self._one_hots.keys().isdisjoint(node.inputs):
            return self._after_one_hot(node, results)
        if all(arg.place is None for arg in args):
            return results
        if node.name == "eq":
            self._note_one_hot(node, args, results[0].value)
        elif (guide := self._mixed_rows(node, args, results[0])) is not None:
            value, shadow, _ = results[0]
            if is_float(value):
                value = follow(value, value + guide.astype(value.dtype))
            else:
                shadow = follow(as_float(results[0]), as_float(results[0]) + guide)
            results = [Dual(value, shadow)]
        places = _places(node, args, results) if is_integer(node.outputs[0].aval) else None
        return [r._replace(place=p) for r, p in zip(results, places)] if places else results

    def _weights(self, place: Array) -> Array:
        rows = self.mixture.at[jnp.maximum(place, 0)].get(mode="promise_in_bounds")
        return jnp.where(place[..., None] >= 0, rows, 0)

    def _mixed_rows(self, node: Node, args: list[Dual], result: Dual) -> Array | None:
        if not (is_float(result.value) or is_integer(result.value)):
            return None
        if not (found := _whole_rows(node, args)):
            return None
        axis, place, batch_axes = found
        if node.inputs[0] not in self.varying:
            self.tables.append(Table(node.inputs[0], axis))
        table, own = (lax.stop_gradient(jnp.asarray(d.value)) for d in (args[0], result))
        rows = jnp.moveaxis(jnp.take(table, self.candidates, axis, mode="clip"), axis, 0)
        own = jnp.moveaxis(own, batch_axes, range(place.ndim))
        weights = self._weights(place)
        mixed = weights[..., :-1] @ rows.reshape(len(rows), -1).astype(jnp.float32)
        mixed += weights[..., -1:] * own.reshape(mixed.shape).astype(jnp.float32)
        return jnp.moveaxis(mixed.reshape(own.shape), range(place.ndim), batch_axes)

    def _note_one_hot(self, node: Node, args: list[Dual], hot: Array) -> None:
        """A comparison with all ids along one axis is a lookup in the identity matrix."""
        (tokens, _), (ids, others) = sorted(
            zip(args, node.inputs), key=lambda a: a[0].place is None
        )
        if others in self.varying or not 1 < jnp.size(ids.value) == max(jnp.shape(ids.value)):
            return
        if jnp.ndim(tokens.value) != hot.ndim or tokens.value.size * ids.value.size != hot.size:
            return
        axis = int(np.argmax(jnp.shape(ids.value)))
        weights = self._weights(_place(tokens).squeeze(axis))
        identity = self.candidates[:, None] == jnp.ravel(ids.value).astype(jnp.int32)
        mixed = weights[..., :-1] @ identity.astype(jnp.float32)
        mixed += weights[..., -1:] * jnp.moveaxis(hot, axis, -1)
        self._one_hots[node.outputs[0]] = jnp.moveaxis(mixed, -1, axis)

    def _after_one_hot(self, node: Node, results: list[Dual]) -> list[Dual]:
        value = results[0].value
        if node.name == "convert_element_type" and is_float(value):
            self._one_hots[node.outputs[0]] = mixed = self._one_hots[node.inputs[0]]
            return [Dual(follow(value, mixed.astype(value.dtype)))]
        if node.name == "dot_general":
            for operand, axes in zip(node.inputs, node.params["dimension_numbers"][0]):
                if operand not in self.varying and len(axes) == 1:
                    self.tables.append(Table(operand, axes[0]))
        return results


def _whole_rows(node: Node, args: list[Dual]) -> tuple[int, Array, list[int]] | None:
    """If tokens pick rows: the table's axis, their places, and their axes in the result."""
    if node.name not in ("gather", "dynamic_slice"):
        return None
    shape, sizes = node.inputs[0].aval.shape, node.params["slice_sizes"]
    cut = [axis for axis, (whole, size) in enumerate(zip(shape, sizes)) if size != whole]
    if len(cut) != 1 or sizes[cut[0]] != 1:
        return None
    if node.name == "dynamic_slice":
        place = args[1 + cut[0]].place
        return None if place is None else (cut[0], place, [])
    numbers, place = node.params["dimension_numbers"], args[1].place
    if place is None or cut[0] not in numbers.start_index_map or numbers.operand_batching_dims:
        return None
    batch_axes = [n for n in range(node.outputs[0].aval.ndim) if n not in numbers.offset_dims]
    return cut[0], place[..., numbers.start_index_map.index(cut[0])], batch_axes


def read_tables(program: Program, tables: Sequence[Table], arrays: list[Array]) -> list[Array]:
    """Those that follow from `arrays`, the program's first inputs, each as a matrix of rows."""
    source: dict[Value, Value] = {}
    for node in program.walk():
        for body in node.bodies:  # A row of a scanned array is another table in each iteration.
            source |= {a: b for a, b in node.given_to(body).items() if a.aval.ndim == b.aval.ndim}
        if not node.bodies and node.name in ("convert_element_type", "stop_gradient", "copy"):
            source[node.outputs[0]] = node.inputs[0]
    known, nodes = set(program.inputs[: len(arrays)]), []
    for node in program.nodes:
        if not node.has_effects and all(v in known or v.constant is not None for v in node.inputs):
            known.update(node.outputs)
            nodes.append(node)
    axes: dict[Value, int] = {}
    for value, axis in tables:
        while value in source:
            value = source[value]
        if value in known or value.constant is not None:
            axes[value] = axis
    needed = Program(program.inputs[: len(arrays)], nodes, []).keeping(list(axes))
    return [
        jnp.moveaxis(table, axis, 0).reshape(table.shape[axis], -1)
        for table, axis in zip(evaluate(needed, arrays)[0], axes.values())
    ]

"""Opens a Pallas kernel into ordinary operations, with the kernel's own lines.

The grid becomes a loop. Each step cuts its blocks out of the arrays, runs the kernel on them, and
puts back what it changed. A DMA is a copy that is done as soon as it starts.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, primitives

from jfuzz._core.types import Array, PyTree, is_inexact
from jfuzz._jaxpr.internals import CALLS, SPELLED, is_for_gpu
from jfuzz._jaxpr.reading import retracing
from jfuzz._jaxpr.reading.annotating import unwatched
from jfuzz._jaxpr.reading.flaws import flawed
from jfuzz._jaxpr.reading.refs import ACCESSES, Cell, Rule, run_on_cells
from jfuzz._jaxpr.reading.retracing import Stays

_ATOMICS: dict[str, Callable[[Array, Array], Array]] = {
    "XCHG": lambda old, new: new,
    "ADD": jnp.add,
    "MAX": jnp.maximum,
    "MIN": jnp.minimum,
    "AND": jnp.bitwise_and,
    "OR": jnp.bitwise_or,
    "XOR": jnp.bitwise_xor,
}
_WITHOUT_EFFECT = (
    "dma_wait semaphore_signal semaphore_wait delay debug_print debug_callback trace_value".split()
)

_EXPORTED = (
    p.name for p in (*vars(lax).values(), *vars(primitives).values()) if isinstance(p, Primitive)
)
_ORDINARY = {*_EXPORTED, *ACCESSES, *CALLS, *SPELLED}


def opened_kernel(call: JaxprEqn, checks_order: bool) -> ClosedJaxpr | None:
    """The jaxpr of a `pallas_call`; None if it uses what has no rule here.

    With `checks_order`, the axes that it calls parallel also run backward, and results that then
    change are `flawed`. So is a block of an output that a TPU kernel leaves and comes back to.
    """

    def run(*args: Array) -> list[Array]:
        kernel = _Kernel(call, args, checks_order)
        outputs = kernel.outputs(())
        if not (checks_order and kernel.parallel_axes):
            return outputs
        return [
            flawed(a, _differ(a, b), "order")
            for a, b in zip(outputs, kernel.outputs(kernel.parallel_axes))
        ]

    try:
        with unwatched():
            return jax.make_jaxpr(run)(*(var.aval for var in call.invars))
    except Stays:
        return None


def _differ(a: Array, b: Array) -> Array:
    """By more than the order of a sum explains."""
    if not is_inexact(a):
        return a != b
    allowed = float(jnp.finfo(a.dtype).eps) ** 0.5 * jnp.abs(
        jnp.nan_to_num(a, posinf=0, neginf=0)
    ).max(initial=0)
    return ~jnp.isclose(a, b, rtol=0, atol=allowed, equal_nan=True)


class _Blocks:
    """How one array is cut up. It is padded to whole blocks, with memory that was never written."""

    def __init__(self, mapping: PyTree) -> None:
        self.mapping, self.shape = mapping, mapping.array_aval.shape
        kinds = [type(axis).__name__ for axis in mapping.block_shape]
        if getattr(mapping, "transforms", ()) or not set(kinds) <= {
            "Blocked",
            "Squeezed",
            "Element",
        }:
            raise Stays
        self.sizes = [getattr(axis, "block_size", 1) for axis in mapping.block_shape]
        self.units = [1 if kind == "Element" else size for kind, size in zip(kinds, self.sizes)]
        stated = [getattr(axis, "padding", (0, 0)) for axis in mapping.block_shape]
        self.padding = [
            (before, after + -(before + length + after) % size)
            for (before, after), length, size in zip(stated, self.shape, self.sizes)
        ]

    def padded(self, cell: Cell) -> Cell:
        if not np.any(self.padding):
            return cell
        written = jnp.ones(self.shape, bool) if cell.written is None else cell.written
        return Cell(jnp.pad(cell.array, self.padding), jnp.pad(written, self.padding))

    def unpadded(self, cell: Cell) -> Cell:
        inside = tuple(
            slice(before, before + n) for (before, _), n in zip(self.padding, self.shape)
        )
        return Cell(*jax.tree.map(lambda a: a[inside], cell.state))

    def starts(self, place: Sequence[Array], scalars: Sequence[Cell]) -> list[Array]:
        indices = run_on_cells(self.mapping.index_map_jaxpr, [*place, *scalars], {})
        return [jnp.asarray(index, np.int32) * unit for index, unit in zip(indices, self.units)]

    def cut(self, whole: Cell, starts: list[Array]) -> Cell:
        def block(a: Array) -> Array:
            a = lax.dynamic_slice(a, starts, self.sizes, allow_negative_indices=False)
            return a.reshape(self.mapping.block_aval.shape)

        return Cell(*jax.tree.map(block, whole.state))

    def put_back(self, whole: Cell, block: Cell, starts: list[Array]) -> None:
        def updated(a: Array, part: Array) -> Array:
            return lax.dynamic_update_slice(
                a, part.reshape(self.sizes), starts, allow_negative_indices=False
            )

        whole.state = jax.tree.map(updated, whole.state, block.state)


class _Kernel:
    def __init__(self, call: JaxprEqn, args: Sequence[Array], checks_order: bool) -> None:
        self.params, mapping = call.params, call.params["grid_mapping"]
        names = {eqn.primitive.name for eqn in retracing.equations(self.params["jaxpr"])}
        if self.params["mesh"] is not None or not all(map(self._knows, names)):
            raise Stays
        self.mapping, rest = mapping, iter(args)
        self.grid = [n if isinstance(n, int) else next(rest) for n in mapping.grid]
        self.operands = list(rest)
        self.blocks = [*map(_Blocks, mapping.block_mappings)]
        # The kernel doesn't see the axes that `vmap` adds.
        self.own_axes = [n for n in range(len(self.grid)) if n not in mapping.vmapped_dims]
        semantics = getattr(self.params["compiler_params"], "dimension_semantics", None) or ()
        self.parallel_axes = [
            n for n, kind in zip(self.own_axes, semantics) if "parallel" in str(kind).lower()
        ]
        if is_for_gpu(self.params["compiler_params"]):  # There, all programs run at once.
            self.parallel_axes = self.own_axes
        is_for_tpu = semantics or mapping.scratch_avals or mapping.num_index_operands
        self.checks_revisits = bool(checks_order and is_for_tpu)

    def _knows(self, primitive: str) -> bool:
        return primitive in self._rules(()) or primitive in _ORDINARY

    def outputs(self, reversed_axes: Sequence[int]) -> list[Array]:
        count, inputs = self.mapping.num_index_operands, self.mapping.num_inputs
        aliased = {output: given for given, output in self.params["input_output_aliases"]}
        results = [
            Cell(self.operands[aliased[n]]) if n in aliased else Cell.blank(aval)
            for n, aval in enumerate(self.params["out_avals"])
        ]
        arrays = [*map(Cell, self.operands[count:]), *results]
        scratch = [*map(Cell.blank, self.mapping.scratch_avals)]
        cells = [
            *map(Cell, self.operands[:count]),
            *map(_Blocks.padded, self.blocks, arrays),
            *scratch,
        ]

        def step(number: Array, states: list[PyTree]) -> list[PyTree]:
            cells = [Cell(*state) for state in states]
            self._step(number, reversed_axes, cells)
            return [cell.state for cell in cells]

        steps, states = math.prod(self.grid), [cell.state for cell in cells]
        is_single = isinstance(steps, int) and steps == 1
        states = step(0, states) if is_single else lax.fori_loop(0, steps, step, states)
        ends = zip(self.blocks[inputs:], states[count + inputs :])
        states = [blocks.unpadded(Cell(*state)).state for blocks, state in ends]
        return [a if written is None else flawed(a, ~written, "output") for a, written in states]

    def _place(self, number: Array, reversed_axes: Sequence[int]) -> list[Array]:
        place: list[Array] = []
        for axis, length in reversed(list(enumerate(self.grid))):
            number, divisor = jnp.asarray(number, np.int32), jnp.asarray(length, np.int32)
            number, index = lax.div(number, divisor), lax.rem(number, divisor)
            place.insert(0, divisor - 1 - index if axis in reversed_axes else index)
        return place

    def _step(self, number: Array, reversed_axes: Sequence[int], cells: list[Cell]) -> None:
        count, place = self.mapping.num_index_operands, self._place(number, reversed_axes)
        scalars, wholes, scratch = (
            cells[:count],
            cells[count:][: len(self.blocks)],
            cells[count + len(self.blocks) :],
        )
        starts = [blocks.starts(place, scalars) for blocks in self.blocks]
        parts = [*map(_Blocks.cut, self.blocks, wholes, starts)]
        if self.checks_revisits and not reversed_axes:
            before = self._place(jnp.maximum(number - 1, 0), ())
            for blocks, part, own in [*zip(self.blocks, parts, starts)][self.mapping.num_inputs :]:
                if part.written is not None:
                    has_moved = (jnp.array(own) != jnp.array(blocks.starts(before, scalars))).any()
                    part.array = flawed(part.array, part.written & has_moved, "revisit")
        given = [part.array for part in parts]
        run_on_cells(self.params["jaxpr"], [*scalars, *parts, *scratch], self._rules(place))
        for blocks, whole, part, old, own in zip(self.blocks, wholes, parts, given, starts):
            if part.array is not old:
                blocks.put_back(whole, part, own)

    def _rules(self, place: Sequence[Array]) -> dict[str, Rule]:
        def scoped(eqn: JaxprEqn, args: list[PyTree]) -> list[Array]:
            body = eqn.params["jaxpr"]
            return run_on_cells(body, [Cell.blank(var.aval) for var in body.invars], rules, args)

        rules: dict[str, Rule] = {
            # As an operation on its own line, so that an experiment can try another axis.
            "program_id": lambda eqn, args: [
                lax.select_n(np.int32(eqn.params["axis"]), *(place[n] for n in self.own_axes))
            ],
            "num_programs": lambda eqn, args: [
                jnp.int32(self.grid[self.own_axes[eqn.params["axis"]]])
            ],
            "multiple_of": lambda eqn, args: args,
            "reciprocal": lambda eqn, args: [1 / args[0]],
            "roll": _roll,
            "masked_load": _masked_load,
            "masked_swap": _masked_swap,
            "atomic_rmw": _masked_swap,
            "dma_start": _copy,
            "run_scoped": scoped,
            **dict.fromkeys(_WITHOUT_EFFECT, lambda eqn, args: []),
        }
        return rules


def _roll(eqn: JaxprEqn, args: list[Array]) -> list[Array]:
    if eqn.params["stride"]:
        raise Stays
    return [jnp.roll(args[0], args[1], eqn.params["axis"])]


def _masked_load(eqn: JaxprEqn, args: list[PyTree]) -> list[Array]:
    cell, views, mask, other = eqn.params["args_tree"].unflatten(args)
    if mask is None:
        return [cell.read(views)]
    part = cell.read(views, mask)
    return [
        flawed(part, ~mask, "memory")
        if other is None
        else jnp.where(mask, part, jnp.asarray(other, part.dtype))
    ]


def _masked_swap(eqn: JaxprEqn, args: list[PyTree]) -> list[Array]:
    cell, views, new, mask = eqn.params["args_tree"].unflatten(args)
    mask = True if mask is None else mask
    old, kind = cell.read(views, mask), eqn.params.get("atomic_type")
    cell.write(views, _ATOMICS[kind.name](old, new) if kind else new, mask)
    return [old]


def _copy(eqn: JaxprEqn, args: list[PyTree]) -> list[Array]:
    source, target, *others = eqn.params["tree"].unflatten(args)
    if others[-1] is not None or eqn.params.get("add"):  # To another device, or with a sum.
        raise Stays
    (source, source_views), (target, views) = (
        (ref, ()) if isinstance(ref, Cell) else (ref.ref, ref.transforms)
        for ref in (source, target)
    )
    target.write(views, source.read(source_views))
    return []

"""For one operation: which elements of its operands each element of its result is made from."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from jfuzz._jaxpr.program import Node
from jfuzz._jaxpr.running.compact import each

Axes = dict[int, int]  # From an operand's axis to the result's, where the two run in step.
_ON_MATRICES = {"cholesky", "eigh", "lu", "qr", "svd", "triangular_solve"}
_NOT_ELEMENTWISE = {
    *_ON_MATRICES,
    *"""rev transpose reshape broadcast_in_dim sort gather pad fft dot_general conv_general_dilated
    custom_linear_solve top_k slice dynamic_slice dynamic_update_slice concatenate stack split
    tile pure_callback io_callback ffi_call scan while cond""".split(),
}


def lines_up(shape: tuple[int, ...], result: tuple[int, ...]) -> bool:
    return not shape or (
        len(shape) == len(result) and all(a in (1, b) for a, b in zip(shape, result))
    )


def is_elementwise(node: Node) -> bool:
    structured = node.name in _NOT_ELEMENTWISE or node.name.startswith(
        ("cum", "scatter", "reduce_w")
    )
    shape = node.outputs[0].aval.shape
    return not structured and all(lines_up(v.aval.shape, shape) for v in node.inputs)


def axes_in_step(node: Node, n: int, result: tuple[int, ...]) -> Axes:
    shape, params, name = node.inputs[n].aval.shape, node.params, node.name
    axes: Axes = {}
    if (
        is_elementwise(node)
        or name.startswith("dynamic_")
        or (name.startswith("scatter") and not n)
    ):
        axes = {axis: axis for axis in range(len(shape))}
    elif "axes" in params:
        axes = _in_order(a for a in range(len(shape)) if a not in params["axes"])
    elif name == "squeeze":
        axes = _in_order(a for a in range(len(shape)) if a not in params["dimensions"])
    elif name == "transpose":
        axes = _in_order(params["permutation"])
    elif name == "broadcast_in_dim":
        axes = dict(enumerate(params["broadcast_dimensions"]))
    elif name == "dot_general":
        axes = _product_axes(node, n)
    elif name == "conv_general_dilated" and not n and params["batch_group_count"] == 1:
        axes = {params["dimension_numbers"].lhs_spec[0]: params["dimension_numbers"].out_spec[0]}
    elif name == "gather":
        axes = _gather_axes(node, n, len(result))
    elif (touched := _touched(node, len(shape))) is not None:
        axes = {axis: axis for axis in range(len(shape)) if axis not in touched}
    return {a: b for a, b in axes.items() if b < len(result) and shape[a] == result[b]}


def _in_order(axes: Iterable[int]) -> Axes:
    return {axis: place for place, axis in enumerate(axes)}


def _touched(node: Node, rank: int) -> Collection[int] | None:
    """The axes along which an operation mixes, if it leaves the others as they are."""
    params = node.params
    if node.name.startswith("cum") or node.name in ("sort", "top_k"):
        return [params.get("axis", params.get("dimension", rank - 1))]
    if node.name.startswith("reduce_window"):
        return [axis for axis, size in enumerate(params["window_dimensions"]) if size > 1]
    if node.name == "pad":
        return [axis for axis, padding in enumerate(params["padding_config"]) if any(padding)]
    if node.name == "fft":
        return range(rank - len(params["fft_lengths"]), rank)
    return range(rank - 2, rank) if node.name in _ON_MATRICES else None


def _product_axes(node: Node, n: int) -> Axes:
    summed, batch = node.params["dimension_numbers"]
    free = [
        [a for a in range(value.aval.ndim) if a not in (*summed[side], *batch[side])]
        for side, value in enumerate(node.inputs)
    ]
    start = len(batch[n]) + n * len(free[0])
    return _in_order(batch[n]) | {axis: start + place for place, axis in enumerate(free[n])}


def _gather_axes(node: Node, n: int, rank: int) -> Axes:
    numbers = node.params["dimension_numbers"]
    of_indices = [axis for axis in range(rank) if axis not in numbers.offset_dims]
    if n:
        return dict(enumerate(of_indices))
    gone = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
    kept = (axis for axis in range(node.inputs[0].aval.ndim) if axis not in gone)
    paired = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims)
    return dict(zip(kept, numbers.offset_dims)) | {a: of_indices[b] for a, b in paired}


def looked_up(node: Node, mask: np.ndarray, indices: np.ndarray, used: np.ndarray) -> np.ndarray:
    """Narrows the mask of a table to the places that the used indices point to."""
    places = indices[used.any(-1)]
    for column, axis in enumerate(node.params["dimension_numbers"].start_index_map):
        if node.params["slice_sizes"][axis] == 1:
            size = mask.shape[axis]
            hit = np.isin(np.arange(size), places[:, column].clip(0, size - 1))
            mask = each(np.logical_and, mask, hit.reshape(-1, *[1] * (mask.ndim - axis - 1)))
    return mask


def windowed(node: Node, mask: np.ndarray, starts: Sequence[int]) -> list[np.ndarray]:
    """The masks of the arrays that a dynamic slice reads, or that a dynamic update joins."""
    is_slice = node.name == "dynamic_slice"
    whole, part = node.inputs[0].aval.shape, mask.shape if is_slice else node.inputs[1].aval.shape
    firsts = np.clip(starts, 0, np.subtract(whole, part))
    window = tuple(map(slice, firsts, firsts + part))
    if is_slice:
        return _placed(node, mask, window)
    outside = np.array(mask)
    outside[window] = False
    return [outside, mask[window]]


def _placed(node: Node, mask: np.ndarray, window: tuple[slice | int, ...]) -> list[np.ndarray]:
    whole = np.zeros(node.inputs[0].aval.shape, bool)
    whole[window] = mask
    return [whole]


def _slice(node: Node, number: int, mask: np.ndarray) -> list[np.ndarray]:
    start, limit, strides = (node.params[k] for k in ("start_indices", "limit_indices", "strides"))
    return _placed(node, mask, tuple(map(slice, start, limit, strides or [1] * mask.ndim)))


def _split(node: Node, number: int, mask: np.ndarray) -> list[np.ndarray]:
    ends = np.cumsum([0, *node.params.get("sizes", ())])
    part = slice(*ends[number : number + 2]) if node.name == "split" else number
    return _placed(node, mask, (*[slice(None)] * node.params["axis"], part))


def _concatenate(node: Node, number: int, mask: np.ndarray) -> list[np.ndarray]:
    axis = node.params["dimension"]
    return np.split(mask, np.cumsum([v.aval.shape[axis] for v in node.inputs[:-1]]), axis)


def _reshape(node: Node, number: int, mask: np.ndarray) -> list[np.ndarray]:
    shape = node.inputs[0].aval.shape
    order = node.params["dimensions"] or range(len(shape))
    return [mask.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).astype(int))]


MOVED_BACK: dict[str, Callable[[Node, int, np.ndarray], list[np.ndarray]]] = {
    "slice": _slice,
    "split": _split,
    "unstack": _split,
    "concatenate": _concatenate,
    "stack": lambda node, number, mask: list(np.moveaxis(mask, node.params["axis"], 0)),
    "rev": lambda node, number, mask: [np.flip(mask, node.params["dimensions"])],
    "reshape": _reshape,
}
TAKES_A_PART = {
    "slice",
    "split",
    "unstack",
}

"""Operators that only make, rearrange, pick or join elements."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.types import Array, InputError
from jfuzz._frontends.onnx.calls import OPERATORS, Call, Operator, operator, require_room

_SHORT: dict[str, Operator] = {
    "Concat": lambda c: jnp.concatenate(c.inputs, c.get("axis", 0)),
    "ConstantOfShape": lambda c: jnp.broadcast_to(_filler(c), c.known(0)),
    "Expand": lambda c: jnp.broadcast_to(c[0], np.broadcast_shapes(c[0].shape, tuple(c.known(1)))),
    "Gather": lambda c: jnp.take(c[0], c[1], c.get("axis", 0)),
    "GatherElements": lambda c: jnp.take_along_axis(_fitted(c), c[1], c.get("axis", 0)),
    "Identity": lambda c: c[0],
    "Shape": lambda c: np.array(c.given[0].shape[c.get("start", 0) : c.get("end", None)], np.int64),
    "Size": lambda c: np.array(c.given[0].size, np.int64),
    "Squeeze": lambda c: jnp.squeeze(c[0], c.known(1, "axes")),
    "Tile": lambda c: jnp.tile(c[0], c.known(1)),
    "Transpose": lambda c: jnp.transpose(c[0], c.get("perm", None)),
    "Trilu": lambda c: (jnp.triu if c.get("upper", 1) else jnp.tril)(c[0], c.known(1) or 0),
    "Unsqueeze": lambda c: jnp.expand_dims(c[0], c.known(1, "axes")),
}
OPERATORS |= _SHORT


def _filler(call: Call) -> Array:
    return call.get("value", np.float32(0)).reshape(())


@operator("Constant")
def _constant(call: Call) -> np.ndarray:
    ((name, value),) = call.attributes.items()
    if name == "value":
        return value
    if not name.startswith(("value_int", "value_float")):
        raise InputError(f"{name} is not supported")
    return np.array(value, np.int64 if name.startswith("value_int") else np.float32)


@operator("Range")
def _range(call: Call) -> Array:
    start, limit, step = (np.asarray(call.known(place)).item() for place in range(3))
    dtype = call.given[0].dtype
    count = max(math.ceil((limit - start) / step), 0)
    require_room([count])
    return (start + step * jnp.arange(count)).astype(dtype)


@operator("OneHot")
def _one_hot(call: Call) -> Array:
    depth, places = int(np.asarray(call.known(1)).item()), call[0].astype(int)
    places = jnp.where(places < 0, places + depth, places)
    is_hot = jax.nn.one_hot(places, depth, dtype=bool, axis=call.get("axis", -1))
    return jnp.where(is_hot, call[2][1], call[2][0])


@operator("DepthToSpace")
def _depth_to_space(call: Call) -> Array:
    (rows, _, height, width), side = call[0].shape, call.get("blocksize", 1)
    if call.only("mode", "DCR", "CRD") == "DCR":
        blocks = call[0].reshape(rows, side, side, -1, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = call[0].reshape(rows, -1, side, side, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(rows, -1, height * side, width * side)


def _fitted(call: Call) -> Array:
    """ONNX's indices may be shorter than the data along the other axes."""
    axis = call.get("axis", 0) % call[0].ndim
    return call[0][tuple(slice(None if n == axis else end) for n, end in enumerate(call[1].shape))]


@operator("Dropout")
def _dropout(call: Call) -> list[Array]:
    if call.known(2):
        raise InputError("training mode is not supported")
    return [call[0], jnp.ones(call[0].shape, bool)][: call.outputs]


@operator("Flatten")
def _flatten(call: Call) -> Array:
    shape, axis = call[0].shape, call.get("axis", 1)
    return call[0].reshape(math.prod(shape[:axis]), math.prod(shape[axis:]))


@operator("Reshape")
def _reshape(call: Call) -> Array:
    copies = not call.get("allowzero", 0)
    sizes = enumerate(call.known(1))
    return call[0].reshape([call[0].shape[n] if copies and not size else size for n, size in sizes])


@operator("Slice")
def _slice(call: Call) -> Array:
    starts, ends = call.known(1, "starts"), call.known(2, "ends")
    axes, steps = call.known(3, "axes") or range(len(starts)), call.known(4) or [1] * len(starts)
    window = [slice(None)] * call[0].ndim
    for axis, start, end, step in zip(axes, starts, ends, steps):
        kept = range(call[0].shape[axis])[max(start, -call[0].shape[axis]) : end : step]
        window[axis] = (
            slice(kept.start, None if kept.stop < 0 else kept.stop, step) if kept else slice(0)
        )
    return call[0][tuple(window)]


@operator("Split")
def _split(call: Call) -> list[Array]:
    axis = call.get("axis", 0)
    share = -(-call[0].shape[axis] // call.outputs)
    sizes = call.known(1, "split") or [share] * call.outputs
    return jnp.split(call[0], np.cumsum(sizes[:-1], dtype=int).clip(max=call[0].shape[axis]), axis)


@operator("Pad")
def _pad(call: Call) -> Array:
    x, pads = call[0], call.known(1, "pads")
    widths = np.zeros((x.ndim, 2), int)
    widths[call.known(3) or slice(None)] = np.reshape(pads, (2, -1)).T
    mode = call.only("mode", "constant", "reflect", "edge", "wrap")
    if mode == "constant":
        value = call.get("value", 0) if call[2] is None else call[2].reshape(())
        return lax.pad(x, jnp.asarray(value, x.dtype), [(a, b, 0) for a, b in widths.tolist()])
    if mode != "edge" and (widths.max(1) > x.shape).any():  # JAX would take a step for each copy.
        raise InputError(f"mode={mode!r} is not supported for padding that is wider than the data")
    cropped = tuple(slice(-min(a, 0), size + min(b, 0)) for (a, b), size in zip(widths, x.shape))
    return jnp.pad(x[cropped], widths.clip(0), mode)


@operator("ScatterND")
def _scatter(call: Call) -> Array:
    return _scattered(call, tuple(jnp.moveaxis(call[1], -1, 0)))


@operator("ScatterElements")
def _scatter_elements(call: Call) -> Array:
    places = list(jnp.indices(call[1].shape, sparse=True))
    places[call.get("axis", 0)] = call[1]
    return _scattered(call, tuple(places))


def _scattered(call: Call, places: tuple[Array, ...]) -> Array:
    how = call.only("reduction", "none", "add", "mul", "max", "min")
    return getattr(call[0].at[places], {"none": "set", "mul": "multiply"}.get(how, how))(call[2])


@operator("GatherND")
def _gather(call: Call) -> Array:
    rows = jnp.indices(call[1].shape[:-1], sparse=True)[: call.get("batch_dims", 0)]
    return call[0][*rows, *jnp.moveaxis(call[1], -1, 0)]


@operator("TopK")
def _top(call: Call) -> list[Array]:
    count, axis = np.ravel(call.known(1, "k"))[0], call.get("axis", -1)
    order = jnp.argsort(call[0], axis, descending=bool(call.get("largest", 1)))
    places = lax.slice_in_dim(order, 0, int(count), axis=axis % order.ndim)
    return [jnp.take_along_axis(call[0], places, axis), places]

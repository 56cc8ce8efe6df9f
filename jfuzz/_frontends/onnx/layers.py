"""Convolutions, pooling, normalisation, resizing and recurrent layers, in ONNX's layouts."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.types import Array, InputError
from jfuzz._frontends.onnx.calls import OPERATORS, Call, operator, require_room, widened

Padding = list[tuple[int, int]]


def _steps(call: Call) -> tuple[list[int], list[int]]:
    """The strides and the dilations."""
    ones = [1] * (call[0].ndim - 2)
    return call.get("strides", ones), call.get("dilations", ones)


def _spans(call: Call, kernel: Sequence[int]) -> np.ndarray:
    return (np.array(kernel) - 1) * _steps(call)[1] + 1


def _halved(call: Call, totals: np.ndarray) -> Padding:
    smaller = totals // 2
    before = smaller if call.get("auto_pad", "") == "SAME_UPPER" else totals - smaller
    return [*zip(before.tolist(), (totals - before).tolist())]


def _padding(call: Call, kernel: Sequence[int]) -> Padding:
    sizes, strides = np.array(call[0].shape[2:]), _steps(call)[0]
    if call.get("auto_pad", "").startswith("SAME"):
        return _halved(
            call, ((-(-sizes // strides) - 1) * strides + _spans(call, kernel) - sizes).clip(0)
        )
    pads = call.get("pads", [0] * 2 * len(sizes))
    return [*zip(pads[: len(sizes)], pads[len(sizes) :])]


def _by_channel(values: Array, like: Array) -> Array:
    return values.reshape(-1, *[1] * (like.ndim - 2))


def _with_bias(call: Call, y: Array) -> Array:
    return y if call[2] is None else y + _by_channel(call[2], y)


@operator("Conv")
def _convolution(call: Call) -> Array:
    return _with_bias(call, convolved(call, call[0], call[1]))


def convolved(call: Call, x: Array, kernel: Array) -> Array:
    strides, dilations = _steps(call)
    padding, groups = _padding(call, kernel.shape[2:]), call.get("group", 1)
    return lax.conv_general_dilated(x, kernel, strides, padding, None, dilations, None, groups)


@operator("ConvTranspose")
def _transposed_convolution(call: Call) -> Array:
    x, kernel, (strides, dilations) = call[0], call[1], _steps(call)
    sizes, spans, groups = (
        np.array(x.shape[2:]),
        _spans(call, kernel.shape[2:]),
        call.get("group", 1),
    )
    extra = call.get("output_padding", [0] * len(sizes))
    whole, cropped = (sizes - 1) * strides + spans + extra, _padding(call, kernel.shape[2:])
    if wanted := call.get("output_shape", None):
        cropped = _halved(call, whole - wanted[-len(sizes) :])
    elif call.get("auto_pad", "").startswith("SAME"):
        cropped = _halved(call, whole - sizes * strides)
    cropped = [(a, b) if a >= 0 else (0, a + b) for a, b in cropped]
    padding = [(int(s - 1 - a), int(s - 1 - b + e)) for s, (a, b), e in zip(spans, cropped, extra)]
    grouped = jnp.flip(kernel, range(2, kernel.ndim)).reshape(groups, -1, *kernel.shape[1:])
    turned = grouped.swapaxes(1, 2).reshape(-1, grouped.shape[1], *kernel.shape[2:])
    ones = [1] * len(sizes)
    return _with_bias(
        call, lax.conv_general_dilated(x, turned, ones, padding, strides, dilations, None, groups)
    )


@operator("MaxPool")
def _max_pool(call: Call) -> Array:
    if call.outputs > 1:
        raise InputError("its second output, the indices, is not supported")
    is_float = jnp.issubdtype(call[0].dtype, jnp.floating)
    least = np.array(-np.inf if is_float else jnp.iinfo(call[0].dtype).min, call[0].dtype)
    return lax.reduce_window(call[0], least, lax.max, *_window(call, _pool_padding(call)))


@operator("AveragePool")
def _average_pool(call: Call) -> Array:
    x, padding, kernel = widened(call[0]), _pool_padding(call), call.get("kernel_shape", ())
    totals = lax.reduce_window(x, np.zeros((), x.dtype), lax.add, *_window(call, padding))
    require_room([*totals.shape[2:], max(kernel)])
    counted = np.array(_padding(call, kernel)) * call.get("count_include_pad", 0)
    counts = np.ones((), x.dtype)
    for n, (stride, dilation) in enumerate(zip(*_steps(call))):
        starts = np.arange(totals.shape[2 + n]) * stride - padding[n][0]
        places = np.add.outer(starts, np.arange(kernel[n]) * dilation)
        inside = (places >= -counted[n, 0]) & (places < x.shape[2 + n] + counted[n, 1])
        counts = np.multiply.outer(counts, inside.sum(1).astype(x.dtype))
    return (totals / counts).astype(call[0].dtype)


def _pool_padding(call: Call) -> Padding:
    """With `ceil_mode`, a last window may hang over the end, unless it would start in padding."""
    kernel = call.get("kernel_shape", ())
    if call.get("auto_pad", "").startswith("SAME") and max(_steps(call)[1]) > 1:
        raise InputError("auto_pad with dilations is not supported, as runtimes disagree on it")
    padding, sizes = _padding(call, kernel), call[0].shape[2:]
    if not call.get("ceil_mode", 0):
        return padding
    wider = []
    for (before, after), size, span, stride in zip(
        padding, sizes, _spans(call, kernel).tolist(), _steps(call)[0]
    ):
        last = min(-(-(before + size + after - span) // stride), (before + size - 1) // stride)
        wider.append((before, last * stride + span - before - size))
    return wider


def _window(call: Call, padding: Padding) -> tuple[Array, ...]:
    strides, dilations = _steps(call)
    shape = 1, 1, *call.get("kernel_shape", ())
    return shape, (1, 1, *strides), [(0, 0), (0, 0), *padding], None, (1, 1, *dilations)


@operator("GlobalAveragePool")
def _global_average(call: Call) -> Array:
    return jnp.mean(call[0], tuple(range(2, call[0].ndim)), keepdims=True)


@operator("GlobalMaxPool")
def _global_max(call: Call) -> Array:
    return jnp.max(call[0], tuple(range(2, call[0].ndim)), keepdims=True)


@operator("BatchNormalization")
def _batch_norm(call: Call) -> Array:
    call.only("training_mode", 0)
    call.only("spatial", 1)
    if call.outputs > 1:
        raise InputError("training mode is not supported")
    scale, bias, mean, variance = (_by_channel(call[n], call[0]) for n in range(1, 5))
    gain = widened(scale) / jnp.sqrt(widened(variance) + call.get("epsilon", 1e-5))
    return ((widened(call[0]) - mean) * gain + bias).astype(call[0].dtype)


def _standardized(call: Call, x: Array, first_axis: int) -> list[Array]:
    """With its mean, and the inverse of its standard deviation."""
    axes = tuple(range(first_axis % x.ndim, x.ndim))
    wide = widened(x)
    mean = wide.mean(axes, keepdims=True)
    gain = lax.rsqrt(((wide - mean) ** 2).mean(axes, keepdims=True) + call.get("epsilon", 1e-5))
    return [((wide - mean) * gain).astype(x.dtype), mean, gain]


@operator("InstanceNormalization")
def _instance_norm(call: Call) -> Array:
    return _with_bias(call, _standardized(call, call[0], 2)[0] * _by_channel(call[1], call[0]))


@operator("LayerNormalization")
def _layer_norm(call: Call) -> list[Array]:
    y, *statistics = _standardized(call, call[0], call.get("axis", -1))
    return [y * call[1] if call[2] is None else y * call[1] + call[2], *statistics]


@operator("Upsample", "Resize")
def _resize(call: Call) -> Array:
    """Each axis in turn is a pick of the nearest elements, or a mix of the neighbours."""
    x, is_old = call[0], call.opset < 11
    mode = call.only("mode", "nearest", "linear", "cubic")
    call.only("antialias", 0)
    call.only("keep_aspect_ratio_policy", "stretch")
    how = "asymmetric" if is_old else call.only("coordinate_transformation_mode", *_GRIDS)
    rounding = "floor" if is_old else call.only("nearest_mode", *_ROUNDINGS)
    axes, scales = call.get("axes", range(x.ndim)), call.known(1 if is_old else 2, "scales")
    for n, axis in enumerate(axes):
        old = x.shape[axis]
        new, scale = (
            (int(old * scales[n]), scales[n])
            if scales
            else (call.known(3)[n], call.known(3)[n] / old)
        )
        if scale == 1:
            continue
        require_room([new])
        unclipped = _GRIDS[how](np.arange(new), scale, old)
        places = unclipped.clip(0, old - 1)
        if mode == "nearest":
            # Before opset 11 the rounding is unstated, and onnxruntime rounds up when it shrinks.
            rounded = np.ceil if is_old and scale < 1 else _ROUNDINGS[rounding]
            x = x.take(rounded(places).astype(np.int32), axis)
            continue
        if mode == "cubic":
            x = _cubic(call, x, unclipped, axis % x.ndim)
            continue
        low, high = (x.take(side(places).astype(np.int32), axis) for side in (np.floor, np.ceil))
        share = (places % 1).astype(x.dtype).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
        x = low * (1 - share) + high * share
    return x


def _cubic(call: Call, x: Array, places: np.ndarray, axis: int) -> Array:
    """Mixes the four nearest elements by the kernel of Keys (1981)."""
    a, size = call.get("cubic_coeff_a", -0.75), x.shape[axis]
    taps = np.floor(places)[:, None] + np.arange(-1, 3)
    gaps = np.abs(taps - places[:, None])
    near, far = np.polyval([a + 2, -a - 3, 0, 1], gaps), a * np.polyval([1, -5, 8, -4], gaps)
    weights = np.where(gaps <= 1, near, far)
    if call.get("exclude_outside", 0):
        weights *= (taps >= 0) & (taps < size)
        weights /= weights.sum(1, keepdims=True)
    weights = weights.reshape(*taps.shape, *[1] * (x.ndim - 1 - axis)).astype(x.dtype)
    return (x.take(taps.clip(0, size - 1).astype(np.int32), axis) * weights).sum(axis + 1)


_GRIDS = {
    "half_pixel": lambda at, scale, size: (at + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda at, scale, size: ((at + 0.5) / scale - 0.5) * (len(at) > 1),
    "align_corners": lambda at, scale, size: at * (size - 1) / (len(at) - 1 or 1),
    "asymmetric": lambda at, scale, size: at / scale,
}
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


State = tuple[Array, ...]  # The output of the last step, and for an LSTM its cell.
_ACTIVATIONS = {"Sigmoid": jax.nn.sigmoid, "Tanh": jnp.tanh, "Relu": jax.nn.relu}


class _Direction:
    """The weights and activations of one direction of a recurrent layer."""

    def __init__(self, call: Call, number: int, usual: list[str]) -> None:
        self.call, self.number, self.recurrent = call, number, call[2][number].T
        biases = (
            jnp.zeros(2 * call[2].shape[1], call[0].dtype) if call[3] is None else call[3][number]
        )
        self.input_bias, self.recurrent_bias = jnp.split(biases, 2)
        self._names = call.get("activations", usual * 2)[number * len(usual) :]

    def activated(self, place: int, x: Array) -> Array:
        if self._names[place] not in _ACTIVATIONS:
            raise InputError(f"the activation {self._names[place]} is not supported")
        return _ACTIVATIONS[self._names[place]](x)

    def gate(self, place: int, x: Array) -> Array:
        limit = self.call.get("clip", None)
        return self.activated(place, x if limit is None else jnp.clip(x, -limit, limit))

    def from_state(self, h: Array) -> Array:
        return h @ self.recurrent + self.recurrent_bias


def _rnn_step(way: _Direction, state: State, x: Array) -> State:
    return (way.gate(0, x + way.from_state(state[0])),)


def _gru_step(way: _Direction, state: State, x: Array) -> State:
    (h,), (x_update, x_reset, x_new) = state, jnp.split(x, 3, -1)
    h_update, h_reset, h_new = jnp.split(way.from_state(h), 3, -1)
    update, reset = way.gate(0, x_update + h_update), way.gate(0, x_reset + h_reset)
    if way.call.get("linear_before_reset", 0):
        kept = reset * h_new
    else:
        kept = jnp.split(way.from_state(reset * h), 3, -1)[2]
    return ((1 - update) * way.gate(1, x_new + kept) + update * h,)


def _lstm_step(way: _Direction, state: State, x: Array) -> State:
    (h, cell), peepholes = state, way.call[7]
    write, show, keep, new = jnp.split(x + way.from_state(h), 4, -1)

    def gate(total: Array, place: int, cell: Array) -> Array:
        if peepholes is not None:
            total += jnp.split(peepholes[way.number], 3)[place] * cell
        return way.gate(0, total)

    write = gate(write, 0, cell)
    keep = 1 - write if way.call.get("input_forget", 0) else gate(keep, 2, cell)
    cell = keep * cell + write * way.gate(1, new)
    return gate(show, 1, cell) * way.activated(2, cell), cell


def _recurrent(
    call: Call, step: Callable[[_Direction, State, Array], State], usual: list[str], parts: int
) -> list[Array]:
    """`usual` names the default activations, and a state has so many `parts`."""
    rows_first = call.get("layout", 0)

    def time_first(a: Array) -> Array:
        return a.swapaxes(0, 1) if rows_first else a

    x, lengths = time_first(call[0]), call[4]
    zeros = jnp.zeros((len(call[1]), x.shape[1], call[2].shape[2]), x.dtype)
    starts = [zeros if call[5 + n] is None else time_first(call[5 + n]) for n in range(parts)]

    def along(number: int, backward: bool) -> list[Array]:
        way = _Direction(call, number, usual)

        def advance(state: State, now: tuple[Array, Array]) -> tuple[State, Array]:
            new = step(way, state, now[1])
            if lengths is None:
                return new, new[0]
            goes_on = (now[0] < lengths)[:, None]
            held = tuple(jnp.where(goes_on, a, b) for a, b in zip(new, state))
            return held, jnp.where(goes_on, new[0], 0)

        steps = jnp.arange(len(x)), x @ call[1][number].T + way.input_bias
        last, outputs = lax.scan(advance, tuple(a[number] for a in starts), steps, reverse=backward)
        return [outputs, *last]

    direction = call.only("direction", "forward", "reverse", "bidirectional")
    backward = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    outputs, *last = zip(*(along(number, flag) for number, flag in enumerate(backward)))
    y = jnp.stack(outputs, 1)
    return [jnp.moveaxis(y, 2, 0) if rows_first else y, *(time_first(jnp.stack(a)) for a in last)]


OPERATORS["RNN"] = lambda call: _recurrent(call, _rnn_step, ["Tanh"], 1)
OPERATORS["GRU"] = lambda call: _recurrent(call, _gru_step, ["Sigmoid", "Tanh"], 1)
OPERATORS["LSTM"] = lambda call: _recurrent(call, _lstm_step, ["Sigmoid", "Tanh", "Tanh"], 2)

"""Runs an ONNX graph with JAX."""

from __future__ import annotations

import linecache
import math
import types
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import onnx

from jfuzz._core.types import Array, InputError, PyTree, is_float
from jfuzz._frontends.onnx.calls import OPERATORS, Call
from jfuzz._frontends.onnx.reading import ALWAYS_KNOWN, opset_of

_MOST_MADE = 1 << 28  # Elements of a constant that a model makes from a few numbers.
_TAKE_SCALES = "Resize", "Upsample"


class Port(NamedTuple):
    """An input. `shape` has None for a symbolic size, and is None if the file doesn't state it."""

    name: str
    shape: tuple[int | None, ...] | None
    dtype: np.dtype


class Network:
    """`network(params, x)`. Its listing has a line for each node, and sites point into that."""

    def __init__(self, model: onnx.ModelProto, file: str, name: str) -> None:
        graph = model.graph
        self.__name__, self._file, self._opset = name, file, opset_of(model)
        self._nodes, self.outputs = list(graph.node), [port.name for port in graph.output]
        tensors = {tensor.name: _array(tensor) for tensor in graph.initializer}
        self.inputs = [_port(entry) for entry in graph.input if entry.name not in tensors]
        scales = {name for n in self._nodes if n.op_type in _TAKE_SCALES for name in n.input[1:]}
        are_weights = (n for n, a in tensors.items() if is_float(a) and a.ndim and n not in scales)
        self.params = {name: _narrowed(tensors.pop(name)) for name in [*are_weights]}
        self._constants = tensors
        self._listing = [f"{_listed(node)}\n" for node in self._nodes]

    def __call__(self, params: Mapping[str, Array], x: PyTree) -> PyTree:
        given = self._given(x)
        lacks_batch = all(_lacks_batch(port, a) for port, a in zip(self.inputs, given))
        if lacks_batch:
            outputs = [
                a[0] if a.shape[:1] == (1,) else a
                for a in self._run(params, [a[None] for a in given])
            ]
        elif all(_has_more_rows(port, a) for port, a in zip(self.inputs, given)):
            rows = jax.vmap(lambda *row: self._run(params, [a[None] for a in row]))(*given)
            outputs = [a[:, 0] if a.shape[1:2] == (1,) else a for a in rows]
        else:
            outputs = self._run(params, given)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _given(self, x: PyTree) -> list[Array]:
        names = [port.name for port in self.inputs]
        if isinstance(x, Mapping):
            x = tuple(x[name] for name in names) if set(x) == set(names) else ()
        parts = x if isinstance(x, tuple) or (len(names) > 1 and isinstance(x, list)) else [x]
        if len(parts) != len(names):
            raise InputError(f"{self.__name__} takes {names}, as a tuple or as a dict by name.")
        dtypes = (jax.dtypes.canonicalize_dtype(port.dtype) for port in self.inputs)
        return [jnp.asarray(part).astype(dtype) for part, dtype in zip(parts, dtypes)]

    def _run(self, params: Mapping[str, Array], given: Sequence[Array]) -> list[Array]:
        for port, a in zip(self.inputs, given):
            if not _fits(port.shape, a.shape):
                raise InputError(
                    f"The input {port.name!r} of {self.__name__} has shape {port.shape}, but it "
                    f"got {a.shape}. A size of None may be anything."
                )
        linecache.cache[self._file] = 0, None, self._listing, self._file
        values = {"": None, **self._constants, **jax.tree.map(jnp.asarray, dict(params))}
        values.update(zip((port.name for port in self.inputs), given))
        for line, node in enumerate(self._nodes, 1):
            inputs = [values[name] for name in node.input]
            try:
                with jax.named_scope(node.name or f"{node.op_type} {line}"):
                    results = self._apply(node, inputs, line)
            except (ValueError, TypeError, IndexError, RuntimeError) as error:
                reason = str(error).strip().partition("\n")[0].rstrip(".")
                raise InputError(
                    f"Can't run node {line} of {self.__name__}, {_listed(node)}: {reason}."
                ) from error
            values.update((name, a) for name, a in zip(node.output, results) if name)
        return [jnp.asarray(_narrowed(values[name])) for name in self.outputs]

    def _apply(self, node: onnx.NodeProto, inputs: list[Array], line: int) -> Sequence[Array]:
        if not any(isinstance(a, jax.Array) for a in inputs):
            return self._fold(node, inputs)
        if node.op_type in ALWAYS_KNOWN:
            raise InputError("its shape depends on the data, but JAX needs fixed shapes")
        attributes = {entry.name: _attribute(entry) for entry in node.attribute}
        call = Call(inputs, attributes, self._opset, len(node.output))
        results = _at_line(self._file, line)(OPERATORS[node.op_type], call)
        return results if isinstance(results, list | tuple) else [results]

    def _fold(self, node: onnx.NodeProto, inputs: list[Array]) -> list[Array]:
        """What is known beforehand, such as a shape, stays NumPy's and keeps its 64 bits."""
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            return [_array(node.attribute[0].t)]
        from onnx.reference import ReferenceEvaluator

        if _elements_made(node.op_type, inputs) > _MOST_MADE:
            raise InputError(f"it would make a constant of over {_MOST_MADE:,} elements")
        feeds = {name: a for name, a in zip(node.input, inputs) if name}
        return [
            *map(np.asarray, ReferenceEvaluator(node, opsets={"": self._opset}).run(None, feeds))
        ]


def _call(fn: Callable[[Call], Array], call: Call) -> Array: return fn(call)  # fmt: skip


def _at_line(file: str, line: int) -> Callable[..., Array]:
    """`_call`, as if it stood on that line. JAX's tracebacks then name the node."""
    return types.FunctionType(_call.__code__.replace(co_filename=file, co_firstlineno=line), {})


def _elements_made(operator: str, inputs: list[Array]) -> float:
    match operator:
        case "Range":
            return (float(inputs[1]) - float(inputs[0])) / (float(inputs[2]) or 1e-300)
        case "ConstantOfShape":
            return math.prod(inputs[0].tolist())
        case "Expand":
            return math.prod(np.broadcast_shapes(inputs[0].shape, tuple(inputs[1].tolist())))
        case "Tile":
            return inputs[0].size * math.prod(inputs[1].tolist())
    return 0


def _array(tensor: onnx.TensorProto) -> np.ndarray:
    try:
        return onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"The model's tensor {tensor.name!r} is damaged: {error}.") from error


def _narrowed(a: Array) -> Array:
    return a.astype(jax.dtypes.canonicalize_dtype(a.dtype))


def _attribute(entry: onnx.AttributeProto) -> Array:
    value = onnx.helper.get_attribute_value(entry)
    return value.decode() if isinstance(value, bytes) else value


def _port(entry: onnx.ValueInfoProto) -> Port:
    tensor = entry.type.tensor_type
    if tensor.elem_type in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING):
        raise InputError(f"The model's input {entry.name!r} is not a tensor of numbers.")
    shape = tuple(size.dim_value if size.dim_value > 0 else None for size in tensor.shape.dim)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return Port(entry.name, shape if tensor.HasField("shape") else None, dtype)


def _fits(stated: Sequence[int | None] | None, shape: tuple[int, ...]) -> bool:
    same_rank = stated is not None and len(stated) == len(shape)
    return stated is None or (same_rank and all(a in (None, b) for a, b in zip(stated, shape)))


def _lacks_batch(port: Port, a: Array) -> bool:
    return port.shape is not None and _fits(port.shape, (1, *a.shape))


def _has_more_rows(port: Port, a: Array) -> bool:
    """Whether the model was exported for a batch of one, and gets a larger batch."""
    return not _fits(port.shape, a.shape) and _fits(port.shape, (1, *a.shape[1:]))


def _listed(node: onnx.NodeProto) -> str:
    line = f"{', '.join(node.output)} = {node.op_type}({', '.join(node.input)})"
    return " ".join((line + f"  # {node.name}" * bool(node.name)).split())

"""Runs an ONNX graph with JAX."""

from __future__ import annotations

import linecache
import types
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import onnx

from jfuzz._core.types import Array, InputError, PyTree, is_float, is_traced
from jfuzz._frontends.onnx import narrowing
from jfuzz._frontends.onnx.calls import MOST_IN_A_VALUE, OPERATORS, Call, require_room
from jfuzz._frontends.onnx.reading import array_of, graphs_in, opset_of

_MOST_FOLDED = 1 << 28  # Elements of all the constants that a model computes, which is 1 GiB.
_MOST_GROWTH = 1024  # Of a value over the inputs, so that a large batch has more room.
# The operators that read shapes, axes or the like, with the first input that is one.
_READS_KNOWN = {"ConstantOfShape": 0, "If": 0, "Range": 0} | dict.fromkeys(
    """CumSum Dropout Expand OneHot Pad Reshape Resize Slice Split Squeeze Tile TopK Trilu Unsqueeze
    Upsample""".split()
    + [name for name in OPERATORS if name.startswith("Reduce")],
    1,
)
_READS_ONLY_SHAPE = "Shape", "Size"


class Port(NamedTuple):
    """An input. `shape` has None for a symbolic size, and is None if the file doesn't state it."""

    name: str
    shape: tuple[int | None, ...] | None
    dtype: np.dtype


class Network:
    """`network(params, x)`. Its listing has a line for each node, and sites point into that."""

    def __init__(self, model: onnx.ModelProto, file: str, name: str) -> None:
        graph = self.graph = model.graph
        self.__name__, self.file, self.opset = name, file, opset_of(model)
        tensors = {tensor.name: array_of(tensor) for tensor in graph.initializer}
        self.inputs = [_port(entry) for entry in graph.input if entry.name not in tensors]
        fixed = _deciding_shapes(graph)
        self.params = {n: a for n, a in tensors.items() if _is_weight(a) and n not in fixed}
        self._constants = {n: a for n, a in tensors.items() if n not in self.params}
        self._listing = [f"{_listed(node)}\n" for node in graph.node]
        self._require_dtypes()

    def _require_dtypes(self) -> None:
        for dtype in {port.dtype for port in self.inputs} | {a.dtype for a in self.params.values()}:
            narrowing.held_as(dtype, self.__name__)

    def __call__(self, params: Mapping[str, Array], x: PyTree) -> PyTree:
        self._require_dtypes()
        given = self._given(x)
        if not is_traced(given):  # A shape that can't fit is then refused before it is made.
            jax.eval_shape(self._in_any_batch, params, given)
        return self._in_any_batch(params, given)

    def _in_any_batch(self, params: Mapping[str, Array], given: list[Array]) -> PyTree:
        if given and all(map(_lacks_batch, self.inputs, given)):
            outputs = [
                a[0] if a.shape[:1] == (1,) else a
                for a in self._run(params, [a[None] for a in given])
            ]
        elif given and all(map(_has_more_rows, self.inputs, given)):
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
        return [_as_input(part, port) for part, port in zip(parts, self.inputs)]

    def _run(self, params: Mapping[str, Array], given: Sequence[Array]) -> list[Array]:
        for port, a in zip(self.inputs, given):
            if not _fits(port.shape, a.shape):
                raise InputError(
                    f"The input {port.name!r} of {self.__name__} has shape {port.shape}, but it "
                    f"got {a.shape}. A size of None may be anything."
                )
        linecache.cache[self.file] = 0, None, self._listing, self.file
        values = {"": None, **self._constants, **jax.tree.map(jnp.asarray, dict(params))}
        values.update(zip((port.name for port in self.inputs), given))
        outputs = _Run(self, given).outputs(self.graph, values)
        return [narrowing.as_jax(a) for a in outputs]


class _Run:
    """One pass through a graph. What doesn't depend on the data stays NumPy's, in 64 bits."""

    def __init__(self, network: Network, given: Sequence[Array]) -> None:
        self.network, self.folded = network, 0
        self.most = max(MOST_IN_A_VALUE, _MOST_GROWTH * sum(a.size for a in given))
        self.watch = narrowing.Watch({port.name: port.dtype for port in network.inputs})

    def outputs(
        self, graph: onnx.GraphProto, values: MutableMapping[str, Array], line: int = 0
    ) -> list[Array]:
        """The nodes of a branch have the `line` of its If."""
        for number, node in enumerate(graph.node, 1):
            at = line or number
            try:
                with jax.named_scope(node.name or f"{node.op_type} {at}"):
                    results = self._results(node, values, at)
            except Exception as error:  # A damaged node can make JAX or NumPy raise anything.
                reason = str(error).strip().partition("\n")[0].rstrip(".")
                kind = type(error) if isinstance(error, InputError) else InputError
                raise kind(
                    f"Can't run node {at} of {self.network.__name__}, {_listed(node)}: {reason}."
                ) from error
            values.update((name, a) for name, a in zip(node.output, results) if name)
        return [values[port.name] for port in graph.output]

    def _results(
        self, node: onnx.NodeProto, values: MutableMapping[str, Array], line: int
    ) -> list[Array]:
        inputs = [values[name] for name in node.input]
        attributes = {entry.name: _attribute(entry) for entry in node.attribute}
        call = Call(inputs, attributes, self.network.opset, len(node.output))
        if node.op_type == "If":
            branch = attributes["then_branch" if np.all(call.known(0)) else "else_branch"]
            values.update((tensor.name, array_of(tensor)) for tensor in branch.initializer)
            results = self.outputs(branch, values, line)
            self.watch.rename([port.name for port in branch.output], node.output)
            return results
        operator = OPERATORS[node.op_type]
        if node.op_type in ("Constant", *_READS_ONLY_SHAPE):
            results = [operator(call)]
        elif not any(isinstance(a, jax.Array) for a in inputs):
            results = self._fold(lambda: jax.tree.leaves(operator(call)))
        else:
            results = jax.tree.leaves(_at_line(self.network.file, line)(operator, call))
            for result in results:
                require_room(result.shape, self.most)
            self.watch.check(node, inputs, results)
        if any(node.output[len(results) :]):
            raise InputError(f"its output {len(results)} is not supported")
        return results

    def _fold(self, compute: Callable[[], list[Array]]) -> list[np.ndarray]:
        with jax.enable_x64(True), jax.default_device("cpu"):
            self.folded += sum(like.size for like in jax.eval_shape(compute))
            if self.folded > _MOST_FOLDED:
                raise InputError(
                    f"the model would compute constants of over {_MOST_FOLDED:,} elements"
                )
            with jax.ensure_compile_time_eval():
                return [np.asarray(result) for result in compute()]


def _call(fn: Callable[[Call], Array], call: Call) -> Array: return fn(call)  # fmt: skip


def _at_line(file: str, line: int) -> Callable[..., Array]:
    """`_call`, as if it stood on that line. JAX's tracebacks then name the node."""
    return types.FunctionType(_call.__code__.replace(co_filename=file, co_firstlineno=line), {})


def _is_weight(a: np.ndarray) -> bool:
    """An array of floats, or a quantized matrix."""
    return a.ndim > 0 if is_float(a) else a.ndim > 1 and a.dtype in (np.int8, np.uint8)


def _deciding_shapes(graph: onnx.GraphProto) -> set[str]:
    """The values that a shape is computed from. They can't be params, which JAX traces."""
    nodes = [node for part in graphs_in(graph) for node in part.node]
    makers = {name: node for node in nodes for name in node.output}
    readers = [node for node in nodes if node.op_type in _READS_KNOWN]
    waiting = [name for node in readers for name in node.input[_READS_KNOWN[node.op_type] :]]
    found = {""}
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            if name in makers and makers[name].op_type not in _READS_ONLY_SHAPE:
                waiting += makers[name].input
    return found


def _as_input(part: Array, port: Port) -> Array:
    if isinstance(part, jax.Array):
        return part.astype(narrowing.held_as(port.dtype))
    return narrowing.as_jax(np.asarray(part).astype(port.dtype))


def _attribute(entry: onnx.AttributeProto) -> Array:
    value = onnx.helper.get_attribute_value(entry)
    if isinstance(value, onnx.TensorProto):
        return array_of(value)
    if entry.type == onnx.AttributeProto.STRINGS:
        return [text.decode() for text in value]
    return value.decode() if isinstance(value, bytes) else value


def _port(entry: onnx.ValueInfoProto) -> Port:
    tensor = entry.type.tensor_type
    if tensor.elem_type in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING):
        raise InputError(f"The model's input {entry.name!r} is not a tensor of numbers.")
    shape = tuple(size.dim_value if size.dim_value > 0 else None for size in tensor.shape.dim)
    try:
        require_room([size or 1 for size in shape])
    except InputError as error:
        raise InputError(f"Can't use the model's input {entry.name!r}: {error}.") from None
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
    return " ".join((f"{line} # {node.name}" if node.name else line).split())

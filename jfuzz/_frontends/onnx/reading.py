"""Reads a model from its file, and refuses one that is damaged, too large or not supported."""

from __future__ import annotations

import gzip
import math
import pathlib
import zlib
from collections.abc import Iterator

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from jfuzz._core.types import InputError

# They fill the table of operators.
from jfuzz._frontends.onnx import arithmetic, layers, moving, quantized  # noqa: F401
from jfuzz._frontends.onnx.calls import OPERATORS

MOST_BYTES = 1 << 31  # Of a file, as protobuf reads no more.
MOST_ELEMENTS = 1 << 31  # Of all the tensors in a model, those beside it too.
MOST_NODES = 100_000
_OLDEST_OPSET = 7  # Older ones broadcast by other rules.
_STANDARD = "", "ai.onnx"


def read(path: pathlib.Path) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(_bytes_of(path))
    except (OSError, EOFError, zlib.error, DecodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Can't read {path} as an ONNX model: {reason}.") from error
    _require_usable(model, path.name)
    model = _in_known_operators(model, path.name)
    for tensor in _tensors_in(model.graph):
        if onnx.external_data_helper.uses_external_data(tensor):
            _read_external(tensor, path)
    return model


def array_of(tensor: onnx.TensorProto) -> np.ndarray:
    try:
        return onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"The model's tensor {tensor.name!r} is damaged: {error}.") from error


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, and the branches in it."""
    yield graph
    for node in graph.node:
        for entry in node.attribute:
            if entry.HasField("g"):
                yield from graphs_in(entry.g)


def _tensors_in(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    for part in graphs_in(graph):
        yield from part.initializer
        yield from (entry.t for n in part.node for entry in n.attribute if entry.HasField("t"))


def _read_external(tensor: onnx.TensorProto, model: pathlib.Path) -> None:
    """A hub's cache links the model and its data into one folder, which ONNX's reader refuses."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    try:
        file = (model.parent / entries.get("location", "")).resolve()
        folders = model.parent.resolve(), model.resolve().parent
        if not (any(map(file.is_relative_to, folders)) and file.is_file()):
            raise ValueError(f"there is no file {entries.get('location')!r} in that folder")
        offset, size = int(entries.get("offset", 0)), file.stat().st_size
        length = int(entries.get("length", 0)) or size - offset
        if not 0 <= offset <= offset + length <= size:
            raise ValueError(f"{file.name} is too short for the tensor {tensor.name!r}")
        with file.open("rb") as data:
            data.seek(offset)
            tensor.raw_data = data.read(length)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"Can't read the external data of {model}, which must lie beside it: {error}."
        ) from error
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def _bytes_of(path: pathlib.Path) -> bytes:
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        is_large = path.stat().st_size > MOST_BYTES
        data = b"" if is_large else file.read(MOST_BYTES + 1 if path.suffix == ".gz" else -1)
    if is_large or len(data) > MOST_BYTES:
        raise InputError(f"{path} is over 2 GiB. Save its weights as external data, beside it.")
    return data


def opset_of(model: onnx.ModelProto) -> int:
    return max(
        (entry.version for entry in model.opset_import if entry.domain in _STANDARD), default=0
    )


def _require_usable(model: onnx.ModelProto, name: str) -> None:
    graph = model.graph
    if not graph.output:
        raise InputError(f"{name} is no ONNX model, or one without outputs. Export it again.")
    elements = sum(abs(math.prod(tensor.dims)) for tensor in _tensors_in(graph))
    if len(graph.node) > MOST_NODES or elements > MOST_ELEMENTS:
        raise InputError(
            f"{name} has {len(graph.node):,} nodes and {elements:,} weights, and the limits are "
            f"{MOST_NODES:,} and {MOST_ELEMENTS:,}. Cut out a part with onnx.utils.extract_model."
        )
    if opset_of(model) < _OLDEST_OPSET:
        raise InputError(
            f"{name} has opset {opset_of(model)}, and jfuzz reads {_OLDEST_OPSET} and later. "
            "Convert it with onnx.version_converter."
        )
    made = {"", *(entry.name for entry in (*graph.input, *graph.initializer))}
    for needed, outputs in (
        *((n.input, n.output) for n in graph.node),
        ([o.name for o in graph.output], ()),
    ):
        if missing := [value for value in needed if value not in made]:
            raise InputError(f"{name} is damaged: it uses {missing[0]!r} before anything makes it.")
        made.update(outputs)


def _in_known_operators(model: onnx.ModelProto, name: str) -> onnx.ModelProto:
    """ONNX defines some operators, such as Attention, by others. Those take their place."""
    unknown, opset = _unknown_operators(model), opset_of(model)
    if defined := [op for op in unknown if _has_definition(op, opset)]:
        model.graph.value_info.extend(  # The inliner looks for the types of weights there.
            onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            for tensor in model.graph.initializer
        )
        try:
            typed = onnx.shape_inference.infer_shapes(model)
            model = onnx.inliner.inline_selected_functions(
                typed, [("", op) for op in defined], inline_schema_functions=True
            )
        except Exception as error:  # ONNX's C++ raises several unrelated classes.
            raise InputError(f"Can't expand {', '.join(defined)} in {name}: {error}") from error
    if still_unknown := _unknown_operators(model):
        named = [op for op in still_unknown if op in unknown] or unknown
        raise InputError(
            f"{name} uses {', '.join(named)}, which jfuzz doesn't support. Export the model "
            "without that, or cut out the rest with onnx.utils.extract_model."
        )
    return model


def _has_definition(operator: str, opset: int) -> bool:
    schema = onnx.defs.get_schema(operator, opset) if onnx.defs.has(operator, opset) else None
    kinds = "has_function", "has_context_dependent_function"
    return any(getattr(schema, kind, False) for kind in kinds)


def _unknown_operators(model: onnx.ModelProto) -> list[str]:
    nodes = [node for graph in graphs_in(model.graph) for node in graph.node]
    used = {n.op_type if n.domain in _STANDARD else f"{n.domain}.{n.op_type}" for n in nodes}
    return sorted(used - OPERATORS.keys() - {"If"})

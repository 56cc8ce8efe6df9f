"""Reads a model from its file, and refuses one that is damaged, too large or not supported."""

from __future__ import annotations

import gzip
import math
import pathlib
import zlib

import onnx
from google.protobuf.message import DecodeError

from jfuzz._core.types import InputError
from jfuzz._frontends.onnx import arithmetic, layers, moving  # noqa: F401  They fill the table.
from jfuzz._frontends.onnx.calls import OPERATORS

MOST_BYTES = 1 << 31  # Of a file, as protobuf reads no more.
MOST_ELEMENTS = 1 << 31  # Of all the tensors in a model, those beside it too.
MOST_NODES = 100_000
_OLDEST_OPSET = 7  # Older ones broadcast by other rules.
# They take only what is known before the model runs, so ONNX's own evaluator computes them.
ALWAYS_KNOWN = {"Constant", "ConstantOfShape", "Range"}
_STANDARD = "", "ai.onnx"


def read(path: pathlib.Path) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(_bytes_of(path))
    except (OSError, EOFError, zlib.error, DecodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Can't read {path} as an ONNX model: {reason}.") from error
    require_supported(model, path.name)
    try:
        onnx.load_external_data_for_model(model, str(path.parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(
            f"Can't read the external data of {path}, which must lie beside it: {error}"
        ) from error
    return model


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


def require_supported(model: onnx.ModelProto, name: str) -> None:
    graph = model.graph
    if not graph.output:
        raise InputError(f"{name} is no ONNX model, or one without outputs. Export it again.")
    elements = sum(abs(math.prod(tensor.dims)) for tensor in graph.initializer)
    if len(graph.node) > MOST_NODES or elements > MOST_ELEMENTS:
        raise InputError(
            f"{name} has {len(graph.node):,} nodes and {elements:,} weights, and the limits are "
            f"{MOST_NODES:,} and {MOST_ELEMENTS:,}. Cut out a part with onnx.utils.extract_model."
        )
    used = {n.op_type if n.domain in _STANDARD else f"{n.domain}.{n.op_type}" for n in graph.node}
    if unknown := sorted(used - OPERATORS.keys() - ALWAYS_KNOWN):
        raise InputError(
            f"{name} uses {', '.join(unknown)}, which jfuzz doesn't support. Export the model "
            "without that, or cut out the rest with onnx.utils.extract_model."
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

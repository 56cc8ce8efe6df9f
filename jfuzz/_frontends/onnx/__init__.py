"""ONNX models as JAX functions.

This module has `jfuzz.load_onnx`, which imports the optional `onnx` package only when it is called.
"""

from __future__ import annotations

import importlib.util
import os
import pathlib
from collections.abc import Callable

from jfuzz._core.types import Array, PyTree


class MissingExtra(ModuleNotFoundError):
    pass


def require(*packages: str) -> None:
    if missing := " ".join(name for name in packages if importlib.util.find_spec(name) is None):
        raise MissingExtra(f"This needs a package for ONNX models: pip install {missing}")


def load_onnx(path: str | os.PathLike[str]) -> tuple[Callable[..., PyTree], dict[str, Array]]:
    """An ONNX model as `fn, params`, where `fn(params, x)` is an ordinary JAX function.

    `x` is the model's input, with or without its batch axis. Several inputs go in a tuple, or in
    a dict by name, and several outputs come in a tuple. The site of a finding names the node.

    Args:
        path: A `.onnx` or `.onnx.gz` file. Its external data must lie beside it.
    """
    require("onnx")
    from jfuzz._frontends.onnx.network import Network
    from jfuzz._frontends.onnx.reading import read

    file = pathlib.Path(path).expanduser().absolute()
    network = Network(read(file), str(file), file.name)
    return network, dict(network.params)

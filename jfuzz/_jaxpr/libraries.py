"""Whose code a file is, wherever the libraries are installed and whatever folders are called."""

from __future__ import annotations

import functools
import os
import pathlib
import re
import sys

# What people build with, and don't expect to fix. A fault in one is named by the calling line.
_FRAMEWORKS = """jax jaxlib flax optax equinox chex haiku jaxtyping keras diffrax optimistix
    lineax""".split()


@functools.cache
def framework_module(file: str) -> str:
    """Such as `"jax._src.random"`; empty if the file belongs to no framework."""
    for name in _FRAMEWORKS:
        for folder in getattr(sys.modules.get(name), "__path__", ()):
            if parts := _parts_below(folder, file):
                return ".".join([name, *parts])
    return ""


@functools.cache
def is_in(package: str, file: str) -> bool:
    return f"{framework_module(file)}.".startswith(f"{package}.")


@functools.cache
def is_library(file: str) -> bool:
    """Whether it belongs to a framework or to Python itself."""
    parts = _parts_below(os.path.dirname(functools.__file__), file)
    is_pythons = file.startswith("<frozen") or bool(parts and parts[0] in sys.stdlib_module_names)
    return is_pythons or bool(framework_module(file)) or is_onnx_operator(file)


def is_onnx_operator(file: str) -> bool:
    """They stand between an operation and the node that its site names, as a library does."""
    return bool(_parts_below(str(pathlib.Path(__file__).parents[1] / "_frontends" / "onnx"), file))


@functools.cache
def installed_package(file: str) -> str:
    """The top package of a file that an installer put in place; otherwise empty."""
    found = re.match(r".*[/\\](?:site|dist)-packages[/\\]([^/\\]+)", file)
    return found[1] if found else ""


def _parts_below(folder: str, file: str) -> tuple[str, ...]:
    path, top = (pathlib.Path(os.path.abspath(p)) for p in (file.removesuffix(".py"), folder))
    is_below = not file.startswith("<") and path.is_relative_to(top)
    return path.relative_to(top).parts if is_below else ()

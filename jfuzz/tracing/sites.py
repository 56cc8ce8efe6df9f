"""Where in the user's code an operation comes from."""

from __future__ import annotations

import dataclasses
import functools
import linecache
import pathlib
import re
import sysconfig
from collections.abc import Iterator
from typing import Any

from jfuzz.types import Site

_JFUZZ = str(pathlib.Path(__file__).parents[1] / "_")[:-1]
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_FRAMEWORK = re.compile(r"-packages[/\\](jax|jaxlib|flax|optax|equinox|chex|haiku|jaxtyping)[/\\]")
_TRANSFORM = re.compile(r"(?:jvp|transpose|vmap|jit)\(|\)|\b(?:rematted_computation|checkpoint)\b")


@dataclasses.dataclass(frozen=True, eq=False)
class Origin:
    """An equation's source information and that of the calls around it, read on demand."""

    info: Any
    parent: Origin | None
    primal: str  # The primitive that the user's line asked for.

    @functools.cached_property
    def frames(self) -> tuple[tuple[str, int], ...]:
        """(file, line) from the operation out to where jfuzz called the function."""
        return tuple((frame.file_name, frame.line_num) for frame in self._traceback())

    @functools.cached_property
    def user_frames(self) -> tuple[tuple[str, int], ...]:
        return tuple(frame for frame in self.frames if not _is_framework(frame[0]))

    @property
    def location(self) -> tuple[str, int]:
        """The innermost line of the user's; failing that, the outermost of a library."""
        library = [frame for frame in self.frames if _FRAMEWORK.search(frame[0])]
        return (*self.user_frames, *library[-1:], ("<unknown>", 0))[0]

    @property
    def called(self) -> str:
        """The name of the library function that the user's innermost line called."""
        name = ""
        for frame in self._traceback():
            if not _is_framework(frame.file_name):
                return name
            name = name if "traceback_util" in frame.file_name else frame.function_name
        return ""

    def _traceback(self) -> Iterator[Any]:
        for frame in self.info.traceback.frames if self.info.traceback else ():
            if frame.file_name.startswith(_JFUZZ) and not frame.file_name.endswith("demo.py"):
                break
            yield frame
        if self.parent:
            yield from self.parent._traceback()

    def _stacks(self) -> Iterator[str]:
        if self.parent:
            yield from self.parent._stacks()
        yield str(self.info.name_stack)

    @property
    def transposed(self) -> bool:
        return any("transpose(" in stack for stack in self._stacks())

    @property
    def differentiated(self) -> bool:
        return any("jvp(" in stack for stack in self._stacks())

    @property
    def scope(self) -> str:
        """The named scopes around the operation, which Linen fills with module names."""
        names = "/".join(_TRANSFORM.sub("", stack) for stack in self._stacks()).split("/")
        return "/".join(filter(None, names))

    def site(self, primitive: str) -> Site:
        file, line = self.location
        source = linecache.getline(file, line).strip()
        return Site(primitive, file, line, self.scope, self.transposed, source)


def _is_framework(file: str) -> bool:
    if file.startswith("<frozen") or _FRAMEWORK.search(file):
        return True
    return file.startswith(_STANDARD_LIBRARY) and "-packages" not in file

"""Where in the user's code an operation comes from."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import linecache
import pathlib
import re
from collections.abc import Iterator
from typing import Any

from jax.extend import source_info_util

from jfuzz._core.types import Site
from jfuzz._jaxpr import stated_modes
from jfuzz._jaxpr.libraries import framework_module, is_in, is_library

_JFUZZ = str(pathlib.Path(__file__).parents[1] / "_")[:-1]
_STATED_MODE = re.compile(rf"{stated_modes.SCOPE}(\d+)")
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
        return tuple(frame for frame in self.frames if not is_library(frame[0]))

    @property
    def location(self) -> tuple[str, int]:
        """The innermost line of the user's; failing that, the outermost of a library."""
        library = [frame for frame in self.frames if framework_module(frame[0])]
        return (*self.user_frames, *library[-1:], ("<unknown>", 0))[0]

    @property
    def called(self) -> str:
        """The name of the library function that the user's innermost line called."""
        name = ""
        for frame in self._traceback():
            if not is_library(frame.file_name):
                return name
            if not is_in("jax._src.traceback_util", frame.file_name):
                name = frame.function_name
        return ""

    @functools.cached_property
    def library_calls(self) -> tuple[str, ...]:
        """The names of the library functions between the operation and the user's line."""
        inside = itertools.takewhile(lambda f: is_library(f.file_name), self._traceback())
        return tuple(frame.function_name for frame in inside)

    def is_inside(self, package: str) -> bool:
        """Whether `package` stands between the operation and the user's line."""
        return any(is_in(package, file) for file, _ in self.frames[: len(self.library_calls)])

    @property
    def states_mode(self) -> bool:
        """Whether `stated_modes` marked the innermost call from outside JAX, and no outer one."""
        line = next((line for file, line in self.frames if not is_in("jax", file)), None)
        return str(line) in _STATED_MODE.findall("/".join(self._stacks()))

    def _traceback(self) -> Iterator[Any]:
        for frame in self.info.traceback.frames if self.info.traceback else ():
            if frame.file_name.startswith(_JFUZZ) and not frame.file_name.endswith("demo.py"):
                break
            yield frame
        if self.parent:
            yield from self.parent._traceback()

    def as_source(self) -> Any:
        """A context in which new operations seem to come from this one's line and scope."""
        origin = self
        while origin.parent and origin.user_frames == origin.parent.user_frames:
            origin = origin.parent
        stack = source_info_util.current_name_stack()
        for name in filter(None, self.scope.split("/")):
            stack = stack.extend(name)
        return source_info_util.user_context(origin.info.traceback, name_stack=stack)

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
        return "/".join(name for name in names if name and not _STATED_MODE.match(name))

    def site(self, primitive: str) -> Site:
        file, line = self.location
        source = linecache.getline(file, line).strip()
        return Site(primitive, file, line, self.scope, self.transposed, source)

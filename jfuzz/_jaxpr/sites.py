"""Where in the user's code an operation comes from."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import linecache
import pathlib
import re
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend import source_info_util

from jfuzz._core.types import Frame, Site
from jfuzz._jaxpr import stated_modes
from jfuzz._jaxpr.borrowed_lines import borrowing
from jfuzz._jaxpr.libraries import (
    framework_module,
    installed_package,
    is_in,
    is_library,
    is_onnx_operator,
)

_JFUZZ = str(pathlib.Path(__file__).parents[1] / "_")[:-1]
_STATED_MODE = re.compile(rf"{stated_modes.SCOPE}(\d+)")
_TRANSFORM = re.compile(r"(?:jvp|transpose|vmap|jit)\(|\)|\b(?:rematted_computation|checkpoint)\b")


class Span(NamedTuple):
    """An expression in the source."""

    code: types.CodeType
    place: tuple[int, int, int, int]  # The line and column of its start, and of its end.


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

    @functools.cached_property
    def span(self) -> Span | None:
        """The innermost expression outside JAX, which may be a library's."""
        traceback = self.info.traceback
        for code, offset in zip(*traceback.raw_frames()) if traceback else ():
            if _is_jfuzzs(code.co_filename):
                break
            if _is_worth_showing(code.co_filename):
                return Span(code, traceback.code_addr2location(code, offset))
        return self.parent.span if self.parent else None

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
            if _is_jfuzzs(frame.file_name):
                break
            yield frame
        if self.parent:
            yield from self.parent._traceback()

    def as_source(self) -> contextlib.AbstractContextManager[None]:
        """A context in which new operations seem to come from this one's line and scope."""
        origin = self
        while origin.parent and origin.user_frames == origin.parent.user_frames:
            origin = origin.parent
        stack = source_info_util.current_name_stack()
        for name in filter(None, self.scope.split("/")):
            stack = stack.extend(name)
        return borrowing(origin.info.traceback, stack)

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
        here, stack = _frame(*self.location), self._own_frames()
        below = itertools.takewhile(lambda frame: frame not in stack, self.frames)
        library = next((_frame(*f) for f in below if _is_worth_showing(f[0])), None)
        return Site(
            *(primitive, here.file, here.line, self.scope, self.transposed, here.source),
            stack=tuple(_frame(*frame) for frame, _ in itertools.groupby(reversed(stack))),
            library=library,
        )

    def _own_frames(self) -> list[tuple[str, int]]:
        """Where everything is installed, the package of the function under test is the user's."""
        packages = [installed_package(file) for file, _ in self.user_frames]
        own = "" if "" in packages or not packages else packages[-1]
        return [frame for frame, package in zip(self.user_frames, packages) if package == own]


def _is_jfuzzs(file: str) -> bool:
    """Whether a traceback ends at it, as it is where jfuzz called the function."""
    return file.startswith(_JFUZZ) and not (file.endswith("demo.py") or is_onnx_operator(file))


def _frame(file: str, line: int) -> Frame:
    return Frame(file, line, linecache.getline(file, line).strip())


@functools.cache
def _is_worth_showing(file: str) -> bool:
    """The inside of JAX or of Python tells a reader no more than the primitive's name does."""
    is_pythons = is_library(file) and not framework_module(file)
    return not (is_pythons or is_in("jax", file) or is_in("jaxlib", file))

"""Where in the user's code an operation comes from."""

from __future__ import annotations

import dataclasses
import dis
import functools
import itertools
import linecache
import pathlib
import re
import sysconfig
from collections.abc import Iterator
from typing import Any

from jax.extend import source_info_util

from jfuzz._core.types import Site

_JFUZZ = str(pathlib.Path(__file__).parents[1] / "_")[:-1]
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_FRAMEWORK = re.compile(r"-packages[/\\](jax|jaxlib|flax|optax|equinox|chex|haiku|jaxtyping)[/\\]")
_JAX = re.compile(r"[/\\]jax[/\\]_src[/\\]|contextlib.py")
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

    @functools.cached_property
    def library_calls(self) -> tuple[str, ...]:
        """The names of the library functions between the operation and the user's line."""
        inside = itertools.takewhile(lambda f: _is_framework(f.file_name), self._traceback())
        return tuple(frame.function_name for frame in inside)

    @property
    def keywords(self) -> set[str]:
        """The names of the keyword arguments in the innermost call from outside JAX."""
        for code, offset in zip(*self.info.traceback.raw_frames()) if self.info.traceback else ():
            if not _JAX.search(code.co_filename):
                return _keywords_at(code, offset)
        return self.parent.keywords if self.parent else set()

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
        return "/".join(filter(None, names))

    def site(self, primitive: str) -> Site:
        file, line = self.location
        source = linecache.getline(file, line).strip()
        return Site(primitive, file, line, self.scope, self.transposed, source)


def _keywords_at(code: Any, offset: int) -> set[str]:
    """From the bytecode, since a notebook or a REPL may have no source."""
    before = [step for step in dis.get_instructions(code) if step.offset <= offset]
    *_, names, call = [step for step in before if step.opname not in ("PRECALL", "EXTENDED_ARG")]
    if call.opname == "KW_NAMES":  # Python 3.11 may already call at PRECALL.
        names = call
    has_names = names.opname == "KW_NAMES" or call.opname == "CALL_KW"
    return set(code.co_consts[names.arg]) if has_names else set()


def _is_framework(file: str) -> bool:
    if file.startswith("<frozen") or _FRAMEWORK.search(file):
        return True
    return file.startswith(_STANDARD_LIBRARY) and "-packages" not in file

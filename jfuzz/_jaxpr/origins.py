"""Where in the user's code an operation comes from."""

from __future__ import annotations

import contextlib
import dataclasses
import dis
import functools
import inspect
import itertools
import os
import pathlib
import re
import sys
import types
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util

from jfuzz._core.types import Frame, Site
from jfuzz._jaxpr import internals

UNKNOWN_FILE = "<unknown>"
_JFUZZ = str(pathlib.Path(__file__).parents[1] / "_")[:-1]
STATED_MODE_SCOPE = "jfuzz_mode_stated_on_line_"
_STATED_MODE = re.compile(rf"{STATED_MODE_SCOPE}(\d+)")
KERNEL_MEMORY = "kernel memory"
_NAMES = {"flawed": KERNEL_MEMORY}  # Of jfuzz's own primitives, in reports.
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
    is_kernel: bool = False  # Whether this is a `pallas_call`.

    @functools.cached_property
    def frames(self) -> tuple[tuple[str, int], ...]:
        """(file, line) from the operation out to where jfuzz called the function."""
        return tuple((frame.file_name, frame.line_num) for frame in self._traceback())

    @functools.cached_property
    def user_frames(self) -> tuple[tuple[str, int], ...]:
        own = [frame for frame in self.frames if not is_library(frame[0])]
        return tuple(frame for frame in own if frame not in self._forwarding)

    @functools.cached_property
    def _forwarding(self) -> frozenset[tuple[str, int]]:
        """The lines at which a decorator or a wrapper only passes its arguments on."""
        traceback = self.info.traceback
        lines = frozenset(
            (code.co_filename, traceback.code_addr2line(code, offset))
            for code, offset in (zip(*traceback.raw_frames()) if traceback else ())
            if _forwards(code, offset)
        )
        return lines | self.parent._forwarding if self.parent else lines

    @functools.cached_property
    def location(self) -> tuple[str, int]:
        """The innermost line of the user's; failing that, the outermost of a library.

        JAX's transformations are passed over, and so is a wrapper unless it calls a bare operation.
        """
        if self.user_frames:
            return self.user_frames[0]
        library = [frame for frame in reversed(self.frames) if framework_module(frame[0])]
        working = [frame for frame in library if frame not in self._forwarding]
        beyond_jax = (frame for frame in working if _is_worth_showing(frame[0]))
        formulas = (frame for frame in working if _holds_formulas(frame[0]))
        wrappers = (frame for frame in self.frames if not is_library(frame[0]))
        called = (frame for frame in library[:1] if frame in working)
        return next(itertools.chain(beyond_jax, formulas, wrappers, called), (UNKNOWN_FILE, 0))

    @functools.cached_property
    def span(self) -> Span | None:
        """The innermost expression outside JAX, which may be a library's."""
        traceback = self.info.traceback
        for code, offset in zip(*traceback.raw_frames()) if traceback else ():
            if is_jfuzzs(code.co_filename):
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
            if not is_in(internals.TRACEBACK_FILTER, frame.file_name):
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

    def is_under(self, package: str) -> bool:
        """Whether `package` is anywhere among its callers."""
        return any(is_in(package, file) for file, _ in self.frames)

    @property
    def in_kernel(self) -> bool:
        return self.is_kernel or bool(self.parent and self.parent.in_kernel)

    @property
    def has_own_line(self) -> bool:
        """Or else only that of the call around it."""
        return not self.parent or self.user_frames != self.parent.user_frames

    @property
    def states_mode(self) -> bool:
        """Whether `annotating` marked the innermost call from outside JAX, and no outer one."""
        line = next((line for file, line in self.frames if not is_in("jax", file)), None)
        return str(line) in _STATED_MODE.findall("/".join(self._stacks()))

    def _traceback(self) -> Iterator[Any]:
        for frame in self.info.traceback.frames if self.info.traceback else ():
            if is_jfuzzs(frame.file_name):
                break
            yield frame
        if self.parent:
            yield from self.parent._traceback()

    def as_source(self) -> contextlib.AbstractContextManager[None]:
        """A context in which new operations seem to come from this one's line and scope."""
        origin = self
        while origin.parent and not origin.has_own_line:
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
    def is_recomputed(self) -> bool:
        """Whether `jax.checkpoint` runs it a second time."""
        return any("rematted_computation" in stack for stack in self._stacks())

    @property
    def scope(self) -> str:
        """The named scopes around the operation, which Linen fills with module names."""
        names = "/".join(_TRANSFORM.sub("", stack) for stack in self._stacks()).split("/")
        modules = (name for name in names if "->" not in name)  # `einsum` names a scope too.
        return "/".join(name for name in modules if name and not _STATED_MODE.match(name))

    def site(self, primitive: str) -> Site:
        primitive = _NAMES.get(primitive, primitive)
        here, stack = Frame.at(*self.location), self._own_frames()
        below = itertools.takewhile(lambda frame: frame not in stack, self.frames)
        library = next((Frame.at(*f) for f in below if _is_worth_showing(f[0])), None)
        return Site(
            *(primitive, here.file, here.line, self.scope, self.transposed, here.source),
            stack=tuple(Frame.at(*frame) for frame, _ in itertools.groupby(reversed(stack))),
            library=library,
        )

    def _own_frames(self) -> list[tuple[str, int]]:
        """Where everything is installed, the package of the function under test is the user's."""
        packages = [installed_package(file) for file, _ in self.user_frames]
        own = "" if "" in packages or not packages else packages[-1]
        return [frame for frame, package in zip(self.user_frames, packages) if package == own]


def _forwards(code: types.CodeType, offset: int) -> bool:
    """Whether a function of `*args` is at a call like `fn(*args, **kwargs)`."""
    takes_any = code.co_flags & inspect.CO_VARKEYWORDS or code.co_freevars
    is_wrapper = code.co_flags & inspect.CO_VARARGS and takes_any
    return bool(is_wrapper) and dis.opname[code.co_code[offset]] == "CALL_FUNCTION_EX"


def _holds_formulas(file: str) -> bool:
    packages = *internals.COMPOSITE_FUNCTIONS, internals.RANDOM
    return any(is_in(package, file) for package in packages) and not is_in(
        internals.VECTORIZE, file
    )


@functools.cache
def is_jfuzzs(file: str) -> bool:
    """Whether a traceback ends at it, as it is where jfuzz called the function."""
    return file.startswith(_JFUZZ) and not (file.endswith("demo.py") or is_onnx_operator(file))


@functools.cache
def _is_worth_showing(file: str) -> bool:
    """The inside of JAX or of Python tells a reader no more than the primitive's name does."""
    is_pythons = is_library(file) and not framework_module(file)
    return not (is_pythons or is_in("jax", file) or is_in("jaxlib", file))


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


# Part of the key of JAX's cache of traces. A jitted function such as `jnp.where` would otherwise
# keep a borrowed line, and give it to every later caller.
_borrowed = jax.make_user_context()


@contextlib.contextmanager
def borrowing(traceback: Hashable, names: source_info_util.NameStack) -> Iterator[None]:
    with _borrowed(traceback), source_info_util.user_context(traceback, name_stack=names):
        yield


def place(file: str, line: int) -> str:
    """`file:line`, as short as it can be while an editor or a reader still finds it."""
    if re.search(r"ipykernel_\d+[/\\]|^<ipython-input", file):
        return f"{_cell_name(file)}, line {line}"
    if package := re.search(r"(?:site|dist)-packages[/\\](.*)", file):
        return f"{package[1]}:{line}"
    with contextlib.suppress(OSError):  # The working directory may be gone.
        file = file.removeprefix(os.getcwd() + os.sep)
    return f"{file}:{line}"


def _cell_name(file: str) -> str:
    with contextlib.suppress(KeyError, AttributeError, TypeError):  # Not a cell of this kernel.
        return sys.modules["IPython"].get_ipython().compile.format_code_name(file)[1]
    return "a notebook cell"

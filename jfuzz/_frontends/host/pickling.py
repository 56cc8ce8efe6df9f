"""Packs a function for a worker, which must see the user's modules as the user's process does."""

from __future__ import annotations

import contextlib
import inspect
import pickle
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from types import ModuleType

import cloudpickle

from jfuzz._core.types import InputError
from jfuzz._frontends.host import callee


@contextlib.contextmanager
def by_value(modules: Iterable[ModuleType]) -> Iterator[None]:
    """In this block, a pickle holds what it needs from these modules, and doesn't import them."""
    with contextlib.ExitStack() as stack:
        for module in modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def packed(called: callee.Callee, name: str) -> bytes:
    """The function, and the globals of the user's modules that it can reach."""
    own = _users_modules()
    importable = {name: module for name, module in own.items() if _can_be_imported(name)}
    with by_value(module for name, module in own.items() if name not in importable):
        reached: set[str] = set()
        try:
            function = callee.pickled(tuple(called), reached)
        except Exception as error:
            raise InputError(
                f"{name} or its params can't be sent to a worker ({error}). Open libraries, files "
                "and connections inside the function or in a module that it imports, or use "
                "workers=0."
            ) from error
        # A script isn't run again, but it may import a module only for what that registers.
        for script in reached & (own.keys() - importable.keys() | {"__main__"}):
            held = vars(sys.modules[script]).values()
            reached |= {value.__name__ for value in held if isinstance(value, ModuleType)}
        modules: callee.Globals = {}
        while waiting := [n for n in importable if n in reached and n not in modules]:
            modules |= {n: _globals_of(importable[n], reached) for n in waiting}
    return pickle.dumps((modules, function))


def _globals_of(module: ModuleType, reached: set[str]) -> dict[str, bytes]:
    """One that can't be pickled stays as the worker's own import makes it."""
    public = {name: value for name, value in vars(module).items() if not name.startswith("__")}
    packs = {name: callee.pickled_if_possible(value, reached) for name, value in public.items()}
    return {name: pack for name, pack in packs.items() if pack}


def _users_modules() -> dict[str, ModuleType]:
    """Those that are neither Python's, nor installed, nor jfuzz's."""
    found, pythons = {}, sysconfig.get_path("stdlib")
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if isinstance(file, str) and file.endswith(".py") and module.__name__ == name:
            is_installed = "-packages" in file or file.startswith(pythons)
            if not is_installed and name.partition(".")[0] not in ("jfuzz", "__main__"):
                found[name] = module
    return found


def _can_be_imported(name: str) -> bool:
    """Not if it was loaded from a path, nor if importing it is what started this search."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == name:
            return False
    package = name.partition(".")[0]
    return any(finder.find_spec(package, None) for finder in sys.meta_path)

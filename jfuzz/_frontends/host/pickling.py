"""Packs what a worker needs, so that it imports little and its tracebacks name real files."""

from __future__ import annotations

import contextlib
import io
import marshal
import sys
import sysconfig
from types import CodeType, ModuleType

import cloudpickle

from jfuzz._core.types import InputError
from jfuzz._frontends.host.function import HostFunction


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, thing: object) -> object:
        if isinstance(thing, CodeType):  # Cloudpickle would drop the name of its file.
            return marshal.loads, (marshal.dumps(thing),)
        return super().reducer_override(thing)


def pickled(thing: object, by_value: ModuleType | None = None) -> bytes:
    """What it needs from the module `by_value` goes with it, and is not imported."""
    with contextlib.ExitStack() as stack, io.BytesIO() as file:
        if by_value and by_value.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(by_value)
            stack.callback(cloudpickle.unregister_pickle_by_value, by_value)
        _Pickler(file).dump(thing)
        return file.getvalue()


def packed(function: HostFunction, first: tuple[object, ...]) -> bytes:
    """With its params. The user's own module goes by value if it can.

    It often imports JAX, which would take seconds after each crash.
    """
    fn = function.__wrapped__
    module = sys.modules.get(getattr(getattr(fn, "func", fn), "__module__", ""))
    file = getattr(module, "__file__", None) or ""
    is_installed = "-packages" in file or file.startswith(sysconfig.get_path("stdlib"))
    if file.endswith(".py") and not is_installed:
        with contextlib.suppress(Exception):
            return pickled((fn, first), module)
    try:
        return pickled((fn, first))
    except Exception as error:
        raise InputError(
            f"{function.__name__} or its params can't be sent to a worker ({error}). Open "
            "libraries, files and connections inside the function or in a module that it imports, "
            "or use workers=0."
        ) from error

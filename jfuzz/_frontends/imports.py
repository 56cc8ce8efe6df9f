"""Finds the things that a command line names as `module:name`."""

from __future__ import annotations

import functools
import importlib
import os
import pathlib
import sys
import traceback
from typing import Any

from jfuzz._core.types import InputError


def resolve(text: str) -> Any:
    """`module:name`, `path/file.py:name`, or either with `()` for what the function returns."""
    where, _, name = text.removesuffix("()").rpartition(":")
    if not where or not name:
        raise InputError(f"{text!r} must have the form module:name, as in model:loss.")
    module = import_module(where)
    try:
        thing = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        origin = getattr(module, "__file__", None) or where
        raise InputError(f"{origin} has no {name!r}. Define it at the top level.") from None
    try:
        return thing() if text.endswith("()") else thing
    except Exception as error:
        raise InputError(f"Calling {text} failed:\n{_users_traceback(error)}") from error


def import_module(where: str) -> Any:
    file = pathlib.Path(where).resolve() if where.endswith(".py") else None
    if file and not file.is_file():
        raise InputError(f"There is no file {where}.")
    directory, name = (str(file.parent), file.stem) if file else (os.getcwd(), where)
    if directory not in sys.path:  # As `python file.py` and `python -m module` would have it.
        sys.path.insert(0, directory)
    try:
        module = importlib.import_module(name)
    except SystemExit as error:
        raise InputError(
            f'Importing {where} ends the program. Put its script under `if __name__ == "__main__"`.'
        ) from error
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise InputError(
                f"There is no module {name!r} here or installed. Run jfuzz from its directory, "
                "or give its file, as in path/model.py:loss."
            ) from error
        raise InputError(f"Importing {where} failed:\n{_users_traceback(error)}") from error
    if file and pathlib.Path(getattr(module, "__file__", None) or "").resolve() != file:
        raise InputError(f"{where} has the name of another module, {name!r}. Rename the file.")
    return module


def _users_traceback(error: Exception) -> str:
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename != __file__ and "importlib" not in frame.filename
    ]
    return "".join(traceback.format_list(frames) + traceback.format_exception_only(error)).rstrip()

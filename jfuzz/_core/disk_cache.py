"""JAX's persistent compilation cache, for programs that own their process, such as the command.

The library itself never uses this, because it leaves the user's JAX settings alone.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import pathlib
import re
import stat
import sys
import warnings
from collections.abc import Callable, Iterator

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

MOST_BYTES = 128 << 20  # JAX lists the whole folder at each write, so a larger one would be slow.
_FOLDER, _SIZE = "jax_compilation_cache_dir", "jax_compilation_cache_max_size"
_LEAST_SECONDS = "jax_persistent_cache_min_compile_time_secs"
_UNREADABLE = re.compile("Error reading persistent compilation cache entry for '(.+?)'")
_JAX_DEFAULTS = {_FOLDER: None, _SIZE: -1, _LEAST_SECONDS: 1.0}


@contextlib.contextmanager
def turned_on() -> Iterator[None]:
    """Keeps on disk what the block compiles. Each setting that the user has made stays."""
    changes = _changes()
    before = {name: jax.config.values[name] for name in changes}
    _apply(changes)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Cache value for key .* exceeds the maximum")
            warnings.filterwarnings("always", _UNREADABLE.pattern)
            warnings.showwarning = functools.partial(_mend_or_show, warnings.showwarning)
            yield
    finally:
        _apply(before)


@contextlib.contextmanager
def turned_off() -> Iterator[None]:
    """The block neither reads nor writes the cache, whatever the user's settings are."""
    before = {_FOLDER: jax.config.values[_FOLDER]}
    _apply({_FOLDER: None})
    try:
        yield
    finally:
        _apply(before)


def _mend_or_show(show: Callable[..., None], message: Warning | str, *origin: object) -> None:
    """JAX never replaces an entry that it can't read, but writes a new one if that is gone.

    It names only the program, so the other entries of that name go too.
    """
    if unreadable := _UNREADABLE.match(str(message)):
        folder = pathlib.Path(jax.config.values[_FOLDER] or "")
        entries = list(folder.glob(f"{glob.escape(unreadable[1])}-*-cache"))
        if entries and os.access(folder, os.W_OK):
            for entry in entries:
                entry.unlink(missing_ok=True)
            return
    show(message, *origin)


def _date_entries(folder: pathlib.Path) -> None:
    """A write that is cut short leaves no time of use, and JAX then fails at every later write."""
    names = set(os.listdir(folder))
    for key in (name.removesuffix("-cache") for name in names if name.endswith("-cache")):
        if f"{key}-atime" not in names:
            (folder / f"{key}-atime").touch()


def _changes() -> dict[str, object]:
    settings = jax.config.values
    if not settings["jax_enable_compilation_cache"]:
        return {}
    wanted: dict[str, object] = {_LEAST_SECONDS: 0.0}  # Most of a search's programs take less.
    if settings[_FOLDER] is None:  # In the user's own folder, a bound would evict their entries.
        if (folder := _private_folder()) is None:
            return {}
        wanted |= {_FOLDER: str(folder), _SIZE: MOST_BYTES}
    return {name: v for name, v in wanted.items() if settings[name] == _JAX_DEFAULTS[name]}


def _apply(settings: dict[str, object]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    if _FOLDER in settings:
        compilation_cache.reset_cache()  # JAX reads the folder only once.


def _private_folder() -> pathlib.Path | None:
    """The cache holds machine code, so whoever can write to it can run code as this user."""
    try:
        folder = platformdirs.user_cache_path("jfuzz", appauthor=False)
        if not folder.is_absolute():  # There is no home.
            return None
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = folder.resolve()
        problem = _problem_with(folder) if os.name == "posix" else None
        if not problem:
            _date_entries(folder)
    except (OSError, RuntimeError):
        return None
    if problem:
        print(
            f"jfuzz: compilations are not kept in {folder}, because {problem}. Make it yours "
            "alone, or name another folder in JAX_COMPILATION_CACHE_DIR.",
            file=sys.stderr,
        )
    return folder if not problem and os.access(folder, os.W_OK) else None


def _problem_with(folder: pathlib.Path) -> str | None:
    status = folder.stat()
    if status.st_uid != os.geteuid():
        return "it belongs to another user"
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return "others can write to it"
    for parent in folder.parents:
        if parent.stat().st_mode & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH:
            return f"others can replace what is in {parent}"
    return None

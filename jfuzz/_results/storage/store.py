"""The directory of a campaign: one writer at a time, and any number of readers."""

from __future__ import annotations

import contextlib
import errno
import os
import pathlib
from collections.abc import Mapping

import filelock
import numpy as np

from jfuzz._core.types import InputError, PyTree
from jfuzz._results.result import Result
from jfuzz._results.storage import locking, records
from jfuzz._results.storage.files import Json, Writer, partial_name, reading, sync_directory

RESULT, CHECKPOINT = "result.npz", "checkpoint.npz"
# How the names start of what a process leaves if it is killed before its first save is whole.
_LEFTOVERS = (locking.LOCK, partial_name(RESULT))
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

Path = str | os.PathLike[str]


class Store:
    """Saves into a campaign's directory, which it keeps locked until `close`.

    A save that raises `OSError` leaves the earlier files whole.
    """

    def __init__(self, path: pathlib.Path) -> None:
        self.path = path.absolute()  # The working directory may change during a run.
        self._identity: dict[str, Json] = {}
        try:
            self._lock = locking.acquire(self.path)
        except filelock.Timeout:
            raise InputError(
                f"Another run is saving to {path}. Wait for it to end, or use another directory."
            ) from None
        except OSError as error:
            raise _unwritable(path, error) from None

    @classmethod
    def create(cls, path: Path, result: Result, identity: dict[str, Json] | None = None) -> Store:
        """Starts a campaign in a new or empty directory. `identity` is kept with every result."""
        directory = _as_path(path)
        try:
            _require_vacant(directory)
            is_new = not directory.exists()
            directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise _unwritable(directory, error) from None
        store = cls(directory)
        try:
            _require_vacant(directory)  # Another run may have come and gone before the lock.
            store._identity = identity or {}
            store.save_result(result)
        except BaseException:
            store.close()
            if not (directory / RESULT).exists():
                with contextlib.suppress(OSError):
                    (directory / locking.LOCK).unlink(missing_ok=True)
                    if is_new:
                        directory.rmdir()
            raise
        sync_directory(store.path.parent)
        return store

    @classmethod
    def open(cls, path: Path) -> Store:
        """Goes on saving in an existing campaign."""
        identity = load_identity(path)
        store = cls(_result_file(path).parent)
        store._identity = identity
        for name in (RESULT, CHECKPOINT):
            (store.path / partial_name(name)).unlink(missing_ok=True)
        return store

    def save_result(self, result: Result) -> None:
        writer = Writer()
        document = {"identity": self._identity, "result": records.encode(result, writer)}
        locking.require_held(self._lock)
        writer.save(self.path / RESULT, document)

    def save_checkpoint(self, meta: dict[str, Json], arrays: Mapping[str, np.ndarray]) -> None:
        writer = Writer()
        entries = {name: writer.array(array) for name, array in arrays.items()}
        locking.require_held(self._lock)
        writer.save(self.path / CHECKPOINT, {"meta": meta, "arrays": entries})

    def close(self) -> None:
        self._lock.release()


def load(path: Path, *, like: PyTree = None) -> Result:
    """Reads the `Result` that `jfuzz.run(..., save_to=path)` wrote, or is still writing.

    Loading runs no code from the file, so custom pytree nodes come back as dicts of their
    children. To get their classes back, pass one example or the seeds as `like`, or
    `(example, output)` where the output has such nodes too. Static fields are taken from `like`.
    """
    with reading(_result_file(path)) as reader:
        return records.decode_result(reader, like)


def load_identity(path: Path) -> dict[str, Json]:
    """What `Store.create` was given as `identity`, after a round trip through JSON."""
    with reading(_result_file(path)) as reader:
        return dict(reader.document["identity"])


def load_checkpoint(path: Path) -> tuple[dict[str, Json], dict[str, np.ndarray]] | None:
    """The last `meta` and `arrays` that were saved, or None if none were."""
    file = _result_file(path).with_name(CHECKPOINT)
    if not file.exists():
        return None
    with reading(file) as reader:
        entries = reader.document["arrays"]
        return reader.document["meta"], {name: reader.array(e) for name, e in entries.items()}


def _as_path(path: Path) -> pathlib.Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InputError(f"A campaign is named by the path of its directory, not by {path!r}.")
    if "://" in os.fspath(path):
        raise InputError(f"{path} is a URL. Campaigns live in a local or mounted directory.")
    return pathlib.Path(path).expanduser()


def _result_file(path: Path) -> pathlib.Path:
    given = _as_path(path)
    file = given if given.name == RESULT and os.path.isfile(given) else given / RESULT
    if not os.path.isfile(file):
        cause = f"it has no {RESULT}" if os.path.isdir(given) else "it is not a directory"
        raise InputError(
            f"There is no campaign at {given}: "
            f"{cause if os.path.exists(given) else 'it does not exist'}. "
            "Give the directory that a run was saved to."
        )
    return file


def require_vacant(path: Path) -> None:
    """Lets a run refuse a taken directory before it compiles."""
    try:
        _require_vacant(_as_path(path))
    except OSError as error:
        raise _unwritable(_as_path(path), error) from None


def _require_vacant(directory: pathlib.Path) -> None:
    if directory.is_dir():
        names = {name for name in os.listdir(directory) if not name.startswith(_LEFTOVERS)}
        if RESULT in names:
            raise InputError(
                f"{directory} already holds a campaign, and jfuzz never overwrites one. "
                "Resume it, or save to a new directory."
            )
        if names:
            raise InputError(
                f"{directory} is not empty (it has {min(names)}). Save to a new or empty directory."
            )
    elif os.path.lexists(directory):
        raise InputError(f"{directory} is a file. Save to a new or empty directory.")


def _unwritable(directory: pathlib.Path, error: OSError) -> Exception:
    if error.errno in _DISK_FULL:  # Not the caller's mistake, and a run can go on without saving.
        return error
    return InputError(f"Can't save to {directory}: {error.strerror}. Choose another directory.")

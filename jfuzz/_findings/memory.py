"""The failure that a test had last time, kept on disk in the format of a saved campaign."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import os
import pathlib
import re
import tempfile

from jfuzz._core.types import InputError, PyTree, take
from jfuzz._results import storage
from jfuzz._results.result import Result
from jfuzz._results.storage.store import RESULT

_LONGEST_NAME = 80


class Memory:
    """`search` tells what is searched. A failure of another search may be no valid input.

    A save is one rename, so any number of processes may read and write at once.
    """

    def __init__(self, folder: pathlib.Path, test: str, search: str) -> None:
        name = re.sub(r"[^\w.-]+", "_", test, flags=re.ASCII).strip("_.")[:_LONGEST_NAME]
        self.path = folder / f"{name}-{_digest(test)}"
        self._identity = {"search": _digest(search)}

    def recall(self, like: PyTree) -> Result | None:
        """None too if the file is damaged, since the search can find the failure again."""
        with contextlib.suppress(InputError, OSError):
            if storage.load_identity(self.path) == self._identity:
                return storage.load(self.path, like=like)
        return None

    def keep(self, result: Result) -> None:
        """Only its findings, so that trying them again is quick."""
        rows = result.failures, result.seeds_of_failures
        failures, seeds = take(rows, slice(0))
        emptied = {"failures": failures, "seeds_of_failures": seeds, "params_of_failures": None}
        self.path.mkdir(parents=True, exist_ok=True)
        if not (ignored := self.path.parent / ".gitignore").exists():
            ignored.write_text("*\n")
        with tempfile.TemporaryDirectory(dir=self.path.parent) as own:
            kept = dataclasses.replace(result, corpus=None, **emptied)
            storage.Store.create(own, kept, self._identity).close()
            os.replace(pathlib.Path(own, RESULT), self.path / RESULT)

    def forget(self) -> None:
        with contextlib.suppress(OSError):
            (self.path / RESULT).unlink()
            self.path.rmdir()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]

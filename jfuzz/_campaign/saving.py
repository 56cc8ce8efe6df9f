"""The one saver, for a campaign and for a loop over shapes."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

import numpy as np

from jfuzz._core.types import PyTree
from jfuzz._results import health, storage
from jfuzz._results.result import Result

_CHECKPOINT_SECONDS = 2.0
_CHECKPOINT_SHARE = 0.05  # Of the time, for states that are slow to write.
Checkpoint = tuple[dict[str, PyTree], dict[str, np.ndarray]]


class Saver:
    """Without a store it does nothing. A failure to write is a warning, and ends no search."""

    def __init__(self) -> None:
        self.store: storage.Store | None = None
        self.warnings: list[str] = []
        self._due_at = time.perf_counter()

    @property
    def is_due(self) -> bool:
        return self.store is not None and time.perf_counter() >= self._due_at

    def create(
        self, path: str | os.PathLike[str], first: Result, identity: dict[str, object]
    ) -> None:
        try:
            self.store = storage.Store.create(path, first, identity)
        except OSError as error:
            self.warnings = [health.not_saved(path, error)]

    def save(
        self, result: Callable[[], Result], checkpoint: Callable[[], Checkpoint] | None = None
    ) -> None:
        if not self.store:
            return
        started, self.warnings = time.perf_counter(), []
        try:
            self.store.save_result(result())
            if checkpoint:
                self.store.save_checkpoint(*checkpoint())
        except OSError as error:
            self.warnings = [health.not_saved(self.store.path, error)]
        now = time.perf_counter()
        self._due_at = now + max(_CHECKPOINT_SECONDS, (now - started) / _CHECKPOINT_SHARE)

    def close(self) -> None:
        if self.store:
            self.store.close()

"""pynndescent in a process of its own, because it compiles for minutes after it is installed.

That process runs this file as a script, so the file imports nothing of jfuzz, or of JAX.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import warnings
import weakref
from typing import Any, NamedTuple

import numpy as np

FEWEST_INDEXED = 512  # pynndescent is unreliable on tiny data.
_FARTHEST = 1e15  # Sums of squares of such coordinates still fit float32.
_PATIENCE_SECONDS = 5.0  # An answer takes milliseconds, unless the process is stuck or starved.


class Build(NamedTuple):
    """Rows are known by their number in order of arrival, and `start` is that of the first."""

    rows: np.ndarray
    start: int
    forget_below: int


class IndexProcess:
    """Takes one request at a time. It is killed once this object is dropped, or Python exits."""

    def __init__(self) -> None:
        self._requests: queue.SimpleQueue[Build | np.ndarray | None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[np.ndarray | None] = queue.SimpleQueue()
        self._is_working = False
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
        except OSError as error:
            warnings.warn(f"The archive's index can't start ({error}).", stacklevel=1)
            return
        ends = process, self._requests, self._answers
        threading.Thread(target=_relay, args=ends, daemon=True).start()
        weakref.finalize(self, _stop, process, self._requests)

    def is_idle(self, wait_seconds: float = 0.0) -> bool:
        """A process that has died never answers, so it is never idle again."""
        self._answer(wait_seconds)
        return not self._is_working

    def build(self, request: Build) -> None:
        self._ask(request)

    def nearest(self, queries: np.ndarray) -> np.ndarray | None:
        """The numbers of near rows, as [indexes, queries]; None if they aren't to be had now."""
        if not self.is_idle():
            return None
        self._ask(queries)
        return self._answer(_PATIENCE_SECONDS)

    def _ask(self, request: Build | np.ndarray) -> None:
        self._is_working = True
        self._requests.put(request)

    def _answer(self, wait_seconds: float) -> np.ndarray | None:
        try:
            answer = self._answers.get(self._is_working, wait_seconds)
        except queue.Empty:
            return None
        self._is_working = False
        return answer


def _relay(process: Any, requests: queue.SimpleQueue[Any], answers: queue.SimpleQueue[Any]) -> None:
    """In a thread, since a pipe blocks while its other end is busy."""
    with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError), process:
        while (request := requests.get()) is not None:
            pickle.dump(tuple(request) if isinstance(request, Build) else request, process.stdin)
            process.stdin.flush()
            answers.put(pickle.load(process.stdout))


def _stop(process: subprocess.Popen[bytes], requests: queue.SimpleQueue[Any]) -> None:
    process.kill()  # Numba keeps the functions that it has finished for the next campaign.
    requests.put(None)


class _Index:
    def __init__(self, rows: np.ndarray, start: int) -> None:
        import pynndescent

        rows, first = np.unique(rows, axis=0, return_index=True)  # Duplicates split the graph.
        self.numbers, self.graph = start + first, None
        if len(rows) >= FEWEST_INDEXED:
            self.centre = np.median(rows, 0)
            self.scale = np.abs(rows - self.centre).mean()
            self.graph = pynndescent.NNDescent(
                self._scaled(rows), n_neighbors=20, random_state=0, n_jobs=1
            )
            self.nearest(rows[:2])  # It compiles too.

    def _scaled(self, rows: np.ndarray) -> np.ndarray:
        return np.clip((rows - self.centre) / self.scale, -_FARTHEST, _FARTHEST).astype(np.float32)

    def nearest(self, queries: np.ndarray) -> np.ndarray:
        if self.graph is None:
            return np.full(len(queries), self.numbers[0])
        return self.numbers[self.graph.query(self._scaled(queries), k=8, epsilon=0.15)[0][:, 0]]


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the campaign to handle.
    warnings.simplefilter("ignore")
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not get among the answers.
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        """Ends the process when the campaign's has died, also while Numba compiles."""
        with open(0, "rb") as stream, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                requests.put(pickle.load(stream))
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    indexes: dict[int, _Index] = {}
    while True:
        answer = None
        if isinstance(request := requests.get(), tuple):
            rows, start, forget_below = request
            indexes = {first: index for first, index in indexes.items() if first >= forget_below}
            indexes[start] = _Index(rows, start)
        else:
            answer = np.array([index.nearest(request) for index in indexes.values()])
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()

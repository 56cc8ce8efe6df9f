"""Whether the host remembers a row near a query.

Rows are kept in segments. Once there are several, each full one is searched through an index, which
misses a near row now and then. The count of rows decides when that begins, so timing doesn't.
"""

from __future__ import annotations

import collections
import contextlib
import os
import pickle
import subprocess
import sys
import warnings
from collections.abc import Callable
from concurrent import futures

import numpy as np

from jfuzz._core.clock import is_stopping
from jfuzz._engine.corpus import nearest_row
from jfuzz._frontends.host.callee import detach

SEGMENT = 65_536  # Rows. An index can't grow cheaply, so a full one is left alone.
MOST_SEGMENTS = 16  # Full ones. Beyond this, the oldest is forgotten.
FEWEST_INDEXED = 3  # Segments. Exact search fills the time in which pynndescent starts.
_FEWEST_DISTINCT = 512  # Rows. pynndescent is unreliable on tiny data.
_FARTHEST = 1e15  # Sums of squares of such coordinates still fit float32.
_POLL_SECONDS = 0.05
Work = Callable[[np.ndarray], np.ndarray | None]
Answer = futures.Future[np.ndarray | None]


class Neighbours:
    def __init__(self, dimensions: int) -> None:
        self._full: collections.deque[np.ndarray] = collections.deque(maxlen=MOST_SEGMENTS)
        self._newest = np.zeros((0, dimensions), np.float32)
        self._process: _IndexProcess | None = None
        self._is_closed = False

    @property
    def rows(self) -> np.ndarray:
        return np.concatenate([*self._full, self._newest])

    def add(self, rows: np.ndarray) -> None:
        finite = rows[np.isfinite(rows).all(1)]
        self._newest = np.concatenate([self._newest, finite], dtype=np.float32)
        while len(self._newest) >= SEGMENT:
            segment, self._newest = np.split(self._newest, [SEGMENT])
            self._full.append(segment)
            self._submit(_add_index, segment)

    def knows(self, queries: np.ndarray, threshold: float) -> np.ndarray:
        """Per query: some row is at most `threshold` away. False for a non-finite query."""
        known = np.zeros(len(queries), bool)
        (finite,) = np.isfinite(queries).all(1).nonzero()
        if not len(finite):
            return known
        is_indexed = len(self._full) >= FEWEST_INDEXED
        asked = self._submit(_nearest_indexed, queries[finite]) if is_indexed else None
        known[finite] = nearest_row(self._newest, queries[finite]) <= threshold
        if asked and (distances := self._answer(asked)) is not None:
            known[finite] |= distances <= threshold
            return known
        for segment in reversed(self._full):  # The newest rows are the likeliest to be near.
            if len(left := finite[~known[finite]]):
                known[left] = nearest_row(segment, queries[left]) <= threshold
        return known

    def _submit(self, work: Work, rows: np.ndarray) -> Answer | None:
        if self._is_closed:
            return None
        self._process = self._process or _IndexProcess()
        return self._process.submit(work, rows)

    def _answer(self, asked: Answer) -> np.ndarray | None:
        """None if the search is to end first, or the index has failed."""
        while not futures.wait([asked], _POLL_SECONDS).done:
            if is_stopping():
                return None
        if error := asked.exception():
            warnings.warn(f"The archive goes on without its index ({error!r}).", stacklevel=1)
            self.close()
            return None
        return asked.result()

    def close(self) -> None:
        self._is_closed = True
        if self._process:
            self._process.close()
            self._process = None


class _IndexProcess:
    """pynndescent has a process of its own, as it compiles for minutes after it is installed."""

    def __init__(self) -> None:
        self._relay = futures.ThreadPoolExecutor(1)  # A pipe blocks while its other end is busy.
        self._process = self._relay.submit(
            subprocess.Popen,
            [sys.executable, "-c", f"from {__name__} import _serve; _serve({os.getpid()})"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)},
        )

    def submit(self, work: Work, rows: np.ndarray) -> Answer:
        def ask() -> np.ndarray | None:
            process = self._process.result()
            assert process.stdin and process.stdout
            pickle.dump((work, rows), process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)

        return self._relay.submit(ask)

    def close(self) -> None:
        if not self._process.exception():
            self._process.result().kill()  # Numba keeps what it has finished for the next time.
            self._relay.shutdown(cancel_futures=True)
            self._process.result().communicate()


class _Index:
    def __init__(self, rows: np.ndarray) -> None:
        import pynndescent

        self.rows, self.graph = np.unique(rows, axis=0), None  # Duplicates split the graph.
        if len(self.rows) >= _FEWEST_DISTINCT:
            self.centre = np.median(self.rows, 0)
            self.scale = np.abs(self.rows - self.centre).mean()
            self.graph = pynndescent.NNDescent(
                self._scaled(self.rows), n_neighbors=20, random_state=0, n_jobs=1
            )
            self.distances(rows[:2])  # This compiles too.

    def _scaled(self, rows: np.ndarray) -> np.ndarray:
        return np.clip((rows - self.centre) / self.scale, -_FARTHEST, _FARTHEST).astype(np.float32)

    def distances(self, queries: np.ndarray) -> np.ndarray:
        if self.graph is None:
            return nearest_row(self.rows, queries)
        numbers, _ = self.graph.query(self._scaled(queries), k=8, epsilon=0.15)
        return np.linalg.norm(np.float64(self.rows[numbers[:, 0]]) - queries, axis=1)


# The rest runs in the index's process.
_indexes: collections.deque[_Index] = collections.deque(maxlen=MOST_SEGMENTS)


def _serve(parent: int) -> None:
    detach(parent)
    warnings.simplefilter("ignore")
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not get among the answers.
    with contextlib.suppress(EOFError):  # The campaign's process has ended.
        while True:
            work, rows = pickle.load(sys.stdin.buffer)
            pickle.dump(work(rows), answers)
            answers.flush()


def _add_index(rows: np.ndarray) -> None:
    _indexes.append(_Index(rows))


def _nearest_indexed(queries: np.ndarray) -> np.ndarray:
    return np.min([index.distances(queries) for index in _indexes], 0)

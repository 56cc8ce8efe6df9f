"""Nearest neighbours on the host: pynndescent indexes for old rows, exact search for the rest."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

SEGMENT = 65_536  # Rows per index. An index can't grow cheaply, so a full one is left alone.
MOST_SEGMENTS = 4  # Beyond this, the oldest is forgotten.
_FEWEST_INDEXED = 512  # pynndescent is unreliable on tiny data.


def exact_distance(rows: np.ndarray, queries: np.ndarray) -> np.ndarray:
    least = np.full(len(queries), np.inf)
    centre = np.median(queries, 0)
    centred = -2 * (queries - centre)
    for start in range(0, len(rows), 1024):
        block = rows[start : start + 1024] - centre
        scores = centred @ block.T
        scores += np.einsum("ij,ij->i", block, block)
        least = np.minimum(least, _distance(rows[start + scores.argmin(1)], queries))
    return least


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.linalg.norm(np.float64(a) - b, axis=-1)


class _Index:
    def __init__(self, rows: np.ndarray) -> None:
        self.count = len(rows)
        self.rows = np.unique(rows, axis=0)  # Duplicates cut the neighbour graph into islands.
        self.graph: Any = None
        if len(self.rows) >= _FEWEST_INDEXED:
            import pynndescent  # Ten seconds, so only when needed.

            self.centre = np.median(self.rows, 0)
            self.scale = np.abs(self.rows - self.centre).mean()
            with warnings.catch_warnings(action="ignore"):
                self.graph = pynndescent.NNDescent(
                    self._scaled(self.rows), n_neighbors=20, random_state=0
                )
                self.graph.prepare()

    def _scaled(self, rows: np.ndarray) -> np.ndarray:
        return np.clip((rows - self.centre) / self.scale, -1e15, 1e15).astype(np.float32)

    def distance(self, queries: np.ndarray) -> np.ndarray:
        if self.graph is None:
            return exact_distance(self.rows, queries)
        found = self.graph.query(self._scaled(queries), k=8, epsilon=0.15)[0][:, 0]
        distance = _distance(self.rows[found], queries)
        if (lost := found < 0).any():
            distance[lost] = exact_distance(self.rows, queries[lost])
        return distance


class Neighbours:
    """Indexes once there are `first_index` rows. An index may overstate a distance, never less."""

    def __init__(
        self, dimensions: int, first_index: float, announce: Callable[[str], None]
    ) -> None:
        self.rows = np.zeros((0, dimensions), np.float32)
        self.first_index, self.announce = first_index, announce
        self.indexes: list[_Index] = []
        self.warm_up_seconds, self._largest = 0.0, 0

    def add(self, rows: np.ndarray) -> None:
        self.rows = np.concatenate([self.rows, np.float32(rows[np.isfinite(rows).all(1)])])
        while len(self.rows) >= (MOST_SEGMENTS + 1) * SEGMENT:
            self.rows, self.indexes = self.rows[SEGMENT:], self.indexes[1:]
        for number, start in enumerate(range(0, len(self.rows), SEGMENT)):
            filled = min(len(self.rows) - start, SEGMENT)
            count = 1 << (filled.bit_length() - 1)  # The first is rebuilt each time it doubles.
            due = count >= self.first_index and (number == 0 or count == SEGMENT)
            if due and [index.count for index in self.indexes[number : number + 1]] != [count]:
                self.indexes[number:] = [self._build(self.rows[start : start + count])]

    def _build(self, rows: np.ndarray) -> _Index:
        if len(rows) <= self._largest:  # pynndescent compiles other code for larger data.
            return _Index(rows)
        self.announce("warming up the archive")
        started = time.perf_counter()
        index, self._largest = _Index(rows), len(rows)
        index.distance(rows[:2])
        self.warm_up_seconds += time.perf_counter() - started
        self.announce("")
        return index

    def distance(self, queries: np.ndarray) -> np.ndarray:
        """To the nearest row: infinite if there is none, and NaN for a non-finite query."""
        finite = np.isfinite(queries).all(1)
        distance = np.full(len(queries), np.nan)
        if finite.any():
            rest = self.rows[sum(index.count for index in self.indexes) :]
            found = [index.distance(queries[finite]) for index in self.indexes]
            distance[finite] = np.min([*found, exact_distance(rest, queries[finite])], 0)
        return distance

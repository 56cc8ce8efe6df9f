"""Whether the host remembers a row near a query.

The answer is exact. An index only finds a near row sooner, and what it doesn't settle is searched
in full. So it doesn't matter when an index gets ready, and the search never waits for one.
"""

from __future__ import annotations

import numpy as np

from jfuzz._campaign.index_process import FEWEST_INDEXED, Build, IndexProcess

SEGMENT = 65_536  # Rows per index. An index can't grow cheaply, so a full one is left alone.
MOST_SEGMENTS = 4  # Beyond this, the oldest is forgotten.
_BLOCK = 1024  # Rows per matrix product, whose result then stays in the processor's cache.


class Neighbours:
    """Indexes once there are `first_index` rows."""

    warm_up_seconds = 0.0  # Indexes are built beside the search.

    def __init__(self, dimensions: int, first_index: int) -> None:
        self.rows = np.zeros((0, dimensions), np.float32)
        self._first_index, self._forgotten = max(first_index, FEWEST_INDEXED), 0
        self._process: IndexProcess | None = None
        self._indexed: dict[int, int] = {}  # From the number of an index's first row to its count.

    def add(self, rows: np.ndarray) -> None:
        self.rows = np.concatenate([self.rows, np.float32(rows[np.isfinite(rows).all(1)])])
        while len(self.rows) >= (MOST_SEGMENTS + 1) * SEGMENT:
            self._indexed.pop(self._forgotten, None)
            self.rows, self._forgotten = self.rows[SEGMENT:], self._forgotten + SEGMENT
        self.index()

    def index(self, wait_seconds: float = 0.0) -> bool:
        """Starts the indexes that are due, waiting this long for each. Says if all are ready."""
        for offset in range(0, len(self.rows), SEGMENT):
            filled, start = min(len(self.rows) - offset, SEGMENT), self._forgotten + offset
            count = 1 << (filled.bit_length() - 1)  # The first is rebuilt each time it doubles.
            is_due = count >= self._first_index and (start == 0 or count == SEGMENT)
            if is_due and self._indexed.get(start) != count:
                self._process = self._process or IndexProcess()
                if not self._process.is_idle(wait_seconds):
                    return False
                rows = self.rows[offset : offset + count].copy()
                self._process.build(Build(rows, start, self._forgotten))
                self._indexed[start] = count
        return self._process is None or self._process.is_idle(wait_seconds)

    def close(self) -> None:
        """Drops the indexes, and with them their process."""
        self._process, self._indexed = None, {}

    def knows(self, queries: np.ndarray, threshold: float) -> np.ndarray:
        """Per query: some row is at most `threshold` away. False for a non-finite query."""
        known = np.zeros(len(queries), bool)
        finite = np.flatnonzero(np.isfinite(queries).all(1))
        known[finite] = self.known_by_index(queries[finite], threshold)
        unsettled = finite[~known[finite]]
        known[unsettled] = search_exactly(self.rows, queries[unsettled], threshold)
        return known

    def known_by_index(self, queries: np.ndarray, threshold: float) -> np.ndarray:
        found = self._process.nearest(queries) if self._process and len(queries) else None
        if found is None:
            return np.zeros(len(queries), bool)
        candidates = self.rows[np.maximum(found - self._forgotten, 0)]
        return np.logical_or.reduce(_is_near(candidates, queries, threshold))


def search_exactly(rows: np.ndarray, queries: np.ndarray, threshold: float) -> np.ndarray:
    """A float32 matrix product rules out what is surely far, and `_is_near` judges the rest."""
    known, left = np.zeros(len(queries), bool), np.arange(len(queries))
    if not len(queries):
        return known
    # Lessening both squared norms by this share covers all rounding in |q|² + |r|² - 2 q·r.
    kept = 1 - 4 * (rows.shape[1] + 4) * float(np.finfo(np.float32).eps)
    with np.errstate(all="ignore"):
        centre = np.median(np.float64(queries), 0).astype(np.float32)
        centred = queries - centre
        # The last column adds |r|² within the product.
        factors = np.column_stack([-2 * centred, np.ones(len(queries), np.float32)])
        limits = float(threshold) ** 2 / kept - kept * np.square(np.float64(centred)).sum(1)
        limits += np.finfo(np.float32).tiny * rows.shape[1]  # What underflow can lose.
        limits[~np.isfinite(np.square(4 * centred).sum(1))] = np.inf  # The product may overflow.
        for end in range(len(rows), 0, -_BLOCK):  # The newest rows are the likeliest to be near.
            block = rows[max(end - _BLOCK, 0) : end]
            moved = block - centre
            norms = np.einsum("ij,ij->i", moved, moved)
            norms[~np.isfinite(norms)] = np.nan  # Nothing is ruled out by a NaN.
            scores = factors[left] @ np.column_stack([moved, kept * norms]).T
            best = scores.argmin(1)
            doubted = np.flatnonzero(~(scores[np.arange(len(left)), best] > limits[left]))
            near = _is_near(block[best[doubted]], queries[left[doubted]], threshold)
            known[left[doubted[near]]] = True
            if len(unsure := left[doubted[~near]]):
                from scipy.spatial.distance import cdist  # Slow to import, and seldom needed.

                best = cdist(queries[unsure], block, "sqeuclidean").argmin(1)
                known[unsure] = _is_near(block[best], queries[unsure], threshold)
            if not len(left := left[~known[left]]):
                break
    return known


def _is_near(rows: np.ndarray, queries: np.ndarray, threshold: float) -> np.ndarray:
    return np.linalg.norm(np.float64(rows) - queries, axis=-1) <= threshold

"""Whether the host remembers a row near a query.

The answer is exact. An index only finds a near row sooner, and what it doesn't settle is searched
in full. So it doesn't matter when an index gets ready, and the search never waits for one.
"""

from __future__ import annotations

import numpy as np

from jfuzz._campaign.exact_search import Table, is_near
from jfuzz._campaign.index_process import FEWEST_INDEXED, Build, IndexProcess

SEGMENT = 65_536  # Rows per index. An index can't grow cheaply, so a full one is left alone.
MOST_SEGMENTS = 4  # Beyond this, the oldest is forgotten.


class Neighbours:
    """Indexes once there are `first_index` rows."""

    def __init__(self, dimensions: int, first_index: int) -> None:
        self.table = Table(np.zeros((0, dimensions), np.float32))
        self._first_index, self._forgotten = max(first_index, FEWEST_INDEXED), 0
        self._process: IndexProcess | None = None
        self._indexed: dict[int, int] = {}  # From the number of an index's first row to its count.

    @property
    def rows(self) -> np.ndarray:
        return self.table.rows

    def add(self, rows: np.ndarray) -> None:
        self.table.add(rows[np.isfinite(rows).all(1)].astype(np.float32))
        while len(self.rows) >= (MOST_SEGMENTS + 1) * SEGMENT:
            self._indexed.pop(self._forgotten, None)
            self.table, self._forgotten = Table(self.rows[SEGMENT:]), self._forgotten + SEGMENT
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
                rows = self.rows[offset : offset + count]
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
        known[unsettled] = self.table.has_near(queries[unsettled], threshold)
        return known

    def known_by_index(self, queries: np.ndarray, threshold: float) -> np.ndarray:
        found = self._process.nearest(queries) if self._process and len(queries) else None
        if found is None:
            return np.zeros(len(queries), bool)
        candidates = self.rows[np.maximum(found - self._forgotten, 0)]
        return np.logical_or.reduce(is_near(candidates, queries, threshold))

"""A growing table of vectors on the host, and the exact search for one near a query."""

from __future__ import annotations

import numpy as np

from jfuzz._core.arrays import one_blas_thread

_SCORES_AT_ONCE = 1 << 19  # Of one matrix product, whose result then stays in the cache.
_FEWEST_ROWS_AT_ONCE = 256
_FLOAT32 = np.finfo(np.float32)


def is_near(rows: np.ndarray, queries: np.ndarray, threshold: float) -> np.ndarray:
    return np.linalg.norm(np.float64(rows) - queries, axis=-1) <= threshold


class Table:
    """A float32 matrix product rules out what is surely far, and `is_near` judges the rest."""

    _count: int
    _terms: np.ndarray  # Each centred row, and then its squared norm.

    def __init__(self, rows: np.ndarray) -> None:
        # Lessening both squared norms by this share covers all rounding in |q|² + |r|² - 2 q·r.
        self._share = 1 - 4 * (rows.shape[1] + 4) * float(_FLOAT32.eps)
        self._start_again(rows)

    @property
    def rows(self) -> np.ndarray:
        return self._rows[: self._count]

    def add(self, rows: np.ndarray) -> None:
        start, end = self._count, self._count + len(rows)
        if end > len(self._rows):
            return self._start_again(np.concatenate([self.rows, rows]))
        with np.errstate(all="ignore"):
            centred = rows - self._centre
            norms = np.einsum("ij,ij->i", centred, centred)
        norms[~np.isfinite(norms)] = np.nan  # Which rules nothing out.
        self._rows[start:end], self._count = rows, end
        self._terms[start:end] = np.column_stack([centred, self._share * norms])

    def _start_again(self, rows: np.ndarray) -> None:
        """With room for as many rows again, and a centre that keeps the rounding small."""
        count, dimensions = rows.shape
        sample = rows[:: count // 1000 + 1] if count else np.zeros((1, dimensions), np.float32)
        self._centre = np.quantile(sample, 0.5, axis=0, method="lower")
        self._rows, self._count = np.empty((2 * count, dimensions), np.float32), 0
        self._terms = np.empty((2 * count, dimensions + 1), np.float32)
        self.add(rows)

    def has_near(self, queries: np.ndarray, threshold: float) -> np.ndarray:
        with one_blas_thread(), np.errstate(all="ignore"):
            return self._search(queries, threshold)

    def _search(self, queries: np.ndarray, threshold: float) -> np.ndarray:
        centred = queries - self._centre
        factors = np.column_stack([-2 * centred, np.ones(len(queries), np.float32)])
        limits = threshold**2 / self._share - self._share * np.square(np.float64(centred)).sum(1)
        limits += _FLOAT32.tiny * factors.shape[1]  # What underflow can lose.
        limits[~np.isfinite(np.square(4 * centred).sum(1))] = np.inf  # The product may overflow.
        found, left, end = np.zeros(len(queries), bool), np.arange(len(queries)), self._count
        while end and len(left):  # The newest rows come first, as the likeliest to be near.
            start = max(end - max(_SCORES_AT_ONCE // len(left), _FEWEST_ROWS_AT_ONCE), 0)
            scores = factors[left] @ self._terms[start:end].T
            best = scores.argmin(1)
            may_be_near = ~(scores[np.arange(len(left)), best] > limits[left])
            if len(asked := left[may_be_near]):
                block = self._rows[start:end]
                found[asked] = _check(block, best[may_be_near], queries[asked], threshold)
            left, end = left[~found[left]], start
        return found


def _check(rows: np.ndarray, best: np.ndarray, queries: np.ndarray, threshold: float) -> np.ndarray:
    """Rounding may have hidden a row that is nearer than the `best` one."""
    found = is_near(rows[best], queries, threshold)
    if len(others := queries[~found]):
        from scipy.spatial.distance import cdist  # Slow to import, and seldom needed.

        found[~found] = is_near(rows[cdist(others, rows).argmin(1)], others, threshold)
    return found

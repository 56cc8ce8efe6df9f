"""Moves a failing code toward its seed: first fewer changed elements, then smaller changes."""

from __future__ import annotations

from collections.abc import Callable

import jax
import numpy as np

from jfuzz._core.clock import must_hurry
from jfuzz._core.codes import Code
from jfuzz._core.types import take

_MOST_BATCHES = 60  # For each of the two stages.
_LAST_CHECK = 0.3  # Of a finding's time, what is kept for confirming and locating the result.
_SPARE = 1.02  # A finding on the very edge of failing would not survive other hardware.


class Shrinker:
    """Each candidate scales the current changes, element by element.

    `try_batch(codes)` returns them put inside the domain and which of them fail. `accepts(code)`
    may refuse one that does, as another fault.
    """

    def __init__(
        self,
        code: Code,
        home: Code,
        batch_size: int,
        try_batch: Callable[[Code], tuple[Code, np.ndarray]],
        accepts: Callable[[Code], bool],
    ) -> None:
        self.code, self.home, self.batch_size = code, home, batch_size
        self.try_batch, self.accepts = try_batch, accepts
        self.rng = np.random.default_rng(0)
        self.batches = 0

    def shrink(self) -> Code:
        misses = 0
        while misses < 2 and self._may_try(_MOST_BATCHES // 2) and len(self._changed()):
            misses = 0 if self._take_first(self._random_subsets()) else misses + 1
        while self._may_try(_MOST_BATCHES) and self._sweep(0.0):
            pass
        self.batches = 0
        size = len(self._changes())
        shrunk = self._take_first(
            np.geomspace(1e-3, 0.95, self.batch_size)[:, None].repeat(size, 1)
        )
        for factor in (1e-3, 0.03, 0.25, 0.5, 0.75, 0.9):
            for _ in range(3):
                if not self._may_try(_MOST_BATCHES) or not self._sweep(factor):
                    break
                shrunk = True
        if shrunk and self.code.floats is not None:
            self._take_first(np.where(np.arange(size) < len(self.code.floats), _SPARE, 1)[None])
        return self.code

    def _may_try(self, most_batches: int) -> bool:
        return self.batches < most_batches and not must_hurry(_LAST_CHECK)

    def _changes(self) -> np.ndarray:
        pairs = zip(jax.tree.leaves(self.code), jax.tree.leaves(self.home))
        return np.concatenate(
            [np.where(a == b, 0, np.float64(a) - np.float64(b)) for a, b in pairs]
        )

    def _changed(self) -> np.ndarray:
        """The changed elements, the least changed first."""
        sizes = np.abs(self._changes())
        return np.argsort(sizes, kind="stable")[np.sum(sizes == 0) :]

    def _random_subsets(self) -> np.ndarray:
        """Every other candidate also enlarges the changes it keeps, to make up for the rest."""
        changed = self._changed()
        counts = np.geomspace(1, max(len(changed) - 1, 1), self.batch_size)
        counts = np.minimum(
            np.round((counts + np.linspace(1, counts[-1], len(counts))) / 2), len(changed) - 1
        )
        factors = np.zeros((self.batch_size, len(self._changes())), np.float32)
        for row, count in enumerate(counts.astype(int)):
            kept = self.rng.choice(changed, count, replace=False)
            factors[row, kept] = 1 if row % 2 == 0 else 2 * len(changed) / max(count, 1)
        return factors

    def _sweep(self, factor: float) -> bool:
        """Scales each group of changes alone, then as many of those that still failed as it can."""
        changed, size = self._changed(), len(self._changes())
        if not len(changed):
            return False
        groups = np.array_split(changed, min(len(changed), 4 * self.batch_size))
        harmless = []
        for start in range(0, len(groups), self.batch_size):
            batch = groups[start : start + self.batch_size]
            factors = np.ones((len(batch), size), np.float32)
            for row, group in enumerate(batch):
                factors[row, group] = factor
            harmless += [group for group, fails in zip(batch, self._try(factors)[1]) if fails]
        if not harmless:
            return False
        counts = np.unique(np.linspace(1, len(harmless), self.batch_size).astype(int))[::-1]
        factors = np.ones((len(counts), size), np.float32)
        for row, count in enumerate(counts):
            factors[row, np.concatenate(harmless[:count])] = factor
        return self._take_first(factors)

    def _try(self, factors: np.ndarray) -> tuple[Code, np.ndarray]:
        self.batches += 1
        padded = factors[np.minimum(np.arange(self.batch_size), len(factors) - 1)]
        n_floats = 0 if self.code.floats is None else len(self.code.floats)
        parts = zip(self.code, self.home, (padded[:, :n_floats], padded[:, n_floats:]))
        codes, fails = self.try_batch(
            Code(*(None if a is None else _scaled(a, b, f) for a, b, f in parts))
        )
        return codes, fails[: len(factors)]

    def _take_first(self, factors: np.ndarray) -> bool:
        codes, fails = self._try(factors)
        for row in np.flatnonzero(fails)[:6]:
            code = jax.tree.map(np.copy, take(codes, row))
            same = all(jax.tree.leaves(jax.tree.map(np.array_equal, code, self.code)))
            if not same and self.accepts(code):
                self.code = code
                return True
        return False


def _scaled(code: np.ndarray, home: np.ndarray, factors: np.ndarray) -> np.ndarray:
    change = (np.float64(code) - np.float64(home)) * factors
    limits = np.finfo(code.dtype) if code.dtype.kind == "f" else np.iinfo(code.dtype)
    moved = home + (change if code.dtype.kind == "f" else np.trunc(change))
    moved = np.clip(moved, limits.min, np.nextafter(float(limits.max), 0)).astype(code.dtype)
    return np.where(factors == 1, code, np.where((factors == 0) | (code == home), home, moved))

"""Shrinks with few executions, one at a time, for a function whose calls are dear."""

from __future__ import annotations

from collections.abc import Callable

import jax
import numpy as np

from jfuzz._core.clock import must_hurry
from jfuzz._core.codes import Code
from jfuzz._findings.shrink import scaled

_MOST_TRIES = 120
_MOST_FATAL = 16  # Tries that fail again, where each costs a new process or a whole timeout.
_HALVINGS = 6  # Of a change, which so comes within 2 % of the least that fails.


class Bisector:
    """`attempt(code)` gives the valid code that it ran, if that has the same fault."""

    def __init__(
        self, code: Code, home: Code, attempt: Callable[[Code], Code | None], is_fatal: bool
    ) -> None:
        self.code, self.home, self.attempt = code, home, attempt
        self.tries, self.hits = _MOST_TRIES, _MOST_FATAL if is_fatal else _MOST_TRIES

    def shrink(self, scales_ints: bool) -> None:
        """It restores ever smaller groups of elements, and then scales the changes that remain."""
        size = len(self._changed())
        while size > 1 and self._may_try:
            size, changed = -(-size // 2), self._changed()
            for start in range(0, len(changed), size):
                if len(group := changed[start : start + size]) < len(self._changed()):
                    self._take(self.code, group, 0.0)
        floats = 0 if self.code.floats is None else len(self.code.floats)
        left = np.array([n for n in self._changed() if scales_ints or n < floats], int)
        if len(left) * _HALVINGS > self.tries:
            self._bisect(left)
        for element in left:
            self._bisect(np.array([element]))

    @property
    def _may_try(self) -> bool:
        return min(self.tries, self.hits) > 0 and not must_hurry()

    def _changed(self) -> np.ndarray:
        differing = jax.tree.leaves(jax.tree.map(np.not_equal, self.code, self.home))
        return np.flatnonzero(np.concatenate(differing))

    def _bisect(self, elements: np.ndarray) -> None:
        start, low, high = self.code, 0.0, 1.0
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            low, high = (low, middle) if self._take(start, elements, middle) else (middle, high)

    def _take(self, start: Code, elements: np.ndarray, factor: float) -> bool:
        if not self._may_try:
            return False
        factors = np.ones(sum(map(len, jax.tree.leaves(start))))
        factors[elements] = factor
        parts = np.split(factors, [0 if start.floats is None else len(start.floats)])
        code = Code(
            *(a if a is None else scaled(a, b, f) for a, b, f in zip(start, self.home, parts))
        )
        if all(jax.tree.leaves(jax.tree.map(np.array_equal, code, self.code))):
            return True
        self.tries -= 1
        if not (valid := self.attempt(code)):
            return False
        self.code, self.hits = valid, self.hits - 1
        return True

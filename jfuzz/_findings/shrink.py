"""The one shrinker: passes that propose smaller failures, behind one test of acceptance."""

from __future__ import annotations

from collections.abc import Callable

import jax
import numpy as np

from jfuzz._core.clock import must_hurry
from jfuzz._core.codes import Code
from jfuzz._core.types import Array, PyTree, Site, take
from jfuzz._findings.examine import Examiner, Failure, identity

_MOST_BATCHES = 60  # For each of the two stages.
_MOST_CHECKS = 400  # Of `accepts`, each of which may run the function alone and locate its fault.
_BATCHES_PER_SWEEP = 4  # At first. Groups get finer once few can be restored whole.
_PROGRESS = 0.95  # A round that keeps more of the changes than this calls for finer means.
_CHECKS_PER_BATCH = 6
_LAST_CHECK = 0.3  # Of a finding's time, what is kept for confirming and locating the result.
_FACTORS = 1e-3, 0.03, 0.25, 0.5, 0.75, 0.9  # The boldest first, since one success saves the rest.
_GROWTH = 4, 16, 64, 256, 1024
_MOST_DEAR_CHECKS = 120
_HALVINGS = 7  # Of a change, which so comes within 1 % of the least that fails.
_PLAIN_SIZE = float(np.finfo(np.float32).max)
TryBatch = Callable[[Code], tuple[Code, np.ndarray]]
_SPARE = 1.02  # A finding on the very edge of failing would not survive other hardware.


class Shrinker:
    """Holds the smallest failure so far that has the first one's fault."""

    def __init__(self, examiner: Examiner, failure: Failure, site: Site | None) -> None:
        self.examiner, self.failure, self.site = examiner, failure, site
        objective = examiner.objectives[failure.objective]
        self.least_size = objective.kept_share * min(failure.size, _PLAIN_SIZE)
        self.relocates = not (
            site and not failure.trial.raised and objective.is_located_once(failure.trial)
        )

    def attempt(
        self, arrays: list[Array], x: PyTree, seed: PyTree, relocates: bool = False
    ) -> tuple[Failure, Site | None] | None:
        """The failure of `x` and its site, if it fails as plainly and at the same line."""
        old = self.failure
        new = self.examiner.confirm(
            old.objective, arrays, x, seed, old.seed_arrays, old.trial.batch
        )
        if not new or new.size < self.least_size:
            return None
        site = self.examiner.locate(new) if self.relocates or relocates else self.site
        return (new, site) if identity(site) == identity(self.site) else None

    def accepts(self, arrays: list[Array], x: PyTree, seed: PyTree) -> bool:
        if smaller := self.attempt(arrays, x, seed):
            self.failure, self.site = smaller
        return bool(smaller)

    def make_plain(self, code: Code, home: Code, operands: Callable[[Code], PyTree]) -> Code:
        """A search meets a gap where it is barely there. This moves on until it is plain to see.

        `operands` makes a code valid, and gives it with the arguments of `attempt`.
        """
        objective, best = self.examiner.objectives[self.failure.objective], code
        for factor in _GROWTH if code.floats is not None else ():
            if self.failure.size >= objective.plain_size(self.failure.trial) or must_hurry():
                break
            valid, args = operands(
                code._replace(floats=home.floats + factor * (code.floats - home.floats))
            )
            found = self.attempt(*args)
            if found and self.failure.size < found[0].size < _PLAIN_SIZE:
                best, (self.failure, self.site) = valid, found
                self.least_size = objective.kept_share * self.failure.size
        return best


def shrunk_code(
    code: Code, home: Code, accepts: Callable[[Code], bool], screen: TryBatch, lanes: int
) -> Code | None:
    """The passes over values, where a batch of candidates is cheap. None if they gain nothing."""
    # Checking every step alone is slow, and seldom needed.
    for check in (lambda code: True, accepts):
        if must_hurry():
            break
        if accepts(smaller := Changes(code, home, lanes, screen, check).in_batches()):
            return smaller
    return None


class Changes:
    """How a code differs from its seed's. Each candidate scales that, element by element.

    `try_batch(codes)` returns them put inside the domain and which of them fail. `accepts(code)`
    may refuse one that does, as another fault.
    """

    def __init__(
        self,
        code: Code,
        home: Code,
        batch_size: int,
        try_batch: TryBatch,
        accepts: Callable[[Code], bool],
    ) -> None:
        self.code, self.home, self.batch_size = code, home, batch_size
        self.try_batch, self.accepts = try_batch, accepts
        self.rng = np.random.default_rng(0)
        self.batches = self.checks = self.hits = 0

    def one_by_one(self, parts: list[np.ndarray], scaled: np.ndarray, most_hits: int) -> Code:
        """For a function whose calls are dear, so that `try_batch` can only make codes valid.

        It restores ever smaller groups of the `parts`, and then bisects the changes that remain,
        of the elements that may be `scaled`.
        """

        def may_try() -> bool:
            return self.checks < _MOST_DEAR_CHECKS and self.hits < most_hits and not must_hurry()

        def takes(elements: np.ndarray, factor: float) -> bool:
            return may_try() and self._take_first(self._factors([elements], factor))

        def changed_parts() -> list[np.ndarray]:
            is_changed = self._changes() != 0
            return [part for part in parts if is_changed[part].any()]

        def bisect(elements: np.ndarray) -> None:
            low, high = 0.0, 1.0
            for _ in range(_HALVINGS if len(elements) else 0):
                middle = (low + high) / 2
                low, high = (low, middle) if takes(elements, middle / high) else (middle, high)

        size = len(changed_parts())
        while size > 1 and may_try():
            size, changed = -(-size // 2), changed_parts()
            for start in range(0, len(changed), size):
                if may_try() and len(group := changed[start : start + size]) < len(changed_parts()):
                    takes(np.concatenate(group), 0.0)
        left = [part[scaled[part]] for part in changed_parts()]
        if left and len(left) * _HALVINGS > _MOST_DEAR_CHECKS - self.checks:
            bisect(np.concatenate(left))
        for part in left:
            bisect(part)
        return self.code

    def in_batches(self) -> Code:
        """First fewer changed elements, then smaller changes."""
        misses = 0
        while misses < 2 and self._may_try(_MOST_BATCHES // 2) and (count := len(self._changed())):
            self._take_first(self._random_subsets())
            misses = 0 if len(self._changed()) < _PROGRESS * count else misses + 1
        self._restore()
        self.batches = 0
        size = len(self._changes())
        shrunk = self._take_first(
            np.geomspace(1e-3, 0.95, self.batch_size)[:, None].repeat(size, 1)
        )
        for factor in _FACTORS:
            for _ in range(3):
                groups = self._groups(self._changed(), _BATCHES_PER_SWEEP)
                if not self._scale(self._harmless(groups, factor), factor):
                    break
                shrunk = True
        if shrunk and self.code.floats is not None:
            self._take_first(np.where(np.arange(size) < len(self.code.floats), _SPARE, 1)[None])
        return self.code

    def _may_try(self, most_batches: int = _MOST_BATCHES) -> bool:
        has_room = self.batches < most_batches and self.checks < _MOST_CHECKS
        return has_room and not must_hurry(_LAST_CHECK)

    def _restore(self) -> None:
        """Gives elements their seed's values back, until each one that is left is needed."""
        # What doesn't matter often lies together, as a row or a leaf does.
        groups = self._groups(np.sort(self._changed()), 1)
        self._scale(self._harmless(groups, 0.0), 0.0)
        batches = _BATCHES_PER_SWEEP
        while self._may_try() and len(changed := self._changed()):
            groups = self._groups(changed, batches)
            moved = self._scale(self._harmless(groups, 0.0), 0.0)
            if len(groups) == len(changed) and not moved:
                return
            if len(self._changed()) > _PROGRESS * len(changed):
                batches *= _BATCHES_PER_SWEEP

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

    def _groups(self, elements: np.ndarray, batches: int) -> list[np.ndarray]:
        count = min(len(elements), batches * self.batch_size)
        return np.array_split(elements, count) if count else []

    def _factors(self, rows: list[np.ndarray], factor: float) -> np.ndarray:
        """A candidate for each of `rows`, in which those elements are scaled."""
        factors = np.ones((len(rows), sum(map(len, jax.tree.leaves(self.code)))), np.float32)
        for row, elements in enumerate(rows):
            factors[row, elements] = factor
        return factors

    def _harmless(self, groups: list[np.ndarray], factor: float) -> list[np.ndarray]:
        """The groups that can each be scaled alone, as far as the budget goes."""
        harmless = []
        for start in range(0, len(groups), self.batch_size):
            if not self._may_try():
                break
            batch = groups[start : start + self.batch_size]
            fails = self._try(self._factors(batch, factor))[1]
            harmless += [group for group, still in zip(batch, fails) if still]
        return harmless

    def _scale(self, groups: list[np.ndarray], factor: float) -> bool:
        """Scales as many of the groups together as it can."""
        if not groups:
            return False
        counts = np.unique(np.linspace(1, len(groups), self.batch_size).astype(int))[::-1]
        unions = [np.concatenate(groups[:count]) for count in counts]
        codes, fails = self._try(self._factors(unions, factor))
        if not fails.any():
            return False
        return self._take(take(codes, int(fails.argmax()))) or self._scale_by_halves(groups, factor)

    def _scale_by_halves(self, groups: list[np.ndarray], factor: float) -> bool:
        """Where a second fault keeps every candidate failing, only `accepts` tells what matters."""
        moved, middle = False, len(groups) // 2
        for half in (groups[:middle], groups[middle:]) if middle else ():
            if self._may_try():
                codes, fails = self._try(self._factors([np.concatenate(half)], factor))
                self.batches -= int(fails[0])  # It counts as a check.
                is_taken = fails[0] and self._take(take(codes, 0))
                moved |= is_taken or self._scale_by_halves(half, factor)
        return moved

    def _try(self, factors: np.ndarray) -> tuple[Code, np.ndarray]:
        self.batches += 1
        padded = factors[np.minimum(np.arange(self.batch_size), len(factors) - 1)]
        n_floats = 0 if self.code.floats is None else len(self.code.floats)
        parts = zip(self.code, self.home, (padded[:, :n_floats], padded[:, n_floats:]))
        codes, fails = self.try_batch(
            Code(*(None if a is None else scaled(a, b, f) for a, b, f in parts))
        )
        return codes, fails[: len(factors)]

    def _take_first(self, factors: np.ndarray) -> bool:
        codes, fails = self._try(factors)
        rows = np.flatnonzero(fails)[:_CHECKS_PER_BATCH]
        return any(self._take(take(codes, row)) for row in rows)

    def _take(self, code: Code) -> bool:
        self.checks += 1
        code = jax.tree.map(np.copy, code)
        is_same = all(jax.tree.leaves(jax.tree.map(np.array_equal, code, self.code)))
        if is_same or not self.accepts(code):
            return False
        self.code, self.hits = code, self.hits + 1
        return True


def scaled(code: np.ndarray, home: np.ndarray, factors: np.ndarray) -> np.ndarray:
    change = (np.float64(code) - np.float64(home)) * factors
    limits = np.finfo(code.dtype) if code.dtype.kind == "f" else np.iinfo(code.dtype)
    moved = home + (change if code.dtype.kind == "f" else np.trunc(change))
    moved = np.clip(moved, limits.min, np.nextafter(float(limits.max), 0)).astype(code.dtype)
    return np.where(factors == 1, code, np.where((factors == 0) | (code == home), home, moved))

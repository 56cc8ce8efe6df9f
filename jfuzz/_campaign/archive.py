"""The host's memory of a long campaign, for the entries that the device corpus overwrites."""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import numpy as np

from jfuzz._campaign.neighbours import Neighbours
from jfuzz._core.types import PyTree, take
from jfuzz._engine.corpus import Corpus, most_admitted

PARENT_BYTES = 64 << 20  # Coverage is kept for every entry, and codes for a sample this large.
_HANDED_BACK = 1 / 16  # Of the device corpus, at each exchange.


class Archive:
    def __init__(self, corpus: Corpus) -> None:
        self.neighbours = Neighbours(corpus.coverage.shape[1])
        row_bytes = sum(a.nbytes for a in jax.tree.leaves(corpus[:4])) // corpus.capacity
        room = max(PARENT_BYTES // row_bytes, 1)
        self._shapes = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct((room, *a.shape[1:]), a.dtype), corpus[:4]
        )
        self.period = corpus.capacity - most_admitted(corpus.capacity)
        self.due_at = int(corpus.admitted) - int(corpus.size) + self.period
        self.known_below = self.kept = self.dropped = 0

    @functools.cached_property
    def parents(self) -> PyTree:
        """Made on first use, since most searches end before their corpus is full."""
        return jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), self._shapes)

    def exchange(self, corpus: Corpus, agreed: Callable[[np.ndarray], np.ndarray]) -> Corpus:
        """Takes in the new entries of a host copy; old parents replace those already known.

        `agreed` makes an answer the same in all processes, whose processors may round differently.
        """
        entries, room = corpus[:4], len(self.parents[1])
        rng = np.random.default_rng(self.due_at)
        new = np.flatnonzero(corpus.points.ancestor[: corpus.size] >= self.known_below)
        known = agreed(self.neighbours.knows(corpus.coverage[new], float(corpus.threshold)))
        if self.kept:
            extra = rng.choice(int(corpus.size), int(corpus.size * _HANDED_BACK), replace=False)
            slots = np.union1d(new[known], extra)
            returned = take(self.parents, rng.integers(0, min(self.kept, room), len(slots)))
        novel = new[~known]
        self.neighbours.add(corpus.coverage[novel])
        arrival = self.kept + np.arange(len(novel))
        places = np.where(arrival < room, arrival, rng.integers(0, arrival + 1))  # A reservoir.
        _put(self.parents, places[places < room], take(entries, novel[places < room]))
        if self.kept:
            _put(entries, slots, returned)
        self.kept, self.dropped = self.kept + len(novel), self.dropped + int(known.sum())
        self.known_below = int(corpus.admitted)
        self.due_at = self.known_below + self.period
        return corpus

    def to_arrays(self) -> list[np.ndarray]:
        counts = np.array([self.due_at, self.known_below, self.kept, self.dropped])
        return [
            counts,
            self.neighbours.rows,
            *jax.tree.leaves(take(self.parents, slice(self.kept))),
        ]

    def restore(self, arrays: list[np.ndarray]) -> None:
        self.due_at, self.known_below, self.kept, self.dropped = arrays[0].tolist()
        self.neighbours.add(arrays[1])
        _put(jax.tree.leaves(self.parents), slice(len(arrays[2])), arrays[2:])


def _put(tree: PyTree, index: np.ndarray | slice, rows: PyTree) -> None:
    for array, new in zip(jax.tree.leaves(tree), jax.tree.leaves(rows)):
        array[index] = new

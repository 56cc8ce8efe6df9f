"""The corpus on the device: a ring of codes kept for the novelty of their coverage vectors."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz.codes import Points
from jfuzz.types import Array, take

BLOCK = 1024  # Rows compared at a time, so that temporary memory doesn't grow with the corpus.
NOVEL_SHARE = 1 / 100  # What a calibrated threshold is steered to.


class Corpus(NamedTuple):
    """Rows below `size` are filled, and `head` is the next to be written.

    `points.ancestor` is an entry's own number, and `parent` that of the entry it came from.
    """

    points: Points
    coverage: Array
    parent: Array
    step: Array
    size: Array
    head: Array
    admitted: Array
    threshold: Array

    @property
    def capacity(self) -> int:
        return len(self.parent)


def most_admitted(capacity: int) -> int:
    """In one step."""
    return min(64, capacity // 4)


def start(seeds: Points, coverage: Array, known: bool, capacity: int, threshold: Any) -> Corpus:
    """A corpus that holds the first seeds if their coverage is `known`."""
    size = min(len(seeds.seed_index), capacity // 2) if known else 0

    def padded(rows: Array) -> Array:
        return jnp.zeros((capacity, *rows.shape[1:]), rows.dtype).at[:size].set(rows[:size])

    return Corpus(
        points=jax.tree.map(padded, seeds),
        coverage=padded(coverage),
        parent=jnp.full(capacity, -1, jnp.int32),
        step=jnp.zeros(capacity, jnp.int32),
        size=jnp.int32(size),
        head=jnp.int32(size),
        admitted=jnp.int32(len(seeds.seed_index)),
        threshold=jnp.float32(threshold or 0),
    )


def nearest_distance(corpus: Corpus, queries: Array) -> Array:
    """Each query's distance to its nearest entry; infinite if there is none."""
    block = min(BLOCK, corpus.capacity)
    # Centred on a typical query: far from the origin, |a|² + |b|² - 2ab is all rounding.
    sample = jnp.nan_to_num(queries[:: max(len(queries) // 3, 1)][:3], posinf=0, neginf=0)
    centre = jnp.clip(sample[0], sample[-2:].min(0), sample[-2:].max(0))[None]
    centred = queries - centre

    def search(number: Array, least: Array) -> Array:
        first = jnp.minimum(number * block, corpus.capacity - block)
        rows = lax.dynamic_slice_in_dim(corpus.coverage, first, block) - centre
        lengths = jnp.sum(rows**2, 1)
        usable = (first + jnp.arange(block) < corpus.size) & (lengths < np.inf)
        rows, lengths = jnp.where(usable[:, None], rows, 0), jnp.where(usable, lengths, np.inf)
        if queries.shape[1] <= 2:
            squares = sum(
                (rows[:, d, None] - centred[None, :, d]) ** 2 for d in range(rows.shape[1])
            )
            return jnp.minimum(least, jnp.where(usable[:, None], squares, np.inf).min(0))
        cross = jnp.matmul(-2 * rows, centred.T, precision=lax.Precision.HIGHEST)
        return jnp.minimum(least, (cross + lengths[:, None]).min(0) + jnp.sum(centred**2, 1))

    blocks = (corpus.size + block - 1) // block
    least = lax.fori_loop(0, blocks, search, jnp.full(len(queries), np.inf, jnp.float32))
    return jnp.sqrt(jnp.maximum(least, 0))


def admit(
    corpus: Corpus, points: Points, coverage: Array, usable: Array, step: Array, steer: bool
) -> tuple[Corpus, Array]:
    """Keeps the farthest mutants that are novel, also to each other. Returns how many were far."""
    usable &= jnp.sum(coverage**2, 1) < np.inf
    distance = jnp.where(usable, nearest_distance(corpus, coverage), -1)
    most = min(most_admitted(corpus.capacity), len(distance))
    farthest, lanes = lax.top_k(distance, most)
    threshold = _steered(corpus.threshold, farthest, len(distance)) if steer else corpus.threshold
    vectors = coverage[lanes]
    apart = jnp.sum((vectors[:, None] - vectors[None]) ** 2, -1) > threshold**2

    def insert(state: tuple[Corpus, Array]) -> tuple[Corpus, Array]:
        corpus, waiting = state
        rank = most - 1 - jnp.argmax(waiting[::-1])  # The farthest goes in last, as the newest.
        point = take(points, lanes[rank])
        row = point._replace(ancestor=corpus.admitted), vectors[rank], point.ancestor, step + 1
        return _appended(corpus, row), waiting.at[rank].set(False)

    state = corpus._replace(threshold=threshold), _greedy(farthest > threshold, apart)
    corpus, _ = lax.while_loop(lambda state: state[1].any(), insert, state)
    return corpus, jnp.sum(distance > threshold, dtype=jnp.int32)


def _greedy(novel: Array, apart: Array) -> Array:
    """Each candidate in turn, unless it is near one already chosen."""

    def choose_next(state: tuple[Array, Array]) -> tuple[Array, Array]:
        waiting, chosen = state
        first = jnp.argmax(waiting)
        return waiting & apart[first], chosen.at[first].set(True)

    return lax.while_loop(lambda s: s[0].any(), choose_next, (novel, jnp.zeros_like(novel)))[1]


def _appended(corpus: Corpus, row: tuple[Points, Array, Array, Array]) -> Corpus:
    points, coverage, parent, step = jax.tree.map(
        lambda rows, new: lax.dynamic_update_index_in_dim(rows, new, corpus.head, 0),
        corpus[:4],
        row,
    )
    size = jnp.minimum(corpus.size + 1, corpus.capacity)
    head = (corpus.head + 1) % corpus.capacity
    return Corpus(points, coverage, parent, step, size, head, corpus.admitted + 1, corpus.threshold)


def _steered(threshold: Array, farthest: Array, batch_size: int) -> Array:
    """Moves toward the distance that `NOVEL_SHARE` of the batch exceeds."""
    wanted = farthest[min(math.ceil(batch_size * NOVEL_SHARE), len(farthest) - 1)]
    moved = jnp.where(threshold > 0, threshold**0.9 * wanted**0.1, wanted)
    return jnp.where((wanted > 0) & (wanted < np.inf), moved, threshold)

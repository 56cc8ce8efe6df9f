"""The corpus on the device: a ring of codes kept for the novelty of their coverage."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.codes import Points
from jfuzz._core.types import Array, Pick, choose, take
from jfuzz.coverage._base import Cells, Measured

BLOCK = 1024  # Rows compared at a time, so that temporary memory doesn't grow with the corpus.
SHORTLIST = 4096  # A step admits 64 at most, so a larger batch needn't be compared whole.
_LANDMARKS = 16
_ADMITTED_SHARES = 1 / 100, 1 / 32  # What a calibrated threshold allows for long, and in a burst.
_DRIFT = 1.005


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
    covered: Any = None  # Per cell, if the measure has cells.
    fuzzed: Any = None  # Per entry, its mutants so far, if the schedule wants to know.

    @property
    def capacity(self) -> int:
        return len(self.parent)


def most_admitted(capacity: int) -> int:
    """In one step."""
    return min(64, capacity // 4)


def start(seeds: Points, measured: Measured, known: bool, capacity: int, threshold: Any) -> Corpus:
    """A corpus that holds the first seeds if their coverage is `known`."""
    size = min(len(seeds.seed_index), capacity // 2) if known else 0

    def padded(rows: Array) -> Array:
        return jnp.zeros((capacity, *rows.shape[1:]), rows.dtype).at[:size].set(rows[:size])

    return Corpus(
        points=jax.tree.map(padded, seeds),
        coverage=padded(measured.vector),
        parent=jnp.full(capacity, -1, jnp.int32),
        step=jnp.zeros(capacity, jnp.int32),
        size=jnp.int32(size),
        head=jnp.int32(size),
        admitted=jnp.int32(len(seeds.seed_index)),
        threshold=jnp.float32(threshold or 0),
        covered=measured.cells and measured.cells.marked(),
    )


def remeasured(corpus: Corpus, entries: Measured, seeds: Measured) -> Corpus:
    if entries.cells and seeds.cells:
        filled = jnp.arange(corpus.capacity) < corpus.size
        corpus = corpus._replace(covered=entries.cells.of(filled).marked() | seeds.cells.marked())
    return corpus._replace(coverage=entries.vector)


def count_mutants(corpus: Corpus, ancestors: Array) -> Corpus:
    if corpus.fuzzed is None:
        return corpus
    mutants = jnp.sum(ancestors[:, None] == corpus.points.ancestor[None], 0, dtype=jnp.float32)
    return corpus._replace(fuzzed=corpus.fuzzed + mutants)


def nearest_distance(corpus: Corpus, queries: Array) -> Array:
    """Each query's distance to its nearest entry; infinite if there is none."""
    block, centre = min(BLOCK, corpus.capacity), _typical(queries)

    def search(number: Any, least: Array) -> Array:
        first = jnp.minimum(number * block, corpus.capacity - block)
        rows = lax.dynamic_slice_in_dim(corpus.coverage, first, block)
        filled = first + jnp.arange(block) < corpus.size
        return jnp.minimum(least, _least_square(rows - centre, filled, queries - centre))

    least = jnp.full(len(queries), np.inf, jnp.float32)
    if corpus.capacity == block:  # A GPU waits for the host at each test of a loop.
        least = search(0, least)
    else:
        least = lax.fori_loop(0, (corpus.size + block - 1) // block, search, least)
    return jnp.sqrt(jnp.maximum(least, 0))


def _typical(vectors: Array) -> Array:
    """A centre. Far from the origin, |a|² + |b|² - 2ab is all rounding."""
    sample = jnp.nan_to_num(vectors[np.arange(3) * len(vectors) // 3], posinf=0, neginf=0)
    return jnp.clip(sample[0], sample[1:].min(0), sample[1:].max(0))[None]


def _least_square(rows: Array, filled: Any, queries: Array) -> Array:
    """Each query's squared distance to the nearest row that is filled and finite."""
    lengths = jnp.sum(rows**2, 1)
    usable = filled & (lengths < np.inf)
    rows, lengths = jnp.where(usable[:, None], rows, 0), jnp.where(usable, lengths, np.inf)
    if queries.shape[1] <= 2:
        return jnp.where(usable[:, None], _squared_gaps(rows, queries), np.inf).min(0)
    cross = jnp.matmul(-2 * rows, queries.T, precision=lax.Precision.HIGHEST)
    return (cross + lengths[:, None]).min(0) + jnp.sum(queries**2, 1)


def _squared_gaps(a: Array, b: Array) -> Array:
    return sum((a[:, d, None] - b[None, :, d]) ** 2 for d in range(a.shape[1]))


def admit(
    corpus: Corpus,
    points: Points,
    measured: Measured,
    usable: Array,
    step: Array,
    steer: bool,
    pick: Pick = take,
) -> tuple[Corpus, Array]:
    """Keeps the most novel mutants that are also novel to each other. Counts the novel ones."""
    if measured.cells:
        corpus, lanes, chosen, novel = _by_cells(corpus, measured.cells.of(usable), pick)
    else:
        corpus, lanes, chosen, novel = _by_distance(corpus, measured.vector, usable, steer, pick)
    points, vectors = pick((points, measured.vector), lanes)
    return _appended(corpus, points, vectors, chosen, step), novel


def _by_distance(
    corpus: Corpus, coverage: Array, usable: Array, steer: bool, pick: Pick
) -> tuple[Corpus, Array, Array, Array]:
    usable &= jnp.sum(coverage**2, 1) < np.inf
    listed = jnp.arange(len(usable), dtype=jnp.int32)
    if len(usable) > SHORTLIST:
        rough, listed = _leaders(jnp.where(usable, _rough_gap(corpus, coverage), -1), SHORTLIST)
        coverage, usable = pick(coverage, listed), rough >= 0
    distance = jnp.where(usable, nearest_distance(corpus, coverage), -1)
    farthest, places = _ranked_leaders(distance, most_admitted(corpus.capacity))
    threshold = corpus.threshold
    if steer:
        threshold = jnp.where(threshold > 0, threshold, _first_threshold(farthest))
    vectors = pick(coverage, places)
    near = jnp.sum((vectors[:, None] - vectors[None]) ** 2, -1) <= threshold**2
    chosen, novel = _greedy(farthest > threshold, near), jnp.sum(distance > threshold)
    if steer:
        threshold = _steered(threshold, farthest, chosen.sum(), len(distance))
    return corpus._replace(threshold=threshold), listed[places], chosen, novel.astype(jnp.int32)


def _rough_gap(corpus: Corpus, coverage: Array) -> Array:
    """The squared distance to a few entries: the newest, and some of every age."""
    size, half = jnp.maximum(corpus.size, 1), np.arange(_LANDMARKS // 2, dtype=np.int32)
    ages = jnp.concatenate([half % size, (half + 1) * (size - 1) // len(half)])
    rows = corpus.coverage[(corpus.head - 1 - ages) % corpus.capacity]
    # Without the barrier, a GPU works out the landmarks again for every lane.
    rows, centre = lax.optimization_barrier((rows, _typical(rows)))
    return jnp.maximum(_least_square(rows - centre, True, coverage - centre), 0)


def _by_cells(corpus: Corpus, cells: Cells, pick: Pick) -> tuple[Corpus, Array, Array, Array]:
    """A mutant is kept if it is the first to reach a cell."""

    def is_new(index: Array) -> Array:
        return ~corpus.covered.at[index].get(mode="fill", fill_value=True)

    gains = is_new(cells.index).sum(1, dtype=jnp.int32)
    _, lanes = _ranked_leaders(gains, most_admitted(corpus.capacity))
    index, ranks = pick(cells.index, lanes), jnp.arange(len(lanes), dtype=jnp.int32)[:, None]
    first = jnp.full(cells.size, len(lanes), jnp.int32).at[index].min(ranks, mode="drop")
    chosen = (is_new(index) & (first[index] == ranks)).any(1)
    corpus = corpus._replace(covered=corpus.covered | (first < len(lanes)))
    return corpus, lanes, chosen, jnp.sum(gains > 0, dtype=jnp.int32)


def _leaders(scores: Array, groups: int) -> tuple[Array, Array]:
    """The best of each run of lanes. Unlike a top-k, this needs no sort and no other device."""
    width = -(-len(scores) // groups)
    rows = jnp.pad(scores, (0, -len(scores) % width), constant_values=-1).reshape(-1, width)
    return rows.max(1), (rows.argmax(1) + np.arange(len(rows)) * width).astype(jnp.int32)


def _ranked_leaders(scores: Array, groups: int) -> tuple[Array, Array]:
    best, lanes = _leaders(scores, groups)
    order = np.arange(len(best), dtype=np.int32)
    ahead = (best[:, None] > best[None]) | (
        (best[:, None] == best[None]) & (order[:, None] < order[None])
    )
    ranked = jnp.argmax(ahead.sum(0)[None] == order[:, None], 1)
    return best[ranked], lanes[ranked]


def _greedy(novel: Array, near: Array) -> Array:
    """Each candidate in turn, unless it is near one already chosen; many at once where it can."""
    earlier = near & np.tri(len(novel), k=-1, dtype=bool)

    def choose_more(state: tuple[Array, Array]) -> tuple[Array, Array]:
        waiting, chosen = state
        free = waiting & ~(earlier & waiting[None]).any(1)
        return waiting & ~free & ~(earlier & free[None]).any(1), chosen | free

    return lax.while_loop(lambda s: s[0].any(), choose_more, (novel, jnp.zeros_like(novel)))[1]


def _appended(
    corpus: Corpus, points: Points, coverage: Array, chosen: Array, step: Array
) -> Corpus:
    """Writes the chosen points from `head` on. The best goes in last, as the newest."""
    most, count = len(chosen), chosen.sum(dtype=jnp.int32)
    order = np.arange(most, dtype=np.int32)
    later = jnp.sum(chosen[None] & (order[None] > order[:, None]), 1)

    def write(rows: Any, first: Any) -> Any:
        offset = (first + order - corpus.head) % corpus.capacity
        lane = jnp.argmax(chosen[None] & (later[None] == offset[:, None]), 1)
        point, fuzzed = take(points, lane), jax.tree.map(lambda a: 0 * a[:most], corpus.fuzzed)
        # Never the parent's number. Reading that first saves the compiler a copy of the column.
        numbered = point._replace(ancestor=jnp.maximum(corpus.admitted + offset, point.ancestor))
        new = numbered, coverage[lane], point.ancestor, jnp.full(most, step + 1), fuzzed
        old = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, first, most), rows)
        return jax.tree.map(
            lambda a, block: lax.dynamic_update_slice_in_dim(a, block, first, 0),
            rows,
            choose(offset < count, new, old),
        )

    # Two blocks cover a write that wraps around. A scatter would be a slow loop on the CPU.
    rows = write((*corpus[:4], corpus.fuzzed), jnp.minimum(corpus.head, corpus.capacity - most))
    *entries, fuzzed = write(rows, 0)
    return corpus._replace(
        **dict(zip(Corpus._fields, entries)),
        fuzzed=fuzzed,
        size=jnp.minimum(corpus.size + count, corpus.capacity),
        head=(corpus.head + count) % corpus.capacity,
        admitted=corpus.admitted + count,
    )


def _steered(threshold: Array, farthest: Array, admitted: Array, compared: int) -> Array:
    """Drifts up while too many are admitted, and down while none is. It jumps only if far off.

    A threshold that followed each batch would refill old ground, and so stall the frontier.
    """
    compared = min(compared, 1024)  # The archive couldn't keep up with a share of a GPU's batch.
    usual, burst = (min(math.ceil(compared * s), len(farthest) - 1) for s in _ADMITTED_SHARES)
    moved = jnp.select(
        [admitted > burst, admitted > usual, admitted == 0],
        [
            threshold**0.7 * farthest[burst] ** 0.3,
            threshold * _DRIFT,
            jnp.minimum(threshold / _DRIFT, jnp.sqrt(2 * threshold * farthest[0])),
        ],
        threshold,
    )
    return jnp.where((moved > 0) & (moved < np.inf), moved, threshold)


def _first_threshold(farthest: Array) -> Array:
    """A small part of the way that the boldest mutants went; 0 if none moved."""
    least = jnp.where(farthest[:8] > 0, farthest[:8], np.inf).min()
    return jnp.where(least < np.inf, least / 32, 0)

"""The corpus on the device: a ring of codes kept for the novelty of their coverage."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import numpy as np

from jfuzz._core.arrays import loop, product, put_least, put_rows, rows_from, settled
from jfuzz._core.codes import Points
from jfuzz._core.types import Array, Pick, choose, namespace, take
from jfuzz._engine.coverage import Cells, Measured

BLOCK = 1024  # Rows compared at a time, so that temporary memory doesn't grow with the corpus.
SHORTLIST = 4096  # A step admits 64 at most, so a larger batch needn't be compared whole.
_LANDMARKS = 16
_FARTHEST = np.finfo(np.float32).max  # Stands for infinity in a product.
_ADMITTED_SHARES = 1 / 100, 1 / 32  # What a calibrated threshold allows for long, and in a burst.
_DRIFT = 1.005  # In one step. A faster threshold refills old ground.
_JUMP = 0.3  # After a burst, the share of the way to the threshold that would have avoided it.
_FIRST_SHARE = 1 / 32  # Of the way that the boldest first mutants went.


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
    covered: Array = None  # Per cell, if the measure has cells.
    fuzzed: Array = None  # Per entry, its mutants so far, if the schedule wants to know.

    @property
    def capacity(self) -> int:
        return len(self.parent)


def most_admitted(capacity: int) -> int:
    """In one step."""
    return min(64, capacity // 4)


def start(
    seeds: Points, measured: Measured, capacity: int, threshold: float | None, counts_mutants: bool
) -> Corpus:
    """A corpus that holds the first seeds."""
    xp, size = namespace(measured.vector), min(len(seeds.seed_index), capacity // 2)

    def padded(rows: Array) -> Array:
        padding = xp.zeros((capacity - size, *rows.shape[1:]), rows.dtype)
        return xp.concatenate([rows[:size], padding])

    return Corpus(
        points=jax.tree.map(padded, seeds),
        coverage=padded(measured.vector),
        parent=xp.full(capacity, -1, np.int32),
        step=xp.zeros(capacity, np.int32),
        size=xp.int32(size),
        head=xp.int32(size),
        admitted=xp.int32(len(seeds.seed_index)),
        threshold=xp.float32(threshold or 0),
        covered=measured.cells and measured.cells.marked(),
        fuzzed=xp.zeros(capacity, np.float32) if counts_mutants else None,
    )


def remeasured(corpus: Corpus, entries: Measured, seeds: Measured) -> Corpus:
    if entries.cells and seeds.cells:
        filled = np.arange(corpus.capacity) < corpus.size
        corpus = corpus._replace(covered=entries.cells.of(filled).marked() | seeds.cells.marked())
    return corpus._replace(coverage=entries.vector)


def count_mutants(corpus: Corpus, ancestors: Array) -> Corpus:
    if corpus.fuzzed is None:
        return corpus
    mutants = (ancestors[:, None] == corpus.points.ancestor[None]).sum(0, dtype=np.float32)
    return corpus._replace(fuzzed=corpus.fuzzed + mutants)


def nearest_row(rows: Array, queries: Array, size: Array | None = None) -> Array:
    """Each query's distance to the nearest of the first `size` rows; infinite if there is none."""
    xp, size = namespace(queries), len(rows) if size is None else size
    if xp is np:  # Free of fixed shapes, the host skips the rows that are still empty.
        rows = rows[:size]
    block, centre = min(BLOCK, len(rows)), _typical(queries)

    def search(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        first = xp.minimum(carry[0], len(rows) - block)
        filled = first + np.arange(block) < size
        least = _least_square(rows_from(rows, first, block) - centre, filled, queries - centre)
        return carry[0] + block, xp.minimum(carry[1], least)

    carry = xp.int32(0), xp.full(len(queries), np.inf, np.float32)
    if 0 < len(rows) <= block:  # A GPU waits for the host at each test of a loop.
        carry = search(carry)
    else:
        carry = loop(lambda carry: carry[0] < size, search, carry)
    return xp.sqrt(xp.maximum(carry[1], 0))


def _typical(vectors: Array) -> Array:
    """A centre. Far from the origin, |a|² + |b|² - 2ab is all rounding."""
    xp, sample = namespace(vectors), vectors[np.arange(3) * len(vectors) // 3]
    sample = xp.where(xp.isfinite(sample), sample, 0)
    return xp.minimum(xp.maximum(sample[0], sample[1:].min(0)), sample[1:].max(0))[None]


def _least_square(rows: Array, filled: Array, queries: Array) -> Array:
    """Each query's squared distance to the nearest row that is filled and finite."""
    xp, lengths = namespace(rows), (rows * rows).sum(1)
    usable = filled & (lengths < np.inf)
    rows, lengths = xp.where(usable[:, None], rows, 0), xp.where(usable, lengths, np.inf)
    if queries.shape[1] <= 2:
        return xp.where(usable[:, None], _squared_gaps(rows, queries), np.inf).min(0)
    terms = xp.concatenate([-2 * rows, xp.minimum(lengths, _FARTHEST)[:, None]], 1)
    least = product(terms, xp.concatenate([queries, xp.ones_like(queries[:, :1])], 1).T).min(0)
    return xp.where(least < _FARTHEST, least, np.inf) + (queries * queries).sum(1)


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
    if namespace(chosen) is np and not chosen.any():
        return corpus, novel
    points, vectors = pick((points, measured.vector), lanes)
    return _appended(corpus, points, vectors, chosen, step), novel


def _by_distance(
    corpus: Corpus, coverage: Array, usable: Array, steer: bool, pick: Pick
) -> tuple[Corpus, Array, Array, Array]:
    xp, usable = namespace(coverage), usable & ((coverage * coverage).sum(1) < np.inf)
    listed = xp.arange(len(usable), dtype=np.int32)
    if len(usable) > SHORTLIST:
        rough, listed = _leaders(xp.where(usable, _rough_gap(corpus, coverage), -1), SHORTLIST)
        coverage, usable = pick(coverage, listed), rough >= 0
    distance = xp.where(usable, nearest_row(corpus.coverage, coverage, corpus.size), -1)
    farthest, places = _ranked_leaders(distance, most_admitted(corpus.capacity))
    threshold = corpus.threshold
    if steer:
        threshold = xp.where(threshold > 0, threshold, _first_threshold(farthest))
    vectors = pick(coverage, places)
    near = ((vectors[:, None] - vectors[None]) ** 2).sum(-1) <= threshold**2
    chosen, novel = _greedy(farthest > threshold, near), (distance > threshold).sum(dtype=np.int32)
    if steer:
        threshold = _steered(threshold, farthest, chosen.sum(), len(distance))
    return corpus._replace(threshold=threshold), listed[places], chosen, novel


def _rough_gap(corpus: Corpus, coverage: Array) -> Array:
    """The squared distance to a few entries: the newest, and some of every age."""
    xp, half = namespace(coverage), np.arange(_LANDMARKS // 2, dtype=np.int32)
    size = xp.maximum(corpus.size, 1)
    ages = xp.concatenate([half % size, (half + 1) * (size - 1) // len(half)])
    rows = corpus.coverage[(corpus.head - 1 - ages) % corpus.capacity]
    rows, centre = settled((rows, _typical(rows)), corpus.size < 0)
    return xp.maximum(_least_square(rows - centre, True, coverage - centre), 0)


def _by_cells(corpus: Corpus, cells: Cells, pick: Pick) -> tuple[Corpus, Array, Array, Array]:
    """A mutant is kept if it is the first to reach a cell."""
    xp = namespace(cells.index)
    is_new = xp.append(~corpus.covered, False)
    gains = is_new[cells.index].sum(1, dtype=np.int32)
    _, lanes = _ranked_leaders(gains, most_admitted(corpus.capacity))
    index, ranks = pick(cells.index, lanes), np.arange(len(lanes), dtype=np.int32)[:, None]
    first = put_least(xp.full(cells.size + 1, len(lanes), np.int32), index, ranks)
    chosen = (is_new[index] & (first[index] == ranks)).any(1)
    corpus = corpus._replace(covered=corpus.covered | (first[:-1] < len(lanes)))
    return corpus, lanes, chosen, (gains > 0).sum(dtype=np.int32)


def _leaders(scores: Array, groups: int) -> tuple[Array, Array]:
    """The best of each run of lanes. Unlike a top-k, this needs no sort and no other device."""
    width = -(-len(scores) // groups)
    padding = np.full(-len(scores) % width, -1, scores.dtype)
    rows = namespace(scores).concatenate([scores, padding]).reshape(-1, width)
    return rows.max(1), (rows.argmax(1) + np.arange(len(rows)) * width).astype(np.int32)


def _ranked_leaders(scores: Array, groups: int) -> tuple[Array, Array]:
    best, lanes = _leaders(scores, groups)
    order = np.arange(len(best), dtype=np.int32)
    ahead = (best[:, None] > best[None]) | (
        (best[:, None] == best[None]) & (order[:, None] < order[None])
    )
    ranked = (ahead.sum(0)[None] == order[:, None]).argmax(1)
    return best[ranked], lanes[ranked]


def _greedy(novel: Array, near: Array) -> Array:
    """Each candidate in turn, unless it is near one already chosen; many at once where it can."""
    earlier = near & np.tri(len(novel), k=-1, dtype=bool)

    def choose_more(state: tuple[Array, Array]) -> tuple[Array, Array]:
        waiting, chosen = state
        free = waiting & ~(earlier & waiting[None]).any(1)
        return waiting & ~free & ~(earlier & free[None]).any(1), chosen | free

    return loop(lambda state: state[0].any(), choose_more, (novel, novel & False))[1]


def _appended(
    corpus: Corpus, points: Points, coverage: Array, chosen: Array, step: Array
) -> Corpus:
    """Writes the chosen points from `head` on. The best goes in last, as the newest."""
    xp, most, count = namespace(chosen), len(chosen), chosen.sum(dtype=np.int32)
    order = np.arange(most, dtype=np.int32)
    later = (chosen[None] & (order[None] > order[:, None])).sum(1)

    def write(rows: tuple[Array, ...], first: Array) -> tuple[Array, ...]:
        offset = (first + order - corpus.head) % corpus.capacity
        lane = (chosen[None] & (later[None] == offset[:, None])).argmax(1)
        point, fuzzed = take(points, lane), jax.tree.map(lambda a: 0 * a[:most], corpus.fuzzed)
        # Never the parent's number. Reading that first saves the compiler a copy of the column.
        numbered = point._replace(ancestor=xp.maximum(corpus.admitted + offset, point.ancestor))
        new = numbered, coverage[lane], point.ancestor, xp.full(most, step + 1), fuzzed
        old = jax.tree.map(lambda a: rows_from(a, first, most), rows)
        blocks = choose(offset < count, new, old)
        return jax.tree.map(lambda a, block: put_rows(a, first, block), rows, blocks)

    # Two blocks cover a write that wraps around.
    rows = write((*corpus[:4], corpus.fuzzed), xp.minimum(corpus.head, corpus.capacity - most))
    *entries, fuzzed = write(rows, 0)
    return corpus._replace(
        **dict(zip(Corpus._fields, entries)),
        fuzzed=fuzzed,
        size=xp.minimum(corpus.size + count, corpus.capacity),
        head=(corpus.head + count) % corpus.capacity,
        admitted=corpus.admitted + count,
    )


def _steered(threshold: Array, farthest: Array, admitted: Array, compared: int) -> Array:
    """Drifts up while too many are admitted, and down while none is. It jumps only if far off.

    A threshold that followed each batch would refill old ground, and so stall the frontier.
    """
    xp = namespace(farthest)
    compared = min(compared, 1024)  # The archive couldn't keep up with a share of a GPU's batch.
    usual, burst = (min(math.ceil(compared * s), len(farthest) - 1) for s in _ADMITTED_SHARES)
    lower = xp.minimum(threshold / _DRIFT, xp.sqrt(2 * threshold * farthest[0]))
    moved = xp.where(admitted > usual, threshold * _DRIFT, xp.where(admitted, threshold, lower))
    moved = xp.where(admitted > burst, threshold ** (1 - _JUMP) * farthest[burst] ** _JUMP, moved)
    return xp.where((moved > 0) & (moved < np.inf), moved, threshold)


def _first_threshold(farthest: Array) -> Array:
    """0 if no mutant moved."""
    xp, boldest = namespace(farthest), farthest[:8]
    least = xp.where(boldest > 0, boldest, np.inf).min()
    return xp.where(least < np.inf, least * _FIRST_SHARE, 0)

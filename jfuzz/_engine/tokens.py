"""What guided search knows about tokens: which swaps look best, and which rows are unusual."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.codes import Code, Region
from jfuzz._core.noise import Noise, mix
from jfuzz._core.types import Array, namespace
from jfuzz.domains._space import Space

SWAPS = 16  # That a walker remembers, so that it has others to try when the best fails.
UNUSUAL = 48  # Ids. With two tables, that is four from each end of each measure.
_CANDIDATES = 8, 256  # For each token, in one execution.
# Weighing them may take as much work as the function does, or as the rest of a step.
_WORK_PER_PAIR, _FREE_WORK = 16, 1 << 14
_FEWEST_GROUPS = 32  # Of the candidates, over all tokens. Each token has at least one.
_MOST_TABLES = 4
_FEWEST_ROWS = 2 * UNUSUAL  # Plain draws soon try every row of a smaller table.
# Where a token has much effect, a recurrent model's slope overshoots. Every other swap is therefore
# charged this much for the square of that effect, and so comes from a place that has less.
_CURVATURE = 10.0


def no_swaps(like: Array) -> Array:
    """For each lane, (index in the code's integers, new id) pairs, best first. None is -1."""
    return namespace(like).full((len(like), SWAPS, 2), -1, np.int32)


def no_unusual(like: Array) -> Array:
    return namespace(like).full(UNUSUAL, -1, np.int32)


class Swapper:
    def __init__(self, space: Space, work: float) -> None:
        """`work` is that of one execution, as in `Cost`."""
        self.space, self.at = space, np.flatnonzero(space.layout.text_places.is_token)
        vocabularies = [chart.vocabulary for chart in space.charts if chart.vocabulary]
        self.size = max(vocabulary.size for vocabulary in vocabularies)
        affordable = max(work, _FREE_WORK) / (_WORK_PER_PAIR * len(self.at))
        self.count = int(np.clip(affordable, *_CANDIDATES))
        self.reserved = np.array([n for words in vocabularies for n in words.reserved], np.int32)

    def candidates(self, code: Code, salt: Array) -> Array:
        """From a large vocabulary, others for each text and each `salt`."""
        if self.size <= self.count:
            return jnp.arange(self.size, dtype=jnp.int32)
        text = mix(code.ints.astype(jnp.uint32) + mix(np.arange(len(code.ints), dtype=np.uint32)))
        noise = Noise(text.sum(dtype=jnp.uint32), lax.bitcast_convert_type(salt, jnp.uint32))
        return noise.fold(np.int32(0)).below("candidates", self.size, (self.count,))

    def places(self, code: Code, seed: list[Array]) -> list[Array | None]:
        """Per leaf, which of all the tokens each element is, or -1."""
        layout, numbers = self.space.layout, np.zeros(len(code.ints), np.float32)
        numbers[self.at] = 1 + np.arange(len(self.at))
        marks = layout.split(code._replace(ints=numbers))
        return [
            jnp.int32(chart.pushed(mark, part, home)) - 1 if chart.vocabulary else None
            for chart, mark, part, home in zip(self.space.charts, marks, layout.unpack(code), seed)
        ]

    def best(self, slopes: Array, candidates: Array, code: Code, region: Region) -> Array:
        """The valid swaps that would lower the distance most, from the slopes of the mixture."""
        gains = slopes[:, -1:] - slopes[:, :-1]
        ids, low, high = (c.ints[self.at][:, None] for c in (code, region.low, region.high))
        valid = (low < high) & (candidates <= high) & (candidates != ids)
        valid &= ~jnp.isin(candidates, self.reserved) & (gains > 0)
        effect = jnp.square(gains).mean(1, keepdims=True)
        # Sorting all pairs would cost more than a small model, so each group sends its best.
        groups = -(-_FEWEST_GROUPS // len(gains))
        spare = (0, 0), (0, -len(candidates) % groups)
        gains = jnp.pad(jnp.where(valid, gains, 0), spare).reshape(len(gains), groups, -1)
        winners = gains.argmax(-1) + gains.shape[-1] * np.arange(groups)
        gains = gains.max(-1)
        scores = jnp.where(gains > 0, jnp.stack([gains, gains - _CURVATURE * effect]), -np.inf)
        scores, index = (a.T.ravel() for a in lax.top_k(scores.reshape(2, -1), SWAPS // 2))
        at, ids = jnp.int32(self.at)[index // groups], candidates[winners.ravel()[index]]
        return jnp.where(scores[:, None] > -np.inf, jnp.stack([at, ids], -1), -1)

    def unusual(self, tables: list[Array]) -> Array:
        """The ids whose rows lie at either end by size, by distance from the mean, or by spread.

        The very ends come first.
        """
        tables = [table for table in tables if min(len(table), self.size) > _FEWEST_ROWS]
        tables = sorted(tables, key=lambda table: -table.size)[:_MOST_TABLES]
        tables = lax.optimization_barrier(tables)  # XLA would sort a constant one, for minutes.
        measures = [m for table in tables for m in _measures(table[: self.size])]
        if not measures:
            return jnp.asarray(no_unusual(self.at))
        size = max(map(len, measures))
        signed = [sign * measure for measure in measures for sign in (1, -1)]
        ends = jnp.stack([jnp.pad(a, (0, size - len(a)), constant_values=-np.inf) for a in signed])
        ends = ends.at[:, self.reserved[(self.reserved >= 0) & (self.reserved < size)]].set(-np.inf)
        return jnp.resize(lax.top_k(ends, min(UNUSUAL // len(ends), size))[1].T, (UNUSUAL,))


def _measures(rows: Array) -> list[Array]:
    """A row that isn't finite is the greatest by each."""
    rows = rows.astype(jnp.float32)
    centre = jnp.where(jnp.isfinite(rows), rows, 0).mean(0)
    measures = [abs(rows).max(1), abs(rows - centre).sum(1), jnp.ptp(rows, 1)]
    return jax.tree.map(lambda a: jnp.where(jnp.isnan(a), np.inf, a), measures)

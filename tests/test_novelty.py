import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist

import jfuzz
from jfuzz import domains, strategies
from jfuzz._campaign import neighbours
from jfuzz._core.codes import Code, Points
from jfuzz._engine import corpus
from jfuzz.coverage._base import Measured

RNG = np.random.default_rng(0)


def points(n):
    return Points(Code(jnp.arange(n, dtype=float)[:, None], None), jnp.zeros(n, int), jnp.arange(n))


@pytest.mark.parametrize("dimensions", [1, 10])
def test_device_distances_are_exact_far_from_the_origin_and_beside_nan(dimensions):
    rows, queries = (np.float32(1000 + RNG.normal(size=(n, dimensions))) for n in (1400, 60))
    rows[3], queries[0] = np.nan, np.inf
    kept = corpus.start(points(1400), Measured(rows, None), True, 3000, None)
    found = jax.jit(corpus.nearest_distance)(kept, queries)
    np.testing.assert_allclose(found[1:], np.nanmin(cdist(queries[1:], rows), 1), atol=1e-3)


def test_mutants_of_one_batch_are_each_others_neighbours():
    chain = Measured(jnp.arange(1, 41)[:, None] * 0.6, None)
    kept = corpus.start(points(1), Measured(jnp.zeros((1, 1)), None), True, 256, 1.0)
    kept, _ = corpus.admit(kept, points(40), chain, jnp.ones(40, bool), jnp.int32(0), False)
    assert sorted(np.rint(kept.coverage[: kept.size, 0] / 0.6)) == list(range(0, 41, 2))


def test_a_write_wraps_around_the_ring_and_a_huge_batch_is_shortlisted():
    kept = corpus.start(points(3), Measured(jnp.zeros((3, 1)), None), True, 16, 1.0)
    admit, lanes = jax.jit(corpus.admit, static_argnums=5), [5, 3000, 7000, 9999]
    mutants = points(10_000)._replace(ancestor=jnp.arange(10_000) % 3)  # Parents that exist.
    for step in range(4):
        vectors = np.zeros((10_000, 1), np.float32)
        vectors[lanes, 0] = 100 * step + np.array([10, 20, 30, 40])
        measured = Measured(vectors, None)
        kept, novel = admit(kept, mutants, measured, np.ones(10_000, bool), step, False)
        assert novel == 4
    oldest_first = np.roll(np.arange(16), -int(kept.head))
    expected = [100 * step + n for step in range(4) for n in (10, 20, 30, 40)]
    assert kept.coverage[oldest_first, 0].tolist() == expected
    assert kept.points.code.floats[oldest_first, 0].tolist() == lanes * 4
    assert kept.points.ancestor[oldest_first].tolist() == list(range(3, 19))


def test_the_corpus_keeps_lineage_and_honours_its_threshold():
    strategy = strategies.tensorfuzz(threshold=0.3)
    options = dict(domain=domains.box(-2, 2), strategy=strategy, max_executions=20_000)
    kept = jfuzz.run(lambda x: x, np.zeros((1, 2)), **options).corpus
    assert len(kept.number) > 80 and pdist(kept.coverage).min() > 0.3
    assert kept.parent[0] == -1 and (kept.parent < kept.number).all()
    steps = np.linalg.norm(kept.coverage[1:] - kept.coverage[kept.parent[1:]], axis=1)
    assert steps.max() < 5 * 0.4


def test_the_archive_remembers_what_the_device_forgot():
    def kept(archive):
        strategy = strategies.tensorfuzz(threshold=0.3, corpus_size=32, archive=archive)
        options = dict(domain=domains.box(-2, 2), strategy=strategy, batch_size=64)
        return jfuzz.run(
            lambda x: x, np.zeros((1, 2)), max_executions=30_000, **options
        ).corpus_size

    assert 100 < kept(None) < 300 < kept(False)  # About 230 such points fit in the square.


@pytest.mark.slow
def test_the_index_agrees_with_exact_search(monkeypatch):
    monkeypatch.setattr(neighbours, "SEGMENT", 2048)
    said = []
    store = neighbours.Neighbours(8, 512, said.append)
    rows = np.float32(500 + RNG.normal(size=(6000, 8)))
    rows[100:900] = rows[100]
    for part in np.split(rows, 12):
        store.add(np.vstack([part, np.full((1, 8), np.nan), np.full((1, 8), np.inf)]))
    assert [index.count for index in store.indexes] == [2048, 2048] and "warming up" in said[0]
    queries = np.vstack([np.float32(500 + RNG.normal(size=(300, 8))), rows[100:101]])
    found, exact = store.distance(queries), cdist(queries, rows).min(1)
    assert (found >= exact - 1e-6).all() and np.mean(found <= exact + 1e-6) > 0.9
    assert found[-1] == 0
    assert np.isnan(store.distance(np.full((1, 8), np.nan, np.float32))).all()


@pytest.mark.parametrize("rows", [np.zeros((0, 3)), np.ones((2, 3)), np.ones((2000, 3))])
def test_tiny_and_all_equal_data(rows):
    store = neighbours.Neighbours(3, 1, lambda text: None)
    store.add(rows)
    assert store.distance(np.float32([[1, 1, 3]])) == (2 if len(rows) else np.inf)


def test_the_archive_forgets_its_oldest_rows(monkeypatch):
    monkeypatch.setattr(neighbours, "SEGMENT", 16)
    store = neighbours.Neighbours(1, 16, lambda text: None)
    for start in range(0, 400, 10):
        store.add(np.arange(start, start + 10.0)[:, None])
    assert len(store.rows) < 80
    assert store.distance(np.float32([[399], [340], [0]])).tolist() == [0, 0, store.rows[0, 0]]


def test_a_short_run_imports_nothing_heavy_and_says_nothing():
    script = (
        "import sys, jfuzz;"
        "jfuzz.run(lambda x: x, [[0.0, 1.0]], strategy=jfuzz.strategies.tensorfuzz());"
        "print([m for m in ('pynndescent', 'flax', 'tqdm', 'matplotlib') if m in sys.modules])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[]\n" and "jfuzz" not in done.stderr

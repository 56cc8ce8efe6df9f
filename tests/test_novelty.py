import contextlib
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
from jfuzz._engine.coverage import Measured

RNG = np.random.default_rng(0)


def points(n):
    return Points(Code(jnp.arange(n, dtype=float)[:, None], None), jnp.zeros(n, int), jnp.arange(n))


@pytest.mark.parametrize("dimensions", [1, 10])
def test_device_distances_are_exact_far_from_the_origin_and_beside_nan(dimensions):
    rows, queries = (np.float32(1000 + RNG.normal(size=(n, dimensions))) for n in (1400, 60))
    rows[3], queries[0] = np.nan, np.inf
    kept = corpus.start(points(1400), Measured(jnp.asarray(rows), None), 3000, None, False)
    found = jax.jit(corpus.nearest_row)(kept.coverage, queries, kept.size)
    np.testing.assert_allclose(found[1:], np.nanmin(cdist(queries[1:], rows), 1), atol=1e-3)


def test_mutants_of_one_batch_are_each_others_neighbours():
    chain = Measured(jnp.arange(1, 41)[:, None] * 0.6, None)
    kept = corpus.start(points(1), Measured(jnp.zeros((1, 1)), None), 256, 1.0, False)
    given = jax.device_get((kept, points(40), chain, jnp.ones(40, bool), np.int32(0)))
    kept, _ = corpus.admit(*jax.tree.map(np.array, given), False)
    assert sorted(np.rint(kept.coverage[: kept.size, 0] / 0.6)) == list(range(0, 41, 2))


def test_a_write_wraps_around_the_ring_and_a_huge_batch_is_shortlisted():
    kept = corpus.start(points(3), Measured(jnp.zeros((3, 1)), None), 16, 1.0, False)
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


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Gives the index's process another pynndescent, as the real one compiles for minutes."""
    monkeypatch.setattr(neighbours, "SEGMENT", 1024)
    monkeypatch.syspath_prepend(tmp_path)
    return (tmp_path / "pynndescent.py").write_text


ONLY_EVEN_ROWS = """
class NNDescent:
    def __init__(self, rows, **options): self.rows = rows[::2]
    def query(self, x, **options): return 2 * ((x[:, None] - self.rows) ** 2).sum(2).argsort(1), 0
"""


def shares_known():
    """Of the queries that are near a row, as the rows grow. No other query may count as known."""
    store, rows = neighbours.Neighbours(8), np.float32(500 + RNG.normal(size=(4400, 8)))
    rows[1100:1900] = rows[1100]
    queries, shares = np.float32(500 + RNG.normal(size=(600, 8))), []
    with contextlib.closing(store):
        assert not store.knows(queries, np.float32(1e30)).any()
        for part in np.split(rows, 4):
            store.add(np.vstack([part, np.full((1, 8), np.nan), np.full((1, 8), np.inf)]))
            known, is_near = store.knows(queries, 1.4), cdist(queries, store.rows).min(1) <= 1.4
            assert not known[~is_near].any()
            shares.append(known[is_near].mean())
        assert not store.knows(np.full((1, 8), np.nan, np.float32), np.inf).any()
    np.testing.assert_array_equal(store.rows, rows)
    return shares


def test_the_index_answers_from_a_fixed_count_of_rows_on(stand_in):
    stand_in(ONLY_EVEN_ROWS)
    shares = shares_known()
    assert shares[:2] == [1, 1] and 0.5 < shares[2] < 1 and 0.5 < shares[3] < 1


@pytest.mark.slow
def test_pynndescent_knows_nearly_all_near_rows(monkeypatch):
    monkeypatch.setattr(neighbours, "SEGMENT", 1024)
    assert min(shares_known()) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("source", ["raise ImportError", "import os; os._exit(1)"])
def test_exact_search_takes_over_from_an_index_that_fails(stand_in, source):
    stand_in(source)
    with pytest.warns(UserWarning, match="without its index"):
        assert shares_known() == [1] * 4


def test_a_search_that_is_to_stop_waits_for_no_index(stand_in, monkeypatch):
    stand_in("import time; time.sleep(600)")
    monkeypatch.setattr(neighbours, "is_stopping", lambda: True)
    assert shares_known() == [1] * 4


@pytest.mark.slow
def test_the_index_ends_with_the_process_that_started_it(stand_in, tmp_path):
    stand_in("import time; time.sleep(600)")
    script = (
        "import os, time, numpy as np; from jfuzz._campaign.neighbours import Neighbours, SEGMENT;"
        "store = Neighbours(2); store.add(np.random.rand(SEGMENT, 2)); time.sleep(1); os._exit(0)"
    )
    # The index shares the standard error, so this waits for both processes.
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, timeout=120)


def test_a_short_run_imports_nothing_heavy_and_says_nothing():
    script = (
        "import sys, jfuzz;"
        "jfuzz.run(lambda x: x, [[0.0, 1.0]], strategy=jfuzz.strategies.tensorfuzz());"
        "print([m for m in ('pynndescent', 'flax', 'tqdm', 'matplotlib') if m in sys.modules])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[]\n" and "jfuzz" not in done.stderr

"""A `tensorfuzz()` campaign that keeps a million coverage vectors, with its index and without.

Exact search alone takes a quarter of an hour, so by default its time is worked out from its rate on
the campaign's own vectors. pynndescent compiles for some minutes the first time after an install.
"""

import math
import resource
import time
from unittest import mock

import jax.numpy as jnp
import numpy as np

from benchmarks import common
from jfuzz import domains, schedules, strategies
from jfuzz._campaign import neighbours
from jfuzz._engine.corpus import nearest_row

rng = np.random.default_rng(0)
LAYERS = [np.float32(rng.standard_normal(s) / s[0] ** 0.5) for s in ((16, 64), (64, 32))]
SEEDS = np.float32(rng.uniform(-1, 1, (16, 16)))
THRESHOLD = 0.8


def network(x):
    return jnp.tanh(x @ LAYERS[0]) @ LAYERS[1]


def campaign(vectors):
    """Its seconds, those in the archive's searches, and the pairs that exact search compares."""
    knows, seconds, pairs = neighbours.Neighbours.knows, 0.0, 0

    def watched(store, queries, threshold):
        nonlocal seconds, pairs
        started, known = time.perf_counter(), knows(store, queries, threshold)
        seconds += time.perf_counter() - started
        pairs += np.sum(~known) * search.archive.kept  # A known query may end its search early.
        return known

    started = time.perf_counter()
    strategy = strategies.tensorfuzz(schedule=schedules.uniform(), threshold=THRESHOLD)
    search = common.Runner(network, SEEDS, domain=domains.box(-1, 1), strategy=strategy).campaign(0)
    with mock.patch.object(neighbours.Neighbours, "knows", watched):
        while search.archive.kept < vectors:
            common.extend(search, executions=1 << 16)
    return search, time.perf_counter() - started, seconds, pairs


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--exact", action="store_true", help="also run with exact search alone")
    options = parser.parse_args()
    vectors = 2000 if options.quick else 1_000_000
    common.print_machine()
    search, seconds, in_archive, pairs = campaign(vectors)
    store, kept = search.archive.neighbours, search.archive.kept
    rows = store.rows
    queries = rows[rng.choice(len(rows), 1000)]
    queries = queries + np.float32(rng.normal(0, THRESHOLD / 8, queries.shape))
    started = time.perf_counter()
    is_near = nearest_row(rows, queries) <= THRESHOLD
    exact = seconds - in_archive + pairs * (time.perf_counter() - started) / (1000 * len(rows))
    recall = store.knows(queries, THRESHOLD)[is_near].mean()
    store.close()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{kept:,} vectors from {search.executions:,} executions, with a peak of {peak:,.0f} MB.")
    print(f"The archive knows {recall:.1%} of the queries that are near one of them.\n")
    runs = {"with the index": seconds, "exact search, worked out from its rate": exact}
    if options.exact:
        with mock.patch.object(neighbours, "FEWEST_INDEXED", math.inf):
            with mock.patch.object(neighbours.Neighbours, "_submit"):
                runs["exact search, measured"] = campaign(vectors)[1]
    table = [(name, f"{own:.0f}", f"{own / seconds:.1f}") for name, own in runs.items()]
    common.print_table(["campaign", "seconds", "times as long"], table)


if __name__ == "__main__":
    main()

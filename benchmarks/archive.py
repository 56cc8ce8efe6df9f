"""A long campaign with the archive: its rate, its memory, and its longest halt after an install."""

import contextlib
import os
import resource
import tempfile
import time
from unittest import mock

import jax.numpy as jnp
import numpy as np

import jfuzz
from benchmarks import common
from jfuzz import domains, schedules, strategies
from jfuzz._campaign import neighbours
from jfuzz._campaign.archive import Archive

rng = np.random.default_rng(0)
LAYERS = [np.float32(rng.standard_normal(s) / s[0] ** 0.5) for s in ((16, 64), (64, 32))]
SEEDS = np.float32(rng.uniform(-1, 1, (16, 16)))
THRESHOLD = 1.0
INDEX_SECONDS = 900  # The most that pynndescent is given to compile.


def network(x):
    return jnp.tanh(x @ LAYERS[0]) @ LAYERS[1]


def clocks():
    """On a busy machine, the processor's time tells work from waiting for a core."""
    return np.array([time.perf_counter(), time.thread_time()])


def campaign(name, executions, **options):
    """A row of the table, and what the archive remembers."""
    exchange, halts, last = Archive.exchange, [(0.0, 0.0)], {}

    def timed(archive, corpus, agreed):
        started = clocks()
        corpus = exchange(archive, corpus, agreed)
        halts.append(clocks() - started)
        last["store"] = archive.neighbours
        return corpus

    strategy = strategies.tensorfuzz(schedule=schedules.uniform(), **options)
    with mock.patch.object(Archive, "exchange", timed):
        result = jfuzz.run(
            network, SEEDS, domain=domains.box(-1, 1), strategy=strategy, max_executions=executions
        )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    counts = f"{result.executions:,}", f"{result.corpus_size:,}"
    both = "{:.2f} ({:.2f})".format
    times = f"{result.seconds:.1f}", both(*np.sum(halts, 0)), both(*np.max(halts, 0))
    return (name, *counts, *times, f"{peak:,.0f}"), last["store"]


def compare_with_exact_search(store):
    """On queries near a remembered row, which are all that an index can settle."""
    queries = store.rows[rng.choice(len(store.rows), 1000)]
    queries = queries + np.float32(rng.normal(0, THRESHOLD / 10, queries.shape))
    searches = {
        "the index alone": store.known_by_index,
        "exact search": store.table.has_near,
    }
    for name, search in searches.items():
        started = time.perf_counter()
        share = search(queries, THRESHOLD).mean()
        rate = len(queries) / (time.perf_counter() - started)
        print(f"Host queries, {name}: {rate:,.0f}/s, of which {share:.1%} are found")


def main():
    quick = common.parser(__doc__).parse_args().quick
    common.print_machine()
    executions = 2**16 if quick else 10 * (2**19 + 2**17)
    rows = [] if quick else [campaign("calibrated", 10 * (2**21 + 2**18))[0]]
    with contextlib.ExitStack() as stack:
        os.environ["NUMBA_CACHE_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
        row, store = campaign("1, Numba's cache empty", executions, threshold=THRESHOLD)
        rows.append(row)
        started = time.perf_counter()
        if not quick and store.index(INDEX_SECONDS):
            print(f"The indexes took another {time.perf_counter() - started:.0f} s.")
            compare_with_exact_search(store)
            store.close()
            rows.append(campaign("1, Numba's cache full", executions, threshold=THRESHOLD)[0])
    columns = "threshold", "executions", "kept", "seconds", "in the archive (CPU)"
    common.print_table([*columns, "longest halt (CPU)", "peak MB"], rows)
    print(f"At most {(neighbours.MOST_SEGMENTS + 1) * neighbours.SEGMENT:,} vectors are kept.")


if __name__ == "__main__":
    main()

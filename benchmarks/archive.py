"""A long campaign with the archive, against exact search over everything that it keeps."""

import copy
import resource
import time

import jax.numpy as jnp
import numpy as np

from benchmarks import common
from jfuzz import domains, schedules, strategies
from jfuzz._campaign import neighbours

rng = np.random.default_rng(0)
LAYERS = [np.float32(rng.standard_normal(s) / s[0] ** 0.5) for s in ((16, 64), (64, 32))]
SEEDS = np.float32(rng.uniform(-1, 1, (16, 16)))
THRESHOLD = 1.0


def network(x):
    return jnp.tanh(x @ LAYERS[0]) @ LAYERS[1]


def campaign(**options):
    strategy = strategies.tensorfuzz(schedule=schedules.uniform(), **options)
    return common.Runner(network, SEEDS, domain=domains.box(-1, 1), strategy=strategy).campaign(0)


def grown(tenth, **options):
    """A campaign of ten tenths, and its seconds."""
    archived, rows, seconds = campaign(**options), [], 0.0
    for part in range(1, 11):
        seconds += common.extend(archived, tenth)[1]
        kept = archived.result("").corpus_size
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        rows.append((f"{part * tenth:,}", f"{kept:,}", f"{seconds:.1f}", f"{peak:,.0f}"))
    common.print_table(["executions", "kept", "seconds, warm", "peak MB"], rows)
    return archived, seconds


def main():
    quick = common.parser(__doc__).parse_args().quick
    common.print_machine()
    if not quick:
        print("With the default, calibrated threshold\n")
        grown(2**21 + 2**18)
    print(f"With a threshold of {THRESHOLD}, which keeps far more\n")
    tenth = 2**13 if quick else 2**19 + 2**17
    archived, seconds = grown(tenth, threshold=THRESHOLD)
    store = archived.archive.neighbours
    print(f"Warming up took {store.warm_up_seconds:.0f} s.\n")

    # Exact search gets the same entries, since growing them itself would take hours.
    exact = campaign(threshold=THRESHOLD, archive=False, corpus_size=len(store.rows))
    full = exact.state.corpus._replace(
        points=exact.state.corpus.points._replace(
            code=exact.state.corpus.points.code._replace(
                floats=np.resize(
                    archived.archive.parents[0].code.floats[: len(store.rows)],
                    (len(store.rows), 16),
                )
            )
        ),
        coverage=store.rows.copy(),
        size=np.int32(len(store.rows)),
        threshold=np.array(archived.state.corpus.threshold),
    )
    exact.state = exact.state._replace(corpus=full)
    common.extend(exact, 1024)
    rates = {
        "archive": 10 * tenth / seconds,
        "exact, on the device": np.divide(*common.extend(exact, 16_384)),
    }
    common.print_table(["novelty", "inputs/s"], [(n, f"{r:,.0f}") for n, r in rates.items()])

    queries = np.asarray(network(np.float32(rng.uniform(-1, 1, (2000, 16)))))
    unindexed, answers = copy.copy(store), {}
    unindexed.indexes = []
    for name, searcher in (("indexed", store), ("exact", unindexed)):
        started = time.perf_counter()
        answers[name] = searcher.distance(queries)
        print(f"Host queries, {name}: {len(queries) / (time.perf_counter() - started):,.0f}/s")
    print(f"Recall: {np.mean(answers['indexed'] <= answers['exact'] * (1 + 1e-5)):.3f}")
    print(f"At most {(neighbours.MOST_SEGMENTS + 1) * neighbours.SEGMENT:,} vectors are kept.")


if __name__ == "__main__":
    main()

"""The fault suite: every strategy, and Hypothesis as a peer.

Only the first key of a case has to compile, and the times are that key's, with jfuzz's locating
and shrinking. Rows go to --log as they finish, and are not run again.
"""

import dataclasses
import json
import multiprocessing
import os
import pathlib
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np

import jfuzz
from benchmarks import common, faults
from benchmarks.faults import shallow, unseen
from jfuzz import strategies

SUITES = {"faults": faults.CASES, "shallow": shallow.CASES, "unseen": unseen.CASES}
METHODS = {
    "guided": strategies.guided,
    "tensorfuzz": strategies.tensorfuzz,
    "deephunter": strategies.deephunter,
    "uniform": strategies.uniform,
    "seed_noise": strategies.seed_noise,
    "random_walk": strategies.random_walk,
}


def clocks():
    return np.array([time.perf_counter(), time.process_time()])


def with_jfuzz(case, strategy, keys, executions):
    """Per key, (executions to the first finding or None, wall seconds, CPU seconds)."""
    outcomes = []
    for key in keys:
        started, options = clocks(), {"max_executions": executions, "max_findings": 1, "key": key}
        result = jfuzz.run(
            case.fn, case.seeds, strategy=strategy, **faults.options(case), **options
        )
        seconds = clocks() - started
        if not all(shallow.fails(case, finding.input) for finding in result.findings):
            raise AssertionError(f"The judge rejects a finding in {case.name}, key {key}.")
        outcomes.append((result.findings[0].execution if result.findings else None, *seconds))
    return outcomes


def with_hypothesis(case, keys, executions, seconds):
    """Hypothesis draws from the box, and `target()` climbs the largest output or gap."""
    import hypothesis
    from hypothesis import strategies as st
    from hypothesis.extra import numpy as arrays

    def leaf(low, high):
        if low.dtype == bool:
            return arrays.arrays(bool, low.shape)
        unit = st.floats(0, 1, width=32, allow_subnormal=False)
        width = np.float64(high) - low + (low.dtype.kind == "i")
        place = lambda share: np.clip(low + share * width, low, high).astype(low.dtype)
        return arrays.arrays(np.float32, low.shape, elements=unit).map(place)

    @jax.jit
    def score(x):
        y = case.fn(x)
        if case.kind == "differs":
            y = jax.tree.map(lambda a, b: a - b, y, case.reference(x))
        elif case.kind == "grad":
            y = jax.grad(lambda x: case.fn(x).sum(), allow_int=True)(x)
        leaves = [a for a in jax.tree.leaves(y) if a.dtype != jax.dtypes.float0]
        return jax.numpy.nan_to_num(jax.numpy.stack([abs(a).max() for a in leaves]).max())

    class Stop(BaseException):
        pass

    lows, structure = jax.tree.flatten(case.low)
    inputs = st.tuples(*map(leaf, lows, jax.tree.leaves(case.high))).map(structure.unflatten)
    started = clocks()
    score(case.low), shallow.fails(case, case.low)
    compiling = clocks() - started

    def search(key):
        started, tried = clocks(), []

        @hypothesis.seed(key)
        @hypothesis.settings(
            max_examples=min(executions, int(200 * seconds)),
            database=None,
            deadline=None,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(inputs)
        def holds(x):
            tried.append(shallow.fails(case, x))
            if tried[-1] or (clocks() - started)[1] > seconds:
                raise Stop
            hypothesis.target(float(score(x)))

        try:
            holds()
        except Stop:
            pass
        return len(tried) if tried[-1] else None, *(clocks() - started + compiling)

    return [search(key) for key in keys]


def measure(pair, options):
    (method, name), keys = pair, range(options.keys)
    case = next(case for case in SUITES[options.suite] if case.name == name)
    jax.clear_caches()
    if method == "hypothesis":
        return with_hypothesis(case, keys, options.executions, options.hypothesis_seconds)
    if method == "repaired":
        repaired = dataclasses.replace(case, fn=case.fixed)
        return with_jfuzz(repaired, strategies.guided(), [0], options.executions)
    return with_jfuzz(case, METHODS[method](), keys, options.executions)


def summarise(rows, cases, methods):
    table = []
    for method in methods:
        runs = [rows[method, case.name] for case in cases]
        medians = [common.median(found for found, *_ in outcomes) for outcomes in runs]
        hits = [found is not None for outcomes in runs for found, *_ in outcomes]
        seconds = np.median([outcomes[0][1:] for outcomes in runs], 0)
        solved = sum(m is not None for m in medians)
        typical = np.exp(np.mean(np.log([m for m in medians if m] or [1])))
        table.append(
            (
                method,
                f"{solved} of {len(cases)}",
                f"{sum(hits)} of {len(hits)}",
                common.count(common.median(medians)),
                common.count(typical),
                *(f"{s:.1f}" for s in seconds),
            )
        )
    header = [
        "method",
        "found on most keys",
        "runs",
        "median executions",
        "geometric mean of those found",
        "median wall s",
        "median CPU s",
    ]
    common.print_table(header, table)
    cells = [
        [
            case.name,
            *(common.count(common.median(f for f, *_ in rows[m, case.name])) for m in methods),
        ]
        for case in cases
    ]
    common.print_table(["case", *methods], cells)


def main(arguments=None):
    parser = common.parser(__doc__)
    everything = [*METHODS, "hypothesis", "repaired"]
    parser.add_argument("--methods", nargs="+", choices=everything, default=everything)
    parser.add_argument("--suite", choices=SUITES, default="faults")
    parser.add_argument("--cases", nargs="+", help="names; by default all")
    parser.add_argument("--executions", type=int, default=1_000_000)
    parser.add_argument("--keys", type=int, default=5)
    parser.add_argument("--hypothesis-seconds", type=float, default=5.0)
    parser.add_argument("--jobs", type=int, default=1, help="processes; they slow each other")
    parser.add_argument("--log", type=pathlib.Path)
    options = parser.parse_args(arguments)
    cases = SUITES[options.suite]
    if options.quick:
        options.cases, options.methods = ["softplus_overflow"], ["guided", "uniform", "hypothesis"]
        options.keys, options.executions, options.hypothesis_seconds = 1, 4096, 1.0
    cases = [case for case in cases if not options.cases or case.name in options.cases]
    logged = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    rows = {(m, c): runs for m, c, n, runs in map(json.loads, logged) if n == options.executions}
    common.print_machine()
    missing = [(m, case.name) for case in cases for m in options.methods]
    missing = [pair for pair in missing if pair not in rows]
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The jobs share one device.
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        spread = pool.map if options.jobs > 1 else map
        for pair, runs in zip(missing, spread(measure, missing, [options] * len(missing))):
            rows[pair] = runs
            if options.log:
                with options.log.open("a") as log:
                    print(json.dumps([*pair, options.executions, runs]), file=log)
    summarise(rows, cases, options.methods)


if __name__ == "__main__":
    main()

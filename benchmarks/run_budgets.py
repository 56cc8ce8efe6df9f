"""Whether `run` keeps to `max_seconds` and answers Ctrl-C, on inputs that are large in four ways.

Each function is tried as it is, and with a fault. `over` is the time beyond the limit, without
compilation; each finding may add `FINDING_SECONDS` to it.
"""

import signal
import sys
import threading
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import jfuzz
from benchmarks import common
from jfuzz import domains
from jfuzz._campaign.campaign import Campaign


def decay(x, steps):
    return jax.lax.scan(lambda y, _: (0.9999 * y + 1e-5 * jnp.sin(y), None), x, length=steps)[0]


def problems(scale):
    """Each has seeds, and a function to their mean, which is 0 there and can reach 1 or -1."""
    seeds, leaves, elements, steps = (n // scale for n in (20_000, 300, 1_000_000, 10_000))
    return {
        f"{seeds:,} seeds": (np.zeros((seeds, 8)), jnp.mean),
        f"{leaves} leaves": ([np.zeros((2, 3))] * leaves, lambda x: sum(x).mean() / leaves),
        f"{elements:,} elements": (np.zeros((2, elements)), jnp.mean),
        f"a scan of {steps:,} steps": (np.zeros((2, 4)), lambda x: 2 * decay(x, steps).mean()),
    }


def seconds_to_answer_ctrl_c(fn, seeds, delay):
    """The signal comes `delay` after the host loop has begun. Compilation is left out."""
    run, sent = Campaign.run, []

    def interrupted(campaign):
        def send():
            sent.append((time.perf_counter(), campaign.clock.compile_seconds))
            signal.raise_signal(signal.SIGINT)

        threading.Timer(delay, send).start()
        return run(campaign)

    Campaign.run = interrupted
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        result = jfuzz.run(fn, seeds, domain=domains.box(-1, 1), max_seconds=60)
    finally:
        Campaign.run = run
        signal.signal(signal.SIGINT, inherited)
    return max(time.perf_counter() - sent[0][0] - (result.compile_seconds - sent[0][1]), 0)


def main():
    quick = common.parser(__doc__).parse_args().quick
    warnings.simplefilter("ignore", jfuzz.HealthWarning)
    common.print_machine()
    limit, rows = 0.2 if quick else 3.0, []
    for name, (seeds, mean) in [*problems(100 if quick else 1).items()][: 1 if quick else None]:
        for edge in (5.0, 0.1):
            fn = lambda x, edge=edge, mean=mean: jnp.log(edge - mean(x))
            result = jfuzz.run(fn, seeds, domain=domains.box(-1, 1), max_seconds=limit)
            waited = seconds_to_answer_ctrl_c(fn, seeds, limit / 3)
            counts = len(result.findings), f"{result.executions:,}"
            times = result.compile_seconds, result.seconds - limit, waited
            rows.append((name, *counts, *(f"{seconds:.2f}" for seconds in times)))
            print(*rows[-1], file=sys.stderr)
    header = ["input", "findings", "executions", "compiling", f"over {limit} s", "Ctrl-C"]
    common.print_table(header, rows)


if __name__ == "__main__":
    main()

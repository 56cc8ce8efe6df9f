"""What the benchmarks share."""

import argparse
import math
import os
import platform
import statistics
import time

import jax

from jfuzz._campaign.campaign import Budget, Campaign
from jfuzz._campaign.progress import Progress
from jfuzz._campaign.search import Search
from jfuzz._core import compiling, examples
from jfuzz._core.clock import Clock
from jfuzz._core.noise import key_words
from jfuzz._core.settings import own_settings
from jfuzz._core.sharding import Placement
from jfuzz._frontends.target import arrays_of


def parser(description):
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--quick", action="store_true", help="a smoke test, not a measurement")
    return arguments


def print_machine():
    device = jax.devices()[0].device_kind
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    print(f"{device}, {cores} cores, {platform.machine()}, JAX {jax.__version__}\n")


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def median(values):
    """With None for a miss, which sorts last."""
    middle = statistics.median_high(math.inf if v is None else v for v in values)
    return None if middle == math.inf else middle


def count(value):
    return "–" if value is None else f"{value:,.0f}"


def forget_compilations():
    """So that the next call compiles all that it needs, as it would in a new process."""
    jax.clear_caches()
    compiling._cache.clear()


def timed(fn, *args, **options):
    """The seconds that the call takes."""
    started = time.perf_counter()
    fn(*args, **options)
    return time.perf_counter() - started


def extend(campaign, executions=math.inf, seconds=math.inf):
    """Runs a campaign for that much longer. Returns the executions and seconds that it added."""
    before = campaign.executions
    campaign.budget = campaign.budget._replace(executions=before + executions)
    campaign.clock = campaign.log.clock = Clock(seconds)
    with campaign.clock.running(), own_settings():
        campaign.search()
    return campaign.executions - before, campaign.clock.seconds


class Runner:
    """Campaigns that share one trace of the function, and that can be run piece by piece."""

    def __init__(self, fn, seeds, *, params=None, **choices):
        self.seeds, self.arrays = examples.as_seeds(seeds), jax.device_put(arrays_of(params))
        self.compiled = Search.of(fn, **choices).compiled(
            self.seeds, params, Placement(), executions=math.inf
        )

    def campaign(self, key, executions=math.inf, seconds=math.inf, findings=math.inf):
        given = key_words(key), self.seeds, self.arrays, Budget(executions, findings)
        clock = Clock(seconds)
        with clock.running(), own_settings():
            return Campaign(self.compiled, *given, clock, Progress(False, None))

    def run(self, key, **budget):
        campaign = self.campaign(key, **budget)
        with campaign.clock.running(), own_settings():
            return campaign.run()

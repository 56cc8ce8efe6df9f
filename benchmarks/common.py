"""What the benchmarks share."""

import argparse
import math
import os
import platform
import statistics

import jax

from jfuzz._campaign.campaign import Budget, Campaign
from jfuzz._campaign.dispatch import Dispatcher
from jfuzz._campaign.fuzzer import Search
from jfuzz._campaign.progress import Progress
from jfuzz._core import examples
from jfuzz._core.noise import key_words
from jfuzz._frontends.target import arrays_of


def parser(description):
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--quick", action="store_true", help="a smoke test, not a measurement")
    return arguments


def print_machine():
    device = jax.devices()[0].device_kind
    print(f"{device}, {os.cpu_count()} cores, {platform.machine()}, JAX {jax.__version__}\n")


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


def extend(campaign, executions=math.inf, seconds=math.inf):
    """Runs a campaign for that much longer. Returns the executions and seconds that it added."""
    before = campaign.result("")
    campaign.budget = Budget(before.executions + executions, before.seconds + seconds, math.inf)
    after = campaign.run()
    return after.executions - before.executions, after.seconds - before.seconds


class Runner:
    """`jfuzz.run` for several keys on one compilation."""

    def __init__(
        self,
        fn,
        seeds,
        *,
        params=None,
        objective=None,
        domain=None,
        strategy=None,
        batch_size=None,
        per_seed=None,
    ):
        self.search = Search.of(fn, objective, domain, strategy, False, batch_size)
        self.seeds, self.arrays = examples.as_seeds(seeds), jax.device_put(arrays_of(params))
        self.dispatcher = Dispatcher(self.search.engine(self.seeds, params, per_seed=per_seed))

    def campaign(self, key, executions=math.inf, seconds=math.inf, findings=math.inf):
        state = self.dispatcher.init(key_words(key), self.seeds, self.arrays)
        given = state, self.arrays, self.search.domain
        budget = Budget(executions, seconds, findings)
        return Campaign(self.dispatcher, *given, budget, Progress(False, None))

    def run(self, key, **budget):
        return self.campaign(key, **budget).run()

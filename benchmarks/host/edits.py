"""Compares jfuzz with random edits on tasks of text, with the same budget for each task."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import jfuzz
from benchmarks import common
from jfuzz import strategies

_BATCH = 8


class Task(NamedTuple):
    """An example says which edit each place gets, with 0 for none. `fn` takes a batch of them."""

    fn: Callable
    places: int
    domain: object
    objective: object
    describe: Callable  # Checks a failing example without jfuzz, and puts it in words.


def executions_to_break(task, strategy, key, budget):
    result = jfuzz.run(
        jfuzz.on_host(task.fn),
        np.zeros((1, task.places), np.int32),
        batched=True,
        domain=task.domain,
        objective=task.objective,
        strategy=strategy,
        key=key,
        batch_size=_BATCH,
        max_executions=budget,
        max_findings=1,
    )
    for finding in result.findings:
        assert finding.execution and finding.objective != "crashes", result
        print(f"{strategy.name}: {task.describe(np.asarray(finding.input))}", flush=True)
    return result.findings[0].execution if result.findings else None


def compare(tasks, budget, keys):
    rows = []
    for name, strategy in (("jfuzz", strategies.guided()), ("random", strategies.uniform())):
        runs = [(task, key * len(tasks) + n) for key in range(keys) for n, task in enumerate(tasks)]
        found = [executions_to_break(task, strategy, key, budget) for task, key in runs]
        hits, spent = sum(n is not None for n in found), sum(n or budget for n in found)
        by_task = " ".join(map(common.count, found))
        rows.append([name, f"{hits} of {len(found)}", common.count(spent), by_task])
    print()
    common.print_table(["edits", f"broken within {budget}", "executions", "by task"], rows)

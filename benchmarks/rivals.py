"""Runs one problem under each strategy, on equal budgets, and checks every finding again."""

import sys

from benchmarks import common
from jfuzz import strategies

NAMES = ("guided", "tensorfuzz", "uniform", "seed_noise", "random_walk")


def parser_options(parser):
    parser.add_argument("--strategies", nargs="+", default=NAMES, choices=NAMES)
    options = parser.parse_args()
    if options.quick:
        options.strategies = ["guided"]
    return options


def runner(name, fn, seeds, **options):
    return common.Runner(fn, seeds, strategy=getattr(strategies, name)(), **options)


def first_finding(runner, key, executions, fails):
    """The executions to the first finding (0 for a seed), or None. `fails(x)` judges it again."""
    result = runner.run(key, executions=executions, findings=1)
    assert all(fails(finding.input) for finding in result.findings), "the judge disagrees"
    found = result.findings[0].execution if result.findings else None
    print(f"{result.function}, {result.strategy}, key {key}: {found}", file=sys.stderr)
    return found


def summary(found):
    """As "median (keys that found it)"."""
    return (
        f"{common.count(common.median(found))} ({sum(n is not None for n in found)}/{len(found)})"
    )


def cells(names, fn, seeds, fails, keys, executions, **options):
    """One `summary` for each strategy."""
    runners = (runner(name, fn, seeds, **options) for name in names)
    return [summary([first_finding(r, k, executions, fails) for k in range(keys)]) for r in runners]


def false_alarms(fn, seeds, executions, **options):
    """How many findings guided search makes on a correct function."""
    return len(runner("guided", fn, seeds, **options).run(0, executions=executions).findings)

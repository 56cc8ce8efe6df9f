"""What each part of guided search contributes: the fault suite with that part switched off.

A part of the schedule is switched off by its constant. Only executions are compared, and findings
are neither located nor shrunk.
"""

import contextlib
import math
from unittest import mock

import numpy as np

from benchmarks import common, faults
from benchmarks.faults import shallow, unseen
from jfuzz import mutators, strategies
from jfuzz.schedules import _guided

MUTATORS = "descent newton block_noise bounds special_values copies".split()
CONSTANTS = {
    "holding margins": (_guided, {"CHAINS": 0.0, "FROM_CROSSED": 0.0}),
    "followers": (_guided, {"FOLLOWERS": 0.0}),
    "leaving idle goals": (_guided, {"IDLE_SCALE": math.inf}),
    "rare elements": (_guided, {"_CANDIDATES": 1}),
    "turns": (_guided, {"MIXED_STEPS": 10**9}),
}
VARIANTS = {
    "nothing": [],
    "gradients": MUTATORS[:2],
    "structured mutations": MUTATORS[3:],
    **{part: [part] for part in [*MUTATORS, *CONSTANTS, "widening"]},
}


@contextlib.contextmanager
def switched_off(runner, parts):
    compiled = runner.compiled
    kept = [getattr(mutators, name)() for name in MUTATORS if name not in parts]
    setup = compiled.engine.setup._replace(strategy=strategies.guided(mutators=kept))
    sizes = compiled.sizes._replace(last_from=math.inf)  # A fused step has its constants built in.
    sizes = sizes._replace(widest_on_host=sizes.first) if "widening" in parts else sizes
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(compiled.engine, "setup", setup))
        stack.enter_context(mock.patch.object(compiled, "sizes", sizes))
        for module, values in (CONSTANTS[part] for part in parts if part in CONSTANTS):
            stack.enter_context(mock.patch.multiple(module, **values))
        yield


def measure(case, variants, keys, executions):
    """Per variant, the executions to the first finding for each key, or None."""
    runner = common.Runner(case.fn, case.seeds, **faults.options(case))
    runner.compiled.examiner.shrink = runner.compiled.examiner.locate = lambda *_: None
    found = {}
    for name in variants:
        with switched_off(runner, VARIANTS[name]):
            results = [runner.run(key, executions=executions, findings=1) for key in range(keys)]
        assert all(shallow.fails(case, f.input) for result in results for f in result.findings)
        found[name] = [r.findings[0].execution if r.findings else None for r in results]
    return found


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--keys", type=int, default=5)
    parser.add_argument("--executions", type=int, default=50_000)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=[*VARIANTS])
    parser.add_argument("--cases", nargs="+", help="names; by default all")
    options = parser.parse_args()
    cases = [c for c in [*faults.CASES, *unseen.CASES] if c.name != "gumbel_zero_draw"]
    cases = [case for case in cases if not options.cases or case.name in options.cases]
    if options.quick:
        cases, options.variants, options.keys = cases[:1], options.variants[:2], 1
    common.print_machine()
    runs = {}
    for case in cases:
        runs[case.name] = measure(case, options.variants, options.keys, options.executions)
        medians = (common.count(common.median(found)) for found in runs[case.name].values())
        print(case.name, *medians, flush=True)
    rows = []
    for name in options.variants:
        found = np.array([run[name] for run in runs.values()], float)
        typical = np.exp(np.log(np.nan_to_num(found, nan=options.executions)).mean())
        hits = ~np.isnan(found)
        solved = f"{np.sum(hits.mean(1) > 0.5)} of {len(cases)}"
        rows.append((name, solved, f"{hits.sum()} of {hits.size}", common.count(typical)))
    print()
    common.print_table(["switched off", "found on most keys", "runs", "geometric mean"], rows)


if __name__ == "__main__":
    main()

"""How many faults get a fix, and whether each checked fix is right once it is written.

A fix is written into a copy of the case's source. `judge` then holds the copy's values and
gradients against the original's in mpmath, at the failing input and at others all over the domain.
"""

import ast
import collections
import itertools
import pathlib
import statistics
import sys
import time
import types
import warnings
from typing import NamedTuple

import jax
import numpy as np

import jfuzz
from benchmarks import common, faults
from benchmarks.faults import unseen
from benchmarks.remedies import float16, further, judge, unstable
from jfuzz import domains, objectives

JUDGING_SECONDS = 30  # For one fix. A long loop takes mpmath a second for each input.


class Case(NamedTuple):
    name: str
    fn: object
    seeds: object
    low: object
    high: object
    fault: str  # The name of an objective, or "precision".
    witness: object = None


def formulas(module):
    for name, (fn, limits, usual, fault) in module.CASES.items():
        seeds = np.float32(np.random.default_rng(0).uniform(*usual, (8, 4)))
        yield Case(name, fn, seeds, *limits, fault)


def suite_cases(cases):
    for case in cases:
        if fault := {"value": "non_finite", "grad": "non_finite_grad"}.get(case.kind):
            yield Case(case.name, case.fn, case.seeds, case.low, case.high, fault, case.witness)


SETS = {
    "unstable": lambda: formulas(unstable),
    "further": lambda: formulas(further),
    "suite": lambda: suite_cases(faults.CASES),
    "unseen": lambda: suite_cases(unseen.CASES),
}


def finding_of(case):
    """A fault of the suite that a search misses is explained from its witness."""
    domain = domains.box(case.low, case.high)
    if case.fault == "precision":
        options = {"measure": "relative", "max_executions": 20_000}
        return jfuzz.worst_error(case.fn, case.seeds, domain=domain, **options).findings[0]
    objective = getattr(objectives, case.fault)()
    result = jfuzz.run(case.fn, case.seeds, domain=domain, objective=objective, max_findings=1)
    if not result.findings and case.witness is not None:
        result = jfuzz.explain(case.fn, case.witness, objective=objective)
    return next(iter(result.findings), None)


def written(case, site):
    """The case's function, from a copy of its file with the fix in it and no other case."""
    tree = ast.parse(judge.with_fix(pathlib.Path(site.file).read_text("utf-8"), site.remedy))
    is_case = lambda node: any(
        "case(" in ast.unparse(d) for d in getattr(node, "decorator_list", ())
    )
    tree.body = [n for n in tree.body if not is_case(n) or n.name.lstrip("_") == case.name]
    module = sys.modules["fixed"] = types.ModuleType("fixed")
    module.__file__ = site.file
    exec(compile(tree, "fixed", "exec"), vars(module))
    return getattr(module, case.name, None) or module.CASES[0].fn


def other_inputs(case, failing, count):
    """From the whole box, and at every distance from a seed or from the failing input."""
    rng = np.random.default_rng(1)
    low, high = (
        jax.tree.map(lambda s, a=a: a, case.seeds) if np.isscalar(a) else a for a in case[3:5]
    )
    for n in range(count):
        start = failing if n % 2 else jax.tree.map(lambda a, n=n: a[n % len(a)], case.seeds)
        share = 10 ** min(rng.uniform(-6, 3), 0)

        def drawn(a, low, high, share=share):
            a = np.asarray(a)
            moved = a + share * (rng.uniform(low, high, a.shape) - np.float64(a))
            return np.asarray(moved if judge.is_float(a) else np.round(moved)).astype(a.dtype)

        yield jax.tree.map(drawn, start, low, high)


def row_of(case, count, shows):
    if not ((finding := finding_of(case)) and (site := finding.site)):
        return case.name, "", "no line", "", ""
    started, is_checked = time.process_time(), site.remedy_checked
    seconds = round(time.process_time() - started, 1)
    kind = "guard" if "guard" in site.remedy else "float32" if site.needs_float32 else "exact"
    kind, wrong = kind if is_checked else "none", ""
    referee = judge.Judge(case.fn, case.seeds)
    is_finite = referee.is_finite(finding.input, case.fault == "non_finite_grad")
    if kind in ("exact", "guard"):
        inputs = [finding.input, *other_inputs(case, finding.input, count)]
        deadline = time.process_time() + JUDGING_SECONDS
        in_time = itertools.takewhile(
            lambda x: time.process_time() < deadline, left := iter(inputs)
        )
        wrong = len(referee.wrong_inputs(written(case, site), in_time))
        if unjudged := len([*left]):
            print(f"{case.name}: the time ran out after {len(inputs) - unjudged - 1} inputs")
    row = case.name, "finite" if is_finite else "none", kind, wrong, seconds
    if shows:
        print(*row, f"\n{site.remedy}\n", flush=True)
    return row


def main():
    parser = common.parser(__doc__.splitlines()[0])
    parser.add_argument("--sets", nargs="+", choices=[*SETS, "float16"], default=[*SETS])
    parser.add_argument("--inputs", type=int, default=1000, help="to judge each fix on")
    parser.add_argument("--show", action="store_true", help="print each remedy")
    parser.add_argument("--names", nargs="+", help="of the only cases to run")
    args = parser.parse_args()
    common.print_machine()
    warnings.simplefilter("ignore", jfuzz.HealthWarning)
    for name in args.sets[: 1 if args.quick else None]:
        if name == "float16":
            float16.main()
            continue
        cases = [case for case in SETS[name]() if case.name in (args.names or [case.name])]
        cases, count = (cases[:1], 10) if args.quick else (cases, args.inputs)
        if not (rows := [row_of(case, count, args.show) for case in cases]):
            continue
        common.print_table(["case", "true value", "checked fix", "wrong inputs", "CPU s"], rows)
        finite = [kind for _, truth, kind, *_ in rows if truth == "finite"]
        print(f"{name}: {len(rows)} cases, {dict(collections.Counter(row[2] for row in rows))}")
        print(
            f"Of {len(finite)} with a finite true value, {finite.count('exact')} get an exact fix"
        )
        print(f"Checked fixes that are wrong anywhere: {sum(bool(row[3]) for row in rows)}")
        seconds = [row[4] for row in rows if row[3] != ""] or [0]
        print(f"CPU s for a fix: median {statistics.median(seconds):.1f}, most {max(seconds)}\n")


if __name__ == "__main__":
    main()

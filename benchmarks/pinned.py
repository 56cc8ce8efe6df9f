"""Each case's verdict, executions, line and evidence, to hold a change of the code against.

Run it with --save before the change, and with --against after it. It prints what differs.
"""

import importlib
import json
import pathlib
import warnings

import jfuzz
from benchmarks import common, faults
from benchmarks.faults import unseen
from benchmarks.further_reports import cases as further
from benchmarks.reports.__main__ import NAMES

BUDGET = {"max_executions": 50_000, "max_findings": 1}


def searches():
    for case in (*faults.CASES, *unseen.CASES):
        yield case.name, lambda c=case: jfuzz.run(c.fn, c.seeds, **faults.options(c), **BUDGET)
    for name in NAMES:
        case = importlib.import_module(f"benchmarks.reports.{name}")
        yield name, lambda c=case: c.search(c.fn, max_findings=1)
    for name, report in further.REPORTS.items():
        case = report.case()
        yield name, lambda c=case: jfuzz.run(c.fn, c.seeds, **c.options, **BUDGET)


def outcome(result):
    if not result.findings:
        return {"execution": None}
    finding = result.findings[0]
    facts = {"execution": finding.execution}
    if site := finding.site:
        facts |= {"primitive": site.primitive, "line": site.source, "evidence": site.evidence}
    return facts


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--save", type=pathlib.Path)
    parser.add_argument("--against", type=pathlib.Path)
    parser.add_argument("--only", nargs="+", help="names of cases")
    options = parser.parse_args()
    common.print_machine()
    warnings.simplefilter("ignore", jfuzz.HealthWarning)
    before = json.loads(options.against.read_text()) if options.against else {}
    chosen = [pair for pair in searches() if not options.only or pair[0] in options.only]
    now = {}
    for name, search in chosen[: 1 if options.quick else None]:
        now[name], old = outcome(search()), before.get(name, {})
        for fact in dict.fromkeys([*old, *now[name]]):
            if old.get(fact) != now[name].get(fact):
                was = f" (was {old.get(fact)})" if old else ""
                print(f"{name}: {fact}: {now[name].get(fact)}{was}", flush=True)
        if options.save:
            options.save.write_text(json.dumps(now, indent=1))


if __name__ == "__main__":
    main()

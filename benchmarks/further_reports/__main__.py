"""Ten public bug reports, as model-written programs: is each found, and on the right line?

Each is searched with ready-made domains and objectives. Its repaired version must stay clean.
"""

import time

import jax

import jfuzz
from benchmarks import common
from benchmarks.further_reports import cases

BUDGET = {"max_executions": 20_000, "max_seconds": 20}


def check(report):
    """Without jfuzz: the seeds pass, the witness fails, and the repair cures it."""
    case, repaired = report.case(), report.case(repaired=True)
    params = case.options.get("params")
    for i in range(cases.SEEDS):
        assert not case.fails(jax.tree.map(lambda a, i=i: a[i], case.seeds), params)
    assert case.fails(case.witness, case.witness_params or params)
    assert not repaired.fails(repaired.witness, repaired.witness_params or params)


def search(case, key):
    return jfuzz.run(case.fn, case.seeds, key=key, max_findings=1, **BUDGET, **case.options)


def measure(report, key, show):
    case = report.case()
    result = search(case, key)
    control = search(report.case(repaired=True), key)
    if show:
        print(result, control, sep="\n\n", end="\n\n")
    repaired = "false alarm" if control.findings else f"clean in {control.executions:,}"
    if not result.findings:
        return "no", f"{result.executions:,}", "–", "–", repaired
    finding = result.findings[0]
    agreed = case.fails(finding.input, finding.params or case.options.get("params"))
    site, line, remedy = finding.site, "none", "–"
    if site:
        wanted = {(cases.__file__, number) for number in report.lines_at_fault()}
        in_cause = any((step.file, step.line) in wanted for step in site.chain)
        line = "another, with the right one in its cause" if in_cause else "another"
        line = "right" if (site.file, site.line) in wanted else line
    remedy = (
        "checked" if site and site.remedy_checked else "advice" if site and site.remedy else "–"
    )
    return "yes" if agreed else "judge disagrees", f"{finding.execution:,}", line, remedy, repaired


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=cases.REPORTS, default=list(cases.REPORTS))
    parser.add_argument("--key", type=int, default=0)
    parser.add_argument("--show", action="store_true", help="print jfuzz's reports")
    args = parser.parse_args()
    rows = []
    for name in ["pitch_past_one"] if args.quick else args.only:
        check(cases.REPORTS[name])
        started = time.process_time()
        row = measure(cases.REPORTS[name], args.key, args.show)
        rows.append((f"`{name}`", *row, f"{time.process_time() - started:.0f}"))
    common.print_machine()
    header = "report", "found", "executions", "line", "remedy", "repaired", "CPU seconds"
    common.print_table(header, rows)


if __name__ == "__main__":
    main()

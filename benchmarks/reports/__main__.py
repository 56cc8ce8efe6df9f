"""Public reports whose failing input is a shape, a padding, a complex number, weights or a state.

Each is searched with the default strategy, and then so is its repaired version.
"""

import importlib
import pkgutil
import time
import warnings

import jfuzz
from benchmarks import common, reports

NAMES = [module.name for module in pkgutil.iter_modules(reports.__path__) if module.name[0] != "_"]


def row(name, key, executions):
    """Its cells, and whether all is as it should be."""
    case, started = importlib.import_module(f"{reports.__name__}.{name}"), time.perf_counter()
    findings = case.search(case.fn, key=key, max_findings=1).findings
    seconds, cells, holds = f"{time.perf_counter() - started:.1f}", ["–"] * 3, False
    for finding in findings:
        holds = case.fails(*[finding.params] * (finding.params is not None), finding.input)
        lines = [finding.site, *finding.site.stack[-1:]] if finding.site else []
        named = any(case.LINE in line.source for line in lines)
        cells = [common.count(finding.execution), *("yes" if ok else "no" for ok in (holds, named))]
    repaired = case.search(case.fixed, key=key, max_executions=executions, max_seconds=5)
    alarms = f"{len(repaired.findings)} in {repaired.executions:,}"
    return [name, *cells, seconds, alarms], holds and not repaired.findings


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES, metavar="NAME")
    parser.add_argument("--key", type=int, default=0)
    parser.add_argument("--executions", type=int, default=4096, help="on a repaired version")
    options = parser.parse_args()
    names = ["complex_asinh", "word_without_pieces"] if options.quick else options.only
    common.print_machine()
    warnings.simplefilter("ignore", jfuzz.HealthWarning)
    rows, passed = zip(*(row(name, options.key, options.executions) for name in names))
    header = "executions", "judge agrees", "right line", "seconds", "findings once repaired"
    common.print_table(["report", *header], rows)
    return 0 if all(passed) else 1


if __name__ == "__main__":
    raise SystemExit(main())

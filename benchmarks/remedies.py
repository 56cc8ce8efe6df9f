"""Given only a failing input: does `explain` name the line, and does its remedy hold when written?

Each checked remedy is written into a copy of the case's source. That copy is then judged without
jfuzz on the failing input and on the seeds, and searched again from the case's own seeds.
"""

import ast
import dataclasses
import importlib.util
import itertools
import pathlib
import re
import sys
import tempfile
import time
import warnings

import jax
import numpy as np

import jfuzz
from benchmarks import common, faults
from benchmarks.faults import unseen
from benchmarks.sites import EXPECTED, checked

_EDIT = re.compile(r"On line (\d+).*, replace\n    (.*)\nwith\n    (.*)")
_copies = itertools.count()


def written(case, site, folder):
    """The case, from a copy of its file with the remedy's edits made and no other case in it."""
    lines = pathlib.Path(site.file).read_text(encoding="utf-8").splitlines()
    edits = _EDIT.findall(site.remedy)
    for line, old, new in edits:
        if old not in lines[int(line) - 1]:
            return None
        lines[int(line) - 1] = lines[int(line) - 1].replace(old, new, 1)
    for node in ast.parse("\n".join(lines)).body:
        first = getattr(node, "decorator_list", None) and node.decorator_list[0]
        if first and ast.unparse(first).startswith("_case") and node.name != f"_{case.name}":
            lines[first.lineno - 1 : node.end_lineno] = [""] * (node.end_lineno - first.lineno + 1)
    path = folder / f"written_{next(_copies)}.py"
    path.write_text(
        "\n".join(lines).replace("pathlib.Path(__file__)", f"pathlib.Path({site.file!r})")
    )
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.CASES[0] if edits else None


def verdict(case, finding, folder):
    if not (copy := written(case, finding.site, folder)):
        return "not written"
    is_finite = lambda tree: all(
        np.isfinite(a).all() for a in jax.tree.leaves(tree) if a.dtype != jax.dtypes.float0
    )
    slope = checked(dataclasses.replace(copy, kind="grad"))
    has_slope = "while" not in str(jax.make_jaxpr(copy.fn)(finding.input))
    if not is_finite([jax.jit(f)(finding.input) for f in (copy.fn, slope)[: 1 + has_slope]]):
        return "WRONG: not finite"
    before, after = (np.float64(jax.jit(jax.vmap(c.fn))(case.seeds)) for c in (case, copy))
    if not np.allclose(before, after, rtol=0, atol=1e-3 * np.abs(before).max()):
        return "WRONG: seeds changed"
    again = jfuzz.run(copy.fn, case.seeds, max_executions=20_000, key=1, **faults.options(case))
    sites = [found.site for found in again.findings]
    if any(site is None or site.line == finding.site.line for site in sites):
        return "WRONG: fails there again"
    return "holds" + "".join(f", but line {site.line} fails" for site in sites[:1])


def main():
    parser = common.parser(__doc__.splitlines()[0])
    parser.add_argument("--unseen", action="store_true", help="the later cases, found by a search")
    parser.add_argument("--show", action="store_true", help="print each remedy")
    parser.add_argument("names", nargs="*")
    args = parser.parse_args()
    common.print_machine()
    warnings.simplefilter("ignore", jfuzz.HealthWarning)
    cases = [c for c in (unseen.CASES if args.unseen else faults.CASES) if c.kind != "differs"]
    cases = [case for case in cases if case.name in (args.names or [case.name])]
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for case in cases[: 1 if args.quick else None]:
            started = time.perf_counter()
            if args.unseen:
                result = jfuzz.run(case.fn, case.seeds, max_findings=1, **faults.options(case))
            else:
                result = jfuzz.explain(case.fn, case.witness)
            if not result.findings:
                rows.append((case.name, "no finding", "no", "", "", ""))
                continue
            (finding,), found = result.findings, time.perf_counter()
            site = finding.site
            is_checked, tried = site.remedy_checked, time.perf_counter()
            is_right = any(text in site.source for text in EXPECTED.get(case.name, ()))
            line = "right" if is_right else "other" if case.name in EXPECTED else ""
            outcome = verdict(case, finding, pathlib.Path(folder)) if is_checked else ""
            times = f"{found - started:.1f}", f"{tried - found:.1f}"
            rows.append((case.name, line, "yes" if is_checked else "no", outcome, *times))
            if args.show:
                print(*rows[-1], f"\n{site.remedy}\n", flush=True)
    header = "case", "line", "checked", "when written", "s to the finding", "s to the remedy"
    common.print_table(header, rows)
    _, lines, checks, outcomes, *_ = zip(*rows)
    wrong = sum(outcome.startswith("WRONG") for outcome in outcomes)
    print(f"Of {len(rows)}: {lines.count('right')} right, {checks.count('yes')} checked")
    print(f"Wrong when written: {wrong}")


if __name__ == "__main__":
    main()

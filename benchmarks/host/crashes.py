"""Planted exceptions, deaths and hangs in one function: each is found, shrunk and replayed.

A silent NaN is planted too, which the crashes around it mustn't hide. Every finding is compared
with the plain conditions that plant the faults. With --quick, only one of them is fatal.
"""

import ctypes
import itertools
import os
import tempfile

import numpy as np

import jfuzz
from benchmarks import common
from jfuzz import domains

SIZE, TIMEOUT = 16, 1.0
# By the name that a finding's site gives it: what is done, and to which elements within what range.
FAULTS = {
    "LinAlgError": ("Cholesky of an indefinite matrix", {0: (0.8, 1), 1: (-1, -0.8)}),
    "IndexError": ("an index past the end", {2: (0.3, 0.4), 3: (0.5, 1)}),
    "SIGABRT": ("abort() in C", {4: (-0.7, -0.6), 5: (0.6, 1)}),
    None: ("the log of a negative number", {6: (0.5, 0.6), 7: (-1, -0.6)}),
    "SIGSEGV": ("a read at address 0", {8: (0.1, 0.2), 9: (-1, -0.6)}),
    "timeout": ("an endless loop in C that holds the GIL", {10: (-0.5, -0.4), 11: (0.6, 1)}),
}


def planted_in(x, kinds):
    holds = lambda ranges: all(low <= x[n] <= high for n, (low, high) in ranges.items())
    return [kind for kind in kinds if holds(FAULTS[kind][1])]


def kernel(kinds, x):
    due = planted_in(x, kinds)
    np.linalg.cholesky(np.diag([1, -1 if "LinAlgError" in due else 1]))
    picked = np.take(x, SIZE if "IndexError" in due else 0)
    if "SIGABRT" in due:
        os.abort()
    if "SIGSEGV" in due:
        ctypes.string_at(0)
    if "timeout" in due:
        sum(itertools.repeat(0))
    return picked + np.log(-1.0 if None in due else 1.0)


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--keys", type=int, default=1)
    options = parser.parse_args()
    kinds, keys = (list(FAULTS)[:3], 1) if options.quick else (list(FAULTS), options.keys)
    fn = jfuzz.on_host(lambda x: kernel(kinds, x), workers=1, timeout=TIMEOUT)
    common.print_machine()
    rows, totals = {kind: [] for kind in kinds}, []
    for key in range(keys):
        budget = {"max_executions": 5000, "max_findings": len(kinds)}
        with tempfile.TemporaryDirectory() as folder:
            where = {"domain": domains.box(-1, 1), "save_to": f"{folder}/run"}
            result = jfuzz.run(fn, np.zeros((1, SIZE), np.float32), key=key, **where, **budget)
            again = [
                f.site and f.site.primitive for f in jfuzz.replay(fn, where["save_to"]).findings
            ]
        for finding in result.findings:
            kind, x = finding.site and finding.site.primitive, np.asarray(finding.input)
            assert kind in planted_in(x, kinds), finding
            rows[kind].append((finding.execution, np.count_nonzero(x), kind in again))
        totals.append((key, result.executions, len(result.findings), result.unconfirmed))
    common.print_table(
        ["fault", "found", "executions", f"changed of {SIZE}, where 2 must be", "replayed"],
        [
            (
                FAULTS[kind][0],
                f"{len(own)} of {keys}",
                *(" ".join(common.count(row[n]) for row in own) for n in (0, 1)),
                sum(row[2] for row in own),
            )
            for kind, own in rows.items()
        ],
    )
    common.print_table(["key", "executions", "findings", "unconfirmed"], totals)


if __name__ == "__main__":
    main()

"""Runs the reproducers of docs/library-faults.md as they stand, and says which still hold.

A section is a library, and a subsection is a fault. Each `print` there ends in a comment, which
says what the library `gives` or what is `right`.
"""

import ast
import collections
import pathlib
import re

import numpy as np

from benchmarks import common
from benchmarks.sweep.entries import LIBRARIES, version

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "library-faults.md"
STANDS, CHANGED, BAD_REFERENCE, SKIPPED = "stands", "changed", "bad reference", "not installed"
_PIECES = re.compile(r"^(#{2,3}) ([^\n]*)|^```py(?:thon)?\n(.*?)^```", re.MULTILINE | re.DOTALL)
_CLAIM = re.compile(r"# (gives|right:) (.*)")
_RTOL = 2e-3  # The page has three or four digits.


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="+", default=LIBRARIES, choices=LIBRARIES)
    args = parser.parse_args()
    common.print_machine()
    rows = list(recheck(PAGE.read_text(), ["flax"] if args.quick else args.only))
    common.print_table(["library", "fault", "verdict", "gives", "right"], rows)
    counts = collections.Counter((library, verdict) for library, _, verdict, *_ in rows)
    totals = [(name, version(name.lower()), *rest, n) for (name, *rest), n in counts.items()]
    common.print_table(["library", "version", "verdict", "faults"], totals)
    # A library may fix its fault, but the right value must stay right.
    return any(verdict == BAD_REFERENCE for _, verdict in counts)


def recheck(page, libraries):
    """A row for each fault. Code outside the faults holds the imports of what follows."""
    names, library, fault = {}, "", ""
    for level, heading, code in _PIECES.findall(page):
        if level:
            library, fault = (heading, "") if level == "##" else (library, heading)
        elif library and library.lower() not in libraries:
            continue
        elif library and not version(library.lower()):
            if fault:
                yield library, fault, SKIPPED, "", ""
        elif fault:
            yield library, fault, *_judged(code, dict(names))
        else:
            exec(code, names)


def _judged(code, names):
    lines, holds, shown = code.splitlines(), {}, {}
    for statement in ast.parse(code).body:
        if claim := _CLAIM.search(lines[statement.end_lineno - 1]):
            kind, listed = claim.groups()
            shown[kind], holds[kind] = _printed(ast.unparse(statement), names, listed)
        else:
            exec(ast.unparse(statement), names)
    verdict = (STANDS if holds["gives"] else CHANGED) if holds["right:"] else BAD_REFERENCE
    return verdict, shown["gives"], shown["right:"]


def _printed(statement, names, listed):
    """What a `print` prints, and whether that is as listed."""
    try:
        value = eval(statement, names | {"print": float})
    except Exception as error:
        return type(error).__name__, listed == type(error).__name__
    is_number = not listed.endswith("Error")
    return f"{value:.4g}", is_number and np.isclose(value, float(listed), _RTOL, 0, equal_nan=True)


if __name__ == "__main__":
    raise SystemExit(main())

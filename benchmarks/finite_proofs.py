"""Proofs of finiteness on the fault suite: none for a faulty program, and some for the repairs.

python -m benchmarks.finite_proofs [--quick]
"""

import time

from benchmarks import common, faults
from benchmarks.faults import unseen
from jfuzz._bounds.finiteness import Finiteness
from jfuzz._bounds.subject import Property, Subject
from jfuzz._core import examples
from jfuzz._frontends.target import Target


def doubt(case, fn):
    """What stays in doubt, or "". No fuzzer runs, so none can hide a false proof."""
    options = faults.options(case)
    seeds = examples.as_seeds(case.seeds)
    subject = Subject(Target.of(fn, None, False), [], seeds, options["domain"])
    return Finiteness(Property(subject, options["objective"])).one_seed(0)


def main():
    args = common.parser(__doc__.splitlines()[0]).parse_args()
    cases = [case for case in (*faults.CASES, *unseen.CASES) if case.kind != "differs"]
    common.print_machine()
    rows, started = [], time.process_time()
    for case in cases[:: 2 if args.quick else 1]:
        faulty, repaired = doubt(case, case.fn), doubt(case, case.fixed)
        rows.append((case.name, "not proved" if faulty else "PROVED", repaired or "proved"))
    common.print_table(("case", "faulty", "repaired"), rows)
    false, true = (sum(row[n].lower() == "proved" for row in rows) for n in (1, 2))
    print(f"Proved finite: {false} of {len(rows)} faulty programs, and {true} repaired ones,")
    print(f"in {time.process_time() - started:.0f} s of CPU.")
    raise SystemExit(bool(false))


if __name__ == "__main__":
    main()

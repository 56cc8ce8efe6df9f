"""Generated programs: proves with refutation off, and attacks every proof under `jit`.

python -m benchmarks.soundness [--part PART] [--programs N] [--log FILE] [--quick]
"""

import collections
import json
import pathlib
import time

import jax

from benchmarks import common
from benchmarks.soundness import floats, networks, ranges, reals

# With the programs for --quick.
PARTS = {
    "floats": (floats.trial, 40),
    "reals": (reals.trial, 2),
    "networks": (networks.trial, 2),
    "ranges": (ranges.trial, 1),
}
_BETWEEN_CLEARINGS = 200  # Compiled programs would otherwise fill the memory.


def records(part, count, log, deadline):
    """Goes on from the log, which has a line for each program."""
    lines = log.read_text().splitlines() if log and log.exists() else []
    done = {r["number"]: r for r in map(json.loads, lines) if r["part"] == part}
    for number in range(count):
        if number not in done:
            if time.monotonic() > deadline:
                return
            started = time.process_time()
            done[number] = {"part": part, "number": number, **PARTS[part][0](number)}
            done[number]["seconds"] = round(time.process_time() - started, 3)
            if log:
                with log.open("a") as file:
                    print(json.dumps(done[number]), file=file)
            if number % _BETWEEN_CLEARINGS == _BETWEEN_CLEARINGS - 1:
                jax.clear_caches()
        yield done[number]


def row(name, group):
    total = lambda key: sum(r.get(key, 0) for r in group)
    counts = total("proved"), total("exhaustive"), sum("false" in r for r in group)
    share = f"{total('proved') / total('claims'):.0%}"
    return name, len(group), total("claims"), share, *counts, f"{total('seconds'):.0f}"


def main():
    parser = common.parser(__doc__.splitlines()[0])
    parser.add_argument("--part", choices=PARTS)
    parser.add_argument("--programs", type=int, default=5000)
    parser.add_argument("--log", type=pathlib.Path, help="a file to go on from, and to add to")
    parser.add_argument("--seconds", type=float, default=float("inf"))
    args = parser.parse_args()
    common.print_machine()
    deadline, false = time.monotonic() + args.seconds, []
    for part in [args.part] if args.part else PARTS:
        found = [
            *records(part, PARTS[part][1] if args.quick else args.programs, args.log, deadline)
        ]
        kinds = collections.defaultdict(list)
        for record in found:
            kinds[record["kind"]].append(record)
        header = part, "programs", "claims", "share", "proved", "exhaustively", "false", "CPU s"
        common.print_table(
            header, [row(*each) for each in (*sorted(kinds.items()), ("all", found))]
        )
        if part == "networks":
            counts = (f"{sum(r.get(name, 0) for r in found):,} {name}" for name in networks.EVENTS)
            print(f"In the trees: {', '.join(counts)}.\n")
        false += [record for record in found if "false" in record]
        if differing := sum("loop differs" in record for record in found):
            print(f"The attack's loop and the function alone disagreed on {differing} programs.\n")
    for record in false[:5]:
        print(f"False proof of {record['part']} program {record['number']}:\n{record['false']}\n")
    raise SystemExit(bool(false))


if __name__ == "__main__":
    main()

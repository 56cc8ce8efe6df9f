"""Fuzzes JAX and the libraries built on it for NaN, wrong gradients and gross errors.

Each function's result is kept in a file, and one that is there is not searched again.
"""

import collections
import importlib.util
import json
import pathlib
import tempfile

import jax
import numpy as np

from benchmarks import common
from benchmarks.sweep.catalogue import ENTRIES, PARTS
from benchmarks.sweep.entries import version

QUICK = ["special.logsumexp", "optax.projection_l1_sphere"]
_SHOWN = 16  # Elements of an argument.


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="those with such a part of a name")
    parser.add_argument("--part", choices=PARTS, help="default: the whole catalogue")
    parser.add_argument("--key", type=int, default=0)
    parser.add_argument("--executions", type=int, default=20_000, help="for each function")
    parser.add_argument("--results", type=pathlib.Path, help="default: in ~/.cache/jfuzz")
    args = parser.parse_args()
    if not importlib.util.find_spec("mpmath"):
        print("Skipped: the sweep needs mpmath. Install the extra bench.")
        return
    parts, entries = QUICK if args.quick else args.only, PARTS.get(args.part, ENTRIES)
    entries = [entry for entry in entries if any(part in entry.name for part in parts)]
    if not entries:
        parser.error(f"no function has {' or '.join(parts)} in its name")
    common.print_machine()
    if missing := sorted({entry.library for entry in entries if not version(entry.library)}):
        print(f"Skipped: {', '.join(missing)}. Install the extra bench.\n")
    if not (entries := [entry for entry in entries if entry.library not in missing]):
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = pathlib.Path(scratch) if args.quick else pathlib.Path.home() / ".cache" / "jfuzz"
        name = f"sweep-{jax.__version__}-{args.key}-{args.executions}.jsonl"
        records = collect(entries, args.results or folder / name, args.key, args.executions)
    report(entries, records)


def collect(entries, path, key, executions):
    from benchmarks.sweep.search import search

    path.parent.mkdir(parents=True, exist_ok=True)
    lines = path.read_text().splitlines() if path.exists() else []
    records = {record.get("of"): record for record in map(json.loads, lines)}
    wanted = {f"{entry} {version(entry.library)}": entry for entry in entries}
    for of, entry in wanted.items():
        if of not in records:
            record = records[of] = {"of": of} | search(entry, key, executions)
            with path.open("a") as file:
                print(json.dumps(record), file=file)
            found, seconds = len(record["findings"]), record["cpu_seconds"]
            print(f"{entry.name}: {found} found, {seconds:.1f} s", flush=True)
    return [records[of] for of in wanted]


def report(entries, records):
    from benchmarks.sweep import triage

    labels, rows = collections.Counter(), []
    for entry, record in zip(entries, records):
        findings = [triage.judge(entry, observed) for observed in record["findings"]]
        failures = [triage.judge(entry, observed) for observed in record["failures"]]
        labels.update(verdict.label for verdict in findings)
        shown = {}
        for verdict in findings + [v for v in failures if v.label == triage.FAULT]:
            shown.setdefault((verdict.label, verdict.what, verdict.symptom), verdict)
        rows += [_row(entry, verdict) for verdict in shown.values()]
    print()
    common.print_table(["verdict", "function", "of", "input", "JAX", "exact"], sorted(rows))
    total = sum(labels.values())
    shares = [(label, n, f"{n / total:.1%}") for label, n in labels.most_common()]
    common.print_table(["verdict", "findings", "share"], [*shares, ("all", total, "")])
    differentiated = sum(record["differentiated"] for record in records)
    executions, seconds = (sum(r[name] for r in records) for name in ("executions", "cpu_seconds"))
    print(
        f"Functions: {len(records)}, {differentiated} with their gradients. "
        f"{executions:,} executions in {seconds:.0f} s of CPU."
    )


def _row(entry, verdict):
    def short(value):
        if np.size(value) > _SHOWN:
            return f"{np.size(value)} numbers with a mean of {np.mean(value):.4g}"
        return f"[{', '.join(map(short, value))}]" if np.ndim(value) else str(np.float32(value))

    given = ", ".join(f"{name}={short(value)}" for name, value in verdict.input.items())
    what = f"d/d{verdict.place}" if verdict.place else verdict.what
    numbers = (
        ["", ""] if np.isnan(verdict.want) else [f"{y:.6g}" for y in (verdict.got, verdict.want)]
    )
    return verdict.label, entry.name, what, given, *numbers


if __name__ == "__main__":
    main()

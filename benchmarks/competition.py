"""Instances of the neural network verification competition, beside their published verdicts.

`--data` is a folder with one folder for each benchmark, as in the competition's repositories, and
an `expected.csv` of verdicts in each. Instances share one process, so the time leaves out start-up.
"""

import collections
import csv
import pathlib
import tempfile
import time

import numpy as np
import onnx

from benchmarks import common
from jfuzz._verify.vnnlib.deciding import decide

LIMITS = collections.defaultdict(lambda: 60.0, safenlp=20.0)


def published(data, names, sample):
    """(benchmark, model, property, verdict); with `sample`, that many from each, evenly spaced."""
    for table in sorted(data.glob("*/expected.csv")):
        if table.parent.name in (names or [table.parent.name]):
            rows = [*csv.DictReader(table.read_text().splitlines())]
            for n in np.unique(np.linspace(0, len(rows) - 1, sample or len(rows)).astype(int)):
                files = (table.parent / f"{rows[n][key]}.gz" for key in ("onnx", "vnnlib"))
                yield table.parent.name, *files, rows[n]["verdict"]


def made_up(folder):
    header = '<ir_version: 8, opset_import: ["": 13]>'
    graph = "g (float[1, 1] x) => (float[1, 1] y) { y = Relu(x) }"
    onnx.save(onnx.parser.parse_model(f"{header} {graph}"), folder / "relu.onnx")
    for verdict, bound in (("sat", 0.5), ("unsat", 2)):
        (folder / verdict).write_text(
            "(declare-const X_0 Real) (declare-const Y_0 Real)"
            f"(assert (>= X_0 -1)) (assert (<= X_0 1)) (assert (>= Y_0 {bound}))"
        )
        yield "made up", folder / "relu.onnx", folder / verdict, verdict


def main():
    parser = common.parser(__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--data", type=pathlib.Path)
    parser.add_argument("--sample", type=int, help="instances from each benchmark")
    parser.add_argument("--seconds", type=float, help="for each; by default 60, and 20 for safenlp")
    args = parser.parse_args()
    if not (args.data or args.quick):
        parser.error("give --data, or --quick for two made-up instances")
    common.print_machine()
    outcomes = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        chosen = (
            made_up(pathlib.Path(folder))
            if args.quick
            else published(args.data, args.names, args.sample)
        )
        for name, model, claim, expected in chosen:
            started = time.perf_counter()
            answer = decide(model, claim, args.seconds or LIMITS[name])
            seconds, is_decided = time.perf_counter() - started, answer.verdict in ("sat", "unsat")
            is_wrong = is_decided and expected in ("sat", "unsat") and answer.verdict != expected
            outcomes[name].append((is_decided, is_wrong, seconds))
            verdicts = f"{answer.verdict}, published {expected}, {seconds:.1f} s"
            print(name, model.name, f"{claim.name}:", verdicts, answer.reason, flush=True)
    rows = [
        (name, len(some), *np.sum(some, 0).round().astype(int)) for name, some in outcomes.items()
    ]
    common.print_table(["benchmark", "instances", "decided", "wrong", "seconds"], rows)
    raise SystemExit(any(row[3] for row in rows))


if __name__ == "__main__":
    main()

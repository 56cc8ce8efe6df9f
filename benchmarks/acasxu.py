"""The 186 ACAS Xu instances of VNN-COMP, with jfuzz.verify and, beside it, Marabou.

    python -m benchmarks.acasxu --data DIR [--quick] [--marabou SECONDS]

DIR/acasxu holds the 45 `.nnet` files of Reluplex (Katz et al., CAV 2017) and `instances.json`,
whose format docs/figures-proofs.md gives.
"""

import argparse
import json
import pathlib
import time

import jax
import jax.numpy as jnp
import numpy as np

import jfuzz
from benchmarks import marabou
from jfuzz import domains, objectives

LIMIT = 116
EXPECTED = {"unsat": "proved", "sat": "refuted"}


def read_network(path):
    """The (kernel, bias) pairs of a `.nnet` file."""
    lines = [line for line in path.read_text().splitlines() if not line.startswith("//")]
    rows = [np.array(line.strip(", ").split(","), np.float64) for line in lines if line.strip()]
    widths, rest, layers = rows[1].astype(int), rows[7:], []
    for width in widths[1:]:
        kernel, bias, rest = rest[:width], rest[width : 2 * width], rest[2 * width :]
        layers.append((np.float32(kernel).T, np.float32(bias).ravel()))
    return layers


def network(layers, x):
    for kernel, bias in layers[:-1]:
        x = jax.nn.relu(x @ kernel + bias)
    return x @ layers[-1][0] + layers[-1][1]


def safety(unsafe):
    """An output is unsafe where `A @ y <= b` in every row of any one region."""
    a, b = (np.float32([region[key] for region in unsafe]) for key in "Ab")
    return objectives.violates(lambda x, y: jnp.max(a @ y - b, axis=1))


def instances(data):
    """(name, layers, property, published verdict) for each instance."""
    folder = pathlib.Path(data) / "acasxu"
    table = json.loads((folder / "instances.json").read_text())
    for row in table["instances"]:
        layers = read_network(folder / f"ACASXU_run2a_{row['network']}_batch_2000.nnet")
        name = f"network {row['network']} property {row['property']}"
        yield name, layers, table["properties"][str(row["property"])], EXPECTED[row["verdict"]]


def over_boxes(decide, prop, limit):
    """The verdict on all of a property's boxes, within one limit."""
    deadline, statuses = time.monotonic() + limit, []
    for box in prop["input_boxes"]:
        left = max(deadline - time.monotonic(), 1e-3)
        statuses.append(decide(np.array(box["lo"]), np.array(box["hi"]), left))
        if statuses[-1] == "refuted":
            return "refuted"
    return "unknown" if "unknown" in statuses else "proved"


def with_jfuzz(layers, prop, limit=LIMIT):
    def decide(low, high, seconds):
        options = {"objective": safety(prop["unsafe_any_of"]), "domain": domains.box(low, high)}
        seeds = np.float32([(low + high) / 2])
        return jfuzz.verify(network, seeds, params=layers, max_seconds=seconds, **options).status

    return over_boxes(decide, prop, limit)


def with_marabou(layers, prop, limit):
    regions = [(np.array(r["A"]), np.array(r["b"])) for r in prop["unsafe_any_of"]]
    return over_boxes(lambda *rest: marabou.decide(layers, regions, *rest), prop, limit)


def measure(tool, decide, chosen, verbose):
    rows = []
    for name, layers, prop, expected in chosen:
        wall, cpu = time.perf_counter(), time.process_time()
        status = decide(layers, prop)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        rows.append((wall, cpu, name, status, expected))
        if verbose:
            print(f"{tool}: {name}: {status} in {wall:.2f} s ({cpu:.2f} s of CPU)", flush=True)
    decided = sum(status != "unknown" for *_, status, _ in rows)
    wrong = [name for *_, name, status, expected in rows if status not in ("unknown", expected)]
    wall, cpu, slowest = sum(row[0] for row in rows), sum(row[1] for row in rows), max(rows)
    print(f"{tool}: {decided} of {len(rows)} decided, {len(wrong)} wrong {wrong or ''}")
    print(f"  {wall:.1f} s in all ({cpu:.1f} s of CPU); slowest {slowest[0]:.1f} s, {slowest[2]}")
    return wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", required=True, help="the folder that holds acasxu/")
    parser.add_argument("--quick", action="store_true", help="every 20th instance")
    parser.add_argument("--marabou", type=float, metavar="SECONDS", help="its limit per instance")
    parser.add_argument("--only-marabou", action="store_true")
    parser.add_argument("--verbose", action="store_true", help="a line for each instance")
    args = parser.parse_args()
    chosen = list(instances(args.data))[:: 20 if args.quick else 1]
    wrong = [] if args.only_marabou else measure("jfuzz", with_jfuzz, chosen, args.verbose)
    if args.marabou:
        measure("Marabou", lambda *case: with_marabou(*case, args.marabou), chosen, args.verbose)
    raise SystemExit(bool(wrong))


if __name__ == "__main__":
    main()

"""The 186 ACAS Xu instances of VNN-COMP, with jfuzz.verify and, beside it, Marabou.

    python -m benchmarks.acasxu --data DIR [--marabou SECONDS]

DIR/acasxu holds the 45 `.nnet` files of Reluplex (Katz et al., CAV 2017) and `instances.json`,
whose format docs/figures.md gives.
"""

import collections
import functools
import json
import pathlib
import re
import time

import jax
import jax.numpy as jnp
import numpy as np

import jfuzz
from benchmarks import common, marabou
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


def made_up_instances():
    """A small random network, with one bound that it keeps and one that it doesn't."""
    rng = np.random.default_rng(0)
    layers = [
        (np.float32(rng.normal(0, 0.3, shape)), np.zeros(shape[1], np.float32))
        for shape in ((5, 10), (10, 10), (10, 5))
    ]
    for bound, expected in ((-100.0, "proved"), (0.0, "refuted")):
        prop = {
            "input_boxes": [{"lo": [-0.5] * 5, "hi": [0.5] * 5}],
            "unsafe_any_of": [{"A": [[1, 0, 0, 0, 0]], "b": [bound]}],
        }
        yield f"a made-up bound of {bound}", layers, prop, expected


def over_boxes(decide, prop, limit, clock):
    """The verdict on all of a property's boxes, within one limit."""
    deadline, statuses = clock() + limit, []
    for box in prop["input_boxes"]:
        left = max(deadline - clock(), 1e-3)
        statuses.append(decide(np.array(box["lo"]), np.array(box["hi"]), left))
        if statuses[-1] == "refuted":
            return "refuted"
    return "unknown" if "unknown" in statuses else "proved"


def with_jfuzz(layers, prop):
    def decide(low, high, seconds):
        options = {"objective": safety(prop["unsafe_any_of"]), "domain": domains.box(low, high)}
        seeds = np.float32([(low + high) / 2])
        return jfuzz.verify(network, seeds, params=layers, max_seconds=seconds, **options).status

    return over_boxes(decide, prop, LIMIT, time.monotonic)


def with_marabou(limit, layers, prop):
    regions = [(np.array(r["A"]), np.array(r["b"])) for r in prop["unsafe_any_of"]]
    decide = functools.partial(marabou.decide, layers, regions)
    return over_boxes(decide, prop, limit, marabou.cpu_seconds)


def measure(tool, decide, chosen, verbose):
    """A row of the table, and the instances with a wrong verdict."""
    times, tally, wrong = [], collections.Counter(), []
    for name, layers, prop, expected in chosen:
        wall, cpu = time.perf_counter(), marabou.cpu_seconds()
        status = decide(layers, prop)
        wall, cpu = time.perf_counter() - wall, marabou.cpu_seconds() - cpu
        times.append((wall, cpu))
        tally[status] += 1
        wrong += [name] * (status not in ("unknown", expected))
        if verbose:
            print(f"{tool}: {name}: {status} in {wall:.2f} s ({cpu:.2f} s of CPU)", flush=True)
    wall, cpu = np.transpose(times)
    seconds = (f"{s:.1f}" for s in (wall.sum(), cpu.sum(), wall.max()))
    counts = (tally[status] for status in ("proved", "refuted", "unknown"))
    return (tool, *counts, len(wrong), *seconds), wrong


def main():
    arguments = common.parser(__doc__.splitlines()[0])
    arguments.add_argument("--data", help="the folder that holds acasxu/")
    arguments.add_argument("--marabou", type=float, metavar="SECONDS", help="of CPU per instance")
    arguments.add_argument("--only-marabou", action="store_true")
    arguments.add_argument("--match", default="", help="a pattern, such as '3_3 property 2'")
    arguments.add_argument("--verbose", action="store_true", help="a line for each instance")
    args = arguments.parse_args()
    if not (args.quick or args.data):
        arguments.error("give --data, or --quick for a made-up network")
    every = made_up_instances() if args.quick else instances(args.data)
    chosen = [instance for instance in every if re.search(args.match, instance[0])]
    if not chosen:
        arguments.error(f"no instance has a name like {args.match!r}")
    tools = {} if args.only_marabou else {"jfuzz": with_jfuzz}
    if args.marabou:
        tools[f"Marabou, {args.marabou:g} s each"] = functools.partial(with_marabou, args.marabou)
    common.print_machine()
    results = [measure(*tool, chosen, args.verbose) for tool in tools.items()]
    header = "tool", "proved", "refuted", "unknown", "wrong", "seconds", "CPU seconds", "slowest"
    common.print_table(header, [row for row, _ in results])
    if wrong := [f"{row[0]} on {name}" for row, names in results for name in names]:
        raise SystemExit(f"Wrong verdicts: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()

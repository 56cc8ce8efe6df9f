"""FANNet's noise analysis (Naseer et al., DATE 2020), on its own weights and from the raw data.

    python -m benchmarks.fannet --data DIR [--part weights|pipeline] [--keys N]

docs/figures.md lists the files of DIR/fannet and their sources.
"""

import csv
import json
import pathlib
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jfuzz
from benchmarks import common
from benchmarks.acasxu import network

CLASSES = "AML", "ALL"
GENES, SHOWN_NOISE = 5, 0.3
MODEL = nn.Sequential([nn.Dense(20), nn.relu, nn.Dense(2)])


def leukemia(weights, x):
    """The noise is on the raw values, so normalising is part of the function."""
    layers = [(weights["W1"], weights["b1"]), (weights["W2"], weights["b2"])]
    return network(layers, (x - weights["mean"]) / weights["std"])


def leukemia_checks(folder):
    """Rows of (what, expected, measured)."""
    data = np.load(folder / "leukemia.npz")
    weights = {name: np.float32(data[name]) for name in ("W1", "b1", "W2", "b2", "mean", "std")}
    with open(folder / "leukemia_first_flip.csv") as file:
        flips = {
            int(r["test_index"]): float(r["min_integer_noise_pct"]) for r in csv.DictReader(file)
        }
    counts = json.loads((folder / "leukemia_counts.json").read_text())

    report = jfuzz.analyze_noise(leukemia, data["x_test"], data["y_test"], params=weights)
    yield "tolerance", 0.11, report.tolerance
    same = sum(report.first_flip[row] == n / 100 for row, n in flips.items())
    yield "first flips equal to the MILP's", len(flips), same * report.complete
    for percent in (12, 13, 15):
        expected = sum(counts[str(percent)]["per_input"].values())
        yield f"counterexamples at ±{percent} %", expected, report.count(percent / 100)
    for percent, expected in ((35, "AML to ALL"), (36, "AML to ALL, ALL to AML")):
        flows = (
            f"{CLASSES[a]} to {CLASSES[b]}"
            for a, b in np.argwhere(report.bias(percent / 100).inputs)
        )
        yield f"flips up to ±{percent} %", expected, ", ".join(flows)
    found = report.sensitivity(0.25)
    positive = found.positive[4] if found.complete else "unfinished"
    yield f"of {found.count:,} at ±25 %, those with the fifth gene up", 0, positive


def heart_checks(folder):
    data = np.load(folder / "heart.npz")
    layers = [(np.float32(data[f"W{n}"]), np.float32(data[f"b{n}"])) for n in range(4)]
    rows = data["x_test"], data["y_test"]
    report = jfuzz.analyze_noise(network, *rows, params=layers, where=data["noisy_features"])
    yield "tolerance of the heart network", 0, report.tolerance if report.complete else "unfinished"


def own_weights(folder):
    """Whether every answer is the expected one."""
    rows, last = [], time.perf_counter()
    for checks in (leukemia_checks, heart_checks):
        for row in checks(folder):
            rows.append((*row, f"{-last + (last := time.perf_counter()):.1f}"))
    common.print_table(("what", "expected", "measured", "seconds"), rows)
    return all(expected == measured for _, expected, measured, _ in rows)


def mutual_information(columns, other):
    """Of each column with `other`. All hold the states 0, 1 and 2."""
    joint = np.einsum("nga,nb->gab", np.eye(3)[columns], np.eye(3)[other]) / len(other)
    apart = joint.sum(2, keepdims=True) * joint.sum(1, keepdims=True)
    return np.sum(joint * np.log((joint + 1e-12) / (apart + 1e-12)), (1, 2))


def choose_genes(x, labels):
    """mRMR (Peng et al., 2005): relevance less mean redundancy, on values cut into three states."""
    states = np.digitize((x - x.mean(0)) / x.std(0), (-0.5, 0.5))
    relevance, redundancy, chosen = mutual_information(states, labels), 0, []
    while len(chosen) < GENES:
        merit = relevance - redundancy / max(len(chosen), 1)
        merit[chosen] = -np.inf
        chosen.append(int(merit.argmax()))
        redundancy += mutual_information(states, states[:, chosen[-1]])
    return chosen


def classify(params, x):
    return MODEL.apply(params["model"], (x - params["mean"]) / params["std"])


@jax.jit
def train(key, x, labels, shares):
    """80 steps of gradient descent. `shares` are those of the rows in the loss and the scaling."""
    mean = shares @ x
    scaling = {"mean": mean, "std": jnp.sqrt(shares @ (x - mean) ** 2)}

    def loss(model):
        logits = classify({"model": model, **scaling}, x)
        return shares @ optax.softmax_cross_entropy_with_integer_labels(logits, labels)

    def step(model, rate):
        return jax.tree.map(lambda p, g: p - rate * g, model, jax.grad(loss)(model)), None

    model, _ = jax.lax.scan(step, MODEL.init(key, x[0]), np.float32([0.5] * 40 + [0.2] * 40))
    return {"model": model, **scaling}


def as_given(labels, rng):
    return np.ones(len(labels))


def reweighted(labels, rng):
    return 1 / np.bincount(labels)[labels]


def undersampled(labels, rng):
    fewest = np.bincount(labels).min()
    kept = [rng.choice(np.flatnonzero(labels == label), fewest, False) for label in (0, 1)]
    return np.isin(np.arange(len(labels)), kept)


def pipeline(data, keys, schemes):
    genes = choose_genes(data["x_train"], data["y_train"])
    sizes = ", ".join(f"{n} {name}" for n, name in zip(np.bincount(data["y_train"]), CLASSES))
    print(f"mRMR chose {', '.join(data['gene_accession'][genes])}. Training has {sizes}.\n")
    x, test = (np.float32(data[name][:, genes]) for name in ("x_train", "x_test"))
    labels, rows = data["y_test"], []
    for scheme in schemes:
        figures = []
        for key in range(keys):
            shares = scheme(data["y_train"], np.random.default_rng(key))
            params = train(jax.random.key(key), x, data["y_train"], shares / shares.sum())
            report = jfuzz.analyze_noise(classify, test, labels, params=params)
            bias = report.bias(SHOWN_NOISE)
            assert report.complete and bias.complete
            middle = [np.nanmedian(report.first_flip[labels == label]) for label in (0, 1)]
            percents = report.tolerance, *bias.inputs.sum(1) / bias.correct, *middle
            figures.append([bias.correct.sum(), *np.multiply(percents, 100)])
        spread = np.quantile(figures, [0.5, 0, 1], 0, method="nearest").T
        cells = ("{:.0f} ({:.0f}–{:.0f})".format(*column) for column in spread)
        rows.append((scheme.__name__.replace("_", " "), *cells))
    flips = (f"{name} that flips by ±{SHOWN_NOISE * 100:.0f} %, in %" for name in CLASSES)
    middles = (f"median first flip of {name}, in %" for name in CLASSES)
    print(f"The median of {keys} keys, and their range:\n")
    header = "training classes", f"correct of {len(test)}", "tolerance, in %", *flips, *middles
    common.print_table(header, rows)


def made_up_genes():
    """Of 200 genes, 10 tell the classes apart."""
    rng, labels = np.random.default_rng(0), np.tile([0, 1, 1], 16)
    x = rng.normal(1000, 200, (48, 200)) + np.outer(labels, np.arange(200) < 10) * 700
    split = {"x_train": x[:36], "y_train": labels[:36], "x_test": x[36:], "y_test": labels[36:]}
    return split | {"gene_accession": np.arange(200).astype(str)}


def main():
    arguments = common.parser(__doc__.splitlines()[0])
    arguments.add_argument("--data", type=pathlib.Path, help="the folder that holds fannet/")
    arguments.add_argument("--part", choices=("weights", "pipeline"), help="by default both")
    arguments.add_argument("--keys", type=int, default=9)
    args = arguments.parse_args()
    if not (args.quick or args.data):
        arguments.error("give --data, or --quick for made-up genes")
    common.print_machine()
    if args.quick:
        return pipeline(made_up_genes(), 1, [undersampled])
    if args.part != "pipeline" and not own_weights(args.data / "fannet"):
        raise SystemExit("An answer is not the expected one.")
    if args.part != "weights":
        data = dict(np.load(args.data / "fannet" / "golub1999.npz"))
        pipeline(data, args.keys, [as_given, reweighted, undersampled])


if __name__ == "__main__":
    main()

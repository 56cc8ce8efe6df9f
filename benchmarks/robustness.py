"""L∞ robustness of small MNIST networks: jfuzz.verify beside plain intervals and Marabou.

python -m benchmarks.robustness [--quick] [--marabou] [--convolutional] [--seconds S]
python -m benchmarks.robustness --data DIR [--digits N] [--seconds S]

With `--data` it bounds the robust error at L∞ 0.1 of the model that Wong and Kolter (ICML 2018)
trained to be provable, from github.com/locuslab/convex_adversarial. The folder has its weights in
PyTorch's layout as `wong2018_convex.npz`, and MNIST's test digits as `mnist_test.npz`.
"""

import collections
import pathlib

import flax.linen as nn
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import jfuzz
from benchmarks import attack, common, marabou, mnist
from benchmarks.acasxu import network
from jfuzz import domains, objectives

RADII = (0.01, 0.025, 0.05)  # Of pixels from 0 to 1.
HELD_OUT = 500
PUBLISHED_RADIUS = 0.1


class Dense(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = nn.relu(nn.Dense(32)(x))
        return nn.Dense(10)(x)


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(4, (4, 4), 2)(x.reshape(28, 28, 1)))
        x = nn.relu(nn.Conv(8, (4, 4), 2)(x))
        return nn.Dense(10)(nn.relu(nn.Dense(32)(x.ravel())))


def digits(quick):
    """With pixels from 0 to 1. The quick ones are scikit-learn's, enlarged to 28 by 28."""
    if not quick:
        images, labels = mnist.digits()
        return (images + 1) / 2, labels
    small = load_digits()
    images = np.pad(np.kron(small.images / 16, np.ones((3, 3))), ((0, 0), (2, 2), (2, 2)))
    return np.float32(images).reshape(len(images), -1), small.target


def train(model, images, labels, steps):
    optimizer = optax.adamw(3e-3, weight_decay=0.1)

    @jax.jit
    def step(params, state, images, labels):
        def loss(params):
            logits = jax.vmap(model.apply, (None, 0))(params, images)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    params = model.init(jax.random.key(0), images[0])
    state = optimizer.init(params)
    for rows in np.random.default_rng(0).integers(0, len(labels), (steps, 64)):
        params, state = step(params, state, images[rows], labels[rows])
    return params


def with_intervals(layers, label, low, high, seconds):
    """Interval bound propagation (Gowal et al., 2018), with the margins folded into the end."""
    middle, reach = (low + high) / 2, (high - low) / 2
    for kernel, bias in layers[:-1]:
        middle, reach = middle @ kernel + bias, reach @ np.abs(kernel)
        low, high = np.maximum(middle - reach, 0), np.maximum(middle + reach, 0)
        middle, reach = (low + high) / 2, (high - low) / 2
    kernel, bias = (np.delete(a[..., [label]] - a, label, -1) for a in layers[-1])
    return "proved" if (middle @ kernel + bias > reach @ np.abs(kernel)).all() else "unknown"


def with_marabou(layers, label, low, high, seconds):
    """One query for each rival class, the strongest at the middle first."""
    rivals = np.argsort(-network(layers, np.float32(low + high) / 2)).tolist()
    rows = np.eye(10)[label] - np.eye(10)
    regions = [(rows[[rival]], np.zeros(1)) for rival in rivals if rival != label]
    return marabou.decide(layers, regions, low, high, seconds)


def published(params, image):
    return attack.logits(params, image[None])[0]


def print_errors(fn, params, images, labels, radius, seconds):
    """The robust error is at least what is found, and at most what isn't proved."""
    classify = jax.jit(lambda params, x: fn(params, x).argmax())
    right = np.array([classify(params, x) == label for x, label in zip(images, labels)])
    proof = jfuzz.verify(
        fn,
        images[right],
        params=params,
        objective=objectives.label_changes(),
        domain=domains.ball(radius, within=(0, 1)),
        max_seconds=seconds * len(images),
    )
    for finding in proof.findings:
        x, seed = np.float64(finding.input), images[right][finding.seed_index]
        assert np.abs(x - seed).max() <= radius + 1e-6 and 0 <= x.min() and x.max() <= 1
        assert classify(params, finding.input) != labels[right][finding.seed_index]
    tally = collections.Counter(proof.statuses)
    counts = {"digits": len(images), "misclassified": np.sum(~right)}
    counts |= {status: tally[status] for status in ("refuted", "unknown", "proved")}
    found = 100 * (np.sum(~right) + tally["refuted"]) / len(images)
    proved = 100 * (1 - tally["proved"] / len(images))
    figures = {
        "error found": f"{found:.2f} %",
        "error proved": f"{proved:.2f} %",
        "gap": f"{abs(proved - found):.2f} points",
        "wall seconds": f"{proof.seconds:.1f}",
    }
    common.print_table(["radius", *counts, *figures], [[radius, *(counts | figures).values()]])


def main():
    arguments = common.parser(__doc__.splitlines()[0])
    arguments.add_argument("--marabou", action="store_true", help="needs maraboupy")
    arguments.add_argument("--convolutional", action="store_true", help="jfuzz alone, on a CNN")
    arguments.add_argument("--seconds", type=float, default=5, help="per image and radius")
    arguments.add_argument("--data", type=pathlib.Path, help="jfuzz alone, on a published model")
    arguments.add_argument("--digits", type=int, default=1000, help="the first so many of --data")
    args = arguments.parse_args()
    if args.data:
        params, images, labels = attack.load(args.data, "wong2018_convex")
        common.print_machine()
        images, labels = images[: args.digits], labels[: args.digits]
        return print_errors(published, params, images, labels, PUBLISHED_RADIUS, args.seconds)
    images, labels = digits(args.quick)
    model = Convolutional() if args.convolutional else Dense()
    params = train(model, images[:-HELD_OUT], labels[:-HELD_OUT], 200 if args.quick else 1500)
    images, labels = images[-HELD_OUT:], labels[-HELD_OUT:]
    correct = np.asarray(jax.vmap(model.apply, (None, 0))(params, images)).argmax(1) == labels
    images, labels = (a[correct][: 3 if args.quick else 20] for a in (images, labels))
    common.print_machine()
    print(
        f"{correct.mean():.1%} of {len(correct)} held-out digits are right; {len(images)} tried.\n"
    )

    def with_jfuzz(radius):
        options = {"objective": objectives.label_changes(), "params": params}
        domain, seconds = domains.ball(radius, within=(0, 1)), args.seconds * len(images)
        return jfuzz.verify(
            model.apply, images, domain=domain, max_seconds=seconds, **options
        ).statuses

    def one_by_one(decide):
        layers = [
            (np.asarray(p["kernel"]), np.asarray(p["bias"])) for p in params["params"].values()
        ]
        return lambda radius: [
            decide(layers, label, *np.clip([x - radius, x + radius], 0, 1), args.seconds)
            for x, label in zip(np.float64(images), labels)
        ]

    tools = {"jfuzz": with_jfuzz}
    if not args.convolutional:
        tools["intervals"] = one_by_one(with_intervals)
        tools |= {"Marabou": one_by_one(with_marabou)} if args.marabou else {}
    rows, conflicts = [], 0
    for radius in RADII[: 1 if args.quick else None]:
        verdicts = []
        for name, tool in tools.items():
            started = marabou.cpu_seconds()
            verdicts.append(tool(radius))
            tally, cpu = collections.Counter(verdicts[-1]), marabou.cpu_seconds() - started
            rows.append(
                (radius, name, tally["proved"], tally["refuted"], tally["unknown"], f"{cpu:.1f}")
            )
        conflicts += sum({"proved", "refuted"} <= set(each) for each in zip(*verdicts))
    common.print_table(("radius", "tool", "proved", "refuted", "unknown", "CPU seconds"), rows)
    if args.quick and not args.convolutional:  # What --data runs, on the model that is at hand.
        print_errors(model.apply, params, images, labels, RADII[0], args.seconds)
    print(f"The tools contradict each other on {conflicts} images.")
    raise SystemExit(bool(conflicts))


if __name__ == "__main__":
    main()

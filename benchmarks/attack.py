"""A defended MNIST model at L∞ 0.3: jfuzz against PGD with restarts, at equal gradients.

The model is the one that Wong, Rice and Kolter (ICLR 2020) trained with FGSM, from
github.com/locuslab/fast_adversarial. `--data` is a folder with its weights in PyTorch's layout as
`wong2020_fgsm.npz`, and MNIST's test digits as `mnist_test.npz`. Times include compilation.
"""

import pathlib
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jfuzz
from benchmarks import common
from jfuzz import domains, objectives
from jfuzz._campaign.finding_log import FindingLog

RADIUS, PGD_STEPS = 0.3, 50
SHAPES = {"0": (16, 1, 4, 4), "2": (32, 16, 4, 4), "5": (100, 1568), "7": (10, 100)}


def logits(params, images):
    h = images[:, None]
    for layer in "02":
        h = jax.lax.conv(h, params[f"{layer}.weight"], (2, 2), "SAME")
        h = jax.nn.relu(h + params[f"{layer}.bias"][:, None, None])
    h = jax.nn.relu(h.reshape(len(h), -1) @ params["5.weight"].T + params["5.bias"])
    return h @ params["7.weight"].T + params["7.bias"]


def load(folder, model="wong2020_fgsm"):
    """The parameters, digits and labels. Without a folder they are random, for a smoke test."""
    if folder:
        digits = sorted(np.load(folder / "mnist_test.npz").values(), key=np.ndim)
        images = np.float32(digits[1] / 255).reshape(-1, 28, 28)
        return dict(np.load(folder / f"{model}.npz")), images, digits[0]
    rng, params = np.random.default_rng(0), {}
    for layer, shape in SHAPES.items():
        params[f"{layer}.weight"] = np.float32(rng.normal(0, 0.1, shape))
        params[f"{layer}.bias"] = np.zeros(shape[0], np.float32)
    images = rng.random((8, 28, 28), np.float32)
    return params, images, np.asarray(logits(params, images)).argmax(1)


def with_jfuzz(params, images, gradients, key):
    """The failures, their seeds' numbers, and the time at which each was confirmed."""
    times, add = [], FindingLog._add_failure

    def noting(*args):
        times.append(time.perf_counter())
        add(*args)

    with mock.patch.object(FindingLog, "_add_failure", noting):
        failures = jfuzz.run(
            logits,
            images,
            params=params,
            batched=True,
            objective=objectives.label_changes(),
            domain=domains.ball(RADIUS, within=(0, 1)),
            per_seed=1,
            max_executions=gradients * len(images),
            key=key,
        ).failures
    return failures.inputs, failures.seed_index, times


def with_pgd(params, images, gradients, key, step_size):
    """Madry et al., ICLR 2018. Each restart fills its batch with the digits that are left."""

    @jax.jit
    def step(params, x, labels, low, high):
        def loss(x):
            scores = logits(params, x)
            return optax.softmax_cross_entropy_with_integer_labels(scores, labels).sum(), scores

        slope, scores = jax.grad(loss, has_aux=True)(x)
        return jnp.clip(x + step_size * jnp.sign(slope), low, high), scores.argmax(1) != labels

    rng, found = np.random.default_rng(key), {}
    labels = np.asarray(logits(params, images)).argmax(1)
    for _ in range(max(gradients // PGD_STEPS, 1)):
        left = np.setdiff1d(np.arange(len(images)), [*found])
        if not len(left):
            break
        rows = np.resize(rng.permutation(left), len(images))
        low, high = (jnp.clip(images[rows] + side * RADIUS, 0, 1) for side in (-1, 1))
        x = np.float32(rng.uniform(low, high))
        for _ in range(PGD_STEPS):
            before, (x, wrong) = np.asarray(x), step(params, x, labels[rows], low, high)
            found |= dict(zip(rows[np.asarray(wrong)].tolist(), before[np.asarray(wrong)]))
    return np.reshape([*found.values()], (-1, 28, 28)), np.array([*found], int), []


def broken(params, images, inputs, index):
    """Judged again, in the plain model and in the ball."""
    inputs, seeds = np.asarray(inputs, np.float32), images[index]
    assert np.abs(inputs - seeds).max(initial=0) <= RADIUS + 1e-6
    assert ((0 <= inputs) & (inputs <= 1)).all()
    if not len(index):
        return 0
    differs = logits(params, inputs).argmax(1) != logits(params, seeds).argmax(1)
    return len(set(index[np.asarray(differs)].tolist()))


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--data", type=pathlib.Path)
    parser.add_argument("--digits", type=int, default=300)
    parser.add_argument("--gradients", type=int, default=500, help="for each digit, on average")
    parser.add_argument("--keys", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="without PGD")
    options = parser.parse_args()
    if not (options.data or options.quick):
        parser.error("--data is needed. See --help.")
    gradients, keys = (PGD_STEPS, 1) if options.quick else (options.gradients, options.keys)
    params, images, labels = load(options.data)
    images, labels = images[: options.digits], labels[: options.digits]
    correct = images[np.asarray(logits(params, images)).argmax(1) == labels]
    methods = {"jfuzz": with_jfuzz}
    for size in [] if options.alone else [0.01, 0.075]:
        methods[f"PGD, steps of {size}"] = lambda *given, size=size: with_pgd(*given, size)
    common.print_machine()
    print(f"{len(correct)} of {len(images)} digits are right; {gradients} gradients for each.\n")
    runs = {name: [] for name in methods}
    for key in range(keys):
        for name, method in methods.items():
            common.forget_compilations()
            started = time.perf_counter()
            *found, times = method(params, correct, gradients, key)
            seconds = time.perf_counter() - started
            runs[name].append((seconds, broken(params, correct, *found), np.array(times) - started))
    rows = [
        (name, ", ".join(str(run[1]) for run in own), ", ".join(f"{run[0]:.1f}" for run in own))
        for name, own in runs.items()
    ]
    common.print_table(["method", "broken, by key", "seconds"], rows)
    ours, theirs = runs.pop("jfuzz"), [run for own in runs.values() for run in own]
    if theirs and (most := max(run[1] for run in theirs)):
        pgd = np.median([run[0] for run in theirs])
        caught_up = np.median([np.append(run[2], [np.inf] * most)[most - 1] for run in ours])
        print(f"jfuzz has broken PGD's best, {most} digits, in {caught_up / pgd:.2f} of its time.")
        whole = np.median([run[0] for run in ours])
        print(f"It spends all its gradients in {whole / pgd:.2f} times that time.")


if __name__ == "__main__":
    main()

"""Executions per second beside bare `jit(vmap(fn))`, in interleaved rounds."""

import math
import statistics
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import common, mnist
from jfuzz import coverage, domains, objectives, strategies


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, image):
        h = image.reshape(28, 28, 1)
        for features in (32, 64):
            h = nn.max_pool(nn.relu(nn.Conv(features, (3, 3))(h)), (2, 2), (2, 2))
        return nn.Dense(10)(nn.relu(nn.Dense(128)(h.ravel())))


def bare(fn, params, images, size):
    batched, batch = (
        jax.jit(jax.vmap(fn, (None, 0))),
        jnp.asarray(np.resize(images, (size, *images.shape[1:]))),
    )
    batched(params, batch)
    queued = 4 if jax.default_backend() == "cpu" else 32  # So that the device never waits.

    def rate(seconds):
        started, done = time.perf_counter(), 0
        while time.perf_counter() - started < seconds:
            jax.block_until_ready([batched(params, batch) for _ in range(queued)])
            done += queued * size
        return done / (time.perf_counter() - started)

    return rate


def fuzzing(fn, params, seeds, strategy, objective=None, **options):
    """One campaign, which goes on through all rounds."""
    options = {"domain": domains.box(-1, 1), "strategy": strategy, "objective": objective} | options
    runner = common.Runner(fn, seeds, params=params, **options)

    campaign, sizes = runner.campaign(0), runner.compiled.sizes
    if sizes.last_from < math.inf:
        common.extend(campaign, executions=sizes.last_from + 2 * sizes.last)

    def rate(seconds):
        executions, spent = common.extend(campaign, seconds=seconds)
        return executions / spent

    rate(0.5)
    rate.batch_size = campaign.state.width
    return rate


def numpy_tensorfuzz(params, seeds):
    """The published loop: 100 mutants of one parent, each checked against the corpus in turn."""
    layers = jax.tree.map(np.asarray, params)

    def logits(h):
        for kernel, bias in layers[:-1]:
            h = np.maximum(h @ kernel + bias, 0)
        return h @ layers[-1][0] + layers[-1][1]

    def rate(seconds):
        rng, corpus, vectors = np.random.default_rng(0), list(seeds), logits(seeds)
        started, done, threshold = time.perf_counter(), 0, 8.0
        while time.perf_counter() - started < seconds:
            candidates = [*corpus[-5:], corpus[rng.integers(len(corpus))]]
            noise = 0.2 * rng.standard_normal((100, 784), np.float32)
            mutants = np.clip(candidates[rng.integers(len(candidates))] + noise, -1, 1)
            for mutant, vector in zip(mutants, logits(mutants)):
                if np.min(np.sum((vectors - vector) ** 2, 1)) > threshold**2:
                    corpus.append(mutant)
                    vectors = np.vstack([vectors[-1023:], vector])
            done += len(mutants)
        return done / (time.perf_counter() - started)

    return rate


def compare(title, bare_rates, methods, rounds, seconds):
    samples = {name: [] for name in [*bare_rates, *methods]}
    for _ in range(rounds):
        for name, rate in bare_rates.items():
            samples[name].append(rate(seconds / 4))
        for name, rate in methods.items():
            samples[name].append(rate(seconds))
    rates = {name: statistics.median(values) for name, values in samples.items()}
    best = max(rates[name] for name in bare_rates)
    batches = {
        name: f", batch {m.batch_size}"
        for name, m in methods.items()
        if vars(m) and name.endswith(")")
    }
    rows = [
        (name + batches.get(name, ""), f"{r:,.0f}", f"{r / best:.2f}", f"{1e6 / r:.3g}")
        for name, r in rates.items()
    ]
    common.print_table([title, "inputs/s", "share of bare", "µs per input"], rows)


def tensorfuzz_model(quick):
    """(fn, params, seeds) and an objective that never fails: a finding would time the host."""
    fn, _, params = mnist.nan_problem(100 if quick else 35_000)
    never = objectives.violates(lambda x, y: (y[0] != -1) & ~jnp.isnan(y[1]))
    return fn, params, mnist.digits()[0][:16], never


def main():
    quick = common.parser(__doc__).parse_args().quick
    rounds, seconds = (1, 0.3) if quick else (5, 2.0)
    common.print_machine()
    images = mnist.digits()[0]
    loss_and_logits, params, seeds, never = tensorfuzz_model(quick)
    on_logits = coverage.output(lambda y: y[1])
    methods = {
        "seed_noise()": strategies.seed_noise(),
        "seed_noise() with novelty": strategies.seed_noise(coverage=on_logits, archive=False),
        "tensorfuzz(archive=False)": strategies.tensorfuzz(archive=False),
        "tensorfuzz()": strategies.tensorfuzz(),
    }
    if quick:
        methods = {"tensorfuzz()": methods["tensorfuzz()"]}
    compare(
        "784-200-100-10",
        {
            f"bare, batch {n}": bare(loss_and_logits, params, images, n)
            for n in ((256,) if quick else (256, 512, 1024, 2048, 4096))
        },
        {name: fuzzing(loss_and_logits, params, seeds, s, never) for name, s in methods.items()}
        | {"TensorFuzz in NumPy": numpy_tensorfuzz(params, seeds)},
        rounds,
        seconds,
    )
    if quick:
        return
    with_gradient = jax.value_and_grad(loss_and_logits, 1, has_aux=True)
    compare(
        "the same, with a gradient",
        {f"bare, batch {n}": bare(with_gradient, params, images, n) for n in (256, 512, 1024)},
        {"guided()": fuzzing(loss_and_logits, params, seeds, strategies.guided(), never)},
        rounds,
        seconds,
    )
    net = ConvNet()
    weights = net.init(jax.random.key(0), images[0])
    compare(
        "convolutional",
        {f"bare, batch {n}": bare(net.apply, weights, images, n) for n in (16, 64, 256)},
        {
            name: fuzzing(net.apply, weights, seeds, methods[name])
            for name in ("seed_noise()", "tensorfuzz()")
        },
        rounds,
        seconds,
    )


if __name__ == "__main__":
    main()

"""A batched rewrite and a Pallas kernel, each with a planted rare bug, against their references."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas

from benchmarks import common, rivals
from jfuzz import domains, objectives

RNG = np.random.default_rng(0)
MIXING = np.float32(RNG.normal(size=(32, 8)) / 32**0.5)
PROJECTION = np.float32(3 * RNG.normal(size=(64, 128)) / 64**0.5)
LIMIT, BLOCK = 14.0, 32


def clip_each(rows):
    """Clips the norm of each example's features, one example at a time."""

    def one(row):
        features = row @ MIXING
        norm = jnp.linalg.norm(features)
        return lax.cond(norm > LIMIT, lambda: features * LIMIT / norm, lambda: features)

    return lax.map(one, rows)


def clip_batched(rows, planted):
    """The bug: one scale for the batch, which is right until two examples need clipping."""
    features = rows @ MIXING
    norms = jnp.linalg.norm(features, axis=1, keepdims=True)
    scale = LIMIT / jnp.maximum(norms.max() if planted else norms, LIMIT)
    return jnp.where(norms > LIMIT, features * scale, features)


def logsumexp(x):
    return jax.nn.logsumexp(x @ PROJECTION, keepdims=True)


def logsumexp_kernel(x, planted):
    """The bug: the maximum of the first block stands in for the running one."""

    def kernel(scores, out):
        peak, total = scores[:BLOCK].max(), 0.0
        for start in range(0, scores.shape[0], BLOCK):
            block = scores[start : start + BLOCK]
            new_peak = peak if planted else jnp.maximum(peak, block.max())
            total, peak = (
                total * jnp.exp(peak - new_peak) + jnp.exp(block - new_peak).sum(),
                new_peak,
            )
        out[...] = (peak + jnp.log(total))[None]

    like = jax.ShapeDtypeStruct((1,), x.dtype)
    return pallas.pallas_call(kernel, like, interpret=True)(x @ PROJECTION)


def row(rewrite, reference, shape, bound, strategies, keys, executions):
    seeds = np.float32(np.random.default_rng(1).normal(size=(16, *shape))).clip(-bound, bound)
    wrong, right = (functools.partial(rewrite, planted=planted) for planted in (True, False))
    both = jax.jit(wrong), jax.jit(reference)
    fails = lambda x: not np.allclose(both[0](x), both[1](x), 1e-3, 1e-4)
    options = dict(
        objective=objectives.differs_from(reference, atol=1e-4), domain=domains.box(-bound, bound)
    )
    found = rivals.cells(strategies, wrong, seeds, fails, keys, executions, **options)
    return [rewrite.__name__, *found, rivals.false_alarms(right, seeds, executions, **options)]


def main():
    options = rivals.parser_options(common.parser(__doc__))
    keys, executions = (1, 2048) if options.quick else (5, 100_000)
    problems = [(logsumexp_kernel, logsumexp, (64,), 5), (clip_batched, clip_each, (8, 32), 3.5)]
    budget = options.strategies, keys, executions
    rows = [row(*problem, *budget) for problem in problems[: 1 if options.quick else None]]
    common.print_machine()
    print(f"Median executions (keys that found it within {executions:,})\n")
    common.print_table(["rewrite", *options.strategies, "findings when correct"], rows)


if __name__ == "__main__":
    main()

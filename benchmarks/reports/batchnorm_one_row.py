"""https://github.com/FluxML/Flux.jl/issues/1992

BatchNorm's running variance takes Bessel's factor n / (n - 1). A last batch of one row makes it
0 * inf, and the statistic stays NaN.
Right answer: the factor, at 1 row. Divide by max(n - 1, 1).
"""

import jax
import jax.numpy as jnp
import numpy as np

import jfuzz
from jfuzz import domains


def fn(batch):
    n = jnp.float32(len(batch))
    return 0.9 * jnp.ones(4) + 0.1 * batch.var(0) * (n / (n - 1))


def fixed(batch):
    n = jnp.float32(len(batch))
    return 0.9 * jnp.ones(4) + 0.1 * batch.var(0) * (n / jnp.maximum(n - 1, 1))


def fails(x, f=fn):
    return not np.isfinite(jax.jit(f)(x)).all()


def search(f, **budget):
    batches = domains.arrays((domains.size(1, 16), 4), domains.box(-3, 3))
    return jfuzz.run(f, domain=batches, **budget)


LINE = "n / (n - 1)"

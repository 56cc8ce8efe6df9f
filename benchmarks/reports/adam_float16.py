"""https://github.com/google-deepmind/optax/issues/1754

With float16 parameters Adam's eps of 1e-8 rounds to 0, so an embedding row that the first batch
does not use gets the update 0 / 0.
Right answer: the division by the root. Keep the moments in float32, or raise eps.
Optax refuses that eps from 0.2.9 on, so its first step is written out.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jfuzz
from jfuzz import domains

ROWS = 8
rng = np.random.default_rng(0)
table = jnp.float16(0.1 * rng.normal(size=(ROWS, 4)))


def fn(ids, target, eps=1e-8):
    gradient = jax.grad(lambda table: jnp.sum((jnp.float32(table[ids]) - target) ** 2))(table)
    mean, square = 0.1 * gradient / 0.1, 0.001 * gradient**2 / 0.001
    return table - 1e-3 * (mean / (jnp.sqrt(square) + eps))


def fixed(ids, target):
    return fn(ids, target, eps=1e-4)


seeds = {
    "ids": np.int32(rng.integers(0, ROWS, (8, 64))),
    "target": np.float32(rng.uniform(1, 2, (8, 64, 4))),
}


def fails(x, f=fn):
    return not np.isfinite(jax.jit(f)(**x)).all()


def search(f, **budget):
    domain = {"ids": domains.tokens(ROWS), "target": domains.box(1, 2)}
    return jfuzz.run(f, seeds, domain=domain, **budget)


LINE = "jnp.sqrt(square) + eps"

"""https://github.com/allenai/allennlp/pull/4615

A word's vector is the mean of its word pieces. A few exotic words have none: a `where` hides the
0 / 0 from the output, but not from the gradient.
Right answer: the division by `count`, in the backward pass. Divide by maximum(count, 1).
"""

import jax
import jax.numpy as jnp
import numpy as np

import jfuzz
from jfuzz import domains, objectives

WORDS = 50_000
rng = np.random.default_rng(0)
pieces = np.int32(rng.integers(1, 256, (WORDS, 4)))  # 0 pads a word's pieces.
pieces[np.arange(4) >= rng.integers(1, 5, (WORDS, 1))] = 0
pieces[[31_877, 46_020]] = 0
params = np.float32(rng.normal(size=(256, 8)))


def fn(table, words, least=0):
    ids = jnp.asarray(pieces)[words]
    present = (ids > 0)[..., None]
    count = jnp.maximum(present.sum(1), least)
    mean = (table[ids] * present.astype(table.dtype)).sum(1) / count
    return jnp.tanh(jnp.where(present.any(1), mean, 0)).mean()


def fixed(table, words):
    return fn(table, words, least=1)


seeds = np.int32(rng.integers(0, 5_000, (8, 16)))


def fails(x, f=fn):
    return not np.isfinite(jax.grad(f)(jnp.asarray(params), x)).all()


def search(f, **budget):
    options = dict(objective=objectives.non_finite_grad(), domain=domains.tokens(WORDS))
    return jfuzz.run(f, seeds, params=params, **options, **budget)


LINE = "/ count"

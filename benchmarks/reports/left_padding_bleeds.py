"""https://github.com/AI-Hypercomputer/maxtext/pull/5294

A recurrent layer skips padded positions, but the short causal convolution before it does not.
Padding on the right is harmless; padding on the left enters the first tokens and the state.
Right answer: the convolution reads `h` unmasked. Zero the padded positions first.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jfuzz
from jfuzz import domains, objectives

VOCAB, LENGTH, PAD = 1000, 32, 0
rng = np.random.default_rng(0)
table = jnp.float32(rng.normal(size=(VOCAB, 8)))
taps = jnp.float32(rng.normal(size=(4, 8)))


def layer(tokens, real, mask_first):
    h = table[tokens] * real[:, None] if mask_first else table[tokens]
    h = jnp.pad(h, ((3, 0), (0, 0)))
    mixed = jax.nn.silu(sum(taps[i] * h[i : i + len(tokens)] for i in range(4)))

    def advance(state, at):
        return jnp.where(at[1], 0.9 * state + at[0], state), None

    return jax.lax.scan(advance, jnp.zeros(8), (mixed, real))[0]


def fn(tokens, real):
    return layer(tokens, real, False)


def fixed(tokens, real):
    return layer(tokens, real, True)


seeds = np.int32(rng.integers(1, VOCAB, (8, LENGTH)))
seeds[np.arange(LENGTH) >= np.array([32, 30, 25, 20, 17, 12, 8, 5])[:, None]] = PAD


def fails(x, f=fn):
    """The text is in one piece, and gives another state than it does without its padding."""
    tokens = np.asarray(x[0])
    text = np.trim_zeros(tokens)
    padded, bare = (f(ids, ids != PAD) for ids in (tokens, text))
    return PAD not in text and not np.allclose(padded, bare, atol=1e-3)


def search(f, **budget):
    domain = domains.tokens(VOCAB, pad=PAD), domains.derived(lambda x: x[0] != PAD)
    padding = objectives.depends_on(lambda x: (~x[1], None), atol=1e-3)
    return jfuzz.run(f, (seeds, seeds != PAD), objective=padding, domain=domain, **budget)


LINE = "taps[i] * h"

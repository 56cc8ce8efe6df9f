"""https://github.com/huggingface/transformers/issues/37574

A sliding-window KV cache starts to roll one position too soon, while its last slot is still empty.
Decoding differs from the full forward pass only if it crosses that position.
Right answer: `position >= first_roll`. The first roll is at WINDOW, not WINDOW - 1.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jfuzz
from jfuzz import domains, objectives

VOCAB, LENGTH, WINDOW, STEPS = 1000, 256, 64, 4
rng = np.random.default_rng(0)
table = jnp.float32(rng.normal(size=(VOCAB, 3, 8)))  # Each token's query, key and value.


def attend(query, kv, visible):
    return jax.nn.softmax(jnp.where(visible, kv[:, 0] @ query / 3, -1e30)) @ kv[:, 1]


def fn(x, first_roll=WINDOW - 1):
    h, slots = table[x["tokens"]], jnp.arange(WINDOW)
    kept = jax.lax.dynamic_slice_in_dim(h[:, 1:], jnp.maximum(x["prompt"] - WINDOW, 0), WINDOW)
    cache = jnp.where((slots < x["prompt"])[:, None, None], kept, 0)

    def decode(cache, position):
        cache = jnp.where(position >= first_roll, jnp.roll(cache, -1, axis=0), cache)
        cache = cache.at[jnp.minimum(position, WINDOW - 1)].set(h[position, 1:])
        return cache, attend(h[position, 0], cache, slots <= position)

    return jax.lax.scan(decode, cache, x["prompt"] + jnp.arange(STEPS))[1]


def fixed(x):
    return fn(x, first_roll=WINDOW)


def full_forward(x):
    h, at = table[x["tokens"]], jnp.arange(LENGTH)
    one = lambda p: attend(h[p, 0], h[:, 1:], (at <= p) & (at > p - WINDOW))
    return jax.vmap(one)(x["prompt"] + jnp.arange(STEPS))


seeds = {
    "tokens": np.int32(rng.integers(0, VOCAB, (4, LENGTH))),
    "prompt": np.int32([10, 30, 100, 200]),
}


def fails(x, f=fn):
    h, expected = np.float64(table)[np.asarray(x["tokens"])], []
    for p in range(int(x["prompt"]), int(x["prompt"]) + STEPS):
        seen = h[max(p + 1 - WINDOW, 0) : p + 1]
        weights = np.exp(seen[:, 1] @ h[p, 0] / 3)
        expected.append(weights @ seen[:, 2] / weights.sum())
    return not np.allclose(f(x), expected, atol=1e-3)


def search(f, **budget):
    domain = {"tokens": domains.tokens(VOCAB), "prompt": domains.box(1, LENGTH - STEPS)}
    objective = objectives.differs_from(full_forward, atol=1e-3)
    return jfuzz.run(f, seeds, objective=objective, domain=domain, **budget)


LINE = "position >= first_roll"

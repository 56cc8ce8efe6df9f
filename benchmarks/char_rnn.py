"""A character-level GRU, trained once on the Python language reference that ships with Python."""

import re
import sys
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.mnist import CACHE

ALPHABET, WIDTH = " abcdefghijklmnopqrstuvwxyz", 96


def text():
    return re.sub("[^a-z]+", " ", " ".join(dict.fromkeys(topics.values())).lower())


def encode(string):
    return np.int32([ALPHABET.index(letter) for letter in string])


def decode(ids):
    return "".join(ALPHABET[i] for i in np.asarray(ids))


def advance(params, state, letter):
    drive, memory = (
        jnp.split(params["in"][letter], 3, -1),
        jnp.split(state @ params["state"], 3, -1),
    )
    reset, keep = (jax.nn.sigmoid(drive[n] + memory[n]) for n in (0, 1))
    return keep * state + (1 - keep) * jnp.tanh(drive[2] + reset * memory[2])


def logits(params, state):
    return state @ params["out"] + params["bias"]


def read(params, ids):
    """The state after each letter."""
    step = lambda state, letter: (advance(params, state, letter),) * 2
    return jax.lax.scan(step, jnp.zeros((*ids.shape[1:], WIDTH)), ids)[1]


def trained(steps):
    path = CACHE / "char-rnn-{}-python{}.{}.npz".format(steps, *sys.version_info)
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        np.savez(path, **_train(steps))
    return {name: jnp.asarray(a) for name, a in np.load(path).items()}


def _train(steps):
    ids, rng, size = encode(text()), np.random.default_rng(0), len(ALPHABET)
    shapes = {"in": (size, 3 * WIDTH), "state": (WIDTH, 3 * WIDTH), "out": (WIDTH, size)}
    params = {name: np.float32(rng.normal(0, 0.1, shape)) for name, shape in shapes.items()}
    params["bias"] = np.zeros(size, np.float32)
    adam = optax.adam(optax.cosine_decay_schedule(0.015, steps))

    def loss(params, batch):
        scores = logits(params, read(params, batch[:-1]))
        return optax.softmax_cross_entropy_with_integer_labels(scores, batch[1:]).mean()

    def step(state, batch):
        updates, moments = adam.update(jax.grad(loss)(state[0], batch), state[1])
        return (optax.apply_updates(state[0], updates), moments), None

    batches = ids[rng.integers(0, len(ids) - 33, (steps, 1, 32)) + np.arange(33)[:, None]]
    return jax.lax.scan(step, (params, adam.init(params)), batches)[0][0]

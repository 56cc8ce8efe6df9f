"""https://github.com/microsoft/dion/pull/24

NorMuon rescales the rows of an orthogonalised update, then restores its norm by a ratio of norms.
Behind a zero-initialised projection the whole gradient is 0, and the ratio is 0 / 0.
Right answer: the last line of `normuon`. Put a floor under the denominator.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jfuzz
from jfuzz import domains

VOCAB, WIDTH = 64, 16
rng = np.random.default_rng(0)
table = np.float32(rng.normal(size=(VOCAB, WIDTH)))


def loss(weights, tokens):
    h = jnp.asarray(table)[tokens[:-1]]
    h = h + jax.nn.gelu(h @ weights["up"]) @ weights["down"]
    return -jax.nn.log_softmax(h @ table.T)[jnp.arange(len(h)), tokens[1:]].mean()


def normuon(gradient, floor):
    u = gradient / (jnp.linalg.norm(gradient) + 1e-7)
    for _ in range(5):
        u = 1.5 * u - 0.5 * u @ u.T @ u
    even = u / (jnp.sqrt(0.05 * jnp.mean(u * u, axis=1, keepdims=True)) + 1e-8)
    return even * (jnp.linalg.norm(u) / jnp.maximum(jnp.linalg.norm(even), floor))


def fn(weights, tokens, floor=0.0):
    gradients = jax.grad(loss)(weights, tokens)
    return jax.tree.map(lambda w, g: w - 0.02 * normuon(g, floor), weights, gradients)


def fixed(weights, tokens):
    return fn(weights, tokens, floor=1e-8)


weights = {
    "up": np.float32(rng.normal(size=(WIDTH, 32)) / 4),
    "down": np.float32(rng.normal(size=(32, WIDTH)) / 6),
}
seeds = np.int32(rng.integers(0, VOCAB, (8, 33)))


def fails(weights, tokens):
    return not all(np.isfinite(w).all() for w in jax.jit(fn)(weights, tokens).values())


def search(f, **budget):
    moving = dict(domain=domains.tokens(VOCAB), params_domain=domains.relative(1.0))
    return jfuzz.run(f, seeds, params=weights, **moving, **budget)


LINE = "return even * "

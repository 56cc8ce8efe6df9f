"""Fifteen correct functions, such as a test suite has: each with a shape and the ends of a box."""

import jax
import jax.numpy as jnp

from jfuzz import objectives

NEVER = objectives.violates(lambda x, y: y != 7)


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


def cosine(x):
    return x[0] @ x[1] / (jnp.linalg.norm(x[0]) * jnp.linalg.norm(x[1]) + 1e-6)


def attention(x):
    return jax.nn.softmax(x[0] @ x[1].T / 2) @ x[2]


def huber(x):
    gap = jnp.abs(x[0] - x[1])
    return jnp.where(gap < 1, gap**2 / 2, gap - 0.5).mean()


def binary_cross_entropy(x):
    target = jax.nn.sigmoid(x[1])
    return -(target * jax.nn.log_sigmoid(x[0]) + (1 - target) * jax.nn.log_sigmoid(-x[0])).sum()


def gaussian_divergence(x):
    return 0.5 * jnp.sum(jnp.exp(x[1]) + x[0] ** 2 - 1 - x[1])


def entropy(x):
    return -jnp.sum(jax.nn.softmax(x) * jax.nn.log_softmax(x))


def moving_average(x):
    return jax.lax.scan(lambda mean, new: (0.9 * mean + 0.1 * new,) * 2, x[0], x)[1]


def clip_by_norm(x):
    return x / jnp.maximum(jnp.linalg.norm(x), 1)


def distances(x):
    return jnp.sqrt(jnp.sum((x[:, None] - x[None]) ** 2, -1) + 1e-9)


CASES = [
    (jax.nn.softmax, (10,), -50, 50),
    (jax.nn.logsumexp, (16,), -100, 100),
    (jax.nn.softplus, (8,), -100, 100),
    (jax.nn.gelu, (32,), -20, 20),
    (jnp.std, (20,), 0, 100),
    (layer_norm, (4, 8), -10, 10),
    (cosine, (2, 12), -1, 1),
    (attention, (3, 4, 4), -3, 3),
    (huber, (2, 6), -5, 5),
    (binary_cross_entropy, (2, 5), -30, 30),
    (gaussian_divergence, (2, 7), -8, 8),
    (entropy, (9,), -40, 40),
    (moving_average, (24,), -1, 1),
    (clip_by_norm, (3,), -1000, 1000),
    (distances, (5, 3), -2, 2),
]

"""For each function of `written`, a reference and the inputs. Most call JAX, Flax or Optax."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jfuzz import domains

PAIRS = {}
TOKENS = [(8, 8)] * 3


def pair(*inputs):
    """An input is a shape, in [-2, 2]; or a shape and its bounds, which may be integers."""

    def register(reference):
        PAIRS[reference.__name__] = reference, inputs
        return reference

    return register


def bounded(inputs):
    return [given if isinstance(given[0], tuple) else (given, -2.0, 2.0) for given in inputs]


def domain_of(inputs, dtype):
    return tuple(
        domains.arrays(shape, domains.box(low, high), dtype=int if type(low) is int else dtype)
        for shape, low, high in bounded(inputs)
    )


def draw(inputs, rng, dtype):
    return [
        rng.integers(low, high + 1, shape, np.int32)
        if type(low) is int
        else jnp.asarray(rng.uniform(low, high, shape), dtype)
        for shape, low, high in bounded(inputs)
    ]


def wide(*arrays):
    return [a.astype(jnp.float32) for a in arrays]


@pair(*TOKENS)
def online_attention(q, k, v):
    return nn.dot_product_attention(q[:, None], k[:, None], v[:, None])[:, 0]


@pair(*TOKENS)
def window_attention(q, k, v):
    band = np.tri(8, dtype=bool) & ~np.tri(8, k=-3, dtype=bool)
    return nn.dot_product_attention(q[:, None], k[:, None], v[:, None], mask=band[None])[:, 0]


@pair((4, 4, 4), (4, 2, 4), (4, 2, 4))
def grouped_attention(q, k, v):
    return nn.dot_product_attention(q, k.repeat(2, 1), v.repeat(2, 1))


@pair(*TOKENS)
def decoding(q, k, v):
    mask = nn.make_causal_mask(np.ones(8))
    return nn.dot_product_attention(q[:, None], k[:, None], v[:, None], mask=mask)[:, 0]


@pair(*TOKENS)
def linear_attention(q, k, v):
    features = lambda a: jnp.where(a > 0, a + 1, jnp.exp(a))
    ages = np.subtract.outer(np.arange(8), np.arange(8))
    weights = features(*wide(q)) @ features(*wide(k)).T * jnp.tril(0.9 ** jnp.asarray(ages))
    return (weights @ v / (weights.sum(1, keepdims=True) + 1e-3)).astype(q.dtype)


@pair((8, 8), (8,), (8,))
def layer_norm(x, scale, bias):
    return nn.LayerNorm(1e-5).apply({"params": {"scale": scale, "bias": bias}}, x)


@pair((8, 8), (8,))
def rms_norm(x, scale):
    return nn.RMSNorm(1e-6, x.dtype).apply({"params": {"scale": 1 + wide(scale)[0]}}, x)


@pair((4, 8))
def group_norm(x):
    return nn.GroupNorm(2, epsilon=1e-5, use_bias=False, use_scale=False).apply({}, x[None])[0]


@pair((8, 8))
def rotary(x):
    turns = np.exp(1j * np.outer(np.arange(8), np.exp(-np.log(100) * np.arange(4) / 4)))
    turned = lax.complex(*jnp.split(*wide(x), 2, 1)) * turns
    return jnp.hstack([turned.real, turned.imag]).astype(x.dtype)


@pair(((8, 8), -6.0, 6.0), ((8,), 0, 7))
def smoothed_cross_entropy(logits, labels):
    targets = optax.smooth_labels(jax.nn.one_hot(labels, 8), 0.1)
    return optax.softmax_cross_entropy(*wide(logits), targets)


@pair(((4, 4), -4.0, 4.0), ((4, 4), 0, 1))
def focal_loss(logits, targets):
    return optax.sigmoid_focal_loss(*wide(logits, targets), alpha=0.25, gamma=2.0)


@pair((4, 4), (4, 4))
def huber_loss(predictions, targets):
    return optax.huber_loss(predictions, targets, delta=1.5)


@pair((4, 4), (4, 4), (4, 4))
def gaussian_divergence(mean, log_scale, other_mean):
    ratio = jnp.square(jnp.exp(log_scale) / 2)
    return (ratio + jnp.square((other_mean - mean) / 2) - 1 - jnp.log(ratio)).sum(1) / 2


@pair((4, 4), (4, 4))
def contrastive_loss(a, b):
    a, b = (x * lax.rsqrt(jnp.square(x).sum(1, keepdims=True) + 1e-3) for x in wide(a, b))
    logits = 5 * jnp.einsum("id,jd->ij", a, b)
    both = jnp.vstack([logits, logits.T]), np.tile(np.arange(4), 2)
    return optax.softmax_cross_entropy_with_integer_labels(*both).mean()


@pair((8, 8), (8, 8))
def parallel_recurrence(gates, inputs):
    def step(h, now):
        h = h + jax.nn.sigmoid(-now[0]) * (now[1] - h)
        return h, h

    return lax.scan(step, jnp.zeros_like(inputs[0]), (gates, inputs))[1]


@pair((8,), (9,))
def advantages(rewards, values):
    weights = np.triu(0.76 ** -np.subtract.outer(np.arange(8), np.arange(8)))
    errors = rewards - values[:-1] + values[1:] * 0.95
    return (weights @ errors).astype(rewards.dtype)


@pair((4, 4), (4, 4), ((4, 12), -1.0, 1.0), ((4, 12), -1.0, 1.0))
def gru(x, h, w, u):
    zero = jnp.zeros(4, x.dtype)
    params = {f"i{n}": {"kernel": a, "bias": zero} for n, a in zip("rzn", jnp.split(w, 3, 1))}
    params |= {f"h{n}": {"kernel": a} for n, a in zip("rzn", jnp.split(u, 3, 1))}
    params["hn"]["bias"] = zero
    return nn.GRUCell(4).apply({"params": params}, h, x)[0]


def optimized(optimizer, weights, gradients):
    weights, gradients = wide(weights, gradients)
    state = optimizer.init(weights)
    for gradient in gradients:
        updates, state = optimizer.update(gradient, state, weights)
        weights = optax.apply_updates(weights, updates)
    return weights


@pair((8,), (3, 8))
def adamw(weights, gradients):
    return optimized(optax.adamw(0.1, 0.9, 0.99, 1e-4, weight_decay=0.05), weights, gradients)


@pair((8,), ((3, 8), -3.0, 3.0))
def clipped_nesterov(weights, gradients):
    optimizer = optax.chain(optax.clip_by_global_norm(4.0), optax.sgd(0.1, 0.8, nesterov=True))
    return optimized(optimizer, weights, gradients)


@pair(((4,), -1.0, 1.0), (8, 4), (8,), ((8,), 0.1, 1.0))
def accumulated_gradient(w, x, y, weight):
    loss = lambda w: jnp.average(optax.squared_error(jnp.tanh(x @ w), y), weights=weight)
    return jax.grad(loss)(w)


@pair((8, 4))
def merged_variance(x):
    return jnp.var(*wide(x), axis=0, ddof=1)


@pair(((4, 16), -6.0, 6.0), ((4,), 0, 15))
def vocabulary_parallel_loss(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(*wide(logits), labels)


@pair((4, 4), ((4, 8), -1.0, 1.0), ((4, 8), -1.0, 1.0), ((8, 4), -1.0, 1.0))
def tensor_parallel_block(x, gate, up, down):
    return x + (jax.nn.silu(x @ gate) * (x @ up)) @ down / 2


@pair((4, 4), (4, 4))
def fused_softplus_gate(x, y):
    return jnp.logaddexp(x + x, 0) * jnp.tanh(y)


@pair((8, 4), (3, 4))
def causal_convolution(x, kernel):
    layer = nn.Conv(4, 3, padding="CAUSAL", feature_group_count=4, use_bias=False)
    return jax.nn.gelu(layer.apply({"params": {"kernel": kernel[:, None]}}, x))

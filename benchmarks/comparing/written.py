"""The side of each pair that gets mutated. All of it is model-written, and correct as it stands."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P


def online_attention(q, k, v):
    def step(carry, block):
        top, total, out = carry
        scores = (q @ block[0].T).astype(jnp.float32) / q.shape[1] ** 0.5
        new_top = jnp.maximum(top, jnp.max(scores, axis=1))
        fade = jnp.exp(top - new_top)
        weights = jnp.exp(scores - new_top[:, None])
        total = total * fade + jnp.sum(weights, axis=1)
        out = out * fade[:, None] + weights @ block[1]
        return (new_top, total, out), None

    start = jnp.full(len(q), -jnp.inf), jnp.zeros(len(q)), jnp.zeros(q.shape)
    blocks = k.reshape(2, 4, -1), v.reshape(2, 4, -1)
    (_, total, out), _ = lax.scan(step, start, blocks)
    return (out / total[:, None]).astype(q.dtype)


def window_attention(q, k, v):
    rows = jnp.arange(len(q))[:, None]
    columns = jnp.arange(len(k))[None, :]
    is_past = columns <= rows
    is_near = rows - columns < 3
    scores = jnp.einsum("qd,kd->qk", q, k) * q.shape[1] ** -0.5
    scores = jnp.where(is_past & is_near, scores, -jnp.inf)
    weights = jax.nn.softmax(scores.astype(jnp.float32), axis=1)
    return weights.astype(v.dtype) @ v


def grouped_attention(q, k, v):
    groups = q.reshape(len(q), 2, 2, -1)
    scores = jnp.einsum("tghd,sgd->ghts", groups, k)
    scores = scores.astype(jnp.float32) / jnp.sqrt(4.0)
    shifted = jnp.exp(scores - jnp.max(scores, axis=-1, keepdims=True))
    weights = shifted / jnp.sum(shifted, axis=-1, keepdims=True)
    mixed = jnp.einsum("ghts,sgd->tghd", weights.astype(v.dtype), v)
    return mixed.reshape(q.shape)


def decoding(q, k, v):
    def step(cache, token):
        keys, values, at = cache
        keys = keys.at[at].set(token[1])
        values = values.at[at].set(token[2])
        scores = keys @ token[0] / 8.0**0.5
        is_filled = jnp.arange(len(keys)) <= at
        weights = jax.nn.softmax(jnp.where(is_filled, scores, -jnp.inf))
        return (keys, values, at + 1), weights @ values

    start = jnp.zeros_like(k), jnp.zeros_like(v), 0
    return lax.scan(step, start, (q, k, v))[1]


def linear_attention(q, k, v):
    def step(state, token):
        memory, norm = state
        query, key = (jax.nn.elu(a) + 1.0 for a in token[:2])
        memory = 0.9 * memory + key[:, None] * token[2][None, :]
        norm = 0.9 * norm + key
        return (memory, norm), query @ memory / (query @ norm + 1e-3)

    start = jnp.zeros((8, 8)), jnp.zeros(8)
    tokens = tuple(a.astype(jnp.float32) for a in (q, k, v))
    return lax.scan(step, start, tokens)[1].astype(q.dtype)


def layer_norm(x, scale, bias):
    wide = x.astype(jnp.float32)
    centred = wide - jnp.mean(wide, axis=-1, keepdims=True)
    variance = jnp.mean(centred * centred, axis=-1, keepdims=True)
    unit = centred / jnp.sqrt(variance + 1e-5)
    return (unit * scale + bias).astype(x.dtype)


def rms_norm(x, scale):
    wide = x.astype(jnp.float32)
    power = jnp.sum(wide**2, axis=-1, keepdims=True) / x.shape[-1]
    unit = wide * lax.rsqrt(power + 1e-6)
    return (unit * (1.0 + scale.astype(jnp.float32))).astype(x.dtype)


def group_norm(x):
    groups = x.astype(jnp.float32).reshape(len(x), 2, -1)
    count = groups.shape[0] * groups.shape[2]
    mean = jnp.sum(jnp.sum(groups, axis=0), axis=-1)[:, None] / count
    centred = groups - mean
    variance = jnp.sum(jnp.sum(centred**2, axis=0), axis=-1)[:, None] / count
    unit = centred * (variance + 1e-5) ** -0.5
    return unit.reshape(x.shape).astype(x.dtype)


def rotary(x):
    half = x.shape[1] // 2
    rates = 100.0 ** (-jnp.arange(half) / half)
    angles = jnp.arange(len(x))[:, None] * rates
    first, second = x[:, :half], x[:, half:]
    left = first * jnp.cos(angles) - second * jnp.sin(angles)
    right = second * jnp.cos(angles) + first * jnp.sin(angles)
    return jnp.concatenate([left, right], axis=1).astype(x.dtype)


def smoothed_cross_entropy(logits, labels):
    wide = logits.astype(jnp.float32)
    shifted = wide - jnp.max(wide, axis=1, keepdims=True)
    log_p = shifted - jnp.log(jnp.sum(jnp.exp(shifted), axis=1, keepdims=True))
    is_label = jnp.arange(logits.shape[1]) == labels[:, None]
    picked = jnp.sum(jnp.where(is_label, log_p, 0.0), axis=1)
    average = jnp.mean(log_p, axis=1)
    return -(0.9 * picked + 0.1 * average)


def focal_loss(logits, targets):
    z, t = logits.astype(jnp.float32), targets.astype(jnp.float32)
    entropy = jax.nn.softplus(z) - z * t
    p = jax.nn.sigmoid(z)
    miss = p + t - 2.0 * p * t
    balance = 0.75 - 0.5 * t
    return balance * miss**2 * entropy


def huber_loss(predictions, targets):
    size = jnp.abs(predictions - targets)
    is_small = size < 1.5
    bowl = 0.5 * size * size
    slope = 1.5 * size - 1.125
    return jnp.where(is_small, bowl, slope)


def gaussian_divergence(mean, log_scale, other_mean):
    variance = jnp.exp(2.0 * log_scale)
    gap = (mean - other_mean) ** 2
    terms = (variance + gap) / 4.0 - 1.0
    terms = terms + jnp.log(4.0) - 2.0 * log_scale
    return 0.5 * jnp.sum(terms, axis=-1)


def contrastive_loss(a, b):
    a, b = a.astype(jnp.float32), b.astype(jnp.float32)
    a = a / jnp.sqrt(jnp.sum(a * a, axis=1, keepdims=True) + 1e-3)
    b = b / jnp.sqrt(jnp.sum(b * b, axis=1, keepdims=True) + 1e-3)
    logits = a @ b.T / 0.2
    by_row = jax.nn.logsumexp(logits, axis=1) - jnp.diagonal(logits)
    by_column = jax.nn.logsumexp(logits, axis=0) - jnp.diagonal(logits)
    return jnp.mean(by_row + by_column) / 2.0


def parallel_recurrence(gates, inputs):
    def combine(earlier, later):
        decay = earlier[0] * later[0]
        state = earlier[1] * later[0] + later[1]
        return decay, state

    keep = jax.nn.sigmoid(gates)
    written = (1.0 - keep) * inputs
    return lax.associative_scan(combine, (keep, written), axis=0)[1]


def advantages(rewards, values):
    def step(later, now):
        reward, value, next_value = now
        surprise = reward + 0.95 * next_value - value
        advantage = surprise + 0.95 * 0.8 * later
        return advantage, advantage

    steps = rewards, values[:-1], values[1:]
    return lax.scan(step, jnp.zeros((), rewards.dtype), steps, reverse=True)[1]


def gru(x, h, w, u):
    given, held = jnp.split(x @ w, 3, axis=-1), jnp.split(h @ u, 3, axis=-1)
    reset = jax.nn.sigmoid(given[0] + held[0])
    update = jax.nn.sigmoid(given[1] + held[1])
    new = jnp.tanh(given[2] + reset * held[2])
    return new + update * (h - new)


def adamw(weights, gradients):
    w = weights.astype(jnp.float32)
    mean = variance = jnp.zeros_like(w)
    for step, g in enumerate(gradients.astype(jnp.float32), 1):
        mean = 0.9 * mean + 0.1 * g
        variance = 0.99 * variance + 0.01 * g * g
        direction = mean / (1.0 - 0.9**step)
        size = jnp.sqrt(variance / (1.0 - 0.99**step))
        w = w - 0.1 * (direction / (size + 1e-4) + 0.05 * w)
    return w


def clipped_nesterov(weights, gradients):
    w = weights.astype(jnp.float32)
    velocity = jnp.zeros_like(w)
    for g in gradients.astype(jnp.float32):
        length = jnp.sqrt(jnp.sum(g * g))
        g = jnp.where(length > 4.0, g * 4.0 / length, g)
        velocity = 0.8 * velocity + g
        w = w - 0.1 * (g + 0.8 * velocity)
    return w


def accumulated_gradient(w, x, y, weight):
    def summed_loss(w, x, y, weight):
        error = jnp.tanh(x @ w) - y
        return jnp.sum(weight * error**2)

    total, count = jnp.zeros_like(w), 0.0
    for rows in (slice(0, 3), slice(3, 8)):
        total = total + jax.grad(summed_loss)(w, x[rows], y[rows], weight[rows])
        count = count + jnp.sum(weight[rows])
    return total / count


def merged_variance(x):
    count, mean, squares = 0, 0.0, 0.0
    for chunk in x.astype(jnp.float32).reshape(2, 4, -1):
        own_mean = jnp.mean(chunk, axis=0)
        own_squares = jnp.sum((chunk - own_mean) ** 2, axis=0)
        gap = own_mean - mean
        squares = squares + own_squares + gap**2 * count * 4 / (count + 4)
        mean = mean + gap * 4 / (count + 4)
        count = count + 4
    return squares / (count - 1)


def vocabulary_parallel_loss(logits, labels):
    def on_shard(logits, labels):
        top = lax.pmax(lax.stop_gradient(jnp.max(logits, axis=1)), "d")
        shifted = logits - top[:, None]
        total = lax.psum(jnp.sum(jnp.exp(shifted), axis=1), "d")
        ids = lax.axis_index("d") * logits.shape[1] + jnp.arange(logits.shape[1])
        own = jnp.where(ids == labels[:, None], shifted, 0.0)
        return jnp.log(total) - lax.psum(jnp.sum(own, axis=1), "d")

    specs = {"in_specs": (P(None, "d"), P()), "out_specs": P()}
    return jax.shard_map(on_shard, mesh=mesh(), **specs)(logits.astype(jnp.float32), labels)


def tensor_parallel_block(x, gate, up, down):
    def on_shard(x, gate, up, down):
        opened = x @ gate
        hidden = opened / (1.0 + jnp.exp(-opened)) * (x @ up)
        return x + 0.5 * lax.psum(hidden @ down, "d")

    specs = {"in_specs": (P(), P(None, "d"), P(None, "d"), P("d")), "out_specs": P()}
    return jax.shard_map(on_shard, mesh=mesh(), **specs)(x, gate, up, down)


def fused_softplus_gate(x, y):
    @jax.custom_vjp
    def gate(x, y):
        return jax.nn.softplus(2.0 * x) * jnp.tanh(y)

    def backward(saved, g):
        x, y = saved
        t = jnp.tanh(y)
        of_x = g * 2.0 * jax.nn.sigmoid(2.0 * x) * t
        of_y = g * jax.nn.softplus(2.0 * x) * (1.0 - t * t)
        return of_x, of_y

    gate.defvjp(lambda x, y: (gate(x, y), (x, y)), backward)
    return gate(x, y)


def causal_convolution(x, kernel):
    padded = jnp.pad(x, ((2, 0), (0, 0)))
    total = jnp.zeros_like(x)
    for tap in range(3):
        total = total + padded[tap : tap + len(x)] * kernel[tap]
    inner = 0.7978845608028654 * (total + 0.044715 * total**3)
    return 0.5 * total * (1.0 + jnp.tanh(inner))


def mesh():
    return jax.make_mesh((4,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))

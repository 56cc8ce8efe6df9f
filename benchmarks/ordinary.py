"""`guided()` beside the bare value and gradient, on ten functions of 100 to 5,000 input elements.

Both sides include their compilation. The functions are correct, and were chosen
before the engine was tuned for speed. Add others; don't replace these.
"""

import statistics
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jfuzz
from benchmarks import common


class Case(NamedTuple):
    fn: Callable
    shape: tuple[int, ...]
    low: float
    high: float

    def inputs(self, count):
        draws = np.random.default_rng(0).uniform(self.low, self.high, (count, *self.shape))
        return np.float32(draws)


def weights(*shape):
    draws = np.random.default_rng(shape).standard_normal(shape)
    return np.float32(draws / np.prod(shape[:-1]) ** 0.5)


def attention(qkv):
    return jax.nn.softmax(qkv[0] @ qkv[1].T / 4) @ qkv[2]


def feed_forward(x):
    normed = (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
    return x + jax.nn.gelu(normed @ weights(32, 128)) @ weights(128, 32)


def cross_entropy(logits):
    targets = 0.9 * np.eye(*logits.shape, dtype=np.float32) + 0.1 / logits.shape[1]
    return -(targets * jax.nn.log_softmax(logits)).sum(1).mean()


def gru(sequence):
    def step(h, x):
        reset, keep = jnp.split(jax.nn.sigmoid(jnp.append(x, h) @ weights(24, 32)), 2)
        new = jnp.tanh(jnp.append(x, reset * h) @ weights(24, 16))
        return keep * h + (1 - keep) * new, None

    return lax.scan(step, jnp.zeros(16), sequence)[0]


def convolutions(image):
    h = image[None]
    for kernel in (weights(3, 3, 3, 8), weights(3, 3, 8, 8)):
        layout = "NHWC", "HWIO", "NHWC"
        h = jax.nn.relu(lax.conv_general_dilated(h, kernel, (2, 2), "SAME", None, None, layout))
    return h.mean((0, 1, 2)) @ weights(8, 4)


def gravity(positions):
    gaps = positions[:, None] - positions[None]
    return (gaps * (jnp.sum(gaps**2, -1, keepdims=True) + 0.01) ** -1.5).sum(0)


def mixture(points):
    squares = ((points[:, None] - 3 * weights(8, 4)[None]) ** 2).sum(-1)
    return jax.nn.logsumexp(-squares / 2, 1).mean()


def spectrogram(signal):
    frames = signal.reshape(16, 128) * np.float32(np.hanning(128))
    spectrum = jnp.fft.rfft(frames)
    return jnp.log(spectrum.real**2 + spectrum.imag**2 + 1e-6)


def gaussian_process(data):
    x, y = data[:, :-1], data[:, -1]
    kernel = jnp.exp(-((x[:, None] - x[None]) ** 2).sum(-1)) + 0.1 * jnp.eye(len(x))
    root = jnp.linalg.cholesky(kernel)
    white = jax.scipy.linalg.solve_triangular(root, y, lower=True)
    return white @ white / 2 + jnp.log(jnp.diagonal(root)).sum()


def adam(state):
    params, gradient, mean, root = state
    mean = 0.9 * mean + 0.1 * gradient
    square = 0.999 * root**2 + 0.001 * gradient**2
    return params - 1e-3 * mean / (jnp.sqrt(square + 1e-12) + 1e-8)


CASES = [
    Case(attention, (3, 16, 16), -3, 3),
    Case(feed_forward, (8, 32), -5, 5),
    Case(cross_entropy, (32, 100), -30, 30),
    Case(gru, (20, 8), -3, 3),
    Case(convolutions, (16, 16, 3), 0, 1),
    Case(gravity, (40, 3), -1, 1),
    Case(mixture, (64, 4), -5, 5),
    Case(spectrogram, (2048,), -1, 1),
    Case(gaussian_process, (20, 5), -1, 1),
    Case(adam, (4, 1250), -1, 1),
]


def bare(fn, inputs, executions):
    """Compiles `jit(vmap(fn))`, and runs it on `inputs` until it has made so many executions."""
    batched, batch = jax.jit(jax.vmap(lambda x: fn(x))), jax.device_put(inputs)
    for _ in range(max(executions // len(inputs), 1)):
        outputs = batched(batch)
    jax.block_until_ready(outputs)


def with_gradient(fn):
    return jax.value_and_grad(lambda x: fn(x).sum())


def row_of(case, executions):
    theirs = min(
        common.timed(bare, with_gradient(case.fn), case.inputs(lanes), executions)
        for lanes in (256, 1024)
    )
    options = {"domain": jfuzz.domains.box(case.low, case.high), "max_executions": executions}
    ours = common.timed(jfuzz.testing.assert_no_findings, case.fn, case.inputs(4), **options)
    return case.fn.__name__, round(theirs, 2), round(ours, 2), round(theirs / ours, 2)


def main():
    quick = common.parser(__doc__).parse_args().quick
    common.print_machine()
    jfuzz.run(jnp.log, np.float32([[1, 2]]), max_executions=64)  # The imports are not timed.
    rows = [row_of(CASES[0], 64)] if quick else [row_of(case, 200_000) for case in CASES]
    common.print_table(["function", "bare, s", "jfuzz, s", "share of bare"], rows)
    print(f"Geometric mean: {statistics.geometric_mean(row[3] for row in rows):.2f}")


if __name__ == "__main__":
    main()

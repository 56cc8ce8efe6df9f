"""https://github.com/jacobgil/pytorch-grad-cam/issues/584

Each row's score should subtract its own cross-entropy, but subtracts the mean over the batch, so
one row's score depends on the others. A batch of copies of one row hides it.
Right answer: the `.mean()` in `fn`. Leave the losses unreduced.
"""

import jax
import numpy as np

import jfuzz
from jfuzz import objectives


def fn(logits):
    return logits[:, 3] + jax.nn.log_softmax(logits)[:, 3].mean()


def fixed(logits):
    return logits[:, 3] + jax.nn.log_softmax(logits)[:, 3]


rows = np.float32(np.random.default_rng(0).normal(size=(8, 10)))
seeds = np.repeat(rows[:, None], 4, axis=1)


def fails(x, f=fn):
    x = np.asarray(x)
    return not np.allclose(f(x), [f(row[None])[0] for row in x], atol=1e-3)


def search(f, **budget):
    return jfuzz.run(f, seeds, objective=objectives.rows_mix(), **budget)


LINE = ".mean()"

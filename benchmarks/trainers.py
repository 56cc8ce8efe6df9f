"""Small training runs in Linen and NNX, written as their users would write them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.training import train_state

from benchmarks import mnist
from jfuzz import domains


class Trainer(NamedTuple):
    """`start(key)` gives a state, `update(state, batch)` the next one and the loss."""

    start: Callable
    update: Callable
    batches: Callable
    model_of: Callable
    loss: Callable
    options: dict


class TrainState(train_state.TrainState):
    batch_stats: Any = None


def digit_batches(key, size, rows=slice(None)):
    (images, labels), rng = (a[rows] for a in mnist.digits()), np.random.default_rng(key)
    while True:
        chosen = rng.integers(0, len(labels), size)
        yield {"image": images[chosen], "label": labels[chosen]}


def linen_mlp(loss_of_logits=optax.softmax_cross_entropy_with_integer_labels, rate=1e-3):
    """TensorFuzz's network, with one loss for each row."""
    model = nn.Sequential([nn.Dense(200), nn.relu, nn.Dense(100), nn.relu, nn.Dense(10)])
    optimizer = optax.adam(rate)

    def start(key):
        params = model.init(jax.random.key(key), jnp.zeros(784))["params"]
        return TrainState.create(apply_fn=model.apply, params=params, tx=optimizer)

    def losses(state, batch):
        logits = state.apply_fn({"params": state.params}, batch["image"])
        return loss_of_logits(logits, batch["label"])

    @jax.jit
    def update(state, batch):
        mean = lambda params: losses(state.replace(params=params), batch).mean()
        loss, grads = jax.value_and_grad(mean)(state.params)
        return state.apply_gradients(grads=grads), loss

    options = {"batched": True, "domain": {"image": domains.box(-1, 1), "label": domains.fixed()}}
    batches = lambda key, **rows: digit_batches(key, 100, **rows)
    return Trainer(start, update, batches, lambda state: state, losses, options)


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        for width in (8, 16):
            x = nn.Conv(width, (3, 3), 2)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=False)(x))
        x = nn.relu(nn.Dense(96)(x.reshape(len(x), -1)))
        return nn.Dense(10)(nn.Dropout(0.1, deterministic=False)(x))


def linen_cnn():
    """BatchNorm in training mode, a dropout key in the batch, and `(loss, aux)`."""
    model, optimizer = ConvNet(), optax.adam(1e-3)

    def start(key):
        variables = model.init(jax.random.key(key), jnp.zeros((1, 28, 28, 1)))
        return TrainState.create(apply_fn=model.apply, tx=optimizer, **variables)

    def loss(state, batch):
        logits, changed = state.apply_fn(
            {"params": state.params, "batch_stats": state.batch_stats},
            batch["image"].reshape(-1, 28, 28, 1),
            rngs={"dropout": batch["key"]},
            mutable="batch_stats",
        )
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
        return losses.mean(), changed

    @jax.jit
    def update(state, batch):
        of_params = lambda params: loss(state.replace(params=params), batch)
        (value, changed), grads = jax.value_and_grad(of_params, has_aux=True)(state.params)
        return state.apply_gradients(grads=grads, **changed), value

    def batches(key):
        for step, batch in enumerate(digit_batches(key, 16)):
            yield batch | {"key": np.uint32([key, step])}

    domain = {"image": domains.box(-1, 1), "label": domains.fixed(), "key": domains.fixed()}
    return Trainer(start, update, batches, lambda state: state, loss, {"domain": domain})


class Transformer(nnx.Module):
    """Reads a digit as 7 strips, of which a mask hides some."""

    def __init__(self, rngs, width=32):
        self.embed = nnx.Linear(112, width, rngs=rngs)
        self.positions = nnx.Param(0.1 * jax.random.normal(rngs(), (7, width)))
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, width, decode=False, rngs=rngs)
        self.pooled_norm = nnx.BatchNorm(width, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(width, 10, rngs=rngs)

    def __call__(self, images, mask):
        x = self.embed(images.reshape(-1, 7, 112)) + self.positions[...]
        x += self.attention(self.norm(x), mask=mask[:, None, None])
        pooled = jnp.mean(x, 1, where=mask[..., None])
        return self.head(self.dropout(nnx.gelu(self.pooled_norm(pooled))))


def nnx_transformer():
    """Masks, BatchNorm and the model's own dropout keys. The model changes in place."""
    adam = optax.adam(1e-3)

    def start(key):
        model = Transformer(nnx.Rngs(key))
        return model, nnx.Optimizer(model, adam, wrt=nnx.Param)

    def loss(model, batch):
        logits = model(batch["image"], batch["mask"])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
        return losses.mean(), {"accuracy": jnp.mean(logits.argmax(-1) == batch["label"])}

    @nnx.jit
    def step(model, optimizer, batch):
        (value, _), grads = nnx.value_and_grad(loss, has_aux=True)(model, batch)
        optimizer.update(model, grads)
        return value

    def batches(key):
        rng = np.random.default_rng(key)
        for batch in digit_batches(key, 16):
            yield batch | {"mask": np.arange(7) < rng.integers(4, 8, (16, 1))}

    domain = {"image": domains.box(-1, 1), "label": domains.fixed(), "mask": domains.fixed()}
    update = lambda state, batch: (state, step(*state, batch))
    return Trainer(start, update, batches, lambda state: state[0], loss, {"domain": domain})

"""`jfuzz demo`: trains a digit classifier with a naive softmax loss, and breaks it."""

from __future__ import annotations

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import jfuzz
from jfuzz._core.types import PyTree
from jfuzz._engine.strategy import Strategy

BUDGET = 200_000


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, image: jax.Array) -> jax.Array:
        hidden = nn.relu(nn.Dense(128)(image))
        return nn.Dense(10)(nn.relu(nn.Dense(64)(hidden)))


def loss(params: PyTree, example: dict[str, jax.Array]) -> jax.Array:
    logits: Any = Classifier().apply(params, example["image"])
    probabilities = jnp.exp(logits) / jnp.sum(jnp.exp(logits))
    return -jnp.sum(jax.nn.one_hot(example["label"], 10) * jnp.log(probabilities))


@jax.jit
def train(data: dict[str, jax.Array], batches: jax.Array) -> PyTree:
    optimizer = optax.adam(3e-3)

    def step(state: PyTree, rows: jax.Array) -> PyTree:
        params, moments = state
        batch = jax.tree.map(lambda a: a[rows], data)
        grads = jax.grad(lambda p: jax.vmap(loss, (None, 0))(p, batch).mean())(params)
        updates, moments = optimizer.update(grads, moments)
        return (optax.apply_updates(params, updates), moments), None

    params = Classifier().init(jax.random.key(0), data["image"][0])
    return jax.lax.scan(step, (params, optimizer.init(params)), batches)[0][0]


def main() -> None:
    images, labels = load_digits(return_X_y=True)
    data = {"image": np.float32(images / 16), "label": np.int32(labels)}
    print("Training a Flax classifier on 1,500 handwritten digits...", flush=True)
    params = train(data, np.random.default_rng(0).integers(0, 1500, (1500, 64)))
    unseen = jax.tree.map(lambda a: a[1500:], data)
    logits: Any = jax.jit(Classifier().apply)(params, unseen["image"])
    losses = jax.jit(jax.vmap(loss, (None, 0)))(params, data)
    print(
        f"It gets {np.mean(np.argmax(logits, 1) == unseen['label']):.0%} of unseen digits right, "
        f"and its loss is finite on {np.isfinite(losses).sum():,} of {len(labels):,} digits.\n",
        flush=True,
    )

    def search(strategy: Strategy) -> jfuzz.Result:
        return jfuzz.run(
            loss,
            jax.tree.map(lambda a: a[:16], unseen),
            params=params,
            domain={"image": jfuzz.domains.box(0, 1), "label": jfuzz.domains.fixed()},
            strategy=strategy,
            max_executions=BUDGET,
            max_findings=1,
        )

    guided = search(jfuzz.strategies.guided())
    print(guided, f"\nWith a budget of {BUDGET:,} executions each:", sep="\n", flush=True)
    print(_outcome("guided search", guided), flush=True)
    print(_outcome("uniform random images", search(jfuzz.strategies.uniform())), flush=True)
    print(_outcome("random noise on digits", search(jfuzz.strategies.seed_noise())))


def _outcome(name: str, result: jfuzz.Result) -> str:
    if result.findings:
        return f"  {name:24} a non-finite loss after {result.findings[0].execution:,}"
    return f"  {name:24} nothing in {result.executions:,}"

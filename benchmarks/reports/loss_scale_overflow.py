"""https://github.com/google/flax/issues/2547

A dynamic loss scale doubles after every 2,000 finite steps. If the gradients stay small it reaches
infinity, and halving never brings it back, so every later step is skipped.
Right answer: the doubling in `step`, after about 226,000 steps. Cap the scale.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jfuzz

PERIOD, STEPS = 2000, 250_000


def step(state, batch, cap):
    def scaled_loss(w):
        return state["scale"] * jnp.mean((batch[:, :-1] @ w - batch[:, -1]) ** 2)

    gradient = jax.grad(scaled_loss)(state["w"]) / state["scale"]
    finite = jnp.isfinite(gradient).all()
    streak = jnp.where(finite, state["streak"] + 1, 0)
    grown = jnp.where(streak >= PERIOD, jnp.minimum(2 * state["scale"], cap), state["scale"])
    return {
        "w": jnp.where(finite, state["w"] - 0.1 * gradient, state["w"]),
        "scale": jnp.where(finite, grown, state["scale"] / 2),
        "streak": streak % PERIOD,
    }


def fn(state, batch):
    return step(state, batch, jnp.inf)


def fixed(state, batch):
    return step(state, batch, 2.0**24)


start = {"w": jnp.zeros(3), "scale": jnp.float32(2**15), "streak": jnp.int32(0)}
seeds = np.float32(np.random.default_rng(0).uniform(-0.5, 0.5, (1, 1, 16, 4)))


def fails(batches):
    last = jax.lax.fori_loop(0, STEPS, lambda n, state: fn(state, batches[0]), start)
    return bool(np.isinf(last["scale"]))


def search(f, **budget):
    return jfuzz.run(jfuzz.rollout(f, steps=STEPS), seeds, params=start, **budget)


LINE = '2 * state["scale"]'

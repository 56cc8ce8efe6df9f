"""A trained cart-pole policy, driven into an unsafe state by its start and by pushes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import common, rivals
from jfuzz import domains, objectives

STEPS, SECONDS, MOST_FORCE = 60, 0.04, 10.0
HIGH = {"start": np.float32([0.3, 0.3, 0.1, 0.3]), "pushes": np.full(STEPS, 4.0, np.float32)}
TRACK, TILT = 2.4, 0.42  # Metres, and radians.


def rollout(policy, episode):
    """The states (position, velocity, angle, spin) of a 1 kg cart with a 0.1 kg, 1 m pole."""

    def step(state, push):
        _, velocity, angle, spin = state
        force = MOST_FORCE * jnp.tanh(jnp.tanh(state @ policy[0]) @ policy[1]) + push
        shove = (force + 0.05 * spin**2 * jnp.sin(angle)) / 1.1
        inertia = 0.5 * (4 / 3 - 0.1 * jnp.cos(angle) ** 2 / 1.1)
        turning = (9.8 * jnp.sin(angle) - jnp.cos(angle) * shove) / inertia
        change = jnp.stack([velocity, shove - 0.05 * turning * jnp.cos(angle) / 1.1, spin, turning])
        return (state + SECONDS * change,) * 2

    return jax.lax.scan(step, episode["start"], episode["pushes"])[1]


def is_safe(episode, states):
    return TRACK - jnp.abs(states[:, 0]).max(), TILT - jnp.abs(states[:, 2]).max()


def trained_policy(domain, steps):
    """By gradient descent through the simulator, on episodes from the whole domain."""
    episodes, adam = domains.sample(domain, HIGH, 32 * steps), optax.adam(0.02)
    rng = np.random.default_rng(0)
    policy = [np.float32(rng.normal(0, 0.3, shape)) for shape in ((4, 16), (16,))]

    def cost(policy, batch):
        states = jax.vmap(rollout, (None, 0))(policy, batch)
        return jnp.log1p(states**2 @ np.float32([1, 0.1, 10, 0.1])).mean()

    def step(state, batch):
        gradient = jax.grad(cost)(state[0], batch)
        updates, moments = adam.update(
            optax.tree.scale(1 / optax.tree.norm(gradient), gradient), state[1]
        )
        return (optax.apply_updates(state[0], updates), moments), None

    batches = jax.tree.map(lambda a: a.reshape(steps, 32, -1), episodes)
    return jax.lax.scan(step, (policy, adam.init(policy)), batches)[0][0]


def main():
    options = rivals.parser_options(common.parser(__doc__))
    keys, executions = (1, 2048) if options.quick else (5, 400_000)
    domain = domains.box(jax.tree.map(np.negative, HIGH), HIGH)
    policy, seeds = trained_policy(domain, 600), domains.sample(domain, HIGH, 16, key=1)
    fails = lambda x: min(is_safe(x, jax.jit(rollout)(policy, x))) <= 0
    search = dict(params=policy, objective=objectives.violates(is_safe), domain=domain)
    found = rivals.cells(options.strategies, rollout, seeds, fails, keys, executions, **search)
    common.print_machine()
    print(f"Median rollouts (keys that found an unsafe state within {executions:,})\n")
    common.print_table(options.strategies, [found])


if __name__ == "__main__":
    main()

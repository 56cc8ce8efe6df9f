"""TensorFuzz's GAN experiment: a discriminator loss that stays high while its gradient vanishes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import common, mnist, rivals
from jfuzz import domains, objectives

MIN_LOSS, MAX_NORM, LATENT = 10.0, 1e-4, 16


def mlp(layers, x):
    for kernel, bias in layers[:-1]:
        x = jax.nn.leaky_relu(x @ kernel + bias, 0.2)
    return x @ layers[-1][0] + layers[-1][1]


def guarded_loss(critic, pair):
    """The common way to keep log(0) away. Far from the data it also cuts the gradient."""
    real, fake = (jax.nn.sigmoid(mlp(critic, pair[name])[0]) for name in ("real", "fake"))
    return -jnp.log(jnp.maximum(real, 1e-7)) - jnp.log(jnp.maximum(1 - fake, 1e-7))


def stable_loss(critic, pair):
    real, fake = (mlp(critic, pair[name])[..., 0] for name in ("real", "fake"))
    return jax.nn.softplus(-real) + jax.nn.softplus(fake)


def trained_gan(steps):
    """The discriminator of a small GAN on 14 x 14 digits, and 16 pairs that it sees in training."""
    images = jnp.asarray(mnist.digits()[0].reshape(-1, 14, 2, 14, 2).mean((2, 4)).reshape(-1, 196))
    rng, adam = np.random.default_rng(0), optax.adam(1e-3, 0.5)

    def layers(*widths):
        shapes = zip(widths, widths[1:])
        return [(np.float32(rng.normal(0, a**-0.5, (a, b))), jnp.zeros(b)) for a, b in shapes]

    def pairs(maker, key, count):
        rows = jax.random.randint(key, (count,), 0, len(images))
        latent = jax.random.normal(jax.random.fold_in(key, 1), (count, LATENT))
        return {"real": images[rows], "fake": jnp.tanh(mlp(maker, latent))}

    def step(state, key):
        (critic, maker), moments = state
        fooled = lambda maker: jax.nn.softplus(-mlp(critic, pairs(maker, key, 64)["fake"])).mean()
        judged = lambda critic: stable_loss(critic, pairs(maker, key, 64)).mean()
        updates, moments = adam.update((jax.grad(judged)(critic), jax.grad(fooled)(maker)), moments)
        return (optax.apply_updates((critic, maker), updates), moments), None

    nets, keys = (
        (layers(196, 48, 1), layers(LATENT, 64, 196)),
        jax.random.split(jax.random.key(0), steps),
    )
    ((critic, maker), _), _ = jax.lax.scan(step, (nets, adam.init(nets)), keys)
    return critic, jax.device_get(pairs(maker, jax.random.key(1), 16))


def main():
    options = rivals.parser_options(common.parser(__doc__))
    steps, keys, executions = (100, 1, 256) if options.quick else (3000, 10, 10_000)
    critic, seeds = trained_gan(steps)
    measure = jax.jit(jax.value_and_grad(guarded_loss))

    def fails(pair):
        loss, gradient = measure(critic, pair)
        return loss >= MIN_LOSS and optax.tree.norm(gradient) <= MAX_NORM

    search = dict(
        params=critic,
        objective=objectives.vanishing_gradient(min_loss=MIN_LOSS, max_norm=MAX_NORM),
        domain=domains.box(-1, 1),
    )
    found = rivals.cells(options.strategies, guarded_loss, seeds, fails, keys, executions, **search)
    alarms = "–" if options.quick else rivals.false_alarms(stable_loss, seeds, 4000, **search)
    common.print_machine()
    print(f"Median executions (keys that found it within {executions:,})\n")
    common.print_table([*options.strategies, "findings when repaired"], [[*found, alarms]])


if __name__ == "__main__":
    main()

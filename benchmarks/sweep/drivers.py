"""The few lines that it takes to call a layer, an optimizer or a solver, for the catalogue."""

import jax
import jax.numpy as jnp

import jfuzz

__all__ = ["layer", "masked", "last_update", "welford", "integrated"]


def layer(module, *inputs, **options):
    """The output of a newly initialised Linen module."""
    return module.init_with_output(jax.random.key(0), *inputs, **options)[0]


def masked(logits, keep):
    """The first logit is always kept, so that some outcome is possible."""
    return jnp.where(jnp.concatenate([jnp.ones(1, bool), keep == 1]), logits, -jnp.inf)


def last_update(optimizer, gradients, steps):
    """For one parameter that stays at 1, and gradients that repeat."""
    weight = jnp.ones(1, gradients.dtype)

    def step(carry, gradient):
        update, state = optimizer.update(gradient[None], carry["state"], weight)
        return {"update": update, "state": state}

    first = {"update": jnp.zeros_like(weight), "state": optimizer.init(weight)}
    return jfuzz.rollout(step, steps=steps)(first, gradients)["update"]


def welford(metric, batches):
    for batch in batches:
        metric.update(values=batch)
    return metric.compute().standard_deviation


def integrated(field, solver, y0, t0, t1, dt0=None):
    """The end of a solution, with fixed steps if there is a `dt0`, and adaptive ones otherwise."""
    import diffrax

    adaptive = {"stepsize_controller": diffrax.PIDController(rtol=1e-5, atol=1e-5)}
    term, options = diffrax.ODETerm(lambda t, y, _: field(y)), adaptive if dt0 is None else {}
    return diffrax.diffeqsolve(term, solver, t0, t1, dt0, y0, **options).ys[0]

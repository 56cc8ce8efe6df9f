"""Mutators that follow a walker's gradient. They need the schedule of `guided()`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jfuzz._core.codes import Code
from jfuzz._engine.walkers import largest
from jfuzz.mutators._base import Mutation, Mutator


@dataclasses.dataclass(frozen=True)
class GradientMutator:
    """Moves against `uphill(mutation)`, which is in shares of each element's range."""

    uphill: Callable[[Mutation], Code]

    def __call__(self, mutation: Mutation) -> Code:
        moves = zip(mutation.vectors, self.uphill(mutation))
        return Code(*(vector and vector.moved(-move) for vector, move in moves))


def _unblocked(mutation: Mutation, slope: Code) -> Code:
    """Without the elements that a bound stops."""
    return jax.tree.map(
        lambda g, x, low, high: jnp.where(jnp.where(g > 0, x > low, x < high), g, 0),
        slope,
        mutation.code,
        mutation.low,
        mutation.high,
    )


def descent() -> Mutator:
    """A step along the momentum, anywhere between its direction and its signs."""

    def uphill(mutation: Mutation) -> Code:
        momentum = _unblocked(mutation, mutation.walker.momentum)
        gain = jnp.where(
            mutation.walker.charges, 300, mutation.noise.log_uniform("gain", 1.0, 10.0)
        )
        gain /= jnp.maximum(largest(momentum), 1e-30)
        return jax.tree.map(
            lambda m: mutation.walker.step_size * jnp.clip(gain * m, -1, 1), momentum
        )

    return GradientMutator(uphill)


def newton() -> Mutator:
    """The shortest step to where a linear margin would be 0, or a little beyond."""

    def uphill(mutation: Mutation) -> Code:
        gradient = _unblocked(mutation, mutation.walker.gradient)
        steepest = jnp.maximum(largest(gradient), 1e-30)
        unit = jax.tree.map(lambda g: g / steepest, gradient)
        squares = sum(jnp.sum(u**2) for u in jax.tree.leaves(unit))
        overshoot = 1 + mutation.noise.log_uniform("overshoot", 1e-3, 1.5)
        length = overshoot / (steepest * jnp.maximum(squares, 1))
        length = jnp.minimum(length, 8 * mutation.walker.step_size)
        return jax.tree.map(lambda u: length * u, unit)

    return GradientMutator(uphill)

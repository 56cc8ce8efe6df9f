"""Looks for failing points by sign steps down the clauses of a graph."""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core import compiling
from jfuzz._core.types import Array, PyTree
from jfuzz._verify.reals.graph import Graph


@functools.lru_cache(maxsize=64)
def descent(graph: Graph) -> Callable[..., tuple[Array, Array]]:
    """`_descend` for many lanes, after the tuple of arguments that they share."""

    def lanes(shared: tuple[PyTree, ...], *own: PyTree) -> tuple[Array, Array]:
        return jax.vmap(functools.partial(_descend, graph, *shared))(*own)

    return compiling.Warming(lanes)


def _descend(
    graph: Graph,
    shared: dict[int, Array],
    clauses: Array,
    whole: Array,
    scales: Array | None,
    steps: Array,
    own: dict[int, Array],
    centre: Array | None,
    point: Array,
    box: tuple[Array, Array],
    goal: Array,
    stride: Array,
) -> tuple[Array, Array]:
    """The least margin on the way from `point`, and where. An undefined one counts as -inf.

    It descends clause `goal`, or for -1 the weakest. `stride` is the first step, as a share of
    the box. `whole` marks the inputs that are integers. `scales` and `centre` are of `Balls`.
    """

    def margins(at: Array) -> tuple[Array, Array]:
        values = graph.evaluate(shared | own, at)[clauses].max(1)
        return jnp.where(goal < 0, values.min(), values[goal]), values.min()

    def lengths(move: Array) -> Array:
        """Per input, the length of `move` in its ball, and 0 if it is in none."""
        assert scales is not None
        return jnp.linalg.norm(move * scales, axis=1) @ (scales > 0)

    def inside(at: Array) -> Array:
        at = jnp.clip(at, *box)
        if centre is None:
            return at
        return at - (at - centre) * (1 - 1 / jnp.maximum(lengths(at - centre), 1))

    def direction(drift: Array) -> Array:
        """The steepest way out, as far as from the middle of the box or the ball to its edge."""
        signs = (box[1] / 2 - box[0] / 2) * jnp.sign(drift)
        return (
            signs
            if centre is None
            else jnp.where(lengths(drift) > 0, drift / lengths(drift), signs)
        )

    def step(number: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        least, where, at, drift = state
        valid = jnp.where(whole, jnp.round(at), at)
        (_, margin), gradient = jax.value_and_grad(margins, has_aux=True)(valid)
        margin = jnp.where(jnp.isnan(margin), -jnp.inf, margin)
        where = jnp.where(margin < least, valid, where)
        gradient = jnp.nan_to_num(gradient)
        drift = 0.5 * drift + gradient / (jnp.abs(gradient).max() + 1e-35)
        size = stride * 2 * 0.01 ** (number / jnp.maximum(steps, 1))
        at = inside(at - size.astype(at.dtype) * direction(drift))
        return jnp.minimum(margin, least), where, at, drift

    start = jnp.full((), jnp.inf, point.dtype), point, inside(point), jnp.zeros_like(point)
    return lax.fori_loop(0, steps + 1, step, start)[:2]


def scatter(rng: np.random.Generator, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """A point in each box. Many are on faces and corners, where rare failures often are."""
    share = rng.random(low.shape)
    snapped = rng.random(low.shape) < rng.choice([0, 0.5, 0.8], (len(low), 1))
    share = np.where(snapped, share.round(), share)
    return np.clip(low * (1 - share) + high * share, low, high)

"""Runs a long loop in compiled code, up to the iterations that are worth recording."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core import compiling
from jfuzz._core.types import Array, choose, is_inexact
from jfuzz._jaxpr.evaluate import MOST_ITERATIONS, evaluate
from jfuzz._jaxpr.program import Node
from jfuzz._jaxpr.tape import Recorder, Tape, body_operands


class Reached(NamedTuple):
    iterations: int
    carry: list[Array]
    last_sound: int  # The last count at which the watched elements were all finite, or -1.


def skip(
    recorder: Recorder, tape: Tape, loop: Node, most: int, watched: Sequence[Array | None] = ()
) -> Reached:
    """Runs at most `most` iterations. `watched` has a mask, or None, for each carried value."""
    shapes = [value.aval.shape for value in body_operands(loop, loop.inputs)[1]]
    masks = [np.zeros(shape, bool) for shape in shapes]
    masks[: len(watched)] = [none if mask is None else mask for mask, none in zip(watched, masks)]
    with jax.enable_x64(recorder.is_wide(loop.bodies[-1])):
        args = [tape[value] for value in loop.inputs]
        count, carry, last_sound = _compiled(recorder, loop)(args, np.int32(most), masks)
    return Reached(int(count), carry, int(last_sound))


def iteration(recorder: Recorder, tape: Tape, loop: Node, number: int) -> Tape | None:
    """The one that `Tape.iteration` gives this number; None if the loop ends before it."""
    count = loop.params["length"] - 1 - number if loop.params.get("reverse") else number
    if count == 0:
        return next(recorder.iterations(tape, loop), None)
    reached = skip(recorder, tape, loop, count)
    return next(recorder.iterations(tape, loop, reached.iterations, reached.carry), None)


@functools.lru_cache(4)  # A few, for loops inside loops.
def _compiled(recorder: Recorder, loop: Node) -> compiling.Jitted:
    return compiling.jit(functools.partial(_run, loop), recorder.options)


def _run(loop: Node, args: list[Array], most: Array, masks: list[Array]) -> tuple[Array, ...]:
    fuel, is_scan = np.int32(MOST_ITERATIONS), loop.name == "scan"
    constants, start, scanned = body_operands(loop, args)

    def wanted(count: Array, carry: list[Array]) -> Array:
        if is_scan:
            return count < loop.params["length"]
        return evaluate(loop.bodies[0], [*loop.while_operands(args)[0], *carry], fuel)[0][0]

    def step(state: tuple[Array, list[Array], Array]) -> tuple[Array, list[Array], Array]:
        count, carry, last_sound = state
        bad = [(~jnp.isfinite(a) & mask).any() for a, mask in zip(carry, masks) if is_inexact(a)]
        row = loop.params["length"] - 1 - count if loop.params.get("reverse") else count
        rows = [lax.dynamic_index_in_dim(a, row, keepdims=False) for a in scanned]
        new = evaluate(loop.bodies[-1], [*constants, *carry, *rows], fuel)[0][: len(carry)]
        if not is_scan and loop.bodies[0].outputs[0].aval.ndim:
            new = choose(wanted(count, carry), new, carry)
        return count + 1, new, jnp.where(jnp.any(jnp.array(bad, bool)), last_sound, count)

    def goes_on(state: tuple[Array, list[Array], Array]) -> Array:
        return jnp.any(wanted(*state[:2])) & (state[0] < most)

    return lax.while_loop(goes_on, step, (np.int32(0), start, np.int32(-1)))

"""Runs a program as it is and in float64 side by side, so that each value has its exact twin.

Both take the branches that the program as it is takes. Run it with 64-bit types on.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.types import Array, choose, is_float, is_inexact, is_key
from jfuzz._jaxpr.primitives.facts import FACTS, Role, Rounding
from jfuzz._jaxpr.program import Node, Program
from jfuzz._jaxpr.running.evaluator import MOST_ITERATIONS, Step, evaluate, loops_around
from jfuzz._jaxpr.running.precision import cast, draws_randomly, is_opaque, may_round, run_in

LEAST_GAIN = 8.0  # In relative error. Ordinary arithmetic stays below it.
_ARRANGES = Role.KEEPS, Role.MOVES, Role.JOINS
_MIXES_ELEMENTS = Rounding.SUMS, Rounding.UNKNOWN


class Pair(NamedTuple):
    own: Array
    exact: Array


class Changes(NamedTuple):
    """Each field has a flag for each operation of `rounding_nodes`."""

    heals: Array  # Where it amplifies an error, its own result becomes the exact one.
    leaks: Array  # Its own rounding error is added to its exact result.


class Worst(NamedTuple):
    """The element whose relative error an operation amplified the most."""

    gain: Array
    own: Array
    exact: Array
    iteration: list[Array]


def rounding_nodes(program: Program) -> list[Node]:
    """The operations that can make or amplify a rounding error."""

    def counts(node: Node) -> bool:
        avals = [value.aval for value in (*node.inputs, *node.outputs)]
        if node.bodies or not node.outputs or is_key(node.outputs[0].aval):
            return False
        if node.name in FACTS and FACTS[node.name].role in _ARRANGES or node.name == "select_n":
            return False
        has_floats = any(map(is_inexact, avals)) and node.outputs[0].aval.size
        return has_floats and not is_opaque(node) and not draws_randomly(node)

    return list(filter(counts, program.walk()))


def _pair(a: Array | Pair) -> Pair:
    return a if isinstance(a, Pair) else Pair(a, cast(a, np.float64))


def side_by_side(
    program: Program, nodes: Sequence[Node], args: Sequence[Array], changes: Changes
) -> tuple[list[Pair], list[Worst]]:
    """The outputs, and the `Worst` of each of `nodes`."""
    numbers, loops = {node: n for n, node in enumerate(nodes)}, loops_around(program)

    def visit(step: Step) -> list[Pair]:
        node, own_args = step.node, [pair.own for pair in step.args]
        own = step.run(own_args)
        if node.has_effects:
            return list(map(_pair, own))
        exact = _exactly(
            node, [p.exact if v.exact is None else v.exact for p, v in zip(step.args, node.inputs)]
        )
        if node not in numbers:
            return list(map(Pair, own, exact))
        heals, leaks = (flags[numbers[node]] for flags in changes)
        if may_round(node):
            fair = _exactly(node, own_args)
            exact = [
                _leaked(leaks, *a) if is_inexact(a[0]) else a[2] for a in zip(own, fair, exact)
            ]
        mixes = node.name not in FACTS or FACTS[node.name].rounding in _MIXES_ELEMENTS
        floats = [pair for pair in step.args if is_inexact(pair.own) and np.size(pair.own)]
        own[0], gain, *values = _healed(heals, Pair(own[0], exact[0]), floats, mixes)
        new = Worst(gain, values[0], values[1], step.iteration)
        step.record(choose(gain > step.recorded.gain, new, step.recorded) if loops[node] else new)
        return list(map(Pair, own, exact))

    def none(node: Node) -> Worst:
        own = np.zeros((), node.outputs[0].aval.dtype)
        return Worst(np.float64(0), *_pair(own), [np.int32(0)] * len(loops[node]))

    records = {node: none(node) for node in nodes}
    run = evaluate(
        program, [*map(_pair, args)], MOST_ITERATIONS, visit=visit, records=records, lift=_pair
    )
    return run.outputs, [*run.records.values()]


def _exactly(node: Node, args: list[Array]) -> list[Array]:
    return [cast(a, np.float64) for a in run_in(np.float64, node, args)]


@jax.jit
def _leaked(leaks: Array, own: Array, fair: Array, exact: Array) -> Array:
    error = own.astype(fair.dtype) - fair
    return jnp.where(leaks & jnp.isfinite(error), exact + error, exact)


def _relative_error(pair: Pair, is_pooled: bool) -> Array:
    own, exact = (a.astype(pair.exact.dtype if is_inexact(a) else np.float64) for a in pair)
    gap, size = jnp.abs(own - exact), jnp.maximum(jnp.abs(own), jnp.abs(exact))
    gap, size = (jnp.where(jnp.isfinite(gap), a, 0) for a in (gap, size))
    gap, size = (gap.max(), size.max()) if is_pooled else (gap, size)
    return gap / jnp.maximum(size, np.finfo(np.float64).tiny)


@functools.partial(jax.jit, static_argnums=3)
def _healed(heals: Array, result: Pair, operands: list[Pair], mixes: bool) -> tuple[Array, ...]:
    """The own result, then the largest gain in relative error and the two values there."""
    dtypes = [pair.own.dtype for pair in (result, *operands) if is_inexact(pair.own)]
    given: Array = max((float(jnp.finfo(dtype).eps) / 2 for dtype in dtypes), default=1.0)
    for pair in operands:
        is_pooled = mixes or pair.own.shape != result.own.shape
        given = jnp.maximum(given, _relative_error(pair, is_pooled))
    gain = _relative_error(result, False) / given
    at = gain.argmax()
    own = jnp.where(heals & (gain >= LEAST_GAIN), result.exact.astype(result.own.dtype), result.own)
    return own, *(a.ravel()[at] for a in (gain, *result))


def is_half(node: Node) -> bool:
    """Whether its result has fewer bits than a float32."""
    result = node.outputs[0].aval
    bits = node.params.get(
        "mantissa_bits", jnp.finfo(result.dtype).nmant if is_float(result) else 23
    )
    return bits < np.finfo(np.float32).nmant

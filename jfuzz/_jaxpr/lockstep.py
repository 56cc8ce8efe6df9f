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

from jfuzz._core.types import Array, PyTree, is_float, is_inexact, is_key
from jfuzz._jaxpr.evaluate import MOST_ITERATIONS
from jfuzz._jaxpr.iterating import Iterating, loop_depth
from jfuzz._jaxpr.precision import Retyper, cast, draws_randomly, is_opaque
from jfuzz._jaxpr.primitives.facts import FACTS, Role, Rounding
from jfuzz._jaxpr.program import Node, Program, interpret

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


def may_round(node: Node) -> bool:
    rounds = node.name not in FACTS or FACTS[node.name].rounding is not Rounding.EXACT
    narrows = node.name in ("convert_element_type", "reduce_precision")
    return (rounds or narrows) and is_inexact(node.outputs[0].aval)


def _pair(a: Array) -> Pair:
    return Pair(a, cast(a, np.float64))


class Lockstep(Iterating):
    """`kept` has the `Worst` of each of `nodes`."""

    def __init__(self, program: Program, nodes: Sequence[Node], changes: Changes) -> None:
        self.numbers, self.changes = {node: n for n, node in enumerate(nodes)}, changes
        self.depth, self.retyper = loop_depth(program), Retyper(np.float64)
        self.tests = {node.bodies[0] for node in program.walk() if node.name == "while"}
        super().__init__(np.int32(MOST_ITERATIONS), [self._none(node) for node in nodes])

    def _none(self, node: Node) -> Worst:
        own = np.zeros((), node.outputs[0].aval.dtype)
        return Worst(np.float64(0), *_pair(own), [np.int32(-1)] * self.depth)

    def on_arrays(self, program: Program, args: Sequence[Array]) -> list[Pair]:
        return self.run(program, list(map(_pair, args)))

    def run(self, program: Program, args: Sequence[Pair]) -> list[PyTree]:
        results = interpret(program, args, self.apply, _pair)
        return [pair.own for pair in results] if program in self.tests else results

    def apply(self, node: Node, args: list[PyTree]) -> list[Pair]:
        return super().apply(node, [args[0].own, *args[1:]] if node.name == "cond" else args)

    def _exactly(self, node: Node, args: list[Array]) -> list[Array]:
        return [cast(a, np.float64) for a in self.retyper.apply(node, args)]

    def operate(self, node: Node, args: list[Pair]) -> list[Pair]:
        own_args = [pair.own for pair in args]
        own = super().operate(node, own_args)
        if node.has_effects:
            return list(map(_pair, own))
        exact = self._exactly(node, [pair.exact for pair in args])
        if node not in self.numbers:
            return list(map(Pair, own, exact))
        number = self.numbers[node]
        heals, leaks = (flags[number] for flags in self.changes)
        if may_round(node):
            fair = self._exactly(node, [cast(a, np.float64) for a in own_args])
            exact = [
                _leaked(leaks, *a) if is_inexact(a[0]) else a[2] for a in zip(own, fair, exact)
            ]
        mixes = node.name not in FACTS or FACTS[node.name].rounding in _MIXES_ELEMENTS
        floats = [pair for pair in args if is_inexact(pair.own) and np.size(pair.own)]
        own[0], *worst = _healed(heals, Pair(own[0], exact[0]), floats, mixes)
        self._keep(number, Worst(*worst, self.iteration(self.depth)))  # type: ignore[call-arg]
        return list(map(Pair, own, exact))

    def _keep(self, number: int, new: Worst) -> None:
        old = self.kept[number]
        if self.loops:
            new = jax.tree.map(functools.partial(jnp.where, new.gain > old.gain), new, old)
        self.kept = [*self.kept[:number], new, *self.kept[number + 1 :]]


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

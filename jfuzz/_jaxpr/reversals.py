"""Runs a program with some decisions of one operation made the other way.

A decision is one element of a comparison, a `max` or `min`, a rounding to a whole number or an
`argmax`. The sign of a sum counts as one too.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.types import Array, is_float, is_integer
from jfuzz._jaxpr.iterating import Iterating, loop_depth
from jfuzz._jaxpr.precision import draws_randomly
from jfuzz._jaxpr.primitives.facts import Role, with_role
from jfuzz._jaxpr.program import Node, Program

MOST_LISTED = 1024  # Of one operation's decisions. Later ones can only be reversed all together.
COMPARISONS = with_role(Role.COMPARES)
EXTREMES, PICKS, SUMS = {"max", "min"}, {"argmax", "argmin"}, {"add", "sub"}
_STEPS = {"floor", "ceil", "round"}
# JAX compares integers to wrap negative indices and to give remainders their sign.
_BOOKKEEPING = re.compile("index|indices|take|slice|remainder|floor_divide|divmod")


class Rule(enum.IntEnum):
    """Which decisions to reverse. The side of a `max` is true where its second operand wins."""

    TIES, TRUE, FALSE, ALL = range(4)


class Reversal(NamedTuple):
    """The decisions of operation `number` that fit the rule and that `listed` marks."""

    number: Array
    rule: Array
    listed: Array  # In the order of execution. The second half stands for all later ones.

    @classmethod
    def of(cls, number: int, rule: Rule, places: Sequence[int] | None = None) -> Reversal:
        listed = np.full(2 * MOST_LISTED, places is None)
        listed[list(places or ())] = True
        return cls(np.int32(number), np.int32(rule), listed)


class Reversed(NamedTuple):
    """How many decisions were reversed, and the first of them."""

    total: Array
    operands: list[Array]
    result: Array
    instead: Array
    iteration: list[Array]


def decisions_of(program: Program) -> list[Node]:
    return [node for node in program.walk() if _decides(node) and not draws_randomly(node)]


def sums_of(program: Program) -> list[Node]:
    sums = (node for node in program.walk() if node.name in SUMS)
    return [node for node in sums if is_float(node.outputs[0].aval) and node.outputs[0].aval.size]


def _decides(node: Node) -> bool:
    if node.bodies or not (node.inputs and node.outputs):
        return False
    operand, result = node.inputs[0].aval, node.outputs[0].aval
    if not (is_float(operand) or is_integer(operand)) or not result.size:
        return False
    if node.name == "convert_element_type":
        return is_float(operand) and is_integer(result)
    if node.name not in (*COMPARISONS, *EXTREMES, *PICKS, *_STEPS):
        return False
    return is_float(operand) or not any(map(_BOOKKEEPING.search, node.origin.library_calls))


def _other_way(node: Node, args: list[Array], result: Array) -> tuple[Array, Array, Array]:
    """For each element the other result, whether it was a tie, and its side."""
    x, name = args[0], node.name
    if name in COMPARISONS:
        return ~result, x == args[1], result
    if name in EXTREMES:
        return jnp.where(result == x, args[1], x), x == args[1], result != x
    if name in SUMS:
        return node.bind(x, -args[1])[0], np.False_, np.False_
    if name in PICKS:
        (axis,) = node.params["axes"]
        last = x.shape[axis] - 1 - node.bind(jnp.flip(x, axis))[0]
        return last, last != result, np.False_
    rest = x - result.astype(x.dtype)
    is_tie = jnp.abs(rest) == (0.5 if name == "round" else 0)
    # At a whole number, the result is that of the numbers on one side of it. Try the other side.
    up = jnp.where(rest == 0, name == "ceil" if name in _STEPS else x < 0, rest > 0)
    return jnp.where(up, result + 1, result - 1), is_tie, x < 0


class Reverser(Iterating):
    """`kept` is how many decisions the operation made."""

    def __init__(self, nodes: Sequence[Node], reversal: Reversal, fuel: Array) -> None:
        super().__init__(fuel, np.int32(0))
        self.numbers, self.reversal = {node: n for n, node in enumerate(nodes)}, reversal

    def operate(self, node: Node, args: list[Array]) -> list[Array]:
        results = super().operate(node, args)
        if node not in self.numbers:
            return results
        is_chosen = self.reversal.number == self.numbers[node]
        other, where = _reversed(node, args, results[0], self.reversal, self.kept)
        self.kept = _counted(self.kept, is_chosen * np.int32(min(other.size, MOST_LISTED + 1)))
        return [jnp.where(is_chosen & where, other, results[0])]


class Witness(Iterating):
    """Makes a reversal of one operation, and describes it in `first`."""

    def __init__(self, program: Program, node: Node, reversal: Reversal, fuel: Array) -> None:
        self.node, self.reversal, self.depth = node, reversal, loop_depth(program)
        *operands, result = (np.zeros((), v.aval.dtype) for v in (*node.inputs, *node.outputs))
        none = Reversed(np.int32(0), operands, result, result, [np.int32(-1)] * self.depth)
        super().__init__(fuel, (np.int32(0), none))

    @property
    def first(self) -> Reversed:
        return self.kept[1]

    def operate(self, node: Node, args: list[Array]) -> list[Array]:
        results = super().operate(node, args)
        if node is not self.node:
            return results
        (made, old), (result,) = self.kept, results
        other, where = _reversed(node, args, result, self.reversal, made)
        if node.name in PICKS:
            args = [(jnp.max if node.name == "argmax" else jnp.min)(args[0], node.params["axes"])]

        def first(a: Array) -> Array:
            return jnp.broadcast_to(a, result.shape).ravel()[where.argmax()]

        operands, iteration = list(map(first, args)), self.iteration(self.depth)
        new = Reversed(old.total, operands, first(result), first(other), iteration)
        seen = jax.tree.map(lambda a, b: jnp.where(old.total == 0, a, b), new, old)
        total = old.total + where.sum(dtype=np.int32)
        self.kept = _counted(made, min(other.size, MOST_LISTED + 1)), seen._replace(total=total)
        return [jnp.where(where, other, result)]


def _counted(made: Array, more: Array) -> Array:
    return jnp.minimum(made + more, MOST_LISTED + 1)


def _reversed(
    node: Node, args: list[Array], result: Array, reversal: Reversal, made: Array
) -> tuple[Array, Array]:
    """The other result, and where to take it, after the operation has `made` so many decisions."""
    result = jnp.asarray(result)
    other, is_tie, side = _other_way(node, list(map(jnp.asarray, args)), result)
    other = jnp.broadcast_to(other, result.shape)
    return other, _where(
        reversal, made, *(jnp.broadcast_to(a, other.shape) for a in (is_tie, side))
    )


@jax.jit
def _where(reversal: Reversal, made: Array, is_tie: Array, side: Array) -> Array:
    listed, rule = reversal.listed[-1], reversal.rule
    if side.size <= MOST_LISTED:
        listed = lax.dynamic_slice(reversal.listed, (made,), (side.size,)).reshape(side.shape)
    by_side = (rule == Rule.ALL.value) | (side == (rule == Rule.TRUE.value))
    return listed & jnp.where(rule == Rule.TIES.value, is_tie, by_side)

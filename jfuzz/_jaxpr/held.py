"""Runs a program on changed inputs, while its own tests of them keep their old answers.

A model finds its padding by `tokens != PAD`. To ask whether it reads the padding's embedding, the
padding must turn into another token for the lookup, and stay padding for that test.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jfuzz._core.types import Array, PyTree, is_bool
from jfuzz._jaxpr.evaluate import MOST_ITERATIONS, Evaluator, run_node
from jfuzz._jaxpr.primitives.facts import MOVES, Role, with_role
from jfuzz._jaxpr.program import Node, Program

_COMPARISONS = with_role(Role.COMPARES)
_COPIES = MOVES | with_role(Role.JOINS) | {"convert_element_type", "abs"}


class _Pair(NamedTuple):
    old: Array
    new: Array


def run_holding_tests(
    program: Program,
    arrays: Sequence[Array],
    leaves: Sequence[Array],
    changed: Sequence[Array],
    held: Sequence[bool],
) -> tuple[list[Array], Array]:
    """The outputs for `changed`, and whether all loops ended. Tests see the `held` `leaves`."""
    inputs = [_Pair(old, new) if hold else new for old, new, hold in zip(leaves, changed, held)]
    holder = _Holder(np.int32(MOST_ITERATIONS))
    outputs = holder.run(program, [*arrays, *inputs])
    return _side(outputs, "new"), holder.fuel > 0


def _side(args: Sequence[Array], side: str) -> list[Array]:
    return [getattr(a, side) if isinstance(a, _Pair) else a for a in args]


class _Holder(Evaluator):
    """A copy of a held leaf is a pair. Operations keep their lines."""

    def apply(self, node: Node, args: list[Array]) -> list[Array]:
        with node.origin.as_source():
            old, new = _side(args, "old"), _side(args, "new")
            if node.bodies:
                return super().apply(node, self._entering(node, args))
            if not any(isinstance(a, _Pair) for a in args):
                return run_node(node, args)
            if _is_test(node):
                return run_node(node, old)
            is_lookup = node.name in ("gather", "dynamic_slice") and old[0] is new[0]
            if node.name not in _COPIES or is_lookup:
                return run_node(node, new)
            return [*map(_Pair, run_node(node, old), run_node(node, new))]

    def _entering(self, node: Node, args: list[Array]) -> list[Array]:
        """What a loop carries can't be a pair."""
        if node.name == "cond":
            return (
                _side(args, "new")
                if node.params.get("branches_platforms")
                else [*_side(args[:1], "new"), *args[1:]]
            )
        if node.name == "scan":
            constants, carry, scanned = node.scan_operands(args)
            return [*constants, *_side(carry, "new"), *scanned]
        first, second, carry = node.while_operands(args)
        return [*first, *second, *_side(carry, "new")]

    def inside(self, body: Program, args: Sequence[Array], fuel: Array, notes: PyTree) -> PyTree:
        outputs, fuel, notes = super().inside(body, args, fuel, notes)
        return _side(outputs, "new"), fuel, notes


def _is_test(node: Node) -> bool:
    """Whether it only asks what kind of value it has. A comparison with an array is a lookup."""
    if node.name in _COMPARISONS:
        return node.inputs[0] is node.inputs[1] or any(v.aval.size == 1 for v in node.inputs)
    is_cast = node.name == "convert_element_type" and is_bool(node.outputs[0].aval)
    return is_cast or node.name in ("is_finite", "sign")

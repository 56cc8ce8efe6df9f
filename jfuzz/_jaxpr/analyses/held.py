"""Runs a program on changed inputs, while the masks that it makes of them stay as they were.

A model finds its padding by `tokens != PAD` or `minimum(tokens, 1)`. To ask whether it reads the
padding's embedding, the padding must turn into another token for the lookup, and stay padding for
the mask.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jfuzz._core.types import Array, is_bool, is_inexact, is_key
from jfuzz._jaxpr.analyses.element_maps import is_elementwise
from jfuzz._jaxpr.primitives.facts import MOVES, Role, with_role
from jfuzz._jaxpr.program import Node, Program
from jfuzz._jaxpr.running.evaluator import MOST_ITERATIONS, Step, evaluate

_COPIES = MOVES | with_role(Role.JOINS) | {"abs", "select_n"}


class _Pair(NamedTuple):
    """Values that follow element by element from a held leaf have two versions."""

    new: Array
    old: Array


def run_holding_masks(
    program: Program,
    arrays: Sequence[Array],
    leaves: Sequence[Array],
    changed: Sequence[Array],
    held: Sequence[bool],
) -> tuple[list[Array], Array]:
    """The outputs for `changed`, and whether all loops ended. Masks see the `held` `leaves`."""
    if not any(held):
        run = evaluate(program, [*arrays, *changed], MOST_ITERATIONS)
        return run.outputs, run.fuel > 0
    inputs = [_Pair(new, old if hold else new) for old, new, hold in zip(leaves, changed, held)]
    args = [*map(_paired, arrays), *inputs]
    run = evaluate(program, args, MOST_ITERATIONS, visit=_visit, lift=_paired, keeps_lines=True)
    return [pair.new for pair in run.outputs], run.fuel > 0


def _paired(value: Array | _Pair) -> _Pair:
    return value if isinstance(value, _Pair) else _Pair(value, value)


def _visit(step: Step) -> list[_Pair]:
    node, new = step.node, step.run([pair.new for pair in step.args])
    is_same = all(pair.new is pair.old for pair in step.args)
    if is_same or _is_lookup(node) or not (node.name in _COPIES or is_elementwise(node)):
        return [*map(_paired, new)]
    old = step.run([pair.old for pair in step.args])
    is_cast = node.name == "convert_element_type" and not is_bool(node.outputs[0].aval)
    if node.name in _COPIES or is_cast or is_key(node.outputs[0].aval):
        return [*map(_Pair, new, old)]
    return [_Pair(jnp.where(_is_mask(a) & _is_mask(b), b, a), b) for a, b in zip(new, old)]


def _is_mask(a: Array) -> Array:
    return jnp.all((a == 0) | (a == 1))


def _is_lookup(node: Node) -> bool:
    """A comparison with an array is one too, as in `one_hot`."""
    if node.name in with_role(Role.COMPARES):
        return node.inputs[0] is not node.inputs[1] and all(v.aval.size > 1 for v in node.inputs)
    return node.name in ("gather", "dynamic_slice") and is_inexact(node.outputs[0].aval)

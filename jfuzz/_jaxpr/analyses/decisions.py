"""Comparisons and choices that a NaN decides, and in which it then vanishes.

A comparison with NaN is false, whatever was meant. To see whether that matters, the program runs
again with each such answer changed, as in `errors.py`.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import jax.numpy as jnp
import numpy as np

from jfuzz._core.types import Array, is_float, is_inexact, is_traced
from jfuzz._jaxpr.analyses import errors
from jfuzz._jaxpr.primitives.facts import Role, with_role
from jfuzz._jaxpr.program import Node, Program, Value
from jfuzz._jaxpr.running.evaluator import MOST_ITERATIONS, Step, evaluate
from jfuzz._jaxpr.running.precision import draws_randomly

_COMPARISONS = with_role(Role.COMPARES)
_CHOICES = "argmax", "argmin", "top_k"


def decisions_of(program: Program) -> list[errors.Risk]:
    return [errors.Risk(node, "nan") for node in program.walk() if _decides(node)]


def _decides(node: Node) -> bool:
    if node.name not in _COMPARISONS and node.name not in _CHOICES:
        return False
    return is_float(node.inputs[0].aval) and not _is_a_test(node) and not draws_randomly(node)


def _is_a_test(node: Node) -> bool:
    """Whether it asks for NaN or infinity on purpose, as `isnan` and `isinf` do."""
    if len(node.inputs) == 2 and node.inputs[0] is node.inputs[1]:
        return True
    constants = [v.constant for v in node.inputs if v.constant is not None]
    return not is_traced(constants) and any(np.isinf(np.float64(c)).all() for c in constants)


def decides_after(program: Program, sources: Collection[Node]) -> bool:
    """Whether a decision may read what one of `sources` makes."""
    reached: set[Value] = set()
    for node in program.nodes:
        inner = [n for body in node.bodies for n in body.walk()]
        reads = not reached.isdisjoint(node.inputs) or any(n in sources for n in inner)
        if reads and any(map(_decides, [node, *inner])):
            return True
        if reads or node in sources:
            reached.update(node.outputs)
    return False


def hidden(
    program: Program, args: Sequence[Array], decisions: Sequence[errors.Risk], chosen: Array
) -> tuple[Array, Array]:
    """Which `decisions` met a NaN; and whether the `chosen` mattered, and no output shows it."""
    runs = errors.watch(program, args, decisions, chosen, counts_loops=True)
    shows = jnp.array([jnp.isnan(a).any() for a in runs.outputs if is_inexact(a)], bool).any()
    return runs.happened, runs.changed & ~shows


def witness(program: Program, args: Sequence[Array], decision: Node) -> Array:
    """The first NaN that `decision` meets. As an output, it can be traced back like any other."""

    def visit(step: Step) -> list[Array]:
        for a in step.args if step.node is decision else ():
            met = jnp.where(jnp.isnan(a), a, 0).sum().astype(np.float32)
            step.record(jnp.where(jnp.isnan(step.recorded), step.recorded, met))
        return step.run()

    none = {decision: np.float32(0)}
    run = evaluate(program, args, MOST_ITERATIONS, visit=visit, records=none, keeps_lines=True)
    return run.records[decision]

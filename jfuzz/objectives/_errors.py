"""Whose failure it is when a callback raises."""

from __future__ import annotations

from collections.abc import Sequence

import jax

from jfuzz._core.types import PyTree
from jfuzz._jaxpr.program import Program
from jfuzz._jaxpr.raising import raisers_of
from jfuzz.objectives._base import Objective


def raisers_by_objective(
    program: Program, objectives: Sequence[Objective], output: PyTree, observed: Sequence[PyTree]
) -> list[list[int]]:
    """For each objective, the numbers of the callbacks whose errors fail it.

    `output` and `observed` hold values of `program`. An error of the function itself is one
    fault, so it fails the first objective only.
    """
    own = set(program.keeping(jax.tree.leaves(output)).walk())
    observing = [set(program.keeping(jax.tree.leaves(seen)).walk()) - own for seen in observed]
    numbers: list[list[int]] = [[] for _ in objectives]
    for number, (node, _) in enumerate(raisers_of(program)):
        owners = [n for n, nodes in enumerate(observing) if node in nodes]
        for owner in [n for n in owners if objectives[n].observes_as_written] if owners else [0]:
            numbers[owner].append(number)
    return numbers

"""Counts the iterations of each `while` loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jfuzz._core.types import Array, PyTree
from jfuzz._jaxpr.evaluate import Evaluator, evaluate
from jfuzz._jaxpr.program import Node, Program


def loops_of(program: Program) -> list[Node]:
    return [node for node in program.walk() if node.name == "while"]


def count_iterations(program: Program, args: Sequence[Array], most: int) -> Array:
    """For each of `loops_of(program)`, as floats. All loops stop after `most` in total."""
    counter = _Counter(loops_of(program), most)
    counter.run(program, args)
    return jnp.stack(counter.notes)


class _Counter(Evaluator):
    def __init__(self, loops: list[Node], most: int) -> None:
        super().__init__(np.int32(most))
        self.loops, self.notes = loops, [jnp.float32(0)] * len(loops)
        self.tests: dict[Program, tuple[Node, list[Any]]] = {}

    def apply(self, node: Node, args: list[Array]) -> list[Array]:
        if node.name == "while":
            self.tests[node.bodies[1]] = node, node.while_operands(args)[0]
        return super().apply(node, args)

    def inside(self, body: Program, args: Sequence[Array], fuel: Array, notes: PyTree) -> Any:
        if body in self.tests:
            loop, constants = self.tests[body]
            # The test is true here. Adding it, not 1, gives guided search a slope: the count
            # rises with whatever keeps the test true.
            (wanted,), _ = evaluate(loop.bodies[0], [*constants, *args[-len(loop.outputs) :]])
            one = jnp.any(wanted).astype(jnp.float32)
            notes = [n + one if node is loop else n for n, node in zip(notes, self.loops)]
        return super().inside(body, args, fuel, notes)

"""Runs a program for its values, with loops that always end and convolutions that stay fast."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.types import Array, PyTree, choose
from jfuzz._jaxpr.program import Node, Program, interpret, trace

UNLIMITED = np.int32(2**31 - 1)
MOST_ITERATIONS = 10_000_000  # An execution that needs more counts as endless.


class Evaluator:
    """Spends one unit of `fuel` on each `while` iteration. Loops stop when none is left.

    A subclass may keep a pytree in `notes`, which is carried through loops and branches.
    """

    notes: PyTree = None

    def __init__(self, fuel: Array = UNLIMITED) -> None:
        self.fuel = fuel

    def run(self, program: Program, args: Sequence[Array]) -> list[Array]:
        return interpret(program, args, self.apply)

    def apply(self, node: Node, args: list[Array]) -> list[Array]:
        if node.bodies:
            return {"scan": self._scan, "while": self._while, "cond": self._cond}[node.name](
                node, args
            )
        return run_node(node, args)

    def inside(self, body: Program, args: Sequence[Array], fuel: Array, notes: PyTree) -> Any:
        """The outputs of a body, and the fuel and notes after it."""
        inner = copy.copy(self)
        inner.fuel, inner.notes = fuel, notes
        return inner.run(body, args), inner.fuel, inner.notes

    def _scan(self, node: Node, args: list[Array]) -> list[Array]:
        constants, carry, scanned = node.scan_operands(args)

        def step(state: PyTree, row: list[Array]) -> PyTree:
            out, *rest = self.inside(node.bodies[0], [*constants, *state[0], *row], *state[1:])
            return (out[: len(carry)], *rest), out[len(carry) :]

        start = carry, self.fuel, self.notes
        (last, self.fuel, self.notes), rows = scan_like(node, step, start, scanned)
        return [*last, *rows]

    def _while(self, node: Node, args: list[Array]) -> list[Array]:
        test_constants, body_constants, carry = node.while_operands(args)

        def goes_on(state: PyTree) -> Array:
            (wanted,), fuel, _ = self.inside(
                node.bodies[0], [*test_constants, *state[0]], *state[1:]
            )
            return jnp.any(wanted) & (fuel > 0)

        def with_test(carry: list[Array], fuel: Array, notes: PyTree) -> PyTree:
            """`goes_on` can return nothing but its answer, so the test runs again for notes."""
            if notes is None:
                return None
            return self.inside(node.bodies[0], [*test_constants, *carry], fuel, notes)[2]

        def step(state: PyTree) -> PyTree:
            old, fuel, notes = state[0], state[1], with_test(*state)
            new, *rest = self.inside(node.bodies[1], [*body_constants, *old], fuel - 1, notes)
            if node.bodies[0].outputs[0].aval.ndim:  # Under vmap, rows that are done stand still.
                (wanted,), *_ = self.inside(node.bodies[0], [*test_constants, *old], fuel, notes)
                new = choose(wanted, new, old)
            return new, *rest

        end = lax.while_loop(goes_on, step, (carry, self.fuel, self.notes))
        self.fuel, self.notes = end[1], with_test(*end)
        return end[0]

    def _cond(self, node: Node, args: list[Array]) -> list[Array]:
        def branch(number: int) -> Callable[[], Any]:
            # Under vmap every lane runs every branch, but needn't run the loops of the others.
            return lambda: self.inside(
                node.bodies[number],
                args[1:],
                jnp.where(args[0] == number, self.fuel, 0),
                self.notes,
            )

        if "branches_platforms" in node.params and node.params["branches_platforms"]:
            return node.bind(*args)
        branches = [branch(n) for n in range(len(node.bodies))]
        out, self.fuel, self.notes = lax.switch(args[0], branches)
        return out


def evaluate(
    program: Program, args: Sequence[Array], fuel: Array = UNLIMITED
) -> tuple[list[Array], Any]:
    """The outputs and the fuel left. With none left, the outputs mean nothing."""
    evaluator = Evaluator(fuel)
    return evaluator.run(program, args), evaluator.fuel


def scan_like(node: Node, step: Callable[..., PyTree], carry: PyTree, scanned: PyTree) -> Any:
    return lax.scan(step, carry, scanned, node.params["length"], node.params["reverse"])


def run_node(node: Node, args: Sequence[Array]) -> list[Array]:
    if node.name == "check":
        return []
    return _convolve(node, *args) if node.name == "conv_general_dilated" else node.bind(*args)


def with_fast_convolutions(fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`fn(*args)`, where `fn` differentiates and so makes convolutions in other layouts."""
    program, shapes = trace(fn, *args)
    out, _ = evaluate(program, jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(shapes), out)


def _convolve(node: Node, image: Array, kernel: Array) -> list[Array]:
    """Inside a loop, the CPU has fast convolutions only for NHWC images and HWIO kernels."""
    image_axes, kernel_axes, out_axes = node.params["dimension_numbers"]
    last = len(image_axes) - 1
    channels_last = (0, last, *range(1, last))
    layout = lax.ConvDimensionNumbers(
        channels_last, (last, last - 1, *range(last - 1)), channels_last
    )
    image = lax.transpose(image, (image_axes[0], *image_axes[2:], image_axes[1]))
    kernel = lax.transpose(kernel, (*kernel_axes[2:], kernel_axes[1], kernel_axes[0]))
    (out,) = node.bind(image, kernel, dimension_numbers=layout)
    return [lax.transpose(out, np.argsort((out_axes[0], *out_axes[2:], out_axes[1])).tolist())]

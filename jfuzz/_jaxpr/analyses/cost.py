"""What one execution of a program costs, read from its shapes and never from a clock."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from jfuzz._jaxpr.program import Node, Program, Value

_PRODUCTS_PER_ELEMENT = 16  # A CPU does about so many in a matrix product while it writes one.
_WHILE_ITERATIONS = 100  # A guess, since only running tells.


class Cost(NamedTuple):
    largest_bytes: int  # Of one array.
    total_bytes: int
    work: float  # In elements written, each of which takes a CPU about half a nanosecond.


def cost_of(program: Program, inputs: Iterable[Value]) -> Cost:
    """Of the operations that depend on `inputs`. A batch does the others only once."""
    varying, sizes, work = set(inputs), [1], 0.0
    for node in program.nodes:
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
            inner = [n for body in node.bodies for n in body.walk()]
            avals = [v.aval for n in (node, *inner) for v in n.outputs]
            sizes += [a.size * a.dtype.itemsize for a in avals if hasattr(a, "size")]
            work += _work(node)
    return Cost(max(sizes), sum(sizes), work)


def _work(node: Node) -> float:
    if node.bodies:
        repeats = _WHILE_ITERATIONS if node.name == "while" else node.params.get("length", 1)
        return repeats * sum(_work(inner) for body in node.bodies for inner in body.nodes)
    written, terms = sum(getattr(v.aval, "size", 0) for v in node.outputs), 0
    if node.name == "dot_general":
        shape, axes = node.inputs[0].aval.shape, node.params["dimension_numbers"][0][0]
        terms = math.prod(shape[axis] for axis in axes)
    elif node.name == "conv_general_dilated":
        kernel, features = node.inputs[1].aval, node.params["dimension_numbers"].rhs_spec[0]
        terms = kernel.size // max(kernel.shape[features], 1)
    return written * (1 + terms / _PRODUCTS_PER_ELEMENT)

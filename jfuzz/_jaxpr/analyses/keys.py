"""Random keys that are used twice, so that the two draws aren't independent."""

from __future__ import annotations

from collections.abc import Hashable

from jfuzz._jaxpr.program import Node, Program, Value
from jfuzz._jaxpr.running.precision import draws_randomly

_USING = "random_bits", "random_split", "random_gamma"
# Their results are equal wherever their operands and parameters are.
_DERIVING = frozenset(
    """random_wrap random_unwrap random_seed random_fold_in slice squeeze reshape
    convert_element_type""".split()
)


def reused_keys(program: Program) -> dict[Node, Node]:
    """Each operation that uses a key again, with the one that used it before."""
    found: dict[Node, Node] = {}
    _follow(program, {}, {}, found)
    return found


def _follow(
    program: Program,
    names: dict[Value, Hashable],
    used: dict[Hashable, Node],
    found: dict[Node, Node],
) -> None:
    """`names` are equal for values that are known to be."""
    for node in program.nodes:
        operands = tuple(names.get(value, value) for value in node.inputs)
        if node.name in _DERIVING:
            names[node.outputs[0]] = node.name, repr(node.params), operands
        elif node.name in _USING and not node.origin.is_recomputed:
            if (first := used.get(operands[0])) and not _in_one_call(first, node):
                found.setdefault(node, first)
            used.setdefault(operands[0], node)
        before = dict(used)
        for body in node.bodies:
            given = {
                inner: names.get(outer, outer)
                for inner, outer in node.given_to(body).items()
                if inner.aval.shape == outer.aval.shape
            }
            repeats = (
                node.name != "cond" and node.params.get("length") != 1 and not draws_randomly(node)
            )
            inside = dict(before)
            for _ in range(2 if repeats else 1):  # In the second, only what a loop carries is new.
                fresh = {
                    value: object()
                    for value in (*body.inputs, *(v for n in body.nodes for v in n.outputs))
                }
                _follow(body, fresh | given, inside, found)
            used |= inside


def _in_one_call(first: Node, second: Node) -> bool:
    """What JAX's own samplers do inside is their affair."""
    one, other = first.origin, second.origin
    return (
        one.span == other.span
        and one.user_frames == other.user_frames
        and one.frames != other.frames
    )

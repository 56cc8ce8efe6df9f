"""Finds the rewrites for a site in a program, and runs the program with them."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Sequence

import jax
import jax.numpy as jnp

from jfuzz._core.types import Array, Site, is_float, is_inexact
from jfuzz._findings.rewrites.graph import Graph, Rewrite
from jfuzz._findings.rewrites.guards import guards
from jfuzz._findings.rewrites.patterns import COMPLEX_PATTERNS, PATTERNS
from jfuzz._findings.rewrites.source import can_be_written
from jfuzz._jaxpr.program import Node, Program
from jfuzz._jaxpr.running.evaluator import UNLIMITED, Step, evaluate
from jfuzz._locate.non_finite import is_derivative

# One change to the source. It is a rewrite for each time that the changed expression runs.
Edit = tuple[Rewrite, ...]
_NEAR = 4  # Operations between a pattern and a site that it may cure.


def edits_for(program: Program, site: Site) -> list[Edit]:
    """The known formulas come before the guards."""
    bodies = [program, *(body for node in program.walk() for body in node.bodies)]
    graphs = {node: graph for graph in map(Graph, bodies) for node in graph.program.nodes}
    at_fault = [
        node
        for node in graphs
        if node.name == site.primitive and node.origin.location == (site.file, site.line)
    ]
    found: dict[Hashable, Rewrite] = {}
    for rewrites in (_formulas, guards):
        for node in _first_of_each_place(at_fault):
            for rewrite in filter(can_be_written, rewrites(graphs[node], node)):
                found.setdefault((place_of(rewrite.root), rewrite.new), rewrite)
    return [edit for rewrite in found.values() if (edit := _everywhere(rewrite, graphs))]


def place_of(node: Node) -> tuple[str, Hashable]:
    return node.name, node.origin.span or node.origin.location


def _first_of_each_place(nodes: list[Node]) -> list[Node]:
    return [*{place_of(node): node for node in reversed(nodes)}.values()][::-1]


def _at(graph: Graph, root: Node) -> Iterator[Rewrite]:
    aval = root.outputs[0].aval
    patterns = PATTERNS if is_float(aval) else COMPLEX_PATTERNS
    for pattern in patterns.get(root.name, ()) if is_inexact(aval) else ():
        yield from pattern(graph, root)


def _formulas(graph: Graph, node: Node) -> Iterator[Rewrite]:
    """Those that replace `node`, the widest first, and then those that feed it."""
    for root in reversed([node, *graph.after(node, _NEAR)]):
        yield from (rewrite for rewrite in _at(graph, root) if node in graph.replaced_by(rewrite))
    for root in graph.before(node, _NEAR - 1):
        yield from (rewrite for rewrite in _at(graph, root) if rewrite.helps_readers)


def _everywhere(model: Rewrite, graphs: dict[Node, Graph]) -> Edit:
    """Empty unless the same text is right wherever the expression runs."""
    place, rewrites = place_of(model.root), []
    for node, graph in graphs.items():
        if node.name == model.root.name and place_of(node) == place and not is_derivative(node):
            alike = (
                r
                for r in itertools.chain(_at(graph, node), guards(graph, node))
                if r.new == model.new
            )
            if rewrite := next(alike, None):
                rewrites.append(rewrite)
            elif not model.sentence:  # That is about one argument, such as one layer's epsilon.
                return ()
    return tuple(rewrites)


def is_faithful(edit: Edit) -> bool:
    """A gradient inside the function was traced from the old code, and isn't rewritten."""
    return all(r.keeps_slope or not r.root.origin.differentiated for r in edit)


def run_with(
    program: Program, edits: Sequence[Edit], args: Sequence[Array], fuel: Array = UNLIMITED
) -> tuple[list[Array], Array]:
    """The outputs, and the fuel that is left."""
    rewrites = {rewrite.root: rewrite for edit in edits for rewrite in edit}
    return evaluate(_edited(program, rewrites), args, fuel, visit=_rewritten, keeps_lines=True)[:2]


def _edited(program: Program, rewrites: dict[Node, Rewrite]) -> Program:
    nodes: dict[Node, Node] = {}
    for node in program.nodes:
        if rewrite := rewrites.get(node):
            inputs = [operand.value for operand in rewrite.operands.values()]
            # The condition of a `where` may come later in the program than what it guards.
            needed = program.keeping(inputs).nodes
            nodes |= {n: n for n in needed if n not in nodes and not n.has_effects}
            nodes[node] = dataclasses.replace(node, inputs=inputs, params={"rewrite": rewrite})
        else:
            bodies = tuple(_edited(body, rewrites) for body in node.bodies)
            nodes[node] = dataclasses.replace(node, bodies=bodies)
    return Program(program.inputs, [*nodes.values()], program.outputs).keeping(program.outputs)


def _rewritten(step: Step) -> list[Array]:
    if not (rewrite := step.node.params.get("rewrite")):
        return step.run()
    result = eval(rewrite.new, {"jax": jax, "jnp": jnp}, dict(zip(rewrite.operands, step.args)))
    aval = step.node.outputs[0].aval
    return [jnp.broadcast_to(result, aval.shape).astype(aval.dtype)]

"""Finds a function's layers and forks in its program, and reads them as it runs.

A layer is a product or convolution of the input with weights. Its activations are what it hands
to the next such operation, so they come after any nonlinearity, normalisation and pooling. The
function's output is the last layer. A unit is a feature or a channel, averaged over positions.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.types import Array, PyTree, is_float
from jfuzz._frontends.target import Target
from jfuzz._jaxpr.analyses.survey import unbatchable
from jfuzz._jaxpr.program import Node, Program, interpret
from jfuzz._jaxpr.reading.annotating import annotated
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._jaxpr.running.evaluator import MOST_ITERATIONS, Step, evaluate, loops_around

_FIXED, _INPUT = -2, -1  # A value's source, unless it is the number of its latest layer.


class Network:
    def __init__(self, target: Target, arrays: list[Array], like: PyTree) -> None:
        with annotated():
            self.program, _ = trace(lambda arrays, x: target(arrays, x), arrays, like)
        self.unbatchable = unbatchable(self.program, len(arrays))
        self._layers: dict[Node, int] = {}
        self._handovers: dict[Node, int] = {}  # Which operand holds the activations.
        self._forks: dict[Node, None] = {}
        self._sources: dict[Any, Any] = {}
        self._fixed_rows: set[Any] = set()  # Weights that a scan changes at each iteration.
        inputs = [_FIXED] * len(arrays) + [_INPUT] * len(jax.tree.leaves(like))
        self._follow(self.program, inputs)

        first_readers: dict[int, Node] = {}
        for node, side in self._handovers.items():
            first_readers.setdefault(self._sources[node][side], node)
        producers = list(self._layers)
        self.readers = [first_readers[number] for number in sorted(first_readers)]
        self.names = _names([producers[number] for number in sorted(first_readers)])
        self.names += ["output"] * any(is_float(v.aval) for v in self.program.outputs)
        self.forks = [node.origin.site(node.name) for node in self._forks]

    def _follow(self, program: Program, sources: Sequence[int]) -> list[int]:
        return interpret(program, sources, self._source, lambda constant: _FIXED)

    def _source(self, node: Node, sources: list[int]) -> list[int]:
        self._sources[node], latest = sources, max(sources, default=_FIXED)
        if node.name in ("cond", "select_n") and sources[0] != _FIXED and _is_users(node):
            self._forks[node] = None
        if node.name in ("dot_general", "conv_general_dilated") and sources.count(_FIXED) == 1:
            if latest != _INPUT:
                self._handovers[node] = sources.index(latest)
            return [self._layers.setdefault(node, len(self._layers))]
        if node.name == "cond":
            outs = [self._follow(body, sources[1:]) for body in node.bodies]
            return [max(sources[0], *column) for column in zip(*outs)]
        if node.name == "scan":
            constants, carry, scanned = node.scan_operands(sources)
            rows = node.bodies[0].inputs[len(constants) + len(carry) :]
            self._fixed_rows.update(v for v, source in zip(rows, scanned) if source == _FIXED)
            return self._settle(node.bodies[0], constants, carry, scanned)
        if node.name == "while":
            _, constants, carry = node.while_operands(sources)
            return [max(s, _INPUT) for s in self._settle(node.bodies[1], constants, carry, [])]
        return [latest] * len(node.outputs)

    def _settle(self, body: Program, before: list[int], carry: list[int], after: list[int]) -> Any:
        while True:
            out = self._follow(body, [*before, *carry, *after])
            if (grown := [*map(max, carry, out)]) == carry:
                return [*carry, *out[len(carry) :]]
            carry = grown

    def stacks_layers(self, scan: Node) -> bool:
        """Whether each iteration has weights of its own, and so is a layer of its own."""
        return any(v in self._fixed_rows and v.aval.ndim > 1 for v in scan.bodies[0].inputs)

    def reading(self, node: Node, args: list[Array]) -> Array:
        if node in self._forks:
            branches = np.arange(len(args) - 1, dtype=np.int32)
            index = jnp.ravel(args[0]).astype(jnp.int32)
            return (index[:, None] == branches[None]).any(0).astype(jnp.float32)
        side, numbers = self._handovers[node], node.params["dimension_numbers"]
        features = numbers[0][side] if node.name == "dot_general" else numbers[side][1:2]
        positions = [axis for axis in range(args[side].ndim) if axis not in features]
        return jnp.mean(jnp.real(args[side]).astype(jnp.float32), positions).ravel()

    def read(
        self, arrays: list[Array], x: PyTree, fuel: Array = MOST_ITERATIONS
    ) -> tuple[list[Array], list[Array]]:
        """The units of each of `names`, NaN if it didn't run, and the branches of each fork."""
        loops = loops_around(self.program)

        def are_layers(node: Node) -> list[bool]:
            return [loop.name == "scan" and self.stacks_layers(loop) for loop in loops[node]]

        def no_readings(node: Node) -> PyTree:
            """Their sum and their count, for each of the layers that loops make of the node."""
            if node.bodies:  # The evaluator counts how often each branch is taken.
                return jnp.zeros(len(node.bodies), np.float32)
            layers = [
                loop.params["length"] for loop in itertools.compress(loops[node], are_layers(node))
            ]
            avals = [value.aval for value in node.inputs]
            units = jax.eval_shape(functools.partial(self.reading, node), avals).size
            return jnp.zeros((*layers, units), np.float32), jnp.zeros((*layers, 1), np.float32)

        def visit(step: Step) -> list[Array]:
            if step.node in sums:
                at = tuple(itertools.compress(step.iteration, are_layers(step.node)))
                total, count = step.recorded
                step.record(
                    (total.at[at].add(self.reading(step.node, step.args)), count.at[at].add(1))
                )
            return step.run()

        sums = {node: no_readings(node) for node in (*self.readers, *self._forks)}
        args = jax.tree.leaves((arrays, x))
        outputs, _, sums = evaluate(self.program, args, fuel, visit=visit, records=sums)
        units = [jnp.divide(*sums[node]).ravel() for node in self.readers]
        floats = [jnp.atleast_1d(a).astype(jnp.float32) for a in outputs if is_float(a)]
        if floats:
            units.append(jnp.concatenate([a.mean(tuple(range(a.ndim - 1))) for a in floats]))
        totals = [sums[node] if node.bodies else sums[node][0] for node in self._forks]
        return units, [a.reshape(-1, a.shape[-1]).sum(0) > 0 for a in totals]


def _is_users(node: Node) -> bool:
    """A library's own selects guard cases, such as negative indices, that nobody wants taken."""
    return node.name == "cond" or node.origin.called in ("where", "select", "select_n")


def _names(producers: Sequence[Node]) -> list[str]:
    """The module path without the model's own name, or else the layer's number."""
    paths = [node.origin.scope.split("/") for node in producers]
    names: list[str] = []
    for number, path in enumerate(paths):
        name = "/".join(part for part in path[len(path) > 1 :] if "->" not in part)
        repeated = name in names or name == "output"
        names.append(f"{name or 'layer'}_{number}" if repeated or not name else name)
    return names

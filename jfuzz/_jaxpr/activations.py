"""Finds a function's layers and forks in its program, and reads them as it runs.

A layer is a product or convolution of the input with weights. Its activations are what it hands
to the next such operation, so they come after any nonlinearity, normalisation and pooling. The
function's output is the last layer. A unit is a feature or a channel, averaged over positions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.types import Array, PyTree, choose, is_float
from jfuzz._frontends.target import Target
from jfuzz._jaxpr.evaluate import MOST_ITERATIONS, Evaluator, scan_like
from jfuzz._jaxpr.nnx_scopes import module_scopes
from jfuzz._jaxpr.program import Node, Program, interpret, trace
from jfuzz._jaxpr.survey import unbatchable

_FIXED, _INPUT = -2, -1  # A value's source, unless it is the number of its latest layer.
Sums = dict[int, tuple[Array, Array]]  # Per reader, the sum of its readings and their count.


class Network:
    def __init__(self, target: Target, arrays: list[Array], like: PyTree) -> None:
        with module_scopes():
            self.program, _ = trace(lambda arrays, x: target(arrays, x), arrays, like)
        self.unbatchable = unbatchable(self.program)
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
        self.numbers = {node: n for n, node in enumerate([*self.readers, *self._forks])}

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
            branches = np.arange(len(node.bodies) or len(args) - 1, dtype=np.int32)
            index = jnp.ravel(args[0]).astype(jnp.int32)
            return (index[:, None] == branches[None]).any(0).astype(jnp.float32)
        side, numbers = self._handovers[node], node.params["dimension_numbers"]
        features = numbers[0][side] if node.name == "dot_general" else numbers[side][1:2]
        positions = [axis for axis in range(args[side].ndim) if axis not in features]
        return jnp.mean(jnp.real(args[side]).astype(jnp.float32), positions).ravel()

    def read(
        self, arrays: list[Array], x: PyTree, fuel: Array = None
    ) -> tuple[list[Array], list[Any]]:
        """The units of each of `names`, NaN if it didn't run, and the branches of each fork."""
        fuel = np.int32(MOST_ITERATIONS) if fuel is None else fuel
        out, _, sums = _record(self, self.program, jax.tree.leaves((arrays, x)), fuel)
        units = [jnp.divide(*sums[self.numbers[node]]).ravel() for node in self.readers]
        floats = [jnp.atleast_1d(a).astype(jnp.float32) for a in out if is_float(a)]
        if floats:
            units.append(jnp.concatenate([a.mean(tuple(range(a.ndim - 1))) for a in floats]))
        totals = [sums[self.numbers[node]][0] for node in self._forks]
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


def _record(network: Network, program: Program, args: Sequence[Array], fuel: Array) -> Any:
    recorder = _Recorder(network, fuel)
    return recorder.run(program, args), recorder.fuel, recorder.sums


def _zeros(fn: Callable[[], Sums]) -> Sums:
    return jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), jax.eval_shape(fn))


class _Recorder(Evaluator):
    def __init__(self, network: Network, fuel: Array) -> None:
        super().__init__(fuel)
        self.network = network
        self.sums: Sums = {}

    def apply(self, node: Node, args: list[Array]) -> list[Array]:
        if node in self.network.numbers:
            reading = self.network.reading(node, args)
            self.sums[self.network.numbers[node]] = reading, jnp.ones(1, jnp.float32)
        if not any(n in self.network.numbers for body in node.bodies for n in body.walk()):
            return super().apply(node, args)
        through = {"scan": self._each_row, "while": self._each_turn, "cond": self._one_branch}
        out, self.fuel, sums = through[node.name](node, args)
        self.sums |= sums
        return out

    def _each_row(self, node: Node, args: list[Array]) -> Any:
        constants, carry, scanned = node.scan_operands(args)

        def step(state: PyTree, row: list[Array]) -> PyTree:
            operands = [*constants, *state[0], *row]
            out, fuel, sums = _record(self.network, node.bodies[0], operands, state[1])
            return (out[: len(carry)], fuel), (out[len(carry) :], sums)

        (last, fuel), (rows, sums) = scan_like(node, step, (carry, self.fuel), scanned)
        if not self.network.stacks_layers(node):
            sums = jax.tree.map(lambda a: a.sum(0), sums)
        return [*last, *rows], fuel, sums

    def _each_turn(self, node: Node, args: list[Array]) -> Any:
        test_constants, constants, carry = node.while_operands(args)

        def wanted(state: PyTree) -> Array:
            return Evaluator(state[1]).run(node.bodies[0], [*test_constants, *state[0]])[0]

        def goes_on(state: PyTree) -> Array:
            return jnp.any(wanted(state)) & (state[1] > 0)

        def turn(carry: PyTree, fuel: Array) -> PyTree:
            return _record(self.network, node.bodies[1], [*constants, *carry], fuel - 1)

        def step(state: PyTree) -> PyTree:
            out, fuel, sums = turn(*state[:2])
            if node.bodies[0].outputs[0].aval.ndim:  # Under vmap, rows that are done stand still.
                out = choose(wanted(state), out, state[0])
            return out, fuel, jax.tree.map(jnp.add, state[2], sums)

        nothing = _zeros(lambda: turn(carry, self.fuel)[2])
        return lax.while_loop(goes_on, step, (carry, self.fuel, nothing))

    def _one_branch(self, node: Node, args: list[Array]) -> Any:
        def run(number: int) -> Any:
            fuel = jnp.where(args[0] == number, self.fuel, 0)
            return _record(self.network, node.bodies[number], args[1:], fuel)

        numbers = range(len(node.bodies))
        nothing = _zeros(lambda: {k: v for n in numbers for k, v in run(n)[2].items()})

        def branch(number: int) -> Any:
            out, fuel, sums = run(number)
            return out, fuel, nothing | sums

        return lax.switch(args[0], [lambda n=n: branch(n) for n in numbers])

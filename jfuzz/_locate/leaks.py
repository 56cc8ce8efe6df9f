"""The operation through which a change reaches an output that it shouldn't.

Two executions are compared value by value. A value is confined while it differs only in the places
that were changed. The leak is where the way to the output stops being confined.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.types import Array, Operation, Site, is_inexact, is_key
from jfuzz._core.values import brief, element_name, leaf_names
from jfuzz._jaxpr.analyses.held import run_holding_masks
from jfuzz._jaxpr.program import Node, Program, Value
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._jaxpr.running.tape import MOST_REPLAYED, Recorder, Tape
from jfuzz._locate.case import Case, Element, site_of
from jfuzz._locate.experiments import weak_mask_site

_ROUNDING = 1e-6  # Of a value. A change this small is not the leak.
_WRONG_INDEX = "The index points at an element that should not be read: check how it is computed."


def leak_site(case: Case, in_words: Callable[[str, list[int]], str], remedy: str) -> Site | None:
    """`in_words` tells the change, from the names of the leaves and the places on their axis."""
    observed, leaves = case.observed, jax.tree.leaves(case.x)
    program, same = case.program(), []
    if np.any(observed["held"]):
        program, same = case.cached(_holding_masks, *observed["held"].tolist()), leaves
    usual, changed = ([*case.arrays, *same, *given] for given in (leaves, observed["input"]))
    recorder, varies = case.recorder(fused=False), [*case.varies, *[True] * len(same)]
    tapes = [recorder.record(program, given, varies) for given in (usual, changed)]
    marked = [(n, np.asarray(m)) for n, m in enumerate(observed["marked"]) if m is not None]
    moved = Element(int(observed["leaf"]), int(observed["index"]))
    output = program.outputs[moved.leaf]
    comparison = _Comparison(recorder, tapes, [_pattern(mask) for _, mask in marked])
    if (mixing := comparison.mixing(output)) is None:
        return None
    element = element_name(leaf_names(case.output, "y")[moved.leaf], output.aval.shape, moved.place)
    was, now = (tape[output].flat[moved.place] for tape in tapes)
    names = " and ".join(leaf_names(case.x, "x")[n] for n, _ in marked)
    change = in_words(names, np.flatnonzero(marked[0][1]).tolist())
    cause = f"{element} goes from {brief(was)} to {brief(now)} when only {change}"
    site = site_of(mixing.node, cause, remedy, iteration=mixing.iteration)
    if mask := weak_mask_site(case, program, moved, usual, changed):
        effect = dataclasses.replace(site.chain[0], file=mask.file, line=mask.line)
        return dataclasses.replace(mask, chain=(*mask.chain, effect))
    if not (index := mixing.indexing):
        return site
    chain = site.chain
    if index.origin.location != mixing.node.origin.location:
        step = Operation(index.name, *index.origin.location, False, (), "the index is computed")
        chain = (step, *chain)
    return dataclasses.replace(site, chain=chain, remedy=_WRONG_INDEX)


def _holding_masks(case: Case, *held: bool) -> Program:
    def outputs(*args: list[Array]) -> list[Array]:
        return run_holding_masks(case.program(), args[0], args[1], args[2], held)[0]

    leaves = jax.tree.leaves(case.x)
    return trace(outputs, case.arrays, leaves, leaves, merge=False)[0]


def _pattern(mask: np.ndarray) -> np.ndarray:
    """The mask without the axes along which it is constant."""
    constant = tuple(n for n in range(mask.ndim) if (mask.all(n) == mask.any(n)).all())
    return np.asarray(mask.any(constant))


class _Mixing(NamedTuple):
    node: Node
    iteration: tuple[int, ...]
    indexing: Node | None  # Where a lookup's index is computed.


class _Comparison:
    def __init__(
        self, recorder: Recorder, tapes: Sequence[Tape], patterns: Sequence[np.ndarray]
    ) -> None:
        self.recorder, self.tapes, self.patterns = recorder, tapes, patterns
        self.makers = {value: node for node in tapes[0].program.nodes for value in node.outputs}
        self._differences: dict[Value, np.ndarray] = {}

    def differences(self, value: Value) -> np.ndarray:
        if value not in self._differences:
            a, b = (tape[value] for tape in self.tapes)
            if is_inexact(a):
                wide = jnp.promote_types(a.dtype, np.float32)
                same = np.isclose(a.astype(wide), b.astype(wide), _ROUNDING, 0, equal_nan=True)
            else:
                same = a == b if is_key(a) else np.equal(a, b)
            self._differences[value] = ~np.asarray(same)
        return self._differences[value]

    def share(self, value: Value) -> float:
        return np.count_nonzero(self.differences(value)) / max(math.prod(value.aval.shape), 1)

    def _places(self, value: Value) -> list[tuple[np.ndarray, tuple[int, ...]]]:
        """Each pattern, with each choice of the value's axes that it could lie along."""
        shape = value.aval.shape
        return [
            (pattern, axes)
            for pattern in self.patterns
            for axes in itertools.combinations(range(len(shape)), pattern.ndim)
            if axes and pattern.shape == tuple(shape[axis] for axis in axes)
        ]

    def is_confined(self, value: Value) -> bool:
        differences = self.differences(value)
        return not differences.any() or any(
            not (differences.any(tuple({*range(differences.ndim)} - {*axes})) & ~pattern).any()
            for pattern, axes in self._places(value)
        )

    def mixing(self, output: Value) -> _Mixing | None:
        way: list[tuple[Node, Value]] = []
        value: Value | None = output
        while value in self.makers:
            way.append((self.makers[value], value))
            loose = [v for v in self.makers[value].inputs if not self.is_confined(v)]
            value = max(loose, key=self.share, default=None)
        if not way:
            return None
        node = next((node for node, made in way[::-1] if self._mixes(node, made)), way[-1][0])
        return self._within(node) or _Mixing(node, self.tapes[0].iteration, self._index_of(node))

    def _index_of(self, lookup: Node) -> Node | None:
        """If it reads a changed element: the last step of the index before the lookup's line."""
        indices = [v for v in lookup.inputs[1:] if v in self.tapes[0].varying]
        is_lookup = lookup.name in ("gather", "dynamic_slice") and indices
        if not is_lookup or any(self.differences(v).any() for v in indices):
            return None
        node = lookup
        while node.origin.location == lookup.origin.location and indices:
            node = self.makers.get(indices[0], lookup)
            is_given = node is lookup
            indices = [v for v in node.inputs if v in self.tapes[0].varying and not is_given]
        return node

    def _mixes(self, node: Node, made: Value) -> bool:
        """A reshape or a padding only takes the places apart for what comes next."""
        spreads = self.share(made) > max(map(self.share, node.inputs)) * (1 + _ROUNDING)
        return spreads or bool(self._places(made))

    def _within(self, node: Node) -> _Mixing | None:
        """A loop over the very places that change is itself what mixes them."""
        if node.name == "cond" and not self.differences(node.inputs[0]).any():
            bodies = [[self.recorder.branch(tape, node)] for tape in self.tapes]
        elif node.name == "while" or (node.name == "scan" and not self._steps_through(node)):
            bodies = [self.recorder.iterations(tape, node) for tape in self.tapes]  # type: ignore[misc]
        else:
            return None
        for usual, changed in itertools.islice(zip(*bodies), MOST_REPLAYED):
            inner = _Comparison(self.recorder, (usual, changed), self.patterns)
            if loose := [v for v in usual.program.outputs if not inner.is_confined(v)]:
                return inner.mixing(max(loose, key=inner.share))
        return None

    def _steps_through(self, scan: Node) -> bool:
        return any(self.differences(v).any() for v in scan.scan_operands(scan.inputs)[2])

"""Names the line behind a result that is finite, but wrong."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import numpy as np

from jfuzz._core.types import Array, PyTree, Site, is_float
from jfuzz._findings import remedies
from jfuzz._findings.steps import brief, site_of
from jfuzz._frontends.target import Target
from jfuzz._jaxpr.program import Node
from jfuzz._jaxpr.tape import Tape
from jfuzz.objectives._base import Objective, Trial

# Records the failing input: given whether to record the reference, and whether operations fuse.
Record = Callable[[bool, bool], Tape]


class FiniteSites:
    def __init__(self, target: Target, objective: Objective) -> None:
        self.target, self.objective = target, objective

    def site(self, arrays: list[Array], trial: Trial, seed: PyTree, record: Record) -> Site | None:
        if self.objective.blame != "difference":  # Any rounding can tip a close call of labels.
            return None
        atol, rtol = self.objective.tolerance
        own, other = record(False, False), record(True, False)
        if site := _first_parting(own, other, atol, rtol):
            return site
        # A shrunk input only just fails under `jit`, which rounds otherwise than op by op.
        site = _first_parting(record(False, True), record(True, True), atol, rtol)
        return site or _first_parting(own, other, atol / 8, rtol / 8)


def _first_parting(own: Tape, other: Tape, atol: float, rtol: float) -> Site | None:
    """For one function at two precisions: the first operation whose results are apart."""

    def by_line(tape: Tape) -> dict[Any, Node]:
        counts: collections.Counter[Any] = collections.Counter()
        nodes = {}
        for node in tape.program.nodes:
            if node.outputs[0] in tape.varying and is_float(node.outputs[0].aval):
                key = node.origin.location, node.name, node.outputs[0].aval.shape
                nodes[key, counts[key]] = node
                counts[key] += 1
        return nodes

    peers, mixed = by_line(other), False
    for key, node in by_line(own).items():
        if key not in peers:
            continue
        a, b = own[node.outputs[0]], other[peers[key].outputs[0]]
        mixed |= a.dtype != b.dtype
        apart = ~np.isclose(np.float64(a), np.float64(b), rtol, atol, equal_nan=True)
        if mixed and apart.any():
            at = tuple(np.argwhere(apart)[0])
            cause = f"{brief(a[at])} in {a.dtype}, but {brief(b[at])} in {b.dtype}"
            half = min(a.dtype.itemsize, b.dtype.itemsize) < 4
            verb = "the cast" if node.name == "convert_element_type" else node.name
            remedy = remedies.PRECISION if half else remedies.CANCELLATION
            return site_of(node, f"{verb} gives {cause}", remedy)
    return None

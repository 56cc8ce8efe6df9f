"""The warning that a NaN decided something, in a search that looked for other faults."""

from __future__ import annotations

import jax
import numpy as np

from jfuzz._core.codes import Points
from jfuzz._core.sharding import host_view
from jfuzz._core.types import Array, PyTree, is_float, take
from jfuzz._engine.state import State
from jfuzz._findings.examiner import Examiner
from jfuzz._jaxpr.decisions import decides_after
from jfuzz._jaxpr.hazards import BY_PRIMITIVE
from jfuzz._jaxpr.program import Node

_MOST_TRIED = 32  # Of the champions, and again of the last step's lanes.


def warnings(examiner: Examiner, state: State, arrays: list[Array], seeds: PyTree) -> list[str]:
    """Tries the inputs that came closest to making a NaN, and some of the latest."""
    engine, probe = examiner.engine, examiner.engine.probe
    if any(objective.blame == "decision" for objective in engine.objectives):
        return []
    program = probe.full_program.keeping(jax.tree.leaves(probe.values.output))
    sources = {node for node in program.walk() if _may_make_nan(node)}
    lanes = np.unique(np.linspace(0, state.width - 1, _MOST_TRIED).astype(int))
    tried: list[Points] = [take(host_view(state.points), lanes)]
    if engine.guide and state.goals:
        watches = engine.guide.hazards.watches
        crossed = np.flatnonzero(host_view(state.goals.times_crossed)).tolist()
        nodes = {n: w.node for n in crossed if (w := watches[n]) and w.hazard.harmful}
        crossed = [n for n, node in nodes.items() if node in sources]
        sources &= {*nodes.values()}
        tried.insert(0, take(host_view(state.goals.champion), np.array(crossed[:_MOST_TRIED], int)))
    if not decides_after(program, sources):
        return []
    for points in tried:
        for row, seed in enumerate(points.seed_index.tolist()):
            x = examiner.decode(take(points.code, row), take(seeds, seed))
            operands = examiner.motion.arrays(arrays, x), examiner.motion.example(x)
            if site := examiner.locator.hidden_nan(*operands):
                return [
                    f"hidden_nan: on some inputs {site} makes a NaN that reaches no output: "
                    f"{site.chain[-1].result}. The result is finite, and may be wrong. "
                    "objectives.hidden_nan() finds such an input."
                ]
    return []


def _may_make_nan(node: Node) -> bool:
    if not (node.outputs and is_float(node.outputs[0].aval)):
        return False
    return any(h.harmful and h.applies(node) for h in BY_PRIMITIVE.get(node.name, ()))

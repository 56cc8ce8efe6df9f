"""How a graph is bounded: its stages, its units, and the sizes of its batches.

A *unit* is one element of a value that a nonlinear operation reads.
"""

from __future__ import annotations

import functools

import numpy as np

from jfuzz._verify.reals import segments
from jfuzz._verify.reals.graph import Graph, Known, Linear, Nonlinear

FEW_DIMENSIONS = 16  # Up to here inputs are split, and beyond it ReLUs.
_UNINTERRUPTED_ELEMENTS = 1e8  # They take about half a second, in which Ctrl-C has to wait.


def _power_of_two(value: float, least: int, most: int) -> int:
    return int(np.clip(2 ** np.floor(np.log2(max(value, 1))), least, most))


class Plan:
    """
    Attributes:
        places: Where the units of each watched value are in the vector of all units.
        signs_only: Per unit, whether it is tight enough once its sign is known.
        refined: Per unit, whether a backward pass can tighten its interval.
        work: About the multiplications in one pass.
        batch, lanes: How many boxes are bounded at once, and how many points evaluated.
        most_steps: How many steps of an attack may run in one compiled call.
        tiles, tile: A backward pass takes `tiles` groups of `tile` units, each from one box.
    """

    def __init__(self, graph: Graph, has_balls: bool) -> None:
        self.graph, self.few_inputs = graph, graph.dimensions <= FEW_DIMENSIONS
        signs_only: dict[int, bool] = {}
        for op in graph.ops:
            for position, sign in op.watched.items() if isinstance(op, Nonlinear) else ():
                if graph.varies(position):
                    signs_only[position] = sign and signs_only.get(position, True)
        order = sorted(signs_only)
        sizes = [graph.ops[position].size for position in order]
        ends = np.cumsum([0, *sizes]).tolist()
        self.places = {position: slice(*ends[n : n + 2]) for n, position in enumerate(order)}
        self.units, self.stages = ends[-1], segments.cut(graph, self.places)
        refined = [self.few_inputs or has_balls or not _is_one_layer(graph, n) for n in order]
        self.refined = np.repeat(np.array(refined, bool), sizes)
        self.signs_only = np.repeat(np.array([signs_only[n] for n in order], bool), sizes)
        varying = [op for op in graph.ops if not isinstance(op, Known)]
        self.work = sum(op.size * (getattr(op, "terms", 0) + 4) for op in varying)
        self.batch = (
            _power_of_two(3e6 / self.work, 1, 1024)
            if self.few_inputs
            else _power_of_two(4e6 / self.work, 1, 64)
        )
        self.lanes = _power_of_two(1e7 / self.work, 8, 256)
        elements = self.lanes * sum(op.size for op in varying)
        self.most_steps = max(int(_UNINTERRUPTED_ELEMENTS / elements), 1)
        self.tile = 2 if self.few_inputs else 8
        self.tiles = _power_of_two(
            4.5e6 / self.work / self.tile, 2, (1024 if self.few_inputs else 256) // self.tile
        )


plan_for = functools.lru_cache(maxsize=64)(Plan)


def _is_one_layer(graph: Graph, position: int) -> bool:
    """Whether the value is one layer of weights on the input, so that intervals are exact."""
    ops = [graph.ops[n] for n in graph.ancestors(position)[:-1]]
    chain = all(isinstance(op, Linear) and sum(map(graph.varies, op.inputs)) == 1 for op in ops)
    return chain and sum(getattr(op, "terms", 1) > 1 for op in ops) <= 1

"""The state of a search, and the facts that stay fixed through it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from jfuzz._core.codes import Layout, Points, Region
from jfuzz._core.sharding import Placement
from jfuzz._core.types import Array, PyTree, take
from jfuzz._engine.attacks import Attacks
from jfuzz._engine.corpus import Corpus
from jfuzz._engine.goals import Goals, GoalTable
from jfuzz._engine.lane import Seeds
from jfuzz._engine.strategy import Strategy
from jfuzz._engine.suspects import Suspects
from jfuzz._engine.walkers import Walker


class Setup(NamedTuple):
    """All that `propose` and `update` know. The function itself is not part of it."""

    strategy: Strategy
    layout: Layout
    table: GoalTable | None  # None unless the search is guided.
    per_seed: int | None
    placement: Placement

    @property
    def guides_tokens(self) -> bool:
        return bool(self.table and self.layout.texts)


class Info(NamedTuple):
    """Counts of the lanes of one step."""

    failed: Array
    novel: Array
    cut_off: Array
    varied: Array  # Whether any two outputs differed.


class Totals(NamedTuple):
    """The sums of `Info`, as floats, which can't overflow."""

    failed: Array
    novel: Array
    cut_off: Array
    varied: Array
    tested: Array  # Per objective, the executions whose verdict meant something.


class State(NamedTuple):
    key: Array
    step: Array
    inputs: PyTree  # The seeds.
    regions: Region
    baselines: PyTree
    failed_at_start: Array  # Per seed and objective.
    seeds: Seeds
    fuel: Array  # The `while` iterations that one execution may take.
    lanes: Walker | Points  # Walkers if guided, else the last mutants.
    goals: Goals | None
    attacks: Attacks | None
    corpus: Corpus | None
    suspects: Suspects
    totals: Totals
    unusual: Array | None = None  # For texts, the ids whose rows in the function's tables are so.

    @property
    def points(self) -> Points:
        """Where each lane stands."""
        return self.lanes.point if isinstance(self.lanes, Walker) else self.lanes

    @property
    def width(self) -> int:
        return len(self.points.seed_index)

    def with_width(self, width: int) -> State:
        """With lanes repeated or left out evenly, so that each keeps its part in the schedule."""
        return self._replace(lanes=take(self.lanes, np.arange(width) * self.width // width))

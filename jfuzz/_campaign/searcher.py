"""What one call of `run` has settled, and the campaigns that it makes of that for any seeds."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from jfuzz._campaign.campaign import Budget, Campaign
from jfuzz._campaign.compiled import CompiledEngine
from jfuzz._campaign.progress import Progress
from jfuzz._campaign.search import Search
from jfuzz._core.clock import Clock
from jfuzz._core.sharding import Placement
from jfuzz._core.types import Array, PyTree
from jfuzz._frontends.target import arrays_of


@dataclasses.dataclass
class Searcher:
    search: Search
    params: PyTree
    placement: Placement
    key: Array
    feature_names: tuple[str, ...] | None
    clock: Clock
    progress: Progress

    @functools.cached_property
    def arrays(self) -> list[Array]:
        return self.placement.put(arrays_of(self.params))

    def compiled(self, seeds: PyTree, executions: float) -> CompiledEngine:
        self.progress.doing("compiling")
        return self.search.compiled(seeds, self.params, self.placement, executions, runs_once=True)

    def campaign(
        self, compiled: CompiledEngine, seeds: PyTree, budget: Budget, salt: int = 0
    ) -> Campaign:
        """Each `salt` gives another search."""
        key = self.key + np.uint32(salt % 2**32) if salt else self.key
        campaign = Campaign(compiled, key, seeds, self.arrays, budget, self.clock, self.progress)
        campaign.casebook.feature_names = self.feature_names
        return campaign

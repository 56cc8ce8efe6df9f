"""A short search from fresh seeds and its examination, compiled once and run many times."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._campaign.collecting import Collector
from jfuzz._core.types import Array, InputError, PyTree, Site, is_float
from jfuzz._engine import sizing
from jfuzz._engine.loop import Engine, State, open_seeds
from jfuzz._findings.casebook import Casebook, Examiner, Suspect
from jfuzz._results.result import Result


def fault_of(objective: str, site: Site | None) -> Any:
    """A line that spoils both the loss and its gradient is one fault."""
    return (site.file, site.line) if site else objective


class Round(Examiner):
    def __init__(self, engine: Engine, seeds: PyTree, arrays: list[Any]) -> None:
        super().__init__(engine)
        self._known: set[Any] = set()
        lowered = jax.jit(self._from_scratch).lower(
            np.zeros(2, np.uint32), seeds, arrays, np.int32(0)
        )
        self._search = lowered.compile()

    @classmethod
    def fitted(cls, engine_for: Callable[[int], Engine], seeds: PyTree, arrays: list[Any]) -> Round:
        """`engine_for(n)` has its default sizes halved `n` times. The training needs room too."""
        halvings = 0
        while True:
            round_ = cls(engine_for(halvings), seeds, arrays)
            memory: Any = round_._search.memory_analysis()
            needed = memory.temp_size_in_bytes + memory.output_size_in_bytes if memory else 0
            if needed <= sizing.device_memory() / 4 or not round_.engine.sizes.can_shrink:
                return round_
            halvings += int(np.ceil(np.log2(4 * needed / sizing.device_memory())))

    def _from_scratch(self, key: Array, seeds: PyTree, arrays: list[Any], steps: Array) -> Any:
        def step(_: Array, state: State) -> State:
            state, _ = self.engine.step(state, arrays)
            if self.engine.per_seed:
                wanting = open_seeds(state.suspects.waiting < state.suspects.wanted)
                state = state._replace(seeds=self.engine.placement.everywhere(wanting))
            return state

        state = lax.fori_loop(0, steps, step, self.engine.init(key, seeds, arrays))
        return state, lax.cond(state.failed_at_start.any(), _has_nan, lambda _: False, arrays)

    def search(self, key: Array, seeds: PyTree, arrays: list[Any], steps: int) -> State:
        state, spoilt = self._search(key, seeds, arrays, np.int32(steps))
        if spoilt:
            raise InputError("The parameters already hold NaN. Fuzz those of an earlier step.")
        return state

    def examine(self, state: State, arrays: list[Any], domain: Any, known: set[Any]) -> Result:
        """Faults that are `known` are located again, but not shrunk."""
        self._known = set(known)
        if np.any(np.asarray(state.failed_at_start)) or float(state.totals.failed):
            arrays = self.engine.placement.for_this_process(arrays)
        collector = Collector(Casebook(self, arrays), state, domain)
        collector.examine_seeds(state)
        collector.examine_suspects(state)
        return collector.result(state, "max_executions")

    def shrink(self, arrays: list[Any], suspect: Suspect, site: Site | None) -> Any:
        fault = fault_of(self.engine.objectives[suspect.objective].name, site)
        if fault in self._known:
            return None
        self._known.add(fault)
        return super().shrink(arrays, suspect, site)


def _has_nan(arrays: list[Any]) -> Array:
    return jnp.array([jnp.isnan(a).any() for a in arrays if is_float(a)], bool).any()

"""The engine compiled for `run`: its state is donated, and its sizes fit the memory."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jfuzz._campaign.processes import Processes
from jfuzz._core import compiling, sharding
from jfuzz._core.types import InputError, PyTree, shapes_of
from jfuzz._engine import sizing
from jfuzz._engine.loop import Engine, State
from jfuzz._findings.casebook import Examiner

HASTY_STEPS = 256  # Most searches end sooner than optimised code would take to compile.
_SMALL_LANE_BYTES = 1 << 20


class Dispatcher:
    """A small guided search on the CPU starts unoptimised, and switches at a fixed step."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.examiner = engine, Examiner(engine)
        self.is_small = engine.probe.lane_bytes[1] * max(engine.n_seeds / 64, 1) < _SMALL_LANE_BYTES
        self.starts_hasty = self.is_small and bool(
            engine.guide and compiling.usable(compiling.HASTY)
        )
        self.compile_seconds = 0.0
        self._init: Any = None
        self._lowered: Any = None
        self._advance: dict[bool, Any] = {}

    def compile(self, key: Any, seeds: PyTree, arrays: list[Any]) -> None:
        """Gets ready for the first step."""
        started, number = time.perf_counter(), np.int32(0)
        init = jax.jit(self.engine.init).lower(key, shapes_of(seeds), arrays)
        with ThreadPoolExecutor(1) as pool:
            compiled = pool.submit(init.compile, compiling.usable(compiling.BRISK))
            state = shapes_of(init.out_info)
            if self.engine.placement.mesh:
                state = jax.tree.map(
                    lambda a, place: a.update(sharding=place),
                    state,
                    compiled.result().output_shardings,
                )
            advance = jax.jit(self.engine.advance, donate_argnums=0)
            self._lowered = advance.lower(state, arrays, number, number)
            self._init = compiled.result()
        self.compile_seconds += time.perf_counter() - started
        self.prepare(0)

    @property
    def needed_bytes(self) -> int:
        """On each device, by the compiler's own account."""
        uses = [c.memory_analysis() for c in (self._init, *self._advance.values())]
        return max(
            use.argument_size_in_bytes
            + use.output_size_in_bytes
            - use.alias_size_in_bytes
            + use.temp_size_in_bytes
            if use
            else 0
            for use in uses
        )

    def init(self, key: Any, seeds: PyTree, arrays: list[Any]) -> State:
        if self._init is None:
            self.compile(key, seeds, arrays)
        return self._init(*self.engine.placement.put((key, seeds)), arrays)

    def is_ready(self, step: int) -> bool:
        return self._is_hasty(step) in self._advance

    def _is_hasty(self, step: int) -> bool:
        return self.starts_hasty and step < HASTY_STEPS

    def prepare(self, step: int) -> None:
        if self.is_ready(step):
            return
        started, hasty = time.perf_counter(), self._is_hasty(step)
        options = compiling.HASTY if hasty else compiling.BRISK if self.starts_hasty else {}
        self._advance[hasty] = self._lowered.compile(compiling.usable(options))
        self.compile_seconds += time.perf_counter() - started

    def placed(self, state: State) -> State:
        """With the parts that the host has changed back on their devices."""
        if not self.engine.placement.mesh:
            return jax.device_put(state)
        return jax.tree.map(sharding.put, state, self._init.output_shardings)

    def advance(
        self, state: State, arrays: list[Any], step: int, until: int, admitted_limit: int
    ) -> State:
        until = min(until, HASTY_STEPS) if self._is_hasty(step) else until
        limits = np.int32(until), np.int32(min(admitted_limit, 2**31 - 1))
        state = self.placed(state) if self.engine.placement.mesh else state
        return self._advance[self._is_hasty(step)](state, arrays, *limits)


def fitted(
    engine_for: Callable[[int], Engine], engine: Engine, key: Any, seeds: PyTree, arrays: list[Any]
) -> tuple[Dispatcher, State]:
    """A dispatcher and its first state. `engine_for(n)` has its default sizes halved `n` times."""
    processes, halvings = Processes(engine.placement), 0
    while True:
        dispatcher = Dispatcher(engine)
        excess = max(processes.exchange(_excess(dispatcher, key, seeds, arrays)))
        # A default leaves room to examine findings. The user's own size only has to fit.
        if excess <= (sizing.DEFAULT_SHARE if engine.sizes.can_shrink else 1):
            try:
                state = dispatcher.init(key, seeds, arrays)
                # No step is taken, but its memory is claimed.
                return dispatcher, jax.block_until_ready(dispatcher.advance(state, arrays, 0, 0, 0))
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                state = None  # type: ignore[assignment]
                if processes.mesh or not _is_out_of_memory(error):
                    raise
        if not engine.sizes.can_shrink:
            raise InputError(
                f"The search doesn't fit in memory with batch_size={engine.batch_size}, "
                f"corpus_size={engine.capacity} and {engine.n_seeds} seeds. Make them smaller, "
                "free some of the device's memory, or shard the parameters."
            )
        halvings += max(math.ceil(math.log2(max(excess / sizing.DEFAULT_SHARE, 1))), 1)
        engine = engine_for(halvings)


def _excess(dispatcher: Dispatcher, key: Any, seeds: PyTree, arrays: list[Any]) -> float:
    """The memory needed, as a share of the device's."""
    try:
        dispatcher.compile(key, seeds, arrays)
    except jax.errors.JaxRuntimeError as error:  # A GPU's or TPU's compiler may refuse already.
        if not _is_out_of_memory(error):
            raise
        return 1.5
    return dispatcher.needed_bytes / sizing.device_memory()


def _is_out_of_memory(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)

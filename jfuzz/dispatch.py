"""The engine compiled for `run`, with its state donated."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jfuzz import compiling
from jfuzz.engine.loop import Engine, State
from jfuzz.findings.casebook import Examiner
from jfuzz.types import PyTree, shapes_of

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

    def init(self, key: Any, seeds: PyTree, arrays: list[Any]) -> State:
        if self._init is None:
            started = time.perf_counter()
            init = jax.jit(self.engine.init).lower(key, seeds, arrays)
            with ThreadPoolExecutor(1) as pool:
                compiled = pool.submit(init.compile, compiling.usable(compiling.BRISK))
                number = np.int32(0)
                advance = jax.jit(self.engine.advance, donate_argnums=0)
                self._lowered = advance.lower(shapes_of(init.out_info), arrays, number, number)
                self._init = compiled.result()
            self.compile_seconds += time.perf_counter() - started
        return self._init(key, seeds, arrays)

    def is_ready(self, step: int) -> bool:
        return self._is_hasty(step) in self._advance

    def _is_hasty(self, step: int) -> bool:
        return self.starts_hasty and step < HASTY_STEPS

    def prepare(self, step: int) -> None:
        started, hasty = time.perf_counter(), self._is_hasty(step)
        options = compiling.HASTY if hasty else compiling.BRISK if self.starts_hasty else {}
        self._advance[hasty] = self._lowered.compile(compiling.usable(options))
        self.compile_seconds += time.perf_counter() - started

    def advance(
        self, state: State, arrays: list[Any], step: int, until: int, admitted_limit: int
    ) -> State:
        until = min(until, HASTY_STEPS) if self._is_hasty(step) else until
        limits = np.int32(until), np.int32(min(admitted_limit, 2**31 - 1))
        return self._advance[self._is_hasty(step)](state, arrays, *limits)

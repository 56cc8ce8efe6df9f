"""The checked arguments that `run`, `Fuzzer` and `Monitor` share, and the engine that they make."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from jfuzz import domains, objectives, strategies
from jfuzz._campaign.compiled import CompiledEngine
from jfuzz._core import examples
from jfuzz._core.clock import compiling_time
from jfuzz._core.sharding import Placement
from jfuzz._core.types import InputError, PyTree, require_count, shapes_of
from jfuzz._engine import sizing
from jfuzz._engine.engine import Engine
from jfuzz._engine.execute import Executor
from jfuzz._engine.guide import Guide
from jfuzz._engine.probe import Probe
from jfuzz._engine.strategy import Strategy
from jfuzz._findings.moving import Moving, Still
from jfuzz._frontends.target import Target, arrays_of
from jfuzz.domains._space import Space
from jfuzz.domains._weights import Weights
from jfuzz.objectives._base import Objective, as_objectives

KEPT_ENGINES = 8  # By a `Fuzzer` or a `Monitor`: one for each shape of seeds and parameters.
_MOVED_BYTES = 16 << 20  # Of moved params in one call. Each lane takes several copies of its own.


class Search(NamedTuple):
    fn: Callable[..., PyTree]
    objectives: tuple[Objective, ...]
    domain: PyTree
    params_domain: PyTree
    strategy: Strategy
    batched: bool
    batch_size: int | None
    per_seed: int | None

    @classmethod
    def of(
        cls,
        fn: Callable[..., PyTree],
        objective: Objective | list[Objective] | None = None,
        domain: PyTree = None,
        strategy: Strategy | None = None,
        batched: bool = False,
        batch_size: int | None = None,
        per_seed: int | None = None,
        params_domain: PyTree = None,
    ) -> Search:
        Target.of(fn, None, batched)
        if strategy is not None and not isinstance(strategy, Strategy):
            raise InputError(
                f"{strategy!r} is not a strategy. Call one, as in strategies.guided()."
            )
        return cls(
            fn,
            as_objectives(objectives.non_finite() if objective is None else objective),
            domains.from_seeds() if domain is None else domain,
            params_domain,
            strategy or strategies.guided(),
            batched,
            None if batch_size is None else require_count("batch_size", batch_size),
            None if per_seed is None else require_count("per_seed", per_seed),
        )

    def motion(self, params: PyTree, seeds: int) -> Still:
        target = Target.of(self.fn, params, self.batched)
        still = Still(target, self.objectives, self.domain)
        if self.params_domain is None:
            return still
        return Moving(still, Weights(self.params_domain, target, arrays_of(params), seeds))

    def compiled(
        self,
        seeds: PyTree,
        params: PyTree,
        placement: Placement,
        most_lanes: float = math.inf,
        **habits: bool,
    ) -> CompiledEngine:
        """Traces the function, and checks the seeds unless they are only shapes.

        `most_lanes` and the `habits` are those of `sizing.Wishes`.
        """
        motion, arrays = self.motion(params, examples.count(seeds)), shapes_of(arrays_of(params))
        with compiling_time():
            output = motion.target.output_shapes(arrays, shapes_of(seeds))
            seeds = motion.joined(seeds)
            like = examples.one_example(seeds)
            space = Space(motion.searched_domain, like)
            space.check(seeds)
            probe = Probe(motion.searched_target, motion.searched_objectives, arrays, like, output)
            wishes = sizing.Wishes(self.batch_size, self.per_seed, most_lanes, **habits)
            counts = examples.count(seeds), placement.mesh and placement.shares
            sizes = sizing.sizes(wishes, self.strategy, probe, space.layout, *counts)
            if motion.coarse_bytes and self.batch_size is None and not placement.mesh:
                at_once = min(max(_MOVED_BYTES // motion.coarse_bytes, 1), sizes.chunk)
                sizes = sizes._replace(chunk=at_once)
            needs = any(self.strategy.follows_gradient), self.per_seed is not None
            guide = Guide(probe, space, arrays, like, *needs) if self.strategy.is_guided else None
        executor = Executor(probe, space, self.strategy.coverage, guide)
        engine = Engine(executor, self.strategy, self.per_seed, placement)
        return CompiledEngine(engine, sizes, motion)

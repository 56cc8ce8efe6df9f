"""The checked arguments that `run`, `Fuzzer` and `Monitor` share, and the engine that they make."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jfuzz import domains, objectives, strategies
from jfuzz._campaign.campaign import Budget, Campaign
from jfuzz._campaign.compiled import CompiledEngine
from jfuzz._campaign.gradient_free import without_gradients
from jfuzz._campaign.hosted import HostedEngine
from jfuzz._campaign.progress import Progress
from jfuzz._core import examples
from jfuzz._core.clock import Clock, compiling_time
from jfuzz._core.sharding import Placement, UserLayout
from jfuzz._core.types import Array, InputError, PyTree, require_count, shapes_of
from jfuzz._engine import sizing
from jfuzz._engine.engine import Engine
from jfuzz._engine.execute import Executor
from jfuzz._engine.guide import Guide
from jfuzz._engine.probe import Probe
from jfuzz._engine.strategy import Strategy
from jfuzz._findings.moving import FixedParams, MovingParams
from jfuzz._frontends.host.function import HostFunction, needs_tracing
from jfuzz._frontends.target import Target, arrays_of
from jfuzz.domains._space import Space
from jfuzz.domains._weights import Weights
from jfuzz.objectives._base import Objective, as_objectives
from jfuzz.objectives._runtime import host_function_in, takes_crashes, with_crashes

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
    layout: UserLayout | None = None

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
        takes_host: bool = False,
    ) -> Search:
        Target.of(fn, None, batched)
        if strategy is not None and not isinstance(strategy, Strategy):
            raise InputError(
                f"{strategy!r} is not a strategy. Call one, as in strategies.guided()."
            )
        checks = as_objectives(objectives.non_finite() if objective is None else objective)
        for check in checks if params_domain is None else ():
            check.require_fit(domain)
        if host := host_function_in(fn, checks):
            if not takes_host or params_domain is not None:
                raise needs_tracing("params_domain" if takes_host else "A compiled search", host)
            checks = with_crashes(fn, checks)
            has_margins = not all(map(takes_crashes, checks))
            strategy = without_gradients(strategy or strategies.guided(), has_margins)
        return cls(
            fn,
            checks,
            domains.from_seeds() if domain is None else domain,
            params_domain,
            strategy or strategies.guided(),
            batched,
            None if batch_size is None else require_count("batch_size", batch_size),
            None if per_seed is None else require_count("per_seed", per_seed),
        )

    @property
    def host(self) -> HostFunction | None:
        """The function or a reference, if it is called and not traced."""
        return host_function_in(self.fn, self.objectives)

    def motion(self, params: PyTree, seeds: int) -> FixedParams:
        target = Target.of(self.fn, params, self.batched, self.layout)
        still = FixedParams(target, self.objectives, self.domain)
        if self.params_domain is None:
            return still
        return MovingParams(still, Weights(self.params_domain, target, arrays_of(params), seeds))

    def compiled(
        self,
        seeds: PyTree,
        params: PyTree,
        placement: Placement,
        most_lanes: float = math.inf,
        executions: float | None = None,
        is_pure: bool = False,
    ) -> CompiledEngine:
        """Traces the function, and checks the seeds unless they are only shapes.

        The last three arguments are those of `sizing.Wishes`.
        """
        motion, arrays = self.motion(params, examples.count(seeds)), shapes_of(arrays_of(params))
        wishes = sizing.Wishes(self.batch_size, self.per_seed, most_lanes, executions, is_pure)
        if self.host:
            if placement.mesh:
                raise needs_tracing("A search on a mesh", self.host)
            with compiling_time():
                space = Space(self.domain, examples.one_example(seeds))
                space.check(seeds)
            return HostedEngine(motion, space, self.strategy, wishes, seeds, arrays_of(params))
        with compiling_time():
            motion.target.learn(given := examples.one_example(seeds))
            output = motion.target.output_shapes(arrays, shapes_of(seeds))
            seeds = motion.joined(seeds)
            like = examples.one_example(seeds)
            space = Space(motion.searched_domain, like)
            space.check(seeds)
            charts = space.charts[: len(jax.tree.leaves(given))]
            motion.target.learn(given, (n for n, chart in enumerate(charts) if not chart.varies))
            probe = Probe(motion.searched_target, motion.searched_objectives, arrays, like, output)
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
        return self.search.compiled(seeds, self.params, self.placement, executions=executions)

    def campaign(
        self, compiled: CompiledEngine, seeds: PyTree, budget: Budget, salt: int = 0
    ) -> Campaign:
        """Each `salt` gives another search."""
        key = self.key + np.uint32(salt % 2**32) if salt else self.key
        campaign = Campaign(compiled, key, seeds, self.arrays, budget, self.clock, self.progress)
        campaign.log.feature_names = self.feature_names
        return campaign

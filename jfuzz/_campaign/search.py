"""The checked arguments that `run`, `Fuzzer` and `Monitor` share, and the engine that they make."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jfuzz import domains, mutators, objectives, strategies
from jfuzz._bounds.finiteness import quick_proof
from jfuzz._bounds.subject import Subject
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
_PROOF_SECONDS = 10.0  # Far more than it takes, so that a busy machine proves the same.
_PROVED_BYTES = 16 << 20  # Of params and seeds. Intervals take several copies of them in float64.
_BACKING_LANES, _BACKING_EXECUTIONS = 256, 2048  # Enough for the health checks.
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
    has_own_strategy: bool = False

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
        has_own_strategy = strategy is not None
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
            has_own_strategy=has_own_strategy,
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
        is_brief: bool = False,
    ) -> CompiledEngine:
        """Traces the function, and checks the seeds unless they are only shapes.

        The last four arguments are those of `sizing.Wishes`.
        """
        motion, arrays = self.motion(params, examples.count(seeds)), shapes_of(arrays_of(params))
        asked = most_lanes, executions, is_pure, is_brief
        wishes = sizing.Wishes(self.batch_size, self.per_seed, *asked)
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
    may_prove: bool = False

    @functools.cached_property
    def arrays(self) -> list[Array]:
        return self.placement.put(arrays_of(self.params))

    def compiled(self, seeds: PyTree, executions: float, is_brief: bool = False) -> CompiledEngine:
        self.progress.doing("compiling")
        given = seeds, self.params, self.placement
        return self.search.compiled(*given, executions=executions, is_brief=is_brief)

    def campaign(
        self, compiled: CompiledEngine, seeds: PyTree, budget: Budget, salt: int = 0
    ) -> Campaign:
        """Each `salt` gives another search."""
        key = self.key + np.uint32(salt % 2**32) if salt else self.key
        campaign = Campaign(compiled, key, seeds, self.arrays, budget, self.clock, self.progress)
        campaign.log.feature_names = self.feature_names
        return campaign

    def proved(self, seeds: PyTree) -> Campaign | None:
        """If no input can fail, the short search that has backed the proof up."""
        if not (self.may_prove and (arithmetic := self._proof(seeds))):
            return None
        search = self.search
        if not search.has_own_strategy:  # No hazard is within reach, so margins would lead nowhere.
            parts = [*search.strategy.plain_mutators, mutators.uniform()]
            search = search._replace(strategy=strategies.random_walk(mutators=parts))
        lanes = search.batch_size or _BACKING_LANES
        budget = Budget(max(_BACKING_EXECUTIONS, lanes), findings=1)
        given = seeds, self.params, self.placement, lanes, budget.executions
        campaign = self.campaign(search.compiled(*given, is_brief=True), seeds, budget)
        campaign.announces = False
        result = campaign.run()
        if result.status != "passed" or result.unconfirmed:
            return None
        campaign.proved_in = arithmetic
        return campaign

    def _proof(self, seeds: PyTree) -> str:
        """Of all that was asked. The prover knows of no mesh, and of no params that move."""
        search, arrays = self.search, arrays_of(self.params)
        if search.host or search.params_domain is not None or search.layout or self.placement.mesh:
            return ""
        is_small = sum(a.nbytes for a in jax.tree.leaves((arrays, seeds))) <= _PROVED_BYTES
        if not (is_small and all(check.proved_in == "floats" for check in search.objectives)):
            return ""
        with compiling_time():
            target = Target.of(search.fn, self.params, search.batched)
            subject = Subject(target, arrays, seeds, search.domain)
            return quick_proof(subject, search.objectives, _PROOF_SECONDS)

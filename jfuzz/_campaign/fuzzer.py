"""The search as pure functions, for use inside a program of your own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jfuzz import domains, objectives, strategies
from jfuzz._campaign.collecting import Collector
from jfuzz._core import examples
from jfuzz._core.noise import key_words
from jfuzz._core.sharding import Placement, host_view, tracing_on, typed_mesh, with_automatic_axes
from jfuzz._core.types import (
    Array,
    InputError,
    PyTree,
    choose,
    is_traced,
    require_count,
    shapes_of,
    take,
)
from jfuzz._engine import sizing, suspects
from jfuzz._engine.loop import Engine, Info, State
from jfuzz._findings.casebook import Casebook, Examiner
from jfuzz._frontends.target import Target, arrays_of
from jfuzz._results.result import Result
from jfuzz.domains._space import Space, require_room
from jfuzz.objectives._base import Objective, as_objectives


class Search(NamedTuple):
    """The checked arguments that `run` and `Fuzzer` share."""

    fn: Callable[..., Any]
    objectives: tuple[Objective, ...]
    domain: PyTree
    strategy: strategies.Strategy
    batched: bool
    batch_size: int | None

    @classmethod
    def of(
        cls, fn: Any, objective: Any, domain: PyTree, strategy: Any, batched: bool, batch_size: Any
    ) -> Search:
        Target.of(fn, None, batched)
        if strategy is not None and not isinstance(strategy, strategies.Strategy):
            raise InputError(
                f"{strategy!r} is not a strategy. Call one, as in strategies.guided()."
            )
        return cls(
            fn,
            as_objectives(objectives.non_finite() if objective is None else objective),
            domains.from_seeds() if domain is None else domain,
            strategy or strategies.guided(),
            batched,
            None if batch_size is None else require_count("batch_size", batch_size),
        )

    def engine(
        self, seeds: PyTree, params: PyTree, placement: Placement | None = None, **wishes: Any
    ) -> Engine:
        """Traces the function, and checks the seeds unless they are only shapes."""
        target, arrays = Target.of(self.fn, params, self.batched), shapes_of(arrays_of(params))
        target.output_shapes(arrays, shapes_of(seeds))
        space = Space(self.domain, examples.one_example(seeds))
        space.check(seeds)
        parts = target, self.objectives, space, self.strategy
        return Engine(
            *parts,
            arrays,
            shapes_of(seeds),
            sizing.Wishes(self.batch_size, **wishes),
            placement or Placement(),
        )


class Compiled:
    """An engine with its jitted functions, so that each is compiled once."""

    def __init__(self, engine: Engine, typed: Any) -> None:
        self.engine = engine
        specs = engine.specs
        self.init = jax.jit(with_automatic_axes(engine.init, typed, specs))
        self.step = jax.jit(with_automatic_axes(engine.step, typed, (specs, PartitionSpec())))
        self.refresh = jax.jit(with_automatic_axes(engine.refresh, typed, specs))

    @functools.cached_property
    def examiner(self) -> Examiner:
        return Examiner(self.engine)


class Fuzzer:
    """`init`, `step`, `refresh` and `metrics` are pure, and work under `jit`, `scan` and `cond`.

    The arguments are those of `jfuzz.run`. Nothing is donated, so an old state stays valid.

    >>> fuzzer = Fuzzer(jnp.log, domain=domains.box(-1, 2), strategy=strategies.uniform())
    >>> state = fuzzer.init(0, jnp.ones((1, 3)))
    >>> state, info = fuzzer.step(state)
    >>> fuzzer.result(state).findings[0].site.primitive
    'log'
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        objective: Any = None,
        domain: PyTree = None,
        strategy: strategies.Strategy | None = None,
        batched: bool = False,
        batch_size: int | None = None,
        mesh: jax.sharding.Mesh | None = None,
    ) -> None:
        self._search = Search.of(fn, objective, domain, strategy, batched, batch_size)
        self._placement = Placement.of(mesh, [])
        self._compiled: list[tuple[Any, Compiled]] = []

    def init(self, key: Any, seeds: PyTree, params: PyTree = None) -> State:
        """A fresh state: a pytree of arrays whose shapes depend only on those of the seeds."""
        words, seeds = key_words(key), examples.as_seeds(seeds)
        compiled = self._for(seeds, params, check_seeds=True)
        state = compiled.init(words, seeds, arrays_of(params))
        if not is_traced(state):
            require_room(host_view(state.regions))
        return state

    def step(self, state: State, params: PyTree = None) -> tuple[State, Info]:
        """Tries one batch. `info.failed` and `info.novel` count its inputs."""
        return self._for(_seed_shapes(state), params).step(state, arrays_of(params))

    def refresh(self, state: State, params: PyTree) -> State:
        """Evaluates what is stored again, after the parameters have changed."""
        return self._for(_seed_shapes(state), params).refresh(state, arrays_of(params))

    def metrics(self, state: State) -> dict[str, Array]:
        """Scalars for a logger. Failures are not yet confirmed; `result` does that."""
        return {
            "steps": state.step,
            "executions": jnp.float32(state.step) * len(state.streams[0]),
            "failures": state.totals.failed,
            "suspects": jnp.sum(state.suspects.status == suspects.WAITING),
            "failing_seeds": jnp.sum(state.failed_at_start.any(1)),
            "corpus_size": state.corpus.size if state.corpus else jnp.int32(0),
        }

    def suspects(self, state: State) -> tuple[PyTree, Array]:
        """Per seed, a failing input from it or else the seed, and which of the two. It is pure."""
        space = Space(self._search.domain, examples.one_example(state.inputs))
        found = state.suspects.waiting > 0
        seeds = take(state.inputs, slice(len(found)))
        first = suspects.FAULT_SLOTS
        codes = take(state.suspects.code, slice(first, first + len(found)))
        return choose(found, jax.vmap(space.decode)(codes, seeds), seeds), found

    def result(self, state: State, params: PyTree = None) -> Result:
        """Confirms, locates and shrinks, on the host. Pass the parameters that were searched."""
        if is_traced(state):
            raise InputError("result() runs on the host. Return the state from jit, then call it.")
        placement = Placement.of(None, arrays_of(params))
        compiled = self._for(_seed_shapes(state), params)
        with placement.context():
            arrays = placement.for_this_process(placement.put(arrays_of(params)))
            collector = Collector(Casebook(compiled.examiner, arrays), state, self._search.domain)
            collector.examine_seeds(state)
            collector.examine_suspects(state)
            return collector.result(state, "interrupted")

    def _for(self, seeds: PyTree, params: PyTree, check_seeds: bool = False) -> Compiled:
        target = Target.of(self._search.fn, params, self._search.batched)
        shapes = shapes_of((seeds, arrays_of(params)))
        typed = typed_mesh(arrays_of(params))
        signature = target.structure, target.static_leaves, jax.tree.flatten(shapes), typed
        compiled = next((c for known, c in self._compiled if known == signature), None)
        if compiled is None:
            with tracing_on(typed):
                given = seeds if check_seeds else shapes[0]
                compiled = Compiled(self._search.engine(given, params, self._placement), typed)
            if not is_traced(list(compiled.engine.probe.full_program.constants())):
                self._compiled.append((signature, compiled))
        elif check_seeds:
            compiled.engine.space.check(seeds)
        return compiled


def _seed_shapes(state: State) -> PyTree:
    """Without the padding that a mesh may add."""
    count = len(state.failed_at_start)
    return jax.tree.map(
        lambda a: jax.ShapeDtypeStruct((count, *a.shape[1:]), a.dtype), state.inputs
    )

"""The search as pure functions, for use inside a program of your own."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, PartitionSpec

from jfuzz import strategies
from jfuzz._campaign import audit, upgrading
from jfuzz._campaign.collecting import Collector
from jfuzz._campaign.compiled import CompiledEngine
from jfuzz._campaign.search import KEPT_ENGINES, Search
from jfuzz._core import compiling, examples
from jfuzz._core.clock import Clock
from jfuzz._core.noise import key_words
from jfuzz._core.settings import own_settings
from jfuzz._core.sharding import Placement, host_view, tracing_on, typed_mesh, with_automatic_axes
from jfuzz._core.types import Array, InputError, PyTree, choose, is_traced, shapes_of, take
from jfuzz._engine import suspects
from jfuzz._engine.sizing import Sizes
from jfuzz._engine.state import Info, State
from jfuzz._frontends.target import Target, arrays_of
from jfuzz._jaxpr.running import lapack
from jfuzz._results.result import Result
from jfuzz.domains._shapes import Shapes
from jfuzz.domains._space import Space, require_room


class _Pure:
    """A compiled engine's functions as single programs."""

    def __init__(self, compiled: CompiledEngine, typed: AbstractMesh | None) -> None:
        self.compiled, self.engine, specs = compiled, compiled.engine, compiled.engine.specs
        self.traced_for: Sizes | None = None
        self.init = compiling.jit(with_automatic_axes(self._init, typed, specs))
        self.step = compiling.jit(with_automatic_axes(self._step, typed, (specs, PartitionSpec())))
        self.refresh = compiling.jit(with_automatic_axes(self._refresh, typed, specs))

    def _init(self, key: Array, seeds: PyTree, arrays: list[Array]) -> State:
        sizes, regions = self.compiled.sizes, self.engine.space.regions(seeds)
        execute, self.traced_for = self.compiled.traced(arrays), sizes
        return self.engine.start(execute, key, seeds, regions, sizes.first, sizes.corpus)

    def _step(self, state: State, arrays: list[Array]) -> tuple[State, Info]:
        return self.engine.step(self.compiled.traced(arrays), self.fitted(state, arrays))

    def _refresh(self, state: State, arrays: list[Array]) -> State:
        return self.engine.refresh(self.compiled.traced(arrays), self.fitted(state, arrays))

    def fitted(self, state: State, arrays: list[Array]) -> State:
        """Changes only a state that was upgraded without its parameters."""
        batch = self.engine.executor.batch_shapes(state.inputs, state.width)
        coverage = jax.eval_shape(self.compiled.traced(arrays), state.fuel, batch).coverage
        baselines = upgrading.restructured(state.baselines, self.engine.probe.baseline_shapes)
        width = coverage and coverage.vector.shape[1]
        return upgrading.fitted(state._replace(baselines=baselines), self.engine.setup, width)


class Fuzzer:
    """A search that you step yourself, for example inside a jitted train step.

    The arguments are those of `jfuzz.run`, but the params can't move. All methods but `result` and
    `upgrade` are pure functions, which work under `jit`, `scan` and `cond`. No buffer is donated,
    so an old state stays valid.

    >>> import jax.numpy as jnp
    >>> from jfuzz import domains, strategies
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
        params_domain: PyTree = None,
    ) -> None:
        if params_domain is not None:
            raise InputError(
                "A Fuzzer gets new params at each step, so it can't also move them. Use "
                "jfuzz.run for params_domain, or make those params a part of the example."
            )
        self._search = Search.of(fn, objective, domain, strategy, batched, batch_size)
        self._placement = Placement.of(mesh, [])
        self._engines: list[tuple[Hashable, _Pure]] = []

    def init(self, key: Any, seeds: PyTree = None, params: PyTree = None) -> State:
        """Returns the state of a new search, which is a pytree of arrays with fixed shapes.

        Without seeds, they are drawn from a domain that knows its shapes. A state holds inputs of
        one shape, so if the domain's sizes vary, pass seeds of the shape to search.
        """
        if seeds is None:
            with own_settings(), jax.ensure_compile_time_eval():
                shapes = Shapes(self._search.domain, None, 0 if is_traced(key) else key)
            if shapes.count > 1:
                raise InputError(
                    "A Fuzzer's state has one shape, but this domain's sizes vary. Pass seeds of "
                    "the shape to search, or search them all with jfuzz.run."
                )
            (seeds,) = shapes.own_seeds
        given = key_words(key), examples.as_seeds(seeds), arrays_of(params)
        with own_settings():
            pure = self._for(given[1], params, check_seeds=True)
            if is_traced(given):
                return pure.init(*given)

            def compiled() -> Callable[..., State]:
                if pure.traced_for not in (None, pure.compiled.sizes):
                    pure.init.forget()
                return pure.init.executable(*given)

            state = pure.compiled.fitted("first", compiled, lambda init: init(*given))
        if not is_traced(state):
            require_room(host_view(state.regions))
        return state

    def step(self, state: State, params: PyTree = None) -> tuple[State, Info]:
        """Tries one batch of inputs, and returns `(state, info)`.

        `info.failed` counts the inputs that failed, and `info.novel` those with new coverage.
        """
        with own_settings():
            return self._for(_seed_shapes(state), params).step(state, arrays_of(params))

    def refresh(self, state: State, params: PyTree) -> State:
        """Evaluates the stored inputs again. Call it after the parameters have changed."""
        with own_settings():
            return self._for(_seed_shapes(state), params).refresh(state, arrays_of(params))

    def upgrade(self, saved: PyTree, params: PyTree = None, *, like: PyTree = None) -> State:
        """Converts the checkpoint of an earlier release, keeping its counts, suspects and corpus.

        Args:
            saved: What Orbax restores of that state without a target.
            params: With them, the state also gets the shapes that `step` returns, as a `scan`
                requires. Otherwise the first `step` may have to do that.
            like: One example, if it holds lists or pytree nodes of your own, which Orbax forgets.
        """
        state = saved if isinstance(saved, State) else upgrading.from_nested(saved)
        state = jax.tree.map(jnp.asarray, state)
        seeds = (
            _with_tuples(state.inputs)
            if like is None
            else upgrading.restructured(state.inputs, like)
        )
        state = state._replace(inputs=seeds)
        try:
            with own_settings():
                return self._for(_seed_shapes(state), params).fitted(state, arrays_of(params))
        except InputError:
            if params is not None:
                raise
            return state  # The function needs its parameters.

    def metrics(self, state: State) -> dict[str, Array]:
        """Returns scalars for a logger. The failures that they count are not yet confirmed."""
        return {
            "steps": state.step,
            "executions": jnp.float32(state.step) * state.width,
            "failures": state.totals.failed,
            "suspects": jnp.sum(state.suspects.status == suspects.WAITING),
            "failing_seeds": jnp.sum(state.failed_at_start.any(1)),
            "corpus_size": state.corpus.size if state.corpus else jnp.int32(0),
        }

    def suspects(self, state: State) -> tuple[PyTree, Array]:
        """Returns one input for each seed, and a bool for each that says whether it failed.

        Where no failure came from a seed, the input is the seed. Failures are not yet confirmed.
        """
        space = Space(self._search.domain, examples.one_example(state.inputs))
        found = state.suspects.waiting > 0
        seeds = take(state.inputs, slice(len(found)))
        first = suspects.FAULT_SLOTS
        codes = take(state.suspects.code, slice(first, first + len(found)))
        work = lapack.work_in(space.decode, *take((codes, seeds), 0))
        return choose(found, lapack.over_rows(space.decode, work, codes, seeds), seeds), found

    def result(self, state: State, params: PyTree = None) -> Result:
        """Confirms, locates and shrinks the failures so far, and returns a `Result`.

        It runs on the host, outside `jit`. Pass the parameters that were searched.
        """
        if is_traced(state):
            raise InputError("result() runs on the host. Return the state from jit, then call it.")
        placement = Placement.of(None, arrays_of(params))
        with own_settings():
            compiled = self._for(_seed_shapes(state), params).compiled
        with own_settings(), placement.context():
            arrays = placement.for_this_process(placement.put(arrays_of(params)))
            collector = Collector(compiled, state, arrays, Clock())
            collector.examine_seeds(state)
            collector.examine_suspects(state)
            collector.warnings["rows"] = audit.mixed_rows(collector, state)
            return collector.result(state, "interrupted")

    def _for(self, seeds: PyTree, params: PyTree, check_seeds: bool = False) -> _Pure:
        target, arrays = Target.of(self._search.fn, params, self._search.batched), arrays_of(params)
        shapes, typed = shapes_of((seeds, arrays)), typed_mesh(arrays)
        signature = target.signature, jax.tree.flatten(shapes), typed
        pure = next((pure for known, pure in self._engines if known == signature), None)
        if pure is None:
            with tracing_on(typed):
                given = seeds if check_seeds else shapes[0]
                pure = _Pure(
                    self._search.compiled(given, params, self._placement, is_pure=True), typed
                )
            if not is_traced(list(pure.engine.probe.full_program.constants())):
                self._engines = [(signature, pure), *self._engines][:KEPT_ENGINES]
        elif check_seeds:
            pure.engine.space.check(seeds)
        return pure


def _with_tuples(tree: PyTree) -> PyTree:
    """Orbax restores a tuple as a list, and an example holds a tuple more often."""
    if isinstance(tree, list):
        return tuple(map(_with_tuples, tree))
    return {k: _with_tuples(v) for k, v in tree.items()} if isinstance(tree, dict) else tree


def _seed_shapes(state: State) -> PyTree:
    """Without the padding that a mesh may add."""
    count = len(state.failed_at_start)
    return jax.tree.map(
        lambda a: jax.ShapeDtypeStruct((count, *a.shape[1:]), a.dtype), state.inputs
    )

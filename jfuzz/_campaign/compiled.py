"""The engine's executables, and the one back-off that makes their sizes fit the memory."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np

from jfuzz._campaign.checks import RowCheck
from jfuzz._campaign.processes import Processes
from jfuzz._core import compiling, examples, sharding
from jfuzz._core.clock import compiling_time
from jfuzz._core.codes import Region
from jfuzz._core.types import Array, InputError, PyTree, is_key, namespace, take
from jfuzz._engine import sizing
from jfuzz._engine.engine import Engine
from jfuzz._engine.execute import Batch, Execute, Reading
from jfuzz._engine.state import State
from jfuzz._engine.sweeps import Sweeper, Swept
from jfuzz._findings.examine import Examiner
from jfuzz._findings.moving import FixedParams
from jfuzz.domains._space import require_room
from jfuzz.objectives._runtime import host_function_in

Outcome = TypeVar("Outcome")
Executable = Callable[..., PyTree]
_MEMORY_ERRORS = jax.errors.JaxRuntimeError, ValueError
_SWEPT_LANES = 256  # On a CPU. More would leave its caches.
_MOST_COUNTED = 2**31 - 1
_REFUSED_EXCESS = 1.1  # Stands for the unknown need of a program that the compiler refused.


class CompiledEngine:
    """A state of NumPy arrays runs on the host around a compiled `execute`, and any other fused."""

    def __init__(self, engine: Engine, sizes: sizing.Sizes, motion: FixedParams) -> None:
        self.engine, self.sizes, self.motion = engine, sizes, motion
        follow_ups = [other for objective in motion.objectives for other in objective.follow_ups()]
        objectives = [
            *motion.objectives,
            *([] if host_function_in(motion.target.fn, motion.objectives) else follow_ups),
        ]
        self.examiner = Examiner(motion.target, objectives, engine.probe.as_traced, is_quiet=True)
        # Whether a batch of candidates is too much to try.
        self.is_dear = bool(motion.coarse_bytes)
        self.decode = compiling.jit(engine.space.decode, compiling.HASTY)
        self.decode_lanes = compiling.jit(jax.vmap(engine.executor.decoded), compiling.HASTY)
        self.row_check = RowCheck(motion.target)
        self.execute = compiling.jit(engine.executor.execute, compiling.BRISK)
        self._advance = compiling.jit(self._fused_advance, compiling.MUTATING, donates=True)
        self._place = compiling.jit(engine.placed, compiling.HASTY)
        self.sweeper = Sweeper(engine, sizes.first)
        self.may_sweep = self.sweeper.is_wanted and not (engine.placement.mesh or self.is_dear)
        self._sweep = compiling.jit(self.sweeper.sweep, compiling.MUTATING)
        self._shardings: PyTree = None
        self.fused_steps: Executable = self._advance

    def on_host(self, arrays: list[Array]) -> Execute:
        """`execute` for any number of NumPy rows. Every width shares one executable."""
        executable, lanes = None, self.sizes.chunk

        def execute(fuel: Array, batch: Batch) -> Reading:
            def run(chunk: Batch) -> Reading:
                nonlocal executable
                executable = executable or self.execute.executable(arrays, fuel, chunk)
                return executable(arrays, fuel, chunk)

            return in_chunks(run, lanes, batch)

        return execute

    def traced(self, arrays: list[Array]) -> Execute:
        return functools.partial(self.execute, arrays)

    def prepare_start(self, seeds: PyTree, arrays: list[Array]) -> None:
        """Compiles in another thread what `start` will need."""
        like = self._execute_like(arrays, self.motion.joined(seeds))
        self.execute.prepare(self._options(0), *like)

    def start_at_failure(self, key: Array, seeds: PyTree, arrays: list[Array]) -> State | None:
        """If the first seed fails where that is usual, a state for which no search is compiled."""
        engine, numbers = self.engine, range(len(self.engine.objectives))
        is_special = self.examiner.is_hosted or self.motion.moves or engine.placement.mesh
        if is_special or any(objective.expects_passing_seeds for objective in engine.objectives):
            return None
        confirmer = self.examiner.confirmer(take(seeds, 0))
        rows: list[tuple[np.ndarray, PyTree]] = []
        for x in (take(seeds, n) for n in range(examples.count(seeds))):
            with contextlib.nullcontext() if rows else compiling_time():
                judged = [one for n in numbers if (one := confirmer.judge(n, arrays, x, x))]
            is_plain = len(judged) == len(numbers) and not any(j.trial.raised for j in judged)
            if not (is_plain and (rows or any(j.failed for j in judged))):
                return None
            rows.append((np.array([j.failed for j in judged]), [j.trial.baseline for j in judged]))
        given = np.asarray(key), seeds, self.regions_of(seeds), self.sizes.first, self.sizes.corpus
        return engine.start(self.on_host(arrays), *given, examples.stacked(rows))

    def start(self, key: Array, seeds: PyTree, own_arrays: list[Array]) -> State:
        """The first state, on the host. `own_arrays` are parameters that need no other process."""
        self.ripen(0)
        regions = self.regions_of(seeds)

        def first_state(_: Executable) -> State:
            given = np.asarray(key), seeds, regions, self.sizes.first, self.sizes.corpus
            # A first batch also warms the executable up, and mustn't use up a short time limit.
            is_one_batch = examples.count(seeds) <= self.sizes.first
            with compiling_time() if is_one_batch else contextlib.nullcontext():
                return self.engine.start(self.on_host(own_arrays), *given)

        def compiled() -> Executable:
            return self.execute.executable(*self._execute_like(own_arrays, seeds))

        return self.fitted("chunk", compiled, first_state)

    def regions_of(self, seeds: PyTree) -> Region:
        regions, _ = self.engine.space.regions_on_host(seeds)
        require_room(regions)
        return regions

    def unrun(self, state: State) -> int:
        """How many lanes of the steps so far were left out."""
        return 0

    def _options(self, executions: float) -> compiling.Options:
        """Where speed allows it, a lane rounds as its input will when it is confirmed alone."""
        is_hasty = executions < self.sizes.hasty_until
        sums = compiling.OWN_SUMS if sizing.is_cheap(self.engine.probe) else {}
        return {**(compiling.HASTY if is_hasty else compiling.BRISK), **sums}

    def _execute_like(self, arrays: list[Array], seeds: PyTree) -> tuple[list[Array], Array, Batch]:
        return arrays, np.int32(0), self.engine.executor.batch_shapes(seeds, self.sizes.chunk)

    def ripen(self, executions: int) -> None:
        """Gives `execute` the code that a search of so many executions deserves."""
        self.execute.options = self._options(executions)

    def prepare_optimised(self, state: State, arrays: list[Array]) -> None:
        like = self._execute_like(arrays, state.inputs)
        self.execute.prepare(self._options(self.sizes.hasty_until), *like)

    def prepare_last_stage(self, state: State, arrays: list[Array]) -> None:
        wide = jax.eval_shape(lambda state: state.with_width(self.sizes.last), state)
        self._advance.prepare(self._advance.options, wide, arrays, np.int32(0), np.int32(0))

    def prepare_sweeps(self, state: State, arrays: list[Array]) -> None:
        parents = self.sweeper.parents(state, self.swept_lanes(state))
        self._sweep.prepare(self._sweep.options, arrays, parents, np.int32(0), np.int32(0))

    def swept_lanes(self, state: State) -> int:
        return min(self.sizes.last, _SWEPT_LANES) if compiling.on_cpu() else state.width

    def sweep(self, state: State, arrays: list[Array], first: int, batches: int) -> Swept:
        """Its `batches` are counted from `first`."""
        parents = self.sweeper.parents(state, self.swept_lanes(state))
        start = first % (_MOST_COUNTED // 2)
        swept = self._sweep(arrays, parents, np.int32(start), np.int32(start + batches))
        return swept._replace(batches=int(swept.batches) - start)

    def fused(self, state: State, arrays: list[Array], lanes: int) -> State:
        """The state on the devices, with those `lanes` or as many as fit there."""
        size = "first" if lanes == self.sizes.first else "last"
        placed, none, state = state, np.int32(0), sharding.host_view(state)

        def compiled() -> Executable:
            nonlocal placed
            placed = self.engine.placement.put(
                sharding.host_copy(state.with_width(getattr(self.sizes, size)))
            )
            placed = self._place(placed) if self.engine.placement.mesh else placed
            self._shardings = jax.tree.map(lambda a: a.sharding, placed)
            self.fused_steps = self._advance.executable(placed, arrays, none, none)
            return self.fused_steps

        # No step is taken, but its memory is claimed.
        return self.fitted(
            size, compiled, lambda run: jax.block_until_ready(run(placed, arrays, none, none))
        )

    def advance(
        self, state: State, arrays: list[Array], until: int, admitted_limit: float
    ) -> State:
        """`Engine.advance`. It uses up the state that it is given."""
        limits = np.int32(until), np.int32(min(admitted_limit, _MOST_COUNTED))
        if namespace(state.step) is np:
            return self.engine.advance(self.on_host(arrays), state, *limits)
        if self.engine.placement.mesh:  # The host may have changed some parts.
            state = jax.tree.map(sharding.put, state, self._shardings)
        return self.fused_steps(state, arrays, *limits)

    def _fused_advance(self, state: State, arrays: list[Array], *limits: Array) -> State:
        return self.engine.advance(self.traced(arrays), state, *limits)

    def fitted(
        self,
        size: str,
        compiled: Callable[[], Executable],
        first_use: Callable[[Executable], Outcome],
    ) -> Outcome:
        """Halves the default lanes until the executable fits, by its own account and in use.

        `size` names the field of `sizes` that it is compiled for.
        """
        processes = Processes(self.engine.placement)
        while True:
            lanes, (executable, excess) = getattr(self.sizes, size), _with_need(compiled)
            excess = max(processes.exchange(excess))
            can_shrink = self.sizes.is_default and lanes > self.sizes.shares
            # A default leaves room to examine findings. The user's own size only has to fit.
            if executable and excess <= (sizing.DEFAULT_SHARE if can_shrink else 1):
                try:
                    return first_use(executable)
                except _MEMORY_ERRORS as error:
                    if processes.mesh or not _is_out_of_memory(error):
                        raise
            if not can_shrink:
                raise InputError(
                    f"The search doesn't fit in memory with batch_size={lanes} and "
                    f"corpus_size={self.sizes.corpus}. Make them smaller, pass fewer seeds, free "
                    "some of the device's memory, or shard the parameters."
                )
            halvings = math.ceil(math.log2(max(excess / sizing.DEFAULT_SHARE, 2)))
            self.sizes = self.sizes.at_most(lanes >> halvings)


def in_chunks(run: Callable[[Batch], Outcome], lanes: int, batch: Batch) -> Outcome:
    """For a `run` that takes exactly so many `lanes`."""
    count = examples.count(batch.code)
    if count % lanes:
        batch = take(batch, np.minimum(np.arange(count + -count % lanes), count - 1))
    parts = [run(take(batch, slice(n, n + lanes))) for n in range(0, count, lanes)]
    return jax.tree.map(functools.partial(_joined, count), *parts)


def _joined(count: int, *parts: Array) -> Array:
    if is_key(parts[0]):
        return jax.numpy.concatenate(parts)[:count]
    return (np.concatenate(parts) if len(parts) > 1 else np.asarray(parts[0]))[:count]


def _with_need(compiled: Callable[[], Executable]) -> tuple[Executable | None, float]:
    """The executable, and the memory that it needs on each device, as a share of all."""
    try:
        executable = compiled()
    except _MEMORY_ERRORS as error:  # A GPU's or TPU's compiler may refuse already.
        if not _is_out_of_memory(error):
            raise
        return None, _REFUSED_EXCESS
    use = executable.memory_analysis() if isinstance(executable, jax.stages.Compiled) else None
    if not use:
        return executable, 0.0
    kept = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    return executable, (kept + use.temp_size_in_bytes) / sizing.device_memory()


def _is_out_of_memory(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)

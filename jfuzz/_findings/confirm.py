"""Runs one input alone, on the user's unmodified function under `jax.jit`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jfuzz._core import compiling
from jfuzz._core.clock import compiling_time
from jfuzz._core.types import Array, PyTree, Site
from jfuzz._findings import raised
from jfuzz._frontends.target import Target
from jfuzz._jaxpr.evaluate import MOST_ITERATIONS
from jfuzz._jaxpr.nnx_scopes import module_scopes
from jfuzz._jaxpr.program import Program, trace
from jfuzz._jaxpr.raising import Catcher
from jfuzz.objectives._base import Objective, Trial


class Confirmer:
    """The function, each reference or gradient, and each verdict are compiled apart.

    Compiled together they would fuse differently from what the user runs, and round differently.
    """

    def __init__(
        self, target: Target, objectives: Sequence[Objective], has_loops: bool = True
    ) -> None:
        """Without `has_loops`, it needn't trace the function to find out."""
        self.target, self.objectives = target, objectives
        self._output = _Jitted(target)
        self._observe = [_Jitted(functools.partial(o.observe, target)) for o in objectives]
        self._of_seed = [o.of_seed and compiling.jit(o.of_seed) for o in objectives]
        self._failed = [_Jitted(functools.partial(_failed, o)) for o in objectives]
        self._has_loops = has_loops
        self._guard: _Guard | None = None

    def trial(
        self,
        number: int,
        arrays: list[Any],
        x: PyTree,
        seed: PyTree,
        seed_arrays: list[Array] | None = None,
    ) -> Trial | None:
        """The trial of objective `number` if `x` fails it, and None if it passes.

        An input on which a callback raises fails every objective. `seed_arrays` are the seed's
        params, if they are not those of `x`.
        """
        objective, of_seed = self.objectives[number], self._of_seed[number]
        counts_loops = objective.iteration_limit is not None
        if not counts_loops and not self.ends(arrays, x):
            return None
        try:
            if counts_loops:
                observed = self._observed(number, arrays, x)
                output = self._output(arrays, x) if observed["ended"] else None
            else:
                output, observed = self._output(arrays, x), self._observed(number, arrays, x)
            if of_seed and (usual := self.output(seed_arrays or arrays, seed)) is None:
                return None
            trial = Trial(x, output, observed, of_seed and of_seed(usual))
            return trial if self._failed[number](trial) else None
        except _Raised as error:
            is_altered = error.by is self._observe[number] and not objective.observes_as_written
            if is_altered and not counts_loops:
                return None
            return Trial(x, None, None, None, self._guard_for(arrays, x).site(arrays, x, error))

    def _observed(self, number: int, arrays: list[Any], x: PyTree) -> PyTree:
        observes = self.objectives[number].observes(self.target)
        return self._observe[number](arrays, x) if observes else None

    def output(self, arrays: list[Any], x: PyTree) -> PyTree:
        """None if a callback raises."""
        try:
            return self._output(arrays, x)
        except _Raised:
            return None

    def ends(self, arrays: list[Any], x: PyTree) -> bool:
        """Whether all loops end. An endless one would hang the process and ignore Ctrl-C."""
        return not self._has_loops or self._guard_for(arrays, x).ends(arrays, x)

    def returns(self, arrays: list[Any], x: PyTree) -> bool:
        """Whether it ends, and raises nothing."""
        guard = self._guard_for(arrays, x)
        if not guard.ends(arrays, x):
            return False
        return not guard.program.may_raise or self.output(arrays, x) is not None

    def _guard_for(self, arrays: list[Any], x: PyTree) -> _Guard:
        if self._guard is None:
            others = [f.fn for f, o in zip(self._observe, self.objectives) if not o.reruns]
            with compiling_time(), module_scopes():
                program, _ = trace(
                    lambda *a: [self.target(*a), *(f(*a) for f in others)], arrays, x, raises=True
                )
            self._guard = _Guard(program)
        return self._guard


class _Ending(NamedTuple):
    fuel: Array
    raiser: Array
    iterations: list[Array]


class _Guard:
    """Runs a program so that it always returns, to see how the real one would end."""

    def __init__(self, program: Program) -> None:
        self.program, self._catcher = program, self._new_catcher(program)
        self._has_loops = program.uses("while")
        self._ending = compiling.jit(self._run, compiling.HASTY)

    @staticmethod
    def _new_catcher(program: Program) -> Catcher:
        return Catcher(program, np.int32(MOST_ITERATIONS), locates=True)

    def _run(self, *args: PyTree) -> _Ending:
        catcher = self._new_catcher(self.program)
        catcher.run(self.program, jax.tree.leaves(args))
        return _Ending(catcher.fuel, catcher.notes.first, catcher.notes.iterations or [])

    def ends(self, arrays: list[Array], x: PyTree) -> bool:
        if not self._has_loops:
            return True
        ending = self._ending(arrays, x)
        return bool(ending.fuel > 0 or ending.raiser >= 0)

    def site(self, arrays: list[Array], x: PyTree, error: Exception) -> Site:
        ending = self._ending(arrays, x)
        if ending.raiser < 0:
            return raised.site_of_error(error, None, ())
        raiser = self._catcher.raisers[int(ending.raiser)]
        counts = dict(zip(self._catcher.loops, map(int, ending.iterations)))
        return raised.site_of_error(error, raiser, [counts[loop] for loop in raiser.loops])


class _Raised(Exception):
    """A callback raised in the function `by`."""

    def __init__(self, by: _Jitted, error: Exception) -> None:
        super().__init__(str(error))
        self.by = by


def _failed(objective: Objective, trial: Trial) -> Array:
    return objective.judge(trial).failed


class _Jitted:
    """`jax.jit(fn)`. A function with a `checkify.check` gets the wrapper that jit requires."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn, self.compiled = fn, compiling.jit(fn)

    def __call__(self, *args: Any) -> Any:
        try:
            with raised.unlogged():
                return jax.block_until_ready(self._call(*args))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if raised.is_from_callback(error):
                raise _Raised(self, error) from error
            raise

    def _call(self, *args: Any) -> Any:
        try:
            return self.compiled(*args)
        except ValueError as error:
            if "checkify" not in str(error):
                raise
        from jax.experimental import checkify

        self.compiled = compiling.jit(lambda *args: checkify.checkify(self.fn)(*args)[1])
        return self.compiled(*args)

"""Runs one input alone, on the user's unmodified function under `jax.jit`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jfuzz._core import compiling
from jfuzz._core.clock import compiling_time
from jfuzz._core.types import Array, PyTree
from jfuzz._frontends.target import Target
from jfuzz._jaxpr.evaluate import MOST_ITERATIONS, evaluate
from jfuzz._jaxpr.program import trace
from jfuzz.objectives._base import Objective, Trial, nothing


class Confirmer:
    """The function, each reference or gradient, and each verdict are compiled apart.

    Compiled together they would fuse differently from what the user runs, and round differently.
    """

    def __init__(
        self, target: Target, objectives: Sequence[Objective], has_loops: bool = True
    ) -> None:
        """Without `has_loops`, it needn't trace the function to find out."""
        self.target, self.objectives = target, objectives
        self.output = _Jitted(target)
        self._observe = [_Jitted(functools.partial(o.observe, target)) for o in objectives]
        self._of_seed = [o.of_seed and compiling.jit(o.of_seed) for o in objectives]
        self._failed = [compiling.jit(functools.partial(_failed, o)) for o in objectives]
        self._ends: Callable[..., Array] | None = None if has_loops else _always

    def trial(self, number: int, arrays: list[Any], x: PyTree, seed: PyTree) -> Trial | None:
        """The trial of objective `number` if `x` fails it, and None if it passes."""
        counts_loops = self.objectives[number].iteration_limit is not None
        if not counts_loops and not self.ends(arrays, x):
            return None
        observes, of_seed = self.objectives[number].observe is not nothing, self._of_seed[number]
        observed: PyTree = self._observe[number](arrays, x) if observes else None
        baseline = of_seed and of_seed(self.output(arrays, seed))
        output = None if counts_loops and not observed["ended"] else self.output(arrays, x)
        trial = Trial(x, output, observed, baseline)
        return trial if self._failed[number](trial) else None

    def ends(self, arrays: list[Any], x: PyTree) -> bool:
        """Whether all loops end. An endless one would hang the process and ignore Ctrl-C."""
        if self._ends is None:
            others = [f.fn for f, o in zip(self._observe, self.objectives) if not o.reruns]
            with compiling_time():
                program, _ = trace(
                    lambda *a: [self.target(*a), *(f(*a) for f in others)], arrays, x
                )
            fuel = np.int32(MOST_ITERATIONS)
            guarded = compiling.jit(lambda *a: evaluate(program, jax.tree.leaves(a), fuel)[1] > 0)
            self._ends = guarded if program.uses("while") else _always
        return bool(self._ends(arrays, x))


def _failed(objective: Objective, trial: Trial) -> Array:
    return objective.judge(trial).failed


def _always(*args: PyTree) -> bool:
    return True


class _Jitted:
    """`jax.jit(fn)`. A function with a `checkify.check` gets the wrapper that jit requires."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn, self.compiled = fn, compiling.jit(fn)

    def __call__(self, *args: Any) -> Any:
        try:
            return self.compiled(*args)
        except ValueError as error:
            if "checkify" not in str(error):
                raise
        from jax.experimental import checkify

        self.compiled = compiling.jit(lambda *args: checkify.checkify(self.fn)(*args)[1])
        return self.compiled(*args)

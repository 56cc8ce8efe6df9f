"""Runs one input alone, on the user's unmodified function under `jax.jit`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jfuzz._core.types import PyTree
from jfuzz._frontends.target import Target
from jfuzz._jaxpr.evaluate import MOST_ITERATIONS, evaluate
from jfuzz._jaxpr.program import trace
from jfuzz.objectives._base import Objective, Trial


class Confirmer:
    """The function, each reference or gradient, and each verdict are compiled apart.

    Compiled together they would fuse differently from what the user runs, and round differently.
    """

    def __init__(self, target: Target, objectives: Sequence[Objective]) -> None:
        self.target, self.objectives = target, objectives
        self.output = _Jitted(lambda arrays, x: target(arrays, x))
        self._observe = [_Jitted(functools.partial(o.observe, target)) for o in objectives]
        self._baseline = [_Jitted(functools.partial(o.baseline, target)) for o in objectives]
        self._failed = [jax.jit(lambda trial, o=o: o.judge(trial).failed) for o in objectives]
        self._ends: Any = None

    def trial(self, number: int, arrays: list[Any], x: PyTree, seed: PyTree) -> Trial | None:
        """The trial of objective `number` if `x` fails it, and None if it passes."""
        counts_loops = self.objectives[number].iteration_limit is not None
        if not counts_loops and not self.ends(arrays, x):
            return None
        observed, baseline = self._observe[number](arrays, x), self._baseline[number](arrays, seed)
        output = None if counts_loops and not observed["ended"] else self.output(arrays, x)
        trial = Trial(x, output, observed, baseline)
        return trial if self._failed[number](trial) else None

    def ends(self, arrays: list[Any], x: PyTree) -> bool:
        """Whether all loops end. An endless one would hang the process and ignore Ctrl-C."""
        if self._ends is None:
            others = [f for f, o in zip(self._observe, self.objectives) if not o.reruns]
            program, _ = trace(lambda *args: [f(*args) for f in (self.output, *others)], arrays, x)
            fuel = np.int32(MOST_ITERATIONS)
            guarded = jax.jit(lambda *args: evaluate(program, jax.tree.leaves(args), fuel)[1] > 0)
            self._ends = guarded if program.uses("while") else lambda *args: True
        return bool(self._ends(arrays, x))


class _Jitted:
    """`jax.jit(fn)`. A function with a `checkify.check` gets the wrapper that jit requires."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn, self.compiled = fn, jax.jit(fn)

    def __call__(self, *args: Any) -> Any:
        try:
            return self.compiled(*args)
        except ValueError as error:
            if "checkify" not in str(error):
                raise
        from jax.experimental import checkify

        self.compiled = jax.jit(lambda *args: checkify.checkify(self.fn)(*args)[1])
        return self.compiled(*args)

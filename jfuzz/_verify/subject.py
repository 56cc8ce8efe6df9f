"""A function, its seeds and an objective, ready to be bounded and to be run."""

from __future__ import annotations

import functools
import math

import jax
import numpy as np

from jfuzz._core import compiling
from jfuzz._core.examples import count, one_example
from jfuzz._core.types import Array, PyTree, is_float, take
from jfuzz._findings.confirm import Confirmer
from jfuzz._frontends.target import _NEEDS_VALUES, Target, untraceable
from jfuzz._jaxpr.program import Program, Value
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._jaxpr.running.raising import catching, caught
from jfuzz._verify.grid import Grid
from jfuzz._verify.reals import clauses
from jfuzz._verify.reals.builder import Builder, Fixed
from jfuzz._verify.reals.graph import check_time
from jfuzz._verify.reals.lowering import Lowering
from jfuzz._verify.reals.problem import Problem
from jfuzz.objectives._base import Objective, Trial, any_of


class Subject:
    """`baselines` are those of the objective for all seeds, if they are at hand.

    Unless it `is_provable`, it can only run trials. Its slow steps raise `OutOfTime` after
    `deadline`.
    """

    def __init__(
        self,
        target: Target,
        arrays: list[Array],
        seeds: PyTree,
        objective: Objective,
        baselines: PyTree = None,
        deadline: float = math.inf,
    ) -> None:
        self.target, self.arrays, self.seeds, self.objective = target, arrays, seeds, objective
        self.confirmer = Confirmer(target, [objective])
        self._baselines, self.deadline = baselines, deadline
        self.in_floats = objective.proved_in == "floats"
        self.is_provable = objective.proved_in is not None
        if not self.is_provable:
            return
        baseline = functools.partial(objective.baseline, target)
        like = jax.eval_shape(baseline, arrays, one_example(seeds))
        try:
            operands = arrays, one_example(seeds), like
            self.program, _ = trace(self._judged, *operands, raises=True)
        except _NEEDS_VALUES as error:
            raise untraceable(f"The objective {objective.name}", error) from error
        self._may_raise = self.program.may_raise
        if self._may_raise:
            self.program, _ = trace(self._or_raises, *operands)
        self._has_baseline = bool(jax.tree.leaves(like))

    def _judged(self, arrays: list[Array], x: PyTree, baseline: PyTree) -> tuple[Array, PyTree]:
        """Whether `x` may fail, and the values that the objective reads."""
        y = self.target(arrays, x)
        observed = self.objective.observe(self.target, arrays, x, y)
        return self.objective.may_fail(Trial(x, y, observed, baseline)), (y, observed)

    def _or_raises(self, *operands: PyTree) -> list[Array]:
        """The outputs of `program`, where an error in a callback is a failure too."""
        (failed, *values), _, raisers = catching(self.program, jax.tree.leaves(operands))
        return [any_of([failed, *(~silence.kept for silence in raisers.values())]), *values]

    @property
    def baselines(self) -> PyTree:
        """One seed at a time, as a confirmation computes them, so that ties fall the same way."""
        if self._baselines is None and self._has_baseline:
            baseline = functools.partial(self.objective.baseline, self.target)
            # A seed that raises is refuted as it is, whatever its baseline.
            one = compiling.jit(
                functools.partial(caught, baseline) if self._may_raise else baseline
            )
            arrays, rows = jax.device_put(self.arrays), []
            for n in range(count(self.seeds)):
                rows.append(jax.device_get(one(arrays, take(self.seeds, n))))
                check_time(self.deadline)
            self._baselines = jax.tree.map(lambda *parts: np.stack(parts), *rows)
        return self._baselines

    @property
    def is_empty(self) -> bool:
        """Whether the verdict reads the input only through arrays without elements."""
        needed, meets_empty = {self.program.outputs[0]}, False
        for node in reversed(self.program.nodes):
            if not needed.isdisjoint(node.outputs):
                filled = [value for value in node.inputs if getattr(value.aval, "size", 1)]
                meets_empty |= len(filled) < len(node.inputs)
                needed.update(filled)
        return meets_empty and needed.isdisjoint(self.program.inputs)

    def program_values(self) -> list[Value]:
        made = (value for node in self.program.walk() for value in node.outputs)
        return [*self.program.inputs, *made]

    def trial(self, seed: int, x: PyTree) -> Trial | None:
        """The trial if `x` fails on the user's own function."""
        return self.confirmer.trial(0, self.arrays, x, take(self.seeds, seed))

    def problem(self, grid: Grid) -> Problem:
        """Raises `Unsupported` for what has no bound rule."""
        builder, program = Builder(len(grid.whole)), self.program
        lowering = Lowering(builder, self.deadline)
        baselines = [Fixed(leaf, True) for leaf in jax.tree.leaves(self.baselines)]
        args = [*map(Fixed, self.arrays), *grid.operands(builder), *baselines]
        lowering.run(program.keeping(program.outputs[:1]), args)
        network = set(program.keeping(program.outputs[1:]).nodes)
        atoms, claim = clauses.state(lowering, program, network)
        dtype = attack_dtype(program, grid)
        return Problem(*builder.finish(atoms), claim, grid.whole, dtype, grid.balls)


def attack_dtype(program: Program, grid: Grid) -> type[np.floating]:
    values = (*program.inputs, *(value for node in program.walk() for value in node.outputs))
    wide = any(v.aval.dtype == np.float64 for v in values if is_float(v.aval))
    wide |= bool((np.maximum(-grid.low, grid.high)[:, grid.whole] > 2**24).any())
    return np.float64 if wide else np.float32

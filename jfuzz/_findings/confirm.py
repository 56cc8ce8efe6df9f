"""Runs one input on the user's unmodified function, as `jax.jit` compiles it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jfuzz._core import compiling
from jfuzz._core.clock import compiling_time
from jfuzz._core.types import Array, PyTree, Site, take
from jfuzz._frontends.target import Target
from jfuzz._jaxpr.program import Program
from jfuzz._jaxpr.reading.annotating import annotated
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._jaxpr.running import lapack
from jfuzz._jaxpr.running.evaluator import MOST_ITERATIONS, reevaluated
from jfuzz._jaxpr.running.raising import Silence, catching, raisers_of
from jfuzz._locate import raised
from jfuzz.objectives._base import Objective, Trial, checks_raise, verdict_of


class Judged(NamedTuple):
    trial: Trial
    failed: bool
    tested: bool  # False for a pass that says nothing.
    size: float = 0.0


class Confirmer:
    """For examples of one shape.

    The function, each reference or gradient, and each verdict are compiled apart. Compiled together
    they would fuse differently from what the user runs, and round differently.

    Args:
        program: The function and what the objectives observe, if they were traced already.
        is_quiet: Whether to leave out prints and callbacks that log, as a search must.
    """

    def __init__(
        self,
        target: Target,
        objectives: Sequence[Objective],
        program: Program | None = None,
        is_quiet: bool = False,
    ) -> None:
        self.target, self.objectives = target, objectives
        self._program, self._is_quiet = program, is_quiet
        self._checks_raise = checks_raise(objectives)
        self._guard: _Guard | None = None
        self._compiled: dict[Hashable, _Jitted] = {}

    def judge(
        self,
        number: int,
        arrays: list[Array],
        x: PyTree,
        seed: PyTree,
        seed_arrays: list[Array] | None = None,
        batch: int = 0,
    ) -> Judged | None:
        """How `x` fares under objective `number`; None if that can't be told.

        An input on which a callback raises fails every objective. `seed_arrays` are the seed's
        params, if they are not those of `x`. With `batch`, so many copies of `x` run under `vmap`.
        """
        objective = self.objectives[number]
        counts_loops = objective.iteration_limit is not None
        if not counts_loops and not self.ends(arrays, x):
            return None
        try:
            baseline = None
            if objective.reads_seed:
                if (usual := self.output(seed_arrays or arrays, seed)) is None:
                    self._output(
                        arrays, x
                    )  # If this raises too, it fails. Otherwise nothing is known.
                    return None
                baseline = self._jitted(objective.of_seed)(usual)
            if batch:
                copies, baselines = take(take((x, baseline), None), np.zeros(batch, int))
                return self._worst_row(number, arrays, copies, baselines)
            if counts_loops:
                observed = self._observed(number, arrays, x, None)
                output = self._output(arrays, x) if observed["ended"] else None
            else:
                output = self._output(arrays, x)
                is_settled = objective.observes(self.target) and objective.is_settled_by(output)
                observed = None if is_settled else self._observed(number, arrays, x, output)
            trial = Trial(x, output, observed, baseline)
            failed, tested, size = self._jitted(verdict_of, objective)(trial)
            return Judged(trial, bool(failed), bool(tested), float(size))
        except _Raised as error:
            if error.is_observed and not objective.observes_as_written and not counts_loops:
                return None
            site = self._guard_for(arrays, x).site(arrays, x, error)
            return Judged(Trial(x, None, None, None, site), True, True)

    def trial(self, number: int, *args: PyTree) -> Trial | None:
        """As `judge`, but None unless the input fails."""
        judged = self.judge(number, *args)
        return judged.trial if judged and judged.failed else None

    def _worst_row(self, number: int, arrays: list[Array], xs: PyTree, baselines: PyTree) -> Judged:
        outputs = self.outputs_in_batch(arrays, xs)
        observed, (failed, tested, size) = self.judge_rows(number, arrays, xs, outputs, baselines)
        row = int(np.argmax(failed))
        x, y, seen, baseline = take((xs, outputs, observed, baselines), row)
        trial = Trial(x, y, seen, baseline, batch=len(failed))
        return Judged(trial, bool(failed[row]), bool(tested[row]), float(size[row]))

    def outputs_in_batch(self, arrays: list[Array], xs: PyTree) -> PyTree:
        """As `jit(vmap(fn))` gives them."""
        return self._runner(self._over_rows, arrays, take(xs, 0))(arrays, xs)

    def prepare(self, arrays: list[Array], x: PyTree) -> None:
        """Compiles in another thread what `output` needs."""
        self._runner(self.target, arrays, x).prepare(arrays, x)

    def prepare_batch(self, arrays: list[Array], x: PyTree, xs: PyTree) -> None:
        self._runner(self._over_rows, arrays, x).prepare(arrays, xs)

    def prepare_judge(self, number: int, arrays: list[Array], x: PyTree, *rows: PyTree) -> None:
        self._judge_of_rows(number, arrays, x).prepare(arrays, *rows)

    def _over_rows(self, arrays: list[Array], xs: PyTree) -> PyTree:
        return self._mapped(functools.partial(self.target, arrays), arrays, xs)

    def _mapped(
        self, fn: Callable[..., PyTree], arrays: list[Array], xs: PyTree, *known: PyTree
    ) -> PyTree:
        """Callbacks that log are left out first, as `vmap` refuses an ordered one."""
        program = self.program(arrays, take(xs, 0))
        quiet = functools.partial(reevaluated, fn) if program.left_out else fn
        return lapack.over_rows(quiet, lapack.work_of(program), xs, *known)

    def judge_rows(self, number: int, arrays: list[Array], xs: PyTree, *known: PyTree) -> PyTree:
        """For inputs with `known` outputs and baselines: what is observed, and each verdict."""
        return jax.device_get(self._judge_of_rows(number, arrays, take(xs, 0))(arrays, xs, *known))

    def _judge_of_rows(self, number: int, arrays: list[Array], x: PyTree) -> _Jitted:
        is_light = not self.objectives[number].observes(self.target)
        return self._runner(self._judge_rows, arrays, x, number, is_light=is_light)

    def _judge_rows(self, number: int, arrays: list[Array], xs: PyTree, *known: PyTree) -> PyTree:
        objective = self.objectives[number]

        def one(x: PyTree, y: PyTree, baseline: PyTree) -> PyTree:
            observed = objective.observe(self.target, arrays, x, y)
            return observed, verdict_of(objective, Trial(x, y, observed, baseline))

        return self._mapped(one, arrays, xs, *known)

    def _jitted(
        self,
        fn: Callable[..., PyTree],
        *first: Hashable,
        is_rewritten: bool = False,
        is_light: bool = True,
    ) -> _Jitted:
        if (key := (fn, *first)) not in self._compiled:
            bound = functools.partial(fn, *first)
            call = functools.partial(reevaluated, bound) if is_rewritten else bound
            options = compiling.HASTY if is_light else compiling.USUAL
            self._compiled[key] = _Jitted(call, options, self._checks_raise)
        return self._compiled[key]

    def _runner(
        self,
        fn: Callable[..., PyTree],
        arrays: list[Array],
        x: PyTree,
        *first: Hashable,
        is_light: bool = False,
    ) -> _Jitted:
        """For what calls the user's code."""
        program = self.program(arrays, x)
        is_rewritten = self._is_quiet and bool(program.left_out)
        return self._jitted(fn, *first, is_rewritten=is_rewritten, is_light=is_light)

    def _output(self, arrays: list[Array], x: PyTree) -> PyTree:
        return self._runner(self.target, arrays, x)(arrays, x)

    def _observed(self, number: int, arrays: list[Array], x: PyTree, y: PyTree) -> PyTree:
        objective = self.objectives[number]
        if not objective.observes(self.target):
            return None
        try:
            return self._runner(objective.observe, arrays, x, self.target)(arrays, x, y)
        except _Raised as error:
            error.is_observed = True
            raise

    def output(self, arrays: list[Array], x: PyTree) -> PyTree:
        """None if a callback raises."""
        try:
            return self._output(arrays, x)
        except _Raised:
            return None

    def program(self, arrays: list[Array], x: PyTree) -> Program:
        self._program = self._program or self._guard_for(arrays, x).program
        return self._program

    def ends(self, arrays: list[Array], x: PyTree) -> bool:
        """Whether all loops end. An endless one would hang the process and ignore Ctrl-C."""
        has_loops = self.program(arrays, x).uses("while")
        return not has_loops or self._guard_for(arrays, x).ends(arrays, x)

    def returns(self, arrays: list[Array], x: PyTree) -> bool:
        """Whether it ends, and raises nothing."""
        may_raise = self.program(arrays, x).may_raise
        return self.ends(arrays, x) and (not may_raise or self.output(arrays, x) is not None)

    def _guard_for(self, arrays: list[Array], x: PyTree) -> _Guard:
        def everything(arrays: list[Array], x: PyTree) -> PyTree:
            y = self.target(arrays, x)
            return y, [
                o.observe(self.target, arrays, x, y) for o in self.objectives if not o.reruns
            ]

        if self._guard is None:
            with compiling_time(), annotated():
                program, _ = trace(everything, arrays, x, raises=True, checks=self._checks_raise)
                self._guard = _Guard(program)
        return self._guard


class _Guard:
    """Runs a program so that it always returns, to see how the real one would end."""

    def __init__(self, program: Program) -> None:
        self.program, self._has_loops = program, program.uses("while")
        self._ending = compiling.jit(self._run, compiling.HASTY)

    def _run(self, *args: PyTree) -> tuple[Array, list[Silence]]:
        run = catching(self.program, jax.tree.leaves(args), MOST_ITERATIONS)
        return run.fuel, [*run.records.values()]

    def ends(self, arrays: list[Array], x: PyTree) -> bool:
        if not self._has_loops:
            return True
        fuel, silences = self._ending(arrays, x)
        return bool(fuel > 0) or not all(silence.kept for silence in silences)

    def site(self, arrays: list[Array], x: PyTree, error: Exception) -> Site:
        for raiser, silence in zip(raisers_of(self.program), self._ending(arrays, x)[1]):
            if not silence.kept:
                return raised.site_of_error(error, raiser, tuple(map(int, silence.iteration)))
        return raised.site_of_error(error, None, ())


class _Raised(Exception):
    """A callback raised, or a check failed."""

    is_observed = False  # Whether that was in what an objective observes.


class _Jitted:
    """`jax.jit(fn)`. A function with a `checkify.check` gets the wrapper that jit requires."""

    def __init__(
        self, fn: Callable[..., PyTree], options: compiling.Options, checks_raise: bool
    ) -> None:
        self.fn, self.compiled = fn, compiling.jit(fn, options)
        self._checks_raise, self._has_checks = checks_raise, False

    def __call__(self, *args: PyTree) -> PyTree:
        try:
            with raised.unlogged():
                result = jax.block_until_ready(self._checked(lambda compiled: compiled(*args)))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if raised.is_from_callback(error):
                raise _Raised(str(error)) from error
            raise
        if not self._has_checks:
            return result
        checked, result = result
        if self._checks_raise and (message := checked.get()):
            raise _Raised(message)
        return result

    def prepare(self, *args: PyTree) -> None:
        self._checked(lambda compiled: compiled.prepare(compiled.options, *args))

    def _checked(self, use: Callable[[compiling.Jitted], PyTree]) -> PyTree:
        try:
            return use(self.compiled)
        except ValueError as error:
            if "checkify" not in str(error):
                raise
        from jax.experimental import checkify

        self.compiled, self._has_checks = compiling.jit(checkify.checkify(self.fn)), True
        return use(self.compiled)

"""The function and its objectives as one program, run on a batch of lanes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.types import Array, PyTree, choose, is_float, take
from jfuzz._frontends.target import Target, untraceable
from jfuzz._jaxpr.analyses.cost import Cost, cost_of
from jfuzz._jaxpr.analyses.survey import unbatchable
from jfuzz._jaxpr.program import Program, Value
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._jaxpr.running.evaluator import evaluate, reevaluated
from jfuzz._jaxpr.running.raising import catching, caught, raisers_of
from jfuzz.objectives._base import Objective, Trial, any_of, checks_raise, summed_up

_LARGEST_PER_LANE = 1 << 16  # Parameters; above this, per-lane gradients of them cost too much.
# A solver raises only after its `max_steps`: by default 4,096 in Diffrax, each with inner loops.
_FUEL_TO_GIVE_UP = 500_000


class Outcome(NamedTuple):
    output: PyTree
    failed: Array  # Per objective.
    tested: Array  # Per objective.
    baselines: PyTree
    fuel: Array
    sizes: Array  # Per objective.


class Examined(NamedTuple):
    failed: Array
    tested: Array
    output: PyTree
    baselines: PyTree
    sizes: Array
    margins: PyTree
    observed: PyTree


class Probe:
    """`program` maps (arrays, x, baselines) to the fields of `Examined` that an `Outcome` has."""

    def __init__(
        self,
        target: Target,
        objectives: Sequence[Objective],
        arrays: list[Array],
        like: PyTree,
        output: PyTree,
    ) -> None:
        self.target, self.objectives = target, objectives
        large = sum(math.prod(a.shape) for a in arrays if is_float(a)) > _LARGEST_PER_LANE
        self.screens = [objective.screen() if large else None for objective in objectives]
        limits = [objective.iteration_limit for objective in objectives]
        self.counts_loops = np.array([limit is not None for limit in limits])
        # Enough for the function and for each objective that runs it again.
        self.least_fuel = max(10_000, 5 * max(limit or 0 for limit in limits) + 5)
        self.param_bytes = sum(a.size * a.dtype.itemsize for a in arrays)
        try:
            self.baseline_shapes = jax.eval_shape(self._baselines, output)
            operands = arrays, like, self.baseline_shapes
            options = {"raises": True, "checks": checks_raise(objectives)}
            self.full_program, self.shapes = trace(self._examine, *operands, **options)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise untraceable("The objective's property or reference", error) from error
        self.as_traced, self.may_raise = self.full_program, self.full_program.may_raise
        self._with_errors: list[int] = []  # The objectives whose last margin is that to raising.
        if self.may_raise:
            self.full_program, self.shapes = trace(self._examine_catching, *operands)
            self.least_fuel = max(self.least_fuel, _FUEL_TO_GIVE_UP)
        self.program = self.full_program.keeping(jax.tree.leaves(self.values[:5]))
        self.unbatchable = unbatchable(self.program, len(arrays))

    @property
    def values(self) -> Examined:
        return jax.tree.unflatten(jax.tree.structure(self.shapes), self.full_program.outputs)

    @property
    def error_margins(self) -> list[Value]:
        return [self.values.margins[number][-1] for number in self._with_errors]

    def _baselines(self, output: PyTree) -> list[PyTree]:
        return [o.of_seed(output) for o in self.objectives]

    def _examine(self, arrays: list[Array], x: PyTree, baselines: list[PyTree]) -> Examined:
        y = self.target(arrays, x)
        observed = [
            screen.lean(self.target, arrays, x) if screen else o.sketch(self.target, arrays, x, y)
            for o, screen in zip(self.objectives, self.screens)
        ]
        trials = [Trial(x, y, *known) for known in zip(observed, baselines)]
        verdicts = [o.judge(trial) for o, trial in zip(self.objectives, trials)]
        failed, tested, sizes = map(jnp.stack, zip(*map(summed_up, verdicts, trials)))
        return Examined(
            failed, tested, y, self._baselines(y), sizes, [v.margins for v in verdicts], observed
        )

    def _examine_catching(self, *operands: PyTree) -> Examined:
        """`full_program`, where a callback's error is a failure and voids every other verdict."""
        program, values = self.full_program, self.values
        out, _, records = catching(program, jax.tree.leaves(operands))
        quiet = [silence.kept for silence in records.values()]
        examined: Examined = jax.tree.unflatten(jax.tree.structure(self.shapes), out)
        owned = raisers_by_objective(program, self.objectives, values.output, values.observed)
        own = [[quiet[number] for number in numbers] for numbers in owned]
        self._with_errors = [number for number, flags in enumerate(own) if flags]
        raised = jnp.stack([any_of(~held for held in flags) for flags in own])
        void = any_of(~held for held in quiet)
        margins = [
            (*m, jnp.stack(flags)) if flags else m for m, flags in zip(examined.margins, own)
        ]
        failed, tested = (jnp.where(void, raised, a) for a in (examined.failed, examined.tested))
        return examined._replace(failed=failed, tested=tested, margins=margins)

    @functools.cached_property
    def cost(self) -> Cost:
        return cost_of(self.program, self.program.inputs[self.n_arrays :])

    @property
    def reads_input(self) -> bool:
        """Whether the output or a verdict depends on it."""
        judged = self.program.keeping([self.values.failed, *jax.tree.leaves(self.values.output)])
        read = {*judged.outputs, *(value for node in judged.nodes for value in node.inputs)}
        return not read.isdisjoint(judged.inputs[self.n_arrays :])

    @property
    def n_arrays(self) -> int:
        return sum(leaf is None for leaf in self.target.static_leaves)

    def outcome(self, values: Sequence[Array], fuel: Array) -> Outcome:
        """From the outputs of `program`."""
        failed, tested, output, baselines, sizes = jax.tree.unflatten(
            jax.tree.structure(self.shapes[:5]), values
        )
        failed, tested = (jnp.where(fuel > 0, a, self.counts_loops) for a in (failed, tested))
        return Outcome(output, failed, tested, baselines, jnp.asarray(fuel), sizes)

    def run(self, arrays: list[Any], x: PyTree, baselines: PyTree, fuel: Any) -> Outcome:
        run = evaluate(self.program, jax.tree.leaves((arrays, x, baselines)), fuel)
        return self.outcome(run.outputs, run.fuel)

    def _differentiate(self, measure: Callable[..., Any], arrays: list[Any], x: PyTree) -> Any:
        if self.may_raise:
            return caught(lambda *args: measure(self.target, *args), arrays, x)
        if not self.program.uses("conv_general_dilated"):
            return measure(self.target, arrays, x)
        return reevaluated(lambda *args: measure(self.target, *args), arrays, x)

    def with_screens(self, arrays: list[Any], xs: PyTree, outcomes: Outcome) -> Outcome:
        """Adds the failures that lean objectives miss, lane by lane, if the batch has any."""
        failed = outcomes.failed
        for number, (objective, screen) in enumerate(zip(self.objectives, self.screens)):
            if not screen:
                continue
            known = failed[:, number]
            # A bad lane spoils the batch's gradient even at zero weight, so it is replaced.
            others = choose(known, take(xs, jnp.argmin(known)[None]), xs)

            def alone(row: PyTree, objective: Objective = objective) -> Array:
                x, y = row
                observed = self._differentiate(objective.must_be_finite, arrays, x)
                return objective.judge(Trial(x, y, observed, None)).failed

            found = lax.cond(
                self._differentiate(screen.may_fail, arrays, others) & ~known.all(),
                lambda alone=alone: lax.map(alone, (xs, outcomes.output)),
                lambda known=known: known,
            )
            failed = failed.at[:, number].set(known | found)
        return outcomes._replace(failed=failed)


def raisers_by_objective(
    program: Program, objectives: Sequence[Objective], output: PyTree, observed: Sequence[PyTree]
) -> list[list[int]]:
    """For each objective, the numbers of the callbacks whose errors fail it.

    `output` and `observed` hold values of `program`. An error of the function itself is one
    fault, so it fails the first objective only.
    """
    own = set(program.keeping(jax.tree.leaves(output)).walk())
    observing = [set(program.keeping(jax.tree.leaves(seen)).walk()) - own for seen in observed]
    numbers: list[list[int]] = [[] for _ in objectives]
    for number, node in enumerate(raisers_of(program)):
        owners = [n for n, nodes in enumerate(observing) if node in nodes]
        for owner in [n for n in owners if objectives[n].observes_as_written] if owners else [0]:
            numbers[owner].append(number)
    return numbers

"""The function and its objectives as one program, run on a batch of lanes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.types import Array, PyTree, choose, is_float, take
from jfuzz._frontends.target import Target, untraceable
from jfuzz._jaxpr.evaluate import evaluate, with_fast_convolutions
from jfuzz._jaxpr.program import trace
from jfuzz._jaxpr.survey import unbatchable
from jfuzz.objectives._base import Objective, Trial

_LARGEST_PER_LANE = 1 << 16  # Parameters; above this, per-lane gradients of them cost too much.


class Outcome(NamedTuple):
    output: PyTree
    failed: Array  # Per objective.
    fuel: Array  # Loop iterations left. At 0 the execution was cut off and says nothing.


class Probe:
    """`program` maps (arrays, x, baselines) to (output, failed, margins, observed)."""

    def __init__(
        self, target: Target, objectives: Sequence[Objective], arrays: list[Any], like: PyTree
    ) -> None:
        self.target, self.objectives = target, objectives
        large = sum(math.prod(a.shape) for a in arrays if is_float(a)) > _LARGEST_PER_LANE
        self.screened = [large and objective.screen is not None for objective in objectives]
        limits = [objective.iteration_limit for objective in objectives]
        self.counts_loops = np.array([limit is not None for limit in limits])
        # Enough for the function and for each objective that runs it again.
        self.least_fuel = max(10_000, 5 * max(limit or 0 for limit in limits) + 5)
        try:
            self.baseline_program, self.baseline_shapes = trace(self._baselines, arrays, like)
            self.full_program, self.shapes = trace(
                self._examine, arrays, like, self.baseline_shapes
            )
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise untraceable("The objective's property or reference", error) from error
        self.output_values, self.failed_value, self.margin_values, self.observed_values = (
            jax.tree.unflatten(jax.tree.structure(self.shapes), self.full_program.outputs)
        )
        self.program = self.full_program.keeping(
            [self.failed_value, *jax.tree.leaves(self.output_values)]
        )
        self.unbatchable = unbatchable(self.program)

    def _baselines(self, arrays: list[Any], seed: PyTree) -> list[PyTree]:
        return [objective.baseline(self.target, arrays, seed) for objective in self.objectives]

    def _examine(self, arrays: list[Any], x: PyTree, baselines: list[PyTree]) -> Any:
        y = self.target(arrays, x)
        observed = [
            (o.lean if screened and o.lean else o.sketch or o.observe)(self.target, arrays, x)
            for o, screened in zip(self.objectives, self.screened)
        ]
        trials = zip(self.objectives, observed, baselines)
        verdicts = [o.judge(Trial(x, y, seen, baseline)) for o, seen, baseline in trials]
        return y, jnp.stack([v.failed for v in verdicts]), [v.margins for v in verdicts], observed

    @property
    def lane_bytes(self) -> tuple[int, int]:
        """The largest array that one lane makes, and the sum of them all."""
        varying, sizes = set(self.program.inputs[self.n_arrays :]), [1]
        for node in self.program.nodes:
            if not varying.isdisjoint(node.inputs):
                varying.update(node.outputs)
                inner = [n for body in node.bodies for n in body.walk()]
                avals = [v.aval for n in (node, *inner) for v in n.outputs]
                sizes += [a.size * a.dtype.itemsize for a in avals if hasattr(a, "size")]
        return max(sizes), sum(sizes)

    @property
    def reads_input(self) -> bool:
        outputs = self.program.keeping(self.program.outputs[1:])
        read = {*outputs.outputs, *(value for node in outputs.nodes for value in node.inputs)}
        return not read.isdisjoint(outputs.inputs[self.n_arrays :])

    @property
    def n_arrays(self) -> int:
        return sum(leaf is None for leaf in self.target.static_leaves)

    def over_lanes(self, fn: Callable[..., Any], *args: PyTree) -> PyTree:
        return lax.map(lambda row: fn(*row), args) if self.unbatchable else jax.vmap(fn)(*args)

    def baselines(self, arrays: list[Any], seed: PyTree, fuel: Any) -> PyTree:
        out, _ = evaluate(self.baseline_program, jax.tree.leaves((arrays, seed)), fuel)
        return jax.tree.unflatten(jax.tree.structure(self.baseline_shapes), out)

    def outcome(self, values: Sequence[Any], fuel: Any) -> Outcome:
        """From the outputs of `program`."""
        output = jax.tree.unflatten(jax.tree.structure(self.shapes[0]), values[1:])
        return Outcome(output, jnp.where(fuel > 0, values[0], self.counts_loops), jnp.asarray(fuel))

    def run(self, arrays: list[Any], x: PyTree, baselines: PyTree, fuel: Any) -> Outcome:
        return self.outcome(*evaluate(self.program, jax.tree.leaves((arrays, x, baselines)), fuel))

    def _differentiate(self, measure: Callable[..., Any], arrays: list[Any], x: PyTree) -> Any:
        if not self.program.uses("conv_general_dilated"):
            return measure(self.target, arrays, x)
        return with_fast_convolutions(lambda *args: measure(self.target, *args), arrays, x)

    def with_screens(self, arrays: list[Any], xs: PyTree, outcomes: Outcome) -> Outcome:
        """Adds the failures that lean objectives miss, lane by lane, if the batch has any."""
        failed = outcomes.failed
        for number in np.flatnonzero(self.screened).tolist():
            objective: Any = self.objectives[number]
            known = failed[:, number]
            # A bad lane spoils the batch's gradient even at zero weight, so it is replaced.
            others = choose(known, take(xs, jnp.argmin(known)[None]), xs)

            def alone(row: Any, objective: Any = objective) -> Array:
                x, y = row
                observed = self._differentiate(objective.observe, arrays, x)
                return objective.judge(Trial(x, y, observed, None)).failed

            found = lax.cond(
                self._differentiate(objective.screen, arrays, others) & ~known.all(),
                lambda alone=alone: lax.map(alone, (xs, outcomes.output)),
                lambda known=known: known,
            )
            failed = failed.at[:, number].set(known | found)
        return outcomes._replace(failed=failed)

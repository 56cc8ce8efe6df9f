"""From an input to a finding: the one way that `run`, `replay`, `explain` and `verify` all take."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.types import Array, PyTree, Site
from jfuzz._findings.confirm import Confirmer
from jfuzz._findings.host_trials import HostConfirmer, output_unread
from jfuzz._frontends.target import Target
from jfuzz._jaxpr.program import Program
from jfuzz._locate.case import Case
from jfuzz._locate.non_finite import is_bad_anywhere
from jfuzz._results import health
from jfuzz._results.recipe import Recipe
from jfuzz._results.result import Finding
from jfuzz.objectives._base import Objective, Trial
from jfuzz.objectives._runtime import host_function_in


class Failure(NamedTuple):
    """A confirmed one."""

    objective: int
    trial: Trial
    arrays: list[Array]  # The params that it fails with.
    seed: PyTree
    seed_arrays: list[Array]
    size: float = 0.0


class Examiner:
    """Confirms and locates the failures of one function, for examples of any shape.

    The options are those of `Confirmer`, and `kept` is that of a `Case`. It and `program` are for
    the first shape that it meets.
    """

    def __init__(
        self,
        target: Target,
        objectives: Sequence[Objective],
        program: Program | None = None,
        is_quiet: bool = False,
        kept: dict[Hashable, object] | None = None,
    ) -> None:
        self.target, self.objectives = target, objectives
        self.is_hosted = host_function_in(target.fn, objectives) is not None
        self._program, self._is_quiet, self._kept = program, is_quiet, kept
        self._shapes: dict[Hashable, tuple[Confirmer, dict[Hashable, object]]] = {}

    def _for_shape(self, x: PyTree) -> tuple[Confirmer, dict[Hashable, object]]:
        if (shape := tuple(map(np.shape, jax.tree.leaves(x)))) not in self._shapes:
            kind = HostConfirmer if self.is_hosted else Confirmer
            confirmer = kind(self.target, self.objectives, self._program, self._is_quiet)
            self._shapes[shape] = confirmer, {} if self._kept is None else self._kept
            self._program = self._kept = None
        return self._shapes[shape]

    def confirmer(self, x: PyTree) -> Confirmer:
        return self._for_shape(x)[0]

    def confirm(
        self,
        objective: int,
        arrays: list[Array],
        x: PyTree,
        seed: PyTree,
        seed_arrays: list[Array] | None = None,
        batch: int = 0,
    ) -> Failure | None:
        """None unless `x` fails. The arguments are those of `Confirmer.judge`."""
        judged = self.confirmer(x).judge(objective, arrays, x, seed, seed_arrays, batch)
        if not (judged and judged.failed):
            return None
        return Failure(objective, judged.trial, arrays, seed, seed_arrays or arrays, judged.size)

    def case(self, arrays: list[Array], x: PyTree) -> Case:
        return Case(self.target, arrays, x, kept=self._for_shape(x)[1])

    def _case_of(self, failure: Failure) -> Case:
        trial, seed = failure.trial, failure.seed

        def passing() -> PyTree:
            judged = self.confirmer(seed).judge(failure.objective, failure.arrays, seed, seed)
            return seed if judged and not judged.failed else None

        case = self.case(failure.arrays, trial.input)
        return dataclasses.replace(
            case,
            output=trial.output,
            observed=trial.observed,
            batch=trial.batch,
            find_passing=passing,
        )

    def locate(self, failure: Failure) -> Site | None:
        """None if no operation is at fault. Only a traceback names a line of a host function."""
        objective = self.objectives[failure.objective]
        if failure.trial.raised or host_function_in(self.target.fn, [objective]):
            return failure.trial.raised
        if failure.trial.batch and self.is_finite(failure):  # Alone, no line goes wrong.
            return None
        return objective.locate(self._case_of(failure))

    def is_finite(self, failure: Failure) -> bool:
        """Whether the failure is a wrong result, and not a NaN, an infinity or an error."""
        is_sought = self.objectives[failure.objective].seeks_non_finite
        return not (
            is_sought or failure.trial.output is None or is_bad_anywhere(failure.trial.output)
        )

    def finding(self, failure: Failure, site: Site | None, **fields: PyTree) -> Finding:
        objective, trial = self.objectives[failure.objective], failure.trial
        if not trial.raised:
            fields |= {"expected": objective.expected(trial)}
        if not trial.raised or objective.with_any_size():
            fields |= objective.facts(trial, self._case_of(failure))
        x, seed = jax.tree.map(jnp.asarray, (trial.input, failure.seed))
        runs_alone = not self.is_hosted and self.confirmer(x).program(failure.arrays, x).runs_alone
        return Finding(
            input=x,
            seed=seed,
            output=trial.output,
            objective=objective.name,
            site=site,
            recipe=dataclasses.replace(Recipe.of(self.target, objective), runs_alone=runs_alone),
            batch=trial.batch,
            **{"seed_index": 0, "execution": 0, **fields},
        )

    def unchecked(self, arrays: list[Array], x: PyTree) -> list[str]:
        """The health warnings about parts of the function that no objective saw."""
        warnings = [w for objective in self.objectives for w in objective.unchecked(self.target)]
        if self.is_hosted:
            return [*warnings, *output_unread(self.objectives)]
        program = self.confirmer(x).program(arrays, x)
        return [
            *warnings,
            *health.left_out(program.left_out if self._is_quiet else ()),
            *health.kernels_unopened(program),
        ]


def identity(site: Site | None) -> tuple[str, str, int] | None:
    return site.identity if site else None

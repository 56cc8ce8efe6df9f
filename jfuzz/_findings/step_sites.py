"""The step at which a rollout fails, where no one operation says so."""

from __future__ import annotations

import dataclasses
import inspect
import linecache

import jax
import numpy as np

from jfuzz._core.types import Site
from jfuzz._frontends.rollouts import Rollout
from jfuzz._frontends.target import Target
from jfuzz.objectives._base import Objective, Trial


def with_step(site: Site | None, target: Target, objective: Objective, trial: Trial) -> Site | None:
    """A site whose first iteration is the failing step. By default it is the step function."""
    if not isinstance(rollout := target.fn, Rollout):
        return site
    if objective.factory == "violates":
        step = int(trial.observed["passed"])
        if site and site.iteration[:1] == (step,):
            return site
        return _of_function(rollout, step)
    if objective.blame != "difference" or (site and site.iteration):
        return site
    if (row := _first_row_apart(rollout, objective, trial)) is None:
        return site
    return dataclasses.replace(site, iteration=(row,)) if site else _of_function(rollout, row)


def _first_row_apart(rollout: Rollout, objective: Objective, trial: Trial) -> int | None:
    """Of the outputs, if they are those of all steps."""
    if rollout.steps or not rollout.has_output:
        return None
    atol, rtol = objective.tolerance
    rows = []
    for a, b in zip(jax.tree.leaves(trial.output[1]), jax.tree.leaves(trial.observed[1])):
        own, other = (np.asarray(side).astype(np.complex128) for side in (a, b))
        apart = ~np.isclose(own, other, rtol, atol, equal_nan=True)
        rows += np.flatnonzero(apart.reshape(len(apart), -1).any(1))[:1].tolist()
    return min(rows, default=None)


def _of_function(rollout: Rollout, step: int) -> Site:
    code = getattr(inspect.unwrap(getattr(rollout.step, "func", rollout.step)), "__code__", None)
    file, line = (code.co_filename, code.co_firstlineno) if code else ("<unknown>", 0)
    return Site("step", file, line, source=linecache.getline(file, line).strip(), iteration=(step,))

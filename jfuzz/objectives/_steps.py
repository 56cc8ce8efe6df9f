"""Judges each step of a rollout, so that a fault can't pass before the end."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp
import numpy as np

from jfuzz._core.types import Array, InputError, PyTree, is_bool
from jfuzz._frontends.rollouts import Rollout
from jfuzz._frontends.target import Target
from jfuzz.objectives._base import Objective, Trial, Verdict


def at_every_step(objective: Objective) -> Objective:
    """For an objective that reads only the input and the output. Other functions see no change."""

    def observe(target: Target, arrays: list[Array], x: PyTree) -> PyTree:
        if not isinstance(rollout := target.fn, Rollout):
            return None
        if target.batched:
            raise InputError("A rollout takes one sequence at a time. Drop batched=True.")

        def start(returned: PyTree) -> PyTree:
            margins = objective.judge(Trial(x, returned, None, None)).margins
            far = [jnp.full(m.shape, is_bool(m) or np.inf, _summed_as(m)) for m in margins]
            return {"passed": np.int32(0), "failed": np.False_, "tested": np.False_, "margins": far}

        def update(so_far: PyTree, returned: PyTree) -> PyTree:
            verdict = objective.judge(Trial(x, returned, None, None))
            failed = so_far["failed"] | verdict.failed
            return {
                "passed": so_far["passed"] + jnp.where(failed, np.int32(0), np.int32(1)),
                "failed": failed,
                "tested": so_far["tested"] | verdict.tested,
                "margins": [*map(_least, so_far["margins"], verdict.margins)],
            }

        return target.with_fn(lambda state, xs: rollout.fold(state, xs, start, update))(arrays, x)

    def judge(trial: Trial) -> Verdict:
        if (seen := trial.observed) is None:
            return objective.judge(trial)
        return Verdict(seen["failed"], tuple(seen["margins"]), seen["tested"])

    return dataclasses.replace(objective, judge=judge, observe=observe, reruns=True, of_steps=True)


def _summed_as(margin: Array) -> np.dtype:
    return margin.dtype if is_bool(margin) or margin.dtype == np.float64 else np.dtype(np.float32)


def _least(so_far: Array, margin: Array) -> Array:
    return so_far & margin if is_bool(margin) else jnp.minimum(so_far, margin.astype(so_far.dtype))

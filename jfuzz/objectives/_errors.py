"""Verdicts for a function whose callbacks may raise. Such an error fails any objective."""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp

from jfuzz._core.types import Array, PyTree
from jfuzz._frontends.target import Target
from jfuzz._jaxpr.raising import caught
from jfuzz.objectives._base import Measure, Objective, Trial, Verdict, any_of


def verdicts_with_errors(
    target: Target,
    objectives: Sequence[tuple[Objective, Measure, PyTree]],
    arrays: list[Array],
    x: PyTree,
) -> tuple[PyTree, list[PyTree], list[Verdict]]:
    """The output; and for each (objective, its way to observe, its baseline), the other two.

    An error of the function itself is one fault, so it fails the first objective only.
    """
    y, quiet = caught(lambda *args: target(*args), arrays, x)
    raised, observed, verdicts = any_of(~held for held in quiet), [], []
    for number, (objective, observe, baseline) in enumerate(objectives):
        seen, in_observing = caught(lambda *args, f=observe: f(target, *args), arrays, x)
        verdict, own = caught(objective.judge, Trial(x, y, seen, baseline))
        void = raised | any_of(~held for held in in_observing)
        own = [*own, *in_observing * objective.observes_as_written, *quiet * (number == 0)]
        failed = (verdict.failed & ~void) | any_of(~held for held in own)
        failed &= ~raised if number else True
        margins = (*verdict.margins, *([jnp.stack(own)] if own else []))
        observed.append(seen)
        verdicts.append(Verdict(failed, margins, verdict.tested & ~void))
    return y, observed, verdicts

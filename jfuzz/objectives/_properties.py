"""Properties that the user states."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core import compiling
from jfuzz._core.types import Array, InputError, PyTree, Site, is_bool, is_key
from jfuzz._frontends.arguments import call_property
from jfuzz._frontends.rollouts import Rollout
from jfuzz._frontends.target import Target
from jfuzz._locate.case import Case, step_site
from jfuzz._locate.non_finite import nan_site
from jfuzz._locate.wrong_results import broken_property_site, silent_fault_site
from jfuzz.objectives._base import Objective, Trial, Verdict, any_of


def violates(prop: Callable[..., Any], *, name: str | None = None) -> Objective:
    """Fails where a property of your own doesn't hold.

    Args:
        prop: Called as `prop(x, y)` with the input and the output, and traced by JAX. It returns
            either bools, which must all be true, or numbers, which must all be above 0; zero and
            NaN fail. For a function of several arguments it may also be `prop(a, b, y)`.
        name: What the report calls this objective.

    >>> violates(lambda x, y: 1 - y.max(), name="below one").name
    'below one'
    """
    if not callable(prop):
        raise InputError(f"violates needs a function prop(x, y), not {prop!r}.")
    return Violates(prop=prop).replaced(name=name or "violates")


class Violates(Objective):
    """Of a rollout it observes every step, so that a fault can't pass before the end."""

    factory = "violates"
    reruns = True
    proved_in = "reals"
    test = """\
y = {fn}({args})
for margin in jax.tree.leaves({prop}({judged}, y)):
    assert np.all(margin > 0), margin
"""

    def __init__(self, prop: Callable[..., PyTree]) -> None:
        super().__init__(prop=prop)
        self.called = functools.partial(call_property, prop)

    def _verdict(self, x: PyTree, y: PyTree) -> Verdict:
        return judged_margins(call_property(self.options["prop"], x, y))

    def observes(self, target: Target) -> bool:
        return isinstance(target.fn, Rollout)

    def observe(self, target: Target, arrays: list[Array], x: PyTree, y: PyTree) -> PyTree:
        if not isinstance(rollout := target.fn, Rollout):
            return None
        if target.batched:
            raise InputError("A rollout takes one sequence at a time. Drop batched=True.")

        def start(returned: PyTree) -> PyTree:
            margins = self._verdict(x, returned).margins
            far = [jnp.full(m.shape, is_bool(m) or np.inf, _summed_as(m)) for m in margins]
            return {"passed": np.int32(0), "failed": np.False_, "tested": np.False_, "margins": far}

        def update(so_far: PyTree, returned: PyTree) -> PyTree:
            verdict = self._verdict(x, returned)
            failed = so_far["failed"] | verdict.failed
            return {
                "passed": so_far["passed"] + jnp.where(failed, np.int32(0), np.int32(1)),
                "failed": failed,
                "tested": so_far["tested"] | verdict.tested,
                "margins": [*map(_least, so_far["margins"], verdict.margins)],
            }

        return target.with_fn(lambda state, xs: rollout.fold(state, xs, start, update))(arrays, x)

    def judge(self, trial: Trial) -> Verdict:
        if (seen := trial.observed) is None:
            return self._verdict(trial.input, trial.output)
        return Verdict(seen["failed"], tuple(seen["margins"]), seen["tested"])

    def on_host(self) -> Objective:
        return self

    def locate(self, case: Case) -> Site | None:
        site = nan_site(case) or silent_fault_site(case)
        if (
            case.observed is not None
        ):  # Steps are judged as they run, so there is no result to change.
            step = int(case.observed["passed"])
            return (
                site if site and site.iteration[:1] == (step,) else step_site(case.target.fn, step)
            )
        return site or broken_property_site(case, functools.partial(self._holds, case))

    def _holds(self, case: Case, outputs: list[np.ndarray]) -> bool:
        leaves, structure = jax.tree.flatten(case.output)
        typed = [b if is_key(b) else a.astype(b.dtype) for a, b in zip(outputs, leaves)]
        verdict = case.cached(self._compiled)(case.x, jax.tree.unflatten(structure, typed))
        return bool(verdict.tested and not verdict.failed)

    def _compiled(self, case: Case) -> compiling.Jitted:
        return compiling.jit(self._verdict, compiling.HASTY)


def judged_margins(said: PyTree) -> Verdict:
    """Of what a property returned."""
    margins = tuple(map(jnp.asarray, jax.tree.leaves(said)))
    if not margins:
        raise InputError("prop(x, y) returned nothing. Return a bool or margins; don't assert.")
    failed = any_of(~(m if is_bool(m) else m > 0) for m in margins)
    return Verdict(failed, margins, any(m.size for m in margins))


def _summed_as(margin: Array) -> np.dtype:
    return margin.dtype if is_bool(margin) or margin.dtype == np.float64 else np.dtype(np.float32)


def _least(so_far: Array, margin: Array) -> Array:
    return so_far & margin if is_bool(margin) else jnp.minimum(so_far, margin.astype(so_far.dtype))

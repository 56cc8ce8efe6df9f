"""`jfuzz.explain`: the cause of a failure that someone already has."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from jfuzz import domains, objectives
from jfuzz._campaign.health import HealthWarning
from jfuzz._campaign.running import run
from jfuzz._core import examples
from jfuzz._core.clock import Clock
from jfuzz._core.readings import Readings
from jfuzz._core.settings import own_settings
from jfuzz._core.types import (
    Array,
    InputError,
    PyTree,
    is_float,
    is_integer,
    is_key,
    is_traced,
    take,
)
from jfuzz._findings.advising import Adviser, later
from jfuzz._findings.confirm import Confirmer
from jfuzz._findings.host_trials import (
    HostConfirmer,
    host_function_in,
    output_unread,
    with_crashes,
    with_usable_examples,
)
from jfuzz._findings.locate import Locator
from jfuzz._findings.measuring import by_layer
from jfuzz._findings.names import array_names, leaf_names
from jfuzz._findings.replaying import examined
from jfuzz._findings.train_steps import is_train_step
from jfuzz._frontends.host.calling import dtypes_of, hosting
from jfuzz._frontends.target import Target, arrays_of
from jfuzz._frontends.writes import Writing
from jfuzz._jaxpr.compact import any_of, nans
from jfuzz._jaxpr.nnx_scopes import traced_afresh
from jfuzz._jaxpr.tape import Tape
from jfuzz._results.recipe import Recipe
from jfuzz._results.result import Failures, Finding, Result
from jfuzz.objectives._base import Objective, Trial, as_objectives, has_non_finite, inexact_leaves

_ORDINARY = 8  # Inputs that are drawn to check a remedy with, since there are no seeds.


def explain(
    fn: Callable[..., PyTree],
    x: PyTree,
    *,
    params: PyTree = None,
    batched: bool = False,
    objective: Objective | Sequence[Objective] | None = None,
) -> Result:
    """Says why `fn` fails on this one example. Nothing is searched, and nothing is changed.

    Args:
        fn: A loss, a model, or a whole train step, as for `jfuzz.run`.
        x: One example, such as a minibatch, with no axis for seeds. It may hold NaN.
        params: If given, the call is `fn(params, x)`. It may be a `TrainState`, or
            `(model, optimizer)` for an NNX step that takes both.
        batched: Whether `fn` maps a batch of rows to a batch of outputs. `x` is then one row.
        objective: One or a list. By default it looks for NaN and infinity in the outputs and in
            what `fn` writes into NNX objects. If those are finite, it looks in the gradient,
            unless `fn` is a train step.

    Returns:
        A result with no findings if the example passes. Its `plot()` shows the largest magnitude
        in each layer.

    >>> import jax.numpy as jnp
    >>> result = explain(lambda x: jnp.log(x.sum(1)), jnp.array([[1.0, 2.0], [1.0, -3.0]]))
    >>> result.findings[0].site.primitive, result.findings[0].culprits
    ('log', ('x[1]',))
    """
    if is_traced((x, arrays_of(params))):
        raise InputError("explain needs real values: call it outside jit, grad and vmap.")
    clock = Clock()
    checks = () if objective is None else as_objectives(objective)
    if host_function_in(fn, checks):
        dtypes = dtypes_of(examples.as_only_seed(x))
        with clock.running(), own_settings(), hosting(fn, params, dtypes):
            result = _on_host(Target.of(fn, params, batched), checks, params, x)
        result = dataclasses.replace(with_usable_examples(result), seconds=clock.seconds)
    else:
        with clock.running(), own_settings(), traced_afresh():
            case = _Case(Target.of(fn, params, batched), arrays_of(params), x)
            if objective is None:
                findings = case.by_default()
            else:
                findings = [found for one in checks if (found := case.finding(one))]
            result = case.result(findings, clock)
    for warning in result.warnings:
        warnings.warn(warning, HealthWarning, stacklevel=2)
    return result


def _on_host(target: Target, checks: Sequence[Objective], params: PyTree, x: PyTree) -> Result:
    only = examples.as_seeds(examples.as_only_seed(x), "x", allows_nan=True)
    for check in checks:
        _require_no_seed(check)
    if not checks:
        output = HostConfirmer(target, []).output(arrays_of(params), take(only, 0))
        checks = [objectives.non_finite()] if inexact_leaves(output) else []
    found = examined(target, with_crashes(target.fn, checks), params, only)
    none = take(found.failures, slice(0))
    return dataclasses.replace(
        found,
        failures=none,
        seeds_of_failures=none.inputs,
        failed_seeds=np.array([False]),
        failed_at_start=found.failed_seeds,
        domain=repr(domains.fixed()),
        strategy="explain",
        warnings=output_unread(checks or [objectives.non_finite()]),
    )


def _require_no_seed(objective: Objective) -> None:
    if objective.of_seed:
        raise InputError(
            f"{objective.name} compares an input with its seed, and explain has no seed. "
            "Use jfuzz.run, or compare with a reference through differs_from."
        )


class _Case:
    def __init__(self, target: Target, arrays: list[Array], x: PyTree) -> None:
        self.only = examples.as_seeds(examples.as_only_seed(x), "x", allows_nan=True)
        self.target, self.arrays, self.x = target, arrays, take(self.only, 0)
        self.checked: list[str] = []
        self.warnings: list[str] = []
        self.writing, self.gradient = Writing.around(target), objectives.non_finite_grad()
        self.values = Locator(self.writing, [objectives.non_finite()])
        try:
            self.program = self.values.program(None, arrays, self.x)
        except Exception as error:
            if type(error).__name__ == "TraceContextError":  # A second trace would fail otherwise.
                raise InputError(
                    f"{target.name} changes an NNX object that it closes over. Pass what the step "
                    "takes as params, as in params=(model, optimizer). Flax may have left that "
                    "object half updated, so load it again first."
                ) from error
            target.output_shapes(arrays, self.only)  # It raises an error that says what to do.
            raise
        self.has_gradient = not is_train_step(self.program)

    def by_default(self) -> list[Finding]:
        if not self.program.outputs:
            raise InputError(
                f"{self.target.name} returns no arrays. Return the loss, or the state."
            )
        if found := self._bad_value():
            return [found]
        if not self.has_gradient:
            return []
        try:
            found = self.finding(self.gradient)
        except InputError as error:
            self.warnings.append(f"gradient_unchecked: {str(error).splitlines()[0]}")
        return [found] if found else []

    def _bad_value(self) -> Finding | None:
        """The output and the writes are compiled together, as `nnx.jit` would."""
        (plain,) = self.values.objectives
        self.checked.append(plain.name)
        if not (trial := self._trial(self.writing, plain)):
            return None
        site = self.values.site(0, self.arrays, trial, self.x)
        output = trial.output and trial.output[0]
        only_written = trial.output is not None and not has_non_finite(output)
        named = objectives.non_finite(state=True) if only_written else plain
        found = Finding(
            self.x, self.x, 0, output, plain.name, 0, site, recipe=Recipe.of(self.target, named)
        )
        return self._adviser(self.writing).advised(found, plain, self.arrays)

    def finding(self, objective: Objective) -> Finding | None:
        _require_no_seed(objective)
        trial = self._trial(self.target, objective)
        self.checked.append(objective.name)
        if not trial:
            return None
        site = Locator(self.target, [objective]).site(0, self.arrays, trial, self.x)
        how = site, objective.expected(trial)
        recipe = Recipe.of(self.target, objective)
        found = Finding(self.x, self.x, 0, trial.output, objective.name, 0, *how, recipe=recipe)
        return self._adviser(self.target).advised(found, objective, self.arrays)

    def _trial(self, target: Target, objective: Objective) -> Trial | None:
        has_loops = self.program.uses("while") or objective.reference is not None
        confirmer = Confirmer(target, [objective], has_loops)
        if objective.iteration_limit is None and not confirmer.ends(self.arrays, self.x):
            raise InputError(
                f"{target.name} never returns on this example: a while_loop doesn't end. To name "
                "the loop, pass objective=objectives.too_many_iterations(limit)."
            )
        return confirmer.trial(0, self.arrays, self.x, self.x)

    def _adviser(self, target: Target) -> Adviser:
        return Adviser(target, run, lambda found: _ordinary(found.input), domains.from_seeds())

    def _hidden_nans(self) -> list[str]:
        names = [*array_names(self.target, self.arrays), *leaf_names(self.x, "x")]
        leaves = [*self.arrays, *jax.tree.leaves(self.x)]
        bad = [name for name, a in zip(names, leaves) if any_of(nans(a))]
        others = f" and {len(bad) - 1:,} more arrays" * (len(bad) > 1)
        return [
            f"nan_given: There is NaN in {name}{others}, though no check failed."
            for name in bad[:1]
        ]

    def _layers(self, findings: list[Finding]) -> Readings:
        def tapes() -> Iterator[Tape]:
            yield self.values.record(None, self.arrays, self.x)
            if self.has_gradient:
                try:
                    yield Locator(self.target, [self.gradient]).record(0, self.arrays, self.x)
                except InputError:
                    return

        with traced_afresh():
            return by_layer(self.values.recorder, tapes(), findings[0].site if findings else None)

    def result(self, findings: list[Finding], clock: Clock) -> Result:
        none = take(self.only, slice(0))
        return Result(
            findings=findings,
            failures=Failures(none, np.zeros(0, np.int32)),
            failed_seeds=np.array([False]),
            failed_at_start=np.array([bool(findings)]),
            executions=1,
            seconds=clock.seconds,
            compile_seconds=clock.compile_seconds,
            warnings=self.warnings + ([] if findings else self._hidden_nans()),
            unconfirmed=0,
            stop_reason="seeds_done",
            function=self.target.name,
            objectives=tuple(self.checked),
            domain=repr(domains.fixed()),
            strategy="explain",
            seeds_of_failures=none,
            readings=later(functools.partial(self._layers, findings), None),
        )


def _ordinary(x: PyTree) -> PyTree:
    """Draws between the least and the greatest finite value of each leaf, and nearer the middle."""
    rng = np.random.default_rng(0)

    def draws(a: Array) -> Array:
        if is_key(a):
            return jax.numpy.stack([a] * _ORDINARY)
        shape, known = (_ORDINARY, *a.shape), a[np.isfinite(a)]
        if is_integer(a) and a.size == 1:  # A smaller index or count is usually valid too.
            return (a * rng.uniform(0, 1, shape)).astype(a.dtype)
        if not is_float(a) or not known.size:
            return rng.choice(known if known.size else np.zeros(1, a.dtype), shape)
        low, high = float(known.min()), float(known.max())
        low, high = (low, high) if low < high else (low - abs(low) / 2, high + (abs(low) / 2 or 1))
        shrink = np.geomspace(1, 0.03, _ORDINARY).reshape(-1, *[1] * a.ndim)
        middle = np.clip(0, low, high) if low < 0 else (low + high) / 2
        return (middle + shrink * (rng.uniform(low, high, shape) - middle)).astype(a.dtype)

    return jax.tree.map(draws, x)

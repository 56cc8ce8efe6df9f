"""`jfuzz.explain`: the cause of a failure that someone already has."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from jfuzz import domains, objectives
from jfuzz._campaign.running import run_campaign
from jfuzz._core import examples
from jfuzz._core.clock import Clock, later
from jfuzz._core.settings import own_settings
from jfuzz._core.sharding import UserLayout, gathered, host_copy, without_mesh
from jfuzz._core.types import (
    Array,
    InputError,
    PyTree,
    Readings,
    first_line,
    is_float,
    is_integer,
    is_key,
    is_traced,
    take,
)
from jfuzz._core.values import leaf_names
from jfuzz._findings.advising import Adviser
from jfuzz._findings.examine import Examiner, Failure
from jfuzz._findings.host_trials import HostConfirmer, with_usable_examples
from jfuzz._frontends.host.calling import dtypes_of, hosting
from jfuzz._frontends.target import Target, arrays_of, unsharded
from jfuzz._jaxpr.program import Program
from jfuzz._jaxpr.running.compact import any_of, nans
from jfuzz._jaxpr.running.tape import Tape
from jfuzz._locate.case import Case, array_names, is_train_step
from jfuzz._locate.readings import by_layer
from jfuzz._locate.widening import overflows_in
from jfuzz._results import health
from jfuzz._results.health import HealthWarning
from jfuzz._results.result import Failures, Finding, Result
from jfuzz.objectives._base import Objective, as_objectives, inexact_leaves
from jfuzz.objectives._runtime import host_function_in, with_crashes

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
    clock, layout = Clock(), UserLayout.of(arrays_of(params), x, False)
    with without_mesh(layout):
        params, x = unsharded(params, layout), gathered(x)
        only = examples.as_only_seed(x)
    target = Target.of(fn, params, batched, layout)
    checks = () if objective is None else as_objectives(objective)
    for check in checks:
        if check.compares_with_seed:
            raise InputError(
                f"{check.name} compares an input with its seed, and explain has no seed. "
                "Use jfuzz.run, or compare with a reference through differs_from."
            )
    is_hosted = host_function_in(fn, checks) is not None
    with (
        clock.running(),
        own_settings(),
        without_mesh(layout),
        hosting(fn, params, dtypes_of(only)),
    ):
        inquiry = _Inquiry(target, arrays_of(params), examples.as_seeds(only, "x", allows_nan=True))
        if is_hosted:
            inquiry.on_host(checks)
        else:
            inquiry.traced(checks)
        result = inquiry.result(clock)
    result = with_usable_examples(result) if is_hosted else result
    for warning in result.warnings:
        warnings.warn(warning, HealthWarning, stacklevel=2)
    return result


class _Inquiry:
    """`only` is the example, as the only one of some seeds."""

    def __init__(self, target: Target, arrays: list[Array], only: PyTree) -> None:
        self.target, self.only, self.case = target, only, Case(target, arrays, take(only, 0))
        self.findings: list[Finding] = []
        self.checked: list[str] = []
        self.warnings: list[str] = []
        self.program: Program | None = None
        target.learn(self.case.x)

    def on_host(self, checks: Sequence[Objective]) -> None:
        if not checks:
            output = HostConfirmer(self.target, []).output(self.case.arrays, self.case.x)
            checks = [objectives.non_finite()] if inexact_leaves(output) else []
        for check in with_crashes(self.target.fn, checks):
            if not (self.findings and self.findings[0].output is None):  # A crash fails them all.
                self._check(check)

    def traced(self, checks: Sequence[Objective]) -> None:
        self.program = program = self._trace()
        if not program.outputs:
            raise InputError(
                f"{self.target.name} returns no arrays. Return the loss, or the state."
            )
        for check in checks:
            self._check(check)
        if checks or self._check(plain := objectives.non_finite()):
            return
        values = (value.aval for node in program.walk() for value in node.outputs)
        has_half = any(is_float(a) and a.dtype == np.float16 for a in values)
        if has_half and any(map(self._check, plain.follow_ups())):
            return
        try:
            _ = is_train_step(program) or self._check(objectives.non_finite_grad())
        except InputError as error:
            self.warnings.append(f"gradient_unchecked: {first_line(error)}")
        # In float32 a hidden overflow is rare, so the float64 copy waits for a sign of one.
        if not (has_half or self.findings) and overflows_in(self.case, program):
            any(map(self._check, plain.follow_ups()))

    def _trace(self) -> Program:
        try:
            return self.case.program(self.target.with_writes if self.target.may_write else None)
        except Exception as error:
            if type(error).__name__ == "TraceContextError":  # A second trace would fail otherwise.
                raise InputError(
                    f"{self.target.name} changes an NNX object that it closes over. Pass what the "
                    "step takes as params, as in params=(model, optimizer). Flax may have left "
                    "that object half updated, so load it again first."
                ) from error
            self.target.output_shapes(self.case.arrays, self.only)  # Its error says what to do.
            raise

    def _check(self, objective: Objective) -> bool:
        """Whether the example fails it."""
        arrays, x = self.case.arrays, self.case.x
        program = None if objective.reference else self.program
        examiner = Examiner(self.target, [objective], program, kept=self.case.kept)
        confirmer = examiner.confirmer(x)
        if objective.iteration_limit is None and not confirmer.ends(arrays, x):
            raise InputError(
                f"{self.target.name} never returns on this example: a while_loop doesn't end. To "
                "name the loop, pass objective=objectives.too_many_iterations(limit)."
            )
        judged = confirmer.judge(0, arrays, x, x)
        self.checked.append(objective.name)
        self.warnings += examiner.unchecked(arrays, x)
        if not (judged and judged.failed):
            self.warnings += health.untested(not (judged and judged.tested), 1)
            return False
        failure = Failure(0, judged.trial, arrays, x, arrays, judged.size)
        finding = examiner.finding(failure, examiner.locate(failure))
        if self.program:
            adviser = Adviser(
                self.target,
                run_campaign,
                lambda found: _ordinary(found.input),
                domains.from_seeds(),
                arrays,
            )
            finding = adviser.advised(finding, objective)
        self.findings.append(finding)
        return True

    def _nans_given(self) -> list[str]:
        names = [*array_names(self.target, self.case.arrays), *leaf_names(self.case.x, "x")]
        bad = [name for name, a in zip(names, self.case.args) if any_of(nans(a))]
        others = f" and {len(bad) - 1:,} more arrays" if len(bad) > 1 else ""
        return [
            f"nan_given: There is NaN in {name}{others}, though no check failed."
            for name in bad[:1]
        ]

    def _layers(self, program: Program) -> Readings:
        def tapes() -> Iterator[Tape]:
            yield self.case.record(program)
            if not is_train_step(program):
                gradient = functools.partial(objectives.non_finite_grad().observe, self.target)
                with contextlib.suppress(InputError):  # It has no gradient.
                    yield self.case.record(self.case.program(gradient))

        site = self.findings[0].site if self.findings else None
        return by_layer(self.case.recorder(False), tapes(), site)

    def result(self, clock: Clock) -> Result:
        none, program = take(self.only, slice(0)), self.program
        given = self._nans_given() if program and not self.findings else []
        return Result(
            findings=self.findings,
            failures=Failures(none, np.zeros(0, np.int32), np.zeros(0, bool)),
            failed_seeds=np.array([False]),
            failed_at_start=np.array([bool(self.findings)]),
            executions=1,
            seconds=clock.seconds,
            compile_seconds=clock.compile_seconds,
            warnings=[*dict.fromkeys(self.warnings), *given],
            unconfirmed=0,
            stop_reason="seeds_done",
            function=self.target.name,
            objectives=tuple(self.checked),
            domain=repr(domains.fixed()),
            strategy="explain",
            seeds_of_failures=none,
            readings=later(lambda: self._layers(program), lambda error: None) if program else None,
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

    return jax.tree.map(draws, host_copy(x))

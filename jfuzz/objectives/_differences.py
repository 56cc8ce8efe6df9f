"""Outputs that must agree with those of a reference."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.types import (
    Array,
    InputError,
    PyTree,
    Site,
    is_complex,
    is_inexact,
    is_key,
)
from jfuzz._core.values import at_most, leaf_names, widened
from jfuzz._frontends.rollouts import Rollout
from jfuzz._frontends.target import Target, require_arrays
from jfuzz._jaxpr.analyses.differences import Gaps, Sides, distance, largest_size
from jfuzz._jaxpr.origins import KERNEL_MEMORY
from jfuzz._jaxpr.reading.flaws import UNWRITTEN_OUTPUT
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._jaxpr.running.copies import Copy
from jfuzz._jaxpr.running.tangents import follow
from jfuzz._locate import advice
from jfuzz._locate.case import Case, array_names, step_site
from jfuzz._locate.non_finite import is_bad_anywhere, one_sided_site
from jfuzz._locate.patterns import first_wrong_element, pattern_of
from jfuzz._locate.wrong_results import (
    Comparison,
    lost_precision_site,
    relative_gaps,
    silent_fault_site,
)
from jfuzz.objectives._base import (
    WITH_REFERENCE,
    Objective,
    Options,
    Shown,
    Trial,
    Verdict,
    any_of,
    inexact_leaves,
    widest_gap,
)
from jfuzz.objectives._differentiating import of_chosen, refusing_undifferentiable
from jfuzz.objectives._runtime import KernelErrors
from jfuzz.objectives._tolerances import (
    CLOSE,
    any_apart,
    largest,
    require_same_shapes,
    require_tolerance,
    within_tolerance,
)

_ATOL, _RTOL = 1e-5, 1e-3
_KEPT_SHARE = 0.5  # Of the gap. Shrinking it to the tolerance would make a bug look like rounding.
_PLAIN_SHARE = 0.05  # Of the largest output: a gap that nobody takes for rounding.
_TAIL_ULPS = 8  # Of float32 and float64. In half precision one last place is plain to see.
_MISCOMPILED = "one operation at a time it agrees, so the fault is in how JAX compiles it"


def differs_from(
    reference: Callable[..., PyTree],
    *,
    atol: float | None = None,
    rtol: float | None = None,
    gradient: bool | None = False,
) -> Objective:
    """Fails where the output is not that of a reference implementation.

    With no tolerance, it fails on a difference in logic, which remains when both run in float64,
    and where the function loses far more to rounding than the reference would in the same dtypes.

    Args:
        reference: Called exactly as the function is, with the same `params` and `batched`.
        atol, rtol: With either, it fails where `numpy.isclose(y, reference_y, rtol, atol,
            equal_nan=True)` is false. The other is then 1e-5 or 1e-3. So are both for a reference
            from `in_dtype`, which is there to differ by rounding.
        gradient: Whether to compare the backward passes too, under random cotangents. With None,
            that is done if the function holds a `custom_vjp`.
    """
    if not callable(reference):
        raise InputError(f"differs_from needs a reference function, not {reference!r}.")
    if atol is None and rtol is None and not isinstance(reference, Copy):
        return Differs(reference=reference, atol=None, rtol=None, gradient=gradient)
    atol, rtol = _ATOL if atol is None else atol, _RTOL if rtol is None else rtol
    require_tolerance(atol, rtol)
    return Differs(reference=reference, atol=atol, rtol=rtol, gradient=gradient)


class Differs(Objective):
    """It observes the reference's output; or `_Compared`, where it needs more."""

    factory = "differs_from"
    weight = 1.0
    kept_share = _KEPT_SHARE
    expects_passing_seeds = False  # A seed that differs is what a port is checked for.
    reference: Callable[..., PyTree]

    def __init__(self, **options: PyTree) -> None:
        super().__init__(**options)
        self.reference, self.gradient = options["reference"], options["gradient"]
        self.tolerance = None if options["atol"] is None else (options["atol"], options["rtol"])
        self.reports_margin = self.tolerance is not None
        if not self.gradient:
            self.proved_in = "reals"

    def _with_gradient(self, target: Target, arrays: list[Array], x: PyTree) -> bool:
        if self.gradient is False:
            return False
        return target.cached(_has_backward_rule, arrays, x) or bool(self.gradient)

    def _functions(
        self, target: Target, arrays: list[Array], x: PyTree
    ) -> list[Callable[..., PyTree]]:
        """Of `(arrays, x)`. Each gives its output, and `_Besides` or None."""
        both = target, target.with_fn(self.reference)
        has_slopes = self._with_gradient(target, arrays, x)
        of_params = not getattr(self.reference, "takes_no_params", False)
        written = target.cached(self._writes, arrays, x).compared

        def call(fn: Target, arrays: list[Array], x: PyTree) -> tuple[PyTree, _Besides | None]:
            if not (has_slopes or written):
                return fn(arrays, x), None
            y, slopes = _with_gradients(fn, of_params, arrays, x) if has_slopes else (None, [])
            y, state = fn.with_state(arrays, x) if written else (y, [])
            return y, _Besides(slopes, [state[n] for n in written])

        return [functools.partial(call, fn) for fn in both]

    def _writes(self, target: Target, arrays: list[Array], x: PyTree) -> _Writes:
        if not target.may_write or getattr(self.reference, "takes_no_params", False):
            return _Writes([], [])
        own, other = (_changes(fn, arrays, x) for fn in (target, target.with_fn(self.reference)))
        names = [*array_names(target, arrays), *leaf_names(x, "x")]
        writes = _Writes([], [])
        for n, (a, b, is_weight) in enumerate(zip(own, other, target.are_weights(arrays, x))):
            if (a and b) or (is_weight and (a or b)):
                writes.compared.append(n)
            elif a or b:
                writes.one_sided.append(names[n])
        return writes

    def _sides(self, target: Target, arrays: list[Array], x: PyTree) -> Sides:
        has_kinks = self._with_gradient(target, arrays, x)
        own, reference = self._functions(target, arrays, x)
        return Sides(own, reference, arrays, x, has_kinks)

    def observe(self, target: Target, arrays: list[Array], x: PyTree, y: PyTree) -> PyTree:
        own, reference = self._functions(target, arrays, x)
        expected = reference(arrays, x)
        require_same_shapes(y, expected[0])
        got = y, (None if expected[1] is None else own(arrays, x)[1])
        require_arrays(got, target.name)
        if self.tolerance:
            return expected[0] if expected[1] is None else _Compared(got, expected, None)
        sides = target.cached(self._sides, arrays, x)
        gaps = sides.gaps(*map(jax.tree.leaves, ((arrays, x), got, expected)))
        return _Compared(got, expected, gaps)

    @property
    def reads_seed(self) -> bool:
        return self.tolerance is None

    def of_seed(self, output: PyTree) -> PyTree:
        return [*map(largest_size, jax.tree.leaves(output))] if self.reads_seed else None

    def judge(self, trial: Trial) -> Verdict:
        got, expected, gaps = _compared(trial)
        if self.tolerance:
            return within_tolerance(got, expected, *self.tolerance)
        assert gaps
        logic, rounding = largest(gaps.logic_excess), _rounding_excess(trial, gaps)
        plain = [
            distance(*map(_as_floats, pair)) for pair in zip(*map(jax.tree.leaves, (got, expected)))
        ]
        slope = -jnp.log(sum(jnp.where(gap < np.inf, gap, 0).sum() for gap in plain) + 1e-30)
        margin = follow(-jnp.log(jnp.maximum(logic, rounding) + 1e-12), slope)
        size = jnp.where(logic > 1, largest(gaps.logic), largest(gaps.rounding))
        return Verdict((logic > 1) | (rounding > 1), (margin,), gaps.known, size)

    def may_fail(self, trial: Trial) -> Array:
        assert self.tolerance
        return any_apart(*_compared(trial)[:2], *self.tolerance)

    def for_proofs(self) -> Objective:
        """Over the reals there is no rounding to allow for, so a claim needs a tolerance."""
        if self.tolerance or self.gradient:
            return self
        return differs_from(self.reference, atol=_ATOL).replaced(name=self.name)

    def as_saved(self, options: Options) -> Objective:
        """`compare` turns the backward pass on by itself, where `differs_from` doesn't."""
        if self.gradient is not False or options.get("gradient", False) is False:
            return self
        return Differs(**self.options | {"gradient": options["gradient"]}).replaced(name=self.name)

    def on_host(self) -> Objective | None:
        if self.gradient:
            return None
        return _OnHost(**self.options).replaced(name=self.name)

    def follow_ups(self) -> tuple[Objective, ...]:
        return (KernelErrors(),)

    def unchecked(self, target: Target) -> list[str]:
        sides = target.made_by(self._sides)
        nodes = [
            node for both in sides for side in (both.own, both.reference) for node in side.unwidened
        ]
        warnings = [
            f"not_widened: {node.origin.site(node.name)} can't run in float64, so its rounding is "
            "allowed for, and a smaller difference in logic would be missed."
            for node in nodes[:1]
        ]
        if names := [name for writes in target.made_by(self._writes) for name in writes.one_sided]:
            listed = ", ".join(at_most([*dict.fromkeys(names)], "arrays"))
            warnings.append(
                f"state_uncompared: only one of the two changes {listed}, "
                "so that isn't compared. To compare it, return it from both."
            )
        lacks_params = target.structure and getattr(self.reference, "takes_no_params", False)
        has_rule = self.gradient is not False and any(target.made_by(_has_backward_rule))
        if lacks_params and (self.gradient or has_rule):
            # JAX derives the weights' gradients, unless a rule does, which may be wrong.
            name = "gradient_unchecked" if has_rule else "params_uncompared"
            warnings.append(
                f"{name}: the reference has weights of its own, so only the gradients "
                "of the example are compared. To compare a weight's, put it in the example."
            )
        narrowing = [node for both in sides if (node := both.hidden_narrowing)]
        return warnings + [
            f"narrow_inside: {node.origin.site(node.name)} rounds to {node.outputs[0].aval.dtype}, "
            "which no argument, output or step of the reference has. That much rounding is allowed "
            "for. If it isn't meant, pass atol= and rtol=."
            for node in narrowing[:1]
        ]

    def expected(self, trial: Trial) -> PyTree:
        return _compared(trial).expected[0]

    def _comparison(self, case: Case) -> Comparison:
        return Comparison(case, *self._functions(case.target, case.arrays, case.x))

    def _difference(self, case: Case) -> str:
        got, expected, gaps = _compared(case)
        if gaps:
            return "logic" if largest(gaps.logic_excess) > 1 else "rounding"
        if isinstance(self.reference, Copy) and self.reference.fn is case.target.fn:
            return "rounding"
        assert self.tolerance
        own, other = (widened(jax.tree.leaves(side)) for side in (got, expected))
        is_logic = case.cached(self._comparison).is_logic(case, own, other, self.tolerance)
        return "logic" if is_logic else "rounding"

    def _is_miscompiled(self, case: Case) -> bool:
        """Whether a plain gap comes only from a batch, a mesh or a kernel as it is compiled."""
        program, (got, expected, _) = case.cached(self._comparison).own, _compared(case)
        if not (case.batch or program.runs_alone) or self._difference(case) == "logic":
            return False
        truth = widened(jax.tree.leaves(expected))
        as_run, stepwise = (
            largest([*map(distance, widened(jax.tree.leaves(outputs)), truth)])
            for outputs in (got, case.record(program).outputs)
        )
        return bool(as_run > self.plain_size(case) and stepwise < _PLAIN_SHARE**2 * as_run)

    def locate(self, case: Case) -> Site | None:
        site, rollout = self._locate(case), case.target.fn
        if not isinstance(rollout, Rollout) or (site and site.iteration):
            return site
        if rollout.steps or not rollout.has_output:  # The outputs are not those of all steps.
            return site
        wrong = self._wrong(case)[
            len(jax.tree.leaves(case.output[0])) : len(jax.tree.leaves(case.output))
        ]
        if not (rows := [int(np.argwhere(a)[0, 0]) for a in wrong if a.any()]):
            return site
        return (
            dataclasses.replace(site, iteration=(min(rows),))
            if site
            else step_site(rollout, min(rows))
        )

    def _wrong(self, case: Case) -> list[np.ndarray]:
        """Which elements of each output and gradient fail."""
        got, expected, gaps = _compared(case)
        if gaps:
            is_logic = self._difference(case) == "logic"
            return [
                np.asarray(a) > 1 for a in (gaps.logic_excess if is_logic else gaps.rounding_excess)
            ]
        own, other = (widened(jax.tree.leaves(side)) for side in (got, expected))
        assert self.tolerance
        return [gap > 1 for gap in relative_gaps(own, other, self.tolerance)]

    def _locate(self, case: Case) -> Site | None:
        comparison, (got, expected, _) = case.cached(self._comparison), _compared(case)
        if self._is_miscompiled(case):
            return None
        if is_bad_anywhere((got, expected)):
            if site := one_sided_site(case, comparison.own, comparison.reference):
                # A slip in a mask gives NaN some lines later.
                is_logic = self._difference(case) == "logic"
                cured = comparison.departure_site(case, needs_cure=True) if is_logic else None
                is_output = site.chain and site.chain[0].result == UNWRITTEN_OUTPUT
                if cured and is_output:  # No line reads it, so the cure says more than the call.
                    evidence = f"On line {site.line}, {UNWRITTEN_OUTPUT}. {cured.evidence}"
                    return cured.replaced(evidence=evidence)
                if cured and site.primitive == KERNEL_MEMORY:
                    evidence = f"Or the fault is on line {cured.line}. {cured.evidence}"
                    return site.replaced(evidence=evidence)
                if is_logic and not (cured or site.evidence):
                    return site.replaced(evidence=f"The bad value begins here. {advice.OR_EARLIER}")
                return cured or site
        is_copy = isinstance(self.reference, Copy) or isinstance(case.target.fn, Copy)
        if not is_copy and (site := silent_fault_site(case)):
            return site
        if self._difference(case) == "logic":
            return comparison.departure_site(case)
        outputs = [widened(jax.tree.leaves(side)) for side in (got, expected)]
        tolerance = self.tolerance or (1.0, 0.0)
        if is_copy or not self.tolerance:
            sides = [(comparison.own, outputs[0]), (comparison.reference, outputs[1])]
            return lost_precision_site(case, sides if self.tolerance else sides[:1], tolerance)
        return comparison.rounding_site(case, outputs[0], outputs[1], tolerance)

    def is_located_once(self, trial: Trial) -> bool:
        """Aligning two runs needs an input with no round numbers in it."""
        got, expected, gaps = _compared(trial)
        is_logic = largest(gaps.logic_excess) > 1 if gaps else not isinstance(self.reference, Copy)
        return bool(is_logic) and not is_bad_anywhere((got, expected))

    def plain_size(self, trial: Trial | Case) -> float:
        sizes = (
            np.abs(a[np.isfinite(a)]) for a in widened(inexact_leaves(_compared(trial).expected))
        )
        return _PLAIN_SHARE * float(largest([*sizes]))

    def facts(self, trial: Trial, case: Case) -> dict[str, PyTree]:
        got, expected, gaps = _compared(trial)
        names = leaf_names(got[0], "y")
        if got[1] is not None:
            inputs = [*array_names(case.target, case.arrays), *leaf_names(case.x, "x")]
            floats = [*itertools.compress(inputs, map(is_inexact, case.args))]
            names += [
                f"the gradient of {name}" for name in floats[len(floats) - len(got[1].slopes) :]
            ]
            written = case.target.cached(self._writes, case.arrays, case.x).compared
            names += [f"the new {inputs[n]}" for n in written]
        own, other = (widened(jax.tree.leaves(side)) for side in (got, expected))
        difference, sizes = self._difference(case), []
        if gaps:
            as_run = max(
                gap.max(initial=0, where=b == b) for gap, b in zip(map(distance, own, other), other)
            )
            sizes = [
                f"{float(largest(gaps.logic)):.3g} in float64, and {as_run:.3g} as the code runs"
            ]
        if gaps and difference == "logic":  # As the code runs, rounding may hide the pattern.
            comparison = case.cached(self._comparison)
            own, other = comparison.exact_own(case.args), comparison.truth(case.args)
        wrong = self._wrong(case)
        remarks = [
            *first_wrong_element(names, jax.tree.leaves(got), jax.tree.leaves(expected), wrong),
            *(f"the widest gap is {size}" for size in sizes),
            *pattern_of(names, own, other, wrong),
        ]
        if self._is_miscompiled(case):
            return {"remarks": (*remarks, _MISCOMPILED)}
        return {"difference": difference, "remarks": tuple(remarks)}

    @classmethod
    def describe(cls, finding: Shown, options: Options) -> list[str]:
        """The remarks have it all, but for a host function there are none."""
        return [] if finding.remarks else widest_gap(finding, "reference")

    @classmethod
    def test_for(cls, finding: Shown, options: Options) -> tuple[str | None, dict[str, PyTree]]:
        is_plain = options["atol"] is not None and options.get("gradient", False) is False
        if is_plain and finding.output is not None and finding.expected is not None:
            tolerance = options["atol"], options["rtol"]  # What differs may be what a step writes.
            is_plain = bool(within_tolerance(finding.output, finding.expected, *tolerance).failed)
        return WITH_REFERENCE + CLOSE if is_plain else "", {}


class _OnHost(Objective):
    """A function that is called can't be widened, so the allowance follows from its dtypes."""

    weight = 1.0
    expects_passing_seeds = False
    _ULPS = 64  # Of the largest output.

    def __init__(self, **options: PyTree) -> None:
        self.factory = Differs.factory  # type: ignore[misc]
        super().__init__(**options)
        self.reference = options["reference"]

    def judge(self, trial: Trial) -> Verdict:
        if self.options["atol"] is not None:
            return within_tolerance(
                trial.output, trial.observed, self.options["atol"], self.options["rtol"]
            )
        floats = inexact_leaves((trial.output, trial.observed))
        eps = max((float(jnp.finfo(a.dtype).eps) for a in floats), default=0.0)
        sizes = [
            jnp.where(jnp.isfinite(a), jnp.abs(a), 0)
            for a in inexact_leaves((trial.observed, trial.input))
        ]
        atol = jnp.maximum(_ATOL, self._ULPS * eps * largest(sizes) if eps > 1e-6 else 0)
        verdict = within_tolerance(trial.output, trial.observed, atol, max(_RTOL, self._ULPS * eps))
        outputs = inexact_leaves(trial.observed)  # Zeros would pass for outputs within `atol`.
        is_telling = any_of(jnp.abs(a) > _ATOL for a in outputs) | (not outputs)
        return verdict._replace(tested=verdict.tested & is_telling)

    def unchecked(self, target: Target) -> list[str]:
        if self.options["atol"] is not None:
            return []
        return [
            "not_widened: a host function can't run in float64, so the two are compared within "
            f"atol={_ATOL} and rtol={_RTOL}, or more in half precision. Pass atol= and rtol= to "
            "choose."
        ]


class _Writes(NamedTuple):
    """Into NNX objects."""

    compared: list[int]  # What both sides change, and the weights that either does.
    one_sided: list[str]  # Other state that only one of them keeps, such as a cache.


class _Besides(NamedTuple):
    """What is compared besides the output."""

    slopes: list[Array]
    state: list[Array]


class _Compared(NamedTuple):
    got: tuple[PyTree, PyTree]  # The output, and `_Besides` or None.
    expected: tuple[PyTree, PyTree]
    gaps: Gaps | None


def _compared(trial: Trial | Case) -> _Compared:
    if isinstance(trial.observed, _Compared):
        return trial.observed
    return _Compared((trial.output, None), (trial.observed, None), None)


def _rounding_excess(trial: Trial, gaps: Gaps) -> Array:
    """A gap in the last place of both the input and the seed's output is only that of a tail."""
    reach = largest([*map(largest_size, jax.tree.leaves(trial.input))])
    excesses = [*gaps.rounding_excess]
    for n, (y, usual) in enumerate(zip(jax.tree.leaves(trial.output), trial.baseline)):
        if is_inexact(y):
            info = jnp.finfo(y.dtype)
            floor = float(info.eps) * (_TAIL_ULPS if info.bits > 16 else 1)
            in_floors = gaps.rounding[n] / (floor * jnp.minimum(usual, reach))
            excesses[n] = jnp.fmin(excesses[n], in_floors)
    return largest(excesses)


def _as_floats(a: Array) -> Array:
    a = jax.random.key_data(a) if is_key(a) else a
    return a.astype(np.complex64 if is_complex(a) else np.float32)


def _has_backward_rule(target: Target, arrays: list[Array], x: PyTree) -> bool:
    program, _ = trace(lambda *args: target(*args), arrays, x, rules=True)
    return program.uses("custom_vjp_call") and any(
        is_inexact(a) for a in jax.tree.leaves((arrays, x))
    )


def _changes(target: Target, arrays: list[Array], x: PyTree) -> list[bool]:
    """Which arrays of its arguments get new numbers of the same shape, that it doesn't return."""
    program, (_, state) = trace(lambda *args: target.with_state(*args), arrays, x)
    returned, after = program.outputs[: -len(state)], program.outputs[-len(state) :]
    return [
        _is_state(new.aval) and new.aval.shape == old.aval.shape and new not in (old, *returned)
        for old, new in zip(program.inputs, after, strict=True)
    ]


def _is_state(a: Array) -> bool:
    """Rather than a key or its counter, of which two correct programs may use more or fewer."""
    return not (is_key(a) or a.dtype == np.uint32)


def _with_gradients(
    target: Target, of_params: bool, arrays: list[Array], x: PyTree
) -> tuple[PyTree, list[Array]]:
    """Uneven cotangents show what a sum would hide. Every dtype holds these exactly."""
    rng, leaves = np.random.default_rng(0), jax.tree.leaves((arrays, x))

    def floats_of(*args: PyTree) -> tuple[list[Array], PyTree]:
        y = target(*args)
        return [*inexact_leaves(y)], y

    chosen = [is_inexact(a) and (of_params or n >= len(arrays)) for n, a in enumerate(leaves)]
    with refusing_undifferentiable("differs_from(gradient=True)"):
        outputs, backward, y = jax.vjp(
            of_chosen(floats_of, (arrays, x), chosen),
            [*itertools.compress(leaves, chosen)],
            has_aux=True,
        )
        signs = (rng.choice([-1, 1], a.shape) for a in outputs)
        cotangents = [  # As NumPy arrays, a rule would round them where no trace sees it.
            jnp.asarray(rng.integers(4, 16, a.shape) * s / 8, a.dtype)
            for a, s in zip(outputs, signs)
        ]
        return y, backward(cotangents)[0]

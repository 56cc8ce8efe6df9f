"""The objective of `worst_error`, which climbs an error where others cross a threshold."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core import values
from jfuzz._core.types import Array, InputError, PyTree, Site, is_inexact, is_key
from jfuzz._core.values import widened
from jfuzz._jaxpr.running.copies import Copy, Split
from jfuzz._jaxpr.running.precision import rounded
from jfuzz._jaxpr.running.tangents import follow
from jfuzz._locate.case import Case, Element
from jfuzz._locate.non_finite import is_bad_anywhere, non_finite_site
from jfuzz._locate.wrong_results import Comparison, lost_precision_site, silent_fault_site
from jfuzz.objectives._base import Objective, Options, Shown, Trial, Verdict, any_of, widest_gap
from jfuzz.objectives._tolerances import require_same_shapes

MEASURES = "absolute", "relative", "ulp"
_WEIGHT = 100.0  # The function's hazards keep a few lanes, as large errors often lie near them.
_TINY, _HUGE = np.finfo(np.float32).tiny, np.finfo(np.float32).max
_FARTHEST = 1e30  # The margin is 1 / error, within this factor of 1.


class Accuracy(Objective):
    """It fails where the error is `bar` or more. A search has no bar, and so only climbs."""

    factory = "worst_error"
    weight = _WEIGHT
    kept_share = 1 - 1e-6  # The last bits of an error may differ between a batch and one example.
    expects_passing_seeds = False
    test = None
    reference: Callable[..., PyTree]

    def __init__(
        self,
        fn: Callable[..., PyTree],
        reference: Callable[..., PyTree] | None,
        measure: str,
        bar: float = math.inf,
    ) -> None:
        if measure not in MEASURES:
            raise InputError(
                f"measure must be one of {', '.join(map(repr, MEASURES))}, not {measure!r}."
            )
        if reference is not None and not callable(reference):
            raise InputError(f"reference must be a function, called as fn is, not {reference!r}.")
        if isinstance(reference, Copy) and reference.fn is fn and reference.dtype == np.float64:
            reference = None  # So that `replay` can make it again.
        super().__init__(reference=reference, measure=measure)
        self.measure, self.bar = measure, bar
        self.reference = reference or Copy(fn, np.dtype(np.float64))
        if isinstance(self.reference, Copy):
            self.reference = Copy(self.reference.fn, self.reference.dtype, splits=True)

    def with_any_size(self) -> Accuracy:
        return self.replaced(bar=0.0)

    def judge(self, trial: Trial) -> Verdict:
        """In 32 bits."""
        is_rounding = isinstance(self.reference, Copy)
        errors = [_leaf_error(self.measure, is_rounding, *leaf) for leaf in _compared(trial)]
        error = functools.reduce(jnp.maximum, errors, jnp.float32(0))
        is_known = any_of(jnp.isfinite(near) for _, near, _ in _compared(trial))
        margin = 1 / jnp.clip(error, 1 / _FARTHEST, _FARTHEST)
        return Verdict(is_known & (error >= self.bar), (margin,), is_known, error)

    def on_host(self) -> None:
        return None

    def locate(self, case: Case) -> Site | None:
        own, expected = case.output, self.expected(case)
        if is_bad_anywhere(own) and (site := non_finite_site(case, None, own)):
            return site
        outputs = [widened(jax.tree.leaves(side)) for side in (own, expected)]
        tolerance = (1.0, 0.0) if self.measure == "absolute" else (0.0, 1.0)
        if not isinstance(self.reference, Copy):
            comparison = case.cached(self._comparison)
            if comparison.is_logic(case, outputs[0], outputs[1], tolerance):
                return silent_fault_site(case) or comparison.departure_site(case)
        # Here the last bits are what was asked for.
        return lost_precision_site(case, [(case.program(opens=True), outputs[0])], tolerance, 0.0)

    def _comparison(self, case: Case) -> Comparison:
        return Comparison(case, case.target, case.target.with_fn(self.reference))

    def is_located_once(self, trial: Trial) -> bool:
        return True

    def expected(self, trial: Trial | Case) -> PyTree:
        def whole(a: Split | Array) -> Array:
            return a.on_host() if isinstance(a, Split) else a

        return jax.tree.map(whole, trial.observed, is_leaf=_is_split)

    def facts(self, trial: Trial, case: Case) -> dict[str, PyTree]:
        if trial.raised:
            return {"error": math.inf}
        pairs = zip(jax.tree.leaves(trial.output), jax.tree.leaves(self.expected(trial)))
        errors = (errors_in(self.measure, *pair) for pair in pairs if not is_key(pair[0]))
        return {"error": max((float(a.max(initial=0)) for a in errors), default=0.0)}

    @classmethod
    def describe(cls, finding: Shown, options: Options) -> list[str]:
        """The worst element in the finding's measure, by which it may not be the widest gap."""
        if not (
            finding.error and (leaves := values.compare(finding.expected, finding.output, "y"))
        ):
            return widest_gap(finding, "reference")
        errors = [errors_in(options["measure"], leaf.after, leaf.before) for leaf in leaves]
        worst = Element.largest(errors)
        leaf, at = leaves[worst.leaf], worst.place
        expected, got = values.told_apart(leaf.before.flat[at], leaf.after.flat[at])
        return [f"{leaf.element_name(at)} = {got}, the reference gives {expected}"]

    @classmethod
    def rebuilt(cls, fn: Callable[..., PyTree], finding: Shown, options: Options) -> Objective:
        """An error counts as fixed once it is less than half of what it was."""
        if options["reference"] is not None:
            raise InputError(
                "This error was measured against a reference of yours, and a result keeps no code. "
                "Pass objective=objectives.differs_from(reference, atol=..., rtol=...), with the "
                "tolerance that the function should now meet."
            )
        bar = np.clip((finding.error or 0.0) / 2, float(_TINY), float(_HUGE))
        return cls(fn, None, options["measure"], float(bar))


def errors_in(measure: str, output: Array, expected: Array) -> np.ndarray:
    """Of each element, in float64. Where the reference is NaN, nothing is known, and it is 0."""
    dtype, wide = output.dtype, np.result_type(np.float64, *map(_kind, (output, expected)))
    y, truth = np.asarray(output).astype(wide), np.asarray(expected).astype(wide)
    with np.errstate(all="ignore"):
        gap, size = np.abs(y - truth), np.abs(truth)
        if measure == "relative":
            gap /= np.maximum(size, _least_normal(dtype))
        elif measure == "ulp" and is_inexact(output):
            info = jnp.finfo(dtype)
            exponent = np.frexp(np.maximum(size, float(info.tiny)))[1] - 1
            gap /= np.ldexp(float(info.eps), exponent)
        # A result beyond float32 can only be infinite there.
        overflows = np.isinf(y) & (y == truth.astype(np.complex64 if wide.kind == "c" else "f4"))
        is_right = np.isnan(truth) | (y == truth) | overflows
    return np.where(is_right, 0, np.where(np.isnan(gap), np.inf, gap))


def _kind(a: Array) -> type:
    return np.complex128 if np.iscomplexobj(a) else np.float64


def _least_normal(dtype: np.dtype) -> float:
    return float(np.finfo(np.float64).tiny if dtype in (np.float64, np.complex128) else _TINY)


def _is_split(a: PyTree) -> bool:
    return isinstance(a, Split)


def _compared(trial: Trial) -> Iterator[tuple[Array, Array, Array]]:
    """For each leaf: the output, and the reference's as a sum of two parts."""
    leaves, structure = jax.tree.flatten(trial.observed, _is_split)
    parts = [a[:2] if isinstance(a, Split) else (a, 0) for a in leaves]
    require_same_shapes(trial.output, jax.tree.unflatten(structure, [near for near, _ in parts]))
    return ((y, *two) for y, two in zip(jax.tree.leaves(trial.output), parts) if not is_key(y))


def _leaf_error(measure: str, is_rounding: bool, y: Array, near: Array, rest: Array) -> Array:
    own_dtype, dtype = y.dtype, jnp.result_type(y.dtype, near.dtype, jnp.float32)
    if y.dtype != dtype and is_inexact(y) and y.dtype.itemsize < 4:
        # XLA would skip the last rounding if the result were only widened again.
        y = follow(rounded(y.astype(dtype), y.dtype), y.astype(dtype))
    y, near = y.astype(dtype), near.astype(dtype)
    is_nan = jnp.isnan(y)
    y = jnp.where(is_nan, 0, y)  # This also keeps its last product from fusing with the difference.
    gap, size = jnp.abs(y - near - rest), jnp.abs(near)
    if is_rounding:
        # Rounding has no slope. An absolute error tends to grow with the result, and others don't.
        growth = lax.stop_gradient(gap / jnp.maximum(size, _TINY)) * (measure == "absolute")
        gap = follow(gap, growth * size)
    if measure == "relative":
        gap /= jnp.maximum(size, _least_normal(own_dtype))
    elif measure == "ulp" and jnp.issubdtype(own_dtype, jnp.inexact):
        info = jnp.finfo(own_dtype)
        size = jnp.maximum(size, float(info.tiny))
        gap = gap / follow(_power_below(lax.stop_gradient(size)), size) / float(info.eps)
    gap = jnp.where(is_nan, _HUGE, gap)
    gap = jnp.where(jnp.isnan(near) | (y == near) & jnp.isinf(y), 0, gap)
    return jnp.where(gap < _HUGE, gap, _HUGE).max(initial=0).astype(np.float32)


def _power_below(size: Array) -> Array:
    whole = np.dtype(f"u{size.dtype.itemsize}")
    mask = np.array(np.inf, size.dtype).view(whole)
    return lax.bitcast_convert_type(lax.bitcast_convert_type(size, whole) & mask, size.dtype)

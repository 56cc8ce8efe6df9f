"""The objective of `worst_error`. It fails from some error on, which no search reaches."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.types import Array, InputError, PyTree, is_inexact, is_key
from jfuzz._frontends.target import Target
from jfuzz._jaxpr.copies import Copy, Split, dtype_of_copy
from jfuzz._jaxpr.tangents import follow
from jfuzz.objectives._base import Objective, Trial, Verdict, any_of
from jfuzz.objectives._properties import require_same_shapes

NAME = "worst_error"
MEASURES = "absolute", "relative", "ulp"
_WEIGHT = 100.0  # The function's hazards keep a few lanes, as large errors often lie near them.
_TINY, _HUGE = np.finfo(np.float32).tiny, np.finfo(np.float32).max
_FARTHEST = 1e30  # The margin is 1 / error, within this factor of 1.


@dataclasses.dataclass(frozen=True, eq=False)
class Accuracy(Objective):
    """A trial's baseline is the least error that fails."""

    measure: str = "absolute"

    def at_least(self, error: float) -> Accuracy:
        bar = np.float32(min(error, float(_HUGE)))
        blame = "output" if bar == _HUGE else None
        return dataclasses.replace(self, of_seed=lambda y: jnp.asarray(bar), blame=blame)  # type: ignore[arg-type]

    def rough_error(self, trial: Trial) -> Array:
        """In 32 bits, as the search compares it."""
        return _rough_error(self.measure, False, trial)

    def expected(self, trial: Trial) -> PyTree:
        def whole(a: Split | Array) -> Array:
            return a.on_host() if isinstance(a, Split) else a

        return jax.tree.map(whole, trial.observed, is_leaf=_is_split)

    def error(self, trial: Trial) -> float:
        if trial.raised:
            return math.inf
        pairs = zip(jax.tree.leaves(trial.output), jax.tree.leaves(self.expected(trial)))
        errors = (errors_in(self.measure, *pair) for pair in pairs if not is_key(pair[0]))
        return max((float(a.max(initial=0)) for a in errors), default=0.0)


def accuracy(
    fn: Callable[..., PyTree], reference: Callable[..., PyTree] | None, measure: str
) -> Accuracy:
    if measure not in MEASURES:
        raise InputError(
            f"measure must be one of {', '.join(map(repr, MEASURES))}, not {measure!r}."
        )
    if reference is not None and not callable(reference):
        raise InputError(f"reference must be a function, called as fn is, not {reference!r}.")
    if isinstance(reference, Copy) and reference.fn is fn and reference.dtype == np.float64:
        reference = None  # So that `replay` can make it again.
    truth = reference or Copy(fn, np.dtype(np.float64))
    if isinstance(truth, Copy):
        truth = Copy(truth.fn, truth.dtype, splits=True)

    def observe(target: Target, arrays: list[Array], x: PyTree) -> PyTree:
        return target.with_fn(truth)(arrays, x)

    def judge(trial: Trial) -> Verdict:
        error = _rough_error(measure, dtype_of_copy(truth) is not None, trial)
        is_known = any_of(jnp.isfinite(near) for _, near, _ in _compared(trial))
        margin = 1 / jnp.clip(error, 1 / _FARTHEST, _FARTHEST)
        return Verdict(is_known & (error >= trial.baseline), (margin,), is_known)

    return Accuracy(
        NAME,
        judge,
        observe,
        of_seed=lambda y: jnp.float32(np.inf),
        reference=truth,
        tolerance=(1.0, 0.0) if measure == "absolute" else (0.0, 1.0),
        weight=_WEIGHT,
        factory=NAME,
        options={"reference": reference, "measure": measure},
        measure=measure,
    )


def error_of(objective: Objective, trial: Trial) -> float | None:
    return objective.error(trial) if isinstance(objective, Accuracy) else None


def for_replay(
    fn: Callable[..., PyTree], error: float, measure: str, reference: str | None
) -> Accuracy:
    """An error counts as fixed once it is less than half of what it was."""
    if reference is not None:
        raise InputError(
            "This error was measured against a reference of yours, and a result keeps no code. "
            "Pass objective=objectives.differs_from(reference, atol=..., rtol=...), with the "
            "tolerance that the function should now meet."
        )
    return accuracy(fn, None, measure).at_least(max(error / 2, float(_TINY)))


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


def _rough_error(measure: str, is_rounding: bool, trial: Trial) -> Array:
    errors = [_leaf_error(measure, is_rounding, *leaf) for leaf in _compared(trial)]
    return functools.reduce(jnp.maximum, errors, jnp.float32(0))


def _leaf_error(measure: str, is_rounding: bool, y: Array, near: Array, rest: Array) -> Array:
    own_dtype, dtype = y.dtype, jnp.result_type(y.dtype, near.dtype, jnp.float32)
    if y.dtype != dtype and is_inexact(y) and y.dtype.itemsize < 4:
        # XLA would skip the last rounding if the result were only widened again.
        y = follow(lax.reduce_precision(y.astype(dtype), *_bits(y.dtype)), y.astype(dtype))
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


def _bits(dtype: np.dtype) -> tuple[int, int]:
    """Those that keep every value of `dtype`, and its subnormals."""
    return 8, jnp.finfo(dtype).nmant


def _power_below(size: Array) -> Array:
    whole = np.dtype(f"u{size.dtype.itemsize}")
    mask = np.array(np.inf, size.dtype).view(whole)
    return lax.bitcast_convert_type(lax.bitcast_convert_type(size, whole) & mask, size.dtype)

"""`jfuzz.analyze_noise`: checks its arguments, and finds each input's first flip."""

from __future__ import annotations

import contextlib
import math
import numbers
import time
import warnings
from collections.abc import Callable

import jax
import numpy as np
from numpy.typing import ArrayLike

from jfuzz import domains
from jfuzz._bounds import clock
from jfuzz._campaign.progress import Progress
from jfuzz._core import examples
from jfuzz._core.settings import own_settings
from jfuzz._core.types import InputError, PyTree, is_float, is_key
from jfuzz._frontends.target import Target, arrays_of
from jfuzz._results.health import HealthWarning
from jfuzz._verify.noise.answers import Setting
from jfuzz._verify.noise.report import NoiseReport
from jfuzz._verify.noise.study import Classifier, Study
from jfuzz.domains._base import Domain
from jfuzz.domains._intervals import whole_steps
from jfuzz.objectives._labels import class_scores


@own_settings()
def analyze_noise(
    fn: Callable[..., PyTree],
    inputs: PyTree,
    labels: ArrayLike,
    *,
    params: PyTree = None,
    batched: bool = False,
    step: float = 0.01,
    max_noise: float = 1.0,
    where: ArrayLike | None = None,
    scale: PyTree = None,
    max_seconds: float | None = None,
    progress: bool | None = None,
) -> NoiseReport:
    """Proves how much noise a classifier tolerates, as FANNet does (Naseer et al., DATE 2020).

    Each feature gets its own noise `n`, a multiple of `step`, and becomes `x * (1 + n)`.

    Args:
        fn: Maps one input to one score per class.
        inputs: An array with one input in each row, or a DataFrame. Integers are read as floats.
        labels: The true class of each input, counted from 0.
        params, batched: As for `jfuzz.run`.
        max_noise: The largest `|n|` to try.
        where: The features that get noise: a bool mask, indices or column names. By default all.
        scale: If given, a feature becomes `x + n * scale`. One number, or one for each feature.
        max_seconds: When to return bounds in place of exact answers. It counts compilation, and
            each later query of the report gets as much again. By default 120.
        progress: Whether to show a bar. By default, in terminals and notebooks only.

    >>> report = analyze_noise(lambda x: x, np.array([[10.0, 8.0]]), [0])
    >>> report.tolerance, report.count(0.12)
    (0.11, 3)
    """
    started, seconds = time.monotonic(), clock.seconds_of(max_seconds)
    most = _steps(step, max_noise)
    names, inputs = examples.feature_names(inputs), _as_inputs(inputs)
    noisy = _mask(where, inputs.shape[1:], names)
    domain = _domain(float(step), most, _scale(scale, inputs.shape[1:], names), noisy)
    target, arrays = Target.of(fn, params, batched), arrays_of(params)
    classes = _classes(target.output_shapes(arrays, inputs))
    labels = _as_labels(labels, len(inputs), classes)

    model = Classifier(target, arrays)
    correct = _correct(model, inputs, labels)
    setting = Setting(
        target.name, float(step), most, scale is None, names, noisy, classes, seconds, progress
    )
    study = None
    if correct.any():
        study = Study(model, inputs[correct], labels[correct], domain, noisy.ravel(), most)
        with contextlib.closing(Progress(progress, int(correct.sum()))) as bar:
            radii = study.radii
            show = lambda: bar.update(int(radii.settled.sum()), len(radii.witnesses))  # noqa: E731
            with clock.limit(started + seconds - time.monotonic()):
                study.first_flips(show)
    else:
        warnings.warn(
            f"no input is correct: {target.name} misclassifies all {len(inputs)} inputs, so there "
            "is no tolerance to find. Check the order of the classes, and the preprocessing.",
            HealthWarning,
            stacklevel=2,
        )
    return NoiseReport(setting, labels, correct, study, time.monotonic() - started)


def _steps(step: float, max_noise: float) -> int:
    for name, value in (("step", step), ("max_noise", max_noise)):
        if isinstance(value, bool) or not (
            isinstance(value, numbers.Real) and 0 < float(value) < math.inf
        ):
            raise InputError(f"{name} must be a positive number, not {value!r}. 0.01 is 1 %.")
    if not (most := int(whole_steps(np.array(float(max_noise)), np.array(float(step))))):
        raise InputError(f"step = {step} is above max_noise = {max_noise}. Use a smaller step.")
    return most


def _as_inputs(inputs: PyTree) -> np.ndarray:
    array = examples.as_seeds(inputs, "inputs")
    if not isinstance(array, np.ndarray) or is_key(array) or not array[0].size:
        raise InputError(
            "inputs must be one array or DataFrame, with an input in each row. For a pytree, use "
            "jfuzz.verify with domains.relative(fraction, step=step)."
        )
    if not np.isfinite(array).all():
        raise InputError("inputs holds an infinity. Drop those rows, or fill them in.")
    return array if is_float(array) else array.astype(jax.dtypes.canonicalize_dtype(float))


def _mask(
    where: ArrayLike | None, shape: tuple[int, ...], names: tuple[str, ...] | None
) -> np.ndarray:
    if where is None:
        return np.ones(shape, bool)
    given, size = np.atleast_1d(np.asarray(where)), math.prod(shape)
    if given.dtype.kind in "UO":
        if missing := [name for name in given.tolist() if name not in (names or ())]:
            raise InputError(
                f"where names {missing[0]!r}, which is no column of the inputs. Names need a "
                "DataFrame; otherwise give a bool mask or indices."
            )
        given = np.isin(names or (), given.astype(str))
    zeros_and_ones = given.shape == shape and size > 2 and np.isin(given, (0, 1)).all()
    if given.dtype.kind in "iu" and not zeros_and_ones and len(shape) == given.ndim == 1:
        if given.min() < -size or given.max() >= size:
            raise InputError(f"where has an index beyond the {size} features: {given.tolist()}.")
        given = np.isin(np.arange(size), given % size)
    try:
        mask = np.broadcast_to(given, shape or (1,)).reshape(shape)
    except ValueError:
        mask = np.array(np.nan)
    if not (np.isin(mask, (0, 1)).all() and mask.any()):
        raise InputError(
            f"where must pick at least one feature: give a bool mask of shape {shape}, indices, "
            "or the names of columns."
        )
    return mask.astype(bool)


def _scale(
    scale: PyTree, shape: tuple[int, ...], names: tuple[str, ...] | None
) -> np.ndarray | None:
    if scale is None:
        return None
    by_name = {str(name): size for name, size in scale.items()} if hasattr(scale, "keys") else {}
    is_numbered = list(by_name) == [*map(str, range(len(by_name)))]
    if names and (set(names) <= set(by_name) or not is_numbered):
        missing = [name for name in names if name not in by_name]
        if missing and (unknown := [name for name in by_name if name not in names]):
            raise InputError(
                f"scale names {unknown[0]!r}, which is no column of the inputs. It has no entry "
                f"for {missing[0]!r}."
            )
        if missing:
            raise InputError(f"scale has no entry for {missing[0]!r}. For no noise there, give 0.")
        scale = [by_name[name] for name in names]
    try:
        sizes = np.broadcast_to(np.asarray(scale, np.float64), shape)
    except (TypeError, ValueError):
        sizes = np.array(np.nan)
    if not (np.isfinite(sizes) & (sizes >= 0)).all():
        raise InputError(
            f"scale must be finite and not negative: one number, or an array of shape {shape}, "
            "such as inputs.std(0)."
        )
    return sizes


def _domain(step: float, most: int, scale: np.ndarray | None, noisy: np.ndarray) -> Domain:
    reach = most + 0.5  # The last step is not clipped to a bound that is rounded inward.
    if scale is None:
        return domains.masked(domains.relative(reach * step, step=step), noisy)
    unit = step * np.where(scale > 0, scale, 1)
    return domains.masked(domains.ball(reach * unit, step=unit), noisy & (scale > 0))


def _classes(output: PyTree) -> int:
    leaves = jax.tree.leaves(output)
    if len(leaves) != 1 or leaves[0].ndim > 1:
        raise InputError(
            "The function must return one vector of class scores for one input, but it returns "
            f"the shapes {[list(leaf.shape) for leaf in leaves]}. Return only the scores."
        )
    return jax.eval_shape(class_scores, output).shape[0]


def _as_labels(labels: ArrayLike, count: int, classes: int) -> np.ndarray:
    given = np.asarray(labels)
    given = given[:, 0] if given.shape == (count, 1) else given
    if given.shape != (count,):
        raise InputError(
            f"labels has shape {given.shape}, but there are {count} inputs. Give one class number "
            "for each; for one-hot rows, that is labels.argmax(1)."
        )
    if given.dtype.kind not in "biuf" or not np.isin(given, range(classes)).all():
        wrong = next((a for a in given.tolist() if a not in range(classes)), given[0])
        raise InputError(
            f"labels holds {wrong!r}, but the function gives {classes} scores, so labels must be "
            f"whole numbers from 0 to {classes - 1}."
        )
    return given.astype(np.int32)


def _correct(model: Classifier, inputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    scores = model.all_scores(inputs)
    if np.isnan(scores).any():
        raise InputError(
            f"The scores of input {np.argwhere(np.isnan(scores))[0, 0]} hold NaN before any noise. "
            "Find the cause with jfuzz.run(fn, inputs)."
        )
    return scores.argmax(1) == labels

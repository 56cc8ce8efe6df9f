"""What `jfuzz.analyze_noise` returns, and the answers to its queries."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import numbers
import time
from typing import TYPE_CHECKING, Any

import numpy as np

from jfuzz._campaign.progress import Progress
from jfuzz._core.types import InputError
from jfuzz._results.report import html, text
from jfuzz._results.report.outline import Outline
from jfuzz._verify.budget import seconds_of
from jfuzz._verify.noise import outline
from jfuzz._verify.noise.fields import BiasFields, NoiseFields, SensitivityFields, Setting
from jfuzz._verify.noise.study import Study
from jfuzz._verify.reals.counting import Tally
from jfuzz.domains._intervals import whole_steps

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class _Shown:
    """Text, HTML and a plot, which `outline` and `plots` make for each class."""

    def _outline(self) -> Outline:
        return outline.of(self)

    def plot(self) -> Figure:
        """Draws it. Needs matplotlib."""
        from jfuzz._results.report import figures
        from jfuzz._verify.noise import plots

        return figures.shown(lambda figure: plots.draw(self, figure))

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._outline().headline}>"

    def __str__(self) -> str:
        return text.of_outline(self._outline())

    def _repr_html_(self) -> str:
        return html.of_outline(self._outline())


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Bias(BiasFields, _Shown):
    """Which classes flip into which, with at most `noise`. Matrices are [from, into].

    Attributes:
        first_flip: The smallest noise that flips some input so; inf if none does.
        inputs: How many inputs can flip so.
        correct: Per class, how many inputs are classified correctly.
        complete: If False, time ran out and more flips may exist.
    """


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sensitivity(SensitivityFields, _Shown):
    """Each feature's part in the flips with at most `noise`. Features are flattened.

    Attributes:
        features: Their names.
        count: The number of flipping noise vectors.
        positive, negative: Per feature, in how many of them its noise has that sign.
        alone: Per feature, the smallest noise on it alone that flips some input, whatever `noise`
            is; inf if none up to `max_noise` does.
        complete: If False, time ran out: the counts are lower bounds, and `alone` upper bounds.
    """


class NoiseReport(NoiseFields, _Shown):
    """How much noise a classifier tolerates, as `analyze_noise` returns it. 0.11 means 11 %.

    Arrays have a row for each input, which is NaN if it is misclassified without noise.

    Attributes:
        tolerance: The largest noise proved to flip no correctly classified input.
        tolerances: The same for each input.
        first_flip: The smallest noise found to flip each input; inf if none up to `max_noise`.
        witnesses: The noise on each feature at that flip; NaN where there is none.
        flips_into: The class that each witness gives; -1 where there is none.
        complete: Whether each first flip is proved to be the first. If not, the truth is between
            `tolerances` and `first_flip`, and `reason` says why.
        seconds: Wall time, with compilation.
    """

    def __init__(
        self, setting: Setting, labels: Any, correct: Any, study: Study | None, seconds: float
    ) -> None:
        self.setting, self.labels, self.seconds, self._study = setting, labels, seconds, study
        self.tolerances, self.first_flip = np.full((2, len(labels)), np.nan)
        self.flips_into = np.full(len(labels), -1)
        witnesses = np.full((len(labels), setting.noisy.size), np.nan)
        self.tolerance, self.complete, self.reason = math.nan, True, ""
        if study:
            radii, rows = study.radii, np.flatnonzero(correct)
            self.tolerances[rows] = setting.noise(radii.proved)
            self.first_flip[rows] = setting.noise(radii.refuted)
            self.tolerance = float(self.tolerances[rows].min())
            self.complete = bool(radii.settled.all())
            self.reason = "" if self.complete else study.reason or "the time ran out"
            for seed, point in radii.witnesses.items():
                witnesses[rows[seed]] = 0
                witnesses[rows[seed], study.features] = setting.noise(point)
                self.flips_into[rows[seed]] = study.label_at(seed, point)
        self.witnesses = witnesses.reshape(len(labels), *setting.noisy.shape)

    def count(self, noise: float, *, max_seconds: float | None = None) -> int:
        """Counts exactly the noise vectors up to `noise` that flip a class, over all inputs.

        Raises `TimeoutError` if it can't finish.
        """
        tally, complete = self._tally(self._steps(noise), self._deadline(max_seconds))
        if not complete:
            reason = (self._study and self._study.reason) or (
                "the time ran out. Use less noise, fewer features in where=, a larger step or "
                "more max_seconds"
            )
            raise TimeoutError(
                f"The count at {self.setting.amount(noise)} is at least {tally.total:,}, but is "
                f"not finished: {reason}."
            )
        return tally.total

    def bias(self, noise: float, *, max_seconds: float | None = None) -> Bias:
        """Finds which classes flip into which with at most `noise`, and the least noise needed."""
        radius, classes = self._steps(noise), self.setting.classes
        steps, labels, complete = np.zeros((0, classes)), np.zeros(0, int), True
        if self._study:
            steps, complete = self._study.destinations(classes, radius, self._deadline(max_seconds))
            labels = self._study.labels
        rows = [steps[labels == label] for label in range(classes)]
        first = self.setting.noise([own.min(0, initial=np.inf) for own in rows])
        inputs = np.array([np.isfinite(own).sum(0) for own in rows])
        correct = np.bincount(labels, minlength=classes)
        return Bias(
            float(self.setting.noise(radius)), first, inputs, correct, complete, self.setting
        )

    def sensitivity(self, noise: float, *, max_seconds: float | None = None) -> Sensitivity:
        """Finds how much each feature matters to the flips with at most `noise`.

        For each feature, the answer counts the flips in which its noise is positive and those in
        which it is negative, and has the least noise on that feature alone that flips an input.
        """
        radius, deadline, setting = self._steps(noise), self._deadline(max_seconds), self.setting
        alone, tried = np.full(setting.noisy.size, np.inf), True
        if self._study:
            alone, tried = self._study.alone(deadline)
        tally, counted = self._tally(radius, deadline)
        signs = tally.total, tally.positive.tolist(), tally.negative.tolist()
        rest = setting.noise(alone), tried and counted, setting
        return Sensitivity(float(setting.noise(radius)), setting.features, *signs, *rest)

    def _tally(self, radius: int, deadline: float) -> tuple[Tally, bool]:
        total, complete = Tally.empty(self.setting.noisy.size), True
        if self._study:
            with contextlib.closing(
                Progress(self.setting.progress, len(self._study.labels))
            ) as bar:
                for done, (own, finished) in enumerate(self._study.tallies(radius, deadline), 1):
                    total.add(np.array([own.total], object), own.positive[None], own.negative[None])
                    complete &= finished
                    bar.update(done, total.total)
        return total, complete

    def _deadline(self, max_seconds: float | None) -> float:
        seconds = self.setting.seconds if max_seconds is None else seconds_of(max_seconds)
        return time.monotonic() + seconds

    def _steps(self, noise: Any) -> int:
        setting, steps = self.setting, math.inf
        if (
            np.ndim(noise) == 0
            and isinstance(np.asarray(noise).item(), numbers.Real)
            and noise >= 0
        ):
            steps = float(whole_steps(np.array(float(noise)), np.array(setting.step)))
        if not steps <= setting.most_steps:
            most = setting.noise(setting.most_steps)
            raise InputError(
                f"noise must be a number from 0 to max_noise = {most}, not {noise!r}. 0.12 is "
                "12 %. For more, analyze again with a larger max_noise."
            )
        return int(steps)

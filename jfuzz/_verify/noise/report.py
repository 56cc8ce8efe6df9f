"""What `jfuzz.analyze_noise` returns."""

from __future__ import annotations

import contextlib
import math
import numbers
from typing import TYPE_CHECKING

import numpy as np

from jfuzz._bounds import clock
from jfuzz._campaign.progress import Progress
from jfuzz._core.types import InputError
from jfuzz._core.values import counted
from jfuzz._results.report.outline import Outline, Row
from jfuzz._verify.noise.answers import (
    MOST_CLASSES,
    Bias,
    Plotted,
    Sensitivity,
    Setting,
    at_most,
    outline_of,
)
from jfuzz._verify.noise.counting import Tally
from jfuzz._verify.noise.study import Study
from jfuzz.domains._intervals import whole_steps

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class NoiseReport(Plotted):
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
        self,
        setting: Setting,
        labels: np.ndarray,
        correct: np.ndarray,
        study: Study | None,
        seconds: float,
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
            self.reason = "" if self.complete else study.reason or clock.TIME_RAN_OUT
            for seed, point in radii.witnesses.items():
                witnesses[rows[seed]] = 0
                witnesses[rows[seed], study.features] = setting.noise(point)
                self.flips_into[rows[seed]] = study.label_at(seed, point)
        self.witnesses = witnesses.reshape(len(labels), *setting.noisy.shape)

    def count(self, noise: float, *, max_seconds: float | None = None) -> int:
        """Counts exactly the noise vectors up to `noise` that flip a class, over all inputs.

        Raises `TimeoutError` if it can't finish.
        """
        radius = self._steps(noise)
        with self._limit(max_seconds):
            tally, complete = self._tally(radius)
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
            with self._limit(max_seconds):
                steps, complete = self._study.destinations(classes, radius)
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
        radius, setting = self._steps(noise), self.setting
        alone, tried = np.full(setting.noisy.size, np.inf), True
        with self._limit(max_seconds):
            if self._study:
                alone, tried = self._study.alone()
            tally, is_counted = self._tally(radius)
        return Sensitivity(
            noise=float(setting.noise(radius)),
            features=setting.features,
            count=tally.total,
            positive=tally.positive.tolist(),
            negative=tally.negative.tolist(),
            alone=setting.noise(alone),
            complete=tried and is_counted,
            setting=setting,
        )

    def _tally(self, radius: int) -> tuple[Tally, bool]:
        total, complete = Tally.empty(self.setting.noisy.size), True
        if self._study:
            with contextlib.closing(
                Progress(self.setting.progress, len(self._study.labels))
            ) as bar:
                for done, (own, finished) in enumerate(self._study.tallies(radius), 1):
                    total.add(np.array([own.total], object), own.positive[None], own.negative[None])
                    complete &= finished
                    bar.update(done, total.total)
        return total, complete

    def _limit(self, max_seconds: float | None) -> contextlib.AbstractContextManager[None]:
        seconds = self.setting.seconds if max_seconds is None else clock.seconds_of(max_seconds)
        return clock.limit(seconds)

    def _steps(self, noise: float) -> int:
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

    def _outline(self) -> Outline:
        setting, correct = self.setting, ~np.isnan(self.first_flip)
        amount, flipped = setting.amount, np.isfinite(self.first_flip)
        if not correct.any():
            return outline_of(
                f"{setting.function} misclassifies every input, so it has no tolerance"
            )
        is_exact = np.nanmin(self.first_flip) < self.tolerance + 1.5 * setting.step
        headline = f"{setting.function} tolerates {'at least ' * (not is_exact)}"
        headline += f"+/-{amount(self.tolerance)} noise"
        most = amount(float(setting.noise(setting.most_steps)))
        noise = "x * (1 + n)" if setting.relative else "x + n * scale"
        noise += f" on {counted(int(setting.noisy.sum()), 'feature')}, in steps of "
        noise += f"{amount(setting.step)} up to {most}"
        inputs = f"{correct.sum():,} of {len(correct):,} are classified correctly, and "
        inputs += f"{flipped.sum():,} of those {'flip' if self.complete else 'were seen to flip'}"
        open_ = correct & (
            np.minimum(self.first_flip - setting.step, setting.noise(setting.most_steps))
            > self.tolerances + setting.step / 2
        )
        open_inputs = counted(int(open_.sum()), "input")
        doubt = f"For {open_inputs} the first flip is only bounded: {self.reason}."
        return outline_of(
            headline,
            Row("noise", [noise]),
            Row("inputs", [inputs]),
            Row("weakest", self._weakest() if flipped.any() else []),
            Row("bias", self._first_flips_by_class(flipped)),
            Row("warning", [doubt] * (not self.complete)),
            Row("covers", [f"real arithmetic; analysed in {self.seconds:.1f} s"]),
        )

    def _weakest(self) -> list[str]:
        setting, row = self.setting, int(np.nanargmin(self.first_flip))
        noise = self.witnesses[row].ravel()
        names, moved = setting.features, np.flatnonzero(noise)
        shown = [f"{names[n]} {setting.amount(noise[n], '+')}" for n in moved[:6]]
        return [
            f"input {row} goes from class {self.labels[row]} to {self.flips_into[row]} at "
            f"{setting.amount(self.first_flip[row])}, with",
            ", ".join(shown) + f" and {len(moved) - len(shown):,} more" * (len(moved) > len(shown)),
        ]

    def _first_flips_by_class(self, flipped: np.ndarray) -> list[str]:
        groups: dict[tuple[int, int], list[float]] = {}
        for row in sorted(np.flatnonzero(flipped), key=lambda row: self.first_flip[row]):
            pair = self.labels[row], self.flips_into[row]
            groups.setdefault(pair, []).append(self.first_flip[row])
        correct = np.bincount(self.labels[~np.isnan(self.first_flip)])
        return at_most(
            [
                self.setting.flow(*pair, len(at), correct[pair[0]], at[0])
                for pair, at in groups.items()
            ]
        )

    def _draw(self, figure: Figure) -> None:
        from jfuzz._results.report import figures

        figure.set_size_inches(figures.WIDTH * 0.7, 3.4)
        axes, setting = figure.subplots(), self.setting
        correct, (factor, unit) = ~np.isnan(self.first_flip), setting.axis
        if not correct.any():
            return figures.say(axes, "No input is classified correctly.")
        most, classes = setting.most_steps * setting.step, np.unique(self.labels[correct])
        groups = {f"class {label}": correct & (self.labels == label) for label in classes}
        for name, rows in (groups if len(groups) <= MOST_CLASSES else {"all": correct}).items():
            refuted, unproved = self.first_flip[rows], self.tolerances[rows] + setting.step
            noise = np.unique(np.minimum([0, most, *refuted, *unproved], most))
            flip, may = (
                100 * (at <= noise[:, None] + setting.step / 2).mean(1)
                for at in (refuted, unproved)
            )
            (line,) = axes.step(noise * factor, flip, where="post", label=f"{name} ({rows.sum()})")
            axes.fill_between(
                noise * factor, flip, may, step="post", color=line.get_color(), alpha=0.2, lw=0
            )
        axes.axvspan(
            0, self.tolerance * factor, color="#8c8c8c", alpha=0.15, lw=0, label="tolerated"
        )
        axes.set(
            xlabel=unit, ylabel="inputs that can flip (%)", xlim=(0, most * factor), ylim=(-2, 102)
        )
        axes.legend(fontsize=8, frameon=False)
        figures.tidy(
            axes, "Flips by true class" + "; the bands are undecided" * (not self.complete)
        )

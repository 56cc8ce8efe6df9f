"""The answers to the queries of a noise report, with their words and plots."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jfuzz._core.values import counted
from jfuzz._results.report.outline import Outline, Row
from jfuzz._verify.results import Shown

if TYPE_CHECKING:
    from matplotlib.figure import Figure


_MOST_LINES, _MOST_FEATURES = 12, 25  # In a text, and in a plot.
MOST_CLASSES = 10  # That a plot tells apart.


class Setting(NamedTuple):
    """What was asked of `analyze_noise`."""

    function: str
    step: float
    most_steps: int
    relative: bool
    names: tuple[str, ...] | None
    noisy: np.ndarray
    classes: int
    seconds: float
    progress: bool | None

    def noise(self, steps: ArrayLike) -> np.ndarray:
        """Rounded, so that 35 steps of 0.01 are 0.35."""
        exact = np.asarray(steps, float) * self.step
        distinct, places = np.unique(exact.ravel(), return_inverse=True)
        return np.array([float(f"{value:.12g}") for value in distinct])[places].reshape(exact.shape)

    def amount(self, noise: float, sign: str = "") -> str:
        return f"{100 * noise:{sign}.6g} %" if self.relative else f"{noise:{sign}.6g}"

    @property
    def features(self) -> tuple[str, ...]:
        return self.names or tuple(f"x{list(at) or ''}" for at in np.ndindex(self.noisy.shape))

    @property
    def axis(self) -> tuple[float, str]:
        """The factor and the label of the noise in a plot."""
        return (100, "noise (%)") if self.relative else (1, "noise (times scale)")

    def flow(self, start: int, end: int, count: int, among: int, first: float) -> str:
        inputs = f"{count:,} of {counted(int(among), 'input')}"
        return f"class {start} to {end}: {inputs}, from {self.amount(first)} on"


class Plotted(Shown):
    """A result that also has a plot."""

    def _draw(self, figure: Figure) -> None:
        raise NotImplementedError

    def plot(self) -> Figure:
        """Draws it. Needs matplotlib."""
        from jfuzz._results.report import figures

        return figures.shown(self._draw)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Bias(Plotted):
    """Which classes flip into which, with at most `noise`. Matrices are [from, into].

    Attributes:
        first_flip: The smallest noise that flips some input so; inf if none does.
        inputs: How many inputs can flip so.
        correct: Per class, how many inputs are classified correctly.
        complete: If False, time ran out and more flips may exist.
    """

    noise: float
    first_flip: np.ndarray
    inputs: np.ndarray
    correct: np.ndarray
    complete: bool
    setting: Setting

    def _outline(self) -> Outline:
        pairs = sorted(map(tuple, np.argwhere(self.inputs)), key=lambda pair: self.first_flip[pair])
        flows = [
            self.setting.flow(a, b, self.inputs[a, b], self.correct[a], self.first_flip[a, b])
            for a, b in pairs
        ]
        steady = np.flatnonzero((self.correct > 0) & ~self.inputs.any(1))
        amount = self.setting.amount(self.noise)
        return outline_of(
            f"{counted(len(pairs), 'kind')} of flip up to +/-{amount} noise",
            Row("flips", at_most(flows)),
            Row(
                "never",
                [f"class {', '.join(map(str, steady))}"] * (self.complete and len(steady) > 0),
            ),
            Row(
                "warning",
                ["The search is not finished: more flips may exist."] * (not self.complete),
            ),
        )

    def _draw(self, figure: Figure) -> None:
        from jfuzz._results.report import figures

        figure.set_size_inches(figures.WIDTH * 0.5, 3.6)
        axes, (factor, unit) = figure.subplots(), self.setting.axis
        if not self.inputs.any():
            return figures.say(axes, "No flip was found.")
        first = np.ma.masked_invalid(self.first_flip * factor)
        image = axes.imshow(first, cmap="autumn", alpha=0.7, vmin=0, vmax=self.noise * factor)
        figure.colorbar(image, label=f"first flip, {unit}")
        if len(first) <= MOST_CLASSES:
            axes.set(xticks=range(len(first)), yticks=range(len(first)))
            for start, end in np.argwhere(self.inputs):
                count = f"{self.inputs[start, end]}" + f" of {self.correct[start]}" * (
                    len(first) <= 5
                )
                axes.text(end, start, count, ha="center", va="center", color="black", fontsize=8)
        axes.set(xlabel="into class", ylabel="from class")
        title = f"Inputs that can flip, up to ±{self.setting.amount(self.noise)}"
        figures.tidy(axes, title + " (unfinished)" * (not self.complete))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sensitivity(Plotted):
    """Each feature's part in the flips with at most `noise`. Features are flattened.

    Attributes:
        features: Their names.
        count: The number of flipping noise vectors.
        positive, negative: Per feature, in how many of them its noise has that sign.
        alone: Per feature, the smallest noise on it alone that flips some input, whatever `noise`
            is; inf if none up to `max_noise` does.
        complete: If False, time ran out: the counts are lower bounds, and `alone` upper bounds.
    """

    noise: float
    features: tuple[str, ...]
    count: int
    positive: list[int]
    negative: list[int]
    alone: np.ndarray
    complete: bool
    setting: Setting

    def _ranked(self, most: int) -> list[int]:
        """The noisy features in order, or if they are too many, those that flip soonest alone."""
        noisy = np.flatnonzero(self.setting.noisy)
        if len(noisy) > most:
            noisy = noisy[np.argsort(self.alone[noisy], kind="stable")[:most]]
        return noisy.tolist()

    def _outline(self) -> Outline:
        def share(part: int) -> str:
            if not part:
                return "never" if self.complete else "not seen"
            percent = 100 * part / self.count
            return "always" if part == self.count and self.complete else f"{percent:.3g} %"

        shown, amount = self._ranked(_MOST_LINES), self.setting.amount
        table = [("feature", "positive", "negative", "flips alone at")]
        for n in shown:
            alone = amount(self.alone[n]) if np.isfinite(self.alone[n]) else "-"
            table.append(
                (self.features[n], share(self.positive[n]), share(self.negative[n]), alone)
            )
        widths = [max(map(len, column)) for column in zip(*table)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        lines += (
            [f"and {left:,} more features"]
            if (left := int(self.setting.noisy.sum()) - len(shown))
            else []
        )
        vectors = (
            counted(self.count, "flipping noise vector")
            if self.count < 10**18
            else f"About 10^{len(bin(self.count)) * math.log10(2) - 1:.0f} flipping noise vectors"
        )
        return outline_of(
            f"{vectors}{' or more' * (not self.complete)} up to +/-{amount(self.noise)} noise",
            Row("signs", lines, is_code=True),
            Row(
                "warning",
                ["The count is not finished, so the shares may be far off."] * (not self.complete),
            ),
        )

    def _draw(self, figure: Figure) -> None:
        from jfuzz._results.report import figures

        shown, (factor, unit) = self._ranked(_MOST_FEATURES), self.setting.axis
        figure.set_size_inches(figures.WIDTH, 1.4 + 0.26 * len(shown))
        signs, alone = figure.subplots(1, 2, sharey=True)
        rows = range(len(shown))
        for counts, side, colour in (
            (self.negative, -100, figures.BLUE),
            (self.positive, 100, figures.RED),
        ):
            signs.barh(rows, [side * counts[n] / max(self.count, 1) for n in shown], color=colour)
        signs.set_yticks(rows, [figures.literal(self.features[n], 30) for n in shown])
        signs.set_xticks([-100, -50, 0, 50, 100], ["100", "50", "0", "50", "100"])
        signs.set(xlabel="negative  ←  share of flips (%)  →  positive", xlim=(-100, 100))
        signs.set_ylim(len(shown) - 0.4, -0.6)
        title = f"Sign of the noise, up to ±{self.setting.amount(self.noise)}"
        figures.tidy(signs, title + " (unfinished)" * (not self.complete))
        most = self.setting.most_steps * self.setting.step * factor
        alone.plot(self.alone[shown] * factor, rows, "o", color=figures.RED, clip_on=False)
        alone.set(xlabel=unit, xlim=(0, most))
        alone.grid(axis="y", alpha=0.3)
        figures.tidy(alone, "First flip by one feature alone")


def at_most(lines: list[str]) -> list[str]:
    left = len(lines) - _MOST_LINES
    return lines[:_MOST_LINES] + [f"and {left:,} more"] * (left > 0)


def outline_of(headline: str, *rows: Row) -> Outline:
    return Outline(headline, [], [row for row in rows if row.lines])

"""The plots of the noise reports."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from jfuzz._results.report.figures import BLUE, RED, WIDTH, Figure, literal, say, tidy
from jfuzz._verify.noise.fields import BiasFields, NoiseFields, SensitivityFields, Setting
from jfuzz._verify.noise.outline import ranked

_MOST_FEATURES, _MOST_CLASSES = 25, 10


def _units(setting: Setting) -> tuple[float, str]:
    return (100, "noise (%)") if setting.relative else (1, "noise (times scale)")


@functools.singledispatch
def draw(report: Any, figure: Figure) -> None:
    raise TypeError(report)


@draw.register
def _draw_report(report: NoiseFields, figure: Figure) -> None:
    figure.set_size_inches(WIDTH * 0.7, 3.4)
    axes, setting = figure.subplots(), report.setting
    correct, (factor, unit) = ~np.isnan(report.first_flip), _units(setting)
    if not correct.any():
        return say(axes, "No input is classified correctly.")
    most, classes = setting.most_steps * setting.step, np.unique(report.labels[correct])
    groups = {f"class {label}": correct & (report.labels == label) for label in classes}
    for name, rows in (groups if len(groups) <= _MOST_CLASSES else {"all": correct}).items():
        refuted, unproved = report.first_flip[rows], report.tolerances[rows] + setting.step
        noise = np.unique(np.minimum([0, most, *refuted, *unproved], most))
        flip, may = (
            100 * (at <= noise[:, None] + setting.step / 2).mean(1) for at in (refuted, unproved)
        )
        (line,) = axes.step(noise * factor, flip, where="post", label=f"{name} ({rows.sum()})")
        axes.fill_between(
            noise * factor, flip, may, step="post", color=line.get_color(), alpha=0.2, lw=0
        )
    axes.axvspan(0, report.tolerance * factor, color="#8c8c8c", alpha=0.15, lw=0, label="tolerated")
    axes.set(
        xlabel=unit, ylabel="inputs that can flip (%)", xlim=(0, most * factor), ylim=(-2, 102)
    )
    axes.legend(fontsize=8, frameon=False)
    tidy(axes, "Flips by true class" + "; the bands are undecided" * (not report.complete))


@draw.register
def _draw_bias(bias: BiasFields, figure: Figure) -> None:
    figure.set_size_inches(WIDTH * 0.5, 3.6)
    axes, (factor, unit) = figure.subplots(), _units(bias.setting)
    if not bias.inputs.any():
        return say(axes, "No flip was found.")
    first = np.ma.masked_invalid(bias.first_flip * factor)
    image = axes.imshow(first, cmap="autumn", alpha=0.7, vmin=0, vmax=bias.noise * factor)
    figure.colorbar(image, label=f"first flip, {unit}")
    if len(first) <= _MOST_CLASSES:
        axes.set(xticks=range(len(first)), yticks=range(len(first)))
        for start, end in np.argwhere(bias.inputs):
            count = f"{bias.inputs[start, end]}" + f" of {bias.correct[start]}" * (len(first) <= 5)
            axes.text(end, start, count, ha="center", va="center", color="black", fontsize=8)
    axes.set(xlabel="into class", ylabel="from class")
    title = f"Inputs that can flip, up to ±{bias.setting.amount(bias.noise)}"
    tidy(axes, title + " (unfinished)" * (not bias.complete))


@draw.register
def _draw_sensitivity(found: SensitivityFields, figure: Figure) -> None:
    shown, (factor, unit) = ranked(found, _MOST_FEATURES), _units(found.setting)
    figure.set_size_inches(WIDTH, 1.4 + 0.26 * len(shown))
    signs, alone = figure.subplots(1, 2, sharey=True)
    rows = range(len(shown))
    for counts, side, colour in ((found.negative, -100, BLUE), (found.positive, 100, RED)):
        signs.barh(rows, [side * counts[n] / max(found.count, 1) for n in shown], color=colour)
    signs.set_yticks(rows, [literal(found.features[n], 30) for n in shown])
    signs.set_xticks([-100, -50, 0, 50, 100], ["100", "50", "0", "50", "100"])
    signs.set(xlabel="negative  ←  share of flips (%)  →  positive", xlim=(-100, 100))
    signs.set_ylim(len(shown) - 0.4, -0.6)
    title = f"Sign of the noise, up to ±{found.setting.amount(found.noise)}"
    tidy(signs, title + " (unfinished)" * (not found.complete))
    most = found.setting.most_steps * found.setting.step * factor
    alone.plot(found.alone[shown] * factor, rows, "o", color=RED, clip_on=False)
    alone.set(xlabel=unit, xlim=(0, most))
    alone.grid(axis="y", alpha=0.3)
    tidy(alone, "First flip by one feature alone")

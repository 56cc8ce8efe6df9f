"""Pictures of a fault: its values on the way from the seed, and the size of each layer."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from jfuzz._core.types import Curve, Readings
from jfuzz._results.report.figures import BLUE, GREY, RED, literal, tidy

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import SubFigure

_ORANGE = "#e0922f"
_WIDE_RANGE = 1e3  # Beyond this ratio of magnitudes, an axis is logarithmic.
_MOST_LABELS = 60


def _split(curve: Curve) -> tuple[np.ndarray, np.ndarray]:
    return np.array(curve.places), np.array(curve.values, float)


def _mark_bad(axes: Axes, places: np.ndarray, colour: str, height: float, label: str) -> None:
    if len(places):
        heights, transform = [height] * len(places), axes.get_xaxis_transform()
        axes.plot(
            places, heights, "x", color=colour, clip_on=False, label=label, transform=transform
        )


def draw_way(panel: SubFigure, readings: Readings, title: str) -> None:
    panel.suptitle(literal(title, 100), fontsize=10)
    row = panel.subplots(1, len(readings.curves), squeeze=False)[0]
    for axes, curve in zip(row, readings.curves):
        places, values = _split(curve)
        shares, known = places / (readings.stops - 1), np.isfinite(values)
        axes.plot(shares, values, ".-", color=BLUE, linewidth=1, markersize=4)
        _mark_bad(axes, shares[~known], RED, 1.0, "not finite")
        sizes = np.abs(values[known & (values != 0)])
        if len(sizes) and sizes.max() > _WIDE_RANGE * sizes.min():
            if (values[known] > 0).all():
                axes.set_yscale("log")
            else:
                axes.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(sizes.min())))
                axes.yaxis.get_major_locator().set_params(numticks=6)
        if known.any() and values[known].min() <= 0 <= values[known].max():
            axes.axhline(0, color=GREY, linewidth=0.5)
        last = f"{values[-1]:.4g}" if known[-1] else "not finite"
        tidy(axes, f"{curve.name}, at the end {last}")
        axes.set_xlim(-0.03, 1.03)
        axes.set_xticks([0, 0.5, 1], ["seed", "halfway", "failing input"])
        if not known.all():
            axes.legend(fontsize=8, frameon=False)


def draw_layers(axes: Axes, readings: Readings) -> None:
    count = len(readings.layers)
    edges = np.arange(count + 1) - 0.5
    if readings.limits:
        axes.stairs(
            readings.limits, edges, baseline=None, color=RED, ls="--", label="dtype's limit"
        )
    for curve, colour, height in zip(readings.curves, (BLUE, _ORANGE), (1.0, 0.96)):
        places, values = _split(curve)
        order = np.argsort(places)
        shown = np.where(values > 0, values, np.nan)[order]
        axes.plot(places[order], shown, ".-", color=colour, linewidth=1, label=curve.name)
        _mark_bad(axes, places[np.isnan(values)], colour, height, f"{curve.name}, not finite")
    axes.set_yscale("log")
    low, high = np.log10(axes.get_ylim())
    axes.set_ylim(top=10 ** min(high + 0.1 * (high - low), 308))  # Room for the marks.
    ticks = range(0, count, -(-count // _MOST_LABELS))
    labels = [literal(name, 30) for name in _without_common_start(readings.layers)]
    axes.set_xticks(ticks, [labels[n] for n in ticks], rotation=90 if count > 6 else 0)
    measure = "largest magnitude" if readings.limits else "relative gap to the reference"
    tidy(axes, f"The {measure} in each layer")
    axes.tick_params(axis="x", labelsize=7)
    if readings.limits:
        axes.figure.legend(fontsize=8, frameon=False, loc="outside lower center", ncols=5)


def _without_common_start(names: tuple[str, ...]) -> list[str]:
    """The model's own name begins every path."""
    starts = {name.partition("/")[0] for name in names if "/" in name}
    return [name.partition("/")[2] or name if len(starts) == 1 else name for name in names]

"""A result as a picture: its faults, the corpus with its lineage, and the margins over time."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from jfuzz._core.values import counted
from jfuzz._results.fields import Lineage, ResultFields
from jfuzz._results.report import outline
from jfuzz._results.report.figures import GREY, RED, WIDTH, literal, say, tidy
from jfuzz._results.report.site_plots import draw_layers, draw_way

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MARGIN_COLOURS = ("#3b8ede", "#e0922f", "#3fa55b", "#a97be0", "#2bb5b8")
_MOST_WAYS = 3
# A quick search leaves too few entries or margins to show any shape, as does a single step.
_LEAST_ENTRIES, _LEAST_MARGINS = 20, 4
_WAY_HEIGHT, _SEARCH_HEIGHT, _LAYERS_HEIGHT = 2.6, 4.2, 4.8  # Inches.


def draw_result(figure: Figure, result: ResultFields) -> None:
    if result.readings and result.readings.layers:
        figure.set_size_inches(WIDTH, _LAYERS_HEIGHT)
        draw_layers(figure.subplots(), result.readings)
        return
    findings = (first for first, *_ in outline.by_cause(result.findings) if first.site)
    ways = ((way, outline.title_of(f)) for f in findings if (way := f.site and f.site.readings))
    shown = [*itertools.islice(ways, _MOST_WAYS)]
    search = _search_parts(result, is_all=not shown)
    heights = [_WAY_HEIGHT] * len(shown) + [_SEARCH_HEIGHT] * bool(search)
    figure.set_size_inches(WIDTH, sum(heights) + 0.3 * bool(shown))
    grid = figure.add_gridspec(len(heights), len(search) or 1, height_ratios=heights)
    for row, (readings, title) in enumerate(shown):
        panel = figure.add_subfigure(grid[row, :])
        if readings.layers:
            draw_layers(panel.subplots(), readings)
        else:
            draw_way(panel, readings, title)
    for column, draw in enumerate(search):
        draw(figure.add_subfigure(grid[-1, column]).subplots())


def _search_parts(result: ResultFields, is_all: bool) -> list[Callable[[Any], None]]:
    """If they are all that there is to draw, even thin ones are drawn."""
    parts: list[Callable[[Any], None]] = []
    corpus, counts = result.corpus, [np.isfinite(a.margins).sum() for a in result.approaches]
    entries = 0 if corpus is None else len(corpus.number) if is_all else np.sum(corpus.parent >= 0)
    grew = corpus is not None and len(np.unique(corpus.execution[corpus.parent >= 0])) > 1
    if corpus is not None and (entries > 0 if is_all else grew and entries >= _LEAST_ENTRIES):
        parts.append(lambda axes: _corpus(axes, corpus, result.corpus_size))
    if max(counts, default=0) >= (1 if is_all else _LEAST_MARGINS):
        parts.append(lambda axes: _margins(axes, result))
    nothing = "No corpus was kept, and no margin was followed."
    return parts or [lambda axes: say(axes, nothing)] * is_all


def _corpus(axes: Axes, corpus: Lineage, kept: int) -> None:
    from matplotlib.collections import LineCollection

    coverage = np.nan_to_num(np.asarray(corpus.coverage, np.float64), posinf=0, neginf=0)
    if coverage.shape[1] == 1:
        points, labels = np.column_stack([corpus.execution, coverage]), ("executions", "coverage")
    else:
        centred = coverage - coverage.mean(0)
        _, directions = np.linalg.eigh(centred.T @ centred)
        points = centred @ directions[:, :-3:-1]
        labels = "coverage, first principal component", "second component"

    row_of = {number: row for row, number in enumerate(corpus.number.tolist())}
    edges = [(row_of[p], row) for row, p in enumerate(corpus.parent.tolist()) if p in row_of]
    faint = min(0.5, 8 / np.sqrt(len(points)))
    lines = points[np.array(edges, int).reshape(-1, 2)]
    axes.add_collection(LineCollection(list(lines), colors=GREY, linewidths=0.4, alpha=faint))
    is_seed = corpus.parent < 0
    if not is_seed.all():
        size = float(np.clip(6000 / len(points), 4, 20))
        when = np.maximum(corpus.execution[~is_seed], 1)
        # A logarithmic bar that spans less than a decade has no tick to read.
        scale = "log" if when.max() >= 10 * when.min() else "linear"
        shade = {"c": when, "cmap": "cool", "norm": scale, "vmin": when.min() - 0.5}
        x, y = points[~is_seed].T
        dots = axes.scatter(x, y, s=size, lw=0, zorder=2, **shade)
        bar = axes.figure.colorbar(dots, ax=axes, shrink=0.8)
        bar.set_label("kept at execution", size=8)
        bar.ax.tick_params(which="both", labelsize=8)
    if is_seed.any():
        axes.scatter(*points[is_seed].T, marker="+", color="#e0922f", label="seeds", zorder=3)
        axes.figure.legend(fontsize=8, frameon=False, loc="outside lower center")
    part = f"{len(points):,} of " * (kept > len(points))
    tidy(axes, f"Corpus: {part}{counted(max(kept, len(points)), 'input')}")
    axes.set_xlabel(labels[0], fontsize=8)
    axes.set_ylabel(labels[1], fontsize=8)


def _margins(axes: Axes, result: ResultFields) -> None:
    handles, labels, seen = [], [], []
    approaches = [a for a in result.approaches if np.isfinite(a.margins).any()]
    for approach, colour in zip(approaches, _MARGIN_COLOURS):
        known = np.isfinite(approach.margins)
        when, margins = approach.executions[known], np.maximum(approach.margins[known], 0)
        when = np.maximum(np.append(when, max(result.executions, when[-1])), 1)
        levels = np.append(margins, margins[-1])
        handles += axes.step(when, levels, ".-", where="post", color=colour, markevery=slice(-1))
        labels.append(literal(outline.approach_title(approach)))
        seen += margins[margins > 0].tolist()
    marks = [
        axes.axvline(max(finding.execution, 1), color=RED, linestyle="--", linewidth=1)
        for finding in result.findings
    ]
    most = max(seen, default=1)
    linear_below = 10 ** np.floor(np.log10(max(min(seen, default=1), most * 1e-8)))
    axes.set_xscale("log")
    axes.set_yscale("symlog", linthresh=linear_below)
    axes.set_ylim(-0.1 * linear_below, 2 * most)
    tidy(axes, "Least margin to each hazard so far")
    axes.tick_params(which="minor", labelsize=7)
    axes.set_xlabel("executions", fontsize=8)
    axes.figure.legend(
        handles + marks[:1],
        labels + ["finding"][: len(marks)],
        fontsize=8,
        frameon=False,
        loc="outside lower center",
    )

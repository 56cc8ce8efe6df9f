"""A campaign as a picture: the corpus with its lineage, and the best margins over time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jfuzz._results.fields import Lineage, ResultFields
from jfuzz._results.report import outline
from jfuzz._results.report.figures import GREY, RED, WIDTH, literal, say, tidy

_MARGIN_COLOURS = ("#3b8ede", "#e0922f", "#3fa55b", "#a97be0", "#2bb5b8")


def draw_result(figure: Any, result: ResultFields) -> None:
    figure.set_size_inches(WIDTH, 4.2)
    parts: list[Callable[[Any], None]] = []
    if (corpus := result.corpus) is not None and len(corpus.number):
        parts.append(lambda axes: _corpus(axes, corpus, result.corpus_size))
    if any(np.isfinite(approach.margins).any() for approach in result.approaches):
        parts.append(lambda axes: _margins(axes, result))
    parts = parts or [lambda axes: say(axes, "No corpus was kept, and no margin was followed.")]
    for panel, draw in zip(figure.subfigures(1, len(parts), squeeze=False).flat, parts):
        draw(panel.subplots())


def _corpus(axes: Any, corpus: Lineage, kept: int) -> None:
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
        shade = {"c": np.maximum(corpus.execution[~is_seed], 1), "cmap": "cool", "norm": "log"}
        dots = axes.scatter(*points[~is_seed].T, s=size, lw=0, zorder=2, **shade)
        bar = axes.figure.colorbar(dots, ax=axes, shrink=0.8)
        bar.set_label("kept at execution", size=8)
        bar.ax.tick_params(which="both", labelsize=8)
    if is_seed.any():
        axes.scatter(*points[is_seed].T, marker="+", color="#e0922f", label="seeds", zorder=3)
        axes.figure.legend(fontsize=8, frameon=False, loc="outside lower center")
    part = f"{len(points):,} of " * (kept > len(points))
    tidy(axes, f"Corpus: {part}{outline.counted(max(kept, len(points)), 'input')}")
    axes.set_xlabel(labels[0], fontsize=8)
    axes.set_ylabel(labels[1], fontsize=8)


def _margins(axes: Any, result: ResultFields) -> None:
    handles, labels, seen = [], [], []
    approaches = [a for a in result.approaches if np.isfinite(a.margins).any()]
    for approach, colour in zip(approaches, _MARGIN_COLOURS):
        known = np.isfinite(approach.margins)
        when, margins = approach.executions[known], np.maximum(approach.margins[known], 0)
        when = np.maximum(np.append(when, max(result.executions, when[-1])), 1)
        line = {"where": "post", "color": colour, "marker": ".", "markevery": slice(-1)}
        handles += axes.step(when, np.append(margins, margins[-1]), **line)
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

"""A finding as a picture: the seed, the failing input and their difference."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from jfuzz._core import values
from jfuzz._core.types import InputError
from jfuzz._core.values import Comparison
from jfuzz._results.fields import FindingFields
from jfuzz._results.report import outline
from jfuzz._results.report.figures import BLUE, GREY, RED, WIDTH, literal, say, tidy
from jfuzz._results.report.site_plots import draw_layers

if TYPE_CHECKING:
    from matplotlib.figure import Figure, SubFigure

Part = tuple[float, Callable[["SubFigure"], None]]  # A height, and what draws it.
_MOST_LEAVES, _MOST_TABLE_ROWS, _MOST_BARS, _MOST_RINGS = 5, 14, 64, 12


def draw_finding(
    figure: Figure, finding: FindingFields, shape: tuple[int, ...] | None = None
) -> None:
    whole = (leaf for leaf in outline.compare_with_seed(finding) if leaf.after.size)
    leaves = [part for leaf in whole for part in _real_parts(leaf)]
    if shape is not None and not any(leaf.after.size == math.prod(shape) for leaf in leaves):
        sizes = ", ".join(f"{leaf.name} has {leaf.after.size}" for leaf in leaves)
        raise InputError(f"shape={shape} has {math.prod(shape)} elements, but {sizes}.")
    listed = [leaf for leaf in leaves if leaf.after.size == 1 or leaf.feature_names]
    drawn = [leaf for leaf in leaves if leaf.after.size > 1 and not leaf.feature_names]
    drawn.sort(key=lambda leaf: not leaf.changed.any())

    parts = _difference_parts(finding) if finding.difference else []
    for leaf in drawn[:_MOST_LEAVES]:
        name = f"{literal(leaf.name, 24)}: " if len(leaves) > 1 else ""
        parts.append(_side_by_side(_reshaped(leaf, shape), (f"{name}seed", f"{name}failing input")))
    if listed:
        rows = min(sum(leaf.after.size for leaf in listed), _MOST_TABLE_ROWS + 1)
        parts.append((0.4 + 0.24 * rows, functools.partial(_table, leaves=listed)))
    if not parts:
        parts.append((1.0, lambda panel: say(panel.subplots(), "The input is empty.")))

    heights = [height for height, _ in parts]
    figure.set_size_inches(WIDTH, sum(heights) + 0.4)
    if len(drawn) > _MOST_LEAVES:
        figure.supxlabel(f"{len(drawn) - _MOST_LEAVES} more arrays are not shown.", fontsize=9)
    panels = figure.subfigures(len(parts), 1, squeeze=False, height_ratios=heights)
    for panel, (_, draw_part) in zip(panels.flat, parts):
        draw_part(panel)


def _difference_parts(finding: FindingFields) -> list[Part]:
    """The gap in each layer, and the first output that differs beside the reference's."""
    parts: list[Part] = []
    if (readings := finding.site and finding.site.readings) and len(readings.layers) > 1:
        parts.append((3.2, lambda panel: draw_layers(panel.subplots(), readings)))
    outputs = values.compare(finding.expected, finding.output, "y")
    for leaf in [leaf for leaf in outputs if leaf.after.size > 1 and leaf.changed.any()][:1]:
        name, real = literal(leaf.name, 24), _reshaped(_real_parts(leaf)[0], None)
        parts.append(_side_by_side(real, (f"{name} of the reference", f"{name} of the function")))
    return parts


def _side_by_side(leaf: Comparison, titles: tuple[str, str]) -> Part:
    draw, height = (_vector, 2.1) if leaf.after.ndim == 1 else (_image, 2.9)
    return height, functools.partial(draw, leaf=leaf, titles=titles)


def _real_parts(leaf: Comparison) -> list[Comparison]:
    if not np.iscomplexobj(leaf.after):
        return [leaf]
    parts = {"real": np.real, "imag": np.imag}.items()
    return [
        Comparison(f"{leaf.name}.{name}", of(leaf.before), of(leaf.after)) for name, of in parts
    ]


def _reshaped(leaf: Comparison, shape: tuple[int, ...] | None) -> Comparison:
    """The leaf as a vector, as [height, width] or as [height, width, 3]."""

    def arrange(array: np.ndarray) -> np.ndarray:
        if shape is not None and array.size == math.prod(shape):
            array = array.reshape(shape)
        array = array.squeeze()
        if array.ndim == 3 and 3 in (array.shape[0], array.shape[2]):
            return array if array.shape[2] == 3 else np.moveaxis(array, 0, 2)
        return array.reshape(-1, array.shape[-1]) if array.ndim > 2 else array

    return dataclasses.replace(leaf, before=arrange(leaf.before), after=arrange(leaf.after))


def _drawable(array: np.ndarray) -> np.ndarray:
    wide = values.widen(array)
    return np.where(np.abs(wide) < 1e300, wide, np.nan)  # Beyond that, axis limits overflow.


def _panels(panel: SubFigure, leaf: Comparison, titles: tuple[str, str]) -> Any:
    axes = panel.subplots(1, 3)
    changed = f"difference: {int(leaf.changed.sum()):,} of {leaf.changed.size:,} changed"
    for one, title in zip(axes, (*titles, changed)):
        tidy(one, title)
    return axes


def _vector(panel: SubFigure, leaf: Comparison, titles: tuple[str, str]) -> None:
    axes, at = _panels(panel, leaf, titles), np.arange(leaf.after.size)
    axes[1].sharey(axes[0])
    marked = np.where(leaf.changed, RED, GREY)
    series = zip(axes, (leaf.before, leaf.after, leaf.difference), (GREY, marked, RED))
    for one, array, colour in series:
        heights = _drawable(array)
        one.axhline(0, color=GREY, linewidth=0.5)
        if len(at) <= _MOST_BARS:
            one.bar(at, heights, color=colour)
        else:
            one.plot(at, heights, color=GREY, linewidth=0.8)
            if one is not axes[0]:
                one.plot(at[leaf.changed], heights[leaf.changed], ".", color=RED, markersize=4)
        one.locator_params(axis="x", integer=True)


def _image(panel: SubFigure, leaf: Comparison, titles: tuple[str, str]) -> None:
    axes = _panels(panel, leaf, titles)
    pair, difference = _drawable(np.stack([leaf.before, leaf.after])), _drawable(leaf.difference)
    finite = pair[np.isfinite(pair)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
    height, width = leaf.after.shape[:2]
    options = {"aspect": "equal" if 1 / 3 <= height / width <= 3 else "auto"}
    if leaf.after.ndim == 3:
        for one, image in zip(axes, pair):
            one.imshow(np.nan_to_num((image - low) / (high - low or 1)), **options)
        largest = np.abs(np.nan_to_num(difference)).argmax(2, keepdims=True)
        difference = np.take_along_axis(difference, largest, 2)[..., 0]
    else:
        for one, image in zip(axes, pair):
            shades = one.imshow(image, cmap="gray", vmin=low, vmax=high, **options)
        panel.colorbar(shades, ax=axes[1], shrink=0.8).ax.tick_params(labelsize=8)
    reach = np.abs(np.nan_to_num(difference)).max() or 1
    shades = axes[2].imshow(difference, cmap="coolwarm", vmin=-reach, vmax=reach, **options)
    panel.colorbar(shades, ax=axes[2], shrink=0.8).ax.tick_params(labelsize=8)
    rows, columns = np.nonzero(leaf.changed.reshape(height, width, -1).any(2))
    for one in axes:
        one.locator_params(integer=True)
        if len(rows) <= _MOST_RINGS and one is not axes[0]:  # A lone pixel is easy to miss.
            one.scatter(columns, rows, s=160, facecolors="none", edgecolors=RED, clip_on=False)


def _table(panel: SubFigure, leaves: list[Comparison]) -> None:
    """Features come in their own units, so each bar is a change relative to the feature's size."""
    rows = []
    for leaf in leaves:
        for at, (was, now) in enumerate(zip(leaf.before.flat, leaf.after.flat)):
            change, size = leaf.difference.flat[at], max(abs(float(was)), abs(float(now)))
            name = leaf.feature_names[at] if leaf.feature_names else leaf.name
            share = change / size if change and np.isfinite(size) else 0.0
            texts = values.told_apart(was, now) if change else (values.rounded(was),) * 2
            rows.append((share, literal(name, 36), *texts, f"{change:+.4g}" if change else ""))
    if len(rows) > _MOST_TABLE_ROWS + 1:
        rows.sort(key=lambda row: (not row[-1], -abs(row[0])))
        rest = rows[_MOST_TABLE_ROWS:]
        more = f"{len(rest)} more, {sum(bool(row[-1]) for row in rest)} changed"
        rows[_MOST_TABLE_ROWS:] = [(0.0, more, "", "", "")]

    axes = panel.subplots()
    axes.set(xlim=(0, 1), ylim=(len(rows) - 0.5, -1.5))
    axes.set_axis_off()
    axes.axhline(-0.5, color=GREY, linewidth=0.8)
    columns = ((0.0, "left"), (0.44, "right"), (0.6, "right"), (0.75, "right"))
    widest = max(abs(row[0]) for row in rows) or 1
    header = (0.0, "", "seed", "failing input", "difference")
    for y, (share, *cells) in enumerate([header, *rows], -1):
        look: dict[str, Any] = {} if cells[-1] else {"color": GREY}
        for (x, align), cell in zip(columns, cells):
            axes.text(x, y, cell, ha=align, va="center", fontsize=9, **look)
        axes.barh(y, 0.11 * share / widest, 0.6, left=0.88, color=RED if share > 0 else BLUE)
    axes.text(0.88, -1, "relative", ha="center", va="center", fontsize=9)
    axes.plot([0.88, 0.88], [-0.5, len(rows) - 0.5], color=GREY, linewidth=0.5)

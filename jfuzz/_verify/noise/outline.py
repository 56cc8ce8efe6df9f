"""What the noise reports say. Text and HTML only lay it out."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from jfuzz._core.values import counted
from jfuzz._results.report.outline import Outline, Row
from jfuzz._verify.noise.fields import BiasFields, NoiseFields, SensitivityFields, Setting

_MOST_LINES = 12


@functools.singledispatch
def of(report: Any) -> Outline:
    raise TypeError(report)


@of.register
def _of_report(report: NoiseFields) -> Outline:
    setting, correct = report.setting, ~np.isnan(report.first_flip)
    amount, flipped = setting.amount, np.isfinite(report.first_flip)
    if not correct.any():
        return _outline(f"{setting.function} misclassifies every input, so it has no tolerance")
    is_exact = np.nanmin(report.first_flip) < report.tolerance + 1.5 * setting.step
    headline = f"{setting.function} tolerates {'at least ' * (not is_exact)}"
    headline += f"+/-{amount(report.tolerance)} noise"
    most = amount(float(setting.noise(setting.most_steps)))
    noise = "x * (1 + n)" if setting.relative else "x + n * scale"
    noise += f" on {counted(int(setting.noisy.sum()), 'feature')}, in steps of "
    noise += f"{amount(setting.step)} up to {most}"
    inputs = f"{correct.sum():,} of {len(correct):,} are classified correctly, and "
    inputs += f"{flipped.sum():,} of those {'flip' if report.complete else 'were seen to flip'}"
    open_ = correct & (
        np.minimum(report.first_flip - setting.step, setting.noise(setting.most_steps))
        > report.tolerances + setting.step / 2
    )
    doubt = (
        f"For {counted(int(open_.sum()), 'input')} the first flip is only bounded: {report.reason}."
    )
    return _outline(
        headline,
        Row("noise", [noise]),
        Row("inputs", [inputs]),
        Row("weakest", _weakest(report) if flipped.any() else []),
        Row("bias", _first_flips_by_class(report, flipped)),
        Row("warning", [doubt] * (not report.complete)),
        Row("covers", [f"real arithmetic; analysed in {report.seconds:.1f} s"]),
    )


def _weakest(report: NoiseFields) -> list[str]:
    setting, row = report.setting, int(np.nanargmin(report.first_flip))
    noise = report.witnesses[row].ravel()
    names, moved = setting.features, np.flatnonzero(noise)
    shown = [f"{names[n]} {setting.amount(noise[n], '+')}" for n in moved[:6]]
    return [
        f"input {row} goes from class {report.labels[row]} to {report.flips_into[row]} at "
        f"{setting.amount(report.first_flip[row])}, with",
        ", ".join(shown) + f" and {len(moved) - len(shown):,} more" * (len(moved) > len(shown)),
    ]


def _first_flips_by_class(report: NoiseFields, flipped: np.ndarray) -> list[str]:
    groups: dict[tuple[int, int], list[float]] = {}
    for row in sorted(np.flatnonzero(flipped), key=lambda row: report.first_flip[row]):
        pair = report.labels[row], report.flips_into[row]
        groups.setdefault(pair, []).append(report.first_flip[row])
    correct = np.bincount(report.labels[~np.isnan(report.first_flip)])
    return _at_most(
        [
            _flow(report.setting, *pair, len(at), correct[pair[0]], at[0])
            for pair, at in groups.items()
        ]
    )


def _flow(setting: Setting, start: int, end: int, count: int, among: int, first: float) -> str:
    inputs = f"{count:,} of {counted(int(among), 'input')}"
    return f"class {start} to {end}: {inputs}, from {setting.amount(first)} on"


@of.register
def _of_bias(bias: BiasFields) -> Outline:
    pairs = sorted(map(tuple, np.argwhere(bias.inputs)), key=lambda pair: bias.first_flip[pair])
    flows = [
        _flow(bias.setting, a, b, bias.inputs[a, b], bias.correct[a], bias.first_flip[a, b])
        for a, b in pairs
    ]
    steady = np.flatnonzero((bias.correct > 0) & ~bias.inputs.any(1))
    return _outline(
        f"{counted(len(pairs), 'kind')} of flip up to +/-{bias.setting.amount(bias.noise)} noise",
        Row("flips", _at_most(flows)),
        Row(
            "never", [f"class {', '.join(map(str, steady))}"] * (bias.complete and len(steady) > 0)
        ),
        Row("warning", ["The search is not finished: more flips may exist."] * (not bias.complete)),
    )


def ranked(found: SensitivityFields, most: int) -> list[int]:
    """The noisy features in their order; if there are too many, those that flip soonest alone."""
    noisy = np.flatnonzero(found.setting.noisy)
    if len(noisy) > most:
        noisy = noisy[np.argsort(found.alone[noisy], kind="stable")[:most]]
    return noisy.tolist()


@of.register
def _of_sensitivity(found: SensitivityFields) -> Outline:
    def share(part: int) -> str:
        if not part:
            return "never" if found.complete else "not seen"
        percent = 100 * part / found.count
        return "always" if part == found.count and found.complete else f"{percent:.3g} %"

    shown, amount = ranked(found, _MOST_LINES), found.setting.amount
    table = [("feature", "positive", "negative", "flips alone at")]
    for n in shown:
        alone = amount(found.alone[n]) if np.isfinite(found.alone[n]) else "-"
        table.append((found.features[n], share(found.positive[n]), share(found.negative[n]), alone))
    widths = [max(map(len, column)) for column in zip(*table)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    lines += (
        [f"and {left:,} more features"]
        if (left := int(found.setting.noisy.sum()) - len(shown))
        else []
    )
    vectors = (
        counted(found.count, "flipping noise vector")
        if found.count < 10**18
        else f"About 10^{len(bin(found.count)) * math.log10(2) - 1:.0f} flipping noise vectors"
    )
    return _outline(
        f"{vectors}{' or more' * (not found.complete)} up to +/-{amount(found.noise)} noise",
        Row("signs", lines, is_code=True),
        Row(
            "warning",
            ["The count is not finished, so the shares may be far off."] * (not found.complete),
        ),
    )


def _at_most(lines: list[str]) -> list[str]:
    left = len(lines) - _MOST_LINES
    return lines[:_MOST_LINES] + [f"and {left:,} more"] * (left > 0)


def _outline(headline: str, *rows: Row) -> Outline:
    return Outline(headline, [], [row for row in rows if row.lines])

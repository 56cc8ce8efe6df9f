"""The report for a notebook, and as a page that needs no other file.

Styles are inline, because notebooks strip style sheets from untrusted output. Colours are
inherited or translucent, so that they suit light and dark themes alike.
"""

from __future__ import annotations

import base64
import functools
import importlib.util
from collections.abc import Callable, Sequence
from html import escape
from typing import Any

from jfuzz._results.fields import FindingFields, ResultFields
from jfuzz._results.report import outline
from jfuzz._results.report.outline import Card, Outline, Row

_FAILED, _CLEAN, _WARNING = "#e5534b", "#3b8ede", "#c69026"
_CODE = "font-family:ui-monospace,Menlo,Consolas,monospace;font-size:0.92em;white-space:pre-wrap"
_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title>
</head>
<body style="font-family:system-ui,sans-serif;max-width:60em;margin:2em auto;padding:0 1em">
{body}
</body>
</html>
"""


def of_result(result: ResultFields) -> str:
    return _report(outline.of_result(result))


def of_outline(report: Outline) -> str:
    return _report(report)


def of_finding(finding: FindingFields) -> str:
    return _card(outline.of_finding(finding))


def page(result: ResultFields) -> str:
    report = outline.of_result(result, most_findings=None)
    if importlib.util.find_spec("matplotlib") is None:
        note = Row("plots", ["Install matplotlib to get plots in this page."])
        body = _report(report._replace(rows=[*report.rows, note]))
    else:
        from jfuzz._results.report.finding_plot import draw_finding
        from jfuzz._results.report.result_plot import draw_result

        pictures = [
            _picture(functools.partial(draw_finding, finding=f), "Seed, input and difference")
            for f, *_ in outline.by_cause(result.findings)[: outline.MOST_FINDINGS]
            if result.strategy != "explain"  # There is no seed to compare with.
        ]
        body = _report(report, pictures)
        if result.corpus is not None or result.approaches or result.readings:
            body += _picture(functools.partial(draw_result, result=result), "Values and search")
    return _PAGE.format(title=escape(f"jfuzz: {report.headline}"), body=body)


def _report(report: Outline, pictures: Sequence[str] = ()) -> str:
    cards = [
        _card(card._replace(title=f"{i + 1}. {card.title}"), "".join(pictures[i : i + 1]))
        for i, card in enumerate(report.findings)
    ]
    colour = (
        _FAILED if cards else _WARNING if report.headline.startswith("Inconclusive") else _CLEAN
    )
    dot = f'<span style="color:{colour}">&#9679;</span>'
    headline = _div(f"{dot} {escape(report.headline)}", "font-size:1.15em;font-weight:600")
    footer = _div(_rows(report.rows), "margin:0.6em 0")
    return _div(headline + "".join(cards) + footer, "line-height:1.5;overflow-wrap:anywhere")


def _card(card: Card, picture: str = "") -> str:
    return _div(
        _div(escape(card.title), "font-weight:600") + _rows(card.rows) + picture,
        f"border-left:3px solid {_FAILED};background:rgba(128,128,128,0.09);border-radius:3px;"
        "margin:0.6em 0;padding:0.5em 0.9em;line-height:1.5;overflow-wrap:anywhere",
    )


def _rows(rows: list[Row]) -> str:
    def row_html(row: Row) -> str:
        tone = f"color:{_WARNING};font-weight:600" if row.label == "warning" else "opacity:0.7"
        label = _div(escape(row.label), f"flex:none;width:5.5em;{tone}")
        lines = "".join(_div(escape(line), _CODE * row.is_code) for line in row.lines)
        return _div(label + _div(lines, "min-width:0"), "display:flex;align-items:baseline")

    return "".join(map(row_html, rows))


def _div(content: str, style: str) -> str:
    return f'<div style="{style}">{content}</div>' if style else f"<div>{content}</div>"


def _picture(draw: Callable[[Any], None], description: str) -> str:
    from jfuzz._results.report.figures import png

    light, dark = (
        f"data:image/png;base64,{base64.b64encode(png(draw, is_dark)).decode()}"
        for is_dark in (False, True)
    )
    return (
        f'<picture><source media="(prefers-color-scheme: dark)" srcset="{dark}">'
        f'<img src="{light}" alt="{description}" style="width:100%;margin-top:0.6em"></picture>'
    )

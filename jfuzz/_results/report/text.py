"""The report for a terminal or a log. Its own words are ASCII, so any console prints them."""

from __future__ import annotations

import textwrap

from jfuzz._results.fields import FindingFields, ResultFields
from jfuzz._results.report import outline
from jfuzz._results.report.outline import Row

_WIDTH = 100


def of_result(result: ResultFields) -> str:
    return of_outline(outline.of_result(result))


def of_outline(report: outline.Outline) -> str:
    headline, cards, rows = report
    blocks = [[headline]]
    for number, card in enumerate(cards, 1):
        blocks.append([f"{number}. {card.title}", *_table(card.rows, indent=3)])
    blocks.append(_table(rows, indent=0))
    return "\n\n".join("\n".join(block) for block in blocks if block)


def of_finding(finding: FindingFields) -> str:
    card = outline.of_finding(finding)
    return "\n".join([card.title, *_table(card.rows, indent=3)])


def _table(rows: list[Row], indent: int) -> list[str]:
    margin = indent + max((len(row.label) for row in rows), default=0) + 2
    table = []
    for row in rows:
        label = " " * indent + row.label
        for line in row.lines:
            for part in [line] if row.is_code else _wrap(line, _WIDTH - margin):
                table.append(label.ljust(margin) + part)
                label = ""
    return table


def _wrap(line: str, width: int) -> list[str]:
    return textwrap.wrap(line, width, break_long_words=False, break_on_hyphens=False)

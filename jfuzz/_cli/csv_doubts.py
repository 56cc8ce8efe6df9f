"""Signs that a row or a column of numbers is no data: names, row numbers or totals."""

from __future__ import annotations

import re

from jfuzz._cli.csv_rows import Row

_YEARS = range(1900, 2101)
_FAR = 10  # A first value this many times larger or smaller than all below it stands out.
_TOTAL = re.compile(r"(grand )?totals?|sum|mean|average|all", re.IGNORECASE)


def may_be_names(rows: list[Row], columns: list[int]) -> bool:
    """Whether the first row, though it holds only numbers, is unlike the rows below it."""
    first, *rest = rows
    names, values = [first.cells[c] for c in columns], [_value(first, c) for c in columns]
    if names == [*map(str, range(len(names)))] and (rest or len(names) > 1):
        return True  # As pandas names the columns of an array.
    if not rest or len(set(names)) < len(names):
        return False
    below = [[_value(row, c) for row in rest] for c in columns]
    if all(v in _YEARS for v in values) and not all(v in _YEARS for c in below for v in c):
        return True
    if len(rest) == 1:
        return False
    if "fraction" not in map(_spelling, names):
        for name, column in zip(names, columns):
            spellings = {_spelling(row.cells[column]) for row in rest}
            if _spelling(name) not in spellings:
                return True
    is_rising = values == sorted(values) and (len(names) > 1 or _spelling(names[0]) == "whole")
    return is_rising and all(map(_stands_out, values, below))


def is_numbering(rows: list[Row], starts: tuple[int, ...] = (0, 1)) -> bool:
    """Whether the first column counts the rows."""
    labels = [row.cells[0] for row in rows]
    return any(labels == [*map(str, range(start, start + len(rows)))] for start in starts)


def may_be_numbered(rows: list[Row]) -> bool:
    """As pandas writes a table without its header. Two rows of integers are too weak a sign."""
    has_fractions = "fraction" in map(_spelling, rows[0].cells)
    return len(rows[0].cells) > 1 and len(rows) > 2 - has_fractions and is_numbering(rows, (0,))


def total_label(rows: list[Row], columns: list[int]) -> str | None:
    """What marks the last row as a summary, in a column that is left out."""
    labels = (cell for c, cell in enumerate(rows[-1].cells) if c not in columns)
    earlier = {cell for row in rows[:-1] for cell in row.cells}
    return next((cell for cell in labels if _TOTAL.fullmatch(cell) and cell not in earlier), None)


def _value(row: Row, column: int) -> float:
    point, comma = row.readings[column]
    return point or comma or 0.0


def _spelling(cell: str) -> str:
    if cell.lower() in ("true", "false"):
        return "truth"
    return "whole" if re.fullmatch(r"[-+\N{MINUS SIGN}]?\d+", cell) else "fraction"


def _stands_out(value: float, others: list[float]) -> bool:
    sizes = [*map(abs, others)]
    return abs(value) > _FAR * max(sizes) or 0 < _FAR * abs(value) < min(sizes)

"""Finds the table of numbers in a CSV. Where it could be read in two ways, the user is asked."""

from __future__ import annotations

import pathlib
import re
from collections.abc import Sequence

import numpy as np

from jfuzz._cli.csv_rows import Format, Row, is_missing, read_number, read_rows, usual_width
from jfuzz._core.types import InputError

_SAY_HEADER = "Say whether it names the columns, with --header or --no-header."
_SAY_DECIMAL = "Name the decimal mark with --decimal . or --decimal ,"
_SAY_FORMAT = "Give one seed on each line. If it has that, name its --delimiter or --encoding."
_ROW_LABELS = re.compile(r"(Unnamed: \d+(\.\d+)*|\.\.\.\d+)?")  # As pandas and R name them.
_MISTYPED = re.compile(r"(?<!\w)\d|^#[A-Z]")  # As "about 3" or "#DIV/0!".
_YEARS = range(1900, 2101)
_FAR = 10  # A first value this many times larger or smaller than all below it stands out.
_FEWEST_TERMS = 3  # A row is too often the sum of two others by chance.
_TOTAL = re.compile(r"(grand )?totals?|sum|mean|average|all", re.IGNORECASE)


class _LineError(Exception):
    def __init__(self, row: Row, message: str) -> None:
        super().__init__(f"line {row.line}: {message}")


def read_csv(
    file: pathlib.Path, given: Format, drop: Sequence[str], allows_nan: bool = False
) -> tuple[list[str] | None, np.ndarray]:
    """The names of the columns, if it has any, and a float64 array with one row per seed."""
    (rows, delimiter), decimal, header = read_rows(file, given), given.decimal, given.header
    if not (width := usual_width(rows)):
        example = f" Its last line starts with {rows[-1].cells[0]!r}." if rows else ""
        raise InputError(f"{file} holds no numbers.{example} {_SAY_FORMAT}")
    try:
        names, rows = _split_header(rows, width, header)
        columns = _columns(names, rows, width, drop)
        if not columns:
            raise InputError(f"--drop leaves no column of {file}.")
        gaps = [_gaps(row, columns) if allows_nan else [] for row in rows]
        rows = list(map(_filled, rows, gaps))
        for row in rows:
            _require_numbers(row, names, columns, len(names or range(width)))
        if names is None and given.delimiter is None:
            _refuse_split_numbers(rows, delimiter, decimal)
        if names is None and header is None:
            _refuse_what_may_be_labels(rows, columns)
        _refuse_rows_that_are_no_seeds(rows, names, columns)
        values = _values(rows, columns, decimal or _decimal_mark(rows, columns, delimiter))
        _refuse_unlabelled_total(rows, values)
    except _LineError as error:
        raise InputError(f"{file}, {error}") from None
    for number, own in enumerate(gaps):
        for column in own:
            values[number, columns.index(column)] = np.nan
    return _distinct([names[c] for c in columns]) if names else None, values


def _gaps(row: Row, columns: list[int]) -> list[int]:
    return [c for c in columns if c >= len(row.cells) or is_missing(row.cells[c])]


def _filled(row: Row, gaps: list[int]) -> Row:
    """With a number that raises no doubt in each gap, until the rest has been read."""
    if not gaps:
        return row
    cells = row.cells + [""] * (max(gaps) + 1 - len(row.cells))
    return Row(row.line, ["inf" if c in gaps else cell for c, cell in enumerate(cells)])


def _split_header(
    rows: list[Row], width: int, header: bool | None
) -> tuple[list[str] | None, list[Row]]:
    """The names, and the rows of data. Titles above them and comments are left out."""
    most = max(row.numbers for row in rows if len(row.cells) == width)
    start = next(i for i, r in enumerate(rows) if len(r.cells) == width and r.numbers == most)
    wordy = [i for i in range(start) if _is_words(rows[i])]
    fitting = [i for i in wordy if len(rows[i].cells) == width]
    at = None
    if header is not False and fitting:
        at = fitting[0]
        if width == 1:  # A title is as wide as the header here, and so is a mistyped first value.
            at = max((i for i in fitting if not _MISTYPED.search(rows[i].cells[0])), default=at)
    elif header is not False and start and _lacks_a_name_for_row_numbers(rows[start - 1 :]):
        return ["", *rows[start - 1].cells], rows[start:]
    elif header:
        at = next(i for i, row in enumerate(rows) if len(row.cells) >= width)
    elif header is None and start and _is_frame_header(rows[start - 1 :], width):
        at = start - 1
    elif header is None and wordy and (above := rows[wordy[-1]]).cells[1:] and not above.is_comment:
        raise _LineError(
            above,
            f"{len(above.cells)} names stand above {width} columns. Give every column a name and "
            "values, or if this line is a title, pass --no-header.",
        )

    if at is None:
        names = None
        data = [r for i, r in enumerate(rows) if i not in wordy or len(r.cells) == width > 1]
    else:
        names, data = [rows[at].cells[0].lstrip("# "), *rows[at].cells[1:]], rows[at + 1 :]
    data = [r for r in data if not r.is_comment and r.cells != names]
    if not data:
        raise _LineError(rows[-1], "no seeds follow the header.")
    return names, data


def _is_words(row: Row) -> bool:
    return not row.numbers and not all(map(is_missing, row.cells))


def _is_frame_header(rows: list[Row], width: int) -> bool:
    """Whether the first row is numbers that pandas wrote as names, with its index."""
    names = rows[0].cells
    if len(names) != width or names[0]:
        return False
    return names[1:] == [*map(str, range(width - 1))] or _is_numbering(rows[1:], (0,))


def _lacks_a_name_for_row_numbers(rows: list[Row]) -> bool:
    """Whether R's write.table wrote it."""
    if len(rows) < 3 or rows[0].is_comment or not _is_words(rows[0]):
        return False
    return 1 < len(rows[0].cells) == len(rows[1].cells) - 1 and _is_numbering(rows[1:])


def _columns(
    names: list[str] | None, rows: list[Row], width: int, drop: Sequence[str]
) -> list[int]:
    def has_values(column: int) -> bool:
        return any(row.cells[column : column + 1] not in ([], [""]) for row in rows)

    everything = range(len(names) if names else width)
    columns = [c for c in everything if (names and names[c]) or has_values(c)]
    while names and len(columns) > 1 and _ROW_LABELS.fullmatch(names[columns[0]]):
        del columns[0]
    for label in drop:
        matching = [c for c in everything if names and names[c] == label]
        matching = matching or [c for c in everything if str(c + 1) == label]
        if not matching:
            known = ", ".join(filter(None, names or ())) or f"1 to {width}"
            raise InputError(f"--drop {label}: there is no such column, only {known}.")
        columns = [c for c in columns if c not in matching]
    return columns


def _require_numbers(row: Row, names: list[str] | None, columns: list[int], width: int) -> None:
    if len(row.cells) > width:
        raise _LineError(row, f"it has {len(row.cells)} cells, but the table has {width} columns.")
    if len(row.cells) < width and not row.numbers:
        raise _LineError(row, f"{row.cells[0]!r} is not a seed. Delete it, or start it with '# '.")
    for column in columns:
        cell = row.cells[column] if column < len(row.cells) else ""
        if cell and row.readings[column].is_number:
            continue
        label = repr(names[column]) if names and names[column] else str(column + 1)
        problem = "has no value" if is_missing(cell) else f"holds {cell!r}, which is not a number"
        hint = "" if names or is_missing(cell) else " If the line names the columns, pass --header."
        if re.search(r"\d[\t;|, ]+[-+]?\d", cell):
            hint += " If it is several cells, name the --delimiter."
        raise _LineError(
            row,
            f"column {label} {problem}. Correct it, delete the line, or leave the column out with "
            f"--drop {label}.{hint}",
        )


def _refuse_split_numbers(rows: list[Row], delimiter: str, decimal: str | None) -> None:
    lines = [delimiter.join(row.cells) for row in rows]
    split = next((n for n, row in enumerate(rows) if len(row.cells) > 1), None)
    if delimiter not in ", " or split is None:
        return
    readings, row, line = [*map(read_number, lines)], rows[split], lines[split]
    if delimiter == "," and decimal is None and all(r.comma is not None for r in readings):
        raise _LineError(row, f"{line} is one number or two. {_SAY_DECIMAL}")
    # With `--decimal .`, a lone comma between integers is taken to part two cells.
    is_settled = decimal == "." and all(re.fullmatch(r"[-+]?\d+(,\d+)?", text) for text in lines)
    if not is_settled and all(reading.is_number for reading in readings):
        raise _LineError(
            row,
            f"{line} is one number or several. Say which with --delimiter none or "
            f"--delimiter {delimiter.strip() or 'space'}",
        )


def _refuse_what_may_be_labels(rows: list[Row], columns: list[int]) -> None:
    if _may_be_names(rows, columns):
        start = ", ".join(rows[0].cells[c] for c in columns[:3])
        start += ", ..." if len(columns) > 3 else ""
        raise _LineError(
            rows[0], f"{start} may be a seed, or names, as in pandas's header. {_SAY_HEADER}"
        )
    if columns[0] == 0 and _may_be_numbered(rows):
        raise _LineError(
            rows[0],
            "column 1 counts 0, 1, ..., as row labels do. Leave it out with --drop 1, or keep it "
            "with --no-header.",
        )


def _refuse_rows_that_are_no_seeds(
    rows: list[Row], names: list[str] | None, columns: list[int]
) -> None:
    is_labelled = names and not names[0] and rows[1:] and all(row.cells[0] for row in rows[1:])
    if is_labelled and not rows[0].cells[0]:
        raise _LineError(rows[0], "it has no row label, like a second line of names. Delete it.")
    if label := _total_label(rows, columns):
        raise _LineError(rows[-1], f"{label!r} marks a summary, not a seed. Delete or rename it.")


def _refuse_unlabelled_total(rows: list[Row], values: np.ndarray) -> None:
    """It would stretch the seeds' range, and so the default domain."""
    above, last = values[:-1], values[-1]
    is_telling = np.isfinite(values).all() and np.count_nonzero(above, 0).max() >= _FEWEST_TERMS
    if is_telling and last.any() and np.allclose(above.sum(0), last, rtol=1e-9, atol=0):
        raise _LineError(
            rows[-1], "it is the sum of the rows above. Delete it, or if it is a seed, move it up."
        )


def _may_be_names(rows: list[Row], columns: list[int]) -> bool:
    """Whether the first row, though it holds only numbers, is unlike the rows below it."""
    first, *rest = rows
    names, values = [first.cells[c] for c in columns], [_any_value(first, c) for c in columns]
    if names == [*map(str, range(len(names)))] and (rest or len(names) > 1):
        return True  # As pandas names the columns of an array.
    if not rest or len(set(names)) < len(names):
        return False
    below = [[_any_value(row, c) for row in rest] for c in columns]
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


def _is_numbering(rows: list[Row], starts: tuple[int, ...] = (0, 1)) -> bool:
    """Whether the first column counts the rows."""
    labels = [row.cells[0] for row in rows]
    return any(labels == [*map(str, range(start, start + len(rows)))] for start in starts)


def _may_be_numbered(rows: list[Row]) -> bool:
    """As pandas writes a table without its header. Two rows of integers are too weak a sign."""
    enough_rows = 2 if "fraction" in map(_spelling, rows[0].cells) else 3
    return len(rows[0].cells) > 1 and len(rows) >= enough_rows and _is_numbering(rows, (0,))


def _total_label(rows: list[Row], columns: list[int]) -> str | None:
    """What marks the last row as a summary, in a column that is left out."""
    labels = (cell for c, cell in enumerate(rows[-1].cells) if c not in columns)
    earlier = {cell for row in rows[:-1] for cell in row.cells}
    return next((cell for cell in labels if _TOTAL.fullmatch(cell) and cell not in earlier), None)


def _any_value(row: Row, column: int) -> float:
    point, comma = row.readings[column]
    return point or comma or 0.0


def _spelling(cell: str) -> str:
    if cell.lower() in ("true", "false"):
        return "truth"
    return "whole" if re.fullmatch(r"[-+\N{MINUS SIGN}]?\d+", cell) else "fraction"


def _stands_out(value: float, others: list[float]) -> bool:
    sizes = [*map(abs, others)]
    return abs(value) > _FAR * max(sizes) or 0 < _FAR * abs(value) < min(sizes)


def _decimal_mark(rows: list[Row], columns: list[int], delimiter: str) -> str:
    proof: dict[str, tuple[Row, str]] = {}
    doubts = []
    for row in rows:
        for column in columns:
            cell, (point, comma) = row.cells[column], row.readings[column]
            if point is None or comma is None:
                proof.setdefault("," if point is None else ".", (row, cell))
            elif point != comma and ("," in cell or delimiter in ";\t" and len(columns) > 1):
                doubts.append((row, cell, point, comma))
    if len(proof) == 2:
        (row, cell), (other_row, other) = proof[","], proof["."]
        raise _LineError(
            row,
            f"{cell!r} has a decimal comma, but {other!r} on line {other_row.line} has a decimal "
            "point. Use one mark throughout.",
        )
    if doubts and not proof:
        row, cell, point, comma = doubts[0]
        raise _LineError(row, f"{cell!r} may mean {point:g} or {comma:g}. {_SAY_DECIMAL}")
    return next(iter(proof), ".")


def _values(rows: list[Row], columns: list[int], mark: str) -> np.ndarray:
    def value(row: Row, column: int) -> float:
        point, comma = row.readings[column]
        if (number := comma if mark == "," else point) is None:
            raise _LineError(row, f"{row.cells[column]!r} is not a number with --decimal {mark}")
        return number

    return np.array([[value(row, c) for c in columns] for row in rows])


def _distinct(names: list[str]) -> list[str]:
    return [f"{n} #{i + 1}" if not n or n in names[:i] else n for i, n in enumerate(names)]

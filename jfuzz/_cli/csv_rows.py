"""Splits a text file into cells, and reads them as people and spreadsheets write numbers."""

from __future__ import annotations

import collections
import csv
import dataclasses
import functools
import io
import itertools
import pathlib
import re
from typing import NamedTuple

from jfuzz._core.types import InputError

_ENCODINGS = "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"
_SAY_ENCODING = "Name its encoding with --encoding, or save the file as UTF-8."
_DELIMITERS = "\t;|, "
_NO_DELIMITER = "\N{INFORMATION SEPARATOR ONE}"  # The csv module must be given one.
_NAMED_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " ", "none": _NO_DELIMITER}
_SAMPLE = 20  # Lines that decide the delimiter: the last, since titles stand at the top.
_HAS_VALUE = re.compile("[0-9]|true|false|inf", re.IGNORECASE).search
_WORDS = {"true": 1.0, "false": 0.0}
_MISSING = {"", "-", "?", "na", "n/a", "#n/a", "nan", "null", "none"}


class Format(NamedTuple):
    """What the user has said about a file. None: find it out."""

    decimal: str | None
    header: bool | None
    delimiter: str | None
    encoding: str | None


class Reading(NamedTuple):
    """What a cell means if the decimal mark is a point, and if it is a comma. None: nothing."""

    point: float | None
    comma: float | None

    @property
    def is_number(self) -> bool:
        return self.point is not None or self.comma is not None


@functools.lru_cache(maxsize=2**16)
def read_number(cell: str) -> Reading:
    text = cell.replace("\N{MINUS SIGN}", "-").lower()
    if text in _WORDS:
        return Reading(_WORDS[text], _WORDS[text])
    return Reading(_number(text, ".", ","), _number(text, ",", "."))


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def _number(text: str, mark: str, other: str) -> float | None:
    if not (match := _number_pattern(mark, other).fullmatch(text)):
        return None
    separator = match[1]  # Of thousands.
    return float((text.replace(separator, "") if separator else text).replace(mark, "."))


@functools.cache
def _number_pattern(mark: str, other: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}([\s'’{other}])\d{{3}}(?:\1\d{{3}})*"
    return re.compile(rf"[-+]?(?:(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?|inf)")


@dataclasses.dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]  # Stripped, and without the empty ones at the end.

    @property
    def is_comment(self) -> bool:
        return self.cells[0].partition(" ")[0] == "#"

    @functools.cached_property
    def readings(self) -> list[Reading]:
        return [*map(read_number, self.cells)]

    @functools.cached_property
    def numbers(self) -> int:
        return sum(reading.is_number for reading in self.readings)


def read_rows(file: pathlib.Path, given: Format) -> tuple[list[Row], str]:
    """The rows that aren't empty, and the delimiter."""
    text = _decode(file, given.encoding).replace("\N{ZERO WIDTH NO-BREAK SPACE}", "")
    lines, delimiter = io.StringIO(text, newline=None).readlines(), given.delimiter
    if lines and (declared := re.fullmatch(r'"?sep=(.)"?\n', lines[0])):  # Excel's own hint.
        lines[0], delimiter = "\n", delimiter or declared[1]
    delimiter = delimiter or _delimiter_of(lines, given.decimal)
    delimiter = _NAMED_DELIMITERS.get(delimiter, delimiter)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise InputError(f"--delimiter takes one character, tab or none, not {delimiter!r}.")
    try:
        return _split(lines, delimiter), delimiter
    except csv.Error as error:
        raise InputError(f"{file} is not a CSV ({error}). Is a quote left open?") from error


def usual_width(rows: list[Row]) -> int:
    """How many cells most rows with numbers have; in a tie, the most."""
    widths = collections.Counter(len(row.cells) for row in rows if row.numbers)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _decode(file: pathlib.Path, encoding: str | None) -> str:
    import chardet

    content = file.read_bytes().rstrip(b"\x1a")  # Old Windows programs end a file with Ctrl-Z.
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{file} is a spreadsheet with the name of a CSV. Export it as CSV.")
    if not encoding:
        found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)
        encoding = found["encoding"]
    if not encoding:
        raise InputError(f"{file} is not text in an encoding that jfuzz knows. {_SAY_ENCODING}")
    try:
        return content.decode(encoding)
    except (LookupError, UnicodeError) as error:
        raise InputError(f"Can't read {file} as {encoding}: {error}. {_SAY_ENCODING}") from error


def _delimiter_of(lines: list[str], decimal: str | None) -> str:
    import clevercsv

    data = (line for line in reversed(lines) if _HAS_VALUE(line) and not line.startswith("# "))
    sample = [*map(_outline, itertools.islice(data, _SAMPLE))]
    text, candidates = "\n".join(sample), set(_DELIMITERS)
    if decimal == "," and '"' not in text:
        candidates.remove(",")
    if not sample or " " not in sample[0]:  # Then the spaces are those of a title or a name.
        candidates.remove(" ")
    dialect = clevercsv.Detector().detect(text, delimiters=sorted(candidates)) if text else None
    return (dialect and dialect.delimiter) or _NO_DELIMITER


def _outline(line: str) -> str:
    """The line without what misleads the detector: padding, and the marks inside numbers."""
    line = re.sub(r" *([\t;|, ]) *", r"\1", line.strip(" \n"))
    marks = next((marks for marks in ("\t;|", " ") if re.search(f"[{marks}]", line)), ",")
    return re.sub(f"[^{marks}]+", lambda m: "0" if read_number(m[0]).is_number else m[0], line)


def _split(lines: list[str], delimiter: str) -> list[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = []
    for record in reader:
        cells = [cell.strip() for cell in record]
        if delimiter == " " and cells[:1] == ["#"]:  # As numpy.savetxt starts its header.
            cells[:2] = [" ".join(cells[:2])]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append(Row(reader.line_num, cells))
    return rows

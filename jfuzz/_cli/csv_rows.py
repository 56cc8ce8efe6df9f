"""Splits a text file into cells, whatever its encoding and delimiter."""

from __future__ import annotations

import codecs
import collections
import csv
import dataclasses
import functools
import io
import pathlib
import re

from jfuzz._cli.csv_numbers import Reading, read_number
from jfuzz._core.types import InputError

_DELIMITERS = ("\t", ";", "|", ",", " ")  # In a tie the earlier wins: 1,5;2,5 is two numbers.
_SAMPLE = 100  # Lines that decide the delimiter.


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


def read_rows(file: pathlib.Path, decimal: str | None) -> tuple[list[Row], str]:
    """The rows that aren't empty, and the delimiter."""
    lines = io.StringIO(_decode(file), newline=None).readlines()
    if lines and (declared := re.fullmatch(r'"?sep=(.)"?\n', lines[0])):  # Excel's own hint.
        lines[0], delimiters = "\n", [declared[1]]
    else:
        delimiters = list(_DELIMITERS)
    if decimal == "," and not any('"' in line for line in lines[:_SAMPLE]):
        delimiters = [d for d in delimiters if d != ","] or delimiters
    sample = [line for line in lines if line.strip()][:_SAMPLE]
    try:
        delimiter = max(delimiters, key=lambda d: _numbers_in_columns(_split(sample, d)))
        return _split(lines, delimiter), delimiter
    except csv.Error as error:
        raise InputError(f"{file} is not a CSV ({error}). Is a quote left open?") from error


def usual_width(rows: list[Row]) -> int:
    """How many cells most rows with numbers have; in a tie, the most."""
    widths = collections.Counter(len(row.cells) for row in rows if row.numbers)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _decode(file: pathlib.Path) -> str:
    content = file.read_bytes()
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{file} is a spreadsheet with the name of a CSV. Export it as CSV.")
    encodings = ["utf-8", "cp1252"]
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encodings = ["utf-32"]
    elif content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in content[:2]:
        encodings = ["utf-16-be" if content[0] == 0 else "utf-16-le"]
    for encoding in encodings:
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\N{ZERO WIDTH NO-BREAK SPACE}", "").rstrip("\x1a")
    raise InputError(f"{file} is not text in an encoding that jfuzz knows. Save it as UTF-8.")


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


def _numbers_in_columns(rows: list[Row]) -> int:
    width = usual_width(rows)
    return sum(row.numbers for row in rows if len(row.cells) == width)

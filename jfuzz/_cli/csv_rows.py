"""Splits a text file into cells, whatever its encoding and delimiter."""

from __future__ import annotations

import collections
import csv
import dataclasses
import functools
import io
import itertools
import math
import pathlib
import re
from typing import NamedTuple

from jfuzz._cli.csv_numbers import Reading, read_number
from jfuzz._core.types import InputError

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_DELIMITERS = "\t;|, "
_NO_DELIMITER = "\N{INFORMATION SEPARATOR ONE}"  # The csv module must be given one.
_NAMED_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " ", "none": _NO_DELIMITER}
_SAMPLE = 20  # Lines that decide the delimiter: the last, since titles stand at the top.
_HAS_VALUE = re.compile("[0-9]|true|false|inf", re.IGNORECASE).search


class Format(NamedTuple):
    """What the user has said about a file. None: find it out."""

    decimal: str | None
    header: bool | None
    delimiter: str | None
    encoding: str | None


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
    lines, delimiter = io.StringIO(text.rstrip("\x1a"), newline=None).readlines(), given.delimiter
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
    import charset_normalizer

    content = file.read_bytes()
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{file} is a spreadsheet with the name of a CSV. Export it as CSV.")
    if encoding:
        try:
            return content.decode(encoding)
        except (LookupError, UnicodeError) as error:
            raise InputError(f"Can't read {file} with --encoding {encoding}: {error}.") from error
    # The library ranks its readings as prose. Of a table, the right one is the richest in digits.
    readings = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=math.inf)
    texts = (content.decode(name) for reading in readings for name in reading.could_be_from_charset)
    text = max(texts, key=_share_of_digits, default="\0")
    if "\0" not in text and (not text or any(map(str.isascii, text))):
        return text
    raise InputError(
        f"{file} is not text in an encoding that jfuzz knows. Name it with --encoding, or save "
        "the file as UTF-8."
    )


def _share_of_digits(text: str) -> float:
    return sum(map(text.count, "0123456789\r\n")) / (len(text) or 1)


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
    cell = r"[^\t;|]+" if re.search(r"[\t;|]", line) else r"[^ ]+" if " " in line else r"[^,]+"
    return re.sub(cell, lambda m: "0" if read_number(m[0]).is_number else m[0], line)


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

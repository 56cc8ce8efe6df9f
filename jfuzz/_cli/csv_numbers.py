"""Numbers as people and spreadsheets write them."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

_WORDS = {"true": 1.0, "false": 0.0}
_MISSING = {"", "-", "?", "na", "n/a", "#n/a", "nan", "null", "none"}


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
    return Reading(_read(text, ".", ","), _read(text, ",", "."))


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def _read(text: str, mark: str, other: str) -> float | None:
    if not (match := _pattern(mark, other).fullmatch(text)):
        return None
    separator = match[1]  # Of thousands.
    return float((text.replace(separator, "") if separator else text).replace(mark, "."))


@functools.cache
def _pattern(mark: str, other: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}([\s'’{other}])\d{{3}}(?:\1\d{{3}})*"
    return re.compile(rf"[-+]?(?:(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?|inf)")

"""The time limit of a proof."""

from __future__ import annotations

import numbers

from jfuzz._core.types import InputError

DEFAULT_SECONDS = 120.0
TIME_RAN_OUT = "the time ran out"


def seconds_of(max_seconds: object) -> float:
    if max_seconds is None:
        return DEFAULT_SECONDS
    if isinstance(max_seconds, bool) or not (
        isinstance(max_seconds, numbers.Real) and float(max_seconds) > 0
    ):
        raise InputError(
            f"max_seconds must be a positive number, not {max_seconds!r}. For no limit, "
            "pass math.inf."
        )
    return float(max_seconds)

"""The time limit of a proof. Unlike that of a search, it counts compilation."""

from __future__ import annotations

import contextlib
import contextvars
import math
import numbers
import time
from collections.abc import Iterator

from jfuzz._core.types import InputError

DEFAULT_SECONDS = 120.0
TIME_RAN_OUT = "the time ran out"
_deadline = contextvars.ContextVar("deadline", default=math.inf)


class OutOfTime(Exception):
    """Raised by `check_time`."""


@contextlib.contextmanager
def limit(seconds: float) -> Iterator[None]:
    """Gives the block so many seconds, or those that are left if they are fewer."""
    token = _deadline.set(min(_deadline.get(), time.monotonic() + seconds))
    try:
        yield
    finally:
        _deadline.reset(token)


def share(fraction: float) -> contextlib.AbstractContextManager[None]:
    """Gives the block a part of the time that is left."""
    return limit(fraction * seconds_left())


def seconds_left() -> float:
    return _deadline.get() - time.monotonic()


def is_over() -> bool:
    return seconds_left() <= 0


def check_time() -> None:
    if is_over():
        raise OutOfTime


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

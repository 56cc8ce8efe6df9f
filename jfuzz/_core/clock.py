"""Divides a call's wall time between compiling, work on findings, and the search itself."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
import time
import warnings
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax

from jfuzz._core.settings import own_settings
from jfuzz._core.types import first_line

# Under a time limit, the seconds that locating and shrinking one finding may add to it.
FINDING_SECONDS = 5.0
_SECONDS_AFTER_CTRL_C = 1.0  # For confirming what has failed already.


class Clock:
    """While it is `running`, code further down books its time here without being handed it.

    Unless it `hurries`, neither the time nor Ctrl-C cuts work on a finding short.
    """

    def __init__(self, limit: float = math.inf, hurries: bool = True) -> None:
        self.limit, self.hurries, self._interrupted_at = limit, hurries, math.inf
        self.compile_seconds = self.finding_seconds = 0.0
        self._started, self._allowed_until = time.perf_counter(), math.inf

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        token = _clock.set(self)
        try:
            yield
        finally:
            _clock.reset(token)

    @property
    def seconds(self) -> float:
        """Since it was made, without compilation."""
        return time.perf_counter() - self._started - self.compile_seconds

    @property
    def seconds_left(self) -> float:
        return self.limit - (self.seconds - self.finding_seconds)

    def interrupt(self) -> None:
        self._interrupted_at = time.perf_counter()

    @property
    def interrupted(self) -> bool:
        return self._interrupted_at < math.inf

    def is_over(self, findings: int) -> bool:
        """Whether to leave even what has failed already, as the findings' time is used up too."""
        is_late = self.seconds >= self.limit + FINDING_SECONDS * max(findings, 1)
        was_asked = time.perf_counter() >= self._interrupted_at + _SECONDS_AFTER_CTRL_C
        return self.hurries and (is_late or was_asked)

    @contextlib.contextmanager
    def allowance(self) -> Iterator[None]:
        """For the work on one suspect."""
        if self.limit < math.inf:
            self._allowed_until = self.seconds + FINDING_SECONDS
        try:
            yield
        finally:
            self._allowed_until = math.inf

    def must_hurry(self, spare: float = 0.0) -> bool:
        is_late = self.seconds >= self._allowed_until - spare * FINDING_SECONDS
        return self.hurries and (self.interrupted or is_late)


_clock: contextvars.ContextVar[Clock | None] = contextvars.ContextVar("clock", default=None)


def must_hurry(spare: float = 0.0) -> bool:
    """Whether work on a finding should end with what it has, to leave a `spare` share over."""
    clock = _clock.get()
    return clock is not None and clock.must_hurry(spare)


def is_stopping() -> bool:
    """Whether the search is out of time, or was interrupted."""
    clock = _clock.get()
    return clock is not None and (clock.interrupted or clock.seconds_left <= 0)


@contextlib.contextmanager
def compiling_time() -> Iterator[None]:
    """Books the block as compilation, once however deeply it nests."""
    clock, started, token = _clock.get(), time.perf_counter(), _clock.set(None)
    try:
        yield
    finally:
        _clock.reset(token)
        if clock:
            clock.compile_seconds += time.perf_counter() - started


T = TypeVar("T")


def later(work: Callable[[], T], otherwise: Callable[[str], T]) -> Callable[[], T]:
    """Does the work once, when it is asked for, under today's settings and a time limit.

    By then the user may have changed the function or donated its params, and a report must print
    all the same. So an error gives `otherwise(its text)`, and a `LaterWarning`.
    """
    is_wide = jax.enable_x64.value

    @functools.cache
    def result() -> T:
        clock = Clock(FINDING_SECONDS)
        try:
            with clock.running(), clock.allowance(), own_settings(), jax.enable_x64(is_wide):
                with warnings.catch_warnings(action="ignore"), jax.set_mesh(None):
                    return work()
        except Exception as error:
            text = f"{type(error).__name__}: {first_line(error)}"
            warnings.warn(f"Work on a finding failed with {text}", LaterWarning, stacklevel=1)
            return otherwise(text)

    return result


class LaterWarning(RuntimeWarning):
    """jfuzz's own tests turn it into an error."""

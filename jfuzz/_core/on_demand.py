"""Fields that cost too much to fill in before anyone asks for them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class OnDemand(Generic[T]):
    """A dataclass field that may be given a function, which its first reader calls."""

    def __init__(self, default: T) -> None:
        self.default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, record: object, owner: type) -> T:
        if record is None:
            return self.default
        value = vars(record).get(self.name, self.default)
        if callable(value):
            value = vars(record)[self.name] = value()
        return value

    def __set__(self, record: object, value: T | Callable[[], T]) -> None:
        if value is not self:  # As the default of a `dataclasses.field`, it is given itself.
            vars(record)[self.name] = value

"""Finds the numbers in whatever a host function returns."""

from __future__ import annotations

import collections
import copy
import dataclasses
import datetime
import enum
import inspect
import numbers
import sys
from collections.abc import Awaitable, Collection, Iterator, Mapping, MappingView

import jax
import numpy as np

from jfuzz._core.examples import is_array_like
from jfuzz._core.types import InputError, PyTree, is_bool, is_inexact, is_integer, is_key
from jfuzz._frontends.host.callee import Unsent

_WITHOUT_NUMBERS = (
    type(None),
    str,
    bytes,
    bytearray,
    type,
    type(sys),
    enum.Enum,
    np.dtype,
    np.datetime64,
    np.timedelta64,
    datetime.date,
    datetime.time,
    datetime.timedelta,
)
_DEEPEST = 32  # Objects inside objects. It ends a long chain before Python's stack does.


@dataclasses.dataclass(frozen=True, eq=False)
class Opened:
    """A leaf that is no array, and the numbers inside it."""

    value: object
    numbers: PyTree


def is_numeric(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray) and (is_inexact(leaf) or is_integer(leaf) or is_bool(leaf))


def read(output: object, unread: set[str]) -> PyTree:
    """The output with a new NumPy array or an `Opened` for each leaf.

    The names of the types that may hide numbers are added to `unread`.
    """

    def convert(leaf: object) -> np.ndarray | Opened:
        if (array := _as_array(leaf)) is not None:
            return array
        inside = _Opener(unread).numbers(leaf)
        return Opened(leaf if inside is None else _snapshot(leaf), inside)

    return jax.tree.map(convert, output, is_leaf=_is_leaf)


def numbers_of(output: PyTree) -> PyTree:
    """Of an output that was `read`. An object becomes a dict, and text becomes None."""
    return jax.tree.map(lambda leaf: leaf.numbers if isinstance(leaf, Opened) else leaf, output)


def as_returned(output: PyTree) -> PyTree:
    """Of an output that was `read`, with its text and its objects, for a property of the user's."""
    return jax.tree.map(lambda leaf: leaf.value if isinstance(leaf, Opened) else leaf, output)


def rows_of(output: PyTree, count: int, name: str) -> list[PyTree]:
    """Of the output of a batched function, that was `read`."""

    def is_column(node: object) -> bool:
        return isinstance(node, list) and any(isinstance(item, Opened) for item in node)

    def split(node: PyTree) -> PyTree:
        if not isinstance(node, Opened):
            return node
        if isinstance(node.value, np.ndarray) and node.value.ndim and node.numbers is None:
            return [Opened(row, None) for row in node.value]  # An array of text.
        return node if node.numbers is None else node.numbers

    columns, structure = jax.tree.flatten(jax.tree.map(split, output, is_leaf=is_column), is_column)
    for column in columns:
        shape = (len(column),) if isinstance(column, list) else getattr(column, "shape", ())
        if shape[:1] != (count,):
            raise InputError(
                f"With batched=True, {name} must return one row per input row, but for {count} it "
                f"gave an output of shape {shape}. Return each row's own, or drop batched=True."
            )
    rows = (
        [a[n] if isinstance(a, list) else np.array(a[n]) for a in columns] for n in range(count)
    )
    return [jax.tree.unflatten(structure, row) for row in rows]


def _snapshot(thing: object) -> object:
    """A function may return one object every time, and change it in its next call."""
    try:
        return copy.deepcopy(thing)
    except (TypeError, ValueError, RuntimeError):  # It holds a lock, a pointer or the like.
        return thing


def _is_leaf(node: object) -> bool:
    if isinstance(node, dict):  # JAX sorts the keys, which fails if their types differ.
        return len({type(key) for key in node}) > 1 or not all(
            isinstance(key, str | int | float | tuple) for key in node
        )
    return is_array_like(node) or isinstance(node, Iterator | MappingView)


def _as_array(thing: PyTree) -> np.ndarray | None:
    """A copy, since a function may use its buffers again. None if it is no array of numbers."""
    if isinstance(thing, jax.Array) and is_key(thing):
        thing = jax.random.key_data(thing)
    elif isinstance(thing, np.ma.MaskedArray):  # What lies under the mask is not an answer.
        thing = thing.filled(0)
    elif (torch := sys.modules.get("torch")) and isinstance(thing, torch.Tensor):
        thing = thing.detach().cpu().to_dense().resolve_conj()
        is_narrow = thing.is_floating_point() and thing.element_size() < 4  # NumPy lacks most.
        thing = (thing.float() if is_narrow else thing).numpy()
    if not (isinstance(thing, numbers.Number | list) or _converts(thing)):
        return None
    try:
        array = np.array(thing)
    except (TypeError, ValueError):  # Such as a ragged list, whose items are then read one by one.
        return None
    if array.dtype == np.longdouble or (array.dtype == object and _is_real(thing)):
        return _in_float64(array)
    return array if is_numeric(array) else None


def _converts(thing: PyTree) -> bool:
    """Whether NumPy can read it: through `__array__`, or as the memory of a C array or struct."""
    if hasattr(type(thing), "__array__"):
        return True
    try:
        return not isinstance(thing, _WITHOUT_NUMBERS) and bool(memoryview(thing).format)
    except TypeError:
        return False


def _is_real(thing: object) -> bool:
    return isinstance(thing, numbers.Number) and not isinstance(thing, complex)


def _in_float64(array: np.ndarray) -> np.ndarray:
    """For decimals, fractions, long doubles and huge integers. What is finite stays finite."""
    largest = sys.float_info.max

    def narrowed(number: float) -> float:
        is_finite = number == number and abs(number) != np.inf
        return float(min(max(number, -largest), largest) if is_finite else number)

    return np.array([narrowed(number) for number in array.flat]).reshape(array.shape)


class _Opener:
    """Goes through the items and attributes of one object."""

    def __init__(self, unread: set[str]) -> None:
        self.unread = unread
        self._seen: dict[int, object] = {}  # It keeps each alive, so that no id is used again.

    def numbers(self, thing: object, depth: int = 0) -> PyTree:
        if isinstance(thing, _WITHOUT_NUMBERS) or inspect.isroutine(thing):
            return None
        if (array := _as_array(thing)) is not None:
            return array
        if id(thing) in self._seen:
            return None
        self._seen[id(thing)] = thing
        parts = _parts_of(thing) if depth < _DEEPEST else None
        if parts is None:
            self.unread.add(thing.name if isinstance(thing, Unsent) else type(thing).__name__)
            return None
        found = {name: self.numbers(part, depth + 1) for name, part in parts.items()}
        return {name: part for name, part in found.items() if part is not None} or None


def _parts_of(thing: object) -> dict[str, object] | None:
    """Its items and attributes by name. None if Python can't see inside it."""
    if isinstance(thing, Unsent | Iterator | Awaitable):
        return None
    if _converts(thing):  # A table, or an array of records or of objects.
        table = np.asarray(thing)
        if table.dtype.names:
            return {name: table[name] for name in table.dtype.names}
        return {str(n): item for n, item in enumerate(table.flat)}
    if isinstance(thing, Mapping):
        return {str(key): item for key, item in thing.items()}
    parts = dict(getattr(thing, "__dict__", {}))
    for kind in type(thing).__mro__:
        if "__slots__" in vars(kind):
            slots = [name for name, a in vars(kind).items() if inspect.ismemberdescriptor(a)]
            parts |= {name: getattr(thing, name, None) for name in slots}
    if isinstance(thing, tuple | list | set | frozenset | collections.deque) or (
        isinstance(thing, Collection) and not parts
    ):
        return parts | {str(n): item for n, item in enumerate(thing)}
    return parts if parts or hasattr(thing, "__dict__") else None

"""Names that every layer shares."""

from __future__ import annotations

import dataclasses
import linecache
from collections.abc import Callable
from types import ModuleType
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

PyTree = Any
Array = Any  # A JAX or a NumPy array: the host and the device share their records.
Pick = Callable[[PyTree, Array], PyTree]  # Like `take`, for lanes that may be on other devices.
_NUMPY = np.ndarray, np.generic


class InputError(ValueError):
    """Raised when an argument can't be used. The message gives the cause and the fix."""


@dataclasses.dataclass(frozen=True)
class Curve:
    """One line of a plot. `values` are None where they aren't finite."""

    name: str
    values: tuple[float | None, ...]
    places: tuple[int, ...]  # Of each value, among the stops or the layers.


@dataclasses.dataclass(frozen=True)
class Readings:
    """Values to plot: along the way from the seed, or for each of `layers`."""

    curves: tuple[Curve, ...]
    stops: int = 0  # On the way, with both ends.
    layers: tuple[str, ...] = ()
    limits: tuple[float, ...] = ()  # The largest number that each layer's dtype holds.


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


@dataclasses.dataclass(frozen=True)
class Operation:
    """One step on the way from a fault to the failure. With no operands, `result` tells it all."""

    primitive: str
    file: str
    line: int
    backward: bool
    operands: tuple[str, ...]
    result: str


@dataclasses.dataclass(frozen=True)
class Frame:
    """A line of source, and its text."""

    file: str
    line: int
    source: str

    @classmethod
    def at(cls, file: str, line: int) -> Frame:
        return cls(file, line, linecache.getline(file, line).strip())


@dataclasses.dataclass(frozen=True)
class Site:
    """The operation at fault.

    Attributes:
        primitive: The JAX primitive. For a bad derivative, the one being differentiated.
        file: The user's file, or a library's where the function is all library code.
        line: The line in `file`.
        module_path: The Linen or NNX module that ran it, as `"encoder/norm"`, or `""`.
        backward: Whether the bad value arises in the derivative, or spoils only the derivative.
        source: The text of the line.
        iteration: The iteration of each enclosing loop, outermost first.
        chain: The operations that made or changed the bad value, this one first.
        remedy: What to write, or advice, or `""`. It is worked out when it is first read.
        jit_only: Whether the fault vanishes when operations run one by one.
        evidence: For a wrong but finite result, why this line is named; otherwise `""`.
        remedy_checked: Whether the remedy was run in its place in the function, and held.
        stack: The user's own frames, outermost first.
        library: The line of Flax, Optax or another installed library that ran it, or None.
        already: Says so if the bad value was in the input or the weights, and else is `""`.
        culprits: As `Finding.culprits`.
        counterpart: Where two implementations part, the reference's line; otherwise None.
        needs_float32: The fewest lines that, in float32, cure a loss of precision; otherwise `()`.
        traceback: For a crash of a host function, its traceback; otherwise `""`.
        readings: What `Result.plot` draws.
    """

    primitive: str
    file: str
    line: int
    module_path: str = ""
    backward: bool = False
    source: str = ""
    iteration: tuple[int, ...] = ()
    chain: tuple[Operation, ...] = ()
    remedy: OnDemand[str] = OnDemand("")
    jit_only: bool = False
    evidence: str = ""
    remedy_checked: OnDemand[bool] = OnDemand(False)
    stack: tuple[Frame, ...] = ()
    library: Frame | None = None
    already: str = ""
    culprits: tuple[str, ...] = ()
    readings: OnDemand[Readings | None] = dataclasses.field(
        default=OnDemand(None), compare=False, repr=False
    )
    traceback: str = ""
    counterpart: Frame | None = None
    needs_float32: OnDemand[tuple[Frame, ...]] = OnDemand(())

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def replaced(self, **fields: PyTree) -> Site:
        """Like `dataclasses.replace`, but what waits to be read goes on waiting."""
        return Site(**vars(self) | fields)

    @property
    def identity(self) -> tuple[str, str, int]:
        """Sites that agree in this are one fault."""
        return self.primitive, self.file, self.line

    @property
    def raises(self) -> bool:
        """Whether the function raised an error here, and so returned nothing."""
        return any(step.result.startswith("raises ") for step in self.chain)

    def __str__(self) -> str:
        return f"{self.primitive}{' (backward)' * self.backward} at {self.file}:{self.line}"


def is_float(a: object) -> bool:
    return hasattr(a, "dtype") and bool(jnp.issubdtype(a.dtype, jnp.floating))


def is_inexact(a: object) -> bool:
    return hasattr(a, "dtype") and bool(jnp.issubdtype(a.dtype, jnp.inexact))


def is_complex(a: object) -> bool:
    return hasattr(a, "dtype") and bool(jnp.issubdtype(a.dtype, jnp.complexfloating))


def is_integer(a: object) -> bool:
    return hasattr(a, "dtype") and bool(jnp.issubdtype(a.dtype, jnp.integer))


def is_bool(a: object) -> bool:
    return hasattr(a, "dtype") and bool(jnp.issubdtype(a.dtype, jnp.bool_))


def is_key(a: object) -> bool:
    return hasattr(a, "dtype") and bool(jnp.issubdtype(a.dtype, jax.dtypes.prng_key))


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves(tree))


def shapes_of(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, _canonical(a.dtype)), tree)


def _canonical(dtype: DTypeLike) -> Any:
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)


def take(tree: PyTree, index: Any) -> PyTree:
    """Index every leaf on its leading axis."""
    if type(index) is np.ndarray and index.dtype.kind == "i":  # NumPy's `take` is much the faster.
        return jax.tree.map(lambda a: a.take(index, 0) if type(a) is np.ndarray else a[index], tree)
    return jax.tree.map(lambda a: a[index], tree)


def namespace(*arrays: Array) -> ModuleType:
    """`jax.numpy` if any of the arrays is JAX's, and else `numpy`."""
    for a in arrays:
        if not isinstance(a, _NUMPY) and isinstance(a, jax.Array):  # The second test is slow.
            return jnp
    return np


def choose(mask: Array, chosen: PyTree, other: PyTree) -> PyTree:
    """`where` over whole rows of two pytrees."""

    xp, rank = namespace(mask, *jax.tree.leaves((chosen, other))), mask.ndim

    def pick(a: Array, b: Array) -> Array:
        extra = max(getattr(a, "ndim", 0), getattr(b, "ndim", 0)) - rank
        if extra <= 0:
            return xp.where(mask, a, b)
        if xp is np and rank == 1 and np.shape(a) == np.shape(b):
            picked, (rows,) = b.copy(), mask.nonzero()  # Copying rows is the faster there.
            picked[rows] = a.take(rows, 0)
            return picked
        return xp.where(mask.reshape(mask.shape + (1,) * extra), a, b)

    return jax.tree.map(pick, chosen, other)


def require_count(name: str, value: Any, least: int = 1) -> int:
    """`value` as an int; whole floats such as `1e6` are welcome."""
    try:
        whole = not isinstance(value, bool | str) and value == int(value) and value >= least
    except (TypeError, ValueError, OverflowError):
        whole = False
    if not whole:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]

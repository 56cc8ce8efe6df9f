"""Arrays of a stated shape, whose sizes may vary."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jfuzz._core.types import InputError, PyTree, require_count
from jfuzz.domains._base import Chart, Domain, leaves_of
from jfuzz.domains._resolving import charts_of, is_domain

_MOST_ELEMENTS = 2**31 - 1  # Codes are indexed with int32.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Size:
    """Sizes compare by identity, so that one object in several places ties them."""

    low: int
    high: int
    step: int = 1
    name: str | None = None

    @property
    def values(self) -> range:
        return range(self.low, self.high + 1, self.step)

    def around(self, n: int) -> list[int]:
        """`n` if it is one of the values; otherwise its neighbours among them."""
        below = n - (n - self.low) % self.step
        return [m for m in ((n,) if below == n else (below + self.step, below)) if m in self.values]

    def __repr__(self) -> str:
        step = f", step={self.step}" if self.step > 1 else ""
        name = f", name={self.name!r}" if self.name else ""
        return f"size({self.low}, {self.high}{step}{name})"


Extents = Mapping[Size, int]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Arrays(Domain):
    shape: tuple[int | Size, ...]
    values: PyTree
    dtype: np.dtype | None

    def charts(self, like: PyTree) -> list[Chart]:
        for leaf in leaves_of(like):
            self.read_sizes(leaf.name, leaf.shape, {})
            if self.dtype is not None and leaf.dtype != self.dtype:
                raise InputError(
                    f"{leaf.name} is {leaf.dtype} in the seeds, but {self.dtype} in the domain. "
                    "Convert the seeds, or leave dtype out."
                )
        return charts_of(self.values, like)

    def shape_at(self, extents: Extents) -> tuple[int, ...]:
        return tuple(extents[n] if isinstance(n, Size) else n for n in self.shape)

    def read_sizes(self, name: str, shape: tuple[int, ...], extents: dict[Size, int]) -> None:
        """Adds the sizes of one seed's leaf to those of its other leaves, if they fit."""
        pairs = list(zip(self.shape, shape))
        if len(shape) != len(self.shape) or not all(
            n in wanted.values if isinstance(wanted, Size) else n == wanted for wanted, n in pairs
        ):
            raise InputError(
                f"A seed is outside the domain: {name} has shape {shape}, not {self.shape}. "
                "arrays() takes the shape of one example, without the seeds' leading axis."
            )
        for wanted, n in pairs:
            if isinstance(wanted, Size) and extents.setdefault(wanted, n) != n:
                raise InputError(
                    f"A seed is outside the domain: one {wanted} is both {extents[wanted]} and, "
                    f"in {name}, {n}. For sizes that may differ, call size() once for each."
                )

    def __repr__(self) -> str:
        dtype = f", dtype={self.dtype.name!r}" if self.dtype is not None else ""
        return f"arrays({self.shape}, {self.values!r}{dtype})"


def size(low: int, high: int, *, step: int = 1, name: str | None = None) -> Size:
    """An axis length for `arrays` that varies from `low` to `high`, inclusive.

    Axes that are given the same object always have the same length.

    Args:
        step: The lengths are `low`, `low + step` and so on.
        name: What reports call it, as in `tokens=48`.
    """
    low, high = require_count("low", low, 0), require_count("high", high, 0)
    if low > high:
        raise InputError(f"size({low}, {high}) is empty, since low is above high. Swap them.")
    if not (name is None or isinstance(name, str)):
        raise InputError(f"The name of a size must be a string, not {name!r}.")
    step = require_count("step", step)
    return Size(low, high - (high - low) % step, step, name)


def arrays(
    shape: int | Size | Sequence[int | Size], values: PyTree, *, dtype: DTypeLike | None = None
) -> Domain:
    """Arrays of a given shape, whose elements lie in the domain `values`.

    This domain knows its shapes, so a search in it needs no seeds.

    Args:
        shape: Of one example. An axis that is a `size` varies.
        dtype: By default that of the seeds. Without seeds it is float32, or what `values` needs,
            as int32 for `tokens`.

    >>> from jfuzz.domains import box
    >>> arrays((size(1, 64), 4), box(-3, 3))
    arrays((size(1, 64), 4), box(-3, 3))
    """
    axes = tuple(
        n if isinstance(n, Size) else require_count("An axis that is not a size()", n, 0)
        for n in (shape if isinstance(shape, Sequence | np.ndarray) else [shape])
    )
    if math.prod(n.high if isinstance(n, Size) else n for n in axes) > _MOST_ELEMENTS:
        raise InputError(f"The shape {axes} has over {_MOST_ELEMENTS:,} elements. Make it smaller.")
    if not is_domain(values) or isinstance(values, Arrays):
        raise InputError(
            f"arrays(shape, values) needs a domain for the elements, such as box(low, high), not "
            f"{values!r}."
        )
    return Arrays(axes, values, None if dtype is None else _checked_dtype(dtype))


def _checked_dtype(given: DTypeLike) -> np.dtype:
    try:
        dtype = jnp.dtype(given)
    except TypeError as error:
        raise InputError(f"dtype must name a type, such as float32, not {given!r}.") from error
    if not (jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_):
        raise InputError(f"dtype must be a type of numbers or bools, not {dtype}.")
    usable = jax.dtypes.canonicalize_dtype(dtype)
    if usable != dtype and given not in (int, float, complex):
        raise InputError(
            f"dtype={dtype.name} needs 64-bit types. Switch them on with "
            'jax.config.update("jax_enable_x64", True).'
        )
    return usable

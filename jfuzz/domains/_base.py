"""What a domain is: a chart for each leaf, which maps bounded codes to valid values."""

from __future__ import annotations

import abc
import math
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jfuzz._core.codes import Region
from jfuzz._core.examples import is_array_like
from jfuzz._core.types import Array, InputError, PyTree, is_complex

# The named scope of the operations that move large weights. Their hazards are not the user's.
MOVING_SCOPE = "jfuzz_moving_params"


class Leaf(NamedTuple):
    """One leaf of an example."""

    name: str
    shape: tuple[int, ...]
    dtype: Any  # NumPy's, or that of a key.


class Constraint(Protocol):
    """What bounds alone can't say. It gets the codes of all the charts that share it."""

    def project(
        self, codes: list[Array], regions: list[Region], charts: list[Any]
    ) -> list[Array]: ...

    def check(self, seeds: list[np.ndarray]) -> None:
        """Raises `InputError` if a seed breaks it."""


class TokenIds(Protocol):
    @property
    def size(self) -> int: ...

    @property
    def reserved(self) -> tuple[int, ...]: ...


class Chart:
    """How one leaf is searched. As it stands here, the leaf stays as it is in the seed."""

    code: jax.ShapeDtypeStruct | None = None
    constraint: Constraint | None = None
    hull: tuple[float, float] = (-math.inf, math.inf)  # Holds every value, whatever the seeds.
    reads_seed = True  # Whether `decode` and `pushed` need the seed.
    vocabulary: TokenIds | None = None  # If the code holds sequences of tokens.
    is_padded = False  # Whether each of those ends in two more numbers: its length and its side.
    is_maskable = True  # Whether a value stays valid when some elements go back to the seed's.
    # Per element of the code: 0 on a linear scale, or the size at which its log scale begins.
    log_floor: np.ndarray | None = None

    @property
    def moves(self) -> bool:
        return self.code is not None

    @property
    def varies(self) -> bool:
        """Whether the value can differ from the seed's, be it only because other leaves move."""
        return self.moves

    def stand_in(self, like: Array) -> Array:
        """The seed for drawing from the domain, given any value or mere zeros."""
        return like

    def region(self, seeds: Array) -> Region:
        """Codes for all the seeds. The bounds have one row if the seeds share them."""
        raise NotImplementedError

    def decode(self, code: Array, seed: Array) -> Array:
        return seed

    def pushed(self, push: Array, code: Array, seed: Array) -> Array:
        """What the value gains if `push` is added to an integer code."""
        return push

    def unrounded(self, code: Array, seed: Array) -> Array:
        """What a float code decodes to, before it is rounded to an integer leaf."""
        raise NotImplementedError

    def spread_evenly(self, code: Array) -> Array:
        """Turns a uniform code into the code of a uniform value."""
        return code

    def describe(self, code: np.ndarray) -> str:
        """What the code does to the seed, where the changed elements wouldn't tell."""
        return ""

    def check(self, seeds: np.ndarray) -> None:
        """Raises `InputError` if a seed is not in the domain."""


class Domain(abc.ABC):
    """A set of valid inputs. Make one with the functions of `jfuzz.domains`."""

    @abc.abstractmethod
    def charts(self, like: PyTree) -> list[Chart]:
        """One chart for each `Leaf` in `like`."""


def is_leaf(node: object) -> bool:
    return isinstance(node, Leaf)


def leaves_of(like: PyTree) -> list[Leaf]:
    return jax.tree.leaves(like, is_leaf=is_leaf)


def match(what: str, prefix: PyTree, like: PyTree, is_item: Any) -> list[tuple[Any, PyTree]]:
    """Pairs each leaf of `prefix` with the part of `like` at its place."""
    structure: Any
    items, structure = jax.tree.flatten(prefix, is_leaf=lambda n: n is None or is_item(n))
    try:
        return list(zip(items, structure.flatten_up_to(like)))
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{what} has the structure {structure}, but one example has "
            f"{jax.tree.structure(like, is_leaf=is_leaf)}. "
            "Give one for the whole example, or a pytree like one example."
        ) from error


def per_leaf(what: str, values: PyTree, like: PyTree) -> list[np.ndarray]:
    """A scalar, an array or a pytree of them, as one array that fits each leaf."""
    arrays = []
    for value, part in match(what, values, like, is_array_like):
        array = np.asarray(value)
        if array.dtype.kind == "c":
            if what not in ("low", "high") or not all(map(is_complex, leaves_of(part))):
                raise InputError(f"{what} must be real. Only a complex leaf has complex bounds.")
        elif array.dtype.kind not in "fiub":
            try:
                array = array.astype(np.float64)
            except (TypeError, ValueError) as error:
                raise InputError(f"{what} must be numbers, not {value!r}.") from error
        if array.dtype.kind in "fc" and np.isnan(array).any():
            raise InputError(f"{what} holds NaN or None. Give a number for every element.")
        for leaf in leaves_of(part):
            try:
                np.broadcast_to(array, leaf.shape)
            except ValueError as error:
                raise InputError(
                    f"{what} has shape {array.shape}, which doesn't fit {leaf.name} of shape "
                    f"{leaf.shape}. Give a scalar, or an array like one example (no seed axis)."
                ) from error
            arrays.append(array)
    return arrays

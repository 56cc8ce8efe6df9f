"""The domain of each argument: what its annotation says, or else what held in the recorded calls.

An inferred domain is written as code and then evaluated, so what a report shows is what was
searched. That code holds only numbers and names of this file, never a text of the user's.
"""

from __future__ import annotations

import collections
import decimal
import inspect
import re
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz import domains
from jfuzz._core.types import Array, InputError, PyTree, first_line, is_complex, is_float, is_key
from jfuzz.domains._arrays import Size
from jfuzz.domains._resolving import is_domain

FIXED = "domains.fixed()"
_SIMPLEX, _TRIANGULAR = "domains.simplex()", "domains.relative(0.5)"
_SLACK = 1e-5  # For sums and lengths: well above float32's rounding, and within the domains' own.
_LEAST_LONGEST_AXIS = 8  # A named axis grows to this, or to twice its recorded length.


class Annotation(NamedTuple):
    """What one argument's annotation says. `axes` are in the words of jaxtyping."""

    domain: PyTree = None
    axes: tuple[str, ...] | None = None


def evaluated(code: str) -> PyTree:
    return eval(code, {"domains": domains})


def is_mask(values: Sequence[Array]) -> bool:
    """One-hot rows count."""
    return all(not is_key(a) and ((a == 0) | (a == 1)).all() for a in values)


def domain_code(values: Sequence[Array], alike: Sequence[Array], may_be_grid: bool = False) -> str:
    """For a leaf that had these `values`, of which `alike` are from calls of the searched shape."""
    first = alike[0]
    if is_key(first) or (first.dtype == np.uint32 and first.shape[-1:] == (2,)):
        return "domains.keys()"
    if is_complex(first):
        return "domains.from_seeds()"
    # Which integers are valid depends on the shape, as a label does on the number of classes.
    arrays = [a.astype(np.float64) for a in (values if is_float(first) else alike) if a.size]
    numbers = np.concatenate([a.ravel() for a in arrays]) if first.size else np.zeros(1)
    low, high = numbers.min(), numbers.max()
    if low == high:
        return FIXED
    if not is_float(first):
        return f"domains.box({int(min(map(np.min, alike)))}, {int(max(map(np.max, alike)))})"
    slack = max(_SLACK, 2 * float(jnp.finfo(first.dtype).eps))
    box = f"domains.box({_range_code(low, high, first.dtype)})"
    if may_be_grid and all(a.ndim and a.shape[-1] > 1 and (np.diff(a) > 0).all() for a in arrays):
        return f"domains.increasing({box}, strict=True)"
    return _structure_code(arrays, box, slack, first.dtype) or box


def _structure_code(arrays: list[np.ndarray], box: str, slack: float, dtype: np.dtype) -> str:
    def always(is_so: Callable[[np.ndarray], Array]) -> bool:
        return all(np.all(is_so(a)) for a in arrays)

    if not always(lambda a: a.ndim and a.shape[-1] > 1):
        return ""
    if always(lambda a: (a.min(-1) >= 0) & (abs(a.sum(-1) - 1) <= slack)):
        return _SIMPLEX
    is_square = always(lambda a: a.ndim > 1 and a.shape[-1] == a.shape[-2])
    if is_square and always(lambda a: abs(a.mT @ a - np.eye(a.shape[-1])) <= slack):
        return "domains.rotations()" if always(lambda a: np.linalg.det(a) > 0) else FIXED
    if always(lambda a: abs(np.linalg.norm(a, axis=-1) - 1) <= slack):
        return "domains.sphere()"
    if is_square and always(lambda a: abs(a - a.mT) <= slack * abs(a).max()):
        eigenvalues = np.concatenate([np.linalg.eigvalsh(a).ravel() for a in arrays])
        low, high = eigenvalues.min(), eigenvalues.max()
        if low > 0:
            return f"domains.positive_definite(eigenvalues=({_range_code(low, high, dtype)}))"
        if low < -slack * high:
            return f"domains.custom(lambda a: (a + a.mT) / 2, within={box})"
        return FIXED  # Semidefinite, which no domain is.
    if is_square and (always(lambda a: a == np.tril(a)) or always(lambda a: a == np.triu(a))):
        return _TRIANGULAR  # It keeps the zeros, and the signs of a Cholesky factor's diagonal.
    return ""


def _range_code(low: float, high: float, dtype: np.dtype) -> str:
    return (
        f"{_bound(low, decimal.ROUND_FLOOR, dtype)}, {_bound(high, decimal.ROUND_CEILING, dtype)}"
    )


def _bound(value: float, outward: str, dtype: np.dtype) -> str:
    """In few digits, but never rounded onto 1 or -1, where many a valid range ends."""
    for digits in range(3, 18):
        rounded = float(decimal.Context(digits, outward).create_decimal_from_float(float(value)))
        if abs(rounded) <= float(jnp.finfo(dtype).max) and (abs(rounded) != 1 or rounded == value):
            break
    return repr(rounded).removesuffix(".0")


def annotations_of(function: Callable[..., PyTree]) -> dict[str, Annotation]:
    """Those that are strings may name jfuzz's domains, so that a library needn't import jfuzz."""
    own = getattr(inspect.unwrap(getattr(function, "func", function)), "__globals__", {})
    names = {"domains": domains, "Annotated": typing.Annotated, **own}
    found: dict[str, Annotation] = collections.defaultdict(Annotation)
    for name, parameter in inspect.signature(function).parameters.items():
        hint = parameter.annotation
        try:
            hint = eval(hint, names) if isinstance(hint, str) else hint
        except Exception as error:  # Usual for a name that only the type checker imports.
            if _names_a_domain(hint):
                raise InputError(
                    f"The annotation of {name} can't be read: {first_line(error)}. Everything that "
                    "it names must be imported when the tests run."
                ) from error
        parts = list(_parts(hint))
        stated = (part for part in parts if _is_domains(part))
        axes = (tuple(part.dim_str.split()) for part in parts if hasattr(part, "dim_str"))
        found[name] = Annotation(next(stated, None), next(axes, None))
    return found


def _names_a_domain(hint: str) -> bool:
    return "Annotated[" in hint and any(f"{name}(" in hint for name in domains.__all__)


def _is_domains(part: object) -> bool:
    leaves = jax.tree.leaves(part, is_leaf=is_domain)
    return bool(leaves) and all(map(is_domain, leaves))


def _parts(hint: object) -> Iterator[PyTree]:
    yield hint
    if typing.get_origin(hint) in (typing.Annotated, typing.Union, types.UnionType):
        for part in typing.get_args(hint):
            yield from _parts(part)


class Argument(NamedTuple):
    """One array of the searched call."""

    shape: tuple[int, ...]
    axes: tuple[str, ...] | None
    code: str

    @property
    def names(self) -> list[str]:
        """Of each axis; empty for a number, a formula, or one of a `*batch`."""
        names, axes = [], self.axes or ()
        for axis in axes:
            is_several = "*" in axis[:2] or axis == "..."
            names += [""] * (len(self.shape) - len(axes) + 1) if is_several else [_name_of(axis)]
        return names if len(names) == len(self.shape) else [""] * len(self.shape)


def varying_shapes(
    arrays: dict[int, Argument], indices: Sequence[Argument]
) -> dict[int, list[int | Size]]:
    """Of the arrays that have a named axis which may vary. `indices` are the integer arguments."""
    lengths = collections.defaultdict(set)
    pinned, unnamed = {""}, set[int]()
    for array in arrays.values():
        for name, length in zip(array.names, array.shape):
            lengths[name].add(length)
        if array.axes is None:  # It may have to fit another array, and can't follow it.
            unnamed.update(array.shape)
        if array.code in (FIXED, _TRIANGULAR):  # Cutting a one-hot row or a mask would spoil it.
            pinned.update(array.names[-1:])
        for formula in (axis for axis in array.axes or () if not _name_of(axis)):
            pinned.update(re.findall(r"\w+", formula))
    sizes = {}
    for name, (length, *others) in lengths.items():
        if length and not (name in pinned or length in unnamed or others):
            is_summed = any(a.code == _SIMPLEX and a.names[-1] == name for a in arrays.values())
            may_be_indexed = any(name not in a.names for a in indices)
            low = length if may_be_indexed else 2 if is_summed else 1
            sizes[name] = domains.size(low, max(2 * length, _LEAST_LONGEST_AXIS), name=name)
    return {
        n: [sizes.get(name, length) for name, length in zip(array.names, array.shape)]
        for n, array in arrays.items()
        if sizes.keys() & array.names
    }


def _name_of(axis: str) -> str:
    name = axis.rpartition("=")[2].lstrip("#")
    return name if name.isidentifier() and name[0] != "_" else ""

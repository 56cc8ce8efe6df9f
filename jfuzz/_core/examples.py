"""Turns the seeds that people have into checked arrays."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.types import InputError, PyTree, is_bool, is_inexact, is_integer, is_key, is_traced

_NAMED_LEAVES = 6
_STACK = (
    "Stack examples on a leading axis: x[None] for one, or "
    "jax.tree.map(lambda *a: np.stack(a), *examples) for a list of them."
)


def is_array_like(node: object) -> bool:
    """Whether `node` is a (nested) list of numbers, which is an array and not a pytree."""
    return isinstance(node, list) and all(
        isinstance(item, numbers.Number | np.generic) or is_array_like(item) for item in node
    )


def feature_names(seeds: Any) -> tuple[str, ...] | None:
    """The column names, if the seeds are a DataFrame."""
    return tuple(map(str, seeds.columns)) if hasattr(seeds, "columns") else None


def as_seeds(seeds: Any, name: str = "seeds", *, allows_nan: bool = False) -> PyTree:
    """Seeds as arrays of JAX's dtypes with one leading size. Traced arrays pass unread."""
    found, structure = jax.tree.flatten_with_path(seeds, is_leaf=is_array_like)
    if not found:
        raise InputError(f"No {name} were given. Pass at least one ordinary input. {_STACK}")
    names = [name + jax.tree_util.keystr(path) for path, _ in found]
    leaves = [_as_array(leaf, label) for (_, leaf), label in zip(found, names)]
    for leaf, label in zip(leaves, names):
        if leaf.ndim == 0:
            raise InputError(f"{label} is a scalar, so it has no leading axis. {_STACK}")
        if len(leaf) == 0:
            raise InputError(f"{label} is empty. Pass at least one ordinary input as a seed.")
        if len(leaf) != len(leaves[0]):
            raise InputError(
                f"The leaves have different leading sizes: {names[0]} has {len(leaves[0])} and "
                f"{label} has {len(leaf)}. Every leaf needs one row per seed. {_STACK}"
            )
        if is_inexact(leaf) and not (allows_nan or is_traced(leaf)) and np.isnan(leaf).any():
            rows = np.unique(np.argwhere(np.isnan(leaf))[:, 0])
            raise InputError(
                f"{label} has NaN in {len(rows)} of {len(leaf)} rows, first in row {rows[0]}. "
                "Seeds must be valid inputs: drop those rows or fill in the missing values."
            )
    return jax.tree.unflatten(structure, leaves)


def as_only_seed(example: PyTree) -> PyTree:
    """One example, with the leading axis that seeds have."""
    return jax.tree.map(
        lambda a: a[None] if is_key(a) else np.asarray(a)[None], example, is_leaf=is_array_like
    )


def with_rows(array: Any, rows: np.ndarray, source: Any, source_rows: np.ndarray) -> Any:
    """A copy of `array`, in the same place, with some rows from `source`.

    The host does it, since JAX would compile again for each number of rows.
    """
    if is_key(array):
        old, new = map(jax.random.key_data, (array, source))
        words = with_rows(old, rows, new, source_rows)
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(array))
    copy = np.array(array)
    copy[rows] = np.asarray(source)[source_rows]
    if isinstance(array, jax.Array):
        return jax.device_put(copy, array.sharding if array.committed else None)
    return copy


def one_example(seeds: PyTree) -> PyTree:
    """The shapes and dtypes of one seed."""
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), seeds)


def shape_in_words(example: PyTree) -> str:
    """As `float32[16, 4]`, with each leaf's name where there are several."""
    words = [
        f"{f'x{jax.tree_util.keystr(path)} ' * bool(path)}{leaf.dtype}{list(leaf.shape)}"
        for path, leaf in jax.tree.leaves_with_path(example)
    ]
    more = len(words) - _NAMED_LEAVES
    return ", ".join(words[:_NAMED_LEAVES]) + f" and {more:,} more leaves" * (more > 0)


def count(seeds: PyTree) -> int:
    return len(jax.tree.leaves(seeds)[0])


def _as_array(leaf: Any, name: str) -> Any:
    if is_key(leaf) or is_traced(leaf):
        return leaf
    if hasattr(leaf, "columns"):
        leaf = _table_values(leaf, name)
    if isinstance(leaf, np.ma.MaskedArray) and np.ma.is_masked(leaf):
        raise InputError(f"{name} has masked entries. Fill them in with .filled(value).")
    try:
        array = np.asarray(leaf)
    except ValueError as error:
        raise InputError(f"{name} has rows of different lengths. Pad them to one shape.") from error
    if not (is_inexact(array) or is_integer(array) or is_bool(array)):
        raise InputError(
            f"{name} has dtype {array.dtype}, but leaves must be float, complex, integer or bool. "
            "Encode text as numbers."
        )
    return _narrow(array, name)


def _table_values(table: Any, name: str) -> np.ndarray:
    columns = [np.asarray(table[column]) for column in table.columns]
    for label, column in zip(table.columns, columns):
        if column.dtype.kind not in "fiub":
            raise InputError(
                f"Column {label!r} of {name} is not numeric, or has missing values. "
                "Drop it, fill it in or encode it as numbers."
            )
    return np.column_stack(columns) if columns else np.zeros(0)


def _narrow(array: np.ndarray, name: str) -> np.ndarray:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype)  # Always a copy: the caller's array is never shared.
    lost = np.isinf(narrow) & ~np.isinf(array) if is_inexact(array) else narrow != array
    if lost.any():
        raise InputError(
            f"{name} holds {array[lost][0]}, which overflows {jnp.dtype(dtype).name}. Rescale it, "
            'or switch on 64-bit types with jax.config.update("jax_enable_x64", True).'
        )
    return narrow


def stacked(examples: Sequence[PyTree]) -> PyTree:
    """On the host, except for keys."""
    return jax.tree.map(lambda *rows: (jnp if is_key(rows[0]) else np).stack(rows), *examples)

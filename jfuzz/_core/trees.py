"""Questions about pytrees that `jax.tree` has no one call for."""

from __future__ import annotations

from typing import Any

import jax

from jfuzz._core.types import PyTree

WIDE_DTYPES = frozenset({"float64", "int64", "uint64", "complex128"})


def children_of(node: PyTree) -> list[tuple[Any, PyTree]] | None:
    """The (key, child) pairs of a node in JAX's order, or None for a leaf."""
    found, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    if found and not found[0][0]:
        return None
    return [(plain_key(path[0]), child) for path, child in found]


def plain_key(entry: Any) -> Any:
    """The dict key, attribute name or index in one entry of a key path."""
    for field in ("key", "name", "idx"):
        if hasattr(entry, field):
            return getattr(entry, field)
    return entry


def is_namedtuple(node: PyTree) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")


def needs_x64(tree: PyTree) -> bool:
    """Whether a leaf would be narrowed if JAX's 64-bit types were off."""
    return any(str(getattr(leaf, "dtype", "")) in WIDE_DTYPES for leaf in jax.tree.leaves(tree))

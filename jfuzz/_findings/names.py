"""What a reader calls the inputs of a program, and their rows."""

from __future__ import annotations

from collections.abc import Mapping

import jax

from jfuzz._core.trees import plain_key
from jfuzz._core.types import Array, PyTree
from jfuzz._frontends.target import Target


def leaf_names(tree: PyTree, root: str) -> list[str]:
    return [root + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def array_names(target: Target, arrays: list[Array]) -> list[str]:
    """One for each of `arrays`, as an expression in `params`."""
    if target.structure is None:
        return []
    numbered = target.structure.unflatten(range(len(target.static_leaves)))
    if target.graph is None:
        names = leaf_names(numbered, "params")
    else:
        params = target.params(arrays)
        # The state's paths begin with a wrapper of jfuzz's, and end inside a variable.
        paths = (path for path, _ in jax.tree.leaves_with_path(numbered))
        names = [_in_graph(params, [*map(plain_key, path[1:])]) for path in paths]
    return [name for name, static in zip(names, target.static_leaves) if static is None]


def _in_graph(node: PyTree, keys: list[str | int]) -> str:
    name = "params"
    for key in keys:
        if hasattr(node, "get_metadata"):  # An NNX variable.
            break
        if isinstance(key, int) or isinstance(node, Mapping):
            is_field = hasattr(node, "_fields")
            name += f".{node._fields[key]}" if is_field else f"[{key!r}]"
            node = node[key] if hasattr(node, "__getitem__") else None
        else:
            name, node = f"{name}.{key}", getattr(node, key, None)
    return name

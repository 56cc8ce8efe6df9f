"""Pytrees as JSON, with no class or code named for loading."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jfuzz._core.trees import children_of, is_namedtuple
from jfuzz._core.types import PyTree
from jfuzz._results.storage.files import Json


def encode(tree: PyTree, leaf: Callable[[Any], Json]) -> Json:
    """Children come in JAX's order, so the leaves can be put into a `like` tree."""
    if tree is None:
        return None
    children = children_of(tree)
    if children is None:
        return leaf(tree)
    items = [encode(child, leaf) for _, child in children]
    if type(tree) in (list, tuple):
        return {"node": type(tree).__name__, "items": items}
    node = {"keys": [_encode_key(key) for key, _ in children], "items": items}
    if type(tree) is dict:
        return {"node": "dict", **node}
    kind = "namedtuple" if is_namedtuple(tree) else "custom"
    return {"node": kind, "class": type(tree).__name__, **node}


class Templates:
    """Decodes trees, taking their classes from the parts of `like` that have the same outline."""

    def __init__(self, like: PyTree) -> None:
        self._parts = [
            (encode(part, lambda leaf: "*"), jax.tree.structure(part)) for part in _subtrees(like)
        ]

    def structure_of(self, saved: Json) -> Any:
        wanted = _outline(saved)
        return next((structure for outline, structure in self._parts if outline == wanted), None)

    def decode(self, saved: Json, leaf: Callable[[Json], Any]) -> PyTree:
        if saved is None:
            return None
        if "array" in saved:
            return leaf(saved)
        if (structure := self.structure_of(saved)) is not None:
            return structure.unflatten(map(leaf, _leaves(saved)))
        items = [self.decode(item, leaf) for item in saved["items"]]
        if saved["node"] in ("list", "tuple"):
            return items if saved["node"] == "list" else tuple(items)
        if saved["node"] == "namedtuple":
            return _namedtuple(saved["class"], tuple(saved["keys"]))(*items)
        keys: list[Any] = [_decode_key(key) for key in saved["keys"]]
        return dict(zip(keys if _can_key_a_dict(keys) else range(len(items)), items))


def _subtrees(tree: PyTree) -> Iterator[PyTree]:
    yield tree
    for _, child in children_of(tree) or ():
        yield from _subtrees(child)


def _outline(saved: Json) -> Json:
    if saved is None:
        return None
    return "*" if "array" in saved else {**saved, "items": [*map(_outline, saved["items"])]}


def _leaves(saved: Json) -> Iterator[Json]:
    if saved is not None and "array" in saved:
        yield saved
    elif saved is not None:
        for item in saved["items"]:
            yield from _leaves(item)


@functools.cache  # JAX tells namedtuples apart by class, and a finding's seed must match its input.
def _namedtuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name if name.isidentifier() else "Saved", fields, rename=True)


def _encode_key(key: Any) -> Json:
    key = key.item() if isinstance(key, np.generic) else key
    if isinstance(key, tuple):
        return [_encode_key(part) for part in key]
    if isinstance(key, bytes):
        return {"bytes": key.hex()}
    return key if key is None or isinstance(key, str | int | float) else str(key)


def _decode_key(key: Json) -> Any:
    if isinstance(key, list):
        return tuple(map(_decode_key, key))
    return bytes.fromhex(key["bytes"]) if isinstance(key, dict) else key


def _can_key_a_dict(keys: list[Any]) -> bool:
    try:
        return len(sorted(set(keys))) == len(keys)  # JAX sorts the keys of a dict.
    except TypeError:
        return False


def describe(saved: Json) -> str:
    """The outline of a saved tree, as in `Batch(image=*, label=*)`."""
    if saved is None or "array" in saved:
        return "None" if saved is None else "*"
    labels = [f"{key}=" for key in saved["keys"]] if "keys" in saved else [""] * len(saved["items"])
    items = ", ".join(label + describe(item) for label, item in zip(labels, saved["items"]))
    return f"{saved.get('class', saved['node'])}({items})"

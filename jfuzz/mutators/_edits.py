"""Edits of token sequences, whose ids have no order for noise to follow."""

from __future__ import annotations

import numpy as np

from jfuzz._core.arrays import along
from jfuzz._core.codes import Code, draw_between
from jfuzz._core.types import Array
from jfuzz._engine.mutation import Mutation, Vector

_INSERTS = _DELETES = 0.15  # The others substitute, which disturbs the rest of the text least.
_REPEATS = 0.2  # A token from the text itself is the likelier way to a repetition or a pair.


def with_text_edited(mutation: Mutation, mutant: Code, share: float = 1.0) -> Code:
    """`mutant`, with one edit of the parent in place of whatever it did to tokens.

    Only that `share` of the lanes get the edit.
    """
    rows, vector = mutation.layout.text_rows, mutation.vectors[1]
    if vector is None or rows.max() < 0:
        return mutant
    is_edited = (vector.for_all(rows) >= 0) & vector.noise.chance("edits", share, (1,))
    edited = vector.noise.xp.where(is_edited, _edited(vector, rows), mutant.ints)
    return mutant._replace(ints=edited)


def _edited(v: Vector, rows: np.ndarray) -> Array:
    """Substitutes, inserts or deletes one token. Fixed tokens and the ends of a row are walls."""
    noise, xp, places = v.noise.within("edit"), v.noise.xp, v.places
    low, high = (xp.broadcast_to(end, v.code.shape) for end in (v.low, v.high))
    free = (low < high) & (v.for_all(rows) >= 0)
    at = noise.weighted("at", free.astype(np.float32))[..., None]
    wall = ~free | (v.for_all(rows) != xp.asarray(rows)[at])
    first = xp.where(wall & (places < at), places + 1, 0).max(-1, keepdims=True)
    last = xp.where(wall & (places > at), places - 1, len(rows) - 1).min(-1, keepdims=True)
    end = xp.where(noise.chance("leftward", 0.5, (1,)), first, last)
    between = (places >= xp.minimum(at, end)) & (places <= xp.maximum(at, end))

    kind = noise.uniform("kind", (1,))
    inserts, deletes = kind < _INSERTS, kind > 1 - _DELETES
    step = xp.sign(end - at) * (deletes.astype(np.int32) - inserts.astype(np.int32))
    shifted = along(v.code, places + xp.where(between, step, 0))
    repeated = along(v.code, noise.weighted("source", free.astype(np.float32))[..., None])
    fresh = draw_between(noise, along(low, at), along(high, at))
    token = xp.where(noise.chance("repeat", _REPEATS, (1,)), repeated, fresh)
    return xp.where(places == xp.where(deletes, end, at), token, shifted)

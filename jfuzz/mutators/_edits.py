"""Edits of token sequences, whose ids have no order for noise to follow."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np

from jfuzz._core.codes import Code
from jfuzz._core.types import Array
from jfuzz.domains._space import draw_between
from jfuzz.mutators._base import Mutation, Vector


def with_text_edited(mutation: Mutation, mutant: Code) -> Code:
    """`mutant`, with one edit of the parent in place of whatever it did to tokens."""
    rows, vector = mutation.layout.text_rows, mutation.vectors[1]
    if vector is None or rows.max() < 0:
        return mutant
    return mutant._replace(ints=jnp.where(rows < 0, mutant.ints, _edited(vector, rows)))


def _edited(v: Vector, rows: np.ndarray) -> Array:
    """Substitutes, inserts or deletes one token. Fixed tokens and the ends of a row are walls."""
    noise, places = v.noise.within("edit"), np.arange(len(rows), dtype=np.int32)
    free = (v.low < v.high) & (rows >= 0)
    at = noise.weighted("at", free.astype(jnp.float32))
    wall = ~free | (rows != jnp.asarray(rows)[at])
    first = jnp.where(wall & (places < at), places + 1, 0).max()
    last = jnp.where(wall & (places > at), places - 1, len(rows) - 1).min()
    end = jnp.where(noise.chance("leftward", 0.5), first, last)
    between = (places >= jnp.minimum(at, end)) & (places <= jnp.maximum(at, end))

    kind = noise.uniform("kind")
    inserts, deletes = kind < 0.15, kind > 0.85
    step = jnp.sign(end - at) * (deletes.astype(jnp.int32) - inserts.astype(jnp.int32))
    shifted = v.code.at[places + jnp.where(between, step, 0)].get(mode="clip")
    # A token from the text itself is the likelier way to a repetition or a matching pair.
    repeated = v.code[noise.weighted("source", free.astype(jnp.float32))]
    token = jnp.where(
        noise.chance("repeat", 0.2), repeated, draw_between(noise, v.low[at], v.high[at])
    )
    return jnp.where(places == jnp.where(deletes, end, at), token, shifted)

"""What texts with and without moving padding have in common."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.noise import mix
from jfuzz._core.types import Array, InputError, is_integer
from jfuzz.domains._base import Leaf


class Vocabulary(NamedTuple):
    size: int
    reserved: tuple[int, ...]  # The search writes none of these ids.

    @property
    def hull(self) -> tuple[int, int]:
        return min((0, *self.reserved)), max((self.size - 1, *self.reserved))

    @property
    def plain_id(self) -> int:
        return next(n for n in itertools.count() if n not in self.reserved)

    def stand_in(self, like: Array) -> Array:
        """Mere zeros would all be kept if 0 is reserved."""
        return jnp.where(like.any(), like, like.dtype.type(self.plain_id))

    def is_reserved(self, ids: Array) -> Array:
        return jnp.isin(ids.astype(jnp.int32), np.array(self.reserved, np.int32))

    def require_ids(self, leaf: Leaf, others: tuple[int, ...] = ()) -> None:
        """The leaf must hold the vocabulary, and the `others` too."""
        if not is_integer(leaf):
            raise InputError(
                f"tokens() needs integer ids, but {leaf.name} is {leaf.dtype}. Convert it, or give "
                "each leaf its own domain, as in {'ids': tokens(n), 'mask': fixed()}."
            )
        limits = jnp.iinfo(leaf.dtype)
        for needed in (self.size - 1, *others):
            if not limits.min <= needed <= limits.max:
                raise InputError(
                    f"{leaf.name} is {leaf.dtype}, which can't hold the token id {needed}. "
                    "Convert the seeds to int32."
                )

    def check(self, leaf: Leaf, seeds: np.ndarray) -> None:
        outside = ((seeds < 0) | (seeds > self.size - 1)) & ~np.isin(seeds, self.reserved)
        if outside.any():
            at = tuple(np.argwhere(outside)[0].tolist())
            raise InputError(
                f"Seed {at[0]} is outside the domain: {leaf.name}{list(at[1:]) or ''} is "
                f"{seeds[at]}, but ids run from 0 to {self.size - 1}. Raise "
                "vocab_size, or list a special id in keep=."
            )


def at_most(changes: list[Array], codes: list[Array], most: int, now: Array = None) -> list[Array]:
    """Marks `most` of the changes, or only `now` of those.

    A hash of all the ids picks them, so that a new one can oust any old one.
    """
    changed = jnp.concatenate([a.ravel() for a in changes])
    ids = jnp.concatenate([code.ravel().astype(jnp.uint32) for code in codes])
    places = np.arange(len(ids), dtype=np.uint32)
    salt = jnp.sum(mix(ids + mix(places)), dtype=jnp.uint32)
    luck = (mix(salt + places) >> np.uint32(8)).astype(jnp.float32)
    _, winners = lax.top_k(jnp.where(changed, luck, -1), min(most, len(ids)))
    if now is not None:
        winners = jnp.where(np.arange(len(winners)) < now, winners, -1)
    stays = (winners[:, None] == places.astype(np.int32)[None]).any(0)
    masks = jnp.split(stays, np.cumsum([code.size for code in codes])[:-1])
    return [mask.reshape(code.shape) for mask, code in zip(masks, codes)]

"""Sequences of token ids."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.codes import Region
from jfuzz._core.noise import mix
from jfuzz._core.types import Array, InputError, PyTree, is_integer, require_count
from jfuzz.domains._base import Chart, Domain, Leaf, leaves_of
from jfuzz.domains._intervals import Interval


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tokens(Domain):
    vocab_size: int
    keep: tuple[int, ...]
    max_changes: int | None

    def charts(self, like: PyTree) -> list[Chart]:
        return [TokenChart(leaf, self) for leaf in leaves_of(like)]

    def is_kept(self, ids: Array) -> Array:
        return jnp.isin(ids.astype(jnp.int32), np.array(self.keep, np.int32))

    def project(self, codes: list[Array], regions: list[Region], charts: list[Any]) -> list[Array]:
        homes = [region.home for region in regions]
        codes = [jnp.where(self.is_kept(code), home, code) for code, home in zip(codes, homes)]
        ids, seed = (
            jnp.concatenate([a.ravel().astype(jnp.int32) for a in leaves])
            for leaves in (codes, homes)
        )
        if self.max_changes is None or self.max_changes >= len(ids):
            return codes
        stays = _at_most(ids != seed, self.max_changes, ids)
        masks = jnp.split(stays, np.cumsum([code.size for code in codes])[:-1])
        return [jnp.where(m.reshape(c.shape), c, h) for m, c, h in zip(masks, codes, homes)]

    def check(self, seeds: list[np.ndarray]) -> None:
        pass

    def __repr__(self) -> str:
        keep = f", keep={self.keep}" if self.keep else ""
        most = f", max_changes={self.max_changes}" if self.max_changes else ""
        return f"tokens({self.vocab_size}{keep}{most})"


def _at_most(changed: Array, most: int, ids: Array) -> Array:
    """`most` of the changes, by a hash of all the ids, so that a new one can oust any old one."""
    places = np.arange(len(ids), dtype=np.uint32)
    salt = jnp.sum(mix(ids.astype(jnp.uint32) + mix(places)), dtype=jnp.uint32)
    luck = (mix(salt + places) >> np.uint32(8)).astype(jnp.float32)
    _, winners = lax.top_k(jnp.where(changed, luck, -1), most)
    return (winners[:, None] == places.astype(np.int32)[None]).any(0)


class TokenChart(Interval):
    is_text = True

    def __init__(self, leaf: Leaf, domain: Tokens) -> None:
        super().__init__(leaf)
        if not is_integer(leaf):
            raise InputError(
                f"tokens() needs integer ids, but {leaf.name} is {leaf.dtype}. Convert it, or give "
                "each leaf its own domain, as in {'ids': tokens(n), 'mask': fixed()}."
            )
        if domain.vocab_size - 1 > jnp.iinfo(leaf.dtype).max:
            raise InputError(
                f"{leaf.name} is {leaf.dtype}, which can't hold {domain.vocab_size} token ids. "
                "Convert the seeds to int32."
            )
        self.domain = self.constraint = domain
        self.hull = min((0, *domain.keep)), max((domain.vocab_size - 1, *domain.keep))

    def bounds(self, seeds: Array) -> tuple[Array, Array]:
        kept, last = self.domain.is_kept(seeds), seeds.dtype.type(self.domain.vocab_size - 1)
        return jnp.where(kept, seeds, 0), jnp.where(kept, seeds, last)

    def check(self, seeds: np.ndarray) -> None:
        outside = (seeds < 0) | (seeds > self.domain.vocab_size - 1)
        outside &= ~np.isin(seeds, self.domain.keep)
        if outside.any():
            at = tuple(np.argwhere(outside)[0].tolist())
            raise InputError(
                f"Seed {at[0]} is outside the domain: {self.leaf.name}{list(at[1:]) or ''} is "
                f"{seeds[at]}, but ids run from 0 to {self.domain.vocab_size - 1}. Raise "
                "vocab_size, or list a special id in keep=."
            )


def tokens(
    vocab_size: int, *, keep: int | Iterable[int] = (), max_changes: int | None = None
) -> Domain:
    """Token ids from 0 to `vocab_size - 1`, changed by substitution, insertion and deletion.

    An insertion or a deletion shifts its neighbours, so a text keeps the length of its seed.

    Args:
        keep: The ids of padding and other special tokens. They stay where the seed has them, and
            appear nowhere else.
        max_changes: The most positions at which an input may differ from its seed.

    >>> tokens(50_257, keep=(0, 50_256), max_changes=3)
    tokens(50257, keep=(0, 50256), max_changes=3)
    """
    vocab_size = require_count("vocab_size", vocab_size, 2)
    given: Any = keep.tolist() if hasattr(keep, "tolist") else keep
    ids = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(i, numbers.Integral) and not isinstance(i, bool) for i in ids):
        raise InputError(
            f"keep must be token ids, not {keep!r}. To hold positions, use masked(domain, where)."
        )
    most = None if max_changes is None else require_count("max_changes", max_changes)
    return Tokens(vocab_size, tuple(sorted(set(map(int, ids)))), most)

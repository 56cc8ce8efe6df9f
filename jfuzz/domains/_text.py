"""Sequences of token ids."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jfuzz._core.codes import Region
from jfuzz._core.types import Array, InputError, PyTree, require_count
from jfuzz.domains._base import Chart, Domain, Leaf, leaves_of
from jfuzz.domains._intervals import Interval
from jfuzz.domains._padding import SIDES, PaddedChart, Padding
from jfuzz.domains._vocabulary import Vocabulary, at_most


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tokens(Domain):
    vocabulary: Vocabulary
    max_changes: int | None
    padding: Padding | None

    def charts(self, like: PyTree) -> list[Chart]:
        return [
            PaddedChart(leaf, self.padding) if self.padding else TokenChart(leaf, self)
            for leaf in leaves_of(like)
        ]

    def project(self, codes: list[Array], regions: list[Region], charts: list[Any]) -> list[Array]:
        homes = [region.home for region in regions]
        codes = [jnp.where(self.vocabulary.is_reserved(c), h, c) for c, h in zip(codes, homes)]
        if self.max_changes is None or self.max_changes >= sum(code.size for code in codes):
            return codes
        stays = at_most(list(map(jnp.not_equal, codes, homes)), codes, self.max_changes)
        return list(map(jnp.where, stays, codes, homes))

    def check(self, seeds: list[np.ndarray]) -> None:
        pass

    def __repr__(self) -> str:
        shown, keep = "", self.vocabulary.reserved
        if padding := self.padding:
            shown += f", pad={padding.pad}" + f", pad_side={padding.side!r}" * (
                padding.side != "any"
            )
            shown += f", min_length={padding.min_length}" * (padding.min_length != 1)
            keep = tuple(n for n in keep if n != padding.pad)
        shown += f", keep={keep}" * bool(keep)
        shown += f", max_changes={self.max_changes}" * bool(self.max_changes)
        return f"tokens({self.vocabulary.size}{shown})"


class TokenChart(Interval):
    vocabulary: Vocabulary

    def __init__(self, leaf: Leaf, domain: Tokens) -> None:
        super().__init__(leaf)
        domain.vocabulary.require_ids(leaf)
        self.vocabulary, self.constraint = domain.vocabulary, domain
        self.hull = domain.vocabulary.hull

    def stand_in(self, like: Array) -> Array:
        return self.vocabulary.stand_in(like)

    def bounds(self, seeds: Array) -> tuple[Array, Array]:
        kept, last = self.vocabulary.is_reserved(seeds), seeds.dtype.type(self.vocabulary.size - 1)
        return jnp.where(kept, seeds, 0), jnp.where(kept, seeds, last)

    def check(self, seeds: np.ndarray) -> None:
        self.vocabulary.check(self.leaf, seeds)


def _plain(ids: Any) -> Any:
    return ids.tolist() if hasattr(ids, "tolist") else ids


def _is_id(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def tokens(
    vocab_size: int,
    *,
    pad: int | None = None,
    pad_side: str = "any",
    min_length: int = 1,
    keep: int | Iterable[int] = (),
    max_changes: int | None = None,
) -> Domain:
    """Token ids from 0 to `vocab_size - 1`, changed by substitution, insertion and deletion.

    Args:
        pad: The id of padding. With it the length moves, and the text stays in one piece.
            Without it, a text keeps the length of its seed.
        pad_side: Where padding may go: `"left"`, `"right"` or `"any"`.
        min_length: The fewest tokens that a padded text may have.
        keep: The ids of special tokens. They stay where the seed's text has them, and appear
            nowhere else. With `pad`, those that end the seed's text end every text.
        max_changes: The most positions at which a text may differ from its seed's.

    >>> tokens(50_257, keep=(0, 50_256), max_changes=3)
    tokens(50257, keep=(0, 50256), max_changes=3)
    >>> tokens(30_522, pad=0, pad_side="right", keep=(101, 102))
    tokens(30522, pad=0, pad_side='right', keep=(101, 102))
    """
    vocab_size = require_count("vocab_size", vocab_size, 2)
    ids = list(_plain(keep)) if isinstance(_plain(keep), Iterable) else [_plain(keep)]
    if not all(map(_is_id, ids)):
        raise InputError(
            f"keep must be token ids, not {keep!r}. To hold positions, use masked(domain, where)."
        )
    most = None if max_changes is None else require_count("max_changes", max_changes)
    if pad is None:
        if (pad_side, min_length) != ("any", 1):
            raise InputError("pad_side and min_length need pad=, the id of padding.")
        return Tokens(Vocabulary(vocab_size, tuple(sorted(set(map(int, ids))))), most, None)
    if not _is_id(_plain(pad)):
        raise InputError(f"pad must be one token id, not {pad!r}.")
    if not isinstance(pad_side, str) or pad_side not in SIDES:
        raise InputError(f'pad_side must be "left", "right" or "any", not {pad_side!r}.')
    vocabulary = Vocabulary(vocab_size, tuple(sorted({*map(int, ids), int(pad)})))
    if vocabulary.plain_id >= vocab_size:
        raise InputError("pad and keep leave no id for the text itself. Raise vocab_size.")
    shortest = require_count("min_length", min_length, 0)
    return Tokens(vocabulary, most, Padding(vocabulary, int(pad), pad_side, shortest, most))

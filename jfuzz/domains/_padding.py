"""Texts whose length and padding move. The code of one is its tokens, its length and its side."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.codes import PADDING_NUMBERS, Region, int_dtype
from jfuzz._core.types import Array, InputError
from jfuzz.domains._base import Chart, Leaf
from jfuzz.domains._vocabulary import Vocabulary, at_most

# Where the padding goes. A seed that has it on both sides may also keep its own start.
_RIGHT, _LEFT, _AS_IN_SEED = 0, 1, 2
SIDES = {"right": (_RIGHT, _RIGHT), "left": (_LEFT, _LEFT), "any": (_RIGHT, _LEFT)}


class _Piece(NamedTuple):
    """Where a seed's text lies."""

    start: Array
    length: Array
    tail: Array  # The kept tokens that end it, and so end it at every length.


@dataclasses.dataclass(frozen=True, eq=False)
class Padding:
    """The constraint that the padded leaves of one `tokens()` share."""

    vocabulary: Vocabulary  # It reserves `pad` too.
    pad: int
    side: str
    min_length: int
    max_changes: int | None

    def project(
        self, codes: list[Array], regions: list[Region], charts: list[Chart]
    ) -> list[Array]:
        homes = [region.home for region in regions]
        codes = [
            jnp.where(_is_token(code) & self.vocabulary.is_reserved(code), home, code)
            for code, home in zip(codes, homes)
        ]
        return codes if self.max_changes is None else self._few(codes, homes, self.max_changes)

    def _few(self, codes: list[Array], homes: list[Array], most: int) -> list[Array]:
        """Each token that is added or removed is a change. Substitutions get what is left."""
        left, resized, changes = jnp.asarray(most, int_dtype()), [], []
        for code, home in zip(codes, homes):
            growth = (code - home)[..., -2].ravel()
            granted = jnp.clip(left - (jnp.cumsum(abs(growth)) - abs(growth)), 0, abs(growth))
            length = home[..., -2] + (jnp.sign(growth) * granted).reshape(code.shape[:-1])
            left -= granted.sum()
            resized.append(code.at[..., -2].set(length))
            is_old = np.arange(code.shape[-1]) < home[..., -2:-1]
            changes.append((code != home) & is_old)
        stays = at_most(changes, resized, most, left)
        return [jnp.where(c & ~s, h, r) for c, s, h, r in zip(changes, stays, homes, resized)]

    def check(self, seeds: list[np.ndarray]) -> None:
        pass


def _is_token(code: Array) -> np.ndarray:
    return np.arange(code.shape[-1]) < code.shape[-1] - PADDING_NUMBERS


def _along(a: Array, index: Array) -> Array:
    return jnp.take_along_axis(a, index, -1, mode="clip")


class PaddedChart(Chart):
    is_padded = True
    is_maskable = False

    def __init__(self, leaf: Leaf, padding: Padding) -> None:
        padding.vocabulary.require_ids(leaf, (padding.pad,))
        if not leaf.shape or leaf.shape[-1] < max(padding.min_length, 1):
            raise InputError(
                f"{leaf.name} has shape {leaf.shape}, which has no room for a padded text with "
                f"min_length={padding.min_length} on its last axis."
            )
        self.leaf, self.padding, self.constraint = leaf, padding, padding
        self.vocabulary = padding.vocabulary
        self.room, self.hull = leaf.shape[-1], padding.vocabulary.hull
        self.places = np.arange(self.room, dtype=np.int32)
        shape = *leaf.shape[:-1], self.room + PADDING_NUMBERS
        self.code = jax.ShapeDtypeStruct(shape, int_dtype())

    def stand_in(self, like: Array) -> Array:
        return self.padding.vocabulary.stand_in(like)

    def _piece(self, seed: Array) -> _Piece:
        is_text = seed != seed.dtype.type(self.padding.pad)
        start, length = is_text.argmax(-1, keepdims=True), is_text.sum(-1, keepdims=True)
        is_plain = ~self.padding.vocabulary.is_reserved(seed)
        end = jnp.where(is_plain, self.places + 1, start + 1).max(-1, keepdims=True)
        return _Piece(start, length, jnp.maximum(start + length - end, 0))

    def region(self, seeds: Array) -> Region:
        """Beyond its end a seed's text repeats, so that a longer one is ordinary too."""
        padding, vocabulary, dtype = self.padding, self.padding.vocabulary, int_dtype()
        start, length, tail = self._piece(seeds)
        body = length - tail
        text = _along(seeds, start + self.places % jnp.maximum(body, 1)).astype(dtype)
        is_reserved = vocabulary.is_reserved(text)
        is_kept = is_reserved & (self.places < body)
        text = jnp.where(is_reserved & ~is_kept, vocabulary.plain_id, text)

        last_kept = jnp.where(is_kept, self.places + 1, 0).max(-1, keepdims=True)
        shortest = jnp.maximum(last_kept + tail, padding.min_length)
        first_side, last_side = SIDES[padding.side]
        side = jnp.where(start + length == self.room, _LEFT, _AS_IN_SEED)
        side = jnp.where(start == 0, first_side, side)
        parts = (
            (jnp.where(is_kept, text, 0), shortest, jnp.full_like(side, first_side)),
            (
                jnp.where(is_kept, text, vocabulary.size - 1),
                jnp.full_like(length, self.room),
                jnp.maximum(side, last_side),
            ),
            (text, jnp.maximum(length, shortest), side),
        )
        return Region(*(jnp.concatenate(part, -1, dtype=dtype) for part in parts))

    def _sources(self, code: Array, seed: Array) -> tuple[Array, Array, Array]:
        """Per position: its place in the text, whether the code fills it, and what else does."""
        length, side, piece = code[..., -2:-1], code[..., -1:], self._piece(seed)
        start = jnp.where(side == _LEFT, self.room, jnp.where(side == _RIGHT, 0, piece.start))
        place = self.places - jnp.minimum(start, self.room - length)
        is_tail = (place >= length - piece.tail) & (place < length)
        tail = _along(seed, piece.start + piece.length - length + place)
        rest = jnp.where(is_tail, tail, seed.dtype.type(self.padding.pad))
        return place, (place >= 0) & (place < length - piece.tail), rest

    def decode(self, code: Array, seed: Array) -> Array:
        place, is_coded, rest = self._sources(code, seed)
        return jnp.where(is_coded, _along(code, place).astype(seed.dtype), rest)

    def pushed(self, push: Array, code: Array, seed: Array) -> Array:
        place, is_coded, _ = self._sources(code, seed)
        return jnp.where(is_coded, _along(push, place), 0)

    def check(self, seeds: np.ndarray) -> None:
        padding, is_text = self.padding, seeds != self.padding.pad
        padding.vocabulary.check(self.leaf, seeds)
        start, length = is_text.argmax(-1), is_text.sum(-1)
        end = np.where(length, self.room - is_text[..., ::-1].argmax(-1), 0)
        faults = {
            "has padding inside its text. Use keep= for an id that may stand there": (
                end - start != length
            ),
            f"has fewer than min_length={padding.min_length} tokens. Lower min_length": (
                length < padding.min_length
            ),
            'is padded on the left. Use pad_side="any"': (padding.side == "right") & (start > 0),
            'is padded on the right. Use pad_side="any"': (
                (padding.side == "left") & (end < self.room) & (length > 0)
            ),
        }
        for fault, rows in faults.items():
            if rows.any():
                seed, *row = np.argwhere(rows)[0].tolist()
                raise InputError(
                    f"Seed {seed} is outside the domain: {self.leaf.name}{row or ''} {fault}."
                )

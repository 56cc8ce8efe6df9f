"""Edits of token sequences, whose ids have no order for noise to follow."""

from __future__ import annotations

import numpy as np

from jfuzz._core.arrays import along
from jfuzz._core.codes import Code, Texts, draw_between
from jfuzz._core.types import Array
from jfuzz._engine.mutation import Mutation, Vector
from jfuzz._engine.walkers import has_swaps

_INSERTS = _DELETES = 0.15  # The others substitute, which disturbs the rest of the text least.
_REPEATS = 0.2  # A token from the text itself is the likelier way to a repetition or a pair.
_REPADS = 0.3  # Of the edits of a padded text, those that change its length, its side or both.
_SAME_LENGTH, _SHORTEST, _LONGEST, _NEXT_LENGTH = 0.15, 0.3, 0.4, 0.55  # Running shares of those.
_UNUSUAL_TOKENS = 0.3  # Of fresh ones.
_SAME_UNUSUAL = 0.3  # Several ids try more rows at once, while one makes a sum extreme.
_SWAPS = 0.9  # Of the gradient steps that have a choice. The others treat ids as numbers.
_FEWEST_SWAPS = 2  # Pairs go on giving new texts when the single swaps have all been tried.


def with_tokens_swapped(mutation: Mutation, mutant: Code) -> Code:
    """`mutant`, with some of the walker's swaps in place of whatever it did to tokens."""
    v, walker = mutation.vectors[1], mutation.walker
    if v is None or walker is None or walker.swaps is None:
        return mutant
    noise, xp, (*_, count, _) = v.noise.within("swap"), v.noise.xp, walker.swaps.shape
    at, ids = walker.swaps[..., 0], walker.swaps[..., 1]
    known = (at >= 0).sum(-1).astype(np.float32)
    rank = noise.log_uniform("rank", 1.0, known + 1).astype(np.int32) - 1
    # While swaps succeed, the step size grows, and more of them are made at once.
    share = noise.uniform("share") * xp.maximum(walker.step_size, _FEWEST_SWAPS / count)
    others = noise.chance("others", share, (count,))
    at = xp.where(others | (np.arange(count) == rank[..., None]), at, -1)
    swapped = v.code
    for n in reversed(range(count)):  # The best has the last word.
        swapped = xp.where(v.places == at[..., n, None], ids[..., n, None], swapped)
    swaps = has_swaps(walker) & noise.chance("swaps", _SWAPS)
    is_text = v.for_all(mutation.layout.text_places.row) >= 0
    return mutant._replace(ints=xp.where(is_text & swaps[..., None], swapped, mutant.ints))


def with_unusual_tokens(mutation: Mutation, ints: Array, share: float) -> Array:
    """In that share of the lanes, tokens become ids whose rows are unusual: one id, or several."""
    if mutation.unusual is None:
        return ints
    noise, xp = mutation.noise.within("unusual"), mutation.noise.xp
    is_token = mutation.layout.text_places.is_token
    each = noise.uniform("each", is_token.shape)
    each = xp.where(noise.chance("same", _SAME_UNUSUAL, (1,)), each[..., :1], each)
    ids = xp.asarray(mutation.unusual)[(each * each * len(mutation.unusual)).astype(np.int32)]
    return xp.where((ids >= 0) & is_token & noise.chance("chosen", share, (1,)), ids, ints)


def with_text_edited(
    mutation: Mutation, mutant: Code, share: float = 1.0, pairs: float = 0.0
) -> Code:
    """`mutant`, with one edit of the parent in place of whatever it did to tokens.

    Only that `share` of the lanes get the edit, and the share `pairs` of those a substitution too.
    """
    vector = mutation.vectors[1]
    if vector is None or not mutation.layout.texts:
        return mutant
    texts = mutation.layout.text_places
    is_edited = (vector.for_all(texts.row) >= 0) & vector.noise.chance("edits", share, (1,))
    edited = vector.noise.xp.where(is_edited, _edited(mutation, vector, texts, pairs), mutant.ints)
    return mutant._replace(ints=edited)


def _edited(mutation: Mutation, v: Vector, texts: Texts, pairs: float) -> Array:
    noise, xp, is_padded = v.noise.within("edit"), v.noise.xp, texts.length_at.max() >= 0
    free = xp.broadcast_to((v.low < v.high) & v.for_all(texts.is_token), v.code.shape)
    if is_padded:
        length = xp.where(texts.length_at < 0, len(texts.row), v.code[..., texts.length_at])
        free = free & (v.places - texts.row < xp.maximum(length, 1))
    at = noise.weighted("at", free.astype(np.float32))[..., None]
    low, high = (along(xp.broadcast_to(end, v.code.shape), at) for end in (v.low, v.high))
    fresh = with_unusual_tokens(mutation, draw_between(noise, low, high), _UNUSUAL_TOKENS)
    edited = _with_token_edited(v, texts.row, free, at, fresh)
    if pairs:
        second = noise.weighted("second", free.astype(np.float32))[..., None]
        is_second = (v.places == second) & free & noise.chance("pair", pairs, (1,))
        edited = xp.where(is_second, v.drawn(), edited)
    if not is_padded:
        return edited
    length_at = xp.asarray(texts.length_at)[at]
    repads = (length_at >= 0) & noise.chance("repads", _REPADS, (1,))
    return xp.where(repads, _repadded(v, length_at), edited)


def _repadded(v: Vector, length_at: Array) -> Array:
    """The text at a random side, and mostly with another length."""
    noise, xp = v.noise.within("repad"), v.noise.xp
    kind, drawn = noise.uniform("kind", (1,)), v.drawn()
    choices = (
        (_NEXT_LENGTH, v.code + 2 * noise.below("longer", 2, (1,)) - 1),
        (_LONGEST, v.high),
        (_SHORTEST, v.low),
        (_SAME_LENGTH, v.code),
    )
    length = drawn
    for share, choice in choices:
        length = xp.where(kind < share, choice, length)
    code = xp.where(v.places == length_at, length, v.code)
    return xp.where(v.places == length_at + 1, drawn, code)


def _with_token_edited(v: Vector, rows: np.ndarray, free: Array, at: Array, fresh: Array) -> Array:
    """Substitutes, inserts or deletes one token. Fixed tokens and the ends of a text are walls."""
    noise, xp, places = v.noise.within("edit"), v.noise.xp, v.places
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
    token = xp.where(noise.chance("repeat", _REPEATS, (1,)), repeated, fresh)
    return xp.where(places == xp.where(deletes, end, at), token, shifted)

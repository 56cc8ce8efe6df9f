"""Attacks: the walks of a search in which every seed is to fail, as with `per_seed`.

What one seed teaches is then of little use to the next. An attack starts anywhere in one seed's
domain, and takes a fixed number of steps along the signs of the objective's own gradient. As in
APGD (Croce and Hein, ICML 2020), the first steps span the whole domain and the last are short, and
a step that makes things worse is taken too. Two more things break defended models sooner. Kinks,
such as ReLU's, are blurred in the gradient by an amount that fades with the step size. And the
seeds that came closest get the most attacks.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from jfuzz._core.arrays import add_at, put_least
from jfuzz._core.types import Array, namespace

_NEAREST = 0.01  # Of the mean distance. A seed that rests on a tie mustn't take every attack.
_SHARPNESS = 4  # The power by which a seed's claim decides its share.
_UNTRIED = 1e6  # The weight of a seed before its first attack, where the others have at most 1.


class Attacks(NamedTuple):
    """Per seed."""

    count: Array
    closest: Array  # The least distance to failure that any of them reached.


def start(seed_index: Array) -> Attacks:
    none = namespace(seed_index).zeros(len(seed_index), np.float32)
    return Attacks(none, none + np.inf)


def weights(attacks: Attacks, is_open: Array) -> Array:
    """Of each seed, for the next attack. They even out `closest * count` between the seeds."""
    xp, known = namespace(is_open), is_open & (attacks.closest < np.inf)
    mean = xp.where(known, attacks.closest, 0).sum() / xp.maximum(known.sum(dtype=np.float32), 1)
    distance = xp.where(known, xp.maximum(attacks.closest, _NEAREST * mean), mean) + 1e-30
    had = distance * xp.maximum(attacks.count, 1)
    claim = xp.where(is_open, had, np.inf).min() / had
    return xp.where(is_open, xp.where(attacks.count > 0, claim**_SHARPNESS, _UNTRIED), 0)


def record(attacks: Attacks, seed_index: Array, begins: Array, distance: Array) -> Attacks:
    return Attacks(
        add_at(attacks.count, seed_index, begins.astype(np.float32)),
        put_least(attacks.closest, seed_index, distance),
    )

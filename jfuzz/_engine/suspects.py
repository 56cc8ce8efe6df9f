"""Failing codes that wait on the device for the host to confirm them.

There is a slot for each distinct (objective, signature) and some for each seed, so that an easy
fault can't crowd out a rare one.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import numpy as np

from jfuzz._core.arrays import loop, put
from jfuzz._core.codes import Code, Points
from jfuzz._core.noise import mix
from jfuzz._core.types import Array, Pick, namespace

FAULT_SLOTS = 128
EMPTY, WAITING, KNOWN = 0, 1, 2


class Suspects(NamedTuple):
    """Rows: `FAULT_SLOTS` for faults, `per_seed` for each seed, and one that is never read."""

    code: Code
    label: Array  # Seed, objective, step and lane.
    signature: Array  # Per fault slot.
    status: Array  # Per fault slot.
    waiting: Array  # Per seed: its filled slots.
    wanted: Array  # Per seed: the failures still to be collected from it.


def start(home: Code, wanted: Array, per_seed: int) -> Suspects:
    xp, rows = namespace(wanted), FAULT_SLOTS + len(wanted) * per_seed + 1
    return Suspects(
        code=jax.tree.map(lambda a: xp.zeros((rows, *a.shape), a.dtype), home),
        label=xp.zeros((rows, 4), np.int32),
        signature=xp.zeros(FAULT_SLOTS, np.uint32),
        status=xp.zeros(FAULT_SLOTS, np.int32),
        waiting=xp.zeros_like(wanted),
        wanted=wanted,
    )


def any_waiting(suspects: Suspects) -> Array:
    return (suspects.status == WAITING).any() | (suspects.waiting > 0).any()


def report(
    suspects: Suspects, pick: Pick, points: Points, failed: Array, signature: Array, step: Array
) -> Suspects:
    """Files the failures that have room, one by one."""
    xp, objectives = namespace(failed), failed.shape[1]
    signatures = signature[:, None] + mix(np.arange(1, objectives + 1, dtype=np.uint32))[None]
    spare = len(suspects.label) - 1
    per_seed = (spare - FAULT_SLOTS) // len(suspects.wanted)

    def room_for(suspects: Suspects) -> Array:
        """Per lane and objective, 1 for a free fault slot plus 2 for a free slot of its seed."""
        taken = (suspects.status != EMPTY)[None, None]
        is_filed = ((signatures[..., None] == suspects.signature[None, None]) & taken).any(-1)
        of_seed = (suspects.waiting < suspects.wanted)[points.seed_index]
        return (~is_filed & ~taken.all()) + np.uint8(2) * of_seed[:, None]

    def file(carry: tuple[Suspects, Array]) -> tuple[Suspects, Array]:
        suspects, room = carry
        lane, objective = xp.divmod((room > 0).ravel().argmax().astype(np.int32), objectives)
        seed, kinds = pick(points.seed_index, lane), pick(room, lane)[objective]
        as_fault, as_seed = kinds % 2 == 1, kinds > 1
        slot = xp.where(as_fault, (suspects.status == EMPTY).argmax().astype(np.int32), spare)
        seed_slot = xp.where(as_seed, FAULT_SLOTS + seed * per_seed + suspects.waiting[seed], spare)
        rows = pick(points.code, lane), xp.stack([seed, objective, step, lane])
        slots, here = xp.stack([slot, seed_slot]), np.arange(FAULT_SLOTS) == slot
        code, label = jax.tree.map(lambda a, row: put(a, slots, row[None]), suspects[:2], rows)
        suspects = Suspects(
            code,
            label,
            xp.where(here, pick(signatures, lane)[objective], suspects.signature),
            xp.where(here, WAITING, suspects.status),
            put(suspects.waiting, seed, suspects.waiting[seed] + as_seed),
            suspects.wanted,
        )
        others = xp.arange(room.size).reshape(room.shape) != lane * objectives + objective
        return suspects, room_for(suspects) * ((room > 0) & others)

    return loop(lambda carry: carry[1].any(), file, (suspects, room_for(suspects) * failed))[0]


def signature_in(filed_as: np.uint32, objective: int) -> int:
    """The lane's own signature, without the objective that `report` mixed into it."""
    return (int(filed_as) - int(mix(np.array([objective + 1], np.uint32))[0])) % 2**32


def keep_only(suspects: Suspects, still_fails: Array, seed_passes: Array) -> Suspects:
    """Frees the slots whose codes pass now. For states with one slot per seed."""
    xp, wanted = namespace(still_fails), seed_passes.astype(np.int32)
    return suspects._replace(
        status=xp.where(still_fails[:FAULT_SLOTS], suspects.status, EMPTY),
        waiting=xp.where(still_fails[FAULT_SLOTS:-1], suspects.waiting, 0) * wanted,
        wanted=wanted,
    )

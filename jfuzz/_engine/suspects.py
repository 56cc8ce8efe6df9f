"""Failing codes that wait on the device for the host to confirm them.

There is a slot for each distinct (objective, signature) and some for each seed, so that an easy
fault can't crowd out a rare one.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.codes import Code, Points
from jfuzz._core.noise import mix
from jfuzz._core.types import Array, Pick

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
    rows = FAULT_SLOTS + len(wanted) * per_seed + 1
    return Suspects(
        code=jax.tree.map(lambda a: jnp.zeros((rows, *a.shape), a.dtype), home),
        label=jnp.zeros((rows, 4), jnp.int32),
        signature=jnp.zeros(FAULT_SLOTS, jnp.uint32),
        status=jnp.zeros(FAULT_SLOTS, jnp.int32),
        waiting=jnp.zeros_like(wanted),
        wanted=wanted,
    )


def any_waiting(suspects: Suspects) -> Array:
    return (suspects.status == WAITING).any() | (suspects.waiting > 0).any()


def report(
    suspects: Suspects, pick: Pick, points: Points, failed: Array, signature: Array, step: Array
) -> Suspects:
    """Files the failures that have room, one by one. Most steps have none and skip the loop."""
    objectives = failed.shape[1]
    signatures = signature[:, None] + mix(np.arange(1, objectives + 1, dtype=np.uint32))[None]
    spare = len(suspects.label) - 1
    per_seed = (spare - FAULT_SLOTS) // len(suspects.wanted)

    def file(state: tuple[Suspects, Array]) -> tuple[Suspects, Array]:
        suspects, left = state
        filed = (signatures[..., None] == suspects.signature[None, None]) & (
            suspects.status != EMPTY
        )[None, None]
        new_fault = ~filed.any(-1) & (suspects.status == EMPTY).any()
        seed_room = (suspects.waiting < suspects.wanted)[points.seed_index]
        left &= new_fault | seed_room[:, None]
        lane, objective = jnp.divmod(jnp.argmax(left.ravel()).astype(jnp.int32), objectives)
        seed = pick(points.seed_index, lane)
        is_new, has_room = pick((new_fault.astype(jnp.uint8), seed_room.astype(jnp.uint8)), lane)
        as_fault, as_seed = left.any() & (is_new[objective] > 0), left.any() & (has_room > 0)
        slot = jnp.where(as_fault, jnp.argmax(suspects.status == EMPTY).astype(jnp.int32), spare)
        seed_slot = jnp.where(
            as_seed, FAULT_SLOTS + seed * per_seed + suspects.waiting[seed], spare
        )
        rows, slots = (
            (pick(points.code, lane), jnp.stack([seed, objective, step, lane])),
            jnp.stack([slot, seed_slot]),
        )
        code, label = jax.tree.map(lambda a, row: a.at[slots].set(row[None]), suspects[:2], rows)
        here = np.arange(FAULT_SLOTS) == slot
        return Suspects(
            code,
            label,
            jnp.where(here, pick(signatures, lane)[objective], suspects.signature),
            jnp.where(here, WAITING, suspects.status),
            suspects.waiting.at[seed].add(as_seed.astype(jnp.int32)),
            suspects.wanted,
        ), left & (jnp.arange(left.size).reshape(left.shape) != lane * objectives + objective)

    return lax.while_loop(lambda state: state[1].any(), file, (suspects, failed))[0]


def keep_only(suspects: Suspects, still_fails: Array, seed_passes: Array) -> Suspects:
    """Frees the slots whose codes pass now. For states with one slot per seed."""
    wanted = seed_passes.astype(jnp.int32)
    return suspects._replace(
        status=jnp.where(still_fails[:FAULT_SLOTS], suspects.status, EMPTY),
        waiting=jnp.where(still_fails[FAULT_SLOTS:-1], suspects.waiting, 0) * wanted,
        wanted=wanted,
    )

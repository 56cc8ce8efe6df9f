"""Batch and corpus sizes, from the device and the function's size and never from a timing."""

from __future__ import annotations

import contextlib
import math
import os
import pathlib
from typing import NamedTuple

import jax

from jfuzz._core.types import InputError
from jfuzz.strategies import Strategy

DEFAULT_SHARE = 0.6  # Of the device's memory, the most that default sizes may take.
_CORPUS_BYTES = 256 << 20
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def _power_of_two_below(limit: float, least: int, most: int) -> int:
    return min(max(2 ** int(math.log2(max(limit, 1))), least), most)


def device_memory() -> float:
    stats = jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return float(stats["bytes_limit"])
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ImportError):  # Windows has neither.
        import resource

        limits += [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
        limits += [resource.getrlimit(resource.RLIMIT_AS)[0]]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(pathlib.Path(path).read_text()))
    return float(min(limit for limit in limits if limit > 0))


class Wishes(NamedTuple):
    """What the caller asks of the sizes. Only the defaults are halved."""

    batch_size: int | None = None
    per_seed: int | None = None
    most_lanes: float = math.inf
    halvings: int = 0


class Sizes(NamedTuple):
    batch: int
    corpus: int
    can_shrink: bool


def sizes(
    wishes: Wishes,
    strategy: Strategy,
    lane_bytes: tuple[int, int],
    code_bytes: int,
    seeds: int,
    shares: int,
    param_bytes: int = 0,
) -> Sizes:
    """`lane_bytes` is a lane's largest array and the sum of all. The batch has equal `shares`."""
    if (wishes.batch_size or shares) % shares or wishes.most_lanes < shares:
        raise InputError(
            f"The mesh divides the lanes into {shares} shares, so batch_size must be a multiple "
            f"of {shares}, and max_executions at least {shares}."
        )
    largest, total = lane_bytes
    usual = _usual_batch(total + 8 * code_bytes, param_bytes, strategy.is_guided)
    wanted = wishes.batch_size or usual * shares
    share = int(min(wanted, wishes.most_lanes)) // shares
    share = share if wishes.batch_size else max(share >> wishes.halvings, 1)
    usual = _power_of_two_below(min(_CORPUS_BYTES, device_memory() / 16) / code_bytes, 16, 1024)
    corpus = strategy.corpus_size or max(usual >> wishes.halvings, 16)
    kept = corpus * bool(strategy.coverage)
    own_seeds = seeds / shares if seeds > share * shares else seeds
    needs = {
        f"batch_size={share * shares}": (largest + 2 * code_bytes + 64)
        * (share if wishes.batch_size else 1),
        f"corpus_size={corpus}": kept * (code_bytes + 20),
        f"{seeds} seeds with per_seed={wishes.per_seed}": own_seeds
        * code_bytes
        * (2 + (wishes.per_seed or 1)),
    }
    _require_memory(needs)
    can_shrink = (share > 1 and not wishes.batch_size) or (kept > 16 and not strategy.corpus_size)
    return Sizes(share * shares, corpus, can_shrink)


def _usual_batch(lane_bytes: int, param_bytes: int, guided: bool) -> int:
    """For one device. Guided search wants many steps of few lanes; the others, the best rate."""
    lane_bytes *= 3 if guided else 1
    if jax.default_backend() == "cpu":
        room = max(128 << 20, 2 * param_bytes)  # Each step reads all the parameters once.
        return _power_of_two_below(room / lane_bytes, 8, 64 if guided else 1024)
    return _power_of_two_below(device_memory() / 2 / lane_bytes, 8, 1024 if guided else 1 << 20)


def _require_memory(needs: dict[str, float]) -> None:
    """`needs` maps an option, as `name=value`, to the least memory that it takes on a device."""
    available = device_memory()
    if sum(needs.values()) > available:
        worst = max(needs, key=lambda option: needs[option])
        raise InputError(
            f"{worst} needs at least {needs[worst] / 2**30:,.1f} GiB of memory, and the device has "
            f"{available / 2**30:,.1f} GiB in all. Make it smaller, or leave it at its default."
        )

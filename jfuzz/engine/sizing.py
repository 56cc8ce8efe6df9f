"""Batch and corpus sizes, from the device and the function's size and never from a timing."""

from __future__ import annotations

import math
import os

import jax

from jfuzz.types import InputError

_CORPUS_BYTES = 256 << 20


def _power_of_two_below(limit: float, least: int, most: int) -> int:
    return min(max(2 ** int(math.log2(max(limit, 1))), least), most)


def device_memory() -> float:
    stats = jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return float(stats["bytes_limit"])
    if hasattr(os, "sysconf"):
        return float(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return math.inf


def batch_size(lane_bytes: int, guided: bool) -> int:
    """Guided search wants many steps of few lanes; the others, whatever runs fastest."""
    if jax.default_backend() == "cpu":
        return _power_of_two_below((128 << 20) / lane_bytes, 8, 64 if guided else 1024)
    return _power_of_two_below(device_memory() / 16 / lane_bytes, 8, 1024 if guided else 16384)


def corpus_size(code_bytes: int) -> int:
    return _power_of_two_below(_CORPUS_BYTES / code_bytes, 64, 1024)


def require_memory(needs: dict[str, float]) -> None:
    """`needs` maps an option, as `name=value`, to the least memory that it takes."""
    available = device_memory()
    if sum(needs.values()) > available:
        worst = max(needs, key=lambda option: needs[option])
        raise InputError(
            f"{worst} needs at least {needs[worst] / 2**30:,.1f} GiB of memory, and the device has "
            f"{available / 2**30:,.1f} GiB in all. Make it smaller, or leave it at its default."
        )

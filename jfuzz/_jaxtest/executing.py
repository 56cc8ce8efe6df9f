"""Ways to call a program, and what it means for two of them to differ."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jfuzz._core.types import PyTree

Arrays = list[np.ndarray]


@dataclasses.dataclass(frozen=True)
class Mismatch:
    lane: int
    got: float
    want: float
    tolerance: float
    output: int = 0
    index: tuple[int, ...] = ()
    tangents: Sequence[np.ndarray] = ()  # For derivatives, which are compared as ct · J · t.
    cotangents: Sequence[np.ndarray] = ()


def call(fn: Callable[..., PyTree], args: Sequence[Any], backend: str) -> Arrays:
    results = fn(*jax.device_put(args, jax.devices(backend)[0]))
    return [np.asarray(y) for y in jax.tree.leaves(results)]


def op_by_op(fn: Callable[..., PyTree], example: Arrays) -> Arrays:
    with jax.disable_jit():
        return [np.asarray(y) for y in fn(*map(jax.device_put, example))]

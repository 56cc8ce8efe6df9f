"""Trades run time for compile time on the CPU, where compiling takes most of a short search."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

_OLD_EMITTERS = {"xla_cpu_use_fusion_emitters": False}
HASTY = {"xla_backend_optimization_level": 0, **_OLD_EMITTERS}
BRISK = _OLD_EMITTERS
UNFUSED = {**HASTY, "xla_disable_hlo_passes": "fusion"}


@functools.cache
def _exists(option: str, value: Any) -> bool:
    try:
        jax.jit(lambda x: x).lower(np.int32(0)).compile({option: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


def usable(options: dict[str, Any]) -> dict[str, Any]:
    """The options that this version of XLA has. Other back ends get none."""
    if jax.default_backend() != "cpu":
        return {}
    return {name: value for name, value in options.items() if _exists(name, value)}


def jit(fn: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    return jax.jit(fn, compiler_options=usable(options) or None)

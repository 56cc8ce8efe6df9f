"""The one cache of executables, and options that trade their run time for compile time.

A function is traced every time, and its executable is looked up by what it computes. So an edited
function or closure never gets an old answer, and an unchanged one is never compiled twice.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import cachetools
import jax
import numpy as np

from jfuzz._core.clock import compiling_time
from jfuzz._core.fingerprints import Fingerprint
from jfuzz._core.types import Array, PyTree, is_traced

Options = Mapping[str, Any]  # JAX declares strings and bools, but takes integers too.

USUAL: Options = {}
# The others are for the CPU, where compiling takes most of a short search.
BRISK: Options = {"xla_cpu_use_fusion_emitters": False}
HASTY: Options = {**BRISK, "xla_backend_optimization_level": 0}
UNFUSED: Options = {**HASTY, "xla_disable_hlo_passes": "fusion"}

_CACHE_BYTES = 256 << 20
_EXECUTABLE_BYTES = 4 << 20  # A generous charge for code, so that 64 small programs fill the cache.


class _Entry(NamedTuple):
    executable: jax.stages.Compiled
    size: int


_cache: cachetools.LRUCache[Hashable, _Entry] = cachetools.LRUCache(
    _CACHE_BYTES, lambda entry: entry.size
)
_cache_lock = threading.Lock()


def default_device() -> jax.Device:
    """The one that `jax.default_device` has set, or else the first."""
    chosen = jax.config.values["jax_default_device"]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def on_cpu() -> bool:
    return default_device().platform == "cpu"


@functools.cache
def _exists(option: str, value: Any) -> bool:
    try:
        jax.jit(lambda x: x).lower(np.int32(0)).compile({option: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


def usable(options: Options) -> dict[str, Any]:
    """The options that this version of XLA has. Other back ends get none."""
    if not on_cpu():
        return {}
    return {name: value for name, value in options.items() if _exists(name, value)}


def _signature(args: PyTree) -> Hashable:
    """What an executable requires of its arguments."""
    leaves, structure = jax.tree.flatten(args)
    return structure, *map(jax.typeof, leaves), *map(_place, leaves)


def _place(leaf: Array) -> jax.sharding.Sharding | None:
    return getattr(leaf, "sharding", None) if getattr(leaf, "committed", True) else None


class Jitted:
    """Like `jax.jit(fn)`, but it shares its executables with every equal program."""

    def __init__(self, fn: Callable[..., PyTree], options: Options, donates: bool) -> None:
        self._fn, self._options, self._donates = fn, options, donates
        self.forget()

    def __call__(self, *args: PyTree) -> PyTree:
        return self._jitted(*args) if is_traced(args) else self.executable(*args)(*args)

    def executable(self, *args: PyTree) -> Callable[..., PyTree]:
        """For arguments like these. Calling it saves a hot loop the look-up."""
        signature = _signature(args)
        if signature not in self._executables:
            with compiling_time():
                traced = self._jitted.trace(*args)
                if len(traced.jaxpr.in_avals) != len(jax.tree.leaves(args)):
                    return self._jitted  # It closes over a Ref, or values of the caller's trace.
                self._executables[signature] = self._look_up(traced, signature)
        return self._executables[signature]

    def forget(self) -> None:
        """Traces the function again at its next call."""
        fn = self._fn
        # A new function object, since JAX would answer for an old one from its cache of traces.
        self._jitted = jax.jit(lambda *args: fn(*args), donate_argnums=[0] * self._donates)
        self._executables: dict[Hashable, jax.stages.Compiled] = {}

    def _look_up(self, traced: jax.stages.Traced, signature: Hashable) -> jax.stages.Compiled:
        program, options = Fingerprint(traced.jaxpr), usable(self._options)
        settings = repr(jax.config.values), jax.sharding.get_abstract_mesh()
        results = jax.tree.structure(traced.out_info)
        key = program.key, signature, results, settings, self._donates, *options.items()
        with _cache_lock:
            entry = _cache.get(key)
        if entry is None:
            size = _EXECUTABLE_BYTES + program.constant_bytes
            entry = _Entry(traced.lower().compile(options), size)
            if size <= _CACHE_BYTES:
                with _cache_lock:
                    _cache[key] = entry
        return entry.executable


def jit(fn: Callable[..., PyTree], options: Options = USUAL, *, donates: bool = False) -> Jitted:
    """With `donates`, the first argument's buffers are reused for the results."""
    return Jitted(fn, options, donates)

"""The one cache of executables, and options that trade their run time for compile time.

A function is traced every time, and its executable is looked up by what it computes. So an edited
function or closure never gets an old answer, and an unchanged one is never compiled twice.
"""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ClassVar, NamedTuple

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
# Mutation is all arithmetic, which the widest vectors speed up by a quarter.
MUTATING: Options = {**BRISK, "xla_cpu_prefer_vector_width": 512}
# XLA hands a batch's sums to a library, which adds in another order than it does for one example.
OWN_SUMS: Options = {"xla_cpu_experimental_ynn_fusion_type": ""}
# Not HASTY: without fusion, the older emitters lose a transpose that a reshape follows.
UNFUSED: Options = {"xla_backend_optimization_level": 0, "xla_disable_hlo_passes": "fusion"}

# Each part of a parallel compilation has a fixed cost, and keeps other compilations waiting.
_IN_ONE_PART: Options = {"xla_cpu_parallel_codegen_split_count": 1}
_WORTH_DIVIDING = 2000  # Operations.

_WARMING_SECONDS = 0.2  # Of running unoptimised. Optimising a small program takes about as long.
_CACHE_BYTES = 256 << 20
_EXECUTABLE_BYTES = 4 << 20  # A generous charge for code, so that 64 small programs fill the cache.


class _Entry(NamedTuple):
    executable: Future[jax.stages.Compiled]
    size: int


_cache: cachetools.LRUCache[Hashable, _Entry] = cachetools.LRUCache(
    _CACHE_BYTES, lambda entry: entry.size
)
_cache_lock = threading.Lock()
_background = ThreadPoolExecutor(2, "jfuzz compiler")


def default_device() -> jax.Device:
    """The one that `jax.default_device` has set, or else the first."""
    chosen = jax.config.values["jax_default_device"]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def on_cpu() -> bool:
    return default_device().platform == "cpu"


@functools.cache
def _exists(option: str, value: object) -> bool:
    try:
        _nothing().compile({option: value})  # type: ignore[dict-item]
    except jax.errors.JaxRuntimeError:
        return False
    return True


@functools.cache
def _nothing() -> jax.stages.Lowered:
    return jax.jit(lambda x: x).lower(np.int32(0))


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


class _Program:
    """A function as traced for one signature."""

    def __init__(self, traced: jax.stages.Traced, context: Hashable) -> None:
        self._traced, fingerprint = traced, Fingerprint(traced.jaxpr)
        self._key = fingerprint.key, jax.tree.structure(traced.out_info), context
        self._size = _EXECUTABLE_BYTES + fingerprint.constant_bytes
        self._parts = _IN_ONE_PART if fingerprint.operations < _WORTH_DIVIDING else {}
        self._executables: dict[Hashable, Future[jax.stages.Compiled]] = {}

    @functools.cached_property
    def _lowered(self) -> jax.stages.Lowered:
        lowered = self._traced.lower()
        if self._size <= _CACHE_BYTES:
            _copy_constants(lowered)
        return lowered

    def compiled(self, options: Options, in_background: bool) -> Future[jax.stages.Compiled]:
        own = tuple(options.items())
        if own not in self._executables:
            self._executables[own] = self._look_up(
                usable({**options, **self._parts}), in_background
            )
        return self._executables[own]

    def _look_up(self, options: dict[str, Any], in_background: bool) -> Future[jax.stages.Compiled]:
        key = self._key, *options.items()
        with _cache_lock:
            entry = _cache.get(key)
        if entry and not (entry.executable.done() and entry.executable.exception()):
            return entry.executable
        if in_background:
            executable = _background.submit(self._lowered.compile, options)
        else:
            executable = Future()
            executable.set_result(self._lowered.compile(options))
        if self._size <= _CACHE_BYTES:
            with _cache_lock:
                _cache[key] = _Entry(executable, self._size)
        return executable


def _copy_constants(lowered: jax.stages.Lowered) -> None:
    """From JAX 0.12, an executable reads large constants from the closure's own buffers.

    Their owner may change or donate those, and JAX has no public way to replace them all.
    """
    if constants := getattr(lowered._lowering, "const_args", None):
        lowered._lowering.const_args = [
            jax.device_put(a, may_alias=False) if isinstance(a, jax.Array) else np.array(a)
            for a in constants
        ]


class Jitted:
    """Like `jax.jit(fn)`, but it shares its executables with every equal program."""

    def __init__(self, fn: Callable[..., PyTree], options: Options, donates: bool) -> None:
        self._fn, self.options, self._donates = fn, options, donates
        self.forget()

    def forget(self) -> None:
        """Traces the function again at its next call."""
        fn = self._fn
        # A new function object, since JAX would answer for an old one from its cache of traces.
        self._jitted = jax.jit(lambda *args: fn(*args), donate_argnums=[0] * self._donates)
        self._programs: dict[Hashable, _Program] = {}

    def __call__(self, *args: PyTree) -> PyTree:
        return self._jitted(*args) if is_traced(args) else self.executable(*args)(*args)

    def executable(self, *args: PyTree) -> Callable[..., PyTree]:
        """For arguments like these. Calling it saves a hot loop the look-up."""
        with compiling_time():
            program = self._program(args)
            return program.compiled(self.options, False).result() if program else self._jitted

    def prepare(self, options: Options, *args: PyTree) -> None:
        """Starts compiling in another thread, for when `options` are to change."""
        with compiling_time():
            if program := self._program(args):
                program.compiled(options, True)

    def _program(self, args: tuple[PyTree, ...]) -> _Program | None:
        """None if the function closes over a Ref, or over values of the caller's trace."""
        signature = _signature(args)
        if signature not in self._programs:
            traced = self._jitted.trace(*args)
            if len(traced.jaxpr.in_avals) != len(jax.tree.leaves(args)):
                return None
            settings = repr(jax.config.values), jax.sharding.get_abstract_mesh()
            self._programs[signature] = _Program(traced, (signature, settings, self._donates))
        return self._programs[signature]


class Warming(Jitted):
    """Starts unoptimised, and is optimised in the background once it has run for long enough."""

    def __init__(self, fn: Callable[..., PyTree]) -> None:
        super().__init__(fn, {**HASTY, **OWN_SUMS}, donates=False)
        self._executables: dict[_Program, _WarmingExecutable] = {}

    def executable(self, *args: PyTree) -> Callable[..., PyTree]:
        with compiling_time():
            if not (program := self._program(args)):
                return self._jitted
            if program not in self._executables:
                self._executables[program] = _WarmingExecutable(program, self.options)
            return self._executables[program]


class _WarmingExecutable:
    # One at a time, since Python waits for the whole queue when it exits.
    _latest: ClassVar[Future[jax.stages.Compiled] | None] = None

    def __init__(self, program: _Program, options: Options) -> None:
        self._program, self._hasty = program, program.compiled(options, False).result()
        self._seconds_left = _WARMING_SECONDS
        self._optimised: Future[jax.stages.Compiled] | None = None

    def __call__(self, *args: PyTree) -> PyTree:
        if self._optimised and self._optimised.done():
            return self._optimised.result()(*args)
        started, latest = time.perf_counter(), _WarmingExecutable._latest
        results = jax.block_until_ready(self._hasty(*args))
        self._seconds_left -= time.perf_counter() - started
        if self._seconds_left < 0 and not self._optimised and (not latest or latest.done()):
            self._optimised = _WarmingExecutable._latest = self._program.compiled(BRISK, True)
        return results


def jit(fn: Callable[..., PyTree], options: Options = USUAL, *, donates: bool = False) -> Jitted:
    """With `donates`, the first argument's buffers are reused for the results."""
    return Jitted(fn, options, donates)

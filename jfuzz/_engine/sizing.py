"""How many lanes run, and where. It follows from the device and the shapes, never from a timing.

On a CPU, a search starts on the host with few lanes, since the first findings take steps more than
inputs. It widens as it goes on. Once the host has worked for as long as compiling would take, it is
fused: its three parts become one program. On an accelerator it is fused from the start.
"""

from __future__ import annotations

import contextlib
import math
import os
import pathlib
from typing import NamedTuple

from jfuzz._core import compiling
from jfuzz._core.codes import Layout
from jfuzz._core.types import InputError
from jfuzz._engine.probe import Probe
from jfuzz._engine.strategy import Strategy
from jfuzz._jaxpr.analyses.survey import is_solver

DEFAULT_SHARE = 0.6  # Of the device's memory, the most that default sizes may take.
_CORPUS_BYTES, _CORPUS_SIZES = 256 << 20, (16, 1024)
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"

_FEWEST_LANES = 8
# The most lanes at first and in a long search, for guided search and for the others.
_CPU_LANES = {True: (64, 512), False: (1024, 1024)}
_ACCELERATOR_LANES = {True: (1 << 10, 1 << 16), False: (1 << 12, 1 << 20)}
_HOST_LANES = 1024  # More would leave the CPU's caches.
_CPU_BATCH_BYTES = 128 << 20
_STEPS_PER_WIDTH = 16  # The lanes double once the executions reach this many steps of the double.
_FEWEST_STEPS = 64  # That make a width worth compiling for.
_LONG_SEARCH = 1 << 18  # Executions. The default budget never compiles a second fused step.
# For each worker of a host function, batched or not: the first lanes and the most. Few lanes learn
# the most from each call, and more share the fixed cost of a step.
_CALLED_LANES, _CALLED_CHUNK = {False: (2, 16), True: (4, 32)}, 16

# Work is counted in elements written, as in `Cost`.
_GRADIENT_COST = 3  # Of a run with margins and a gradient, in plain runs.
_HOST_WORK_PER_LANE, _HOST_WORK_PER_ELEMENT = 2000, 40
_WIDE_ENOUGH = 1 << 24  # The work of a step that is long beside its fixed cost.
_FUSING_WORK = {True: 1 << 34, False: 1 << 30}  # Of compiling a whole step, guided or not.
_DOMINANT = 20  # If the function costs so many times what the host does, fusing gains nothing.
_CHEAP_WORK = 1 << 12  # Of a lane whose batch costs less than the call that runs it.

# Unoptimised code takes a fifth of the time to compile and five times as long to run, and most
# faults are found before that evens out. Optimising a long program takes minutes.
_HASTY_EXECUTIONS = {False: 1 << 11, True: 1 << 16}
_LONG_PROGRAM = 1000  # Operations.
_HASTY_WORK = 1 << 25  # In one call. Beyond it, a few steps cost more than optimising does.
_SMALL_SOLVER_BYTES = 1 << 14  # A solver's work is a guess, and far too high for a small problem.


class Wishes(NamedTuple):
    """What the caller asks of the sizes."""

    batch_size: int | None = None
    per_seed: int | None = None
    most_lanes: float = math.inf
    executions: float | None = None  # Of a search that runs once, and so must start quickly.
    is_pure: bool = False  # As a `Fuzzer` is, which is fused from the start.
    is_brief: bool = False  # Whether it will end before optimised code has paid for itself.


class Sizes(NamedTuple):
    """Numbers of lanes, unless noted."""

    chunk: int  # In one call of `execute` from the host.
    first: int
    widest_on_host: int
    last: int  # Fused, in a long search.
    last_from: float  # Executions.
    corpus: int  # Entries.
    shares: int = 1  # Of a mesh.
    is_default: bool = True
    starts_fused: bool = False
    hasty_until: float = 0  # Executions, for which `execute` is compiled without optimisation.

    def stage(self, executions: int) -> tuple[int, bool, float]:
        """The lanes after so many executions, whether they are fused, and until when."""
        if executions >= self.last_from:
            return self.last, True, math.inf
        lanes = self.first
        while lanes < self.widest_on_host and not self.starts_fused:
            if executions < (widens_at := 2 * lanes * _STEPS_PER_WIDTH):
                return lanes, False, min(widens_at, self.last_from)
            lanes *= 2
        return lanes, self.starts_fused, self.last_from

    def at_most(self, lanes: float) -> Sizes:
        most = max(int(min(lanes, self.last + self.chunk + self.widest_on_host)), 1)
        shared = max(most // self.shares, 1) * self.shares
        first = min(self.first, shared)
        return self._replace(
            chunk=min(self.chunk, most),
            first=first,
            widest_on_host=first * _power_of_two_below(min(self.widest_on_host, most) / first),
            last=min(self.last, shared),
        )


def _power_of_two_below(limit: float, least: int = 1, most: float = math.inf) -> int:
    return int(min(max(2 ** int(math.log2(max(limit, 1))), least), most))


def device_memory() -> float:
    stats = compiling.default_device().memory_stats()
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


def sizes(
    wishes: Wishes, strategy: Strategy, probe: Probe, layout: Layout, seeds: int, shares: int | None
) -> Sizes:
    """`shares` is None without a mesh."""
    parts, most = shares or 1, min(wishes.most_lanes, wishes.executions or math.inf)
    if (wishes.batch_size or parts) % parts or most < parts:
        raise InputError(
            f"The mesh divides the lanes into {parts} shares, so batch_size must be a multiple "
            f"of {parts}, and max_executions at least {parts}."
        )
    needs_jax = bool(shares or strategy.needs_jax or wishes.is_pure) or not compiling.on_cpu()
    usual = _usual_sizes(wishes, strategy, probe, layout, seeds, needs_jax)
    if lanes := wishes.batch_size:
        fits_host = lanes <= _HOST_LANES
        usual = usual._replace(first=lanes, widest_on_host=lanes, last=lanes, is_default=False)
        usual = usual._replace(
            chunk=lanes if fits_host and not shares else usual.chunk,
            starts_fused=needs_jax or not fits_host,
        )
    else:
        usual = usual._replace(first=usual.first * parts, last=usual.last * parts)
    usual = usual._replace(shares=parts).at_most(most)
    may_hurry = wishes.is_brief or (wishes.executions and strategy.is_guided)
    if may_hurry and not (usual.starts_fused or strategy.needs_last_bits):
        until = _hasty_executions(probe, usual.chunk)
        usual = usual._replace(hasty_until=math.inf if until and wishes.is_brief else until)

    share = usual.first // parts if wishes.batch_size else 1
    own_seeds = seeds / parts if seeds > usual.first else seeds
    per_lane = probe.cost.largest_bytes + 2 * layout.nbytes + 64
    per_seed = layout.nbytes * (2 + (wishes.per_seed or 1))
    per_entry = layout.nbytes + 20 if strategy.coverage else 0
    _require_memory(
        {
            f"batch_size={usual.first}": share * per_lane,
            f"corpus_size={usual.corpus}": usual.corpus * per_entry,
            f"{seeds} seeds with per_seed={wishes.per_seed}": own_seeds * per_seed,
        }
    )
    return usual


def _usual_sizes(
    wishes: Wishes, strategy: Strategy, probe: Probe, layout: Layout, seeds: int, starts_fused: bool
) -> Sizes:
    """For one device."""
    guided, on_cpu, cost = strategy.is_guided, compiling.on_cpu(), probe.cost
    factor = _GRADIENT_COST if guided else 1
    lane_bytes, work = factor * (cost.total_bytes + 8 * layout.nbytes), factor * cost.work
    # Each step reads all the parameters once, so a CPU's batch may be as large as they are.
    room = max(_CPU_BATCH_BYTES, 2 * probe.param_bytes) if on_cpu else device_memory() / 2
    limits = (_CPU_LANES if on_cpu else _ACCELERATOR_LANES)[guided]
    first, last = (_power_of_two_below(room / lane_bytes, _FEWEST_LANES, most) for most in limits)
    chunk, corpus = min(first, _CPU_LANES[guided][0]), _corpus(strategy, layout)
    if starts_fused:
        if guided:  # A small budget must still have steps in it.
            steps_allow = min((wishes.executions or math.inf) / _FEWEST_STEPS, first)
            first = _power_of_two_below(steps_allow, chunk)
        last_from = max(_FEWEST_STEPS * last, _LONG_SEARCH)
        return Sizes(chunk, first, first, last, last_from, corpus, starts_fused=True)

    host_work = _HOST_WORK_PER_LANE + _HOST_WORK_PER_ELEMENT * layout.size
    # Lanes cost no steps while each has a seed of its own to break.
    worth = max(_WIDE_ENOUGH / (host_work + work), seeds if wishes.per_seed else 0)
    widest = _power_of_two_below(min(worth, room / lane_bytes), first, _HOST_LANES)
    fuses_at = _power_of_two_below(_FUSING_WORK[guided] / host_work)
    is_dominant = work > _DOMINANT * host_work
    return Sizes(chunk, first, widest, last, math.inf if is_dominant else fuses_at, corpus)


def _hasty_executions(probe: Probe, lanes: int) -> int:
    nodes = list(probe.program.walk())
    if _GRADIENT_COST * probe.cost.work * lanes < _HASTY_WORK:
        return _HASTY_EXECUTIONS[len(nodes) > _LONG_PROGRAM]
    is_small_solver = probe.cost.largest_bytes < _SMALL_SOLVER_BYTES and any(map(is_solver, nodes))
    return _HASTY_EXECUTIONS[False] if is_small_solver else 0


def _corpus(strategy: Strategy, layout: Layout) -> int:
    room = min(_CORPUS_BYTES, device_memory() / 16)
    return strategy.corpus_size or _power_of_two_below(room / layout.nbytes, *_CORPUS_SIZES)


def for_calls(
    wishes: Wishes, strategy: Strategy, layout: Layout, workers: int, batched: bool
) -> Sizes:
    """For a host function, which is never fused."""
    first, widest = (lanes * max(workers, 1) for lanes in _CALLED_LANES[batched])
    first, widest = wishes.batch_size or first, wishes.batch_size or widest
    chunk, corpus = min(widest, _CALLED_CHUNK), _corpus(strategy, layout)
    called = Sizes(chunk, first, widest, widest, math.inf, corpus, is_default=False)
    return called.at_most(wishes.executions or math.inf)


def is_cheap(probe: Probe) -> bool:
    return _GRADIENT_COST * probe.cost.work <= _CHEAP_WORK and not probe.unbatchable


def _require_memory(needs: dict[str, float]) -> None:
    """`needs` maps an option, as `name=value`, to the least memory that it takes on a device."""
    available = device_memory()
    if sum(needs.values()) > available:
        worst = max(needs, key=lambda option: needs[option])
        raise InputError(
            f"{worst} needs at least {needs[worst] / 2**30:,.1f} GiB of memory, and the device has "
            f"{available / 2**30:,.1f} GiB in all. Make it smaller, or leave it at its default."
        )

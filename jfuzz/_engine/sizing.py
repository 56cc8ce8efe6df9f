"""How many lanes run, and where. It follows from the device and the shapes, never from a timing.

A search starts on the host with few lanes, since the first findings take steps more than inputs.
It widens as it goes on. Once it has run for about as long as compiling would take, it is fused:
its three parts become one program on the device.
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
_FIRST_GUIDED_LANES = 64
_HOST_LANES, _WIDEST_GUIDED = 1024, 2048  # More would leave the CPU's caches.
_CPU_BATCH_BYTES = 128 << 20
# Fused, on a CPU and on an accelerator: the most lanes at first, and once the search is long.
_GUIDED_LANES = {True: (512, 512), False: (1 << 10, 1 << 16)}
_OTHER_LANES = {True: (_HOST_LANES, _HOST_LANES), False: (1 << 12, 1 << 20)}
_STEPS_TO_FILL = 64  # Of the full width, that the executions must equal. It compiles again.
_STEPS_PER_WIDTH = 16  # The lanes double once the executions reach this many steps of the double.
# For each worker of a host function, batched or not: the first lanes and the most. Few lanes learn
# the most from each call, and more share the fixed cost of a step.
_CALLED_LANES, _CALLED_CHUNK = {False: (2, 16), True: (4, 32)}, 16

# Work is counted in elements written, as in `Cost`.
_GRADIENT_COST = 3  # Of a run with margins and a gradient, in plain runs.
_HOST_WORK_PER_LANE, _HOST_WORK_PER_ELEMENT = 2000, 40
_WIDE_ENOUGH = 1 << 23  # The work of a step that is as long again as its fixed cost.
_WIDER_FOR_TASKS = 8
_CALL_WORK = 1 << 19  # Calling `execute` costs as much, so a batch below it may as well be padded.
_CHEAP_CALL_LANES = 128
_SMALL_CODE = 256  # Elements. The host is quick with these, and the default budget never fuses.
_SMALL_CODE_EXECUTIONS = 1 << 18
_HOST_ELEMENTS = {True: 1 << 24, False: 1 << 22}  # Before larger codes fuse, guided or not.
_FEWEST_HOST_STEPS = 4  # Fewer aren't worth a stage of their own.
# If the function costs so many times what the host does, fusing gains little, and then nothing.
_COSTLY, _DOMINANT = 3, 20

# Unoptimised code takes a quarter of the time to compile and three times as long to run, and most
# faults are found before that evens out. Optimising a long program takes minutes.
_HASTY_EXECUTIONS = {False: 1 << 12, True: 1 << 16}
_LONG_PROGRAM = 1000  # Operations.
_HASTY_WORK = 1 << 25  # In one call. Beyond it, a few steps cost more than optimising does.
# A solver's work is a guess at its nested loops, and far too high for a small problem.
_SMALL_SOLVER_BYTES, _HASTY_SOLVER_EXECUTIONS = 1 << 14, 1 << 11


class Wishes(NamedTuple):
    """What the caller asks of the sizes."""

    batch_size: int | None = None
    per_seed: int | None = None
    most_lanes: float = math.inf
    runs_once: bool = False  # As `run` does, so that a slow start-up can't be earned back.
    is_pure: bool = False  # As a `Fuzzer` is, which is fused from the start.


class Sizes(NamedTuple):
    """Numbers of lanes, unless noted."""

    chunk: int  # In one call of `execute` from the host.
    first: int
    widest_on_host: int
    fused: int
    full: int  # Fused, once the search is long enough to fill the device.
    fuses_at: float  # Executions.
    corpus: int  # Entries.
    shares: int  # Of a mesh.
    is_default: bool
    hasty_until: int = 0  # Executions, for which `execute` is compiled without optimisation.

    def stage(self, executions: int) -> tuple[int, bool, float]:
        """The lanes after so many executions, whether they are fused, and until when."""
        if executions >= self.fuses_at:
            fills_at = max(_STEPS_TO_FILL * self.full, _SMALL_CODE_EXECUTIONS)
            is_full = executions >= fills_at
            return (self.full, True, math.inf) if is_full else (self.fused, True, fills_at)
        lanes = self.first
        while lanes < self.widest_on_host and executions >= 2 * lanes * _STEPS_PER_WIDTH:
            lanes *= 2
        widens_at = 2 * lanes * _STEPS_PER_WIDTH if lanes < self.widest_on_host else math.inf
        return lanes, False, min(widens_at, self.fuses_at)

    def at_most(self, lanes: float) -> Sizes:
        most = max(int(min(lanes, self.full + self.chunk + self.widest_on_host)), 1)
        shared = max(most // self.shares, 1) * self.shares
        first = min(self.first, shared)
        return self._replace(
            chunk=min(self.chunk, most),
            first=first,
            widest_on_host=first * _power_of_two_below(min(self.widest_on_host, most) / first),
            fused=min(self.fused, shared),
            full=min(self.full, shared),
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
    parts = shares or 1
    if (wishes.batch_size or parts) % parts or wishes.most_lanes < parts:
        raise InputError(
            f"The mesh divides the lanes into {parts} shares, so batch_size must be a multiple "
            f"of {parts}, and max_executions at least {parts}."
        )
    usual = _usual_sizes(strategy, probe, layout, seeds if wishes.per_seed else 0)
    if lanes := wishes.batch_size:
        chunk = lanes if lanes <= _HOST_LANES and not shares else usual.chunk
        fuses_at = usual.fuses_at if lanes <= _HOST_LANES else 0
        usual = Sizes(chunk, lanes, lanes, lanes, lanes, fuses_at, usual.corpus, parts, False)
    else:
        shared = {name: getattr(usual, name) * parts for name in ("first", "fused", "full")}
        usual = usual._replace(shares=parts, **shared)
    if shares or strategy.needs_jax or wishes.is_pure:
        usual = usual._replace(fuses_at=0, fused=usual.first if compiling.on_cpu() else usual.fused)
    usual = usual.at_most(wishes.most_lanes)
    is_light = _GRADIENT_COST * probe.cost.work * usual.chunk < _HASTY_WORK
    is_small_solver = probe.cost.largest_bytes < _SMALL_SOLVER_BYTES and any(
        map(is_solver, probe.program.walk())
    )
    if (
        wishes.runs_once
        and strategy.is_guided
        and (is_light or is_small_solver)
        and not strategy.needs_last_bits
        and usual.fuses_at
        and compiling.on_cpu()
    ):
        is_long = sum(1 for _ in probe.program.walk()) > _LONG_PROGRAM
        until = _HASTY_EXECUTIONS[is_long] if is_light else _HASTY_SOLVER_EXECUTIONS
        usual = usual._replace(hasty_until=until)

    share = usual.first // parts if wishes.batch_size else 1
    own_seeds = seeds / parts if seeds > usual.first else seeds
    per_lane = probe.cost.largest_bytes + 2 * layout.nbytes + 64
    per_seed = layout.nbytes * (2 + (wishes.per_seed or 1))
    _require_memory(
        {
            f"batch_size={usual.first}": share * per_lane,
            f"corpus_size={usual.corpus}": usual.corpus
            * bool(strategy.coverage)
            * (layout.nbytes + 20),
            f"{seeds} seeds with per_seed={wishes.per_seed}": own_seeds * per_seed,
        }
    )
    return usual


def _usual_sizes(strategy: Strategy, probe: Probe, layout: Layout, tasks: int) -> Sizes:
    """For one device. Lanes cost no steps while there are as many `tasks`: seeds to break."""
    guided, on_cpu, cost = strategy.is_guided, compiling.on_cpu(), probe.cost
    factor = _GRADIENT_COST if guided else 1
    lane_bytes, work = factor * (cost.total_bytes + 8 * layout.nbytes), factor * cost.work
    # Each step reads all the parameters once, so a CPU's batch may be as large as they are.
    room = max(_CPU_BATCH_BYTES, 2 * probe.param_bytes) if on_cpu else device_memory() / 2
    limits = (_GUIDED_LANES if guided else _OTHER_LANES)[on_cpu]
    fused, full = (_power_of_two_below(room / lane_bytes, _FEWEST_LANES, most) for most in limits)
    first = min(fused, _FIRST_GUIDED_LANES if guided else _HOST_LANES)

    host_work = _HOST_WORK_PER_LANE + _HOST_WORK_PER_ELEMENT * layout.size
    worth = _WIDE_ENOUGH / (host_work + work * on_cpu)
    worth = max(worth, min(tasks, _WIDER_FOR_TASKS * worth))
    widest = _power_of_two_below(
        min(worth, room / lane_bytes), first, _WIDEST_GUIDED if guided else first
    )
    chunk = max(first, min(widest, _CHEAP_CALL_LANES)) if is_cheap(probe) else first

    fuses_at: float = _SMALL_CODE_EXECUTIONS
    if layout.size > _SMALL_CODE and not (on_cpu and work > _COSTLY * host_work):
        fuses_at = _power_of_two_below(_HOST_ELEMENTS[guided] / layout.size)
    if on_cpu and work > _DOMINANT * host_work:
        fuses_at = math.inf
    elif fuses_at < _FEWEST_HOST_STEPS * first:
        fuses_at = 0
    return Sizes(chunk, first, widest, fused, full, fuses_at, _corpus(strategy, layout), 1, True)


def _corpus(strategy: Strategy, layout: Layout) -> int:
    room = min(_CORPUS_BYTES, device_memory() / 16)
    return strategy.corpus_size or _power_of_two_below(room / layout.nbytes, *_CORPUS_SIZES)


def for_calls(
    wishes: Wishes, strategy: Strategy, layout: Layout, workers: int, batched: bool
) -> Sizes:
    """For a host function, which is never fused."""
    first, widest = (lanes * max(workers, 1) for lanes in _CALLED_LANES[batched])
    first, widest = wishes.batch_size or first, wishes.batch_size or widest
    lanes = min(widest, _CALLED_CHUNK), first, widest, widest, widest
    return Sizes(*lanes, math.inf, _corpus(strategy, layout), 1, False).at_most(wishes.most_lanes)


def is_cheap(probe: Probe) -> bool:
    """Whether a batch of the function costs less than the call that runs it."""
    work = _GRADIENT_COST * probe.cost.work * _CHEAP_CALL_LANES
    return work <= _CALL_WORK and not probe.unbatchable


def _require_memory(needs: dict[str, float]) -> None:
    """`needs` maps an option, as `name=value`, to the least memory that it takes on a device."""
    available = device_memory()
    if sum(needs.values()) > available:
        worst = max(needs, key=lambda option: needs[option])
        raise InputError(
            f"{worst} needs at least {needs[worst] / 2**30:,.1f} GiB of memory, and the device has "
            f"{available / 2**30:,.1f} GiB in all. Make it smaller, or leave it at its default."
        )

"""`execute` for host functions: it decodes a batch, calls them, and judges what they answered.

The judging is an ordinary `Executor`, whose program is given the answers in place of params.
"""

from __future__ import annotations

import dataclasses
import functools
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jfuzz._campaign.compiled import CompiledEngine, in_chunks
from jfuzz._core import compiling, examples
from jfuzz._core.clock import compiling_time, is_stopping
from jfuzz._core.sharding import Placement
from jfuzz._core.types import Array, InputError, PyTree, Site, shapes_of, take
from jfuzz._engine import sizing
from jfuzz._engine.coverage import Coverage
from jfuzz._engine.engine import Engine
from jfuzz._engine.execute import Batch, Execute, Executor, Reading
from jfuzz._engine.guide import Guide
from jfuzz._engine.probe import Probe
from jfuzz._engine.state import State
from jfuzz._engine.strategy import Strategy
from jfuzz._findings import host_trials
from jfuzz._findings.host_trials import HostConfirmer, in_64_bits
from jfuzz._findings.moving import FixedParams
from jfuzz._frontends.host.calling import Stops
from jfuzz._frontends.host.function import HostFunction, needs_tracing
from jfuzz._frontends.host.outputs import numbers_of
from jfuzz._frontends.target import Target
from jfuzz.domains._space import Space
from jfuzz.objectives._base import Objective, Trial, Verdict
from jfuzz.objectives._properties import judged_margins
from jfuzz.objectives._runtime import takes_crashes


class _Row(NamedTuple):
    """What was answered for one input."""

    output: PyTree
    observed: list[PyTree]  # For each objective: its reference's output, or its called property's.
    fault: Site | None
    blamed: int  # The objective that the fault fails.


class HostedEngine(CompiledEngine):
    """Making one calls the function on the seeds, to learn the shapes of its output."""

    def __init__(
        self,
        motion: FixedParams,
        space: Space,
        strategy: Strategy,
        wishes: sizing.Wishes,
        seeds: PyTree,
        arrays: list[Array],
    ) -> None:
        self.asker = HostConfirmer(motion.target, motion.objectives)
        xs, self._called = [take(seeds, n) for n in range(examples.count(seeds))], set[int]()
        self._like = self._usual_row(arrays, xs)
        self._like_shapes = _shapes(self._like)
        like, is_guided = examples.one_example(seeds), strategy.is_guided
        with compiling_time(), in_64_bits():
            answers = shapes_of(jax.tree.leaves(self._like))
            target = Target.of(_first(motion.target.name), self._like, False)
            checks = [*map(self._on_answers, range(len(motion.objectives)), motion.objectives)]
            probe = _Answered(target, checks, answers, like, shapes_of(self._like[0]))
            guide = Guide(probe, space, answers, like, False, False, True) if is_guided else None
            _ = guide and guide.table  # It is traced on first use.
        called = motion.target.fn, *(check.reference for check in motion.objectives)
        hosts = [fn for fn in called if isinstance(fn, HostFunction)]
        measure = strategy.coverage and _without_layers(strategy.coverage, hosts[0])
        executor, workers = Executor(probe, space, measure, guide), max(f.workers for f in hosts)
        sizes = sizing.for_calls(wishes, strategy, space.layout, workers, motion.target.batched)
        super().__init__(Engine(executor, strategy, wishes.per_seed, Placement()), sizes, motion)
        self.is_dear, self.may_sweep = True, False

    def _usual_row(self, arrays: list[Array], xs: list[PyTree]) -> tuple[PyTree, list[PyTree]]:
        """The numbers of the first seed that has an answer."""
        checks, name = self.asker.objectives, self.asker.target.name
        rows = [row for row in self._rows(arrays, xs, host_trials.never) if row]
        sound = [(x, row) for x, row in zip(xs, rows) if not row.fault]
        if all(takes_crashes(check) for check in checks):
            return numbers_of(sound[0][1].output) if sound else None, [None] * len(checks)
        if not sound:
            faults = [f"{row.fault.chain[0].result} ({row.fault})" for row in rows if row.fault]
            raise InputError(
                f"No seed gives an output to judge. On the first, the call "
                f"{(faults or ['never returns'])[0]}. Check how {name} is called, or pass a seed "
                "that works. To search for such faults, pass objective=objectives.crashes()."
            )
        x, row = sound[0]
        self._called = {n for n in range(len(checks)) if self.asker.needs_host(n, x, row.output)}
        if any(not takes_crashes(c) for n, c in enumerate(checks) if n not in self._called):
            self.asker.numbers(row.output)
        for check in (check for check in checks if check.compares_with_seed):
            if len({_shapes(numbers_of(row.output)) for _, row in sound}) > 1:
                raise InputError(
                    f"{check.name} compares with the seed's output, but the seeds' outputs differ "
                    f"in shape or dtype. Make {name} return one, by padding."
                )
        return numbers_of(self._with_margins(x, row)[:2])

    def _on_answers(self, number: int, check: Objective) -> Objective:
        def sketch(target: Target, arrays: list[Array], x: PyTree, y: PyTree) -> PyTree:
            return target.params(arrays)[1][number]

        if takes_crashes(check):
            check = check.replaced(judge=lambda trial: Verdict(np.False_))
        elif number in self._called:
            check = check.replaced(judge=lambda trial: judged_margins(trial.observed))
        return check.replaced(sketch=sketch, reruns=False)

    def _rows(self, arrays: list[Array], xs: list[PyTree], stops: Stops) -> list[_Row | None]:
        asker, checks = self.asker, self.asker.objectives
        rows = [
            reply and _Row(reply.output, [None] * len(checks), reply.fault, asker.crashes)
            for reply in asker.replies(asker.target.fn, arrays, xs, stops)
        ]
        for number, check in enumerate(checks):
            if not check.reference:
                continue
            sound = [(n, row) for n, row in enumerate(rows) if row and not row.fault]
            replies = asker.replies(check.reference, arrays, [xs[n] for n, _ in sound], stops)
            for (n, row), reply in zip(sound, replies):
                row.observed[number] = reply and reply.output
                rows[n] = reply and row._replace(fault=reply.fault, blamed=number)
        return rows

    def _with_margins(self, x: PyTree, row: _Row) -> _Row:
        for number in self._called:
            row.observed[number] = host_trials.margins_of(
                self.asker.objectives[number], x, row.output
            )
        return row

    def on_host(self, arrays: list[Array], stops: Stops = host_trials.never) -> Execute:
        lanes = self.sizes.chunk

        def execute(fuel: Array, batch: Batch) -> Reading:
            *_, decoded = in_chunks(self.decode_lanes, lanes, batch)
            xs = [take(decoded, n) for n in range(examples.count(batch.code))]
            rows = self._rows(arrays, xs, stops)
            numbers = [
                numbers_of(self._with_margins(x, row)[:2]) if row and not row.fault else self._like
                for x, row in zip(xs, rows)
            ]
            is_odd = [_shapes(own) != self._like_shapes for own in numbers]
            leaves = [
                self._fitted(own) if odd else jax.tree.leaves(own)
                for own, odd in zip(numbers, is_odd)
            ]
            answers = [np.stack(column) for column in zip(*leaves)]
            with in_64_bits():
                judge = functools.partial(self.execute, [], fuel)
                reading = in_chunks(judge, lanes, batch._replace(answers=answers))
            return self._corrected(reading, batch, xs, rows, is_odd)

        return execute

    def _fitted(self, numbers: PyTree) -> list[np.ndarray]:
        """An output of other shapes, repeated or cut to the usual ones. It then only guides."""
        own, usual = jax.tree.leaves(numbers), jax.tree.leaves(self._like)
        own = own[: len(usual)] + usual[len(own) :]
        return [np.resize(a.real, like.shape).astype(like.dtype) for a, like in zip(own, usual)]

    def _corrected(
        self,
        reading: Reading,
        batch: Batch,
        xs: list[PyTree],
        rows: list[_Row | None],
        is_odd: list[bool],
    ) -> Reading:
        """For the rows that the judge had to be given stand-ins for."""
        failed, tested, fuel = map(np.array, (reading.failed, reading.tested, reading.fuel))
        faults, checks = np.zeros(len(rows), np.uint32), self.asker.objectives
        tested |= [n in self._called or takes_crashes(check) for n, check in enumerate(checks)]
        for n, row in enumerate(rows):
            if not row or row.fault:
                failed[n], tested[n], fuel[n] = False, False, fuel[n] * bool(row)
            if row and row.fault:
                failed[n, row.blamed] = tested[n, row.blamed] = True
                faults[n] = zlib.crc32(repr(row.fault.identity).encode())
            elif row and is_odd[n]:
                for number, seen in enumerate(row.observed):
                    trial = Trial(xs[n], row.output, seen, take(batch.baselines[number], n))
                    failed[n, number] = self.asker.verdict(number, trial)[0]
        if sensed := reading.sensed:
            is_void = np.array([not row or bool(row.fault) for row in rows])
            far = np.where(is_void[:, None], np.float32(np.inf), sensed.distances)
            slope = sensed.slope._replace(
                distance=np.where(is_void, np.float32(np.inf), sensed.slope.distance)
            )
            sensed = sensed._replace(distances=far, slope=slope)
        only_crashes = all(takes_crashes(check) for check in checks)
        varied = reading.varied | only_crashes | bool(self._called)
        changed = {"failed": failed, "tested": tested, "fuel": fuel, "varied": varied}
        return reading._replace(**changed, sensed=sensed, signatures=faults)

    def start(self, key: Array, seeds: PyTree, own_arrays: list[Array]) -> State:
        self.ripen(0)
        given = np.asarray(key), seeds, self.regions_of(seeds), self.sizes.widest_on_host
        state = self.engine.start(self.on_host(own_arrays), *given, self.sizes.corpus)
        return state.with_width(self.sizes.first)

    def advance(
        self, state: State, arrays: list[Array], until: int, admitted_limit: float
    ) -> State:
        """One step. At Ctrl-C or the time limit, the rest of its calls are left out."""
        return self.engine.step(self.on_host(arrays, is_stopping), state)[0]

    def unrun(self, state: State) -> int:
        return int(state.totals.cut_off)

    def prepare_start(self, seeds: PyTree, arrays: list[Array]) -> None:
        pass

    def ripen(self, executions: int) -> None:
        self.execute.options = compiling.HASTY


class _Answered(Probe):
    reads_input = True


def _without_layers(measure: Coverage, host: HostFunction) -> Coverage:
    def refuse() -> dict[str, Array]:
        raise needs_tracing("Coverage of layers", host)

    return lambda seen: measure(dataclasses.replace(seen, read_activations=refuse))


def _first(name: str) -> Callable[[Sequence[PyTree], PyTree], PyTree]:
    """Stands for the function: of its answers, it returns the output."""

    def output(answers: Sequence[PyTree], x: PyTree) -> PyTree:
        return answers[0]

    output.__name__ = name
    return output


def _shapes(tree: PyTree) -> tuple[object, ...]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, *((a.shape, a.dtype) for a in leaves)

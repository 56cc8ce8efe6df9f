"""Names the operation at fault for a confirmed failure."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jfuzz._core.clock import compiling_time
from jfuzz._core.types import Array, PyTree, Site, shapes_of
from jfuzz._findings.bad_values import Function, site_of_bad_values
from jfuzz._findings.error_sites import ErrorSites, LoopSites
from jfuzz._findings.finite_sites import FiniteSites
from jfuzz._findings.gradient_sites import RuleSites, StallSites
from jfuzz._findings.hidden_sites import HiddenSites
from jfuzz._findings.leak_sites import LeakSites
from jfuzz._findings.names import array_names, leaf_names
from jfuzz._findings.step_sites import with_step
from jfuzz._frontends.target import Target
from jfuzz._jaxpr import wide
from jfuzz._jaxpr.compact import any_of, nans, non_finite
from jfuzz._jaxpr.nnx_scopes import module_scopes
from jfuzz._jaxpr.program import Program, Value, trace
from jfuzz._jaxpr.tape import Recorder, Tape, is_large
from jfuzz.objectives._base import Objective, Trial, nothing

_SPECIALISTS: dict[Any, Any] = {
    "rule": RuleSites,
    "stall": StallSites,
    "error": ErrorSites,
    "loop": LoopSites,
    "leak": LeakSites,
}


class Locator:
    def __init__(self, target: Target, objectives: Sequence[Objective]) -> None:
        self.target, self.objectives = target, objectives
        self.recorder, self._fused = Recorder(fused=False), Recorder(fused=True)
        self._programs: dict[int | None, Program] = {}
        self._part = functools.cache(lambda program, output: program.keeping([output]))
        self._function: Function
        self._specialists: dict[int, Any] = {}
        self._hidden: HiddenSites | None = None

    def site(self, number: int, arrays: list[Array], trial: Trial, seed: PyTree) -> Site | None:
        """The site at which `trial` fails objective `number`; None if no operation is at fault."""
        if trial.raised:
            return trial.raised
        site = self._site(number, arrays, trial, seed)
        return with_step(site, self.target, self.objectives[number], trial)

    def hidden_nan(self, arrays: list[Array], x: PyTree) -> Site | None:
        """Where a NaN began that decides something and vanishes, if `x` has one."""

        def blame(program: Program) -> Site | None:
            self.program(None, arrays, x)
            tape = self.recorder.record(program, *_operands(arrays, x))
            return self._blamed(self.recorder, tape, [nans(a) for a in tape.outputs])

        self._hidden = self._hidden or HiddenSites(self.target, arrays, x)
        return self._hidden.site(arrays, x, blame)

    def _site(self, number: int, arrays: list[Array], trial: Trial, seed: PyTree) -> Site | None:
        objective, x = self.objectives[number], trial.input
        if objective.blame == "decision":
            return self.hidden_nan(arrays, x)
        if objective.blame in _SPECIALISTS:
            if number not in self._specialists:
                make = _SPECIALISTS[objective.blame]
                self._specialists[number] = make(self.target, objective, arrays, x)
            return self._specialists[number](*_operands(arrays, x), trial.observed)
        if objective.blame in ("output", "observed"):
            which = None if objective.observe is nothing or objective.reference else number
            return self._non_finite(which, arrays, trial, objective.blame == "observed")
        own = self.record(None, arrays, x)
        if objective.blame is None:
            site = self._blamed(self.recorder, own, [nans(a) for a in own.outputs])
            return site or self._finite(number, arrays, trial, seed)
        other = self.record(number, arrays, x)
        for tape, peer in ((own, other), (other, own)):
            masks = [non_finite(a) & ~non_finite(b) for a, b in zip(tape.outputs, peer.outputs)]
            if site := self._blamed(self.recorder, tape, masks):
                return site
        return self._finite(number, arrays, trial, seed)

    def _finite(self, number: int, arrays: list[Array], trial: Trial, seed: PyTree) -> Site | None:
        if number not in self._specialists:
            self._specialists[number] = FiniteSites(
                self.target, self.objectives[number], self.hidden_nan
            )
        return self._specialists[number].site(arrays, trial, seed)

    def program(self, number: int | None, arrays: list[Array], x: PyTree) -> Program:
        """Of the function, or of what objective `number` observes."""
        if number not in self._programs:
            observe = None if number is None else self.objectives[number].observe
            fn = functools.partial(observe, self.target) if observe else self.target
            with compiling_time(), module_scopes(), wide.opened():
                self._programs[number], _ = trace(lambda *args: fn(*args), arrays, x, merge=False)
            names = array_names(self.target, arrays), leaf_names(x, "x")
            forward = functools.partial(self.program, None, *shapes_of((arrays, x)))
            self._function = Function(*names, forward)
        return self._programs[number]

    def record(self, number: int | None, arrays: list[Array], x: PyTree) -> Tape:
        return self._record(self.recorder, number, arrays, x)

    def _record(
        self, recorder: Recorder, number: int | None, arrays: list[Array], x: PyTree
    ) -> Tape:
        return recorder.record(self.program(number, arrays, x), *_operands(arrays, x))

    def _non_finite(
        self, number: int | None, arrays: list[Array], trial: Trial, is_gradient: bool
    ) -> Site | None:
        program = self.program(number, arrays, trial.input)
        args, varies = _operands(arrays, trial.input)
        attempts = [(self.recorder, program), (self._fused, program)]
        confirmed = jax.tree.leaves(trial.output if number is None else trial.observed)
        if is_large(program) and not any(map(_is_bad, args)) and any(map(_is_bad, confirmed)):
            # One bad output leads to the source, and most of a train step is then left out.
            bad = itertools.compress(program.outputs, map(_is_bad, confirmed))
            attempts.insert(0, (self.recorder, self._part(program, _cheapest(program, [*bad]))))
        for recorder, part in attempts:
            tape = recorder.record(part, args, varies)
            masks = [non_finite(a) for a in tape.outputs]
            if any(map(any_of, masks)):
                values_fine = is_gradient and self._has_finite_values(recorder, arrays, trial)
                site = self._blamed(recorder, tape, masks, values_fine)
                return site and dataclasses.replace(site, jit_only=recorder.fused)
        return None

    def _has_finite_values(self, recorder: Recorder, arrays: list[Array], trial: Trial) -> bool:
        known = jax.tree.leaves(trial.output)
        outputs = known or self._record(recorder, None, arrays, trial.input).outputs
        return not any(map(_is_bad, outputs))

    def _blamed(
        self, recorder: Recorder, tape: Tape, masks: list[np.ndarray], values_fine: bool = False
    ) -> Site | None:
        return site_of_bad_values(recorder, tape, masks, self._function, values_fine)


def _is_bad(a: Array) -> bool:
    return any_of(non_finite(a))


def _cheapest(program: Program, outputs: list[Value]) -> Value:
    """The one that needs the fewest operations."""
    needs: dict[Value, int] = {}  # With a bit for each operation.
    for number, node in enumerate(program.nodes):
        before = functools.reduce(operator.or_, (needs.get(v, 0) for v in node.inputs), 1 << number)
        needs.update(dict.fromkeys(node.outputs, before))
    return min(outputs, key=lambda value: needs.get(value, 0).bit_count())


def _operands(arrays: list[Array], x: PyTree) -> tuple[list[Any], list[bool]]:
    """A program's inputs, and which of them vary."""
    leaves = jax.tree.leaves(x)
    return [*arrays, *leaves], [False] * len(arrays) + [True] * len(leaves)

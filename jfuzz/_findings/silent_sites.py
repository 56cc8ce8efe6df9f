"""Names an index out of bounds or an integer overflow behind a wrong result."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp
import numpy as np

from jfuzz._core import compiling
from jfuzz._core.types import Array, Site
from jfuzz._findings import remedies
from jfuzz._findings.symptom import Symptom
from jfuzz._jaxpr.evaluate import MOST_ITERATIONS
from jfuzz._jaxpr.program import Program
from jfuzz._jaxpr.ranges import Range, within_dtype
from jfuzz._jaxpr.shadows import Dual
from jfuzz._jaxpr.survey import Survey
from jfuzz._jaxpr.taps import Tapper


class SilentSites:
    def __init__(self, program: Program, n_arrays: int) -> None:
        numbered = enumerate(program.inputs)
        inputs = [within_dtype(Range(varies=n >= n_arrays), value.aval) for n, value in numbered]
        self.program = program
        self.survey = Survey(
            program, inputs, program.walk(), lambda h: h.event in remedies.BY_EVENT
        )
        self._crossed = compiling.jit(self._watch, compiling.HASTY)

    def _watch(self, args: list[Array]) -> dict[int, Array]:
        tapper = Tapper(self.survey, np.int32(MOST_ITERATIONS), jnp.float32(0))
        tapper.run(self.program, list(map(Dual, args)))
        return {number: (table <= 0).any() for number, table in tapper.taps.items()}

    def site(self, symptom: Symptom) -> Site | None:
        """The first that the seed doesn't have too."""
        if not self.survey.watches:
            return None
        before = {} if symptom.is_at_seed else self._crossed(symptom.seed_args)
        for number, is_crossed in sorted(self._crossed(symptom.args).items()):
            if is_crossed and not before.get(number):
                node, event = (watch := self.survey.watches[number]).node, watch.hazard.event
                return dataclasses.replace(
                    node.origin.site(node.name),
                    remedy=remedies.BY_EVENT[event],
                    evidence=f"{node.name} {event} {symptom.only_here}.",
                )
        return None

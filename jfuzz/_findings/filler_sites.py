"""Names padding or a mask whose constant reaches the result, where another constant cures it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from jfuzz._core import compiling
from jfuzz._core.clock import must_hurry
from jfuzz._core.types import Array, Site
from jfuzz._findings.steps import brief, site_of
from jfuzz._findings.symptom import Element, Symptom, widened
from jfuzz._jaxpr.fillers import Filler, fillers_of, refilled
from jfuzz._jaxpr.program import Program

# What a softmax or a maximum, a minimum, a sum and a product ignore. An infinity would give NaN
# where it meets a weight of 0.
_NEUTRAL = -1e9, 1e9, 0.0, 1.0
_STRONGEST_BIAS = 1e30  # Several of them still add up to a float32.
_MOST_LINES = 32  # Each takes a run for each constant.
_EXACT = 1000  # How many times a cure narrows the gap.
_ROUNDING = 1e-6  # Of a value.
_MARKED = 100  # Roundings. A narrower gap may be rounding, which any change can cure.
_REFILL = "Mask the filled places where they are used, or fill them with what that step ignores."
_STRENGTHEN = "Mask with jnp.where and the dtype's least value, jnp.finfo(scores.dtype).min."


class FillerSites:
    def __init__(self, program: Program, only_biases: bool = False) -> None:
        lines = [line for line in fillers_of(program) if line[0].is_bias or not only_biases]
        self.lines = lines[:_MOST_LINES]
        self._run = compiling.jit(functools.partial(refilled, program, self.lines), compiling.HASTY)

    def _value(self, element: Element, args: Sequence[Array], line: int, number: float) -> complex:
        return element.of(widened(self._run(list(args), np.int32(line), np.float32(number))))

    def site(self, symptom: Symptom) -> Site | None:
        """Of a result that differs from a reference's."""
        if not (self.lines and symptom.expected):
            return None
        element = symptom.worst_element(symptom.output, None)
        wanted = element.of(symptom.expected)
        gap, rounding = abs(element.of(symptom.output) - wanted), _ROUNDING * abs(wanted)
        # Any change may well hit a whole number, as a saturated result is one.
        if wanted == np.round(wanted) or not _MARKED * rounding < gap < np.inf:
            return None

        def cures(line: int, number: float) -> bool:
            left = abs(self._value(element, symptom.args, line, number) - wanted)
            return left <= max(gap / _EXACT, rounding)

        if cures(-1, 0.0):  # It fails only as `jit` rounds it.
            return None
        for line, number in itertools.product(range(len(self.lines)), _NEUTRAL):
            if must_hurry():
                break
            if cures(line, number):
                filler = self.lines[line][0]
                evidence = f"With {number:g} in its place, the widest gap to the reference closes."
                cause = f"{_in_words(filler)}, which reaches the result"
                return site_of(filler.node, cause, _REFILL, evidence=evidence)
        return None

    def weak_mask(
        self, element: Element, usual: Sequence[Array], changed: Sequence[Array], gap: float
    ) -> Site | None:
        """Of a leak, by which `element` moves by `gap` between two lists of arguments."""
        for line, (filler, *_) in enumerate(self.lines):
            if must_hurry():
                break
            number = float(np.copysign(_STRONGEST_BIAS, filler.number))
            a, b = (self._value(element, args, line, number) for args in (usual, changed))
            if abs(a - b) <= gap / _EXACT:
                cause = f"{_in_words(filler)}, which is too little for these scores"
                evidence = "The leak closes if this constant is far larger in size."
                return site_of(filler.node, cause, _STRENGTHEN, evidence=evidence)
        return None


def _in_words(filler: Filler) -> str:
    verb = "pads" if filler.node.name in ("pad", "concatenate") else "masks"
    return f"this {verb} with {brief(filler.number)}"

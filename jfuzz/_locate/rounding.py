"""Names the operation that loses precision, where a program is right in float64.

That is the operation which amplifies the error most, if putting its result right removes much of
the error. Otherwise it is the one whose own rounding adds the most.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core import compiling
from jfuzz._core.clock import must_hurry
from jfuzz._core.types import Array, Site, is_inexact
from jfuzz._jaxpr.program import Node, Program
from jfuzz._jaxpr.running import float64
from jfuzz._jaxpr.running.precision import may_round
from jfuzz._jaxpr.running.tape import is_large
from jfuzz._locate.case import Case, Element, site_of
from jfuzz._locate.lockstep import (
    LEAST_GAIN,
    Changes,
    Pair,
    Worst,
    is_half,
    rounding_nodes,
    side_by_side,
)
from jfuzz._locate.widening import Widening

_MOST_NODES = 3000  # More would take minutes to compile.
_MOST_AMPLIFIERS = 16  # That are put right in turn.
_LEAST_HEALED = 1 / 3  # Of the error. Two may share the blame, as a sine and a cosine do.
# Fused operations round otherwise, so by luck an error may hardly show where they run one by one.
_LEAST_SHOWN, _NEIGHBOURS = 0.2, 6
_PARTS = 16  # Into which a long list of operations is cut, to find the one that matters.
_SPARE = 0.5  # Of a finding's time, what is left for shrinking.
_CANCELS = {"add", "add_any", "sub", "reduce_sum", "cumsum", "dot_general", "conv_general_dilated"}

_WIDEN = "Do this step in float32, and cast afterwards."
_STORED = "An input or a weight that this line reads is rounded as it comes in: keep it in float32."
_REARRANGE = "Large, nearly equal values cancel here: rearrange the formula to avoid that."
_SENSITIVE = "This step is very sensitive to its operand: use a form such as log1p, or more bits."
_ROUNDS_OTHERWISE = " These figures are from running each operation by itself{}."


def can_round(program: Program) -> bool:
    return any(
        may_round(n) and jnp.finfo(n.outputs[0].aval.dtype).bits < 64
        for n in rounding_nodes(program)
    )


class _Lockstep:
    def __init__(self, case: Case, program: Program) -> None:
        self.program, self.nodes = program, rounding_nodes(program)
        self.run = compiling.jit(
            functools.partial(side_by_side, program, self.nodes), compiling.HASTY
        )


def rounding_site(
    case: Case,
    program: Program,
    element: Element,
    result: complex,
    least_share: float,
    is_absolute: bool = False,
) -> Site | None:
    """For the error in one element's `result`. A line must add `least_share` to be named.

    With `is_absolute`, an error counts the same in an element of any size.
    """
    widening = Widening(case, program)
    if site := widening.overflow_site():
        return site
    if is_large(program) or len(rounding_nodes(program)) > _MOST_NODES:
        return widening.first_site()
    with float64.in_float64():
        site = _by_lockstep(
            case, case.cached(_Lockstep, program), element, result, least_share, is_absolute
        )
    return site and widening.with_lines(site)


def _by_lockstep(
    case: Case,
    lockstep: _Lockstep,
    element: Element,
    result: complex,
    least_share: float,
    is_absolute: bool,
) -> Site | None:
    errors = _Errors(lockstep, case.args, element)
    wanted = abs(result - errors.exact) * _LEAST_SHOWN
    errors.note = "" if errors.own == result else _ROUNDS_OTHERWISE.format("")
    for attempt in range(_NEIGHBOURS):
        if errors.total < wanted and not must_hurry(_SPARE):
            near = _Errors(lockstep, case.nearby(attempt), element)
            near.note = _ROUNDS_OTHERWISE.format(", on an input a few last bits away")
            errors = near if near.total > errors.total else errors
    if not 0 < errors.total < np.inf:
        return None
    amplifier, healed = errors.amplifier(is_absolute)
    # What cancels is at fault, but a function is not for the few bits of its operand.
    if amplifier is not None and lockstep.nodes[amplifier].name in _CANCELS:
        return errors.amplifier_site(amplifier, healed)
    source, share = errors.source()
    if amplifier is not None and not (source is not None and is_half(lockstep.nodes[source])):
        return errors.amplifier_site(amplifier, healed)
    if source is None or (amplifier is None and share < least_share):
        return None
    return errors.source_site(source, share, amplifier)


class _Errors:
    """The error of one element of the output, with some operations changed."""

    def __init__(self, sites: _Lockstep, args: list[Array], element: Element) -> None:
        self.nodes, self.element, self.args = sites.nodes, element, jax.device_put(args)
        self._execute = sites.run.executable(self.args, self._changes())
        outputs, worst = self._execute(self.args, self._changes())
        self.worst: list[Worst] = jax.device_get(worst)
        self.own, self.exact = self._values(outputs)
        self.total, self.note = abs(self.own - self.exact), ""
        self.leaf, self.inputs = np.asarray(outputs[element.leaf].exact), sites.program.inputs

    def _changes(self, heals: Sequence[int] = (), leaks: Sequence[int] = ()) -> Changes:
        return Changes(*(np.isin(np.arange(len(self.nodes)), some) for some in (heals, leaks)))

    def _values(self, outputs: list[Pair]) -> tuple[complex, complex]:
        own, exact = zip(*outputs)
        return self.element.of(own), self.element.of(exact)

    def _with(self, **changes: Sequence[int]) -> tuple[complex, complex]:
        return self._values(self._execute(self.args, self._changes(**changes))[0])

    def amplifier(self, is_absolute: bool) -> tuple[int | None, float]:
        """Its number, and the share of the error that goes when it is put right."""
        gains = np.array([worst.gain for worst in self.worst])
        if is_absolute:  # An ordinary error looks amplified in an element that is near 0 by chance.
            size = max(abs(self.own), abs(self.exact))
            gains *= size / np.abs(self.leaf).max(initial=size, where=np.isfinite(self.leaf))
        for number in np.argsort(-gains, kind="stable")[:_MOST_AMPLIFIERS].tolist():
            if gains[number] < LEAST_GAIN or must_hurry(_SPARE):
                break
            healed = 1 - abs(self._with(heals=[number])[0] - self.exact) / self.total
            if healed >= _LEAST_HEALED:
                return number, healed
        return None, 0.0

    def source(self) -> tuple[int | None, float]:
        """The operation that adds the most on the line that does, and that line's share."""
        lines = collections.defaultdict(list)
        for number, node in enumerate(self.nodes):
            if may_round(node):
                lines[node.origin.location].append(number)
        added = self._added(list(lines.values()))
        if not 0 < added.sum() < np.inf:
            return None, 0.0
        numbers = list(lines.values())[added.argmax()]
        while len(numbers) > 1:
            parts = [part.tolist() for part in np.array_split(numbers, min(len(numbers), _PARTS))]
            numbers = parts[self._added(parts).argmax()]
        return None if must_hurry(_SPARE) else numbers[0], added.max() / added.sum()

    def _added(self, groups: list[list[int]]) -> np.ndarray:
        """The error that each group's rounding causes, when all else is exact."""
        results = (self.exact if must_hurry(_SPARE) else self._with(leaks=g)[1] for g in groups)
        return np.nan_to_num([abs(result - self.exact) for result in results], posinf=np.inf)

    def _site(self, number: int, remedy: str, evidence: str) -> Site:
        node, worst = self.nodes[number], self.worst[number]
        own, exact = _told_apart(worst.own, worst.exact)
        name = "the cast" if node.name == "convert_element_type" else node.name
        cause = f"{name} gives {own} in {_dtype(node)}, but {exact} in float64"
        site = site_of(node, cause, remedy, iteration=tuple(map(int, worst.iteration)))
        return dataclasses.replace(site, evidence=evidence + self.note)

    def amplifier_site(self, number: int, healed: float) -> Site:
        node = self.nodes[number]
        remedy = _REARRANGE if node.name in _CANCELS else _SENSITIVE
        remedy += " Or do it and the steps before it in float32." * is_half(node)
        evidence = (
            f"This operation amplifies the relative error {self.worst[number].gain:.2g} times, "
            f"and {healed:.0%} of the final error passes through it."
        )
        return self._site(number, remedy, evidence)

    def source_site(self, number: int, share: float, amplifier: int | None) -> Site:
        evidence = f"With all else in float64, this line's rounding causes {share:.0%} of the error"
        node = self.nodes[number]
        is_stored = node.name == "convert_element_type" and node.inputs[0] in self.inputs
        site = self._site(
            number, (_STORED if is_stored else _WIDEN) * is_half(node), f"{evidence}."
        )
        if amplifier is None:
            return dataclasses.replace(site, iteration=())
        later = self._site(amplifier, "", "")
        evidence += f", and {later.primitive} amplifies it {self.worst[amplifier].gain:.2g} times."
        return dataclasses.replace(
            site, chain=site.chain + later.chain, evidence=evidence + self.note
        )


def _dtype(node: Node) -> str:
    avals = [value.aval for value in (node.outputs[0], *node.inputs)]
    return next(str(a.dtype) for a in avals if is_inexact(a))


def _told_apart(own: Array, exact: Array) -> tuple[str, str]:
    """With as many digits as it takes."""
    a, b = own.item(), exact.item()
    if not isinstance(b, float | complex):
        return str(a), str(b)
    texts = ((f"{a:.{digits}g}", f"{b:.{digits}g}") for digits in range(6, 18))
    return next((pair for pair in texts if pair[0] != pair[1]), (f"{a:.6g}", f"{b:.6g}"))

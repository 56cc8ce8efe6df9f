"""Traces a NaN or an infinity back through a tape to where it began."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core import compiling
from jfuzz._core.clock import must_hurry
from jfuzz._core.types import Array, is_inexact, is_key
from jfuzz._jaxpr.analyses.element_maps import is_elementwise, lines_up
from jfuzz._jaxpr.program import Node, Value
from jfuzz._jaxpr.running import compact
from jfuzz._jaxpr.running.compact import any_of, core, each, first, nans, non_finite, summed_to
from jfuzz._jaxpr.running.evaluator import MOST_ITERATIONS
from jfuzz._jaxpr.running.tape import Recorder, Tape, body_operands, is_large, skip

Key = TypeVar("Key")
# Iterations. Recording a short loop whole is quicker than compiling the code that skips ahead.
_SHORT_LOOP = 64
_WINDOW = 8  # Recorded at a time, in a longer one. Enough for a NaN to pass from carry to carry.


@dataclasses.dataclass(frozen=True)
class BadStep:
    """A node as it ran, and the elements of one of its results that reach the failure."""

    tape: Tape
    node: Node
    number: int
    mask: np.ndarray
    bad_operands: Sequence[np.ndarray] = ()  # Empty for a loop or a branch that is blamed whole.
    within: tuple[tuple[Tape, Node], ...] = ()  # The loops and branches around it, outermost first.

    @property
    def iteration(self) -> tuple[int, ...]:
        return self.tape.iteration

    @property
    def result(self) -> Array:
        """One of the bad elements."""
        return self.tape.summary(self.node.outputs[self.number])[compact.first(self.mask)]

    @functools.cached_property
    def operands(self) -> tuple[Array, ...]:
        """For each operand, the element behind `result`, or else all of it."""
        if self.node.bodies:
            return ()
        shape, at = self.mask.shape, compact.first(self.mask)
        self.tape[self.node.outputs[0]]  # A large tape then has all of the operands at hand.

        def sample(operand: Array, bad: np.ndarray) -> Array:
            if lines_up(np.shape(operand), shape) and not is_key(operand):
                return np.broadcast_to(operand, shape)[at]
            return operand[compact.first(bad)] if any_of(bad) else operand

        return tuple(map(sample, (self.tape[v] for v in self.node.inputs), self.bad_operands))


class Trail(NamedTuple):
    """Bad elements that reach the failure, and the later steps that turn them into NaN."""

    mask: np.ndarray
    chain: tuple[BadStep, ...]
    reader: BadStep | None = None  # The first operation that takes them.


Trails = list[Trail | None]


class Blame:
    """Walks a tape backward. Afterwards `chain` starts at the earliest source that it met."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.chain: tuple[BadStep, ...] = ()
        self._within: tuple[tuple[Tape, Node], ...] = ()

    def follow(self, tape: Tape, ends: Sequence[Trail | None]) -> Trails:
        """From trails on the tape's outputs to those on its inputs."""
        trails: dict[Value, Trail] = {}
        for value, end in zip(tape.program.outputs, ends):
            if end:  # Iterations that were skipped may leave a mask that is too wide.
                mask = each(np.logical_and, end.mask, non_finite(tape.summary(value)))
                _extend(trails, [value], [end._replace(mask=mask)])
        for node in reversed(tape.program.nodes):
            after = [trails.pop(value, None) for value in node.outputs]
            if any(after):
                before = (self._through_bodies if node.bodies else self._through)(tape, node, after)
                _extend(trails, node.inputs, before)
        return [trails.get(value) for value in tape.program.inputs]

    def _through(self, tape: Tape, node: Node, after: Trails) -> Trails:
        number, trail = next((n, t) for n, t in enumerate(after) if t)
        operands, result = (
            [tape.summary(v) for v in node.inputs],
            tape.summary(node.outputs[number]),
        )
        masks = culprits(node, operands, result, trail.mask, number)
        step = BadStep(tape, node, number, trail.mask, masks, self._within)
        followed = [any_of(m) and _is_followed(tape, v) for m, v in zip(masks, node.inputs)]
        if not any(followed):
            self.chain = (step, *trail.chain)
            return [None] * len(masks)
        makes_nan = np.isnan(step.result) and not any(
            any_of(each(np.logical_and, nans(a), mask))
            for a, mask in itertools.compress(zip(operands, masks), followed)
        )
        chain = (step, *trail.chain[:3]) if makes_nan else trail.chain
        return [Trail(mask, chain, step) if on else None for mask, on in zip(masks, followed)]

    def _through_bodies(self, tape: Tape, node: Node, after: Trails) -> Trails:
        earlier, outside = self.chain, self._within
        self._within = (*outside, (tape, node))
        if node.name == "cond":
            before = [None, *self.follow(self.recorder.branch(tape, node), after)]
        else:
            before = self._loop(tape, node, after)
        self._within = outside
        if must_hurry() and node.name != "cond":  # The loop is then blamed as a whole.
            self.chain, before = earlier, [None] * len(before)
        if self.chain is earlier:
            # A constant may be bad from the start: then the first operation to take it is named.
            lost = [t for t, v in zip(before, node.inputs) if t and not _is_followed(tape, v)]
            if reader := next((t for t in lost if t.reader), None):
                self.chain = chain_from(reader)
            elif lost or not any(before):
                number, trail = next((n, t) for n, t in enumerate(after) if t)
                self.chain = (BadStep(tape, node, number, trail.mask, (), outside), *trail.chain)
        return [t if _is_followed(tape, v) else None for t, v in zip(before, node.inputs)]

    def _loop(self, tape: Tape, node: Node, after: Trails) -> Trails:
        """Walks the iterations backward, and skips those that only hand bad values on."""
        starts = body_operands(node, node.inputs)[1]
        carry, rows = after[: len(starts)], after[len(starts) :]
        outside: dict[Value, Trail] = {}
        bodies, end = self._short(tape, node)
        first_row = min(
            (_first_count(node, t.mask) for t in rows if t), default=int(MOST_ITERATIONS)
        )
        if not any(carry):
            end = min(end, first_row + 1)
        while end > 0 and not must_hurry():
            start = 0 if bodies else max(end - _WINDOW, 0)
            met: dict[int, Trail] = {}
            for body in reversed(bodies[:end] or self._window(tape, node, start, end)):
                carry = self._iteration(body, node, carry, rows, outside)
                _extend(met, range(len(starts)), carry)
            end = first_row + 1 if first_row < start else 0
            if start and any(carry):
                carry = [met.get(n) for n in range(len(starts))]
                sound = skip(self.recorder, tape, node, start, [t and t.mask for t in carry])
                end = max(end, min(sound.last_sound + _WINDOW // 2, start))
        _extend(outside, starts, carry)
        return [outside.get(value) for value in node.inputs]

    def _short(self, tape: Tape, node: Node) -> tuple[list[Tape], int]:
        """All iterations if they are few, and how many there are."""
        most = _WINDOW if is_large(node.bodies[-1]) else _SHORT_LOOP
        if node.params.get("length", 0) > most:
            return [], node.params["length"]
        bodies = list(itertools.islice(self.recorder.iterations(tape, node), most + 1))
        if len(bodies) <= most:
            return bodies, len(bodies)
        return [], skip(self.recorder, tape, node, int(MOST_ITERATIONS)).iterations

    def _window(self, tape: Tape, node: Node, start: int, end: int) -> list[Tape]:
        carry = skip(self.recorder, tape, node, start).carry if start else None
        return [*itertools.islice(self.recorder.iterations(tape, node, start, carry), end - start)]

    def _iteration(
        self, body: Tape, node: Node, carry: Trails, rows: Trails, outside: dict[Value, Trail]
    ) -> Trails:
        """The trails on the carry before it. Those that leave the loop are added to `outside`."""
        constants, _, scanned = body_operands(node, node.inputs)
        row, split = body.iteration[-1], len(constants) + len(carry)
        before = self.follow(body, [*carry, *(t and t._replace(mask=t.mask[row]) for t in rows)])
        _extend(outside, constants, before)
        for value, trail in zip(scanned, before[split:]):
            if trail:
                mask = np.zeros((value.aval.shape[0], *compact.core(trail.mask).shape), bool)
                mask[row] = compact.core(trail.mask)
                _extend(
                    outside, [value], [trail._replace(mask=np.broadcast_to(mask, value.aval.shape))]
                )
        return before[len(constants) : split]


def chain_from(trail: Trail) -> tuple[BadStep, ...]:
    """The chain of a value that was bad from the start."""
    is_new = trail.reader and not (trail.chain and trail.chain[0] is trail.reader)
    return (trail.reader, *trail.chain) if trail.reader and is_new else trail.chain


def _is_followed(tape: Tape, value: Value) -> bool:
    """A constant -inf is not a fault until some operation lets it through."""
    return value in tape.live and value.constant is None


def _first_count(scan: Node, mask: np.ndarray) -> int:
    """How many iterations came before the first masked row of a stacked output."""
    return compact.first(mask[::-1] if scan.params["reverse"] else mask)[0]


def _extend(trails: dict[Key, Trail], keys: Sequence[Key], new: Sequence[Trail | None]) -> None:
    for key, trail in zip(keys, new):
        if trail and any_of(trail.mask):
            if old := trails.get(key):
                mask = each(np.logical_or, old.mask, trail.mask)
                trail = Trail(mask, trail.chain or old.chain, trail.reader or old.reader)
            trails[key] = trail


_ELEMENTWISE_CHOICE = {"max", "min", "reduce_max", "reduce_min"}
# Each bad element of an operand shows in the result.
_SPREADS = {*"broadcast_in_dim reshape squeeze transpose rev concatenate stack dot_general".split()}
_LINEAR = {
    *_SPREADS,
    *"""conv_general_dilated cumsum dynamic_slice dynamic_update_slice gather pad
    reduce_window_sum slice split tile unstack""".split(),
}


def culprits(
    node: Node, operands: list[Array], result: Any, mask: np.ndarray, number: int
) -> list[np.ndarray]:
    """For each operand, its bad elements that the masked results depend on."""
    bad = [non_finite(a) for a in operands]
    if not any(map(any_of, bad)):
        return bad
    if node.name == "select_n":
        chosen = (each(lambda which, n=n: which == n - 1, operands[0]) for n in range(len(bad)))
        reached = [each(np.logical_and, mask, flags) for flags in chosen]
    elif is_elementwise(node):
        reached = [mask] * len(operands)
    elif node.name in _SPREADS and not any_of(each(np.not_equal, mask, non_finite(result))):
        reached = bad
    else:
        reached = _dependencies(node, operands, mask, number) or bad
    bad = [each(np.logical_and, b, summed_to(r, b.shape)) for b, r in zip(bad, reached)]
    # A NaN explains a NaN better than a harmless infinity beside it, and max picks its equal.
    if not any_of(each(np.greater, mask, nans(result))):
        likelier = [each(np.logical_and, b, nans(a)) for a, b in zip(operands, bad)]
    elif node.name in _ELEMENTWISE_CHOICE:
        wanted = result[first(mask)]
        equal = (each(lambda a: (a == wanted) | np.isnan(a), a) for a in operands)
        likelier = [each(np.logical_and, b, e) for b, e in zip(bad, equal)]
    else:
        return bad
    return likelier if any(map(any_of, likelier)) else bad


def _dependencies(
    node: Node, operands: list[Array], mask: np.ndarray, number: int
) -> list[Any] | None:
    """Which operand elements feed the masked results: the derivative's support at all ones."""
    if node.name.startswith("reduce_") and "axes" in node.params:
        kept = np.expand_dims(core(mask), tuple(node.params["axes"]))
        return [np.broadcast_to(kept, operands[0].shape)]
    if node.name not in _LINEAR and not node.name.startswith("scatter"):
        return None

    try:
        return [np.asarray(a) for a in _support(node, number)(operands, mask)]
    except NotImplementedError:
        return None


@functools.lru_cache(64)
def _support(node: Node, number: int) -> Any:
    def support(operands: list[Array], mask: Any) -> list[Any]:
        ones = [jnp.ones_like(a) if is_inexact(a) else a for a in operands]
        out, backward = jax.vjp(lambda args: node.bind(*args)[number], ones)
        slopes = backward(mask.astype(out.dtype))[0]
        return [g != 0 if is_inexact(a) else jnp.zeros(a.shape, bool) for g, a in zip(slopes, ones)]

    return compiling.jit(support, compiling.HASTY)

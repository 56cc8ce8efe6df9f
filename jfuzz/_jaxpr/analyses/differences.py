"""Whether two programs differ by more than rounding explains, with no tolerance to choose.

Both run in float64, where what remains between them is a difference in logic. If none does, the
function's own rounding error is held against what the reference would lose in the same dtypes.

Both allowances are measured on the input itself: the programs run again with their values moved
by a last place or two, and the results show how far such errors carry. The samples come in
opposite pairs, so a decision that rounding could tip is tipped by one of them.

Two programs may be equal only because of their inputs: a row sums to 1, or a merged weight is the
sum of two others. Rounded inputs meet that only to their last place. So a gap in float64 is also
allowed as much as it changes when both sides get the same inputs, moved by that much.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.types import (
    Array,
    PyTree,
    choose,
    is_complex,
    is_float,
    is_inexact,
    is_key,
    is_traced,
    namespace,
    shapes_of,
)
from jfuzz._jaxpr.analyses.constants import (
    restore,
    rounded_constants,
    wide_constants,
    without_typed_arrays,
)
from jfuzz._jaxpr.analyses.cost import cost_of
from jfuzz._jaxpr.analyses.perturbing import FLOAT64_NOISE, LARGEST_SHARED, Perturbation, Side
from jfuzz._jaxpr.program import Node, Program, Value
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._jaxpr.running.evaluator import Run
from jfuzz._jaxpr.running.float64 import call_in_x64
from jfuzz._jaxpr.running.precision import (
    cast,
    draws_randomly,
    widenable,
)

_SAFETY = 8.0  # An allowance is so many times the widest sample.
_LEAST_LOGIC = 2.0**-28  # Of a result. A wrong epsilon in one norm of a real model makes more.
_ORDINARY_ULPS = 32  # Of a result, that any way of computing it may lose.
_SAMPLES = {False: 16, True: 4}  # For a cheap pair of programs, and for a costly one.
_INPUT_SAMPLES = {False: 8, True: 4}
# How far those move an input, in last places. Float32 inputs may be the results of long sums, while
# in half precision a larger move would hide real slips.
_INPUT_ULPS, _NARROW_INPUT_ULPS = 16, 1 / 8
_COSTLY = 1e7  # In the units of `Cost.work`.
_FILLER = 1e8  # Results of this size are masks, and say nothing of the others' errors.


class Gaps(NamedTuple):
    """For each output. The excesses are above 1 where a gap is wider than its allowance."""

    logic: list[Array]  # Between the two in float64.
    logic_excess: list[Array]
    rounding: list[Array]  # Between the function as it runs, and the truth.
    rounding_excess: list[Array]
    known: Array  # Whether each output of the reference has some number to compare with.


class _Sampling(NamedTuple):
    number: Array
    exact: list[list[Array]]  # Of the function, and of the reference.
    ended: Array
    spreads: list[list[Array]]  # The widest samples so far, for logic and for rounding.
    counts: Array  # Of the samples of either kind.
    moves: Array  # The count of the samples that move the inputs alone.
    change: list[Array]  # Of the gap, in the latest sample.
    gaps: Gaps  # By the samples so far.


class Sides:
    """A function and its reference, both of `(arrays, x)`, traced on arguments like those."""

    def __init__(
        self,
        own: Callable[..., PyTree],
        reference: Callable[..., PyTree],
        arrays: list[Array],
        x: PyTree,
        has_kinks: bool = False,
    ) -> None:
        args, self.has_kinks, self.n_arrays = shapes_of((arrays, x)), has_kinks, len(arrays)
        programs = [
            trace(lambda *a, f=f: f(*a), *args, merge=False, opens=True)[0]
            for f in (own, reference)
        ]
        dtypes = [_float_dtypes(program) for program in programs]
        self.coarsest = jnp.finfo(min(dtypes[0] or [np.float32], key=lambda d: jnp.finfo(d).nmant))
        twins = [wide_constants(fn, args, dtypes[0] | dtypes[1]) for fn in (own, reference)]
        if any(widenable(node) for program in programs for node in program.walk()):
            twins = [*map(without_typed_arrays, twins)]
        for program, order in zip(programs, (twins, twins[::-1])):
            restore(program, *order)
        self.own, self.reference = (
            Side(p, p.depending_on(p.inputs[len(arrays) :]), rounded_constants(p, other))
            for p, other in (programs, programs[::-1])
        )
        self.precisions = [self.coarsest] * len(self.own.program.outputs)
        if self.coarsest.bits < 32:
            self._follow_narrow_values()
        work = sum(cost_of(program, program.inputs).work for program in programs)
        self.samples, self.input_samples = (n[work > _COSTLY] for n in (_SAMPLES, _INPUT_SAMPLES))

    def _follow_narrow_values(self) -> None:
        """Half precision excuses only the outputs that it reaches, and the inputs that reach it.

        What the reference computes in float32 from other inputs, such as an angle from a position,
        is held to that.
        """
        own, reference = self.own.program, self.reference.program
        narrow = [v for v in own.inputs if _is_narrow(v)]
        for node in own.nodes:
            inner = (v for body in node.bodies for step in body.walk() for v in step.outputs)
            narrow += node.outputs if any(map(_is_narrow, (*node.outputs, *inner))) else ()
        after, before = own.depending_on(narrow), own.keeping(narrow)
        self.precisions = [
            self.coarsest if v in after or _is_narrow(v) else jnp.finfo(np.float32)
            for v in own.outputs
        ]
        read = {*narrow, *(v for node in before.nodes for v in node.inputs)}
        sources = [b for a, b in zip(own.inputs, reference.inputs) if a in read and _is_data(a)]
        for node in reference.walk():
            sources += (v for v in node.inputs if v.constant is not None and _is_weights(v))
            sources += (v for v in node.outputs if _is_narrow(v) or draws_randomly(node))
        made = (v for node in reference.walk() for v in node.outputs)
        self.reference.fine = {*reference.inputs, *made} - reference.depending_on(sources)

    @property
    def hidden_narrowing(self) -> Node | None:
        """Where the function first uses its coarsest dtype, if nothing else shows that it does."""
        own, dtype = self.own.program, self.coarsest.dtype
        shown = {value.aval.dtype for value in (*own.inputs, *own.outputs)}
        if dtype.itemsize >= 4 or dtype in shown | _float_dtypes(self.reference.program):
            return None
        nodes = (node for node in own.walk() if node.outputs and not node.bodies)
        return next((node for node in nodes if node.outputs[0].aval.dtype == dtype), None)

    def gaps(self, args: Sequence[Array], own: Sequence[Array], reference: Sequence[Array]) -> Gaps:
        """`own` and `reference` are the outputs as the two run. The results are in float32."""
        flat, structure = jax.tree.flatten(([*args], [*own], [*reference]))

        def in_float64(*flat: Array) -> list[Array]:
            gaps = self._gaps(*jax.tree.unflatten(structure, flat))
            return [a.astype(np.float32) for a in jax.tree.leaves(gaps)]

        found, count = call_in_x64(in_float64, flat, None), len(own)
        return Gaps(*(found[n * count : (n + 1) * count] for n in range(4)), found[-1] > 0)  # type: ignore[call-arg]

    def _gaps(self, args: list[Array], own: list[Array], reference: list[Array]) -> Gaps:
        """All is judged inside the loop: after it, XLA may compute `own` again, differently."""

        def gaps_of(exact: list[list[Array]], spreads: list[list[Array]], ended: Array) -> Gaps:
            leaves = zip(own, reference, *exact, *spreads, self.precisions)
            columns = [list(column) for column in zip(*itertools.starmap(self._compare, leaves))]
            is_known = jnp.array([(a == a).any() for a in exact[1] if a.size], bool).all() & ended
            excesses = ([jnp.where(ended, a, 0) for a in columns[n]] for n in (1, 3))
            return Gaps(columns[0], next(excesses), columns[2], next(excesses), is_known)

        def doubts(state: _Sampling) -> Array:
            """For either kind of difference, whether another sample might explain it."""
            logic, rounding = map(
                any_above_one, (state.gaps.logic_excess, state.gaps.rounding_excess)
            )
            return jnp.stack([logic, rounding & ~logic]) & (state.counts < self.samples)

        def doubts_inputs(state: _Sampling) -> Array:
            """The same for all lanes, which then share the moved params."""
            is_left = any_above_one(state.gaps.logic_excess) & (state.counts[0] == self.samples)
            has_more = _in_any_lane(is_left) & (state.moves < self.input_samples)
            return has_more | (state.moves % 2 == 1)  # A pair is always finished.

        def sample(state: _Sampling) -> _Sampling:
            is_first, moves_inputs = state.number == 0, doubts_inputs(state)
            wanted = doubts(state) & ~moves_inputs
            noise = Perturbation.of(
                jnp.where(moves_inputs, 0, state.number), wanted[1], self.coarsest
            )
            given = self._moved_inputs(args, jnp.where(moves_inputs, state.moves + 1, 0))
            runs = self._run(given, noise)
            outputs = [[*map(_comparable, run.outputs)] for run in runs]
            exact = choose(is_first, outputs, state.exact)
            moved = [[*map(distance, *pair)] for pair in zip(outputs, exact)]
            change = [(a - b) - (c - d) for a, b, c, d in zip(*outputs, *exact)]
            of_logic = choose(
                moves_inputs, [*map(_smooth, change, state.change)], [*map(jnp.add, *moved)]
            )
            counts = wanted[0] | (moves_inputs & (state.moves % 2 == 1)), wanted[1]
            spreads = [
                choose(count, [*map(jnp.maximum, new, old)], old)
                for count, new, old in zip(counts, (of_logic, moved[1]), state.spreads)
            ]
            ended = jnp.where(is_first, (runs[0].fuel > 0) & (runs[1].fuel > 0), state.ended)
            return _Sampling(
                state.number + ~moves_inputs,
                exact,
                ended,
                spreads,
                state.counts + wanted,
                state.moves + moves_inputs,
                change,
                gaps_of(exact, spreads, ended),
            )

        def goes_on(state: _Sampling) -> Array:
            return (state.number == 0) | _in_any_lane(doubts(state).any()) | doubts_inputs(state)

        outputs = [[jnp.zeros_like(_comparable(a)) for a in side] for side in (own, reference)]
        zeros = [jnp.zeros(a.shape, np.float64) for a in outputs[0]]
        none, zero = Gaps(zeros, zeros, zeros, zeros, np.False_), np.int32(0)
        change = [*map(jnp.subtract, *outputs)]
        start = _Sampling(
            zero, outputs, np.False_, [zeros, zeros], np.zeros(2, np.int32), zero, change, none
        )
        return lax.while_loop(goes_on, sample, start).gaps

    def _moved_inputs(self, args: list[Array], number: Array) -> list[Array]:
        """Large params stay, as moving would copy them; unless the sides read different ones."""
        is_second, params = (number > 0) & (number % 2 == 0), range(self.n_arrays)
        noise = Perturbation.of(number - is_second, np.False_, self.coarsest)
        scale = jnp.where(is_second, -1, noise.scale)  # Another salt would be only nearly opposite.
        own, other = (_inputs_read(side.program) for side in (self.own, self.reference))
        one_sided = own ^ other if other.intersection(params) else set()
        moved = [*args]
        for n, a in enumerate(args):
            if is_inexact(a) and (n not in params or a.size <= LARGEST_SHARED or n in one_sided):
                info = jnp.finfo(a.dtype)
                ulps = _INPUT_ULPS if info.bits > 16 else _NARROW_INPUT_ULPS
                moved[n] = noise.moved(a, scale * ulps * float(info.eps))
        return moved

    def _run(self, args: list[Array], noise: Perturbation) -> tuple[Run, Run]:
        args = [cast(a, np.float64) for a in args]
        for n in range(self.n_arrays, len(args)):
            is_fine = self.reference.program.inputs[n] in self.reference.fine
            args[n] = (noise.in_float32() if is_fine else noise).rounded(args[n])
        if self.has_kinks:
            args = [*map(noise.off_kinks, args)]
        return self.own.run(args, noise), self.reference.run(args, noise)

    def _compare(
        self,
        own: Array,
        reference: Array,
        own_exact: Array,
        truth: Array,
        logic_spread: Array,
        rounding_spread: Array,
        precision: jnp.finfo,
    ) -> tuple[Array, Array, Array, Array]:
        """One output's entries in `Gaps`."""
        logic = jnp.where(truth == truth, distance(own_exact, truth), 0)
        # At a kink the two may have different slopes, and the function's own is then the truth.
        rounding = distance(_comparable(own), truth)
        to_own = jnp.where(jnp.isfinite(own_exact), distance(_comparable(own), own_exact), np.inf)
        rounding = jnp.where(truth == truth, jnp.minimum(rounding, to_own), 0)
        lost = jnp.maximum(rounding_spread, distance(_comparable(reference), truth))
        if not is_inexact(own):
            return (
                logic,
                _excess(logic, _SAFETY * logic_spread),
                rounding,
                _excess(rounding, _SAFETY * lost),
            )
        size, info = jnp.where(jnp.isfinite(truth), jnp.abs(truth), 0), jnp.finfo(own.dtype)
        least = FLOAT64_NOISE if self.coarsest.dtype == np.float64 else _LEAST_LOGIC
        spread = logic_spread + _usual(logic_spread, size)
        usual_noise = FLOAT64_NOISE * jnp.minimum(_usual(size, size), 1)
        logic_allowed = least * size + _SAFETY * (spread + usual_noise)
        last_place = float(precision.eps) * size + float(info.tiny) * float(info.eps) ** (
            info.nexp < 8
        )
        # An FFT spreads the rounding of its largest result over all others, zeros too.
        eps = min(float(self.coarsest.eps), float(np.finfo(np.float32).eps))
        shared = eps * jnp.where(size < _FILLER, size, 0).max(initial=0)
        usual = _usual(jnp.maximum(lost, float(precision.eps) * size), size)
        allowed = _ORDINARY_ULPS * last_place + _SAFETY * (lost + usual + shared)
        is_at_limit = jnp.abs(size - float(info.max)) <= allowed  # Rounding may tip it to infinity.
        allowed = jnp.where(is_at_limit, np.inf, allowed)
        return logic, _excess(logic, logic_allowed), rounding, _excess(rounding, allowed)


def _float_dtypes(program: Program) -> set[np.dtype]:
    values = [*program.inputs, *(v for node in program.walk() for v in node.outputs)]
    return {jnp.finfo(value.aval.dtype).dtype for value in values if is_inexact(value.aval)}


def _inputs_read(program: Program) -> set[int]:
    read = {*program.outputs, *(value for node in program.nodes for value in node.inputs)}
    return {n for n, value in enumerate(program.inputs) if value in read}


def _smooth(change: Array, opposite: Array) -> Array:
    """What two opposite moves both change. A slip at a tie or an edge doesn't change so."""
    least = jnp.minimum(jnp.abs(change), jnp.abs(opposite))
    return jnp.where(((change * opposite.conj()).real < 0) & (least < np.inf), least, 0)


def largest_size(a: Array) -> Array:
    """Of its finite numbers, masks aside."""
    sizes = jnp.zeros(()) if is_key(a) else jnp.abs(a).astype(np.float32)
    return jnp.where(sizes < _FILLER, sizes, 0).max(initial=0).astype(np.float32)


def _is_narrow(value: Value) -> bool:
    return is_float(value.aval) and jnp.finfo(value.aval.dtype).bits < 32


def _is_data(value: Value) -> bool:
    """Floats, pixels or quantized values, rather than positions or steps."""
    return is_inexact(value.aval) or value.aval.dtype.itemsize == 1


def _is_weights(constant: Value) -> bool:
    """Rather than a number, or a row that only rises or falls, as frequencies and schedules do."""
    axes = sum(size > 1 for size in constant.aval.shape)
    if not (is_float(constant.aval) and axes == 1) or is_traced(constant.constant):
        return is_inexact(constant.aval) and axes > 0
    steps = np.diff(np.asarray(constant.constant, np.float64).ravel())
    return bool((steps > 0).any() and (steps < 0).any())


def _comparable(a: Array) -> Array:
    a = jax.random.key_data(a) if is_key(a) else jnp.asarray(a)
    return a.astype(np.complex128 if is_complex(a) else np.float64)


def distance(a: Array, b: Array) -> Array:
    """0 between equal infinities and between NaNs, and infinite between a NaN and anything else."""
    xp = namespace(a, b)
    gap = xp.abs(a - b)
    return xp.where((a == b) | ((a != a) & (b != b)), 0, xp.where(gap == gap, gap, np.inf))


def _usual(errors: Array, sizes: Array) -> Array:
    """Of one output. An element's own sample may be small by luck."""
    counts = (sizes < _FILLER) & (errors < np.inf)
    return (jnp.sqrt(jnp.where(counts, errors, 0)).sum() / jnp.maximum(counts.sum(), 1)) ** 2


def _excess(gap: Array, allowed: Array) -> Array:
    return jnp.where((gap == 0) | (allowed == np.inf), 0, gap / allowed)


def any_above_one(excesses: Sequence[Array]) -> Array:
    return jnp.array([(excess > 1).any() for excess in excesses], bool).any()


@jax.custom_batching.custom_vmap
def _in_any_lane(flag: Array) -> Array:
    """Under `vmap`, all lanes then take the same samples, and share the moved constants."""
    return flag


@_in_any_lane.def_vmap
def _(lanes: int, is_batched: Sequence[bool], flags: Array) -> tuple[Array, bool]:
    return _in_any_lane(flags.any()), False

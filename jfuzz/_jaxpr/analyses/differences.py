"""Whether two programs differ by more than rounding explains, with no tolerance to choose.

Both run in float64, where what remains between them is a difference in logic. If none does, the
function's own rounding error is held against what the reference would lose in the same dtypes.

Both allowances are measured on the input itself: the programs run again with their values moved
by a last place or two, and the results show how far such errors carry. The samples come in
opposite pairs, so a decision that rounding could tip is tipped by one of them.
"""

from __future__ import annotations

import dataclasses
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
    namespace,
    shapes_of,
)
from jfuzz._jaxpr import internals
from jfuzz._jaxpr.analyses.constants import (
    restore,
    rounded_constants,
    wide_constants,
    without_typed_arrays,
)
from jfuzz._jaxpr.analyses.cost import cost_of
from jfuzz._jaxpr.program import Node, Program, Value
from jfuzz._jaxpr.reading.callbacks import CALLBACKS
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._jaxpr.running.evaluator import Run, Step, evaluate
from jfuzz._jaxpr.running.float64 import call_in_x64
from jfuzz._jaxpr.running.precision import (
    as_traced,
    cast,
    draws_randomly,
    is_opaque,
    may_round,
    run_in,
    widenable,
)
from jfuzz._jaxpr.running.raising import guarded_call

_SAFETY = 8.0  # An allowance is so many times the widest sample.
_FLOAT64_NOISE = 2.0**-40  # Far above float64's rounding, to cover its library functions too.
_LEAST_LOGIC = 2.0**-28  # Of a result. A wrong epsilon in one norm of a real model makes more.
_ORDINARY_ULPS = 32  # Of a result, that any way of computing it may lose.
_SAMPLES = {False: 16, True: 4}  # For a cheap pair of programs, and for a costly one.
_COSTLY = 1e7  # In the units of `Cost.work`.
_FILLER = 1e8  # Results of this size are masks, and say nothing of the others' errors.
_LARGEST_SHARED = 1 << 16  # Elements. Moving a larger value that all lanes share would copy it.
_FUEL = np.int32(1_000_000)
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Perturbation(NamedTuple):
    """How one sample moves the values of a run. Equal values move alike, as when they round."""

    salt: Array  # Its negation gives the opposite sample.
    share: Array  # Of each result.
    least: Array  # Added to that, for what underflows.
    scale: Array  # Of what rounded constants and narrow operations move by: 1, or 0 for no noise.
    for_rounding: Array

    @jax.jit  # Every operation calls it, and so its trace is made once for each shape.
    def moved(self, a: Array, share: Array, least: Array = 0.0) -> Array:
        if is_complex(a):
            return lax.complex(*(self.moved(part, share, least) for part in (a.real, a.imag)))
        if not is_float(a):
            return a
        a = cast(a, np.float64)
        bits = lax.bitcast_convert_type(a, np.uint64)
        unit = _signed_unit((bits ^ (bits >> np.uint64(32))) * self.salt)
        return a * (1 + unit * share) + unit * least * lax.sign(a)

    @jax.jit
    def rounded(self, a: Array) -> Array:
        """A result that float32 holds has come out exact in float64, and ties with its like."""
        if not is_float(a):
            return self.moved(a, self.share)
        is_exact = ~self.for_rounding & (lax.reduce_precision(a, 11, 23) == a)
        return jnp.where(is_exact, a, self.moved(a, self.share, self.least))

    def off_kinks(self, a: Array) -> Array:
        """Moves each element its own way, zeros too."""
        if not is_float(a):
            return a
        places = lax.iota(np.uint64, a.size).reshape(a.shape) + np.uint64(1)
        unit = _signed_unit(places * places * _GOLDEN * self.salt)
        return a + unit * self.scale * _FLOAT64_NOISE * (jnp.abs(a) + 2.0**-20)


def _signed_unit(bits: Array) -> Array:
    """From 1 to 2 in size. Negating the bits changes its sign."""
    sign_and_fraction, one = np.uint64(0x800F_FFFF_0000_0000), np.float64(1).view(np.uint64)
    return lax.bitcast_convert_type(bits & sign_and_fraction | one, np.float64)


@dataclasses.dataclass(eq=False)
class Side:
    """One of the two programs, with its exact constants."""

    program: Program
    varying: set[Value]
    rounded_constants: dict[Value, float]

    @property
    def unwidened(self) -> list[Node]:
        """The operations that run in their own dtypes, such as callbacks."""
        nodes = (n for n in self.program.walk() if is_opaque(n) and not draws_randomly(n))
        return [n for n in nodes if not widenable(n) and may_round(n)]

    def run(self, args: Sequence[Array], noise: Perturbation) -> Run:
        """In float64."""

        def visit(step: Step) -> list[Array]:
            node = step.node
            operands = [
                noise.moved(a, noise.scale * self.rounded_constants[v])
                if v in self.rounded_constants
                else a
                for a, v in zip(step.args, node.inputs)
            ]
            if node.name == "bitcast_convert_type" and is_float(node.inputs[0].aval):
                eps = float(jnp.finfo(node.inputs[0].aval.dtype).eps)  # It rounds its operand.
                operands = [noise.moved(operands[0], noise.scale * eps)]
            if call := widenable(node):
                return call.in_float64(operands, noise.share, noise.salt, noise.for_rounding)
            if node.name in CALLBACKS:
                results = guarded_call(node, as_traced(operands, node.inputs), "sequential")[:-1]
            else:
                results = run_in(np.float64, node, operands)
            if _approximates(node):
                eps = float(jnp.finfo(node.outputs[0].aval.dtype).eps)
                return [
                    noise.moved(a, jnp.maximum(noise.scale * eps, noise.share)) for a in results
                ]
            if not may_round(node) or draws_randomly(node):
                return results
            is_shared = node.outputs[0] not in self.varying and results[0].size > _LARGEST_SHARED
            return results if is_shared else [*map(noise.rounded, results)]

        return evaluate(
            self.program, args, _FUEL, visit=visit, lift=lambda a: cast(a, np.float64), exact=True
        )


def _approximates(node: Node) -> bool:
    """JAX's special functions choose their series for the dtype that they are traced in."""
    if not may_round(node) or draws_randomly(node):
        return False
    return is_opaque(node) or node.origin.is_inside(internals.SPECIAL_FUNCTIONS)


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
        work = sum(cost_of(program, program.inputs).work for program in programs)
        self.samples = _SAMPLES[work > _COSTLY]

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
            leaves = zip(own, reference, *exact, *spreads)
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

        def sample(state: _Sampling) -> _Sampling:
            is_first, wanted = state.number == 0, doubts(state)
            runs = self._run(args, self._noise(state.number, wanted[1]))
            outputs = [[*map(_comparable, run.outputs)] for run in runs]
            exact = choose(is_first, outputs, state.exact)
            moved = [[*map(distance, *pair)] for pair in zip(outputs, exact)]
            wider = [[*map(jnp.add, *moved)], moved[1]]
            spreads = [
                choose(wanted[n], [*map(jnp.maximum, wider[n], state.spreads[n])], state.spreads[n])
                for n in range(2)
            ]
            ended = jnp.where(is_first, (runs[0].fuel > 0) & (runs[1].fuel > 0), state.ended)
            gaps = gaps_of(exact, spreads, ended)
            return _Sampling(state.number + 1, exact, ended, spreads, state.counts + wanted, gaps)

        def goes_on(state: _Sampling) -> Array:
            return (state.number == 0) | _in_any_lane(doubts(state).any())

        outputs = [[jnp.zeros_like(_comparable(a)) for a in side] for side in (own, reference)]
        zeros = [jnp.zeros(a.shape, np.float64) for a in outputs[0]]
        none = Gaps(zeros, zeros, zeros, zeros, np.False_)
        start = _Sampling(
            np.int32(0), outputs, np.False_, [zeros, zeros], np.zeros(2, np.int32), none
        )
        return lax.while_loop(goes_on, sample, start).gaps

    def _noise(self, number: Array, for_rounding: Array) -> Perturbation:
        """Sample 0 has none."""
        pair = ((number + 1) // 2).astype(np.uint64) * _GOLDEN
        salt = (pair ^ (pair >> np.uint64(29))) * _GOLDEN | np.uint64(1)
        info, scale = self.coarsest, (number > 0).astype(np.float64)
        underflow = info.smallest_subnormal if info.nexp < np.finfo(np.float32).nexp else info.tiny
        share = jnp.where(for_rounding, float(info.eps), _FLOAT64_NOISE) * scale
        least = jnp.where(for_rounding, float(underflow), 0.0)
        salt = jnp.where(number % 2 == 1, salt, -salt)
        return Perturbation(salt, share, least, scale, for_rounding)

    def _run(self, args: list[Array], noise: Perturbation) -> tuple[Run, Run]:
        args = [cast(a, np.float64) for a in args]
        args[self.n_arrays :] = map(noise.rounded, args[self.n_arrays :])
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
        least = _FLOAT64_NOISE if self.coarsest.dtype == np.float64 else _LEAST_LOGIC
        spread = logic_spread + _usual(logic_spread, size)
        usual_noise = _FLOAT64_NOISE * jnp.minimum(_usual(size, size), 1)
        logic_allowed = least * size + _SAFETY * (spread + usual_noise)
        last_place = float(self.coarsest.eps) * size + float(info.tiny) * float(info.eps) ** (
            info.nexp < 8
        )
        # An FFT spreads the rounding of its largest result over all others, zeros too.
        eps = min(float(self.coarsest.eps), float(np.finfo(np.float32).eps))
        shared = eps * jnp.where(size < _FILLER, size, 0).max(initial=0)
        allowed = _ORDINARY_ULPS * last_place + _SAFETY * (lost + _usual(lost, size) + shared)
        is_at_limit = jnp.abs(size - float(info.max)) <= allowed  # Rounding may tip it to infinity.
        allowed = jnp.where(is_at_limit, np.inf, allowed)
        return logic, _excess(logic, logic_allowed), rounding, _excess(rounding, allowed)


def _float_dtypes(program: Program) -> set[np.dtype]:
    values = [*program.inputs, *(v for node in program.walk() for v in node.outputs)]
    return {jnp.finfo(value.aval.dtype).dtype for value in values if is_inexact(value.aval)}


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

"""Runs a program in float64 with its values moved a little, as rounding would move them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.types import (
    Array,
    is_complex,
    is_float,
)
from jfuzz._jaxpr import internals
from jfuzz._jaxpr.program import Node, Program, Value
from jfuzz._jaxpr.reading.callbacks import CALLBACKS
from jfuzz._jaxpr.running.evaluator import Run, Step, evaluate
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

FLOAT64_NOISE = 2.0**-40  # Far above float64's rounding, to cover its library functions too.
LARGEST_SHARED = 1 << 16  # Elements. Moving a larger value that all lanes share would copy it.
_FLAT_SOMEWHERE = frozenset("exp exp2 logistic tanh erf erfc cos cosh".split())
_FUEL = np.int32(1_000_000)
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Perturbation(NamedTuple):
    """How one sample moves the values of a run. Equal values move alike, as when they round."""

    salt: Array  # Its negation gives the opposite sample.
    share: Array  # Of each result.
    least: Array  # Added to that, for what underflows.
    scale: Array  # Of what rounded constants and narrow operations move by: 1, or 0 for no noise.
    for_rounding: Array

    @classmethod
    def of(cls, number: Array, for_rounding: Array, info: jnp.finfo) -> Perturbation:
        """Sample 0 has none. `info` is that of the coarsest dtype."""
        pair = ((number + 1) // 2).astype(np.uint64) * _GOLDEN
        salt = (pair ^ (pair >> np.uint64(29))) * _GOLDEN | np.uint64(1)
        scale = (number > 0).astype(np.float64)
        underflow = info.smallest_subnormal if info.nexp < np.finfo(np.float32).nexp else info.tiny
        share = jnp.where(for_rounding, float(info.eps), FLOAT64_NOISE) * scale
        least = jnp.where(for_rounding, float(underflow), 0.0)
        salt = jnp.where(number % 2 == 1, salt, -salt)
        return cls(salt, share, least, scale, for_rounding)

    @jax.jit  # Every operation calls it, and so its trace is made once for each shape.
    def moved(self, a: Array, share: Array, least: Array = 0.0) -> Array:
        if is_complex(a):
            return lax.complex(*(self.moved(part, share, least) for part in (a.real, a.imag)))
        if not is_float(a):
            return a
        unit = self._unit(a := cast(a, np.float64))
        return a * (1 + unit * share) + unit * least * lax.sign(a)

    def _unit(self, a: Array) -> Array:
        bits = lax.bitcast_convert_type(a, np.uint64)
        return _signed_unit((bits ^ (bits >> np.uint64(32))) * self.salt)

    @jax.jit
    def flattened(self, result: Array, operand: Array) -> Array:
        """Where a curve is flat, unequal operands round to one result, which is no true tie."""
        is_exact = (operand == 0) | jnp.isinf(operand)
        moved = result * (1 + self._unit(operand) * self.share)
        return jnp.where(self.for_rounding | is_exact, self.rounded(result), moved)

    @jax.jit
    def rounded(self, a: Array) -> Array:
        """A result that float32 holds has come out exact in float64, and ties with its like."""
        if not is_float(a):
            return self.moved(a, self.share)
        is_exact = ~self.for_rounding & (lax.reduce_precision(a, 11, 23) == a)
        return jnp.where(is_exact, a, self.moved(a, self.share, self.least))

    def in_float32(self) -> Perturbation:
        """For values that half precision never touches."""
        info = np.finfo(np.float32)
        share, least = jnp.minimum(self.share, info.eps), jnp.minimum(self.least, info.tiny)
        return self._replace(share=share, least=least)

    def off_kinks(self, a: Array) -> Array:
        """Moves each element its own way, zeros too."""
        if not is_float(a):
            return a
        places = lax.iota(np.uint64, a.size).reshape(a.shape) + np.uint64(1)
        unit = _signed_unit(places * places * _GOLDEN * self.salt)
        return a + unit * self.scale * FLOAT64_NOISE * (jnp.abs(a) + 2.0**-20)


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
    fine: Collection[Value] = ()  # Those that keep float32's precision where others have less.

    @property
    def unwidened(self) -> list[Node]:
        """The operations that run in their own dtypes, such as callbacks."""
        nodes = (n for n in self.program.walk() if is_opaque(n) and not draws_randomly(n))
        return [n for n in nodes if not widenable(n) and may_round(n)]

    def run(self, args: Sequence[Array], noise: Perturbation) -> Run:
        """In float64."""
        in_float32 = noise.in_float32()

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
            # No other step moves a table of weights, so its rows move as they are looked up.
            looks_up = (
                node.name == "gather"
                and node.inputs[0] not in self.varying
                and is_float(results[0])
            )
            if not (may_round(node) or looks_up) or draws_randomly(node):
                return results
            is_shared = node.outputs[0] not in self.varying and results[0].size > LARGEST_SHARED
            own = in_float32 if node.outputs[0] in self.fine else noise
            if node.name in _FLAT_SOMEWHERE and is_float(results[0]) and not is_shared:
                return [own.flattened(results[0], cast(operands[0], np.float64))]
            return results if is_shared else [*map(own.rounded, results)]

        return evaluate(
            self.program, args, _FUEL, visit=visit, lift=lambda a: cast(a, np.float64), exact=True
        )


def _approximates(node: Node) -> bool:
    """JAX's special functions choose their series for the dtype that they are traced in."""
    if not may_round(node) or draws_randomly(node):
        return False
    return is_opaque(node) or node.origin.is_inside(internals.SPECIAL_FUNCTIONS)

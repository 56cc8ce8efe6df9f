"""Compares what `jax.grad` says with finite differences, along random directions.

Both run in float64, so rounding is no excuse. What is left to rule out are kinks, where there is
no derivative, and staircases such as bisection, whose true slope shows only from afar.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jfuzz._core.noise import Noise
from jfuzz._core.types import Array, InputError, PyTree, is_float
from jfuzz._jaxpr import internals
from jfuzz._jaxpr.analyses.ranges import Range, RangePass
from jfuzz._jaxpr.internals import HIGH_LEVEL, RULES
from jfuzz._jaxpr.program import Node, Program
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._jaxpr.running import float64
from jfuzz._jaxpr.running.evaluator import evaluate
from jfuzz._jaxpr.running.precision import cast, draws_randomly, evaluate_in, is_opaque

_DIRECTIONS = 12
_LADDER = 7.0  # From one step size to the next.
_WIDEST_STEP = 0.3


def is_users_rule(node: Node) -> bool:
    """JAX's own functions have forward rules."""
    return node.name == "custom_vjp_call" or (node.name in RULES and definition_of(node)[1] != "")


def definition_of(rule: Node) -> tuple[str, str]:
    """The name of a function that has a custom derivative, and unless it is JAX's, its line."""
    if rule.name == HIGH_LEVEL:
        return rule.origin.called or rule.name, ""
    return internals.definition_of(rule.params["call_jaxpr"])


def _pattern(number: Any, name: str, shape: tuple[int, ...]) -> Array:
    """Random signs, and sizes from 0.5 to 1.5: no element is left out."""
    noise = Noise(jnp.uint32(7), jnp.uint32(7)).fold(jnp.asarray(number))
    centred = 2 * noise.uniform(name, shape) - 1
    return jnp.where(centred < 0, centred - 0.5, centred + 0.5)


class SlopeCheck:
    """Of `fn(*args)`, for the arguments that `shares` gives a share of each direction."""

    def __init__(
        self, fn: Callable[..., PyTree], args: Sequence[Array], shares: dict[int, float]
    ) -> None:
        self.fn, self.args, self.shares = fn, list(args), shares
        self.moving = [args[n] for n in shares]
        self.gradient = self._gradient(*args)

    def _total(self, *args: Array) -> tuple[Array, Array]:
        """The outputs under random weights, as a softmax's plain sum has no slope; their size."""
        outputs = [a for a in jax.tree.leaves(self.fn(*args)) if is_float(a)]
        if not outputs:
            raise InputError("There is no float output to differentiate. Pick one with of=.")
        terms = jnp.concatenate([a.ravel().astype(_at_least_single(outputs)) for a in outputs])
        terms = jnp.where(jnp.isfinite(terms), terms, 0)
        if terms.size > 1:
            terms *= _pattern(0, "outputs", terms.shape).astype(terms.dtype)
        return terms.sum(), jnp.abs(terms).sum() / math.sqrt(max(terms.size, 1))

    def _gradient(self, *args: Array) -> list[Array]:
        return list(jax.grad(self._total, tuple(self.shares), has_aux=True)(*args)[0])

    def _direction(self, number: Any, moving: Sequence[Array], dtype: DTypeLike) -> list[Array]:
        return [
            _pattern(number, str(n), a.shape).astype(dtype)
            * (share * jnp.maximum(jnp.abs(a.astype(dtype)), 1))
            for (n, share), a in zip(self.shares.items(), moving)
        ]

    def drift(self) -> Array | None:
        """How far the user's own rules move the slope. Unlike `compare`, this has a gradient."""
        if not any(map(is_users_rule, trace(self._total, *self.args, rules=True)[0].walk())):
            return None
        program, _ = trace(self._total, *self.args)
        direction = self._direction(0, self.moving, jnp.float32)
        given = {n: v.astype(a.dtype) for n, v, a in zip(self.shares, direction, self.moving)}
        tangents = [given.get(n) for n in range(len(self.args))]
        try:
            plain = float64.tangents_of(lambda *a: evaluate(program, a)[0], self.args, tangents)[0]
        except Exception:  # Often the very reason for the rule. Each primitive has its own error.
            return None
        return jnp.abs(_dot(self.gradient, direction) - plain.astype(jnp.float32))

    def compare(self, atol: float, rtol: float, thorough: bool) -> dict[str, Array]:
        """Both slopes per unit of length, and their gap over what is allowed: above 1 is wrong.

        Unless `thorough`, a kink may now and then pass for a wrong slope.
        """
        values, captured = trace(self._total, *self.args, opens=True)[0].without_tracers()
        slopes, more = trace(self._gradient, *self.args, opens=True)[0].without_tracers()
        epsilon = _resolution(values, self.shares)
        steps = [max(3 * math.sqrt(epsilon), 1e-7)]
        while len(steps) < 2 or steps[-1] * _LADDER < _WIDEST_STEP:
            steps.append(steps[-1] * _LADDER)
        steps = steps if thorough else [steps[0], steps[max(len(steps) - 2, 1)]]
        operands, structure = jax.tree.flatten((self.args, captured, more, self.gradient))

        def in_float64(*flat: Array) -> list[Array]:
            args, captured, more, narrow = jax.tree.unflatten(structure, flat)
            exact = evaluate_in(np.float64, slopes, [*args, *more])
            moving = [cast(args[n], np.float64) for n in self.shares]

            def moved(direction: list[Array], step: Array) -> list[Array]:
                new = {n: a + step * v for n, a, v in zip(self.shares, moving, direction)}
                point = [new.get(n, a) for n, a in enumerate(args)]
                return evaluate_in(np.float64, values, [*point, *captured])

            def along(direction: list[Array]) -> Any:
                signed = np.array([0.0, *steps, *(-step for step in steps)])
                totals, sizes = lax.map(lambda step: moved(direction, step), signed)
                centre, (above, below) = totals[0], totals[1:].reshape(2, -1)
                parts = [g * v for g, v in zip(exact, direction)]
                largest = jnp.stack([jnp.abs(v).max() for v in direction]).max()
                allowed = atol * largest + rtol * jnp.sqrt(_dot(parts, parts))
                return (
                    jnp.stack([_dot(direction, narrow), _dot(direction, exact)]),
                    (above - below) / (2 * np.array(steps)),
                    jnp.abs(above[0] + below[0] - 2 * centre) / steps[0],
                    allowed + 8 * epsilon * sizes[0] / steps[0],
                    jnp.sqrt(_dot(direction, direction)) * jnp.sign(direction[0].ravel()[0]),
                )

            if not thorough:
                only = along(self._direction(0, moving, np.float64))
                return _verdict(atol, *(a[None] for a in only))
            # Each direction alone, and then their sum.
            ranges = np.array([*((n, n + 1) for n in range(_DIRECTIONS)), (0, _DIRECTIONS)])
            return _verdict(atol, *lax.map(lambda ends: along(self._blend(ends, moving)), ranges))

        found = float64.call_in_x64(in_float64, operands, None, f"{atol} {rtol}")
        return dict(zip(("gradient", "differences", "excess", "tested"), found))

    def _blend(self, ends: Array, moving: list[Array]) -> list[Array]:
        def add(number: Array, total: list[Array]) -> list[Array]:
            return [a + v for a, v in zip(total, self._direction(number, moving, np.float64))]

        total = lax.fori_loop(ends[0], ends[1], add, [jnp.zeros_like(a) for a in moving])
        return [a / jnp.sqrt((ends[1] - ends[0]).astype(a.dtype)) for a in total]


def _verdict(
    atol: float, claims: Array, secants: Array, bends: Array, allowed: Array, lengths: Array
) -> list[Array]:
    """Every argument has a row for each direction. `secants` has a column for each step size."""
    slope = secants[:, 0]
    gap = jnp.abs(claims - slope[:, None]).min(1)
    doubt = bends.max()
    if len(slope) > 1:
        # A median of tied values has no bend, but its slopes don't add up.
        doubt += jnp.abs(slope[-1] - slope[:-1].sum() / math.sqrt(_DIRECTIONS))
        doubt += 2 * jnp.abs(secants[:, 1] - slope).max()
    right_from_afar = (jnp.abs(secants - claims[:, 1:]) < gap[:, None] / 4).any(1)
    excess = gap / (allowed + 10 * doubt + 1e-300)
    # Where a pole, a cusp or a whole wave fits in a step, the slope is steeper than any secant.
    resolved = doubt <= atol + jnp.abs(slope).max() / 2
    excess = jnp.where(jnp.isfinite(gap + excess) & ~right_from_afar & resolved, excess, 0)
    worst = excess.argmax()
    found = claims[worst, 0] / lengths[worst], slope[worst] / lengths[worst], excess[worst]
    # Where rounding allows a gap as wide as the slope, a rule could be anything.
    tested = (allowed + 10 * doubt < jnp.abs(slope) / 2).any() | (
        allowed < 4 * atol * jnp.abs(lengths)
    ).any()
    return [*(a.astype(jnp.float32) for a in found), tested]


def _dot(first: Sequence[Array], second: Sequence[Array]) -> Array:
    dtype = _at_least_single([*first, *second])
    terms = [jnp.sum(a.astype(dtype) * b.astype(dtype)) for a, b in zip(first, second)]
    return sum(terms[1:], terms[0])


def _at_least_single(arrays: Sequence[Array]) -> Any:
    return np.float64 if any(a.dtype == np.float64 for a in arrays) else np.float32


def _resolution(program: Program, moving: Any) -> float:
    """The epsilon of the coarsest step that can't be run in float64, such as a callback."""
    ranges = RangePass()
    ranges.run(program, [Range(varies=n in moving) for n in range(len(program.inputs))])
    coarse = [
        value.aval.dtype
        for node, operands in ranges.operands.items()
        for value, known in zip(node.inputs, operands)
        if known.varies and is_float(value.aval) and (is_opaque(node) or draws_randomly(node))
    ]
    return max(float(jnp.finfo(dtype).eps) for dtype in [np.float64, *coarse])

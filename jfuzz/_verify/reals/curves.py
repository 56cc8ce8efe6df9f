"""Smooth functions of one variable, and where each has a given slope."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jfuzz._core.types import Array
from jfuzz._verify.reals.graph import LARGEST

Points = Callable[[Array, Array, Array], list[Array]]


class Shape(NamedTuple):
    """A function `f`, its range, and whether it is defined from `low` to `high`.

    `f(x) - slope * x` is least and greatest at the ends or at `turns(slope, low, high)`, which
    may hold NaN and points outside the interval too.
    """

    f: Callable[[Array], Array]
    turns: Points
    least: float = -math.inf
    most: float = math.inf
    defined: Callable[[Array, Array], Array] = lambda low, high: jnp.maximum(-low, high) <= LARGEST


def _both_signs(point: Callable[[Array], Array]) -> Points:
    return lambda slope, low, high: [-point(slope), point(slope)]


def _periodic(phase: float) -> Points:
    def turns(slope: Array, low: Array, high: Array) -> list[Array]:
        angle, turn = jnp.arccos(jnp.clip(slope, -1, 1)), 2 * math.pi
        bases = phase + angle, phase - angle
        first = [base + turn * jnp.ceil((low - base) / turn) for base in bases]
        return first + [base + turn * jnp.floor((high - base) / turn) for base in bases]

    return turns


def _few_turns(low: Array, high: Array) -> Array:
    return jnp.maximum(-low, high) < 1e6


def power(exponent: float) -> Shape:
    whole = exponent == int(exponent)

    def f(x: Array) -> Array:
        if whole:
            return lax.integer_pow(x, int(exponent))
        return jnp.sqrt(x) if exponent == 0.5 else x**exponent

    def turns(slope: Array, low: Array, high: Array) -> list[Array]:
        point = jnp.abs(slope / exponent) ** (1 / (exponent - 1))
        return [-point, point]

    def defined(low: Array, high: Array) -> Array:
        finite = jnp.maximum(-low, high) <= LARGEST
        if exponent < 0:
            return finite & ((low > 0) | (high < 0) & whole)
        return finite & ((low >= 0) | whole)

    return Shape(f, turns, -math.inf if whole and exponent % 2 else 0, math.inf, defined)


def _above(pole: float) -> Callable[[Array, Array], Array]:
    return lambda low, high: (low > pole) & (high <= LARGEST)


SHAPES = {
    "exp": Shape(jnp.exp, lambda slope, *_: [jnp.log(slope)], 0),
    "expm1": Shape(jnp.expm1, lambda slope, *_: [jnp.log(slope)], -1),
    "log": Shape(jnp.log, lambda slope, *_: [1 / slope], defined=_above(0)),
    "log1p": Shape(jnp.log1p, lambda slope, *_: [1 / slope - 1], defined=_above(-1)),
    "logistic": Shape(lax.logistic, _both_signs(lambda s: 2 * jnp.arccosh(lax.rsqrt(4 * s))), 0, 1),
    "tanh": Shape(jnp.tanh, _both_signs(lambda s: jnp.arccosh(lax.rsqrt(s))), -1, 1),
    "atan": Shape(jnp.arctan, _both_signs(lambda s: jnp.sqrt(1 / s - 1))),
    "erf": Shape(lax.erf, _both_signs(lambda s: jnp.sqrt(-jnp.log(s * math.pi**0.5 / 2)))),
    "erfc": Shape(lax.erfc, _both_signs(lambda s: jnp.sqrt(-jnp.log(-s * math.pi**0.5 / 2)))),
    "sin": Shape(jnp.sin, _periodic(0), -1, 1, _few_turns),
    "cos": Shape(jnp.cos, _periodic(-math.pi / 2), -1, 1, _few_turns),
}

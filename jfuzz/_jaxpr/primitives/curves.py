"""Smooth functions of one variable: where each is defined, its range, and where it has a slope."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy  # It loads `special` on first use, which keeps `import jfuzz` quick.
from jax import lax

from jfuzz._core.types import Array

INF = math.inf
Ends = tuple[float, float]
Points = Callable[[Array, Array, Array], list[Array]]
_LOG_2 = math.log(2)


class Planes(NamedTuple):
    """What a linear bound needs.

    `f(x) - slope * x` is least and greatest at the ends or at `turns(slope, low, high)`, which
    may hold NaN and points outside the interval too.
    """

    f: Callable[[Array], Array]
    turns: Points


class Curve(NamedTuple):
    """A function of one variable.

    Attributes:
        exact: The function in NumPy's float64.
        domain: Outside it the result is NaN.
        image: No computed result is outside it.
        scales: Whether its relative error grows with the operand, as if that were rounded first.
    """

    exact: Callable[[np.ndarray], np.ndarray]
    domain: Ends = (-INF, INF)
    image: Ends = (-INF, INF)
    planes: Planes | None = None
    scales: bool = False
    monotonic: bool = True


def _at(f: Callable[[Array], Array], point: Callable[[Array], Array]) -> Planes:
    return Planes(f, lambda slope, low, high: [point(slope)])


def _at_both_signs(f: Callable[[Array], Array], point: Callable[[Array], Array]) -> Planes:
    return Planes(f, lambda slope, low, high: [-point(slope), point(slope)])


def _periodic(f: Callable[[Array], Array], phase: float) -> Planes:
    def turns(slope: Array, low: Array, high: Array) -> list[Array]:
        angle, turn = jnp.arccos(jnp.clip(slope, -1, 1)), 2 * math.pi
        bases = phase + angle, phase - angle
        first = [base + turn * jnp.ceil((low - base) / turn) for base in bases]
        return first + [base + turn * jnp.floor((high - base) / turn) for base in bases]

    return Planes(f, turns)


def power(exponent: float) -> Planes:
    def f(x: Array) -> Array:
        if exponent == int(exponent):
            return lax.integer_pow(x, int(exponent))
        return jnp.sqrt(x) if exponent == 0.5 else x**exponent

    return _at_both_signs(f, lambda slope: jnp.abs(slope / exponent) ** (1 / (exponent - 1)))


def _bell(slope: Array) -> Array:
    return jnp.sqrt(-jnp.log(slope * math.pi**0.5 / 2))


_ALL, _NOT_NEGATIVE, _UNIT = (-INF, INF), (0.0, INF), (-1.0, 1.0)

CURVES = {
    "exp": Curve(np.exp, _ALL, _NOT_NEGATIVE, _at(jnp.exp, jnp.log), scales=True),
    "exp2": Curve(
        np.exp2, _ALL, _NOT_NEGATIVE, _at(jnp.exp2, lambda s: jnp.log2(s / _LOG_2)), scales=True
    ),
    "expm1": Curve(np.expm1, _ALL, (-1, INF), _at(jnp.expm1, jnp.log), scales=True),
    "exp2m1": Curve(lambda x: np.expm1(_LOG_2 * x), _ALL, (-1, INF), scales=True),
    "log": Curve(np.log, _NOT_NEGATIVE, _ALL, _at(jnp.log, lambda s: 1 / s)),
    "log2": Curve(np.log2, _NOT_NEGATIVE, _ALL, _at(jnp.log2, lambda s: 1 / (s * _LOG_2))),
    "log1p": Curve(np.log1p, (-1, INF), _ALL, _at(jnp.log1p, lambda s: 1 / s - 1)),
    "log2p1": Curve(lambda x: np.log1p(x) / _LOG_2, (-1, INF)),
    "sqrt": Curve(np.sqrt, _NOT_NEGATIVE, _NOT_NEGATIVE),
    "rsqrt": Curve(lambda x: 1 / np.sqrt(np.abs(x)), _NOT_NEGATIVE),
    "cbrt": Curve(np.cbrt),
    "logistic": Curve(
        lambda x: scipy.special.expit(x),
        image=(0, 1),
        planes=_at_both_signs(lax.logistic, lambda s: 2 * jnp.arccosh(lax.rsqrt(4 * s))),
        scales=True,
    ),
    "tanh": Curve(
        np.tanh, _ALL, _UNIT, _at_both_signs(jnp.tanh, lambda s: jnp.arccosh(lax.rsqrt(s)))
    ),
    "erf": Curve(lambda x: scipy.special.erf(x), planes=_at_both_signs(lax.erf, _bell)),
    "erfc": Curve(
        lambda x: scipy.special.erfc(x),
        image=_NOT_NEGATIVE,
        planes=_at_both_signs(lax.erfc, lambda s: _bell(-s)),
        scales=True,
    ),
    "erf_inv": Curve(lambda x: scipy.special.erfinv(x), _UNIT),
    "atan": Curve(np.arctan, planes=_at_both_signs(jnp.arctan, lambda s: jnp.sqrt(1 / s - 1))),
    "asin": Curve(np.arcsin, _UNIT),
    "acos": Curve(np.arccos, _UNIT, _NOT_NEGATIVE),
    "atanpi": Curve(lambda x: np.arctan(x) / np.pi),
    "asinpi": Curve(lambda x: np.arcsin(x) / np.pi, _UNIT),
    "acospi": Curve(lambda x: np.arccos(x) / np.pi, _UNIT, _NOT_NEGATIVE),
    "sinh": Curve(np.sinh, scales=True),
    "asinh": Curve(np.arcsinh),
    "acosh": Curve(np.arccosh, (1, INF), _NOT_NEGATIVE),
    "atanh": Curve(np.arctanh, _UNIT),
    "cosh": Curve(np.cosh, image=_NOT_NEGATIVE, scales=True, monotonic=False),
    "sin": Curve(np.sin, _ALL, _UNIT, _periodic(jnp.sin, 0), monotonic=False),
    "cos": Curve(np.cos, _ALL, _UNIT, _periodic(jnp.cos, -math.pi / 2), monotonic=False),
}

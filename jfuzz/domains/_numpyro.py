"""NumPyro's constraints as domains. They are known by their names, so nothing is imported."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Protocol, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.arrays import product
from jfuzz._core.codes import Region
from jfuzz._core.types import Array, InputError, PyTree, is_complex, is_float, is_key
from jfuzz._jaxpr.running.tangents import follow
from jfuzz.domains import _surfaces as surfaces
from jfuzz.domains._base import Chart, Leaf, leaves_of, per_leaf
from jfuzz.domains._complex import real_leaf, whole
from jfuzz.domains._intervals import Bounded
from jfuzz.domains._ordering import Order
from jfuzz.domains._probabilities import SimplexChart
from jfuzz.domains._rounding import limits, nearest, round_toward


class Support(Protocol):
    """A NumPyro constraint. Which of the attributes it has depends on its kind."""

    event_dim: int
    lower_bound: Array
    upper_bound: Array
    base_constraint: Support

    def __call__(self, x: Array) -> Array: ...

    def feasible_like(self, prototype: Array) -> Array: ...


def _is_numpyros(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "numpyro"


def is_constraint(node: object) -> TypeGuard[Support]:
    return any(k.__name__ == "Constraint" and _is_numpyros(k) for k in type(node).__mro__)


def _least_positive(dtype: np.dtype) -> float:
    """Only float16 keeps its subnormals on every back end."""
    limit = jnp.finfo(dtype)
    return float(limit.smallest_subnormal if dtype == np.float16 else limit.tiny)


def _beyond(bound: np.ndarray, leaf: Leaf, direction: int) -> np.ndarray:
    """The first value of the leaf's dtype past an open bound."""
    if not is_float(leaf):
        return direction * (np.floor(direction * np.float64(bound)) + 1)
    edge, least = nearest(bound, leaf.dtype), _least_positive(leaf.dtype)
    past = np.nextafter(edge, np.array(direction * np.inf, leaf.dtype)).astype(np.float64)
    return np.where(np.isinf(bound), bound, np.where(abs(past) < least, direction * least, past))


def _as_compared(bound: Array, leaf: Leaf) -> np.ndarray:
    """NumPyro rounds a bound before it compares, so float32(0.7), a little less, is in [0.7, 2]."""
    exact = per_leaf("The constraint's bound", bound, leaf)[0]
    if not is_float(leaf):
        return exact
    rounded = nearest(exact, jnp.result_type(leaf.dtype, *jax.tree.leaves(bound))).astype(
        np.float64
    )
    return np.where(np.isinf(exact), exact, rounded)


def _between(leaf: Leaf, low: Array, high: Array, open_ends: Array = False) -> Bounded:
    """Elements with an infinite end are searched on a log scale."""
    if is_complex(leaf):
        raise InputError(f"{leaf.name} is complex, which only constraints.complex allows.")
    low, high = _as_compared(low, leaf), _as_compared(high, leaf)
    is_unbounded = np.isinf(low) | np.isinf(high)
    hull = float(low.min()), float(high.max())
    if np.any(open_ends):
        low = np.where(open_ends, _beyond(low, leaf, 1), low)
        high = np.where(open_ends, _beyond(high, leaf, -1), high)
    least, most = limits(leaf.dtype)
    chart = Bounded(leaf, *(np.clip(np.asarray(end, float), least, most) for end in (low, high)))
    if is_unbounded.any():
        chart.log_floor = is_unbounded * (_least_positive(leaf.dtype) if is_float(leaf) else 1.0)
    if is_float(leaf):
        chart.hull = hull  # Next to an open end, the square of a value is already on it.
    return chart


class _WholeFloats(surfaces.Surface):
    rank = 0

    def __init__(self, leaf: Leaf, low: np.ndarray, high: np.ndarray) -> None:
        super().__init__(leaf)
        self.low = round_toward(np.ceil(low), leaf.dtype, 1).astype(self.wide)
        self.high = round_toward(np.floor(high), leaf.dtype, -1).astype(self.wide)
        self.hull = float(self.low.min()), float(self.high.max())
        self.log_floor = np.isinf(high) * 1.0

    def build(self, code: Array) -> Array:
        return follow(jnp.round(code), code)


def _whole_numbers(support: Support, leaf: Leaf, low: Array, high: Array) -> Chart:
    if not is_float(leaf):
        return _between(leaf, low, high)
    ends = (per_leaf("The constraint's bound", end, leaf)[0].astype(float) for end in (low, high))
    return _Checked(_WholeFloats(leaf, *ends), support, leaf)


def _ordered(leaf: Leaf, low: float) -> Chart:
    chart = _between(leaf, low, math.inf, open_ends=True)
    chart.constraint = Order(leaf, strict=True)
    return chart


def _lower_cholesky(support: Support, leaf: Leaf) -> Chart:
    surfaces.require_shape(repr(support), leaf, 2)
    rows, columns = np.indices(leaf.shape[-2:])
    low, high = np.where(rows > columns, -np.inf, 0), np.where(rows >= columns, np.inf, 0)
    return _between(leaf, low, high, open_ends=rows == columns)


class _CorrelationFactor(surfaces.Surface):
    """Lower triangular, with rows of length 1 and a positive diagonal."""

    rank, hull = 2, (-1.0, 1.0)

    def __init__(self, leaf: Leaf) -> None:
        surfaces.require_shape("A correlation constraint", leaf, 2)
        super().__init__(leaf)
        rows, columns = np.indices(leaf.shape[-2:])
        least = math.sqrt(_least_positive(leaf.dtype)) * len(rows) ** 0.5
        self.low = np.where(rows == columns, 16 * least, -1.0 * (rows > columns))
        self.high = 1.0 * (rows >= columns)

    def build(self, code: Array) -> Array:
        return jnp.clip(surfaces.unit(code), -1, 1)


class _Correlation(_CorrelationFactor):
    def encode(self, values: Array) -> Array:
        return jnp.linalg.cholesky(values)

    def build(self, code: Array) -> Array:
        n, factor = code.shape[-1], super().build(code)
        # Drawn toward the identity by more than rounding can take from an eigenvalue.
        lower = jnp.tril(product(factor, factor.mT), -1) / (1 + 4 * n * self.epsilon)
        return lower + lower.mT + np.eye(n, dtype=self.wide)


class _L1Ball(surfaces.Surface):
    hull = (-1.0, 1.0)

    def build(self, code: Array) -> Array:
        return code / jnp.maximum(abs(code).sum(-1, keepdims=True), 1)


class _ZeroSum(surfaces.Surface):
    def __init__(self, leaf: Leaf, rank: int) -> None:
        self.rank = rank
        super().__init__(leaf)
        self.high = limits(leaf.dtype)[1] / (2**rank * math.prod(leaf.shape[-rank:]))
        self.low, self.log_floor = -self.high, np.array(_least_positive(leaf.dtype))

    def build(self, code: Array) -> Array:
        for axis in range(-self.rank, 0):
            code = code - code.mean(axis, keepdims=True)
        return code


class _Counts(surfaces.Surface):
    """The code holds weights, by which the total is dealt out."""

    low = 0.0

    def __init__(self, leaf: Leaf, total: Array) -> None:
        super().__init__(leaf)
        self.total = np.asarray(total, self.wide)[..., None]
        self.hull = 0.0, float(self.total.max())

    def encode(self, values: Array) -> Array:
        return values / np.maximum(self.total, 1)

    def build(self, code: Array) -> Array:
        running = jnp.cumsum(code, -1)
        shares = running / jnp.maximum(running[..., -1:], 1e-30) * self.total
        dealt = lax.cummax(
            jnp.minimum(jnp.round(lax.stop_gradient(shares)), self.total), code.ndim - 1
        )
        is_last = np.arange(code.shape[-1]) == code.shape[-1] - 1
        return jnp.diff(jnp.where(is_last, self.total, follow(dealt, shares)), prepend=0)


class _Checked(Chart):
    """`inner`, with the constraint itself as the judge of seeds and of what rounding has left."""

    is_maskable = False

    def __init__(self, inner: Chart, support: Support, leaf: Leaf) -> None:
        self.inner, self.support, self.leaf = inner, support, leaf
        self.code, self.hull, self.log_floor = inner.code, inner.hull, inner.log_floor

    def stand_in(self, like: Array) -> Array:
        return jnp.asarray(self.support.feasible_like(like)).astype(like.dtype)

    def region(self, seeds: Array) -> Region:
        return self.inner.region(seeds)

    def decode(self, code: Array, seed: Array) -> Array:
        value = self.inner.decode(code, seed)
        holds = self._holds(lax.stop_gradient(value))
        return jnp.where(holds.reshape(holds.shape + (1,) * (value.ndim - holds.ndim)), value, seed)

    def _holds(self, values: Array) -> Array:
        # Those on matrices call `eigh`, which has no half precision.
        is_half = is_float(values) and values.dtype.itemsize < 4
        wide = is_half and isinstance(self.inner, surfaces.SpectrumChart | _Correlation)
        return self.support(values.astype(np.float32) if wide else values)

    def unrounded(self, code: Array, seed: Array) -> Array:
        return self.inner.unrounded(code, seed)

    def spread_evenly(self, code: Array) -> Array:
        return self.inner.spread_evenly(code)

    def check(self, seeds: np.ndarray) -> None:
        with jax.ensure_compile_time_eval():
            breaks = np.argwhere(~np.asarray(self._holds(seeds)))
        if len(breaks):
            seed, *row = breaks[0].tolist()
            raise InputError(
                f"Seed {seed} is outside the domain: {self.leaf.name}{row or ''} doesn't satisfy "
                f"{self.support!r}. Repair or drop such seeds."
            )


def _vectors(support: Support, leaf: Leaf) -> Leaf:
    surfaces.require_shape(repr(support), leaf, 1)
    return leaf


def _checked(chart: Callable[[Support, Leaf], Chart]) -> Callable[[Support, Leaf], Chart]:
    return lambda support, leaf: _Checked(chart(support, leaf), support, leaf)


_KINDS: dict[str, Callable[[Support, Leaf], Chart]] = {
    "Real": lambda c, leaf: _between(leaf, -math.inf, math.inf),
    "Complex": lambda c, leaf: whole(_between(real_leaf(leaf), -math.inf, math.inf), leaf),
    "GreaterThan Positive SoftplusPositive": lambda c, leaf: _between(
        leaf, c.lower_bound, math.inf, open_ends=True
    ),
    "GreaterThanEq Nonnegative": lambda c, leaf: _between(leaf, c.lower_bound, math.inf),
    "LessThan": lambda c, leaf: _between(leaf, -math.inf, c.upper_bound, open_ends=True),
    "LessThanEq": lambda c, leaf: _between(leaf, -math.inf, c.upper_bound),
    "Interval UnitInterval Circular": lambda c, leaf: _between(leaf, c.lower_bound, c.upper_bound),
    "OpenInterval": lambda c, leaf: _between(leaf, c.lower_bound, c.upper_bound, open_ends=True),
    "Boolean": lambda c, leaf: _whole_numbers(c, leaf, 0, 1),
    "IntegerInterval": lambda c, leaf: _whole_numbers(c, leaf, c.lower_bound, c.upper_bound),
    "IntegerGreaterThan IntegerPositive IntegerNonnegative": lambda c, leaf: _whole_numbers(
        c, leaf, c.lower_bound, math.inf
    ),
    "IndependentConstraint RealVector RealMatrix": lambda c, leaf: _chart(c.base_constraint, leaf),
    "OrderedVector": lambda c, leaf: _ordered(leaf, -math.inf),
    "PositiveOrderedVector": lambda c, leaf: _ordered(leaf, 0),
    "LowerCholesky SoftplusLowerCholesky ScaledUnitLowerCholesky": _lower_cholesky,
    "Simplex": _checked(lambda c, leaf: SimplexChart(leaf)),
    "Sphere": _checked(lambda c, leaf: surfaces.SphereChart(leaf)),
    "L1Ball": _checked(lambda c, leaf: _L1Ball(_vectors(c, leaf))),
    "ZeroSum": _checked(lambda c, leaf: _ZeroSum(_vectors(c, leaf), c.event_dim)),
    "Multinomial": _checked(lambda c, leaf: _Counts(leaf, c.upper_bound)),
    "CorrCholesky": _checked(lambda c, leaf: _CorrelationFactor(leaf)),
    "CorrMatrix": _checked(lambda c, leaf: _Correlation(leaf)),
    "PositiveDefinite": _checked(
        lambda c, leaf: surfaces.SpectrumChart(leaf, math.ulp(0), math.inf)
    ),
    "PositiveSemiDefinite": _checked(lambda c, leaf: surfaces.SpectrumChart(leaf, 0, math.inf)),
}
_BY_CLASS = {f"_{name}": chart for names, chart in _KINDS.items() for name in names.split()}


def _chart(support: Support, leaf: Leaf) -> Chart:
    """By exact class, since a subclass may ask for more."""
    kind = type(support)
    if not _is_numpyros(kind) or kind.__name__ not in _BY_CLASS:
        raise InputError(
            f"The constraint {kind.__name__.lstrip('_')} is not supported as a domain. Give "
            f"{leaf.name} a simpler one, or describe the set with domains.custom(project)."
        )
    if is_key(leaf) or 0 in leaf.shape:
        return Chart()
    if len(leaf.shape) < support.event_dim:
        raise InputError(
            f"{support!r} is about the last {support.event_dim} axes, but {leaf.name} has shape "
            f"{leaf.shape}. Seeds have one more axis than that, in front."
        )
    return _BY_CLASS[kind.__name__](support, leaf)


def constraint_charts(support: Support, like: PyTree) -> list[Chart]:
    return [_chart(support, leaf) for leaf in leaves_of(like)]

"""Searches for inputs on which every statement of a program is finite.

The search runs op by op, on kernels that the comparison with `jit` needs anyway. Compiling a
search for each program, as `jfuzz.run` would, takes several times as long as all of its checks.
"""

from __future__ import annotations

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.types import Array
from jfuzz._jaxtest.programs import LANES, Case, Variable, is_float, op_by_op

_TRIES_FOR_FIRST_LANE, _TRIES_FOR_OTHERS = 150, 10
_FINITE = (math.inf, 0)


class _NotFinite(Exception):
    pass


def values(case: Case, lane: int) -> dict[str, np.ndarray]:
    """The value of each statement, op by op."""
    seen: dict[str, np.ndarray] = {}

    def watch(name: str, value: Array) -> Array:
        if not isinstance(value, jax.core.Tracer):
            seen[name] = np.asarray(value)
        return value

    op_by_op(case.function(watch), case.example(lane))
    return seen


class Finiteness:
    """How far a program gets: (statements that are finite, -bad elements in the next one)."""

    def __init__(self, case: Case) -> None:
        self.fn, self.passed = case.function(self._watch), 0

    def _watch(self, name: str, value: Array) -> Array:
        if not isinstance(value, jax.core.Tracer):  # `jax.checkpoint` traces even without jit.
            if bad := int(np.sum(~np.isfinite(np.asarray(value)))):
                raise _NotFinite(bad)
            self.passed += 1
        return value

    def score(self, example: list[np.ndarray]) -> tuple[float, int]:
        self.passed = 0
        try:
            op_by_op(self.fn, example)
        except _NotFinite as stop:
            return self.passed, -stop.args[0]
        return _FINITE


def is_finite(case: Case) -> bool:
    finiteness = Finiteness(case)
    return all(finiteness.score(case.example(lane)) == _FINITE for lane in range(LANES))


def first_guess(case: Case) -> Case:
    """The case with random inputs. The lanes share each input that `vmap` doesn't map."""
    rng = np.random.default_rng(case.key)
    patterns = {}
    for v in case.program.inputs:
        lanes = [draw(rng, v, case.pattern_length(v)) for _ in range(LANES)]
        patterns[v.name] = np.stack(lanes if case.axes[v.name] is not None else lanes[:1] * LANES)
    return dataclasses.replace(case, patterns=patterns)


def search(case: Case) -> Case | None:
    """Climbs from the case's inputs to finite ones, or returns None."""
    rng, finiteness = np.random.default_rng([case.key, 1]), Finiteness(case)
    patterns = {name: lanes.copy() for name, lanes in case.patterns.items()}
    case = dataclasses.replace(case, patterns=patterns)
    mapped = [v for v in case.program.inputs if case.axes[v.name] is not None]

    def climb(lane: int, movable: list[Variable], tries: int) -> bool:
        best = finiteness.score(case.example(lane))
        for _ in range(tries):
            if best == _FINITE:
                break
            before = {v.name: patterns[v.name][lane].copy() for v in movable}
            chance, share = rng.choice([1, 1 / len(movable)]), rng.choice([1, 1, 0.5, 0.15])
            for v in movable:
                if rng.random() < chance:
                    fresh = draw(rng, v, len(before[v.name]))
                    changes = rng.random(len(fresh)) < share
                    patterns[v.name][lane, changes] = fresh[changes]
            if (score := finiteness.score(case.example(lane))) >= best:
                best = score
            else:
                for name, pattern in before.items():
                    patterns[name][lane] = pattern
        return best == _FINITE

    if not climb(0, [*case.program.inputs], _TRIES_FOR_FIRST_LANE):
        return None
    for v in case.program.inputs:
        if v not in mapped:
            patterns[v.name][1:] = patterns[v.name][0]
    for lane in range(1, LANES):
        if not climb(lane, mapped, _TRIES_FOR_OTHERS):
            for lanes in patterns.values():
                lanes[lane] = lanes[0]
    return case


def draw(rng: np.random.Generator, variable: Variable, length: int) -> np.ndarray:
    dtype = jnp.dtype(variable.dtype)
    if variable.dtype == "bool":
        return rng.random(length) < 0.5
    if not is_float(dtype):
        limits = np.iinfo(dtype)
        small = rng.integers(max(limits.min, rng.choice([-4, 0, 1])), 6, length).astype(dtype)
        extremes = rng.choice(np.array([limits.min, limits.max, limits.max // 2], dtype), length)
        return np.where(rng.random(length) < rng.choice([0, 0, 0, 0.3]), extremes, small)
    kinds = [
        rng.normal(size=length),
        rng.normal(size=length),
        rng.uniform(0.05, 1, length),
        rng.uniform(0.5, 3, length),
        rng.choice([-1, 1, 1]) * rng.uniform(1, 1.1, length),
        rng.uniform(-3, -0.1, length),
        rng.integers(-4, 5, length) / 2,  # Ties and exact zeros.
        rng.normal(size=length) * 10 ** rng.uniform(-3, 2),
    ]
    return kinds[rng.integers(len(kinds))].round(4).astype(dtype)

"""A wrong but finite result, and the tests of whether another result is a cure for it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.types import Array, PyTree, is_inexact, is_key
from jfuzz.objectives._base import Objective, Trial

_TINY = float(np.finfo(np.float32).tiny)


class Element(NamedTuple):
    """One element of the output."""

    leaf: int
    place: int  # In the flattened leaf.

    def of(self, leaves: Sequence[Array]) -> complex:
        return complex(np.ravel(leaves[self.leaf])[self.place])


class Symptom:
    """`passes(trial)` is the objective's verdict, compiled. Results are lists of leaves."""

    def __init__(
        self,
        objective: Objective,
        passes: Callable[[Trial], Array],
        arrays: list[Array],
        trial: Trial,
        seed: PyTree,
    ) -> None:
        self.objective, self.trial, self._passes = objective, trial, passes
        self.arrays, self.seed = arrays, seed
        self.args, self.seed_args = (jax.tree.leaves((arrays, x)) for x in (trial.input, seed))
        self.output = widened(jax.tree.leaves(trial.output))
        self.expected = None
        if objective.reference:
            self.expected = widened(jax.tree.leaves(objective.expected(trial)))

    @functools.cached_property
    def is_at_seed(self) -> bool:
        examples = (widened(jax.tree.leaves(x)) for x in (self.trial.input, self.seed))
        return all(np.array_equal(a, b, equal_nan=True) for a, b in zip(*examples))

    @property
    def is_absolute(self) -> bool:
        """Whether an error counts the same in an element of any size."""
        return bool(self.expected) and not self.objective.tolerance[1]

    @property
    def only_here(self) -> str:
        return "on this input" + ", but not on its seed" * (not self.is_at_seed)

    def nearby(self, attempt: int) -> list[Array]:
        """`args`, with each float of the example a few last bits nearer to 0."""
        rng = np.random.default_rng(attempt)

        def nudged(a: Array) -> Array:
            places = rng.integers(0, 4 << attempt // 2, a.shape)
            return (np.asarray(a) * (1 - places * float(jnp.finfo(a.dtype).eps))).astype(a.dtype)

        leaves = jax.tree.leaves(self.trial.input)
        return [*self.arrays, *(nudged(a) if is_inexact(a) else a for a in leaves)]

    def passes(self, result: Sequence[Array]) -> bool:
        leaves, structure = jax.tree.flatten(self.trial.output)
        typed = [b if is_key(b) else np.asarray(a).astype(b.dtype) for a, b in zip(result, leaves)]
        return bool(self._passes(self.trial._replace(output=jax.tree.unflatten(structure, typed))))

    def gaps(self, result: Sequence[Array], other: Sequence[Array] | None = None) -> list[Array]:
        """From `other`, or else from the expected result, in units of the tolerance."""
        atol, rtol = self.objective.tolerance if self.expected else (0.0, 1.0)

        def gap(a: Array, b: Array) -> Array:
            apart = np.abs(a - b) / np.maximum(atol + rtol * np.abs(b), _TINY)
            is_same = (a == b) | (np.isnan(a) & np.isnan(b))
            return np.where(is_same, 0, np.where(np.isnan(apart), np.inf, apart))

        with np.errstate(all="ignore"):
            return list(map(gap, widened(result), widened(other or self.expected or ())))

    def widest(self, result: Sequence[Array], other: Sequence[Array] | None = None) -> float:
        return max(float(gap.max(initial=0)) for gap in self.gaps(result, other))

    def worst_element(self, result: Sequence[Array], other: Sequence[Array] | None) -> Element:
        gaps = self.gaps(result, other)
        leaf = int(np.argmax([gap.max(initial=-1) for gap in gaps]))
        return Element(leaf, int(gaps[leaf].argmax()))


def widened(leaves: Sequence[Array]) -> list[np.ndarray]:
    arrays = (np.asarray(jax.random.key_data(a) if is_key(a) else a) for a in leaves)
    return [a.astype(np.complex128 if np.iscomplexobj(a) else np.float64) for a in arrays]

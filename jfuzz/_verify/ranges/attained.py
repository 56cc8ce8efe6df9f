"""The extremes that the user's own function has returned, and the inputs that gave them."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.types import Array, PyTree, is_float
from jfuzz._findings.confirm import Confirmer


class Visit(NamedTuple):
    x: PyTree
    point: np.ndarray | None  # In the seed's box. None for the seed itself.


class Attained:
    """`outputs` has the shapes and dtypes of one output.

    Attributes:
        least: [seeds, 2, elements], over the valid inputs. NaN until one has given a number.
        seen: The same, with the inputs just outside the domain's edge, which a proof covers too.
        visits: The `Visit` behind each of `least`.
        undefined: [seeds, elements], whether an input gave NaN, raised or didn't end.
        places: Where each leaf of the output is among the elements.
        eps: Per element, the spacing of its dtype at 1. It is 0 for integers and bools.
    """

    def __init__(
        self, confirmer: Confirmer, arrays: list[Array], outputs: PyTree, seeds: int
    ) -> None:
        self._confirmer, self._arrays = confirmer, jax.device_put(arrays)
        self._outputs, self._leaves = outputs, jax.tree.leaves(outputs)
        sizes = [leaf.size for leaf in self._leaves]
        ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        self.places = list(itertools.starmap(slice, ends))
        spacings = [float(jnp.finfo(a.dtype).eps) if is_float(a) else 0 for a in self._leaves]
        self.eps = np.repeat(spacings, sizes)
        self.least, self.seen = np.full((2, seeds, 2, sum(sizes)), np.nan)
        self.visits = np.full(self.least.shape, None)
        self.undefined = np.zeros((seeds, sum(sizes)), bool)
        # In their own dtypes too, since float64 rounds a large integer.
        self._exact = [np.zeros((seeds, 2, a.size), a.dtype) for a in self._leaves]
        for exact in filter(is_float, self._exact):
            exact[:] = np.nan

    def visit(
        self, seed: int, x: PyTree, point: np.ndarray | None = None, is_valid: bool = True
    ) -> None:
        ends = self._confirmer.ends(self._arrays, x)
        if (y := self._confirmer.output(self._arrays, x) if ends else None) is None:
            self.undefined[seed] = True
            return
        leaves = [np.asarray(leaf).ravel() for leaf in jax.tree.leaves(y)]
        flat = np.concatenate([leaf.astype(np.float64) for leaf in leaves])
        signed = np.stack([flat, -flat])
        self.undefined[seed] |= np.isnan(flat)
        self.seen[seed] = np.fmin(self.seen[seed], signed)
        better = (signed < self.least[seed]) | np.isnan(self.least[seed])
        if is_valid and better.any():
            visit = np.empty((), object)
            visit[()] = Visit(x, point)
            np.copyto(self.visits[seed], visit, where=better)
            for exact, leaf, place in zip(self._exact, leaves, self.places):
                exact[seed] = np.where(better[:, place], leaf, exact[seed])
            np.copyto(self.least[seed], signed, where=better)

    def widths(self, seed: np.ndarray, element: np.ndarray) -> np.ndarray:
        """How far apart the attained values of elements are; 0 unless that is finite."""
        return np.nan_to_num(-self.least[seed, :, element].sum(-1), posinf=0, neginf=0)

    def values(self, side: int, seeds: np.ndarray) -> PyTree:
        """The least (side 0) or greatest (1) outputs for `seeds`, in their own dtypes."""
        return self._unflattened([exact[seeds, side] for exact in self._exact])

    def inputs(self, side: int, seeds: np.ndarray) -> PyTree:
        inputs = np.frompyfunc(lambda visit: visit and visit.x, 1, 1)(self.visits[seeds, side])
        return self.like_outputs(inputs)

    def like_outputs(self, rows: np.ndarray) -> PyTree:
        """From [seeds, elements]."""
        return self._unflattened([rows[:, place] for place in self.places])

    def _unflattened(self, parts: list[np.ndarray]) -> PyTree:
        shaped = [a.reshape(len(a), *leaf.shape) for a, leaf in zip(parts, self._leaves)]
        return jax.tree.unflatten(jax.tree.structure(self._outputs), shaped)

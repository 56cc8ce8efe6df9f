"""A set that the user describes by a projection onto it."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core import compiling
from jfuzz._core.codes import Region
from jfuzz._core.types import Array, InputError, PyTree, is_complex, is_float, is_key
from jfuzz.domains import _intervals as intervals
from jfuzz.domains._base import Chart, Domain, Leaf, leaves_of
from jfuzz.domains._basic import as_box, from_seeds
from jfuzz.domains._complex import from_parts, of_parts, to_parts, whole
from jfuzz.domains._resolving import charts_of


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Custom(Domain):
    project: Callable[[PyTree], PyTree]
    within: PyTree

    def charts(self, like: PyTree) -> list[Chart]:
        leaves = leaves_of(like)
        structure = jax.tree.structure(like, is_leaf=lambda node: isinstance(node, Leaf))
        charts = list(map(as_values, map(of_parts, charts_of(self.within, like)), leaves))
        projection = Projection(self.project, structure, leaves)
        for chart in charts:
            chart.constraint = projection
        return list(map(whole, charts, leaves))

    def __repr__(self) -> str:
        name = getattr(self.project, "__name__", type(self.project).__name__)
        return f"custom({name}, within={self.within!r})"


def as_values(chart: Chart, leaf: Leaf) -> Chart:
    """A chart whose code is the value. A fixed leaf gets one too, so that `project` sees it."""
    if is_key(leaf) or 0 in leaf.shape:
        raise InputError(
            f"This domain can't take {leaf.name}, which is a key or empty. In a pytree of domains, "
            "give it only the part of the example that needs it."
        )
    if not chart.varies:
        return intervals.Masked(intervals.SeedRange(leaf, False), np.array(False))
    inner = chart.inner if isinstance(chart, intervals.Masked) else chart
    if chart.constraint or not isinstance(inner, intervals.Interval):
        raise InputError(
            "within must be box(), ball() in the inf norm, relative() or from_seeds(), without a "
            "step. For any other condition, use custom(project)."
        )
    return copy.copy(chart)


class Projection:
    """Sends a code back to its seed unless `fn` makes it a valid point inside the bounds."""

    def __init__(self, fn: Callable[[PyTree], PyTree], structure: Any, leaves: list[Leaf]) -> None:
        self.fn, self.structure, self.leaves = fn, structure, leaves
        like = structure.unflatten([jax.ShapeDtypeStruct(a.shape, a.dtype) for a in leaves])
        try:
            projected = jax.eval_shape(fn, like)
        except Exception as error:
            raise InputError(
                f"project raised {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
                "\nIt takes one example, or the part that custom() is for, and runs under jax.jit."
            ) from error
        wanted, got = (jax.tree.map(lambda a: list(a.shape), x) for x in (like, projected))
        if wanted != got:
            raise InputError(f"project must return the shapes that it takes, {wanted}, not {got}.")

    def _apply(self, values: list[Array]) -> list[Array]:
        """Complex values come and go as their parts."""
        given = [from_parts(a) if is_complex(leaf) else a for a, leaf in zip(values, self.leaves)]
        projected = jax.tree.leaves(self.fn(self.structure.unflatten(given)))
        return [to_parts(jnp.asarray(new).astype(old.dtype)) for new, old in zip(projected, given)]

    def project(self, codes: list[Array], regions: list[Region], charts: list[Any]) -> list[Array]:
        projected = self._apply(codes)
        inside = [intervals.clip(a, r.low, r.high) for a, r in zip(projected, regions)]
        # Valid is what `fn` leaves alone, which rules out 0 / 0 and results far out of bounds.
        valid = jnp.stack([_same(*pair) for pair in zip(self._apply(inside), inside)]).all()
        return [jnp.where(valid, a, region.home) for a, region in zip(inside, regions)]

    def check(self, seeds: list[np.ndarray]) -> None:
        def stays(seed: list[Array]) -> Array:
            return jnp.stack([_same(*pair, 100) for pair in zip(self._apply(seed), seed)])

        with jax.ensure_compile_time_eval():
            moved = np.argwhere(
                ~np.asarray(compiling.jit(jax.vmap(stays))([*map(to_parts, seeds)]))
            )
        if len(moved):
            raise InputError(
                f"Seed {moved[0, 0]} is outside the domain: project changes its "
                f"{self.leaves[moved[0, 1]].name}. project must leave a valid input as it is; if "
                "it does, pass jax.vmap(project)(seeds) as the seeds."
            )


def _same(a: Array, b: Array, slack: float = 1) -> Array:
    """Equal up to rounding at the scale of the whole leaf."""
    if not is_float(a):
        return (a == b).all()
    share = max(1e-5 * slack, 4 * float(jnp.finfo(a.dtype).eps))
    return (jnp.abs(a - b) <= share * jnp.abs(b).max()).all()


def custom(project: Callable[[PyTree], PyTree], *, within: PyTree = None) -> Domain:
    """A domain of your own: the inputs in `within` that `project` keeps as is, up to rounding.

    Args:
        project: Maps any input to a valid one, and a valid one to itself. It is traced by JAX,
            and needs no gradient.
        within: A `box`, a `ball`, `relative` or a pytree of them. By default `from_seeds()`.

    >>> from jfuzz.domains import box
    >>> unit_vectors = custom(lambda x: x / jnp.linalg.norm(x), within=box(-1, 1))
    """
    if not callable(project):
        raise InputError(f"custom needs a function project(x), not {project!r}.")
    return Custom(project, from_seeds() if within is None else as_box(within))

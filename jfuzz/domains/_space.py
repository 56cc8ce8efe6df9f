"""A domain bound to the shapes of one example: the space of codes that the engine searches."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core import compiling, log_scale
from jfuzz._core.codes import Code, Layout, Region, clipped, draw_between
from jfuzz._core.examples import is_array_like
from jfuzz._core.noise import Noise, key_words
from jfuzz._core.settings import own_settings
from jfuzz._core.types import (
    Array,
    InputError,
    PyTree,
    is_key,
    is_traced,
    require_count,
    shapes_of,
    take,
)
from jfuzz._jaxpr.running import lapack
from jfuzz.domains._base import Constraint, Leaf
from jfuzz.domains._derived import DerivedChart, Scope, in_order

_NOTHING_MOVES = (
    "Nothing can move in this domain: every element has a single valid value. Give a wider box "
    "or ball, or, with from_seeds(), seeds that differ."
)


class NothingMoves(InputError):
    """The domain holds only the seeds."""


class Space:
    def __init__(self, domain: PyTree, like: PyTree) -> None:
        self.domain = domain
        found, self.structure = jax.tree.flatten_with_path(like)
        self.leaves = [
            Leaf("x" + jax.tree_util.keystr(path), a.shape, a.dtype) for path, a in found
        ]
        self.charts = Scope(domain).charts(jax.tree.unflatten(self.structure, self.leaves))
        self.derived = in_order(self.charts)
        self.layout = Layout(
            tuple(chart.code for chart in self.charts),
            tuple(n for n, chart in enumerate(self.charts) if chart.vocabulary),
            tuple(n for n, chart in enumerate(self.charts) if chart.is_padded),
            {n: c.log_floor for n, c in enumerate(self.charts) if c.log_floor is not None},
        )
        self.constraints: dict[Constraint, list[int]] = {}
        for number, chart in enumerate(self.charts):
            if chart.constraint:
                self.constraints.setdefault(chart.constraint, []).append(number)
        if self.layout.size == 0:
            raise NothingMoves(_NOTHING_MOVES)
        self._compiled_regions = compiling.jit(self._regions, compiling.HASTY)

    def check(self, seeds: PyTree) -> None:
        """Raises `InputError` for a seed outside the domain. Traced seeds pass unread."""
        leaves = jax.tree.leaves(seeds)
        for chart, leaf in zip(self.charts, leaves):
            if chart.moves and isinstance(leaf, np.ndarray):
                chart.check(np.asarray(leaf))
        for constraint, numbers in self.constraints.items():
            if all(isinstance(leaves[n], np.ndarray) for n in numbers):
                constraint.check([leaves[n] for n in numbers])
        if self.derived and not is_traced(leaves) and all(map(_has_values, leaves)):
            with jax.ensure_compile_time_eval():
                computed = compiling.jit(jax.vmap(self.with_derived), compiling.HASTY)(seeds)
                for chart, given, own in zip(self.charts, leaves, jax.tree.leaves(computed)):
                    if isinstance(chart, DerivedChart):
                        chart.check_against(given, own)

    def regions(self, seeds: PyTree) -> Region:
        """The codes of all seeds. The bounds have one row if all seeds share them."""
        return self._regions(seeds)[0]

    def regions_on_host(self, seeds: PyTree) -> tuple[Region, list[Region]]:
        """`regions`, and that of each leaf. The prover and the search share this compilation."""
        return jax.tree.map(np.array, self._compiled_regions(seeds))

    def _regions(self, seeds: PyTree) -> tuple[Region, list[Region]]:
        parts = [
            chart.region(jnp.asarray(leaf)) if chart.moves else Region(None, None, None)
            for chart, leaf in zip(self.charts, jax.tree.leaves(seeds))
        ]

        def pack(leaves: Any) -> Code:
            rows = max(len(leaf) for leaf in leaves if leaf is not None)
            full = jax.tree.map(lambda a: jnp.broadcast_to(a, (rows, *a.shape[1:])), list(leaves))
            return jax.vmap(self.layout.pack)(full)

        return Region(*map(pack, zip(*parts))), parts

    def decode(self, code: Code, seed: PyTree) -> PyTree:
        return self.decode_leaves(self.layout.unpack(code), seed)

    def decode_leaves(self, codes: list[Array], seed: PyTree) -> PyTree:
        parts = zip(self.charts, codes, jax.tree.leaves(seed))
        return self.with_derived([chart.decode(code, leaf) for chart, code, leaf in parts])

    def with_derived(self, example: PyTree) -> PyTree:
        """An example, or its leaves, with the derived ones computed anew."""
        known = {leaf.name: a for leaf, a in zip(self.leaves, jax.tree.leaves(example))}
        for chart in self.derived:
            known[chart.leaf.name] = chart.value(known)
        return jax.tree.unflatten(self.structure, known.values())

    def project(self, code: Code, region: Region) -> Code:
        """The valid code that stands for any `code`, whatever a mutator made of it."""
        code = clipped(code, region)
        if not self.constraints:
            return code
        codes = self.layout.unpack(code)
        regions = list(map(Region, *map(self.layout.unpack, region)))
        for constraint, numbers in self.constraints.items():
            groups: Any = ([items[n] for n in numbers] for items in (codes, regions, self.charts))
            for n, projected in zip(numbers, constraint.project(*groups)):
                codes[n] = projected
        return self.layout.pack(codes)

    def draw(self, stream: Noise, region: Region, seed: PyTree, ordinary: bool = False) -> PyTree:
        """A valid example from the `region` of one seed."""
        vectors = []
        for low, high, grid in zip(region.low, region.high, self.layout.grids):
            floor = grid and grid.log_floor
            if ordinary and floor is not None:
                low, high, floor = *log_scale.ordinary(low, high, floor), None
            vectors.append(grid and draw_between(stream, low, high, floor))
        parts = zip(self.charts, self.layout.unpack(Code(*vectors)))
        code = self.layout.pack([chart.spread_evenly(part) for chart, part in parts])
        return self.decode(self.project(code, region), seed)

    def describe(self, code: Code) -> str:
        """What `code` does to its seed, in words, if the domain has any for it."""
        parts = zip(self.charts, self.layout.split(jax.tree.map(np.asarray, code)), self.leaves)
        said = [(leaf.name, text) for chart, part, leaf in parts if (text := chart.describe(part))]
        return "; ".join(text if name == "x" else f"{name}: {text}" for name, text in said)


def _has_values(leaf: object) -> bool:
    return not isinstance(leaf, jax.ShapeDtypeStruct)


def require_room(regions: Region) -> None:
    pairs = zip(jax.tree.leaves(regions.low), jax.tree.leaves(regions.high))
    if not any((np.asarray(low) < np.asarray(high)).any() for low, high in pairs):
        raise NothingMoves(_NOTHING_MOVES)


@own_settings()
def sample(domain: PyTree, like: PyTree, n: int, *, key: Any = 0) -> PyTree:
    """Draws `n` examples from `domain`, stacked on a leading axis, for use as seeds.

    Args:
        like: One example, or a pytree of `jax.ShapeDtypeStruct`, which gives the shapes and
            dtypes. A `ball` is centred on it.
        key: An int or a JAX key.

    >>> from jfuzz.domains import box
    >>> sample(box(0, 1), jnp.zeros(3), 8).shape
    (8, 3)
    """
    return _draw(domain, like, require_count("n", n), key, ordinary=False)


@own_settings()
def draw_seeds(domain: PyTree, like: PyTree, n: int, key: Any = 0) -> PyTree:
    """Like `sample`, but ordinary: what has no bounds stays near 1, so that a seed seldom fails."""
    drawn = _draw(domain, like, n, key, ordinary=True)
    return jax.tree.map(lambda a: a if is_key(a) else np.asarray(a), drawn)


def draw_around(domain: PyTree, seeds: PyTree, n: int) -> list[PyTree]:
    """Examples from the part of the domain that the first of `seeds` is searched in."""
    first = take(seeds, 0)
    space, noise = Space(domain, first), Noise(*jnp.asarray(key_words(0)))
    regions = compiling.jit(space.regions, compiling.HASTY)(seeds)
    require_room(regions)

    def draw(regions: Region, first: PyTree, number: Array) -> PyTree:
        return space.draw(noise.fold(number), take(regions, 0), first)

    drawn = compiling.jit(draw, compiling.HASTY)
    return [drawn(regions, first, np.int32(number)) for number in range(n)]


def _draw(domain: PyTree, like: PyTree, n: int, key: Any, ordinary: bool) -> PyTree:
    def as_array(leaf: Any) -> Array:
        return (
            jnp.asarray(leaf) if _has_values(leaf) else jnp.zeros(leaf.shape, shapes_of(leaf).dtype)
        )

    leaves, structure = jax.tree.flatten(like, is_leaf=is_array_like)
    arrays = list(map(as_array, leaves))
    space = Space(domain, jax.tree.unflatten(structure, arrays))
    centre = [chart.stand_in(a) for chart, a in zip(space.charts, arrays)]
    regions = space.regions(take(centre, None))
    require_room(regions)
    region, noise = take(regions, 0), Noise(*jnp.asarray(key_words(key)))

    def draw(number: Array) -> PyTree:
        return space.draw(noise.fold(number), region, centre, ordinary)

    draws = functools.partial(lapack.over_rows, draw, lapack.work_in(draw, np.int32(0)))
    return compiling.jit(draws, compiling.HASTY if ordinary else compiling.USUAL)(np.arange(n))

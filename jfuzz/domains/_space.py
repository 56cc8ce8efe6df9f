"""A domain bound to the shapes of one example: the space of codes that the engine searches."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core import compiling
from jfuzz._core.codes import Code, Layout, Region, clipped, draw_between
from jfuzz._core.examples import is_array_like
from jfuzz._core.noise import Noise, key_words
from jfuzz._core.settings import own_settings
from jfuzz._core.types import Array, InputError, PyTree, require_count, shapes_of, take
from jfuzz.domains import _intervals as intervals
from jfuzz.domains._base import Constraint, Leaf, charts_of

_NOTHING_MOVES = (
    "Nothing can move in this domain: every element has a single valid value. Give a wider box "
    "or ball, or, with from_seeds(), seeds that differ."
)


class Space:
    def __init__(self, domain: PyTree, like: PyTree) -> None:
        self.domain = domain
        found, self.structure = jax.tree.flatten_with_path(like)
        self.leaves = [
            Leaf("x" + jax.tree_util.keystr(path), a.shape, a.dtype) for path, a in found
        ]
        self.charts = charts_of(domain, jax.tree.unflatten(self.structure, self.leaves))
        texts = tuple(n for n, chart in enumerate(self.charts) if chart.is_text)
        self.layout = Layout(tuple(chart.code for chart in self.charts), texts)
        self.constraints: dict[Constraint, list[int]] = {}
        for number, chart in enumerate(self.charts):
            if chart.constraint:
                self.constraints.setdefault(chart.constraint, []).append(number)
        if self.layout.size == 0:
            raise InputError(_NOTHING_MOVES)

    def check(self, seeds: PyTree) -> None:
        """Raises `InputError` for a seed outside the domain. Traced seeds pass unread."""
        leaves = jax.tree.leaves(seeds)
        for chart, leaf in zip(self.charts, leaves):
            if chart.moves and isinstance(leaf, np.ndarray):
                chart.check(np.asarray(leaf))
        for constraint, numbers in self.constraints.items():
            if all(isinstance(leaves[n], np.ndarray) for n in numbers):
                constraint.check([leaves[n] for n in numbers])

    def regions(self, seeds: PyTree) -> Region:
        """The codes of all seeds. The bounds have one row if all seeds share them."""
        parts = [
            chart.region(jnp.asarray(leaf)) if chart.moves else Region(None, None, None)
            for chart, leaf in zip(self.charts, jax.tree.leaves(seeds))
        ]

        def pack(leaves: Any) -> Code:
            rows = max(len(leaf) for leaf in leaves if leaf is not None)
            full = jax.tree.map(lambda a: jnp.broadcast_to(a, (rows, *a.shape[1:])), list(leaves))
            return jax.vmap(self.layout.pack)(full)

        return Region(*map(pack, zip(*parts)))

    def decode(self, code: Code, seed: PyTree) -> PyTree:
        return self.decode_leaves(self.layout.unpack(code), seed)

    def decode_leaves(self, codes: list[Any], seed: PyTree) -> PyTree:
        parts = zip(self.charts, codes, jax.tree.leaves(seed))
        return jax.tree.unflatten(
            self.structure, [chart.decode(code, leaf) for chart, code, leaf in parts]
        )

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

    def describe(self, code: Code) -> str:
        """What `code` does to its seed, in words, if the domain has any for it."""
        parts = zip(self.charts, self.layout.split(jax.tree.map(np.asarray, code)), self.leaves)
        said = [(leaf.name, text) for chart, part, leaf in parts if (text := chart.describe(part))]
        return "; ".join(text if name == "x" else f"{name}: {text}" for name, text in said)


def require_room(regions: Region) -> None:
    pairs = zip(jax.tree.leaves(regions.low), jax.tree.leaves(regions.high))
    if not any((np.asarray(low) < np.asarray(high)).any() for low, high in pairs):
        raise InputError(_NOTHING_MOVES)


@own_settings()
def sample(domain: PyTree, like: PyTree, n: int, *, key: Any = 0) -> PyTree:
    """`n` seeds drawn uniformly from `domain`.

    `like` is one example, or `jax.ShapeDtypeStruct`s. A ball lies around it.

    >>> from jfuzz.domains import box
    >>> sample(box(0, 1), jnp.zeros(3), 8).shape
    (8, 3)
    """
    n = require_count("n", n)

    def as_array(leaf: Any) -> Array:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return jnp.zeros(leaf.shape, shapes_of(leaf).dtype)
        return jnp.asarray(leaf)

    centre = jax.tree.map(as_array, like, is_leaf=is_array_like)
    space = Space(domain, centre)

    def onto_grid(chart: Any, leaf: Array) -> Array:
        box = chart.interval if isinstance(chart, intervals.Stepped) else None
        return box.bounds(leaf)[0][0] if isinstance(box, intervals.Bounded) else leaf

    centre = jax.tree.unflatten(
        space.structure, map(onto_grid, space.charts, jax.tree.leaves(centre))
    )
    regions = space.regions(take(centre, None))
    require_room(regions)
    region, noise = take(regions, 0), Noise(*jnp.asarray(key_words(key)))

    def draw(number: Array) -> PyTree:
        stream = noise.fold(number)
        code = jax.tree.map(lambda *ends: draw_between(stream, *ends), region.low, region.high)
        parts = zip(space.charts, space.layout.unpack(code))
        code = space.layout.pack([chart.spread_evenly(part) for chart, part in parts])
        return space.decode(space.project(code, region), centre)

    return compiling.jit(jax.vmap(draw))(np.arange(n))

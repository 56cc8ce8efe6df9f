"""The shapes that a domain allows, and seeds of each: given, resized or drawn."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core import compiling, examples
from jfuzz._core.types import Array, InputError, PyTree, is_complex, is_float, is_key, take
from jfuzz.domains._arrays import Arrays, Size
from jfuzz.domains._base import Domain, Leaf, match
from jfuzz.domains._basic import Box, Fixed, FromSeeds, MaskedDomain, Neighbourhood, box
from jfuzz.domains._derived import Derived
from jfuzz.domains._images import ImageTransforms
from jfuzz.domains._random_keys import Keys
from jfuzz.domains._resolving import is_domain
from jfuzz.domains._space import NothingMoves, Space, draw_seeds
from jfuzz.domains._text import Tokens

DRAWN_SEEDS = 8
_MOST_VARYING = 1 << 22  # Elements. Many shapes are searched side by side, each with its own lanes.
Point = tuple[int, ...]  # A value for each size.


class _Group(NamedTuple):
    """The seeds of one shape."""

    point: Point
    numbers: list[int]
    seeds: PyTree


class Shapes:
    """`seeds` are as the user gave them, or None. A domain without `sizes` has one point, `()`."""

    def __init__(
        self, domain: PyTree, seeds: PyTree, key: Array = 0, drawn: int = DRAWN_SEEDS
    ) -> None:
        self._key, self.are_drawn = key, seeds is None
        self._structure: PyTree
        found, self._structure = jax.tree.flatten_with_path(domain, is_leaf=_is_part)
        self._names = ["x" + jax.tree_util.keystr(path) for path, _ in found]
        self._parts = [part for _, part in found]
        self._arrays = [_arrays_in(part) for part in self._parts]
        axes = [n for arrays in self._arrays if arrays for n in arrays.shape]
        self.sizes = list(dict.fromkeys(n for n in axes if isinstance(n, Size)))
        self.domain = domain
        self._require_small()
        self._groups = [self._drawn(drawn)] if seeds is None else self._grouped(seeds)
        self.given = [] if seeds is None else [group.point for group in self._groups]
        if self.sizes:
            self._check_given()
            self._pin_seed_ranges()

    @property
    def count(self) -> int:
        return math.prod(len(size.values) for size in self.sizes)

    @property
    def seed_count(self) -> int:
        return sum(len(group.numbers) for group in self._groups)

    @property
    def own_seeds(self) -> list[PyTree]:
        """As given or drawn, stacked by shape."""
        return [group.seeds for group in self._groups]

    def like(self, point: Point) -> PyTree:
        """The shapes and dtypes of one example."""
        extents, parts = dict(zip(self.sizes, point)), self._split(self._groups[0].seeds)

        def leaf(arrays: Arrays | None, a: Array) -> jax.ShapeDtypeStruct:
            shape = arrays.shape_at(extents) if arrays else a.shape[1:]
            return jax.ShapeDtypeStruct(shape, a.dtype)

        pairs = zip(self._arrays, parts)
        return self._with_derived([jax.tree.map(lambda a, s=s: leaf(s, a), p) for s, p in pairs])

    def name(self, point: Point) -> str:
        """The sizes by name if all have one, or else the shapes of the leaves that vary."""
        extents = dict(zip(self.sizes, point))
        moving = [size for size in self.sizes if size.low < size.high]
        if moving and all(size.name for size in moving):
            return ", ".join(f"{size.name}={extents[size]}" for size in moving)
        shapes = {
            name: str(list(arrays.shape_at(extents)))
            for name, arrays in zip(self._names, self._arrays)
            if arrays and any(size in arrays.shape for size in moving)
        }
        if len(shapes) == 1:
            return shapes.popitem()[1]
        is_keyed = isinstance(self.domain, Mapping)  # JAX sorts a dict, so its order says nothing.
        words = (f"{name} {shape}" if is_keyed else shape for name, shape in shapes.items())
        return f"({', '.join(words)})"

    def _require_small(self) -> None:
        largest = {size: size.high for size in self.sizes}
        elements = sum(math.prod(arrays.shape_at(largest)) for arrays in self._arrays if arrays)
        if self.count > 1 and elements > _MOST_VARYING:
            raise InputError(
                f"The largest example of this domain has {elements:,} elements, and where sizes "
                f"vary it can have {_MOST_VARYING:,}. Lower the sizes, or search a large shape by "
                "itself."
            )

    def are_given(self, point: Point) -> np.ndarray:
        """For each seed, whether it has that shape as the user gave it."""
        given = np.zeros(self.seed_count, bool)
        for group in self._groups:
            given[group.numbers] = group.point == point and not self.are_drawn
        return given

    def seeds(self, point: Point) -> PyTree:
        """Every seed, in its own place, brought to that shape."""
        parts = [g.seeds if g.point == point else self._resized(g, point) for g in self._groups]
        if len(parts) == 1:
            return parts[0]
        order = np.argsort([n for group in self._groups for n in group.numbers])
        return take(jax.tree.map(_joined, *parts), order)

    def _split(self, tree: PyTree) -> list[PyTree]:
        return [part for _, part in match("The domain", self.domain, tree, is_domain)]

    def _grouped(self, seeds: PyTree) -> list[_Group]:
        if not any(self._arrays):
            stacked = examples.as_seeds(seeds)
            return [_Group((), list(range(examples.count(stacked))), stacked)]
        rows = self._rows(seeds) if self.sizes else None
        stacks = map(examples.as_only_seed, rows) if rows else [seeds]
        by_point: dict[Point, list[tuple[int, PyTree]]] = {}
        for number, stack in enumerate(stacks):
            stack, point = self._fitted(examples.as_seeds(stack))
            by_point.setdefault(point, []).append((number, stack))
        if not rows:
            return [_Group(point, list(range(examples.count(stack))), stack)]
        return [
            _Group(point, [n for n, _ in found], jax.tree.map(_joined, *(s for _, s in found)))
            for point, found in by_point.items()
        ]

    def _rows(self, seeds: PyTree) -> list[PyTree] | None:
        """Seeds of several sizes can't be stacked: they come as a list, or with lists as leaves."""
        if isinstance(seeds, list) and not isinstance(self.domain, list):
            return seeds
        parts = self._split(seeds)
        if not any(arrays and isinstance(p, list) for arrays, p in zip(self._arrays, parts)):
            return None
        if len({len(part) for part in parts}) > 1:
            raise InputError("The leaves hold different numbers of seeds. Give one row per seed.")
        return [self._structure.unflatten(row) for row in zip(*parts)]

    def _fitted(self, seeds: PyTree) -> tuple[PyTree, Point]:
        """The seeds in the stated dtypes, and their sizes."""
        extents: dict[Size, int] = {}
        parts = self._split(seeds)
        for number, (name, arrays) in enumerate(zip(self._names, self._arrays)):
            if arrays is None:
                continue
            for leaf in jax.tree.leaves(parts[number]):
                arrays.read_sizes(name, leaf.shape[1:], extents)
            if arrays.dtype is not None:
                parts[number] = jax.tree.map(lambda a, d=arrays.dtype: _cast(a, d), parts[number])
        return self._structure.unflatten(parts), tuple(extents[size] for size in self.sizes)

    def _check_given(self) -> None:
        """Now, so that a bad seed is neither redrawn nor met only after many other shapes."""
        for group in self._groups * (not self.are_drawn):
            with contextlib.suppress(NothingMoves):
                Space(self.domain, examples.one_example(group.seeds)).check(group.seeds)

    def _pin_seed_ranges(self) -> None:
        """`from_seeds()` means the range of the seeds as given, not of what resizing leaves."""
        for number, part in enumerate(self._parts):
            values = part.values if isinstance(part, Arrays) else None
            if isinstance(values, FromSeeds) and not values.per_element:
                stacks = [self._split(group.seeds)[number] for group in self._groups]
                if all(isinstance(a, np.ndarray) and a.size and not is_complex(a) for a in stacks):
                    ends = min(a.min() for a in stacks), max(a.max() for a in stacks)
                    self._parts[number] = dataclasses.replace(part, values=box(*ends))
        self.domain = self._structure.unflatten(self._parts)

    def _resized(self, group: _Group, point: Point) -> PyTree:
        like = self.like(point)
        parts = self._split(jax.tree.map(_cut_or_repeated, group.seeds, like))
        values = [a.values if a else part for a, part in zip(self._arrays, self._parts)]
        for number, arrays in enumerate(self._arrays):
            if arrays and not isinstance(values[number], Derived):
                parts[number] = self._valid(number, parts[number])
        seeds = self._structure.unflatten(parts)
        if not any(isinstance(part, Derived) for part in values):
            return seeds
        with contextlib.suppress(NothingMoves):
            computed = jax.vmap(Space(self.domain, like).with_derived)
            seeds = jax.tree.map(_on_host, compiling.jit(computed, compiling.HASTY)(seeds))
        return seeds

    def _valid(self, number: int, seeds: PyTree) -> PyTree:
        """Resizing breaks some domains, such as a simplex. Then that part is drawn anew."""
        domain, like = self._parts[number], examples.one_example(seeds)
        try:
            space = Space(domain, like)
        except NothingMoves:
            return seeds
        try:
            space.check(seeds)
        except InputError:
            return draw_seeds(domain, like, examples.count(seeds), self._key)
        return seeds

    def _drawn(self, count: int) -> _Group:
        """At the largest shape, since cutting a seed down costs no compilation."""
        if self._structure.num_nodes == 1 and not _knows_its_shape(self._parts[0]):
            raise InputError(
                "No seeds were given, and the domain doesn't know its shape. Pass ordinary inputs "
                "as seeds, or a domain such as domains.arrays((4, 3), domains.box(low, high))."
            )
        extents = {size: size.high for size in self.sizes}
        parts = [_stated(name, part, extents) for name, part in zip(self._names, self._parts)]
        parts = self._split(draw_seeds(self.domain, self._with_derived(parts), count, self._key))
        for number, arrays in enumerate(self._arrays):
            if arrays and isinstance(arrays.values, Neighbourhood):  # It lies around each seed.
                parts[number] = np.zeros_like(parts[number])
        return _Group(tuple(extents.values()), list(range(count)), self._structure.unflatten(parts))

    def _with_derived(self, parts: list[PyTree]) -> PyTree:
        """The example of these shapes, in which a derived leaf has the shape that it comes to."""
        waiting = {n: part for n, part in enumerate(self._parts) if isinstance(part, Derived)}
        known, parts = parts, [None if n in waiting else part for n, part in enumerate(parts)]
        for rounds_left in reversed(range(len(waiting))):  # One may read another.
            for number in [n for n in waiting if parts[n] is None]:
                try:
                    shapes = jax.eval_shape(waiting[number].fn, self._structure.unflatten(parts))
                except Exception as error:
                    if rounds_left:
                        continue
                    raise InputError(
                        f"The function of derived() for {self._names[number]} raised {error!r}. "
                        "It takes one whole example, and runs under jax.jit."
                    ) from error
                in_seeds = shapes if known[number] is None else known[number]
                parts[number] = jax.tree.map(_in_dtype_of, shapes, in_seeds)
        return self._structure.unflatten(parts)


def without_sizes(domain: PyTree) -> PyTree:
    """The domain for the shape of the seeds alone."""
    return jax.tree.map(
        lambda d: d.values if isinstance(d, Arrays) else d, domain, is_leaf=is_domain
    )


def _is_part(node: object) -> bool:
    return node is None or is_domain(node)


def _arrays_in(part: object) -> Arrays | None:
    if any(isinstance(n, Size) for inner in _nested_arrays(part) for n in inner.shape):
        raise InputError(
            f"A size() can't stand inside another domain, as in {part!r}. Put arrays() outermost, "
            "as in arrays(shape, ball(radius, within=box(low, high)))."
        )
    return part if isinstance(part, Arrays) else None


def _nested_arrays(part: object) -> Iterator[Arrays]:
    settings = list(vars(part).values()) if isinstance(part, Domain) else []
    for inner in jax.tree.leaves(settings, is_leaf=is_domain):
        yield from [inner] if isinstance(inner, Arrays) else ()
        yield from _nested_arrays(inner)


def _bounds_shapes(part: Box) -> PyTree:
    """A pytree like one example, of the shapes that the bounds have."""

    def leaf(*bounds: Array) -> jax.ShapeDtypeStruct:
        dtype = np.complex64 if any(map(np.iscomplexobj, bounds)) else np.float32
        return jax.ShapeDtypeStruct(np.broadcast_shapes(*map(np.shape, bounds)), dtype)

    ends = [
        jax.tree.map(np.asarray, a, is_leaf=examples.is_array_like) for a in (part.low, part.high)
    ]
    ends.sort(key=lambda end: not isinstance(end, np.ndarray))  # One bound may hold for all leaves.
    try:
        return jax.tree.map(lambda a, rest: jax.tree.map(lambda b: leaf(a, b), rest), *ends)
    except ValueError as error:
        raise InputError(f"The bounds of {part} don't fit each other: {error}") from error


def _knows_its_shape(part: object) -> bool:
    if not isinstance(part, Box):
        return isinstance(part, Arrays)
    return getattr(_bounds_shapes(part), "shape", None) != ()


def _stated(name: str, part: object, extents: dict[Size, int]) -> PyTree:
    """The shape and dtype of a part that has no seed. One that states no shape is a scalar."""
    arrays = part if isinstance(part, Arrays) else None
    values = arrays.values if arrays else part
    is_centred = arrays and isinstance(values, Neighbourhood) and not values.relative
    if isinstance(values, _NEED_SEEDS) and not is_centred:
        raise InputError(
            f"No seeds were given, but {values!r} defines {name} by its seeds. Pass seeds, or "
            "give that part a domain with bounds of its own, such as domains.box(low, high)."
        )
    if isinstance(part, Derived):
        return None
    if isinstance(part, Box):
        return _bounds_shapes(part)
    shape = arrays.shape_at(extents) if arrays else ()
    if arrays and arrays.dtype is not None:
        return jax.ShapeDtypeStruct(shape, arrays.dtype)
    return jax.ShapeDtypeStruct(shape, _usual_dtype(values))


_NEED_SEEDS = FromSeeds, Neighbourhood, Fixed, MaskedDomain, ImageTransforms


def _usual_dtype(values: object) -> np.dtype:
    if isinstance(values, Keys):
        return jax.eval_shape(jax.random.key, 0).dtype
    if isinstance(values, Box):
        return jax.tree.leaves(_bounds_shapes(values))[0].dtype
    is_whole = isinstance(values, Tokens) or getattr(values, "is_discrete", False)
    return np.dtype(np.int32 if is_whole else np.float32)


def _in_dtype_of(a: Leaf, other: Leaf) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(a.shape, other.dtype)


def _cast(seeds: Array, dtype: np.dtype) -> Array:
    """Floats may round. Seeds that would lose more stay as they are, to be refused."""
    if not isinstance(seeds, np.ndarray) or is_complex(seeds) > jnp.issubdtype(dtype, complex):
        return seeds
    with np.errstate(all="ignore"):
        cast = seeds.astype(dtype)
    return cast if is_float(cast) and is_float(seeds) or (cast == seeds).all() else seeds


def _cut_or_repeated(seeds: Array, like: jax.ShapeDtypeStruct) -> Array:
    if not seeds.size and like.size:
        return np.zeros((len(seeds), *like.shape), like.dtype)
    for axis, (old, new) in enumerate(zip(seeds.shape[1:], like.shape), 1):
        if old != new:
            seeds = seeds[(slice(None),) * axis + (np.arange(new) % max(old, 1),)]
    return seeds


def _joined(*stacks: Array) -> Array:
    return (jnp if is_key(stacks[0]) else np).concatenate(stacks)


def _on_host(a: Array) -> Array:
    return a if is_key(a) else np.asarray(a)

"""The domain in which parameters move.

Small arrays are searched element by element, as inputs are. A large one would cost its own size
for each seed, lane, goal and suspect, so its code holds only a few numbers per row and column.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core import examples
from jfuzz._core.arrays import product
from jfuzz._core.codes import Region
from jfuzz._core.types import Array, InputError, PyTree, is_float, is_inexact, is_key, take
from jfuzz._frontends.target import Target, is_array
from jfuzz.domains._base import MOVING_SCOPE, Chart, Domain, Leaf, is_leaf, leaves_of
from jfuzz.domains._intervals import Around, Bounded
from jfuzz.domains._resolving import charts_of, is_domain
from jfuzz.domains._rounding import limits

_MOST_SINGLE = 1 << 17  # Weights that move one by one, as many as a large image has pixels.
_MOST_SINGLE_IN_SEEDS = 1 << 24  # Each seed holds a copy of those.
_ONE_ROW = 1 << 12  # An array up to this size is one row, in which every weight is a column.
_THINNEST = 16  # A thinner matrix has nearly as many rows as weights, so it is folded.

_PROJECTION_ERROR = 1e-6  # Projecting a valid point may move its last bits.


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, repr=False)
class Joint:
    """An example together with what moves the params, or their two domains."""

    x: PyTree
    moves: PyTree

    def tree_flatten_with_keys(self) -> tuple[list[tuple[str, PyTree]], None]:
        return [("", self.x), (" with params", self.moves)], None  # The example keeps its names.

    @classmethod
    def tree_unflatten(cls, _: None, children: Sequence[PyTree]) -> Joint:
        return cls(*children)

    def __repr__(self) -> str:
        return f"{self.x!r} and {self.moves!r}"


class _Weight(NamedTuple):
    """One array that moves. `number` is its place in `arrays_of(params)`."""

    number: int
    name: str
    chart: Chart

    @property
    def code(self) -> jax.ShapeDtypeStruct:
        assert self.chart.code is not None
        return self.chart.code

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns that it moves by, if it is large."""
        size, columns = self.code.size, self.code.shape[-1] if self.code.shape else 1
        if size <= _ONE_ROW:
            return 1, size
        if min(columns, size // columns) < _THINNEST:
            columns = math.isqrt(size)
        return -(-size // columns), columns

    @property
    def home(self) -> np.ndarray:
        """The pattern that changes nothing. Its ones give the rows' zeros a slope."""
        rows, columns = self.grid
        return np.repeat(np.array([0, 1, 0], np.float32), [rows, columns, rows + columns + 1])

    def given(self, arrays: list[Array]) -> np.ndarray:
        """As the function gets it: JAX narrows NumPy's 64-bit types."""
        array = np.asarray(arrays[self.number])
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)

    def region(self, given: Array) -> Region:
        return take(self.chart.region(jnp.asarray(given)[None]), 0)

    def rough_region(self, given: Array) -> Region:
        """Good to the last bit but one. Rounding a ball inward costs more than a whole lane."""
        chart = self.chart
        if not (isinstance(chart, Around) and is_float(given)):
            return self.region(given)
        reach = jnp.broadcast_to(chart.reach.astype(self._wide), given.shape)
        home = given.astype(self._wide)
        reach = reach * abs(home) if chart.relative else reach
        ends = [(end[0] for end in chart.within.bounds(given[None]))] if chart.within else []
        least, most = (jnp.asarray(end, self._wide) for end in (*ends, limits(given.dtype))[0])
        low, high = jnp.maximum(home - reach, least), jnp.minimum(home + reach, most)
        return Region(low.astype(given.dtype), high.astype(given.dtype), given)

    @property
    def _wide(self) -> type[np.floating]:
        return np.float64 if self.code.dtype == np.float64 else np.float32

    def code_at(self, pattern: Array, region: Region) -> Array:
        """A shift of rank one, as a layer's gradient is, and a scaling of rows, columns or all."""
        (rows, columns), wide = self.grid, self._wide
        ends = np.cumsum([rows, columns, rows, columns])
        left, right, of_row, of_column, of_all = jnp.split(pattern.astype(wide), ends)
        # As products, since XLA takes their gradients much faster than it sums over a column.
        by_row = jnp.stack([of_row + of_all, np.ones(rows, wide)], 1)
        by_column = jnp.stack([np.ones(columns, wide), of_column])
        shift, scale = (
            product(*factors).ravel()[: self.code.size].reshape(self.code.shape)
            for factors in ((left[:, None], right[None]), (by_row, by_column))
        )
        low, high, home = (jnp.broadcast_to(a, self.code.shape).astype(wide) for a in region)
        # The sum of four such terms must stay finite.
        reach = jnp.minimum(jnp.maximum(high - home, home - low), np.finfo(wide).max / 8)
        moved = lax.clamp(low, home + reach * shift + jnp.clip(home, -reach, reach) * scale, high)
        if is_float(self.code):
            return moved.astype(self.code.dtype)
        return jnp.clip(jnp.round(moved).astype(self.code.dtype), region.low, region.high)


class Weights(Domain):
    """The domain of `Joint.moves`: the small arrays, then a pattern for each large one."""

    def __init__(self, domain: PyTree, target: Target, arrays: list[Array], seeds: int) -> None:
        self.domain = domain
        weights = _moving(domain, target, arrays)
        _require_inside(weights, arrays)
        room, large = min(_MOST_SINGLE, _MOST_SINGLE_IN_SEEDS // seeds), []
        for weight in sorted(weights, key=lambda weight: weight.code.size):
            room -= weight.code.size
            large += [weight] * (room < 0)
        # Arrays under one constraint, as in an L2 ball, are projected in one place.
        numbers, shared = {w.number for w in large}, {w.chart.constraint for w in large} - {None}
        self.large = [w for w in weights if w.number in numbers or w.chart.constraint in shared]
        self.small = [w for w in weights if all(w is not other for other in self.large)]
        self._start = [w.given(arrays) for w in self.small]
        self._start += [weight.home for weight in self.large]

    def charts(self, like: PyTree) -> list[Chart]:
        patterns = leaves_of(like)[len(self.small) :]
        bounded = [Bounded(leaf, np.array(-1), np.array(1)) for leaf in patterns]
        return [*(weight.chart for weight in self.small), *bounded]

    def joined(self, seeds: PyTree) -> Joint:
        """The seeds, each with the params as they are."""
        count = examples.count(seeds)
        return Joint(seeds, [np.broadcast_to(a, (count, *a.shape)) for a in self._start])

    def moved(
        self, arrays: list[Array], moves: list[Array], regions: list[Region] | None = None
    ) -> list[Array]:
        """Only with the `regions` of the large arrays are those sure to stay inside the domain."""
        arrays = list(arrays)
        for weight, value in zip(self.small, moves):
            arrays[weight.number] = value
        with jax.named_scope(MOVING_SCOPE):
            given = [jnp.asarray(arrays[weight.number]) for weight in self.large]
            regions = regions or list(map(_Weight.rough_region, self.large, given))
            codes = list(map(_Weight.code_at, self.large, moves[len(self.small) :], regions))
            charts = [weight.chart for weight in self.large]
            for constraint in dict.fromkeys(c.constraint for c in charts if c.constraint):
                places = [n for n, chart in enumerate(charts) if chart.constraint is constraint]
                group: list[PyTree] = [
                    [items[n] for n in places] for items in (codes, regions, charts)
                ]
                for n, code in zip(places, constraint.project(*group)):
                    codes[n] = code
            for weight, code, seed in zip(self.large, codes, given):
                arrays[weight.number] = weight.chart.decode(code, seed)
        return arrays

    def holds(self, arrays: list[Array], moved: list[Array]) -> bool:
        """Whether `moved` are in the domain around `arrays`."""
        weights = {weight.number: weight for weight in (*self.small, *self.large)}
        if not all(
            np.array_equal(a, moved[n])
            for n, a in enumerate(arrays)
            if n not in weights and not is_key(a)
        ):
            return False
        for constraint in {weight.chart.constraint for weight in weights.values()}:
            group = [weight for weight in weights.values() if weight.chart.constraint is constraint]
            regions = [weight.region(weight.given(arrays)) for weight in group]
            codes = [weight.region(weight.given(moved)).home for weight in group]
            valid = [
                jnp.clip(code, region.low, region.high) for code, region in zip(codes, regions)
            ]
            if constraint:
                valid = constraint.project(valid, regions, [weight.chart for weight in group])
            if not all(
                np.allclose(*pair, rtol=_PROJECTION_ERROR, atol=0) for pair in zip(valid, codes)
            ):
                return False
        return True

    def __repr__(self) -> str:
        coarse = sum(weight.grid[0] > 1 for weight in self.large)
        note = f" ({coarse} large, moved by rows and columns)" * bool(coarse)
        return f"params in {self.domain!r}{note}"


def _moving(domain: PyTree, target: Target, arrays: list[Array]) -> list[_Weight]:
    """A domain for several arrays moves only their floats, and no counter, index or key."""
    if target.structure is None:
        raise InputError("params_domain moves the params, but there are none. Pass params= too.")
    numbers: dict[str, int] = {}

    def as_leaf(path: jax.tree_util.KeyPath, number: Array) -> Leaf | None:
        if not is_array(number):
            return None
        name, array = "params" + jax.tree_util.keystr(path), arrays[int(number)]
        numbers[name] = int(number)
        return Leaf(name, array.shape, jax.dtypes.canonicalize_dtype(array.dtype, True))

    numbered = target.params(list(np.arange(len(arrays))))
    structure: PyTree
    parts, structure = jax.tree.flatten(domain, is_leaf=is_domain)
    try:
        covered = structure.flatten_up_to(jax.tree.map_with_path(as_leaf, numbered))
    except (ValueError, TypeError) as error:
        raise InputError(
            f"params_domain has the structure {structure}, but params have "
            f"{jax.tree.structure(numbered)}. Give one domain for all, or a pytree like params."
        ) from error
    weights: dict[int, _Weight] = {}
    for part, like in zip(parts, covered):
        if not is_leaf(like):
            like = jax.tree.map(lambda a: a if is_inexact(a) else None, like, is_leaf=is_leaf)
        for leaf, chart in zip(leaves_of(like), charts_of(part, like)):
            if chart.varies and not chart.moves:
                raise InputError(f"{leaf.name} can't be derived(). Compute it in the function.")
            if chart.moves and is_key(leaf):
                raise InputError(f"{leaf.name} is a key. To search keys, put one in the example.")
            if chart.moves:
                weights.setdefault(
                    numbers[leaf.name], _Weight(numbers[leaf.name], leaf.name, chart)
                )
    if not weights:
        raise InputError(
            "Nothing can move in params_domain: params hold no float array that it doesn't fix. "
            "Python numbers are constants, so make those that should move arrays."
        )
    return list(weights.values())


def _require_inside(weights: list[_Weight], arrays: list[Array]) -> None:
    for weight in weights:
        values = weight.given(arrays)
        if is_inexact(values) and not np.isfinite(values).all():
            raise InputError(
                f"{weight.name} holds NaN or an infinity, so it can't move. Give it fixed() in "
                "params_domain; jfuzz.explain tells what it spoils."
            )
        try:
            weight.chart.check(values[None])
        except InputError as error:
            cause = str(error).removeprefix("Seed 0 is outside the domain: ").partition(". ")[0]
            raise InputError(
                f"The params are outside params_domain: {cause}. Widen it, or use one that lies "
                "around them, such as domains.relative(0.1)."
            ) from error

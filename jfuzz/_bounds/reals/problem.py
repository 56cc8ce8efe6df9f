"""A graph with its known values and its claim, and the boxes that it is decided on.

A *unit* is one element of a value that a nonlinear operation reads.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jfuzz._bounds.reals import segments
from jfuzz._bounds.reals.balls import Balls
from jfuzz._bounds.reals.clauses import Claim
from jfuzz._bounds.reals.graph import Graph, Known, Knowns, Linear, Nonlinear
from jfuzz._bounds.reals.segments import Stage
from jfuzz._core import compiling
from jfuzz._core.settings import own_settings
from jfuzz._core.types import Array, PyTree

FEW_DIMENSIONS = 16  # Up to here inputs are split, and beyond it ReLUs.
_UNINTERRUPTED_ELEMENTS = 1e8  # They take about half a second, in which Ctrl-C has to wait.
Rows = TypeVar("Rows")
_WITH_FLOAT64 = "cpu", "gpu", "cuda", "rocm"
# Clauses in one box share its tightened units, but each slot is tuned even when it is empty.
_MOST_SLOTS, _UNITS_PER_SLOT = 4, 64
_ROOT_WORK = 2e10  # Multiplications that a whole box may spend on tightening its units.


def _power_of_two(value: float, least: int, most: int) -> int:
    return int(np.clip(2 ** np.floor(np.log2(max(value, 1))), least, most))


class Plan:
    """How a graph is bounded: its stages, its units, and the sizes of its batches.

    Attributes:
        places: Where the units of each watched value are in the vector of all units.
        signs_only: Per unit, whether it is tight enough once its sign is known.
        refined: Per unit, whether a backward pass can tighten its interval.
        work: About the multiplications in one pass.
        batch, lanes: How many boxes are bounded at once, and how many points evaluated.
        most_steps: How many steps of an attack may run in one compiled call.
        tiles, tile: A backward pass takes `tiles` groups of `tile` units, each from one box.
    """

    def __init__(self, graph: Graph, has_balls: bool) -> None:
        self.graph, self.few_inputs = graph, graph.dimensions <= FEW_DIMENSIONS
        signs_only: dict[int, bool] = {}
        for op in graph.ops:
            for position, sign in op.watched.items() if isinstance(op, Nonlinear) else ():
                if graph.varies(position):
                    signs_only[position] = sign and signs_only.get(position, True)
        order = sorted(signs_only)
        sizes = [graph.ops[position].size for position in order]
        ends = np.cumsum([0, *sizes]).tolist()
        self.places = {position: slice(*ends[n : n + 2]) for n, position in enumerate(order)}
        self.units, self.stages = ends[-1], segments.cut(graph, self.places)
        refined = [self.few_inputs or has_balls or not _is_one_layer(graph, n) for n in order]
        self.refined = np.repeat(np.array(refined, bool), sizes)
        self.signs_only = np.repeat(np.array([signs_only[n] for n in order], bool), sizes)
        varying = [op for op in graph.ops if not isinstance(op, Known)]
        self.work = sum(op.size * (getattr(op, "terms", 0) + 4) for op in varying)
        self.batch = (
            _power_of_two(3e6 / self.work, 1, 1024)
            if self.few_inputs
            else _power_of_two(4e6 / self.work, 1, 64)
        )
        self.lanes = _power_of_two(1e7 / self.work, 8, 256)
        elements = self.lanes * sum(op.size for op in varying)
        self.most_steps = max(int(_UNINTERRUPTED_ELEMENTS / elements), 1)
        self.tile = 2 if self.few_inputs else 8
        self.tiles = _power_of_two(
            4.5e6 / self.work / self.tile, 2, (1024 if self.few_inputs else 256) // self.tile
        )


plan_for = functools.lru_cache(maxsize=64)(Plan)


def _is_one_layer(graph: Graph, position: int) -> bool:
    """Whether the value is one layer of weights on the input, so that intervals are exact."""
    ops = [graph.ops[n] for n in graph.ancestors(position)[:-1]]
    chain = all(isinstance(op, Linear) and sum(map(graph.varies, op.inputs)) == 1 for op in ops)
    return chain and sum(getattr(op, "terms", 1) > 1 for op in ops) <= 1


class Dials(NamedTuple):
    """What is tuned for one clause. A box starts from the dials of its parent."""

    slopes: Array  # Per unit, from 0 to 1; below 0 until first tuned.
    blend: Array  # Per atom of the clause, the weight in their mean.


class Boxes(NamedTuple):
    """Parts of the domain, one in each row, with the clauses that are open in them."""

    seed: np.ndarray
    low: np.ndarray
    high: np.ndarray
    unit_low: np.ndarray
    unit_high: np.ndarray
    clauses: np.ndarray  # Per slot; -1 for an empty one.
    dials: Dials
    allowance: np.ndarray  # How many units of each stage get a backward pass.


def rows_of(tree: Rows, index: Array) -> Rows:
    return jax.tree.map(lambda a: a[index], tree)


def repeated(tree: Rows, row: int, count: int) -> Rows:
    """One row many times, without the memory."""
    return jax.tree.map(lambda a: np.broadcast_to(a[row], (count, *a.shape[1:])), tree)


def stacked(trees: list[Rows]) -> Rows:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *trees)


def halve(boxes: Boxes, inputs: np.ndarray, whole: np.ndarray) -> Boxes:
    """The lower halves of the boxes along `inputs`, then the upper ones."""
    cut = np.arange(len(whole)) == inputs[:, None]
    middle = boxes.low / 2 + boxes.high / 2
    below = np.where(whole, np.floor(middle), middle)
    lower = boxes._replace(high=np.where(cut, below, boxes.high))
    return stacked([lower, boxes._replace(low=np.where(cut, below + whole, boxes.low))])


@contextlib.contextmanager
def wide() -> Iterator[None]:
    """Float64, in this thread only, and on the CPU if the default device lacks it."""
    lacks = compiling.default_device().platform not in _WITH_FLOAT64
    with (
        jax.enable_x64(True),
        jax.default_device(jax.local_devices(backend="cpu")[0])
        if lacks
        else contextlib.nullcontext(),
        jax.numpy_rank_promotion("allow"),
        own_settings(),
    ):
        yield


class Problem:
    """`whole` marks the inputs that are integers. `dtype` is what attacks compute in.

    Of each seed's box, only what lies in its `balls` counts.
    """

    def __init__(
        self,
        graph: Graph,
        knowns: Knowns,
        claim: Claim,
        whole: np.ndarray,
        dtype: DTypeLike,
        balls: Balls | None = None,
    ) -> None:
        self.knowns, self.claim, self.whole, self.dtype = knowns, claim, whole, dtype
        self.plan, self.balls = plan_for(graph, balls is not None), balls
        worthwhile = max(self.plan.units // _UNITS_PER_SLOT * self.plan.few_inputs, 1)
        self.slots = min(len(claim.clauses), worthwhile, _MOST_SLOTS)
        self.evaluations = 0
        self._executables: dict[tuple[int, compiling.Jitted], Callable[..., PyTree]] = {}
        with wide():
            self.shared = jax.device_put(knowns.shared)
            self._narrow = jax.device_put({n: a.astype(dtype) for n, a in knowns.shared.items()})

    def roots(self, seed: np.ndarray, low: np.ndarray, high: np.ndarray) -> Boxes:
        """Whole boxes, with the first clauses in their slots."""
        count, units, width = len(seed), self.plan.units, self.claim.clauses.shape[1]
        dials = Dials(
            np.full((count, self.slots, units), -1.0),
            np.full((count, self.slots, width), 1 / width),
        )
        ends = np.full((count, units), np.inf)
        clauses = np.tile(np.arange(self.slots), (count, 1))
        allowance = np.full(count, self.units_within(_ROOT_WORK))
        return Boxes(seed, low, high, -ends, ends, clauses, dials, allowance)

    @property
    def has_run(self) -> bool:
        return bool(self._executables)

    def run(self, stage: Stage, jitted: compiling.Jitted, *args: PyTree) -> PyTree:
        """One of a stage's passes, whose arguments are always alike.

        Finding the executable anew would take as long as a small pass does.
        """
        if (key := (stage.outer[-1], jitted)) not in self._executables:
            self._executables[key] = jitted.executable(*args)
        return self._executables[key](*args)

    def balls_at(self, seeds: np.ndarray | int) -> Balls | None:
        return self.balls and self.balls.of(seeds)

    def units_within(self, work: float) -> int:
        """How many units of each stage can be tightened with about so many multiplications."""
        return int(work / self.plan.work / max(len(self.plan.stages) - 1, 1))

    def descend(
        self,
        seed: np.ndarray,
        points: np.ndarray,
        box: tuple[np.ndarray, np.ndarray],
        steps: int,
        goal: np.ndarray | int,
        stride: np.ndarray | float,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The least margin from each point, and where it is. See `_descend`."""
        goal, stride = np.broadcast_to(goal, seed.shape), np.broadcast_to(stride, seed.shape)
        scales = self.balls and self.balls.scales.astype(self.dtype)
        shared, results = (self._narrow, self.claim.clauses, self.whole, scales, steps), []
        for start in range(0, len(seed), self.plan.lanes):
            lanes = np.minimum(start + np.arange(self.plan.lanes), len(seed) - 1)
            own = self.knowns.per_seed, self.balls and self.balls.centre
            floats = *rows_of(own, seed[lanes]), *rows_of((points, box), lanes)
            with wide():
                args = (
                    *jax.tree.map(lambda a: a.astype(self.dtype), floats),
                    goal[lanes],
                    stride[lanes],
                )
                results.append(_descent(self.plan.graph)(shared, *args))
        self.evaluations += len(seed) * (steps + 1)
        margins, found = rows_of(stacked(results), slice(len(seed)))
        return margins, np.clip(found.astype(np.float64), *box)


@functools.lru_cache(maxsize=64)
def _descent(graph: Graph) -> Callable[..., tuple[Array, Array]]:
    """`_descend` for many lanes, after the tuple of arguments that they share."""

    def lanes(shared: tuple[PyTree, ...], *own: PyTree) -> tuple[Array, Array]:
        return jax.vmap(functools.partial(_descend, graph, *shared))(*own)

    return compiling.Warming(lanes)


def _descend(
    graph: Graph,
    shared: dict[int, Array],
    clauses: Array,
    whole: Array,
    scales: Array | None,
    steps: Array,
    own: dict[int, Array],
    centre: Array | None,
    point: Array,
    box: tuple[Array, Array],
    goal: Array,
    stride: Array,
) -> tuple[Array, Array]:
    """The least margin on the way from `point`, and where. An undefined one counts as -inf.

    It descends clause `goal`, or for -1 the weakest. `stride` is the first step, as a share of
    the box. `whole` marks the inputs that are integers. `scales` and `centre` are of `Balls`.
    """

    def margins(at: Array) -> tuple[Array, Array]:
        values = graph.evaluate(shared | own, at)[clauses].max(1)
        return jnp.where(goal < 0, values.min(), values[goal]), values.min()

    def lengths(move: Array) -> Array:
        """Per input, the length of `move` in its ball, and 0 if it is in none."""
        assert scales is not None
        return jnp.linalg.norm(move * scales, axis=1) @ (scales > 0)

    def inside(at: Array) -> Array:
        at = jnp.clip(at, *box)
        if centre is None:
            return at
        return at - (at - centre) * (1 - 1 / jnp.maximum(lengths(at - centre), 1))

    def direction(drift: Array) -> Array:
        """The steepest way out, as far as from the middle of the box or the ball to its edge."""
        signs = (box[1] / 2 - box[0] / 2) * jnp.sign(drift)
        return (
            signs
            if centre is None
            else jnp.where(lengths(drift) > 0, drift / lengths(drift), signs)
        )

    def step(number: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        least, where, at, drift = state
        valid = jnp.where(whole, jnp.round(at), at)
        (_, margin), gradient = jax.value_and_grad(margins, has_aux=True)(valid)
        margin = jnp.where(jnp.isnan(margin), -jnp.inf, margin)
        where = jnp.where(margin < least, valid, where)
        gradient = jnp.nan_to_num(gradient)
        drift = 0.5 * drift + gradient / (jnp.abs(gradient).max() + 1e-35)
        size = stride * 2 * 0.01 ** (number / jnp.maximum(steps, 1))
        at = inside(at - size.astype(at.dtype) * direction(drift))
        return jnp.minimum(margin, least), where, at, drift

    start = jnp.full((), jnp.inf, point.dtype), point, inside(point), jnp.zeros_like(point)
    return lax.fori_loop(0, steps + 1, step, start)[:2]

"""A graph with its known values and its claim, and the boxes that it is decided on."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax.typing import DTypeLike

from jfuzz._core import compiling
from jfuzz._core.settings import own_settings
from jfuzz._core.types import Array, PyTree
from jfuzz._verify.reals import attack
from jfuzz._verify.reals.balls import Balls
from jfuzz._verify.reals.clauses import Claim
from jfuzz._verify.reals.graph import Graph, Knowns
from jfuzz._verify.reals.plan import plan_for
from jfuzz._verify.reals.segments import Stage

Rows = TypeVar("Rows")
_WITH_FLOAT64 = "cpu", "gpu", "cuda", "rocm"
# Clauses in one box share its tightened units, but each slot is tuned even when it is empty.
_MOST_SLOTS, _UNITS_PER_SLOT = 4, 64
_ROOT_WORK = 2e10  # Multiplications that a whole box may spend on tightening its units.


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
        """The least margin from each point, and where it is. See `attack`."""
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
                results.append(attack.descent(self.plan.graph)(shared, *args))
        self.evaluations += len(seed) * (steps + 1)
        margins, found = rows_of(stacked(results), slice(len(seed)))
        return margins, np.clip(found.astype(np.float64), *box)

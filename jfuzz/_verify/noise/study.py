"""A classifier under noise in whole steps, on the inputs that it gets right."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._bounds import clock
from jfuzz._bounds.grid import Grid
from jfuzz._bounds.reals.branching import Search
from jfuzz._bounds.reals.graph import Unsupported
from jfuzz._bounds.reals.problem import Problem
from jfuzz._bounds.subject import Property, Subject
from jfuzz._core import compiling
from jfuzz._core.settings import own_settings
from jfuzz._core.types import Array, PyTree, is_float
from jfuzz._frontends.target import Target
from jfuzz._jaxpr.analyses.cost import cost_of
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._verify.noise import counting
from jfuzz._verify.noise.counting import SMALL_BOX, Tally
from jfuzz.domains._base import Domain
from jfuzz.objectives._base import Trial, Verdict
from jfuzz.objectives._labels import class_scores, label_changes

_ONE_BY_ONE = 1024  # A call for each of more inputs would take longer than a compilation.
_BATCH_WORK = 2**28  # As in `Cost`. Well under a second, so that Ctrl-C and time limits are felt.


class Classifier:
    def __init__(self, target: Target, arrays: list[Array]) -> None:
        self.target, self.arrays = target, jax.device_put(arrays)
        self._output = jax.jit(lambda arrays, x: target(arrays, x))

    @own_settings()
    def scores(self, x: PyTree) -> np.ndarray:
        """Of one input alone, on the user's function under `jax.jit`."""
        return np.asarray(jax.tree.leaves(self._output(self.arrays, x))[0])

    def all_scores(self, inputs: np.ndarray) -> np.ndarray:
        """Many inputs run in a compiled loop, and again alone where rounding may pick the label."""
        if len(inputs) <= _ONE_BY_ONE:
            return np.stack([self.scores(x) for x in inputs])
        loop = compiling.jit(lambda arrays, xs: lax.map(lambda x: self.target(arrays, x), xs), {})
        starts = range(0, len(inputs), _ONE_BY_ONE)
        chunks = (inputs.take(start + np.arange(_ONE_BY_ONE), 0, mode="wrap") for start in starts)
        parts = [np.asarray(jax.tree.leaves(loop(self.arrays, chunk))[0]) for chunk in chunks]
        scores = np.concatenate(parts)[: len(inputs)]
        ranked = np.sort(scores.astype(np.float64), 1)
        close = 100 * jnp.finfo(scores.dtype).eps if is_float(scores) else 0
        clear = ranked[:, -1] - ranked[:, -2] > float(close) * np.abs(ranked).max(1)
        for row in np.flatnonzero(~clear):
            scores[row] = self.scores(inputs[row])
        return scores

    @own_settings()
    def work(self, x: Array) -> float:
        program, _ = trace(lambda arrays, x: self.target(arrays, x), self.arrays, x)
        return max(cost_of(program, program.inputs[-1:]).work, 1)

    def label(self, x: PyTree) -> int:
        return int(np.argmax(self.scores(x)))


class Study:
    """`noisy` marks the features, flattened, that get noise; `most` is its size in steps."""

    def __init__(
        self,
        model: Classifier,
        inputs: np.ndarray,
        labels: np.ndarray,
        domain: Domain,
        noisy: np.ndarray,
        most: int,
    ) -> None:
        self.model, self.inputs, self.labels, self.noisy = model, inputs, labels, noisy
        self.subject = Subject(model.target, model.arrays, inputs, domain)
        self.grid = self.subject.grid
        self.features = np.flatnonzero(self.grid.parts[0].free)  # Of each dimension of the grid.
        self.radii = Radii(self.grid, self._flips, np.zeros(len(inputs)), most)
        self.reason = ""
        fitting = np.clip(2**21 // noisy.size, SMALL_BOX, 64 * SMALL_BOX)
        self._batch = int(np.clip(_BATCH_WORK // model.work(inputs[0]), 1, fitting))
        self._run_points, self._run_boxes = jax.jit(self._flipped), jax.jit(self._tally_boxes)
        self._tallies: dict[tuple[int, int], Tally] = {}
        self._alone = np.full(noisy.size, np.inf), 0

    @functools.cached_property
    @own_settings()
    def _problem(self) -> Problem | None:
        try:
            return Property(self.subject, label_changes(), self.labels).problem()
        except Unsupported as error:
            self.reason = str(error)
            return None

    @property
    def problem(self) -> Problem | None:
        """None if there is no bound rule, or no time for this query to build it."""
        try:
            return self._problem
        except clock.OutOfTime:
            return None

    def label_at(self, seed: int, point: np.ndarray) -> int:
        return self.model.label(self.grid.decode(seed, point))

    def _flips(self, seed: int, point: np.ndarray) -> bool:
        return self.label_at(seed, point) != self.labels[seed]

    def first_flips(self, on_round: Callable[[], None]) -> None:
        if self.problem:
            self.radii.search(self.problem, on_round)
        else:
            self._sample()

    def _sample(self) -> None:
        """Without bounds, random corners can still refute."""
        rng, radii = np.random.default_rng(0), self.radii
        for seed in np.tile(np.arange(len(self.inputs)), 3).tolist():
            if not clock.is_over() and not radii.settled[seed]:
                sizes = rng.integers(1, radii.top[seed] + 1, (self._batch, 1))
                points = sizes * rng.choice([-1, 1], (self._batch, len(self.features)))
                points = np.clip(points, self.grid.low[seed], self.grid.high[seed])
                hits = points[self._run(seed, points)]
                for point in hits[np.argsort(np.abs(hits).max(1))[:3]]:
                    if self._flips(seed, point):
                        radii.record(seed, point)

    def _flipped(self, arrays: list[Array], x: Array, label: Array, points: Array) -> Array:
        def one(point: Array) -> Array:
            code = point
            if len(self.features) < x.size:
                code = jnp.zeros(x.size, point.dtype).at[self.features].set(point)
            noisy = self.subject.space.decode_leaves([code.reshape(x.shape)], x)
            return jnp.argmax(class_scores(self.model.target(arrays, noisy))) != label

        return jax.vmap(one)(points)

    @own_settings()
    def _run(self, seed: int, points: np.ndarray) -> np.ndarray:
        full = np.resize(points, (self._batch, points.shape[1])).astype(np.int32)
        given = self.model.arrays, self.inputs[seed], self.labels[seed]
        return np.asarray(self._run_points(*given, full))[: len(points)]

    def _tally_boxes(self, given: PyTree, low: Array, strides: Array) -> tuple[Array, ...]:
        """Point `i` of a box has the digits of `i`, in the mixed radix of the box's widths."""
        number = jnp.arange(SMALL_BOX, dtype=jnp.float32)[None, :, None] + 0.5
        whole = jnp.floor(number / strides[:, None])  # In floats, as integer division is slow.
        digits = (
            whole[..., :-1] - whole[..., 1:] * (strides[:, 1:] / strides[:, :-1]).round()[:, None]
        )
        points = low[:, None] + digits.astype(jnp.int32)
        arrays, x, label = given
        flipped = self._flipped(arrays, x, label, points.reshape(-1, low.shape[1]))
        flipped = flipped.reshape(len(low), -1)
        flipped &= whole[..., -1] == 0
        signs = (flipped[..., None] & side for side in (points > 0, points < 0))
        return flipped.sum(1), *(side.sum(1) for side in signs)

    @own_settings()
    def _in_boxes(self, seed: int, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, ...]:
        strides = np.cumprod(np.column_stack([np.ones(len(low)), high - low + 1]), 1)
        given, size = (
            (self.model.arrays, self.inputs[seed], self.labels[seed]),
            int(np.clip(self._batch // SMALL_BOX, 1, 16)),
        )
        groups = (
            np.minimum(start + np.arange(size), len(low) - 1) for start in range(0, len(low), size)
        )
        parts = [
            self._run_boxes(given, np.int32(low[rows]), np.float32(strides[rows]))
            for rows in groups
        ]
        return tuple(np.concatenate(part)[: len(low)] for part in zip(*parts))

    def tallies(self, radius: int) -> Iterator[tuple[Tally, bool]]:
        """Per input, its flipping noise vectors by feature, and whether those are all."""
        low, high = self.radii.box(radius)
        for seed in range(len(self.inputs)):
            tally, complete = Tally.empty(len(self.features)), True
            if (seed, radius) in self._tallies:
                tally = self._tallies[seed, radius]
            elif radius > self.radii.proved[seed]:
                tally, complete = self._count(seed, low[[seed]], high[[seed]])
                self._tallies.update({(seed, radius): tally} if complete else {})
            yield self._by_feature(seed, radius, tally), complete

    @own_settings()
    def _count(self, seed: int, low: Array, high: Array) -> tuple[Tally, bool]:
        tally, complete = Tally.empty(len(self.features)), False
        if self.problem:
            root = self.problem.roots(np.array([seed]), low, high)
            run = functools.partial(self._in_boxes, seed)
            tally, complete = counting.count(self.problem, root, run)
        if not tally.total and self.radii.refuted[seed] <= high.max() and not complete:
            tally.add_whole(*[self.radii.witnesses[seed][None]] * 2)
        return tally, complete

    def _by_feature(self, seed: int, radius: int, tally: Tally) -> Tally:
        """Noise that changes nothing, as on a feature that is 0, still makes distinct vectors."""
        idle, spread = self.noisy.copy(), Tally.empty(self.noisy.size)
        idle[self.features] &= self.grid.high[seed] == 0
        copies = (2 * radius + 1) ** int(idle.sum())
        spread.total = tally.total * copies
        for whole, part in ((spread.positive, tally.positive), (spread.negative, tally.negative)):
            whole[self.features] = part * copies
            whole[idle] = spread.total // (2 * radius + 1) * radius
        return spread

    def alone(self) -> tuple[np.ndarray, bool]:
        """Per feature, the fewest steps of it alone that flip some input; and if all were tried."""
        least, done = self._alone
        size = len(self.features)
        while done < self.radii.most:
            dimensions = np.flatnonzero(np.isinf(least[self.features]) & self.noisy[self.features])
            reach = min(
                done + max(1, self._batch // (2 * max(len(dimensions), 1))), self.radii.most
            )
            sizes = np.arange(done + 1, reach + 1)
            which, steps = (a.ravel() for a in np.meshgrid(dimensions, np.append(sizes, -sizes)))
            for seed in np.flatnonzero(self.radii.proved < reach).tolist():
                for start in range(0, len(steps), self._batch):
                    if clock.is_over():
                        return least.copy(), False
                    part = slice(start, start + self._batch)
                    hit = self._run(
                        seed, (which[part, None] == np.arange(size)) * steps[part, None]
                    )
                    np.minimum.at(least, self.features[which[part][hit]], np.abs(steps[part][hit]))
            self._alone = least, (done := reach)
        return least.copy(), True

    @own_settings()
    def destinations(self, classes: int, radius: int) -> tuple[np.ndarray, bool]:
        """[inputs, classes]: the fewest steps, up to `radius`, that give an input each class."""
        radii, steps = self.radii, np.full((len(self.inputs), classes), np.inf)
        for seed, point in radii.witnesses.items():
            steps[seed, self.label_at(seed, point)] = radii.refuted[seed]
        known = (steps == radii.proved[:, None] + 1) | (radii.proved[:, None] >= radius)
        seeds, goals = np.nonzero(~known & (np.arange(classes) != self.labels[:, None]))
        complete = not len(seeds)
        if len(seeds) and self.problem:
            subject = Subject(
                self.model.target, self.model.arrays, self.inputs[seeds], self.subject.domain
            )
            grid = subject.grid
            pairs = Radii(
                grid,
                lambda n, point: self.model.label(grid.decode(n, point)) == goals[n],
                radii.proved[seeds],
                radius,
            )
            pairs.refuted = steps[seeds, goals]
            objective = label_changes().replaced(judge=_reaches_baseline)
            with contextlib.suppress(clock.OutOfTime):
                pairs.search(Property(subject, objective, goals).problem(), lambda: None)
            steps[seeds, goals], complete = pairs.refuted, bool(pairs.settled.all())
        return np.where(steps <= radius, steps, np.inf), complete


def _reaches_baseline(trial: Trial) -> Verdict:
    return Verdict(jnp.argmax(class_scores(trial.output), -1) == trial.baseline)


class Radii:
    """Whenever it stops, nothing fails up to `proved`, and `witnesses` fail at `refuted`.

    `fails(seed, point)` runs the user's function. `refuted` is infinite where nothing failed.
    """

    def __init__(
        self, grid: Grid, fails: Callable[[int, np.ndarray], bool], proved: np.ndarray, most: int
    ) -> None:
        self.grid, self.fails, self.most = grid, fails, most
        self.proved, self.refuted = proved.astype(float), np.full(len(proved), np.inf)
        self.witnesses: dict[int, np.ndarray] = {}

    @property
    def top(self) -> np.ndarray:
        """The largest radius that is not refuted."""
        return np.minimum(self.refuted - 1, self.most)

    @property
    def settled(self) -> np.ndarray:
        return self.proved >= self.top

    def record(self, seed: int, point: np.ndarray) -> None:
        if (radius := np.abs(point).max()) < self.refuted[seed]:
            self.refuted[seed], self.witnesses[seed] = radius, point
            self.proved[seed] = min(self.proved[seed], radius - 1)

    def search(self, problem: Problem, on_round: Callable[[], None]) -> None:
        """Bisects with little effort first, so that a short budget still gives both bounds."""
        with clock.share(1 / 3):
            self._attack(problem)
        effort = 1
        while not self.settled.all() and not clock.is_over():
            reach = self.top  # Beyond it, this effort has already failed.
            eager = np.full(len(reach), effort > 1)
            while (wanted := self.proved < reach).any() and not clock.is_over():
                on_round()
                radii = np.where(eager, reach, np.ceil((self.proved + reach) / 2))
                search = self._search_at(problem, wanted, radii)
                search.attack()
                groups = 1 + len(problem.claim.clauses) // problem.slots
                search.run(effort * (1 + math.ceil(wanted.sum() * groups / problem.plan.batch)))
                proved = np.isin(np.arange(len(radii)), list(search.proved))
                self.proved = np.where(proved, radii, self.proved)
                for seed, point in search.witnesses.items():
                    self.record(seed, point)
                reach = np.minimum(np.where(wanted & ~proved, radii - 1, reach), self.top)
                eager = proved & (effort > 1) & (reach == self.top)
            effort *= 16 if effort == 1 else 4
        on_round()

    def _attack(self, problem: Problem) -> None:
        missed, radii = self.proved.copy(), self.top
        while (wanted := missed < self.top).any() and not clock.is_over():
            search = self._search_at(problem, wanted, radii)
            search.attack()
            for seed, point in search.witnesses.items():
                self.record(seed, point)
            missed = np.where(wanted & (radii < self.refuted), radii, missed)
            radii = np.ceil((missed + self.top) / 2)

    def _search_at(self, problem: Problem, wanted: np.ndarray, radii: np.ndarray) -> Search:
        return Search(problem, np.flatnonzero(wanted), self.box(radii[:, None]), self.fails)

    def box(self, radius: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
        return np.maximum(self.grid.low, -radius), np.minimum(self.grid.high, radius)

"""Finds, for many seeds at once, the smallest radius in steps at which some point fails."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

import numpy as np

from jfuzz._verify.grid import Grid
from jfuzz._verify.reals.branching import Search
from jfuzz._verify.reals.problem import Problem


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

    def search(self, problem: Problem, deadline: float, on_round: Callable[[], None]) -> None:
        """Bisects with little effort first, so that a short budget still gives both bounds."""
        self._attack((2 * time.monotonic() + deadline) / 3, problem)
        effort = 1
        while not self.settled.all() and time.monotonic() < deadline:
            reach = self.top  # Beyond it, this effort has already failed.
            eager = np.full(len(reach), effort > 1)
            while (wanted := self.proved < reach).any() and time.monotonic() < deadline:
                on_round()
                radii = np.where(eager, reach, np.ceil((self.proved + reach) / 2))
                search = self._search_at(problem, wanted, radii)
                search.attack(deadline)
                groups = 1 + len(problem.claim.clauses) // problem.slots
                search.run(
                    deadline, effort * (1 + math.ceil(wanted.sum() * groups / problem.plan.batch))
                )
                proved = np.isin(np.arange(len(radii)), list(search.proved))
                self.proved = np.where(proved, radii, self.proved)
                for seed, point in search.witnesses.items():
                    self.record(seed, point)
                reach = np.minimum(np.where(wanted & ~proved, radii - 1, reach), self.top)
                eager = proved & (effort > 1) & (reach == self.top)
            effort *= 16 if effort == 1 else 4
        on_round()

    def _attack(self, deadline: float, problem: Problem) -> None:
        missed, radii = self.proved.copy(), self.top
        while (wanted := missed < self.top).any() and time.monotonic() < deadline:
            search = self._search_at(problem, wanted, radii)
            search.attack(deadline)
            for seed, point in search.witnesses.items():
                self.record(seed, point)
            missed = np.where(wanted & (radii < self.refuted), radii, missed)
            radii = np.ceil((missed + self.top) / 2)

    def _search_at(self, problem: Problem, wanted: np.ndarray, radii: np.ndarray) -> Search:
        return Search(problem, np.flatnonzero(wanted), self.box(radii[:, None]), self.fails)

    def box(self, radius: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
        return np.maximum(self.grid.low, -radius), np.minimum(self.grid.high, radius)

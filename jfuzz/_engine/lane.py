"""What a schedule gets and gives.

A user's schedule sees one lane. The built-in ones also take a batch of lanes on a leading axis.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jfuzz._core.codes import Layout, Points, Region, region_of
from jfuzz._core.noise import Draws, Noise
from jfuzz._core.types import Array, choose, namespace, take
from jfuzz._engine.attacks import Attacks
from jfuzz._engine.corpus import Corpus
from jfuzz._engine.goals import Goals, GoalTable
from jfuzz._engine.walkers import Walker

UNCHANGED, ANYWHERE = -1, -2  # In place of a mutator's number: the parent itself, or a fresh draw.


class Seeds(NamedTuple):
    """`order[:size]` are the seeds that still draw lanes; `is_open` marks the same ones."""

    is_open: Array
    order: Array
    size: Array


def open_seeds(is_open: Array) -> Seeds:
    """If no seed is left, all stay in use: other faults may lie near them."""
    is_open = is_open | ~is_open.any()
    order = namespace(is_open).argsort(~is_open, stable=True)
    return Seeds(is_open, order.astype(np.int32), is_open.sum(dtype=np.int32))


class Guidance(NamedTuple):
    """What only the guided schedule reads."""

    walker: Walker
    goals: Goals
    table: GoalTable
    follows_gradient: tuple[bool, ...]  # For each mutator.
    attacks: Attacks | None


@dataclasses.dataclass(frozen=True, eq=False)
class Lane:
    """What a schedule gets for one lane. It returns the parent to mutate, such as `lane.seed()`.

    Attributes:
        previous: The lane's last mutant.
        step: The number of steps done.
        key: A JAX key for this lane and step.
        corpus_size: How many entries the corpus holds.
    """

    number: Array
    batch_size: int
    step: Array
    noise: Draws
    previous: Points
    layout: Layout
    regions: Region
    seeds: Seeds
    corpus: Corpus | None
    guidance: Guidance | None = None

    @property
    def key(self) -> Array:
        assert isinstance(self.noise, Noise)
        return self.noise.key

    @property
    def corpus_size(self) -> Array:
        return self.noise.xp.int32(0) if self.corpus is None else self.corpus.size

    def seed(self) -> Points:
        """A random seed."""
        return self.home_of(self.seeds.order[self.noise.below("seed", self.seeds.size)])

    def home_of(self, seed_index: Array) -> Points:
        return Points(take(self.regions.home, seed_index), seed_index, seed_index)

    def anywhere(self) -> Points:
        """A uniform draw from the domain of a random seed."""
        seed, noise = self.seed(), self.noise.within("anywhere")
        low, high, _ = region_of(self.regions, seed.seed_index)
        return seed._replace(code=self.layout.draw(noise, low, high))

    def entry(self, age: Array) -> Points:
        """The corpus entry with `age` newer ones after it; a random seed if there is none."""
        if self.corpus is None:
            return self.seed()
        entry = take(self.corpus.points, (self.corpus.head - 1 - age) % self.corpus.capacity)
        return self.or_seed(entry, age < self.corpus.size)

    def or_seed(self, point: Points, wanted: Array = True) -> Points:
        return choose(wanted & self.seeds.is_open[point.seed_index], point, self.seed())


class Plan(NamedTuple):
    """A parent, the number of its mutator, and its walker."""

    parent: Points
    mutator: Array
    walker: Walker | None = None


Schedule = Callable[[Lane], Points | Plan]


class Standing(NamedTuple):
    """Where a search stands after a step."""

    step: Array
    lanes: int
    seeds: Seeds
    layout: Layout
    table: GoalTable


@dataclasses.dataclass(frozen=True)
class BuiltInSchedule:
    """A schedule that takes a batch of lanes, in NumPy or in JAX."""

    plan: Schedule
    is_guided: bool = False
    counts_mutants: bool = False  # Whether it reads `corpus.fuzzed`.
    admits_every: int = 1  # Steps. A schedule that seldom reads the corpus needs only a sample.
    # Which goals are to forget their champions, if any.
    stale: Callable[[Goals, Standing], Array | None] = lambda goals, standing: None

    def __call__(self, lane: Lane) -> Points | Plan:
        return self.plan(lane)

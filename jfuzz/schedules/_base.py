"""What a schedule gets, and the schedules that only pick parents."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jfuzz._core.codes import Points, Region
from jfuzz._core.noise import Noise
from jfuzz._core.types import Array, InputError, choose, require_count, take
from jfuzz.domains._space import draw_between, region_of


class Seeds(NamedTuple):
    """`order[:size]` are the seeds that still draw lanes; `is_open` marks the same ones."""

    is_open: Array
    order: Array
    size: Array


@dataclasses.dataclass(frozen=True, eq=False)
class Lane:
    """One lane about to be given a parent. A schedule returns a point, such as `lane.seed()`.

    Attributes:
        previous: The lane's last mutant.
        step: The number of steps done.
        key: A JAX key for this lane and step.
        corpus_size: How many entries the corpus holds.
    """

    number: Array
    batch_size: int
    step: Array
    noise: Noise
    previous: Points
    regions: Region
    seeds: Seeds
    corpus: Any
    walker: Any = None
    goals: Any = None
    goal_table: Any = None
    follows_gradient: tuple[bool, ...] = ()
    per_seed: bool = False

    @property
    def key(self) -> Array:
        return self.noise.key

    @property
    def corpus_size(self) -> Array:
        return jnp.int32(0) if self.corpus is None else self.corpus.size

    def seed(self) -> Points:
        """A random seed."""
        index = self.seeds.order[self.noise.below("seed", self.seeds.size)]
        return Points(take(self.regions.home, index), index, index)

    def anywhere(self) -> Points:
        """A uniform draw from the domain of a random seed."""
        return scattered(self, self.seed())

    def entry(self, age: Array) -> Points:
        """The corpus entry with `age` newer ones after it; a random seed if there is none."""
        if self.corpus is None:
            return self.seed()
        entry = take(self.corpus.points, (self.corpus.head - 1 - age) % self.corpus.capacity)
        return self.or_seed(entry, age < self.corpus.size)

    def or_seed(self, point: Points, wanted: Any = True) -> Points:
        return choose(wanted & self.seeds.is_open[point.seed_index], point, self.seed())


class Plan(NamedTuple):
    """A parent with its mutator (-1: none) and its walker."""

    parent: Points
    mutator: Array
    walker: Any = None


Schedule = Callable[[Lane], Points | Plan]


def scattered(lane: Lane, seed: Points) -> Points:
    noise, (low, high, _) = lane.noise.within("anywhere"), region_of(lane.regions, seed.seed_index)
    return seed._replace(code=jax.tree.map(lambda *ends: draw_between(noise, *ends), low, high))


def any_age(lane: Lane) -> Array:
    # Ages beyond the corpus stand for the seeds, which so are never forgotten.
    forgotten = jnp.where(lane.corpus_size < _capacity(lane) // 2, 0, lane.seeds.size)
    return lane.noise.below("age", lane.corpus_size + jnp.minimum(forgotten, lane.corpus_size))


def _capacity(lane: Lane) -> int:
    if lane.corpus is None:
        raise InputError("This schedule draws from the corpus, so the strategy needs coverage=.")
    return int(lane.corpus.capacity)


def seeds() -> Schedule:
    """Always a random seed."""
    return lambda lane: lane.seed()


def walk() -> Schedule:
    """Each lane goes on from its last mutant, whatever came of it."""
    return lambda lane: lane.or_seed(lane.previous)


def uniform() -> Schedule:
    """Any corpus entry, all equally likely."""
    return lambda lane: lane.entry(any_age(lane))


def recent(*, last: int = 5) -> Schedule:
    """One of the `last` newest corpus entries or one random entry, as in TensorFuzz."""
    last = require_count("last", last)

    def schedule(lane: Lane) -> Points:
        newest = jnp.minimum(last, lane.corpus_size)
        age = lane.noise.below("recent", newest + 1)
        return lane.entry(jnp.where(age < newest, age, any_age(lane)))

    return schedule


@dataclasses.dataclass(frozen=True)
class SeldomFuzzed:
    patience: int
    least: float

    def __call__(self, lane: Lane) -> Points:
        capacity, corpus = _capacity(lane), lane.corpus
        weights = jnp.maximum(1 - corpus.fuzzed / self.patience, self.least)
        row = lane.noise.weighted(
            "entry", jnp.where(jnp.arange(capacity) < corpus.size, weights, 0)
        )
        # The seeds keep a share, since a full corpus overwrites them.
        return lane.or_seed(take(corpus.points, row), lane.noise.chance("entry or seed", 0.9))


def seldom_fuzzed(*, patience: int = 256, least: float = 0.05) -> Schedule:
    """Prefers corpus entries that have had few mutants, as in DeepHunter.

    An entry's weight falls from 1 over its first `patience` mutants, but not below `least`.
    """
    if not 0 < least <= 1:
        raise InputError(f"least must be in (0, 1], not {least!r}.")
    return SeldomFuzzed(require_count("patience", patience), least)

"""The schedules that only pick parents."""

from __future__ import annotations

import numpy as np

from jfuzz._core.codes import Points
from jfuzz._core.types import Array, InputError, require_count, take
from jfuzz._engine.corpus import Corpus
from jfuzz._engine.lane import BuiltInSchedule, Lane, Schedule

_FROM_CORPUS = 0.9  # The seeds keep a share, since a full corpus overwrites them.


def _any_age(lane: Lane) -> Array:
    # Ages beyond the corpus stand for the seeds, which so are never forgotten.
    size, xp = lane.corpus_size, lane.noise.xp
    forgotten = xp.where(size < _corpus(lane).capacity // 2, 0, lane.seeds.size)
    return lane.noise.below("age", size + xp.minimum(forgotten, size))


def _corpus(lane: Lane) -> Corpus:
    if lane.corpus is None:
        raise InputError("This schedule draws from the corpus, so the strategy needs coverage=.")
    return lane.corpus


def seeds() -> Schedule:
    """Always chooses a random seed."""
    return BuiltInSchedule(Lane.seed)


def walk() -> Schedule:
    """Chooses each lane's last mutant, whatever came of it."""
    return BuiltInSchedule(lambda lane: lane.or_seed(lane.previous))


def uniform() -> Schedule:
    """Chooses any corpus entry, all with the same probability."""
    return BuiltInSchedule(lambda lane: lane.entry(_any_age(lane)))


def recent(*, last: int = 5) -> Schedule:
    """Chooses one of the `last` newest corpus entries or one random entry, as TensorFuzz does."""
    last = require_count("last", last)

    def schedule(lane: Lane) -> Points:
        newest = lane.noise.xp.minimum(last, lane.corpus_size)
        age = lane.noise.below("recent", newest + 1)
        return lane.entry(lane.noise.xp.where(age < newest, age, _any_age(lane)))

    return BuiltInSchedule(schedule)


def seldom_fuzzed(*, patience: int = 256, least: float = 0.05) -> Schedule:
    """Prefers corpus entries that have had few mutants, as in DeepHunter.

    An entry's weight falls from 1 over its first `patience` mutants, but not below `least`.
    """
    if not 0 < least <= 1:
        raise InputError(f"least must be in (0, 1], not {least!r}.")
    patience = require_count("patience", patience)

    def schedule(lane: Lane) -> Points:
        corpus, xp = _corpus(lane), lane.noise.xp
        weights = xp.maximum(1 - corpus.fuzzed / patience, least)
        row = lane.noise.weighted("entry", weights * (np.arange(corpus.capacity) < corpus.size))
        wanted = lane.noise.chance("entry or seed", _FROM_CORPUS)
        return lane.or_seed(take(corpus.points, row), wanted)

    return BuiltInSchedule(schedule, counts_mutants=True)

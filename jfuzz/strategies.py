"""A strategy says how to search. Pass one as `strategy=`; the default is `guided()`.

A strategy is a choice of mutators, a schedule and a coverage measure. Every function here takes
the same keyword options, which replace its own choices.

Keyword Args:
    mutators: A list from `jfuzz.mutators`, or your own.
    schedule: One from `jfuzz.schedules`, or your own.
    coverage: One from `jfuzz.coverage`, or your own; None keeps no corpus.
    threshold: The distance beyond which coverage is novel. By default it is calibrated.
    corpus_size: Entries on the device. By default 1,024, or fewer for large inputs.
    archive: Whether the host remembers entries that leave the device. By default it does.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TypedDict, Unpack

from jfuzz import coverage, mutators, schedules
from jfuzz._core.types import InputError, require_count
from jfuzz._engine.coverage import Coverage
from jfuzz._engine.lane import Schedule
from jfuzz._engine.mutation import Mutator
from jfuzz._engine.strategy import Strategy
from jfuzz.schedules._guided import guided as guided_schedule

__all__ = ["deephunter", "guided", "random_walk", "seed_noise", "tensorfuzz", "uniform"]


class Options(TypedDict, total=False):
    mutators: Sequence[Mutator]
    schedule: Schedule
    coverage: Coverage | None
    threshold: float | None
    corpus_size: int | None
    archive: bool | None


def _configured(defaults: Strategy, options: Options) -> Strategy:
    unknown = set(options) - set(Options.__annotations__)
    if unknown:
        raise InputError(
            f"{defaults.name}() has no option {min(unknown)}. "
            f"The options are {', '.join(Options.__annotations__)}."
        )
    strategy = dataclasses.replace(defaults, **options)
    if not isinstance(strategy.mutators, Sequence) or not strategy.mutators:
        raise InputError("mutators must be a list, such as [mutators.gaussian()].")
    parts = [*strategy.mutators, strategy.schedule, strategy.coverage or len]
    if not all(map(callable, parts)):
        raise InputError("Mutators, the schedule and the coverage measure must be functions.")
    if "mutators" not in options and not strategy.is_guided:
        strategy = dataclasses.replace(strategy, mutators=strategy.plain_mutators)
    if any(strategy.follows_gradient) and not strategy.is_guided:
        raise InputError("descent() and newton() need guided() with its own schedule.")
    if "coverage" not in options and defaults.is_guided and not strategy.is_guided:
        strategy = dataclasses.replace(strategy, coverage=coverage.output())
    if strategy.threshold is not None and not 0 <= strategy.threshold < math.inf:
        raise InputError(f"threshold must be a distance, not {strategy.threshold!r}.")
    if strategy.corpus_size is not None:
        size = require_count("corpus_size", strategy.corpus_size, 8)
        strategy = dataclasses.replace(strategy, corpus_size=size)
    return strategy


def guided(**options: Unpack[Options]) -> Strategy:
    """The default strategy, which follows gradients toward the operations that can fail.

    It reads those hazards from the function's jaxpr. Its corpus is only a record of the search,
    unless you choose a `coverage` measure: then new walks also start from corpus entries.
    """
    parts = [
        mutators.descent(),
        mutators.newton(),
        mutators.block_noise(),
        mutators.bounds(),
        mutators.special_values(),
        mutators.copies(),
    ]
    schedule = guided_schedule(uses_corpus=options.get("coverage") is not None)
    return _configured(Strategy("guided", parts, schedule, coverage.margins()), options)


def tensorfuzz(**options: Unpack[Options]) -> Strategy:
    """Adds Gaussian noise to recent corpus entries, and keeps mutants whose output is novel.

    Odena, Olsson, Andersen and Goodfellow, "TensorFuzz: Debugging Neural Networks with
    Coverage-Guided Fuzzing", ICML 2019.

    >>> strategy = tensorfuzz(schedule=schedules.uniform(), threshold=0.5)
    """
    defaults = Strategy("tensorfuzz", [mutators.gaussian()], schedules.recent(), coverage.output())
    return _configured(defaults, options)


def deephunter(**options: Unpack[Options]) -> Strategy:
    """Mutates entries that were seldom fuzzed, and keeps mutants that activate new neurons.

    Xie et al., "DeepHunter: A Coverage-Guided Fuzz Testing Framework for Deep Neural Networks",
    ISSTA 2019. Its image mutations are the domain `image_transforms`.

    >>> strategy = deephunter(coverage=coverage.top_k(k=2))
    """
    parts = [mutators.gaussian(), mutators.block_noise()]
    defaults = Strategy("deephunter", parts, schedules.seldom_fuzzed(), coverage.neurons())
    return _configured(defaults, options)


def uniform(**options: Unpack[Options]) -> Strategy:
    """A baseline that draws each input uniformly from the domain."""
    return _configured(Strategy("uniform", [mutators.uniform()], schedules.seeds()), options)


def seed_noise(**options: Unpack[Options]) -> Strategy:
    """A baseline that adds Gaussian noise once to a seed."""
    return _configured(Strategy("seed_noise", [mutators.gaussian()], schedules.seeds()), options)


def random_walk(**options: Unpack[Options]) -> Strategy:
    """A baseline that adds Gaussian noise again and again, and accepts every move."""
    return _configured(Strategy("random_walk", [mutators.gaussian()], schedules.walk()), options)

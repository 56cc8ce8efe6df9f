"""A strategy: the mutators, the schedule and the coverage measure of a search."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from jfuzz._engine.coverage import Coverage
from jfuzz._engine.lane import BuiltInSchedule, Schedule
from jfuzz._engine.mutation import BuiltInMutator, Mutator


@dataclasses.dataclass(frozen=True, eq=False)
class Strategy:
    name: str
    mutators: Sequence[Mutator]
    schedule: Schedule
    coverage: Coverage | None = None
    threshold: float | None = None
    corpus_size: int | None = None
    archive: bool | None = None  # None is as True.
    needs_last_bits: bool = False  # Which unoptimised code rounds otherwise.

    @property
    def is_guided(self) -> bool:
        return isinstance(self.schedule, BuiltInSchedule) and self.schedule.is_guided

    @property
    def counts_mutants(self) -> bool:
        return isinstance(self.schedule, BuiltInSchedule) and self.schedule.counts_mutants

    @property
    def admits_every(self) -> int:
        return self.schedule.admits_every if isinstance(self.schedule, BuiltInSchedule) else 1

    @property
    def follows_gradient(self) -> tuple[bool, ...]:
        return tuple(isinstance(m, BuiltInMutator) and m.follows_gradient for m in self.mutators)

    @property
    def plain_mutators(self) -> list[Mutator]:
        """Those that need no gradient."""
        return [m for m, needs in zip(self.mutators, self.follows_gradient) if not needs]

    @property
    def needs_jax(self) -> bool:
        """Whether it has a part of the user's own, which can't run in NumPy."""
        parts = [*self.mutators, self.schedule]
        return not all(isinstance(part, BuiltInMutator | BuiltInSchedule) for part in parts)

"""Turns steps into executions, for a search whose number of lanes changes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike


class Timeline:
    """Each stage is its first step, the executions before that, and its lanes."""

    def __init__(self, stages: Iterable[Sequence[int]]) -> None:
        self.stages = [list(stage) for stage in stages]

    def executions(self, step: int) -> int:
        """Before that step."""
        first, before, lanes = next(s for s in reversed(self.stages) if s[0] <= step)
        return before + (step - first) * lanes

    def of_steps(self, steps: ArrayLike) -> np.ndarray:
        return np.array([self.executions(int(step)) for step in np.asarray(steps)], np.int64)

    def change_width(self, step: int, lanes: int) -> None:
        if lanes != self.stages[-1][2]:
            self.stages.append([step, self.executions(step), lanes])

"""Turns steps into executions, for a search whose lanes change and that sweeps between steps."""

from __future__ import annotations

import bisect
import dataclasses

import numpy as np
from numpy.typing import ArrayLike


@dataclasses.dataclass
class Timeline:
    stages: list[list[int]]  # Each has its first step, the executions before that, and its lanes.
    swept: int = 0  # Of the executions.
    sweeps_until: int = 0  # The executions at which the latest sweep ends.

    def executions(self, step: int) -> int:
        """Before that step."""
        number = bisect.bisect_right(self.stages, step, key=lambda stage: stage[0])
        first, before, lanes = self.stages[number - 1]
        return before + (step - first) * lanes

    def of_steps(self, steps: ArrayLike) -> np.ndarray:
        return np.array([self.executions(int(step)) for step in np.asarray(steps)], np.int64)

    def change_width(self, step: int, lanes: int) -> None:
        if lanes != self.stages[-1][2]:
            self.stages.append([step, self.executions(step), lanes])

    def add_swept(self, step: int, executions: int) -> None:
        if self.stages[-1][0] != step:
            self.stages.append([step, self.executions(step), self.stages[-1][2]])
        self.stages[-1][1] += executions
        self.swept += executions

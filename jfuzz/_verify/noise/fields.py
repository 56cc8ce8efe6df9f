"""The plain data of the noise reports. The docstrings in `report` explain the fields."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import numpy as np


class Setting(NamedTuple):
    """What was asked of `analyze_noise`."""

    function: str
    step: float
    most_steps: int
    relative: bool
    names: tuple[str, ...] | None
    noisy: np.ndarray
    classes: int
    seconds: float
    progress: bool | None

    def noise(self, steps: Any) -> np.ndarray:
        """Rounded, so that 35 steps of 0.01 are 0.35."""
        exact = np.asarray(steps, float) * self.step
        distinct, places = np.unique(exact.ravel(), return_inverse=True)
        return np.array([float(f"{value:.12g}") for value in distinct])[places].reshape(exact.shape)

    def amount(self, noise: float, sign: str = "") -> str:
        return f"{100 * noise:{sign}.6g} %" if self.relative else f"{noise:{sign}.6g}"

    @property
    def features(self) -> tuple[str, ...]:
        return self.names or tuple(f"x{list(at) or ''}" for at in np.ndindex(self.noisy.shape))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BiasFields:
    noise: float
    first_flip: np.ndarray
    inputs: np.ndarray
    correct: np.ndarray
    complete: bool
    setting: Setting


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SensitivityFields:
    noise: float
    features: tuple[str, ...]
    count: int
    positive: list[int]
    negative: list[int]
    alone: np.ndarray
    complete: bool
    setting: Setting


class NoiseFields:
    setting: Setting
    labels: np.ndarray
    tolerance: float
    tolerances: np.ndarray
    first_flip: np.ndarray
    witnesses: np.ndarray
    flips_into: np.ndarray
    complete: bool
    reason: str
    seconds: float

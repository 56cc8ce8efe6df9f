"""Mutators: functions from a `Mutation` to a new code."""

from jfuzz._engine.mutation import Mutation
from jfuzz.mutators._gradient import descent, newton
from jfuzz.mutators._random import (
    block_noise,
    bounds,
    copies,
    crossover,
    gaussian,
    jitter,
    special_values,
    uniform,
)

__all__ = [
    "Mutation",
    "block_noise",
    "bounds",
    "copies",
    "crossover",
    "descent",
    "gaussian",
    "jitter",
    "newton",
    "special_values",
    "uniform",
]

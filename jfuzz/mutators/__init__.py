"""A mutator makes a new input from a parent. Pass a list of them to a strategy as `mutators=`.

Many of them change only a block, which is a part of the input that is chosen at random.
"""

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

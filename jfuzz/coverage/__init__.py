"""Measures what a set of inputs reaches in a model, and which inputs behave in a new way.

`measure` reports on a test set. The other functions return a coverage measure, which a strategy
takes as `coverage=`.
"""

from jfuzz._engine.coverage import Observation
from jfuzz.coverage._base import layers, margins, output
from jfuzz.coverage._criteria import boundary, multisection, neurons, strong_activation, top_k
from jfuzz.coverage._measuring import Report, measure

__all__ = [
    "Observation",
    "Report",
    "boundary",
    "layers",
    "margins",
    "measure",
    "multisection",
    "neurons",
    "output",
    "strong_activation",
    "top_k",
]

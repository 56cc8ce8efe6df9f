"""Coverage measures: functions of an `Observation` that say what makes an execution novel."""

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

"""A JAX-native vectorized fuzzer for neural networks and numerical code."""

import importlib
from typing import TYPE_CHECKING, Any

from jfuzz import (
    coverage,
    domains,
    mutators,
    objectives,
    references,
    schedules,
    strategies,
    testing,
    training,
)
from jfuzz.fuzzer import Fuzzer
from jfuzz.health import HealthWarning
from jfuzz.replaying import replay
from jfuzz.result import Finding, Result
from jfuzz.running import run
from jfuzz.storage import load
from jfuzz.types import InputError

if TYPE_CHECKING:
    from jfuzz.proving.noise_analysis import analyze_noise
    from jfuzz.proving.noise_report import NoiseReport
    from jfuzz.proving.proof import Proof
    from jfuzz.proving.verification import verify

__all__ = [
    "Finding",
    "Fuzzer",
    "HealthWarning",
    "InputError",
    "NoiseReport",
    "Proof",
    "Result",
    "analyze_noise",
    "coverage",
    "domains",
    "load",
    "mutators",
    "objectives",
    "references",
    "replay",
    "run",
    "schedules",
    "strategies",
    "testing",
    "training",
    "verify",
]

# Imported on first use, to keep `import jfuzz` quick.
_PROVING = {
    "NoiseReport": "noise_report",
    "Proof": "proof",
    "analyze_noise": "noise_analysis",
    "verify": "verification",
}


def __getattr__(name: str) -> Any:
    if name not in _PROVING:
        raise AttributeError(f"module 'jfuzz' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jfuzz.proving.{_PROVING[name]}"), name)


def __dir__() -> list[str]:
    return __all__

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
from jfuzz._campaign.comparing import compare, worst_error
from jfuzz._campaign.fuzzer import Fuzzer
from jfuzz._campaign.running import run
from jfuzz._core.types import InputError
from jfuzz._explaining import explain
from jfuzz._findings.replaying import replay
from jfuzz._frontends.host.function import on_host
from jfuzz._frontends.onnx import load_onnx
from jfuzz._frontends.rollouts import rollout
from jfuzz._results.health import HealthWarning
from jfuzz._results.result import Finding, Result
from jfuzz._results.storage import load

if TYPE_CHECKING:
    from jfuzz._verify.noise.analysis import analyze_noise
    from jfuzz._verify.noise.report import NoiseReport
    from jfuzz._verify.ranges.bounding import output_range
    from jfuzz._verify.results import Proof, Ranges
    from jfuzz._verify.verification import verify

__version__ = "0.3.0"

__all__ = [
    "Finding",
    "Fuzzer",
    "HealthWarning",
    "InputError",
    "NoiseReport",
    "Proof",
    "Ranges",
    "Result",
    "analyze_noise",
    "compare",
    "coverage",
    "domains",
    "explain",
    "load",
    "load_onnx",
    "mutators",
    "objectives",
    "on_host",
    "output_range",
    "references",
    "replay",
    "rollout",
    "run",
    "schedules",
    "strategies",
    "testing",
    "training",
    "verify",
    "worst_error",
]

# Imported on first use, to keep `import jfuzz` quick.
_PROVING = {
    "NoiseReport": "noise.report",
    "Proof": "results",
    "Ranges": "results",
    "analyze_noise": "noise.analysis",
    "output_range": "ranges.bounding",
    "verify": "verification",
}


def __getattr__(name: str) -> Any:
    if name not in _PROVING:
        raise AttributeError(f"module 'jfuzz' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jfuzz._verify.{_PROVING[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

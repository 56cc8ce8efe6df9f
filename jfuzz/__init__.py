"""A JAX-native vectorized fuzzer for neural networks and numerical code."""

from jfuzz import coverage, domains, mutators, objectives, schedules, strategies, testing
from jfuzz.fuzzer import Fuzzer
from jfuzz.health import HealthWarning
from jfuzz.replaying import replay
from jfuzz.result import Finding, Result
from jfuzz.running import run
from jfuzz.storage import load
from jfuzz.types import InputError

__all__ = [
    "Finding",
    "Fuzzer",
    "HealthWarning",
    "InputError",
    "Result",
    "coverage",
    "domains",
    "load",
    "mutators",
    "objectives",
    "replay",
    "run",
    "schedules",
    "strategies",
    "testing",
]

"""A JAX-native vectorized fuzzer for neural networks and numerical code."""

from jfuzz import domains, objectives
from jfuzz.result import Finding, Result
from jfuzz.storage import load
from jfuzz.types import InputError

__all__ = ["Finding", "InputError", "Result", "domains", "load", "objectives"]

"""Schedules: functions from a `Lane` to the parent of its next mutant."""

from jfuzz._engine.lane import Lane
from jfuzz.schedules._parents import recent, seeds, seldom_fuzzed, uniform, walk

__all__ = ["Lane", "recent", "seeds", "seldom_fuzzed", "uniform", "walk"]

"""Schedules: functions from a `Lane` to the parent of its next mutant."""

from jfuzz.schedules._base import Lane, recent, seeds, seldom_fuzzed, uniform, walk

__all__ = ["Lane", "recent", "seeds", "seldom_fuzzed", "uniform", "walk"]

"""Schedules: functions from a `Lane` to the parent of its next mutant."""

from jfuzz.schedules.base import Lane, recent, seeds, uniform, walk

__all__ = ["Lane", "recent", "seeds", "uniform", "walk"]

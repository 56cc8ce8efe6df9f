"""A schedule chooses which input to mutate next. Pass one to a strategy as `schedule=`."""

from jfuzz._engine.lane import Lane
from jfuzz.schedules._parents import recent, seeds, seldom_fuzzed, uniform, walk

__all__ = ["Lane", "recent", "seeds", "seldom_fuzzed", "uniform", "walk"]

"""The plain data of a result. The reports read it, and `result` adds the methods that call them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from jfuzz._core.types import OnDemand, PyTree, Readings, Site
from jfuzz._results.health import unchecked
from jfuzz._results.recipe import Recipe

PASSING = "passed", "proved"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FindingFields:
    """The fields of a `Finding`, whose docstring explains them."""

    input: PyTree
    seed: PyTree
    seed_index: int
    output: PyTree
    objective: str
    execution: int
    site: Site | None = None
    expected: PyTree = None
    changed_before_shrinking: int = 0
    feature_names: tuple[str, ...] | None = None
    recipe: Recipe | None = None
    transforms: str = ""
    error: float | None = None
    params: PyTree = None
    params_changes: tuple[str, ...] = ()
    seed_note: str = ""
    difference: str | None = None
    remarks: tuple[str, ...] = ()
    batch: int = 0

    @property
    def culprits(self) -> tuple[str, ...]:
        return self.site.culprits if self.site else ()


class Failures(NamedTuple):
    """Confirmed failing examples, stacked on a leading axis, and the seed of each.

    `is_finite` is false for those that give a NaN or an infinity, or raise.
    """

    inputs: PyTree
    seed_index: np.ndarray
    is_finite: np.ndarray


class OtherFailures(NamedTuple):
    """The failures of a shape that didn't give the most, with what `replay` needs of them."""

    failures: Failures
    seeds: PyTree
    params: PyTree


class Tried(NamedTuple):
    """One shape that was searched, and how many of the failures had it."""

    shape: str
    executions: int
    failing: int = 0


class Lineage(NamedTuple):
    """The corpus on the device when the search ended, oldest entry first.

    Entries are numbered in order of admission, the seeds first. A seed's `parent` is -1.
    """

    coverage: np.ndarray  # [entries, dimensions]
    number: np.ndarray
    parent: np.ndarray
    seed_index: np.ndarray
    execution: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Approach:
    """How close the search came to one hazard, whose margin is 0 at the fault.

    `margins[i]` is the least margin seen after `executions[i]`. `site` is None for the
    objective's own margin.
    """

    hazard: str
    site: Site | None
    executions: np.ndarray
    margins: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ResultFields:
    """The fields of a `Result`, whose docstring explains them."""

    findings: Sequence[FindingFields]
    failures: Failures
    failed_seeds: np.ndarray
    failed_at_start: np.ndarray
    executions: int
    seconds: float
    compile_seconds: float
    warnings: list[str]
    unconfirmed: int
    stop_reason: str
    function: str
    objectives: tuple[str, ...]
    domain: str
    strategy: str
    corpus: Lineage | None = None
    corpus_size: int = 0
    approaches: tuple[Approach, ...] = ()
    seeds_of_failures: PyTree = None
    params_of_failures: PyTree = None
    shapes: tuple[Tried, ...] = ()
    shapes_allowed: int = 1
    other_failures: tuple[OtherFailures, ...] = ()
    proved_in: str = ""
    readings: OnDemand[Readings | None] = OnDemand(None)

    @property
    def status(self) -> str:
        return self.status_allowing(())

    def status_allowing(self, allowed: Collection[str]) -> str:
        """The status for someone who accepts the `allowed` warnings."""
        if self.findings:
            return "failed"
        if self.stop_reason == "interrupted" or set(unchecked(self.warnings)) - set(allowed):
            return "inconclusive"
        return "proved" if self.proved_in else "passed"

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"readings": self.readings}

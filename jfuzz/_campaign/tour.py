"""A search over shapes: one campaign for each, from the smallest up, summed up in one result."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from jfuzz._campaign import health, resuming
from jfuzz._campaign.campaign import Budget, Campaign, catching_interrupts
from jfuzz._campaign.progress import Progress
from jfuzz._campaign.shape_plan import ShapePlan
from jfuzz._core.clock import FINDING_SECONDS, Clock
from jfuzz._core.types import PyTree
from jfuzz._findings.examiner import identity
from jfuzz._results import storage
from jfuzz._results.result import Finding, Result, Tried
from jfuzz.domains._shapes import Point
from jfuzz.domains._space import NothingMoves

_USUAL_SHARE = 1 << 12  # Executions for each shape by default. Most faults take fewer.
_MAIN_SHARES = 5  # One shape gets more, for the faults that are rare at any shape.
_NEVER_OPTIMISED = 1 << 15  # A share up to this ends before optimised code has paid for itself.
_MOST_SMALLER = 8  # Shapes that are searched to shrink one finding's.
_SHRINKING_EFFORT, _LEAST_SHRINKING = 4, 512  # Times the executions it took, and at least so many.
# These say that a search was empty, which a shape such as one row may well make it.
_ONLY_IF_EVERYWHERE = health.TESTED_NOTHING, "ignores_input", "none_novel"


class Searcher(NamedTuple):
    """What a tour needs from its caller."""

    # For these seeds, a budget, and a number that changes the key.
    campaign: Callable[[PyTree, Budget, int], Campaign]
    examine: Callable[[PyTree], Result]  # For seeds that can't move, as empty arrays can't.
    domain: str


class Tour:
    """If the budget `is_default`, it follows from the number of shapes."""

    def __init__(
        self,
        plan: ShapePlan,
        searcher: Searcher,
        budget: Budget,
        is_default: bool,
        clock: Clock,
        progress: Progress,
    ) -> None:
        self.plan, self.shapes, self.searcher = plan, plan.shapes, searcher
        self.budget, self.clock, self.progress = budget, clock, progress
        points = plan.points(budget.executions, clock.limit)
        self.main = plan.anchor if self.shapes.given and plan.anchor in points else points[-1]
        self.weights = {point: _MAIN_SHARES if point == self.main else 1 for point in points}
        if is_default:
            usual = _USUAL_SHARE * sum(self.weights.values())
            self.budget = budget._replace(executions=min(usual, budget.executions))
        progress.expect(self.budget.executions)
        self.store: storage.Store | None = None
        self.notes: dict[str, str] = {}
        self.earlier: Result | None = None
        self.results: dict[Point, Result] = {}
        self.findings: list[Finding] = []

    @functools.cached_property
    def _sample(self) -> Campaign:
        """Of a shape that no budget changes, for a save to be known by."""
        for point in (self.plan.anchor, *sorted(self.plan.programs, reverse=True)):
            try:
                return self.searcher.campaign(self.shapes.seeds(point), Budget(), 0)
            except NothingMoves as error:
                still = error
        raise still

    def identity(self) -> dict[str, object]:
        own = resuming.identity(self._sample.collector)
        programs = [resuming.program_digest(program) for program in self.plan.surveyed]
        return own | {
            "seeds": resuming.digest(jax.tree.leaves(self.shapes.own_seeds)),
            "domain": f"{own['domain']} {self.shapes.count} {self.plan.anchor}",
            "program": resuming.digest([], str([own["program"], *programs])),
        }

    def resume(self, path: str | os.PathLike[str]) -> None:
        """A shape keeps its count of executions, and gets a new search for what it still lacks."""
        resuming.require_same(storage.load_identity(path), self.identity(), path)
        self.earlier = storage.load(path, like=self.shapes.like(self.plan.anchor))
        self.findings = list(self.earlier.findings)

    def note_not_saved(self, path: str | os.PathLike[str], error: OSError) -> None:
        self.notes["not_saved"] = health.not_saved(path, error)

    def run(self) -> Result:
        with catching_interrupts(self.clock):
            reason = self._visit_all()
        self._save(self.result(reason))
        return self.result(reason)

    def _visit_all(self) -> str:
        before = {tried.shape: tried.executions for tried in self._earlier_shapes}
        done = {point: before.get(self.shapes.name(point), 0) for point in self.weights}
        total, left = sum(self.weights.values()), self.budget.executions - sum(before.values())
        lacking = {
            point: share
            for point, weight in self.weights.items()
            if (share := self.budget.executions * weight / total - done[point]) >= 1
            or self.shapes.name(point) not in before
        }
        reason, weight_left = "max_executions", sum(self.weights[point] for point in lacking)
        for point in list(lacking):
            if len(self.findings) >= self.budget.findings or left < 1:
                break
            wanted, share = sum(lacking.values()), lacking.pop(point)
            share = share if left == math.inf else max(round(left * share / wanted), 1)
            later = 1 - self.weights[point] / weight_left
            weight_left -= self.weights[point]
            spare = max(self.clock.seconds_left, 0) * later if self.clock.limit < math.inf else 0
            known = list(self.findings)
            result = self._visit(point, self.budget._replace(executions=share, spare=spare), done)
            left -= result.executions
            for number, finding in enumerate(result.findings):
                is_new = finding not in known and result.stop_reason != "interrupted"
                if is_new and finding.error is None:  # The worst error belongs to its shape.
                    self._shrink_shape(number, point, finding.execution)
            self._save(self.result("interrupted"))
            if result.stop_reason in ("interrupted", "max_findings"):
                return result.stop_reason
            if result.stop_reason == "seeds_done" and result.failures.seed_index.size:
                return result.stop_reason
            reason = result.stop_reason if result.stop_reason == "max_seconds" else reason
        return "max_findings" if len(self.findings) >= self.budget.findings else reason

    def _visit(self, point: Point, budget: Budget, done: dict[Point, int]) -> Result:
        before, known = self._executions, list(self.findings)

        def take_in(result: Result) -> None:
            self.results[point] = result
            if result.findings and result.findings[0].error is not None:
                self.findings[:known] = result.findings[:known]  # A worse error takes its place.
            self.findings = [
                f if f in known else dataclasses.replace(f, execution=before + f.execution)
                for f in result.findings
            ]

        def save(result: Result) -> None:
            take_in(result)
            self._save(self.result("interrupted"))

        self.progress.earlier = before
        result = self._search(point, budget, known, done[point], save)
        take_in(result)
        return result

    def _search(
        self,
        point: Point,
        budget: Budget,
        known: list[Finding],
        salt: int = 0,
        save: Callable[[Result], None] | None = None,
    ) -> Result:
        """Its findings are the `known` ones, and then those with other sites."""
        seeds, given = self.shapes.seeds(point), self.shapes.are_given(point)
        name = self.shapes.name(point)
        origin = "drawn with" if self.shapes.are_drawn else "resized to"
        notes = [f"of shape {name}" if own else f"{origin} shape {name}" for own in given]
        try:
            campaign = self.searcher.campaign(seeds, budget, salt)
        except NothingMoves:
            result = self.searcher.examine(seeds)
            new = [f for f in result.findings if _fault(f) not in map(_fault, known)]
            new = [dataclasses.replace(f, seed_note=notes[f.seed_index]) for f in new]
            return dataclasses.replace(result, findings=[*known, *new])
        sizes = campaign.compiled.sizes
        if sizes.hasty_until and budget.executions <= _NEVER_OPTIMISED:
            campaign.compiled.sizes = sizes._replace(hasty_until=_NEVER_OPTIMISED)
        campaign.collector.are_given = given
        campaign.casebook.seed_notes, campaign.casebook.findings = notes, list(known)
        campaign.on_result = save if self.store else None
        campaign.announces = save is not None
        return campaign.run()

    def _shrink_shape(self, number: int, point: Point, executions: int) -> None:
        """Bisects each size, between the shapes that passed and the one that failed."""
        effort = max(_SHRINKING_EFFORT * executions, _LEAST_SHRINKING)
        first = self.findings[number]
        tries = _MOST_SMALLER if first.error is None else 0  # A worst error is not given up.
        for axis, size in enumerate(self.shapes.sizes):

            def at(n: int, axis: int = axis, point: Point = point) -> Point:
                return *point[:axis], n, *point[axis + 1 :]

            passed = max(
                (n for n in range(size.low, point[axis]) if at(n) in self.results), default=-1
            )
            while tries and not (self.clock.interrupted and self.clock.hurries):
                between = range(max(passed + 1, size.low), point[axis])
                aim = size.low if passed < 0 else (passed + point[axis]) // 2
                nearest = (n for n in _outward(aim, between) if self.plan.takes(at(n)))
                if (n := next(nearest, None)) is None:
                    break
                tries -= 1
                if smaller := self._same_fault(first, at(n), effort):
                    self.findings[number] = dataclasses.replace(smaller, execution=first.execution)
                    point = at(n)
                else:
                    passed = n

    def _same_fault(self, finding: Finding, point: Point, executions: int) -> Finding | None:
        """Like a shrinker's, these executions and seconds count toward no limit."""
        others = [f for f in self.findings if _fault(f) != _fault(finding)]
        left = self.clock.seconds_left
        spare = left - FINDING_SECONDS / _MOST_SMALLER if left < math.inf else 0
        result = self._search(point, Budget(executions, len(others) + 1, spare=spare), others)
        if left < math.inf:
            self.clock.finding_seconds += left - self.clock.seconds_left
        found = next((f for f in result.findings if _fault(f) == _fault(finding)), None)
        if found and point not in self.results:
            self.results[point] = dataclasses.replace(result, executions=0, warnings=[])
        return found

    @property
    def _earlier_shapes(self) -> tuple[Tried, ...]:
        return self.earlier.shapes if self.earlier else ()

    @property
    def _executions(self) -> int:
        parts = [*self._earlier_shapes, *self.results.values()]
        return sum(part.executions for part in parts)

    def result(self, reason: str) -> Result:
        earlier = [self.earlier] if self.earlier else []
        parts = [*earlier, *(self.results[p] for p in sorted(self.results, key=self.plan.order))]
        parts = parts or [self._sample.result(reason)]
        most = max(parts, key=lambda part: len(part.failures.seed_index))
        at_start = np.any([part.failed_at_start for part in parts], 0)
        return dataclasses.replace(
            self.results.get(self.main, parts[-1]),
            findings=list(self.findings),
            failures=most.failures,
            seeds_of_failures=most.seeds_of_failures,
            params_of_failures=most.params_of_failures,
            failed_seeds=np.any([part.failed_seeds for part in parts], 0) & ~at_start,
            failed_at_start=at_start,
            executions=self._executions,
            seconds=self.clock.seconds + sum(part.seconds for part in earlier),
            compile_seconds=self.clock.compile_seconds + sum(p.compile_seconds for p in earlier),
            warnings=[*self._warnings(parts), *self.notes.values()],
            unconfirmed=sum(part.unconfirmed for part in parts),
            stop_reason=reason,
            domain=self.searcher.domain,
            shapes=self._tried(),
            shapes_allowed=self.shapes.count,
        )

    def _tried(self) -> tuple[Tried, ...]:
        tried = {old.shape: old for old in self._earlier_shapes}
        for point, result in self.results.items():
            name, failing = self.shapes.name(point), result.failed_seeds | result.failed_at_start
            _, executions, failed = tried.get(name, Tried(name, 0))
            tried[name] = Tried(
                name, executions + result.executions, max(failed, int(failing.sum()))
            )
        points = sorted(self.plan.programs, key=self.plan.order)
        ordered = [name for name in map(self.shapes.name, points) if name in tried]
        return tuple(tried[name] for name in dict.fromkeys([*ordered, *tried]))

    def _warnings(self, parts: list[Result]) -> list[str]:
        named = [
            {warning.partition(":")[0]: warning for warning in part.warnings} for part in parts
        ]
        warnings = {name: text for own in reversed(named) for name, text in own.items()}
        searched = [own for own, part in zip(named, parts) if part.executions > 1] or named
        for name in (*_ONLY_IF_EVERYWHERE, health.SHAPES_REFUSED, "not_saved"):
            if name not in _ONLY_IF_EVERYWHERE or not all(name in own for own in searched):
                warnings.pop(name, None)
        refusals = {self.shapes.name(p): self.plan.refusals[p] for p in sorted(self.plan.refusals)}
        return [*warnings.values(), *health.shapes_refused(parts[-1].function, refusals)]

    def _save(self, result: Result) -> None:
        if self.store:
            try:
                self.store.save_result(result)
                self.notes.pop("not_saved", None)
            except OSError as error:
                self.note_not_saved(self.store.path, error)


def _fault(finding: Finding) -> Hashable:
    return finding.objective, identity(finding.site)


def _outward(aim: int, allowed: range, most: int = 64) -> Iterator[int]:
    """The allowed numbers near `aim`, the nearest first."""
    near = (aim + sign * distance for distance in range(most) for sign in (-1, 1))
    return (n for n in dict.fromkeys(near) if n in allowed)

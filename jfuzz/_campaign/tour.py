"""A search over shapes: one campaign for each, from the smallest up, summed up in one result."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Hashable, Iterator

import jax
import numpy as np

from jfuzz._campaign import health, resuming
from jfuzz._campaign.campaign import Budget, Campaign, catching_interrupts
from jfuzz._campaign.compiled import CompiledEngine
from jfuzz._campaign.searcher import Searcher
from jfuzz._campaign.shape_plan import ShapePlan
from jfuzz._core.clock import FINDING_SECONDS
from jfuzz._core.types import InputError, take
from jfuzz._findings.examiner import identity
from jfuzz._findings.replaying import examined
from jfuzz._frontends.target import Target, arrays_of
from jfuzz._results import storage
from jfuzz._results.result import Finding, Result, Tried
from jfuzz.domains._shapes import Point, Shapes
from jfuzz.domains._space import NothingMoves

_USUAL_SHARE = 1 << 11  # Executions for each shape by default. Most faults take fewer.
_MAIN_EXTRA = 1 << 14  # One shape gets more, for the faults that are rare at any shape.
_MAIN_WEIGHT = 5  # In dividing time, and executions beyond the usual ones.
_LONG = 8  # Times the usual budget. Then tracing each shape twice costs little.
_NEVER_OPTIMISED = 1 << 15  # A share up to this ends before optimised code has paid for itself.
_MOST_SMALLER = 12  # Shapes that are searched to shrink one size of a finding.
_SHRINKING_EFFORT, _LEAST_SHRINKING = 4, 512  # Times the executions it took, and at least so many.
# These say that a search was empty, which a shape such as one row may well make it.
_ONLY_IF_EVERYWHERE = health.TESTED_NOTHING, "ignores_input", "none_novel"


class Tour:
    """If the budget `is_default`, it follows from the number of shapes."""

    def __init__(
        self, searcher: Searcher, shapes: Shapes, budget: Budget, is_default: bool
    ) -> None:
        self.motion = searcher.search.motion(searcher.params, shapes.seed_count)
        # A host function has no program to choose shapes by, and takes any until it is called.
        target = Target.of(lambda x: x, None, False) if searcher.search.host else self.motion.target
        self.plan = plan = ShapePlan(shapes, target, arrays_of(searcher.params))
        search = searcher.search._replace(domain=shapes.domain)
        self.searcher, self.shapes = dataclasses.replace(searcher, search=search), shapes
        self.budget, self.clock = budget, searcher.clock
        points = plan.points(budget.executions, self.clock.limit)
        self.main = plan.anchor if shapes.given and plan.anchor in points else points[-1]
        self.weights = {point: _MAIN_WEIGHT if point == self.main else 1 for point in points}
        self.usual = _USUAL_SHARE * len(points) + _MAIN_EXTRA
        if is_default:
            self.budget = budget._replace(executions=min(self.usual, budget.executions))
        searcher.progress.expect(self.budget.executions)
        self.store: storage.Store | None = None
        self.notes: dict[str, str] = {}
        self.saved: Result | None = None  # That of the run which this one resumes.
        self.earlier: Result | None = None  # That, or the sum of the rounds before this one.
        self.results: dict[Point, Result] = {}
        self.searched: set[Point] = set()
        self.skipped: dict[Point, InputError] = {}
        self.findings: list[Finding] = []
        self._prepared: dict[Point, CompiledEngine] = {}

    @functools.cached_property
    def _sample(self) -> Campaign:
        """Of a shape that no budget changes, for a save to be known by."""
        errors = []
        for point in (self.plan.anchor, *sorted(self.plan.programs, reverse=True)):
            try:
                seeds = self.shapes.seeds(point)
                return self.searcher.campaign(self._compiled(point, math.inf), seeds, Budget())
            except InputError as error:
                errors.append(error)
        raise errors[0]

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
        self.saved = self.earlier = storage.load(path, like=self.shapes.like(self.plan.anchor))
        self.findings = list(self.saved.findings)

    def note_not_saved(self, path: str | os.PathLike[str], error: OSError) -> None:
        self.notes["not_saved"] = health.not_saved(path, error)

    def run(self) -> Result:
        with catching_interrupts(self.clock):
            # A long search first looks at every shape, so that no easy fault waits for hours.
            is_long = self.budget.executions > _LONG * self.usual
            reason = self._round(self.usual if is_long else self.budget.executions, not is_long)
            if is_long and reason == "max_executions" and (self.results or self.earlier):
                self.earlier, self.results = self.result(reason), {}
                reason = self._round(self.budget.executions, True)
        if self.skipped and not (self.results or self.earlier):
            raise next(reversed(self.skipped.values()))
        self._save(self.result(reason))
        return self.result(reason)

    def _share(self, point: Point, executions: float) -> float:
        even = min(_USUAL_SHARE, executions / len(self.weights))
        extra = min(executions - even * len(self.weights), _MAIN_EXTRA) * (point == self.main)
        beyond = max(executions - self.usual, 0)
        return even + extra + beyond * self.weights[point] / sum(self.weights.values())

    def _round(self, executions: float, is_last: bool) -> str:
        """Brings each shape up to its share of the `executions`. Returns why it stopped."""
        before = {tried.shape: tried.executions for tried in self._earlier_shapes}
        done = {point: before.get(self.shapes.name(point), 0) for point in self.weights}
        shares = {point: self._share(point, executions) - done[point] for point in self.weights}
        waiting, reason = {p: share for p, share in shares.items() if share >= 1}, "max_executions"
        left = min(sum(waiting.values()), self.budget.executions - sum(before.values()))
        while waiting and left >= 1 and len(self.findings) < self.budget.findings:
            point, weights = next(iter(waiting)), sum(self.weights[p] for p in waiting)
            share = left if left == math.inf else left * waiting[point] / sum(waiting.values())
            seconds = max(self.clock.seconds_left, 0) if self.clock.limit < math.inf else 0
            budget = self.budget._replace(
                executions=share if share == math.inf else max(round(share), 1),
                spare=seconds * (1 - self.weights[point] / weights),
            )
            del waiting[point]
            result = self._visit(point, budget, done[point], next(iter(waiting), None))
            if result is None:
                continue
            left -= result.executions
            is_done = result.stop_reason == "seeds_done" and result.strategy != "replay"
            if is_done or result.stop_reason in ("interrupted", "max_findings"):
                return result.stop_reason
            # In a first round, a shape that ran out of time leaves others' time over.
            if result.stop_reason == "max_seconds" and (is_last or not waiting):
                reason = "max_seconds"
        return "max_findings" if len(self.findings) >= self.budget.findings else reason

    def _visit(
        self, point: Point, budget: Budget, salt: int, next_point: Point | None
    ) -> Result | None:
        before, known = self._executions, list(self.findings)

        def take_in(result: Result) -> None:
            if any(f.error is not None and f not in known for f in result.findings):
                self.results = {p: _without_failures(r) for p, r in self.results.items()}
            self.results[point] = result
            self.findings = [
                f if f in known else dataclasses.replace(f, execution=before + f.execution)
                for f in result.findings
            ]

        def save(result: Result) -> None:
            take_in(result)
            self._save(self.result("interrupted"))

        self.searcher.progress.earlier = before
        if not (result := self._search(point, budget, known, salt, save, next_point)):
            return None
        take_in(result)
        self.searched.add(point)
        for number, finding in enumerate(result.findings):
            is_new = finding not in known and result.stop_reason != "interrupted"
            if is_new and finding.error is None:  # The worst error belongs to its shape.
                self._shrink_shape(number, point, finding.execution)
        self._save(self.result("interrupted"))
        return result

    def _compiled(self, point: Point, executions: float) -> CompiledEngine:
        compiled = self._prepared.pop(point, None)
        if compiled is None or compiled.sizes.first > executions:
            compiled = self.searcher.compiled(self.shapes.seeds(point), executions)
        if compiled.sizes.hasty_until and executions <= _NEVER_OPTIMISED:
            compiled.sizes = compiled.sizes._replace(hasty_until=_NEVER_OPTIMISED)
        return compiled

    def _prepare(self, point: Point) -> None:
        """The next shape compiles on another core while this one is searched."""
        with contextlib.suppress(InputError):  # Its own turn deals with that.
            seeds = self.shapes.seeds(point)
            self._prepared = {point: self.searcher.compiled(seeds, math.inf)}
            self._prepared[point].prepare_start(seeds, self.searcher.arrays)

    def _search(
        self,
        point: Point,
        budget: Budget,
        known: list[Finding],
        salt: int = 0,
        save: Callable[[Result], None] | None = None,
        next_point: Point | None = None,
    ) -> Result | None:
        """Its findings are the `known` ones, then those with other sites. None if it is skipped."""
        given, name = self.shapes.are_given(point), self.shapes.name(point)
        origin = "drawn with" if self.shapes.are_drawn else "resized to"
        notes = [f"of shape {name}" if own else f"{origin} shape {name}" for own in given]
        try:
            seeds, compiled = self.shapes.seeds(point), self._compiled(point, budget.executions)
            campaign = self.searcher.campaign(compiled, seeds, budget, salt)
        except NothingMoves:
            motion, seeds = self.motion, self.shapes.seeds(point)
            result = examined(motion.target, motion.objectives, self.searcher.params, seeds)
            new = [f for f in result.findings if _fault(f) not in map(_fault, known)]
            new = [dataclasses.replace(f, seed_note=notes[f.seed_index]) for f in new]
            return dataclasses.replace(result, findings=[*known, *new])
        except InputError as error:  # As for one row, where the objective compares two.
            self.skipped[point] = error
            return None
        campaign.collector.are_given = given
        campaign.casebook.seed_notes, campaign.casebook.findings = notes, list(known)
        campaign.on_result = save if self.store else None
        campaign.announces = save is not None
        # Not after the first shape alone: most faults are found there, and shouldn't wait.
        if next_point and self.searched and not self.searcher.placement.mesh:
            self._prepare(next_point)
        return campaign.run()

    def _shrink_shape(self, number: int, point: Point, executions: int) -> None:
        """Bisects each size, between the shapes that passed and the one that failed."""
        effort = max(_SHRINKING_EFFORT * executions, _LEAST_SHRINKING)
        first = self.findings[number]
        for axis, size in enumerate(self.shapes.sizes):

            def at(n: int, axis: int = axis, point: Point = point) -> Point:
                return *point[:axis], n, *point[axis + 1 :]

            in_line = (p[axis] for p in self.searched if p == at(p[axis]) and p[axis] < point[axis])
            passed = max(in_line, default=-1)
            for _ in range(_MOST_SMALLER):
                between = range(max(passed + 1, size.low), point[axis])
                aim = size.low if passed < 0 else (passed + point[axis]) // 2
                nearest = (n for n in _outward(aim, between) if self.plan.takes(at(n)))
                if (n := next(nearest, None)) is None or self.clock.must_hurry():
                    break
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
        if result is None:
            return None
        found = next((f for f in result.findings if _fault(f) == _fault(finding)), None)
        if found and point not in self.results:
            self.results[point] = dataclasses.replace(result, executions=0, warnings=[])
        return found

    @property
    def _earlier_shapes(self) -> tuple[Tried, ...]:
        return self.earlier.shapes if self.earlier else ()

    @property
    def _executions(self) -> int:
        earlier = sum(tried.executions for tried in self._earlier_shapes)
        return earlier + sum(result.executions for result in self.results.values())

    def result(self, reason: str) -> Result:
        earlier, saved = ([part] if part else [] for part in (self.earlier, self.saved))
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
            seconds=self.clock.seconds + sum(part.seconds for part in saved),
            compile_seconds=self.clock.compile_seconds + sum(p.compile_seconds for p in saved),
            warnings=[*self._warnings(parts), *self.notes.values()],
            unconfirmed=sum(part.unconfirmed for part in parts),
            stop_reason=reason,
            domain=repr(self.motion.searched_domain),
            strategy=self.searcher.search.strategy.name,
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
        counts = [part.executions > 1 or part.failed_seeds.any() or part.findings for part in parts]
        searched = list(itertools.compress(named, counts)) or named
        for name in (
            *_ONLY_IF_EVERYWHERE,
            health.SHAPES_REFUSED,
            health.SHAPES_SKIPPED,
            "not_saved",
        ):
            if name not in _ONLY_IF_EVERYWHERE or not all(name in own for own in searched):
                warnings.pop(name, None)
        refusals = {self.shapes.name(p): self.plan.refusals[p] for p in sorted(self.plan.refusals)}
        skipped = {self.shapes.name(point): error for point, error in self.skipped.items()}
        refused = health.shapes_refused(parts[-1].function, refusals)
        return [*warnings.values(), *refused, *health.shapes_skipped(skipped)]

    def _save(self, result: Result) -> None:
        if self.store:
            try:
                self.store.save_result(result)
                self.notes.pop("not_saved", None)
            except OSError as error:
                self.note_not_saved(self.store.path, error)


def _fault(finding: Finding) -> Hashable:
    return finding.objective, identity(finding.site)


def _without_failures(result: Result) -> Result:
    """For a shape whose worst error another has outdone."""
    none = take(result.failures, slice(0))
    return dataclasses.replace(
        result,
        failures=none,
        seeds_of_failures=none.inputs,
        params_of_failures=None,
        failed_seeds=np.zeros_like(result.failed_seeds),
    )


def _outward(aim: int, allowed: range, most: int = 64) -> Iterator[int]:
    """The allowed numbers near `aim`, the nearest first."""
    near = (aim + sign * distance for distance in range(most) for sign in (-1, 1))
    return (n for n in dict.fromkeys(near) if n in allowed)

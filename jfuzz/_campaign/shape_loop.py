"""A search over shapes: one campaign for each, from the smallest up, summed up in one result."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Hashable

import jax
import numpy as np

from jfuzz._campaign import resuming
from jfuzz._campaign.audit import Audit
from jfuzz._campaign.campaign import Budget, Campaign, catching_interrupts
from jfuzz._campaign.compiled import CompiledEngine
from jfuzz._campaign.saving import Saver
from jfuzz._campaign.search import Searcher
from jfuzz._campaign.shape_plan import ShapePlan
from jfuzz._core.clock import FINDING_SECONDS
from jfuzz._core.types import InputError, take
from jfuzz._findings.examine import identity
from jfuzz._findings.replaying import examined
from jfuzz._frontends.target import Target, arrays_of
from jfuzz._results import health, storage
from jfuzz._results.fields import OtherFailures
from jfuzz._results.result import Finding, Result, Tried
from jfuzz.domains._arrays import Size
from jfuzz.domains._shapes import Point, Shapes
from jfuzz.domains._space import NothingMoves

_USUAL_SHARE = 1 << 11  # Executions for each shape by default. Most faults take fewer.
_QUICK_LOOK = 128  # Executions, that every shape gets before any gets more.
_MAIN_EXTRA = 1 << 14  # One shape gets more, for the faults that are rare at any shape.
_MAIN_WEIGHT = 5  # In dividing time, and executions beyond the usual ones.
_NEVER_OPTIMISED = 1 << 15  # A share up to this ends before optimised code has paid for itself.
_MOST_SMALLER = 12  # Shapes that are searched to shrink one size of a finding.
_SHRINKING_EFFORT, _LEAST_SHRINKING = 4, 512  # Times the executions it took, and at least so many.
# These say that a search was empty, which a shape such as one row may well make it.
_ONLY_IF_EVERYWHERE = health.TESTED_NOTHING, "ignores_input", "none_novel"


class ShapeLoop:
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
        self.saver = Saver()
        self.earlier: Result | None = None  # That of the run which this one resumes.
        self.campaigns: dict[Point, Campaign] = {}
        self.results: dict[Point, Result] = {}
        self.skipped: dict[Point, InputError] = {}
        self.findings: list[Finding] = []
        self._prepared: dict[Point, CompiledEngine] = {}
        self._only_shrunk: set[Point] = (
            set()
        )  # Whose results came from shrinking a finding's shape.
        self._known: list[Finding] = []  # The findings before the visit in progress.
        self._before = 0  # The executions of all the shapes but the one that is visited.

    @functools.cached_property
    def _sample(self) -> Campaign:
        """Of a shape that no budget changes, for a save to be known by."""
        errors = []
        for point in (self.plan.anchor, *sorted(self.plan.programs, reverse=True)):
            try:
                seeds = self.shapes.seeds(point)
                return self.searcher.campaign(
                    self.searcher.compiled(seeds, math.inf), seeds, Budget()
                )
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
        self.earlier = storage.load(path, like=self.shapes.like(self.plan.anchor))
        self._known = list(self.earlier.findings)
        self.findings = list(self._known)

    def run(self) -> Result:
        """In rounds, so that no easy fault waits for another shape's long search."""
        total = self.budget.executions
        with catching_interrupts(self.clock):
            for executions in sorted({_QUICK_LOOK * len(self.weights), self.usual, total}):
                reason = self._round(min(executions, total), executions >= total)
                if reason != "max_executions" or executions >= total:
                    break
            for point, campaign in list(self.campaigns.items()):
                self._visit(point, campaign, campaign.finish)
        if self.skipped and not (self.results or self.earlier):
            raise next(reversed(self.skipped.values()))
        self.saver.save(lambda: self.result(reason))
        return self.result(reason)

    def _share(self, point: Point, executions: float) -> float:
        """Of the `executions`, without those that an earlier run gave it."""
        even = min(_USUAL_SHARE, executions / len(self.weights))
        extra = min(executions - even * len(self.weights), _MAIN_EXTRA) * (point == self.main)
        beyond = max(executions - self.usual, 0) * self.weights[point] / sum(self.weights.values())
        return even + extra + beyond - self._done_earlier(point)

    def _most(self, point: Point) -> float:
        return max(self._share(point, self.budget.executions), 1)

    def _done_earlier(self, point: Point) -> int:
        name = self.shapes.name(point)
        return sum(tried.executions for tried in self._earlier_shapes if tried.shape == name)

    def _round(self, executions: float, is_last: bool) -> str:
        """Brings each shape up to its share of the `executions`. Returns why it stopped."""
        done = {p: self.results[p].executions if p in self.results else 0 for p in self.weights}
        lacking = {point: self._share(point, executions) - done[point] for point in self.weights}
        waiting = {p: n for p, n in lacking.items() if n >= 1 and p not in self.skipped}
        reason = "max_executions"
        while waiting and len(self.findings) < self.budget.findings:
            point, weights = next(iter(waiting)), sum(self.weights[p] for p in waiting)
            share = waiting[point]
            if is_last and executions < math.inf:  # What other shapes left over is shared out.
                share *= (executions - self._executions) / sum(waiting.values())
            seconds = max(self.clock.seconds_left, 0) if self.clock.limit < math.inf else 0
            del waiting[point]
            if not (campaign := self._live_campaign(point, next(iter(waiting), None))):
                continue
            campaign.budget = self.budget._replace(
                executions=done[point] + (max(round(share), 1) if share < math.inf else share),
                spare=seconds * (1 - self.weights[point] / weights),
            )
            self._visit(point, campaign, campaign.search)
            if campaign.stop_reason in ("interrupted", "max_findings", "seeds_done"):
                return campaign.stop_reason
            # Before the last round, a shape that ran out of time leaves others' time over.
            if campaign.stop_reason == "max_seconds" and (is_last or not waiting):
                reason = "max_seconds"
        return "max_findings" if len(self.findings) >= self.budget.findings else reason

    def _live_campaign(self, point: Point, upcoming: Point | None) -> Campaign | None:
        if point in self.campaigns or point in self.results and point not in self._only_shrunk:
            return self.campaigns.get(point)
        budget = self.budget
        if budget.audit is Audit.IN_BATCHES_TOO and point != self.main:
            budget = budget._replace(audit=Audit.ALONE)
        made = self._campaign(
            point, budget, self._most(point), self._done_earlier(point), may_prove=True
        )
        is_searched = isinstance(made, Campaign) and not made.proved_in
        # Not after the first shape alone: most faults are found there, and shouldn't wait.
        if upcoming and is_searched and self.campaigns and not self.searcher.placement.mesh:
            self._prepare(upcoming)
        if isinstance(made, Campaign):
            made.saver, made.whole = self.saver, functools.partial(self._whole, point)
            self.campaigns[point] = made
        elif made:
            known = [*map(_fault, self.findings)]
            new = [finding for finding in made.findings if _fault(finding) not in known]
            self._take_in(point, dataclasses.replace(made, findings=[*self.findings, *new]))
        return self.campaigns.get(point)

    def _campaign(
        self, point: Point, budget: Budget, most: float, salt: int = 0, may_prove: bool = False
    ) -> Campaign | Result | None:
        """For `most` executions in all. A result if nothing can move, and None if it is skipped."""
        given, name = self.shapes.are_given(point), self.shapes.name(point)
        origin = "drawn with" if self.shapes.are_drawn else "resized to"
        notes = [f"of shape {name}" if own else f"{origin} shape {name}" for own in given]
        try:
            seeds = self.shapes.seeds(point)
            if may_prove and (proved := self.searcher.proved(seeds)):
                return proved
            campaign = self.searcher.campaign(self._compiled(point, most), seeds, budget, salt)
        except NothingMoves:
            result = examined(
                self.motion.target, self.motion.objectives, self.searcher.params, seeds
            )
            noted = [dataclasses.replace(f, seed_note=notes[f.seed_index]) for f in result.findings]
            return dataclasses.replace(result, findings=noted)
        except InputError as error:  # As for one row, where the objective compares two.
            self.skipped[point] = error
            return None
        campaign.collector.are_given, campaign.log.seed_notes = given, notes
        return campaign

    def _compiled(self, point: Point, executions: float) -> CompiledEngine:
        compiled = self._prepared.pop(point, None)
        if compiled is None or compiled.sizes.first > executions:
            seeds, is_brief = self.shapes.seeds(point), executions <= _NEVER_OPTIMISED
            compiled = self.searcher.compiled(seeds, executions, is_brief)
        return compiled

    def _prepare(self, point: Point) -> None:
        """The next shape compiles on another core while this one is searched."""
        with contextlib.suppress(InputError):  # Its own turn deals with that.
            self._prepared = {point: self._compiled(point, self._most(point))}
            self._prepared[point].prepare_start(self.shapes.seeds(point), self.searcher.arrays)

    def _visit(self, point: Point, campaign: Campaign, work: Callable[[], object]) -> None:
        """Lets a campaign do some `work`, knowing what all the others have found."""
        self._known = list(self.findings)
        self._before = self._executions - (
            self.results[point].executions if point in self.results else 0
        )
        campaign.log.findings, self.searcher.progress.earlier = list(self._known), self._before
        work()
        self._take_in(point, campaign.result(campaign.stop_reason))
        for number, finding in enumerate(campaign.log.findings):
            # The worst error belongs to its shape.
            if finding not in self._known and finding.error is None and not self.clock.interrupted:
                self._shrink_shape(number, point, finding.execution)
        self._known = list(self.findings)
        self.saver.save(lambda: self.result("interrupted"))

    def _whole(self, point: Point, part: Result) -> Result:
        self._take_in(point, part)
        return self.result("interrupted")

    def _take_in(self, point: Point, part: Result) -> None:
        if any(f.error is not None and f not in self._known for f in part.findings):
            self.results = {p: _without_failures(result) for p, result in self.results.items()}
        self.results[point] = part
        self._only_shrunk.discard(point)
        self.findings = [
            f
            if f in self._known or f in self.findings
            else dataclasses.replace(f, execution=self._before + f.execution)
            for f in part.findings
        ]

    def _shrink_shape(self, number: int, point: Point, executions: int) -> None:
        """Bisects each size, between the shapes that passed and the one that failed."""
        effort = max(_SHRINKING_EFFORT * executions, _LEAST_SHRINKING)
        first = self.findings[number]
        for axis, size in enumerate(self.shapes.sizes):

            def at(n: int, axis: int = axis, point: Point = point) -> Point:
                return *point[:axis], n, *point[axis + 1 :]

            searched = (p for p in self.campaigns if self.results[p].executions >= executions)
            in_line = (p[axis] for p in searched if p == at(p[axis]) and p[axis] < point[axis])
            passed = max(in_line, default=-1)
            for _ in range(_MOST_SMALLER):
                nearest = (n for n in _between(size, passed, point[axis]) if self.plan.takes(at(n)))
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
        result = self._campaign(point, Budget(executions, len(others) + 1, spare=spare), executions)
        if isinstance(result, Campaign):
            result.log.findings, result.announces = others, False
            result = result.run()
        if left < math.inf:
            self.clock.finding_seconds += left - self.clock.seconds_left
        found = (
            next((f for f in result.findings if _fault(f) == _fault(finding)), None)
            if result
            else None
        )
        if result and found and point not in self.results:
            self.results[point] = dataclasses.replace(result, executions=0, warnings=[])
            self._only_shrunk.add(point)
        return found

    @property
    def _earlier_shapes(self) -> tuple[Tried, ...]:
        return self.earlier.shapes if self.earlier else ()

    @property
    def _executions(self) -> int:
        earlier = sum(tried.executions for tried in self._earlier_shapes)
        return earlier + sum(result.executions for result in self.results.values())

    def result(self, reason: str) -> Result:
        earlier = [self.earlier] if self.earlier else []
        parts = [*earlier, *(self.results[p] for p in sorted(self.results, key=self.plan.order))]
        parts = parts or [self._sample.result(reason)]
        most = max(parts, key=lambda part: len(part.failures.seed_index))
        at_start = np.any([part.failed_at_start for part in parts], 0)
        is_proved = sum(bool(part.proved_in) for part in parts) == self.shapes.count
        proved_in = parts[-1].proved_in if is_proved else ""
        return dataclasses.replace(
            self.results.get(self.main, parts[-1]),
            findings=list(self.findings),
            failures=most.failures,
            seeds_of_failures=most.seeds_of_failures,
            params_of_failures=most.params_of_failures,
            other_failures=(
                *(
                    OtherFailures(p.failures, p.seeds_of_failures, p.params_of_failures)
                    for p in parts
                    if p is not most and len(p.failures.seed_index)
                ),
                *(other for part in earlier for other in part.other_failures),
            ),
            failed_seeds=np.any([part.failed_seeds for part in parts], 0) & ~at_start,
            failed_at_start=at_start,
            executions=self._executions,
            seconds=self.clock.seconds + sum(part.seconds for part in earlier),
            compile_seconds=self.clock.compile_seconds + sum(p.compile_seconds for p in earlier),
            warnings=[*self._warnings(parts), *self.saver.warnings],
            unconfirmed=sum(part.unconfirmed for part in parts),
            stop_reason="proved" if proved_in else reason,
            proved_in=proved_in,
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
        named = [{health.name_of(warning): warning for warning in part.warnings} for part in parts]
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


def _between(size: Size, passed: int, failed: int, most: int = 64) -> list[int]:
    """The allowed sizes between the two, from the middle out; or from the least, if none passed."""
    values = size.values
    allowed = values[bisect.bisect_right(values, passed) : bisect.bisect_left(values, failed)]
    aim = 0 if passed < 0 else (len(allowed) - 1) // 2
    near = (aim + sign * distance for distance in range(most) for sign in (1, -1))
    return [allowed[n] for n in dict.fromkeys(near) if 0 <= n < len(allowed)]

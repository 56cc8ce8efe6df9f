"""`jfuzz.verify`: checks its arguments, and decides each seed."""

from __future__ import annotations

import collections
import dataclasses
import functools
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._campaign.running import run
from jfuzz._campaign.shape_plan import ShapePlan
from jfuzz._core import examples
from jfuzz._core.settings import own_settings
from jfuzz._core.types import InputError, PyTree, is_float, take
from jfuzz._findings.examine import Examiner, Failure
from jfuzz._findings.moving import FixedParams, MovingParams
from jfuzz._findings.replaying import examined
from jfuzz._frontends.target import Target, arrays_of
from jfuzz._results.health import HealthWarning
from jfuzz._results.recipe import Recipe
from jfuzz._results.result import Finding
from jfuzz._verify.budget import TIME_RAN_OUT, seconds_of
from jfuzz._verify.finiteness import Finiteness
from jfuzz._verify.grid import Grid
from jfuzz._verify.proof import PROVED, REAL, REFUTED, UNKNOWN, Proof
from jfuzz._verify.reals.branching import Search
from jfuzz._verify.reals.graph import OutOfTime, Unsupported
from jfuzz._verify.reals.problem import Problem
from jfuzz._verify.shapes import over_shapes
from jfuzz._verify.subject import Subject
from jfuzz.domains._shapes import Shapes, without_sizes
from jfuzz.domains._space import Space
from jfuzz.domains._weights import Weights
from jfuzz.objectives._base import Objective, as_objectives

_FUZZ_EXECUTIONS, _FUZZ_SECONDS = 100_000, 10.0
_FUZZ_ROOM = 60.0  # With less time left, compiling the fuzzer would starve a proof.
_WELL_TRIED = 16  # So many seeds are run at all their corners before a proof, and the rest at one.
_ALWAYS_LOCATED = 3  # The findings that a report shows.


@own_settings()
def verify(
    fn: Callable[..., Any],
    seeds: PyTree = None,
    *,
    objective: Any,
    domain: PyTree,
    params: PyTree = None,
    params_domain: PyTree = None,
    batched: bool = False,
    max_seconds: float | None = None,
) -> Proof:
    """Proves that no input in the domain fails, or finds one that does.

    Args:
        fn, seeds, params, params_domain, batched: As for `jfuzz.run`.
        objective: What counts as a failure, one or a list. `non_finite()` and
            `non_finite_grad()` are proved in the function's floating point, and the others
            over the reals.
        domain: The inputs to cover. Each seed's part of it gets its own verdict. Where sizes
            vary, a seed is proved only once every shape is.
        max_seconds: When to give up with "unknown", for all seeds together and with
            compilation. By default 120.

    >>> from jfuzz import domains, objectives
    >>> positive = objectives.violates(lambda x, y: y)
    >>> fn = lambda x: x * x - x + 0.3
    >>> verify(fn, np.zeros(1), objective=positive, domain=domains.box(-2, 2)).status
    'proved'
    """
    started = time.monotonic()
    deadline = started + seconds_of(max_seconds)
    if objective is None or domain is None:
        raise InputError(
            "verify has no default objective or domain, since they are the claim to be proved. "
            "Pass, say, objective=objectives.non_finite() and domain=domains.box(low, high)."
        )
    motion = FixedParams(
        Target.of(fn, params, batched), [o.for_proofs() for o in as_objectives(objective)], domain
    )
    names, shapes = examples.feature_names(seeds), Shapes(domain, seeds, drawn=1)

    def prove(seeds: PyTree, deadline: float) -> Proof:
        still = FixedParams(motion.target, motion.objectives, shapes.domain)
        if params_domain is None:
            return _verify(still, params, seeds, deadline)
        return _with_moving_params(still, params, params_domain, seeds, deadline)

    if shapes.count == 1:
        proof = prove(shapes.own_seeds[0], deadline)
    else:
        plan = ShapePlan(shapes, motion.target, arrays_of(params))
        examine = functools.partial(examined, motion.target, motion.objectives, params)
        proof = over_shapes(plan, prove, examine, deadline)
    return dataclasses.replace(
        proof,
        findings=[dataclasses.replace(f, feature_names=names) for f in proof.findings],
        seconds=time.monotonic() - started,
        objectives=tuple(one.name for one in motion.objectives),
        domain=repr(domain) + f" and params in {params_domain!r}" * (params_domain is not None),
    )


def _with_moving_params(
    still: FixedParams, params: PyTree, params_domain: PyTree, seeds: PyTree, deadline: float
) -> Proof:
    """The params are proved as a part of the input, and taken out of it again."""
    arrays = arrays_of(params)
    weights = Weights(params_domain, still.target, arrays, examples.count(seeds))
    if weights.large:
        raise InputError(
            f"A proof can't move as many weights as {weights.large[-1].name} brings. Fix most of "
            "them with domains.fixed() in params_domain, or search with jfuzz.run."
        )
    still.target.output_shapes(arrays, seeds)
    motion, examiner = MovingParams(still, weights), Examiner(still.target, still.objectives)
    joint = FixedParams(
        Target.of(motion.searched_target, arrays, False),
        motion.searched_objectives,
        motion.searched_domain,
    )
    proof = _verify(joint, arrays, motion.joined(seeds), deadline)

    def split(found: Finding, is_located: bool) -> Finding:
        number = [one.name for one in still.objectives].index(found.objective)
        objective, own = still.objectives[number], motion.arrays(arrays, found.input)
        x, seed, site = found.input.x, found.seed.x, None
        if is_located and (failure := examiner.confirm(number, own, x, seed, arrays)):
            site = examiner.locate(failure)
        return dataclasses.replace(
            found,
            input=x,
            seed=seed,
            site=site,
            recipe=Recipe.of(still.target, objective),
            params=motion.params(own),
            params_changes=motion.changes(arrays, motion.params(own)),
        )

    findings = [split(found, n < _ALWAYS_LOCATED) for n, found in enumerate(proof.findings)]
    return dataclasses.replace(proof, findings=findings, function=still.target.name)


def _verify(claim: FixedParams, params: PyTree, seeds: PyTree, deadline: float) -> Proof:
    """For seeds of one shape."""
    target, objectives, domain = claim.target, claim.objectives, claim.searched_domain
    target.learn(examples.one_example(seeds))
    space, arrays = Space(domain, examples.one_example(seeds)), arrays_of(params)
    space.check(seeds)
    target.output_shapes(arrays, seeds)
    subjects = [Subject(target, arrays, seeds, one, deadline=deadline) for one in objectives]

    def fuzz(one: Objective, **budget: Any) -> Any:
        with warnings.catch_warnings(action="ignore", category=HealthWarning):
            call = {"params": params, "batched": target.batched, "domain": without_sizes(domain)}
            return run(
                target.fn, seeds, objective=one, per_seed=1, progress=False, **call, **budget
            )

    findings: dict[int, Finding] = {}
    doubts: list[list[str]] = [[] for _ in range(examples.count(seeds))]
    still: set[int] = set()
    for left, subject in zip(range(len(subjects), 0, -1), subjects):
        share = time.monotonic() + (deadline - time.monotonic()) / left
        attempt = _Attempt(subject, findings, share, fuzz)
        attempt.decide(space)
        still |= attempt.still
        for seed, reason in attempt.reasons.items():
            doubts[seed].append(f"{subject.objective.name}: " * (len(subjects) > 1) + reason)
    return Proof(
        [REFUTED if n in findings else UNKNOWN if d else PROVED for n, d in enumerate(doubts)],
        ["" if n in findings else "; ".join(d) for n, d in enumerate(doubts)],
        [findings[n] for n in sorted(findings)],
        _arithmetic(subjects),
        0.0,
        target.name,
        tuple(one.name for one in objectives),
        repr(domain),
        sum(n not in findings and not doubts[n] for n in still),
    )


def _arithmetic(subjects: list[Subject]) -> str:
    """A proof over the reals is the weaker one, so it names a mixture."""
    if not all(subject.in_floats for subject in subjects):
        return REAL
    avals = (value.aval for subject in subjects for value in subject.program_values())
    return ", ".join(sorted({aval.dtype.name for aval in avals if is_float(aval)}))


class _Attempt:
    """One objective on all seeds. A seed keeps its entry in `reasons` until it is proved."""

    def __init__(
        self,
        subject: Subject,
        findings: dict[int, Finding],
        deadline: float,
        fuzz: Callable[..., Any],
    ) -> None:
        self.subject, self.findings, self.deadline = subject, findings, deadline
        self.fuzz, self.may_fuzz = fuzz, True
        self.reasons = dict.fromkeys(range(examples.count(subject.seeds)), TIME_RAN_OUT)
        self.twins = {seed: [seed] for seed in self.reasons}
        self.still: set[int] = set()  # The seeds whose domain holds one input.
        self.on_edge: set[int] = set()
        self.examiner = Examiner(subject.target, [subject.objective])

    @property
    def open_seeds(self) -> list[int]:
        return [seed for seed in self.twins if seed in self.reasons and seed not in self.findings]

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def decide(self, space: Space) -> None:
        subject = self.subject
        if not self.open_seeds:
            return
        try:
            if not subject.is_provable:
                raise Unsupported(f"{subject.objective.name} can be refuted, but not proved")
            if subject.is_empty:
                self.may_fuzz = False
                raise Unsupported("the property is about an empty array, so it claims nothing")
            grid = Grid(space, subject.seeds)
            self.twins, self.may_fuzz = grid.twins(subject.baselines), bool(grid.has_room.any())
            self.still = set(np.flatnonzero(~grid.has_room).tolist())
            if subject.objective.reference:
                # Two functions often differ by rounding alone, which the reals don't show.
                self._fuzz(self.seconds_left / 3)
            self._prove(grid)
        except Unsupported as error:
            self.reasons = dict.fromkeys(self.reasons, str(error))
            self._try_seeds()
        except OutOfTime:
            self._try_seeds()
        self._fuzz(self.seconds_left)

    def _try_seeds(self) -> None:
        for seed in self.open_seeds:
            self._refute(seed, take(self.subject.seeds, seed), 0)
            if self.seconds_left < 0:
                break

    def _prove(self, grid: Grid) -> None:
        """No seed is proved before the function itself has passed there and at extreme points."""
        waiting = collections.deque(enumerate(self.open_seeds))
        if not waiting:
            return
        prove = self._in_floats(grid) if self.subject.in_floats else self._over_reals(grid)
        while waiting:
            passed, pause = [], None
            while waiting and (pause is None or time.monotonic() < pause):
                number, seed = waiting.popleft()
                passed += [seed] * self._passes(grid, seed, thoroughly=number < _WELL_TRIED)
                pause = pause or time.monotonic() + self.seconds_left / 2  # After compiling.
            if passed:
                prove(passed)
            if self.seconds_left < 0:
                break

    def _passes(self, grid: Grid, seed: int, thoroughly: bool) -> bool:
        twins = self.twins[seed][:_WELL_TRIED]
        if any(self._refute(seed, take(self.subject.seeds, twin), 0) for twin in twins):
            return False
        for number, point in enumerate(grid.corners(seed)):
            if number and not (thoroughly and self.seconds_left > 0):
                break
            if self._fails(grid, seed, point, 0):
                return False
        return True

    def _fails(self, grid: Grid, seed: int, point: np.ndarray, execution: int) -> bool:
        for x, is_valid in grid.readings(seed, point):
            if is_valid and self._refute(seed, x, execution):
                return True
            if not is_valid and self.subject.trial(seed, x):
                self.on_edge.add(seed)
        return False

    def _record(self, seed: int, reason: str) -> None:
        if seed in self.on_edge:
            reason = "an input fails where the domain's bound is rounded outward"
        for twin in self.twins[seed]:
            self.reasons[twin] = reason
            if not reason:
                del self.reasons[twin]

    def _refute(self, seed: int, x: PyTree, execution: int) -> bool:
        """Confirms `x` for the seed and for those with the same domain."""
        subject, trial = self.subject, self.subject.trial(seed, x)
        if trial is None:
            return False
        failure = Failure(0, trial, subject.arrays, take(subject.seeds, seed), subject.arrays)
        has_time = len(self.findings) < _ALWAYS_LOCATED or self.seconds_left > 0
        is_located = has_time and (subject.in_floats or subject.objective.reference)
        site = self.examiner.locate(failure) if is_located else None
        found = self.examiner.finding(failure, site, execution=execution)
        for twin in self.twins[seed]:
            own = jax.device_put(take(subject.seeds, twin))
            self.findings.setdefault(twin, dataclasses.replace(found, seed=own, seed_index=twin))
        return True

    def _over_reals(self, grid: Grid) -> Callable[[list[int]], None]:
        return functools.partial(self._branch, self.subject.problem(grid), grid)

    def _branch(self, problem: Problem, grid: Grid, seeds: list[int]) -> None:
        def fails(seed: int, point: np.ndarray) -> bool:
            return self._fails(grid, seed, point, problem.evaluations)

        search = Search(problem, np.array(seeds), (grid.low, grid.high), fails)
        search.attack((time.monotonic() + self.deadline) / 2, starts=grid.home)
        search.run(self.deadline, pause_at=time.monotonic() + min(self.seconds_left / 4, 30))
        if search.open_seeds and self.seconds_left > _FUZZ_ROOM:
            self._fuzz(self.seconds_left)
            search.drop(self.findings)
        search.run(self.deadline)
        for number, seed in enumerate(seed for seed in seeds if seed not in self.findings):
            may_try = seed in search.closest and (number < _WELL_TRIED or self.seconds_left > 0)
            if seed in search.proved:
                self._record(seed, "")
            elif not (may_try and fails(seed, search.closest[seed][1])):
                self._record(seed, _why_open(search, seed))

    def _in_floats(self, grid: Grid) -> Callable[[list[int]], None]:
        prover = Finiteness(self.subject, grid, self.deadline)
        together = functools.cache(lambda: len(self.twins) > 1 and not prover.all_seeds())

        def prove(seeds: list[int]) -> None:
            # Some of the time is for the fuzzer, which alone can refute.
            prover.deadline = self.deadline - min(self.seconds_left / 2, _FUZZ_SECONDS)
            for seed in seeds:
                if not together() and time.monotonic() > prover.deadline:
                    break
                self._record(seed, "" if together() else prover.one_seed(seed))

        return prove

    def _fuzz(self, seconds: float) -> None:
        """Once only: a second run would repeat the first."""
        if not (self.may_fuzz and self.open_seeds and seconds > 0):
            return
        self.may_fuzz = False
        budget = {"max_executions": _FUZZ_EXECUTIONS, "max_seconds": min(seconds, _FUZZ_SECONDS)}
        result = self.fuzz(self.subject.objective, **budget)
        first = {twin: seed for seed, twins in self.twins.items() for twin in twins}
        for found in result.findings:
            for twin in self.twins[first[found.seed_index]]:
                own = jax.tree.map(jnp.asarray, take(self.subject.seeds, twin))
                self.findings.setdefault(
                    twin, dataclasses.replace(found, seed=own, seed_index=twin)
                )
        inputs, seeds, _ = result.failures
        for row, seed in enumerate(seeds.tolist()):
            if seed not in self.findings:
                self._refute(first[seed], take(inputs, row), result.executions)
        for seed in np.flatnonzero(result.failed_at_start).tolist():
            if seed not in self.findings:
                self._refute(first[seed], take(self.subject.seeds, seed), 0)


def _why_open(search: Search, seed: int) -> str:
    if seed in search.undefined:
        return "bounds can't show that every value is defined and finite, yet none failed"
    if search.stuck[seed]:
        return "the margin comes within rounding error of 0, yet no input failed"
    return TIME_RAN_OUT

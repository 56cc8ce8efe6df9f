"""`jfuzz.verify`: checks its arguments, and decides each seed."""

from __future__ import annotations

import collections
import dataclasses
import functools
import time
import warnings
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jfuzz._bounds import clock
from jfuzz._bounds.clock import TIME_RAN_OUT
from jfuzz._bounds.finiteness import Finiteness
from jfuzz._bounds.reals.branching import Search
from jfuzz._bounds.reals.graph import Unsupported
from jfuzz._bounds.reals.problem import Problem
from jfuzz._bounds.subject import Property, Subject, float_names
from jfuzz._campaign.running import run
from jfuzz._campaign.shape_plan import ShapePlan
from jfuzz._core import examples
from jfuzz._core.settings import own_settings
from jfuzz._core.types import InputError, PyTree, take
from jfuzz._findings.examine import Examiner, Failure
from jfuzz._findings.moving import FixedParams, MovingParams
from jfuzz._findings.replaying import examined
from jfuzz._frontends.target import Target, arrays_of
from jfuzz._results.health import HealthWarning
from jfuzz._results.recipe import Recipe
from jfuzz._results.result import Finding
from jfuzz._verify.results import PROVED, REAL, REFUTED, UNKNOWN, Proof
from jfuzz._verify.shapes import over_shapes
from jfuzz.domains._shapes import Shapes, without_sizes
from jfuzz.domains._weights import Weights
from jfuzz.objectives._base import Objective, as_objectives

_FUZZ_EXECUTIONS, _FUZZ_SECONDS = 100_000, 10.0
_FUZZ_ROOM = 60.0  # With less time left, compiling the fuzzer would starve a proof.
_SECONDS_BEFORE_FUZZ = 30.0  # Most proofs are done by then, and never compile the fuzzer.
_WELL_TRIED = 16  # So many seeds are run at all their corners before a proof, and the rest at one.
_ALWAYS_LOCATED = 3  # The findings that a report shows.


@own_settings()
def verify(
    fn: Callable[..., PyTree],
    seeds: PyTree = None,
    *,
    objective: Objective | Sequence[Objective],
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
    started, seconds = time.monotonic(), clock.seconds_of(max_seconds)
    if objective is None or domain is None:
        raise InputError(
            "verify has no default objective or domain, since they are the claim to be proved. "
            "Pass, say, objective=objectives.non_finite() and domain=domains.box(low, high)."
        )
    target = Target.of(fn, params, batched)
    objectives = [one.for_proofs() for one in as_objectives(objective)]
    names, shapes = examples.feature_names(seeds), Shapes(domain, seeds, drawn=1)

    def prove(seeds: PyTree) -> Proof:
        fixed = FixedParams(target, objectives, shapes.domain)
        if params_domain is None:
            return _verify(fixed, params, seeds)
        return _with_moving_params(fixed, params, params_domain, seeds)

    with clock.limit(seconds):
        if shapes.count == 1:
            proof = prove(shapes.own_seeds[0])
        else:
            plan = ShapePlan(shapes, target, arrays_of(params))
            proof = over_shapes(
                plan, prove, functools.partial(examined, target, objectives, params)
            )
    return dataclasses.replace(
        proof,
        findings=[dataclasses.replace(f, feature_names=names) for f in proof.findings],
        seconds=time.monotonic() - started,
        objectives=tuple(one.name for one in objectives),
        domain=repr(domain) + f" and params in {params_domain!r}" * (params_domain is not None),
    )


def _with_moving_params(
    fixed: FixedParams, params: PyTree, params_domain: PyTree, seeds: PyTree
) -> Proof:
    """The params are proved as a part of the input, and taken out of it again."""
    arrays = arrays_of(params)
    weights = Weights(params_domain, fixed.target, arrays, examples.count(seeds))
    if weights.large:
        raise InputError(
            f"A proof can't move as many weights as {weights.large[-1].name} brings. Fix most of "
            "them with domains.fixed() in params_domain, or search with jfuzz.run."
        )
    fixed.target.output_shapes(arrays, seeds)
    motion, examiner = MovingParams(fixed, weights), Examiner(fixed.target, fixed.objectives)
    joint = FixedParams(
        Target.of(motion.searched_target, arrays, False),
        motion.searched_objectives,
        motion.searched_domain,
    )
    proof = _verify(joint, arrays, motion.joined(seeds))

    def split(found: Finding, is_located: bool) -> Finding:
        number = [one.name for one in fixed.objectives].index(found.objective)
        objective, own = fixed.objectives[number], motion.arrays(arrays, found.input)
        x, seed, site = found.input.x, found.seed.x, None
        if is_located and (failure := examiner.confirm(number, own, x, seed, arrays)):
            site = examiner.locate(failure)
        return dataclasses.replace(
            found,
            input=x,
            seed=seed,
            site=site,
            recipe=Recipe.of(fixed.target, objective),
            params=motion.params(own),
            params_changes=motion.changes(arrays, motion.params(own)),
        )

    findings = [split(found, n < _ALWAYS_LOCATED) for n, found in enumerate(proof.findings)]
    return dataclasses.replace(proof, findings=findings, function=fixed.target.name)


def _verify(fixed: FixedParams, params: PyTree, seeds: PyTree) -> Proof:
    """For seeds of one shape."""
    subject = Subject(fixed.target, arrays_of(params), seeds, fixed.searched_domain)
    claims = [Property(subject, objective) for objective in fixed.objectives]
    findings: dict[int, Finding] = {}
    doubts: list[list[str]] = [[] for _ in range(subject.count)]
    for number, claim in enumerate(claims):
        attempt = _Attempt(claim, params, findings)
        with clock.share(1 / (len(claims) - number)):
            attempt.decide()
        for seed, reason in attempt.reasons.items():
            doubts[seed].append(f"{claim.objective.name}: {reason}" if claims[1:] else reason)
    # A proof over the reals is the weaker one, so it names a mixture.
    in_floats = all(claim.in_floats for claim in claims)
    return Proof(
        [REFUTED if n in findings else UNKNOWN if d else PROVED for n, d in enumerate(doubts)],
        ["" if n in findings else "; ".join(d) for n, d in enumerate(doubts)],
        [findings[n] for n in sorted(findings)],
        ", ".join(float_names(*(claim.program for claim in claims))) if in_floats else REAL,
        function=subject.target.name,
    )


class _Attempt:
    """One property on all seeds. A seed keeps its entry in `reasons` until it is proved.

    Attributes:
        twins: The first seed of each set of inputs, and all the seeds that have that set.
        on_edge: The seeds for which an input fails just outside the domain.
    """

    def __init__(self, claim: Property, params: PyTree, findings: dict[int, Finding]) -> None:
        self.claim, self.subject, self.params = claim, claim.subject, params
        self.findings, self.may_fuzz = findings, True
        self.reasons = dict.fromkeys(range(self.subject.count), TIME_RAN_OUT)
        self.twins = {seed: [seed] for seed in self.reasons}
        self.on_edge: set[int] = set()
        self.examiner = Examiner(self.subject.target, [claim.objective])

    @property
    def open_seeds(self) -> list[int]:
        return [seed for seed in self.twins if seed in self.reasons and seed not in self.findings]

    def decide(self) -> None:
        claim = self.claim
        if not self.open_seeds:
            return
        try:
            if not claim.is_provable:
                raise Unsupported(f"{claim.objective.name} can be refuted, but not proved")
            if claim.is_empty:
                self.may_fuzz = False
                raise Unsupported("the property is about an empty array, so it claims nothing")
            grid = self.subject.grid
            self.twins, self.may_fuzz = grid.twins(claim.baselines), bool(grid.has_room.any())
            if claim.objective.reference:
                # Bounds are slow to refute two functions that differ by rounding alone.
                with clock.share(1 / 3):
                    self._fuzz()
            self._prove()
        except Unsupported as error:
            self.reasons = dict.fromkeys(self.reasons, str(error))
            self._try_seeds()
        except clock.OutOfTime:
            self._try_seeds()
        self._fuzz()

    def _try_seeds(self) -> None:
        for seed in self.open_seeds:
            self._refute(seed, self.subject.seed(seed))
            if clock.is_over():
                break

    def _prove(self) -> None:
        """No seed is proved before the function itself has passed there and at extreme points."""
        waiting = collections.deque(enumerate(self.open_seeds))
        if not waiting:
            return
        if self.claim.in_floats:
            prove = self._in_floats()
        else:
            prove = functools.partial(self._branch, self.claim.problem())
        while waiting:
            passed, kept = [], None  # Half of the time is kept for proving those that passed.
            while waiting and (kept is None or clock.seconds_left() >= kept):
                number, seed = waiting.popleft()
                if self._passes(seed, thoroughly=number < _WELL_TRIED):
                    passed.append(seed)
                kept = kept or clock.seconds_left() / 2  # After compiling.
            if passed:
                prove(passed)
            if clock.is_over():
                break

    def _passes(self, seed: int, thoroughly: bool) -> bool:
        twins = self.twins[seed][:_WELL_TRIED]
        if any(self._refute(seed, self.subject.seed(twin)) for twin in twins):
            return False
        for number, point in enumerate(self.subject.grid.corners(seed)):
            if number and (clock.is_over() or not thoroughly):
                break
            if self._fails(seed, point):
                return False
        return True

    def _fails(self, seed: int, point: np.ndarray, execution: int = 0) -> bool:
        for x, is_valid in self.subject.grid.readings(seed, point):
            if is_valid and self._refute(seed, x, execution):
                return True
            if not is_valid and self.claim.trial(seed, x):
                self.on_edge.add(seed)
        return False

    def _record(self, seed: int, reason: str) -> None:
        """An empty reason proves the seed."""
        if seed in self.on_edge:
            reason = "an input fails where the domain's bound is rounded outward"
        elif self.subject.grid.is_too_narrow[seed]:
            reason = "nothing can move, since the domain is narrower than one step or one integer"
        for twin in self.twins[seed]:
            self.reasons[twin] = reason
            if not reason:
                del self.reasons[twin]

    def _refute(self, seed: int, x: PyTree, execution: int = 0) -> bool:
        """Whether `x` is confirmed to fail."""
        claim, subject = self.claim, self.subject
        if (trial := claim.trial(seed, x)) is None:
            return False
        failure = Failure(0, trial, subject.arrays, subject.seed(seed), subject.arrays)
        has_time = len(self.findings) < _ALWAYS_LOCATED or not clock.is_over()
        is_located = has_time and (claim.in_floats or claim.objective.reference)
        site = self.examiner.locate(failure) if is_located else None
        self._keep(seed, self.examiner.finding(failure, site, execution=execution))
        return True

    def _keep(self, seed: int, found: Finding) -> None:
        """For the seed, and for those with the same domain."""
        for twin in self.twins[seed]:
            own = jax.device_put(self.subject.seed(twin))
            self.findings.setdefault(twin, dataclasses.replace(found, seed=own, seed_index=twin))

    def _branch(self, problem: Problem, seeds: list[int]) -> None:
        def fails(seed: int, point: np.ndarray) -> bool:
            return self._fails(seed, point, problem.evaluations)

        grid = self.subject.grid
        search = Search(problem, np.array(seeds), (grid.low, grid.high), fails)
        with clock.share(1 / 2):
            search.attack(starts=grid.home)
        search.run(seconds=min(clock.seconds_left() / 4, _SECONDS_BEFORE_FUZZ))
        if search.open_seeds and clock.seconds_left() > _FUZZ_ROOM:
            self._fuzz()
            search.drop(self.findings)
        search.run()
        for number, seed in enumerate(seed for seed in seeds if seed not in self.findings):
            may_try = seed in search.closest and (number < _WELL_TRIED or not clock.is_over())
            if seed in search.proved:
                self._record(seed, "")
            elif not (may_try and fails(seed, search.closest[seed][1])):
                self._record(seed, _why_open(search, seed))

    def _in_floats(self) -> Callable[[list[int]], None]:
        prover = Finiteness(self.claim)
        together = functools.cache(lambda: len(self.twins) > 1 and not prover.all_seeds())

        def prove(seeds: list[int]) -> None:
            left = clock.seconds_left()  # Some of it is for the fuzzer, which alone can refute.
            with clock.limit(left - min(left / 2, _FUZZ_SECONDS)):
                for seed in seeds:
                    if not together() and clock.is_over():
                        break
                    self._record(seed, "" if together() else prover.one_seed(seed))

        return prove

    def _fuzz(self) -> None:
        """Once only: a second run would repeat the first."""
        subject, seconds = self.subject, min(clock.seconds_left(), _FUZZ_SECONDS)
        if not (self.may_fuzz and self.open_seeds and seconds > 0):
            return
        self.may_fuzz = False
        with warnings.catch_warnings(action="ignore", category=HealthWarning):
            result = run(
                subject.target.fn,
                subject.seeds,
                params=self.params,
                batched=subject.target.batched,
                objective=self.claim.objective,
                domain=without_sizes(subject.domain),
                per_seed=1,
                max_executions=_FUZZ_EXECUTIONS,
                max_seconds=seconds,
                progress=False,
            )
        first = {twin: seed for seed, twins in self.twins.items() for twin in twins}
        for found in result.findings:
            self._keep(first[found.seed_index], found)
        inputs, seeds = result.failures.inputs, result.failures.seed_index
        for row, seed in enumerate(seeds.tolist()):
            if seed not in self.findings:
                self._refute(first[seed], take(inputs, row), result.executions)
        for seed in np.flatnonzero(result.failed_at_start).tolist():
            if seed not in self.findings:
                self._refute(first[seed], subject.seed(seed))


def _why_open(search: Search, seed: int) -> str:
    if seed in search.undefined:
        return "bounds can't show that every value is defined and finite, yet none failed"
    if search.stuck[seed]:
        return "the margin comes within rounding error of 0, yet no input failed"
    return TIME_RAN_OUT

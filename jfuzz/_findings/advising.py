"""Gives a site the work that waits until someone reads it: its remedy, and its picture."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jfuzz._core import examples
from jfuzz._core.clock import later
from jfuzz._core.types import Array, PyTree, Readings, Site, namespace, take
from jfuzz._findings.remedies.trying import Call, Inputs, Trial
from jfuzz._frontends.target import Target, arrays_of
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._locate import advice
from jfuzz._locate.case import Case
from jfuzz._locate.readings import along_the_way, between
from jfuzz._locate.widening import Widening
from jfuzz._results.result import Finding, Result
from jfuzz.domains._space import NothingMoves, draw_around
from jfuzz.objectives._base import Objective

# A new search gets a few times the executions that the finding took, and at least the first
# stage of a search, which compiles the soonest.
_LEAST_EXECUTIONS, _EXECUTIONS_FACTOR, _SECONDS = 4096, 3, 3.0
_MOST_SEEDS, _MOST_DRAWS = 16, 32
_MOST_BYTES = 4 << 20  # Of the inputs that are drawn, or searched in one step.


@dataclasses.dataclass(frozen=True)
class Adviser:
    """`run` is `jfuzz.run`, which searches `domain` from the ordinary inputs that `seeds` makes."""

    target: Target
    run: Callable[..., Result]
    seeds: Callable[[Finding], PyTree]
    domain: PyTree
    arrays: list[Array]  # Of the params as they were given.
    params_domain: PyTree = None

    def advised(self, finding: Finding, objective: Objective) -> Finding:
        if not (site := finding.site) or site.already:
            return finding
        arrays = self.arrays if finding.params is None else arrays_of(finding.params)

        def readings() -> Readings | None:
            program, _ = trace(lambda *a: self.target(*a), arrays, finding.input, merge=False)
            return along_the_way(program, arrays, site, finding.seed, finding.input)

        def tried() -> Site:
            inputs = functools.partial(self._inputs, finding, arrays)
            trial = Trial(self.target, arrays, objective, finding, inputs)
            text, is_checked, has_code = trial.remedy()
            if has_code:
                return site.replaced(remedy=text, remedy_checked=is_checked)
            has_half = trial.eps > np.finfo(np.float32).eps
            if not (objective.seeks_non_finite and has_half) or site.backward:
                return advice.saying(site, text)
            case = Case(self.target, arrays, finding.input)  # A wider dtype may cure a NaN too.
            return advice.saying(Widening(case, case.program(opens=True)).with_lines(site), text)

        has_reference = finding.expected is not None and not objective.compares_with_seed
        has_fixes = objective.seeks_non_finite or (has_reference and finding.difference != "logic")
        can_try = not (site.raises or self.target.layout)
        advised = advice.remedied_later(site, tried) if has_fixes and can_try else site
        if finding.execution and not site.readings:
            advised = advised.replaced(readings=later(readings, lambda error: None))
        return dataclasses.replace(finding, site=advised)

    def _inputs(self, finding: Finding, failing_arrays: list[Array]) -> Inputs:
        stack, given = self.seeds(finding), self.arrays
        seeds = [(given, take(stack, n)) for n in range(examples.count(stack))]
        moved = [] if finding.params is None else failing_arrays
        size = sum(a.nbytes for a in jax.tree.leaves((moved, finding.input)))
        room = max(_MOST_BYTES // size, 2)
        count = min(room, _MOST_DRAWS)
        try:
            drawn = draw_around(self.domain, stack, count)
        except NothingMoves:
            if not moved:
                raise
            drawn = []

        def toward(x: PyTree, share: float) -> Call:
            """From the seed. Params that moved go as far toward those that fail."""
            step = functools.partial(between, share=share)
            arrays = [*map(step, given, moved)] if moved else given
            return arrays, jax.tree.map(step, finding.seed, x)

        # Most draws from a wide box are extreme, so half of them are brought nearer to the seed.
        shares = np.minimum(np.geomspace(1000, 0.001, count), 1)
        others = [*map(toward, drawn, shares)]
        others += [toward(finding.input, 1 - 0.5**n) for n in range(1, count // 2)]

        def search(objectives: list[Objective]) -> Sequence[Finding]:
            result = self.run(
                self.target.fn,
                stack,
                params=None if self.target.structure is None else self.target.params(given),
                batched=self.target.batched,
                objective=objectives,
                domain=self.domain,
                params_domain=self.params_domain,
                max_executions=max(_LEAST_EXECUTIONS, _EXECUTIONS_FACTOR * finding.execution),
                max_seconds=_SECONDS,
                batch_size=room if room < _MOST_DRAWS else None,
                progress=False,
                audits=False,
            )
            if result.stop_reason == "interrupted":
                raise KeyboardInterrupt
            return result.findings

        return Inputs(seeds, others, search)


def with_advice(
    result: Result,
    target: Target,
    params: PyTree,
    objectives: Sequence[Objective],
    domain: PyTree,
    params_domain: PyTree,
    stacks: Sequence[PyTree],
    run: Callable[..., Result],
) -> Result:
    """The result of a search of `domain`, whose seeds are in one of the `stacks` for each shape."""

    def seeds(finding: Finding) -> PyTree:
        """Its own seed, and the first others of that shape."""
        own = examples.as_only_seed(finding.seed)
        alike = (s for s in stacks if examples.one_example(s) == examples.one_example(own))
        others = [take(some, slice(_MOST_SEEDS - 1)) for some in itertools.islice(alike, 1)]
        return jax.tree.map(lambda *a: namespace(*a).concatenate(a), own, *others)

    adviser = Adviser(target, run, seeds, domain, arrays_of(params), params_domain)
    named = {each.name: each for o in objectives for each in (*o.follow_ups(), o)}
    findings = [
        adviser.advised(f, named[f.objective]) if f.objective in named else f
        for f in result.findings
    ]
    return dataclasses.replace(result, findings=findings)

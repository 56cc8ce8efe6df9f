"""Gives a site the work that waits until someone reads it: its remedy, and its picture."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import jax

from jfuzz._core import examples
from jfuzz._core.clock import later
from jfuzz._core.types import Array, PyTree, Readings, namespace, take
from jfuzz._findings.rewrites.trying import Clinic, Remedy
from jfuzz._frontends.target import Target, arrays_of
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._locate.readings import along_the_way
from jfuzz._results.result import Finding, Result
from jfuzz.objectives._base import Objective

# A new search gets a few times the executions that the finding took, and at least the first
# stage of a search, which compiles the soonest.
_LEAST_EXECUTIONS, _EXECUTIONS_FACTOR, _SECONDS = 4096, 3, 3.0
_MOST_SEEDS = 16


@dataclasses.dataclass(frozen=True)
class Adviser:
    """`run` is `jfuzz.run`, which searches `domain` from the ordinary inputs that `seeds` makes."""

    target: Target
    run: Callable[..., Result]
    seeds: Callable[[Finding], PyTree]
    domain: PyTree

    def advised(self, finding: Finding, objective: Objective, arrays: list[Array]) -> Finding:
        if not (site := finding.site) or site.already:
            return finding

        def readings() -> Readings | None:
            program, _ = trace(lambda *a: self.target(*a), arrays, finding.input, merge=False)
            return along_the_way(program, arrays, site, finding.seed, finding.input)

        def tried() -> Remedy:
            seeds = self.seeds(finding)
            search = functools.partial(self._search, finding, objective, arrays, seeds)
            return Clinic(
                self.target, arrays, objective, site, finding.input, seeds, search
            ).remedy()

        fields: dict[str, Callable[[], object]] = {}
        if finding.execution and not site.readings:
            fields["readings"] = later(readings, lambda error: None)
        if objective.seeks_non_finite and not site.remedy_checked:
            remedy = later(tried, lambda error: Remedy(site.remedy))
            fields |= {"remedy": lambda: remedy().text, "remedy_checked": lambda: remedy().checked}
        return dataclasses.replace(finding, site=dataclasses.replace(site, **fields))  # type: ignore[arg-type]

    def _search(
        self,
        finding: Finding,
        objective: Objective,
        arrays: list[Array],
        seeds: PyTree,
        fn: Callable[[list[Array], PyTree], PyTree],
    ) -> Result | None:
        if finding.params is not None:  # Only the input would move, which tests too little.
            return None
        result = self.run(
            fn if arrays else functools.partial(fn, []),
            seeds,
            params=arrays or None,
            objective=objective,
            domain=self.domain,
            max_executions=max(_LEAST_EXECUTIONS, _EXECUTIONS_FACTOR * finding.execution),
            max_seconds=_SECONDS,
            progress=False,
            audits=False,
        )
        if result.stop_reason == "interrupted":
            raise KeyboardInterrupt
        return None if result.failed_at_start.all() or not result.executions else result


def with_advice(
    result: Result,
    target: Target,
    params: PyTree,
    objectives: Sequence[Objective],
    domain: PyTree,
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

    adviser, named = Adviser(target, run, seeds, domain), {o.name: o for o in objectives}
    findings = [
        adviser.advised(f, named[f.objective], arrays_of(params if f.params is None else f.params))
        if f.objective in named
        else f
        for f in result.findings
    ]
    return dataclasses.replace(result, findings=findings)

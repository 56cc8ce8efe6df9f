"""Examines suspects, and keeps the findings and failures that come of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core import compiling
from jfuzz._core.codes import Code, Region
from jfuzz._core.types import PyTree, Site, is_key, take
from jfuzz._findings.confirm import Confirmer
from jfuzz._findings.locate import Locator
from jfuzz._findings.shrink import Shrinker
from jfuzz._results.recipe import Recipe
from jfuzz._results.result import Failures, Finding
from jfuzz.objectives._base import Trial

if TYPE_CHECKING:
    from jfuzz._engine.loop import Engine


class Suspect(NamedTuple):
    code: Code
    region: Region
    seed: PyTree
    seed_index: int
    objective: int
    execution: int


class Examiner:
    """The compiled tools for one engine's suspects."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.confirmer = Confirmer(engine.target, engine.objectives)
        self.locator = Locator(engine.target, engine.objectives)
        self.decode = compiling.jit(engine.space.decode, compiling.HASTY)
        self._try_codes = compiling.jit(engine.try_codes, compiling.BRISK)

    def confirm(self, arrays: list[Any], suspect: Suspect) -> Trial | None:
        x = self.decode(suspect.code, suspect.seed) if suspect.execution else suspect.seed
        return self.confirmer.trial(suspect.objective, arrays, x, suspect.seed)

    def locate(self, arrays: list[Any], suspect: Suspect, trial: Trial) -> Site | None:
        return self.locator.site(suspect.objective, arrays, trial, suspect.seed)

    def shrink(
        self, arrays: list[Any], suspect: Suspect, site: Site | None
    ) -> tuple[Code, Trial, Site | None] | None:
        """A smaller input with the same fault, if there is one."""

        def try_batch(codes: Code) -> tuple[Code, np.ndarray]:
            valid, failed = jax.device_get(
                self._try_codes(arrays, codes, suspect.region, suspect.seed)
            )
            return valid, failed[:, suspect.objective]

        def same_fault(code: Code) -> tuple[Code, Trial, Site | None] | None:
            trial = self.confirm(arrays, suspect._replace(code=code))
            new = trial and self.locate(arrays, suspect, trial)
            return (code, trial, new) if trial and _identity(new) == _identity(site) else None

        # Checking every step alone is slow, and seldom needed.
        for accepts in (lambda code: True, lambda code: bool(same_fault(code))):
            batch_size = min(self.engine.batch_size, 64)
            shrinker = Shrinker(suspect.code, suspect.region.home, batch_size, try_batch, accepts)
            if smaller := same_fault(shrinker.shrink()):
                return smaller
        return None


@dataclasses.dataclass
class Casebook:
    examiner: Examiner
    arrays: list[Any]
    feature_names: tuple[str, ...] | None = None
    on_finding: Callable[[Finding, bool], None] = lambda finding, is_final: None
    findings: list[Finding] = dataclasses.field(default_factory=list)
    failures: dict[int, list[PyTree]] = dataclasses.field(default_factory=dict)
    unconfirmed: int = 0

    def examine(self, suspect: Suspect, locate: bool, is_failure: bool = True) -> bool:
        """Whether the suspect fails alone. With `locate`, a new site makes it a finding."""
        trial = self.examiner.confirm(self.arrays, suspect)
        if trial is None:
            # A sketch is meant to pass on more than will hold up.
            self.unconfirmed += not self.examiner.engine.objectives[suspect.objective].sketch
            return False
        if is_failure:
            self.add_failure(suspect.seed_index, trial.input)
        if locate:
            self._investigate(suspect, trial)
        return True

    def add_failure(self, seed_index: int, x: PyTree) -> None:
        kept = self.failures.setdefault(seed_index, [])
        if len(kept) < (self.examiner.engine.per_seed or 1) and all(_changed(x, k) for k in kept):
            kept.append(x)

    def _investigate(self, suspect: Suspect, trial: Trial) -> None:
        objective = self.examiner.engine.objectives[suspect.objective]
        site = self.examiner.locate(self.arrays, suspect, trial)
        if any(
            (f.objective, _identity(f.site)) == (objective.name, _identity(site))
            for f in self.findings
        ):
            return
        changed = _changed(trial.input, suspect.seed)
        recipe = Recipe.of(self.examiner.engine.target, objective)

        def finding(code: Code, trial: Trial, site: Site | None) -> Finding:
            x, seed = jax.tree.map(jnp.asarray, (trial.input, suspect.seed))
            where = suspect.seed_index, trial.output, objective.name, suspect.execution, site
            how = changed, self.feature_names, recipe, self.examiner.engine.space.describe(code)
            return Finding(x, seed, *where, objective.expected(trial), *how)

        self.findings.append(finding(suspect.code, trial, site))
        self.on_finding(self.findings[-1], False)
        if changed and (smaller := self.examiner.shrink(self.arrays, suspect, site)):
            self.findings[-1] = finding(*smaller)
        self.on_finding(self.findings[-1], True)

    def stacked_failures(self, seeds: PyTree) -> Failures:
        pairs = [(index, x) for index in sorted(self.failures) for x in self.failures[index]]
        inputs = jax.tree.map(_stack, take(seeds, slice(0)), *(x for _, x in pairs))
        return Failures(inputs, np.array([index for index, _ in pairs], np.int32))


def _stack(none: Any, *rows: Any) -> Any:
    if is_key(none):
        return jnp.stack(rows) if rows else none
    return jax.device_put(np.stack(rows) if rows else none)


def _identity(site: Site | None) -> Any:
    return site and site.identity


def _changed(x: PyTree, seed: PyTree) -> int:
    pairs = zip(jax.tree.leaves(x), jax.tree.leaves(seed))
    return sum(
        int(np.sum(a != b if is_key(a) else np.asarray(a) != np.asarray(b))) for a, b in pairs
    )

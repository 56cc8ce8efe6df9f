"""Examines suspects, and keeps the findings and failures that come of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.clock import Clock
from jfuzz._core.codes import Code
from jfuzz._core.sharding import host_copy
from jfuzz._core.types import Array, PyTree, Site, is_key, take
from jfuzz._findings.examiner import Examiner, Suspect, identity
from jfuzz._results.recipe import Recipe
from jfuzz._results.result import Failures, Finding, Result
from jfuzz.objectives._base import Trial

_MOST_CANDIDATES = 64  # That the shrinker tries at once.
Kind = tuple[int, str]  # An objective's number, and a file and line or "" for any.


@dataclasses.dataclass
class Casebook:
    examiner: Examiner
    arrays: list[Array]
    lanes: int  # That `execute` takes at once.
    clock: Clock
    feature_names: tuple[str, ...] | None = None
    worth_shrinking: Callable[[Finding], bool] = lambda finding: True
    on_finding: Callable[[Finding, bool], None] = lambda finding, is_final: None
    findings: list[Finding] = dataclasses.field(default_factory=list)
    failures: dict[int, list[PyTree]] = dataclasses.field(default_factory=dict)
    unconfirmed: int = 0
    doubted: set[Kind] = dataclasses.field(default_factory=set)
    confirmed: set[Kind] = dataclasses.field(default_factory=set)

    def take_over(self, saved: Result) -> None:
        self.findings, inputs = list(saved.findings), host_copy(saved.failures.inputs)
        for row, seed in enumerate(saved.failures.seed_index.tolist()):
            self.failures.setdefault(seed, []).append(take(inputs, row))

    @property
    def has_open_doubts(self) -> bool:
        """Whether some kind of failure showed only in a batch, and never alone."""
        return bool(self.unconfirmed and (self.doubted - self.confirmed or not self.findings))

    def examine(self, suspect: Suspect, locate: bool, is_failure: bool = True) -> bool:
        """Whether the suspect fails alone. With `locate`, a new site makes it a finding."""
        trial = self.examiner.confirm(self.arrays, suspect)
        if trial is None:
            # A sketch is meant to pass on more than will hold up.
            if not self.examiner.engine.objectives[suspect.objective].sketch:
                self.unconfirmed += 1
                self.doubted.add((suspect.objective, suspect.hazard))
            return False
        self.confirmed |= {(suspect.objective, suspect.hazard), (suspect.objective, "")}
        if is_failure:
            self.add_failure(suspect.seed_index, trial.input)
        if locate:
            started, known = self.clock.seconds, len(self.findings)
            with self.clock.allowance():
                self._investigate(suspect, trial)
            if len(self.findings) > known:  # A second look at a known fault is part of the search.
                self.clock.finding_seconds += self.clock.seconds - started
        return True

    def add_failure(self, seed_index: int, x: PyTree) -> None:
        kept = self.failures.setdefault(seed_index, [])
        if len(kept) < (self.examiner.engine.per_seed or 1) and all(_changed(x, k) for k in kept):
            kept.append(x)

    def _investigate(self, suspect: Suspect, trial: Trial) -> None:
        objective = self.examiner.engine.objectives[suspect.objective]
        site = self.examiner.locate(self.arrays, suspect, trial)
        self.confirmed |= {(suspect.objective, f"{site.file}:{site.line}")} if site else set()
        known = [identity(f.site) for f in self.findings if f.objective == objective.name]
        # In a hurry the site may be vague, and so look new when it isn't.
        if identity(site) in known or (known and self.clock.must_hurry()):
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
        if changed and self.worth_shrinking(self.findings[-1]):
            lanes = min(self.lanes, _MOST_CANDIDATES)
            if smaller := self.examiner.shrink(self.arrays, suspect, site, lanes):
                self.findings[-1] = finding(*smaller)
        self.on_finding(self.findings[-1], True)

    def stacked_failures(self, seeds: PyTree) -> Failures:
        pairs = [(index, x) for index in sorted(self.failures) for x in self.failures[index]]
        inputs = jax.tree.map(_stack, take(seeds, slice(0)), *(x for _, x in pairs))
        return Failures(inputs, np.array([index for index, _ in pairs], np.int32))


def _stack(none: Array, *rows: Array) -> Array:
    if is_key(none):
        return jnp.stack(rows) if rows else none
    return jax.device_put(np.stack(rows) if rows else none)


def _changed(x: PyTree, seed: PyTree) -> int:
    pairs = zip(jax.tree.leaves(x), jax.tree.leaves(seed))
    return sum(
        int(np.sum(a != b if is_key(a) else np.asarray(a) != np.asarray(b))) for a, b in pairs
    )

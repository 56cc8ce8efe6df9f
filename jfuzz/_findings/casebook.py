"""Examines suspects, and keeps the findings and failures that come of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.clock import Clock
from jfuzz._core.codes import Code
from jfuzz._core.sharding import host_copy
from jfuzz._core.types import Array, PyTree, Site, is_key, take
from jfuzz._findings.examiner import Examiner, Suspect, identity
from jfuzz._findings.sequences import shortened
from jfuzz._frontends.target import named_arrays
from jfuzz._results.recipe import Recipe
from jfuzz._results.result import Failures, Finding, Result
from jfuzz.objectives._accuracy import error_of
from jfuzz.objectives._base import Trial

_MOST_CANDIDATES = 64  # That the shrinker tries at once.
_PARAMS_BYTES = 64 << 20  # Of moved params in all failures, which are saved again and again.
Kind = tuple[int, str]  # An objective's number, and a file and line or "" for any.


class _Failure(NamedTuple):
    """Where its params were too large to keep, it still counts, but has no input either."""

    input: PyTree
    params: dict[str, Array] | None = None


@dataclasses.dataclass
class Casebook:
    examiner: Examiner
    arrays: list[Array]
    lanes: int  # That `execute` takes at once.
    clock: Clock
    feature_names: tuple[str, ...] | None = None
    seed_notes: Sequence[str] = ()
    worth_shrinking: Callable[[Finding], bool] = lambda finding: True
    on_finding: Callable[[Finding, bool], None] = lambda finding, is_final: None
    findings: list[Finding] = dataclasses.field(default_factory=list)
    failures: dict[int, list[_Failure]] = dataclasses.field(default_factory=dict)
    unconfirmed: int = 0
    doubted: set[Kind] = dataclasses.field(default_factory=set)
    confirmed: set[Kind] = dataclasses.field(default_factory=set)

    def take_over(self, saved: Result) -> None:
        self.findings = list(saved.findings)
        rows = host_copy(_Failure(saved.failures.inputs, saved.params_of_failures))
        for row, seed in enumerate(saved.failures.seed_index.tolist()):
            self.failures.setdefault(seed, []).append(take(rows, row))
        for seed in np.flatnonzero(saved.failed_seeds).tolist():
            self.failures.setdefault(seed, [_Failure(None)])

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
            self._add_failure(suspect, trial.input)
        if locate:
            started, known = self.clock.seconds, len(self.findings)
            with self.clock.allowance():
                self._investigate(suspect, trial)
            if len(self.findings) > known:  # A second look at a known fault is part of the search.
                self.clock.finding_seconds += self.clock.seconds - started
        return True

    def _add_failure(self, suspect: Suspect, x: PyTree) -> None:
        kept = self.failures.setdefault(suspect.seed_index, [])
        if len(kept) >= (self.examiner.engine.per_seed or 1):
            return
        failure = _Failure(x)
        if (params := self._params_of(suspect)) is not None:
            held = jax.tree.leaves([f.params for own in self.failures.values() for f in own])
            size = sum(a.nbytes for a in held)
            has_room = not held or size + sum(a.nbytes for a in self.arrays) <= _PARAMS_BYTES
            failure = _Failure(x, named_arrays(params)) if has_room else _Failure(None)
        if failure.input is None or all(k.input is None or _changed(failure, k) for k in kept):
            kept.append(failure)

    def _params_of(self, suspect: Suspect) -> PyTree:
        motion = self.examiner.motion
        return (
            motion.params(self.examiner.operands(self.arrays, suspect)[0]) if motion.moves else None
        )

    def _investigate(self, suspect: Suspect, trial: Trial) -> None:
        motion = self.examiner.motion
        objective = motion.objectives[suspect.objective]
        site = self.examiner.locate(self.arrays, suspect, trial)
        self.confirmed |= {(suspect.objective, f"{site.file}:{site.line}")} if site else set()
        known = [identity(f.site) for f in self.findings if f.objective == objective.name]
        # In a hurry the site may be vague, and so look new when it isn't.
        if identity(site) in known or (known and self.clock.must_hurry()):
            return
        own_seed = self.examiner.seed_of(suspect)
        changed, recipe = _changed(trial.input, own_seed), Recipe.of(motion.target, objective)

        def finding(code: Code, trial: Trial, site: Site | None) -> Finding:
            x, seed = jax.tree.map(jnp.asarray, (trial.input, own_seed))
            where = suspect.seed_index, trial.output, objective.name, suspect.execution, site
            how = changed, self.feature_names, recipe, self.examiner.engine.space.describe(code)
            params = self._params_of(suspect._replace(code=code))
            return Finding(
                *(x, seed, *where, objective.expected(trial), *how),
                error=error_of(objective, trial),
                params=params,
                params_changes=motion.changes(self.arrays, params),
                seed_note=self.seed_notes[suspect.seed_index] if self.seed_notes else "",
            )

        self.findings.append(finding(suspect.code, trial, site))
        self.on_finding(self.findings[-1], False)
        has_moved = changed or (motion.moves and suspect.execution)
        if has_moved and self.worth_shrinking(self.findings[-1]):
            lanes = min(self.lanes, _MOST_CANDIDATES)
            if smaller := self.examiner.shrink(self.arrays, suspect, site, lanes):
                self.findings[-1] = finding(*smaller)
            self.findings[-1] = shortened(self.findings[-1], self.examiner, suspect, self.arrays)
        self.on_finding(self.findings[-1], True)

    def stacked_failures(self, seeds: PyTree) -> tuple[Failures, PyTree]:
        """And their params, if those move."""
        pairs = [(index, f) for index in sorted(self.failures) for f in self.failures[index]]
        pairs = [(index, f) for index, f in pairs if f.input is not None]
        inputs = jax.tree.map(_stack, take(seeds, slice(0)), *(f.input for _, f in pairs))
        moved = [f.params for _, f in pairs if f.params is not None]
        params = jax.tree.map(_stack, moved[0], *moved) if moved else None
        return Failures(inputs, np.array([index for index, _ in pairs], np.int32)), params


def _stack(none: Array, *rows: Array) -> Array:
    if is_key(none):
        return jnp.stack(rows) if rows else none
    return jax.device_put(np.stack(rows) if rows else none)


def _changed(x: PyTree, seed: PyTree) -> int:
    pairs = zip(jax.tree.leaves(x), jax.tree.leaves(seed))
    return sum(
        int(np.sum(a != b if is_key(a) else np.asarray(a) != np.asarray(b))) for a, b in pairs
    )

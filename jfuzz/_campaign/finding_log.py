"""Examines the suspects of a search, and keeps the findings and failures that come of them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._campaign.compiled import CompiledEngine
from jfuzz._core.clock import Clock
from jfuzz._core.codes import Code, Points, clipped
from jfuzz._core.examples import count
from jfuzz._core.sharding import host_copy
from jfuzz._core.types import Array, PyTree, Site, is_key, take
from jfuzz._engine.execute import Batch, Origins
from jfuzz._findings.examine import Failure, identity
from jfuzz._findings.sequences import shorten
from jfuzz._findings.shrink import Changes, Shrinker, shrunk_code
from jfuzz._frontends.host.faults import is_fatal
from jfuzz._frontends.target import named_arrays
from jfuzz._jaxpr.running.evaluator import MOST_ITERATIONS
from jfuzz._results.fields import Failures
from jfuzz._results.result import Finding, Result

_CANDIDATES = 8, 64  # That the shrinker tries at once: the fewest and the most.
_CANDIDATE_ITERATIONS = MOST_ITERATIONS // 100  # A candidate that loops on is no help.
_MOST_FATAL = 16  # Smaller inputs that fail again, where each costs a new process or a timeout.
_PARAMS_BYTES = 64 << 20  # Of moved params in all failures, which are saved again and again.
_MOST_DOUBTED = 16  # Of each kind, that are kept to be tried in the user's own batch.
Kind = tuple[int, str]  # An objective's number, and a file and line or "" for any.


class Suspect(NamedTuple):
    code: Code
    origin: Origins  # With one row.
    seed_index: int
    objective: int
    execution: int
    hazard: str = ""  # The file and line of the rarest harmful one that it crossed, if known.
    batch: int = 0  # As in `Trial`.


class _Failure(NamedTuple):
    """Where its params were too large to keep, it still counts, but has no input either."""

    input: PyTree
    params: dict[str, Array] | None = None
    is_finite: Array = False


@dataclasses.dataclass
class FindingLog:
    compiled: CompiledEngine
    arrays: list[Array]
    clock: Clock
    feature_names: tuple[str, ...] | None = None
    seed_notes: Sequence[str] = ()
    worth_shrinking: Callable[[Finding], bool] = lambda finding: True
    on_finding: Callable[[Finding, bool], None] = lambda finding, is_final: None
    findings: list[Finding] = dataclasses.field(default_factory=list)
    failures: dict[int, list[_Failure]] = dataclasses.field(default_factory=dict)
    unconfirmed: int = 0
    doubted: dict[Kind, list[Suspect]] = dataclasses.field(default_factory=dict)
    confirmed: set[Kind] = dataclasses.field(default_factory=set)

    def __post_init__(self) -> None:
        self.examiner, self.motion = self.compiled.examiner, self.compiled.motion

    def take_over(self, saved: Result) -> None:
        self.findings = list(saved.findings)
        rows = host_copy(
            _Failure(saved.failures.inputs, saved.params_of_failures, saved.failures.is_finite)
        )
        for row, seed in enumerate(saved.failures.seed_index.tolist()):
            self.failures.setdefault(seed, []).append(take(rows, row))
        for seed in np.flatnonzero(saved.failed_seeds).tolist():
            self.failures.setdefault(seed, [_Failure(None)])

    @property
    def has_open_doubts(self) -> bool:
        """Whether some kind of failure showed only in the search's batches, and never alone."""
        return bool(
            self.unconfirmed and (self.doubted.keys() - self.confirmed or not self.findings)
        )

    def operands(self, suspect: Suspect) -> tuple[list[Array], PyTree, PyTree]:
        """The params and the example that the suspect's code stands for, and its seed."""
        seed = take(suspect.origin.inputs, 0)
        if not suspect.execution:
            return self.arrays, self.motion.example(seed), self.motion.example(seed)
        searched = self.compiled.decode(suspect.code, seed)
        return self.motion.arrays(self.arrays, searched), *map(
            self.motion.example, (searched, seed)
        )  # type: ignore[return-value]

    def confirm(self, suspect: Suspect) -> Failure | None:
        return self.examiner.confirm(
            suspect.objective, *self.operands(suspect), self.arrays, suspect.batch
        )

    def examine(self, suspect: Suspect, locate: bool, is_failure: bool = True) -> bool:
        """Whether it fails as the user runs it. With `locate`, a new site makes it a finding."""
        kind = suspect.objective, suspect.hazard
        if failure := self.confirm(suspect):
            self.confirmed |= {kind, (suspect.objective, "")}
            self.take_in(suspect, failure, locate, is_failure)
        elif not self.examiner.objectives[suspect.objective].is_sketched:
            self.unconfirmed += 1
            self.doubted[kind] = [*self.doubted.get(kind, ()), suspect][-_MOST_DOUBTED:]
        return failure is not None

    def take_in(self, suspect: Suspect, failure: Failure, locate: bool, is_failure: bool) -> None:
        if is_failure:
            self._add_failure(suspect, failure)
        if locate:
            started, known = self.clock.seconds, len(self.findings)
            with self.clock.allowance():
                self._investigate(suspect, failure)
            if len(self.findings) > known:  # A second look at a known fault is part of the search.
                self.clock.finding_seconds += self.clock.seconds - started

    def _add_failure(self, suspect: Suspect, failure: Failure) -> None:
        kept = self.failures.setdefault(suspect.seed_index, [])
        if len(kept) >= (self.compiled.engine.per_seed or 1):
            return
        new = _Failure(failure.trial.input, None, self.examiner.is_finite(failure))
        if self.motion.moves:
            held = jax.tree.leaves([f.params for own in self.failures.values() for f in own])
            size = sum(a.nbytes for a in held)
            has_room = not held or size + sum(a.nbytes for a in self.arrays) <= _PARAMS_BYTES
            params = named_arrays(self.motion.params(failure.arrays))
            new = new._replace(params=params) if has_room else _Failure(None)
        if new.input is None or all(k.input is None or _changed(new[:2], k[:2]) for k in kept):
            kept.append(new)

    def _investigate(self, suspect: Suspect, failure: Failure) -> None:
        site, name = self.examiner.locate(failure), self.examiner.objectives[suspect.objective].name
        if site:
            self.confirmed.add((suspect.objective, f"{site.file}:{site.line}"))
        known = [identity(f.site) for f in self.findings if f.objective == name]
        # In a hurry the site may be vague, and so look new when it isn't.
        if identity(site) in known or (known and self.clock.must_hurry()):
            return
        changed = _changed(failure.trial.input, failure.seed)
        notes = [self.seed_notes[suspect.seed_index]] if self.seed_notes else []

        def finding(code: Code, failure: Failure, site: Site | None) -> Finding:
            params = self.motion.params(failure.arrays) if self.motion.moves else None
            return self.examiner.finding(
                failure,
                site,
                seed_index=suspect.seed_index,
                execution=suspect.execution,
                changed_before_shrinking=changed,
                feature_names=self.feature_names,
                transforms=self.compiled.engine.space.describe(code),
                params=params,
                params_changes=self.motion.changes(self.arrays, params),
                seed_note=", ".join(filter(None, notes)),
            )

        self.findings.append(finding(suspect.code, failure, site))
        self.on_finding(self.findings[-1], False)
        has_moved = changed or (self.motion.moves and suspect.execution)
        if has_moved and self.worth_shrinking(self.findings[-1]):
            shrinker = Shrinker(self.examiner, failure, site)
            code = self._shrink_values(shrinker, suspect)
            if length := shorten(shrinker, functools.partial(self._is_same_at_every_step, suspect)):
                notes.append(f"cut to {count(shrinker.failure.trial.input)} of {length} steps")
            self.findings[-1] = finding(code, shrinker.failure, shrinker.site)
        self.on_finding(self.findings[-1], True)

    def _shrink_values(self, shrinker: Shrinker, suspect: Suspect) -> Code:
        compiled, regions = self.compiled, suspect.origin.regions
        engine, home = compiled.engine, take(regions.home, 0)

        def accepts(code: Code) -> bool:
            return shrinker.accepts(*self.operands(suspect._replace(code=code)))

        def batch_of(codes: Code) -> Batch:
            first = np.zeros(count(codes), np.int32)
            return engine.executor.batch(
                suspect.origin, Points(clipped(codes, regions), first, first)
            )

        def screened(codes: Code) -> tuple[Code, np.ndarray]:
            reading = execute(_CANDIDATE_ITERATIONS, batch := batch_of(codes))
            fails = reading.failed[:, suspect.objective] | bool(
                engine.objectives[suspect.objective].with_any_size()
            )
            if reading.sizes is not None:
                fails &= reading.sizes[:, suspect.objective] >= shrinker.least_size
            return reading.code or batch.code, fails

        def made_valid(codes: Code) -> tuple[Code, np.ndarray]:
            batch = batch_of(codes)
            return host_copy(
                compiled.decode_lanes(batch)[0]
            ) if batch.region else batch.code, np.ones(1, bool)

        def valid_operands(code: Code) -> PyTree:
            valid = take(made_valid(take(code, None))[0], 0)
            return valid, self.operands(suspect._replace(code=valid))

        code = shrinker.make_plain(suspect.code, home, valid_operands)
        is_unseen = suspect.batch or suspect.objective >= len(engine.objectives)  # By the search.
        if not (compiled.is_dear or is_unseen):
            execute = compiled.on_host(self.arrays)
            lanes = max(
                min(compiled.sizes.chunk, _CANDIDATES[1]), min(compiled.sizes.first, _CANDIDATES[0])
            )
            return shrunk_code(code, home, accepts, screened, lanes) or code
        layout = engine.space.layout
        elements = np.arange(layout.size)
        # Large params are restored by whole leaves, and token ids have no smaller changes.
        sizes = [leaf.size for part in layout.members for _, leaf in part]
        parts = (
            np.split(elements, np.cumsum(sizes)[:-1])
            if self.motion.coarse_bytes
            else list(elements[:, None])
        )
        scaled = (elements < layout.sizes.floats) | (not layout.texts)
        most_hits = _MOST_FATAL if shrinker.site and is_fatal(shrinker.site) else layout.size * 100
        return Changes(code, home, 1, made_valid, accepts).one_by_one(parts, scaled, most_hits)

    def _is_same_at_every_step(self, suspect: Suspect) -> bool:
        """Whether the domain is, so that an item of a sequence is valid at an earlier step."""
        space, regions = self.compiled.engine.space, take(suspect.origin.regions, 0)
        if space.constraints or space.derived:
            return False
        ends = (self.operands(suspect._replace(code=end, execution=1))[1] for end in regions[:2])
        return all(
            is_key(a) or (np.asarray(a) == np.asarray(a)[0]).all() for a in jax.tree.leaves([*ends])
        )

    def stacked_failures(self, seeds: PyTree) -> tuple[Failures, PyTree]:
        """And their params, if those move."""
        pairs = [(index, f) for index in sorted(self.failures) for f in self.failures[index]]
        pairs = [(index, f) for index, f in pairs if f.input is not None]
        inputs = jax.tree.map(_stack, take(seeds, slice(0)), *(f.input for _, f in pairs))
        moved = [f.params for _, f in pairs if f.params is not None]
        params = jax.tree.map(_stack, moved[0], *moved) if moved else None
        indices, is_finite = (
            np.array([index for index, _ in pairs], np.int32),
            np.array([f.is_finite for _, f in pairs], bool),
        )
        return Failures(inputs, indices, is_finite), params


def _stack(none: Array, *rows: Array) -> Array:
    if is_key(none):
        return jnp.stack(rows) if rows else none
    return jax.device_put(np.stack(rows) if rows else none)


def _changed(x: PyTree, seed: PyTree) -> int:
    pairs = zip(jax.tree.leaves(x), jax.tree.leaves(seed))
    return sum(
        int(np.sum(a != b if is_key(a) else np.asarray(a) != np.asarray(b))) for a, b in pairs
    )

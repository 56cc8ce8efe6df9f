"""Tries the rewrites for a finding, until one passes every check."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core import compiling, examples
from jfuzz._core.types import Array, InputError, PyTree, Site, is_inexact, is_key, take
from jfuzz._findings.rewrites.applying import Edit, edits_for, is_faithful, place_of, run_with
from jfuzz._findings.rewrites.source import in_words
from jfuzz._frontends.target import Target
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._jaxpr.running.evaluator import MOST_ITERATIONS
from jfuzz._jaxpr.running.tape import is_large
from jfuzz._locate.case import Case, is_train_step
from jfuzz._results.result import Result
from jfuzz.objectives._base import Objective
from jfuzz.objectives._finite import non_finite, non_finite_grad

# Each try compiles the function again, and each search does so several times.
_MOST_TRIES, _MOST_SEARCHES = 12, 3
_MOST_EDITS = 3  # In one remedy. More would be a rewrite of the function, and not a fix.
_FUEL = np.int32(MOST_ITERATIONS // 100)  # A remedy that loops for longer is no help.
_ROUNDING = 1e-4  # Of the largest output, in float32: what a deep network's sums may lose.
_HALF_ROUNDING = 4  # In units of a narrow dtype's epsilon.

# Searches a function of (arrays, x) from the seeds; None if there is nothing to search.
Searcher = Callable[[Callable[[list[Array], PyTree], PyTree]], Result | None]


class Remedy(NamedTuple):
    text: str
    checked: bool = False


@dataclasses.dataclass
class Clinic:
    """`x` fails at `site`, and `seeds` are ordinary inputs."""

    target: Target
    arrays: list[Array]
    objective: Objective
    site: Site
    x: PyTree
    seeds: PyTree
    search: Searcher

    def remedy(self) -> Remedy:
        self.program, shapes = trace(
            lambda *args: self.target(*args), self.arrays, self.x, merge=False, rules=True
        )
        self.shapes = shapes
        edits = edits_for(self.program, self.site)
        if not edits or self.target.may_write:  # The program lacks the writes.
            return Remedy(self.site.remedy)
        if is_large(self.program) or not any(map(is_faithful, edits)):
            return Remedy(self._in_words(edits[:1]))
        self._tries, self._searches = _MOST_TRIES, _MOST_SEARCHES
        self._usual = self._on_seeds(())
        can_compare = any(np.isfinite(a).any() for a in self._usual if is_inexact(a))
        if not can_compare:
            return Remedy(self._in_words(edits[:1]))
        if not self._fails(Target.of(self._function(()), self.arrays, False), self.objective):
            return Remedy(self.site.remedy)  # The function has been edited since.
        for cure in self._cures((), self.site):
            if self._searches == 0:
                break
            self._searches -= 1
            if (holds := self._holds(cure)) is not False:
                text = self._in_words(cure)
                facts = (e[0].note for e in edits if e[0].sentence and e[0].note not in text)
                return Remedy("\n".join([text, *facts]), bool(holds))
        return Remedy("")  # What is usually done was tried, and did not work.

    def _in_words(self, edits: Sequence[Edit]) -> str:
        return "\n".join(in_words(edit[0], self.site.file) for edit in edits)

    def _function(self, edits: Sequence[Edit]) -> Callable[[list[Array], PyTree], PyTree]:
        def remedied(arrays: list[Array], x: PyTree) -> PyTree:
            outputs, _ = run_with(self.program, edits, jax.tree.leaves((arrays, x)))
            return jax.tree.unflatten(jax.tree.structure(self.shapes), outputs)

        return remedied

    def _cures(self, made: tuple[Edit, ...], site: Site) -> Iterator[tuple[Edit, ...]]:
        """Edits after which `x` passes, and the seeds give what they gave."""
        taken = {place_of(edit[0].root) for edit in made}
        edits = [e for e in edits_for(self.program, site) if place_of(e[0].root) not in taken]
        for more in _alone_and_together([*filter(is_faithful, edits)]):
            if self._tries == 0:
                return
            self._tries -= 1
            if not self._keeps_seeds((*made, *more)):
                continue
            if (left := self._fault((*made, *more))) is None:
                yield *made, *more
            elif left.identity != site.identity and len(made) + len(more) < _MOST_EDITS:
                yield from self._cures((*made, *more), left)

    def _on_seeds(self, edits: Sequence[Edit]) -> list[np.ndarray]:
        """Empty if a loop doesn't end, on a seed or on `x`: a rewrite can make one endless."""

        def guarded(*args: PyTree) -> tuple[list[Array], Array]:
            outputs, fuel = run_with(self.program, edits, jax.tree.leaves(args), _FUEL)
            return [a for a in outputs if not is_key(a)], fuel > 0

        run, count = compiling.jit(guarded, compiling.BRISK), examples.count(self.seeds)
        inputs = [*(take(self.seeds, n) for n in range(count)), jax.device_get(self.x)]
        rows, ended = zip(*(run(self.arrays, x) for x in inputs))
        return [np.stack(leaves) for leaves in zip(*rows[:-1])] if all(ended) else []

    def _keeps_seeds(self, edits: Sequence[Edit]) -> bool:
        now = self._on_seeds(edits)
        dtypes = [edit[0].root.outputs[0].aval.dtype for edit in edits]
        close = np.all([_is_close(a, b, dtypes) for a, b in zip(self._usual, now)], axis=0)
        # Where an exact rewrite differs, that is the rounding of the formula that it replaces.
        needed = 0.5 if all(edit[0].is_exact for edit in edits) else 1
        return bool(now) and bool(np.mean(close) >= needed)

    def _fault(self, edits: Sequence[Edit]) -> Site | None:
        """Where the value or the gradient of `x` is still not finite."""
        target = Target.of(self._function(edits), self.arrays, False)
        for objective in self._objectives():
            if self._fails(target, objective):
                return objective.locate(Case(target, self.arrays, self.x)) or self.site
        return None

    def _fails(self, target: Target, objective: Objective) -> bool:
        observe = functools.partial(objective.must_be_finite, target)
        try:
            values = compiling.jit(observe)(self.arrays, self.x)
        except InputError:  # It has no gradient, as with a `while` loop or only integer inputs.
            return False
        return any(not np.isfinite(a).all() for a in jax.tree.leaves(values) if is_inexact(a))

    def _objectives(self) -> list[Objective]:
        if self.objective.observes(self.target):
            return [non_finite(), self.objective]
        return [non_finite(), *[non_finite_grad()] * (not is_train_step(self.program))]

    def _holds(self, edits: Sequence[Edit]) -> bool | None:
        """Whether a new search leaves the site and the changed lines alone; None without one."""
        if (result := self.search(self._function(edits))) is None:
            return None
        lines = {(self.site.file, self.site.line), *(e[0].root.origin.location for e in edits)}
        return all(f.site and (f.site.file, f.site.line) not in lines for f in result.findings)


def _alone_and_together(edits: list[Edit]) -> Iterator[tuple[Edit, ...]]:
    """A line may need several, as both logarithms of a cross-entropy do."""
    by_place = collections.defaultdict(list)
    for edit in edits:
        by_place[place_of(edit[0].root)].append(edit)
    names = collections.Counter(name for name, _ in by_place)
    twins = [some for (name, _), some in by_place.items() if 1 < names[name] <= _MOST_EDITS]
    together = [*zip(*twins)]
    exact = [some for some in together if all(edit[0].is_exact for edit in some)]
    yield from exact
    yield from ((edit,) for edit in edits)
    yield from (some for some in together if some not in exact)


def _is_close(usual: np.ndarray, now: np.ndarray, dtypes: list[np.dtype]) -> np.ndarray:
    """For each seed. What wasn't finite before may change."""
    if not is_inexact(usual):
        return (usual == now).reshape(len(now), -1).all(1)
    rounding = max(
        _ROUNDING, *(_HALF_ROUNDING * float(jnp.finfo(d).eps) for d in (usual.dtype, *dtypes))
    )
    usual, now = (a.astype(np.complex128).reshape(len(a), -1) for a in (usual, now))
    known = np.isfinite(usual)
    scales = np.abs(usual).max(1, where=known, initial=0, keepdims=True)
    return (np.abs(now - usual) <= rounding * (scales + np.median(scales))).all(1, where=known)

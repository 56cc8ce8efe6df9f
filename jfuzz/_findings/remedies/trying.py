"""Writes the proposals for a finding into the user's function, until one passes every check."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core import compiling
from jfuzz._core.types import Array, InputError, PyTree, Site, is_inexact, is_key
from jfuzz._core.values import widened
from jfuzz._findings.remedies.proposing import proposals
from jfuzz._findings.remedies.source import Edit, Source, start_of, written
from jfuzz._findings.remedies.truth import Exact, Truth
from jfuzz._frontends.target import Target, arrays_of
from jfuzz._jaxpr.analyses.constants import restore_vanished
from jfuzz._jaxpr.analyses.differences import Gaps, Sides, distance
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._jaxpr.running.evaluator import MOST_ITERATIONS, evaluate
from jfuzz._jaxpr.running.tape import is_large
from jfuzz._locate.case import Case, is_train_step
from jfuzz._locate.errors import error_behind_wrong_result
from jfuzz._locate.non_finite import is_bad_anywhere, non_finite_site
from jfuzz._results.result import Finding
from jfuzz.domains._space import NothingMoves
from jfuzz.objectives._base import Objective
from jfuzz.objectives._differentiating import of_chosen, refusing_undifferentiable
from jfuzz.objectives._finite import non_finite, non_finite_grad

Edits = tuple[Edit, ...]
Call = tuple[list[Array], PyTree]  # The arrays of the params, and an example.
Outputs = list[np.ndarray]  # The function's own, and then its gradients.

# Each try compiles the function again, and each search does so several times.
_MOST_TRIES, _MOST_SEARCHES = 16, 4
_MOST_EDITS = 3  # In one remedy. More would be a rewrite of the function, and not a fix.
_MOST_JUDGED = 6  # Other inputs that are held against the truth, which is slow to work out.
_FUEL = np.int32(MOST_ITERATIONS // 100)  # A remedy that loops for longer is no help.
_NEIGHBOURS, _SAFETY = 2, 4  # A result may be off by so many times what its neighbours' are.
_LEAST_GAP = 1e-7  # Of an output. Float64 loses less than that when it adds 1 to a tail.
_NARROWED = 8  # How many times a cure must cut a loss of precision.
_ORDINARY_ULPS = 16  # An error that isn't worth a fix.
# What a proposal raises if it rests on a wrong guess about a name, a shape or a type.
_WRONG_GUESS = TypeError, ValueError, IndexError, AttributeError, NameError

_NO_SLOPE = "The function has no slope at this input, so its gradient still isn't finite."


class Remedy(NamedTuple):
    text: str
    checked: bool = False
    has_code: bool = False


class Inputs(NamedTuple):
    """What a fix is tried on, besides the input that fails."""

    seeds: list[Call]
    others: list[Call]  # From all over the domain.
    search: Callable[[list[Objective]], Sequence[Finding]]


class _Point:
    """One input, and what is known of the function there."""

    def __init__(self, trial: Trial, arrays: list[Array], x: PyTree) -> None:
        self.trial, self.arrays, self.x = trial, arrays, x
        self.args = jax.tree.leaves((arrays, x))

    @functools.cached_property
    def before(self) -> Outputs | None:
        return self.trial.original.run(self.args)

    @functools.cached_property
    def exact(self) -> Exact:
        return self.trial.truth.at(self.args)

    @functools.cached_property
    def is_singular(self) -> bool:
        return self.exact.is_sure and is_bad_anywhere(self.exact.outputs)

    @functools.cached_property
    def truth(self) -> Outputs:
        """NaN where there is none, or none that the dtype can hold."""
        found, count = self.exact.outputs, self.trial.n_values
        if self.is_singular:
            limits = self.trial.truth.limits(self.args)
            found = [np.where(np.isfinite(a), a, limit) for a, limit in zip(found, limits)]
        found = [np.where(abs(a) <= most, a, np.nan) for a, most in zip(found, self.trial.largest)]
        if is_bad_anywhere(found[:count]):  # What has no value has no slope.
            found[count:] = [np.full(a.shape, np.nan) for a in found[count:]]
        return found

    @functools.cached_property
    def spreads(self) -> Outputs:
        """How far the truth moves when the input changes in its last bits."""
        rng, trial = np.random.default_rng(0), self.trial

        def nudged(a: Array) -> Array:
            shares = 1 - 4 * trial.eps * rng.random(a.shape)
            return (np.asarray(a) * shares).astype(a.dtype) if is_inexact(a) else a

        fixed, free = self.args[: trial.n_fixed], self.args[trial.n_fixed :]
        near = (trial.truth.at([*fixed, *map(nudged, free)]).outputs for _ in range(_NEIGHBOURS))
        gaps = (abs(np.stack(some) - a) for a, *some in zip(self.truth, *near))
        return [np.nan_to_num(gap, posinf=0).max(0) for gap in gaps]

    def is_contradicted_by(self, outputs: Outputs) -> bool:
        """Whether one of these finite numbers isn't the true one."""
        for n, (a, true) in enumerate(zip(outputs, self.truth)):
            steepest = np.nan_to_num(abs(true)).max(initial=0) if n >= self.trial.n_values else 0
            gap, allowed = self.trial.gap(a, true, self.trial.scales[n] + steepest)
            if (gap > allowed).any() and (gap > allowed + _SAFETY * self.spreads[n]).any():
                return True
        return False

    def is_lost_in(self, outputs: Outputs) -> bool:
        """Whether one of these isn't finite, though the true one is."""
        return any((~np.isfinite(a) & np.isfinite(b)).any() for a, b in zip(outputs, self.truth))


class _Version:
    """The function with some edits, and its gradients."""

    def __init__(self, trial: Trial, edits: Edits) -> None:
        self.trial, self.edits = trial, edits
        self.has_guard = any(edit.is_guard for edit in edits)
        self.program, self.shapes = trace(self.observed, trial.arrays, trial.x, merge=False)
        self._run = compiling.jit(lambda a: evaluate(self.program, a, _FUEL)[:2], compiling.HASTY)

    def observed(self, arrays: list[Array], x: PyTree) -> list[Array]:
        with written(self.edits):
            return self.trial.observed(arrays, x)

    def run(self, args: list[Array]) -> Outputs | None:
        """None if a loop doesn't end."""
        outputs, fuel = self._run(args)
        return widened(outputs) if fuel > 0 else None

    @functools.cached_property
    def _compare(self) -> Callable[..., Gaps]:
        trial = self.trial
        sides = Sides(self.observed, trial.original.observed, trial.arrays, trial.x, has_kinks=True)
        return compiling.jit(sides.gaps, compiling.HASTY)

    def differs_at(self, point: _Point) -> bool:
        """From the original, as `jfuzz.compare` judges, where the original is finite."""
        trial = self.trial
        if not point.before or is_bad_anywhere(point.before[: trial.n_values]):
            return False
        as_run = (version._run(point.args)[0] for version in (self, trial.original))
        gaps = jax.device_get(self._compare(point.args, *as_run))
        for n, usual in enumerate(trial.usual):
            least = _LEAST_GAP * trial.scales[n]
            logic = (gaps.logic_excess[n] > 1) & (gaps.logic[n] > least)
            ordinary = max(trial.eps**0.5 * usual, least)
            rounding = (gaps.rounding_excess[n] > 1) & (gaps.rounding[n] > ordinary)
            if np.any((logic | rounding) & np.isfinite(point.before[n])):
                return True
        return False


class _Attempt(NamedTuple):
    edits: Edits
    points: tuple[_Point, ...]  # The inputs that have failed so far.
    fault: tuple[Site, _Point]  # What the last edit is for.


class Trial:
    """The search for the remedy of one finding. `inputs` are only made if they are needed."""

    def __init__(
        self,
        target: Target,
        arrays: list[Array],
        objective: Objective,
        finding: Finding,
        inputs: Callable[[], Inputs],
    ) -> None:
        assert finding.site
        self.target, self.arrays, self.objective = target, arrays, objective
        self.site, self.x, self.expected = finding.site, finding.input, finding.expected
        self.inputs, self.source = functools.cache(inputs), functools.cache(Source)
        self.output = finding.output  # As `jax.jit` rounds it, which may be what makes it wrong.
        self.failing = _Point(self, arrays, finding.input)
        self.n_fixed = len(arrays) if finding.params is None else 0  # Leaves that no search moves.
        self.program, shapes = trace(self._values, arrays, self.x, merge=False)
        self.n_values = len(shapes)
        floats = [v.aval for n in self.program.walk() for v in n.outputs if is_inexact(v.aval)]
        self.eps = max((float(jnp.finfo(a.dtype).eps) for a in floats), default=0.0)

    def remedy(self) -> Remedy:
        """Without a fix, it says what the evidence shows of the fault, if anything."""
        if is_large(self.program):  # Each check would compile it again, as a report waits.
            return self._unchecked()
        first = proposals(self.program, self.site, self.source)
        if not (self._fails(()) if self.objective.seeks_non_finite else first):
            return Remedy("")  # The function has been edited since, or the table has nothing.
        try:
            return self._fix(first) or Remedy(self._diagnosis())
        except NothingMoves:  # There are no other inputs to check it on.
            return self._unchecked()

    def _unchecked(self) -> Remedy:
        sure = proposals(self.program, self.site, self.source, only_sure=True)
        text = next((self._in_words((edit,)) for edit in sure if self._version((edit,))), "")
        return Remedy(text, has_code=bool(text))

    def _fix(self, first: list[Edit]) -> Remedy | None:
        """Exact edits come before guards. One that has cured an input is built on at once."""
        first, fault = self._allowed(first, self.site, self.failing), (self.site, self.failing)
        starts = dict.fromkeys([_all_on_one_line(first), *((edit,) for edit in first)])
        waiting = [_Attempt(edits, (self.failing,), fault) for edits in starts if edits]
        searches = _MOST_SEARCHES
        for _ in range(_MOST_TRIES):
            if not waiting:
                break
            waiting.sort(key=lambda a: (sum(edit.is_guard for edit in a.edits), -len(a.points)))
            edits, points, fault = waiting.pop(0)
            if not ((version := self._version(edits)) and self._keeps_seeds(version)):
                continue
            if not (left := self._fault_at(version, points)):
                if not (searches and self._is_cure(version) and self._is_true(version, points)):
                    continue
                searches -= 1
                if not (left := self._fault_elsewhere(version)):
                    if self._holds_elsewhere(version):
                        text = self._in_words(edits, self._remark(version))
                        return Remedy(text, checked=True, has_code=True)
                    continue
            site, point = left
            if not site or len(edits) >= _MOST_EDITS:
                continue
            # Guards may be needed in pairs, but an exact edit that changes nothing is dropped.
            if edits[-1].is_guard or (site.identity, point) != (fault[0].identity, fault[1]):
                more = self._allowed(proposals(self.program, site, self.source), site, point)
                known = tuple(dict.fromkeys((*points, point)))
                free = (edit for edit in more if not any(map(edit.overlaps, edits)))
                waiting += [_Attempt((*edits, edit), known, (site, point)) for edit in free]
        return None

    def _allowed(self, edits: list[Edit], site: Site, point: _Point) -> list[Edit]:
        """A guard is never for a fault that more range or precision would cure."""
        is_singular = point.is_singular and (site.file, site.line) in point.exact.failing_lines
        may_guard = is_singular and self.objective.seeks_non_finite
        return [edit for edit in edits if may_guard or not edit.is_guard]

    # What is compared.

    def _values(self, arrays: list[Array], x: PyTree) -> list[Array]:
        return [a for a in jax.tree.leaves(self.target.effects(arrays, x)) if not is_key(a)]

    def _with_slopes(self, arrays: list[Array], x: PyTree) -> list[Array]:
        """Uneven cotangents show what a sum would hide."""

        def weighted(*args: PyTree) -> tuple[Array, list[Array]]:
            rng, values = np.random.default_rng(0), self._values(*args)
            terms = (
                (a.real * (rng.integers(4, 16, a.shape) / 8).astype(a.real.dtype)).sum()
                for a in filter(is_inexact, values)
            )
            return sum(terms, 0.0), values

        leaves = jax.tree.leaves((arrays, x))
        chosen = [*map(is_inexact, leaves)]
        with refusing_undifferentiable("A fix's gradient"):
            gradient = jax.grad(of_chosen(weighted, (arrays, x), chosen), has_aux=True)
            slopes, values = gradient([*itertools.compress(leaves, chosen)])
        return [*values, *slopes]

    @functools.cached_property
    def observed(self) -> Callable[[list[Array], PyTree], list[Array]]:
        try:
            jax.eval_shape(lambda *args: self._with_slopes(*args), self.arrays, self.x)
        except InputError:  # It has no gradient, as with a `while` loop.
            return self._values
        return self._values if is_train_step(self.program) else self._with_slopes

    @functools.cached_property
    def original(self) -> _Version:
        return _Version(self, ())

    @functools.cached_property
    def truth(self) -> Truth:
        restore_vanished(self.original.program, self.original.observed, (self.arrays, self.x))
        return Truth(self.original.program, self.n_fixed)

    @functools.cached_property
    def largest(self) -> list[float]:
        shapes = self.original.shapes
        return [float(jnp.finfo(a.dtype).max) if is_inexact(a) else np.inf for a in shapes]

    @functools.cached_property
    def seeds(self) -> list[_Point]:
        return [_Point(self, *call) for call in self.inputs().seeds]

    @functools.cached_property
    def points(self) -> list[_Point]:
        return [*self.seeds, *(_Point(self, *call) for call in self.inputs().others)]

    @functools.cached_property
    def usual(self) -> np.ndarray:
        """The size of each output on the seeds, up to 1. A change far below it doesn't count."""
        return np.median([_sizes(p.before) for p in (*self.seeds, self.failing) if p.before], 0)

    @functools.cached_property
    def scales(self) -> np.ndarray:
        """The same over the domain. A trained model's loss is tiny, but has the usual errors."""
        known = [self.failing.truth, *(p.before for p in self.points if p.before)]
        return np.max([*map(_sizes, known)], 0)

    def gap(self, a: np.ndarray, wanted: np.ndarray, scale: float) -> tuple[np.ndarray, np.ndarray]:
        """Where both are finite; and an allowance of half the digits."""
        is_known = np.isfinite(a) & np.isfinite(wanted)
        size = np.where(is_known, abs(wanted), 0) + scale
        return np.where(is_known, abs(a - wanted), 0), self.eps**0.5 * size

    # The checks, from the cheapest to the dearest.

    def _version(self, edits: Edits) -> _Version | None:
        """None unless it traces, and has the shapes and dtypes that the original has."""
        shapes = self.original.shapes
        try:
            version = _Version(self, edits)
        except _WRONG_GUESS:
            return None
        pairs = zip(version.shapes, shapes, strict=True)
        return version if all((a.shape, a.dtype) == (b.shape, b.dtype) for a, b in pairs) else None

    def _keeps_seeds(self, version: _Version) -> bool:
        """A guard may change some values, but not theirs."""
        for seed in self.seeds if version.has_guard else ():
            if not (outputs := version.run(seed.args)):
                return False
            gaps = map(self.gap, outputs[: self.n_values], seed.before or [], self.usual)
            if any((gap > allowed).any() for gap, allowed in gaps):
                return False
        return True

    def _is_true(self, version: _Version, points: Iterable[_Point]) -> bool:
        runs = ((point, version.run(point.args)) for point in points)
        return all(now and not point.is_contradicted_by(now) for point, now in runs)

    def _fault_at(
        self, version: _Version, points: Sequence[_Point]
    ) -> tuple[Site | None, _Point] | None:
        """Where a number is still lost on one of the inputs that failed."""
        for point in points:
            outputs = version.run(point.args) or []
            if self._is_unfinished(version, point, outputs) or (
                point is self.failing and self._fails(version.edits)
            ):
                values = outputs[: self.n_values]
                is_gradient = not is_bad_anywhere(values)
                fn, bad = (self.observed, outputs) if is_gradient else (self._values, values)
                with written(version.edits):
                    case = Case(self.target, point.arrays, point.x)
                    return non_finite_site(case, fn, bad, is_gradient), point
        return None

    def _is_unfinished(self, version: _Version, point: _Point, outputs: Outputs) -> bool:
        """An exact fix leaves a real singularity as it is, and a guard must not."""
        is_left = version.has_guard and point.is_singular
        return is_bad_anywhere(outputs) and (is_left or point.is_lost_in(outputs))

    def _fails(self, edits: Edits) -> bool:
        """As the finding did: alone under `jax.jit`, which fuses and so rounds in its own way."""
        if not self.objective.seeks_non_finite:
            return False
        with written(edits):
            observe = functools.partial(self.objective.must_be_finite, self.target)
            program, _ = trace(observe, self.arrays, self.x)
        run = compiling.jit(lambda args: evaluate(program, args, _FUEL).outputs)
        return is_bad_anywhere(run(self.failing.args))

    def _is_cure(self, version: _Version) -> bool:
        return self.objective.seeks_non_finite or bool(self._gain(version))

    def _gain(self, version: _Version) -> str:
        """Says how far a loss of precision falls, if that is far enough."""
        expected, output = (
            widened([a for a in jax.tree.leaves(tree) if not is_key(a)])
            for tree in (self.expected, self.output)
        )
        sizes = [np.nan_to_num(abs(a), posinf=0) for a in expected]
        largest = max(a.max(initial=0) for a in sizes)
        for name, is_relative in (("error", False), ("relative error", True)):
            before, after = (
                max(
                    (distance(a, b) / np.where(is_relative & (size > 0), size, 1)).max(initial=0)
                    for a, b, size in zip(outputs or [], expected, sizes)
                )
                for outputs in (output, version.run(self.failing.args))
            )
            ordinary = _ORDINARY_ULPS * self.eps * (1 if is_relative else largest)
            if before > ordinary and after < before / _NARROWED:
                return f"The largest {name} falls from {before:.3g} to {after:.3g}."
        return ""

    def _holds_elsewhere(self, version: _Version) -> bool:
        """It is the original where that is sound, and is true where that isn't."""
        unsound = [p for p in self.points if is_bad_anywhere(p.before)]
        spread = unsound[:: len(unsound) // _MOST_JUDGED + 1]
        if not self._is_true(version, (p for p in spread if p.exact.is_sure and not p.is_singular)):
            return False
        if version.has_guard:  # It is another function, and its note says where.
            return True
        if not self._holds_on_longer_axes(version):
            return False
        # Where `compare` tells the two apart, the original may be wrong even in float64.
        for point in itertools.islice(filter(version.differs_at, self.points), _MOST_JUDGED):
            outputs = version.run(point.args)
            if not outputs or point.is_contradicted_by(outputs) or point.is_lost_in(outputs):
                return False
            if not point.is_contradicted_by(point.before or []):
                return False
        return True

    def _holds_on_longer_axes(self, version: _Version) -> bool:
        """Along an axis of 1, a sum over the wrong axis gives the right result."""
        if not any(1 in a.shape for a in filter(is_inexact, jax.tree.leaves(self.x))):
            return True

        def longer(*rows: Array) -> Array:
            shape = [2 if n == 1 else n for n in rows[0].shape]
            return rows[0] if is_key(rows[0]) else np.resize(np.stack(rows), shape)

        arrays = self.seeds[0].arrays
        x = jax.tree.map(longer, *(point.x for point in self.points))
        try:
            original = trace(self._values, arrays, x, merge=False)[0]
        except (*_WRONG_GUESS, AssertionError):  # The function takes only that length.
            return True
        try:
            with written(version.edits):
                fixed = trace(lambda *args: self._values(*args), arrays, x)[0]
        except _WRONG_GUESS:
            return False
        args = jax.tree.leaves((arrays, x))
        outputs = compiling.jit(lambda a: evaluate(fixed, a, _FUEL).outputs, compiling.HASTY)(args)
        truth = Truth(original, len(arrays)).at(args).outputs
        return all(
            a.shape == true.shape and not np.greater(*self.gap(a, true, scale)).any()
            for a, true, scale in zip(widened(outputs), truth, self.scales)
        )

    def _fault_elsewhere(self, version: _Version) -> tuple[Site | None, _Point] | None:
        """What a new search finds on the site's line or on an edited one."""
        lines = {(edit.source.file, edit.old.lineno) for edit in version.edits}
        lines.add((self.site.file, self.site.line))
        has_slopes = len(version.shapes) > self.n_values
        objectives = [non_finite(), *[non_finite_grad(wrt="input params")] * has_slopes]
        with written(version.edits):
            findings = self.inputs().search(objectives)
        for found in findings:
            arrays = self.arrays if found.params is None else arrays_of(found.params)
            site, point = found.site, _Point(self, arrays, found.input)
            if not site or (site.file, site.line) in lines:
                outputs = version.run(point.args)
                if not outputs or self._is_unfinished(version, point, outputs):
                    return site, point
        return None

    # What is said.

    def _in_words(self, edits: Edits, remark: str = "") -> str:
        in_order = sorted(edits, key=lambda edit: start_of(edit.old))
        lines = [edit.in_words(self.site.file) for edit in in_order]
        lines += dict.fromkeys(edit.note for edit in in_order)
        if any(edit.source.lacks_jax(edit.new) for edit in edits):
            lines.append("Add `import jax` to the file.")
        return "\n".join(filter(None, [*lines, remark]))

    def _remark(self, version: _Version) -> str:
        if not self.objective.seeks_non_finite:
            return self._gain(version)
        return _NO_SLOPE if is_bad_anywhere(version.run(self.failing.args)) else ""

    def _diagnosis(self) -> str:
        point = self.failing
        if not (self.objective.seeks_non_finite and point.before):
            return ""
        of_values = is_bad_anywhere(point.before[: self.n_values]) or not self.site.backward
        what, end = ("result", self.n_values) if of_values else ("gradient", None)
        if point.is_singular and is_bad_anywhere(point.exact.outputs[:end]):
            return "Exact arithmetic fails here too."
        if not is_bad_anywhere(point.truth[:end]):
            return f"The true {what} is finite here, so the fault is one of range or rounding."
        if not is_bad_anywhere(point.exact.outputs[:end]):
            return f"The true {what} is too large for its dtype here."
        if error := error_behind_wrong_result(Case(self.target, self.arrays, self.x)):
            return f"At {error.file}:{error.line}, {error.chain[0].result}."
        return ""


def _sizes(outputs: Outputs) -> list[float]:
    return [min(abs(a[np.isfinite(a)]).max(initial=0), 1) for a in outputs]


def _all_on_one_line(edits: list[Edit]) -> Edits:
    """The best exact one and its like, as both logarithms of a cross-entropy have one fault."""
    chosen: list[Edit] = []
    for edit in edits:
        is_beside = edit.old.lineno == edits[0].old.lineno and not any(map(edit.overlaps, chosen))
        chosen += [edit] if is_beside and not edit.note else []
    return tuple(chosen[:_MOST_EDITS])

"""Names the line behind a result that is finite but wrong, if some evidence points to one."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jfuzz._core import values
from jfuzz._core.clock import must_hurry
from jfuzz._core.types import Array, Frame, Operation, PyTree, Site, is_inexact
from jfuzz._core.values import brief, widened
from jfuzz._jaxpr import internals
from jfuzz._jaxpr.analyses.differences import Sides, distance
from jfuzz._jaxpr.primitives.facts import Role, with_role
from jfuzz._jaxpr.program import Node, Program
from jfuzz._jaxpr.reading.annotating import annotated
from jfuzz._jaxpr.running import float64
from jfuzz._jaxpr.running.tape import Recorder, Tape, executed, is_large
from jfuzz._locate.aligning import (
    Index,
    Sampler,
    Visit,
    Walk,
    computed_values,
    counterpart,
    gaps_by_layer,
)
from jfuzz._locate.case import Case, Element, Exact, site_of, wide_if_inexact
from jfuzz._locate.errors import error_behind_wrong_result
from jfuzz._locate.experiments import DECISIONS, Outcome, Runner, cured_site, expression_of
from jfuzz._locate.non_finite import hidden_nan_site, is_bad
from jfuzz._locate.rounding import can_round, rounding_site

_CLOSER, _EXACT = 4, 1000  # How many times a cure narrows the gap to the reference.
_LEAST_MOVE = 0.1  # Without a reference, a cure's least effect, as a share of the input's.
_NARROWED = 2  # How many times float64 must narrow the gap, for that to be rounding.
_LAST_BITS = 1e-6  # A relative error below this is no line's fault, but the tolerance's.
_LEAST_SHARE = 0.3  # Of the error, for a line that amplifies nothing.
_NEIGHBOURS = 8  # On which float64 must cure a loop too, as it cures a chaotic one by luck.
_JITTERS = 1e-3, 1e-7  # Of each element: the first that keeps the gap is taken.
_SAME_NUMBER = 1e-10, 1e-5  # The relative gap between equal quantities: the least and the most.
_MOST_LISTED = 4

_COLLECTIVES = "psum", "pmean", "psum_scatter"
_WHICH_COLLECTIVE = "Check whether the shards need a sum, a mean or neither."


def silent_fault_site(case: Case) -> Site | None:
    """A silent error or a hidden NaN that the seed lacks is the most direct evidence."""
    if site := error_behind_wrong_result(case):
        return site
    if not (site := hidden_nan_site(case)) or (case.passing and hidden_nan_site(case.passing)):
        return None
    evidence = f"A NaN from this line decides the result {case.only_here}."
    return dataclasses.replace(site, evidence=evidence)


def broken_property_site(case: Case, holds: Callable[[list[np.ndarray]], bool]) -> Site | None:
    """`holds` says whether the property does, for the failing input and other outputs."""
    program, own = case.program(opens=True), widened(jax.tree.leaves(case.output))
    if case.passing:
        runner = case.cached(_runner, program, _latest_first(program), False, DECISIONS)
        usual = runner.run(case.passing.args) if runner.changes else None
        wanted = usual and _Property(case.args, own, usual.outputs, holds)
        if wanted and (cured := cured_site(case, runner, wanted)):
            return _with_cause(case.recorder(False), case.record(program), *cured)
    if must_hurry() or not can_round(program):
        return None
    exact = case.cached(Exact, program)
    if not holds(truth := exact(case.args)):
        return None
    if _has_loops(program) and not all(holds(exact(case.nearby(n))) for n in range(_NEIGHBOURS)):
        return None
    element = Element.largest(relative_gaps(own, truth, (0.0, 1.0)))
    if abs(element.of(own) - element.of(truth)) <= _LAST_BITS * abs(element.of(truth)):
        return None
    return rounding_site(case, program, element, element.of(own), _LEAST_SHARE)


class _Property(NamedTuple):
    """What cures a broken property."""

    args: list[Array]
    own: list[np.ndarray]
    usual: list[np.ndarray]  # For the passing input.
    holds: Callable[[list[np.ndarray]], bool]

    def residual(self, outputs: list[np.ndarray]) -> None:
        return None

    def is_exact(self, run: Callable[[list[Array]], Outcome | None], outcome: Outcome) -> bool:
        return False

    def is_cure(self, outputs: list[np.ndarray]) -> bool:
        leaves = zip(outputs, self.own, self.usual)
        is_marked = any(_size(a - b) > _LEAST_MOVE * _size(b - usual) for a, b, usual in leaves)
        return is_marked and self.holds(outputs)


def _size(a: np.ndarray) -> float:
    return float(np.abs(a[np.isfinite(a)]).max(initial=0))


def _has_loops(program: Program) -> bool:
    return program.uses("while") or program.uses("scan")


def _latest_first(program: Program) -> tuple[Node, ...]:
    return tuple(program.walk())[::-1]


def _runner(case: Case, *options: PyTree) -> Runner:
    return Runner(case, *options)


def relative_gaps(
    outputs: Sequence[np.ndarray], others: Sequence[np.ndarray], tolerance: tuple[float, float]
) -> list[np.ndarray]:
    """In units of an absolute and a relative tolerance."""
    (atol, rtol), tiny = tolerance, np.finfo(np.float32).tiny
    sizes = (np.nan_to_num(np.abs(b), nan=0, posinf=0) for b in others)
    return [
        distance(a, b) / np.maximum(atol + rtol * s, tiny)
        for a, b, s in zip(outputs, others, sizes)
    ]


class _Agreement:
    """What cures a disagreement with a reference, whose outputs for any arguments `truth` gives."""

    def __init__(
        self,
        args: list[Array],
        own: list[np.ndarray],
        truth: Callable[[list[Array]], list[np.ndarray]],
        second: list[Array] | None = None,
    ) -> None:
        """An exact cure must also hold for the `second` arguments, on which the two differ too."""
        self.args, self.truth, self.second = args, truth, second
        self.expected = truth(args)
        self.gaps = self._gaps(own, self.expected)
        self.worst = Element.largest(self.gaps)
        self.gap = self.worst.of(self.gaps).real
        # Counts and labels are no sign, since any change may well hit the right one.
        self.has_fractions = any((a != np.round(a)).any() for a in (*own, *self.expected))

    @staticmethod
    def _gaps(outputs: list[np.ndarray], expected: list[np.ndarray]) -> list[np.ndarray]:
        return [np.where(b == b, distance(a, b), 0) for a, b in zip(outputs, expected)]

    def _widest(self, outputs: list[np.ndarray], expected: list[np.ndarray]) -> float:
        return max(gap.max(initial=0) for gap in self._gaps(outputs, expected))

    def residual(self, outputs: list[np.ndarray]) -> float:
        return (self.worst.of(outputs) - self.worst.of(self.expected)).real

    def is_exact(self, run: Callable[[list[Array]], Outcome | None], outcome: Outcome) -> bool:
        size = min(self.gap, _size(self.expected[self.worst.leaf]) or 1)
        least, gaps = size / _EXACT, self._gaps(outcome.outputs, self.expected)
        if not self.has_fractions or self.worst.of(gaps).real > least:
            return False
        if outcome.altered == 1 < outcome.places:  # One decision can cure only its own elements.
            return all((now <= before + least).all() for now, before in zip(gaps, self.gaps))
        if (left := self._widest(outcome.outputs, self.expected)) > least:
            return False
        if not self.second:
            return True
        # A constant can stand in for a value that depends on the input, but only at one input.
        again, allowed = run(self.second), _CLOSER * left + least / _EXACT
        return bool(again and self._widest(again.outputs, self.truth(self.second)) <= allowed)

    def is_cure(self, outputs: list[np.ndarray]) -> bool:
        return self._widest(outputs, self.expected) <= min(self.gap, 1e300) / _CLOSER


class Comparison:
    """A function and its reference, as `fn(arrays, x)`. It is made once for each shape."""

    def __init__(
        self, case: Case, own: Callable[..., PyTree], reference: Callable[..., PyTree]
    ) -> None:
        with annotated(), float64.opened():
            self.sides = Sides(own, reference, case.arrays, case.x)
        self.own, self.reference = self.sides.own.program, self.sides.reference.program
        self.exact_own, self.truth = (case.cached(Exact, p) for p in (self.own, self.reference))
        self.sampler = Sampler([self.own, self.reference])
        self.recorder = Recorder(fused=False, widens=True, summarize=self.sampler)

    def is_logic(
        self,
        case: Case,
        own: list[np.ndarray],
        expected: list[np.ndarray],
        tolerance: tuple[float, float],
    ) -> bool:
        """Whether most of the gap between those outputs is still there in float64."""
        exact = self.exact_own(case.args), self.truth(case.args)
        wide, narrow = (
            max(a.max(initial=0) for a in relative_gaps(*pair, tolerance))
            for pair in (exact, (own, expected))
        )
        if wide < narrow / _NARROWED:  # A chaotic loop agrees by luck.
            nearby = (case.nearby(n) for n in range(_NEIGHBOURS if _has_loops(self.own) else 0))
            gaps = (relative_gaps(self.exact_own(a), self.truth(a), tolerance) for a in nearby)
            return any(a.max(initial=0) >= narrow / _NARROWED for leaves in gaps for a in leaves)
        return True

    def rounding_site(
        self,
        case: Case,
        own: list[np.ndarray],
        expected: list[np.ndarray],
        tolerance: tuple[float, float],
    ) -> Site | None:
        """For a gap that float64 closes. Either side may be the one that rounds badly."""
        if case.passing and not is_large(self.own):  # Rounding may have made a tie.
            runner = case.cached(_runner, self.own, _latest_first(self.own), False, DECISIONS[:1])
            if cured := cured_site(case, runner, _Agreement(case.args, own, lambda args: expected)):
                return _with_cause(case.recorder(False), case.record(self.own), *cured)
        return lost_precision_site(case, [(self.own, own), (self.reference, expected)], tolerance)

    def departure_site(self, case: Case, needs_cure: bool = False) -> Site | None:
        """For a gap that is there in float64 too."""
        args, second = (self._generic(case, key) for key in range(2))
        wanted = _Agreement(args, self.exact_own(args), self.truth, second)
        if not wanted.gap:
            return None
        tape, own, reference, walk = self._aligned(case, args, wanted)
        if not walk.visits:
            return None
        first, last = self._stretch(case, walk)
        # A learning rate could make up for a wrong collective, and would seem to be the cure.
        shards = _of_shards(walk, first)
        suspects = [first] if shards else _by_suspicion(walk.visits, first)
        runner = case.cached(
            _runner, self.own, tuple(dict.fromkeys(v.node for v in suspects)), True
        )
        if cured := cured_site(
            case, runner, wanted, _choosing_among_right_values(walk.visits, first)
        ):
            node, site = cured
            first = next((v for v in walk.visits if v.node is node and v.departs), first)
            if node.origin.called in _COLLECTIVES:
                site = site.replaced(remedy=_WHICH_COLLECTIVE)
            if node.name in with_role(Role.COMPARES) and not case.passing:
                # One test can make up for another.
                earlier = walk.visits[: walk.visits.index(first)]
                site = site.replaced(evidence=site.evidence + _steering(earlier, site))
        elif needs_cure:
            return None
        else:
            node = first.node
            site = _resizing_site(walk, tape, first) or _stretch_site(walk.visits, first, last)
            site = site.replaced(remedy=shards) if shards else site
        if not (site.chain or tape.summaries or must_hurry()):  # With the input as it is shown.
            shown = [*case.arrays, *map(wide_if_inexact, jax.tree.leaves(case.x))]
            tape = self.recorder.record(self.own, shown, case.varies)
            site = _with_cause(self.recorder, tape, node, site)
        other = counterpart(first, own, reference)
        return dataclasses.replace(
            site,
            evidence=" ".join(
                filter(None, [_agreement(walk.visits, first), site.evidence, _in_module(other)])
            ),
            counterpart=Frame(other.file, other.line, other.source)
            if other and other.line
            else None,
            readings=gaps_by_layer(own, reference),
        )

    def _generic(self, case: Case, key: int) -> list[Array]:
        """The arguments with no round numbers in the example, unless the gap needs those."""
        rng, given = np.random.default_rng(key), case.args
        gap = _Agreement(given, self.exact_own(given), self.truth).gap

        def jittered(a: Array, share: float) -> Array:
            a = values.widen(np.asarray(a))
            moves = share * rng.uniform(0.5, 1, a.shape)
            return a * (1 - moves) + np.where(a == 0, moves * (_size(a) or 1), 0)

        for share in _JITTERS:
            leaves = jax.tree.leaves(case.x)
            args = [*case.arrays, *(jittered(a, share) if is_inexact(a) else a for a in leaves)]
            outputs = self.exact_own(args)
            is_sound = sum(map(is_bad, outputs)) <= sum(map(is_bad, self.exact_own(given)))
            if is_sound and _Agreement(args, outputs, self.truth).gap >= gap / _EXACT:
                return args
        return [*case.arrays, *map(wide_if_inexact, jax.tree.leaves(case.x))]

    def _aligned(
        self, case: Case, args: list[Array], wanted: _Agreement
    ) -> tuple[Tape, Index, Index, Walk]:
        sides = self.sides.own, self.sides.reference
        rounding = max(
            (eps for side in sides for eps in side.rounded_constants.values()), default=0
        )
        share = wanted.gap / (_size(wanted.expected[wanted.worst.leaf]) or 1)
        tolerance = float(np.clip(min(4 * rounding, share / _EXACT), *_SAME_NUMBER))
        tapes = [self.recorder.record(side.program, args, case.varies) for side in sides]
        own, reference = (
            Index(computed_values(self.recorder, self.sampler, t), tolerance) for t in tapes
        )
        # The differing output that is computed first, as a gradient may only follow from a loss.
        sizes = [np.nan_to_num(np.abs(a), posinf=0) for a in wanted.expected]
        floors = [max(tolerance * _EXACT * np.median(a) if a.size else 0, 0) for a in sizes]
        differ = [n for n, gap in enumerate(wanted.gaps) if gap.max(initial=0) > floors[n]]
        order = {value: n for n, node in enumerate(self.own.nodes) for value in node.outputs}
        leaf = min(differ or [wanted.worst.leaf], key=lambda n: order.get(self.own.outputs[n], 0))
        gaps = wanted.gaps[leaf]
        wrong = [gaps >= gaps.max() / _EXACT if n == leaf else None for n in range(len(sizes))]
        walk = Walk(self.recorder, self.sampler, reference).back_from(tapes[0], wrong)
        return tapes[0], own, reference, walk

    def _stretch(self, case: Case, walk: Walk) -> tuple[Visit, Visit | None]:
        """The first value after which nothing is the reference's, and the first that should be.

        A value should be the reference's if it is on a passing input, or in another layer.
        """
        departing = [v for v in walk.visits if v.departs]
        departing = [v for v in departing if not v.rejoins] or departing
        # A running maximum or sum is the reference's only in its last step.
        latest = {visit.node: visit for visit in walk.visits}
        departing = [v for v in departing if not latest[v.node].agrees] or departing
        if not departing:  # Every number is right, so one was put in the wrong place.
            placing = [v for v in walk.visits if v.node.name != "convert_element_type"]
            last = (placing or walk.visits)[-1].node
            return next(visit for visit in walk.visits if visit.node is last), None
        if case.passing and not must_hurry():
            args = [*case.arrays, *map(wide_if_inexact, jax.tree.leaves(case.passing.x))]
            tapes = [self.recorder.record(p, args, case.varies) for p in (self.own, self.reference)]
            index = Index(
                computed_values(self.recorder, self.sampler, tapes[1]), walk.reference.tolerance
            )
            usual = Walk(self.recorder, self.sampler, index).back_from(tapes[0], []).matched
            if sharp := [v for v in departing if (v.node, v.tape.iteration) in usual]:
                return departing[0], sharp[0]
        elsewhere = {expression_of(node) for node, _ in walk.matched}
        return departing[0], next(
            (v for v in departing if expression_of(v.node) in elsewhere), None
        )


def _of_shards(walk: Walk, first: Visit) -> str:
    """Advice, if all was well until parts that add up to the reference's were put together."""
    before = [v for v in walk.visits[: walk.visits.index(first)] if v.agrees or v.departs]
    is_on_shards = first.departs and first.node.origin.is_under(internals.SHARD_MAP)
    if not (is_on_shards and before and before[-1].node in walk.in_parts):
        return ""
    if first.node.origin.called in _COLLECTIVES:
        return f"Each shard has its right part here. {_WHICH_COLLECTIVE}"
    return (
        "This takes parts that only together are the reference's. A psum or pmean may be missing "
        "before it."
    )


def _by_suspicion(visits: list[Visit], first: Visit) -> list[Visit]:
    """From the departure on, with the choices and the last agreeing values just before it."""
    at = visits.index(first)
    ranked = sorted(
        range(len(visits)),
        key=lambda n: (visits[n].rejoins and visits[n].departs, abs(n - at + 0.25)),
    )
    return [visits[n] for n in ranked]


def _choosing_among_right_values(visits: list[Visit], first: Visit) -> list[Node]:
    """The comparisons behind the choices that are made before the `first` departure."""
    sound = visits[: visits.index(first) + 1]
    end = max((n for n, visit in enumerate(sound) if visit.node.name == "select_n"), default=0)
    return [visit.node for visit in sound[:end] if visit.node.name in with_role(Role.COMPARES)]


def _resizing(visit: Visit) -> str:
    """Says so if it adds elements that the wrong ones come from, or leaves some unread."""
    node, tape = visit.node, visit.tape
    if node.name in ("pad", "concatenate"):
        fillers = [node.inputs[n] for n in visit.sources if node.inputs[n] not in tape.live]
        if fillers and is_inexact(fillers[0].aval):
            return (
                f"this pads with {brief(np.ravel(tape[fillers[0]])[0])}, which reaches the result"
            )
    if (
        node.name == "slice"
        and sum(node.inputs[0] in other.inputs for other in tape.program.nodes) == 1
    ):
        operand = node.inputs[0]
        sizes = zip(node.outputs[0].aval.shape, operand.aval.shape)
        for axis, (kept, whole) in enumerate(sizes):
            if whole / 2 < kept < whole and is_inexact(operand.aval) and operand in tape.varying:
                return f"this reads {kept} of {whole} along axis {axis}, and nothing reads the rest"
    return ""


def _resizing_site(walk: Walk, tape: Tape, first: Visit) -> Site | None:
    """For such an operation just before the departure, if single wrong elements lead to it too."""
    before = reversed(walk.visits[: walk.visits.index(first)])
    if not (
        resized := next(
            filter(_resizing, itertools.takewhile(lambda v: not v.agrees, before)), None
        )
    ):
        return None
    for alone in walk.of_single_elements(tape):
        if not any(visit.node is resized.node and _resizing(visit) for visit in alone.visits):
            return None
    evidence = f"From it comes a value that isn't the reference's, on line {first.site.line}."
    return site_of(
        resized.node, _resizing(resized), "", iteration=resized.tape.iteration, evidence=evidence
    )


def _stretch_site(visits: list[Visit], first: Visit, last: Visit | None) -> Site:
    start, end = visits.index(first), visits.index(last or first)
    places = dict.fromkeys(v.node.origin.location for v in visits[start : end + 1] if v.departs)
    places.pop(first.node.origin.location, None)
    later = [f"{line}" if file == first.site.file else f"{file}:{line}" for file, line in places]
    if not first.departs:
        evidence = (
            "No step up to this one makes a number that tells the two apart. So this line may "
            "choose or place the wrong ones. Or the fault is before it."
        )
    elif last is None:
        evidence = (
            "From this line on they never agree again, so the fault is here or further on, or it "
            "is a step that is missing just before."
        )
    elif later:
        listed = ", ".join(later[:_MOST_LISTED]) + (", ..." if len(later) > _MOST_LISTED else "")
        evidence = (
            f"They part somewhere in a stretch that begins here and goes on to line {listed}."
        )
    else:
        evidence = "This is the first value that should be the reference's and isn't."
    evidence += _steering(visits[:start], first.site)
    if first.node.origin.in_kernel and not any(v.agrees for v in visits[:start]):
        evidence += " Or the fault is in an index map, which chooses the blocks that it reads."
    return first.site.replaced(evidence=evidence)


def _is_branch(node: Node) -> bool:
    return node.name in with_role(Role.COMPARES) and not node.outputs[0].aval.shape


def _steering(earlier: list[Visit], site: Site) -> str:
    """A remark on the other lines whose tests led the run to `site`, the latest first."""
    places = dict.fromkeys(v.node.origin.location for v in reversed(earlier) if _is_branch(v.node))
    lines = [str(line) for file, line in places if file == site.file and line != site.line]
    listed = ", ".join(lines[:_MOST_LISTED])
    return f" Or the fault is in what steers the run there, as on line {listed}." if lines else ""


def _agreement(visits: list[Visit], first: Visit) -> str:
    agreeing = [v for v in visits[: visits.index(first)] if v.agrees]
    if not agreeing:
        return ""
    site = agreeing[-1].site
    where = f"line {site.line}" if site.file == first.site.file else f"{site.file}:{site.line}"
    inside = f" in {site.module_path}" if site.module_path else ""
    return f"The two agree up to {site.primitive} on {where}{inside}."


def _in_module(counterpart: Site | None) -> str:
    if counterpart and (path := counterpart.module_path):
        return f"There the reference runs {counterpart.primitive} in {path}."
    return ""


def _with_cause(recorder: Recorder, tape: Tape, node: Node, site: Site) -> Site:
    """With the operation and its values."""
    found = executed(recorder, tape, lambda other: other is node)
    tape = next((body for body, _ in found if body.iteration == site.iteration), tape)
    if node not in tape.program.nodes or tape.summaries:
        return site
    *operands, result = (tape[value] for value in (*node.inputs, node.outputs[0]))
    if node.name in with_role(Role.COMPARES) and np.any(tied := np.equal(*operands)):
        *operands, result = (np.broadcast_to(a, tied.shape)[tied][0] for a in (*operands, result))
    step = Operation(
        node.name, site.file, site.line, False, tuple(map(brief, operands)), brief(result)
    )
    return dataclasses.replace(site, chain=(step,))


def lost_precision_site(
    case: Case,
    sides: Sequence[tuple[Program, list[np.ndarray]]],
    tolerance: tuple[float, float],
    least_share: float = _LEAST_SHARE,
) -> Site | None:
    """Of some programs and their outputs, in the one that float64 changes the most."""
    errors = []
    for program, outputs in sides:
        if can_round(program) and not must_hurry():
            exact = case.cached(Exact, program)(case.args)
            gaps = relative_gaps(outputs, exact, tolerance)
            element = Element.largest(gaps)
            errors.append(
                (element.of(gaps).real, program, element, element.of(outputs), element.of(exact))
            )
    if not errors:
        return None
    _, program, element, result, truth = max(errors, key=lambda error: error[0])
    if least_share and abs(result - truth) <= _LAST_BITS * abs(truth) < np.inf:
        return None
    return rounding_site(case, program, element, result, least_share, is_absolute=not tolerance[1])

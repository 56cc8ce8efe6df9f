"""Runs a program for its values and its margins, in a form that reverse mode accepts."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.types import Array, PyTree, choose, is_bool, is_float, is_inexact, is_integer, take
from jfuzz._jaxpr.analyses import shadows
from jfuzz._jaxpr.analyses.lookups import Lookups, carried
from jfuzz._jaxpr.analyses.shadows import Dual, as_float, with_shadow
from jfuzz._jaxpr.analyses.survey import Survey
from jfuzz._jaxpr.primitives.facts import BOUNDED_SLOPE
from jfuzz._jaxpr.primitives.hazards import Op, margins_of
from jfuzz._jaxpr.program import Node, Program, interpret
from jfuzz._jaxpr.running.evaluator import evaluate, evaluate_node, run_node, scan_like
from jfuzz._jaxpr.running.tangents import follow, screened, stored

WIDEST = 256  # Margins of one hazard; more are pooled by their minimum.
SLIGHT = 0.15  # Hazards of this weight or less, such as ReLU's kink, are many and seldom matter.
_SLIGHT_WIDEST = 32
FAR = np.float32(1e35)  # The greatest margin, which NaN gets too. Infinity marks padding.
_FARTHEST_LEAD = 1e30  # So that the mean of many stays finite beside an infinite operand.
_TAIL = 0.19  # Makes a power of -4 fall like the tail of a sigmoid.
DIFFERENTIATED_ITERATIONS = 12  # Of a `while`, which has no reverse mode.
# A gradient keeps the values of every step. Of a longer scan it takes only the first few.
_LONGEST_DIFFERENTIATED, _FIRST_STEPS = 4096, 256

Taps = dict[int, Array]


def as_table(margins: Array, widest: int = WIDEST) -> Array:
    """Margins as rows and columns, at most `widest` in all."""
    columns = next((size for size in margins.shape[::-1] if size > 1), 1)
    table = margins.astype(jnp.float32).reshape(-1, columns)
    table = without_nan(table) if table.size > widest else table
    rows = max(widest // columns, 1)
    if len(table) > rows:  # Neighbouring rows are pooled, so that a row is still one place.
        group = -(-len(table) // rows)
        table = _least(_padded(table, group).reshape(-1, group, columns), 1)
    if columns > widest:  # Columns are pooled by strides, which the compiler can vectorise.
        group = -(-columns // widest)
        table = _least(_padded(table[0], group).reshape(1, group, -1), 1)
    return table


def without_nan(margins: Array) -> Array:
    return jnp.where((margins < FAR) | (margins == np.inf), margins, FAR)


def _padded(rows: Array, multiple: int) -> Array:
    padding = [(0, -len(rows) % multiple, 0), *[(0, 0, 0)] * (rows.ndim - 1)]
    return lax.pad(rows, np.float32(np.inf), padding)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _least(a: Array, axis: int) -> Array:
    """`min`, with a whole slope for each of tied elements. Sharing it would cost another pass."""
    return a.min(axis)


@_least.defjvp
def _least_slope(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    least = primals[0].min(axis, keepdims=True)
    return least.squeeze(axis), jnp.where(primals[0] == least, tangents[0], 0).sum(axis)


class Tapper:
    """Collects in `taps` a table of margins for each watch of the survey.

    `through` is 1 to look through rounding and `stop_gradient`, and 0 for the true gradient.
    With `blur`, the slope of `max` and `min` turns over that share of their operands' mean gap.
    """

    def __init__(
        self,
        survey: Survey,
        fuel: Array,
        through: Array,
        widest: int = WIDEST,
        blur: Array | None = None,
        lookups: Lookups | None = None,
    ) -> None:
        self.blur, self.lookups = blur, lookups
        self.survey, self.fuel, self.through, self.widest = survey, fuel, through, widest
        self.taps: Taps = {}
        self.is_frozen = False  # Whether no gradient reaches here.

    def run(self, program: Program, args: Sequence[Dual]) -> list[Dual]:
        return interpret(program, args, self._apply, Dual)

    def _apply(self, node: Node, args: list[Dual]) -> list[Dual]:
        if node not in self.survey.varying or node in self.survey.unwatched:
            return self._plain(node, args)
        if node.bodies:
            self._tap(node, args[:1], [])
            has_slope = not (self.is_frozen or node in self.survey.solvers)
            if not has_slope and self.survey.at.keys().isdisjoint(_inside(node)):
                return self._plain(node, args)
            return {"scan": self._scan, "while": self._while, "cond": self._cond}[node.name](
                node, args
            )
        values = [a.value for a in args]
        if self.is_frozen:
            results = run_node(node, values)
            if node in self.survey.in_solvers and node not in self.survey.at:
                return list(map(Dual, results))  # Most of its integers and bools count steps.
            duals = list(map(Dual, results, shadows.shadows_of(node, args, results)))
            self._tap(node, args, duals)
            return [Dual(d.value) if is_integer(d.value) else d for d in duals]
        if node in self.survey.blocking:
            values = lax.stop_gradient(values)
        elif not _has_bounded_slope(node) and is_inexact(node.outputs[0].aval):
            known = zip(values, self.survey.ranges.operands[node])
            values = [screened(v) if r.varies and is_inexact(v) else v for v, r in known]
        results = self._with_slope(node, args, run_node(node, values))
        if node in self.survey.chain_ends:
            results = [stored(results[0], self.fuel)]
        unwrapped = shadows.shadows_of(node, args, results)
        self._tap(node, args, list(map(Dual, results, unwrapped)))
        duals = [
            Dual(r, follow(r.astype(jnp.float32), s) if s is not None and is_integer(r) else s)
            for r, s in zip(results, unwrapped)
        ]
        return self.lookups.after(node, args, duals) if self.lookups and duals else duals

    def _with_slope(self, node: Node, args: list[Dual], results: list[Array]) -> list[Array]:
        if self.blur is not None and node.name in ("max", "min") and is_float(results[0]):
            return [
                follow(results[0], _blurred(node.name, args[0].value, args[1].value, self.blur))
            ]
        if shadows.is_step(node):
            guide = args[0].value
        elif (
            node.name == "convert_element_type"
            and is_float(results[0])
            and args[0].shadow is not None
        ):
            guide = args[0].shadow
            guide = shadows.soft_count(guide) if is_bool(node.inputs[0].aval) else guide
        else:
            return results
        return [
            follow(results[0], (guide.astype(jnp.float32) * self.through).astype(results[0].dtype))
        ]

    def _tap(self, node: Node, args: list[Dual], results: list[Dual]) -> None:
        if node not in self.survey.at:
            return
        op = Op(node, list(map(as_float, args)), list(map(as_float, results)))
        margins: dict[Any, list[Array]] = {}
        for number, watch in self.survey.at[node]:
            if watch.hazard not in margins:
                margins[watch.hazard] = margins_of(watch.hazard, op)
            widest = (
                self.widest if watch.hazard.weight > SLIGHT else min(self.widest, _SLIGHT_WIDEST)
            )
            self.taps[number] = as_table(margins[watch.hazard][watch.part], widest)

    def _plain(self, node: Node, args: list[Dual]) -> list[Dual]:
        values = [a.value for a in args]
        if node.bodies or node in self.survey.unwatched:
            values = [lax.stop_gradient(v) if is_inexact(v) else v for v in values]
        results, self.fuel, _ = evaluate_node(node, values, self.fuel)
        return list(map(Dual, results))

    def _body(
        self, body: Program, args: list[Dual], fuel: Array, repeats: int = 1, frozen: bool = False
    ) -> tuple[list[Dual], Any, Taps]:
        widest = max(self.widest // max(repeats, 1), 4)
        inner = Tapper(self.survey, fuel, self.through, widest, self.blur, self.lookups)
        inner.is_frozen = self.is_frozen or frozen
        out = inner.run(body, args)
        out = [with_shadow(dual)._replace(place=dual.place) for dual in out]
        return out, inner.fuel, jax.tree.map(without_nan, inner.taps)

    def _keep_stacked(self, taps: Taps) -> None:
        for number, tables in taps.items():
            self.taps[number] = as_table(tables, self.widest)

    def _scan(self, node: Node, args: list[Dual]) -> list[Dual]:
        length = node.params["length"]
        if length > _LONGEST_DIFFERENTIATED:
            return self._long_scan(node, args)
        constants, carry, scanned = node.scan_operands(args)

        def step(state: PyTree, row: list[Dual]) -> PyTree:
            operands = [*constants, *state[0], *row]
            out, fuel, taps = self._body(node.bodies[0], operands, state[1], length)
            return (carried(out, carry), fuel), (out[len(carry) :], taps)

        start = carried(carry, carry), self.fuel
        (last, self.fuel), (rows, taps) = scan_like(node, step, start, scanned)
        self._keep_stacked(taps)
        return [*last, *rows]

    def _long_scan(self, node: Node, args: list[Dual]) -> list[Dual]:
        """The least margins of all steps, with the slopes of the first. Memory stays bounded."""
        constants, carry, scanned = node.scan_operands(lax.stop_gradient(args))

        @jax.jit
        def iterate(carry: list[Dual], fuel: Array, row: list[Dual]) -> PyTree:
            return self._body(node.bodies[0], [*constants, *carry, *row], fuel, _FIRST_STEPS, True)

        def step(state: PyTree, row: list[Dual]) -> PyTree:
            out, fuel, taps = iterate(*state[:2], row)
            least = jax.tree.map(jnp.minimum, taps, state[2])
            return (carried(out, carry), fuel, least), out[len(carry) :]

        start = carried(carry, carry), jnp.asarray(self.fuel)
        unseen = _unseen(jax.eval_shape(iterate, *start, take(scanned, 0))[2])
        (last, fuel, least), rows = scan_like(node, step, (*start, unseen), scanned)
        if not self.is_frozen:
            first = slice(-_FIRST_STEPS, None) if node.params["reverse"] else slice(_FIRST_STEPS)
            *whole, scanned = node.scan_operands(args)
            short = node.with_params(node.params | {"length": _FIRST_STEPS})
            early = self._scan(short, [*whole[0], *whole[1], *take(scanned, first)])[: len(carry)]
            last = jax.tree.map(lambda a, b: follow(a, b) if is_inexact(a) else a, last, early)
        self.fuel = fuel
        self._keep_stacked({n: _joined(self.taps.get(n), table) for n, table in least.items()})
        return [*last, *rows]

    def _while(self, node: Node, args: list[Dual]) -> list[Dual]:
        """The first iterations as a masked scan, which has a gradient, then the rest."""
        if any(inner.has_effects or "callback" in inner.name for inner in _inside(node)):
            return self._plain(node, args)  # A masked iteration would call out with stale values.
        first = DIFFERENTIATED_ITERATIONS

        def wanted(args: list[Dual], carry: list[Dual], fuel: Array) -> Array:
            values = lax.stop_gradient([a.value for a in (*node.while_operands(args)[0], *carry)])
            return evaluate(node.bodies[0], values, fuel).outputs[0]

        def goes_on(args: list[Dual], carry: list[Dual], fuel: Array) -> Array:
            return jnp.any(wanted(args, carry, fuel)) & (fuel > 0)

        def iterate(
            args: list[Dual], carry: list[Dual], fuel: Array, frozen: bool = False
        ) -> PyTree:
            operands = [*node.while_operands(args)[1], *carry]
            new, *rest = self._body(node.bodies[1], operands, fuel, first, frozen)
            new = carried(new, carry)
            if node.bodies[0].outputs[0].aval.ndim:
                new = choose(wanted(args, carry, fuel), new, carry)
            return new, *rest

        def masked(state: PyTree, _: None) -> PyTree:
            active = goes_on(args, *state)
            carry, fuel, taps = iterate(args, state[0], jnp.where(active, state[1] - 1, 0))
            state = jax.tree.map(lambda a, b: lax.select(active, a, b), (carry, fuel), state)
            return state, jax.tree.map(lambda table: jnp.where(active, table, np.inf), taps)

        given = node.while_operands(args)[2]
        start = carried(given, given), jnp.asarray(self.fuel)
        early, fuel = start
        taps: Taps = {}
        if not (self.is_frozen or node in self.survey.solvers):
            (early, fuel), taps = lax.scan(masked, start, length=first)
        frozen = lax.stop_gradient(args)
        late = jax.jit(lambda carry, fuel: iterate(frozen, carry, fuel, True))

        def rest(state: PyTree) -> PyTree:
            carry, fuel, taps = late(state[0], state[1] - 1)
            return carry, fuel, jax.tree.map(jnp.minimum, taps, state[2])

        state = lax.stop_gradient(early), fuel, _unseen(jax.eval_shape(late, early, fuel)[2])
        last, self.fuel, least = lax.while_loop(lambda s: goes_on(frozen, s[0], s[1]), rest, state)
        self._keep_stacked({n: _joined(taps.get(n), table) for n, table in least.items()})
        if self.is_frozen:
            return last
        return jax.tree.map(lambda a, b: follow(a, b) if is_inexact(a) else a, last, early)

    def _cond(self, node: Node, args: list[Dual]) -> list[Dual]:
        """Runs every branch. In those not taken, a margin includes the way to the branch."""
        by_platform = node.params.get("branches_platforms")
        if by_platform or any(n.has_effects or "callback" in n.name for n in _inside(node)):
            return self._plain(node, args)
        index, outcomes = args[0], []
        for number, body in enumerate(node.bodies):
            taken = index.value == number
            out, fuel, taps = self._body(body, args[1:], jnp.where(taken, self.fuel, 0))
            outcomes.append((list(map(with_shadow, out)), fuel))
            away = jnp.abs(as_float(index) - number)
            for key, table in taps.items():
                known = jnp.where(table < FAR, jnp.maximum(table, 0), 0)
                self.taps[key] = jnp.where(
                    taken, table, known + away * (1 + lax.stop_gradient(known))
                )
        out, self.fuel = jax.tree.map(lambda *cases: lax.select_n(index.value, *cases), *outcomes)
        return out


def _unseen(tables: Taps) -> Taps:
    return {number: jnp.full(t.shape, np.inf, t.dtype) for number, t in tables.items()}


def _joined(early: Array | None, late: Array) -> Array:
    """The margins of a loop's first iterations, and below them the least of the others."""
    return late if early is None else jnp.concatenate([early.reshape(-1, late.shape[-1]), late])


def _has_bounded_slope(node: Node) -> bool:
    factor = node.inputs[-1].constant if node.name in ("mul", "div") else None
    if isinstance(factor, float | np.floating | np.ndarray) and np.ndim(factor) == 0:
        return bool(factor and np.isfinite(factor))
    return node.name in BOUNDED_SLOPE


def _blurred(name: str, a: Array, b: Array, blur: Array) -> Array:
    """A mixture of the operands, whose slope is that of a softened `max` or `min`."""
    lead = lax.stop_gradient(jnp.float32(a - b if name == "max" else b - a))
    lead = jnp.clip(lead, -_FARTHEST_LEAD, _FARTHEST_LEAD)
    scaled = lead * (1 / (blur * jnp.abs(lead).mean() + 1e-30))
    # Nearly a sigmoid, which on the CPU would cost more than a convolution of few channels.
    tail = 0.5 / jnp.square(jnp.square(1 + jnp.abs(scaled) * _TAIL))
    share = (0.5 + jnp.sign(scaled) * (0.5 - tail)).astype(a.dtype)
    return a * share + b * (1 - share)


def _inside(node: Node) -> list[Node]:
    return [inner for body in node.bodies for inner in body.walk()]

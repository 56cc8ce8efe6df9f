"""States "the objective doesn't fail" as clauses: in each, some atom must be above 0.

An atom is a sum of signed elements. Keeping the property's `min`, `max`, `and` and `or` out of
the graph lets each clause have bounds of its own, with no relaxation between them.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from jfuzz._bounds.reals import patterns
from jfuzz._bounds.reals.builder import Fixed, Operand, Term, is_zero
from jfuzz._bounds.reals.graph import INFINITY, Precision, Unsupported
from jfuzz._bounds.reals.lowering import Lowering
from jfuzz._core.types import is_bool, is_float
from jfuzz._jaxpr.primitives.facts import UNCHANGED
from jfuzz._jaxpr.primitives.moves import NUMPY_MOVES
from jfuzz._jaxpr.program import Node, Program, Value

_MOST_COMBINATIONS = 512
_MOST_ELEMENTS = 1 << 17
_TIE = float(np.finfo(np.float64).tiny)  # Lets a strict comparison accept an exact tie.


class Claim(NamedTuple):
    """The graph's result is the atoms, and its last operation sums the terms of each."""

    clauses: np.ndarray  # [clauses, width] atoms; short clauses repeat their first.
    strict: np.ndarray  # Per atom: whether 0 fails.
    exact: np.ndarray  # Per atom: it has at most two terms, so rounding can't change its sign.
    most: float = math.inf  # The terms of an atom may overflow if their sizes add up to more.


class _Atom(NamedTuple):
    terms: tuple[int, ...]  # Elements of the pool, counted from 1; negative to subtract.
    strict: bool = False


@dataclasses.dataclass(frozen=True)
class _Formula:
    """All clauses hold. As a number, it is the least over clauses of their greatest atom."""

    clauses: tuple[tuple[_Atom, ...], ...]

    @classmethod
    def of(cls, *terms: int, strict: bool = False) -> _Formula:
        return cls(((_Atom(terms, strict),),))


class _TooLarge(Exception):
    pass


def _all(formulas: Iterable[_Formula]) -> _Formula:
    return _Formula(tuple(dict.fromkeys(c for formula in formulas for c in formula.clauses)))


def _any(formulas: Iterable[_Formula]) -> _Formula:
    groups = [formula.clauses for formula in formulas]
    if math.prod(map(len, groups)) > max(_MOST_COMBINATIONS, *map(len, groups), 0):
        raise _TooLarge
    picks = itertools.product(*groups)
    return _Formula(tuple(tuple(dict.fromkeys(itertools.chain(*pick))) for pick in picks))


def _sum(a: _Formula, b: _Formula, strict: bool = False) -> _Formula:
    sizes = [sum(map(len, formula.clauses)) for formula in (a, b)]
    if math.prod(sizes) > max(_MOST_COMBINATIONS, *sizes):
        raise _TooLarge
    return _Formula(
        tuple(
            tuple(_Atom(x.terms + y.terms, strict) for x in first for y in second)
            for first, second in itertools.product(a.clauses, b.clauses)
        )
    )


def _each(fn: Callable[..., _Formula], *arrays: np.ndarray) -> np.ndarray:
    return np.asarray(np.frompyfunc(fn, len(arrays), 1)(*arrays), object)


def _pairwise(join: Callable[..., _Formula], a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return _each(lambda *pair: join(pair), a, b)


def _over(join: Callable[..., _Formula], a: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    rows = np.moveaxis(a, axes, range(len(axes)))
    shape = rows.shape[len(axes) :]
    columns = rows.reshape(-1, math.prod(shape)).T
    return np.array([join(column) for column in columns], object).reshape(shape)


def state(lowering: Lowering, program: Program, network: set[Node]) -> tuple[Term, Claim]:
    """The atoms and clauses that hold where the program's first output is false.

    The arithmetic of the `network` nodes stays in the graph.
    """
    reader = _Reader(lowering, program, network)
    return reader.assemble(reader.read(program.outputs[0], -1).item())


class _Reader:
    def __init__(self, lowering: Lowering, program: Program, network: set[Node]) -> None:
        self.builder, self.operands, self.network = lowering.builder, lowering.operands, network
        self.makers = {value: node for node in program.nodes for value in node.outputs}
        self.pool: dict[Operand, np.ndarray] = {}
        self.eps, self.most = Precision().eps, math.inf
        self.read = functools.cache(self._read)

    def _elements(self, a: Operand) -> np.ndarray:
        if a not in self.pool:
            first = 1 + sum(numbers.size for numbers in self.pool.values())
            self.pool[a] = first + np.arange(math.prod(a.shape)).reshape(a.shape)
        return self.pool[a]

    def _read(self, value: Value, sign: int) -> np.ndarray:
        """Per element, a formula for `sign * value`; for bools, for being true or false."""
        if value.aval.size > _MOST_ELEMENTS:
            raise Unsupported(f"the property is about more than {_MOST_ELEMENTS:,} values")
        operand = self.operands.get(value) or Fixed(value.constant)
        if is_float(value.aval):
            self.eps = max(self.eps, Precision.of(value.aval.dtype).eps)
        node = self.makers.get(value)
        if (
            node
            and isinstance(operand, Term)
            and not (node in self.network and is_float(value.aval))
        ):
            try:
                if (opened := self._open(node, sign)) is not None:
                    return np.broadcast_to(opened, value.aval.shape)
            except _TooLarge:
                pass
        return self._bit(operand, sign) if is_bool(value.aval) else self._number(operand, sign)

    def _number(self, a: Operand, sign: int) -> np.ndarray:
        if is_zero(a):
            return np.full(a.shape, _Formula.of(), object)
        return _each(_Formula.of, sign * self._elements(a))

    def _bit(self, a: Operand, sign: int) -> np.ndarray:
        if isinstance(a, Fixed) and not a.per_seed:
            return _each(lambda holds: _Formula(() if holds else ((),)), a.floats == (sign > 0))
        half = -sign * int(self._elements(Fixed(0.5)))
        return _each(lambda n: _Formula.of(n, half, strict=True), sign * self._elements(a))

    def _open(self, node: Node, sign: int) -> np.ndarray | None:
        name, inputs = node.name, node.inputs
        lesser, greater = (_all, _any) if sign > 0 else (_any, _all)
        if name in UNCHANGED and len(inputs) == 1:
            return self.read(inputs[0], sign)
        if name in NUMPY_MOVES:
            return NUMPY_MOVES[name](node, *(self.read(value, sign) for value in inputs))
        if name in ("gt", "lt", "ge", "le", "eq", "ne"):
            return None if is_bool(inputs[0].aval) else self._compare(node, sign)
        if not (is_bool(node.outputs[0].aval) or is_float(node.outputs[0].aval)):
            return None  # Integers may wrap around.
        if name in ("not", "neg"):
            return self.read(inputs[0], -sign)
        if name == "convert_element_type" and inputs[0].aval.dtype == node.outputs[0].aval.dtype:
            return self.read(inputs[0], sign)
        if name in ("add", "sub"):
            self.most = min(self.most, Precision.of(node.outputs[0].aval.dtype).most)
            second = self.read(inputs[1], sign if name == "add" else -sign)
            return _each(_sum, self.read(inputs[0], sign), second)
        if name == "abs":
            return _pairwise(greater, self.read(inputs[0], 1), self.read(inputs[0], -1))
        join = {"min": lesser, "and": lesser, "max": greater, "or": greater}
        if name in join:
            return _pairwise(join[name], *(self.read(value, sign) for value in inputs))
        if (reduced := name.removeprefix("reduce_")) in join:
            return _over(join[reduced], self.read(inputs[0], sign), tuple(node.params["axes"]))
        return None

    def _compare(self, node: Node, sign: int) -> np.ndarray | None:
        a, b = node.inputs

        def exceeds(x: Value, y: Value, strict: bool) -> np.ndarray:
            return _each(functools.partial(_sum, strict=strict), self.read(x, 1), self.read(y, -1))

        if node.name not in ("eq", "ne"):
            forward = (node.name in ("gt", "ge")) == (sign > 0)
            strict = (node.name in ("gt", "lt")) == (sign > 0)
            return exceeds(a, b, strict) if forward else exceeds(b, a, strict)
        equal = (node.name == "eq") == (sign > 0)
        for winner, label in ((a, b), (b, a)):
            if (wins := self._wins(winner, label, equal)) is not None:
                return wins
        if a is b:
            return None
        return _pairwise(
            _all if equal else _any, exceeds(a, b, not equal), exceeds(b, a, not equal)
        )

    def _wins(self, winner: Value, label: Value, wanted: bool) -> np.ndarray | None:
        """`argmax(scores) == label` as the label's lead over each rival."""
        node, fixed = self.makers.get(winner), self.operands[label]
        while (
            node and node.name in ("squeeze", "slice", "reshape") and node.inputs[0].aval.size == 1
        ):
            node = self.makers.get(node.inputs[0])
        if not (node and node.name in ("argmax", "argmin") and isinstance(fixed, Fixed)):
            return None
        *rows, classes = (given := node.inputs[0]).aval.shape
        if node.params["axes"][0] != len(rows) or classes < 2 or not is_float(given.aval):
            return None
        if np.broadcast_shapes(winner.aval.shape, fixed.shape) != winner.aval.shape:
            return None
        b, self.eps = self.builder, max(self.eps, Precision.of(given.aval.dtype).eps)
        scores = self._scores(given) if node.name == "argmax" else b.negate(self.operands[given])
        scores = b.rearrange(scores, range(len(scores.shape)), (*winner.aval.shape, classes))
        asked = b.broadcast(fixed, winner.aval.shape).floats[..., None]  # type: ignore[union-attr]
        own = np.clip(asked, 0, classes - 1)
        others = (own + np.arange(1, classes)) % classes
        allowance = np.where(own == asked, np.where(others > own, _TIE, 0), -INFINITY)
        lead, rival = (b.take(scores, Fixed(index, fixed.per_seed)) for index in (own, others))
        terms = (
            *map(self._elements, (lead, rival)),
            self._elements(Fixed(allowance, fixed.per_seed)),
        )
        sign = 1 if wanted else -1
        atoms = _each(
            lambda x, y, z: _Formula.of(sign * x, -sign * y, sign * z, strict=wanted), *terms
        )
        return _over(_all if wanted else _any, atoms, (atoms.ndim - 1,))

    def _scores(self, given: Value) -> Operand:
        eps = Precision.of(given.aval.dtype).eps
        logits = patterns.logits_behind(given, self.makers)
        if logits is None:
            return self.operands[given]
        # Logits this close may round to one probability.
        return self.builder.blur(
            self.operands[logits], Fixed(eps * (2 + math.log(given.aval.size)))
        )

    def assemble(self, formula: _Formula) -> tuple[Term, Claim]:
        false, true = _Atom((), strict=True), _Atom(())
        clauses = [clause or (false,) for clause in formula.clauses] or [(true,)]
        atoms = {atom: n for n, atom in enumerate(dict.fromkeys(itertools.chain(*clauses)))}
        width, depth = max(map(len, clauses)), max(1, *(len(atom.terms) for atom in atoms))
        table = [[atoms[a] for a in (*c, *c[:1] * width)[:width]] for c in clauses]
        terms = np.array([(*atom.terms, *(0,) * depth)[:depth] for atom in atoms])
        b = self.builder
        pool = b.flat(Fixed(0.0), *self.pool)
        index = np.where(terms < 0, pool.shape[0] - terms, terms).ravel()
        picked = b.take(b.flat(pool, b.negate(pool)), Fixed(index))
        result = b.total(b.rearrange(picked, [0], terms.shape), 1, Precision(self.eps))
        flags = zip(*((atom.strict, len(atom.terms) <= 2) for atom in atoms))
        strict, exact = map(np.array, flags)
        # With three terms or fewer, a partial sum that overflows has the sign of the whole.
        return result, Claim(np.array(table), strict, exact, self.most if depth > 3 else math.inf)

"""Reads a property: the unsafe inputs and outputs, as boxes with conditions. Numbers stay exact."""

from __future__ import annotations

import dataclasses
import functools
import gzip
import itertools
import pathlib
import re
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from jfuzz._core.types import InputError

MOST_CHARACTERS = 1 << 28
MOST_NESTED = 64
MOST_CASES = 100_000  # Conjunctions, once the disjunctions are multiplied out.
_MOST_BITS = 1 << 13  # Of a number. Products of exact numbers could otherwise grow without end.
_TOKEN = re.compile(r"[()\n]|;[^\n]*|[^\s();]+")
_VARIABLE = re.compile(r"([XY])_(0|[1-9]\d{0,8})")
_NUMBER = re.compile(r"[-+]?(\d{1,400}\.?\d{0,400}|\.\d{1,400})([eE][-+]?\d{1,3})?")

Expression = str | list["Expression"]


class TimeIsUp(Exception):
    pass


def require_time(deadline: float) -> None:
    if time.monotonic() >= deadline:
        raise TimeIsUp


class Variable(NamedTuple):
    kind: str  # "X" or "Y".
    place: int


Sum = dict[Variable | None, Fraction]  # The factor of each variable, and under None the constant.


class Atom(NamedTuple):
    """It holds where the sum of its `terms` is at most `limit`; or below it, if `strict`.

    The largest factor is 1 or -1.
    """

    terms: tuple[tuple[Variable, Fraction], ...]
    limit: Fraction
    strict: bool

    @property
    def is_bound(self) -> bool:
        """Whether it compares one input with a number."""
        return len(self.terms) == 1 and self.terms[0][0].kind == "X"

    def holds(self, values: Mapping[str, Sequence[Fraction]]) -> bool:
        total = sum(factor * values[kind][place] for (kind, place), factor in self.terms)
        return total < self.limit if self.strict else total <= self.limit


@dataclasses.dataclass(eq=False)
class Block:
    """Atoms that must all hold. Many conjunctions share one, so that none has to be copied."""

    atoms: list[Atom]

    @functools.cached_property
    def bounds(self) -> frozenset[Atom]:
        return frozenset(atom for atom in self.atoms if atom.is_bound)

    @functools.cached_property
    def others(self) -> list[Atom]:
        """What a box, which holds its own ends, doesn't say."""
        return [atom for atom in self.atoms if atom.strict or not atom.is_bound]


Conjunction = tuple[Block, ...]


def beyond_the_box(conjunction: Conjunction) -> list[Atom]:
    return [atom for block in conjunction for atom in block.others]


class Case(NamedTuple):
    """An input within the `bounds` is unsafe if it meets all of any one of the `conditions`."""

    bounds: frozenset[frozenset[Atom]]
    conditions: list[Conjunction]

    def box(self, inputs: int) -> tuple[list[Fraction], list[Fraction]]:
        low: dict[int, Fraction] = {}
        high: dict[int, Fraction] = {}
        for (((_, place), factor),), limit, _ in itertools.chain(*self.bounds):
            if factor > 0:
                high[place] = min(high.get(place, limit), limit)
            else:
                low[place] = max(low.get(place, -limit), -limit)
        for place in range(inputs):
            if place not in low or place not in high:
                raise InputError(f"The property's X_{place} needs a lower and an upper bound.")
        return [low[n] for n in range(inputs)], [high[n] for n in range(inputs)]


class Property(NamedTuple):
    inputs: int
    outputs: int
    cases: list[Case]


def read_property(path: pathlib.Path, deadline: float) -> Property:
    """Raises `TimeIsUp` at the deadline."""
    try:
        opener = gzip.open if path.suffix == ".gz" else open
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            text = file.read(MOST_CHARACTERS + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Can't read {path}: {getattr(error, 'strerror', 0) or error}.") from error
    try:
        if len(text) > MOST_CHARACTERS:
            raise InputError(f"it has over {MOST_CHARACTERS:,} characters")
        return _Reader(deadline).read(text)
    except InputError as error:
        raise InputError(f"Can't use {path} as a property in VNN-LIB 1.0: {error}.") from None


class _Reader:
    def __init__(self, deadline: float) -> None:
        self.deadline = deadline
        self.declared: dict[str, Variable] = {}

    def read(self, text: str) -> Property:
        # Conjunctions with the same bounds are proved together.
        cases: dict[frozenset[frozenset[Atom]], list[Conjunction]] = {}
        for conjunction in _all_of(self._assertions(text)):
            require_time(self.deadline)
            bounds = frozenset(block.bounds for block in conjunction if block.bounds)
            cases.setdefault(bounds, []).append(conjunction)
        places = [[v.place for v in self.declared.values() if v.kind == kind] for kind in "XY"]
        if not all(some and max(some) < len(some) for some in places):
            raise InputError(
                "it must declare X_0, X_1 and so on, and Y_0, Y_1 and so on, with no gaps"
            )
        return Property(len(places[0]), len(places[1]), [Case(*case) for case in cases.items()])

    def _assertions(self, text: str) -> Iterator[list[Conjunction]]:
        for line, statement in self._statements(text):
            try:
                match statement:
                    case ["declare-const", str(name), "Real"] if found := _VARIABLE.fullmatch(name):
                        self.declared[name] = Variable(found[1], int(found[2]))
                    case ["assert", formula]:
                        yield self._alternatives(formula)
                    case ["vnnlib-version" | "declare-network", *_]:
                        raise InputError(
                            "it is in VNN-LIB 2. Declare each element of the input and the output "
                            "by itself, as in (declare-const X_0 Real)"
                        )
                    case _:
                        raise InputError("it must declare X_n or Y_n as Real, or assert a formula")
            except InputError as error:
                raise InputError(f"in the statement at line {line}, {error}") from None

    def _statements(self, text: str) -> Iterator[tuple[int, Expression]]:
        open_lists: list[list[Expression]] = []
        line = start = 1
        for found in _TOKEN.finditer(text):
            require_time(self.deadline)
            if (token := found[0]) == "\n":
                line += 1
            elif token.startswith(";"):
                continue
            elif token == "(":
                start = start if open_lists else line
                open_lists.append([])
                if len(open_lists) > MOST_NESTED:
                    raise InputError(f"line {line} is nested more than {MOST_NESTED} deep")
            elif not open_lists:
                raise InputError(f"line {line} has {token[:20]!r} outside any statement")
            elif token != ")":
                open_lists[-1].append(token)
            elif len(open_lists) > 1:
                open_lists[-2].append(open_lists.pop())
            else:
                yield start, open_lists.pop()
        if open_lists:
            raise InputError(f"the statement at line {start} never ends")

    def _alternatives(self, formula: Expression) -> list[Conjunction]:
        match formula:
            case ["or", *parts] if parts:
                return _any_of(map(self._alternatives, parts))
            case ["and", *parts] if parts:
                return _all_of(map(self._alternatives, parts))
            case ["<=" | "<" | ">=" | ">" | "=" as relation, *sides] if len(sides) > 1:
                atoms, strict = [], "=" not in relation
                for left, right in itertools.pairwise(map(self._sum, sides)):
                    if ">" not in relation:
                        atoms.append(_at_most(left, right, strict))
                    if "<" not in relation:
                        atoms.append(_at_most(right, left, strict))
                return [(Block(atoms),)]
        raise InputError("a formula must be and, or, or a comparison of linear terms")

    def _sum(self, term: Expression) -> Sum:
        require_time(self.deadline)
        match term:
            case str(name) if name in self.declared:
                return {self.declared[name]: Fraction(1)}
            case str(number) if _NUMBER.fullmatch(number):
                return {None: Fraction(number)}
            case ["+", *parts] if parts:
                return _added(map(self._sum, parts))
            case ["-", only]:
                return _negated(self._sum(only))
            case ["-", first, *rest]:
                return _added([self._sum(first), _negated(_added(map(self._sum, rest)))])
            case ["*", *parts] if parts:
                return functools.reduce(_product, map(self._sum, parts))
            case ["/", first, *rest] if rest:
                divisor = functools.reduce(_product, map(self._sum, rest))
                if divisor.keys() != {None} or not divisor[None]:
                    raise InputError("a term may be divided only by a number that is not 0")
                return _product(self._sum(first), {None: 1 / divisor[None]})
        raise InputError(f"{str(term)[:40]} is neither a declared variable, a number nor a sum")


def _added(sums: Iterable[Sum]) -> Sum:
    total: Sum = {}
    for one in sums:
        for variable, factor in one.items():
            total[variable] = _short(total.get(variable, 0) + factor)
    return total


def _negated(one: Sum) -> Sum:
    return {variable: -factor for variable, factor in one.items()}


def _product(a: Sum, b: Sum) -> Sum:
    number, other = (a, b) if a.keys() == {None} else (b, a)
    if number.keys() != {None}:
        raise InputError("a product of two variables is not linear")
    return {variable: _short(number[None] * factor) for variable, factor in other.items()}


def _short(number: Fraction) -> Fraction:
    if max(number.numerator.bit_length(), number.denominator.bit_length()) > _MOST_BITS:
        raise InputError("a number has too many digits")
    return number


def _at_most(less: Sum, more: Sum, strict: bool) -> Atom:
    gap = _added([less, _negated(more)])
    terms = [(variable, factor) for variable, factor in gap.items() if variable and factor]
    scale = max((abs(factor) for _, factor in terms), default=Fraction(1))
    scaled = tuple((variable, factor / scale) for variable, factor in terms)
    return Atom(scaled, -gap.get(None, 0) / scale, strict)


def _any_of(parts: Iterable[list[Conjunction]]) -> list[Conjunction]:
    found: list[Conjunction] = []
    for part in parts:
        _require_few(len(found) + len(part))
        found += part
    return found


def _all_of(parts: Iterable[list[Conjunction]]) -> list[Conjunction]:
    """The parts that leave no choice become one block."""
    always = Block([])
    found: list[Conjunction] = [(always,)]
    for part in parts:
        if len(part) == 1:
            always.atoms += [atom for block in part[0] for atom in block.atoms]
        else:
            _require_few(len(found) * len(part))
            found = [chosen + choice for chosen in found for choice in part]
    return found


def _require_few(cases: int) -> None:
    if cases > MOST_CASES:
        raise InputError(f"its disjunctions make more than {MOST_CASES:,} cases")

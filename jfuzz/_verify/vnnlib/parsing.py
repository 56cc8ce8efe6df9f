"""Reads a property: the unsafe inputs and outputs, as boxes with conditions. Numbers stay exact."""

from __future__ import annotations

import dataclasses
import gzip
import itertools
import math
import pathlib
import re
import zlib
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from jfuzz._core.types import InputError

MOST_CHARACTERS = 1 << 28
MOST_NESTED = 64
MOST_CASES = 100_000  # Conjunctions, once the disjunctions are multiplied out.
_VARIABLE = re.compile(r"([XY])_(0|[1-9]\d{0,8})")
_NUMBER = re.compile(r"[-+]?(\d{1,400}\.?\d{0,400}|\.\d{1,400})([eE][-+]?\d{1,3})?")

Expression = str | list["Expression"]


class Variable(NamedTuple):
    kind: str  # "X" or "Y".
    place: int


Side = Variable | Fraction


class Atom(NamedTuple):
    less: Side
    more: Side
    strict: bool

    @property
    def bounded(self) -> int | None:
        """The input that it compares with a number, if it does."""
        variables = [side for side in self[:2] if isinstance(side, Variable)]
        return variables[0].place if [v.kind for v in variables] == ["X"] else None

    def holds(self, values: dict[str, Sequence[Fraction]]) -> bool:
        less, more = (
            values[side.kind][side.place] if isinstance(side, Variable) else side
            for side in (self.less, self.more)
        )
        return less < more if self.strict else less <= more


Conjunction = tuple[Atom, ...]


class Case(NamedTuple):
    """An input in the box is unsafe if it meets all of any one of the `conditions`."""

    low: tuple[Fraction, ...]
    high: tuple[Fraction, ...]
    conditions: list[Conjunction]


@dataclasses.dataclass(frozen=True)
class Property:
    inputs: int
    outputs: int
    cases: list[Case]


def read_property(path: pathlib.Path) -> Property:
    try:
        opener = gzip.open if path.suffix == ".gz" else open
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            text = file.read(MOST_CHARACTERS + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Can't read {path}: {getattr(error, 'strerror', 0) or error}.") from error
    try:
        if len(text) > MOST_CHARACTERS:
            raise InputError(f"it has over {MOST_CHARACTERS:,} characters")
        return parse(text)
    except InputError as error:
        raise InputError(f"Can't use {path} as a property in VNN-LIB 1.0: {error}.") from None


def parse(text: str) -> Property:
    declared: dict[str, Variable] = {}
    assertions = []
    for line, statement in _statements(text):
        try:
            match statement:
                case ["declare-const", str(name), "Real"] if found := _VARIABLE.fullmatch(name):
                    declared[name] = Variable(found[1], int(found[2]))
                case ["assert", formula]:
                    assertions.append(_alternatives(formula, declared))
                case _:
                    raise InputError("it must declare X_n or Y_n as Real, or assert one formula")
        except InputError as error:
            raise InputError(f"in the statement at line {line}, {error}") from None
    counts = [sum(variable.kind == kind for variable in declared.values()) for kind in "XY"]
    if not all(counts) or any(v.place >= counts[v.kind == "Y"] for v in declared.values()):
        raise InputError("it must declare X_0, X_1 and so on, and Y_0, Y_1 and so on, with no gaps")
    return Property(counts[0], counts[1], _cases(assertions, counts[0]))


def _statements(text: str) -> Iterator[tuple[int, Expression]]:
    open_lists: list[list[Expression]] = []
    start = 0
    for line, content in enumerate(text.split("\n"), 1):
        for token in re.findall(r"[()]|[^\s()]+", content.partition(";")[0]):
            if token == "(":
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


def _alternatives(formula: Expression, declared: dict[str, Variable]) -> list[Conjunction]:
    match formula:
        case ["or", *parts] if parts:
            return [one for part in parts for one in _alternatives(part, declared)]
        case ["and", *parts] if parts:
            return [*_multiplied([_alternatives(part, declared) for part in parts])]
        case ["<=" | "<" | ">=" | ">" | "=" as relation, first, second]:
            a, b = _side(first, declared), _side(second, declared)
            if relation == "=":
                return [(Atom(a, b, False), Atom(b, a, False))]
            less, more = (a, b) if relation in ("<=", "<") else (b, a)
            return [(Atom(less, more, relation in ("<", ">")),)]
    raise InputError("a formula must be and, or, or a comparison of two variables or numbers")


def _side(term: Expression, declared: dict[str, Variable]) -> Side:
    match term:
        case str(name) if name in declared:
            return declared[name]
        case str(number) if _NUMBER.fullmatch(number):
            return Fraction(number)
        case ["-", str(number)] if _NUMBER.fullmatch(number):
            return -Fraction(number)
    raise InputError(f"{str(term)[:40]} is neither a declared variable nor a number")


def _multiplied(factors: list[list[Conjunction]]) -> Iterator[Conjunction]:
    if math.prod(map(len, factors)) > MOST_CASES:
        raise InputError(f"its disjunctions make more than {MOST_CASES:,} cases")
    return (tuple(itertools.chain(*choice)) for choice in itertools.product(*factors))


def _cases(assertions: list[list[Conjunction]], inputs: int) -> list[Case]:
    """Those with the same box are proved together."""
    always = [atom for choices in assertions if len(choices) == 1 for atom in choices[0]]
    common = _narrowed({}, {}, always)
    kept = tuple(atom for atom in always if atom.bounded is None or atom.strict)
    by_bounds: dict[Conjunction, list[Conjunction]] = {}
    for atoms in _multiplied([choices for choices in assertions if len(choices) > 1]):
        bounds = tuple(atom for atom in atoms if atom.bounded is not None)
        others = (atom for atom in atoms if atom.bounded is None or atom.strict)
        by_bounds.setdefault(bounds, []).append((*kept, *others))
    cases = []
    for bounds, conditions in by_bounds.items():
        low, high = _narrowed(*common, bounds)
        if open_ended := [n for n in range(inputs) if n not in low or n not in high]:
            raise InputError(f"X_{open_ended[0]} needs a lower and an upper bound")
        if all(low[n] <= high[n] for n in range(inputs)):
            lows, highs = (tuple(end[n] for n in range(inputs)) for end in (low, high))
            cases.append(Case(lows, highs, conditions))
    if not cases:
        raise InputError("no input lies within its bounds, so it claims nothing")
    return cases


def _narrowed(
    low: dict[int, Fraction], high: dict[int, Fraction], atoms: Sequence[Atom]
) -> tuple[dict[int, Fraction], dict[int, Fraction]]:
    low, high = dict(low), dict(high)
    for atom in atoms:
        if (place := atom.bounded) is not None and isinstance(atom.less, Fraction):
            low[place] = max(low.get(place, atom.less), atom.less)
        elif place is not None and isinstance(atom.more, Fraction):
            high[place] = min(high.get(place, atom.more), atom.more)
    return low, high

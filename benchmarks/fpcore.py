"""Reads the straight-line FPCore expressions of FPBench whose precondition is a box."""

import csv
import math
import operator
import re
from fractions import Fraction
from typing import NamedTuple

import numpy as np

_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_CONSTANTS = {"PI": math.pi, "E": math.e}


class Expression(NamedTuple):
    name: str
    variables: list
    low: np.ndarray
    high: np.ndarray
    body: list

    def __call__(self, x, library, number):
        """`number` makes a constant of `library`. Constants are float32 values in every library."""
        return _value(self.body, dict(zip(self.variables, x)), library, number)


def _value(term, scope, library, number):
    if isinstance(term, str):
        return scope[term] if term in scope else number(float(np.float32(_number(term))))
    head, *rest = term
    if head in ("!", "cast"):  # A change of precision: everything is float32 here.
        return _value(rest[-1], scope, library, number)
    if head in ("let", "let*"):
        inner = dict(scope)
        for name, bound in rest[0]:
            inner[name] = _value(bound, inner if head == "let*" else scope, library, number)
        return _value(rest[1], inner, library, number)
    args = [_value(part, scope, library, number) for part in rest]
    if head == "-" and len(args) == 1:
        return -args[0]
    return (_ARITHMETIC.get(head) or getattr(library, {"pow": "power"}.get(head, head)))(*args)


def _number(text):
    return _CONSTANTS.get(text) or float(Fraction(text))


def _forms(text):
    stack = [[]]
    for token in re.findall(r'"[^"]*"|;.*|[()\[\]]|[^\s()\[\]]+', text):
        if token in "([":
            stack.append([])
        elif token in ")]":
            done = stack.pop()
            stack[-1].append(done)
        elif not token.startswith(";"):
            stack[-1].append(token)
    return stack[0]


def _bounds(term, scope):
    """(variable, 0 for a low bound or 1 for a high one, the nearest float32 inside)"""
    head, *rest = term
    if head == "let":
        yield from _bounds(rest[1], {name: _value(v, scope, np, float) for name, v in rest[0]})
    elif head == "and":
        for part in rest:
            yield from _bounds(part, scope)
    else:
        chain = rest if head.startswith("<") else rest[::-1]
        for pair in zip(chain, chain[1:]):
            for side in (0, 1):
                limit, name = pair[side], pair[1 - side]
                try:
                    is_plain = isinstance(limit, str) and limit not in scope
                    exact = _number(limit) if is_plain else _value(limit, scope, np, float)
                except ValueError:
                    continue
                bound, inward = np.float32(exact), 1 - 2 * side
                room = (float(bound) - exact) * inward
                if room < 0 or (room == 0 and not head.endswith("=")):
                    bound = np.nextafter(bound, np.float32(inward * np.inf))
                yield name, side, bound


def read(folder):
    with open(folder / "index.csv", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        if (row["control"], row["precondition"]) == ("straight", "box"):
            forms = _forms((folder / row["file"]).read_text(encoding="utf-8"))
            form = next(form for form in forms if f'"{row["name"]}"' in form)
            arguments = next(part for part in form if isinstance(part, list))
            variables = [a if isinstance(a, str) else a[-1] for a in arguments]
            ends = {(name, side): b for name, side, b in _bounds(form[form.index(":pre") + 1], {})}
            low, high = (np.float32([ends[name, side] for name in variables]) for side in (0, 1))
            yield Expression(row["name"], variables, low, high, form[-1])

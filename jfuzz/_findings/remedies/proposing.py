"""Applies the table to the source around a site, and gives the edits that are worth a try."""

from __future__ import annotations

import ast
import collections
import functools
import math
from collections.abc import Callable, Iterator

import jax.numpy as jnp
import numpy as np

from jfuzz._core.types import Site, is_inexact
from jfuzz._findings.remedies import table
from jfuzz._findings.remedies.source import Edit, Source, compiled
from jfuzz._findings.remedies.terms import Reader, Term, Writer, made, number
from jfuzz._jaxpr.program import Node, Program

Row = tuple[Term, Term]
Bound = dict[str, Term]  # What the letters of a row stand for.
_LEAST_GAIN = 5  # In `table.RISKS`. Less is only tidying.
_SURE_GAIN = table.RISKS["log"]  # More means that a logarithm has met the exponential under it.
_KEPT_FORMS = 2  # Of those that end in the same operation. Some rows match almost anything.
_MOST_TERMS = 3000  # That are rewritten for one expression, so that any table comes to an end.
_HARMLESS = 1, 0.5  # Operands for a branch that a `where` leaves out. Most functions take both.
_DROPPED = "The outer where drops this value, but not its gradient."


@functools.cache
def _rows(text: str) -> dict[str, list[Row]]:
    """By the operation that they replace."""
    rows = collections.defaultdict(list)
    for line in text.splitlines():
        if "->" in line:
            sides = (ast.parse(side.strip(), mode="eval").body for side in line.split("->"))
            old, new = map(Reader().term, sides)
            rows[old.op].append((old, new))
    return dict(rows)


def _risk(term: Term) -> int:
    def own(part: Term) -> int:
        if all(arg.op == "number" for arg in part.args):
            return 0
        is_scaling = part.op == "div" and part.args[1].op == "number"
        return 1 if is_scaling else table.RISKS.get(part.op, 1)

    return sum(map(own, term.parts()))


class _Rewriter:
    """With `combines`, rows also apply to what other rows have made."""

    def __init__(self, rows: str, combines: bool = False) -> None:
        self.rows, self.combines = _rows(rows), combines
        self._forms: dict[Term, list[Term]] = {}

    def forms(self, term: Term) -> list[Term]:
        """The others that it can be written in, the least risky first."""
        if term not in self._forms:
            self._forms[term], found = [], []  # A row that leads back to it finds nothing.
            for old, new in self.rows.get(term.op, ()) if len(self._forms) < _MOST_TERMS else ():
                for bound in self._matches(old, term, {}):
                    if form := self._filled(new, bound):
                        found += [form, *self._further(form)]
            by_op: dict[str, list[Term]] = collections.defaultdict(list)
            for form in sorted(dict.fromkeys(found), key=_risk):
                by_op[form.op] += [form] if form != term else []
            kept = (form for some in by_op.values() for form in some[:_KEPT_FORMS])
            self._forms[term] = sorted(kept, key=_risk)
        return self._forms[term]

    def _further(self, term: Term) -> list[Term]:
        return self.forms(term) if self.combines else []

    def _matches(self, pattern: Term, term: Term, bound: Bound) -> Iterator[Bound]:
        if pattern.op == "name":
            if bound.get(letter := pattern.options[0], term) == term:
                yield bound | {letter: term}
            return
        if pattern.op == "neg" and (term.number or 0) < 0:
            term = Term("neg", (made("neg", (term,)),))
        if (pattern.op, len(pattern.args)) != (term.op, len(term.args)):
            return
        if pattern.options == ("**k",):
            if bound.get("k", term).options != term.options:
                return
            bound = bound | {"k": term}
        elif pattern.options != term.options:
            return
        for args in (term.args, term.args[::-1]) if term.op in ("add", "mul") else (term.args,):
            yield from self._all_match(pattern.args, args, bound)

    def _all_match(
        self, patterns: tuple[Term, ...], terms: tuple[Term, ...], bound: Bound
    ) -> Iterator[Bound]:
        if not patterns:
            yield bound
            return
        for form in (terms[0], *(self._further(terms[0]) if patterns[0].args else ())):
            for more in self._matches(patterns[0], form, bound):
                yield from self._all_match(patterns[1:], terms[1:], more)

    def _filled(self, pattern: Term, bound: Bound) -> Term | None:
        """Each new part is in its best form. What the letters stand for stays as it is."""
        if pattern.op == "name":
            return bound[pattern.options[0]]
        args = []
        for part in pattern.args:
            if not (arg := self._filled(part, bound)):
                return None
            args.append(min([arg, *(self._further(arg) if part.args else ())], key=_risk))
        if pattern.op == "ratio":
            return _cancelled(*args)
        options = bound["k"].options if pattern.options == ("**k",) else pattern.options
        return made(pattern.op, tuple(args), options)


def _factors(term: Term, power: int) -> Iterator[tuple[Term, int]]:
    if term.op == "neg":
        yield number(-1), 1
    signs = {"mul": (1, 1), "div": (1, -1), "neg": (1,), "square": (2,)}.get(term.op)
    if not signs:
        yield term, power
    for arg, sign in zip(term.args, signs or ()):
        yield from _factors(arg, power * sign)


def _cancelled(top: Term, bottom: Term) -> Term | None:
    """Their quotient, if they have a factor in common."""
    above, below = [*_factors(top, 1)], [*_factors(bottom, -1)]
    if not any(factor.op != "number" and factor in dict(below) for factor, _ in above):
        return None
    powers = collections.Counter[Term]()
    for factor, power in (*above, *below):
        powers[factor] += power
    result = number(math.prod(f.number**p for f, p in powers.items() if f.number))
    for factor, power in powers.items():
        for _ in range(abs(power) if factor.op != "number" else 0):
            is_first = result == number(1) and power > 0
            result = factor if is_first else made("mul" if power > 0 else "div", (result, factor))
    return result


def _spelled_out(term: Term, definitions: _Rewriter) -> Term:
    term = term._replace(args=tuple(_spelled_out(arg, definitions) for arg in term.args))
    return next((_spelled_out(form, definitions) for form in definitions.forms(term)), term)


def _binding(node: ast.expr) -> int:
    """How tightly it holds together beside an operator."""
    ranks = {ast.Add: 1, ast.Sub: 1, ast.USub: 3, ast.Pow: 4}
    ranks |= dict.fromkeys([ast.Mult, ast.Div, ast.MatMult], 2)
    return ranks.get(type(node.op), 0) if isinstance(node, ast.BinOp | ast.UnaryOp) else 5


def _edits(reader: Reader, term: Term, note: str = "", is_guard: bool = False) -> Iterator[Edit]:
    """The one that writes `term` at the reader's root, if Python allows it there."""
    source, old = reader.source, reader.root
    assert source and old
    text = Writer(reader, _spelled_out(term, _Rewriter(table.DEFINITIONS))).text()
    if not text:
        return
    operators = ast.BinOp, ast.UnaryOp, ast.Attribute, ast.Subscript
    binds_less = _binding(ast.parse(text, mode="eval").body) < _binding(old)
    needs_brackets = binds_less and isinstance(source.parents[old], operators)
    edit = Edit(source, old, f"({text})" if needs_brackets else text, note, is_guard)
    try:
        compiled((edit,), "")
    except SyntaxError:  # Some places in a comprehension allow no `:=`.
        return
    yield edit


def proposals(
    program: Program, site: Site, read: Callable[[str], Source], only_sure: bool = False
) -> list[Edit]:
    """The exact ones come first, by how much risk they remove, and then the guards.

    With `only_sure`, there are just those that are worth showing without a check.
    """
    source = read(site.file)
    spans = {span: node for node in program.walk() if (span := node.origin.span)}
    places = {span.place for span in spans if span.code.co_filename == site.file}
    ran = [e for place in sorted(places) if (e := source.expression(place))]
    exact: list[tuple[int, Edit]] = []
    others: list[Edit] = []
    for fault, node in _at_fault(program, site, source).items():
        near = [root for root in ran if source.scope(root) is source.scope(fault)]
        exact += (found for root in near for found in _identities(source, root, fault))
        others += (edit for root in near for edit in _second_wheres(source, root, fault))
        # A root in a divisor has no slope at 0 either, so that is the place for the guard.
        divisor = Reader(source, fault).term(fault).args[1:] if node.name == "div" else ()
        for root in near:
            if any(Reader(source, root).term(root) in term.parts() for term in divisor):
                others += _guards(source, root, "sqrt", node)
        others += _guards(source, fault, node.name, node)
    if only_sure:
        exact, others = [(gain, edit) for gain, edit in exact if gain > _SURE_GAIN], []
    ranked = [edit for _, edit in sorted(exact, key=lambda e: (-e[0], len(e[1].new)))]
    return [*{(edit.old, edit.new): edit for edit in (*ranked, *others)}.values()]


def _at_fault(program: Program, site: Site, source: Source) -> dict[ast.expr, Node]:
    found: dict[ast.expr, Node] = {}
    for node in program.walk():
        if node.name == site.primitive and node.origin.location == (site.file, site.line):
            span = node.origin.span
            is_own = span and (span.code.co_filename, span.place[0]) == (site.file, site.line)
            if span and is_own and (expression := source.expression(span.place)):
                found.setdefault(expression, node)
    return found


def _identities(source: Source, root: ast.expr, fault: ast.expr) -> Iterator[tuple[int, Edit]]:
    """For `root`, with their gain. They do away with the fault, or change what it reads."""
    reader = Reader(source, root)
    term, culprit = reader.term(root), Reader(source, fault).term(fault)
    if culprit in term.parts() or term in culprit.parts():
        for form in _Rewriter(table.IDENTITIES, combines=True).forms(term):
            gain = _risk(term) - _risk(form)
            if gain >= _LEAST_GAIN and culprit not in form.parts():
                yield from ((gain, edit) for edit in _edits(reader, form))


def _second_wheres(source: Source, root: ast.expr, fault: ast.expr) -> Iterator[Edit]:
    """If `root` is a `where` that leaves the fault out, the same choice on the fault's operand."""
    reader = Reader(source, fault)
    culprit, choice = reader.term(fault), reader.term(root)
    if (choice.op, len(choice.args)) != ("where", 3) or culprit.op in ("opaque", "moved"):
        return
    condition, *sides = (culprit in arg.parts() for arg in choice.args)
    if condition or sides.count(True) != 1:
        return
    risky = int(culprit.op == "div")
    for harmless in map(number, _HARMLESS):
        args = [*culprit.args]
        picked = (args[risky], harmless) if sides[0] else (harmless, args[risky])
        args[risky] = Term("where", (choice.args[0], *picked))
        yield from _edits(reader, culprit._replace(args=tuple(args)), _DROPPED)


def _guards(source: Source, root: ast.expr, name: str, node: Node) -> Iterator[Edit]:
    """Those for the primitive `name`, with constants for the dtype of `node`."""
    if not is_inexact(result := node.outputs[0].aval):
        return
    info, reader = jnp.finfo(result.dtype), Reader(source, root)
    has_range = info.maxexp >= np.finfo(np.float32).maxexp
    sizes = {
        "tiny": "1e-24" if has_range else "1e-4",  # The slope of `rsqrt` is still finite there.
        "small": "1e-16" if has_range else "1e-4",  # So is that of a quotient by two norms.
        "huge": "1e9" if has_range else "1e4",
        "gap": {"float16": "1e-3", "bfloat16": "1e-2"}.get(info.dtype.name, "1e-6"),
        "most": f"{float(info.max):g}",
    }
    for primitive, row, change in table.GUARDS:
        if primitive == name:
            for form in _Rewriter(row.format(**sizes)).forms(reader.term(root)):
                yield from _edits(reader, form, change.format(**sizes), is_guard=True)

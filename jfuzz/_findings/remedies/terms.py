"""Reads an expression of the source as a term, and writes a term in the user's own names."""

from __future__ import annotations

import ast
import collections
import copy
import itertools
import math
import operator
import re
from collections.abc import Callable
from typing import NamedTuple

from jfuzz._findings.remedies.source import Source, module_with, names_in

_MOST_INLINED = 6  # Named temporaries, one inside another. No formula is deeper.
_OPERATORS: dict[type[ast.AST], str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"},
    **{ast.USub: "neg", ast.Lt: "less", ast.Eq: "equal", ast.MatMult: "matmul"},
}
_SYNONYMS = {
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "power": "pow", "negative": "neg"},
    **{"expit": "sigmoid", "logistic": "sigmoid", "acos": "arccos", "asin": "arcsin"},
    **{"atanh": "arctanh", "atan2": "arctan2", "dot": "matmul"},
}
_FOLDED: dict[str, Callable[..., float]] = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")
}
_ALONG_AN_AXIS = {"sum", "mean", "prod", "var", "std", "logsumexp", "softmax", "log_softmax"}
_OF_DISTRIBUTIONS = {"pdf", "pmf", "cdf", "sf"}
_MOVES = re.compile(
    "reshape|ravel|flatten|squeeze|expand_dims|transpose|swapaxes|moveaxis|take|take_along_axis"
    r"|diag|diagonal|stop_gradient|astype|convert_element_type|b?float\d+\w*"
)
# How an operation is written, unless it is a plain call.
_FORMS = {
    **{"add": "_0 + _1", "sub": "_0 - _1", "mul": "_0 * _1", "div": "_0 / _1", "neg": "-_0"},
    **{"pow": "_0 ** _1", "square": "_0 ** 2", "less": "_0 < _1", "equal": "_0 == _1"},
    "matmul": "_0 @ _1",
    "matmul_of_exp": "{logsumexp}(_0, axis=-1, b=_1)",
    "logdet": "{slogdet}(_0)[1]",
    "weighted_logsumexp": "{logsumexp}(_0, b=_1{options})",
    **{name: f"_0.{name}(_1{{options}})" for name in _OF_DISTRIBUTIONS},
    **{f"log{name}": f"_0.log{name}(_1{{options}})" for name in _OF_DISTRIBUTIONS},
}


class Term(NamedTuple):
    """An expression, whatever its spelling. `options` are its other parts, as text."""

    op: str
    args: tuple[Term, ...] = ()
    options: tuple[str, ...] = ()

    @property
    def number(self) -> float | None:
        return float(self.options[0]) if self.op == "number" else None

    def parts(self) -> set[Term]:
        """Itself, and all the terms in it."""
        return {self}.union(*(arg.parts() for arg in self.args))


def number(value: float) -> Term:
    return Term("number", options=(repr(float(value)),))


def made(op: str, args: tuple[Term, ...], options: tuple[str, ...] = ()) -> Term:
    """In the one form that the table knows."""
    if op in _FOLDED and all(arg.op == "number" for arg in args):
        return number(_FOLDED[op](*(arg.number for arg in args)))
    if (op, args[1:]) in (("pow", (number(2),)), ("mul", args[:1])):
        return Term("square", args[:1])
    if op == "add" and (signs := [arg.op == "neg" for arg in args]).count(True) == 1:
        return Term("sub", (args[signs[0]], *args[signs[1]].args))
    if op.endswith("softmax"):
        options = tuple(option for option in options if not option.startswith("keepdims"))
    return Term(op, args, options)


class Reader:
    """Reads expressions with their temporaries inlined, for use at `root`; or else the table's."""

    def __init__(self, source: Source | None = None, root: ast.expr | None = None) -> None:
        self.source, self.root = source, root
        self.spellings: dict[Term, ast.expr] = {}  # Of the terms that can be named at `root`.

    def term(self, node: ast.expr, depth: int = 0) -> Term:
        term = self._term(node, depth)
        if self.source and self.root and self.source.means_the_same(node, self.root):
            if isinstance(node, ast.Name) or term not in self.spellings:
                self.spellings[term] = node
        return term

    def _term(self, node: ast.expr, depth: int) -> Term:
        def read(*nodes: ast.expr) -> tuple[Term, ...]:
            return tuple(self.term(each, depth) for each in nodes)

        match node:
            case ast.Constant(int(value) | float(value)):
                return number(value)
            case ast.Name("inf") | ast.Attribute(attr="inf"):
                return number(math.inf)
            case ast.Call(ast.Name("float"), [ast.Constant("inf" | "-inf" as text)]):
                return number(float(text))
            case ast.Name(name):
                binding = self.source.binding(node) if self.source else None
                # A named number is a setting, which the user may change.
                is_formula = binding and not isinstance(binding.value, ast.Constant)
                if binding and binding.value and is_formula and depth < _MOST_INLINED:
                    return self.term(binding.value, depth + 1)
                return Term("name", options=(name, str(binding and binding.end)))
            case ast.BinOp(a, sign, b) | ast.Compare(a, [sign], [b]) if type(sign) in _OPERATORS:
                return made(_OPERATORS[type(sign)], read(a, b))
            case ast.UnaryOp(ast.USub(), a):
                return made("neg", read(a))
            case ast.Subscript(a) | ast.Attribute(a, "T" | "mT"):
                return _moved(node, a, *read(a))
            case ast.Call() if term := self._call(node, read):
                return term
        children = (child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr))
        return Term("opaque", read(*children), (ast.dump(node),))

    def _call(self, call: ast.Call, read: Callable[..., tuple[Term, ...]]) -> Term | None:
        """It goes by the function's name alone: a wrong guess makes a fix that fails its check."""
        name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
        owner = call.func.value if isinstance(call.func, ast.Attribute) else None
        is_method = bool(owner and self.source and not self.source.is_module(owner))
        name, args = _SYNONYMS.get(name, name), call.args
        options = sorted(map(ast.unparse, call.keywords))
        if owner and name in _OF_DISTRIBUTIONS and args:
            is_normal = ast.unparse(owner).endswith("norm") and len(args) == 1 and not options
            if is_normal and name == "cdf":
                return Term("ndtr", read(*args))
            return Term(name, read(owner, args[0]), (*map(ast.unparse, args[1:]), *options))
        args = [owner, *args] if owner and is_method else args
        if self.source and _MOVES.fullmatch(name) and args:
            return _moved(call, args[0], *read(args[0]))
        if name in _ALONG_AN_AXIS and len(args) == 2:
            args, options = args[:1], sorted([f"axis={ast.unparse(args[1])}", *options])
        elif is_method and name not in _ALONG_AN_AXIS:
            return None
        is_known = not self.source or name in _FORMS or module_with(name)
        return made(name, read(*args), tuple(options)) if is_known and args else None


def _moved(node: ast.expr, operand: ast.expr, term: Term) -> Term:
    """Its option is its text, with a gap for the operand."""
    return Term(
        "moved", (term,), (ast.unparse(copy.deepcopy(node, {id(operand): ast.Name("_0")})),)
    )


class Writer:
    """Writes one term. What it holds twice gets a name where it first appears."""

    def __init__(self, reader: Reader, whole: Term) -> None:
        assert reader.source and reader.root
        self.source, self.spellings, self.whole = reader.source, reader.spellings, whole
        self.taken = names_in(self.source.scope(reader.root))
        self.uses = collections.Counter[Term]()
        self.names: dict[Term, str] = {}
        self._count(whole)

    def _count(self, term: Term) -> None:
        self.uses[term] += 1
        for arg in term.args if self.uses[term] == 1 and not self._is_whole(term) else ():
            self._count(arg)

    def _is_whole(self, term: Term) -> bool:
        return term.op == "opaque" or isinstance(self.spellings.get(term), ast.Name)

    def text(self) -> str | None:
        """None if it needs a value that has no name at that place."""
        if any(term.op in ("name", "opaque") for term in self.uses.keys() - self.spellings.keys()):
            return None
        text = ast.unparse(self._written(self.whole, False))
        return re.sub(r"(?<=\d)e\+?(-?)0(?=\d)", r"e\1", text)  # Python writes 1e-06.

    def _written(self, term: Term, is_argument: bool) -> ast.expr:
        if term in self.names:
            return ast.Name(self.names[term])
        node = self._spelled(term)
        is_worth_a_name = any(isinstance(n, ast.Call | ast.BinOp) for n in ast.walk(node))
        if self.uses[term] == 1 or not (is_worth_a_name or term.op == "less"):
            return node
        wanted = "small" if term.op == "less" else "t"
        names = itertools.chain([wanted], "uvw", (f"t{n}" for n in itertools.count()))
        self.names[term] = next(n for n in names if n not in {*self.taken, *self.names.values()})
        text = f"{self.names[term]} := {ast.unparse(node)}"
        return ast.Name(text if is_argument else f"({text})")  # `unparse` would add brackets.

    def _spelled(self, term: Term) -> ast.expr:
        if (value := term.number) is not None:
            digits = ast.Name(_shortest(abs(value)))
            return ast.UnaryOp(ast.USub(), digits) if value < 0 else digits
        repeated = (p for p in term.parts() - {term} if self.uses[p] > 1 and p.args)
        if term in self.spellings and (self._is_whole(term) or all(map(self._is_whole, repeated))):
            return self.spellings[term]
        form = ast.parse(self._form(term), mode="eval").body
        gaps = {n.id: n for n in ast.walk(form) if isinstance(n, ast.Name)}
        filled = {
            id(gap): self._written(arg, gap in getattr(form, "args", ()))
            for n, arg in enumerate(term.args)
            for gap in [gaps[f"_{n}"]]
        }
        return copy.deepcopy(form, filled)

    def _form(self, term: Term) -> str:
        if term.op == "moved":
            return term.options[0]
        if term.op == "count":
            axes = [option[len("axis=") :] for option in term.options if option.startswith("axis=")]
            return f"_0.shape[{axes[0]}]" if axes else "_0.size"
        gaps = ", ".join(f"_{n}" for n in range(len(term.args)))
        form = _FORMS.get(term.op, f"{{{term.op}}}({gaps}{{options}})")
        options = "".join(f", {option}" for option in term.options)
        return re.sub(
            r"{(\w+)}", lambda m: options if m[1] == "options" else self.source.named(m[1]), form
        )


def _shortest(value: float) -> str:
    return f"{value:g}" if float(f"{value:g}") == value else f"{value:.15g}"

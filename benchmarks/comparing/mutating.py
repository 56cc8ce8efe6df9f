"""Faults of one line each, made from a file's source: a constant, an operator, an axis, a
comparison or a dropped term."""

import ast
import importlib.util
import pathlib
import sys
from typing import NamedTuple

OPERATORS = {ast.Add: "-", ast.Sub: "+", ast.Mult: "/", ast.Div: "*"}
COMPARISONS = {
    ast.Lt: ("<=", ">"),
    ast.LtE: ("<", ">="),
    ast.Gt: (">=", "<"),
    ast.GtE: (">", "<="),
    ast.Eq: ("!=",),
    ast.NotEq: ("==",),
}


class Mutant(NamedTuple):
    kind: str
    line: int
    start: int
    end: int
    text: str

    def applied_to(self, source):
        lines = source.split("\n")
        line = lines[self.line - 1]
        lines[self.line - 1] = line[: self.start] + self.text + line[self.end :]
        return "\n".join(lines)


def mutants(source, functions):
    """Those inside the named functions of the file."""
    chosen = [n for n in ast.parse(source).body if getattr(n, "name", None) in functions]
    statements = [statement for function in chosen for statement in function.body]
    nodes = [node for statement in statements for node in ast.walk(statement)]
    axes = {node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == "axis"}
    inside_axes = {inner for node in axes for inner in ast.walk(node)}
    for node in nodes:
        if isinstance(node, ast.expr) and node.lineno == node.end_lineno:
            changes = _axes(node) if node in axes else () if node in inside_axes else _changes(node)
            for kind, text in changes:
                yield Mutant(kind, node.lineno, node.col_offset, node.end_col_offset, text)


def _axes(node):
    return [("axis", text) for text in ("0", "1", "-1", "-2") if text != ast.unparse(node)]


def _changes(node):
    match node:
        case ast.Constant(float(number)):
            is_small = 0 < abs(number) < 1e-2
            yield "constant", repr(number * 10 if is_small else round(number * 1.1 or 0.1, 9))
        case ast.Constant(int(number)) if not isinstance(number, bool):
            yield "constant", repr(number + 1)
        case ast.BinOp(left, operator, right) if type(operator) in OPERATORS:
            a, b = (f"({ast.unparse(side)})" for side in (left, right))
            yield "operator", f"({a} {OPERATORS[type(operator)]} {b})"
            yield "dropped term", a
        case ast.Compare(left, [operator], [right]):
            for other in COMPARISONS.get(type(operator), ()):
                yield "comparison", f"(({ast.unparse(left)}) {other} ({ast.unparse(right)}))"


def imported(source, path):
    """The source as a module of its own, in a file that tracebacks can name."""
    path = pathlib.Path(path)
    path.write_text(source, encoding="utf-8")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def placement(site, path, line, within):
    """Whether a site is `within` so many lines of the fault, and if not, whether it was sure."""
    if site is None:
        return "no line"
    if site.file == str(path) and abs(site.line - line) <= within:
        return "placed"
    is_stretch = any(words in site.evidence for words in ("stretch", "further on", "Or the fault"))
    return "stretch" if is_stretch else "wrong line"

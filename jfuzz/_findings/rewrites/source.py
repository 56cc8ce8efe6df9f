"""Says a rewrite in the words of the user's own source."""

from __future__ import annotations

import ast
import copy
import functools
import linecache
import os
import warnings
from typing import NamedTuple

from jfuzz._findings.rewrites.graph import Operand, Rewrite
from jfuzz._jaxpr.program import Node

_OPERATORS = {
    "add": ast.Add,
    "sub": ast.Sub,
    "mul": ast.Mult,
    "div": ast.Div,
    "pow": ast.Pow,
    "integer_pow": ast.Pow,
}
# The functions whose arguments are a primitive's operands, besides the one of the same name.
_SPELLINGS = {
    "acos": "arccos",
    "asin": "arcsin",
    "atanh": "arctanh",
    "acosh": "arccosh",
    "atan2": "arctan2",
    "erf_inv": "erfinv",
    "div": "divide true_divide",
    "pow": "power",
    "integer_pow": "power",
    "logistic": "sigmoid expit",
    "select_n": "where select",
    "neg": "negative",
    "mul": "multiply norm",
    "sub": "subtract softmax",
    "custom_jvp_call": "softmax",
    "sqrt": "norm",
}


class _Written(NamedTuple):
    expression: ast.expr
    module: ast.Module
    text: str


@functools.lru_cache(8)
def _parsed(text: str) -> tuple[ast.Module, dict[tuple[int | None, ...], ast.expr]]:
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(text)
    except (SyntaxError, ValueError):  # The file has been edited since it was imported.
        module = ast.parse("")
    found = (n for n in ast.walk(module) if isinstance(n, ast.Call | ast.BinOp | ast.UnaryOp))
    return module, {(n.lineno, n.col_offset, n.end_lineno, n.end_col_offset): n for n in found}


def _written(node: Node) -> _Written | None:
    if not (span := node.origin.span):
        return None
    text = "".join(linecache.getlines(span.code.co_filename))
    module, expressions = _parsed(text)
    return _Written(expressions[span.place], module, text) if span.place in expressions else None


def name_called(node: Node) -> str:
    """The last part of the name of the function that the source calls for this operation."""
    call = (written := _written(node)) and written.expression
    function = call.func if isinstance(call, ast.Call) else None
    return getattr(function, "attr", None) or getattr(function, "id", "")


def _arguments(node: Node) -> list[ast.expr] | None:
    """The source of each operand, if the source asks for this very operation."""
    match (written := _written(node)) and written.expression:
        case ast.BinOp(left, operator, right) if type(operator) is _OPERATORS.get(node.name):
            return [left, right]
        case ast.UnaryOp(ast.USub(), operand) if node.name == "neg":
            return [operand]
        case ast.Call(args=args) if name_called(node) in (
            node.name,
            *_SPELLINGS.get(node.name, "").split(),
        ):
            if not any(isinstance(argument, ast.Starred) for argument in args):
                return [*args[:1], *args[:0:-1]] if node.name == "select_n" else args
    return None


def can_be_written(rewrite: Rewrite) -> bool:
    return bool(rewrite.sentence) or _is_users_own(rewrite.root)


def _is_users_own(node: Node) -> bool:
    """Not if the operation is only a part of what some library function does."""
    span = node.origin.span
    is_users = span and (span.code.co_filename, span.place[0]) in node.origin.user_frames
    return bool(is_users) and not (_written(node) and _arguments(node) is None)


def in_words(rewrite: Rewrite, site_file: str) -> str:
    span = rewrite.root.origin.span
    file, line = (span.code.co_filename, span.place[0]) if span else rewrite.root.origin.location
    where = f"On line {line}" + f" of {os.path.basename(file)}" * (file != site_file)
    code = _code(rewrite) if _is_users_own(rewrite.root) else None
    if rewrite.sentence and not code:
        return f"{where}, {rewrite.sentence}"
    old, new = code or (rewrite.old, rewrite.new)
    lines = f"{where}, replace", f"    {old}", "with", f"    {new}", rewrite.note
    return "\n".join(filter(None, lines))


def _code(rewrite: Rewrite) -> tuple[str, str] | None:
    """The user's expression and its replacement, if the operands can be named at that place."""
    written = _written(rewrite.root)
    operands = {name: _operand(operand, rewrite.root) for name, operand in rewrite.operands.items()}
    if not (written and all(operands.values())):
        return None

    class Filled(ast.NodeTransformer):
        def visit_Name(self, name: ast.Name) -> ast.expr:
            return copy.deepcopy(operands.get(name.id)) or name

        def visit_Constant(self, constant: ast.Constant) -> ast.expr:
            return ast.Name(
                ast.get_source_segment(rewrite.new, constant) or ""
            )  # As it is spelled.

    old, new = written.expression, Filled().visit(ast.parse(rewrite.new, mode="eval").body)
    is_alike = type(getattr(new, "op", None)) is type(getattr(old, "op", None))
    binds_tightly = is_alike or isinstance(new, ast.Call | ast.Name | ast.Attribute | ast.Subscript)
    as_typed = old.lineno == old.end_lineno and ast.get_source_segment(written.text, old)
    return as_typed or ast.unparse(old), ast.unparse(
        new
    ) if binds_tightly else f"({ast.unparse(new)})"


def _operand(operand: Operand, root: Node) -> ast.expr | None:
    arguments, written = _arguments(operand.node), _written(root)
    here, there = root.origin.span, operand.node.origin.span
    if not (arguments and written and here and there and here.code is there.code):
        return None
    if (
        operand.place >= len(arguments)
        or root.origin.user_frames[1:] != operand.node.origin.user_frames[1:]
    ):
        return None
    argument = arguments[operand.place]
    names = {node.id for node in ast.walk(argument) if isinstance(node, ast.Name)}
    first, last = sorted([here.place[0], there.place[0]])
    for statement in ast.walk(written.module):
        # A name must mean at the root what it meant where it was read.
        if isinstance(statement, ast.stmt) and first <= (statement.end_lineno or 0) < last:
            stored = (n for n in ast.walk(statement) if isinstance(getattr(n, "ctx", 0), ast.Store))
            if any(getattr(node, "id", "") in names for node in stored):
                return None
    return argument

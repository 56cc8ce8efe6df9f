"""A file of the user's: what its names mean, and how to run it with some expressions replaced."""

from __future__ import annotations

import ast
import contextlib
import copy
import functools
import gc
import linecache
import os
import threading
import types
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax

Position = tuple[int, int]  # A line and a column.
# Where a function is looked for, in this order.
_MODULES = {
    "jax.numpy": jax.numpy,
    "jax.nn": jax.nn,
    "jax.scipy.special": jax.scipy.special,
    "jax.numpy.linalg": jax.numpy.linalg,
    "jax.lax": jax.lax,
}
_USUAL_MODULE_NAMES = {"jax", "jnp", "np", "lax", "nn"}  # They may be imported inside a function.
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda

# The edits that this thread runs. It is part of the key of JAX's cache of traces, so a jitted
# function neither answers from an old trace nor keeps an edited one.
_in_force = jax.make_user_context("")
_swapping = threading.RLock()


def module_with(function: str) -> str:
    return next((name for name, module in _MODULES.items() if function in vars(module)), "")


def start_of(node: ast.expr | ast.stmt) -> Position:
    return node.lineno, node.col_offset


def end_of(node: ast.expr | ast.stmt) -> Position:
    return node.end_lineno or 0, node.end_col_offset or 0


def names_in(code: ast.AST) -> set[str]:
    return {getattr(n, "id", None) or getattr(n, "arg", None) or "" for n in ast.walk(code)}


class Binding(NamedTuple):
    end: Position
    value: ast.expr | None  # None if that isn't known, as after a branch or an unpacking.


class _Divisions(ast.NodeTransformer):
    """Spells `a /= b` out, so that its quotient is an expression that can be replaced."""

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        if not (isinstance(node.op, ast.Div) and isinstance(node.target, ast.Name)):
            return node
        read = ast.copy_location(ast.Name(node.target.id, ast.Load()), node.target)
        quotient = ast.copy_location(ast.BinOp(read, node.op, node.value), node)
        return ast.copy_location(ast.Assign([node.target], quotient), node)


class Source:
    def __init__(self, file: str) -> None:
        self.file, self.text = file, "".join(linecache.getlines(file))
        try:
            with warnings.catch_warnings(action="ignore"):
                self.tree = ast.parse(self.text)
        except (SyntaxError, ValueError):  # It isn't Python, or was edited since it was imported.
            self.tree = ast.parse("")
        self.tree = _Divisions().visit(self.tree)
        self.parents = {
            child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)
        }
        self.names = names_in(self.tree)

    @functools.cached_property
    def functions(self) -> list[types.FunctionType]:
        """Those of this file that exist now, wherever they are kept."""
        alive = (f for f in gc.get_objects() if type(f) is types.FunctionType)
        return [f for f in alive if f.__code__.co_filename == self.file]

    @property
    def globals(self) -> dict[str, object]:
        return self.functions[0].__globals__ if self.functions else {}

    def expression(self, place: tuple[int, int, int, int]) -> ast.expr | None:
        """Python starts the place of a method's call on the line of the method's name."""
        ending = [n for n in self._expressions if end_of(n) == place[2:]]
        calls = (n for n in ending if isinstance(n, ast.Call) and n.lineno < place[0])
        return next((n for n in ending if start_of(n) == place[:2]), next(calls, None))

    @functools.cached_property
    def _expressions(self) -> list[ast.expr]:
        kinds = ast.Call, ast.BinOp, ast.UnaryOp, ast.Subscript
        return [node for node in self.parents if isinstance(node, kinds)]

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            yield (node := self.parents[node])

    def scope(self, node: ast.AST) -> ast.AST:
        return next((n for n in self.around(node) if isinstance(n, _FUNCTIONS)), self.tree)

    @functools.cached_property
    def _stores(self) -> dict[tuple[ast.AST, str], list[ast.Name]]:
        stores: dict[tuple[ast.AST, str], list[ast.Name]] = {}
        for node in self.parents:
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                stores.setdefault((self.scope(node), node.id), []).append(node)
        return stores

    def binding(self, name: ast.Name, at: ast.expr | None = None) -> Binding | None:
        """The latest assignment to a local name, before the name itself or before `at`."""
        at = at or name
        found = (self._assigned(s, at) for s in self._stores.get((self.scope(at), name.id), ()))
        return max((b for b in found if b.end <= start_of(at)), key=lambda b: b.end, default=None)

    def _assigned(self, store: ast.Name, use: ast.expr) -> Binding:
        statement = next(n for n in self.around(store) if isinstance(n, ast.stmt))
        if not isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign):
            return Binding(end_of(store), None)
        target, value = self.parents[store], statement.value
        if isinstance(target, ast.Tuple):
            is_paired = isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts)
            value = value.elts[target.elts.index(store)] if is_paired else None  # type: ignore[union-attr]
        elif isinstance(statement, ast.AugAssign):
            value = ast.BinOp(store, statement.op, statement.value)
        elif target is not statement:
            value = None
        fields = (field for _, field in ast.iter_fields(self.parents[statement]))
        block = next(f for f in fields if isinstance(f, list) and statement in f)
        always_runs_first = any(node in block for node in self.around(use))
        return Binding(end_of(statement), value if always_runs_first else None)

    def means_the_same(self, node: ast.expr, at: ast.expr) -> bool:
        names = (n for n in ast.walk(node) if isinstance(n, ast.Name))
        pairs = ((self.binding(name), self.binding(name, at)) for name in names)
        return all((here and here.end) == (there and there.end) for here, there in pairs)

    def is_module(self, node: ast.expr) -> bool:
        while isinstance(node, ast.Attribute):
            node = node.value
        first = getattr(node, "id", "")
        return first in _USUAL_MODULE_NAMES or isinstance(self.globals.get(first), types.ModuleType)

    def named(self, function: str) -> str:
        """A function of JAX's, by way of this file's imports."""
        module = module_with(function)
        spellings = [f"{module}.{function}"]
        for name, value in self.globals.items():
            inside = value.__name__ if isinstance(value, types.ModuleType) else None
            if inside and f"{module}.".startswith(f"{inside}."):
                spellings.append(f"{name}{module.removeprefix(inside)}.{function}")
            elif name == function and value is vars(_MODULES[module])[function]:
                spellings.append(name)
        if "jnp" in self.names and module.startswith("jax.numpy"):
            spellings.append(spellings[0].replace("jax.numpy", "jnp"))
        return min(spellings[1:] or spellings, key=len)

    def lacks_jax(self, text: str) -> bool:
        return "jax." in text and "jax" not in self.names and "jax" not in self.globals


class Edit(NamedTuple):
    """`new` takes the place of `old`, and of the same expression elsewhere on its line."""

    source: Source
    old: ast.expr
    new: str
    note: str = ""
    is_guard: bool = False  # Whether it makes another function of it.

    def is_for(self, node: ast.AST) -> bool:
        is_there = isinstance(node, ast.expr) and node.lineno == self.old.lineno
        return is_there and ast.dump(node) == ast.dump(self.old)

    def in_words(self, site_file: str) -> str:
        source, old, new = self[:3]
        file = f" of {os.path.basename(source.file)}" if source.file != site_file else ""
        typed, whole = ast.get_source_segment(source.text, old) or "", source.parents[old]
        if isinstance(whole, ast.Assign) and start_of(whole) == start_of(old):  # As in `a /= b`.
            new = f"{ast.unparse(whole.targets[0])} = {new}"
        typed = ast.unparse(old) if "\n" in typed else typed
        return f"On line {old.lineno}{file}, replace\n    {typed}\nwith\n    {new}"

    def overlaps(self, other: Edit) -> bool:
        pairs = (self, other), (other, self)
        is_inside = (inner.is_for(node) for inner, outer in pairs for node in ast.walk(outer.old))
        return self.source is other.source and any(is_inside)


@contextlib.contextmanager
def written(edits: Sequence[Edit]) -> Iterator[None]:
    """Inside it, and in this thread alone, the user's functions run as if they had been edited.

    Each gets code in which an edited expression is `new if <these edits are in force> else old`.
    """
    key = repr([(edit.source.file, start_of(edit.old), edit.new) for edit in edits] or "")
    with _swapping, _in_force(key), contextlib.ExitStack() as undoing:
        for source in {edit.source for edit in edits}:
            own = tuple(edit for edit in edits if edit.source is source)
            places = {end_of(edit.old) for edit in own}
            codes = {_identity(code, places): code for code in _nested(compiled(own, key))}
            for function in source.functions:
                identity = _identity(function.__code__, places)
                if identity[-1] and identity in codes:
                    undoing.callback(setattr, function, "__code__", function.__code__)
                    function.__code__ = codes[identity]
        yield


def compiled(edits: tuple[Edit, ...], key: str) -> types.CodeType:
    """Their file. It is never run: only the code of its functions is used."""
    source, choices = edits[0].source, {}
    for edit in edits:
        new = edit.new
        if source.lacks_jax(new):
            new = new.replace("jax.", "__import__('jax').")
        test = f"__import__('sys').modules[{__name__!r}]._in_force.value == {key!r}"
        for old in filter(edit.is_for, source.parents):
            choice = ast.parse(f"({new}) if {test} else 0", mode="eval").body
            for node in ast.walk(choice):
                ast.copy_location(node, old)
            choices[id(old)] = choice
            choice.orelse = old  # type: ignore[attr-defined]
    tree, flags = copy.deepcopy(source.tree, choices), ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    return compile(tree, source.file, "exec", flags, dont_inherit=True)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _identity(code: types.CodeType, places: set[Position]) -> tuple[object, ...]:
    """It ends in the edited places that it holds, which tell two lambdas on one line apart."""
    ends = {(line, column) for c in _nested(code) for _, line, _, column in c.co_positions()}
    return code.co_qualname, code.co_firstlineno, code.co_freevars, frozenset(places & ends)

"""Python source that rebuilds an example bit for bit, and the imports that it needs."""

from __future__ import annotations

import ast
import base64
import dataclasses
import keyword
import textwrap
import zlib
from typing import Any

import jax
import numpy as np

from jfuzz._core import values
from jfuzz._core.trees import children_of, is_namedtuple
from jfuzz._core.types import InputError, PyTree, is_key
from jfuzz._results.recipe import import_path

_MOST_SPELLED_OUT = 256  # Elements. Larger arrays are packed.


class Source:
    """Every name is checked and every string goes through `repr`, so data can't become code."""

    def __init__(self) -> None:
        self.standard_imports: set[str] = set()
        self.user_imports: list[str] = []

    def bind(self, alias: str, path: str) -> None:
        """Makes `alias` the thing at `"module:name"`, or with `"module:name()"` what it returns."""
        module, _, name = path.removesuffix("()").partition(":")
        if not all(map(_is_name, [*module.split("."), *name.split(".")])):
            raise InputError(f'{alias} must be named as "module:name", not as {path!r}.')
        first, dot, rest = name.partition(".")
        tail = dot + rest + "()" * path.endswith("()")
        imported = f"_{alias}" if tail else alias
        lines = [f"from {module} import {first}" + f" as {imported}" * (imported != first)]
        lines += [f"{alias} = {imported}{tail}"] * bool(tail)
        self.user_imports += [line for line in lines if line not in self.user_imports]

    def tree(self, tree: PyTree) -> str:
        if tree is None:
            return "None"
        if (children := children_of(tree)) is None:
            return self.array(tree)
        if type(tree) in (list, tuple):
            return _bracketed("[]" if type(tree) is list else "()", [*map(self.tree, tree)])
        if type(tree) is dict:
            return _bracketed("{}", [f"{_constant(k)}: {self.tree(v)}" for k, v in children])
        if is_namedtuple(tree):
            return self._class(tree) + _bracketed("()", [*map(self.tree, tree)])
        if dataclasses.is_dataclass(tree):
            fields = {f.name: getattr(tree, f.name) for f in dataclasses.fields(tree) if f.init}
            traced = dict(children)
            items = [
                f"{k}={self.tree(v) if k in traced else _constant(v)}" for k, v in fields.items()
            ]
            return self._class(tree) + _bracketed("()", items)
        raise _needs_like(f"a {type(tree).__name__}")

    def array(self, leaf: Any) -> str:
        array = values.to_numpy(leaf)
        dtype = f"jnp.{'bool_' if array.dtype == bool else array.dtype.name}"
        if (numbers := _spelled_out(array)) is not None:
            code = f"np.array({numbers}, {dtype})"
            code += f".reshape{array.shape}" * (array.ndim > 1)
        else:
            self.standard_imports |= {"base64", "zlib"}
            packed = base64.b64encode(zlib.compress(array.tobytes())).decode()
            lines = "".join(f'    "{packed[i : i + 80]}"\n' for i in range(0, len(packed), 80))
            code = f"np.frombuffer(zlib.decompress(base64.b64decode(\n{lines})), {dtype})"
            code += f".reshape({array.shape})"
        if is_key(leaf):
            return f"jax.random.wrap_key_data({code}, impl={str(jax.random.key_impl(leaf))!r})"
        return code

    def _class(self, node: PyTree) -> str:
        name = type(node).__name__
        if path := import_path(type(node)):
            self.bind(name, path)
            return name
        if not is_namedtuple(node):
            raise _needs_like(f"a {name}, which can't be imported")
        self.standard_imports.add("collections")
        return f"collections.namedtuple({name!r}, {list(node._fields)!r}, rename=True)"


def _spelled_out(array: np.ndarray) -> str | None:
    """The elements as a Python literal, if there are few and it gives the same bits."""
    if array.size > _MOST_SPELLED_OUT or not np.isfinite(values.widen(array)).all():
        return None
    texts = ["-0.0" if text == "-0" else text for text in map(values.exact, array.flat)]
    if np.array([*map(ast.literal_eval, texts)], array.dtype).tobytes() != array.tobytes():
        return None
    if array.ndim == 0:
        return texts[0]
    lines = textwrap.wrap(", ".join(texts), 60, break_on_hyphens=False)
    return (
        _bracketed("[]", [line.rstrip(",") for line in lines])
        if lines[1:]
        else f"[{''.join(lines)}]"
    )


def _bracketed(brackets: str, items: list[str]) -> str:
    body = "".join(textwrap.indent(item, "    ") + ",\n" for item in items)
    return f"{brackets[0]}\n{body}{brackets[1]}" if items else brackets


def _constant(value: object) -> str:
    try:
        if ast.literal_eval(repr(value)) == value:
            return ascii(value)
    except (ValueError, SyntaxError):
        pass
    raise _needs_like(repr(value))


def _is_name(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text)


def _needs_like(what: str) -> InputError:
    return InputError(
        f"The input holds {what}, and a test can't spell that out. "
        'Name any example with the same structure: like="module:name".'
    )

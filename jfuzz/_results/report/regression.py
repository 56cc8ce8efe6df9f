"""A finding as a pytest file that needs JAX and the user's code, and seldom jfuzz."""

from __future__ import annotations

import dataclasses
import re
import textwrap
from collections.abc import Mapping
from typing import Any

import jax

from jfuzz._core.trees import children_of, needs_x64
from jfuzz._core.types import InputError, PyTree
from jfuzz._frontends.host.faults import is_fatal
from jfuzz._frontends.target import is_array, named_arrays
from jfuzz._results.fields import FindingFields
from jfuzz._results.recipe import Recipe, import_path
from jfuzz._results.report import outline
from jfuzz._results.report.literals import Source
from jfuzz.objectives._base import WITH_REFERENCE, WITH_SEED, kind_of

_SPLIT_PARAMS = """\
# Arrays go in as arguments: compiled in as constants, they could round differently.
leaves, structure = jax.tree.flatten(params)
arrays = [a if isinstance(a, jax.Array | np.ndarray | np.generic) else None for a in leaves]
"""
_JOIN_PARAMS = "structure.unflatten([leaf if a is None else a for a, leaf in zip(arrays, leaves)])"
_NAMED_ITEMS = "*map(x.get, list(inspect.signature(prop).parameters)[: len(x)])"
_WITH_MOVED = """\
moved_params = jax.tree.map_with_path(
    lambda path, a: moved.get(jax.tree_util.keystr(path, simple=True, separator="/"), a), params
)
moved_arrays = [None if a is None else b for a, b in zip(arrays, jax.tree.leaves(moved_params))]
"""
_WITH_NUMPY = """\
def with_numpy(function):
    copy = lambda a: np.array(a) if hasattr(a, "dtype") else a
    return lambda *args: function(*jax.tree.map(copy, args))
"""
_WIDENED = """\
wide = [np.asarray(a, dtype) for a, dtype in zip(jax.tree.leaves(x), {dtypes})]
x = jax.tree.structure(x).unflatten(wide)
"""
_MOST_MOVED = 1 << 20  # Weights in a test, which make about 5 MB of text.
_NUMBERS = "atol", "rtol", "min_loss", "max_norm"

_RETURNS = "jax.block_until_ready({fn}({args}))\n"
_HAS_NUMBERS = "assert any((a == a).any() for a in numbers(y)), 'The output is all NaN.'\n"
_NUMBERS_IN = """\
def numbers(tree):
    return [np.asarray(a) for a in jax.tree.leaves(tree) if jnp.issubdtype(a.dtype, jnp.number)]
"""
_NUMBERS_ON_HOST = """\
def numbers(tree):
    found = []
    for leaf in jax.tree.leaves(tree):
        if np.asarray(leaf).dtype.kind in "biufcV":
            found.append(np.asarray(leaf))
        elif hasattr(leaf, "__dict__"):
            found += numbers(vars(leaf))
    return found
"""


def as_test(finding: FindingFields, given: dict[str, Any]) -> str:
    recipe = finding.recipe
    template, named = _template(finding, recipe) if recipe else (None, {})
    if recipe is None or template is None:
        raise InputError(
            f"A finding of {finding.objective} can't be written as a test that runs without "
            "jfuzz. Save the result, and check it in a test with jfuzz.replay."
        )
    # Moved params need no import if they are plain data, and the given ones play no part.
    has_seed = WITH_SEED in template
    spells_params = not (given.get("params") or has_seed) and _is_plain(finding.params)
    if named or template == _RETURNS:  # They call none of the objective's functions.
        recipe = dataclasses.replace(recipe, functions={})
        given = {name: path for name, path in given.items() if name in ("fn", "params", "like")}
    source, paths = Source(), _paths(recipe, given, recipe.takes_params and not spells_params)
    for alias, path in paths.items():
        source.bind(alias, path)

    if recipe.hosted and not template:
        source.user_imports += [
            _in_a_worker(*item) for item in recipe.hosted.items() if item[0] in paths
        ]

    def spell(example: PyTree) -> str:
        if "like" not in paths:
            return source.tree(example)
        return f"jax.tree.structure(like).unflatten({source.tree(jax.tree.leaves(example))})"

    body = f"x = {spell(finding.input)}\n"
    if recipe.widened:  # For the reference on the host. `jax.jit` narrows it again.
        body += _WIDENED.format(dtypes=list(map(str, recipe.widened)))
    if has_seed:
        body += f"seed = {spell(finding.seed)}\n"
    by_name = isinstance(finding.input, Mapping)
    moved = None if finding.params is None else named_arrays(finding.params)
    if moved and sum(a.size for a in moved.values()) > _MOST_MOVED:
        raise InputError(
            f"The test would have to hold more than {_MOST_MOVED:,} moved weights. Save the "
            "result, and check it in a test with jfuzz.replay."
        )
    if spells_params:
        body += f"params = {source.tree(finding.params)}\n"
    elif moved:
        body += f"moved = {source.tree(moved)}\n"
    for name, value in named.items():
        body += f"{name} = {value if isinstance(value, int) else source.tree(value)}\n"
    has_moved = bool(moved) and not spells_params
    body += (
        _check(template, recipe, by_name, has_moved) if template else _explained(recipe, has_moved)
    )
    if by_name and "prop" in recipe.unpacked:
        source.standard_imports.add("inspect")
    if needs_x64((finding.input, finding.output)):
        body = "with jax.enable_x64(True):\n" + textwrap.indent(body, "    ")

    imports = [
        [f"import {module}" for module in sorted(source.standard_imports)],
        [
            "import jax",
            "import jax.numpy as jnp",
            "import numpy as np",
            *["import jfuzz"] * (not template),
        ],
        sorted(source.user_imports, key=lambda line: not line.startswith("from ")),
    ]
    name = f"{paths['fn'].partition(':')[2]} {finding.objective}"
    name = "_".join(re.findall("[a-z0-9]+", name.lower()))
    return (
        f"{_header(finding)}\n\n"
        + "\n\n".join("\n".join(group) for group in imports if group)
        + f"\n\n\ndef test_{name}():\n{textwrap.indent(body, '    ')}"
    )


def _template(finding: FindingFields, recipe: Recipe) -> tuple[str | None, dict[str, PyTree]]:
    """The check and the values that it names. It is "" where only jfuzz can make it."""
    if finding.site and is_fatal(finding.site):
        return "", {}
    if finding.output is None and finding.site and finding.site.raises:
        has_functions = recipe.functions and "reference" not in recipe.functions
        check = None if has_functions or finding.expected else kind_of(recipe.factory).test
        is_whole = (
            check and "changed" not in check and (recipe.differentiated or "gradient" not in check)
        )
        return _RETURNS + (
            check if check and is_whole else WITH_REFERENCE * ("reference" in recipe.functions)
        ), {}
    if finding.batch:
        return None, {}
    kind = kind_of(recipe.factory)
    check, named = kind.test_for(finding, recipe.options)
    needs_jfuzz = recipe.by_step or (recipe.runs_alone and check and not kind.compares_with_seed)
    return ("", {}) if needs_jfuzz else (check, named)


def _in_a_worker(alias: str, timeout: float | None) -> str:
    return f"{alias} = jfuzz.on_host({alias}, workers=1, timeout={timeout and _number(timeout)})"


def _explained(recipe: Recipe, has_moved: bool) -> str:
    names = recipe.factory, *recipe.functions, *recipe.values
    if not all(name.isidentifier() for name in names):  # They may come from a file.
        raise InputError(f"The finding's objective is damaged: {names!r} are not all names.")
    options = [f"{name}={name}" for name in recipe.functions]
    options += [f"{name}={value!r}" for name, value in recipe.values.items()]
    call = f"params={'moved_' * has_moved}params, " * recipe.takes_params
    call += "batched=True, " * recipe.batched
    return (
        "\n"
        + (_SPLIT_PARAMS + _WITH_MOVED) * has_moved
        + f"objective = jfuzz.objectives.{recipe.factory}({', '.join(options)})\n"
        + f"result = jfuzz.explain(fn, x, {call}objective=objective)\n"
        + "assert not result.findings, str(result)\n"
    )


def _is_plain(tree: PyTree) -> bool:
    """Whether it holds only arrays, in lists, tuples and dicts."""
    if type(tree) not in (list, tuple, dict):
        return is_array(tree)
    return all(_is_plain(child) for _, child in children_of(tree) or ())


def _paths(recipe: Recipe, given: dict[str, Any], imports_params: bool) -> dict[str, str]:
    """Where the test imports each thing from."""
    paths = {"fn": recipe.function, **recipe.functions} | ({"params": ""} if imports_params else {})
    for alias, value in given.items():
        if value is None:
            continue
        if alias not in (*paths, "like"):
            raise InputError(f"This finding's test uses no {alias}, only {', '.join(paths)}.")
        paths[alias] = value if isinstance(value, str) else import_path(value)
    if missing := [alias for alias, path in paths.items() if not path]:
        raise InputError(
            f"The test has to import {' and '.join(missing)}. Say from where: as_test("
            + ", ".join(f'{alias}="module:name"' for alias in missing)
            + '). Write "module:name()" for a function that makes it.'
        )
    return paths


def _check(template: str, recipe: Recipe, by_name: bool, has_moved: bool) -> str:
    """`by_name` tells whether the example is a dict."""
    args = "arrays, x" if recipe.takes_params else "x"
    callers = {
        name: f"call_{name}" for name in ("fn", "reference") if f"{{{name}}}" in template + "{fn}"
    }
    blocks = [_caller(name, args, recipe, by_name) for name in callers]
    if recipe.takes_params:
        blocks.insert(0, _SPLIT_PARAMS + (_WITH_MOVED if has_moved else ""))
    if "y, expected = " in template:  # As in `replay`, NaN compared with NaN is no pass.
        template += _HAS_NUMBERS
    if "numbers(" in template:
        blocks.append(_NUMBERS_ON_HOST if recipe.hosted else _NUMBERS_IN)
    if recipe.hosted:
        blocks.insert(0, _WITH_NUMPY)

    def picked(by: str, output: str) -> str:
        return f"{by}({output})" if by in recipe.functions else output

    own_args = f"moved_{args}" if has_moved else args
    check = template.format(
        args=own_args,
        seed_args=args.replace("x", "seed"),
        loss=picked("of", f"call_fn({own_args})"),
        scores=picked("scores", "y"),
        seed_scores=picked("scores", "expected"),
        differentiated=_differentiated(recipe),
        judged=(_NAMED_ITEMS if by_name else "*x") if "prop" in recipe.unpacked else "x",
        prop="with_numpy(prop)" if recipe.hosted else "jax.jit(prop)",
        **callers,
        **{name: _number(recipe.values.get(name) or 0) for name in _NUMBERS},
    )
    return "\n" + "\n".join([*blocks, check])


def _differentiated(recipe: Recipe) -> str:
    """The numbers of those leaves. Version 0.2.0 saved none, and took all floats of a kind."""
    if recipe.differentiated is not None:
        return str([int(n) for n in recipe.differentiated])
    first = "len(given) - len(jax.tree.leaves(x))"
    wrt = recipe.values.get("wrt") or (
        "min_loss" in recipe.values and recipe.takes_params and "params"
    )
    places = {"input": f"{first}, len(given)", "params": first}.get(str(wrt), "len(given)")
    return f"[n for n in range({places}) if jnp.issubdtype(given[n].dtype, jnp.inexact)]"


def _caller(name: str, args: str, recipe: Recipe, by_name: bool) -> str:
    """A function that calls `name` as jfuzz did."""
    lines, first = [], ""
    if recipe.takes_params:
        lines.append(f"filled = {_JOIN_PARAMS}")
        first = "*filled, " if name in recipe.unpacked_params else "filled, "
    if recipe.batched:
        lines.append("x = jax.tree.map(lambda a: a[None], x)")
    stars = ("**" if by_name else "*") if name in recipe.unpacked else ""
    lines.append(f"y = {name}({first}{stars}x)")
    if recipe.batched:
        lines.append("y = jax.tree.map(lambda a: a[0], y)")
    if recipe.writes:
        lines.append(f"y = jax.tree.leaves((y, {'filled, ' if recipe.takes_params else ''}x))")
    if name in recipe.hosted:
        head, returned = "@with_numpy", "y"
    else:
        head, returned = (
            "@jax.jit",
            "jax.tree.map(lambda leaf: None if callable(leaf) else leaf, y)",
        )
    body = "".join(f"    {line}\n" for line in [*lines, f"return {returned}"])
    return f"{head}\ndef call_{name}({args}):\n{body}"


def _number(value: Any) -> str:
    return repr(float(value)).replace("inf", "np.inf")


def _header(finding: FindingFields) -> str:
    card = outline.of_finding(finding)
    lines = [f"Found by jfuzz. {card.title}"]
    lines += [line for row in card.rows if row.label in ("line", "cause") for line in row.lines]
    # A comment ends at a line break, so control characters are escaped.
    return "\n".join(f"# {line.encode('unicode_escape').decode()}" for line in lines)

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
    def arrays(tree):
        return jax.tree.map(lambda a: a if isinstance(a, str) else np.array(a), tree)

    return lambda *args: arrays(function(*arrays(args)))
"""
_WIDENED = """\
wide = [np.asarray(a, dtype) for a, dtype in zip(jax.tree.leaves(x), {dtypes})]
x = jax.tree.structure(x).unflatten(wide)
"""
_MOST_MOVED = 1 << 20  # Weights in a test, which make about 5 MB of text.
_NUMBERS = "atol", "rtol", "min_loss", "max_norm"
_WITH_SEED = "y, expected = jax.jit({fn})({args}), jax.jit({fn})({seed_args})\n"
_CLOSE = """\
for pair in zip(jax.tree.leaves(y), jax.tree.leaves(expected), strict=True):
    wide = [np.asarray(a, np.promote_types(a.dtype, np.float32)) for a in pair]
    np.testing.assert_allclose(*wide, rtol={rtol}, atol={atol})
"""

_WITH_REFERENCE = "y, expected = jax.jit({fn})({args}), jax.jit({reference})({args})\n"
_SAME_CLASS = """\
(got,), (wanted,) = jax.tree.leaves({scores}), jax.tree.leaves({seed_scores})
np.testing.assert_array_equal(got.argmax(-1), wanted.argmax(-1))
"""
_TOTAL = """\
def total({args}):
    terms = jax.tree.leaves({loss})
    return sum(jnp.sum(a) for a in terms if jnp.issubdtype(a.dtype, jnp.floating))

"""
_LEAK = """\
outputs = [jax.jit({fn})({args}) for x in (x, jax.tree.structure(x).unflatten(changed))]
got, wanted = (np.asarray(jax.tree.leaves(y)[leaf]).flat[index] for y in outputs)
np.testing.assert_allclose(np.complex128(wanted), np.complex128(got), rtol={rtol}, atol={atol})
"""
_RETURNS = "jax.block_until_ready(jax.jit({fn})({args}))\n"
_LEAKS = "rows_mix", "sees_future", "depends_on"

_CHECKS = {
    **dict.fromkeys(_LEAKS, _LEAK),
    "non_finite": """\
for leaf in jax.tree.leaves(jax.jit({fn})({args})):
    assert jnp.isfinite(leaf).all(), leaf
""",
    "vanishing_gradient": _TOTAL
    + """\
loss, gradient = jax.jit(jax.value_and_grad(total, argnums={argnums}, allow_int=True))({args})
floats = [a for a in jax.tree.leaves(gradient) if a.dtype != jax.dtypes.float0]
norm = np.sqrt(sum(np.sum(np.asarray(a, np.float64) ** 2) for a in floats))
assert loss < {min_loss} or norm > {max_norm}, (loss, norm)
""",
    "non_finite_grad": _TOTAL
    + """\
gradient = jax.jit(jax.grad(total, argnums={argnums}, allow_int=True))({args})
for leaf in jax.tree.leaves(gradient):
    assert leaf.dtype == jax.dtypes.float0 or jnp.isfinite(leaf).all(), leaf
""",
    "violates": """\
y = jax.jit({fn})({args})
for margin in jax.tree.leaves(jax.jit(prop)({judged}, y)):
    assert (margin > 0).all(), margin
""",
    "differs_from": _WITH_REFERENCE + _CLOSE,
    "output_changes": _WITH_SEED + _CLOSE,
    "label_changes": _WITH_SEED + _SAME_CLASS,
    "label_differs_from": _WITH_REFERENCE + _SAME_CLASS,
}


def as_test(finding: FindingFields, given: dict[str, Any]) -> str:
    recipe = finding.recipe
    template = _template(finding, recipe) if recipe else None
    if recipe is None or template is None:
        raise InputError(
            f"A finding of {finding.objective} can't be written as a test that runs without "
            "jfuzz. Save the result, and check it in a test with jfuzz.replay."
        )
    # Moved params need no import if they are plain data, and the given ones play no part.
    has_seed = _WITH_SEED in template
    spells_params = not (given.get("params") or has_seed) and _is_plain(finding.params)
    if template in (_LEAK, _RETURNS):  # They call none of the objective's functions.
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
    if template == _LEAK:
        seen = finding.expected
        body += f"changed = {source.tree(list(seen['input']))}\n"
        body += f"leaf, index = {int(seen['leaf'])}, {int(seen['index'])}\n"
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


def _template(finding: FindingFields, recipe: Recipe) -> str | None:
    """The check; or "" where only jfuzz can make it, by looking inside or from a worker."""
    steps = finding.site.chain if finding.site else ()
    if finding.site and is_fatal(finding.site):
        return ""
    has_raised = finding.output is None and any(s.result.startswith("raises ") for s in steps)
    if has_raised:
        reads_more = "reference" in recipe.functions or _TOTAL in _CHECKS.get(recipe.factory, "")
        return _RETURNS + _CHECKS[recipe.factory] if reads_more else _RETURNS
    is_held = recipe.factory in _LEAKS and finding.expected["held"].any()
    if is_held or recipe.by_step or recipe.factory == "hidden_nan":
        return ""
    return _CHECKS.get(recipe.factory)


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
    blocks = [_SPLIT_PARAMS + _WITH_MOVED * has_moved] * recipe.takes_params
    callers = {"fn": "fn"} | ({"reference": "reference"} if "reference" in recipe.functions else {})
    wraps = recipe.takes_params or recipe.batched or recipe.values.get("state")
    if wraps or not callers.keys().isdisjoint(recipe.unpacked):
        blocks += [_caller(name, args, recipe, by_name) for name in callers]
        callers = {name: f"call_{name}" for name in callers}

    def picked(by: str, output: str) -> str:
        return f"{by}({output})" if by in recipe.functions else output

    own_args = "moved_" * has_moved + args
    x_at = int(recipe.takes_params)
    default = (0, 1) if x_at and recipe.factory == "non_finite_grad" else 0
    argnums = {"input": x_at, "params": 0}.get(recipe.values.get("wrt", ""), default)
    if recipe.hosted:
        blocks.insert(0, _WITH_NUMPY)
        for name in ("prop", *(f"{{{name}}}" for name in recipe.hosted)):
            template = template.replace(f"jax.jit({name})", f"with_numpy({name})")
    check = template.format(
        args=own_args,
        seed_args=args.replace("x", "seed"),
        loss=picked("of", f"{callers['fn']}({own_args})"),
        scores=picked("scores", "y"),
        seed_scores=picked("scores", "expected"),
        argnums=argnums,
        judged=(_NAMED_ITEMS if by_name else "*x") if "prop" in recipe.unpacked else "x",
        **callers,
        **{name: _number(recipe.values.get(name, 0)) for name in _NUMBERS},
    )
    return "\n" + "\n".join([*blocks, check])


def _caller(name: str, args: str, recipe: Recipe, by_name: bool) -> str:
    lines = [f"filled = {_JOIN_PARAMS}"] * recipe.takes_params
    lines += ["x = jax.tree.map(lambda a: a[None], x)"] * recipe.batched
    stars = ("**" if by_name else "*") * (name in recipe.unpacked)
    first = "*" * (name in recipe.unpacked_params) + "filled, " * recipe.takes_params
    call = f"{name}({first}{stars}x)"
    if recipe.values.get("state"):
        lines += [
            f"y = {call}",
            f"after = jax.tree.leaves((y, {'filled, ' * recipe.takes_params}x))",
        ]
        call = "[a for a in after if jnp.issubdtype(getattr(a, 'dtype', int), jnp.inexact)]"
    lines += [
        f"return jax.tree.map(lambda a: a[0], {call})" if recipe.batched else f"return {call}"
    ]
    return f"def call_{name}({args}):\n" + "".join(f"    {line}\n" for line in lines)


def _number(value: Any) -> str:
    return repr(float(value)).replace("inf", "np.inf")


def _header(finding: FindingFields) -> str:
    card = outline.of_finding(finding)
    lines = [f"Found by jfuzz. {card.title}"]
    lines += [line for row in card.rows if row.label in ("line", "cause") for line in row.lines]
    # A comment ends at a line break, so control characters are escaped.
    return "\n".join(f"# {line.encode('unicode_escape').decode()}" for line in lines)

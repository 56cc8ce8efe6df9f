"""Rewrites that keep one operation's operand inside its domain, for where no formula is known."""

from __future__ import annotations

from collections.abc import Iterator

import jax.numpy as jnp

from jfuzz._core.types import is_float
from jfuzz._findings.rewrites.graph import Graph, Operand, Rewrite, tiny
from jfuzz._jaxpr.program import Node

_FUNCTIONS = {
    "sqrt": "jnp.sqrt",
    "rsqrt": "jax.lax.rsqrt",
    "cbrt": "jnp.cbrt",
    "log": "jnp.log",
    "log1p": "jnp.log1p",
    "exp": "jnp.exp",
    "expm1": "jnp.expm1",
    "acos": "jnp.arccos",
    "asin": "jnp.arcsin",
    "atanh": "jnp.arctanh",
    "acosh": "jnp.arccosh",
    "erf_inv": "jax.scipy.special.erfinv",
    "cholesky": "jnp.linalg.cholesky",
}
_STEPS_TO_A_CHOICE = 4  # From an operation to the `where` that leaves its result out.
_STEPS_TO_A_DENSITY = 4  # From a sum back to an `exp`, past a weight and a scale.
_CLAMPS = "jnp.maximum", "jnp.minimum", "jnp.clip", "jnp.where(jnp.abs"
_FLAT = ", and stops the gradient there"
_IN_LOGARITHMS = " To avoid both, compute the terms as logarithms and use jax.nn.logsumexp."


def guards(graph: Graph, root: Node) -> Iterator[Rewrite]:
    """The exact ones come first, and then those that change the fewest values."""
    if not (form := _form(graph, root)):
        return
    call, operands = form
    if choice := _choice(graph, root):
        inner = "jnp.where(ok, x, {})" if choice[1] else "jnp.where(ok, {}, x)"
        safe = 2.0 if root.name == "acosh" else 0.5 if _gap(root) else 1.0
        new = call.format(inner.format(safe))
        note = "The outer where drops this value, but not its gradient."
        yield Rewrite(root, call.format("x"), new, operands | {"ok": Operand(choice[0])}, note)
    for inner, changed in _limits(graph, root, operands["x"]):
        note = f"This changes {changed}{_FLAT * inner.startswith(_CLAMPS)}."
        note += _IN_LOGARITHMS * _is_log_of_mixture(graph, root)
        yield Rewrite(root, call.format("x"), call.format(inner), operands, note)


def _is_log_of_mixture(graph: Graph, root: Node) -> bool:
    total = graph.maker(root.inputs[0], "reduce_sum") if root.name == "log" else None
    return bool(total and any(n.name == "exp" for n in graph.before(total, _STEPS_TO_A_DENSITY)))


def _form(graph: Graph, root: Node) -> tuple[str, dict[str, Operand]] | None:
    """The operation's text, with a gap for its risky operand `x`."""
    if not is_float(root.outputs[0].aval):
        return None
    if root.name in _FUNCTIONS:
        return _FUNCTIONS[root.name] + "({})", {"x": Operand(root)}
    if root.name == "div" and graph.number(root.inputs[1]) is None:
        return "a / {}", {"a": Operand(root), "x": Operand(root, 1)}
    if root.name == "atan2":
        return "jnp.arctan2(a, {})", {"a": Operand(root), "x": Operand(root, 1)}
    if root.name == "pow":
        return "{} ** p", {"x": Operand(root), "p": Operand(root, 1)}
    if root.name == "integer_pow" and root.params["y"] < 0:
        return f"{{}} ** {root.params['y']}", {"x": Operand(root)}
    return None


def _choice(graph: Graph, root: Node) -> tuple[Node, bool] | None:
    """A `where` of the same shape that may leave the result out, and the side that takes it."""
    later = {root, *graph.after(root, _STEPS_TO_A_CHOICE)}
    for node in graph.after(root, _STEPS_TO_A_CHOICE):
        if node.name == "select_n" and node.outputs[0].aval.shape == root.outputs[0].aval.shape:
            sides = [graph.maker(value) in later for value in node.inputs]
            needed = graph.program.keeping(node.inputs[:1]).nodes
            if sides[1:] in ([True, False], [False, True]) and root not in needed:
                return node, sides[2]
    return None


def _gap(root: Node) -> str:
    """How far inside -1 and 1 the operand must stay, if it must, for its dtype to tell."""
    gaps = {"float16": "1e-3", "bfloat16": "1e-2"}
    is_bounded = root.name in ("acos", "asin", "atanh", "erf_inv", "acosh", "log1p")
    return gaps.get(root.inputs[0].aval.dtype.name, "1e-6") * is_bounded


def _limits(graph: Graph, root: Node, x: Operand) -> Iterator[tuple[str, str]]:
    """The guarded operand, and which values that changes."""
    small, gap = tiny(x.value), _gap(root)
    if root.name in ("exp", "expm1"):
        # Under the second cap, the result's square is finite too, as some slopes need.
        for most in (80, 40) if jnp.finfo(x.value.aval.dtype).maxexp >= 128 else (10, 5):
            yield f"jnp.minimum(x, {most})", f"the value wherever the exponent is above {most}"
    elif root.name == "cholesky":
        for jitter in ("1e-6", "1e-5"):
            yield f"x + {jitter} * jnp.eye({x.value.aval.shape[-1]})", "the diagonal a little"
    elif root.name in ("acosh", "log1p"):
        least = f"{'-' * (root.name == 'log1p')}1 + {gap}"
        yield f"jnp.maximum(x, {least})", f"the value wherever the operand is below {least}"
    elif gap:
        yield (
            f"jnp.clip(x, -1 + {gap}, 1 - {gap})",
            f"the value only within {gap} of -1 or 1, or beyond",
        )
    elif root.name in ("div", "atan2", "integer_pow", "cbrt"):
        if root.name == "div" and not is_float(graph.plain(x.value).aval):
            yield "jnp.where(x == 0, 1, x)", "the value only where the count is 0"
        elif graph.is_never_negative(x.value):
            yield f"jnp.maximum(x, {small})", f"the value wherever that is below {small}"
        yield (
            f"jnp.where(jnp.abs(x) < {small}, {small}, x)",
            f"the value wherever that is within {small} of 0",
        )
    else:
        for least in (small, "1e-30") if root.name == "log" and small == "1e-12" else (small,):
            yield f"jnp.maximum(x, {least})", f"the value wherever the operand is below {least}"

"""Well-known formulas that fail in floats, and their stable forms."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import jax.numpy as jnp
import numpy as np

from jfuzz._findings.rewrites.graph import Graph, Operand, Rewrite, axis_arguments, tiny
from jfuzz._findings.rewrites.source import name_called
from jfuzz._jaxpr.program import Node, Value
from jfuzz._jaxpr.reading.tracing import body_of

Rewrites = Iterator[Rewrite]
Pattern = Callable[[Graph, Node], Rewrites]
_STEPS_TO_A_SUM = 2  # Enough for a mask or a weight on the way.
_STARTS_LIKE_X = ("sin", "tan", "sinh", "tanh", "asin", "atan", "expm1", "log1p")


def _exp_plus_one(graph: Graph, value: Value) -> Node | None:
    other = graph.beside(graph.maker(value, "add"), 1)
    return other and graph.maker(other.value, "exp")


def _softplus(graph: Graph, root: Node) -> Rewrites:
    is_log1p = root.name == "log1p"
    exp = graph.maker(root.inputs[0], "exp") if is_log1p else _exp_plus_one(graph, root.inputs[0])
    if exp:
        yield Rewrite(root, "jnp.log(1 + jnp.exp(x))", "jax.nn.softplus(x)", {"x": Operand(exp)})


def _sigmoid(graph: Graph, root: Node) -> Rewrites:
    if not (exp := _exp_plus_one(graph, root.inputs[1])):
        return
    if graph.same(root.inputs[0], exp.outputs[0]):
        yield Rewrite(
            root, "jnp.exp(x) / (1 + jnp.exp(x))", "jax.nn.sigmoid(x)", {"x": Operand(exp)}
        )
    elif graph.number(root.inputs[0]) != 1:
        operands = {"a": Operand(root), "x": Operand(exp)}
        yield Rewrite(root, "a / (1 + jnp.exp(x))", "a * jax.nn.sigmoid(-x)", operands)
    elif minus := graph.maker(exp.inputs[0], "neg"):
        yield Rewrite(root, "1 / (1 + jnp.exp(-x))", "jax.nn.sigmoid(x)", {"x": Operand(minus)})
    else:
        yield Rewrite(root, "1 / (1 + jnp.exp(x))", "jax.nn.sigmoid(-x)", {"x": Operand(exp)})


def _tanh(graph: Graph, root: Node) -> Rewrites:
    """As sinh over cosh, or as a difference over a sum of exponentials."""
    top, bottom = graph.maker(root.inputs[0], "sub", "sinh"), graph.maker(root.inputs[1])
    if not (top and bottom) or (top.name, bottom.name) not in (("sub", "add"), ("sinh", "cosh")):
        return
    if top.name == "sinh":
        if graph.same(top.inputs[0], bottom.inputs[0]):
            yield Rewrite(root, "jnp.sinh(x) / jnp.cosh(x)", "jnp.tanh(x)", {"x": Operand(top)})
        return
    rising, falling = (graph.maker(value, "exp") for value in top.inputs)
    if not (rising and any(graph.same(top.inputs[0], value) for value in bottom.inputs)):
        return
    if graph.number(top.inputs[1]) == 1 and graph.beside(bottom, 1):
        old = "(jnp.exp(x) - 1) / (jnp.exp(x) + 1)"
        yield Rewrite(root, old, "jnp.tanh(x / 2)", {"x": Operand(rising)})
    minus = falling and graph.maker(falling.inputs[0], "neg")
    is_added = any(graph.same(top.inputs[1], value) for value in bottom.inputs)
    if minus and is_added and graph.same(minus.inputs[0], rising.inputs[0]):
        old = "(jnp.exp(x) - jnp.exp(-x)) / (jnp.exp(x) + jnp.exp(-x))"
        yield Rewrite(root, old, "jnp.tanh(x)", {"x": Operand(rising)})


def _logits(graph: Graph, quotient: Node | None) -> tuple[Operand, str] | None:
    """If it is a softmax: its operand, and the text for its axis."""
    if quotient and quotient.name == "custom_jvp_call":  # `jax.nn.softmax`, since JAX 0.12.
        body = body_of(quotient)
        found = _logits(inside := Graph(body), inside.maker(body.outputs[0], "div"))
        is_all = found and [inside.plain(found[0].value)] == list(body.inputs)
        return (Operand(quotient), found[1]) if found and is_all else None
    exp = quotient and graph.maker(quotient.inputs[0], "exp")
    total = quotient and graph.maker(quotient.inputs[1], "reduce_sum")
    if not (exp and total and graph.same(exp.outputs[0], total.inputs[0])):
        return None
    axis = axis_arguments(total, total.outputs[0]) or ", axis=None" * (exp.outputs[0].aval.ndim > 1)
    shift = graph.maker(exp.inputs[0], "sub")
    return Operand(shift if shift and name_called(exp) == "softmax" else exp), axis


def _softmax(graph: Graph, root: Node) -> Rewrites:
    if (found := _logits(graph, root)) and name_called(root) != "softmax":
        new = f"jax.nn.softmax(x{found[1]})"
        yield Rewrite(root, "jnp.exp(x) / jnp.sum(jnp.exp(x))", new, {"x": found[0]})


def _shifted(graph: Graph, root: Node) -> Rewrites:
    """Whatever is divided by a sum of exponentials: the seeds tell whether the shift cancels."""
    for total in graph.after(root, _STEPS_TO_A_SUM):
        is_whole = (
            total.name == "reduce_sum" and total.inputs[0].aval.shape == root.inputs[0].aval.shape
        )
        if is_whole and any(node.name == "div" for node in graph.after(total, _STEPS_TO_A_SUM)):
            axis = axis_arguments(total, root.outputs[0]).removeprefix(", keepdims=True")
            note = "The shift cancels in the quotient."
            yield Rewrite(
                root, "jnp.exp(x)", f"jnp.exp(x - jnp.max(x{axis}))", {"x": Operand(root)}, note
            )


def _log_of_probability(graph: Graph, root: Node) -> Rewrites:
    if found := _logits(graph, graph.maker(root.inputs[0], "div", "custom_jvp_call")):
        new = f"jax.nn.log_softmax(x{found[1]})"
        yield Rewrite(root, "jnp.log(jax.nn.softmax(x))", new, {"x": found[0]})
    if sigmoid := graph.maker(root.inputs[0], "logistic"):
        operands = {"x": Operand(sigmoid)}
        yield Rewrite(root, "jnp.log(jax.nn.sigmoid(x))", "jax.nn.log_sigmoid(x)", operands)
    rest = graph.maker(root.inputs[0], "sub")
    if rest and graph.number(rest.inputs[0]) == 1:
        if sigmoid := graph.maker(rest.inputs[1], "logistic"):
            operands = {"x": Operand(sigmoid)}
            yield Rewrite(
                root, "jnp.log(1 - jax.nn.sigmoid(x))", "jax.nn.log_sigmoid(-x)", operands
            )


def _log_of_tanh_slope(graph: Graph, root: Node) -> Rewrites:
    inner = graph.maker(root.inputs[0], "neg" if root.name == "log1p" else "sub")
    if inner and (inner.name == "neg" or graph.number(inner.inputs[0]) == 1):
        base = graph.squared(inner.inputs[-1])
        if tanh := base and graph.maker(base.value, "tanh"):
            new = "2 * (jnp.log(2.0) - x - jax.nn.softplus(-2 * x))"
            yield Rewrite(root, "jnp.log(1 - jnp.tanh(x) ** 2)", new, {"x": Operand(tanh)})


def _log_sum_exp(graph: Graph, root: Node) -> Rewrites:
    mean = graph.mean(root.inputs[0])
    total = mean or graph.maker(root.inputs[0], "reduce_sum")
    if total and (exp := graph.maker(total.inputs[0], "exp")):
        count = total.inputs[0].aval.size // max(total.outputs[0].aval.size, 1)
        old = f"jnp.log(jnp.{'mean' if mean else 'sum'}(jnp.exp(x)))"
        new = f"jax.nn.logsumexp(x{axis_arguments(total, root.outputs[0])})"
        yield Rewrite(root, old, new + f" - jnp.log({count})" * bool(mean), {"x": Operand(exp)})
    if add := graph.maker(root.inputs[0], "add"):
        a, b = (graph.maker(value, "exp") for value in add.inputs)
        if a and b:
            operands = {"a": Operand(a), "b": Operand(b)}
            yield Rewrite(root, "jnp.log(jnp.exp(a) + jnp.exp(b))", "jnp.logaddexp(a, b)", operands)


def _undone(graph: Graph, root: Node) -> Rewrites:
    name, outer = {"log": ("exp", "log"), "atanh": ("tanh", "arctanh")}[root.name]
    if inner := graph.maker(root.inputs[0], name):
        yield Rewrite(root, f"jnp.{outer}(jnp.{name}(x))", "x", {"x": Operand(inner)})


def _variance(graph: Graph, root: Node) -> Rewrites:
    difference = root if root.name == "sub" else graph.maker(root.inputs[0], "sub")
    if not difference or (root is difference and name_called(root)):
        return
    of_squares, mean = graph.mean(difference.inputs[0]), graph.squared(difference.inputs[1])
    x, of_values = (
        of_squares and graph.squared(of_squares.inputs[0]),
        mean and graph.mean(mean.value),
    )
    if not (x and of_squares and of_values and graph.same(x.value, of_values.inputs[0])):
        return
    old = "jnp.mean(x**2) - jnp.mean(x) ** 2"
    new = f"jnp.var(x{axis_arguments(of_values, difference.outputs[0])})"
    if root is difference:
        yield Rewrite(root, old, new, {"x": x}, helps_readers=True)
    else:
        new = f"jnp.sqrt({new} + {tiny(root.inputs[0])})"
        yield Rewrite(root, f"jnp.sqrt({old})", new, {"x": x}, helps_readers=True)


def _norm(graph: Graph, root: Node) -> Rewrites:
    """The root of a sum of squares has no slope at 0, and nothing can be divided by it there."""
    name, small = name_called(root), tiny(root.inputs[0])
    total = graph.mean(root.inputs[0]) or graph.maker(root.inputs[0], "reduce_sum")
    x = total and graph.squared(total.inputs[0])
    if name == "norm" and total and x:
        new = f"jnp.sqrt(jnp.sum(x**2{axis_arguments(total, root.outputs[0])}) + {small})"
        yield Rewrite(
            root, "jnp.linalg.norm(x)", new, {"x": x}, helps_readers=True, keeps_slope=True
        )
    elif name == "std" or graph.is_never_negative(root.inputs[0]):
        sentence = f"write jnp.sqrt(var + {small}) in place of std, with the same arguments to var."
        yield Rewrite(
            *(root, "jnp.sqrt(x)", f"jnp.sqrt(x + {small})", {"x": Operand(root)}),
            helps_readers=True,
            keeps_slope=True,
            sentence=sentence * (name == "std"),
        )


def _lost_constant(graph: Graph, root: Node) -> Rewrites:
    """An epsilon that is 0, as 1e-8 is in float16."""
    if graph.number(root.inputs[1]) == 0:
        dtype = root.outputs[0].aval.dtype
        small = "1e-6" if jnp.finfo(dtype).maxexp >= 128 else "1e-4"
        fact = f"constant that is added is 0 in {dtype}."
        yield Rewrite(
            *(root, "x + 0", f"x + {small}", {"x": Operand(root)}, f"The {fact}"),
            helps_readers=True,
            keeps_slope=True,
            sentence=f"the {fact} Make it {small}.",
        )


def _infinite_mask(graph: Graph, root: Node) -> Rewrites:
    """`select_n` takes the branch for False first."""
    large = "-1e9" if jnp.finfo(root.outputs[0].aval.dtype).maxexp >= 128 else "-1e4"
    note = "A row that is masked throughout then gets equal weights."
    for place, call in ((1, "jnp.where(mask, x, {})"), (2, "jnp.where(mask, {}, x)")):
        if len(root.inputs) == 3 and graph.number(root.inputs[place]) == -np.inf:
            operands = {"mask": Operand(root), "x": Operand(root, 3 - place)}
            yield Rewrite(root, call.format("-jnp.inf"), call.format(large), operands, note)


def _limit_of_one(graph: Graph, root: Node) -> Rewrites:
    """As in sin(x) / x, where a guard alone would give 0."""
    top = graph.maker(root.inputs[0], *_STARTS_LIKE_X)
    if top and graph.same(top.inputs[0], root.inputs[1]):
        new = "jnp.where(x == 0, 1.0, a / jnp.where(x == 0, 1.0, x))"
        yield Rewrite(root, "a / x", new, {"a": Operand(root), "x": Operand(root, 1)})


PATTERNS: dict[str, tuple[Pattern, ...]] = {
    "log": (_softplus, _log_of_probability, _log_of_tanh_slope, _log_sum_exp, _undone),
    "log1p": (_softplus, _log_of_tanh_slope),
    "div": (_sigmoid, _tanh, _softmax, _limit_of_one),
    "exp": (_shifted,),
    "atanh": (_undone,),
    "sqrt": (_variance, _norm),
    "sub": (_variance,),
    "add": (_lost_constant,),
    "select_n": (_infinite_mask,),
}
COMPLEX_PATTERNS: dict[str, tuple[Pattern, ...]] = {"div": (_tanh,)}

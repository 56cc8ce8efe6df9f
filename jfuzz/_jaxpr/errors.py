"""Errors that other array libraries raise, and that JAX passes over in silence.

An error counts only if it reaches an output. To find out, the program runs again with each bad
value spoiled, once upward and once downward: a value that is masked out changes nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.types import Array, choose, is_bool, is_float, is_inexact, is_integer, is_key
from jfuzz._jaxpr.evaluate import MOST_ITERATIONS, Evaluator
from jfuzz._jaxpr.hazards import Op, index_room
from jfuzz._jaxpr.precision import draws_randomly
from jfuzz._jaxpr.program import Node, Program
from jfuzz._jaxpr.shadows import untyped_params

KINDS = ("index", "overflow", "division", "check")

_PUSHES = np.array([0, 1, -1], np.int32)
_MODES = lax.GatherScatterMode
_ARITHMETIC = {
    *"add add_any sub mul neg abs square integer_pow reduce_sum reduce_prod".split(),
    *"cumsum cumprod dot_general conv_general_dilated reduce_window_sum scatter-add".split(),
}
# JAX's own functions that drop or fill on purpose.
_DROPPING = {
    *"nonzero _unique histogram histogramdd _repeat repeat compress place".split(),
    *"setdiff1d _intersect1d_size _setxor1d_size insert delete".split(),
}


class Risk(NamedTuple):
    """One way in which one operation can go wrong."""

    node: Node
    kind: str


def risks_of(program: Program, kinds: Sequence[str]) -> list[Risk]:
    found = (Risk(node, kind) for node in program.walk() for kind in _kinds_of(node))
    return [risk for risk in found if risk.kind in kinds and not draws_randomly(risk.node)]


def _kinds_of(node: Node) -> Iterator[str]:
    name = node.name
    if name == "check":
        yield "check"
    if name.startswith(("gather", "scatter", "dynamic_slice", "dynamic_update_slice")):
        if node.inputs[0].aval.ndim and node.outputs[0].aval.size and not _is_meant(node):
            yield "index"
    if node.bodies or not node.inputs or not node.outputs:
        return
    first, out = node.inputs[0].aval, node.outputs[0].aval
    # jnp.remainder tests its divisor, and divides by 1 in place of 0.
    tests_divisor = name == "eq" and {"remainder", "fmod"} & set(node.origin.library_calls)
    if is_integer(first) and (name in ("div", "rem") or tests_divisor):
        yield "division"
    if is_integer(out) and name in _ARITHMETIC and (name == "sub" or not _is_word(out.dtype)):
        yield "overflow"
    if is_integer(out) and name == "convert_element_type" and _narrows(first.dtype, out.dtype):
        yield "overflow"


def _is_word(dtype: Any) -> bool:
    """Hashes and random generators wrap these around on purpose."""
    return dtype in (np.uint32, np.uint64)


def _narrows(old: Any, new: Any) -> bool:
    if not jnp.issubdtype(old, jnp.integer):
        return bool(jnp.issubdtype(old, jnp.floating))
    before, after = jnp.iinfo(old), jnp.iinfo(new)
    fits = after.min <= before.min and before.max <= after.max
    return not (fits or _is_word(old) or _is_word(new))


def _is_meant(node: Node) -> bool:
    """Whether the code says what an index out of bounds should do."""
    mode, origin = node.params.get("mode"), node.origin
    if mode == _MODES.CLIP or _DROPPING & set(origin.library_calls):
        return True
    if any("sparse" in file for file, _ in origin.frames[: len(origin.library_calls)]):
        return True
    # The default for `.at[]` and `take` leaves the same jaxpr as mode="drop" or "fill".
    return mode == _MODES.FILL_OR_DROP and bool({"mode", "fill_value"} & origin.keywords)


def out_of_bounds(node: Node, args: Sequence[Any]) -> Array:
    """For each index of a gather or a scatter, or for a dynamic slice as a whole."""
    sliced = {"dynamic_slice": 1, "dynamic_update_slice": 2}.get(node.name)
    indices = range(sliced, len(args)) if sliced else [1]
    args = [jnp.asarray(a) for a in args]
    args = [a.astype(int) if n in indices else a for n, a in enumerate(args)]
    rooms = index_room(Op(node, args, []))
    if "_segment_update" in node.origin.library_calls:  # A negative segment is padding.
        rooms = rooms[1::2]
    bad = jnp.zeros(() if sliced else args[1].shape[:-1], bool)
    for room in rooms:
        bad |= room <= 0
    return bad


def unwrapped(node: Node, args: Sequence[Any]) -> Array:
    """An integer operation's result as a float, which doesn't wrap around."""
    floats = [jnp.asarray(a).astype(float) for a in args]
    if node.name == "convert_element_type":
        return floats[0]
    if node.name == "scatter-add":
        numbers, mode = node.params["dimension_numbers"], node.params["mode"]
        return lax.scatter_add(floats[0], args[1], floats[2], numbers, mode=mode)
    return node.bind(*floats, **untyped_params(node))[0]


def overflows(node: Node, args: Sequence[Any], result: Array) -> Array:
    limits, exact = jnp.iinfo(result.dtype), unwrapped(node, args)
    if is_float(node.inputs[0].aval):
        whole = jnp.trunc(exact)
        return ~((whole >= float(limits.min)) & (whole < float(limits.max + 1)))
    return jnp.abs(exact - result.astype(exact.dtype)) > 2.0 ** (limits.bits - 1)


def _overflow(node: Node, args: list[Any], result: Array, push: Array) -> tuple[Array, Array]:
    bad, limits = overflows(node, args, result), jnp.iinfo(result.dtype)
    # The low bits are right even after a wrap, so code that keeps only those is spared.
    low = (1 << limits.bits // 2) - 1
    ends = (np.array(end, result.dtype) for end in (limits.max - low, limits.min))
    return bad, (result & np.array(low, result.dtype)) | jnp.where(push > 0, *ends)


def _division(node: Node, args: list[Any], result: Array, push: Array) -> tuple[Array, Array]:
    return result if node.name == "eq" else args[1] == 0, _spoiled(result, push)


def _index(node: Node, args: list[Any], result: Array, push: Array) -> tuple[Array, Array]:
    bad = out_of_bounds(node, args)
    if node.name == "gather":
        offsets = node.params["dimension_numbers"].offset_dims
        rows = [axis for axis in range(result.ndim) if axis not in offsets]
        return lax.broadcast_in_dim(bad, result.shape, rows), _spoiled(result, push)
    if node.name.startswith("scatter-"):  # Adding 0 out of bounds loses nothing.
        options = {"mode": _MODES.CLIP, "unique_indices": False, "indices_are_sorted": False}
        return bad.any(), node.bind(*args, **options)[0]
    return bad.any(), _spoiled(result, push)


def _spoiled(a: Array, push: Array) -> Array:
    if is_key(a):
        flipped = ~jax.random.key_data(a)
        return jax.random.wrap_key_data(flipped, impl=jax.random.key_impl(a))
    if is_bool(a):
        return ~a
    if is_inexact(a):
        a = jnp.where(jnp.isfinite(a), a, 0)
    change = (2 * jnp.abs(a) + 1).astype(a.dtype)
    return jnp.where(push > 0, a + change, a - change)


_RULES: dict[str, Callable[..., tuple[Array, Array]]] = {
    "index": _index,
    "overflow": _overflow,
    "division": _division,
}


def failed_check(node: Node, args: Sequence[Any]) -> Array:
    """The operands of a check are the leaves of an error, whose flags come first."""
    failed = jnp.bool_(False)
    for flag in args[: node.params["err_tree"].children()[0].num_leaves]:
        failed |= jnp.any(flag)
    return failed


class Watcher(Evaluator):
    """`notes` says which of `risks` happened. Their values are spoiled as `pushes` says."""

    def __init__(self, risks: Sequence[Risk], pushes: Array, fuel: Any) -> None:
        super().__init__(fuel)
        self.pushes, self.notes = pushes, jnp.zeros(len(risks), bool)
        self.at: dict[Node, list[tuple[int, str]]] = {}
        for number, (node, kind) in enumerate(risks):
            self.at.setdefault(node, []).append((number, kind))

    def apply(self, node: Node, args: list[Any]) -> list[Any]:
        results = super().apply(node, args)
        for number, kind in self.at.get(node, ()):
            bad, spoiled = _RULES[kind](node, args, results[0], self.pushes[number])
            self.notes |= jnp.any(bad) & (np.arange(len(self.notes)) == number)
            spoils = jnp.broadcast_to(bad & (self.pushes[number] != 0), spoiled.shape)
            results = [jnp.where(spoils, spoiled, results[0])]
        return results


def watch(
    program: Program, args: Sequence[Any], risks: Sequence[Risk], chosen: Array
) -> tuple[Array, Array]:
    """Which of `risks` happened, and whether the `chosen` ones change an output."""

    def goes_on(state: _Runs) -> Array:
        in_doubt = (state.happened & chosen).any() & ~state.changed
        return (state.count == 0) | (in_doubt & (state.count < len(_PUSHES)))

    def run(state: _Runs) -> _Runs:
        watcher = Watcher(
            risks, jnp.where(chosen, jnp.asarray(_PUSHES)[state.count], 0), state.fuel
        )
        outputs = [jax.random.key_data(a) if is_key(a) else a for a in watcher.run(program, args)]
        same = [(a == b) | ((a != a) & (b != b)) for a, b in zip(outputs, state.outputs)]
        changed = ~jnp.array([jnp.all(equal) for equal in same], bool).all()
        # A spoiled value may keep a loop from ending.
        fuel = 2 * (state.fuel - watcher.fuel) + 100
        first = _Runs(state.count + 1, fuel, watcher.notes, outputs, jnp.bool_(False))
        later = state._replace(count=first.count, changed=changed)
        return choose(state.count == 0, first, later)

    # One compiled body for all the runs, so that they round alike.
    avals = [value.aval for value in program.outputs]
    avals = [jax.eval_shape(jax.random.key_data, a) if is_key(a) else a for a in avals]
    blank = [jnp.zeros(aval.shape, aval.dtype) for aval in avals]
    start = np.int32(0), np.int32(MOST_ITERATIONS), np.zeros(len(risks), bool), blank, np.False_
    last = lax.while_loop(goes_on, run, _Runs(*start))
    return last.happened, last.changed


class _Runs(NamedTuple):
    count: Array
    fuel: Array
    happened: Array
    outputs: list[Array]  # Of the first run.
    changed: Array


class CheckWatcher(Evaluator):
    """`notes` says whether each check always held. Plain logic keeps the distance to failing."""

    def __init__(self, checks: Sequence[Node]) -> None:
        super().__init__(np.int32(MOST_ITERATIONS))
        self.numbers = {node: number for number, node in enumerate(checks)}
        self.notes = [jnp.bool_(True)] * len(checks)

    def apply(self, node: Node, args: list[Any]) -> list[Any]:
        if node.name != "check":
            return super().apply(node, args)
        here, holds = self.numbers[node], ~failed_check(node, args)
        self.notes = [held & holds if n == here else held for n, held in enumerate(self.notes)]
        return []

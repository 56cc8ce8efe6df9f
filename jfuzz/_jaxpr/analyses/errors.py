"""Errors that other array libraries raise, and that JAX passes over in silence.

An error counts only if it reaches an output. To find out, the program runs again with each bad
value spoiled, once upward and once downward: a value that is masked out changes nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jfuzz._core.types import Array, choose, is_bool, is_float, is_inexact, is_integer, is_key
from jfuzz._jaxpr import internals
from jfuzz._jaxpr.analyses.keys import reused_keys
from jfuzz._jaxpr.analyses.shadows import untyped_params
from jfuzz._jaxpr.internals import EXPONENT_BITS
from jfuzz._jaxpr.primitives.facts import COMBINING_SCATTERS, WRAPPING
from jfuzz._jaxpr.primitives.hazards import BY_PRIMITIVE, Op, index_room
from jfuzz._jaxpr.program import Node, Program, Value
from jfuzz._jaxpr.reading.flaws import UNWRITTEN
from jfuzz._jaxpr.running import raising
from jfuzz._jaxpr.running.evaluator import MOST_ITERATIONS, Step, evaluate
from jfuzz._jaxpr.running.precision import draws_randomly, may_round

SILENT = "index", "overflow", "division", "memory", "order"  # They count if they reach an output.
ALWAYS = "check", "key"  # They count wherever they run.
KINDS = (*SILENT, *ALWAYS)
KERNEL_INDEX = "kernel_index"  # Asks for those of the kind "index" that are in a kernel.


_PUSHES = np.array([0, 1, -1], np.int32)
_MODES = lax.GatherScatterMode
_SUBTRACTING = {"sub", "neg", "scatter-sub"}
_MIXING = {"mul", "xor", "shift_left", "shift_right_logical"}  # What hashes do to their words.


class Risk(NamedTuple):
    """One way in which one operation can go wrong."""

    node: Node
    kind: str


def risks_of(program: Program, kinds: Sequence[str]) -> list[Risk]:
    mixing = [n for n in program.walk() if n.name in _MIXING and _is_word(n.outputs[0].aval.dtype)]
    hashed = {value for node in mixing for value in (*node.inputs, *node.outputs)}
    halved = {node.outputs[0] for node in program.walk() if halves_exponent(node)}
    found = (
        Risk(node, kind) for node in program.walk() for kind in _kinds_of(node, hashed, halved)
    )
    reused = [Risk(node, "key") for node in (reused_keys(program) if "key" in kinds else ())]

    def is_wanted(node: Node, kind: str) -> bool:
        if kind == "index" and KERNEL_INDEX in kinds:
            return node.origin.in_kernel
        return kind in kinds and not draws_randomly(node)

    return [*(risk for risk in found if is_wanted(*risk)), *reused]


def _kinds_of(node: Node, hashed: set[Value], halved: set[Value]) -> Iterator[str]:
    name = node.name
    if name == "check":
        yield "check"
    if name == "flawed":
        yield "memory" if node.params["kind"] in UNWRITTEN else "order"
    if name.startswith(("gather", "scatter", "dynamic_slice", "dynamic_update_slice")):
        if node.inputs[0].aval.ndim and node.outputs[0].aval.size and not _is_meant(node):
            yield "index"
    if node.bodies or not node.inputs or not node.outputs:
        return
    first, out = node.inputs[0].aval, node.outputs[0].aval
    # jnp.remainder tests its divisor, and divides by 1 in place of 0.
    tests_divisor = name == "eq" and internals.REMAINDERS & set(node.origin.library_calls)
    if is_integer(first) and (name in ("div", "rem") or tests_divisor):
        yield "division"
    if not is_integer(out):
        return
    if name == "convert_element_type":
        is_hash = is_integer(first) and not hashed.isdisjoint([*node.inputs, *node.outputs])
        if _narrows(first.dtype, out.dtype) and not is_hash:
            yield "overflow"
    elif halves_exponent(node):
        if node.inputs[0] not in halved:
            yield "overflow"
    elif (name := _arithmetic(node)) in WRAPPING:
        if name in _SUBTRACTING or not _is_word(out.dtype):
            yield "overflow"


def halves_exponent(node: Node) -> bool:
    """An integer power is traced as a chain of squarings, one for each of `EXPONENT_BITS`."""
    return node.name == "shift_right_logical" and internals.POWER in node.origin.library_calls


def is_cut_short(exponent: Array) -> Array:
    return exponent >> EXPONENT_BITS != 0


def _arithmetic(node: Node) -> str:
    """Its name, or for a general reduction by one operation, the name of that."""
    if node.name not in ("reduce", "reduce_window"):
        return node.name
    body = getattr(node.params["jaxpr"], "jaxpr", node.params["jaxpr"])
    steps = [eqn.primitive.name for eqn in body.eqns]
    return steps[0] if steps in (["add"], ["mul"]) and len(node.outputs) == 1 else node.name


def _is_word(dtype: DTypeLike) -> bool:
    """Hashes and random generators wrap these around on purpose."""
    return dtype in (np.uint32, np.uint64)


def _narrows(old: DTypeLike, new: DTypeLike) -> bool:
    if not jnp.issubdtype(old, jnp.integer):
        return bool(jnp.issubdtype(old, jnp.floating))
    before, after = jnp.iinfo(old), jnp.iinfo(new)
    return not (after.min <= before.min and before.max <= after.max)


def _is_meant(node: Node) -> bool:
    """Whether the code says what an index out of bounds should do."""
    origin, calls = node.origin, set(node.origin.library_calls)
    if (
        origin.states_mode
        or internals.DROPPING & calls
        or origin.is_inside("jax.experimental.sparse")
    ):
        return True
    # JAX's own functions clip on purpose, but `vmap` writes this mode into every dynamic slice.
    is_sliced = calls & internals.DYNAMIC_SLICES
    return node.params.get("mode") is _MODES.CLIP and not is_sliced


def out_of_bounds(node: Node, args: Sequence[Array]) -> Array:
    """For each index of a gather or a scatter, or for a dynamic slice as a whole."""
    sliced = {"dynamic_slice": 1, "dynamic_update_slice": 2}.get(node.name)
    indices = range(sliced, len(args)) if sliced else [1]
    args = [jnp.asarray(a) for a in args]
    args = [a.astype(int) if n in indices else a for n, a in enumerate(args)]
    rooms = index_room(Op(node, args, []))
    if internals.SEGMENT_UPDATE in node.origin.library_calls:  # A negative segment is padding.
        rooms = rooms[1::2]
    bad = jnp.zeros(() if sliced else args[1].shape[:-1], bool)
    for room in rooms:
        bad |= room <= 0
    return bad


def unwrapped(node: Node, args: Sequence[Array]) -> Array:
    """An integer operation's result as a float, which doesn't wrap around."""
    floats = [jnp.asarray(a).astype(float) for a in args]
    if node.name == "convert_element_type":
        return floats[0]
    if node.name in COMBINING_SCATTERS:
        numbers, mode = node.params["dimension_numbers"], node.params["mode"]
        return COMBINING_SCATTERS[node.name](floats[0], args[1], floats[2], numbers, mode=mode)
    if node.name == "shift_left":  # A negative count shifts every bit out, as a large one does.
        return floats[0] * 2 ** jnp.where(floats[1] < 0, 64, floats[1])
    if node.name == "div":  # A divisor of 0 is another kind of error.
        return jnp.where(floats[1] == 0, jnp.nan, floats[0] / floats[1])
    if node.name in ("reduce", "reduce_window"):
        combine = getattr(lax, _arithmetic(node))
        body = "jaxpr", "computation", "consts"
        options = {name: value for name, value in node.params.items() if name not in body}
        return getattr(lax, node.name)(*floats, combine, **options)
    if node.name == "ragged_dot_general":
        floats[2] = args[2]
    return node.bind(*floats, **untyped_params(node))[0]


def overflows(node: Node, args: Sequence[Array], result: Array) -> Array:
    limits, exact = jnp.iinfo(result.dtype), unwrapped(node, args)
    if is_float(node.inputs[0].aval):
        whole = jnp.trunc(exact)
        return ~((whole >= float(limits.min)) & (whole < float(limits.max + 1)))
    return jnp.abs(exact - result.astype(exact.dtype)) > 2.0 ** (limits.bits - 1)


def _overflow(node: Node, args: list[Array], result: Array, push: Array) -> tuple[Array, Array]:
    if halves_exponent(node):  # The lowest bit is kept, so powers of 0, 1 and -1 are spared.
        largest, least = (np.array(end, result.dtype) for end in (2 ** (EXPONENT_BITS - 1) - 1, 1))
        return is_cut_short(args[0]), jnp.where(push > 0, largest, least)
    bad, limits = overflows(node, args, result), jnp.iinfo(result.dtype)
    # The low bits are right even after a wrap, so code that keeps only those is spared.
    low = (1 << limits.bits // 2) - 1
    ends = (np.array(end, result.dtype) for end in (limits.max - low, limits.min))
    return bad, (result & np.array(low, result.dtype)) | jnp.where(push > 0, *ends)


def _division(node: Node, args: list[Array], result: Array, push: Array) -> tuple[Array, Array]:
    return result if node.name == "eq" else args[1] == 0, _spoiled(result, push)


def _flaw(node: Node, args: list[Array], result: Array, push: Array) -> tuple[Array, Array]:
    return args[1], _spoiled(result, push)


def _index(node: Node, args: list[Array], result: Array, push: Array) -> tuple[Array, Array]:
    bad = out_of_bounds(node, args)
    if node.name == "gather":
        offsets = node.params["dimension_numbers"].offset_dims
        rows = [axis for axis in range(result.ndim) if axis not in offsets]
        return lax.broadcast_in_dim(bad, result.shape, rows), _spoiled(result, push)
    if node.name.startswith("scatter-"):  # Adding 0 out of bounds loses nothing.
        mode = _MODES.FILL_OR_DROP if node.params["mode"] is _MODES.CLIP else _MODES.CLIP
        options = {"mode": mode, "unique_indices": False, "indices_are_sorted": False}
        return _by_lane(node, bad, result), node.bind(*args, **options)[0]
    if node.name == "scatter":
        return _by_lane(node, bad, result), _spoiled(result, push)
    return bad.any(), _spoiled(result, push)


def _nan(node: Node, args: list[Array], result: Array, push: Array) -> tuple[Array, Array]:
    if is_bool(result):
        return jnp.isnan(args[0]) | jnp.isnan(args[1]), ~result
    is_top = node.name == "top_k"
    axis = node.params.get("axis", -1) if is_top else node.params["axes"][0]
    return jnp.isnan(args[0]).any(axis, keepdims=is_top), (result + 1) % args[0].shape[axis]


def _by_lane(node: Node, bad: Array, result: Array) -> Array:
    """Under `vmap`, a scatter's bad index spoils only its own lane, which may be masked out."""
    numbers = node.params["dimension_numbers"]
    lanes = sorted(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims))
    bad = jnp.moveaxis(bad, [axis for _, axis in lanes], range(len(lanes)))
    bad = bad.any(tuple(range(len(lanes), bad.ndim)))
    return lax.broadcast_in_dim(bad, result.shape, [axis for axis, _ in lanes])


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
    "nan": _nan,
    "memory": _flaw,
    "order": _flaw,
}


def failed_check(node: Node, args: Sequence[Array]) -> Array:
    """Any other operation than a check is here because it uses a key again."""
    return raising.failed_check(node, args) if node.name == "check" else jnp.bool_(True)


def _spoiling(
    program: Program, args: Sequence[Array], risks: Sequence[Risk], pushes: Array, fuel: Array
) -> tuple[list[Array], Array, Array]:
    """The outputs with each risk's bad values pushed, the fuel left, and which risks happened."""
    at: dict[Node, list[int]] = {}
    for number, risk in enumerate(risks):
        at.setdefault(risk.node, []).append(number)

    def visit(step: Step) -> list[Array]:
        results = step.run()
        for number in at.get(step.node, ()):
            bad, spoiled = _RULES[risks[number].kind](
                step.node, step.args, results[-1], pushes[number]
            )
            step.record(step.recorded | {number: step.recorded[number] | jnp.any(bad)})
            spoils = jnp.broadcast_to(bad & (pushes[number] != 0), spoiled.shape)
            results = [*results[:-1], jnp.where(spoils, spoiled, results[-1])]
        return results

    none = {node: dict.fromkeys(numbers, np.False_) for node, numbers in at.items()}
    outputs, fuel, records = evaluate(program, args, fuel, visit=visit, records=none)
    return outputs, fuel, jnp.array([records[r.node][n] for n, r in enumerate(risks)], bool)


def watch(
    program: Program,
    args: Sequence[Array],
    risks: Sequence[Risk],
    chosen: Array,
    counts_loops: bool = False,
) -> _Runs:
    """Which of `risks` happened, and whether the `chosen` ones changed an output.

    With `counts_loops`, the number of iterations is one more output.
    """

    def goes_on(state: _Runs) -> Array:
        in_doubt = (state.happened & chosen).any() & ~state.changed
        return (state.count == 0) | (in_doubt & (state.count < len(_PUSHES)))

    def run(state: _Runs) -> _Runs:
        pushes = jnp.where(chosen, jnp.asarray(_PUSHES)[state.count], 0)
        outputs, left, happened = _spoiling(program, args, risks, pushes, state.fuel)
        outputs = [jax.random.key_data(a) if is_key(a) else a for a in outputs]
        same = [(a == b) | ((a != a) & (b != b)) for a, b in zip(outputs, state.outputs)]
        changed = ~jnp.array([jnp.all(equal) for equal in same], bool).all()
        # A spoiled value may keep a loop from ending.
        fuel = 2 * (state.fuel - left) + 100
        changed |= (fuel != state.fuel) & counts_loops
        first = _Runs(state.count + 1, fuel, happened, outputs, jnp.bool_(False))
        later = state._replace(count=first.count, changed=changed)
        return choose(state.count == 0, first, later)

    # One compiled body for all the runs, so that they round alike.
    avals = [value.aval for value in program.outputs]
    avals = [jax.eval_shape(jax.random.key_data, a) if is_key(a) else a for a in avals]
    blank = [jnp.zeros(aval.shape, aval.dtype) for aval in avals]
    start = np.int32(0), MOST_ITERATIONS, np.zeros(len(risks), bool), blank, np.False_
    return lax.while_loop(goes_on, run, _Runs(*start))


class _Runs(NamedTuple):
    count: Array
    fuel: Array
    happened: Array
    outputs: list[Array]  # Of the first run.
    changed: Array


def checks_held(program: Program, args: Sequence[Array], checks: Sequence[Node]) -> list[Array]:
    """Whether each check always held. Plain logic keeps the distance to failing."""

    def visit(step: Step) -> list[Array]:
        if step.node in checks:
            step.record(step.recorded & ~failed_check(step.node, step.args))
        return step.run()

    held = dict.fromkeys(checks, jnp.bool_(True))
    return [*evaluate(program, args, MOST_ITERATIONS, visit=visit, records=held).records.values()]


def may_overflow(node: Node) -> bool:
    hazards = BY_PRIMITIVE.get(node.name, ())
    return (
        any(h.event == "overflows" for h in hazards)
        and may_round(node)
        and not draws_randomly(node)
    )


def has_overflow(program: Program, args: Sequence[Array]) -> Array:
    """Whether some float operation makes an infinity of finite operands, other than at a pole."""

    def visit(step: Step) -> list[Array]:
        results = step.run()
        if step.node in none:
            is_sound = jnp.array([jnp.isfinite(a).all() for a in step.args]).all()
            is_sound &= jnp.all(step.args[1] != 0) if step.node.name == "div" else True
            step.record(step.recorded | (is_sound & jnp.isinf(results[0]).any()))
        return results

    none = {node: np.False_ for node in program.walk() if may_overflow(node)}
    records = evaluate(program, args, MOST_ITERATIONS, visit=visit, records=none).records
    return jnp.array([*records.values()], bool).any()

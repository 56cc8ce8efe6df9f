"""Gives a program's constants back the digits that tracing it in a narrow dtype took from them.

By the time that a function is traced in bfloat16, its 0.1 is 0.100098. A second trace, on wider
inputs, still has the 0.1. Only its constants are used, so the program stays the one that runs.
"""

from __future__ import annotations

import decimal
import warnings
from collections.abc import Callable, Collection, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.types import PyTree, is_complex, is_float, is_inexact, is_traced
from jfuzz._core.values import widen
from jfuzz._jaxpr.program import Node, Program, Value
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._jaxpr.running.precision import draws_randomly

_LARGEST_RESTORED = 1 << 20  # Elements. Larger constants are weights, which no trace rounds.

# Of a last place in half precision. Allowances are many times this, and must leave slips to see.
_NARROW_SHARE = 1 / 8
_TYPED_DECIMALS = 8  # A computed table has more.
_CUT_SHORT = range(
    7, 13
)  # Decimal digits, as in 0.7978846. With fewer, a number is meant as it is.
# From a line, or None for any, and a constant's rounded bytes to its exact value.
Twins = dict[tuple[object, bytes], np.ndarray | None]


def wide_constants(fn: Callable[..., PyTree], args: PyTree, dtypes: Collection[np.dtype]) -> Twins:
    """Those of `fn`, as each of `dtypes` would round them. Two that round alike give None."""
    twins: Twins = {}
    for node, value in _float_constants(_traced_wide(fn, args)):
        exact = np.asarray(value.constant)
        for dtype in dtypes if exact.size <= _LARGEST_RESTORED else ():
            narrow = exact.astype(
                np.result_type(dtype, np.complex64) if is_complex(exact) else dtype
            )
            for line in (node.origin.location, None) if exact.itemsize > narrow.itemsize else ():
                key = line, narrow.tobytes()
                known = twins.setdefault(key, exact)
                if known is not None and not np.allclose(known.ravel(), exact.ravel(), 1e-7, 0):
                    twins[key] = None
    return twins


def without_typed_arrays(twins: Twins) -> Twins:
    """A PyTorch tensor holds a list such as `[0.485, 0.456]` rounded, and so must the port."""
    return {
        key: exact
        for key, exact in twins.items()
        if exact is None or exact.size == 1 or (exact != exact.round(_TYPED_DECIMALS)).any()
    }


def _traced_wide(fn: Callable[..., PyTree], args: PyTree) -> Program:
    """In the widest dtype that the function allows."""
    for dtype in (np.float64, np.float32):
        wide = jax.tree.map(
            lambda a, to=dtype: jax.ShapeDtypeStruct(a.shape, to if is_float(a) else a.dtype), args
        )
        try:
            with jax.enable_x64(dtype is np.float64), warnings.catch_warnings(action="ignore"):
                return trace(fn, *wide, merge=False, opens=True)[0]
        except Exception:
            continue  # It insists on its dtypes, in any way that code can. They are allowed for.
    return Program([], [], [])


def _float_constants(program: Program) -> Iterator[tuple[Node, Value]]:
    for node in program.walk():
        for value in node.inputs:
            is_known = value.constant is not None and not is_traced(value.constant)
            if is_known and is_inexact(value.aval) and not draws_randomly(node):
                yield node, value


def restore(program: Program, own: Twins, others: Twins) -> None:
    """Gives the program's constants their `exact` values, in place."""
    for node, value in list(_float_constants(program)):
        if value.aval.size > _LARGEST_RESTORED:
            continue
        narrow = np.asarray(value.constant).astype(value.aval.dtype).tobytes()
        keys = (own, node.origin.location), (own, None), (others, None)
        found = (twins.get((line, narrow)) for twins, line in keys)
        # Only its own line vouches for a round number: elsewhere 1e-8 rounds to the same 0.
        exact = next(found) if _is_round(value) else next((a for a in found if a is not None), None)
        if exact is not None and exact.size == value.aval.size:
            restored = Value(value.aval, value.constant, exact.reshape(value.aval.shape))
            node.inputs[:] = [restored if v is value else v for v in node.inputs]


def restore_vanished(program: Program, fn: Callable[..., PyTree], args: PyTree) -> None:
    """Only the constants that float16 rounds to 0. The others keep a singularity where it is."""
    if any(value.aval.dtype == np.float16 for _, value in _float_constants(program)):
        twins = wide_constants(fn, args, [np.dtype(np.float16)])
        restore(program, {key: exact for key, exact in twins.items() if not any(key[1])}, {})


def rounded_constants(program: Program, other: Program) -> dict[Value, float]:
    """Those that may have been rounded, each with the share by which it is to be moved.

    An array that both programs hold, in any order, is the same to both.
    """
    shared = {_digest(value) for _, value in _float_constants(other) if value.aval.size > 1}
    found = {}
    for value in {value for _, value in _float_constants(program)}:
        held = value.aval.dtype if value.exact is None else value.exact.dtype
        if jnp.finfo(held).bits < 64 and not _is_round(value) and _digest(value) not in shared:
            share = _NARROW_SHARE if jnp.finfo(held).bits < 32 else 1
            found[value] = share * float(jnp.finfo(held).eps)
        elif (digits := _typed_digits(value)) in _CUT_SHORT:
            found[value] = 10.0 ** (1 - digits)
    return found


def _is_round(value: Value) -> bool:
    """Whether it leaves at least half of its dtype's digits unused, or is a small whole number."""
    sample = widen(np.asarray(value.constant).ravel()[:_LARGEST_RESTORED]).view(np.float64)
    digits = jnp.finfo(value.aval.dtype).nmant + 1
    scaled = np.frexp(sample)[0] * 2.0 ** (digits // 2)
    is_whole = (sample == np.round(sample)) & (np.abs(sample) < 2.0**digits)
    return bool(((scaled == np.round(scaled)) | is_whole | ~np.isfinite(sample)).all())


def _typed_digits(value: Value) -> int:
    if value.aval.size != 1 or _is_round(value) or not is_float(value.aval):
        return 0
    number = np.asarray(value.constant if value.exact is None else value.exact).item()
    return len(decimal.Decimal(repr(number)).normalize().as_tuple().digits)


def _digest(value: Value) -> tuple[int, int]:
    constant = np.ascontiguousarray(value.constant)
    return constant.size, int(constant.view(f"u{min(constant.itemsize, 8)}").sum(dtype=np.uint64))

"""Lets the engine be written once, for NumPy on the host and for JAX under `jit`.

These are the few operations in which the two libraries differ. Given NumPy arrays they compile
nothing, which is why a short search can start at once.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import threadpoolctl
from jax import lax
from jax.typing import DTypeLike

from jfuzz._core.compiling import on_cpu
from jfuzz._core.types import Array, namespace

Carry = TypeVar("Carry")


def bitcast(a: Array, dtype: DTypeLike) -> Array:
    return np.asarray(a).view(dtype) if namespace(a) is np else lax.bitcast_convert_type(a, dtype)


def put(a: Array, index: Array, value: Array) -> Array:
    """`a` with `a[index] = value`. NumPy writes in place, so the old `a` must not be used again."""
    if namespace(a, index, value) is jnp:
        return jnp.asarray(a).at[index].set(value)
    a[index] = value
    return a


def rows_from(a: Array, first: Array, count: int) -> Array:
    if namespace(a, first) is jnp:
        return lax.dynamic_slice_in_dim(a, first, count)
    return a[first : first + count]


def put_rows(a: Array, first: Array, rows: Array) -> Array:
    """Like `put`, for adjacent rows. On the CPU, XLA runs a scatter as a slow loop."""
    if namespace(a, first, rows) is jnp:
        return lax.dynamic_update_slice_in_dim(a, rows.astype(a.dtype), first, 0)
    return put(a, slice(first, first + len(rows)), rows)


def along(a: Array, index: Array) -> Array:
    """For each row of `a`, its elements at `index`, which is clipped to the row."""
    if namespace(a, index) is jnp:
        a = jnp.broadcast_to(a, (*index.shape[:-1], a.shape[-1]))
        return jnp.take_along_axis(a, index, -1, mode="clip")
    index = np.minimum(np.maximum(index, 0), a.shape[-1] - 1)
    if a.ndim > 1:
        index = index + np.arange(0, a.size, a.shape[-1], dtype=np.int32)[:, None]
    return a.take(index)


def product(a: Array, b: Array) -> Array:
    """`a @ b` in full precision, which is not a GPU's or a TPU's default."""
    if namespace(a, b) is jnp:
        return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)
    with one_blas_thread():
        return a @ b


def one_blas_thread() -> contextlib.AbstractContextManager[object]:
    """BLAS's threads spin while they wait, and so take the cores from XLA and from each other."""
    return _thread_pools().limit(limits=1, user_api="blas")


@functools.cache
def _thread_pools() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController()


def loop(goes_on: Callable[[Carry], Array], body: Callable[[Carry], Carry], carry: Carry) -> Carry:
    wanted = goes_on(carry)
    if namespace(wanted) is jnp:
        return lax.while_loop(goes_on, body, carry)
    while wanted:
        carry = body(carry)
        wanted = goes_on(carry)
    return carry


def when(wanted: Array, change: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """`change(carry)` if wanted. It is a loop, because `lax.cond` would copy what it carries."""
    if namespace(wanted) is np:
        return change(carry) if wanted else carry
    return lax.while_loop(lambda c: c[0], lambda c: (False, change(c[1])), (wanted, carry))[1]


def put_least(a: Array, index: Array, value: Array) -> Array:
    """Like `put`, but each element keeps the least that it has or gets."""
    if namespace(a, index, value) is jnp:
        return jnp.asarray(a).at[index].min(value)
    np.minimum.at(a, index, value)
    return a


def add_at(a: Array, index: Array, value: Array) -> Array:
    """A vector with each value added at its index. A negative index adds nothing."""
    if namespace(a, index, value) is jnp:
        return jnp.asarray(a).at[index].add(jnp.where(index < 0, 0, value))
    return a + np.bincount(index + 1, value, len(a) + 1)[1:].astype(a.dtype)


def settled(tree: Carry, never: Array) -> Carry:
    """`tree`, computed once and stored. XLA would compute it again inside each loop that reads it.

    `never` is false, but the compiler mustn't know. On the CPU it fuses through a mere barrier.
    """
    if namespace(never) is np:
        return tree
    if not on_cpu():
        return lax.optimization_barrier(tree)
    return when(never, lambda parts: jax.tree.map(jnp.zeros_like, parts), tree)


def either(mask: Array, chosen: float, other: float) -> Array:
    """`where` between two numbers, in float32: NumPy would make them float64."""
    return namespace(mask).where(mask, np.float32(chosen), np.float32(other))

"""Keeps batches of LAPACK calls small enough for an older jaxlib on the CPU.

It shares a large batch out among XLA's threads, and waits for them in one of those threads. With
as many such calls at once as there are cores, it waits for ever, and ignores Ctrl-C.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
from jax import lax

from jfuzz._core.compiling import on_cpu
from jfuzz._core.types import PyTree, is_complex
from jfuzz._jaxpr import internals
from jfuzz._jaxpr.primitives.facts import LAPACK
from jfuzz._jaxpr.program import Program
from jfuzz._jaxpr.reading.tracing import trace

_CALLS = LAPACK | {"custom_linear_solve"}
_SHARED_FROM = 200_000  # Estimated operations in a batch. jaxlib keeps less in one thread.
_FACTOR = 32  # Above jaxlib's estimates, as a multiple of rows * columns * the lesser of them.


def may_deadlock() -> bool:
    return internals.LAPACK_MAY_DEADLOCK and on_cpu()


def work_of(program: Program) -> int:
    """Of its largest call, or 0 if there is nothing to fear."""
    calls = (node for node in program.walk() if node.name in _CALLS)
    matrices = (v.aval for node in calls for v in node.inputs if v.aval.ndim >= 2)
    costs = (_FACTOR * a.size * min(a.shape[-2:]) * (3 if is_complex(a) else 1) for a in matrices)
    return max(costs, default=0) if may_deadlock() else 0


def work_in(fn: Callable[..., PyTree], *args: PyTree) -> int:
    return work_of(trace(fn, *args)[0]) if may_deadlock() else 0


def over_rows(fn: Callable[..., PyTree], work: int, *args: PyTree) -> PyTree:
    """`jax.vmap(fn)(*args)`, in as many parts as the `work` of one row requires."""
    rows = len(jax.tree.leaves(args)[0])
    if rows * work < _SHARED_FROM:
        return jax.vmap(fn)(*args)
    # A remainder would be compiled apart.
    size = max(n for n in range(1, max(_SHARED_FROM // (work + 1), 1) + 1) if rows % n == 0)
    return lax.map(lambda row: fn(*row), args, batch_size=size)

"""Ready-made references for `objectives.differs_from` and `objectives.label_differs_from`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.types import InputError
from jfuzz._jaxpr import wide
from jfuzz._jaxpr.evaluate import evaluate
from jfuzz._jaxpr.precision import Retyper, cast
from jfuzz._jaxpr.program import trace

__all__ = ["in_dtype"]

DTYPES = ("float16", "bfloat16", "float32", "float64")


def in_dtype(fn: Callable[..., Any], dtype: Any) -> Callable[..., Any]:
    """`fn` with every float operation in `dtype`, whatever casts it has inside.

    It takes the same arguments, and returns its floats as float32, or as float64 where the
    program has that switched on. Nothing needs to be switched on for a float64 copy.

    Random draws, callbacks and kernels keep their own dtypes, and constants their values. For a
    gradient in `dtype`, use `in_dtype(jax.grad(fn), dtype)`.

    Args:
        dtype: float16, bfloat16, float32 or float64, as a type or a name.

    >>> lossy = lambda x: (x * x + 1) - x * x
    >>> x = jnp.float32(4097.5)
    >>> float(lossy(x)), float(in_dtype(lossy, "float64")(x))
    (2.0, 1.0)
    """
    if not callable(fn):
        raise InputError(f"in_dtype(fn, dtype) needs a function, not {fn!r}.")
    dtype = _float_dtype(dtype)

    def copy(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        places = [n for n, a in enumerate(leaves) if isinstance(a, _TRACED)]

        def original(*arrays: Any) -> Any:
            given = dict(zip(places, arrays))
            filled = [given.get(n, a) for n, a in enumerate(leaves)]
            args, kwargs = jax.tree.unflatten(structure, filled)
            return fn(*args, **kwargs)

        return _run_in(dtype, original, [jnp.asarray(leaves[n]) for n in places])

    copy.__name__ = f"{getattr(fn, '__name__', type(fn).__name__)}_in_{dtype.name}"
    return copy


_TRACED = jax.Array | np.ndarray | np.generic | float


def _float_dtype(dtype: Any) -> np.dtype:
    try:
        if dtype is not None and jnp.dtype(dtype).name in DTYPES:
            return jnp.dtype(dtype)
    except TypeError:
        pass
    raise InputError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")


def _run_in(dtype: np.dtype, fn: Callable[..., Any], arrays: list[Any]) -> Any:
    program, shapes = trace(fn, *arrays, merge=False, rules=True, opens=True)
    program, captured = program.without_tracers()
    widest = jax.dtypes.canonicalize_dtype(np.float64)

    def returned(a: Any, like: Any) -> Any:
        is_wide = dtype == np.float64 or like.dtype in (np.float64, np.complex128)
        return cast(a, widest if is_wide else np.float32)

    def retyped(*args: Any) -> list[Any]:
        outputs = Retyper(dtype).run(program, args)
        return [returned(a, value.aval) for a, value in zip(outputs, program.outputs)]

    def as_written(*args: Any) -> list[Any]:
        return [cast(a, widest) for a in evaluate(program, args)[0]]

    args = [*arrays, *captured]
    if dtype != np.float64 or widest == np.float64:
        outputs = retyped(*args)
    else:
        label = " ".join(node.name for node in program.walk())
        outputs = wide.call_in_x64(retyped, args, as_written, label)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

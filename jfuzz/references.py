"""Ready-made references for `objectives.differs_from` and `objectives.label_differs_from`."""

from __future__ import annotations

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jfuzz._core.types import InputError, PyTree
from jfuzz._jaxpr.running.copies import Copy

__all__ = ["in_dtype"]

DTYPES = ("float16", "bfloat16", "float32", "float64")


def in_dtype(fn: Callable[..., PyTree], dtype: DTypeLike) -> Callable[..., PyTree]:
    """Returns a copy of `fn` that runs every float operation in `dtype`, whatever casts it has.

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
    return Copy(fn, _float_dtype(dtype))


def _float_dtype(dtype: DTypeLike) -> np.dtype:
    try:
        if dtype is not None and jnp.dtype(dtype).name in DTYPES:
            return jnp.dtype(dtype)
    except TypeError:
        pass
    raise InputError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")

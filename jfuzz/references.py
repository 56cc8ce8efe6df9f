"""Ready-made references for `jfuzz.compare`, and for the objectives that take one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jfuzz._core.types import InputError, PyTree
from jfuzz._jaxpr.running.copies import Copy
from jfuzz._jaxpr.running.products import MANTISSAS, AsOn

__all__ = ["as_on", "from_torch", "in_dtype"]

DTYPES = ("float16", "bfloat16", "float32", "float64")


def in_dtype(fn: Callable[..., PyTree], dtype: DTypeLike) -> Callable[..., PyTree]:
    """Returns a copy of `fn` that runs every float operation in `dtype`, whatever casts it has.

    It takes the same arguments, and returns its floats as float32, or as float64 where the
    program has that switched on. Nothing needs to be switched on for a float64 copy. What `fn`
    writes into NNX objects, the copy writes too.

    Random draws and callbacks keep their own dtypes, and constants their values. For a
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


def as_on(fn: Callable[..., PyTree], device: Literal["tpu", "gpu"]) -> Callable[..., PyTree]:
    """Returns a copy of `fn` whose matrix products and convolutions round as on that device.

    At the default precision, a TPU rounds float32 operands to bfloat16, and a recent NVIDIA GPU to
    TF32. Products with `precision="highest"` stay as they are. The copy runs on any machine. For
    the backward pass, use `as_on(jax.grad(fn), device)`.

    >>> a = jnp.full(1, 1.001)
    >>> float(as_on(lambda a: a @ jnp.ones(1), "tpu")(a))
    1.0
    """
    if not callable(fn):
        raise InputError(f"as_on(fn, device) needs a function, not {fn!r}.")
    if device not in MANTISSAS:
        raise InputError(f'device must be "tpu" or "gpu", not {device!r}.')
    return AsOn(fn, device)


def from_torch(module: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Returns a PyTorch module or callable as a reference. The module is left as it was.

    It gets the example as tensors, and no `params`. It must return what the function does: wrap
    it in a module of your own to pick an output or to transpose the axes. Reports name its
    submodules.
    """
    if not callable(module):
        raise InputError(f"from_torch needs a PyTorch module or callable, not {module!r}.")
    from jfuzz._jaxpr.running.torch_calls import TorchFunction  # Only its users have PyTorch.

    return TorchFunction(module)


def _float_dtype(dtype: DTypeLike) -> np.dtype:
    try:
        if dtype is not None and jnp.dtype(dtype).name in DTYPES:
            return jnp.dtype(dtype)
    except TypeError:
        pass
    raise InputError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")

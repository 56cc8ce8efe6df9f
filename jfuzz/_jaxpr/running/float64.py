"""A call that computes with 64-bit types inside a program that has them switched off.

JAX narrows 64-bit constants whenever it batches, differentiates or lowers with the switch off.
So the call is one opaque operation, whose own rules turn the switch on.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jfuzz._core import compiling, fingerprints
from jfuzz._core.types import Array, PyTree

Flat = Callable[..., Sequence[Any]]
NAME = "call_in_x64"

_call = Primitive(NAME)
_call.multiple_results = True
_opened = contextvars.ContextVar("opened", default=False)


def call_in_x64(
    fn: Flat, args: Sequence[Array], slope_of: Flat | None, label: str = ""
) -> list[Array]:
    """`fn(*args)` with 64-bit types on. It must take and return only narrower ones.

    Its derivative is that of `slope_of`, or zero. `label` tells two such calls apart.
    """
    args = [jnp.asarray(a) for a in args]
    if _opened.get():
        with jax.enable_x64(True):
            return list(fn(*args))
    return _call.bind(*args, fn=_Traced(fn, args), slope_of=slope_of, label=label)


class _Traced:
    """Traced once. JAX's own cache would miss in each new context, and these programs are long."""

    def __init__(self, fn: Flat, args: Sequence[Array]) -> None:
        with jax.enable_x64(True):
            self.closed = jax.make_jaxpr(jax.jit(lambda *a: list(fn(*a))))(*map(jax.typeof, args))

    def __call__(self, *args: Array) -> Sequence[Array]:
        return jaxpr_as_fun(self.closed)(*args)


@contextlib.contextmanager
def opened() -> Iterator[None]:
    """Traces such calls as their operations. Run the program with 64-bit types on."""
    token = _opened.set(True)
    try:
        yield
    finally:
        _opened.reset(token)


def tangents_of(fn: Flat, args: Sequence[Array], tangents: Sequence[Array]) -> list[Array]:
    """`jax.jvp` for the arguments whose tangent is not None."""
    moving = [n for n, tangent in enumerate(tangents) if tangent is not None]

    def of_moving(*values: Any) -> list[Array]:
        given = dict(zip(moving, values))
        return list(fn(*(given.get(n, a) for n, a in enumerate(args))))

    return jax.jvp(of_moving, [args[n] for n in moving], [tangents[n] for n in moving])[1]


def _run(*args: Any, fn: Flat, **_: Any) -> Sequence[Array]:
    with jax.enable_x64(True):
        return fn(*args)


def _shapes(*avals: Any, fn: _Traced, **_: Any) -> list[Any]:
    return [jax.core.ShapedArray(a.shape, a.dtype) for a in fn.closed.out_avals]


def _lower(context: Any, *args: Any, fn: Flat, **_: Any) -> Any:
    with jax.enable_x64(True):
        return mlir.lower_fun(fn, multiple_results=True)(context, *args)


def _batch(args: Any, axes: Any, *, fn: Flat, slope_of: Flat | None, label: str) -> Any:
    batched = slope_of and jax.vmap(slope_of, tuple(axes))
    out = call_in_x64(jax.vmap(fn, tuple(axes)), args, batched, label)
    return out, [0] * len(out)


def _differentiate(args: Any, tangents: Any, **params: Any) -> Any:
    out = _call.bind(*args, **params)
    if params["slope_of"] is None:
        return out, [ad.Zero(jax.typeof(a).to_tangent_aval()) for a in out]
    given = [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]
    return out, tangents_of(params["slope_of"], args, given)


_call.def_impl(_run)
_call.def_abstract_eval(_shapes)
mlir.register_lowering(_call, _lower)
batching.primitive_batchers[_call] = _batch
ad.primitive_jvps[_call] = _differentiate
fingerprints.STAND_INS[NAME] = lambda eqn: eqn.params["fn"].closed


def _lower_without_float64(
    context: mlir.LoweringRuleContext, *args: Array, fn: Flat, **_: object
) -> PyTree:
    """A TPU has no float64, so there the call goes to the CPU."""

    def on_cpu(*arrays: Array) -> Sequence[Array]:
        return _run(*jax.device_put(arrays, jax.local_devices(backend="cpu")[0]), fn=fn)

    shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in context.avals_out]
    return mlir.lower_fun(lambda *a: jax.pure_callback(on_cpu, shapes, *a))(context, *args)


mlir.register_lowering(_call, _lower_without_float64, platform="tpu")


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """For work from the host: switches 64-bit types on, on a device that has them."""
    has_them = compiling.default_device().platform != "tpu"
    device = compiling.default_device() if has_them else jax.local_devices(backend="cpu")[0]
    with jax.enable_x64(True), contextlib.nullcontext() if has_them else jax.default_device(device):
        yield

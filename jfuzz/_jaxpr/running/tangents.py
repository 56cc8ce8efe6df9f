"""Two operations that change a value's derivative and not the value.

`screened` is a primitive, as a program may need thousands and each `custom_vjp` is slow to trace.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jfuzz._core.arrays import settled
from jfuzz._core.types import Array

_screen = Primitive("screen")
_screen.def_impl(lambda x: x)
_screen.def_abstract_eval(lambda x: x)
mlir.register_lowering(_screen, lambda context, x: [x])
batching.defvectorized(_screen)
ad.primitive_jvps[_screen] = lambda primals, tangents: (primals[0], _screen.bind(*tangents))


def _finite_part(cotangent: Array, _: Array) -> list[Array]:
    if isinstance(cotangent, ad.Zero):
        return [cotangent]
    return [lax.select(jnp.isfinite(cotangent), cotangent, lax.full_like(cotangent, 0))]


ad.primitive_transposes[_screen] = _finite_part


def screened(x: Array) -> Array:
    """`x`, dropping non-finite cotangents: one singular margin would poison all the others."""
    return _screen.bind(x)


@jax.custom_jvp
def follow(value: Array, guide: Array) -> Array:
    """`value`, with the slope of `guide`."""
    return value


follow.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


@jax.custom_vjp
def stored(x: Array, fuel: Array) -> Array:
    """`x`, and its cotangent too, computed once and kept. `fuel` is any count of the run."""
    return settled(x, jnp.asarray(fuel) < -1)


stored.defvjp(lambda x, fuel: (stored(x, fuel), fuel), lambda fuel, g: (stored(g, fuel), None))

"""Importing this breaks JAX, in another way for each of seven primitives. Only workers do so."""

import os
import time

import jax
import numpy as np
from jax import lax
from jax.interpreters import ad, batching, mlir


def lower_as(primitive, fn):
    rule = mlir.lower_fun(lambda x, **params: fn(x), multiple_results=False)
    mlir.register_lowering(primitive, rule, platform="cpu")


def only_under_jit(primitive, right):
    primitive.def_impl(lambda x, **params: jax.device_put(right(np.asarray(x))))


def batch_in_reverse(axis_data, args, axes, **params):
    return lax.rev(lax.floor(args[0]), axes), axes[0]


lower_as(lax.expm1_p, lambda x: lax.exp(x) - 0.999)

only_under_jit(lax.sinh_p, np.sinh)
lower_as(lax.sinh_p, lambda x: (lax.exp(x) - lax.exp(-x)) * 0.501)

batching.fancy_primitive_batchers[lax.floor_p] = batch_in_reverse

ad.primitive_transposes[lax.rev_p] = lambda cotangent, x, **params: [cotangent]

ad.defjvp(lax.atan_p, lambda tangent, x: tangent / (1 + abs(x)))

only_under_jit(lax.ceil_p, np.ceil)
lower_as(lax.ceil_p, lambda x: os.abort())

lower_as(lax.cbrt_p, lambda x: time.sleep(3600))

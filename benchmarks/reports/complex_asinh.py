"""https://github.com/openxla/xla/issues/8553

asinh(z) as log(z + sqrt(z * z + 1)) cancels for a large complex z with a negative real part.
Right answer: the sum under the logarithm. Reflect z into the right half-plane.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jfuzz
from jfuzz import domains, objectives
from jfuzz.references import in_dtype


def fn(z):
    return jnp.log(z + jnp.sqrt(z * z + 1))


def fixed(z):
    sign = jnp.where((z.real < 0) | ((z.real == 0) & (z.imag < 0)), -1, 1)
    return sign * fn(sign * z)


rng = np.random.default_rng(0)
seeds = np.complex64(rng.normal(size=8) + 1j * rng.normal(size=8))  # Valid: parts up to 1e6.


def fails(x, f=fn):
    return not np.isclose(jax.jit(f)(x), np.arcsinh(np.complex128(x)), rtol=1e-3, atol=1e-3)


def search(f, **budget):
    objective = objectives.differs_from(in_dtype(f, "float64"), rtol=1e-3, atol=1e-3)
    return jfuzz.run(f, seeds, objective=objective, domain=domains.box(-1e6, 1e6), **budget)


LINE = "jnp.log(z + "

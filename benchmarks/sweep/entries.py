"""How the catalogue describes a function: a call, its exact value, and its arguments' ranges."""

import dataclasses
import importlib.metadata
import importlib.util
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.scipy import integrate, linalg, special, stats

from benchmarks.sweep import drivers

LIBRARIES = "jax optax flax numpyro distrax rlax diffrax optimistix lineax".split()


@dataclasses.dataclass(frozen=True)
class Range:
    """The valid values of an argument, and the ordinary ones that seeds are drawn from."""

    low: float
    high: float
    ordinary: tuple[float, float]
    shape: tuple[int | range, ...] = ()  # Equal ranges are one size, which the search varies.
    whole: bool = False

    def __getitem__(self, shape):
        return dataclasses.replace(self, shape=shape if isinstance(shape, tuple) else (shape,))

    def draw(self, rng, n, dtype="float32"):
        shape = n, *(size[-1] if isinstance(size, range) else size for size in self.shape)
        if self.whole:
            return rng.integers(*self.ordinary, shape, np.int32, endpoint=True)
        return rng.uniform(*self.ordinary, shape).astype(dtype)


def whole(low, high):
    return Range(low, high, (low, min(high, low + 5)), whole=True)


def above(low, high=1e6):
    return Range(low, high, (low + 0.5, low + 3))


def within(limit):
    return Range(-limit, limit, (-2, 2))


# A function of one number gets all of float32. Others get ranges in which a square can't overflow,
# because that would be the finding for nearly all of them.
FLOAT, FLOAT_ABOVE_0 = within(3e38), above(1e-37, 3e38)
REAL, POSITIVE, NOT_NEGATIVE = within(1e6), above(1e-6), above(0)
UNIT, SIGNED_UNIT = Range(0, 1, (0.1, 0.9)), Range(-1, 1, (-0.9, 0.9))
OPEN_UNIT = Range(1e-30, 1 - 2**-24, (0.1, 0.9))
COUNT, BIT = whole(0, 1_000_000), whole(0, 1)
# What a model's parameters and data reach in ordinary use.
PLACE, SCALE, SHAPE, LOGIT = within(100), above(1e-3, 1e3), above(0.1, 1e3), within(200)
AMOUNT, EVENTS = above(0, 1e3), whole(0, 1000)
PROBABILITY = Range(1e-6, 1 - 1e-6, (0.1, 0.9))


_NAMES = {
    "jax": jax, "jnp": jnp, "special": special, "stats": stats, "linalg": linalg,
    "integrate": integrate, "optax": optax, "nn": nn, "nnx": nnx, "ones": nn.initializers.ones,
    **{name: getattr(drivers, name) for name in drivers.__all__},
}  # fmt: skip
# jfuzz doesn't depend on these, so each is imported by the calls that name it.
_OPTIONAL = {
    "dist": "numpyro.distributions", "transforms": "numpyro.distributions.transforms",
    "distrax": "distrax", "rlax": "rlax", "diffrax": "diffrax", "optx": "optimistix",
    "lx": "lineax",
}  # fmt: skip

# An error is gross if it is above ATOL and this share: some 80,000 last places of a float32.
ATOL = 1e-3
_RTOL = {"float32": 1e-2, "float16": 0.1, "bfloat16": 0.1}


@dataclasses.dataclass(frozen=True)
class Entry:
    name: str
    call: str
    exact: str  # The same value in mpmath, with the names of `benchmarks.sweep.exact`.
    ranges: dict[str, Range]
    dtype: str = "float32"
    gradients: bool = True
    # Float64 repeats a wrong formula or a solver's wrong turn, so these are compared with `exact`.
    by_formula: bool = False

    @property
    def library(self):
        first = self.name.partition(".")[0]
        return {"nn": "flax", "nnx": "flax"}.get(first, first if first in LIBRARIES else "jax")

    @property
    def rtol(self):
        return _RTOL[self.dtype]

    def function(self):
        """It takes a dict of the arguments."""
        code, words = compile(self.call, self.name, "eval"), re.findall(r"(\w+)\.", self.call)
        modules = {w: importlib.import_module(_OPTIONAL[w]) for w in words if w in _OPTIONAL}
        return lambda arguments: eval(code, _NAMES | modules | arguments)


def entry(call, exact, **ranges):
    return Entry(call.removeprefix("layer(").partition("(")[0], call, exact, ranges)


def named(name, call, exact, *, dtype="float32", gradients=True, by_formula=False, **ranges):
    return Entry(name, call, exact, ranges, dtype, gradients, by_formula)


def version(library):
    """None if it isn't installed."""
    return importlib.metadata.version(library) if importlib.util.find_spec(library) else None

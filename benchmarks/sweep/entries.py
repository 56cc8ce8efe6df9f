"""How the catalogue describes a function: a call, its exact value, and its arguments' ranges."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.scipy import integrate, linalg, special, stats


@dataclasses.dataclass(frozen=True)
class Range:
    """The valid values of an argument, and the ordinary ones that seeds are drawn from."""

    low: float
    high: float
    ordinary: tuple[float, float]
    shape: tuple[int, ...] = ()
    whole: bool = False

    def __getitem__(self, shape):
        return dataclasses.replace(self, shape=shape if isinstance(shape, tuple) else (shape,))

    def draw(self, rng, n):
        if self.whole:
            return rng.integers(*self.ordinary, (n, *self.shape), np.int32, endpoint=True)
        return rng.uniform(*self.ordinary, (n, *self.shape)).astype(np.float32)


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


def layer(module, *inputs):
    """The output of a newly initialised Linen module."""
    return module.init_with_output(jax.random.key(0), *inputs)[0]


_NAMES = {
    "jax": jax, "jnp": jnp, "special": special, "stats": stats, "linalg": linalg,
    "integrate": integrate, "optax": optax, "nn": nn, "nnx": nnx, "layer": layer,
    "ones": nn.initializers.ones,
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Entry:
    call: str
    exact: str  # The same value in mpmath, with the names of `benchmarks.sweep.exact`.
    ranges: dict[str, Range]

    @property
    def name(self):
        return self.call.removeprefix("layer(").partition("(")[0]

    def function(self):
        """It takes a dict of the arguments."""
        code = compile(self.call, self.name, "eval")
        return lambda arguments: eval(code, _NAMES | arguments)


def entry(call, exact, **ranges):
    return Entry(call, exact, ranges)

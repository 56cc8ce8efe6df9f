"""Outputs that must be close within a tolerance, such as those of an input and of its seed."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.codes import span, to_ordered
from jfuzz._core.types import (
    Array,
    InputError,
    PyTree,
    is_inexact,
    is_key,
    namespace,
)
from jfuzz._frontends.target import require_arrays
from jfuzz.objectives._base import (
    WITH_SEED,
    Objective,
    Options,
    Shown,
    Trial,
    Verdict,
    any_of,
    require_domain,
    widest_gap,
)

CLOSE = """\
for pair in zip(numbers(y), numbers(expected), strict=True):
    wide = [np.asarray(a, np.promote_types(a.dtype, np.float32)) for a in pair]
    np.testing.assert_allclose(*wide, rtol={rtol}, atol={atol})
"""


def output_changes(*, atol: float = 1e-5, rtol: float = 1e-3) -> Objective:
    """Fails where the output is not close to the output for the seed.

    Use it with a domain that stays near the seed, such as `ball`.

    Args:
        atol, rtol: The tolerances of `numpy.isclose(y, seed_y, rtol, atol, equal_nan=True)`.
    """
    require_tolerance(atol, rtol)
    return OutputChanges(atol=atol, rtol=rtol)


class OutputChanges(Objective):
    factory = "output_changes"
    compares_with_seed = True
    proved_in = "reals"
    test = WITH_SEED + CLOSE

    def of_seed(self, output: PyTree) -> PyTree:
        require_arrays(output)
        return output

    def judge(self, trial: Trial) -> Verdict:
        return within_tolerance(trial.output, trial.baseline, **self.options)

    def may_fail(self, trial: Trial) -> Array:
        return any_apart(trial.output, trial.baseline, **self.options)

    def require_fit(self, domain: PyTree) -> None:
        require_domain(self, domain)

    @classmethod
    def describe(cls, finding: Shown, options: Options) -> list[str]:
        return widest_gap(finding, "seed")


def require_tolerance(atol: float, rtol: float) -> None:
    if not (atol >= 0 and rtol >= 0):
        raise InputError(f"atol and rtol must not be negative, but are {atol} and {rtol}.")


def largest(arrays: Sequence[Array]) -> Array:
    xp = namespace(*arrays)
    return functools.reduce(
        xp.maximum, (a.max(initial=0).astype(np.float32) for a in arrays), np.float32(0)
    )


def require_same_shapes(output: PyTree, expected: PyTree) -> None:
    shapes = [jax.tree.map(lambda a: list(a.shape), tree) for tree in (output, expected)]
    if shapes[0] != shapes[1]:
        raise InputError(
            f"The function returns shapes {shapes[0]} but the reference returns {shapes[1]}. "
            "Make them return the same structure and shapes."
        )


def within_tolerance(output: PyTree, expected: PyTree, atol: Array, rtol: float) -> Verdict:
    require_same_shapes(output, expected)
    pairs = list(
        zip(
            *(
                [jax.random.key_data(a) if is_key(a) else a for a in jax.tree.leaves(t)]
                for t in (output, expected)
            )
        )
    )
    apart, margins, gaps = zip(*(_compare_leaf(a, b, atol, rtol) for a, b in pairs))
    return Verdict(any_of(apart), margins, any_of(jnp.isfinite(a) for a, _ in pairs), largest(gaps))


def _compare_leaf(a: Array, b: Array, atol: float, rtol: float) -> tuple[Array, ...]:
    if is_inexact(a) or is_inexact(b) or a.dtype != b.dtype:
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.result_type(a, b, jnp.float32)
        a, b = a.astype(dtype), b.astype(dtype)
        gap, allowed = jnp.abs(a - b), atol + rtol * jnp.abs(b)
        apart = ~jnp.isclose(a, b, rtol=rtol, atol=atol, equal_nan=True)
    else:  # Floats would round large integers together.
        gap = span(to_ordered(jnp.minimum(a, b)), to_ordered(jnp.maximum(a, b)))
        allowed = atol + rtol * jnp.abs(b.astype(jnp.float32))
        apart = gap > allowed
    # On a log scale, so that a gap that grows from 1e-7 to 1e-6 counts as progress.
    margin = jnp.log(allowed + 1e-20) - jnp.log(gap + 1e-12 * allowed + 1e-30)
    return apart, margin, jnp.where(apart, jnp.where(gap == gap, gap, np.inf), 0)


def any_apart(output: PyTree, expected: PyTree, atol: float, rtol: float) -> Array:
    pairs = zip(jax.tree.leaves(output), jax.tree.leaves(expected))
    return any_of(_apart(*pair, atol, rtol) for pair in pairs)


def _apart(a: Array, b: Array, atol: float, rtol: float) -> Array:
    """`~isclose` for finite values, without the special cases that would swell the clauses."""
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(a, b, jnp.float32)
    a, b = a.astype(dtype), b.astype(dtype)
    return ~(jnp.abs(a - b) <= atol + rtol * jnp.abs(b))

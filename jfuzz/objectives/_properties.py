"""Properties that the user states, and agreement with a reference."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jfuzz._core.codes import span, to_ordered
from jfuzz._core.types import Array, InputError, PyTree, is_bool, is_inexact
from jfuzz._frontends.arguments import call_property
from jfuzz._frontends.target import Target
from jfuzz.objectives._base import Objective, Trial, Verdict, any_of
from jfuzz.objectives._steps import at_every_step


def violates(prop: Callable[..., Any], *, name: str | None = None) -> Objective:
    """Fails where a property of your own doesn't hold.

    Args:
        prop: Called as `prop(x, y)` with the input and the output, and traced by JAX. It returns
            either bools, which must all be true, or numbers, which must all be above 0; zero and
            NaN fail. For a function of several arguments it may also be `prop(a, b, y)`.
        name: What the report calls this objective.

    >>> violates(lambda x, y: 1 - y.max(), name="below one").name
    'below one'
    """
    if not callable(prop):
        raise InputError(f"violates needs a function prop(x, y), not {prop!r}.")

    def judge(trial: Trial) -> Verdict:
        said = call_property(prop, trial.input, trial.output)
        margins = tuple(map(jnp.asarray, jax.tree.leaves(said)))
        if not margins:
            raise InputError("prop(x, y) returned nothing. Return a bool or margins; don't assert.")
        failed = any_of(~(m if is_bool(m) else m > 0) for m in margins)
        return Verdict(failed, margins, any(m.size for m in margins))

    return at_every_step(Objective(name or "violates", judge)).made_by("violates", prop=prop)


def differs_from(
    reference: Callable[..., PyTree], *, atol: float = 1e-5, rtol: float = 1e-3
) -> Objective:
    """Fails where the output is not close to that of a reference implementation.

    Args:
        reference: Called exactly as the function is, with the same `params` and `batched`.
        atol, rtol: The tolerances of `numpy.isclose(y, reference_y, rtol, atol, equal_nan=True)`.
    """
    if not callable(reference):
        raise InputError(f"differs_from needs a reference function, not {reference!r}.")
    if not (atol >= 0 and rtol >= 0):
        raise InputError(f"atol and rtol must not be negative, but are {atol} and {rtol}.")

    def observe(target: Target, arrays: list[Any], x: PyTree) -> PyTree:
        return target.with_fn(reference)(arrays, x)

    def judge(trial: Trial) -> Verdict:
        return compare(trial.output, trial.observed, atol, rtol)

    objective = Objective(
        "differs_from",
        judge,
        observe,
        blame="difference",
        reference=reference,
        tolerance=(atol, rtol),
        weight=1.0,
    )
    return objective.made_by("differs_from", reference=reference, atol=atol, rtol=rtol)


def require_same_shapes(output: PyTree, expected: PyTree) -> None:
    shapes = [jax.tree.map(lambda a: list(a.shape), tree) for tree in (output, expected)]
    if shapes[0] != shapes[1]:
        raise InputError(
            f"The function returns shapes {shapes[0]} but the reference returns {shapes[1]}. "
            "Make them return the same structure and shapes."
        )


def compare(output: PyTree, expected: PyTree, atol: float, rtol: float) -> Verdict:
    require_same_shapes(output, expected)
    pairs = list(zip(jax.tree.leaves(output), jax.tree.leaves(expected)))
    apart, margins = zip(*(_compare_leaf(a, b, atol, rtol) for a, b in pairs))
    return Verdict(any_of(apart), margins, any_of(jnp.isfinite(a) for a, _ in pairs))


def _compare_leaf(a: Array, b: Array, atol: float, rtol: float) -> tuple[Array, Array]:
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
    return apart, jnp.log(allowed + 1e-20) - jnp.log(gap + 1e-12 * allowed + 1e-30)

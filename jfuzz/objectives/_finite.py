"""NaN and infinity, in values and in gradients."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jfuzz._core.types import Array, InputError, PyTree, is_complex, is_inexact
from jfuzz._frontends.target import Target
from jfuzz._frontends.writes import Writing
from jfuzz.objectives._base import Objective, Trial, Verdict, has_non_finite, inexact_leaves


def non_finite(*, state: bool = False) -> Objective:
    """Fails where any output is NaN or infinite. Values that reach no output don't count.

    Args:
        state: Whether the arrays that the function writes into NNX objects count as outputs.
    """

    def with_writes(target: Target, arrays: list[Array], x: PyTree) -> PyTree:
        return Writing.around(target)(arrays, x)

    def judge(trial: Trial) -> Verdict:
        values = trial.observed if state else trial.output
        if not inexact_leaves(values):
            raise InputError(
                "The function has no float output, so non_finite() can never fail. Return the "
                "floats behind it, or use objectives.violates(prop)."
            )
        return Verdict(has_non_finite(values), _headroom(values))

    objective = Objective("non_finite", judge, blame="output", weight=0.2)
    if state:
        return dataclasses.replace(objective, observe=with_writes).made_by("non_finite", state=True)
    return objective.made_by("non_finite")


def _headroom(output: PyTree) -> tuple[Array, ...]:
    """How far the output is from overflow, which guides where sums and products explode."""
    leaves = [a for a in inexact_leaves(output) if a.size]
    peaks = [jnp.log(jnp.abs(a).max().astype(jnp.float32) + 1e-30) for a in leaves]
    rooms = [math.log(float(jnp.finfo(a.dtype).max)) - peak for a, peak in zip(leaves, peaks)]
    return (jnp.stack(rooms),) if rooms else ()


def non_finite_grad(
    *, wrt: str | None = None, of: Callable[[PyTree], Array] | None = None
) -> Objective:
    """Fails where the gradient has a NaN or an infinity.

    Args:
        wrt: `"input"`, `"params"`, or by default the float leaves of both.
        of: Picks the loss from the output. By default it is the sum of all float outputs,
            and of both parts of complex ones.
    """
    if wrt not in (None, "input", "params"):
        raise InputError(f'wrt must be "input", "params" or None, not {wrt!r}.')

    def loss(target: Target, arrays: list[Any], x: PyTree) -> Array:
        y = target(arrays, x)
        totals = [jnp.sum(a) for a in jax.tree.leaves(of(y) if of else y) if is_inexact(a)]
        terms = [total.real + total.imag if is_complex(total) else total for total in totals]
        if not terms:
            raise InputError("non_finite_grad() needs a float output. Pick the loss with of=.")
        return sum(terms[1:], terms[0])

    def observe(target: Target, arrays: list[Any], x: PyTree) -> PyTree:
        chosen = (wrt != "input", wrt != "params")
        grads = _gradient(lambda a, x: loss(target, a, x), (arrays, x), chosen)
        if not grads:
            raise InputError(
                f"non_finite_grad(wrt={wrt!r}) has no float leaf to differentiate. "
                "Pass the model's weights as params=, or use float seeds."
            )
        return grads

    def lean(target: Target, arrays: list[Any], x: PyTree) -> PyTree:
        if wrt == "params":
            return []
        return _gradient(lambda a, x: loss(target, a, x), (arrays, x), (False, True))

    def screen(target: Target, arrays: list[Any], xs: PyTree) -> Array:
        def total(arrays: list[Any], xs: PyTree) -> Array:
            return jnp.sum(jax.vmap(lambda x: loss(target, arrays, x))(xs))

        return has_non_finite(_gradient(total, (arrays, xs), (True, False)))

    def judge(trial: Trial) -> Verdict:
        return Verdict(has_non_finite(trial.observed))

    shortcuts: Any = {} if wrt == "input" else {"lean": lean, "screen": screen}
    objective = Objective("non_finite_grad", judge, observe, blame="observed", **shortcuts)
    return objective.made_by("non_finite_grad", wrt=wrt, of=of)


def _gradient(fn: Callable[..., Array], args: tuple[Any, ...], chosen: tuple[bool, ...]) -> list:
    """The gradient for the float leaves of the chosen arguments."""
    leaves, structure = jax.tree.flatten(args)
    wanted = [c and is_inexact(a) for arg, c in zip(args, chosen) for a in jax.tree.leaves(arg)]

    def of_wanted(floats: list[Array]) -> Array:
        rest = iter(floats)
        return fn(
            *jax.tree.unflatten(structure, [next(rest) if w else a for a, w in zip(leaves, wanted)])
        )

    floats = [a for a, w in zip(leaves, wanted) if w]
    try:
        return jax.grad(of_wanted)(floats) if floats else []
    except InputError:
        raise
    except (ValueError, NotImplementedError) as error:
        raise InputError(
            f"non_finite_grad() needs a function that jax.grad accepts, but: {error}\n"
            "Use non_finite() for this one."
        ) from error

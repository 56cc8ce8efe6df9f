"""What the objectives that take a gradient share."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from jfuzz._core.types import Array, InputError, PyTree, is_float
from jfuzz._frontends.target import Target

Wrt = str | Sequence[str] | None
Picker = Callable[[PyTree], PyTree] | None
# The start of an exported test.
WITH_GRADIENT = """\
given, layout = jax.tree.flatten(({args},))
chosen = {differentiated}

def total(moving):
    {args}, = layout.unflatten([moving.get(n, a) for n, a in enumerate(given)])
    terms = [a for a in jax.tree.leaves({loss}) if jnp.issubdtype(a.dtype, jnp.inexact)]
    return sum(jnp.sum(a).real + jnp.sum(a).imag for a in terms)

loss, gradient = jax.jit(jax.value_and_grad(total))({{n: given[n] for n in chosen}})
gradient = jax.tree.leaves(gradient)
"""


def wrt_names(wrt: str | Sequence[str]) -> list[str]:
    return wrt.split() if isinstance(wrt, str) else list(wrt)


def require_wrt(wrt: object) -> None:
    is_names = isinstance(wrt, list | tuple) and all(isinstance(name, str) for name in wrt)
    if not (wrt is None or wrt and (is_names or isinstance(wrt, str))):
        raise InputError(f'wrt must be "input", "params", names of arguments or None, not {wrt!r}.')


def differentiated(
    name: str,
    target: Target,
    arrays: list[Array],
    x: PyTree,
    wrt: Wrt,
    has_slope: Callable[[object], bool] = is_float,
) -> list[bool]:
    """For each leaf of `(arrays, x)`, whether the objective `name` takes its gradient."""
    owners = [{"params"}] * len(arrays) + [{"input", n} for n in target.argument_names(x)]
    if wrt is None:
        still = target.still_leaves
        wanted = [True] * len(arrays) + [n not in still for n in range(len(owners) - len(arrays))]
    elif unknown := set(wrt_names(wrt)) - {"params", "input"}.union(*owners):
        known = sorted(set().union(*owners) - {""})
        raise InputError(
            f"{name}(wrt=) takes {', '.join(map(repr, known))}, but not {min(unknown)!r}."
        )
    else:
        wanted = [not names.isdisjoint(wrt_names(wrt)) for names in owners]
    chosen = [
        w and has_slope(a) and a.size > 0 for w, a in zip(wanted, jax.tree.leaves((arrays, x)))
    ]
    if not any(chosen):
        raise InputError(
            f"{name}(wrt={wrt!r}) has no float leaf to differentiate. "
            "Pass the model's weights as params=, or use float seeds."
        )
    target.differentiated[name] = tuple(np.flatnonzero(chosen).tolist())
    return chosen


def of_chosen(
    fn: Callable[..., PyTree], args: tuple[PyTree, ...], chosen: Sequence[bool]
) -> Callable[[list[Array]], PyTree]:
    """`fn` as a function of the chosen leaves of `args`."""
    leaves, structure = jax.tree.flatten(args)

    def partial(moving: list[Array]) -> PyTree:
        rest = iter(moving)
        return fn(
            *jax.tree.unflatten(structure, [next(rest) if c else a for a, c in zip(leaves, chosen)])
        )

    return partial


@contextlib.contextmanager
def refusing_undifferentiable(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, NotImplementedError, AssertionError) as error:  # The last from Pallas.
        raise InputError(f"{name} needs a function that jax.grad accepts, but: {error}") from error

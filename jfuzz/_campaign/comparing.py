"""`jfuzz.compare` and `jfuzz.worst_error`: searches that hold a function against a reference."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Literal

from jfuzz import strategies
from jfuzz._campaign.running import run, run_campaign
from jfuzz._core.types import InputError, PyTree
from jfuzz._results.result import Result
from jfuzz.objectives._accuracy import Accuracy
from jfuzz.objectives._differences import differs_from
from jfuzz.schedules._climbing import climbing

_OWN_OPTIONS = "objective", "strategy", "max_findings", "per_seed"


def compare(
    fn: Callable[..., PyTree],
    reference: Callable[..., PyTree],
    seeds: PyTree = None,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    gradient: bool | None = None,
    **run_options: PyTree,
) -> Result:
    """Searches for an input on which two implementations differ, and names where they part.

    Without a tolerance, rounding is told from a bug by running both in float64. A finding's
    `difference` says which it is, and `site.counterpart` is the reference's line. A seed that
    differs is the answer, and ends the search, unless `max_findings` or `per_seed` ask for more.

    Args:
        reference: The right answer, called as `fn` is.
        atol, rtol: As for `objectives.differs_from`.
        gradient: Whether to compare the backward pass too. By default, if `fn` has a `custom_vjp`.
        run_options: Those of `jfuzz.run`, but for `objective`.

    >>> import jax.numpy as jnp
    >>> result = compare(jnp.var, lambda x: jnp.var(x, ddof=1), jnp.array([[1.0, 2.0]]))
    >>> result.findings[0].difference
    'logic'
    """
    if unknown := run_options.keys() - ({*inspect.signature(run).parameters} - {"objective"}):
        raise InputError(
            f"compare takes the options of jfuzz.run, but for objective; not {min(unknown)}."
        )
    objective = differs_from(reference, atol=atol, rtol=rtol, gradient=gradient)
    wants_more = any(run_options.get(name) for name in ("max_findings", "per_seed"))
    return run_campaign(
        fn, seeds, objective=objective, ends_at_failing_seed=not wants_more, **run_options
    )


def worst_error(
    fn: Callable[..., PyTree],
    seeds: PyTree = None,
    *,
    reference: Callable[..., PyTree] | None = None,
    measure: Literal["absolute", "relative", "ulp"] = "absolute",
    **run_options: PyTree,
) -> Result:
    """Searches for the input on which `fn` is the most wrong, and names the line at fault.

    The result has one finding, whose `error` is that of the worst element of the output. It was
    measured alone under `jax.jit`, and is a lower bound: a longer search may find a larger one.

    Args:
        reference: The right answer, called as `fn` is. By default `fn` in float64. That, like any
            `in_dtype(f, "float64")`, keeps all its 64 bits. Other references run as written.
        measure: `"absolute"`; `"relative"`, to the reference's value; or `"ulp"`, in units of the
            last place of the reference's value, in the dtype that `fn` returns.
        run_options: Those of `jfuzz.run`, but for `objective`, `strategy`, `max_findings` and
            `per_seed`.
    """
    if given := [name for name in _OWN_OPTIONS if run_options.get(name) is not None]:
        raise InputError(
            f"worst_error takes no {given[0]}: it climbs the error to one finding, the worst. To "
            "collect inputs beyond a tolerance, use jfuzz.run with objectives.differs_from."
        )
    strategy = climbing(strategies.guided().mutators)
    run_options.update(objective=Accuracy(fn, reference, measure), strategy=strategy)
    return run(fn, seeds, **run_options)

"""`jfuzz.worst_error`: a campaign that climbs an error, where others cross a threshold."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from jfuzz import strategies
from jfuzz._campaign.running import run
from jfuzz._core.types import InputError, PyTree
from jfuzz._results.result import Result
from jfuzz.objectives._accuracy import accuracy
from jfuzz.schedules._climbing import climbing

_OWN_OPTIONS = "objective", "strategy", "max_findings", "per_seed"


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
    run_options.update(objective=accuracy(fn, reference, measure), strategy=strategy)
    return run(fn, seeds, **run_options)

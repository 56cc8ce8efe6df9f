"""Health warnings, and which of them make a clean result inconclusive."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from jfuzz._core.types import InputError
from jfuzz._jaxpr.program import Callback, Program

TESTED_NOTHING = "tested_nothing"
SHAPES_REFUSED, SHAPES_SKIPPED = "shapes_refused", "shapes_skipped"
# Each says that a part of the domain or of the function went unchecked.
UNCHECKED = frozenset(
    """tested_nothing shapes_refused shapes_skipped endless_loop unexamined unconfirmed rows_mix
    gradient_unchecked callback_skipped output_unread other_objective""".split()
)
_LISTED_SHAPES = 8


class HealthWarning(UserWarning):
    """Warns that a search may have tested less than you intended.

    The message starts with the name of the health check, such as `tested_nothing`.
    """


def name_of(warning: str) -> str:
    return warning.partition(":")[0]


def unchecked(warnings: Iterable[str]) -> list[str]:
    return [name for name in map(name_of, warnings) if name in UNCHECKED]


def allowed(names: str | Iterable[str]) -> list[str]:
    """The checked value of `allow`."""
    listed = [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in listed if name not in UNCHECKED]:
        raise InputError(
            f"allow takes the warnings that make a result inconclusive, which are "
            f"{', '.join(sorted(UNCHECKED))}; but not {unknown[0]!r}."
        )
    return listed


def left_out(callbacks: Sequence[Callback]) -> Iterator[str]:
    """A print can't fail, and needs no mention."""

    def places(kind: str) -> str:
        sites = (
            callback.origin.site("callback") for callback in callbacks if callback.kind == kind
        )
        return ", ".join(dict.fromkeys(f"{site.file}:{site.line}" for site in sites))

    if logs := places("logs"):
        yield f"logging_skipped: the callback at {logs} logs or saves, so the search left it out."
    if unknown := places("unknown"):
        yield (
            f"callback_skipped: the callback at {unknown} may log or save, so the search left it "
            "out, and missed any error that it raises. To search it, call it through "
            "jax.pure_callback and use its result."
        )


def kernels_unopened(program: Program) -> Iterator[str]:
    for node in [node for node in program.walk() if node.name == "pallas_call"][:1]:
        yield (
            f"kernel_unopened: {node.origin.site(node.name)} uses what jfuzz can't read, so it ran "
            "whole in interpret mode. Only its results were seen, and not its lines or its "
            "rounding."
        )


def seeds_fail(failed_at_start: np.ndarray) -> Iterator[str]:
    if failed_at_start.any():
        yield (
            f"seeds_fail: {failed_at_start.sum()} of {len(failed_at_start)} seeds already fail as "
            f"given, first seed {failed_at_start.argmax()}. Seeds should be ordinary inputs: fix "
            "that fault first, or check the objective."
        )


def untested(count: int, total: int) -> Iterator[str]:
    """For inputs that ran as they are."""
    if not total:
        yield f"{TESTED_NOTHING}: the result holds no failing input, so none was run."
    elif count:
        yield (
            f"{TESTED_NOTHING}: {count} of {total} inputs gave nothing to judge: the output is "
            "empty or all NaN, or what it is compared with is. To find out why, use "
            "objectives.non_finite()."
        )


def unconfirmed(count: int) -> str:
    return (
        f"unconfirmed: {count} inputs failed in the search, but not under jax.jit or jax.vmap. The "
        "function's rounding depends on how it is compiled, and a tolerance may be too tight; or "
        "it is a host function that gives different answers for one input."
    )


def unexamined(count: int) -> Iterator[str]:
    if count:
        yield (
            f"unexamined: the time ended before {count:,} inputs that failed in a batch were "
            "confirmed, so they count in no finding, failed_seeds or failed_at_start. Give the "
            "search more time, or resume it."
        )


def not_saved(path: str | os.PathLike[str], error: OSError) -> str:
    return (
        f"not_saved: writing to {path} failed ({error.strerror or error}), so it lacks the latest "
        "results. The returned result is whole: keep its findings some other way."
    )


def shapes_refused(function: str, refusals: Mapping[str, Exception]) -> Iterator[str]:
    for first, error in list(refusals.items())[:1]:
        text = str(error).strip().partition("\n")[0].rstrip(".")
        raised = type(error).__name__ + f": {text}" * bool(text)
        yield (
            f"{SHAPES_REFUSED}: {function} refuses {_listed(list(refusals))}, so no such input was "
            f"searched. For {first} it raises {raised}. If that input is valid, this is a fault; "
            "if not, narrow the size."
        )


def shapes_skipped(errors: Mapping[str, Exception]) -> Iterator[str]:
    for first, error in list(errors.items())[:1]:
        yield f"{SHAPES_SKIPPED}: {_listed(list(errors))} can't be searched. For {first}: {error}"


def _listed(shapes: list[str]) -> str:
    more = len(shapes) - _LISTED_SHAPES
    listed = ", ".join(shapes[:_LISTED_SHAPES]) + f" and at least {more:,} more" * (more > 0)
    return f"the shape{'s' * (len(shapes) > 1)} {listed}"

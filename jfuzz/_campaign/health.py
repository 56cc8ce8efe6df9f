"""Health checks: signs that a search tested less than its user thinks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jfuzz._core.types import PyTree, is_float
from jfuzz._engine.corpus import SHORTLIST
from jfuzz._engine.loop import Engine, State
from jfuzz.domains._intervals import SeedRange

_ENOUGH = 2000  # Executions, before shares mean anything.


class HealthWarning(UserWarning):
    """The search may have tested less than intended. The text starts with the check's name."""


def check(
    engine: Engine, state: State, seeds: PyTree, failed_at_start: np.ndarray, unconfirmed: int
) -> list[str]:
    """Each warning as `"name: explanation"`."""
    found = [*of_setup(engine, seeds), *_of_search(engine, state)]
    if failed_at_start.any():
        found.append(
            f"seeds_fail: {failed_at_start.sum()} of {len(failed_at_start)} seeds already fail as "
            f"given, first seed {failed_at_start.argmax()}. Seeds should be ordinary inputs: fix "
            "that fault first, or check the objective."
        )
    if unconfirmed:
        found.append(
            f"unconfirmed: {unconfirmed} inputs failed in a batch but not alone, and are not "
            "reported. The function's rounding depends on how it is compiled; a tolerance may be "
            "too tight."
        )
    return found


def of_setup(engine: Engine, seeds: PyTree) -> Iterator[str]:
    if node := engine.probe.unbatchable:
        yield (
            f"not_vectorized: {_place(node)} can't be vmapped, so inputs run one at a time. "
            "For a pure_callback, set vmap_method."
        )
    blocking = engine.guide.survey.blocking if engine.guide else ()
    if node := next(
        (n for n in engine.probe.program.walk() if n in blocking and n.origin.frames), None
    ):
        yield (
            f"no_gradient: {_place(node)} can't be differentiated, so faults behind it are "
            "sought without gradients, which takes longer."
        )
    for chart, leaf in zip(engine.space.charts, jax.tree.leaves(seeds)):
        pooled = isinstance(chart, SeedRange) and chart.axis is None
        if pooled and is_float(leaf) and leaf.ndim == 2 and len(leaf) >= 4:
            values = np.float64(leaf)
            spreads = np.ptp(values, axis=0)
            narrow = (spreads > 0) & (spreads < np.ptp(values) / 100)
            if narrow.sum() >= max(len(spreads) / 10, 1):
                yield (
                    f"mixed_scales: the inferred domain lets every feature range over "
                    f"[{values.min():.3g}, {values.max():.3g}], but feature {narrow.argmax()} "
                    f"varies by only {spreads[narrow][0]:.3g} in the seeds. Findings may be "
                    "unrealistic: use domains.from_seeds(per_element=True) or a box."
                )


def _of_search(engine: Engine, state: State) -> Iterator[str]:
    executions, totals = int(state.step) * engine.batch_size, state.totals
    ignored = not engine.probe.reads_input
    unchanging = executions >= _ENOUGH and not totals.varied and not totals.failed
    if ignored or unchanging:
        yield (
            "ignores_input: the output was the same for every input. Check that the function "
            "uses its argument, and that the domain moves the part it uses."
        )
    elif state.corpus and state.corpus.covered is not None:
        if executions >= _ENOUGH and not totals.novel:
            yield (
                "none_novel: no mutant reached a cell that the seeds had not, so coverage guides "
                "nothing. Use a finer criterion, such as coverage.multisection."
            )
    elif state.corpus and executions >= _ENOUGH and not engine.guide:
        compared = (executions - float(totals.failed)) * min(SHORTLIST / engine.batch_size, 1)
        share = float(totals.novel) / max(compared, 1)
        if share > 0.95 or share == 0:
            name, fix = ("all_novel", "Raise") if share else ("none_novel", "Lower")
            yield (
                f"{name}: {share:.0%} of mutants were novel, so coverage guides nothing. {fix} "
                "the threshold, leave it to be calibrated, or use another coverage measure."
            )
    if totals.cut_off and not engine.probe.counts_loops.any():
        yield (
            f"endless_loop: {float(totals.cut_off):,.0f} inputs were cut off after "
            f"{int(state.fuel):,} iterations of while_loop, and count as neither passing nor "
            "failing. The loop may never end for them: give it an iteration limit."
        )


def _place(node: Any) -> str:
    return str(node.origin.site(node.name))

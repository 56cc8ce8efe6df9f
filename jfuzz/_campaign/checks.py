"""Health checks on a search's state: signs that it tested less than its user thinks."""

from __future__ import annotations

from collections.abc import Iterator

import jax
import numpy as np

from jfuzz._core import compiling
from jfuzz._core.types import Array, PyTree, is_float, is_inexact, is_key, take
from jfuzz._engine.corpus import SHORTLIST
from jfuzz._engine.engine import Engine
from jfuzz._engine.state import State
from jfuzz._frontends.target import Target
from jfuzz._jaxpr.program import Node
from jfuzz._results.health import TESTED_NOTHING
from jfuzz.domains._intervals import SeedRange

_ENOUGH = 2000  # Executions, before shares mean anything.
_NEARLY_ALL = 0.95
_ROW_TOLERANCE = 1e-4  # Of a row's largest value. Rows that don't mix agree to the last bit.


def tested_nothing(
    engine: Engine, state: State, executions: int, with_findings: set[str]
) -> Iterator[str]:
    if not executions and not with_findings:
        yield (
            f"{TESTED_NOTHING}: the search ended before it had tried any input but the seeds. "
            "Give it a larger max_seconds or max_executions."
        )
    for objective, tested in zip(engine.objectives, np.asarray(state.totals.tested)):
        if executions and not tested and objective.name not in with_findings:
            yield (
                f"{TESTED_NOTHING}: none of the {executions:,} inputs could have failed "
                f"{objective.name}. On each, an output was NaN or within the tolerance of 0, "
                "there was nothing to check, or a loop was cut off. Run the function on a seed and "
                "look at its output; if that is NaN, objectives.non_finite() names the line."
            )


class RowCheck:
    """Whether a row of a `batched` function's output changes with the row beside it."""

    def __init__(self, target: Target) -> None:
        self.target, self._run = target, compiling.jit(target.whole_batch, compiling.HASTY)

    def warnings(self, arrays: list[Array], examples: list[PyTree]) -> list[str]:
        """The first example is paired with each of the others, on either side."""
        own = examples[0]
        try:
            alone = self._pair(arrays, own, own)
        except Exception:  # Whatever a function raises that takes only batches of one.
            return []
        for other in examples[1:]:
            for row, pair in enumerate([(own, other), (other, own)]):
                if any(map(_differs, take(alone, row), take(self._pair(arrays, *pair), row))):
                    return [
                        f"rows_mix: a row of {self.target.name}'s output changes with the other "
                        "rows, but batched=True searches each row alone, so faults between rows "
                        "are missed. Put the model in evaluation mode, or drop batched=True and "
                        "give seeds of shape [n, batch, ...]."
                    ]
        return []

    def _pair(self, arrays: list[Array], first: PyTree, second: PyTree) -> list[np.ndarray]:
        def stack(*rows: Array) -> Array:
            return jax.numpy.stack(rows) if is_key(rows[0]) else np.stack(rows)

        leaves = jax.tree.leaves(self._run(arrays, jax.tree.map(stack, first, second)))
        return [np.asarray(a) for a in leaves if not is_key(a) and a.shape[:1] == (2,)]


def _differs(a: np.ndarray, b: np.ndarray) -> bool:
    if not is_inexact(a):
        return bool((a != b).any())
    a, b = a.astype(np.complex128), b.astype(np.complex128)
    scale = np.abs(a[np.isfinite(a)]).max(initial=0)
    return not np.allclose(a, b, 0, _ROW_TOLERANCE * scale, equal_nan=True)


def of_setup(engine: Engine, seeds: PyTree) -> Iterator[str]:
    if node := engine.probe.unbatchable:
        advice = " Set its vmap_method." if node.name == "pure_callback" else ""
        yield (
            f"not_vectorized: {_place(node)} can't be vmapped, so inputs run one at a time.{advice}"
        )
    blocking = engine.guide.survey.hiding_slopes() if engine.guide else ()
    blockers = (n for n in engine.probe.program.walk() if n in blocking)
    # One with no line is jfuzz's own, such as the call of a PyTorch reference.
    if node := next((n for n in blockers if n.origin.site(n.name).line), None):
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


def of_search(engine: Engine, state: State, executions: int) -> Iterator[str]:
    totals, ignored = state.totals, not engine.probe.reads_input
    if ignored:
        yield f"{TESTED_NOTHING}: {engine.target.name} reads no part of its input."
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
        compared = (executions - float(totals.failed)) * min(SHORTLIST / state.width, 1)
        share = float(totals.novel) / max(compared, 1)
        if share > _NEARLY_ALL or share == 0:
            name, fix = ("all_novel", "Raise") if share else ("none_novel", "Lower")
            yield (
                f"{name}: {share:.0%} of mutants were novel, so coverage guides nothing. {fix} "
                "the threshold, leave it to be calibrated, or use another coverage measure."
            )


def endless_loop(engine: Engine, state: State, unrun: int) -> Iterator[str]:
    totals = state.totals
    if float(totals.cut_off) > unrun and not engine.probe.counts_loops.any():
        yield (
            f"endless_loop: {float(totals.cut_off):,.0f} inputs were cut off after "
            f"{int(state.fuel):,} iterations of while_loop, and count as neither passing nor "
            "failing. The loop may never end for them: give it an iteration limit."
        )


def _place(node: Node) -> str:
    return str(node.origin.site(node.name))

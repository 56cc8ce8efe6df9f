"""What a campaign returns: plain data, with no reference to the function or the engine.

The reports are imported on first use, to keep `import jfuzz` quick.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jfuzz._results.fields import Approach, Failures, FindingFields, Lineage, ResultFields, Tried

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["Approach", "Failures", "Finding", "Lineage", "Result", "Tried"]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Finding(FindingFields):
    """One fault that jfuzz found: a failing input, and the operation at fault.

    Every finding was confirmed by running its input alone through the unmodified function under
    `jax.jit`. `print(finding)` shows its report.

    Attributes:
        input: The failing input, shrunk toward its seed and inside the domain.
        seed: The seed that it came from.
        seed_index: Which row of the seeds that is.
        output: What the function returns for `input`.
        objective: The name of the objective that it fails.
        execution: How many executions it took to find; 0 for a seed that fails as given.
        site: The operation at fault, or None where there is none.
        expected: What it is compared with, if anything: the reference's output, or the seed's
            output or class.
        changed_before_shrinking: How many elements differed from the seed when it was found.
        feature_names: The column names, if the seeds were a table.
        recipe: How the function was called and the objective made.
        transforms: For `image_transforms`, what was done to the seed, in words.
        culprits: The parts of the input or the params that a NaN or an infinity came from,
            such as `"x['tokens'][2]"`.
        error: For `worst_error`, the error in its measure; otherwise None.
        params: With `params_domain`, the params that fail with `input`; otherwise None.
        params_changes: How those differ from the given ones, in words.
        difference: For `differs_from`, `"logic"` if the two differ in float64 too, and
            `"rounding"` if the function only loses far more precision. Otherwise None.
        remarks: What else the report says of the output, such as the pattern of what is wrong.
        batch: If it fails only under `jax.jit(jax.vmap(fn))`, the size of that batch; otherwise 0.
        seed_note: How the seed was drawn or resized, if it isn't as it was given.
    """

    def plot(self, *, shape: tuple[int, ...] | None = None) -> Figure:
        """Draws the seed, the failing input and their difference. Needs matplotlib.

        `shape`, such as `(8, 8)`, draws a flat leaf of that size as an image.
        """
        from jfuzz._results.report import figures, finding_plot, outline

        title = outline.title_of(self)
        return figures.shown(lambda figure: finding_plot.draw_finding(figure, self, shape), title)

    def as_test(
        self,
        *,
        fn: str | Callable[..., Any] | None = None,
        params: str | None = None,
        like: str | None = None,
        **functions: str | Callable[..., Any],
    ) -> str:
        """Returns the text of a pytest file that fails until the fault is fixed.

        The arguments say where the test imports things from: `"module:name"`, or
        `"module:name()"` for what a function returns. Functions at the top level of a module
        are found without help.

        Args:
            fn: The function under test.
            params: Its parameters, if it takes any. They are not copied into the test, unless
                `params_domain` moved them.
            like: Any one example, if the input has pytree nodes that can't be spelled out.
            functions: The objective's `prop`, `reference`, `of` or `scores`.
        """
        from jfuzz._results.report import regression

        return regression.as_test(self, {"fn": fn, "params": params, "like": like, **functions})

    def __repr__(self) -> str:
        from jfuzz._results.report import outline

        return f"<Finding {outline.title_of(self)}, from seed {self.seed_index}>"

    def __str__(self) -> str:
        from jfuzz._results.report import text

        return text.of_finding(self)

    def _repr_html_(self) -> str:
        from jfuzz._results.report import html

        return html.of_finding(self)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Result(ResultFields):
    """The outcome of a search: its findings, its cost, and any warnings.

    `print(result)` shows the report, and a notebook shows it as HTML.

    Attributes:
        status: `"failed"` if there are findings. Otherwise `"inconclusive"` if a part of what was
            asked for wasn't checked, which the warnings name; `"proved"` if no failure can exist;
            and else `"passed"`.
        findings: One for each objective and site, in the order found.
        failures: A failing example, as found, from each seed that gave one; or `per_seed` of them.
            Where shapes vary, these are of the shape that gave the most.
        failed_seeds: For each seed, whether it passed and a failure was confirmed from it.
        failed_at_start: For each seed, whether it failed as given.
        executions: Inputs evaluated by the search, with or without a gradient.
        seconds: Wall time, without compilation.
        compile_seconds: The time spent compiling.
        warnings: The health checks that fired, each as `"name: explanation"`.
        unconfirmed: How many inputs failed in a batch but not alone.
        stop_reason: `"max_executions"`, `"max_seconds"`, `"max_findings"`, `"seeds_done"` or
            `"interrupted"`. The last also marks a campaign that is still going on.
        function, objectives, domain, strategy: What was searched and how, in words.
        corpus: The inputs kept for their novelty; None for a strategy that keeps none.
        corpus_size: How many were kept in all, those in the archive too.
        approaches: The hazards that the search came closest to, closest first.
        seeds_of_failures: The seed of each of `failures`, stacked.
        params_of_failures: With `params_domain`, the params of each, stacked in a dict by path.
        shapes: The shapes that were searched, each with its `executions`.
        other_failures: The failures of the other shapes.
        proved_in: The arithmetic in which a proof holds, if there is one.
        shapes_allowed: How many shapes the domain has.
    """

    findings: list[Finding]

    def plot(self) -> Figure:
        """Draws how the first findings came about, and how close the search came to each hazard.

        For a result of `jfuzz.explain`, it draws the largest magnitude in each layer. It needs
        matplotlib, and returns a `Figure`.
        """
        from jfuzz._results.report import figures, outline, result_plot

        title = outline.headline_of(self)
        return figures.shown(lambda figure: result_plot.draw_result(figure, self), title)

    def to_json(self) -> str:
        """Returns the findings and the statistics as a string of standard JSON."""
        from jfuzz._results.report import data

        return data.to_json(self)

    def to_html(self) -> str:
        """Returns the report as one self-contained page, with plots if matplotlib is installed."""
        from jfuzz._results.report import html

        return html.page(self)

    def __repr__(self) -> str:
        from jfuzz._results.report import outline

        return f"<Result: {outline.headline_of(self)}>"

    def __str__(self) -> str:
        from jfuzz._results.report import text

        return text.of_result(self)

    def _repr_html_(self) -> str:
        from jfuzz._results.report import html

        return html.of_result(self)

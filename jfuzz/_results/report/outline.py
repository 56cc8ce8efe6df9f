"""What a report says. `text` and `html` only lay it out, so they always agree."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jfuzz._core import values
from jfuzz._core.types import Frame, Operation, Site
from jfuzz._core.values import counted
from jfuzz._jaxpr.origins import UNKNOWN_FILE, place
from jfuzz._results.fields import Approach, FindingFields, ResultFields
from jfuzz._results.recipe import Recipe
from jfuzz.objectives._base import kind_of

MOST_FINDINGS = 10
_MOST_CULPRITS = 6
_NOTE_WIDTH = 86  # Of the sentences between the lines of a fix, which keep their indents.
_CHECKED = (
    "jfuzz ran this code in its place. It cures this input, keeps the results of ordinary ones, "
    "and a short search finds nothing more to fix here."
)
_DIFFERENCES = {
    "logic": "A difference in logic: it is there in float64 too.",
    "rounding": "Lost precision: in float64 the two agree.",
}
_STOPPED = {
    "max_executions": "stopped at max_executions",
    "max_seconds": "stopped at max_seconds",
    "max_findings": "stopped at max_findings",
    "proved": "stopped by a proof",
    "seeds_done": "every seed is done",
    "interrupted": "interrupted or still running",
}


class Row(NamedTuple):
    label: str
    lines: list[str]
    is_code: bool = False


class Card(NamedTuple):
    title: str
    rows: list[Row]


class Outline(NamedTuple):
    headline: str
    findings: list[Card]
    rows: list[Row]


def of_result(result: ResultFields, most_findings: int | None = MOST_FINDINGS) -> Outline:
    is_given = result.strategy == "explain"
    causes = by_cause(result.findings)
    cards = [of_finding(first, is_given, others) for first, *others in causes[:most_findings]]
    rows = []
    if left_out := sum(map(len, causes[len(cards) :])):
        rows.append(Row("more", [f"{counted(left_out, 'more finding')} in result.findings"]))
    if is_given and not cards:
        rows.append(Row("checked", [", ".join(result.objectives)]))
    if is_given or result.strategy == "replay":
        return Outline(headline_of(result), cards, rows + _warnings(result))
    rows += [Row("searched", _search(result)), Row("shapes", _shapes(result))]
    if not result.findings:
        rows += [Row("closest", [*dict.fromkeys(map(approach_in_words, result.approaches))][:3])]
        no_proof = "A search is no proof: a rarer fault may remain."
        rows += [Row("proof", [result.proved_in]) if result.proved_in else Row("note", [no_proof])]
    rows += _warnings(result)
    return Outline(headline_of(result), cards, [row for row in rows if row.lines])


def headline_of(result: ResultFields) -> str:
    status = {"inconclusive": "Inconclusive: ", "proved": "Proved: "}.get(result.status, "")
    outcome = _outcome(result)
    return status + outcome.replace("No finding", "no finding", 1) if status else outcome


def _outcome(result: ResultFields) -> str:
    if result.strategy == "explain":
        verb = {"failed": "fails", "passed": "passes"}.get(result.status, "shows no fault")
        return f"{result.function} {verb} on this example"
    if result.strategy == "replay":
        failing = sum(tried.failing for tried in result.shapes) or len(result.failures.seed_index)
        saved = counted(result.executions, "saved input")
        verdict = f"still fails on {failing:,}" if failing else "fails on none"
        return f"{result.function} {verdict} of {saved}"
    found = counted(len(result.findings), "finding") if result.findings else "No finding"
    if result.findings and not result.executions:
        return f"{found} in {result.function}, at the seeds"
    return f"{found} in {result.function} after {counted(result.executions, 'execution')}"


def by_cause(findings: Sequence[FindingFields]) -> list[list[FindingFields]]:
    """A line that fails several objectives is one cause, led by a fault of its value if it has one.

    Two operations of a line that fail the leading objective are two causes.
    """
    lines: dict[object, list[FindingFields]] = {}
    for finding in findings:
        site = finding.site
        lines.setdefault((site.file, site.line) if site else finding, []).append(finding)
    causes = []
    for alike in lines.values():
        leading = min((bool(f.site and f.site.backward), f.objective) for f in alike)[1]
        own = [[finding] for finding in alike if finding.objective == leading]
        for other in (finding for finding in alike if finding.objective != leading):
            same = (c for c in own if _primitive(c[0]) == _primitive(other))
            next(same, own[0]).append(other)
        causes += own
    return sorted(causes, key=lambda cause: min(map(findings.index, cause)))


def _primitive(finding: FindingFields) -> str:
    return finding.site.primitive if finding.site else ""


def of_finding(
    finding: FindingFields, is_given: bool = False, others: Sequence[FindingFields] = ()
) -> Card:
    """The reader has chosen an input that `is_given`, so it isn't described."""
    site = finding.site or Site("", "", 0)
    rows = [
        Row("error", _error(finding)),
        Row("kind", [_DIFFERENCES[finding.difference]] if finding.difference else []),
        Row("already", [site.already] if site.already else []),
        Row("line", [site.source] if site.source else [], is_code=True),
        Row(
            "reference",
            [_frame_in_words(site.counterpart)] if site.counterpart else [],
            is_code=True,
        ),
        Row("called at", _callers(site), is_code=True),
        Row("library", _library(site), is_code=True),
        Row("cause", _cause(site) if finding.site else [], is_code=True),
        Row("traceback", _traceback(site), is_code=True),
        Row("evidence", [site.evidence] if site.evidence else []),
        Row("from", _culprits(finding), is_code=True),
        Row("input", [] if is_given else _input(finding), is_code=True),
        Row("params", list(finding.params_changes), is_code=True),
        Row("output", _output(finding), is_code=True),
        Row("note", _notes(finding)),
        Row(
            "also",
            [f"The same line fails {', '.join(dict.fromkeys(f.objective for f in others))}."]
            if others
            else [],
        ),
        *_remedy(site),
    ]
    return Card(title_of(finding), [row for row in rows if row.lines])


def title_of(finding: FindingFields) -> str:
    if (site := finding.site) is None:
        return finding.objective
    at = f" at {place(site.file, site.line)}" if site.file != UNKNOWN_FILE else ""
    parts = [f"{finding.objective}: {site.primitive}{at}"]
    if site.already:
        read = f", first read at {place(site.file, site.line)}" * bool(site.file)
        parts = [f"{finding.objective}: {site.already.partition(' already')[0]} already{read}"]
    if site.backward:
        parts.append("backward pass")
    if site.module_path:
        parts.append(f"in {site.module_path}")
    if site.iteration:
        parts.append(f"iteration {'/'.join(map(str, site.iteration))}")
    return ", ".join(parts)


def approach_title(approach: Approach) -> str:
    site = approach.site
    return approach.hazard + (f" at {place(site.file, site.line)}" if site else "")


def approach_in_words(approach: Approach) -> str:
    margins = np.asarray(approach.margins, np.float64)
    known = margins[np.isfinite(margins)]
    if not len(known):
        return approach_title(approach)
    if known.min() <= 0:
        return f"{approach_title(approach)}: reached, with no failure"
    first, least = f"{known[0]:.3g}", f"{known.min():.3g}"
    return f"{approach_title(approach)}: margin {least}" + f", down from {first}" * (first != least)


def _frame_in_words(frame: Frame) -> str:
    return f"{place(frame.file, frame.line)}  {frame.source}".rstrip()


def _callers(site: Site) -> list[str]:
    """The user's own line, where the site is in a library."""
    own = () if site.traceback else site.stack[-1:]
    return [_frame_in_words(f) for f in own if (f.file, f.line) != (site.file, site.line)]


def _traceback(site: Site) -> list[str]:
    """The calls that led to a crash. `site.traceback` has it in full."""
    frames = site.stack if site.traceback and len(site.stack) > 1 else ()
    return [_frame_in_words(frame) for frame in frames[-values.MOST_LINES :]]


def _library(site: Site) -> list[str]:
    inner = site.library
    is_other = inner and (inner.file, inner.line) != (site.file, site.line)
    return [_frame_in_words(inner)] if inner and is_other else []


def _culprits(finding: FindingFields) -> list[str]:
    parts = list(finding.culprits)
    if parts == ["x"] or (finding.execution and not (finding.site and finding.site.already)):
        return []  # The changes to the input tell more.
    if len(parts) > _MOST_CULPRITS:
        parts[_MOST_CULPRITS - 1 :] = [f"and {len(parts) - _MOST_CULPRITS + 1:,} more"]
    return [", ".join(parts)] if 0 < sum(map(len, parts)) < 70 else parts


def _remedy(site: Site) -> list[Row]:
    if not site.remedy:
        return []
    lines = [
        part
        for line in site.remedy.splitlines()
        for part in ([line] if line.startswith(" ") else textwrap.wrap(line, _NOTE_WIDTH))
    ]
    if site.remedy_checked:
        checked = [_CHECKED] if site.remedy.startswith("On line") else []
        return [Row("fix", lines, is_code=True), Row("checked", checked)]
    if "\n" in site.remedy:
        return [Row("advice", [*lines, "(Not checked.)"], is_code=True)]
    return [Row("advice", [f"{site.remedy} (Not checked.)"])]


def _cause(site: Site) -> list[str]:
    def in_words(step: Operation, is_first: bool) -> str:
        call = f"{step.primitive}({', '.join(step.operands)}) = {step.result}"
        if not step.operands:
            call = step.result
        elif step.backward and is_first:
            call = f"differentiating {site.primitive} computes {call}"
        elif step.backward:
            call += " (backward)"
        if step.file != site.file:
            return f"{call} at {place(step.file, step.line)}"
        return call + f" on line {step.line}" * (step.line != site.line)

    steps = [in_words(step, n == 0) for n, step in enumerate(site.chain)]
    if len(steps) > values.MOST_LINES:
        steps[values.MOST_LINES - 2 : -1] = [
            f"{len(steps) - values.MOST_LINES + 1} more operations"
        ]
    lines = steps[:1] + [f"then {step}" for step in steps[1:]]
    return [", ".join(lines)] if 0 < sum(map(len, lines)) < 70 else lines


def _input(finding: FindingFields) -> list[str]:
    leaves = compare_with_seed(finding)
    changed, size = values.count_changed(leaves)
    if finding.seed_note:  # The reader has never seen this seed, so changes alone say too little.
        shown = [values.summary(leaf.name, leaf.after, exactly=True) for leaf in leaves]
        head = f"seed {finding.seed_index}, {finding.seed_note}"
        head += f", with {changed:,} of {counted(size, 'element')} changed" * bool(changed)
        large = [leaf for leaf in leaves if leaf.after.size > values.SHOWN_WHOLE]
        changes = change_lines(large, values.count_changed(large)[0])
        return [head, *values.at_most(shown, "leaves"), *changes]
    if not changed:
        shown = [values.summary(leaf.name, leaf.after, exactly=True) for leaf in leaves]
        return [f"seed {finding.seed_index}, as given", *values.at_most(shown, "leaves")]
    if finding.transforms:
        others = [leaf for leaf in leaves if leaf.name != "x" and leaf.changed.any()]
        others = [leaf for leaf in others if f"{leaf.name}: " not in finding.transforms]
        shown = [values.summary(leaf.name, leaf.after, exactly=True) for leaf in others]
        return [
            f"seed {finding.seed_index} with {finding.transforms}",
            *values.at_most(shown, "leaves"),
        ]
    head = f"seed {finding.seed_index} with {changed:,} of {counted(size, 'element')} changed"
    if finding.changed_before_shrinking > changed:
        head += f" (shrunk from {finding.changed_before_shrinking:,})"
    return [head, *change_lines(leaves, changed)]


def change_lines(leaves: list[values.Comparison], changed: int) -> list[str]:
    """The largest of the `changed` elements."""
    largest = values.largest_changes(leaves, values.MOST_LINES - (changed > values.MOST_LINES))
    lines = []
    for leaf, at in sorted(largest, key=lambda change: (change[0].name, change[1])):
        was, now = leaf.before.flat[at], leaf.after.flat[at]
        was_text = values.told_apart(was, now)[0]
        lines.append(f"{leaf.element_name(at)} = {values.exact(now)}, was {was_text}")
    if changed > len(lines):
        lines.append(f"and {changed - len(lines):,} more, none larger")
    return lines


def _output(finding: FindingFields) -> list[str]:
    recipe = finding.recipe or Recipe(factory=finding.objective)
    if finding.site and finding.output is None and finding.expected is None:  # It raised.
        return []
    return [*kind_of(recipe.factory).describe(finding, recipe.options), *finding.remarks]


def _notes(finding: FindingFields) -> list[str]:
    if finding.batch:
        return [f"Fails under jax.jit(jax.vmap(fn)) in a batch of {finding.batch}, but not alone."]
    is_fused = finding.site and finding.site.jit_only
    return ["Fails only under jax.jit, which fuses operations."] if is_fused else []


def _error(finding: FindingFields) -> list[str]:
    if finding.error is None or not finding.recipe:
        return []
    unit = {"ulp": " ulps"}.get(measure := finding.recipe.values["measure"], f", {measure}")
    return [f"{finding.error:.4g}{unit}"]


def _search(result: ResultFields) -> list[str]:
    seeds = len(result.failed_seeds)
    failed, at_start = int(np.sum(result.failed_seeds)), int(np.sum(result.failed_at_start))
    lines = [
        f"{result.domain} from {counted(seeds, 'seed')}, for {', '.join(result.objectives)}, "
        f"with {result.strategy}",
        f"{_duration(result.seconds)} searching, {_duration(result.compile_seconds)} compiling; "
        + _STOPPED.get(result.stop_reason, result.stop_reason),
    ]
    if failed + at_start > len(result.findings):
        as_given = f", and {at_start:,} failed as given" * (at_start > 0)
        told = f"led to a failure{as_given}" if failed else "failed as given"
        lines.append(f"{failed or at_start:,} of {counted(seeds, 'seed')} {told}")
    return lines


def _shapes(result: ResultFields) -> list[str]:
    if result.shapes_allowed == 1:
        return [f"only {tried.shape}" for tried in result.shapes if not result.findings]
    lines = [
        f"{len(result.shapes):,} of {counted(result.shapes_allowed, 'shape')}: "
        + ", ".join(tried.shape for tried in result.shapes)
    ]
    failing = [tried.shape for tried in result.shapes if tried.failing]
    return lines + [f"failed at {', '.join(failing)}"] * bool(failing)


def _warnings(result: ResultFields) -> list[Row]:
    return [Row("warning", [warning]) for warning in result.warnings]


def _duration(seconds: float) -> str:
    if seconds >= 120:
        return f"{seconds / 3600:.1f} h" if seconds >= 7200 else f"{seconds / 60:.1f} min"
    return f"{seconds:.1f} s" if seconds >= 0.1 else f"{seconds:.2f} s"


def compare_with_seed(finding: FindingFields) -> list[values.Comparison]:
    leaves, names = values.compare(finding.seed, finding.input, "x"), finding.feature_names
    if names and len(leaves) == 1 and leaves[0].after.shape == (len(names),):
        return [dataclasses.replace(leaves[0], feature_names=tuple(names))]
    return leaves

"""What `jfuzz.verify` and `jfuzz.output_range` return."""

from __future__ import annotations

import collections
import dataclasses
import decimal

import jax
import numpy as np

from jfuzz._core import values
from jfuzz._core.types import PyTree
from jfuzz._core.values import counted
from jfuzz._results.report import html, outline, text
from jfuzz._results.report.outline import Outline, Row
from jfuzz._results.result import Finding

PROVED, REFUTED, UNKNOWN = "proved", "refuted", "unknown"
REAL = "real"
_MOST_SHOWN = 3
_MOST_ELEMENTS = 10  # Enough for the logits of ten classes.
_MOST_REASONS = 3
_DIGITS = 6


class Shown:
    """A result that shows its `_outline` as text and as HTML."""

    def _outline(self) -> Outline:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._outline().headline}>"

    def __str__(self) -> str:
        return text.of_outline(self._outline())

    def _repr_html_(self) -> str:
        return html.of_outline(self._outline())


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Proof(Shown):
    """The verdict on the domain of each seed.

    Attributes:
        statuses: Per seed, `"proved"`, `"refuted"` or `"unknown"`.
        reasons: Per seed, why it is unknown; `""` for the others.
        findings: A confirmed failure for each refuted seed, in the order of the seeds.
        arithmetic: What "proved" covers: `"real"`, or the function's own floating point, such as
            `"float32"`. That is the function as it is written, and the program that `jax.jit`
            compiles from it here for one example, with `params` as arguments.
        seconds: Wall time, with compilation.
        function, objectives, domain: What was verified, in words.
    """

    statuses: list[str]
    reasons: list[str]
    findings: list[Finding]
    arithmetic: str
    seconds: float = 0.0
    function: str = ""
    objectives: tuple[str, ...] = ()
    domain: str = ""

    @property
    def status(self) -> str:
        """`"refuted"` if any seed is, `"proved"` if all are, and else `"unknown"`."""
        return next((s for s in (REFUTED, UNKNOWN) if s in self.statuses), PROVED)

    def __bool__(self) -> bool:
        raise TypeError('A proof may be unknown, so it is no bool. Test proof.status == "proved".')

    def _covers(self) -> str:
        compiled = f", as written and as JAX {jax.__version__} compiles it for one example"
        return f"{self.arithmetic} arithmetic" + compiled * (self.arithmetic != REAL)

    def _outline(self) -> Outline:
        tally = collections.Counter(self.statuses)
        counts = ", ".join(f"{tally[s]:,} {s}" for s in (PROVED, REFUTED, UNKNOWN) if tally[s])
        seeds = counted(len(self.statuses), "seed")
        checked = f"{self.domain} for {', '.join(self.objectives)}, in {self.seconds:.1f} s"
        reasons = collections.Counter(filter(None, self.reasons)).most_common(_MOST_SHOWN)
        hidden = len(self.findings) - _MOST_SHOWN
        rows = [
            Row("more", [f"{counted(hidden, 'more finding')} in proof.findings"] * (hidden > 0)),
            Row("seeds", [counts]),
            Row("checked", [checked]),
            Row("covers", [self._covers()] * (tally[PROVED] > 0)),
            Row("unknown", [f"{counted(n, 'seed')}: {reason}" for reason, n in reasons]),
        ]
        cards = [outline.of_finding(finding) for finding in self.findings[:_MOST_SHOWN]]
        headline = f"{self.status.capitalize()}: {self.function} on {seeds}"
        return Outline(headline, cards, [row for row in rows if row.lines])


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Ranges(Shown):
    """The range of each element of the output, over the domain of each seed.

    The first six attributes are shaped like the output, with a leading axis of seeds.

    Attributes:
        low, high: Proved bounds, in float64; -inf and inf where there are none. They cover what
            a `Proof` in `"real"` arithmetic does.
        reached_low, reached_high: The least and greatest values that valid inputs gave under
            `jax.jit`, in the output's dtypes. They are NaN if no input gave a number.
        low_inputs, high_inputs: Those inputs, in arrays of objects that are each one example.
        reasons: Per seed, why a gap between a bound and a reached value is open, or `""`.
        seconds: Wall time, with compilation.
        function, domain: What was bounded, in words.
    """

    low: PyTree
    high: PyTree
    reached_low: PyTree
    reached_high: PyTree
    low_inputs: PyTree
    high_inputs: PyTree
    reasons: list[str]
    seconds: float
    function: str
    domain: str

    def _headline(self) -> str:
        elements = sum(leaf[0].size for leaf in jax.tree.leaves(self.low))
        left = sum(map(bool, self.reasons))
        state = f"gaps are open for {left:,}" if left else "every gap is closed"
        seeds = counted(len(self.reasons), "seed")
        return f"{counted(elements, 'output')} of {self.function} on {seeds}; {state}"

    def _outline(self) -> Outline:
        trees = self.low, self.reached_low, self.reached_high, self.high
        named = values.named_leaves(self.low, "y")
        columns = [
            np.concatenate([values.widen(a).ravel() for a in jax.tree.leaves(t)]) for t in trees
        ]
        with np.errstate(invalid="ignore"):
            gaps = np.fmax(columns[1] - columns[0], columns[3] - columns[2])
        shown = np.sort(np.argsort(-gaps, kind="stable")[:_MOST_ELEMENTS])
        starts = np.cumsum([0, *(leaf.size for _, leaf in named)])
        rows = []
        for at, number in zip(shown, np.searchsorted(starts, shown, "right") - 1):
            name, leaf = named[number]
            seed, element = divmod(at - starts[number], leaf[0].size)
            label = f"seed {seed}, " * (len(leaf) > 1)
            label += values.element_name(name, leaf.shape[1:], element)
            rows.append(Row(label, [_in_words(*(column[at] for column in columns))]))
        hidden = len(gaps) - len(shown)
        reasons = collections.Counter(filter(None, self.reasons)).most_common(_MOST_REASONS)
        rows += [
            Row("more", [f"{counted(hidden, 'range')} whose gaps are no wider"] * (hidden > 0)),
            Row("checked", [f"{self.domain} in real arithmetic, in {self.seconds:.1f} s"]),
            Row("open", [f"{counted(n, 'seed')}: {reason}" for reason, n in reasons]),
        ]
        return Outline(self._headline(), [], [row for row in rows if row.lines])


def _in_words(low: float, reached_low: float, reached_high: float, high: float) -> str:
    """The bounds are rounded outward here too, so that they can be copied."""
    low, high = _rounded(low, decimal.ROUND_FLOOR), _rounded(high, decimal.ROUND_CEILING)
    a, b, c, d = (f"{value + 0.0:.{_DIGITS}g}" for value in (low, high, reached_low, reached_high))
    return f"within [{a}, {b}], reaches [{c}, {d}]"


def _rounded(value: float, direction: str) -> float:
    return float(decimal.Context(_DIGITS, direction).create_decimal_from_float(float(value)))

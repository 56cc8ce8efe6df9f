"""What `jfuzz.verify` returns."""

from __future__ import annotations

import collections
import dataclasses

import jax

from jfuzz._core.values import counted
from jfuzz._results.report import outline
from jfuzz._results.report.outline import Outline, Row
from jfuzz._results.result import Finding

PROVED, REFUTED, UNKNOWN = "proved", "refuted", "unknown"
REAL = "real"
_MOST_SHOWN = 3
_STILL = (
    "nothing can move around {}, so only one input is covered for each. Widen the domain: "
    "integers move by at least 1."
)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Proof:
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
    seconds: float
    function: str
    objectives: tuple[str, ...]
    domain: str
    _still: int = 0  # Proved seeds whose domain holds one input.

    @property
    def status(self) -> str:
        """`"refuted"` if any seed is, `"proved"` if all are, and else `"unknown"`."""
        return next((s for s in (REFUTED, UNKNOWN) if s in self.statuses), PROVED)

    def __bool__(self) -> bool:
        raise TypeError('A proof may be unknown, so it is no bool. Test proof.status == "proved".')

    def __repr__(self) -> str:
        return f"<Proof: {self._outline().headline}>"

    def __str__(self) -> str:
        from jfuzz._results.report import text

        return text.of_outline(self._outline())

    def _repr_html_(self) -> str:
        from jfuzz._results.report import html

        return html.of_outline(self._outline())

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
            Row(
                "warning", [_STILL.format(counted(self._still, "proved seed"))] * (self._still > 0)
            ),
            Row("unknown", [f"{counted(n, 'seed')}: {reason}" for reason, n in reasons]),
        ]
        cards = [outline.of_finding(finding) for finding in self.findings[:_MOST_SHOWN]]
        headline = f"{self.status.capitalize()}: {self.function} on {seeds}"
        return Outline(headline, cards, [row for row in rows if row.lines])

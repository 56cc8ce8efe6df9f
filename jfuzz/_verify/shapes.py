"""A proof over sizes that vary is a proof of every shape."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable

from jfuzz._bounds import clock
from jfuzz._bounds.clock import DEFAULT_SECONDS, TIME_RAN_OUT
from jfuzz._campaign.shape_plan import ShapePlan
from jfuzz._core.examples import count
from jfuzz._core.types import PyTree, take
from jfuzz._results.result import Finding, Result
from jfuzz._verify.results import PROVED, REAL, REFUTED, UNKNOWN, Proof
from jfuzz.domains._space import NothingMoves

_MOST_SHAPES = 4096  # Each is compiled, so beyond this only a refutation is sought.
_MOST_SHARES = 4  # A hard shape may take one such share of the time that is left.


def over_shapes(
    plan: ShapePlan,
    prove: Callable[[PyTree], Proof],
    examine: Callable[[PyTree], Result],
) -> Proof:
    """`prove(seeds)` decides one shape, and `examine` runs seeds that can't move."""
    shapes, seeds = plan.shapes, plan.shapes.seed_count
    likeliest = plan.points(math.inf, min(clock.seconds_left(), DEFAULT_SECONDS))
    others = plan.all_points() if shapes.count <= _MOST_SHAPES else ()
    findings: dict[int, Finding] = {}
    reasons: dict[int, str] = {}
    proofs: list[Proof] = []
    done = 0
    for point in dict.fromkeys(itertools.chain(likeliest, others)):
        name = shapes.name(point)
        is_settled = len({*findings, *reasons}) == seeds and point not in likeliest
        if len(findings) == seeds or is_settled or (clock.is_over() and proofs):
            break
        done += 1
        if not plan.takes(point):
            refused = f"the function refuses the shape {name}"
            reasons = dict.fromkeys(range(seeds), refused) | reasons
            continue
        try:
            with clock.share(1 / min(shapes.count - done + 1, _MOST_SHARES)):
                proofs.append(proof := prove(shapes.seeds(point)))
        except NothingMoves:
            proof = _of_single_inputs(examine, shapes.seeds(point))
        for found in proof.findings:
            findings.setdefault(
                found.seed_index, dataclasses.replace(found, seed_note=f"at shape {name}")
            )
        for seed, reason in enumerate(proof.reasons):
            if reason:
                reasons.setdefault(seed, f"at shape {name}, {reason}")
    if done < shapes.count:
        cause = TIME_RAN_OUT if shapes.count <= _MOST_SHAPES else "there are too many shapes"
        left_open = f"{cause}: {done:,} of {shapes.count:,} shapes were checked"
        reasons = dict.fromkeys(range(seeds), left_open) | reasons
    kinds = {kind for proof in proofs for kind in proof.arithmetic.split(", ")}
    return dataclasses.replace(
        proof,
        statuses=[
            REFUTED if n in findings else UNKNOWN if n in reasons else PROVED for n in range(seeds)
        ],
        reasons=["" if n in findings else reasons.get(n, "") for n in range(seeds)],
        findings=[findings[n] for n in sorted(findings)],
        arithmetic=REAL if REAL in kinds else ", ".join(sorted(filter(None, kinds))),
    )


def _of_single_inputs(examine: Callable[[PyTree], Result], seeds: PyTree) -> Proof:
    """Where a seed is all of its domain, running it decides."""
    results = [examine(take(seeds, slice(n, n + 1))) for n in range(count(seeds))]
    findings = [
        dataclasses.replace(result.findings[0], seed_index=n)
        for n, result in enumerate(results)
        if result.findings
    ]
    statuses = [REFUTED if result.findings else PROVED for result in results]
    return Proof(statuses, [""] * len(results), findings, "", function=results[0].function)

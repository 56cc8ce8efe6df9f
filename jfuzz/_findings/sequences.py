"""Shortens the sequence on which a rollout fails: it drops steps, and ends at the failing one."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

import jax
import numpy as np

from jfuzz._core.clock import must_hurry
from jfuzz._core.examples import count
from jfuzz._core.sharding import host_copy
from jfuzz._core.types import Array, PyTree, Site, is_key, take
from jfuzz._findings.confirm import Confirmer
from jfuzz._findings.examiner import Examiner, Suspect, identity
from jfuzz._frontends.rollouts import Rollout
from jfuzz._frontends.target import arrays_of
from jfuzz._results.result import Finding

_MOST_TRIES = 48
_MOST_LOCATED = 8  # Locating costs far more than trying.


def shortened(
    finding: Finding, examiner: Examiner, suspect: Suspect, arrays: list[Array]
) -> Finding:
    """Any other finding comes back as it is. The seed loses the same steps as the input."""
    target, site = examiner.motion.target, finding.site
    if not (isinstance(target.fn, Rollout) and site and site.iteration):
        return finding
    if must_hurry(spare=-math.inf):  # Only after Ctrl-C: the last cut takes just one execution.
        return finding
    if target.structure is None or site.iteration[0] >= (length := count(finding.input)):
        return finding
    own = arrays if finding.params is None else arrays_of(finding.params)
    objective = examiner.motion.objectives[suspect.objective]
    given = host_copy((finding.input, finding.seed))
    steps = np.arange(site.iteration[0] + 1)

    def site_with(kept: np.ndarray) -> Site | None | bool:
        """False if it passes. The last step fills the length, so that nothing is compiled."""
        rows = kept[np.minimum(np.arange(length), len(kept) - 1)]
        x, seed = take(given, rows)
        trial = examiner.confirmer.trial(suspect.objective, own, x, seed, arrays)
        return examiner.locator.site(suspect.objective, own, trial, seed) if trial else False

    tries, located, untried = 0, 0, _fewer(steps, *given)
    may_move = _may_move(examiner, suspect)
    while may_move and tries < _MOST_TRIES and located < _MOST_LOCATED:
        if must_hurry() or (kept := next(untried, None)) is None:
            break
        new = site_with(kept)
        tries, located = tries + 1, located + (new is not False)
        if isinstance(new, Site) and identity(new) == identity(site) and new.iteration:
            if new.iteration[0] < len(steps) - 1:
                steps = kept[np.minimum(np.arange(new.iteration[0] + 1), len(kept) - 1)]
                site, untried = new, _fewer(steps, *given)
    if len(steps) == length:
        return finding
    x, seed = jax.device_put(take(given, steps))
    if not (trial := Confirmer(target, [objective]).trial(0, own, x, seed, arrays)):
        return finding
    note = ", ".join(filter(None, [finding.seed_note, f"cut to {len(steps)} of {length} steps"]))
    facts = {"output": trial.output, "expected": objective.expected(trial), "seed_note": note}
    return dataclasses.replace(finding, input=x, seed=seed, site=site, **facts)


def _fewer(steps: np.ndarray, x: PyTree, seed: PyTree) -> Iterator[np.ndarray]:
    """First the steps that shrinking had to leave changed, then all but a run of them."""
    pairs = zip(jax.tree.leaves(x), jax.tree.leaves(seed))
    changed = np.any([np.reshape(a != b, (len(a), -1)).any(1) for a, b in pairs], 0)[steps]
    if not changed[:-1].all():
        yield steps[changed | (np.arange(len(steps)) == len(steps) - 1)]
    size = len(steps) // 2
    while size:
        for start in range(0, len(steps) - size, size):
            yield np.delete(steps, slice(start, start + size))
        size //= 2


def _may_move(examiner: Examiner, suspect: Suspect) -> bool:
    """Whether the domain is the same at every step, so that an item is valid at an earlier one."""
    space, regions = examiner.engine.space, take(suspect.origin.regions, 0)
    if space.constraints or space.derived:
        return False
    ends = [examiner.decode(end, suspect.seed) for end in (regions.low, regions.high)]
    leaves = jax.tree.leaves([*map(examiner.motion.example, ends)])
    return all(is_key(a) or (np.asarray(a) == np.asarray(a)[0]).all() for a in leaves)

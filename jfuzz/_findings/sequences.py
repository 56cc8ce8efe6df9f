"""The shrinker's pass over a rollout: it drops steps, and ends at the failing one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jfuzz._core.clock import must_hurry
from jfuzz._core.examples import count
from jfuzz._core.sharding import host_copy
from jfuzz._core.types import PyTree, take
from jfuzz._findings.shrink import Shrinker
from jfuzz._frontends.rollouts import Rollout

_MOST_TRIES = 48


def shorten(shrinker: Shrinker, may_move: Callable[[], bool]) -> int:
    """Returns the length that the sequence had, or 0 if it stays as it is.

    The seed loses the same steps as the input. Steps are dropped only if items `may_move`.
    """
    target, (failure, site) = shrinker.examiner.target, (shrinker.failure, shrinker.site)
    if not (isinstance(target.fn, Rollout) and site and site.iteration) or target.structure is None:
        return 0
    if must_hurry(spare=-math.inf):  # Only after Ctrl-C: the last cut takes just one execution.
        return 0
    if site.iteration[0] >= (length := count(failure.trial.input)):
        return 0
    given, steps = host_copy((failure.trial.input, failure.seed)), np.arange(site.iteration[0] + 1)
    untried = _fewer(steps, *given) if may_move() else iter(())
    for _ in range(_MOST_TRIES):
        if must_hurry() or (kept := next(untried, None)) is None:
            break
        # The last step fills the length, so that nothing is compiled.
        rows = kept[np.minimum(np.arange(length), len(kept) - 1)]
        x, seed = take(given, rows)
        found = shrinker.attempt(failure.arrays, x, seed, relocates=True)
        if (new := found and found[1]) and new.iteration and new.iteration[0] < len(steps) - 1:
            steps, site = rows[: new.iteration[0] + 1], new
            untried = _fewer(steps, *given)
    if len(steps) == length:
        return 0
    x, seed = jax.device_put(take(given, steps))
    if not (
        cut := shrinker.examiner.confirm(
            failure.objective, failure.arrays, x, seed, failure.seed_arrays
        )
    ):
        return 0
    shrinker.failure, shrinker.site = cut, site
    return length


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

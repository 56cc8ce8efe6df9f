"""Confirms, locates and shrinks the suspects of one engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jfuzz._core import compiling
from jfuzz._core.clock import must_hurry
from jfuzz._core.codes import Code, Points, clipped
from jfuzz._core.types import Array, PyTree, Site, take
from jfuzz._engine.engine import Engine
from jfuzz._engine.execute import Execute, Origins
from jfuzz._findings.host_trials import judges_for
from jfuzz._findings.moving import Still
from jfuzz._findings.shrink import Shrinker
from jfuzz._jaxpr.evaluate import MOST_ITERATIONS
from jfuzz.objectives._base import Trial

_CANDIDATE_ITERATIONS = np.int32(MOST_ITERATIONS // 100)  # A candidate that loops on is no help.
_HALVINGS, _MOST_GROUPS = 7, 8  # For a large model: its distance to within 1%, and of its leaves.


class Suspect(NamedTuple):
    code: Code
    origin: Origins  # With one row.
    seed_index: int
    objective: int
    execution: int
    hazard: str = ""  # The file and line of the rarest harmful one that it crossed, if known.

    @property
    def seed(self) -> PyTree:
        return take(self.origin.inputs, 0)


class Shrunk(NamedTuple):
    code: Code
    trial: Trial
    site: Site | None


class Examiner:
    def __init__(
        self, engine: Engine, execute_with: Callable[[list[Array]], Execute], motion: Still
    ) -> None:
        self.engine, self._execute_with, self.motion = engine, execute_with, motion
        has_loops = engine.probe.full_program.uses("while")
        self.confirmer, self.locator = judges_for(motion.target, motion.objectives, has_loops)
        self.decode = compiling.jit(engine.space.decode, compiling.HASTY)

    def operands(self, arrays: list[Array], suspect: Suspect) -> tuple[list[Array], PyTree]:
        """The params and the example that the suspect's code stands for."""
        if not suspect.execution:
            return arrays, self.seed_of(suspect)
        searched = self.decode(suspect.code, suspect.seed)
        return self.motion.arrays(arrays, searched), self.motion.example(searched)

    def seed_of(self, suspect: Suspect) -> PyTree:
        return self.motion.example(suspect.seed)

    def confirm(self, arrays: list[Array], suspect: Suspect) -> Trial | None:
        operands, seed = self.operands(arrays, suspect), self.seed_of(suspect)
        return self.confirmer.trial(suspect.objective, *operands, seed, arrays)

    def locate(self, arrays: list[Array], suspect: Suspect, trial: Trial) -> Site | None:
        own, _ = self.operands(arrays, suspect)
        return self.locator.site(suspect.objective, own, trial, self.seed_of(suspect))

    def same_fault(self, arrays: list[Array], suspect: Suspect, site: Site | None) -> Shrunk | None:
        trial = self.confirm(arrays, suspect)
        new = trial and self.locate(arrays, suspect, trial)
        is_same = identity(new) == identity(site)
        return Shrunk(suspect.code, trial, new) if trial and is_same else None

    def shrink(
        self, arrays: list[Array], suspect: Suspect, site: Site | None, lanes: int
    ) -> Shrunk | None:
        """A smaller input with the same fault, if there is one. It tries `lanes` at a time."""
        execute, regions = self._execute_with(arrays), suspect.origin.regions

        def try_batch(codes: Code) -> tuple[Code, np.ndarray]:
            first = np.zeros(lanes, np.int32)
            points = Points(clipped(codes, regions), first, first)
            batch = self.engine.executor.batch(suspect.origin, points)
            reading = execute(_CANDIDATE_ITERATIONS, batch)
            tried, fails = reading.code or points.code, reading.failed[:, suspect.objective]
            if self.engine.objectives[suspect.objective].blame == "leak":
                # Smaller changes would only make it harder to see, so each is kept or undone.
                for a, found, home in zip(
                    *map(jax.tree.leaves, (tried, suspect.code, regions.home))
                ):
                    fails = fails & ((a == found) | (a == home)).all(1)
            return tried, fails

        def same_fault(code: Code) -> Shrunk | None:
            return self.same_fault(arrays, suspect._replace(code=code), site)

        if self.motion.coarse_bytes:
            return self._nearest(suspect, same_fault)
        # Checking every step alone is slow, and seldom needed.
        for accepts in (lambda code: True, lambda code: bool(same_fault(code))):
            if must_hurry():
                break
            shrinker = Shrinker(suspect.code, take(regions.home, 0), lanes, try_batch, accepts)
            if smaller := same_fault(shrinker.shrink()):
                return smaller
        return None

    def _nearest(
        self, suspect: Suspect, same_fault: Callable[[Code], Shrunk | None]
    ) -> Shrunk | None:
        """For a large model, whose batches are too dear to shrink single weights with.

        It gives whole leaves back their seed's values, and then bisects how far the params move.
        """
        layout, best = self.engine.space.layout, None
        parts, homes = (
            layout.split(jax.tree.map(np.asarray, code))
            for code in (suspect.code, take(suspect.origin.regions.home, 0))
        )

        def holds(shares: dict[int, float]) -> bool:
            """Whether it still fails with only those shares of some leaves' changes."""
            nonlocal best
            scaled = [_part_way(homes[n], a, shares.get(n, 1.0)) for n, a in enumerate(parts)]
            code = Code(*(_joined([scaled[n] for n, _ in part]) for part in layout.members))
            found = None if must_hurry() else same_fault(code)
            best = found or best
            return found is not None

        leaves = [n for n, part in enumerate(parts) if part is not None]
        own = [n for n in leaves if n < len(jax.tree.leaves(self.seed_of(suspect)))]
        moving, undone = leaves[len(own) :], dict.fromkeys(own, 0.0)
        undone = undone if own and holds(undone) else {}
        low, high = 0.0, 1.0
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            fails = holds(undone | dict.fromkeys(moving, middle))
            low, high = (low, middle) if fails else (middle, high)
        shares = undone | dict.fromkeys(moving, high)
        for group in np.array_split(moving, min(len(moving), _MOST_GROUPS)):
            without = shares | dict.fromkeys(group.tolist(), 0.0)
            shares = without if holds(without) else shares
        return best


def _part_way(home: Array, code: Array, share: float) -> Array:
    if code is None or share in (0, 1):
        return code if share else home
    change = (np.float64(code) - home) * share
    return (home + (change if code.dtype.kind == "f" else np.trunc(change))).astype(code.dtype)


def _joined(parts: list[Array]) -> Array:
    return np.concatenate([part.ravel() for part in parts]) if parts else None


def identity(site: Site | None) -> tuple[str, str, int] | None:
    return site.identity if site else None

"""What an objective is."""

from __future__ import annotations

import collections
import dataclasses
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jfuzz._core.types import Array, InputError, PyTree, Site, is_inexact
from jfuzz._frontends.rollouts import Rollout
from jfuzz._frontends.target import Target

Measure = Callable[[Target, list[Any], PyTree], PyTree]
Blame = Literal[
    "output", "observed", "difference", "label", "rule", "stall", "error", "loop", "leak",
    "decision",
]  # fmt: skip


class Trial(NamedTuple):
    """One execution, as an objective sees it."""

    input: PyTree
    output: PyTree
    observed: PyTree  # `objective.observe` on the input.
    baseline: PyTree  # `objective.baseline` on the seed.
    raised: Site | None = None  # If a callback raised, where and what. There is then no output.


class Verdict(NamedTuple):
    """`failed` decides. `margins` only guide: floats that fall to 0, or bools that turn false.

    `tested` is false for a pass that says nothing, such as that of NaN compared with NaN.
    """

    failed: Array
    margins: tuple[Array, ...] = ()
    tested: Array = True


def nothing(target: Target, arrays: list[Any], x: PyTree) -> None:
    return None


@dataclasses.dataclass(frozen=True, eq=False)
class Objective:
    """What counts as a failure. Make one with the functions of `jfuzz.objectives`.

    Attributes:
        judge: Decides from a `Trial`.
        observe: What it needs besides the output. To confirm, this is compiled on its own.
        of_seed: What it needs from the seed's output, computed once for each.
        blame: Which bad value to trace back to its line.
        lean: A stand-in for `observe` whose memory doesn't grow with the parameters.
        screen: For a batch of inputs, whether `observe` might fail one that `lean` passes.
        sketch: A cheaper `observe` for the search, which may fail some inputs that pass.
        reruns: Whether `observe` only runs the function again, and so has no hazards of its own.
        of_steps: Whether `observe` gives None unless the function is a rollout.
        favours: The events of the hazards that lead straight to this failure.
        iteration_limit: If set, an execution that is cut off for its loops fails.
        reference: The function that the output is compared with.
        tolerance: The absolute and relative gap that the comparison allows.
        shows_observed: Whether a finding keeps what was observed, though there is no reference.
        weight: The share of lanes that its own margin gets, where a hazard gets about 1.
            Above 1, the margin leads straight to the failure, and `per_seed` relies on it.
        fails_in_a_band: Whether its margin grows again beyond the failure. The long steps of an
            attack would jump across it.
        factory, options: The call that made it, for `jfuzz.replay` and `Finding.as_test`.
    """

    name: str
    judge: Callable[[Trial], Verdict]
    observe: Measure = nothing
    of_seed: Callable[[PyTree], PyTree] | None = None
    blame: Blame | None = None
    lean: Measure | None = None
    screen: Measure | None = None
    sketch: Measure | None = None
    reruns: bool = False
    of_steps: bool = False
    favours: tuple[str, ...] = ()
    iteration_limit: int | None = None
    reference: Callable[..., Any] | None = None
    tolerance: tuple[float, float] = (0.0, 0.0)
    shows_observed: bool = False
    weight: float = 6.0
    factory: str = ""
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    fails_in_a_band: bool = False

    @property
    def observes_as_written(self) -> bool:
        """Otherwise `observe` changes values on the way, so what it raises is nobody's fault."""
        return not (self.reruns or self.sketch)

    def observes(self, target: Target) -> bool:
        return isinstance(target.fn, Rollout) if self.of_steps else self.observe is not nothing

    def baseline(self, target: Target, arrays: list[Array], seed: PyTree) -> PyTree:
        return self.of_seed and self.of_seed(target(arrays, seed))

    def expected(self, trial: Trial) -> PyTree:
        """What a finding keeps to explain itself."""
        return trial.observed if self.reference or self.shows_observed else trial.baseline

    def made_by(self, factory: str, **options: Any) -> Objective:
        return dataclasses.replace(self, factory=factory, options=options)


def as_objectives(objective: Any) -> tuple[Objective, ...]:
    """One objective or a list of them, with names made distinct."""
    given = list(objective) if isinstance(objective, list | tuple) else [objective]
    if not given:
        raise InputError("The list of objectives is empty. Leave it out to look for NaN and inf.")
    seen: collections.Counter[str] = collections.Counter()
    named = []
    for item in given:
        if not isinstance(item, Objective):
            raise InputError(
                f"{item!r} is not an objective. Call a function of jfuzz.objectives, as in "
                "non_finite(), or wrap a property of your own in violates(prop)."
            )
        seen[item.name] += 1
        suffix = f" #{seen[item.name]}" if seen[item.name] > 1 else ""
        named.append(dataclasses.replace(item, name=item.name + suffix))
    return tuple(named)


def require_number(name: str, value: Any, least: float = 0.0) -> float:
    is_number = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if not (is_number and math.isfinite(value) and value >= least):
        bound = f" of at least {least:g}" * math.isfinite(least)
        raise InputError(f"{name} must be a finite number{bound}, not {value!r}.")
    return float(value)


def any_of(flags: Iterable[Array]) -> Array:
    found = jnp.bool_(False)
    for flag in flags:
        found |= jnp.any(flag)
    return found


def inexact_leaves(tree: PyTree) -> Sequence[Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if is_inexact(leaf)]


def has_non_finite(tree: PyTree) -> Array:
    return any_of(~jnp.isfinite(leaf) for leaf in inexact_leaves(tree))

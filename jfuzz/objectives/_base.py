"""What an objective is."""

from __future__ import annotations

import collections
import copy
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core import values
from jfuzz._core.types import Array, InputError, PyTree, Site, is_inexact
from jfuzz._frontends.target import Target
from jfuzz._jaxpr.primitives.hazards import Hazard
from jfuzz._jaxpr.program import Program
from jfuzz._locate.case import Case
from jfuzz._locate.non_finite import nan_site


class Trial(NamedTuple):
    """One execution, as an objective sees it."""

    input: PyTree
    output: PyTree
    observed: PyTree  # `objective.observe` on the input.
    baseline: PyTree  # `objective.baseline` on the seed.
    raised: Site | None = None  # If a callback raised, where and what. There is then no output.
    batch: int = 0  # If it ran under `vmap` and not alone, with how many copies of itself.


class Verdict(NamedTuple):
    """`failed` is one bool, and decides. `margins` is a tuple of arrays of any shape, which only
    guide: floats that fall to 0, or bools that turn false.

    `tested` is false for a pass that says nothing, such as that of NaN compared with NaN. `size`
    says how plainly it failed, for an objective whose findings must stay plain as they shrink.
    """

    failed: Array
    margins: tuple[Array, ...] = ()
    tested: Array = True
    size: Array = np.float32(0)


class Shown(Protocol):
    """What a saved finding still has, for `Objective.describe`."""

    @property
    def output(self) -> PyTree: ...

    @property
    def expected(self) -> PyTree: ...

    @property
    def error(self) -> float | None: ...

    @property
    def remarks(self) -> tuple[str, ...]: ...


Options = Mapping[str, PyTree]
KINDS: dict[str, type[Objective]] = {}  # By `factory`, since a saved finding has only that.

# The starts of exported tests.
WITH_SEED = "y, expected = {fn}({args}), {fn}({seed_args})\n"
WITH_REFERENCE = "y, expected = {fn}({args}), {reference}({args})\n"


class Objective:
    """What counts as a failure. Make one with the functions of `jfuzz.objectives`.

    A subclass is one kind of objective, and owns all that is particular to it: how it judges,
    guides the search, names a line, is proved, reads in a report and is exported as a test. Only
    `factory` and `judge` are required. Its constructor takes the options of its public function.

    Attributes:
        factory: The name of that function, which no other objective has.
        reference: The function that the output is compared with, if any.
        compares_with_seed: Whether the output is held against the seed's, through `of_seed`.
        weight: The share of lanes that its own margin gets, where a hazard gets about 1. Above 1,
            the margin leads straight to the failure, and `per_seed` relies on it.
        called: For a property, `called(x, output)` gives what it says without a trace.
        favours: The events of the hazards that lead straight to this failure.
        reruns: Whether `observe` only runs the function again, and so has no hazards of its own.
        is_sketched: Whether the search uses `sketch`, which may fail some inputs that pass.
        judges_checks: Whether it decides what a failed `checkify.check` means.
        iteration_limit: If set, an execution that is cut off for its loops fails.
        kept_share: Of a failure's `Verdict.size`, what shrinking must keep.
        reports_margin: Whether its margin says how close a search came, and not only how it rounds.
        expects_passing_seeds: Whether a seed that fails as given deserves a warning.
        proved_in: The arithmetic in which `verify` can prove that it never fails, if any.
        seeks_non_finite: Whether a failure is a NaN or an infinity, which has rewrites and which
            must never be trained on.
        test: The check of an exported test: see `_results/report/regression.py`. With "", the test
            asks `jfuzz.explain`, and with None there is no such test.
    """

    factory: ClassVar[str]
    reference: Callable[..., PyTree] | None = None
    compares_with_seed = False
    weight = 6.0
    called: Callable[[PyTree, PyTree], PyTree] | None = None
    favours: tuple[str, ...] = ()
    reruns = False
    is_sketched = False
    judges_checks = False
    iteration_limit: int | None = None
    kept_share = 0.0
    reports_margin = True
    expects_passing_seeds = True
    proved_in: Literal["floats", "reals"] | None = None
    seeks_non_finite = False
    test: ClassVar[str | None] = ""

    def __init_subclass__(cls) -> None:
        if "factory" in vars(cls):
            KINDS[cls.factory] = cls

    def __init__(self, **options: PyTree) -> None:
        self.name, self.options = self.factory, options

    def __repr__(self) -> str:
        return f"<objective {self.name}>"

    def replaced(self, **attributes: object) -> Self:
        """A copy with another name, or with functions in place of some methods."""
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    def baseline(self, target: Target, arrays: list[Array], seed: PyTree) -> PyTree:
        return self.of_seed(target(arrays, seed)) if self.reads_seed else None

    @property
    def reads_seed(self) -> bool:
        """Whether `of_seed` gives a baseline."""
        return self.compares_with_seed

    @property
    def observes_as_written(self) -> bool:
        """Otherwise `observe` changes values on the way, so what it raises is nobody's fault."""
        return not (self.reruns or self.is_sketched)

    # Judging. All of it is traced.

    def judge(self, trial: Trial) -> Verdict:
        raise NotImplementedError

    def observe(self, target: Target, arrays: list[Array], x: PyTree, y: PyTree) -> PyTree:
        """What it needs besides the output `y`. To confirm, this is compiled on its own."""
        return self.reference and target.with_fn(self.reference)(arrays, x)

    def observes(self, target: Target) -> bool:
        return self.reference is not None or type(self).observe is not Objective.observe

    def is_settled_by(self, output: PyTree) -> bool:
        """Whether this real output fails by itself, so that `observe` needn't be compiled."""
        return False

    def sketch(self, target: Target, arrays: list[Array], x: PyTree, y: PyTree) -> PyTree:
        """What the search observes."""
        return self.observe(target, arrays, x, y)

    def of_seed(self, output: PyTree) -> PyTree:
        """What it needs from the seed's output, computed once for each."""
        return None

    def screen(self) -> Screen | None:
        """A way to observe a model with large params, which needs no copy of them for each lane."""
        return None

    def may_fail(self, trial: Trial) -> Array:
        """For a proof over the reals: true wherever it fails, in terms that have bound rules."""
        return self.judge(trial).failed

    def for_proofs(self) -> Objective:
        """What a proof is to show in its place."""
        return self

    def must_be_finite(self, target: Target, arrays: list[Array], x: PyTree) -> PyTree:
        """For an objective that `seeks_non_finite`, all that it looks at."""
        raise NotImplementedError

    # Setting up a search.

    def require_fit(self, domain: PyTree) -> None:
        """Raises `InputError` if it would mean nothing in that domain."""

    def on_host(self) -> Objective | None:
        """What judges in its place where a function is called and not traced, if anything can."""
        return None if type(self).observe is not Objective.observe else self

    def with_any_size(self) -> Objective | None:
        """For an objective that climbs, one that fails everywhere, to compare sizes with."""
        return None

    def follow_ups(self) -> tuple[Objective, ...]:
        """Objectives that are too dear to search with, and are checked on the closest inputs."""
        return ()

    def leads_to(self, hazard: Hazard) -> bool:
        """As a follow-up: whether an input that crossed the hazard is worth checking."""
        return False

    def concerns(self, program: Program, reach: float) -> bool:
        """As a follow-up: whether a few inputs are worth checking, whatever they crossed.

        `reach` is the largest size of a float in the domain.
        """
        return False

    def unchecked(self, target: Target) -> list[str]:
        """Health warnings about what it can't see of this function."""
        return []

    # Findings.

    def locate(self, case: Case) -> Site | None:
        """The line at fault. By default only a NaN has one; `site_of` makes a site of any node."""
        return nan_site(case)

    def is_located_once(self, trial: Trial) -> bool:
        """Whether the line is found on the input as it first failed, and kept as it shrinks."""
        return False

    def plain_size(self, trial: Trial) -> float:
        """The `Verdict.size` from which a failure is plain to see."""
        return 0.0

    def expected(self, trial: Trial) -> PyTree:
        """What a finding keeps to explain itself."""
        return trial.observed if self.reference else trial.baseline

    def facts(self, trial: Trial, case: Case) -> dict[str, PyTree]:
        """Further fields of the finding."""
        return {}

    @classmethod
    def describe(cls, finding: Shown, options: Options) -> list[str]:
        """The output, for a report. `options` holds names in place of functions."""
        return output_lines(finding.output)

    @classmethod
    def rebuilt(cls, fn: Callable[..., PyTree], finding: Shown, options: Options) -> Objective:
        """For `replay`, from the saved options, which name their functions and can't hold them."""
        if any(isinstance(option, Named) for option in options.values()):
            raise NoCode
        return cls(**options)

    def as_saved(self, options: Options) -> Objective:
        """For `replay`, with what else the run checked under these saved options."""
        return self

    @classmethod
    def test_for(cls, finding: Shown, options: Options) -> tuple[str | None, dict[str, PyTree]]:
        """The check of an exported test, and the values that it names."""
        return cls.test, {}


class Named(str):
    """Stands for a function in saved options."""


class NoCode(Exception):
    """An objective can't be made again without its functions."""


class Screen(NamedTuple):
    lean: Callable[[Target, list[Array], PyTree], PyTree]  # Stands in for `observe`.
    may_fail: Callable[
        [Target, list[Array], PyTree], Array
    ]  # For a batch: might `observe` fail more?


def kind_of(factory: str) -> type[Objective]:
    return KINDS.get(factory, Objective)


def output_lines(output: PyTree) -> list[str]:
    """The bad leaves first, and then the scalars."""
    leaves = values.named_leaves(output, "y")
    leaves.sort(key=lambda leaf: (np.isfinite(values.widen(leaf[1])).all(), bool(leaf[1].ndim)))
    return values.at_most([values.summary(*leaf) for leaf in leaves], "leaves")


def widest_gap(finding: Shown, other: str) -> list[str]:
    """The element that is farthest from what the `other`, a seed or a reference, gives."""
    leaves = values.compare(finding.expected, finding.output, "y")
    if all(leaf.before.shape == leaf.after.shape for leaf in leaves):
        widest = " (the widest gap)" if values.count_changed(leaves)[0] > 1 else ""
        for leaf, at in values.largest_changes(leaves, 1):
            expected, got = values.told_apart(leaf.before.flat[at], leaf.after.flat[at])
            return [f"{leaf.element_name(at)} = {got}, the {other} gives {expected}{widest}"]
    return output_lines(finding.output)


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
        named.append(item.replaced(name=item.name + suffix))
    return tuple(named)


def checks_raise(objectives: Iterable[Objective]) -> bool:
    """Whether a failed `checkify.check` is an error like any that the function raises."""
    return not any(objective.judges_checks for objective in objectives)


def require_number(name: str, value: Any, least: float = 0.0) -> float:
    """`value` as a finite float. With `least=-math.inf` it may have any sign."""
    is_number = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if not (is_number and math.isfinite(value) and value >= least):
        bound = f" of at least {least:g}" if math.isfinite(least) else ""
        raise InputError(f"{name} must be a finite number{bound}, not {value!r}.")
    return float(value)


def any_of(flags: Iterable[Array]) -> Array:
    """Whether any element of any of the arrays is true."""
    found = jnp.bool_(False)
    for flag in flags:
        found |= jnp.any(flag)
    return found


def inexact_leaves(tree: PyTree) -> Sequence[Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if is_inexact(leaf)]


def has_non_finite(tree: PyTree) -> Array:
    return any_of(~jnp.isfinite(leaf) for leaf in inexact_leaves(tree))


def require_picker(picker: object, name: str = "scores") -> None:
    if picker is not None and not callable(picker):
        raise InputError(f"{name} must be a function of the output, not {picker!r}.")


def require_domain(objective: Objective, domain: PyTree) -> None:
    """For an objective that compares an input with its seed."""
    if domain is None:
        raise InputError(
            f"{objective.factory}() needs a domain that stays near each seed, such as "
            "domain=domains.ball(0.1). The default one spans all the seeds, so another output "
            "there is no fault."
        )


def summed_up(verdict: Verdict, trial: Trial) -> tuple[Array, Array, Array]:
    """Whether it failed, whether that means anything, and how plainly."""
    has_numbers = _has_numbers(trial.output) if jax.tree.leaves(trial.output) else True
    tested = verdict.failed | (verdict.tested & has_numbers)
    return verdict.failed, jnp.asarray(tested), jnp.asarray(verdict.size, np.float32)


def verdict_of(objective: Objective, trial: Trial) -> tuple[Array, Array, Array]:
    return summed_up(objective.judge(trial), trial)


def _has_numbers(output: PyTree) -> Array:
    """False for an output that is empty, or whose floats are all NaN."""
    floats = [a for a in inexact_leaves(output) if a.size]
    if floats:
        return any_of(~jnp.isnan(a) for a in floats)
    return any(a.size for a in jax.tree.leaves(output))

"""Runs the inputs that failed before on the function as it is now."""

from __future__ import annotations

import dataclasses
import hashlib
import os
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz import objectives
from jfuzz._core.examples import count, shape_in_words
from jfuzz._core.settings import own_settings
from jfuzz._core.trees import needs_x64
from jfuzz._core.types import Array, InputError, PyTree, is_key, take
from jfuzz._findings.host_trials import (
    CRASHES,
    judges_for,
    output_unread,
    with_crashes,
    with_usable_examples,
)
from jfuzz._frontends.host.calling import dtypes_of, hosting
from jfuzz._frontends.host.function import HostFunction
from jfuzz._frontends.target import Target, arrays_of, named_arrays, with_arrays
from jfuzz._results.recipe import Recipe
from jfuzz._results.result import Failures, Finding, Result, Tried
from jfuzz._results.storage import load
from jfuzz.objectives import _accuracy
from jfuzz.objectives._base import Objective, Trial, as_objectives


class _Case(NamedTuple):
    input: PyTree
    seed: PyTree
    seed_index: int
    finding: Finding | None  # None for the other rows of `failures`.
    moved: dict[str, Array] | None = None  # The `named_arrays` of its own params, if they moved.


@own_settings()
def replay(
    fn: Callable[..., PyTree],
    result: Result | str | os.PathLike[str],
    *,
    objective: Any = None,
    params: PyTree = None,
    batched: bool = False,
) -> Result:
    """Runs the failing inputs of an earlier result on `fn`, to see which of them still fail.

    Use it to check a fix. It doesn't search for new failures.

    Args:
        result: A result, or the directory that it was saved to.
        objective: One or a list. Needed for those that hold a function of yours, such as
            `violates(prop)`, because a result keeps no code. The others are rebuilt.
        params: As for the run. Where `params_domain` moved them, the saved values take their place.

    Returns:
        A result whose findings are located afresh. It has none if every input now passes.
    """
    started = time.perf_counter()
    if isinstance(result, str | os.PathLike):
        result = load(result)
    elif not isinstance(result, Result):
        raise InputError(
            "replay(fn, result) takes the result of jfuzz.run, or the directory that it was saved "
            f"to, not a {type(result).__name__}."
        )
    with hosting(fn, params, _given_dtypes(result)):
        again = _replayed(fn, result, objective, params, batched)
    return dataclasses.replace(with_usable_examples(again), seconds=time.perf_counter() - started)


def _given_dtypes(result: Result) -> tuple[str, ...]:
    """Those in which the host functions of its search got an example's leaves."""
    for finding in result.findings:
        return (finding.recipe and finding.recipe.widened) or dtypes_of(finding.input)
    return ()


def _replayed(
    fn: Callable[..., PyTree], result: Result, objective: Any, params: PyTree, batched: bool
) -> Result:
    checks, warnings = _objectives_for(fn, result, objective)
    cases = list(_cases(result))
    if params is None and cases and cases[0].moved is not None:
        if any(check.of_seed for check in checks):
            raise InputError("The objective compares with the params as given. Pass params= too.")
        params = result.findings[0].params
    target = Target.of(fn, params, batched)
    try:
        seeds = len(result.failed_seeds)
        checked = _check(target, with_crashes(fn, checks), params, cases, seeds, result.findings)
    except _NotCallable as error:
        raise InputError(
            f"{str(error).splitlines()[0]}\nPass params= and batched= as for the run. If examples "
            "hold custom pytree nodes, load the result with jfuzz.load(path, like=example)."
        ) from error.__cause__
    no_failures = take(result.failures, slice(0))
    return dataclasses.replace(
        checked,
        failures=checked.failures if cases else no_failures,
        seeds_of_failures=checked.seeds_of_failures if cases else no_failures.inputs,
        failed_seeds=checked.failed_seeds & ~result.failed_at_start,
        failed_at_start=checked.failed_seeds & result.failed_at_start,
        warnings=warnings + checked.warnings,
        domain=result.domain,
    )


def examined(target: Target, checks: Sequence[Objective], params: PyTree, seeds: PyTree) -> Result:
    """What fails of these seeds, as they are. Equal ones count once."""
    rows = reversed([(n, jax.device_put(take(seeds, n))) for n in range(count(seeds))])
    distinct = {_bits(x): _Case(x, x, n, None) for n, x in rows}
    return _check(target, checks, params, list(distinct.values())[::-1], count(seeds), [])


class _NotCallable(InputError):
    pass


class _Bench:
    """Judges the examples of one shape."""

    def __init__(
        self, target: Target, checks: Sequence[Objective], arrays: list[Array], x: PyTree
    ) -> None:
        try:
            if not isinstance(target.fn, HostFunction):
                target.output_shapes(arrays, take(x, None))
        except InputError as error:
            raise _NotCallable(str(error)) from error
        self.target, self.checks, self.given = target, checks, arrays
        self.confirmer, self.locator = judges_for(target, checks)

    def failure(self, case: _Case, arrays: list[Array]) -> tuple[int, Trial] | None:
        """The objective that it fails, its own first. It is fixed only if it fails none."""
        counts_loops = any(check.iteration_limit is not None for check in self.checks)
        if not counts_loops and not self.confirmer.ends(arrays, case.input):
            raise InputError(
                f"{self.target.name} never returns on the input from seed {case.seed_index}: a "
                "while_loop doesn't end. Bound the loop, and replay again."
            )
        own = case.finding.objective if case.finding else None
        for number in sorted(range(len(self.checks)), key=lambda n: self.checks[n].name != own):
            if trial := self.confirmer.trial(number, arrays, case.input, case.seed, self.given):
                return number, trial
        return None


def _check(
    target: Target,
    checks: Sequence[Objective],
    params: PyTree,
    cases: list[_Case],
    seeds: int,
    earlier: Sequence[Finding],
) -> Result:
    given = arrays_of(params)
    benches: dict[Hashable, _Bench] = {}
    findings: dict[Hashable, Finding] = {}
    failing: dict[Hashable, list[_Case]] = {}
    for case in cases:
        if (shape := _shape(case)) not in benches:
            benches[shape] = _Bench(target, checks, given, case.input)
        own_params = None if case.moved is None else with_arrays(params, case.moved)
        arrays = given if case.moved is None else arrays_of(own_params)
        if not (failure := benches[shape].failure(case, arrays)):
            continue
        failing.setdefault(shape, []).append(case)
        (number, trial), check = failure, checks[failure[0]]
        if case.finding or all(f.objective != check.name for f in findings.values()):
            site = benches[shape].locator.site(number, arrays, trial, case.seed)
            names = earlier[0].feature_names if earlier else None
            bare = Finding(case.input, case.seed, case.seed_index, None, "", 0, feature_names=names)
            now = dataclasses.replace(
                case.finding or bare,
                output=trial.output,
                objective=check.name,
                site=site,
                expected=check.expected(trial),
                recipe=Recipe.of(target, check),
                error=_accuracy.error_of(check, trial),
                params=own_params,
            )
            findings.setdefault((check.name, site and site.identity), now)

    stackable = max(failing.values(), key=len, default=[])
    like = take((stackable or cases)[0].input, None) if cases else None
    seed_index = np.array([case.seed_index for case in stackable], np.int32)
    moved = [case.moved for case in stackable if case.moved is not None]
    failed_seeds = [case.seed_index for same in failing.values() for case in same]
    by_shape = {shape: [case for case in cases if _shape(case) == shape] for shape in benches}
    return Result(
        findings=list(findings.values()),
        failures=Failures(_stack([case.input for case in stackable], like), seed_index),
        failed_seeds=np.isin(np.arange(seeds), failed_seeds),
        failed_at_start=np.zeros(seeds, bool),
        executions=len(cases),
        seconds=0.0,
        compile_seconds=0.0,
        warnings=output_unread(checks),
        unconfirmed=0,
        stop_reason="seeds_done",
        function=target.name,
        objectives=tuple(check.name for check in checks),
        domain="",
        strategy="replay",
        seeds_of_failures=_stack([case.seed for case in stackable], like),
        params_of_failures=_stack(moved, None) if moved else None,
        shapes=tuple(
            Tried(shape_in_words(same[0].input), len(same), len(failing.get(shape, [])))
            for shape, same in by_shape.items()
        ),
    )


def _shape(case: _Case) -> Hashable:
    return tuple(leaf.shape for leaf in jax.tree.leaves(case.input))


def _objectives_for(
    fn: Callable[..., PyTree], result: Result, objective: Any
) -> tuple[list[Objective], list[str]]:
    """Those given, and every other one that has a finding; and any warning about the choice."""
    given = [] if objective is None else list(as_objectives(objective))
    saved = {finding.objective: finding for finding in result.findings}
    missing = [name for name in saved if name not in {check.name for check in given}]
    if given and missing and len(saved) == 1 and missing != [CRASHES]:
        names = ", ".join(check.name for check in given)
        return given, [f"other_objective: The inputs failed {missing[0]}, but {names} was checked."]
    return given + [_rebuild(fn, saved[name]) for name in missing], []


def _rebuild(fn: Callable[..., PyTree], finding: Finding) -> Objective:
    name, recipe = finding.objective, finding.recipe
    if recipe and finding.error is not None:
        return _accuracy.for_replay(fn, finding.error, **recipe.values, **recipe.functions)
    if recipe is None and name == "non_finite":
        return objectives.non_finite()
    if recipe is None or recipe.functions or recipe.factory not in objectives.__all__:
        raise InputError(
            f"The objective {name!r} can't be rebuilt, because a result keeps no code. Pass it as "
            "objective=, made as it was for the run; if there were several, pass them in a list."
        )
    return dataclasses.replace(getattr(objectives, recipe.factory)(**recipe.values), name=name)


def _cases(result: Result) -> Iterator[_Case]:
    if not result.findings:
        return
    if needs_x64(result.findings[0].input) and not jax.enable_x64.value:
        raise InputError(
            "The saved inputs have 64-bit types, and rounding them could hide the fault. "
            'Call jax.config.update("jax_enable_x64", True), or set JAX_ENABLE_X64=1.'
        )
    seen = set()
    for finding in result.findings:
        moved = None if finding.params is None else named_arrays(finding.params)
        if (identity := (finding.objective, _bits((finding.input, moved)))) not in seen:
            yield _Case(finding.input, finding.seed, finding.seed_index, finding, moved)
        seen |= {identity, (finding.seed_index, identity[1])}
    rows = _on_host((result.failures.inputs, result.seeds_of_failures, result.params_of_failures))
    for row, seed_index in enumerate(np.asarray(result.failures.seed_index).tolist()):
        x, seed, moved = take(rows, row)
        if (seed_index, _bits((x, moved))) not in seen:
            x, seed = jax.device_put((x, x if seed is None else seed))
            yield _Case(x, seed, seed_index, None, moved)


def _on_host(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda a: a if is_key(a) else np.asarray(a), tree)


def _bits(x: PyTree) -> tuple[Hashable, ...]:
    leaves = (jax.random.key_data(a) if is_key(a) else a for a in jax.tree.leaves(x))
    return tuple((a.shape, hashlib.sha256(np.asarray(a).tobytes()).digest()) for a in leaves)


def _stack(examples: list[PyTree], like: PyTree) -> PyTree:
    def stack(*rows: Any) -> Any:
        return jnp.stack(rows) if is_key(rows[0]) else jnp.asarray(np.stack(rows))

    return jax.tree.map(stack, *examples) if examples else take(like, slice(0))

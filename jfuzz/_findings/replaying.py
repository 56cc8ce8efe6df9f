"""Runs the inputs that failed before on the function as it is now."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import os
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.examples import count, shape_in_words
from jfuzz._core.settings import own_settings
from jfuzz._core.sharding import UserLayout, without_mesh
from jfuzz._core.trees import needs_x64
from jfuzz._core.types import Array, InputError, PyTree, is_key, take
from jfuzz._findings.examine import Examiner, Failure, identity
from jfuzz._findings.host_trials import with_usable_examples
from jfuzz._frontends.host.calling import dtypes_of, hosting
from jfuzz._frontends.host.function import HostFunction
from jfuzz._frontends.target import Target, arrays_of, named_arrays, unsharded, with_arrays
from jfuzz._results import health
from jfuzz._results.fields import OtherFailures
from jfuzz._results.recipe import Recipe
from jfuzz._results.result import Failures, Finding, Result, Tried
from jfuzz._results.storage import load
from jfuzz.objectives._base import KINDS, NoCode, Objective, as_objectives
from jfuzz.objectives._runtime import Crashes, with_crashes

# What a finding keeps of the search that found it.
_HISTORY = "execution", "changed_before_shrinking", "transforms", "params_changes", "seed_note"


class _Row(NamedTuple):
    input: PyTree
    seed: PyTree
    seed_index: int
    finding: Finding | None  # None for the other rows of `failures`.
    moved: dict[str, Array] | None = None  # The `named_arrays` of its own params, if they moved.
    batches: tuple[int, ...] = (0,)  # As in `Trial`: the ways in which it is to run.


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
    layout = UserLayout.of(arrays_of(params), None, False)
    for finding in result.findings[:1]:
        layout = layout and layout.spreading(finding.recipe.spread if finding.recipe else ())
    with without_mesh(layout), hosting(fn, params, _given_dtypes(result)):
        again = _replayed(fn, result, objective, unsharded(params, layout), batched, layout)
    return dataclasses.replace(with_usable_examples(again), seconds=time.perf_counter() - started)


def _given_dtypes(result: Result) -> tuple[str, ...]:
    """Those in which the host functions of its search got an example's leaves."""
    for finding in result.findings:
        return (finding.recipe and finding.recipe.widened) or dtypes_of(finding.input)
    return ()


def _replayed(
    fn: Callable[..., PyTree],
    result: Result,
    objective: Any,
    params: PyTree,
    batched: bool,
    layout: UserLayout | None,
) -> Result:
    checks, warnings = _objectives_for(fn, result, objective)
    cases = list(_cases(result))
    if params is None and cases and cases[0].moved is not None:
        if any(check.compares_with_seed for check in checks):
            raise InputError("The objective compares with the params as given. Pass params= too.")
        params = result.findings[0].params
    target, names = Target.of(fn, params, batched, layout), None
    for finding in result.findings[:1]:
        names = finding.feature_names
        target.learn(finding.input, finding.recipe.still_leaves if finding.recipe else ())
    try:
        examiner = Examiner(target, with_crashes(fn, checks))
        checked = _check(examiner, params, cases, len(result.failed_seeds), names)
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
        warnings=[*warnings, *_lost_shapes(result, checked), *checked.warnings],
        domain=result.domain,
    )


def examined(target: Target, checks: Sequence[Objective], params: PyTree, seeds: PyTree) -> Result:
    """What fails of these seeds, as they are. Equal ones count once."""
    rows = reversed([(n, jax.device_put(take(seeds, n))) for n in range(count(seeds))])
    distinct = {_bits(x): _Row(x, x, n, None) for n, x in rows}
    return _check(Examiner(target, checks), params, list(distinct.values())[::-1], count(seeds))


class _NotCallable(InputError):
    pass


def _failure_of(
    examiner: Examiner, row: _Row, arrays: list[Array], given: list[Array]
) -> Failure | bool:
    """Of its own objective first: it is fixed only if it fails none. Or whether it was tested."""
    checks, confirmer = examiner.objectives, examiner.confirmer(row.input)
    counts_loops = any(check.iteration_limit is not None for check in checks)
    if not counts_loops and not confirmer.ends(arrays, row.input):
        raise InputError(
            f"{examiner.target.name} never returns on the input from seed {row.seed_index}: a "
            "while_loop doesn't end. Bound the loop, and replay again."
        )
    own = row.finding.objective if row.finding else None
    numbers = sorted(range(len(checks)), key=lambda n: checks[n].name != own)
    is_tested = False
    for batch, number in itertools.product(row.batches, numbers):
        if judged := confirmer.judge(number, arrays, row.input, row.seed, given, batch):
            if judged.failed:
                return Failure(number, judged.trial, arrays, row.seed, given, judged.size)
            is_tested |= judged.tested
    return is_tested


def _require_callable(target: Target, arrays: list[Array], x: PyTree) -> None:
    try:
        if not isinstance(target.fn, HostFunction):
            target.learn(x)
            target.output_shapes(arrays, take(x, None))
    except InputError as error:
        raise _NotCallable(str(error)) from error


def _check(
    examiner: Examiner,
    params: PyTree,
    rows: list[_Row],
    seeds: int,
    names: tuple[str, ...] | None = None,
) -> Result:
    given, target = arrays_of(params), examiner.target
    by_shape = {shape: [row for row in rows if _shape(row) == shape] for shape in map(_shape, rows)}
    findings: dict[Hashable, Finding] = {}
    failing: dict[Hashable, list[tuple[_Row, bool]]] = {}
    untested = 0
    for same in by_shape.values():
        _require_callable(target, given, same[0].input)
    for row in rows:
        own_params = None if row.moved is None else with_arrays(params, row.moved)
        failure = _failure_of(
            examiner, row, given if row.moved is None else arrays_of(own_params), given
        )
        if not isinstance(failure, Failure):
            untested += not failure
            continue
        failing.setdefault(_shape(row), []).append((row, examiner.is_finite(failure)))
        name = examiner.objectives[failure.objective].name
        if row.finding or all(finding.objective != name for finding in findings.values()):
            site = examiner.locate(failure)
            history = {field: getattr(row.finding, field) for field in _HISTORY if row.finding}
            fields = {
                "seed_index": row.seed_index,
                "feature_names": names,
                "params": own_params,
                **history,
            }
            findings.setdefault((name, identity(site)), examiner.finding(failure, site, **fields))

    groups = sorted(failing.values(), key=len, reverse=True) or [[]]
    like = take(rows[0].input, None) if rows else None
    most, *others = (_stacked(group, like) for group in groups)
    failed_seeds = [row.seed_index for group in groups for row, _ in group]
    return Result(
        findings=list(findings.values()),
        failures=most.failures,
        failed_seeds=np.isin(np.arange(seeds), failed_seeds),
        failed_at_start=np.zeros(seeds, bool),
        executions=len(rows),
        seconds=0.0,
        compile_seconds=0.0,
        warnings=[
            *health.untested(untested, len(rows)),
            *(examiner.unchecked(given, rows[0].input) if rows else ()),
        ],
        unconfirmed=0,
        stop_reason="seeds_done",
        function=target.name,
        objectives=tuple(check.name for check in examiner.objectives),
        domain="",
        strategy="replay",
        seeds_of_failures=most.seeds,
        params_of_failures=most.params,
        other_failures=tuple(others),
        shapes=tuple(
            Tried(shape_in_words(same[0].input), len(same), len(failing.get(shape, [])))
            for shape, same in by_shape.items()
        ),
    )


def _stacked(group: list[tuple[_Row, bool]], like: PyTree) -> OtherFailures:
    rows = [row for row, _ in group]
    indices = np.array([row.seed_index for row in rows], np.int32)
    is_finite = np.array([flag for _, flag in group], bool)
    moved = [row.moved for row in rows if row.moved is not None]
    failures = Failures(_stack([row.input for row in rows], like), indices, is_finite)
    return OtherFailures(
        failures, _stack([row.seed for row in rows], like), _stack(moved, None) if moved else None
    )


def _shape(case: _Row) -> Hashable:
    return tuple(leaf.shape for leaf in jax.tree.leaves(case.input))


def _objectives_for(
    fn: Callable[..., PyTree], result: Result, objective: Any
) -> tuple[list[Objective], list[str]]:
    """Those given, and every other one that has a finding; and any warning about the choice."""
    given = [] if objective is None else list(as_objectives(objective))
    named = {finding.objective for finding in result.findings}
    given += [more for check in given for more in check.follow_ups() if more.name in named]
    saved = {finding.objective: finding for finding in result.findings}
    recipes = {name: finding.recipe.options for name, finding in saved.items() if finding.recipe}
    given = [check.as_saved(recipes.get(check.name, {})) for check in given]
    missing = [name for name in saved if name not in {check.name for check in given}]
    if given and missing and len(saved) == 1 and missing != [Crashes.factory]:
        names = ", ".join(check.name for check in given)
        return given, [f"other_objective: The inputs failed {missing[0]}, but {names} was checked."]
    return given + [_rebuild(fn, saved[name]) for name in missing], []


def _rebuild(fn: Callable[..., PyTree], finding: Finding) -> Objective:
    name, recipe = finding.objective, finding.recipe or Recipe(factory=finding.objective)
    try:
        if recipe.factory not in KINDS:
            raise NoCode
        return KINDS[recipe.factory].rebuilt(fn, finding, recipe.options).replaced(name=name)
    except NoCode:
        raise InputError(
            f"The objective {name!r} can't be rebuilt, because a result keeps no code. Pass it as "
            "objective=, made as it was for the run; if there were several, pass them in a list."
        ) from None


def _lost_shapes(result: Result, again: Result) -> Iterator[str]:
    """A result of format 1 kept the failures of one shape."""
    failed = sum(bool(tried.failing) for tried in result.shapes)
    if (
        (lost := failed - len(again.shapes)) > 0
        and result.failures.seed_index.size
        and not result.other_failures
    ):
        yield (
            f"{health.SHAPES_SKIPPED}: the result holds no input for {lost} of the shapes that "
            "failed. Search them again with jfuzz.run."
        )


def _cases(result: Result) -> Iterator[_Row]:
    if not result.findings:
        return
    if needs_x64(result.findings[0].input) and not jax.enable_x64.value:
        raise InputError(
            "The saved inputs have 64-bit types, and rounding them could hide the fault. "
            'Call jax.config.update("jax_enable_x64", True), or set JAX_ENABLE_X64=1.'
        )
    seen, batches = set(), tuple(sorted({0, *(finding.batch for finding in result.findings)}))
    for finding in result.findings:
        moved = None if finding.params is None else named_arrays(finding.params)
        if (known_as := (finding.objective, _bits((finding.input, moved)))) not in seen:
            yield _Row(finding.input, finding.seed, finding.seed_index, finding, moved, batches)
        seen |= {known_as, (finding.seed_index, known_as[1])}
    most = OtherFailures(result.failures, result.seeds_of_failures, result.params_of_failures)
    for failures, seeds, params in (most, *result.other_failures):
        rows = _on_host((failures.inputs, seeds, params))
        for row, seed_index in enumerate(np.asarray(failures.seed_index).tolist()):
            x, seed, moved = take(rows, row)
            if (seed_index, _bits((x, moved))) not in seen:
                x, seed = jax.device_put((x, x if seed is None else seed))
                yield _Row(x, seed, seed_index, None, moved, batches)


def _on_host(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda a: a if is_key(a) else np.asarray(a), tree)


def _bits(x: PyTree) -> tuple[Hashable, ...]:
    leaves = (jax.random.key_data(a) if is_key(a) else a for a in jax.tree.leaves(x))
    return tuple((a.shape, hashlib.sha256(np.asarray(a).tobytes()).digest()) for a in leaves)


def _stack(examples: list[PyTree], like: PyTree) -> PyTree:
    def stack(*rows: Any) -> Any:
        return jnp.stack(rows) if is_key(rows[0]) else jnp.asarray(np.stack(rows))

    return jax.tree.map(stack, *examples) if examples else take(like, slice(0))

"""Runs the inputs that failed before on the function as it is now."""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz import objectives
from jfuzz._core.settings import own_settings
from jfuzz._core.trees import needs_x64
from jfuzz._core.types import InputError, PyTree, is_key, take
from jfuzz._findings.confirm import Confirmer
from jfuzz._findings.locate import Locator
from jfuzz._frontends.target import Target, arrays_of
from jfuzz._results.recipe import Recipe
from jfuzz._results.result import Failures, Finding, Result
from jfuzz._results.storage import load
from jfuzz.objectives._base import Objective, as_objectives


class _Case(NamedTuple):
    input: PyTree
    seed: PyTree
    seed_index: int
    finding: Finding | None  # None for the other rows of `failures`.


@own_settings()
def replay(
    fn: Callable[..., PyTree],
    result: Result | str | os.PathLike[str],
    *,
    objective: Any = None,
    params: PyTree = None,
    batched: bool = False,
) -> Result:
    """What still fails of the findings and failures in `result`. Nothing is searched.

    Args:
        result: A result, or the directory that it was saved to.
        objective: One or a list. Needed for those that hold a function of yours, such as
            `violates(prop)`, because a result keeps no code. The others are rebuilt.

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
    target, arrays = Target.of(fn, params, batched), arrays_of(params)
    checks, warnings = _objectives_for(result, objective)
    cases = list(_cases(result))
    if cases:
        _require_callable(target, arrays, cases[0].input)
    confirmer, locator = Confirmer(target, checks), Locator(target, checks)

    findings: dict[Any, Finding] = {}
    failing = []
    counts_loops = any(check.iteration_limit is not None for check in checks)
    for case in cases:
        if not counts_loops and not confirmer.ends(arrays, case.input):
            raise InputError(
                f"{target.name} never returns on the saved input from seed {case.seed_index}: a "
                "while_loop doesn't end. Bound the loop, and replay again."
            )
        own = case.finding.objective if case.finding else None
        # An input counts as fixed only if it fails no objective at all.
        for number in sorted(range(len(checks)), key=lambda n: checks[n].name != own):
            check = checks[number]
            if (trial := confirmer.trial(number, arrays, case.input, case.seed)) is None:
                continue
            failing.append(case)
            if case.finding or all(f.objective != check.name for f in findings.values()):
                site = locator.site(number, arrays, trial, case.seed)
                now = dataclasses.replace(
                    case.finding
                    or dataclasses.replace(
                        result.findings[0], changed_before_shrinking=0, transforms=""
                    ),
                    input=case.input,
                    seed=case.seed,
                    seed_index=case.seed_index,
                    output=trial.output,
                    objective=check.name,
                    site=site,
                    expected=check.expected(trial),
                    recipe=Recipe.of(target, check),
                )
                findings.setdefault((check.name, site and site.identity), now)
            break

    seed_index = np.array([case.seed_index for case in failing], np.int32)
    from_seed = np.isin(np.arange(len(result.failed_seeds)), seed_index)
    like = result.failures.inputs
    return Result(
        findings=list(findings.values()),
        failures=Failures(_stack([case.input for case in failing], like), seed_index),
        failed_seeds=from_seed & ~result.failed_at_start,
        failed_at_start=from_seed & result.failed_at_start,
        executions=len(cases),
        seconds=time.perf_counter() - started,
        compile_seconds=0.0,
        warnings=warnings,
        unconfirmed=0,
        stop_reason="seeds_done",
        function=target.name,
        objectives=tuple(check.name for check in checks),
        domain=result.domain,
        strategy="replay",
        seeds_of_failures=_stack([case.seed for case in failing], like),
    )


def _objectives_for(result: Result, objective: Any) -> tuple[list[Objective], list[str]]:
    """Those given, and every other one that has a finding; and any warning about the choice."""
    given = [] if objective is None else list(as_objectives(objective))
    saved = {finding.objective: finding.recipe for finding in result.findings}
    missing = [name for name in saved if name not in {check.name for check in given}]
    if given and missing and len(saved) == 1:
        names = ", ".join(check.name for check in given)
        return given, [f"other_objective: The inputs failed {missing[0]}, but {names} was checked."]
    return given + [_rebuild(name, saved[name]) for name in missing], []


def _rebuild(name: str, recipe: Recipe | None) -> Objective:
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
        if (identity := (finding.objective, _bits(finding.input))) not in seen:
            yield _Case(finding.input, finding.seed, finding.seed_index, finding)
        seen |= {identity, (finding.seed_index, identity[1])}
    inputs, seeds = _on_host((result.failures.inputs, result.seeds_of_failures))
    for row, seed_index in enumerate(np.asarray(result.failures.seed_index).tolist()):
        x = take(inputs, row)
        if (seed_index, _bits(x)) not in seen:
            seed = x if seeds is None else take(seeds, row)
            yield _Case(jax.device_put(x), jax.device_put(seed), seed_index, None)


def _require_callable(target: Target, arrays: list[Any], x: PyTree) -> None:
    try:
        target.output_shapes(arrays, take(x, None))
    except InputError as error:
        raise InputError(
            f"{str(error).splitlines()[0]}\nPass params= and batched= as for the run. If examples "
            "hold custom pytree nodes, load the result with jfuzz.load(path, like=example)."
        ) from error


def _on_host(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda a: a if is_key(a) else np.asarray(a), tree)


def _bits(x: PyTree) -> tuple[bytes, ...]:
    leaves = (jax.random.key_data(a) if is_key(a) else a for a in jax.tree.leaves(x))
    return tuple(np.asarray(leaf).tobytes() for leaf in leaves)


def _stack(examples: list[PyTree], like: PyTree) -> PyTree:
    def stack(*rows: Any) -> Any:
        return jnp.stack(rows) if is_key(rows[0]) else jnp.asarray(np.stack(rows))

    return jax.tree.map(stack, *examples) if examples else take(like, slice(0))

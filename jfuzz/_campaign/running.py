"""`jfuzz.run`: checks its arguments and runs a campaign."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
import pathlib
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax

from jfuzz._campaign import resuming
from jfuzz._campaign.campaign import Budget, Campaign
from jfuzz._campaign.dispatch import fitted
from jfuzz._campaign.fuzzer import Search
from jfuzz._campaign.health import HealthWarning
from jfuzz._campaign.processes import Processes
from jfuzz._campaign.progress import Progress
from jfuzz._core import examples
from jfuzz._core.noise import key_words
from jfuzz._core.sharding import Placement
from jfuzz._core.types import InputError, PyTree, require_count
from jfuzz._engine.loop import Engine
from jfuzz._frontends.target import arrays_of
from jfuzz._results import storage
from jfuzz._results.result import Result
from jfuzz.domains._space import require_room
from jfuzz.strategies import Strategy

DEFAULT_EXECUTIONS, DEFAULT_SECONDS = 200_000, 30.0


def run(
    fn: Callable[..., Any],
    seeds: PyTree,
    *,
    params: PyTree = None,
    batched: bool = False,
    objective: Any = None,
    domain: PyTree = None,
    strategy: Strategy | None = None,
    key: Any = 0,
    max_executions: int | None = None,
    max_seconds: float | None = None,
    max_findings: int | None = None,
    per_seed: int | None = None,
    batch_size: int | None = None,
    mesh: jax.sharding.Mesh | None = None,
    save_to: str | os.PathLike[str] | None = None,
    resume: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Result:
    """Searches for valid inputs that break `fn`. Ctrl-C returns the result so far.

    Args:
        fn: A function of one example, which may be any pytree.
        seeds: Ordinary examples, stacked on a leading axis, or a DataFrame.
        params: If given, the call is `fn(params, x)`.
        batched: Whether `fn` maps a batch of independent rows to a batch of outputs.
        objective: What counts as a failure, one or a list. By default `non_finite()`.
        domain: Which inputs are valid. By default `from_seeds()`.
        strategy: How to search. By default `guided()`.
        key: An int or a JAX key. The same key gives the same findings.
        max_executions: The most inputs to try, counting those before a `resume`.
        max_seconds: The longest to search in this call, not counting compilation. With neither
            limit, the search ends after 200,000 executions or 30 seconds.
        max_findings: Stop at this many findings.
        per_seed: Collect this many failing examples from each seed, then leave that seed.
        batch_size: Inputs per step. By default it follows from the device and the function.
        mesh: The devices to divide the search between. By default, those of `params`.
        save_to: A new directory to keep the campaign in.
        resume: The directory of a campaign to go on with. It is saved there, or in `save_to`.
        progress: Whether to show a bar. By default, in terminals and notebooks only.
    """
    started = time.perf_counter()
    search = Search.of(fn, objective, domain, strategy, batched, batch_size)
    budget = _budget(max_executions, max_seconds, max_findings)
    per_seed = None if per_seed is None else require_count("per_seed", per_seed)
    words, names, seeds = key_words(key), examples.feature_names(seeds), examples.as_seeds(seeds)
    placement = Placement.of(mesh, arrays_of(params))
    processes = Processes(placement)
    if processes.mesh:
        own_params = [a for a in arrays_of(params) if getattr(a, "is_fully_addressable", True)]
        given = {"seeds": seeds, "keys": words, "params": own_params}
        digests = {name: resuming.digest(jax.tree.leaves(tree)) for name, tree in given.items()}
        processes.require_same(digests | {"limits": repr((budget, per_seed, batch_size))})
    in_place = resume is not None and (save_to is None or _same_place(save_to, resume))
    with processes.failing_together():
        if resume is not None:
            storage.load_identity(resume)
        if save_to is not None and not in_place and processes.leads:
            storage.require_vacant(save_to)

    def engine_for(halvings: int) -> Engine:
        wishes = {"per_seed": per_seed, "most_lanes": budget.executions, "halvings": halvings}
        return search.engine(seeds, params, placement, **wishes)

    with contextlib.ExitStack() as stack:
        stack.enter_context(placement.context())
        engine, arrays = engine_for(0), placement.put(arrays_of(params))
        total = None if budget.executions == math.inf else int(budget.executions)
        bar = Progress(progress if processes.leads else False, total)
        stack.enter_context(contextlib.closing(bar)).doing("compiling")
        dispatcher, state = fitted(engine_for, engine, words, seeds, arrays)
        dispatcher.compile_seconds = time.perf_counter() - started
        campaign = Campaign(dispatcher, state, arrays, search.domain, budget, bar, names)
        require_room(campaign.collector.regions)
        with processes.failing_together():
            _attach(campaign, stack, resume, None if in_place else save_to)
        result = campaign.run()
    for warning in result.warnings:
        warnings.warn(warning, HealthWarning, stacklevel=2)
    return result


def _attach(campaign: Campaign, stack: contextlib.ExitStack, resume: Any, new_path: Any) -> None:
    """Every process resumes, and the leader saves: in `new_path`, or else where it resumed."""
    leads = campaign.processes.leads
    if resume is not None:
        if leads and new_path is None:
            campaign.store = stack.enter_context(contextlib.closing(storage.Store.open(resume)))
        campaign.resume(resume)
    if leads and new_path is not None:
        first, identity = campaign.result("interrupted"), resuming.identity(campaign.collector)
        try:
            store = storage.Store.create(new_path, first, identity)
            campaign.store = stack.enter_context(contextlib.closing(store))
        except OSError as error:
            campaign.note_not_saved(new_path, error)


def _same_place(a: Any, b: Any) -> bool:
    return pathlib.Path(a).expanduser().resolve() == pathlib.Path(b).expanduser().resolve()


def _budget(executions: Any, seconds: Any, findings: Any) -> Budget:
    if executions is None and seconds is None:
        executions, seconds = DEFAULT_EXECUTIONS, DEFAULT_SECONDS
    if seconds is not None and not (isinstance(seconds, numbers.Real) and float(seconds) > 0):
        raise InputError(f"max_seconds must be a positive number, not {seconds!r}.")
    return Budget(
        math.inf if executions is None else require_count("max_executions", executions),
        math.inf if seconds is None else float(seconds),
        math.inf if findings is None else require_count("max_findings", findings),
    )

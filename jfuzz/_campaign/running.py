"""`jfuzz.run`: checks its arguments and runs a campaign."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
import pathlib
import warnings
from collections.abc import Callable
from typing import Any

import jax

from jfuzz._campaign import resuming
from jfuzz._campaign.audit import Audit
from jfuzz._campaign.campaign import Budget, Campaign
from jfuzz._campaign.processes import Processes
from jfuzz._campaign.progress import Progress
from jfuzz._campaign.search import Search, Searcher
from jfuzz._campaign.shape_loop import ShapeLoop
from jfuzz._core import examples
from jfuzz._core.clock import Clock, compiling_time
from jfuzz._core.noise import key_words
from jfuzz._core.settings import own_settings
from jfuzz._core.sharding import Placement, UserLayout, without_mesh
from jfuzz._core.types import InputError, PyTree, require_count, shapes_of
from jfuzz._engine.strategy import Strategy
from jfuzz._findings.advising import with_advice
from jfuzz._findings.host_trials import with_usable_examples
from jfuzz._frontends.host.calling import dtypes_of, hosting
from jfuzz._frontends.target import Target, arrays_of, unsharded
from jfuzz._jaxpr.reading.shards import needs_its_mesh
from jfuzz._results import storage
from jfuzz._results.health import HealthWarning
from jfuzz._results.result import Result
from jfuzz.domains._shapes import Shapes, without_sizes

Path = str | os.PathLike[str]
DEFAULT_EXECUTIONS, DEFAULT_SECONDS = 200_000, 30.0


def run(
    fn: Callable[..., Any],
    seeds: PyTree = None,
    *,
    params: PyTree = None,
    batched: bool = False,
    objective: Any = None,
    domain: PyTree = None,
    params_domain: PyTree = None,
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
        fn: A function of one example, which may be any pytree. If it can't take a tuple or a
            dict but can take its items, it gets those. `on_host` wraps one that can't be traced.
        seeds: Ordinary examples, stacked on a leading axis, or a DataFrame. Where sizes vary, also
            a list of examples. Without any, they are drawn from a domain that knows its shapes.
        params: If given, the call is `fn(params, x)`.
        batched: Whether `fn` maps a batch of independent rows to a batch of outputs.
        objective: What counts as a failure, one or a list. By default `non_finite()`.
        domain: Which inputs are valid. By default `from_seeds()`.
        params_domain: If given, the params move too, inside it. `finding.params` holds them.
        strategy: How to search. By default `guided()`.
        key: An int or a JAX key. The same key gives the same findings.
        max_executions: The most inputs to try, counting those before a `resume`.
        max_seconds: The longest to search in this call, not counting compilation. With neither
            limit, a quick proof of finiteness is tried, and if there is none, the search ends after
            200,000 executions or 30 seconds. Shapes that vary share the budget, and by default
            get 2,048 executions each, and one of them 18,432.
        max_findings: Stop at this many findings.
        per_seed: Collect this many failing examples from each seed, then leave that seed.
        batch_size: Inputs per step. By default it follows from the device and the function.
        mesh: The devices to divide the search between. By default, those of `params`.
        save_to: A new directory to keep the campaign in.
        resume: The directory of a campaign to go on with. It is saved there, or in `save_to`.
        progress: Whether to show a bar. By default, in terminals and notebooks only.
    """
    return run_campaign(**locals())


def run_campaign(
    fn: Callable[..., PyTree],
    seeds: PyTree = None,
    *,
    params: PyTree = None,
    key: Any = 0,
    max_executions: int | None = None,
    max_seconds: float | None = None,
    max_findings: int | None = None,
    mesh: jax.sharding.Mesh | None = None,
    save_to: Path | None = None,
    resume: Path | None = None,
    progress: bool | None = None,
    ends_at_failing_seed: bool = False,
    audits: bool = True,
    is_usual_budget: bool = False,
    **choices: Any,
) -> Result:
    """`run`, with the options that only jfuzz's own callers have.

    Without `audits`, no input runs again to show that the search's passes hold under `jax.jit`.
    A proof may cut a budget short that `is_usual_budget`, and not the user's own.
    """
    search = Search.of(fn, **choices, takes_host=True)
    limits = executions, seconds, findings = _limits(max_executions, max_seconds, max_findings)
    clock, names = Clock(seconds), examples.feature_names(seeds)
    with clock.running(), compiling_time(), own_settings():
        layout = None if mesh or search.host else UserLayout.of(arrays_of(params), seeds, True)
        with without_mesh(layout):
            words, dtypes = key_words(key), _given_dtypes(search, seeds)
            with hosting(fn, params, dtypes):
                shapes = Shapes(search.domain, seeds, words)
            if layout and not _leaves_room_for_lanes(search, layout, params, shapes):
                search, params = search._replace(layout=layout), unsharded(params, layout)
    arrays = arrays_of(params)
    placement = Placement.of(mesh, arrays)
    processes = Processes(placement)
    if processes.mesh:
        own_params = [a for a in arrays if getattr(a, "is_fully_addressable", True)]
        given = {"seeds": shapes.own_seeds, "keys": words, "params": own_params}
        digests = {name: resuming.digest(jax.tree.leaves(tree)) for name, tree in given.items()}
        processes.require_same(
            digests | {"limits": repr((limits, search.batch_size, search.per_seed))}
        )
    in_place = resume is not None and (save_to is None or _same_place(save_to, resume))
    with processes.failing_together():
        if resume is not None:
            storage.load_identity(resume)
        if save_to is not None and not in_place and processes.leads:
            storage.require_vacant(save_to)

    clock.hurries = not processes.mesh
    meshes = without_mesh(search.layout) if search.layout else placement.context()
    with clock.running(), own_settings(), meshes, contextlib.ExitStack() as stack:
        stack.enter_context(hosting(fn, params, dtypes))
        total = None if executions == math.inf else int(executions)
        bar = Progress(progress if processes.leads else False, total)
        stack.enter_context(contextlib.closing(bar))
        is_default = max_executions is None and max_seconds is None
        may_prove = (is_default or is_usual_budget) and resume is None
        searcher = Searcher(search, params, placement, words, names, clock, bar, may_prove)
        audit = Audit.IN_BATCHES_TOO if audits else Audit.NONE
        budget = Budget(executions, findings, ends_at_failing_seed, audit=audit)
        work = _work(searcher, shapes, budget, is_default)
        stack.callback(work.saver.close)
        with processes.failing_together():  # Every process resumes, and the leader saves.
            if in_place and resume is not None and processes.leads:
                work.saver.store = storage.Store.open(resume)
            if resume is not None:
                work.resume(resume)
            if save_to is not None and not in_place and processes.leads:
                work.saver.create(save_to, work.result("interrupted"), work.identity())
        result = work.run()
        if not placement.mesh and not search.host:
            target = Target.of(fn, params, search.batched, search.layout)
            domain = without_sizes(shapes.domain)  # A remedy is tried at its finding's shape.
            searched = target, params, search.objectives, domain, search.params_domain
            result = with_advice(result, *searched, shapes.own_seeds, run_campaign)
            if result.findings and result.stop_reason != "interrupted":
                # Saving reads each remedy, and so tries it. The findings are saved already.
                with contextlib.suppress(KeyboardInterrupt):
                    work.saver.save(lambda: result)
    for warning in result.warnings:
        warnings.warn(warning, HealthWarning, stacklevel=3)
    return with_usable_examples(result) if search.host else result


def _given_dtypes(search: Search, seeds: PyTree) -> tuple[str, ...]:
    """Of the seeds' leaves before JAX narrows them, if a host function is to get them."""
    if not search.host or seeds is None:
        return ()
    with jax.enable_x64(True):
        return dtypes_of(Shapes(search.domain, seeds).own_seeds[0])


def _leaves_room_for_lanes(
    search: Search, layout: UserLayout, params: PyTree, shapes: Shapes
) -> bool:
    """Params that are only placed can stay so, and the search is then spread over their mesh."""
    placement, arrays = Placement.of(None, arrays_of(params)), arrays_of(params)
    if layout.example or not placement.mesh:
        return False
    target, x = (
        Target.of(search.fn, params, search.batched),
        examples.one_example(shapes.own_seeds[0]),
    )
    try:
        with jax.sharding.use_abstract_mesh(placement.mesh.abstract_mesh):
            return not needs_its_mesh(
                jax.make_jaxpr(lambda *args: target(*args))(shapes_of(arrays), x)
            )
    except Exception:  # It needs explicit axes, or has an error that the next trace will explain.
        return False


def _work(
    searcher: Searcher, shapes: Shapes, budget: Budget, is_default: bool
) -> Campaign | ShapeLoop:
    if shapes.count > 1:
        return ShapeLoop(searcher, shapes, budget, is_default)
    (seeds,) = shapes.own_seeds
    if campaign := searcher.proved(seeds):
        return campaign
    campaign = searcher.campaign(searcher.compiled(seeds, budget.executions), seeds, budget)
    if shapes.are_drawn:
        campaign.collector.are_given[:] = False
        campaign.log.seed_notes = ["drawn from the domain"] * examples.count(seeds)
    return campaign


def _same_place(a: Path, b: Path) -> bool:
    return pathlib.Path(a).expanduser().resolve() == pathlib.Path(b).expanduser().resolve()


def _limits(
    executions: int | None, seconds: float | None, findings: int | None
) -> tuple[float, float, float]:
    if executions is None and seconds is None:
        executions, seconds = DEFAULT_EXECUTIONS, DEFAULT_SECONDS
    if seconds is not None and not (isinstance(seconds, numbers.Real) and float(seconds) > 0):
        raise InputError(f"max_seconds must be a positive number, not {seconds!r}.")
    return (
        math.inf if executions is None else require_count("max_executions", executions),
        math.inf if seconds is None else float(seconds),
        math.inf if findings is None else require_count("max_findings", findings),
    )

"""Fuzzing beside a training loop, and training on what it finds."""

from __future__ import annotations

import contextlib
import logging
import math
import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz import objectives, strategies
from jfuzz._campaign import resuming
from jfuzz._campaign.campaign import Budget, Campaign
from jfuzz._campaign.compiled import CompiledEngine
from jfuzz._campaign.processes import Processes
from jfuzz._campaign.progress import Progress
from jfuzz._campaign.search import KEPT_ENGINES, Search
from jfuzz._core import examples
from jfuzz._core.clock import Clock
from jfuzz._core.noise import key_words
from jfuzz._core.settings import own_settings
from jfuzz._core.sharding import Placement, host_view
from jfuzz._core.types import (
    Array,
    InputError,
    PyTree,
    is_float,
    is_traced,
    require_count,
    shapes_of,
)
from jfuzz._explaining import explain
from jfuzz._frontends.target import Target, arrays_of
from jfuzz._results.result import Failures, Finding, Result

__all__ = ["Monitor", "Sighting", "with_failures"]

_SHARE = 0.03  # Of the time, for rounds that the clock paces.
_LEAST_WAIT = 16  # Steps, for a batch of a shape that is already compiled for.
_ROW_LANES, _MINIBATCH_LANES = 16, 8
_log = logging.getLogger("jfuzz")


class Sighting(NamedTuple):
    """A fault, and the first training step at whose parameters it was found."""

    step: int
    finding: Finding


class Monitor:
    """Fuzzes a model now and then while it trains, to warn of a NaN before it happens.

    Call it once per training step, as `monitor(model, batch)`. On some steps it runs a round,
    which is a short search that starts from the batch, and returns a dict of metrics. On the
    others it returns `{}`. It changes neither the model nor the batch.

    Args:
        fn: The loss, called as `fn(model, batch)`. It may return `(loss, aux)`.
        batched: Whether `fn` returns one row for each independent row of the batch. Then each
            row is a seed. Otherwise the whole minibatch is one.
        objective: By default, NaN or infinity in an output or in the loss's parameter gradient.
        domain, strategy, per_seed: As for `jfuzz.run`.
        every: Training steps between rounds. By default the clock paces them, to 3 % of the time.
        steps: Search steps in a round.
        batch_size: Inputs per search step. By default at most 16 rows or 8 minibatches a device.
        seeds: Makes the stacked seeds from a batch, in place of the rule under `batched`.
        key: An int or a JAX key. A round depends only on it, the step, the model and the batch.

    Attributes:
        sightings: Each distinct fault so far, with the step at which it first showed.
        result: The `Result` of the latest round, which holds for that round's parameters.
        explanation: If a round's own batch gave NaN or infinity, what `jfuzz.explain` says of it.

    >>> import jax.numpy as jnp
    >>> from jfuzz import domains
    >>> monitor = Monitor(lambda w, x: jnp.log(w - x).mean(), domain=domains.box(0, 1), every=2)
    >>> for w in jnp.array([2.0, 1.5, 0.9]):
    ...     print(monitor(w, jnp.zeros(4)).get("jfuzz/findings"))
    0
    None
    1
    >>> [(step, finding.site.primitive) for step, finding in monitor.sightings]
    [(2, 'log')]
    """

    def __init__(
        self,
        fn: Callable[..., PyTree],
        *,
        batched: bool = False,
        objective: Any = None,
        domain: PyTree = None,
        strategy: strategies.Strategy | None = None,
        every: int | None = None,
        steps: int = 32,
        per_seed: int | None = None,
        batch_size: int | None = None,
        seeds: Callable[[PyTree], PyTree] | None = None,
        key: Any = 0,
    ) -> None:
        if objective is None:
            objective = [objectives.non_finite(), objectives.non_finite_grad(wrt="params", of=loss)]
        if seeds is not None and not callable(seeds):
            raise InputError(
                "seeds must be a function from a batch to stacked examples, since each round "
                "starts from the current batch. For fixed seeds, pass seeds=lambda batch: mine."
            )
        self.sightings: list[Sighting] = []
        self.result: Result | None = None
        self.explanation: Result | None = None
        self._explained: set[Hashable] = set()
        self._search = Search.of(fn, objective, domain, strategy, batched, batch_size, per_seed)
        self._finite = {o.name: o for o in self._search.objectives if o.seeks_non_finite}
        self._steps, self._key = require_count("steps", steps), np.asarray(key_words(key))
        self._seeds_of = seeds or ((lambda batch: batch) if batched else examples.as_only_seed)
        self._pace = _Pace(None if every is None else require_count("every", every))
        self._step = -1
        self._engines: list[tuple[Hashable, CompiledEngine]] = []
        self._batch_shapes: list[Any] = []
        self._warned = {"seeds_fail"}  # A model in training gets rows wrong; a metric counts them.
        self._skipped = 0

    def __call__(self, model: PyTree, batch: PyTree, step: int | None = None) -> dict[str, float]:
        """Call once per training step. Returns a round's metrics, and `{}` between rounds.

        `model` is what `fn` takes: parameters, a `TrainState` or an NNX module. `step` is by
        default the number of earlier calls; pass it when resuming a run.
        """
        if self.result is None and is_traced((model, batch, step)):
            raise InputError(
                "A Monitor runs on the host: call it from the loop around the jitted step. "
                "Inside jit, use the pure methods of jfuzz.Fuzzer."
            )
        self._step = self._step + 1 if step is None else require_count("step", step, 0)
        if not self._pace.is_due(self._step):
            return {}
        shapes = jax.tree.map(np.shape, batch, is_leaf=examples.is_array_like)
        if shapes not in self._batch_shapes and self._pace.can_wait(self._step):
            return {}  # The short last batch of an epoch isn't worth a compilation.

        model = _without_optimizer(model)
        jax.block_until_ready((arrays_of(model), batch))  # That time is the training's.
        started = time.perf_counter()
        try:
            metrics, seconds = self._fuzz(model, batch)
        except (InputError, jax.errors.JaxRuntimeError) as error:
            if isinstance(error, InputError) and (holders := _holders_of_nan(model, batch)):
                self._explain(model, batch, holders)
            if self.result is None:  # Later, a bad batch or a lack of memory mustn't end the run.
                raise
            metrics, seconds = self._skip(error), time.perf_counter() - started
        else:
            self._batch_shapes += [shapes] * (shapes not in self._batch_shapes)
            as_given = (f for f in self.result.findings if not f.execution) if self.result else ()
            self._explain(
                model, batch, {_fault_of(f) for f in as_given if f.objective in self._finite}
            )
        self._pace.note_round(self._step, seconds)
        metrics["seconds"] = time.perf_counter() - started
        return {f"jfuzz/{name}": value for name, value in metrics.items()}

    def _fuzz(self, model: PyTree, batch: PyTree) -> tuple[dict[str, float], float]:
        """One round's metrics, and the time that another such round would take."""
        placement = Placement.of(None, arrays_of(model))
        if placement.mesh is None:  # The first update will spread the model like its batch.
            placement = Placement.of(Placement.of(None, arrays_of(batch)).mesh, [])
        clock = Clock(hurries=not placement.spans_processes)
        seeds = self._seeds(batch, placement)
        with clock.running(), own_settings(), placement.context():
            result = self._round(model, seeds, placement, clock)
        if result.stop_reason == "interrupted":
            raise KeyboardInterrupt
        self.result, metrics = result, self._report(result)
        # A new fault is shrunk once, which says nothing of the next round.
        return metrics, clock.seconds - clock.finding_seconds * bool(metrics["new_findings"])

    def _explain(self, model: PyTree, batch: PyTree, faults: set[Hashable]) -> None:
        """Explains the real batch, once for each of its faults."""
        is_local = all(getattr(a, "is_fully_addressable", True) for a in arrays_of((model, batch)))
        if faults <= self._explained or not (self._finite and is_local):
            return
        self._explained |= faults
        for objective in self._finite.values():
            with contextlib.suppress(InputError, jax.errors.JaxRuntimeError):
                result = explain(self._search.fn, batch, params=model, objective=objective)
                if result.findings:
                    self.explanation = result
                    _log.warning("jfuzz, on the batch of training step %d: %s", self._step, result)
                    return

    def _round(self, model: PyTree, seeds: PyTree, placement: Placement, clock: Clock) -> Result:
        arrays = placement.put(arrays_of(model))
        compiled = self._engine_for(model, arrays, seeds, placement)
        compiled.engine.space.check(seeds)
        key = np.random.SeedSequence([*self._key.tolist(), self._step]).generate_state(2)
        budget = Budget(self._steps * compiled.sizes.stage(0)[0])
        campaign = Campaign(compiled, key, seeds, arrays, budget, clock, Progress(False, None))
        floats = filter(is_float, campaign.log.arrays)
        if campaign.state.failed_at_start.any() and any(np.isnan(a).any() for a in floats):
            raise InputError("The parameters already hold NaN. Fuzz those of an earlier step.")
        known = self._faults()

        def is_new(finding: Finding) -> bool:
            was_known = _fault_of(finding) in known
            known.add(_fault_of(finding))
            return not was_known

        campaign.log.worth_shrinking = is_new
        return campaign.run()

    def _seeds(self, batch: PyTree, placement: Placement) -> PyTree:
        if placement.spans_processes and self._pace.every is None:
            raise InputError("Pass every=: the clocks of several processes would not agree.")
        if not placement.spans_processes:
            return examples.as_seeds(self._seeds_of(batch), "batch")
        processes = Processes(placement)
        with processes.failing_together():
            seeds = examples.as_seeds(self._seeds_of(host_view(batch)), "batch")
        if len(set(processes.exchange(resuming.digest(jax.tree.leaves(seeds))))) > 1:
            raise InputError("The processes gave different batches. Pass the global one to each.")
        return seeds

    def _engine_for(
        self, model: PyTree, arrays: list[Array], seeds: PyTree, placement: Placement
    ) -> CompiledEngine:
        target = Target.of(self._search.fn, model, self._search.batched)
        places = [a.sharding.devices_indices_map(a.shape) for a in arrays]
        signature = target.signature, jax.tree.flatten(shapes_of((seeds, arrays))), places
        for known, compiled in self._engines:
            if known == signature:
                return compiled
        if self._engines:
            self._warn_once(
                "compiles_again",
                "the batch's shape, or the model's structure or sharding, changed. Python numbers "
                "in the model are part of its structure: make those that vary arrays.",
            )
        lanes = (_ROW_LANES if self._search.batched else _MINIBATCH_LANES) * placement.shares
        compiled = self._search.compiled(seeds, model, placement, self._search.batch_size or lanes)
        self._engines = [(signature, compiled), *self._engines][:KEPT_ENGINES]
        return compiled

    def _report(self, result: Result) -> dict[str, float]:
        known = len(self.sightings)
        for finding in result.findings:
            if _fault_of(finding) not in self._faults():
                self.sightings.append(Sighting(self._step, finding))
                _log.warning("jfuzz, at training step %d: %s", self._step, finding)
        for warning in result.warnings:
            self._warn_once(*warning.split(": ", 1))
        return {
            "executions": result.executions,
            "findings": len({_fault_of(f) for f in result.findings}),
            "new_findings": len(self.sightings) - known,
            "failed_seeds": float(result.failed_seeds.mean()),
            "failed_at_start": float(result.failed_at_start.mean()),
            "unconfirmed": result.unconfirmed,
            "skipped": 0,
        }

    def _faults(self) -> set[Hashable]:
        return {_fault_of(finding) for _, finding in self.sightings}

    def _skip(self, error: Exception) -> dict[str, float]:
        self._skipped += 1
        if self._skipped.bit_count() == 1:  # Ever more seldom.
            _log.warning("jfuzz skipped its round at training step %d: %s", self._step, error)
        return {"skipped": 1}

    def _warn_once(self, name: str, text: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            _log.warning("jfuzz, at training step %d: %s: %s", self._step, name, text)


def _holders_of_nan(model: PyTree, batch: PyTree) -> set[Hashable]:
    trees = {"the model": model, "the batch": batch}
    arrays = ((name, a) for name, tree in trees.items() for a in arrays_of(tree) if is_float(a))
    return {name for name, a in arrays if jnp.isnan(a).any()}


def _fault_of(finding: Finding) -> Hashable:
    """A line that spoils both the loss and its gradient is one fault."""
    return (finding.site.file, finding.site.line) if finding.site else finding.objective


class _Pace:
    """When a round is due: at multiples of `every`, or once the last one is paid for."""

    def __init__(self, every: int | None) -> None:
        self.every = every
        self.last_step: int | None = None
        self.paid_at = -math.inf
        self.due_since: int | None = None

    def is_due(self, step: int) -> bool:
        if self.every is None or self.last_step is None:
            return time.perf_counter() >= self.paid_at
        return step // self.every != self.last_step // self.every

    def can_wait(self, step: int) -> bool:
        """A round that is due may wait for as long again."""
        if self.last_step is None:
            return False
        self.due_since = step if self.due_since is None else self.due_since
        return step - self.due_since < max(self.due_since - self.last_step, _LEAST_WAIT)

    def note_round(self, step: int, seconds: float) -> None:
        self.last_step, self.due_since = step, None
        self.paid_at = time.perf_counter() + seconds / _SHARE


def with_failures(batch: PyTree, failures: Failures) -> PyTree:
    """Returns `batch` with each failing example in place of the row that it was found from.

    The shapes stay, so the training step doesn't compile again. A failure that gives a NaN or an
    infinity, or raises, is left out: one step on it would spoil every weight.

    >>> import jax.numpy as jnp
    >>> with_failures(jnp.zeros(3), Failures(jnp.array([7.0]), np.array([1]), np.array([True])))
    Array([0., 7., 0.], dtype=float32)
    """
    if not isinstance(failures, Failures):
        raise InputError(f"Pass a result's .failures, not a {type(failures).__name__}.")
    usable = np.flatnonzero(failures.is_finite)
    rows, places = np.unique(np.asarray(failures.seed_index)[usable], return_index=True)
    first = usable[places]

    def replace(old: Any, new: Array) -> Any:
        if np.shape(old)[1:] != new.shape[1:] or not np.ndim(old) or (rows >= len(old)).any():
            raise InputError(
                f"Failures of shape {list(new.shape[1:])} don't fit in a batch of shape "
                f"{list(np.shape(old))}. Pass the seeds that were searched. If an example is a "
                "whole minibatch, train on each of failures.inputs as it is."
            )
        return examples.with_rows(old, rows, new, first)

    return jax.tree.map(replace, batch, failures.inputs)


def loss(output: PyTree) -> PyTree:
    """The first of `(loss, aux)`. Training takes no gradient of `aux`."""
    return output[0] if isinstance(output, tuple) else output


def _without_optimizer(model: PyTree) -> PyTree:
    """A `TrainState` starts with a Python int as its step, which would be compiled in."""
    state: Any = model
    if all(hasattr(state, name) for name in ("opt_state", "step", "replace")):
        return state.replace(opt_state=None, step=np.asarray(state.step, np.int32))
    return model

"""Fuzzing beside a training loop, and training on what it finds."""

from __future__ import annotations

import dataclasses
import logging
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz import examples, objectives, strategies
from jfuzz.collecting import Collector
from jfuzz.domains.space import require_room
from jfuzz.engine.loop import Engine, State
from jfuzz.findings.casebook import Casebook, Examiner, Suspect
from jfuzz.fuzzer import Search
from jfuzz.noise import key_words
from jfuzz.result import Failures, Finding, Result
from jfuzz.target import arrays_of, signature_of
from jfuzz.types import Array, InputError, PyTree, Site, is_float, is_traced, require_count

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
    """Now and then fuzzes the current parameters from the current batch. It changes neither.

    Args:
        fn: The loss, called as `fn(model, batch)`. It may return `(loss, aux)`.
        batched: Whether `fn` returns one row for each independent row of the batch. Then each
            row is a seed. Otherwise the whole minibatch is one.
        objective: By default, NaN or infinity in an output or in the loss's parameter gradient.
        domain, strategy: As for `jfuzz.run`.
        every: Training steps between rounds. By default the clock paces them, to 3 % of the time.
        steps: Search steps in a round.
        batch_size: Inputs per search step. By default at most 16 rows, or 8 minibatches.
        seeds: Makes the stacked seeds from a batch, in place of the rule under `batched`.
        key: An int or a JAX key. A round depends only on it, the step, the model and the batch.

    Attributes:
        sightings: Each distinct fault so far, with the step at which it first showed.
        result: The `Result` of the latest round, which holds for that round's parameters.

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
        fn: Callable[..., Any],
        *,
        batched: bool = False,
        objective: Any = None,
        domain: PyTree = None,
        strategy: strategies.Strategy | None = None,
        every: int | None = None,
        steps: int = 32,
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
        if every is None and jax.process_count() > 1:
            raise InputError("Pass every=: the clocks of several processes would not agree.")
        self.sightings: list[Sighting] = []
        self.result: Result | None = None
        self._search = Search.of(fn, objective, domain, strategy, batched, batch_size)
        self._steps, self._key = require_count("steps", steps), np.asarray(key_words(key))
        self._seeds_of = seeds or ((lambda batch: batch) if batched else examples.as_only_seed)
        self._pace = _Pace(None if every is None else require_count("every", every))
        self._most_lanes = batch_size or (_ROW_LANES if batched else _MINIBATCH_LANES)
        self._step = -1
        self._rounds: list[tuple[Any, _Round]] = []
        self._batch_shapes: list[Any] = []
        self._warned: set[str] = set()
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
            if self.result is None:  # Later, a bad batch or a lack of memory mustn't end the run.
                raise
            metrics, seconds = self._skip(error), time.perf_counter() - started
        else:
            self._batch_shapes += [shapes] * (shapes not in self._batch_shapes)
        self._pace.note_round(self._step, seconds)
        metrics["seconds"] = time.perf_counter() - started
        return {f"jfuzz/{name}": value for name, value in metrics.items()}

    def _fuzz(self, model: PyTree, batch: PyTree) -> tuple[dict[str, float], float]:
        """One round's metrics, and the time that another such round would take."""
        started = time.perf_counter()
        seeds, arrays = examples.as_seeds(self._seeds_of(batch), "batch"), arrays_of(model)
        prepared = time.perf_counter()
        round_ = self._round_for(model, seeds)
        compile_seconds = time.perf_counter() - prepared
        round_.engine.space.check(seeds)
        key = np.random.SeedSequence([*self._key.tolist(), self._step]).generate_state(2)
        state = round_.search(key, seeds, arrays, self._steps)
        searched = time.perf_counter()

        known = len(self.sightings)
        result = round_.examine(state, arrays, self._search.domain, self._faults())
        for finding in result.findings:
            if _fault(finding.objective, finding.site) not in self._faults():
                self.sightings.append(Sighting(self._step, finding))
                _log.warning("jfuzz, at training step %d: %s", self._step, finding)
        for warning in result.warnings:
            self._warn_once(*warning.split(": ", 1))
        ended = time.perf_counter()
        seconds = ended - started - compile_seconds
        self.result = dataclasses.replace(result, seconds=seconds, compile_seconds=compile_seconds)
        metrics: dict[str, float] = {
            "executions": result.executions,
            "findings": len({_fault(f.objective, f.site) for f in result.findings}),
            "new_findings": len(self.sightings) - known,
            "failed_seeds": float(result.failed_seeds.mean()),
            "failed_at_start": float(result.failed_at_start.mean()),
            "unconfirmed": result.unconfirmed,
            "skipped": 0,
        }
        # A new fault is compiled for and shrunk once, which says nothing of the next round.
        return metrics, seconds - (ended - searched) * bool(metrics["new_findings"])

    def _round_for(self, model: PyTree, seeds: PyTree) -> _Round:
        signature = signature_of(model, seeds)
        for known, round_ in self._rounds:
            if known == signature:
                return round_
        if self._rounds:
            self._warn_once(
                "compiles_again",
                "the batch's shape or the model's structure changed. Python numbers in the model "
                "are part of its structure: make those that vary arrays.",
            )
        round_ = _Round(self._search.engine(seeds, model, most_lanes=self._most_lanes))
        round_.engine.space.check(seeds)
        require_room(round_.engine.space.regions(seeds))
        round_.search(self._key, seeds, arrays_of(model), 0)
        self._rounds.append((signature, round_))
        return round_

    def _faults(self) -> set[Any]:
        return {_fault(finding.objective, finding.site) for _, finding in self.sightings}

    def _skip(self, error: Exception) -> dict[str, float]:
        self._skipped += 1
        if self._skipped.bit_count() == 1:  # Ever more seldom.
            _log.warning("jfuzz skipped its round at training step %d: %s", self._step, error)
        return {"skipped": 1}

    def _warn_once(self, name: str, text: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            _log.warning("jfuzz, at training step %d: %s: %s", self._step, name, text)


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


class _Round(Examiner):
    """A fresh search and its examination, compiled for one model and one shape of seeds."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._known: set[Any] = set()
        self._search = jax.jit(self._from_scratch)

    def _from_scratch(self, key: Array, seeds: PyTree, arrays: list[Any], steps: Array) -> Any:
        state = self.engine.init(key, seeds, arrays)
        state = lax.fori_loop(0, steps, lambda _, s: self.engine.step(s, arrays)[0], state)
        spoilt = lax.cond(state.failed_at_start.all(0).any(), _has_nan, lambda _: False, arrays)
        return state, spoilt

    def search(self, key: Array, seeds: PyTree, arrays: list[Any], steps: int) -> State:
        # A parameter that starts weakly typed loses that in its first update.
        arrays = [a.astype(a.dtype) if getattr(a, "weak_type", False) else a for a in arrays]
        state, spoilt = self._search(key, seeds, arrays, np.int32(steps))
        if spoilt:
            raise InputError("The parameters already hold NaN. Fuzz those of an earlier step.")
        return state

    def examine(self, state: State, arrays: list[Any], domain: Any, known: set[Any]) -> Result:
        self._known = known
        collector = Collector(Casebook(self, arrays), state, domain)
        collector.examine_seeds(state)
        collector.examine_suspects(state)
        return collector.result(state, "max_executions")

    def shrink(self, arrays: list[Any], suspect: Suspect, site: Site | None) -> Any:
        """Only the first time that a fault shows."""
        fault = _fault(self.engine.objectives[suspect.objective].name, site)
        if fault in self._known:
            return None
        self._known.add(fault)
        return super().shrink(arrays, suspect, site)


def with_failures(batch: PyTree, failures: Failures) -> PyTree:
    """`batch`, with a failing example in place of each row that it was found from.

    The shapes stay, so the training step doesn't compile again.

    >>> with_failures(jnp.zeros(3), Failures(jnp.array([7.0]), np.array([1])))
    Array([0., 7., 0.], dtype=float32)
    """
    if not isinstance(failures, Failures):
        raise InputError(f"Pass a result's .failures, not a {type(failures).__name__}.")
    rows, first = np.unique(failures.seed_index, return_index=True)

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


def _fault(objective: str, site: Site | None) -> Any:
    """A line that spoils both the loss and its gradient is one fault."""
    return (site.file, site.line) if site else objective


def _has_nan(arrays: list[Any]) -> Array:
    return jnp.array([jnp.isnan(a).any() for a in arrays if is_float(a)], bool).any()

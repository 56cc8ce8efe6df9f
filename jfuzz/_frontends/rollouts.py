"""A step, repeated over a sequence, as one function."""

from __future__ import annotations

import numbers
import operator
import sys
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.types import Array, InputError, PyTree, is_inexact, require_count
from jfuzz._frontends.target import _split, is_array

Step = Callable[[PyTree, PyTree], PyTree]
_MOST_STEPS = 2**31 - 1


def rollout(step: Step, *, steps: int | None = None) -> Rollout:
    """Turns a step into `fn(state, xs)`, which steps through `xs` as `lax.scan` does.

    Give the first state to `jfuzz.run` as `params`, and sequences as seeds. A finding's
    `site.iteration[0]` is the step that failed, counted from 0.

    Args:
        step: `step(state, x)` returns the next state, or `(state, output)`.
        steps: How many steps to take. The sequence repeats until then.

    Returns:
        A function that returns the last state, or that and the latest output for each item.
        An element that was NaN or infinite after any step keeps that value in what is returned.

    >>> rollout(lambda total, x: total + x, steps=5)(0, np.array([1, 10])).item()
    23
    """
    if not callable(step):
        raise InputError(f"rollout needs a function step(state, x), not {step!r}.")
    if steps is not None and require_count("steps", steps) > _MOST_STEPS:
        raise InputError(f"steps can be {_MOST_STEPS:,} at most, not {steps:,}.")
    return Rollout(step, steps and int(steps))


class Rollout:
    def __init__(self, step: Step, steps: int | None) -> None:
        self.step, self.steps = step, steps
        self.has_output = False  # Known once it was called.
        inner = getattr(step, "func", step)
        self.__name__ = f"rollout({getattr(inner, '__name__', type(inner).__name__)})"
        self.__module__ = getattr(inner, "__module__", "")

    def __getattr__(self, name: str) -> str:
        """Its name in the step's module, so that an exported test can import it."""
        if name != "__qualname__":
            raise AttributeError(name)
        names = getattr(sys.modules.get(self.__module__), "__dict__", {})
        return next((key for key, value in names.items() if value is self), "rollout")

    def __call__(self, state: PyTree, xs: PyTree) -> PyTree:
        run = Run(self.step, state, xs)
        self.has_output = run.form.has_output
        start = [jnp.zeros_like(a) if is_inexact(a) else None for a in run.first]

        def advance(carry: PyTree, x: PyTree) -> PyTree:
            arrays, output = run.take_step(carry[0], x)
            return (arrays, [*map(_keeping_bad, carry[1], arrays)]), output

        def repeat(carry: PyTree, _: None) -> PyTree:
            inner, row, latest = carry
            inner, output = advance(inner, run.item(row))
            latest = jax.tree.map(lambda rows, new: _written(rows, row, new), latest, output)
            return (inner, run.row_after(row), latest), None

        if self.steps is None:
            (last, kept), outputs = lax.scan(advance, (run.first, start), run.xs)
        else:
            rows = min(run.length, self.steps)
            blank = jax.tree.map(lambda a: jnp.zeros((rows, *a.shape), a.dtype), run.output)
            carry = (run.first, start), np.int32(0), blank
            (last, kept), _, outputs = lax.scan(repeat, carry, length=self.steps)[0]
        return run.returned([a if k is None else k for a, k in zip(last, kept)], outputs)

    def fold(
        self,
        state: PyTree,
        xs: PyTree,
        start: Callable[[PyTree], PyTree],
        update: Callable[[PyTree, PyTree], PyTree],
    ) -> PyTree:
        """Sums up what the steps return with `update(summary, returned)`, in constant memory.

        `start` makes the first summary from zeros in the form that a step returns.
        """
        run = Run(self.step, state, xs)

        def advance(carry: PyTree, _: None) -> PyTree:
            arrays, row, summary = carry
            arrays, output = run.take_step(arrays, run.item(row))
            return (arrays, run.row_after(row), update(summary, run.returned(arrays, output))), None

        blank = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), run.output)
        carry = run.first, np.int32(0), start(run.returned(run.first, blank))
        return lax.scan(advance, carry, length=self.steps or run.length)[0][2]


def _keeping_bad(kept: Array | None, new: Array) -> Array | None:
    return None if kept is None else lax.select(jnp.isfinite(kept), new, kept)


def _written(rows: Array, row: Array, new: Array) -> Array:
    if is_inexact(new):
        new = _keeping_bad(lax.dynamic_index_in_dim(rows, row, keepdims=False), new)
    return lax.dynamic_update_index_in_dim(rows, new, row, 0)


class _Form(NamedTuple):
    """What one trace of the step showed."""

    has_output: bool
    changed: set[int]  # The Python numbers among the state's leaves that it doesn't hand on.


class Run:
    """One call of a rollout. It carries the state's arrays, and leaves its other leaves alone."""

    def __init__(self, step: Step, state: PyTree, xs: PyTree) -> None:
        self.step, self.xs = step, jax.tree.map(jnp.asarray, xs)
        lengths = {a.shape[:1] for a in jax.tree.leaves(self.xs)}
        if len(lengths) != 1 or lengths & {(), (0,)}:
            raise InputError(
                "A rollout's example is a sequence, so its leaves need one leading axis, but "
                f"their shapes are {[a.shape for a in jax.tree.leaves(self.xs)]}. Seeds have the "
                "shape [seeds, steps, ...]; for one input x that repeats, pass x[None, None]."
            )
        ((self.length,),) = lengths
        self.graph, state = _split(state)
        self.leaves, self.structure = jax.tree.flatten(state)
        self.moving = [n for n, leaf in enumerate(self.leaves) if is_array(leaf)]
        self.first = [jnp.asarray(self.leaves[n]) for n in self.moving]
        while not self._has_settled():
            pass

    def _has_settled(self) -> bool:
        """Traces the step. A Python number that it changes becomes an array of the new dtype."""
        self.take_step = jax.jit(lambda arrays, x: self._take_step(arrays, x))
        arrays, self.output = jax.eval_shape(self.take_step, self.first, self.item(0))
        if self.form.changed:
            given = dict(enumerate(self.leaves)) | dict(zip(self.moving, self.first))
            self.moving = sorted({*self.moving, *self.form.changed})
            self.first = [jnp.asarray(given[n]) for n in self.moving]
            return False
        before = self.first
        self.first = [*map(self._as_after_a_step, self.moving, before, arrays)]
        return all(a is b for a, b in zip(self.first, before))

    def _as_after_a_step(self, leaf: int, a: Array, after: jax.ShapeDtypeStruct) -> Array:
        if (a.shape, a.dtype) == (after.shape, after.dtype):
            return a
        if jax.typeof(a).weak_type and not a.shape:
            return jnp.full(after.shape, a, after.dtype)
        path = jax.tree.leaves_with_path(jax.tree.unflatten(self.structure, self.leaves))[leaf][0]
        raise InputError(
            f"The step turns state{jax.tree_util.keystr(path[bool(self.graph) :])} from "
            f"{a.dtype}{list(a.shape)} into {after.dtype}{list(after.shape)}. Give the first "
            "state the shapes and dtypes of the later ones."
        )

    def _take_step(self, arrays: list[Array], x: PyTree) -> tuple[list[Array], PyTree]:
        returned = self.step(self._state(self.leaves, arrays), x)
        has_output = self._leaves_of(returned) is None
        is_pair = isinstance(returned, tuple | list) and len(returned) == 2
        state, output = returned if has_output and is_pair else (returned, None)
        if (leaves := self._leaves_of(state)) is None:
            raise InputError(
                "A rollout's step must return the next state, or (state, output). The state is "
                f"{self.structure}, but it returned {jax.tree.structure(returned)}."
            )
        numbered = enumerate(zip(self.leaves, leaves))
        changed = {n for n, (old, new) in numbered if n not in self.moving and _moves(old, new)}
        self.form = _Form(has_output, changed)
        return [jnp.asarray(leaves[n]) for n in self.moving], jax.tree.map(jnp.asarray, output)

    def _leaves_of(self, state: PyTree) -> list[object] | None:
        leaves, structure = jax.tree.flatten(_split(state)[1])
        return leaves if operator.eq(structure, self.structure) else None

    def _state(self, others: list[object], arrays: list[Array]) -> PyTree:
        leaves = dict(enumerate(others)) | dict(zip(self.moving, arrays))
        state = jax.tree.unflatten(self.structure, leaves.values())
        return state if self.graph is None else sys.modules["flax.nnx"].merge(self.graph, state)[0]

    def returned(self, arrays: list[Array], output: PyTree) -> PyTree:
        """As the step returns it. Leaves that `jit` can't return, such as functions, are None."""
        numbers_only = [leaf if isinstance(leaf, numbers.Number) else None for leaf in self.leaves]
        state = self._state(numbers_only, arrays)  # type: ignore[arg-type]
        return (state, output) if self.form.has_output else state

    def item(self, row: Array) -> PyTree:
        return jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, row, keepdims=False), self.xs)

    def row_after(self, row: Array) -> Array:
        return lax.rem(row + 1, np.int32(self.length))


def _moves(old: object, new: object) -> bool:
    return isinstance(old, numbers.Number) and (is_array(new) or old != new)

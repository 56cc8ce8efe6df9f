"""Turns what callbacks raise into values, so that one lane's error can't end a batch."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from jfuzz._core.types import Array, PyTree, choose
from jfuzz._jaxpr.program import RAISE_IF, Node, Program
from jfuzz._jaxpr.reading.callbacks import CALLBACKS, always_raises
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._jaxpr.running.evaluator import UNLIMITED, Run, Step, evaluate, loops_around


def raisers_of(program: Program) -> list[Node]:
    """Of a program that was traced with `raises`."""
    names = {*CALLBACKS, RAISE_IF.name, "check"}
    return [node for node in program.walk() if node.name in names]


def failed_check(node: Node, args: Sequence[Array]) -> Array:
    """The operands of a check are the leaves of an error, whose flags come first."""
    failed = jnp.bool_(False)
    for flag in args[: node.params["err_tree"].children()[0].num_leaves]:
        failed |= jnp.any(flag)
    return failed


class Silence(NamedTuple):
    """What is recorded of a callback."""

    kept: Array  # Whether it never raised. Plain logic keeps the distance to raising.
    iteration: list[Array]  # In which it raised.


def catching(program: Program, args: Sequence[Array], fuel: Array = UNLIMITED) -> Run:
    """Records a `Silence` for each raiser. After an error no loop runs, and no output counts."""

    def visit(step: Step) -> list[Array]:
        node = step.node
        if node not in quiet:
            return step.run()
        if node.primitive is RAISE_IF:
            results = step.run()
            raised = step.args[0].astype(bool) if node.params["branch"] else step.args[0] < 1
        elif node.name == "check":
            results, raised = [], failed_check(node, step.args)
        elif always_raises(node.name, node.params):
            results, raised = (
                [jnp.zeros(v.aval.shape, v.aval.dtype) for v in node.outputs],
                np.True_,
            )
        else:
            *results, raised = guarded_call(node, step.args)
        raised = jnp.where(step.is_live, raised, False)  # Only the first error is real.
        iteration = choose(raised, step.iteration, step.recorded.iteration)
        step.record(Silence(step.recorded.kept & ~raised, iteration))
        step.halt(raised)
        return results

    loops = loops_around(program)
    quiet = {n: Silence(np.True_, [np.int32(0)] * len(loops[n])) for n in raisers_of(program)}
    return evaluate(program, args, fuel, visit=visit, records=quiet, keeps_lines=True)


def caught(fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`fn(*args)`, for a caller that learns of its errors elsewhere."""
    program, shapes = trace(fn, *args, raises=True)
    out = catching(program, jax.tree.leaves(args)).outputs
    return jax.tree.unflatten(jax.tree.structure(shapes), out)


def guarded_call(node: Node, args: list[Array], unless_stated: str | None = None) -> list[Array]:
    """The callback's results, and whether it raised. It may state no method for `vmap`."""
    shapes = (*(jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in node.outputs), _FLAG)
    ranks = tuple(value.aval.ndim for value in node.inputs)
    guard = functools.partial(_Guarded, node.params["callback"], shapes, ranks)
    if node.name == "io_callback":
        return list(io_callback(guard(), shapes, *args, ordered=node.params["ordered"]))
    if node.name == "debug_callback":
        return list(jax.pure_callback(guard(True), shapes, *args, vmap_method="broadcast_all"))
    method = node.params["vmap_method"] or unless_stated
    return list(jax.pure_callback(guard(), shapes, *args, vmap_method=method))


_FLAG = jax.ShapeDtypeStruct((), np.bool_)


@dataclasses.dataclass(frozen=True)
class _Guarded:
    """A callback that returns a flag in place of raising. Equal ones share their executables."""

    callback: Callable[..., Sequence[Array]]
    shapes: tuple[jax.ShapeDtypeStruct, ...]
    ranks: tuple[int, ...]  # Of one lane's operands.
    is_debug: bool = False  # It takes no batch, and what it prints is dropped.

    def __call__(self, *args: Array) -> tuple[Array, ...]:
        own = [a.ndim - rank for a, rank in zip(args, self.ranks)]
        lanes = np.broadcast_shapes(*(a.shape[:n] for a, n in zip(args, own)))
        if not self.is_debug:
            with contextlib.suppress(Exception):
                return (*self.callback(*args), np.zeros(lanes, bool))
        results = [np.zeros((*lanes, *like.shape), like.dtype) for like in self.shapes]
        if not (lanes or self.is_debug):
            return (*results[:-1], np.True_)
        rows = [np.broadcast_to(a, (*lanes, *a.shape[n:])) for a, n in zip(args, own)]
        with contextlib.redirect_stdout(io.StringIO()):
            for lane in np.ndindex(lanes):
                for result, value in zip(results, self._alone([a[lane] for a in rows])):
                    result[lane] = value
        return tuple(results)

    def _alone(self, args: list[Array]) -> Sequence[Array]:
        try:
            # A callback is given JAX arrays, whose indexing and arithmetic differ from NumPy's.
            return (*self.callback(*map(jax.device_put, args)), False)
        except Exception:
            return (*[0] * (len(self.shapes) - 1), True)

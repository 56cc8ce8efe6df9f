"""Turns what callbacks raise into values, so that one lane's error can't end a batch."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from jfuzz._core.types import Array, PyTree
from jfuzz._jaxpr.callbacks import CALLBACKS, always_raises
from jfuzz._jaxpr.evaluate import UNLIMITED, Evaluator
from jfuzz._jaxpr.program import Node, Program, trace


class Raiser(NamedTuple):
    """A callback, and the loops around it, outermost first."""

    node: Node
    loops: tuple[Node, ...]


def raisers_of(program: Program, loops: tuple[Node, ...] = ()) -> Iterator[Raiser]:
    """Of a program that was traced with `raises`."""
    for node in program.nodes:
        if node.name in CALLBACKS:
            yield Raiser(node, loops)
            if always_raises(node.name, node.params):
                return
        for body in node.bodies:
            yield from raisers_of(body, loops if node.name == "cond" else (*loops, node))


def catching(program: Program, args: Sequence[Array]) -> tuple[list[Array], list[Array]]:
    """The outputs, and for each raiser whether it kept quiet. If one didn't, they are void."""
    catcher = Catcher(program, UNLIMITED)
    return catcher.run(program, args), catcher.notes.quiet


def caught(fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`fn(*args)`, for a caller that learns of its errors elsewhere."""
    program, shapes = trace(fn, *args, raises=True)
    out, _ = catching(program, jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(shapes), out)


class Notes(NamedTuple):
    quiet: list[Array]  # For each raiser. Plain logic keeps the distance to raising.
    first: Array | None = None  # The number of the raiser that ended the execution, or -1.
    iterations: list[Array] | None = None  # For each of `Catcher.loops`, until then.


class Catcher(Evaluator):
    """An error uses up the fuel, since no loop runs after it. Operations keep their lines."""

    notes: Notes

    def __init__(self, program: Program, fuel: Array, locates: bool = False) -> None:
        super().__init__(fuel)
        self.raisers = list(raisers_of(program))
        self.numbers = {raiser.node: n for n, raiser in enumerate(self.raisers)}
        self.loops = list(dict.fromkeys(loop for _, loops in self.raisers for loop in loops))
        self.notes = Notes([np.True_] * len(self.raisers))
        if locates:
            self.notes = Notes(self.notes.quiet, np.int32(-1), [np.int32(0)] * len(self.loops))

    def apply(self, node: Node, args: list[Array]) -> list[Array]:
        with node.origin.as_source():
            if node.name in CALLBACKS:
                return self._call(node, args)
            fatal = [_fatal_in(body) for body in node.bodies] if node.name == "cond" else []
            if len(fatal) == 2 and fatal.count(None) == 1:
                sound = fatal.index(None)
                self._note(fatal[1 - sound], args[0] < 1 if sound else args[0].astype(bool))
            else:
                self._count(node, lambda count: np.int32(0))
                return super().apply(node, args)
        return self.run(node.bodies[sound], args[1:])

    def inside(self, body: Program, args: Sequence[Array], fuel: Array, notes: Notes) -> PyTree:
        out, fuel, notes = super().inside(body, args, fuel, notes)
        ended = [loop for loop in self.loops if loop.bodies[-1] is body]
        return out, fuel, self._counted(notes, ended, lambda count: count + 1)

    def _count(self, loop: Node, change: Callable[[Array], Array]) -> None:
        if loop.bodies:
            self.notes = self._counted(self.notes, [loop], change)

    def _counted(self, notes: Notes, loops: list[Node], change: Callable[..., Array]) -> Notes:
        if notes.first is None or notes.iterations is None:
            return notes
        counts = [
            jnp.where(notes.first < 0, change(count), count) if loop in loops else count
            for loop, count in zip(self.loops, notes.iterations)
        ]
        return notes._replace(iterations=counts)

    def _call(self, node: Node, args: list[Array]) -> list[Array]:
        if node not in self.numbers or always_raises(node.name, node.params):
            results = [jnp.zeros(v.aval.shape, v.aval.dtype) for v in node.outputs]
            raised = np.True_
        else:
            *results, raised = _guarded_call(node, args)
        self._note(node, raised)
        return results

    def _note(self, node: Node | None, raised: Array) -> None:
        if node not in self.numbers:
            return
        here, (quiet, first, iterations) = self.numbers[node], self.notes
        raised = jnp.where(self.fuel > 0, raised, False)  # Only the first error is real.
        quiet = [held & ~raised if n == here else held for n, held in enumerate(quiet)]
        if first is not None:
            first = jnp.where(raised, np.int32(here), first)
        self.notes, self.fuel = Notes(quiet, first, iterations), jnp.where(raised, 0, self.fuel)


def _fatal_in(body: Program) -> Node | None:
    return next((node for node in body.nodes if always_raises(node.name, node.params)), None)


def _guarded_call(node: Node, args: list[Array]) -> list[Array]:
    """The callback's results, and whether it raised."""
    shapes = (*(jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in node.outputs), _FLAG)
    ranks = tuple(value.aval.ndim for value in node.inputs)
    guard = functools.partial(_Guarded, node.params["callback"], shapes, ranks)
    if node.name == "io_callback":
        return list(io_callback(guard(), shapes, *args, ordered=node.params["ordered"]))
    if node.name == "debug_callback":
        return list(jax.pure_callback(guard(True), shapes, *args, vmap_method="broadcast_all"))
    return list(jax.pure_callback(guard(), shapes, *args, vmap_method=node.params["vmap_method"]))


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

"""A confirmed failure, as the code that locates it sees it."""

from __future__ import annotations

import collections
import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core import compiling
from jfuzz._core.clock import compiling_time
from jfuzz._core.trees import plain_key
from jfuzz._core.types import Array, Frame, Operation, PyTree, Site, is_inexact
from jfuzz._core.values import leaf_names, widen, widened
from jfuzz._frontends.rollouts import Rollout
from jfuzz._frontends.target import Target
from jfuzz._jaxpr.program import Node, Program
from jfuzz._jaxpr.reading.annotating import annotated
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._jaxpr.running import float64
from jfuzz._jaxpr.running.precision import evaluate_in
from jfuzz._jaxpr.running.tape import Recorder, Tape, is_large

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """`x` fails with the params `arrays`.

    Attributes:
        output, observed, batch: As in the failing `Trial`.
        find_passing: Gives an input that passes, which is the seed; or None if that fails too.
        kept: What `cached` has made. All cases of one function and shape share it.
    """

    target: Target
    arrays: list[Array]
    x: PyTree
    output: PyTree = None
    observed: PyTree = None
    batch: int = 0
    find_passing: Callable[[], PyTree] = lambda: None
    kept: dict[Hashable, object] = dataclasses.field(default_factory=dict)

    @property
    def args(self) -> list[Array]:
        """The inputs of a program of `(arrays, x)`."""
        return jax.tree.leaves((self.arrays, self.x))

    @property
    def varies(self) -> list[bool]:
        return [n >= len(self.arrays) for n in range(len(self.args))]

    @functools.cached_property
    def passing(self) -> Case | None:
        x = self.find_passing()
        return None if x is None else Case(self.target, self.arrays, x, kept=self.kept)

    @property
    def only_here(self) -> str:
        return "on this input, but not on its seed" if self.passing else "on this input"

    def cached(self, make: Callable[..., T], *options: Hashable) -> T:
        """`make(self, *options)`, which must depend on nothing but the function and the shapes."""
        if (key := (make, *options)) not in self.kept:
            with compiling_time():
                self.kept[key] = make(self, *options)
        return self.kept[key]  # type: ignore[return-value]

    def program(self, fn: Callable[..., PyTree] | None = None, opens: bool = False) -> Program:
        """Of the function, or of another `fn(arrays, x)`, with each operation at its own line."""
        return self.cached(_program, fn, opens)

    @property
    def with_writes(self) -> Program:
        """The opened program, with what it writes into NNX objects among its outputs."""
        return self.program(self.target.with_writes if self.target.may_write else None, opens=True)

    def recorder(self, fused: bool) -> Recorder:
        return self.cached(_recorder, fused)

    def record(self, program: Program, fused: bool = False) -> Tape:
        return self.recorder(fused).record(program, self.args, self.varies)

    def nearby(self, attempt: int) -> list[Array]:
        """`args`, with each float of the example a few last bits nearer to 0."""
        rng = np.random.default_rng(attempt)

        def nudged(a: Array) -> Array:
            places = rng.integers(0, 4 << attempt // 2, a.shape)
            return (np.asarray(a) * (1 - places * float(jnp.finfo(a.dtype).eps))).astype(a.dtype)

        return [*self.arrays, *(nudged(a) if is_inexact(a) else a for a in jax.tree.leaves(self.x))]


def _program(case: Case, fn: Callable[..., PyTree] | None, opens: bool) -> Program:
    call = fn or case.target
    with annotated(), float64.opened():
        return trace(lambda *a: call(*a), case.arrays, case.x, merge=False, opens=opens)[0]


def _recorder(case: Case, fused: bool) -> Recorder:
    return Recorder(fused)


class Element(NamedTuple):
    """One element of the output."""

    leaf: int
    place: int  # In the flattened leaf.

    def of(self, leaves: Sequence[Array]) -> complex:
        return complex(np.ravel(leaves[self.leaf])[self.place])

    @classmethod
    def largest(cls, leaves: Sequence[np.ndarray]) -> Element:
        leaf = int(np.argmax([a.max(initial=-1) for a in leaves]))
        return cls(leaf, int(leaves[leaf].argmax()))


def site_of(node: Node, cause: str, remedy: str, primitive: str = "", **fields: PyTree) -> Site:
    """A site whose cause is a sentence."""
    site = node.origin.site(primitive or node.name)
    step = Operation(site.primitive, site.file, site.line, False, (), cause)
    return dataclasses.replace(site, chain=(step,), remedy=remedy, **fields)


def array_names(target: Target, arrays: list[Array]) -> list[str]:
    """One for each of `arrays`, as an expression in `params`."""
    if target.structure is None:
        return []
    numbered = target.structure.unflatten(range(len(target.static_leaves)))
    if target.graph is None:
        names = leaf_names(numbered, "params")
    else:
        params = target.params(arrays)
        # The state's paths begin with a wrapper of jfuzz's, and end inside a variable.
        paths = (path for path, _ in jax.tree.leaves_with_path(numbered))
        names = [_in_graph(params, [*map(plain_key, path[1:])]) for path in paths]
    return [name for name, static in zip(names, target.static_leaves) if static is None]


def _in_graph(node: PyTree, keys: list[str | int]) -> str:
    name = "params"
    for key in keys:
        if hasattr(node, "get_metadata"):  # An NNX variable.
            break
        if isinstance(key, int) or isinstance(node, Mapping):
            is_field = hasattr(node, "_fields")
            name += f".{node._fields[key]}" if is_field else f"[{key!r}]"
            node = node[key] if hasattr(node, "__getitem__") else None
        else:
            name, node = f"{name}.{key}", getattr(node, key, None)
    return name


def is_train_step(program: Program) -> bool:
    """Whether it takes a gradient itself, and returns that or the weights that it updates.

    Nobody differentiates such a function again, and Adam's square root would fail if they did.
    """
    shapes = {v.aval.shape for v in program.inputs if is_inexact(v.aval) and v.aval.ndim}
    returns_alike = any(is_inexact(v.aval) and v.aval.shape in shapes for v in program.outputs)
    return returns_alike and any(node.origin.transposed for node in program.walk())


class Exact:
    """Runs a program in float64."""

    def __init__(self, case: Case, program: Program) -> None:
        options = compiling.BRISK if is_large(program) else compiling.HASTY
        self._run = compiling.jit(functools.partial(evaluate_in, np.float64, program), options)
        self._arrays = len(case.arrays)
        self._latest: collections.deque[tuple[list[Array], list[np.ndarray]]] = collections.deque(
            maxlen=4
        )

    def __call__(self, args: list[Array]) -> list[np.ndarray]:
        for known, outputs in self._latest:
            if all(map(operator.is_, known, args)):
                return outputs
        example = map(wide_if_inexact, args[self._arrays :])
        with float64.in_float64():
            self._latest.append((args, widened(self._run([*args[: self._arrays], *example]))))
        return self._latest[-1][1]


def wide_if_inexact(a: Array) -> Array:
    return widen(np.asarray(a)) if is_inexact(a) else a


def called_as_target(case: Case, fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Another function of the user's, such as a reference, as `fn(arrays, x)`."""
    target = case.target.with_fn(fn)
    return lambda arrays, x: target(arrays, x)


def step_site(rollout: Callable[..., PyTree], step: int) -> Site:
    """The step function of a rollout, where no one operation is at fault."""
    assert isinstance(rollout, Rollout)
    code = getattr(inspect.unwrap(getattr(rollout.step, "func", rollout.step)), "__code__", None)
    file, line = (code.co_filename, code.co_firstlineno) if code else ("<unknown>", 0)
    return Site("step", file, line, source=Frame.at(file, line).source, iteration=(step,))

"""Leaves that are computed from the others, such as a mask from its tokens."""

from __future__ import annotations

import dataclasses
import graphlib
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.types import Array, InputError, PyTree, is_inexact, is_key
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz.domains._base import Chart, Domain, Leaf, is_leaf, leaves_of
from jfuzz.domains._resolving import charts_of


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Derived(Domain):
    fn: Callable[[PyTree], PyTree]

    def charts(self, like: PyTree) -> list[Chart]:
        return [DerivedChart(leaf, self.fn, like) for leaf in leaves_of(like)]

    def __repr__(self) -> str:
        return f"derived({getattr(self.fn, '__name__', type(self.fn).__name__)})"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Scope(Domain):
    """`domain`, whose derived leaves see this part of the example as the whole."""

    domain: PyTree

    def charts(self, like: PyTree) -> list[Chart]:
        charts = charts_of(self.domain, like)
        for chart in charts:
            if isinstance(chart, DerivedChart) and not chart.sources:
                chart.bind(like)
        return charts

    def __repr__(self) -> str:
        return repr(self.domain)


class DerivedChart(Chart):
    """It has no code. `fn` gives `part`, which is the leaf or a subtree that holds it."""

    is_maskable = False

    def __init__(self, leaf: Leaf, fn: Callable[[PyTree], PyTree], part: PyTree) -> None:
        self.leaf, self.fn, self.part = leaf, fn, part
        self.sources: list[Leaf] = []  # Those that `fn` is given.
        self.reads: list[str] = []  # The names of those that it needs.

    @property
    def varies(self) -> bool:
        return True

    def bind(self, example: PyTree) -> None:
        self.sources = leaves_of(example)
        self.structure: PyTree = jax.tree.structure(example, is_leaf=is_leaf)
        shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in self.sources]
        try:
            program, given = trace(self.fn, jax.tree.unflatten(self.structure, shapes))
        except Exception as error:
            raise InputError(
                f"The function of derived() for {self.leaf.name} raised {type(error).__name__}: "
                f"{str(error).strip().partition(chr(10))[0]}\nIt takes one whole example, and runs "
                "under jax.jit."
            ) from error
        wanted, got = (
            jax.tree.map(lambda a: list(a.shape), x, is_leaf=is_leaf) for x in (self.part, given)
        )
        if wanted != got:
            raise InputError(f"derived() must give {self.leaf.name} the shape {wanted}, not {got}.")
        self.number = [leaf.name for leaf in leaves_of(self.part)].index(self.leaf.name)
        program = program.keeping([program.outputs[self.number]])
        read = {*program.outputs, *(value for node in program.nodes for value in node.inputs)}
        self.reads = [leaf.name for leaf, v in zip(self.sources, program.inputs) if v in read]

    def value(self, known: dict[str, Array]) -> Array:
        example = self.structure.unflatten([known[leaf.name] for leaf in self.sources])
        value = jax.tree.leaves(self.fn(example))[self.number]
        return value if is_key(value) else jnp.asarray(value).astype(self.leaf.dtype)

    def check_against(self, seeds: Array, computed: Array) -> None:
        seeds, computed = (
            np.asarray(jax.random.key_data(a) if is_key(a) else a) for a in (seeds, computed)
        )
        same = seeds == computed
        if is_inexact(seeds):  # The seeds may have been computed in another precision.
            share = max(1e-4, 4 * float(jnp.finfo(seeds.dtype).eps))
            size = np.abs(computed, where=np.isfinite(computed), out=np.zeros(seeds.shape))
            same |= np.abs(seeds - computed) <= share * size.max(initial=0)
        if not same.all():
            at = tuple(np.argwhere(~same)[0].tolist())
            raise InputError(
                f"Seed {at[0]} is outside the domain: {self.leaf.name}{list(at[1:]) or ''} is "
                f"{seeds[at]}, but derived() gives {computed[at]}. Compute that leaf of the seeds "
                "with the same function."
            )


def in_order(charts: Sequence[Chart]) -> list[DerivedChart]:
    """The derived ones, each after those that it reads."""
    named = {chart.leaf.name: chart for chart in charts if isinstance(chart, DerivedChart)}
    sorter = graphlib.TopologicalSorter({name: chart.reads for name, chart in named.items()})
    try:
        return [named[name] for name in sorter.static_order() if name in named]
    except graphlib.CycleError as error:
        raise InputError(
            f"A derived leaf reads itself: {' -> '.join(error.args[1])}. Use the others only."
        ) from error


def derived(fn: Callable[[PyTree], PyTree]) -> Domain:
    """A leaf that is computed from the others. `fn` takes the whole example, and is traced by JAX.

    Its result is cast to the dtype that the leaf has in the seeds.

    >>> from jfuzz.domains import tokens
    >>> domain = {"ids": tokens(100, pad=0), "mask": derived(lambda x: x["ids"] != 0)}
    """
    if not callable(fn):
        raise InputError(f"derived needs a function of the whole example, not {fn!r}.")
    return Derived(fn)

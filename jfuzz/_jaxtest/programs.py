"""Generated programs as plain data, their Python source, and ways to call them."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jfuzz._core.types import Array, PyTree

# Larger inputs repeat a pattern of this length, so that any input fits in a short script.
# A prime, so that rows and columns don't repeat with it.
LONGEST_PATTERN = 29
SMALL, LARGE = (3, 4), (33, 128)
LANES = 4
Arrays = list[np.ndarray]


@dataclasses.dataclass(frozen=True)
class Variable:
    name: str
    dtype: str
    shape: str  # One character for each axis: "M", "N" or a digit.

    @property
    def type(self) -> tuple[str, str]:
        return self.dtype, self.shape


@dataclasses.dataclass(frozen=True)
class Statement:
    """`result = template.format(*args)`. Bodies are the functions that control flow calls."""

    result: Variable
    operation: str
    template: str
    args: tuple[Variable, ...]
    bodies: tuple[Block, ...] = ()

    def reads(self) -> set[Variable]:
        return {*self.args}.union(*(body.free() for body in self.bodies))


@dataclasses.dataclass(frozen=True)
class Block:
    """A function. It may read variables of the blocks around it."""

    name: str
    inputs: tuple[Variable, ...]
    statements: tuple[Statement, ...]
    outputs: tuple[Variable, ...]

    def free(self) -> set[Variable]:
        read = {*self.outputs}.union(*(statement.reads() for statement in self.statements))
        return read - {*self.inputs, *(statement.result for statement in self.statements)}

    def walk(self) -> Iterator[Statement]:
        for statement in self.statements:
            for body in statement.bodies:
                yield from body.walk()
            yield statement

    def operations(self) -> list[str]:
        return [statement.operation for statement in self.walk()]

    def source(self, watched: bool = False) -> str:
        results = ", ".join(v.name for v in self.outputs)
        return "\n".join(self._lines(watched, f"[{results}]"))

    def _lines(self, watched: bool, returned: str) -> Iterator[str]:
        yield f"def {self.name}({', '.join(v.name for v in self.inputs)}):"
        for statement in self.statements:
            for body in statement.bodies:
                yield from (f"    {line}" for line in body._lines(watched, body.outputs[0].name))
            name = statement.result.name
            value = statement.template.format(*(v.name for v in statement.args))
            yield f"    {name} = " + (f"watch({name!r}, {value})" if watched else value)
        yield f"    return {returned}"


@dataclasses.dataclass(frozen=True)
class Case:
    """A program with what it is run on."""

    program: Block
    sizes: tuple[int, int]  # M and N.
    axes: dict[str, int | None]  # The axis on which `vmap` maps each input.
    key: int
    patterns: dict[str, np.ndarray]  # [LANES, length] for each input; empty until they are found.

    def shape(self, variable: Variable) -> tuple[int, ...]:
        sizes = dict(zip("MN", self.sizes))
        return tuple(sizes[axis] if axis in sizes else int(axis) for axis in variable.shape)

    def pattern_length(self, variable: Variable) -> int:
        return min(math.prod(self.shape(variable)), LONGEST_PATTERN)

    def example(self, lane: int) -> list[np.ndarray]:
        return [np.resize(self.patterns[v.name][lane], self.shape(v)) for v in self.program.inputs]

    def in_axes(self) -> tuple[int | None, ...]:
        return tuple(self.axes[v.name] for v in self.program.inputs)

    def function(
        self, watch: Callable[[str, Array], Array] | None = None, in_float64: bool = False
    ) -> Callable[..., list[Array]]:
        """The program. `watch(name, value)` is handed each statement's value, and returns it."""
        names: dict[str, PyTree] = {"jax": jax, "jnp": jnp, "lax": jax.lax, "watch": watch}
        names["M"], names["N"] = self.sizes
        source = self.program.source(watched=watch is not None)
        exec(re.sub(r"b?float\d+", "float64", source) if in_float64 else source, names)
        return names[self.program.name]


def is_float(dtype: DTypeLike) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


@dataclasses.dataclass(frozen=True)
class Mismatch:
    lane: int
    got: float
    want: float
    tolerance: float
    output: int = 0
    index: tuple[int, ...] = ()
    tangents: Sequence[np.ndarray] = ()  # For derivatives, which are compared as ct · J · t.
    cotangents: Sequence[np.ndarray] = ()


def call(fn: Callable[..., PyTree], args: Sequence[Array], backend: str) -> Arrays:
    results = fn(*jax.device_put(args, jax.devices(backend)[0]))
    return [np.asarray(y) for y in jax.tree.leaves(results)]


def op_by_op(fn: Callable[..., PyTree], example: Arrays) -> Arrays:
    with jax.disable_jit():
        return [np.asarray(y) for y in fn(*map(jax.device_put, example))]

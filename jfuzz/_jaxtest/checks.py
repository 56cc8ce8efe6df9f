"""The comparisons. Each runs one program in two ways that must agree."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jfuzz._jaxpr.program import Program, trace
from jfuzz._jaxtest import rounding
from jfuzz._jaxtest.derivatives import Derivatives
from jfuzz._jaxtest.executing import Arrays, Mismatch, call, op_by_op
from jfuzz._jaxtest.operations import WITHOUT_REVERSE_MODE
from jfuzz._jaxtest.programs import LANES, Case, is_float

COMPARES = {
    "numpy": ("op by op", "NumPy"),
    "jit": ("jit", "op by op"),
    "backend": ("this back end", "the CPU"),
    "vmap": ("vmap", "a loop"),
    "derivative": ("reverse mode", "forward mode"),
    "slope": ("forward mode", "finite differences"),
}


def plan(case: Case, backends: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The (check, back end) pairs that apply. The first back end is the CPU."""
    program = case.program
    differentiable = WITHOUT_REVERSE_MODE.isdisjoint(program.operations()) and all(
        any(is_float(v.dtype) for v in side) for side in (program.inputs, program.outputs)
    )
    for number, backend in enumerate(backends):
        names = ["backend", "vmap"] if number else ["numpy", "jit", "vmap"]
        if differentiable:
            names += ["derivative"] if number else ["derivative", "slope"]
        yield from ((name, backend) for name in names)


class Checker:
    """Runs checks on one case, and compiles nothing twice."""

    def __init__(self, case: Case) -> None:
        self.case, self.fn = case, case.function()
        self.examples = [case.example(lane) for lane in range(LANES)]
        self.jitted = jax.jit(self.fn)

    @functools.cached_property
    def traced(self) -> Program:
        return trace(self.fn, *self.examples[0], merge=False)[0]

    @functools.cached_property
    def eager(self) -> list[Arrays]:
        return [op_by_op(self.fn, example) for example in self.examples]

    @functools.cached_property
    def derivatives(self) -> Derivatives:
        return Derivatives(self.case)

    def check(self, name: str, backend: str) -> Mismatch | None:
        match name:
            case "numpy":
                exact = [rounding.in_numpy(self.traced, example) for example in self.examples]
                return self._compare(self.eager, exact)
            case "jit":
                return self._compare(self._loop(backend), self.eager)
            case "backend":
                return self._compare(self._loop(backend), self._loop("cpu"))
            case "vmap":
                return self._compare(self._vmapped(backend), self._loop(backend))
            case "derivative":
                return self.derivatives.compare_modes(backend)
        return self.derivatives.compare_slopes()

    def _loop(self, backend: str) -> list[Arrays]:
        return [call(self.jitted, example, backend) for example in self.examples]

    def _vmapped(self, backend: str) -> list[Arrays]:
        axes = self.case.in_axes()
        columns = zip(zip(*self.examples), axes)
        batch = [xs[0] if axis is None else np.stack(xs, axis) for xs, axis in columns]
        results = call(jax.jit(jax.vmap(self.fn, axes)), batch, backend)
        return [[np.asarray(y[lane]) for y in results] for lane in range(LANES)]

    def _compare(self, got: list[Arrays], want: list[Arrays]) -> Mismatch | None:
        for lane, example in enumerate(self.examples):
            for output, (a, b) in enumerate(zip(got[lane], want[lane], strict=True)):
                if (a.dtype, a.shape) != (b.dtype, b.shape):
                    raise TypeError(f"Got {a.dtype}{[*a.shape]} for {b.dtype}{[*b.shape]}.")
                if np.array_equal(a, b):
                    continue
                needed = self.traced.keeping([self.traced.outputs[output]])
                if found := rounding.unexplained(a, b, functools.partial(_sample, needed, example)):
                    index, tolerance = found
                    return Mismatch(
                        lane, a[index].item(), b[index].item(), tolerance, output, index
                    )
        return None


def _sample(program: Program, example: Arrays, rng: np.random.Generator) -> np.ndarray:
    return rounding.shaken(program, example, rng, recomputes=True)[0]

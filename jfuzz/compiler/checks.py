"""The comparisons. Each runs one program in two ways that must agree."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jfuzz.compiler import rounding
from jfuzz.compiler.inputs import op_by_op
from jfuzz.compiler.operations import WITHOUT_REVERSE_MODE
from jfuzz.compiler.programs import LANES, Case, is_float
from jfuzz.tracing.program import Program, trace

Arrays = list[np.ndarray]
COMPARES = {
    "numpy": ("op by op", "NumPy"),
    "jit": ("jit", "op by op"),
    "backend": ("this back end", "the CPU"),
    "vmap": ("vmap", "a loop"),
    "derivative": ("reverse mode", "forward mode"),
}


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


def plan(case: Case, backends: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The (check, back end) pairs that apply. The first back end is the CPU."""
    program = case.program
    differentiable = WITHOUT_REVERSE_MODE.isdisjoint(program.operations()) and all(
        any(is_float(v.dtype) for v in side) for side in (program.inputs, program.outputs)
    )
    for number, backend in enumerate(backends):
        first = ["backend"] if number else ["numpy", "jit"]
        for check in [*first, "vmap", *(["derivative"] if differentiable else [])]:
            yield check, backend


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
        return self._derivatives(backend)

    def _loop(self, backend: str) -> list[Arrays]:
        return [_call(self.jitted, example, backend) for example in self.examples]

    def _vmapped(self, backend: str) -> list[Arrays]:
        axes = self.case.in_axes()
        columns = zip(zip(*self.examples), axes)
        batch = [xs[0] if axis is None else np.stack(xs, axis) for xs, axis in columns]
        results = _call(jax.jit(jax.vmap(self.fn, axes)), batch, backend)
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
                        lane, *(y[index].item() for y in (a, b)), tolerance, output, index
                    )
        return None

    def _derivatives(self, backend: str) -> Mismatch | None:
        both = functools.partial(_both_modes, self.fn)
        compiled = jax.jit(both)
        traced = functools.cache(lambda: trace(both, *args, merge=False)[0])
        rng = np.random.default_rng([self.case.key, 2])
        for lane, example in enumerate(self.examples):
            # A single element shows an error that the sum over all of them would drown.
            for one_input, one_output in (False, False), (True, False), (False, True):
                tangents = _direction(rng, example, one_input)
                cotangents = _direction(rng, self.eager[lane], one_output)
                args = [example, tangents, cotangents]
                results = _call(compiled, args, backend)
                forward, reverse = _contract(args, results)
                if not np.isfinite([forward, reverse]).all():
                    continue  # 0 * inf arises in one mode and not the other, as JAX documents.
                sample = functools.partial(_sample_gap, traced, args)
                if found := rounding.unexplained(
                    np.asarray(reverse - forward), np.zeros(()), sample
                ):
                    return Mismatch(lane, reverse, forward, found[1], 0, (), tangents, cotangents)
        return None


def _call(fn: Callable[..., Any], args: Sequence[Any], backend: str) -> Arrays:
    results = fn(*jax.device_put(args, jax.devices(backend)[0]))
    return [np.asarray(y) for y in jax.tree.leaves(results)]


def _sample(program: Program, example: Arrays, rng: np.random.Generator) -> np.ndarray:
    return rounding.shaken(program, example, rng)[0]


def _both_modes(fn: Callable[..., Any], example: Any, tangents: Any, cotangents: Any) -> Any:
    def of_floats(*floats: Any) -> list[Any]:
        rest = iter(floats)
        return _floats(fn(*(next(rest) if is_float(x.dtype) else x for x in example)))

    floats = _floats(example)
    return jax.jvp(of_floats, floats, tangents)[1], jax.vjp(of_floats, *floats)[1](cotangents)


def _floats(arrays: Sequence[Any]) -> list[Any]:
    return [x for x in arrays if is_float(x.dtype)]


def _direction(rng: np.random.Generator, like: Arrays, single: bool) -> Arrays:
    """Powers of two, which round nothing; or a single 1 among zeros."""
    like = _floats(like)
    if not single:
        patterns = [rng.choice([-1, -0.5, 0.5, 1], 7) for _ in like]
        return [np.resize(pattern, x.shape).astype(x.dtype) for pattern, x in zip(patterns, like)]
    zeros = [np.zeros_like(x) for x in like]
    chosen = zeros[rng.integers(len(zeros))]
    chosen.flat[rng.integers(chosen.size)] = 1
    return zeros


def _contract(args: list[Arrays], results: Arrays) -> tuple[float, float]:
    """ct · (J t) and (ct J) · t."""
    _, tangents, cotangents = args
    with np.errstate(all="ignore"):
        pairs = zip([*cotangents, *tangents], results, strict=True)
        sums = [float(np.vdot(a.astype(float), b.astype(float))) for a, b in pairs]
    return sum(sums[: len(cotangents)]), sum(sums[len(cotangents) :])


def _sample_gap(
    traced: Callable[[], Program], args: list[Arrays], rng: np.random.Generator
) -> np.ndarray:
    results = rounding.shaken(traced(), jax.tree.leaves(args), rng)
    forward, reverse = _contract(args, results)
    # `_contract` rounds too, even where the program only moves numbers.
    with np.errstate(all="ignore"):
        own_error = 1e-15 * sum(np.abs(y.astype(float)).sum() for y in results)
    return np.asarray(reverse - forward + own_error * rng.uniform(-1, 1))

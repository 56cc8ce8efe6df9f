"""The comparisons. Each runs one program in two ways that must agree."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from jfuzz._core.types import Array, PyTree
from jfuzz._jaxpr.program import Program
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._jaxtest import rounding
from jfuzz._jaxtest.operations import WITHOUT_REVERSE_MODE
from jfuzz._jaxtest.programs import LANES, Arrays, Case, Mismatch, call, is_float, op_by_op

COMPARES = {
    "numpy": ("op by op", "NumPy"),
    "jit": ("jit", "op by op"),
    "backend": ("this back end", "the CPU"),
    "vmap": ("vmap", "a loop"),
    "derivative": ("reverse mode", "forward mode"),
    "slope": ("forward mode", "finite differences"),
}
Probe = tuple[Arrays, Arrays, Arrays]  # An example, tangents and cotangents.
_STEP = 1e-6
_SLOPES_AGREE = 1e-4  # As a relative difference. Finite differences can't resolve much less.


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


class Derivatives:
    """Compares ct · J · t, for the Jacobian J of a program, as three methods compute it.

    JAX gets reverse mode by transposing forward mode. So the two modes differ where a transpose
    rule or the compiler is wrong, and only finite differences show a wrong rule for forward mode.
    """

    def __init__(self, case: Case) -> None:
        self.case = case
        self.both_modes = functools.partial(_both_modes, case.function())
        self.compiled = jax.jit(self.both_modes)

    def compare_modes(self, backend: str) -> Mismatch | None:
        # A single element shows an error that the sum over all of them would drown.
        for lane, probe in self._probes([(False, False), (True, False), (False, True)]):
            forward, reverse = _contract(probe, call(self.compiled, probe, backend))
            if not np.isfinite([forward, reverse]).all():
                continue  # 0 * inf arises in one mode and not in the other, as JAX documents.
            sample = functools.partial(self._gap_between_modes, probe)
            if found := rounding.unexplained(np.asarray(reverse - forward), np.zeros(()), sample):
                return Mismatch(lane, reverse, forward, found[1], 0, (), *probe[1:])
        return None

    def compare_slopes(self) -> Mismatch | None:
        for lane, probe in self._probes([(False, False)]):
            forward, _ = _contract(probe, call(self.compiled, probe, "cpu"))
            before, here, after = (self._height(probe, step) for step in (-_STEP, 0, _STEP))
            slope, kink = (after - before) / (2 * _STEP), abs(after - 2 * here + before) / _STEP
            resolution = _SLOPES_AGREE * abs(slope) + 10 * kink
            gap = forward - slope
            if not np.isfinite(gap) or abs(gap) <= resolution:
                continue
            # A wrong rule is wrong in any precision. Otherwise rounding took another branch.
            wide = [[*map(rounding.widen, part)] for part in probe]
            results = rounding.in_numpy(self._both_in_float64, jax.tree.leaves(wide))
            if abs(_contract(probe, results)[0] - slope) <= resolution:
                continue
            sample = functools.partial(self._gap_to_slope, probe)
            if found := rounding.unexplained(np.asarray(gap), np.zeros(()), sample):
                return Mismatch(lane, forward, slope, max(found[1], resolution), 0, (), *probe[1:])
        return None

    def _probes(self, kinds: list[tuple[bool, bool]]) -> Iterator[tuple[int, Probe]]:
        rng = np.random.default_rng([self.case.key, 2])
        outputs = [np.zeros(self.case.shape(v), v.dtype) for v in self.case.program.outputs]
        for lane in range(LANES):
            example = self.case.example(lane)
            for one_input, one_output in kinds:
                tangents = _direction(rng, _floats(example), one_input)
                yield lane, (example, tangents, _direction(rng, _floats(outputs), one_output))

    @functools.cached_property
    def _traced(self) -> Program:
        _, probe = next(self._probes([(False, False)]))
        return trace(self.both_modes, *probe, merge=False)[0]

    @functools.cached_property
    def _traced_in_float64(self) -> Program:
        example = map(rounding.widen, self.case.example(0))
        return trace(self.case.function(in_float64=True), *example, merge=False)[0]

    @functools.cached_property
    def _both_in_float64(self) -> Program:
        _, probe = next(self._probes([(False, False)]))
        both_modes = functools.partial(_both_modes, self.case.function(in_float64=True))
        return trace(both_modes, *jax.tree.map(rounding.widen, probe), merge=False)[0]

    def _height(self, probe: Probe, step: float, rng: np.random.Generator | None = None) -> float:
        """ct · program(x + step * t), in float64."""
        example, tangents, cotangents = ([*map(rounding.widen, part)] for part in probe)
        moved = _with_floats(example, [x + step * t for x, t in zip(_floats(example), tangents)])
        program = self._traced_in_float64
        results = rounding.shaken(program, moved, rng) if rng else rounding.in_numpy(program, moved)
        return _dot(cotangents, _floats(results))

    def _gap_between_modes(self, probe: Probe, rng: np.random.Generator) -> np.ndarray:
        results = rounding.shaken(self._traced, jax.tree.leaves(probe), rng)
        forward, reverse = _contract(probe, results)
        # `_contract` rounds too, even where the program only moves numbers.
        own_error = 1e-15 * _dot([np.sign(y) for y in results], results)
        return np.asarray(reverse - forward + own_error * rng.uniform(-1, 1))

    def _gap_to_slope(self, probe: Probe, rng: np.random.Generator) -> np.ndarray:
        """It scatters with rounding, with the step, and at a kink with the side and the point."""
        example, tangents, cotangents = probe
        point = rounding.nudged(example, rng) if rng.random() < 0.5 else example
        results = rounding.shaken(self._traced, [*point, *tangents, *cotangents], rng)
        step = _STEP * rng.choice([-1, 1]) * 10 ** rng.uniform(-2, 0.3)
        slope = (self._height(probe, step, rng) - self._height(probe, 0, rng)) / step
        return np.asarray(_contract(probe, results)[0] - slope)


def _both_modes(
    fn: Callable[..., PyTree], example: Arrays, tangents: Arrays, cotangents: Arrays
) -> PyTree:
    def of_floats(*floats: Array) -> list[Array]:
        return _floats(fn(*_with_floats(example, floats)))

    floats = _floats(example)
    return jax.jvp(of_floats, floats, tangents)[1], jax.vjp(of_floats, *floats)[1](cotangents)


def _floats(arrays: Sequence[Array]) -> list[Array]:
    return [x for x in arrays if is_float(x.dtype)]


def _with_floats(arrays: Sequence[Array], floats: Sequence[Array]) -> list[Array]:
    rest = iter(floats)
    return [next(rest) if is_float(x.dtype) else x for x in arrays]


def _direction(rng: np.random.Generator, like: Arrays, single: bool) -> Arrays:
    """Powers of two, which round nothing; or a single 1 among zeros."""
    if not single:
        patterns = [rng.choice([-1, -0.5, 0.5, 1], 7) for _ in like]
        return [np.resize(pattern, x.shape).astype(x.dtype) for pattern, x in zip(patterns, like)]
    zeros = [np.zeros_like(x) for x in like]
    chosen = zeros[rng.integers(len(zeros))]
    chosen.flat[rng.integers(chosen.size)] = 1
    return zeros


def _contract(probe: Probe, results: Arrays) -> tuple[float, float]:
    """ct · (J t) and (ct J) · t."""
    _, tangents, cotangents = probe
    return _dot(cotangents, results[: len(cotangents)]), _dot(results[len(cotangents) :], tangents)


def _dot(left: Arrays, right: Arrays) -> float:
    with np.errstate(all="ignore"):
        pairs = zip(left, right, strict=True)
        return sum(float(np.vdot(a.astype(float), b.astype(float))) for a, b in pairs)

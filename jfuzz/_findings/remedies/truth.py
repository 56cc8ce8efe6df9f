"""The true result of a program, with far more range and digits than float64 has.

Small arrays hold mpmath's numbers. Large ones, loops and rare operations run in float64, and a
result says if either arithmetic came near its end.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import mpmath
import numpy as np

from jfuzz._core import compiling
from jfuzz._core.types import Array, is_float, is_inexact
from jfuzz._jaxpr import internals
from jfuzz._jaxpr.analyses import errors
from jfuzz._jaxpr.primitives.facts import MOVES, UNCHANGED, Role, with_role
from jfuzz._jaxpr.primitives.moves import NUMPY_MOVES
from jfuzz._jaxpr.program import Node, Program, interpret
from jfuzz._jaxpr.running import float64
from jfuzz._jaxpr.running.evaluator import MOST_ITERATIONS, Step, evaluate
from jfuzz._jaxpr.running.precision import as_traced, cast, run_in

_BITS = 1200  # Enough to tell sigmoid(800) from 1, where float64 can't even hold exp(-800).
_SPARE_BITS = 20  # That a difference must keep.
_LARGEST_EXPONENT = 1 << 16  # Of 2. An exponential of more would take mpmath very long.
_FLOAT64_RANGE = 1e250  # Beyond it, or its inverse, the next product may leave float64.
_MOST_ELEMENTS = 1024  # A function takes mpmath 0.1 ms for each.
_STEPS = 1e-40, 1e-80, -1e-40, -1e-80  # Away from a singular point, to find a limit.
_LIMIT_RTOL, _LIMIT_ATOL = 1e-6, 1e-12  # Even a cube root of the step is less.

_mp = mpmath.mp.clone()
_mp.prec = _BITS
_FUNCTIONS: dict[str, Callable[..., mpmath.mpf]] = {
    **{n: getattr(operator, n) for n in "add sub mul neg abs pow eq ne lt le gt ge".split()},
    **{n: getattr(_mp, n) for n in "exp expm1 log log1p sqrt erf erfc digamma atan2".split()},
    **{n: getattr(_mp, n) for n in "sin cos tan sinh cosh tanh asin acos atan".split()},
    **{n: getattr(_mp, n) for n in "asinh acosh atanh sign".split()},
    "add_any": operator.add,
    "div": lambda a, b: a / b if b else a * _mp.inf,
    "square": lambda a: a * a,
    "rsqrt": lambda a: a**-0.5,
    "logistic": lambda a: 1 / (1 + _mp.exp(-a)),
    "lgamma": lambda a: _mp.loggamma(a).real,
    "max": lambda a, b: a if a > b or a != a else b,
    "min": lambda a, b: a if a < b or a != a else b,
    "is_finite": _mp.isfinite,
}
_REDUCTIONS = {"reduce_sum": "add", "reduce_prod": "mul", "reduce_max": "max", "reduce_min": "min"}
_COPYING = MOVES | with_role(Role.JOINS) | {"select_n", "dynamic_update_slice"}
# Their results come as near to a limit as exp(-reach), for the operand's `reach`.
_SATURATING: dict[str, Callable[[Array], Array]] = {
    **dict.fromkeys(["exp", "expm1", "logistic"], abs),
    **dict.fromkeys(["erf", "erfc"], lambda a: a * a),
    "tanh": lambda a: 2 * abs(a),
}


class Exact(NamedTuple):
    outputs: list[np.ndarray]  # In float64.
    is_sure: bool  # False if the arithmetic came to its end, so that a NaN may be its own.
    failing_lines: set[tuple[str, int]]  # Those with a result that isn't finite.


class Truth:
    """For a program whose first `n_fixed` inputs are params that don't move."""

    def __init__(self, program: Program, n_fixed: int) -> None:
        self.program, self.n_fixed = program, n_fixed
        self._compiled = functools.cache(_in_float64)

    def at(self, args: Sequence[Array], step: float = 0.0) -> Exact:
        """With a `step`, each float of the example is moved by about that much."""
        rng, inputs = np.random.default_rng(_STEPS.index(step) if step else 0), [*map(_held, args)]
        for n, a in enumerate(inputs):
            if step and n >= self.n_fixed and is_float(a):
                moves = step * rng.uniform(1, 2, a.shape)
                inputs[n] = np.asarray((_wide(a) if a.size <= _MOST_ELEMENTS else a) + moves)
        run = _Run(self._compiled, is_limit=bool(step))
        with float64.in_float64():
            outputs = interpret(self.program, inputs, run.apply, _held, exact=True)
        return Exact([*map(_narrow, outputs)], run.is_sure, run.failing_lines)

    def limits(self, args: Sequence[Array]) -> list[np.ndarray]:
        """NaN where the ways to the point disagree. One side is enough, as for x log x at 0."""
        found = []
        for near in map(np.stack, zip(*(self.at(args, step).outputs for step in _STEPS))):
            limit = np.where(np.isfinite(near[1]), near[1], near[3])
            agrees = np.isclose(near, limit, _LIMIT_RTOL, _LIMIT_ATOL)
            has_limit = (agrees | np.isnan(near)).all(0) & (agrees.sum(0) > 1)
            found.append(np.where(has_limit, limit, np.nan))
        return found


def _held(a: Array) -> Array:
    if not is_inexact(a) and not isinstance(a, float):
        return a
    return np.asarray(a, np.complex128 if np.iscomplexobj(a) else np.float64)


def _is_wide(a: Array) -> bool:
    return isinstance(a, np.ndarray) and a.dtype == object


def _wide(a: Array) -> np.ndarray:
    return a if _is_wide(a) else np.asarray(np.frompyfunc(_mp.mpf, 1, 1)(a), object)


def _narrow(a: Array) -> Array:
    return a.astype(np.float64) if _is_wide(a) else a


def _near_the_end(a: Array) -> Array:
    size = abs(a)
    is_large, is_small = size > _FLOAT64_RANGE, size < 1 / _FLOAT64_RANGE
    return np.True_ & ((is_large & (size < math.inf)) | (is_small & (size > 0)))


def _saturates(name: str, operand: Array, bits: int) -> Array:
    reach = _SATURATING[name](operand)
    return np.True_ & ((reach > (bits - _SPARE_BITS) * math.log(2)) & (reach < math.inf))


class _Run:
    def __init__(self, compiled: Callable[[Node], compiling.Jitted], is_limit: bool) -> None:
        self.compiled, self.is_limit = compiled, is_limit
        self.is_sure, self.failing_lines = True, set[tuple[str, int]]()

    def apply(self, node: Node, args: list[Array]) -> list[Array]:
        results = self._widely(node, args) or self._in_float64(node, args)
        if (cap := _cap_of(node)) is not None and np.any(is_capped := results[0] >= cap):
            results, self.is_sure = (
                [np.asarray(results[0] * np.where(is_capped, math.nan, 1))],
                False,
            )
        floats = (a for a in results if _is_wide(a) or is_inexact(a))
        if not all(np.all(abs(a) < math.inf) for a in floats):
            inside = (inner for body in node.bodies for inner in body.walk())
            self.failing_lines |= {each.origin.location for each in (node, *inside)}
        return results

    def _in_float64(self, node: Node, args: list[Array]) -> list[Array]:
        results, is_near_the_end = self.compiled(node)([*map(_narrow, args)])
        is_cut = any(np.any(_near_the_end(a)) for a in args if _is_wide(a))
        self.is_sure &= not (is_near_the_end or is_cut)
        return [*map(_held, results)]

    def _widely(self, node: Node, args: list[Array]) -> list[Array] | None:
        name, avals = node.name, [value.aval for value in (*node.inputs, *node.outputs)]
        if name in NUMPY_MOVES and is_float(avals[0]):
            return [
                NUMPY_MOVES[name](node, *map(_wide if any(map(_is_wide, args)) else _held, args))
            ]
        if name in _COPYING and any(map(_is_wide, args)):
            return args if name in UNCHANGED else self._copied(node, args)
        if not args or not all(is_float(v.aval) and v.aval.size for v in node.inputs):
            return None
        if name == "convert_element_type" and is_float(avals[-1]) and not _is_a_code(node):
            return args
        if max(aval.size for aval in avals) > _MOST_ELEMENTS:
            return None
        if name in _SATURATING:
            self.is_sure &= not np.any(_saturates(name, _narrow(args[0]), _BITS))
        if name == "integer_pow":
            name, args = "pow", [*args, np.float64(node.params["y"])]
        if (own := _REDUCTIONS.get(name, name)) not in _FUNCTIONS:
            return None
        # Near a singular point, a factor that is still 0 belongs to a branch that isn't taken.
        drops = self.is_limit and node.origin.transposed and name in ("mul", "div")
        function = functools.partial(self._real, own, drops)
        if own == name:
            result = np.asarray(np.frompyfunc(function, len(args), 1)(*map(_wide, args)), object)
        else:
            result = _wide(args[0])
            for axis in sorted(node.params["axes"], reverse=True):
                result = np.asarray(np.frompyfunc(function, 2, 1).reduce(result, axis), object)
        return [result if is_float(avals[-1]) else result.astype(bool)]

    def _real(self, name: str, drops: bool, *numbers: mpmath.mpf) -> mpmath.mpf:
        if drops and not (numbers[0] and (name == "div" or numbers[1])):
            return _mp.zero
        try:
            result = _FUNCTIONS[name](*numbers)
        except (ZeroDivisionError, ValueError, OverflowError):  # That is how mpmath meets a pole.
            return _mp.nan
        if isinstance(result, _mp.mpc):
            return _mp.nan
        if result and _mp.isfinite(result) and abs(size := _mp.mag(result)) > _LARGEST_EXPONENT:
            self.is_sure = False
            return result * (_mp.inf if size > 0 else 0)
        return result

    def _copied(self, node: Node, args: list[Array]) -> list[Array]:
        """JAX moves the elements' numbers in their place. What it fills in is NaN."""
        pool, numbered = np.array([_mp.nan], object), []
        for a, value in zip(args, node.inputs):
            if is_float(value.aval):
                numbered.append(len(pool) + np.arange(a.size, dtype=np.float64).reshape(a.shape))
                pool = np.concatenate([pool, _wide(a).ravel()])
            else:
                numbered.append(a)
        results = (np.nan_to_num(a).astype(int) for a in self.compiled(node)(numbered)[0])
        return [np.asarray(pool[numbers], object) for numbers in results]


def _cap_of(node: Node) -> float | None:
    """JAX's special functions may cap an operand where its dtype ends, and are wrong beyond."""
    is_cap = node.name == "min" and node.origin.is_inside(internals.SPECIAL_FUNCTIONS)
    constant = node.inputs[1].constant if is_cap else None
    return float(constant) if constant is not None and np.ndim(constant) == 0 else None


def _is_a_code(node: Node) -> bool:
    """A cast to 8 bits is there to round, and has no value beyond its range."""
    result = node.outputs[0].aval if node.name == "convert_element_type" else None
    return bool(result is not None and is_float(result) and result.dtype.itemsize == 1)


def _in_float64(node: Node) -> compiling.Jitted:
    """The node's results, and whether float64 came near its end on the way."""
    program = Program([*dict.fromkeys(node.inputs)], [node], node.outputs)
    risks = errors.risks_of(program, ["overflow"])
    wrapping = {risk.node for risk in risks if not errors.halves_exponent(risk.node)}

    def visit(step: Step) -> list[Array]:
        if _is_a_code(step.node):
            results = step.run(as_traced(step.args, step.node.inputs))
        else:
            results = run_in(np.float64, step.node, step.args)
        flags = [_near_the_end(cast(a, np.float64)).any() for a in results if is_float(a)]
        if step.node.name in _SATURATING and is_float(step.args[0]):
            flags.append(_saturates(step.node.name, step.args[0], np.finfo(float).nmant).any())
        if step.node in wrapping:  # Exact integers would go on, so what follows isn't the truth.
            flags.append(errors.overflows(step.node, step.args, results[0]).any())
        step.record(functools.reduce(jnp.logical_or, flags, step.recorded))
        return results

    def run(args: list[Array]) -> tuple[list[Array], Array]:
        records = {inner: np.False_ for inner in program.walk() if not inner.bodies}
        given = [*dict(zip(node.inputs, args)).values()]
        lift = functools.partial(cast, dtype=np.float64)
        done = evaluate(
            program, given, MOST_ITERATIONS, visit=visit, records=records, lift=lift, exact=True
        )
        return done.outputs, jnp.array([*done.records.values()], bool).any()

    return compiling.jit(run, compiling.HASTY)

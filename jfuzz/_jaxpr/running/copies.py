"""A function with all its floats in one dtype, and float64 results that lose no bits."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.types import Array, InputError, PyTree, is_float, is_inexact
from jfuzz._frontends.target import has_objects
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._jaxpr.running import float64
from jfuzz._jaxpr.running.evaluator import evaluate
from jfuzz._jaxpr.running.precision import cast, evaluate_in

_TRACED = jax.Array | np.ndarray | np.generic | float


class Split(NamedTuple):
    """A float64 or complex128 array, in a program that has 64-bit types switched off."""

    near: Array  # Rounded to 32 bits.
    rest: Array  # What that leaves out, rounded too.
    bits: Array  # All of it, as integers on a last axis.

    def on_host(self) -> np.ndarray:
        dtype = np.float64 if is_float(self.near) else np.complex128
        return np.ascontiguousarray(self.bits).view(dtype)[..., 0]


class Rewritten:
    """A function that is called as `fn` is, and runs a changed program of it."""

    fn: Callable[..., PyTree]

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten((args, kwargs))
        places = [n for n, a in enumerate(leaves) if isinstance(a, _TRACED)]

        def called(*arrays: Array) -> tuple[PyTree, PyTree]:
            given = dict(zip(places, arrays))
            filled = [given.get(n, a) for n, a in enumerate(leaves)]
            args, kwargs = jax.tree.unflatten(structure, filled)
            return self.fn(*args, **kwargs), (args, kwargs)

        arrays = [jnp.asarray(leaves[n]) for n in places]
        if has_objects((args, kwargs)):
            return self._run_and_write(called, arrays, (args, kwargs))
        return self._run(lambda *arrays: called(*arrays)[0], arrays)

    def _run_and_write(
        self, called: Callable[..., tuple[PyTree, PyTree]], arrays: list[Array], objects: PyTree
    ) -> PyTree:
        """What the function writes into NNX objects is written into the caller's, in its dtypes."""
        nnx = sys.modules["flax.nnx"]
        paths: list[tuple[str | int, ...]] = []

        def with_state(*arrays: Array) -> tuple[list[Array], PyTree]:
            y, changed = called(*arrays)
            variables = nnx.to_flat_state(nnx.state([changed]))
            held = ((path, jax.tree.leaves(variable)) for path, variable in variables)
            state = {path: a[0] for path, a in held if len(a) == 1 and isinstance(a[0], _TRACED)}
            paths[:] = state
            return [*state.values()], y

        program, (shapes, _) = trace(with_state, *arrays)
        written = [n for n in range(len(shapes)) if program.outputs[n] not in program.inputs]

        def with_writes(*arrays: Array) -> tuple[list[Array], PyTree]:
            state, y = with_state(*arrays)
            return [state[n] for n in written], y

        state, y = self._run(with_writes, arrays)
        plain = (a.near if isinstance(a, Split) else a for a in state)
        new = {
            paths[n]: cast(a, shapes[n].dtype) if is_inexact(a) else a
            for n, a in zip(written, plain)
        }
        nnx.update([objects], nnx.from_flat_state(new))
        return y

    def _run(self, fn: Callable[..., PyTree], arrays: list[Array]) -> PyTree:
        raise NotImplementedError


class Copy(Rewritten):
    """`fn` in `dtype`. With `splits`, a result that would be rounded to 32 bits is a `Split`."""

    def __init__(self, fn: Callable[..., PyTree], dtype: np.dtype, splits: bool = False) -> None:
        self.fn, self.dtype, self.splits = fn, dtype, splits
        self.__name__ = f"{getattr(fn, '__name__', type(fn).__name__)}_in_{dtype.name}"

    def _run(self, fn: Callable[..., PyTree], arrays: list[Array]) -> PyTree:
        program, shapes = trace(fn, *arrays, merge=False, rules=True, opens=True)
        if program.uses("pallas_call"):  # The copy would be compared with itself.
            raise InputError(
                f"{self.__name__} can't be made: it holds a kernel that jfuzz can't open, and so "
                "can't run in another dtype. Pass a plain implementation as the reference."
            )
        program, captured = program.without_tracers()
        widest, args = jax.dtypes.canonicalize_dtype(np.float64), [*arrays, *captured]
        is_hidden = self.dtype == np.float64 and widest != np.float64
        splits = [self.splits and is_hidden and is_inexact(v.aval) for v in program.outputs]

        def returned(a: Array, like: Array) -> Array:
            is_wide = self.dtype == np.float64 or like.dtype in (np.float64, np.complex128)
            return cast(a, widest if is_wide else np.float32)

        def retyped(*args: Array) -> list[Array]:
            outputs = zip(evaluate_in(self.dtype, program, args), program.outputs, splits)
            return jax.tree.leaves([_split(a) if s else returned(a, v.aval) for a, v, s in outputs])

        def as_written(*args: Array) -> list[Array]:
            outputs = zip((cast(a, widest) for a in evaluate(program, args)[0]), splits)
            return jax.tree.leaves([_padded(a) if s else a for a, s in outputs])

        if is_hidden:
            label = " ".join(node.name for node in program.walk())
            leaves = iter(float64.call_in_x64(retyped, args, as_written, label))
        else:
            leaves = iter(retyped(*args))
        outputs = [Split(*map(next, [leaves] * 3)) if s else next(leaves) for s in splits]
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def dtype_of_copy(fn: object) -> np.dtype | None:
    """None for any other function."""
    return fn.dtype if isinstance(fn, Copy) else None


def _split(a: Array) -> Split:
    if not is_float(a):
        real, imag = _split(a.real), _split(a.imag)
        bits = jnp.concatenate([real.bits, imag.bits], -1)
        return Split(lax.complex(real.near, imag.near), lax.complex(real.rest, imag.rest), bits)
    near = lax.reduce_precision(a, 8, 23)  # XLA may drop a cast there and back, but never this.
    rest = jnp.where(jnp.isfinite(near), a - near, 0)
    bits = lax.bitcast_convert_type(a, "uint32")
    return Split(cast(near, np.float32), cast(rest, np.float32), bits)


def _padded(a: Array) -> Split:
    return Split(a, jnp.zeros_like(a), jnp.zeros((*a.shape, a.dtype.itemsize // 2), np.uint32))

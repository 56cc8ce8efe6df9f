"""A key that is equal for two traced programs only if they compute the same thing.

It holds every operation with all its parameters and wiring, and a digest of every constant, but no
line of source. A parameter that can't be compared by value makes the key equal to no other.
Unlike lowered text it tells callbacks apart, and it costs a tenth as much.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from jfuzz._core.types import Array, is_key

_PLAIN = {str, int, bool, type(None)}  # Most parameters, and the quickest to tell.
# For primitives with parameters that are functions: what in their place tells the operation.
# Differentiation is over by the time that a program is compiled, so its rules don't count.
STAND_INS: dict[str, Callable[[JaxprEqn], object]] = {
    "custom_jvp_call": lambda eqn: eqn.params["call_jaxpr"],
    "custom_vmap_call": lambda eqn: eqn.params["call"],
    "custom_vjp_call": lambda eqn: eqn.params["call_jaxpr"],
}


class Fingerprint:
    def __init__(self, program: ClosedJaxpr) -> None:
        self.constant_bytes = self.operations = 0
        self._seen: dict[int, tuple[int, object]] = {}  # Kept alive, so that no id is reused.
        self._numbers: dict[Hashable, int] = {}  # Inner programs are listed once, and numbered.
        self.key = self._value(program), tuple(self._numbers)

    def _value(self, value: object) -> Hashable:
        if type(value) in _PLAIN:
            return type(value), value
        if isinstance(value, Jaxpr | ClosedJaxpr):
            if id(value) not in self._seen:
                program = self._program(value)
                self._seen[id(value)] = self._numbers.setdefault(program, len(self._numbers)), value
            return Jaxpr, self._seen[id(value)][0]
        if isinstance(value, tuple | list):
            return type(value), *map(self._value, value)
        if isinstance(value, float | complex):
            return repr(value)  # As 0.0 equals -0.0, and NaN nothing.
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return self._constant(value)
        try:
            hash(value)
        except TypeError:
            return object()
        return type(value), value

    def _program(self, closed: Jaxpr | ClosedJaxpr) -> Hashable:
        jaxpr = getattr(closed, "jaxpr", closed)
        given = [*jaxpr.constvars, *jaxpr.invars]
        numbers = {var: n for n, var in enumerate(given)}

        def wire(var: object) -> Hashable:
            if isinstance(var, Literal):
                return var.aval, self._constant(var.val)
            return numbers.setdefault(var, len(numbers))  # type: ignore[arg-type]

        steps = [
            (self._operation(eqn), *map(wire, eqn.invars), *map(wire, eqn.outvars))
            for eqn in jaxpr.eqns
        ]
        self.operations += len(steps)
        constants = map(self._constant, getattr(closed, "consts", ()))
        return *(var.aval for var in given), *constants, *steps, *map(wire, jaxpr.outvars)

    def _operation(self, eqn: JaxprEqn) -> Hashable:
        stand_in = STAND_INS.get(eqn.primitive.name)
        params = stand_in(eqn) if stand_in else sorted(eqn.params.items())
        return eqn.primitive, self._value(eqn.ctx), self._value(params)

    def _constant(self, constant: Array) -> Hashable:
        if isinstance(constant, jax.core.Tracer | jax.Ref):
            return object()
        if isinstance(constant, jax.Array) and not constant.is_fully_addressable:
            return object()
        data = np.asarray(jax.random.key_data(constant) if is_key(constant) else constant)
        self.constant_bytes += data.nbytes
        return data.dtype, data.shape, hashlib.sha256(data.tobytes()).digest()

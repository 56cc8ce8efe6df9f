"""Decides a property on an ONNX model. A counterexample must hold under ONNX's own evaluator."""

from __future__ import annotations

import itertools
import math
import pathlib
import time
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from onnx.reference import ReferenceEvaluator

from jfuzz import domains, objectives
from jfuzz._core.types import Array, InputError, PyTree
from jfuzz._frontends.onnx.network import Network
from jfuzz._frontends.onnx.reading import read
from jfuzz._verify.proof import PROVED, REFUTED, Proof
from jfuzz._verify.verification import verify
from jfuzz._verify.vnnlib.parsing import Case, Conjunction, Variable, read_property

_ROOM = 1e-5  # Into the unsafe region, for a second try: two runtimes round differently.


class Answer(NamedTuple):
    """`verdict` is sat, unsat, unknown or timeout. After sat come the inputs and the outputs."""

    verdict: str
    reason: str = ""
    inputs: Sequence[Fraction] = ()
    outputs: Sequence[Fraction] = ()

    def __str__(self) -> str:
        """As the competition has it."""
        named = zip("XY", (self.inputs, self.outputs))
        pairs = [f"({kind}_{n} {float(v)!r})" for kind, some in named for n, v in enumerate(some)]
        return self.verdict + ("\n(" + "\n ".join(pairs) + ")") * bool(pairs)


def decide(model_path: pathlib.Path, property_path: pathlib.Path, seconds: float) -> Answer:
    deadline, claim = time.monotonic() + seconds, read_property(property_path)
    model = _Model(model_path)
    if (model.inputs, model.outputs) != (claim.inputs, claim.outputs):
        raise InputError(
            f"{property_path.name} declares {claim.inputs} inputs and {claim.outputs} outputs, but "
            f"{model_path.name} has {model.inputs} and {model.outputs}. Are they a pair?"
        )
    reasons = []
    for left, case in zip(range(len(claim.cases), 0, -1), claim.cases):
        answer = _decide_case(model, case, time.monotonic() + (deadline - time.monotonic()) / left)
        if answer.verdict == "sat":
            return answer
        reasons += [answer] * (answer.verdict != "unsat")
    return reasons[0] if reasons else Answer("unsat")


class _Model:
    """A network from one flat input to one flat output, as properties number them."""

    def __init__(self, path: pathlib.Path) -> None:
        self.proto = read(path)
        self.network = Network(self.proto, str(path), path.name)
        ports = self.network.inputs
        if any(port.shape is None or port.dtype.kind != "f" for port in ports):
            raise InputError(f"The inputs of {path.name} must be floats of a stated shape.")
        self.shapes = [tuple(size or 1 for size in port.shape or ()) for port in ports]
        self.ends = [*itertools.accumulate(map(math.prod, self.shapes), initial=0)]
        self.inputs, self.dtype = self.ends[-1], jax.dtypes.canonicalize_dtype(ports[0].dtype)
        example = jax.ShapeDtypeStruct((self.inputs,), self.dtype)
        self.outputs = jax.eval_shape(self, self.network.params, example).size

    def _parts(self, x: Array) -> tuple[Array, ...]:
        return tuple(x[a:b].reshape(s) for a, b, s in zip(self.ends, self.ends[1:], self.shapes))

    def __call__(self, params: PyTree, x: Array) -> Array:
        outputs = jax.tree.leaves(self.network(params, self._parts(x)))
        return jnp.concatenate([y.ravel() for y in outputs])

    def itself(self, x: np.ndarray) -> np.ndarray:
        ports = zip(self.network.inputs, self._parts(x))
        feeds = {port.name: part.astype(port.dtype) for port, part in ports}
        return np.concatenate(
            [np.ravel(y) for y in ReferenceEvaluator(self.proto).run(None, feeds)]
        )


def _decide_case(model: _Model, case: Case, deadline: float) -> Answer:
    """A proof covers the bounds rounded outward, and a counterexample must lie within them."""
    for room in (0, _ROOM):
        if time.monotonic() >= deadline:
            break
        proof = _attempt(model, case, room, deadline - time.monotonic())
        if proof.status == PROVED and not room:
            return Answer("unsat")
        if proof.status == REFUTED:
            if answer := _confirmed(model, case, np.asarray(proof.findings[0].input)):
                return answer
        elif not room and time.monotonic() < deadline:
            return Answer("unknown", proof.reasons[0])
    if time.monotonic() >= deadline:
        return Answer("timeout")
    return Answer("unknown", "inputs come within rounding of being unsafe, but none was confirmed")


def _attempt(model: _Model, case: Case, room: float, seconds: float) -> Proof:
    low, high = _rounded(case.low, -1, model.dtype), _rounded(case.high, 1, model.dtype)
    if not np.isfinite([low, high]).all():
        raise InputError(f"The property's bounds on the inputs don't fit in {model.dtype}.")
    seed = (low / 2 + high / 2).clip(low, high)
    objective = objectives.violates(_Margins(model, case.conditions, room), name="the property")
    box, params = domains.box(low, high), model.network.params
    return verify(
        model, seed[None], objective=objective, domain=box, params=params, max_seconds=seconds
    )


class _Margins:
    """For each condition, how far its most broken atom is from holding."""

    def __init__(self, model: _Model, conditions: list[Conjunction], room: float) -> None:
        shape = len(conditions), max(1, *map(len, conditions))
        self.factors = (
            {"X": np.zeros((*shape, model.inputs), model.dtype)}
            if _reads_inputs(conditions)
            else {}
        )
        self.factors["Y"] = np.zeros((*shape, model.outputs), model.dtype)
        limits = np.full(shape, Fraction(0))
        for row, atoms in enumerate(conditions):
            for column, atom in zip(range(shape[1]), itertools.cycle(atoms)):
                for side, sign in ((atom.less, 1), (atom.more, -1)):
                    if isinstance(side, Variable):
                        self.factors[side.kind][row, column, side.place] += sign
                    else:
                        limits[row, column] -= sign * side
                limits[row, column] -= Fraction(room) * (1 + abs(limits[row, column]))
        self.limits = _rounded(limits.ravel().tolist(), 1, model.dtype).reshape(shape)

    def __call__(self, x: Array, y: Array) -> Array:
        totals = self.factors["Y"] @ y - self.limits
        return jnp.max(totals + self.factors["X"] @ x if "X" in self.factors else totals, axis=1)


def _reads_inputs(conditions: list[Conjunction]) -> bool:
    sides = (side for atoms in conditions for atom in atoms for side in atom[:2])
    return any(isinstance(side, Variable) and side.kind == "X" for side in sides)


def _rounded(numbers: Sequence[Fraction], direction: int, dtype: np.dtype) -> np.ndarray:
    """The nearest floats that are no less for a `direction` of 1, and no greater for -1."""
    most = Fraction(float(jnp.finfo(dtype).max))
    nearest = np.array([float(min(max(number, -most), most)) for number in numbers], dtype)
    is_short = [direction * (Fraction(a) - b) < 0 for a, b in zip(nearest.tolist(), numbers)]
    return np.where(is_short, np.nextafter(nearest, dtype.type(direction * np.inf)), nearest)


def _confirmed(model: _Model, case: Case, found: np.ndarray) -> Answer | None:
    """Where no float of the model's lies between two bounds, the model gets the nearest one."""
    low, high = _rounded(case.low, 1, model.dtype), _rounded(case.high, -1, model.dtype)
    floats = np.where(low <= high, found.clip(low, high), found).tolist()
    inputs = [min(max(Fraction(x), a), b) for x, a, b in zip(floats, case.low, case.high)]
    y = model.itself(np.array([*map(float, inputs)]))
    if not np.isfinite(y).all():
        return None
    values: dict[str, Sequence[Fraction]] = {"X": inputs, "Y": [*map(Fraction, y.tolist())]}
    is_unsafe = any(all(atom.holds(values) for atom in atoms) for atoms in case.conditions)
    return Answer("sat", "", values["X"], values["Y"]) if is_unsafe else None

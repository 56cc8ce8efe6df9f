"""Decides a property on an ONNX model. A counterexample must hold under onnxruntime."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import pathlib
import time
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime

from jfuzz import domains, objectives
from jfuzz._bounds.clock import TIME_RAN_OUT
from jfuzz._core.types import Array, InputError, PyTree
from jfuzz._frontends.onnx.narrowing import Needs64Bits
from jfuzz._frontends.onnx.network import Network
from jfuzz._frontends.onnx.reading import read
from jfuzz._verify.results import PROVED, REFUTED, Proof
from jfuzz._verify.verification import verify
from jfuzz._verify.vnnlib.parsing import (
    Atom,
    Case,
    Property,
    TimeIsUp,
    beyond_the_box,
    read_property,
    require_time,
)

_ROOM = 1e-5  # Into the unsafe region, for a second try: two runtimes round differently.
_LEAST_SECONDS = 5.0  # For one case, since less might all go to compiling.
_MOST_CONDITIONS = 1024  # In one proof, whose margins hold a dense matrix for each.
_ONLY_FATAL = 4  # A level of the log of onnxruntime, whose errors are raised too.
_PLAIN_IR_VERSION = 4  # From this one on, a weight needn't be listed among the inputs.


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
        return f"{self.verdict}\n(" + "\n ".join(pairs) + ")" if pairs else self.verdict


class _Region(NamedTuple):
    """An input in the box is unsafe if it meets all of any one of the `conditions`."""

    low: list[Fraction]
    high: list[Fraction]
    conditions: list[list[Atom]]


def decide(model_path: pathlib.Path, property_path: pathlib.Path, seconds: float) -> Answer:
    deadline = time.monotonic() + seconds
    try:
        claim, proto = read_property(property_path, deadline), read(model_path)
        try:
            return _decide(_Model(proto, model_path), claim, deadline)
        except Needs64Bits:
            with jax.enable_x64(True):
                return _decide(_Model(proto, model_path), claim, deadline)
    except TimeIsUp:
        return Answer("timeout")


def _decide(model: _Model, claim: Property, deadline: float) -> Answer:
    """The cases share the time. One that runs out of its share gets what the others leave."""
    if (model.inputs, model.outputs) != (claim.inputs, claim.outputs):
        raise InputError(
            f"The property declares {claim.inputs} inputs and {claim.outputs} outputs, but "
            f"{model.name} has {model.inputs} and {model.outputs}. Are they a pair?"
        )
    waiting, answers = collections.deque(_in_parts(claim.cases)), []
    while waiting:
        require_time(deadline)
        share = max((deadline - time.monotonic()) / len(waiting), _LEAST_SECONDS)
        case = waiting.popleft()
        region = _Region(*case.box(claim.inputs), [*map(beyond_the_box, case.conditions)])
        if any(low > high for low, high in zip(region.low, region.high)):
            continue
        try:
            answers.append(_decide_region(model, region, min(time.monotonic() + share, deadline)))
        except TimeIsUp:
            waiting.append(case)
            continue
        if answers[-1].verdict == "sat":
            return answers[-1]
    if not answers:
        raise InputError("No input lies within the property's bounds, so it claims nothing.")
    return next((answer for answer in answers if answer.verdict != "unsat"), answers[0])


def _in_parts(cases: list[Case]) -> Iterator[Case]:
    for bounds, conditions in cases:
        for start in range(0, len(conditions), _MOST_CONDITIONS):
            yield Case(bounds, conditions[start : start + _MOST_CONDITIONS])


class _Model:
    """A network from one flat input to one flat output, as properties number them."""

    def __init__(self, proto: onnx.ModelProto, path: pathlib.Path) -> None:
        self.proto, self.name, self.network = proto, path.name, Network(proto, str(path), path.name)
        ports = self.network.inputs
        if not ports or any(port.shape is None or port.dtype.kind != "f" for port in ports):
            raise InputError(f"The inputs of {path.name} must be floats of a stated shape.")
        self.shapes = [tuple(size or 1 for size in port.shape or ()) for port in ports]
        self.ends = [*itertools.accumulate(map(math.prod, self.shapes), initial=0)]
        self.inputs, self.dtype = self.ends[-1], np.result_type(*(port.dtype for port in ports))
        example = jax.ShapeDtypeStruct((self.inputs,), self.dtype)
        output = jax.eval_shape(self, self.network.params, example)
        self.outputs = output.size
        self.margin_dtype = jnp.result_type(self.dtype, output.dtype, np.float32)

    def _parts(self, x: Array) -> tuple[Array, ...]:
        return tuple(x[a:b].reshape(s) for a, b, s in zip(self.ends, self.ends[1:], self.shapes))

    def __call__(self, params: PyTree, x: Array) -> Array:
        outputs = jax.tree.leaves(self.network(params, self._parts(x)))
        return jnp.concatenate([y.ravel() for y in outputs])

    @functools.cached_property
    def _session(self) -> onnxruntime.InferenceSession:
        # A new exporter stamps a format that an older runtime refuses, though no operator needs it.
        needed = onnx.helper.find_min_ir_version_for(self.proto.opset_import, ignore_unknown=True)
        self.proto.ir_version = min(self.proto.ir_version, max(needed, _PLAIN_IR_VERSION))
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = _ONLY_FATAL, 1
        model = self.proto.SerializeToString()
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])

    def in_onnxruntime(self, x: np.ndarray) -> list[float]:
        ports = zip(self.network.inputs, self._parts(x))
        feeds = {port.name: part.astype(port.dtype) for port, part in ports}
        return [value for y in self._session.run(None, feeds) for value in np.ravel(y).tolist()]


def _decide_region(model: _Model, region: _Region, deadline: float) -> Answer:
    """A proof covers the bounds rounded outward, and a counterexample must lie within them."""
    for room in (0, _ROOM):
        proof = _attempt(model, region, room, deadline)
        if proof.status == REFUTED:
            if answer := _confirmed(model, region, np.asarray(proof.findings[0].input)):
                return answer
        elif proof.reasons[0] == TIME_RAN_OUT:
            raise TimeIsUp
        elif not room:
            return (
                Answer("unsat") if proof.status == PROVED else Answer("unknown", proof.reasons[0])
            )
    return Answer("unknown", "inputs seem to be unsafe, but onnxruntime confirms none of them")


def _attempt(model: _Model, region: _Region, room: float, deadline: float) -> Proof:
    low, high = _rounded(region.low, -1, model.dtype), _rounded(region.high, 1, model.dtype)
    if not np.isfinite([low, high]).all():
        raise InputError(f"The property's bounds on the inputs don't fit in {model.dtype}.")
    seed = (low / 2 + high / 2).clip(low, high)
    margins = _Margins(model, region.conditions, room, deadline)
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeIsUp
    objective = objectives.violates(margins, name="the property")
    box, params = domains.box(low, high), model.network.params
    return verify(
        model, seed[None], objective=objective, domain=box, params=params, max_seconds=seconds
    )


class _Margins:
    """For each condition, how far its most broken atom is from holding.

    Rounding never makes a margin larger, so a proof that all are positive is about exact atoms.
    """

    def __init__(
        self, model: _Model, conditions: list[list[Atom]], room: float, deadline: float
    ) -> None:
        shape, dtype = (len(conditions), max(1, *map(len, conditions))), model.margin_dtype
        sizes = {"X": model.inputs, "Y": model.outputs}
        # By kind of variable: the factors as floats, and how far those are from the exact ones.
        self.factors = {"Y": np.zeros((*shape, model.outputs), dtype)}
        self.errors: dict[str, np.ndarray] = {}
        self.limits = np.zeros(shape, dtype)

        def of_kind(tables: dict[str, np.ndarray], kind: str) -> np.ndarray:
            if kind not in tables:
                tables[kind] = np.zeros((*shape, sizes[kind]), dtype)
            return tables[kind]

        for row, atoms in enumerate(conditions):
            for column, atom in zip(range(shape[1]), itertools.cycle(atoms)):
                require_time(deadline)
                for (kind, place), factor in atom.terms:
                    nearest = dtype.type(float(factor))
                    of_kind(self.factors, kind)[row, column, place] = nearest
                    if error := abs(factor - Fraction(float(nearest))):
                        (most,) = _rounded([error], 1, dtype)
                        of_kind(self.errors, kind)[row, column, place] = most
                limit = atom.limit - Fraction(room) * (1 + abs(atom.limit))
                (self.limits[row, column],) = _rounded([limit], 1, dtype)

    def __call__(self, x: Array, y: Array) -> Array:
        values = {"X": x, "Y": y}
        totals = self.factors["Y"] @ y - self.limits
        if "X" in self.factors:
            totals += self.factors["X"] @ x
        for kind, errors in self.errors.items():
            totals -= errors @ jnp.abs(values[kind])
        return jnp.max(totals, axis=1)


def _rounded(numbers: Sequence[Fraction], direction: int, dtype: np.dtype) -> np.ndarray:
    """The nearest floats that are no less for a `direction` of 1, and no greater for -1."""
    most = Fraction(float(jnp.finfo(dtype).max))
    nearest = np.array([float(min(max(number, -most), most)) for number in numbers], dtype)
    is_short = [direction * (Fraction(a) - b) < 0 for a, b in zip(nearest.tolist(), numbers)]
    with np.errstate(over="ignore"):
        return np.where(is_short, np.nextafter(nearest, dtype.type(direction * np.inf)), nearest)


def _confirmed(model: _Model, region: _Region, found: np.ndarray) -> Answer | None:
    """Where no float of the model's lies between two bounds, the model gets the nearest one."""
    low, high = _rounded(region.low, 1, model.dtype), _rounded(region.high, -1, model.dtype)
    floats = np.where(low <= high, found.clip(low, high), found).tolist()
    inputs = [min(max(Fraction(x), a), b) for x, a, b in zip(floats, region.low, region.high)]
    try:
        y = model.in_onnxruntime(np.array([*map(float, inputs)]))
    except Exception as error:  # The errors of onnxruntime share no other base class.
        return Answer("unknown", f"an input seems unsafe, but onnxruntime can't run it: {error}")
    if not np.isfinite(y).all():
        return None
    values = {"X": inputs, "Y": [*map(Fraction, y)]}
    is_unsafe = any(all(atom.holds(values) for atom in atoms) for atoms in region.conditions)
    return Answer("sat", "", values["X"], values["Y"]) if is_unsafe else None

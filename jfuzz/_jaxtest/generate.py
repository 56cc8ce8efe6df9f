"""Builds random programs that are well typed by construction."""

from __future__ import annotations

import itertools
import random
import string
from collections.abc import Sequence

import jax.numpy as jnp

from jfuzz._core.types import InputError
from jfuzz._jaxtest.operations import ANY, FAMILY_WEIGHTS, FLOATS, OPERATIONS, Operation
from jfuzz._jaxtest.programs import LARGE, SMALL, Block, Case, Statement, Variable, is_float

# Few shapes and one common dtype: op by op, each (primitive, dtype, shape) is compiled once.
_FIRST_SHAPES = ("MN", "MN", "MN", "MN", "N", "2MN")
_DTYPE_WEIGHTS = {"float32": 14, "float64": 2, "float16": 2, "bfloat16": 2, "int32": 3}
_SHARE_OF_LARGE = 0.15
_DEEPEST_NESTING = 2


def vocabulary(names: Sequence[str]) -> list[Operation]:
    """The operations with one of these names or families; all of them if none is given."""
    known = sorted({*FAMILY_WEIGHTS, *(operation.name for operation in OPERATIONS)})
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"There is no operation {unknown[0]!r}. Choose from {', '.join(known)}.")
    return [o for o in OPERATIONS if not names or o.name in names or o.family in names]


def generate(key: int, number: int, operations: Sequence[Operation]) -> Case:
    """Program `number` of a campaign. It depends on no other program."""
    rng = random.Random(f"{key} {number}")
    program = _Builder(rng, operations).program()
    axes = {v.name: rng.choice([0, 0, len(v.shape), None]) for v in program.inputs}
    if all(axis is None for axis in axes.values()):
        axes[program.inputs[0].name] = 0
    sizes = LARGE if rng.random() < _SHARE_OF_LARGE else SMALL
    return Case(program, sizes, axes, rng.getrandbits(32), {})


class _Builder:
    def __init__(self, rng: random.Random, operations: Sequence[Operation]) -> None:
        self.rng, self.operations = rng, operations
        self.inputs: list[Variable] = []
        self.read: set[Variable] = set()
        self.numbers = itertools.count()

    def program(self) -> Block:
        statements: list[Statement] = []
        for _ in range(self.rng.randint(5, 12)):
            values = [statement.result for statement in statements]
            recent = self.rng.random() < 0.75
            anchor = self.rng.choice(values[-1:] if recent else values) if values else None
            statement = self.statement(anchor, values, 0) if anchor else None
            while statement is None:
                first = Variable("", self.dtype(ANY), self.rng.choice(_FIRST_SHAPES))
                statement = self.statement(first, values, 0)
            statements.append(statement)
        # An intermediate value that is also returned changes what the compiler can fuse.
        shown = self.rng.choice(statements).result if self.rng.random() < 0.3 else None
        outputs = [s.result for s in statements if s.result not in self.read or s.result == shown]
        return Block("program", tuple(self.inputs), tuple(statements), tuple(outputs))

    def body(self, like: Variable, outer: list[Variable], depth: int) -> Block:
        number = next(self.numbers)
        last = parameter = Variable(f"a{number}", *like.type)
        statements: list[Statement] = []
        for _ in range(self.rng.randint(1, 3)):
            values = [*outer, parameter, *(statement.result for statement in statements)]
            if statement := self.statement(last, values, depth, keep_type=True):
                statements.append(statement)
                last = statement.result
        return Block(f"f{number}", (parameter,), tuple(statements), (last,))

    def statement(
        self, anchor: Variable, values: list[Variable], depth: int, keep_type: bool = False
    ) -> Statement | None:
        """A statement that reads `anchor`. An anchor without a name stands for a new input."""
        families: dict[str, list[tuple[Operation, int, dict[str, str]]]] = {}
        for operation in self.operations:
            if operation.family == "control" and depth == _DEEPEST_NESTING:
                continue
            *operands, _, result = operation.signature.split()
            for position, operand in enumerate(operands):
                if keep_type and operand != result:
                    continue
                if (bound := _match(operand, anchor, operation)) is not None:
                    families.setdefault(operation.family, []).append((operation, position, bound))
                    break
        if not families:
            return None
        (family,) = self.rng.choices([*families], [FAMILY_WEIGHTS[name] for name in families])
        operation, position, bound = self.rng.choice(families[family])
        bound = self.complete(bound, operation)
        *operands, _, result = operation.signature.split()
        # Compilers have rules for `x - x`, but it hides whatever went wrong before it.
        others = [v for v in (*self.inputs, *values) if v != anchor or self.rng.random() < 0.1]
        args = [
            anchor if at == position and anchor.name else self.operand(typed(spec, bound), others)
            for at, spec in enumerate(operands)
        ]
        self.read.update(args)
        functions = [name for name in "fg" if f"${name}" in operation.template]
        bodies = tuple(self.body(args[0], values, depth + 1) for _ in functions)
        bound |= {name: body.name for name, body in zip(functions, bodies)}
        template = string.Template(operation.template).substitute(bound)
        variable = Variable(f"v{next(self.numbers)}", *typed(result, bound))
        return Statement(variable, operation.name, template, tuple(args), bodies)

    def complete(self, bound: dict[str, str], operation: Operation) -> dict[str, str]:
        """Chooses whatever the anchor left open."""
        a, b = self.rng.sample("MN", 2)
        dtypes = {"T": self.dtype(operation.dtypes), "U": self.dtype(ANY), "F": self.dtype(FLOATS)}
        bound = {"a": a, "b": b, "*": "MN", **dtypes, **bound}
        shape = bound["*"]
        smaller = [shape[1:], "", shape[:-1] + "1" if len(shape) == 2 else shape]
        numbers = ["0", "1", "2", "3", *(["-1", "0.5", "0.1"] if is_float(bound["T"]) else [])]
        return {
            **bound,
            "~": self.rng.choice([shape, shape, shape, *smaller]),
            "P": jnp.promote_types(bound["T"], bound["U"]).name,
            "k": self.rng.choice(numbers),
        }

    def operand(self, wanted: tuple[str, str], values: list[Variable]) -> Variable:
        fitting = [v for v in values if v.type == wanted]
        if fitting and self.rng.random() < 0.8:
            return self.rng.choice(fitting)
        self.inputs.append(Variable(f"x{len(self.inputs)}", *wanted))
        return self.inputs[-1]

    def dtype(self, allowed: Sequence[str]) -> str:
        return self.rng.choices(allowed, [_DTYPE_WEIGHTS.get(name, 0.5) for name in allowed])[0]


def typed(spec: str, bound: dict[str, str]) -> tuple[str, str]:
    """The dtype and shape that one part of a signature stands for."""
    dtype, shape = spec.split(":")
    named = {"b": "bool", "i": "int32"}
    return named.get(dtype) or bound[dtype], "".join(bound.get(axis, axis) for axis in shape)


def _match(spec: str, variable: Variable, operation: Operation) -> dict[str, str] | None:
    """What the letters of `spec` must be for `variable` to fit it, or None if it can't."""
    letter, shape = spec.split(":")
    allowed = {"T": operation.dtypes, "U": ANY, "F": FLOATS, "b": ("bool",), "i": ("int32",)}
    if variable.dtype not in allowed[letter]:
        return None
    bound = {letter: variable.dtype} if letter.isupper() else {}
    if shape == "*":
        return bound | {"*": variable.shape}
    for a, b in ("MN", "NM"):
        if shape.replace("a", a).replace("b", b) == variable.shape:
            return bound | {"a": a, "b": b}
    return None

"""Generated programs have the types that they claim, and their scripts hold the same numbers."""

import string

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jfuzz._jaxtest import inputs, scripts
from jfuzz._jaxtest.generate import generate, typed
from jfuzz._jaxtest.operations import ANY, OPERATIONS
from jfuzz._jaxtest.programs import LANES, SMALL, Block, Case, Statement, Variable


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64(True):
        yield


def assert_types_hold(case):
    declared = {s.result.name: s.result for s in case.program.walk()}

    def watch(name, value):
        variable = declared[name]
        found = value.dtype.name, value.shape, value.weak_type
        assert found == (variable.dtype, case.shape(variable), False), case.program.source()
        return value

    shapes = [jax.ShapeDtypeStruct(case.shape(v), v.dtype) for v in case.program.inputs]
    jax.eval_shape(case.function(watch), *shapes)


def test_every_operation_has_its_signature():
    for number, operation in enumerate(OPERATIONS):
        dtype, other = operation.dtypes[number % len(operation.dtypes)], ANY[number % len(ANY)]
        bound = {"T": dtype, "U": other, "F": "float16", "P": jnp.promote_types(dtype, other).name}
        bound |= {"a": "M", "b": "N", "*": "MN", "~": "N", "k": "2"}
        bound |= dict.fromkeys("fg", "(lambda x: x)")
        *operands, _, result = operation.signature.split()
        args = tuple(Variable(f"x{n}", *typed(spec, bound)) for n, spec in enumerate(operands))
        template = string.Template(operation.template).substitute(bound)
        statement = Statement(Variable("y", *typed(result, bound)), operation.name, template, args)
        program = Block("program", args, (statement,), (statement.result,))
        assert_types_hold(Case(program, SMALL, {}, 0, {}))


def test_generated_programs_are_well_typed():
    for number in range(25):
        assert_types_hold(generate(0, number, OPERATIONS))


def test_programs_depend_on_key_and_number_alone():
    source = lambda key, number: generate(key, number, OPERATIONS).program.source()
    assert source(1, 2) == source(1, 2)
    assert len({source(1, 2), source(2, 1), source(1, 3)}) == 3


def test_search_finds_inputs_inside_a_narrow_domain():
    x, y, z = (Variable(name, "float32", "MN") for name in "xyz")
    statement = Statement(z, "log", "jnp.log({0} - {1}) + jnp.sqrt({1})", (x, y))
    program = Block("program", (x, y), (statement,), (z,))
    start = inputs.first_guess(Case(program, SMALL, {"x": 0, "y": None}, 0, {}))
    assert not inputs.is_finite(start)
    found = inputs.search(start)
    for lane in range(LANES):
        a, b = found.example(lane)
        assert (a > b).all() and (b >= 0).all()
        np.testing.assert_array_equal(b, found.example(0)[1])


@pytest.mark.parametrize("dtype", ANY)
def test_scripts_hold_inputs_bit_for_bit(dtype):
    rng = np.random.default_rng(0)
    for shape in [(), (3,), (33, 128)] * 4:
        x = np.resize(inputs.draw(rng, Variable("x", dtype, ""), 29), shape)
        text = scripts._array(x)
        read = np.asarray(eval(text, {"jnp": jnp, "np": np}))
        assert (read.dtype, read.shape, read.tobytes()) == (x.dtype, x.shape, x.tobytes())
        assert len(text) < 700
